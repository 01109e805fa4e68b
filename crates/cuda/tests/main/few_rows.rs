//! Products of a few rows, with the norm before them.

use unstall_cuda_kernels::launch::Target;
use unstall_cuda_kernels::listing::Kernels;
use unstall_cuda_kernels::{Choice, Listing, Step};
use unstall_ir::{Attention, DType, Expr, Graph, NormKind, Op, Operand, Tensor, Unary, ValueId, Zeroed};
use unstall_schedule::classes::Classes;

use crate::gemm_graphs::{biased, counted_rows, weights};
use crate::graphs::{calls, emit, shape};
use crate::harness::{Rig, Setup, compile_everywhere, gpu};

/// Gives a matrix of weights for a depth and a number of columns.
pub type Matrix<'a> = &'a dyn Fn(&mut Graph, usize, usize) -> Operand;

pub const RMS: NormKind = NormKind::Rms { epsilon: 1e-5 };
const STANDARD: NormKind = NormKind::Standard { epsilon: 1e-5 };
pub const SHAPES: [&str; 2] = ["8w", "4w"];

pub fn project(g: &mut Graph, x: ValueId, columns: usize, matrix: Matrix) -> ValueId {
    let b = matrix(g, g[x].shape[1].max_value() as usize, columns);
    g.compute(g[x].dtype, vec![g[x].shape[0].clone(), b.shape[1].clone()], Op::MatMul { a: g.operand(x), b })
}

pub fn normalise(g: &mut Graph, x: ValueId, kind: NormKind) -> ValueId {
    let y = g.compute(g[x].dtype, g[x].shape.clone(), Op::Norm { kind, axes: 1, input: g.operand(x) });
    biased(g, y, |_, _, y| y)
}

/// A gated feed-forward, plus `residual`.
pub fn gated(g: &mut Graph, [x, residual]: [ValueId; 2], hidden: usize, matrix: Matrix) -> ValueId {
    let [gate, up] = [(); 2].map(|()| project(g, x, hidden, matrix));
    let y = g.map(g[x].dtype, g[gate].shape.clone(), |g, at| g.at(gate, at).unary(Unary::Sigmoid) * g.at(up, at));
    let y = project(g, y, g[x].shape[1].max_value() as usize, matrix);
    g.map(g[x].dtype, g[x].shape.clone(), |g, at| g.at(y, at) + g.at(residual, at))
}

/// A norm and three products of it; and another norm, which a gated feed-forward is added to.
pub fn block(dtype: DType, [usual, width]: [i64; 2], kind: NormKind, matrix: Matrix) -> Graph {
    let mut g = Graph::default();
    let rows = g.dimension("rows", 0, usual, usual.max(19));
    let x = g.input("x", dtype, vec![rows, width.into()]);
    let y = normalise(&mut g, x, kind);
    for columns in [40, 12, 36] {
        let y = project(&mut g, y, columns, matrix);
        let y = biased(&mut g, y, |_, _, y| y);
        emit(&mut g, y);
    }
    let x = g.map(dtype, g[x].shape.clone(), |g, at| g.at(x, at).unary(Unary::Abs));
    let y = normalise(&mut g, x, kind);
    let y = gated(&mut g, [y, y], 56, matrix);
    emit(&mut g, y);
    g
}

/// Q and K of heads of 32 with a rotary embedding, by heads; and V.
pub fn rotary(dtype: DType, usual: i64, matrix: Matrix) -> Graph {
    rotary_of(dtype, usual, |g, x, _, columns| (project(g, x, columns, matrix), 0))
}

