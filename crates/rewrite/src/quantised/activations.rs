//! Quantised activations are stored as their codes, and each reader dequantises what it loads.

use std::collections::HashMap;

use unstall_ir::{Expr, Graph, Kind, Node, Op, Unary, ValueId};

use super::Dequantiser;
use super::products::objection;
use crate::analysis::{Uses, as_view, map_elements, node_like};
use crate::inline::instantiate;
use crate::{Options, Reasons};

/// What a value of dequantised floats stands for.
struct Known {
    expr: Expr,
    /// It was then rounded to 16 bits, which only a product may pass over.
    rounded: bool,
}

/// Moves each dequantising map into its readers. A product takes it in if it is to multiply the codes.
pub fn read_codes(graph: &mut Graph, options: &Options, reasons: &Reasons) {
    let uses = Uses::of(graph);
    let is_plain = |(position, node): (usize, &Node)| node.op == Op::Map && uses.is_settled(graph, position);
    let plain: Vec<bool> = graph.nodes.iter().enumerate().map(is_plain).collect();
    let mut known: HashMap<ValueId, Known> = HashMap::new();
    for (mut node, plain) in std::mem::take(&mut graph.nodes).into_iter().zip(plain) {
        if let Some(value) = uses.defined_by(graph, &node).filter(|_| plain)
            && let Some(found) = dequantised(graph, &known, &node)
        {
            known.insert(value, found);
        }
        if !known.is_empty() && node.reads().iter().any(|value| known.contains_key(value)) {
            take_in(graph, &known, &mut node, options, reasons);
        }
        graph.nodes.push(node);
    }
}

/// A view of dequantised floats becomes a view of their codes, which is added to the graph.
fn dequantised(graph: &mut Graph, known: &HashMap<ValueId, Known>, map: &Node) -> Option<Known> {
    let expr = &map.stores[0].expr;
    if Dequantiser::of(graph, expr).is_some() {
        return Some(Known { expr: expr.clone(), rounded: false });
    }
    let (element, rounds) = match expr.kind() {
        Kind::Unary(Unary::RoundToF16 | Unary::RoundToBF16, element) => (element, true),
        _ => (expr, false),
    };
    let (source, index) = as_view(element)?;
    let source = known.get(&source)?;
    let viewed = Dequantiser::of(graph, &source.expr.substitute(&index))?;
    let codes = graph.value(viewed.dtype, map.shape.clone());
    graph.nodes.push(node_like(graph, map, Op::Map, codes, viewed.codes.clone()));
    Some(Known { expr: viewed.applied(&graph.operand(codes).expr), rounded: rounds || source.rounded })
}

fn take_in(graph: &Graph, known: &HashMap<ValueId, Known>, node: &mut Node, options: &Options, reasons: &Reasons) {
    let mut matrices: Vec<Expr> = node.exprs().take(node.op.matrices()).cloned().collect();
    if let Some((value, index)) = matrices.first().and_then(as_view)
        && let Some(first) = known.get(&value).map(|known| known.expr.substitute(&index))
        && let Some(dequantiser) = Dequantiser::of(graph, &first)
    {
        match objection(graph, node, &dequantiser, options) {
            Some(why) => reasons.note(node, why),
            None => matrices[0] = first,
        }
    }
    map_elements(node, |value, index| {
        // With no scale it is a cast like any other.
        let is_scaled = |expr: &Expr| Dequantiser::of(graph, expr).is_some_and(|own| own.scale.is_some());
        let known = known.get(&value).filter(|known| !known.rounded && is_scaled(&known.expr))?;
        Some(instantiate(&known.expr, index))
    });
    node.op.operands_mut().into_iter().zip(matrices).for_each(|(operand, matrix)| operand.expr = matrix);
}
