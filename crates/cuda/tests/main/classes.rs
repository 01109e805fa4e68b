//! Which size classes a profile gets, and which of them a call takes. None of this needs a GPU.

use unstall_cuda_kernels::Listing;
use unstall_cuda_kernels::launch::Target;
use unstall_cuda_kernels::listing::{Class, Kernels};
use unstall_ir::compose::{self, Count};
use unstall_ir::{Attention, DType, Dim, Expr, Graph, Op, Operand, Tensor, ValueId, Zeroed};

use crate::graphs::shape;
use crate::harness::Setup;
use crate::timing::{blank, decoder};

fn listing(graph: &Graph) -> Listing {
    Setup::fp16().listing(&Setup::fp16().plan(graph), &Target::usual(90).unwrap())
}

fn class<'a>(listing: &'a Listing, shapes: &[&[usize]]) -> &'a Class {
    let mut sizes = listing.sizes.sizes();
    listing.sizes.run(&mut sizes, |input| shapes[input], |_| &[], 0).unwrap();
    &listing.classes[listing.class(&sizes)]
}

/// Multiplies the last axis by a square matrix.
fn project(graph: &mut Graph, x: ValueId, width: i64) -> ValueId {
    let rows = graph[x].elements().floor_div(width);
    let x = graph.reshape(x, shape![rows, width]);
    let zeros = Tensor::new(DType::F16, vec![width as usize; 2], vec![0; 2 * (width * width) as usize]).unwrap();
    let weights = graph.constant(zeros);
    graph.compute(DType::F16, shape![rows, width], Op::MatMul { a: graph.operand(x), b: graph.operand(weights) })
}

fn layer(width: i64, batch: [i64; 3], seq: [i64; 3]) -> Listing {
    let mut graph = Graph::default();
    let [batch, seq] = [("batch", batch), ("seq", seq)].map(|(name, n)| graph.dimension(name, n[0], n[1], n[2]));
    let x = graph.input("x", DType::F16, shape![batch, seq, width]);
    let y = project(&mut graph, x, width);
    graph.output("y", y);
    listing(&graph)
}

#[test]
fn a_wide_profile_gets_classes_around_opt() {
    let listing = layer(1024, [1, 8, 32], [1, 128, 512]);
    assert!((4..=20).contains(&listing.classes.len()), "{listing}");
    let typical = |batch: usize, seq: usize| &class(&listing, &[&[batch, seq, 1024]]).typical;
    assert_eq!([typical(8, 128), typical(1, 128), typical(32, 512)], [&[8, 128], &[1, 128], &[32, 512]]);
    for class in &listing.classes {
        assert_eq!(typical(class.typical[0] as usize, class.typical[1] as usize), &class.typical);
    }
    assert!(typical(8, 129).iter().product::<i64>() > 8 * 128);
    assert_eq!(typical(1, 1), &listing.classes[0].typical);
}

#[test]
fn static_and_tiny_models_get_one_class() {
    for listing in [layer(1024, [8; 3], [128; 3]), layer(16, [1, 8, 32], [0, 128, 512])] {
        assert_eq!(listing.classes.iter().map(|class| &class.typical[..]).collect::<Vec<_>>(), [[8, 128]]);
    }
}

#[test]
fn a_decoder_splits_its_keys_once_its_cache_is_long() {
    let mut graph = Graph::default();
    let past = graph.dimension("past", 0, 16, 32768);
    let x = graph.input("x", DType::F16, shape![1, 512]);
    let cache = graph.input("cache", DType::F16, shape![1, 8, past, 64]);
    let q = project(&mut graph, x, 512);
    let q = graph.reshape(q, shape![1, 8, 1, 64]);
    let score = Operand::new(shape![1, 8, 1, past], |_| Expr::result(DType::F32));
    let [q, k, v] = [q, cache, cache].map(|value| graph.operand(value));
    let heads = Attention { q, k, v, score, sink: None, zeroed: Zeroed::Never };
    let y = graph.compute(DType::F16, shape![1, 8, 1, 64], Op::Attention(Box::new(heads)));
    graph.output("y", y);

    let listing = listing(&graph);
    let splits = |past| {
        class(&listing, &[&[1, 512], &[1, 8, past, 64]]).entries.iter().any(|e| e.launch.detail.contains("split"))
    };
    assert_eq!([0, 16, 4000, 32768].map(splits), [false, false, true, true], "{listing}");
}

#[test]
fn a_count_grows_with_what_it_is_counted_among() {
    let mut graph = Graph::default();
    let n = graph.dimension("n", 0, 1 << 12, 1 << 22);
    let mask = graph.input("mask", DType::Bool, shape![n]);
    let found = compose::nonzero(&mut graph, mask, &Count::named("count"));
    let count = graph[found].shape[0].clone();
    let rows = graph
        .map(DType::F16, shape![count, 256], |graph, at| graph.at(found, &[at[0].clone(), 0.into()]).cast(DType::F32));
    let y = project(&mut graph, rows, 256);
    graph.output("y", y);

    let listing = listing(&graph);
    let rows = |n: usize| Dim::eval(&count, &class(&listing, &[&[n]]).typical, &[]);
    assert_eq!(rows(1 << 22), 1024 * rows(1 << 12), "{listing}");
}

#[test]
fn threads_choose_what_one_would() {
    // Its kernels take several steps each, so some shares start inside one.
    let (plan, target) =
        (Setup::fp16().plan(&decoder(DType::F16, 1, 17, &blank(DType::F16))), Target::usual(90).unwrap());
    let in_turn = Kernels::choose(&plan, &target, &[], |_| None).unwrap();
    assert!(in_turn.len() < plan.graph.nodes.len() && plan.graph.nodes.len() > 150);
    assert!(Kernels::estimated(&plan, &target, &[]).unwrap() == in_turn);
}
