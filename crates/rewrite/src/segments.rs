//! Turns a scatter that combines many updates into a sort of its indices and a combination of the runs that this leaves.
//!
//! Each element of the target is then written once, by the threads that own it, so what follows can be an epilogue. The
//! indices are sorted once for all the columns that share them, and for all the scatters that do. A scatter that replaces
//! rows needs only the last update of each, which the row then gathers.

use std::collections::{HashMap, HashSet};

use unstall_ir::{Binary, Combine, DType, Dim, Expr, Graph, Kind, Node, Op, Operand, ValueId, compose};

use crate::analysis::{Uses, typical_symbols};
use crate::inline::instantiate;
use crate::layout::permute;

/// Up to this many updates, the scatter's own kernel compares them pair by pair.
const FEW: i64 = 1024;
/// Looking for where an empty run starts costs about as much as copying this many elements, or as a fraction of one
/// update's sorting.
const SEARCH_COST: i64 = 8;

/// A scatter whose updates are rows, each of which goes whole into one row of the target.
struct Rows {
    /// The target's axes that choose a row, and those that run along one.
    axes: [Vec<usize>; 2],
    /// `I64`, `[length]`: the row of the target that each update goes to.
    keys: Operand,
    /// `[length, columns]`.
    updates: Operand,
}

pub fn gather_scatters(graph: &mut Graph) {
    let (uses, typical) = (Uses::of(graph), typical_symbols(graph));
    let mut sorter = Sorter { graph, made: HashMap::new() };
    for (position, node) in std::mem::take(&mut sorter.graph.nodes).into_iter().enumerate() {
        // What was sorted may serve again, unless what it was made from can change.
        if matches!(node.op, Op::LoopStart { .. } | Op::LoopEnd) || node.op.sets().is_some() {
            sorter.made.clear();
        }
        let changed = node.writes();
        sorter.made.retain(|(_, operand, _), _| !operand.expr.reads().iter().any(|read| changed.contains(read)));
        let is_fresh = |target: ValueId| uses.writers[target.index()] == [position.wrapping_sub(1), position];
        let found = match node.op {
            Op::Scatter { target, .. } if is_fresh(target) => Rows::of(sorter.graph, &node),
            _ => None,
        };
        match found.filter(|rows| rows.pay(sorter.graph, &node, &typical)) {
            Some(rows) => sorter.replace(&node, rows),
            None => sorter.graph.nodes.push(node),
        }
    }
    graph.when = None;
}

impl Rows {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let Op::Scatter { target, offsets, updates, .. } = &node.op else { return None };
        let (shape, own) = (&graph[*target].shape, Dim::axes(&node.shape));
        let strides = Dim::strides(shape);
        let mut index: Vec<Option<Expr>> = vec![None; shape.len()];
        let mut claim = |at: Expr, stride: &Dim, fits: &dyn Fn(&Dim) -> bool| {
            let free = |&axis: &usize| index[axis].is_none() && strides[axis] == *stride && fits(&shape[axis]);
            (0..shape.len()).find(free).inspect(|&axis| index[axis] = Some(at))
        };
        let (mut known, mut checked) = (Dim::from(0), Vec::new());
        terms(&offsets.expr, &1.into(), &mut known, &mut checked)?;
        for (at, stride) in &checked {
            let Kind::Index { extent, .. } = at.kind() else { return None };
            claim(at.clone(), stride, &|whole| whole == extent)?;
        }
        let by_data = checked.iter().fold(0, |mask, (at, _)| mask | at.axis_mask());
        let (_, steps) = known.affine(own.len()).filter(|(start, _)| start.is(0))?;
        // The node's axes that run along a row, each with the target's.
        let mut columns = Vec::new();
        for (axis, step) in steps.iter().enumerate().filter(|(_, step)| !step.is(0)) {
            let extent = &node.shape[axis];
            let along = claim(Expr::size(&own[axis]), step, &|whole| extent.at_most(whole))?;
            if by_data >> axis & 1 == 0 && shape[along] == *extent {
                columns.push((axis, along));
            }
        }

