//! Chooses the order of each value's axes in memory, and turns elements into loads.
//!
//! A value that a product reads takes the product's order, which makes images channels-last. Any other follows the
//! value that its writer mostly reads, so that an order spreads through pooling, resizing and concatenation. A table that
//! larger maps read again and again, such as the cosines of a rotary embedding, takes their order.

use unstall_ir::{Dim, Expr, Graph, InPlace, Kind, Node, Op, Value, ValueId};

use crate::analysis::{Uses, as_view, map_elements};

/// The load of an element of a dense value.
pub fn dense_load(id: ValueId, value: &Value, index: &[Expr]) -> Expr {
    let known: Vec<Dim> = index.iter().map(|at| at.as_dim().unwrap_or_else(|| 0.into())).collect();
    let gathered = index.iter().zip(Dim::strides(&value.shape)).filter(|(at, _)| at.as_dim().is_none());
    let indirect = gathered.map(|(at, stride)| at * Expr::size(stride)).reduce(|sum, part| sum + part);
    Expr::load(id, value.dtype, Dim::flatten(&known, &value.shape), indirect)
}

pub fn permute<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis].clone()).collect()
}

pub fn lay_out(graph: &mut Graph) {
    let uses = Uses::of(graph);
    // By value: its axes from the outermost to the innermost.
    let mut orders: Vec<Vec<usize>> = graph.values.iter().map(|value| (0..value.shape.len()).collect()).collect();
    let mut states = Vec::new();
    for (value, axis) in graph.in_place().flat_map(|(ports, in_place)| ports.map(|value| (value, in_place.axis))) {
        orders[value.index()] = InPlace::stored(axis, &orders[value.index()]);
        states.push((value, graph[value].shape.clone()));
    }
    let defined: Vec<Option<ValueId>> = graph.nodes.iter().map(|node| uses.defined_by(graph, node)).collect();
    for (node, value) in graph.nodes.iter().zip(&defined) {
        let Some(value) = value.filter(|_| node.op.matrices() == 0) else { continue };
        let wanted = uses.readers[value.index()].iter().find_map(|&reader| wanted_by(&graph.nodes[reader], value));
        if let Some(order) = wanted.or_else(|| followed_by(graph, node, &orders)) {
            orders[value.index()] = order;
        }
    }

    for (node, value) in graph.nodes.iter().zip(&defined).rev() {
        let Some(value) = value.filter(|_| node.op == Op::Map) else { continue };
        let of_reader = |&reader: &usize| repeated_by(&graph.nodes[reader], &orders[defined[reader]?.index()], value);
        let all: Option<Vec<_>> = uses.readers[value.index()].iter().map(of_reader).collect();
        if let Some(order) = all.and_then(|all| all.into_iter().next()) {
            orders[value.index()] = order;
        }
    }

    for (value, order) in graph.values.iter_mut().zip(&orders) {
        value.shape = permute(&value.shape, order);
    }
    let values = &graph.values;
    for (node, value) in graph.nodes.iter_mut().zip(defined) {
        map_elements(node, |read, index| {
            Some(dense_load(read, &values[read.index()], &permute(index, &orders[read.index()])))
        });
        if let Some(value) = value {
            let index = permute(&Dim::axes(&node.shape), &orders[value.index()]);
            node.stores[0].offset = Dim::flatten(&index, &values[value.index()].shape);
        }
    }
    // A port's shape is the one that calls are checked against.
    states.into_iter().for_each(|(value, shape)| graph.values[value.index()].shape = shape);
}

/// The order in which a product's first matrix goes through the value.
fn wanted_by(reader: &Node, value: ValueId) -> Option<Vec<usize>> {
    let first = match &reader.op {
        Op::MatMul { a, .. } => a,
        Op::Conv(conv) => &conv.image,
        _ => return None,
    };
    let (_, index) = as_view(&first.expr).filter(|(read, _)| *read == value)?;
    Some(sorted_by(index.iter().map(|at| at.axis_mask().checked_ilog2().map(|axis| axis as usize)).collect()))
}

/// The order in which a map goes through the value, if it does so more than once. `own` is the order of its result.
fn repeated_by(reader: &Node, own: &[usize], value: ValueId) -> Option<Vec<usize>> {
    let mut found = None;
    reader.stores.first().filter(|_| reader.op == Op::Map)?.expr.visit(&mut |part| {
        if let Kind::Element { value: read, index } = part.kind()
            && *read == value
            && (0..own.len()).any(|axis| part.axis_mask() >> axis & 1 == 0 && !reader.shape[axis].is(1))
        {
            let place = |at: &Expr| own.iter().rposition(|&axis| at.axis_mask() >> axis & 1 == 1);
            found = Some(sorted_by(index.iter().map(place).collect()));
        }
    });
    found
}

/// The node's axes in the order that its widest read has them in memory.
fn followed_by(graph: &Graph, node: &Node, orders: &[Vec<usize>]) -> Option<Vec<usize>> {
    if !matches!(node.op, Op::Map | Op::Reduce { .. } | Op::Norm { .. }) {
        return None;
    }
    let own = (1u64 << node.shape.len()) - 1;
    let mut candidates = Vec::new();
    for expr in node.exprs() {
        expr.visit(&mut |part| {
            if let Kind::Element { value, index } = part.kind() {
                let stored = permute(index, &orders[value.index()]);
                let places =
                    (0..node.shape.len()).map(|axis| stored.iter().rposition(|at| at.axis_mask() >> axis & 1 == 1));
                let order = sorted_by(places.collect());
                let rank =
                    ((part.axis_mask() & own).count_ones(), graph[*value].constant.is_none(), !order.is_sorted());
                candidates.push((rank, order));
            }
        });
    }
    let ((axes, ..), order) = candidates.into_iter().max_by_key(|(rank, _)| *rank)?;
    // A read that is broadcast says nothing about the axes that it lacks.
    (axes as usize == node.shape.iter().filter(|extent| !extent.is(1)).count()).then_some(order)
}

/// Positions in the order of their keys. One without a key stays behind its left neighbour.
fn sorted_by(mut keys: Vec<Option<usize>>) -> Vec<usize> {
    for position in 1..keys.len() {
        keys[position] = keys[position].or(keys[position - 1]);
    }
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by_key(|&position| keys[position]);
    order
}
