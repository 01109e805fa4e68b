//! Chooses the values that are stored in 16 bits. Arithmetic stays in `F32`, so nothing else changes.

mod angles;
mod estimate;
mod fp8;
mod gathered;

use unstall_ir::{DType, Expr, Graph, Kind, Node, NormKind, Op, ValueId};

use crate::analysis::{Uses, as_view};
use crate::quantised::{Dequantiser, Quantiser};
use angles::{angles, sources};
use estimate::{Estimates, Origin};
pub use fp8::quantise;

/// An angle within one turn magnifies the rounding of earlier products too little to keep them all in `F32`.
const ONE_TURN: f64 = 6.3;

/// Marks the products that no lower precision may round, and stores what it can in `narrow`.
pub fn choose(graph: &mut Graph, narrow: Option<DType>) {
    let uses = Uses::of(graph);
    let exact = mark_exact(graph, &uses);
    if let Some(to) = narrow {
        narrow_between_products(graph, &uses, to, &exact);
        gathered::narrow_gathered(graph, &uses, to, &exact);
    }
}

/// Finds, by value, what is computed from integers, leads to an angle or is kept by name, and marks the products among it.
fn mark_exact(graph: &mut Graph, uses: &Uses) -> Vec<bool> {
    let mut estimates = Estimates::of(graph, uses);
    let mut exact: Vec<bool> = (0..graph.values.len()).map(|value| estimates.is_from_integers(value)).collect();
    let mut products = Vec::new();
    // Values that lead to an angle, and whether products on the way count.
    let mut pending: Vec<(ValueId, bool)> = Vec::new();
    for (position, node) in graph.nodes.iter().enumerate() {
        let matrices = &node.op.operands()[..node.op.matrices()];
        if matrices.iter().any(|matrix| estimates.expr(&matrix.expr).origin == Origin::Integers) {
            products.push(position);
        }
        if graph.keeps(node) {
            products.push(position);
            node.reads().into_iter().chain(node.writes()).for_each(|value| exact[value.index()] = true);
        }
        for angle in node.exprs().flat_map(|expr| angles(graph, expr)) {
            let large = estimates.expr(&angle).bound > ONE_TURN;
            pending.extend(sources(&angle).into_iter().map(|value| (value, large)));
            if large && angle.any(|part| *part.kind() == Kind::Result) {
                products.push(position);
                pending.extend(node.exprs().flat_map(sources).map(|value| (value, large)));
            }
        }
    }
    let mut seen = vec![None; graph.values.len()];
    while let Some((value, large)) = pending.pop() {
        if seen[value.index()] >= Some(large) {
            continue;
        }
        (seen[value.index()], exact[value.index()]) = (Some(large), true);
        for &writer in uses.writers[value.index()].iter().filter(|&&at| large || graph.nodes[at].op.matrices() == 0) {
            products.push(writer);
            pending.extend(graph.nodes[writer].exprs().flat_map(sources).map(|value| (value, large)));
        }
    }
    for position in products {
        let node = &mut graph.nodes[position];
        node.exact = node.op.matrices() > 0;
        node.reads().into_iter().filter(|_| node.exact).for_each(|value| exact[value.index()] = true);
    }
    exact
}

