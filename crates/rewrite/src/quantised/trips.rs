//! Codes that are dequantised and quantised again by the same scale come back as they were.

use unstall_ir::{Combine, Expr, Graph, Kind, Node, Op, Reduction};

use super::{Dequantiser, Quantiser};
use crate::analysis::map_exprs;

/// Copies such codes, and quantises each part of a concatenation by itself. Says whether it changed anything.
pub fn cancel_round_trips(graph: &mut Graph) -> bool {
    let mut changed = false;
    let quantises = |expr: &Expr| expr.any(|part| Quantiser::of(part).is_some());
    for node in graph.nodes.iter_mut().filter(|node| node.exprs().any(quantises)) {
        map_exprs(node, |expr| {
            let new = expr.replace(|part| shortened(&part));
            changed |= new != *expr;
            new
        });
    }
    changed
}

fn shortened(expr: &Expr) -> Expr {
    let Some(quantiser) = Quantiser::of(expr) else { return expr.clone() };
    let (x, _) = quantiser.quotient();
    if let Kind::Select(condition, then, otherwise) = x.kind()
        && condition.as_dim().is_some()
    {
        let [then, otherwise] =
            [then, otherwise].map(|side| shortened(&expr.replace(|part| if part == x { side.clone() } else { part })));
        return condition.select(&then, &otherwise);
    }
    Dequantiser::of_integers(&x).filter(|first| quantiser.undoes(first)).map_or(expr.clone(), |first| first.codes)
}

/// A maximum between the two ends of such a trip is that of the codes.
pub fn pool_codes(graph: &mut Graph) {
    for node in &mut graph.nodes {
        if let Some(pooled) = pooled(node) {
            *node = pooled;
        }
    }
}

fn pooled(node: &Node) -> Option<Node> {
    let Op::Reduce { kind: Reduction::Combine(Combine::Max), input } = &node.op else { return None };
    let (inside, element) = match input.expr.kind() {
        Kind::Select(inside, element, outside) if outside.is(f64::NEG_INFINITY) => (Some(inside), element),
        _ => (None, &input.expr),
    };
    let first = Dequantiser::of_integers(element).filter(|first| first.axis_mask() == 0)?;
    let is_undone = |part: &Expr| {
        Quantiser::of(part).is_some_and(|own| own.undoes(&first) && *own.quotient().0.kind() == Kind::Result)
    };
    let least = Expr::constant(first.dtype, Combine::Max.identity(first.dtype));
    let codes = inside.map_or(first.codes.clone(), |inside| inside.select(&first.codes, &least));
    let mut node = node.clone();
    for store in &mut node.stores {
        store.expr = store.expr.replace(|part| if is_undone(&part) { Expr::result(first.dtype) } else { part });
    }
    node.op.operands_mut()[0].expr = codes;
    let is_float = |part: &Expr| *part.kind() == Kind::Result && part.dtype() != first.dtype;
    node.stores.iter().all(|store| !store.expr.any(is_float)).then_some(node)
}
