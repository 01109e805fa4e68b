//! Rounds an input to 16 bits once, where a scatter gathers each of its rows many times for a result that is rounded too.

use unstall_ir::{DType, Dim, Expr, Graph, Kind, Node, Op, ValueId};

use crate::analysis::{Uses, node_like, typical_symbols};

/// The copy moves one and a half times the input's bytes and takes a launch, and halves the bytes of every gather. These
/// estimate how often the rows must be gathered, and how many elements in all, to make up for it.
const LEAST_REUSE: i64 = 6;
const LEAST_ELEMENTS: i64 = 1 << 23;
/// The maps that may lie between the totals and their rounding: the one that adds them to the target, and two more.
const MAPS: usize = 3;

/// `exact` says, by value, what must not be rounded.
pub fn narrow_gathered(graph: &mut Graph, uses: &Uses, to: DType, exact: &[bool]) {
    let (typical, mut copies) = (typical_symbols(graph), Vec::<Node>::new());
    for position in 0..graph.nodes.len() {
        let source = wide_source(graph, uses, &graph.nodes[position], to, &typical);
        let Some(wide) = source.filter(|wide| !exact[wide.index()]) else { continue };
        let known = copies.iter().find(|copy| copy.reads() == [wide]).map(|copy| copy.writes()[0]);
        let narrow = known.unwrap_or_else(|| graph.value(to, graph[wide].shape.clone()));
        if known.is_none() {
            let copy = node_like(graph, &graph.nodes[position], Op::Map, narrow, graph.operand(wide).expr);
            copies.push(Node { when: 1.into(), ..copy });
            uses.readers[wide.index()].iter().for_each(|&reader| share(graph, reader, [wide, narrow]));
        }
        if let Op::Segments { input, .. } = &mut graph.nodes[position].op {
            input.expr = moved(&input.expr, [wide, narrow]);
        }
    }
    graph.nodes.splice(..0, copies);
}

/// The input whose rows the node combines as they are. Arithmetic on them could magnify their rounding.
fn wide_source(graph: &Graph, uses: &Uses, node: &Node, to: DType, typical: &[i64]) -> Option<ValueId> {
    let Op::Segments { input, .. } = &node.op else { return None };
    let &Kind::Element { value, .. } = input.expr.kind() else { return None };
    let is_input = graph[value].dtype == DType::F32 && uses.ports[value.index()];
    let [gathered, own] = [Dim::product(&input.shape), graph[value].elements()].map(|size| size.eval(typical, &[]));
    let pays = gathered >= LEAST_ELEMENTS.max(own.saturating_mul(LEAST_REUSE));
    (is_input && uses.writers[value.index()].is_empty() && pays && is_rounded(graph, uses, node, to, MAPS))
        .then_some(value)
}

/// Whether all that the node stores is rounded, at once or after so many `maps`.
fn is_rounded(graph: &Graph, uses: &Uses, node: &Node, to: DType, maps: usize) -> bool {
    node.writes().into_iter().all(|value| {
        let mut readers = uses.readers[value.index()].iter().map(|&reader| &graph.nodes[reader]);
        let rounds = |reader: &Node| reader.op == Op::Map && is_rounded(graph, uses, reader, to, maps - 1);
        graph[value].dtype == to || maps > 0 && !uses.ports[value.index()] && readers.all(rounds)
    })
}

/// Has a node read the copy wherever it would only round the input itself.
fn share(graph: &mut Graph, position: usize, [wide, narrow]: [ValueId; 2]) {
    let (node, values) = (&mut graph.nodes[position], &graph.values);
    let matrices = if node.exact { 0 } else { node.op.matrices() };
    let operands = node.op.operands_mut().into_iter().take(matrices).map(|matrix| &mut matrix.expr);
    let stores =
        node.stores.iter_mut().filter(|store| values[store.value.index()].dtype == values[narrow.index()].dtype);
    operands.chain(stores.map(|store| &mut store.expr)).for_each(|expr| *expr = moved(expr, [wide, narrow]));
}

/// With the elements of `wide` that it gives unchanged taken from `narrow`.
fn moved(expr: &Expr, [wide, narrow]: [ValueId; 2]) -> Expr {
    match expr.kind() {
        Kind::Element { value, index } if *value == wide => Expr::element(narrow, DType::F32, index.to_vec()),
        Kind::Select(condition, a, b) if condition.as_dim().is_some() => {
            condition.select(&moved(a, [wide, narrow]), &moved(b, [wide, narrow]))
        }
        _ => expr.clone(),
    }
}
