//! Scatters that become a sort and a combination of runs, or a gather of the last updates.

use unstall_cuda_kernels::launch::Target;
use unstall_ir::reference::testing::random;
use unstall_ir::{Combine, DType, Dim, Expr, Graph, Op, Operand, Scalar, Tensor, ValueId, compose};

use crate::graphs::{emit, setup, shape};
use crate::harness::{Rig, Setup, compile_everywhere, gpu};

/// Layers of a graph network: each edge sends the row of `x` at its source to its target.
fn messages(dtype: DType, combine: Combine, [nodes, edges, columns]: [i64; 3], layers: usize) -> Graph {
    let mut g = Graph::default();
    let (n, e) = (g.dimension("n", 1, nodes, 4 * nodes), g.dimension("e", 0, edges, 4 * edges));
    let mut x = g.input("x", dtype, shape![n, columns]);
    let [source, target] = ["source", "target"].map(|name| g.input(name, DType::I64, shape![e]));
    for layer in 0..layers {
        let node =
            |g: &Graph, list: ValueId, at: &[Dim]| g.at(list, &at[..1]).index(&n, format!("layer {layer}").into());
        let offsets =
            Operand::new(shape![e, columns], |at| Expr::size(&at[1]) + node(&g, target, at) * Expr::size(columns));
        let updates =
            Operand::new(shape![e, columns], |at| g.gather(x, vec![node(&g, source, at), Expr::size(&at[1])]));
        x = g.map(dtype, shape![n, columns], |g, at| g.at(x, at));
        g.push(Op::Scatter { target: x, offsets, updates, combine: Some(combine) }, shape![e, columns], vec![]);
    }
    emit(&mut g, x);
    g
}

#[test]
fn runs_of_any_length_are_combined() {
    let cases = [
        (DType::F32, Combine::Sum, [300, 3000, 20], 2),
        (DType::I32, Combine::Max, [80, 9000, 1], 1),
        (DType::I32, Combine::Sum, [2000, 1500, 2], 1),
    ];
    for (dtype, combine, sizes, layers) in cases {
        let graph = messages(dtype, combine, sizes, layers);
        let names: Vec<&str> = setup(dtype).plan(&graph).graph.nodes.iter().map(|node| node.op.name()).collect();
        assert_eq!(names, [vec!["sort", "search"], vec!["segments"; layers]].concat());
        let call = |nodes: usize, edges: usize, target: fn(i64) -> i64| {
            let list =
                |of: &dyn Fn(i64) -> i64| Tensor::from_fn(DType::I64, vec![edges], |at| Scalar::Int(of(at as i64)));
            vec![random(dtype, &[nodes, sizes[2] as usize], 1), list(&|edge| edge * 7 % nodes as i64), list(&target)]
        };
        let calls = [
            call(3, 0, |_| 0),
            call(1, 1, |_| -1),
            call(5, 9, |edge| if edge == 4 { 5 } else { 0 }),
            call(257, 700, |edge| edge * edge % 251),
            // Two nodes have most of the edges.
            call(100, 6000, |edge| if edge % 5 == 0 { edge % 97 } else { 98 + edge % 2 }),
        ];
        setup(dtype).check(&graph, &calls);
    }
}

#[test]
fn replaced_rows_take_their_last_update_and_little_scratch_space() {
    for (dtype, columns) in [(DType::F32, 24), (DType::U8, 3)] {
        let mut g = Graph::default();
        let (n, e) = (g.dimension("n", 1, 300, 9000), g.dimension("e", 0, 200, 9000));
        let (list, new) = (g.input("at", DType::I64, shape![e]), g.input("new", dtype, shape![e, columns]));
        for name in ["keys", "values"] {
            let old = g.input(name, dtype, shape![n, columns]);
            let row = |at: &[Dim]| g.at(list, &at[..1]).index(&n, name.into());
            let offsets = Operand::new(shape![e, columns], |at| Expr::size(&at[1]) + row(at) * Expr::size(columns));
            let target = g.map(dtype, shape![n, columns], |g, at| g.at(old, at));
            g.push(Op::Scatter { target, offsets, updates: g.operand(new), combine: None }, shape![e, columns], vec![]);
            emit(&mut g, target);
        }
        let plan = setup(dtype).plan(&g);
        assert_eq!(plan.graph.nodes.iter().filter(|node| node.op.name() == "scatter").count(), 1, "{}", plan.graph);
        for task in &setup(dtype).listing(&plan, &Target::usual(90).unwrap()).classes[0].schedule.tasks {
            let (scratch, served) = task.most_scratch(&plan);
            assert!(scratch <= 4 * served, "{scratch} bytes for {served}");
        }
        let call = |rows: usize, updates: usize, row: fn(i64) -> i64| {
            let list = Tensor::from_fn(DType::I64, vec![updates], |at| Scalar::Int(row(at as i64)));
            let rows =
                [(updates, 1), (rows, 2), (rows, 3)].map(|(n, seed)| random(dtype, &[n, columns as usize], seed));
            [&[list], &rows[..]].concat()
        };
        let calls = [
            call(3, 0, |_| 0),
            call(5, 9, |at| at % 3 - 1),
            call(5, 9, |at| if at == 4 { 5 } else { 0 }),
            call(1500, 1200, |at| at * 7 % 1499),
            call(257, 1300, |at| at * at % 251),
        ];
        setup(dtype).check(&g, &calls);
    }
}