        let (across, along): (Vec<usize>, Vec<usize>) = columns.into_iter().unzip();
        let others = |rank: usize, taken: &[usize]| (0..rank).filter(|axis| !taken.contains(axis)).collect::<Vec<_>>();
        let (listed, choosing) = (others(own.len(), &across), others(shape.len(), &along));
        let key = choosing.iter().fold(Expr::size(0), |key, &axis| {
            key * Expr::size(&shape[axis]) + index[axis].clone().unwrap_or(Expr::size(0))
        });
        let extents = [&listed, &across].map(|axes| permute(&node.shape, axes));
        let flat = extents.each_ref().map(Dim::product).to_vec();
        let mut at = own;
        for ((axes, extents), position) in [&listed, &across].into_iter().zip(&extents).zip(Dim::axes(&flat)) {
            axes.iter().zip(Dim::unflatten(&position, extents)).for_each(|(&axis, part)| at[axis] = part);
        }
        let keys = Operand { shape: flat[..1].to_vec(), expr: key.substitute(&at) };
        Some(Self {
            axes: [choosing, along],
            keys,
            updates: Operand { shape: flat, expr: updates.expr.substitute(&at) },
        })
    }

    fn pay(&self, graph: &Graph, node: &Node, typical: &[i64]) -> bool {
        let rows = Dim::product(&permute(&graph[node.writes()[0]].shape, &self.axes[0]));
        let [length, columns] = [0, 1].map(|axis| &self.updates.shape[axis]);
        let [usual_rows, usual_length, usual_columns] = [&rows, length, columns].map(|size| size.eval(typical, &[]));
        let gains = match node.op {
            Op::Scatter { combine: None, .. } => usual_columns > 1,
            _ => usual_columns >= SEARCH_COST || usual_rows / SEARCH_COST <= usual_length,
        };
        gains
            && Dim::product(&node.shape).max_value() > FEW
            && [&rows, length, columns].iter().all(|size| size.max_value() < i32::MAX.into())
    }
}

/// Takes `expr * scale` apart into a size, and a sum of other expressions with a size as the factor of each.
fn terms(expr: &Expr, scale: &Dim, known: &mut Dim, others: &mut Vec<(Expr, Dim)>) -> Option<()> {
    match (expr.as_dim(), expr.kind()) {
        (Some(size), _) => *known = &*known + size * scale,
        (_, Kind::Binary(Binary::Add, a, b)) => {
            [a, b].into_iter().try_for_each(|side| terms(side, scale, known, others))?
        }
        (_, Kind::Binary(Binary::Mul, a, b)) => terms(a, &(scale * b.as_dim()?), known, others)?,
        _ => others.push((expr.clone(), scale.clone())),
    }
    Some(())
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Made {
    Order,
    /// Where each of this many runs starts.
    Starts(Dim),
    /// This expression over the updates, in the order of the keys.
    Sorted(Expr),
    /// The last update of each of this many rows, or -1.
    Last(Dim),
}

struct Sorter<'a> {
    graph: &'a mut Graph,
    /// By what it is, the keys, and the predicate.
    made: HashMap<(Made, Operand, Dim), ValueId>,
}