/// `part` is given the input and some of the columns of Q, K and V in all. It says in which matrix those are, and where.
fn rotary_of(
    dtype: DType,
    usual: i64,
    mut part: impl FnMut(&mut Graph, ValueId, i64, usize) -> (ValueId, i64),
) -> Graph {
    let mut g = Graph::default();
    let rows = g.dimension("rows", 0, usual, 70);
    let x = g.input("x", dtype, shape![rows, 1096]);
    let [cosines, sines] = ["cosines", "sines"].map(|name| g.input(name, dtype, shape![rows, 32]));
    let x = normalise(&mut g, x, RMS);
    let [q, k, (v, start)] = [(0, 96), (96, 32), (128, 32)].map(|(start, columns)| part(&mut g, x, start, columns));
    for ((y, start), heads) in [(q, 3), (k, 1)] {
        let y = g.map(dtype, shape![heads, rows, 32], |g, at| {
            let own = |shift: i64| g.at(y, &[at[1].clone(), &at[0] * 32 + &at[2] + shift + start]);
            let turned = Expr::flag(at[2].below(16)).select(&own(16).unary(Unary::Neg), &own(-16));
            own(0) * g.at(cosines, &at[1..]) + turned * g.at(sines, &at[1..])
        });
        emit(&mut g, y);
    }
    let v = g.map(dtype, shape![rows, 32], |g, at| g.at(v, &[at[0].clone(), &at[1] + start]));
    emit(&mut g, v);
    g
}

pub fn floats(dtype: DType, by_column: bool) -> impl Fn(&mut Graph, usize, usize) -> Operand {
    move |g, depth, columns| {
        let matrix = weights(g, dtype, &if by_column { [columns, depth] } else { [depth, columns] });
        g.permuted(matrix, &if by_column { [1, 0] } else { [0, 1] })
    }
}

/// Compiles and runs a graph on a card so small that blocks take many tiles each, with both instruction sets. A few
/// rows are streamed, whatever the estimates say. `expect` is given the kernels of each card, by name and detail.
pub fn check(setup: &Setup, graph: &Graph, calls: &[Vec<Tensor>], expect: impl Fn(&Target, Vec<String>) -> bool) {
    let plan = setup.plan(graph);
    let listing = |setup: &Setup, card: &Target| {
        let listing = setup.listing(&plan, &Target { multiprocessors: 3, ..card.clone() });
        let listing = in_shapes(&listing, &SHAPES[..1]);
        let names = listing.classes[0].entries.iter().map(|own| format!("{} {}", own.launch.entry, own.launch.detail));
        assert!(!setup.suits(card) || expect(card, names.collect()), "{}\n{listing}", plan.graph);
        listing
    };
    compile_everywhere(|card| listing(setup, card));
    let Some(device) = gpu() else { return };
    let listings = [setup, &setup.clone().mma()].map(|setup| listing(setup, &device.target()));
    let differ = listings[0].classes[0].entries.iter().any(|own| own.launch.entry == "gemm_wgmma");
    for listing in listings.into_iter().take(1 + usize::from(differ)) {
        Rig::new(device, listing).check(graph, calls, setup.tolerance);
    }
}

pub fn count(names: &[String], part: &str) -> usize {
    names.iter().filter(|name| name.contains(part)).count()
}

/// A class for each of `shapes`, which every product of a few rows takes if it can.
pub fn in_shapes(listing: &Listing, shapes: &[&str]) -> Listing {
    let (plan, Classes { classes, measures }) = (&listing.plan, Listing::classes(&listing.plan));
    let kernels = |shape: &&str| {
        let is_it = |choice: &Choice| choice.configuration().contains(&format!("r{shape})"));
        let prefer = |step: Step| Choice::best(step, usize::MAX).into_iter().find(is_it);
        Kernels::choose(plan, &listing.target, &classes[0].typical, prefer).unwrap()
    };
    let each = Classes { classes: vec![classes[0].clone(); shapes.len()], measures };
    Listing::with_kernels(plan.clone(), &listing.target, each, shapes.iter().map(kernels).collect()).unwrap()
}

