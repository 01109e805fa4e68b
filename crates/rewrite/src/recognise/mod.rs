//! Finds larger primitives in the small nodes that exporters write. Patterns look through maps, so they do not
//! depend on how a model reshapes, transposes or splits up its arithmetic.

mod attention;
mod conv;
mod norm;
mod shared_keys;

use unstall_ir::{Binary, DType, Dim, Expr, Graph, Kind, Node, Op, Operand, Unary, ValueId};

use crate::analysis::{Uses, add_origins, as_view, node_like};

/// A primitive that computes the value of an old node.
struct Found {
    op: Op,
    shape: Vec<Dim>,
    /// Where the old node's element is in the new result, over the old node's axes.
    index: Vec<Dim>,
    /// Other nodes whose work it takes over.
    covers: Vec<usize>,
}

type Pattern = fn(&Finder, &Node) -> Option<Found>;

pub fn recognise(graph: &mut Graph) {
    replace(graph, &[conv::padded, norm::spelled_out, attention::spelled_out]);
    // After attention, whose scores are such a product at a depth of one.
    multiply_outer_products(graph);
    replace(graph, &[conv::pointwise, shared_keys::grouped]);
}

fn replace(graph: &mut Graph, patterns: &[Pattern]) {
    let finder = Finder::new(graph);
    let found: Vec<Option<Found>> = (graph.nodes.iter().enumerate())
        .map(|(position, node)| {
            let plain = finder.definitions[position].is_some();
            patterns.iter().filter(|_| plain).find_map(|pattern| pattern(&finder, node))
        })
        .collect();
    let old = std::mem::take(&mut graph.nodes);
    for (node, found) in old.iter().zip(found) {
        let Some(Found { op, shape, index, covers }) = found else {
            graph.nodes.push(node.clone());
            continue;
        };
        let (value, expr) = (node.stores[0].value, &node.stores[0].expr);
        let dtype = graph[value].dtype;
        let result = graph.value(dtype, shape);
        let mut new = node_like(graph, node, op, result, Expr::result(dtype));
        covers.into_iter().for_each(|covered| add_origins(&mut new.origins, &old[covered].origins));
        let element = graph.at(result, &index);
        // A map is replaced whole; any other node keeps what it did with its result.
        let expr = match node.op {
            Op::Map => element,
            _ => expr.replace(|part| if *part.kind() == Kind::Result { element.clone() } else { part }),
        };
        let view = node_like(graph, node, Op::Map, value, expr);
        graph.nodes.extend([new, view]);
    }
}

/// Makes a map of a column times a row that is no weight, as of frequencies and positions.
fn multiply_outer_products(graph: &mut Graph) {
    for node in &mut graph.nodes {
        let Op::MatMul { a, b } = &node.op else { continue };
        let is_weight = b.expr.reads().into_iter().all(|value| graph.values[value.index()].constant.is_some());
        if !is_weight && a.expr.dtype() == DType::F32 && a.shape.last().is_some_and(|depth| depth.is(1)) {
            let without = |axis: usize| {
                let mut at = Dim::axes(&node.shape);
                at[node.shape.len() - axis] = 0.into();
                at
            };
            let product = a.expr.substitute(&without(1)) * b.expr.substitute(&without(2));
            for store in &mut node.stores {
                store.expr =
                    store.expr.replace(|part| if *part.kind() == Kind::Result { product.clone() } else { part });
            }
            node.op = Op::Map;
        }
    }
}

struct Finder<'a> {
    graph: &'a Graph,
    /// By node: the value that it defines, if it would compute the same later on.
    definitions: Vec<Option<ValueId>>,
    /// By value: the inverse.
    writers: Vec<Option<usize>>,
}

/// An element of the plain result of a primitive.
struct Produced<'a> {
    position: usize,
    node: &'a Node,
    index: Vec<Dim>,
}

impl Produced<'_> {
    /// An operand of the primitive at `index`.
    fn read(operand: &Operand, index: &[&[Dim]]) -> Expr {
        operand.expr.substitute(&index.concat())
    }
}

impl<'a> Finder<'a> {
    fn new(graph: &'a Graph) -> Self {
        let uses = Uses::of(graph);
        let defined = |(position, node)| uses.defined_by(graph, node).filter(|_| uses.is_settled(graph, position));
        let definitions: Vec<Option<ValueId>> = graph.nodes.iter().enumerate().map(defined).collect();
        let mut writers = vec![None; graph.values.len()];
        for (position, value) in definitions.iter().enumerate() {
            value.iter().for_each(|value| writers[value.index()] = Some(position));
        }
        Self { graph, definitions, writers }
    }

    /// The definition of an element of a map.
    fn open(&self, expr: &Expr) -> Option<Expr> {
        let (value, index) = as_view(expr)?;
        let node = &self.graph.nodes[self.writers[value.index()]?];
        (node.op == Op::Map).then(|| node.stores[0].expr.substitute(&index))
    }

    /// Follows views, and stops at the element that they lead to.
    fn unview(&self, expr: &Expr) -> Expr {
        let mut expr = expr.clone();
        while let Some(next) = self.open(&expr).filter(|next| as_view(next).is_some()) {
            expr = next;
        }
        expr
    }

    /// Follows views, and opens the map that they lead to.
    fn peek(&self, expr: &Expr) -> Expr {
        let element = self.unview(expr);
        self.open(&element).unwrap_or(element)
    }

    /// The same, past any rounding to 16 bits: a fused primitive keeps its intermediates in `F32`.
    fn peek_unrounded(&self, expr: &Expr) -> Expr {
        let mut expr = self.peek(expr);
        while let Kind::Unary(Unary::RoundToF16 | Unary::RoundToBF16, inner) = expr.kind() {
            expr = self.peek(inner);
        }
        expr
    }

    fn binary(&self, expr: &Expr, wanted: Binary) -> Option<(Expr, Expr)> {
        match self.peek(expr).kind() {
            Kind::Binary(op, a, b) if *op == wanted => Some((a.clone(), b.clone())),
            _ => None,
        }
    }

    /// Both orders of the sides of a commutative operation.
    fn either_way(&self, expr: &Expr, wanted: Binary) -> Vec<(Expr, Expr)> {
        self.binary(expr, wanted).map_or(vec![], |(a, b)| vec![(a.clone(), b.clone()), (b, a)])
    }

    /// An expression that is the same at every point and reads no memory, written out.
    fn scalar(&self, expr: &Expr) -> Option<Expr> {
        let mut expr = expr.clone();
        for _ in 0..12 {
            if expr.reads().is_empty() {
                return (expr.axis_mask() == 0).then_some(expr);
            }
            if expr.axis_mask() != 0 {
                return None;
            }
            expr = expr.replace(|part| self.open(&part).unwrap_or(part));
        }
        None
    }

    fn produced(&self, expr: &Expr) -> Option<Produced<'a>> {
        let (value, index) = as_view(&self.peek_unrounded(expr))?;
        let position = self.writers[value.index()]?;
        let node = &self.graph.nodes[position];
        (*node.stores[0].expr.kind() == Kind::Result).then_some(Produced { position, node, index })
    }
}
