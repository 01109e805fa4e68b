//! Rounds an input to 16 bits once, where a scatter gathers each of its rows many times for a result that is rounded too.

use unstall_ir::{DType, Dim, Expr, Graph, Kind, Node, Op, Store, ValueId};

use crate::analysis::{Uses, typical_symbols};

/// The copy moves one and a half times the input's bytes and takes a launch, and halves the bytes of every gather. These
/// estimate how often the rows must be gathered, and how many elements in all, to make up for it.
const LEAST_REUSE: i64 = 6;
const LEAST_ELEMENTS: i64 = 1 << 23;

pub fn narrow_gathered(graph: &mut Graph, to: DType) {
    let (uses, typical) = (Uses::of(graph), typical_symbols(graph));
    for mut node in std::mem::take(&mut graph.nodes) {
        if let Some(wide) = wide_source(graph, &uses, &node, to, &typical) {
            let (narrow, shape) = (graph.value(to, graph[wide].shape.clone()), vec![graph[wide].elements()]);
            let offset = Dim::dense_offset(&shape);
            let copy = Store { value: narrow, expr: Expr::load(wide, DType::F32, offset.clone(), None), offset };
            graph.nodes.push(Node { op: Op::Map, shape, stores: vec![copy], ..node.clone() });
            if let Op::Segments { input, .. } = &mut node.op
                && let Kind::Load { offset, indirect, .. } = input.expr.kind()
            {
                input.expr = Expr::load(narrow, DType::F32, offset.clone(), indirect.clone());
            }
        }
        graph.nodes.push(node);
    }
}

/// The input whose rows the node combines as they are. Arithmetic on them could magnify their rounding.
fn wide_source(graph: &Graph, uses: &Uses, node: &Node, to: DType, typical: &[i64]) -> Option<ValueId> {
    let Op::Segments { input, .. } = &node.op else { return None };
    let &Kind::Load { value, .. } = input.expr.kind() else { return None };
    let [gathered, own] = [Dim::product(&input.shape), graph[value].elements()].map(|size| size.eval(typical, &[]));
    let is_input = uses.ports[value.index()] && uses.writers[value.index()].is_empty();
    let rounds = node.writes().iter().all(|&result| graph[result].dtype == to) && !graph.keeps(node);
    let pays = gathered >= LEAST_ELEMENTS.max(own.saturating_mul(LEAST_REUSE));
    (graph[value].dtype == DType::F32 && is_input && rounds && pays).then_some(value)
}