/// The width is too great for a chain, and ends within a step.
fn check_block(setup: Setup, dtype: DType, usual: i64, kind: NormKind, by_column: bool) {
    let graph = block(dtype, [usual, 1096], kind, &floats(dtype, by_column));
    let calls = calls(&graph, ["rows"], &[[usual], [0], [usual + 3]]);
    check(&setup, &graph, &calls, |_, names| {
        count(&names, "gemm_stream") == 3 && count(&names, "normed") == if usual <= 8 { 2 } else { 0 }
    });
}

#[test]
fn narrow_weights_with_either_norm() {
    check_block(Setup::fp16(), DType::F16, 1, RMS, false);
    check_block(Setup::bf16(), DType::F32, 7, STANDARD, true);
}

#[test]
fn sixteen_rows() {
    check_block(Setup::fp16(), DType::F16, 16, RMS, true);
}

#[test]
fn exact_weights_in_either_order() {
    check_block(Setup::fp32(), DType::F32, 1, STANDARD, false);
    check_block(Setup::fp32(), DType::F32, 9, RMS, true);
}

#[test]
fn rotary_embeddings_are_epilogues() {
    for (setup, dtype, usual, kernels) in
        [(Setup::fp16(), DType::F16, 1, 1), (Setup::fp32(), DType::F32, 2, 1), (Setup::fp16(), DType::F16, 40, 4)]
    {
        let graph = rotary(dtype, usual, &floats(dtype, false));
        check(&setup, &graph, &calls(&graph, ["rows"], &[[usual + 1]]), |_, names| names.len() == kernels);
    }
}

#[test]
fn the_steps_behind_a_joined_product_are_one_kernel() {
    let mut joined = None;
    let graph = rotary_of(DType::F16, 1, |g, x, start, _| {
        (*joined.get_or_insert_with(|| project(g, x, 160, &floats(DType::F16, false))), start)
    });
    check(&Setup::fp16(), &graph, &calls(&graph, ["rows"], &[[1], [0], [19]]), |_, names| names.len() == 2);
}

#[test]
fn norms_of_heads_and_their_rotary_embeddings_are_one_kernel() {
    for (setup, dtype, kind) in [(Setup::fp16(), DType::F16, RMS), (Setup::fp32(), DType::F32, STANDARD)] {
        let graph = rotary_of(dtype, 2, |g, x, start, columns| {
            let y = project(g, x, columns, &floats(dtype, false));
            let (rows, heads) = (g[y].shape[0].clone(), columns as i64 / 32);
            let input = Operand::new(shape![rows, heads, 32], |at| g.at(y, &[at[0].clone(), &at[1] * 32 + &at[2]]));
            let z = g.compute(dtype, input.shape.clone(), Op::Norm { kind, axes: 1, input });
            let z = biased(g, z, |_, _, z| z);
            let z = g.map(dtype, g[y].shape.clone(), |g, at| {
                g.at(z, &[at[0].clone(), at[1].floor_div(32), at[1].modulo(32)])
            });
            (if start < 128 { z } else { y }, 0)
        });
        check(&setup, &graph, &calls(&graph, ["rows"], &[[2], [0], [19]]), |_, names| names.len() == 2);
    }
}

#[test]
fn tf32_weights() {
    check_block(Setup { tf32: true, ..Setup::fp32() }.tolerance(4e-3), DType::F32, 2, RMS, true);
}

#[test]
fn rows_counted_on_the_device_under_a_predicate() {
    let graph = counted_rows(3);
    let calls = calls(&graph, ["rows", "on"], &[[70, 1], [0, 1], [5, 1], [5, 0]]);
    check(&Setup::fp16(), &graph, &calls, |_, names| count(&names, "gemm_stream") == 1);
}

#[test]
fn every_shape_of_ring() {
    let Some(device) = gpu() else { return };
    let (setup, graph) = (Setup::fp16(), block(DType::F16, [2, 2048], RMS, &floats(DType::F16, true)));
    let listing = setup.listing(&setup.plan(&graph), &Target { multiprocessors: 3, ..device.target() });
    let (listing, calls) = (in_shapes(&listing, &SHAPES), calls(&graph, ["rows"], &[[3]]));
    assert!(listing.classes.len() > 1, "{listing}");
    Rig::new(device, listing).check(&graph, &calls, setup.tolerance);
}

