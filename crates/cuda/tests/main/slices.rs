//! Layers that each read a slice of one wide matrix share their kernels.

use std::collections::BTreeSet;

use unstall_cuda_kernels::families::attention::Heads;
use unstall_cuda_kernels::launch::Target;
use unstall_ir::{Attention, DType, Dim, Expr, Graph, Node, Op, Operand, ValueId, Zeroed};

use crate::few_rows::{floats, project};
use crate::graphs::{calls, emit, shape};
use crate::harness::{Setup, wgmma_rig};

const WIDTH: i64 = 64;
/// With few rows, the layers join in one kernel.
const FEW_ROWS: i64 = 200;
const MANY_ROWS: i64 = 60_000;

/// Gets what the layer before gave, the projection, and the first of its own `2 * WIDTH` columns there.
type Layer = fn(&mut Graph, ValueId, ValueId, i64) -> ValueId;

/// For each of `counts`, a projection of a text and so many layers. Every layer's result is an output.
fn layers(rows: i64, counts: &[i64], layer: Layer) -> Graph {
    let mut graph = Graph::default();
    let [rows, tokens] = [("rows", rows), ("tokens", 200)].map(|(name, most)| graph.dimension(name, 1, most, most));
    let mut x = graph.input("x", DType::F32, shape![rows, WIDTH]);
    for (number, &count) in counts.iter().enumerate() {
        let text = graph.input(&format!("text{number}"), DType::F32, shape![tokens, WIDTH]);
        let all = project(&mut graph, text, (2 * WIDTH * count) as usize, &floats(DType::F32, false));
        for own in 0..count {
            x = layer(&mut graph, x, all, 2 * WIDTH * own);
            let turned = graph.transpose(x, &[1, 0]);
            emit(&mut graph, turned);
        }
    }
    graph
}

/// Reads forwards and backwards, in a row that follows its own and in a fixed one, and under a condition.
fn modulated(graph: &mut Graph, x: ValueId, all: ValueId, first: i64) -> ValueId {
    let (y, tokens) = (project(graph, x, WIDTH as usize, &floats(DType::F32, false)), graph[all].shape[0].clone());
    graph.map(DType::F32, graph[y].shape.clone(), |graph, at| {
        let scale = graph.at(all, &[at[0].modulo(&tokens), &at[1] + first]);
        let shift = graph.at(all, &[0.into(), Dim::from(first + 2 * WIDTH - 1) - &at[1]]);
        let shift = Expr::flag(at[1].below(37)).select(&shift, &shift.like(0.0));
        (graph.at(y, at) + scale + shift) * Expr::number(DType::F32, 0.125)
    })
}

fn attending(graph: &mut Graph, x: ValueId, all: ValueId, first: i64) -> ValueId {
    let (q, rows, tokens) = (
        project(graph, x, WIDTH as usize, &floats(DType::F32, false)),
        graph[x].shape[0].clone(),
        graph[all].shape[0].clone(),
    );
    let head = |value, rows: &Dim, first: i64| {
        Operand::new(shape![1, 1, *rows, WIDTH], |at| graph.at(value, &[at[2].clone(), &at[3] + first]))
    };
    let product = Expr::result(DType::F32);
    let score = Operand::new(shape![1, 1, rows, tokens], |_| &product * product.like(1.0 / 128.0));
    let (q, k, v) = (head(q, &rows, 0), head(all, &tokens, first), head(all, &tokens, first + WIDTH));
    let heads = Attention { q, k, v, score, sink: None, zeroed: Zeroed::Never };
    let y = graph.compute(DType::F32, shape![1, 1, rows, WIDTH], Op::Attention(Box::new(heads)));
    graph.reshape(y, shape![rows, WIDTH])
}

/// The distinct kernels that read slices.
fn kernels(counts: &[i64], layer: Layer) -> usize {
    let plan = Setup::fp16().plan(&layers(MANY_ROWS, counts, layer));
    assert_eq!(plan.sliced.len(), counts.len());
    let listing = Setup::fp16().listing(&plan, &Target::usual(90).unwrap());
    let readers = listing.classes[0].entries.iter().filter(|entry| {
        let nodes = &plan.graph.nodes[entry.launch.steps.clone()];
        nodes.iter().flat_map(Node::reads).any(|value| plan.sliced.contains(&value))
    });
    readers.map(|entry| entry.source).collect::<BTreeSet<_>>().len()
}

#[test]
fn more_layers_need_no_more_kernels() {
    assert_eq!(kernels(&[4], modulated), kernels(&[5, 9], modulated));
    assert_eq!(kernels(&[4], attending), kernels(&[9], attending));
}

#[test]
fn each_layer_reads_its_own_slice() {
    let sizes = [[1, 1], [3, 77], [200, 130]];
    for graph in
        [layers(FEW_ROWS, &[4], modulated), layers(MANY_ROWS, &[4, 5], modulated), layers(FEW_ROWS, &[4, 5], attending)]
    {
        let calls = calls(&graph, ["rows", "tokens"], &sizes);
        for setup in [Setup::fp32(), Setup::fp16(), Setup::fp16().mma()] {
            setup.check(&graph, &calls);
        }
    }
    let (graph, setup) = (layers(FEW_ROWS, &[4], attending), Setup::fp16());
    if let Some(mut rig) = wgmma_rig::<Heads>(&setup.plan(&graph), "192x96") {
        rig.check(&graph, &calls(&graph, ["rows", "tokens"], &sizes), setup.tolerance);
    }
}