/// Narrows the matrices of products and the activations between products. What leads to a size, an index or an
/// integer without passing a product stays as it is, and so do the scores of a softmax, whose masks would overflow,
/// and the scales of codes.
fn narrow_between_products(graph: &mut Graph, uses: &Uses, to: DType, kept: &[bool]) {
    let flags = || vec![false; graph.values.len()];
    let (mut after_product, mut before_product, mut matrix, mut exact, mut score) =
        (flags(), flags(), flags(), flags(), flags());
    let any = |flags: &[bool], values: &[ValueId]| values.iter().any(|value| flags[value.index()]);
    let set = |flags: &mut [bool], values: &[ValueId]| values.iter().for_each(|value| flags[value.index()] = true);

    for node in &graph.nodes {
        if node.op.matrices() > 0 || any(&after_product, &node.reads()) {
            set(&mut after_product, &node.writes());
        }
    }
    for node in graph.nodes.iter().rev() {
        let (reads, writes) = (node.reads(), node.writes());
        let is_product = node.op.matrices() > 0;
        if is_product || any(&before_product, &writes) {
            set(&mut before_product, &reads);
        }
        for operand in node.op.operands().into_iter().take(node.op.matrices()) {
            set(&mut matrix, &operand.expr.reads());
        }
        let is_discrete = |&value: &ValueId| !graph[value].dtype.is_float();
        let quantises = || !node.stores.is_empty() && node.stores.iter().all(|store| gives_codes(&store.expr));
        let decides = node.op.sets().is_some() || writes.iter().any(is_discrete) && !quantises();
        if !is_product && (decides || any(&exact, &writes)) {
            set(&mut exact, &reads);
        }
        set(&mut exact, &read_for_integers(node));
        match &node.op {
            Op::Norm { kind: NormKind::Softmax | NormKind::LogSoftmax, input, .. } => {
                set(&mut score, &input.expr.reads())
            }
            Op::Attention(attention) => set(&mut score, &attention.score.expr.reads()),
            _ => {}
        }
    }
    for node in graph.nodes.iter().filter(|node| matches!(node.op, Op::Reduce { .. })) {
        if any(&score, &node.reads()) {
            set(&mut score, &node.writes());
        }
    }
    let scale = scales(graph);
    // No caller sees how a state is stored, so a cache of keys is narrowed like any matrix.
    let free = |value: &ValueId| graph[*value].dtype == DType::F32 && !exact[value.index()] && !kept[value.index()];
    let caches = graph.states.iter().filter(|state| state.in_place.is_some() || !state.recurs).map(|state| {
        let undo = state.in_place.as_ref().and_then(|in_place| in_place.undo);
        let outputs = [state.output].into_iter().chain(undo.map(|undo| undo.old)).map(|port| graph.outputs[port].value);
        outputs.chain([graph.inputs[state.input].value]).collect::<Vec<_>>()
    });
    let cached = caches.filter(|ports| ports.iter().all(free) && any(&matrix, ports)).flatten();
    cached.collect::<Vec<_>>().into_iter().for_each(|value| graph.values[value.index()].dtype = to);
    for (id, value) in graph.values.iter_mut().enumerate() {
        let between = matrix[id] || after_product[id] && before_product[id];
        let own = value.constant.is_none() && !uses.ports[id];
        if value.dtype == DType::F32 && own && between && !exact[id] && !score[id] && !scale[id] && !kept[id] {
            value.dtype = to;
        }
    }
}

/// Whether an expression quantises, which loses far more than 16 bits do. Each part of a concatenation must,
/// unless it is bytes already.
fn gives_codes(expr: &Expr) -> bool {
    match expr.kind() {
        Kind::Select(condition, a, b) => condition.as_dim().is_some() && [a, b].into_iter().all(gives_codes),
        Kind::Element { .. } => matches!(expr.dtype(), DType::U8 | DType::I8) && as_view(expr).is_some(),
        _ => Quantiser::of(expr).is_some(),
    }
}

/// By value: whether it is a scale of codes, or a map computes one from it, or it from those alone.
fn scales(graph: &Graph) -> Vec<bool> {
    let mut flags = vec![false; graph.values.len()];
    for node in graph.nodes.iter().rev() {
        let mut found = Vec::new();
        for expr in node.exprs() {
            expr.visit(&mut |part| {
                let scale = Quantiser::of(part).and_then(|own| own.quotient().1);
                let scale = scale.or_else(|| Dequantiser::of(graph, part)?.scale);
                // What varies as much as the codes do is an activation, which they mask.
                let is_shared = |scale: &Expr| scale.axis_mask() == 0 || scale.axis_mask() != part.axis_mask();
                found.extend(scale.filter(is_shared).iter().flat_map(Expr::reads));
            });
        }
        if node.op == Op::Map && node.writes().iter().any(|value| flags[value.index()]) {
            found.extend(node.reads());
        }
        found.into_iter().filter(|&value| graph[value].constant.is_none()).for_each(|at| flags[at.index()] = true);
    }
    for node in graph.nodes.iter().filter(|node| node.op == Op::Map) {
        let mut reads = node.reads().into_iter().filter(|&value| graph[value].constant.is_none()).peekable();
        if reads.peek().is_some() && reads.all(|value| flags[value.index()]) {
            node.writes().into_iter().for_each(|value| flags[value.index()] = true);
        }
    }
    flags
}

/// The values that the node turns into integers or indices.
fn read_for_integers(node: &Node) -> Vec<ValueId> {
    let mut values = Vec::new();
    for expr in node.exprs() {
        expr.visit(&mut |part| match part.kind() {
            Kind::Cast(from) if part.dtype().is_integer() && !gives_codes(part) => values.extend(from.reads()),
            Kind::Element { index, .. } => values.extend(index.iter().flat_map(Expr::reads)),
            _ => {}
        });
    }
    values
}
