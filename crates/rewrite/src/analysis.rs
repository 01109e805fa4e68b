//! Who reads and writes what in a graph, and small questions that several rewrites ask.

use std::sync::Arc;

use unstall_ir::{Atom, Dim, Expr, Graph, Guard, Kind, Node, Op, Store, SymbolId, ValueId};

/// Positions of nodes, as they were when the analysis was made.
pub struct Uses {
    /// By value.
    pub writers: Vec<Vec<usize>>,
    /// By value.
    pub readers: Vec<Vec<usize>>,
    /// By symbol.
    pub setters: Vec<Vec<usize>>,
    /// By node: the first and last position of each loop around it, outermost first.
    pub loops: Vec<Vec<(usize, usize)>>,
    /// By value: whether it is a caller's buffer.
    pub ports: Vec<bool>,
}

impl Uses {
    pub fn of(graph: &Graph) -> Self {
        let mut uses = Self::without_readers(graph);
        for (position, node) in graph.nodes.iter().enumerate() {
            node.reads().into_iter().for_each(|value| uses.readers[value.index()].push(position));
        }
        uses
    }

    /// Finding those takes most of the time.
    pub fn without_readers(graph: &Graph) -> Self {
        let mut uses = Self {
            writers: vec![vec![]; graph.values.len()],
            readers: vec![vec![]; graph.values.len()],
            setters: vec![vec![]; graph.symbols.len()],
            loops: vec![vec![]; graph.nodes.len()],
            ports: vec![false; graph.values.len()],
        };
        graph.inputs.iter().chain(&graph.outputs).for_each(|port| uses.ports[port.value.index()] = true);
        for (position, node) in graph.nodes.iter().enumerate() {
            node.writes().into_iter().for_each(|value| uses.writers[value.index()].push(position));
            node.op.sets().into_iter().for_each(|symbol| uses.setters[symbol.index()].push(position));
        }
        for steps in graph.loops() {
            uses.loops[steps.clone()].iter_mut().for_each(|around| around.push((*steps.start(), *steps.end())));
        }
        uses
    }

    /// The value that a node alone defines, whole and in the node's own shape, unless it is a caller's buffer.
    pub fn defined_by(&self, graph: &Graph, node: &Node) -> Option<ValueId> {
        let [Store { value, offset, .. }] = &node.stores[..] else { return None };
        let own = self.writers.get(value.index())?.len() == 1 && !self.ports[value.index()];
        (own && graph[*value].shape == node.shape && *offset == Dim::dense_offset(&node.shape)).then_some(*value)
    }

    /// The last position that changes something which the node depends on and which is written more than once.
    pub fn last_change(&self, graph: &Graph, node: &Node) -> Option<usize> {
        self.changes(graph, node).into_iter().max()
    }

    /// Every such position.
    pub fn changes(&self, graph: &Graph, node: &Node) -> Vec<usize> {
        let values = node.reads().into_iter().filter_map(|value| self.writers.get(value.index()));
        let symbols = device_symbols(graph, node).into_iter().map(|symbol| &self.setters[symbol.index()]);
        values.chain(symbols).filter(|positions| positions.len() > 1).flatten().copied().collect()
    }

    /// Whether the node at `position` would compute the same at any later position.
    pub fn is_settled(&self, graph: &Graph, position: usize) -> bool {
        self.last_change(graph, &graph.nodes[position]).is_none_or(|change| change < position)
    }
}

/// The device symbols in a node's sizes, and in the shapes of the values that it touches.
pub fn device_symbols(graph: &Graph, node: &Node) -> Vec<SymbolId> {
    if !graph.symbols.iter().any(|(symbol, _)| symbol.on_device) {
        return vec![];
    }
    let shapes = node.reads().into_iter().chain(node.writes()).flat_map(|value| graph[value].shape.clone());
    symbols_on_device(node.dims().into_iter().chain(shapes))
}

pub fn symbols_on_device(dims: impl IntoIterator<Item = Dim>) -> Vec<SymbolId> {
    let mut symbols = Vec::new();
    for dim in dims.into_iter().filter(Dim::on_device) {
        dim.visit_atoms(&mut |atom| {
            if let Atom::Symbol(symbol) = atom
                && symbol.on_device
                && !symbols.contains(&symbol.id)
            {
                symbols.push(symbol.id);
            }
        });
    }
    symbols
}

/// Symbol values for estimates: the usual ones, but never so small that an axis vanishes.
pub fn typical_symbols(graph: &Graph) -> Vec<i64> {
    graph.symbols.iter().map(|(symbol, _)| symbol.range.opt.max(symbol.range.max.min(2))).collect()
}

/// Whether two sizes are equal in every call that the guards let through.
pub fn are_equal(graph: &Graph, a: &Dim, b: &Dim) -> bool {
    let mut equal = vec![a];
    for next in 0.. {
        let Some(&known) = equal.get(next) else { break };
        for Guard { holds, message } in &graph.guards {
            let [x, y] = &message.sizes[..] else { continue };
            let other = [(x, y), (y, x)].into_iter().find(|(own, other)| *own == known && !equal.contains(other));
            equal.extend(other.filter(|_| *holds == x.equals(y)).map(|(_, other)| other));
        }
    }
    equal.contains(&b)
}

/// The value and index of an element whose index depends on no data.
pub fn as_view(expr: &Expr) -> Option<(ValueId, Vec<Dim>)> {
    let Kind::Element { value, index } = expr.kind() else { return None };
    Some((*value, index.iter().map(Expr::as_dim).collect::<Option<_>>()?))
}

/// The number of distinct parts.
pub fn weight(expr: &Expr) -> usize {
    let mut parts = 0;
    expr.visit(&mut |_| parts += 1);
    parts
}

/// Applies `change` to each of the node's expressions.
pub fn map_exprs(node: &mut Node, mut change: impl FnMut(&Expr) -> Expr) {
    node.op.operands_mut().into_iter().for_each(|operand| operand.expr = change(&operand.expr));
    node.stores.iter_mut().for_each(|store| store.expr = change(&store.expr));
}

/// Replaces each element for which `change` gives an expression.
pub fn map_elements(node: &mut Node, mut change: impl FnMut(ValueId, &[Expr]) -> Option<Expr>) {
    map_exprs(node, |expr| {
        expr.replace(|part| match part.kind() {
            Kind::Element { value, index } => change(*value, index).unwrap_or(part),
            _ => part,
        })
    });
}

/// A node that fills `value` densely, with the predicate and origins of `like`.
pub fn node_like(graph: &Graph, like: &Node, op: Op, value: ValueId, expr: Expr) -> Node {
    let shape = graph[value].shape.clone();
    let stores = vec![Store { value, offset: Dim::dense_offset(&shape), expr }];
    Node { op, shape, stores, when: like.when.clone(), exact: false, origins: like.origins.clone() }
}

pub fn add_origins(to: &mut Vec<Arc<str>>, more: &[Arc<str>]) {
    // Enough to tell where a kernel came from, and bounded so that loading stays linear.
    const MOST: usize = 32;
    for origin in more {
        if to.len() < MOST && !to.contains(origin) {
            to.push(origin.clone());
        }
    }
}
