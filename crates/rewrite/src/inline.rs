//! Decides which maps are stored, and moves the others into the nodes that read them.
//!
//! Nodes are visited last to first, so a map is judged once all its readers have their final form.

use unstall_ir::{Atom, Binary, DType, Dim, Expr, Function, Graph, Kind, Node, Op, Unary, ValueId};

use crate::analysis::{Uses, add_origins, as_view, map_elements, typical_symbols, weight};
use crate::quantised::Quantiser;

/// A reader with this many parts takes in nothing but views, which bounds the time to plan and compile it.
const MAX_WEIGHT: usize = 160;
/// A view is stored if reading through it would give an index with this many distinct atoms.
const MAX_ATOMS: usize = 48;
/// Up to this many points, recomputing anything costs less than one more kernel.
const TINY: i64 = 256;

/// An expression over axes, at an index that may depend on data.
pub fn instantiate(expr: &Expr, index: &[Expr]) -> Expr {
    if let Some(dims) = index.iter().map(Expr::as_dim).collect::<Option<Vec<Dim>>>() {
        return expr.substitute(&dims);
    }
    expr.replace(|part| match part.kind() {
        Kind::Size(dim) if dim.has_axes() => compute(dim, index).cast(part.dtype()),
        _ => part,
    })
}

/// A size as arithmetic on data.
fn compute(dim: &Dim, index: &[Expr]) -> Expr {
    let of_atom = |atom: &Atom| match atom {
        Atom::Axis(axis, _) => index[*axis].clone(),
        Atom::Apply(function, arguments) if atom.axis_mask() != 0 => {
            let of: Vec<Expr> = arguments.iter().map(|argument| compute(argument, index)).collect();
            let zero = Expr::size(0);
            match function {
                Function::Div => (&of[0] - of[0].binary(Binary::Mod, &of[1])) / &of[1],
                Function::Rem => of[0].binary(Binary::Mod, &of[1]),
                Function::Min => of[0].binary(Binary::Min, &of[1]),
                Function::Max => of[0].binary(Binary::Max, &of[1]),
                Function::Positive => zero.binary(Binary::Less, &of[0]).cast(DType::I64),
                Function::Zero => zero.binary(Binary::Equal, &of[0]).cast(DType::I64),
                Function::Select => of[0].cast(DType::Bool).select(&of[1], &of[2]),
            }
        }
        _ => Expr::size(atom.clone()),
    };
    dim.terms().iter().fold(Expr::size(0), |sum, term| {
        sum + term.factors.iter().fold(Expr::size(term.coefficient), |product, atom| product * of_atom(atom))
    })
}

/// One place where a node reads a value.
struct Access {
    reader: usize,
    index: Vec<Expr>,
    /// The points of the operand or the stores that read it.
    points: Dim,
    is_matrix: bool,
}

struct Inliner {
    uses: Uses,
    typical: Vec<i64>,
    /// By value: a product's result, or elementwise work on one, which is free in that product's epilogue.
    follows_product: Vec<bool>,
    /// By value: the operations that compute it from sizes alone, if it reads no memory at any depth.
    from_sizes: Vec<Option<usize>>,
    /// By value: whether maps compute it from bytes, constants and sizes alone.
    from_bytes: Vec<bool>,
    /// By value: whether it, or a map that leads to it, quantises.
    rounded: Vec<bool>,
}

pub fn inline(graph: &mut Graph) {
    let mut inliner = Inliner::new(graph);
    let mut kept = vec![true; graph.nodes.len()];
    for position in (0..graph.nodes.len()).rev() {
        let node = &graph.nodes[position];
        let Some(value) = inliner.uses.defined_by(graph, node).filter(|_| node.op == Op::Map) else { continue };
        let mut readers = std::mem::take(&mut inliner.uses.readers[value.index()]);
        readers.retain(|&reader| kept[reader]);
        readers.sort_unstable();
        readers.dedup();
        let chosen = inliner.choose(graph, position, value, &readers);
        kept[position] = chosen.len() < readers.len();

        let node = graph.nodes[position].clone();
        let expr = &node.stores[0].expr;
        for reader in chosen {
            let into = &mut graph.nodes[reader];
            map_elements(into, |read, index| (read == value).then(|| instantiate(expr, index)));
            if as_view(expr).is_none() || into.origins.is_empty() {
                add_origins(&mut into.origins, &node.origins);
            }
            node.reads().into_iter().for_each(|read| inliner.uses.readers[read.index()].push(reader));
        }
    }
    let mut kept = kept.into_iter();
    graph.nodes.retain(|_| kept.next().unwrap_or(true));
}