/// The positions of all but the last edge in the order of their targets, and their sources in that order.
fn sorted_edges(nodes: i64) -> Graph {
    let mut g = Graph::default();
    let (n, e) = (g.dimension("n", 1, nodes, 4 * nodes), g.dimension("e", 0, 9000, 36_000));
    g.input("x", DType::U8, shape![n]);
    let [source, target] = ["source", "target"].map(|name| g.input(name, DType::I64, shape![e]));
    let keys = Operand::new(shape![e, 1], |at| g.at(target, &at[..1]).index(&n, "edges".into()).cast(DType::U32));
    let order = compose::sort(&mut g, keys, (&e - 1).maximum(0), false);
    let sources = g.map(DType::I64, g[order].shape.clone(), |g, at| {
        g.gather(source, vec![g.at(order, at)]).index(&n, "edges".into())
    });
    [order, sources].into_iter().for_each(|value| emit(&mut g, value));
    g
}

#[test]
fn many_indices_are_sorted_by_parts_and_then_by_buckets() {
    let list = |edges: usize, of: &dyn Fn(usize) -> usize| {
        Tensor::from_fn(DType::I64, vec![edges], |at| Scalar::Int(of(at) as i64))
    };
    let call = |nodes: usize, edges: usize, target: &dyn Fn(usize) -> usize| {
        vec![random(DType::U8, &[nodes], 1), list(edges, &|at| at * at * 7 % nodes), list(edges, target)]
    };
    // Keys of two bytes and of three. A card may be taken to be so small that a part has several tiles.
    for (usual, multiprocessors) in [(16_384, 132), (20_000, 3)] {
        let (graph, setup) = (sorted_edges(usual), Setup::fp32());
        let listing = |card: &Target| setup.listing(&setup.plan(&graph), &Target { multiprocessors, ..*card });
        assert!(listing(&Target::usual(90).unwrap()).to_string().contains("sort_indices buckets"));
        compile_everywhere(listing);
        let Some(device) = gpu() else { continue };
        let most = 4 * usual as usize;
        let mut wrong_source = call(300, 5000, &|at| at % 300);
        wrong_source[1] = list(5000, &|at| if at == 4321 { 300 } else { 0 });
        let calls = [
            call(3, 0, &|_| 0),
            call(1, 1, &|_| 0),
            call(9, 2049, &|at| at * at * 13 % 9),
            call(256, 20_000, &|at| 255 - at * at % 256),
            call(257, 8999, &|at| at * 31 % 257),
            call(most, 36_000, &|at| most - 1 - at * at * 13 % most),
            // One bucket has most of the keys.
            call(most - 7, 9001, &|at| if at % 4 == 0 { at * 5 } else { at * 11 % 500 }),
            call(300, 5000, &|at| if at == 1234 { 300 } else { at % 300 }),
            wrong_source,
        ];
        Rig::new(device, listing(&device.target())).check(&graph, &calls, 0.0);
    }
}

#[test]
fn an_input_that_is_gathered_many_times_is_rounded_once() {
    let network = |edges: i64| {
        let mut g = messages(DType::F32, Combine::Sum, [500, edges, 128], 1);
        let sums = g.outputs.pop().unwrap().value;
        let weights = g.constant(random(DType::F32, &[128, 16], 2));
        let product = Op::MatMul { a: g.operand(sums), b: g.operand(weights) };
        let y = g.compute(DType::F32, shape![g[sums].shape[0], 16], product);
        emit(&mut g, y);
        g
    };
    let gathered = |setup: Setup, edges: i64| {
        let graph = &setup.plan(&network(edges)).graph;
        let mut inputs =
            graph.nodes.iter().filter(|node| node.op.name() == "segments").map(|node| node.op.operands()[1]);
        let reads = inputs.next().unwrap().expr.reads();
        reads.into_iter().map(|value| graph[value].dtype).find(|dtype| dtype.is_float()).unwrap()
    };
    assert_eq!(gathered(Setup::fp16(), 80_000), DType::F16);
    assert_eq!(gathered(Setup::fp16(), 2000), DType::F32);
    assert_eq!(gathered(Setup::fp32(), 80_000), DType::F32);
    let list = |by: usize| Tensor::from_fn(DType::I64, vec![700], |at| Scalar::Int((at * at * by % 61) as i64));
    Setup::fp16().check(&network(80_000), &[vec![random(DType::F32, &[61, 128], 1), list(7), list(13)]]);
}