impl Sorter<'_> {
    /// Replaces a scatter, and the map before it that filled its target.
    fn replace(&mut self, scatter: &Node, Rows { axes, keys, updates }: Rows) {
        let (&Op::Scatter { target, combine, .. }, Some(mut fill)) = (&scatter.op, self.graph.nodes.pop()) else {
            return;
        };
        (self.graph.origin, self.graph.when) = (scatter.origins.first().cloned(), Some(scatter.when.clone()));
        let extents = axes.each_ref().map(|axes| permute(&self.graph[target].shape, axes));
        let (shape, own) = (extents.each_ref().map(Dim::product), Dim::axes(&fill.shape));
        let index = [0, 1].map(|side| Dim::flatten(&permute(&own, &axes[side]), &extents[side]));
        let before = &fill.stores[0].expr;
        fill.stores[0].expr = match combine {
            Some(combine) => {
                let totals = self.totals(combine, self.graph[target].dtype.computed(), shape, &keys, updates);
                before.binary(combine.binary(), &self.graph.at(totals, &index))
            }
            None => {
                let last = self.last(&shape[0], &keys);
                let last = self.graph.at(last, &index[..1]).cast(DType::I64);
                let update = instantiate(&updates.expr, &[last.clone(), Expr::size(&index[1])]);
                last.binary(Binary::Less, &Expr::size(0)).select(before, &update)
            }
        };
        self.graph.nodes.push(fill);
    }

    fn last(&mut self, rows: &Dim, keys: &Operand) -> ValueId {
        self.once(Made::Last(rows.clone()), keys, |graph| {
            let target = graph.map(DType::I32, vec![rows.clone()], |_, _| Expr::number(DType::I32, -1.0));
            let updates = Operand::new(keys.shape.clone(), |at| Expr::size(&at[0]).cast(DType::I32));
            let op = Op::Scatter { target, offsets: keys.clone(), updates, combine: Some(Combine::Max) };
            graph.push(op, keys.shape.clone(), vec![]);
            target
        })
    }

    /// What the updates of each row of the target combine to.
    fn totals(&mut self, combine: Combine, dtype: DType, shape: [Dim; 2], keys: &Operand, updates: Operand) -> ValueId {
        let order = self.once(Made::Order, keys, |graph| {
            let keys = Operand { shape: vec![keys.shape[0].clone(), 1.into()], expr: keys.expr.cast(DType::U32) };
            compose::sort(graph, keys, updates.shape[0].clone(), false)
        });
        let sorted_keys = self.sorted(keys, order, &keys.expr);
        let starts = self.once(Made::Starts(shape[0].clone()), keys, |graph| {
            graph.compute(DType::I64, vec![&shape[0] + 1], Op::Search { sorted: graph.operand(sorted_keys) })
        });

        // The indices that the updates are gathered by are put in order too, which spares the kernel a load and a check.
        // After a failure on the device, a step that it sizes is skipped, and would leave them unwritten.
        let at = Dim::axes(&updates.shape);
        let index = [self.graph.at(order, &at[..1]), Expr::size(&at[1])];
        let may_skip = self.graph.symbols.iter().any(|(symbol, _)| symbol.on_device);
        let mut ordered = HashMap::new();
        for gathered in row_indices(&updates.expr).into_iter().filter(|_| !may_skip) {
            let value = self.sorted(keys, order, gathered);
            ordered.insert(instantiate(gathered, &index), self.graph.at(value, &at[..1]).cast(DType::I64));
        }
        let expr = instantiate(&updates.expr, &index).replace(|part| ordered.get(&part).cloned().unwrap_or(part));
        let op = Op::Segments { combine, starts: self.graph.operand(starts), input: Operand { expr, ..updates } };
        self.graph.compute(dtype, shape.to_vec(), op)
    }

    /// An `I64` expression over the updates, which fits 32 bits, in their sorted order.
    fn sorted(&mut self, keys: &Operand, order: ValueId, expr: &Expr) -> ValueId {
        let both = Operand { expr: expr + &keys.expr, ..keys.clone() };
        self.once(Made::Sorted(unnamed(expr)), &both, |graph| {
            graph.map(DType::I32, keys.shape.clone(), |graph, at| {
                instantiate(expr, &[graph.at(order, at)]).cast(DType::I32)
            })
        })
    }

    fn once(&mut self, what: Made, from: &Operand, make: impl FnOnce(&mut Graph) -> ValueId) -> ValueId {
        let from = Operand { expr: unnamed(&from.expr), ..from.clone() };
        let key = (what, from, self.graph.when.clone().unwrap_or_else(|| 1.into()));
        *self.made.entry(key).or_insert_with(|| make(self.graph))
    }
}

/// Without the places that its checks name, which differ between layers.
fn unnamed(expr: &Expr) -> Expr {
    expr.replace(|part| match part.kind() {
        Kind::Index { index, extent, .. } => index.index(extent, "".into()),
        _ => part,
    })
}

/// The checked indices that are the same along a row, and that no choice can skip.
fn row_indices(expr: &Expr) -> Vec<&Expr> {
    let (mut found, mut seen, mut pending) = (Vec::new(), HashSet::new(), vec![expr]);
    while let Some(part) = pending.pop() {
        match part.kind() {
            _ if !seen.insert(part) => {}
            Kind::Index { extent, .. } if part.axis_mask() == 1 && extent.max_value() <= i32::MAX.into() => {
                found.push(part)
            }
            Kind::Select(condition, ..) => pending.push(condition),
            other => pending.extend(other.children()),
        }
    }
    found
}