/// A deep product, whose result is the four queries of one head.
fn one_head(keys: i64) -> Graph {
    let (mut g, dtype) = (Graph::default(), DType::F16);
    let keys = g.dimension("keys", 0, keys, keys);
    let x = g.input("x", dtype, shape![1, 3072]);
    let cache = g.input("cache", dtype, shape![1, 1, keys, 64]);
    let x = g.map(dtype, shape![1, 3072], |g, at| g.at(x, at).unary(Unary::Abs));
    let q = project(&mut g, x, 256, &floats(dtype, true));
    let q = Operand::new(shape![1, 1, 4, 64], |at| g.at(q, &[0.into(), &at[2] * 64 + &at[3]]));
    let score = Operand::new(shape![1, 1, 4, keys], |_| Expr::result(DType::F32));
    let heads = Attention { q, k: g.operand(cache), v: g.operand(cache), score, sink: None, zeroed: Zeroed::Never };
    let y = g.compute(dtype, shape![1, 1, 4, 64], Op::Attention(Box::new(heads)));
    emit(&mut g, y);
    g
}

#[test]
fn a_long_cache_is_split_over_the_card_behind_a_paced_stream() {
    let Some(device) = gpu() else { return };
    let (setup, graph) = (Setup::fp16(), one_head(2600));
    let listing = setup.listing(&setup.plan(&graph), &Target { multiprocessors: 20, ..device.target() });
    assert!(device.target().arch != 90 || listing.to_string().contains("split in scratch"), "{listing}");
    Rig::new(device, listing).check(&graph, &calls(&graph, ["keys"], &[[2600], [300], [0]]), setup.tolerance);
}

#[test]
fn a_decoders_kernels_each_take_one_of_two_places_on_every_multiprocessor() {
    let (setup, card) = (Setup::fp16(), Target::usual(90).unwrap());
    for keys in [100, 2600] {
        let listing = setup.listing(&setup.plan(&one_head(keys)), &card);
        let launches = listing.classes[0].entries.iter().map(|entry| &entry.launch);
        let spread = launches.filter(|own| own.max_blocks >= 128 && own.shared_bytes > 0);
        let blocks: Vec<u32> = spread.map(|own| (card.shared_bytes + 1024) / (own.shared_bytes + 1024)).collect();
        assert_eq!(blocks, [2, 1], "{listing}");
    }
}

#[test]
fn the_estimates_stream_a_few_rows_only() {
    for (usual, arch, streams) in [(1, 90, 1), (8, 90, 1), (8, 86, 1), (17, 90, 0)] {
        let (setup, graph) = (Setup::fp16(), rotary(DType::F16, usual, &floats(DType::F16, true)));
        let listing = setup.listing(&setup.plan(&graph), &Target::usual(arch).unwrap());
        let found = listing.classes[0].entries.iter().filter(|entry| entry.launch.entry == "gemm_stream");
        assert_eq!(found.count(), streams, "{listing}");
    }
}

#[test]
fn a_product_without_weights_does_not_add_rows_to_a_pass() {
    let mut graph = rotary(DType::F16, 1, &floats(DType::F16, true));
    let [a, b] = [("a", shape![32, 2]), ("b", shape![2, 3])].map(|(name, shape)| graph.input(name, DType::F32, shape));
    let angles = graph.compute(DType::F32, shape![32, 3], Op::MatMul { a: graph.operand(a), b: graph.operand(b) });
    emit(&mut graph, angles);
    let listing = Setup::fp16().listing(&Setup::fp16().plan(&graph), &Target::usual(90).unwrap());
    assert!(listing.classes[0].entries.iter().any(|entry| entry.launch.detail.starts_with("1r")), "{listing}");
}
