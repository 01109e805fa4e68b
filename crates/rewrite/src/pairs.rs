//! Restates a map that mixes a product's columns in pairs, as a rotary embedding does, so that it can be an epilogue.
//! The same goes for the rows of a norm.
//!
//! The map then follows the product directly, and ranges over `[rows, groups, apart]`. A point reads and writes what
//! belongs to two columns, which lie `apart` from each other in a group of twice as many.

use std::collections::HashMap;

use unstall_ir::{Dim, Graph, Kind, Node, Op, Operand, Store, ValueId};

use crate::analysis::{Uses, weight};
use crate::fuse::dense_order;
use crate::layout::permute;

/// Kernels move the columns on one side of their pairs in runs.
const RUN: i64 = 8;
/// The parts of the stores, before they are doubled.
const MAX_WEIGHT: usize = 100;
/// How far a product looks back for its sibling.
const MOST_PASSED: usize = 8;

pub fn pair_columns(graph: &mut Graph) {
    let uses = Uses::of(graph);
    let mut moved = HashMap::new();
    for position in 0..graph.nodes.len() {
        if let Some((reader, value, map)) = paired(graph, &uses, position) {
            graph.nodes[reader].stores.retain(|store| !store.expr.reads().contains(&value));
            moved.insert(position, map);
        }
    }
    for (position, node) in std::mem::take(&mut graph.nodes).into_iter().enumerate() {
        let is_empty = node.op == Op::Map && node.stores.is_empty();
        graph.nodes.extend((!is_empty).then_some(node).into_iter().chain(moved.remove(&position)));
    }
}

/// Moves each product up to an earlier one of the same matrix, such as V past the norms of Q and K. A kernel for few
/// rows then runs them together.
pub fn gather_products(graph: &mut Graph) {
    let matrix = |node: &Node| if let Op::MatMul { a, .. } = &node.op { Some(a.clone()) } else { None };
    for position in 0..graph.nodes.len() {
        let (nodes, Some(own)) = (&graph.nodes, matrix(&graph.nodes[position])) else { continue };
        let sibling =
            (position.saturating_sub(MOST_PASSED)..position).rfind(|&at| matrix(&nodes[at]).as_ref() == Some(&own));
        if let Some(sibling) = sibling
            && nodes[sibling + 1..position].iter().all(|between| may_pass(&nodes[position], between))
        {
            graph.nodes[sibling + 1..=position].rotate_right(1);
        }
    }
}

/// The position of the product's only reader, the value between them, and the new map.
fn paired(graph: &Graph, uses: &Uses, position: usize) -> Option<(usize, ValueId, Node)> {
    let product = &graph.nodes[position];
    let ((columns, outer), [store]) = (product.shape.split_last()?, &product.stores[..]) else { return None };
    let has_weights = |b: &Operand| b.expr.reads().into_iter().all(|weights| graph[weights].constant.is_some());
    let rows = &match &product.op {
        Op::MatMul { b, .. } if outer.len() == 1 && has_weights(b) => outer[0].clone(),
        Op::Norm { axes: 1, .. } => Dim::product(outer),
        _ => return None,
    };
    let (value, elements) = (store.value, rows * columns);
    let (&[reader], [_]) = (&uses.readers[value.index()][..], &uses.writers[value.index()][..]) else { return None };
    let whole = graph.nodes.get(reader).filter(|map| map.op == Op::Map && map.when == product.when)?;
    let (own, others) = whole.stores.iter().cloned().partition(|store| store.expr.reads().contains(&value));
    let (map, rest) = (Node { stores: own, ..whole.clone() }, Node { stores: others, ..whole.clone() });
    let suits = !uses.ports[value.index()]
        && store.offset == Dim::dense_offset(&product.shape)
        && map.exprs().map(weight).sum::<usize>() <= MAX_WEIGHT
        && graph.nodes.get(position + 1..reader)?.iter().chain([&rest]).all(|between| may_pass(&map, between));
    suits.then_some(())?;

    let loads = offsets(&map, value)?;
    let (own, order) = loads.iter().find_map(|at| Some((at, dense_order(at, &map.shape, &elements)?)))?;
    let origin = vec![Dim::from(0); map.shape.len()];
    let apart = loads.iter().filter_map(|at| (at - own).substitute(&origin).as_const()).max()?;
    (apart > 0 && apart % RUN == 0 && columns.as_const()? % (2 * apart) == 0).then_some(())?;

    let shape = vec![rows.clone(), columns.floor_div(2 * apart), apart.into()];
    let at = Dim::axes(&shape);
    let pair = [0, apart].map(|side| &at[0] * columns + &at[1] * (2 * apart) + &at[2] + side);
    let mut stores = Vec::new();
    for offset in &pair {
        let mut index = origin.clone();
        let found = Dim::unflatten(offset, &permute(&map.shape, &order));
        order.iter().zip(found).for_each(|(&axis, at)| index[axis] = at);
        stores.extend(map.stores.iter().map(|store| Store {
            value: store.value,
            offset: store.offset.substitute(&index),
            expr: store.expr.substitute(&index),
        }));
    }
    let map = Node { shape, stores, ..map };
    offsets(&map, value)?.iter().all(|offset| pair.contains(offset)).then_some((reader, value, map))
}

/// Whether a node may run before a node that it follows.
fn may_pass(node: &Node, earlier: &Node) -> bool {
    let touches = |one: &Node, other: &Node| {
        one.writes().iter().any(|value| other.reads().contains(value) || other.writes().contains(value))
    };
    matches!(earlier.op, Op::Map | Op::MatMul { .. } | Op::Norm { .. })
        && !touches(node, earlier)
        && !touches(earlier, node)
}

/// Where a map reads a value, unless that depends on data.
fn offsets(map: &Node, of: ValueId) -> Option<Vec<Dim>> {
    let mut found = Vec::new();
    for expr in map.exprs() {
        expr.visit(&mut |part| {
            if let Kind::Load { value, offset, indirect } = part.kind()
                && *value == of
            {
                found.push(indirect.is_none().then(|| offset.clone()));
            }
        });
    }
    found.into_iter().collect()
}
