//! Scatters that become a sort and a combination of runs, or a gather of the last updates.

use unstall_cuda_kernels::launch::Target;
use unstall_ir::reference::testing::random;
use unstall_ir::{Combine, DType, Dim, Expr, Graph, Op, Operand, Scalar, Tensor, ValueId};

use crate::graphs::{emit, setup, shape};
use crate::harness::{Rig, gpu};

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

#[test]
fn many_indices_are_sorted_in_a_launch_for_each_byte() {
    // The card is taken to be so small that a part has several tiles.
    let (graph, setup) = (messages(DType::I32, Combine::Sum, [20_000, 9000, 1], 1), setup(DType::I32));
    let small = |card: Target| setup.listing(&setup.plan(&graph), &Target { multiprocessors: 3, ..card });
    assert!(small(Target::usual(90).unwrap()).to_string().contains("sort_indices phase 4"));
    let Some(device) = gpu() else { return };
    let call = |(nodes, edges): (usize, usize)| {
        let list =
            |by: usize| Tensor::from_fn(DType::I64, vec![edges], |at| Scalar::Int((at * at * by % nodes) as i64));
        vec![random(DType::I32, &[nodes, 1], 1), list(7), list(13)]
    };
    Rig::new(device, small(device.target())).check(&graph, &[(9, 2049), (70_001, 8999)].map(call), 0.0);
}