impl Inliner {
    fn new(graph: &Graph) -> Self {
        let uses = Uses::of(graph);
        let mut follows_product = vec![false; graph.values.len()];
        let mut from_sizes = vec![None; graph.values.len()];
        let [mut from_bytes, mut rounded] = [(); 2].map(|()| vec![false; graph.values.len()]);
        // By value: the last node other than a map that it is computed from.
        let mut sources = vec![0; graph.values.len()];
        for (position, node) in graph.nodes.iter().enumerate() {
            let Some(value) = uses.defined_by(graph, node) else { continue };
            let (reads, elements) = (node.reads(), graph[value].elements());
            let same_size = |read: &ValueId| follows_product[read.index()] && graph[*read].elements() == elements;
            // An epilogue cannot wait for a reduction of its own product.
            let latest = reads.iter().map(|read| sources[read.index()]).max().unwrap_or(0);
            let waits = || matches!(graph.nodes[latest].op, Op::Reduce { .. });
            follows_product[value.index()] =
                node.op.matrices() > 0 || node.op == Op::Map && reads.iter().any(same_size) && !waits();
            sources[value.index()] = if node.op == Op::Map { latest } else { position };
            if node.op == Op::Map {
                let is_small = |&read: &ValueId| graph[read].dtype.size() == 1 || graph[read].constant.is_some();
                from_bytes[value.index()] = reads.iter().all(|read| is_small(read) || from_bytes[read.index()]);
                rounded[value.index()] =
                    Quantiser::of(&node.stores[0].expr).is_some() || reads.iter().any(|read| rounded[read.index()]);
                let upstream: Option<usize> = reads.iter().map(|read| from_sizes[read.index()]).sum();
                from_sizes[value.index()] = upstream.map(|cost| (cost + cost_of(&node.stores[0].expr)).min(1 << 20));
            }
        }
        Self { uses, typical: typical_symbols(graph), follows_product, from_sizes, from_bytes, rounded }
    }

    /// The readers that take in the map at `position`. It is stored unless that is all of them.
    fn choose(&self, graph: &Graph, position: usize, value: ValueId, readers: &[usize]) -> Vec<usize> {
        let node = &graph.nodes[position];
        let expr = &node.stores[0].expr;
        // Codes are less to store than the floats that they are made from.
        let feeds_maps = || readers.iter().all(|&reader| graph.nodes[reader].op == Op::Map);
        let shrinks = || !(self.from_bytes[value.index()] && feeds_maps());
        // The parts of a concatenation are quantised by their producers, each by itself.
        let joins = || matches!(expr.kind(), Kind::Select(..)) && expr.any(|part| Quantiser::of(part).is_some());
        let stays = if Quantiser::of(expr).is_some() { shrinks() } else { !feeds_maps() && joins() };
        if stays && Dim::product(&node.shape).max_value() > TINY {
            return vec![];
        }
        let changes = self.uses.changes(graph, node);
        let accesses: Vec<Vec<Access>> = readers.iter().map(|&reader| accesses(graph, reader, value)).collect();
        let view = as_view(expr);
        // Quantising makes every step of a table of positions long, and yet one map costs less than several.
        let in_table = |&reader: &usize| {
            graph.nodes[reader].writes().iter().all(|written| self.from_sizes[written.index()].is_some())
        };
        let is_part = || self.rounded[value.index()] && readers.iter().all(in_table);
        let free = view.is_some() || self.from_sizes[value.index()].is_some_and(|cost| cost <= 12 || is_part());
        let possible = |access: &Access| {
            // A reader inside a loop that the map is outside of sees every change that the loop makes.
            let outer_loop = self.uses.loops[access.reader].iter().find(|(start, _)| *start > position);
            let until = outer_loop.map_or(access.reader, |(_, end)| *end);
            // A matrix stays in memory, and keeps its type: that decides the precision of the product.
            let plain = view.as_ref().is_some_and(|(source, _)| graph[*source].dtype == graph[value].dtype);
            // A node with sizes from the device does nothing after a failure, and an edit must always be recorded.
            let records = || graph.nodes[access.reader].stores.iter().any(|store| graph.is_undo(store.value));
            let always_runs = !records() || !node.sized_on_device();
            always_runs
                && !changes.iter().any(|&change| position < change && change <= until)
                && (plain || !access.is_matrix)
                && (free || outer_loop.is_none())
                && access.index.iter().filter_map(Expr::as_dim).map(|dim| atoms(&dim)).sum::<usize>() < MAX_ATOMS
        };
        let able = readers.iter().zip(&accesses).filter(|(_, accesses)| accesses.iter().all(possible));
        let able: Vec<usize> = able.map(|(&reader, _)| reader).collect();
        let all: Vec<&Access> = accesses.iter().flatten().collect();
        let light = |&reader: &usize| graph.nodes[reader].exprs().map(weight).sum::<usize>() < MAX_WEIGHT;
        let everywhere = || able.len() == readers.len() && able.iter().all(light);
        if view.is_some() || everywhere() && (free || self.pays(graph, node, &all)) { able } else { vec![] }
    }

    /// Whether computing the map at each access costs less than storing it.
    fn pays(&self, graph: &Graph, node: &Node, accesses: &[&Access]) -> bool {
        let [first, ..] = accesses else { return true };
        let (value, reader) = (node.stores[0].value, &graph.nodes[first.reader]);
        let own = Dim::product(&node.shape);
        if accesses.iter().any(|access| access.reader != first.reader) {
            return false;
        }
        if self.follows_product[value.index()] {
            return matches!(reader.op, Op::Map | Op::Exchange { .. }) && accesses.len() == 1 && first.points == own;
        }
        if first.points.max_value() <= TINY && accesses.len() <= 8 {
            return true;
        }
        let repeats = first.points.eval(&self.typical, &[]) / 2 > own.eval(&self.typical, &[]);
        let reads_often = matches!(reader.op, Op::Sort { .. } | Op::Nms(_) | Op::Recurrence(_) | Op::Own(_));
        let is_cheap = cost_of(&node.stores[0].expr) <= 2;
        accesses.len() <= 2 + usize::from(is_cheap && !repeats) && !reads_often && (!repeats || is_cheap)
    }
}

/// Roughly, in simple instructions.
fn cost_of(expr: &Expr) -> usize {
    let mut cost = 0;
    expr.visit(&mut |part| {
        cost += match part.kind() {
            Kind::Const(_) | Kind::Size(_) | Kind::Element { .. } => 0,
            Kind::Unary(Unary::Abs | Unary::Neg | Unary::Not | Unary::Floor | Unary::Ceil | Unary::IsNan, _) => 1,
            Kind::Unary(..) | Kind::Binary(Binary::Div | Binary::Rem | Binary::Mod | Binary::Pow, ..) => 10,
            _ => 1,
        }
    });
    cost
}

fn atoms(dim: &Dim) -> usize {
    let mut count = 0;
    dim.visit_atoms(&mut |atom| count += usize::from(atom.axis_mask() != 0));
    count
}

fn accesses(graph: &Graph, reader: usize, wanted: ValueId) -> Vec<Access> {
    let node = &graph.nodes[reader];
    let operands = node.op.operands().into_iter().map(|operand| (&operand.shape, &operand.expr));
    let mut found = Vec::new();
    for (slot, (shape, expr)) in operands.chain(node.stores.iter().map(|store| (&node.shape, &store.expr))).enumerate()
    {
        expr.visit(&mut |part| {
            if let Kind::Element { value, index } = part.kind()
                && *value == wanted
            {
                let is_matrix = slot < node.op.matrices();
                found.push(Access { reader, index: index.clone(), points: Dim::product(shape), is_matrix });
            }
        });
    }
    found
}

/// Stores a map once along each axis that it does not vary on, as an attention mask does not along its queries.
pub fn drop_repeats(graph: &mut Graph) {
    let uses = Uses::of(graph);
    for position in 0..graph.nodes.len() {
        let node = &graph.nodes[position];
        let Some(value) = uses.defined_by(graph, node).filter(|_| node.op == Op::Map) else { continue };
        let (readers, varies) = (&uses.readers[value.index()], node.stores[0].expr.axis_mask());
        let repeats =
            |axis: usize| varies >> axis & 1 == 0 && node.shape[axis].min_value() > 0 && !node.shape[axis].is(1);
        let dropped: Vec<usize> = (0..node.shape.len()).filter(|&axis| repeats(axis)).collect();
        // A matrix stays whole, and an index that depends on data stays so that it is still checked.
        let allows =
            |access: Access| !access.is_matrix && dropped.iter().all(|&axis| access.index[axis].as_dim().is_some());
        if dropped.is_empty() || !readers.iter().flat_map(|&reader| accesses(graph, reader, value)).all(allows) {
            continue;
        }
        let node = &mut graph.nodes[position];
        dropped.iter().for_each(|&axis| node.shape[axis] = 1.into());
        node.stores[0].offset = Dim::dense_offset(&node.shape);
        graph.values[value.index()].shape = node.shape.clone();
        let dtype = graph[value].dtype;
        for &reader in readers {
            map_elements(&mut graph.nodes[reader], |read, index| {
                let at = |(axis, at): (usize, &Expr)| if dropped.contains(&axis) { Expr::size(0) } else { at.clone() };
                (read == value).then(|| Expr::element(value, dtype, index.iter().enumerate().map(at).collect()))
            });
        }
    }
}
