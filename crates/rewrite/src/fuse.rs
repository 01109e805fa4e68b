//! Moves a map into the node that wrote what it reads, as that node's epilogue.
//!
//! A map can move if it reads each element of the producer's result exactly once, in any order. A concatenation is
//! taken apart first, so that each part is written straight into its place.

use std::cmp::Reverse;

use unstall_ir::{Atom, Dim, Expr, Function, Graph, Kind, Node, Op, Store};

use crate::analysis::{Uses, add_origins, device_symbols, weight};
use crate::axes::{reindexed, split_axes};
use crate::layout::permute;

/// Limits on what one node takes on, which keep its registers and its compile time in check.
const MAX_STORES: usize = 4;
const MAX_WEIGHT: usize = 200;
/// How many concatenations within each other are taken apart.
const NESTING: usize = 2;

struct Fuser<'a> {
    graph: &'a Graph,
    uses: Uses,
    /// By position: the nodes that run there now. Positions never change, so that `uses` stays valid.
    slots: Vec<Vec<Node>>,
    /// By position: whether the node touches nothing that is overwritten later.
    settled: Vec<bool>,
}

/// A producer with a map's stores added, and the position that it then runs at.
struct Fused {
    from: usize,
    to: usize,
    node: Node,
}

pub fn fuse(graph: &mut Graph) {
    let uses = Uses::of(graph);
    let sole_writer = |node: &Node| node.writes().iter().all(|value| uses.writers[value.index()].len() == 1);
    let settled =
        graph.nodes.iter().enumerate().map(|(at, node)| uses.is_settled(graph, at) && sole_writer(node)).collect();
    let mut fuser = Fuser { graph, uses, slots: vec![vec![]; graph.nodes.len()], settled };
    for (position, node) in graph.nodes.iter().enumerate() {
        fuser.place(position, node);
    }
    graph.nodes = fuser.slots.into_iter().flatten().collect();
}

impl Fuser<'_> {
    fn place(&mut self, position: usize, node: &Node) {
        let whole = split_axes(node.clone());
        if node.op != Op::Map || !self.settled[position] {
            return self.slots[position].push(whole);
        }
        node.writes().into_iter().for_each(|value| self.uses.writers[value.index()].clear());
        if let Some(fused) = self.fused(position, &whole, true) {
            return self.commit(fused);
        }
        for part in self.taken_apart(position, node, NESTING).map_or(vec![whole], |(parts, _)| parts) {
            match self.fused(position, &part, false) {
                Some(fused) => self.commit(fused),
                None => self.put(position, part),
            }
        }
    }

    /// The parts of a map and how many of them stay maps, if that is at most one.
    fn taken_apart(&self, position: usize, map: &Node, nesting: usize) -> Option<(Vec<Node>, usize)> {
        let (mut all, mut stay) = (Vec::new(), 0);
        for part in Some(parts(map)).filter(|parts| parts.len() > 1)? {
            let whole = split_axes(part.clone());
            let stays = self.fused(position, &whole, false).is_none();
            let finer = (stays && nesting > 1).then(|| self.taken_apart(position, &part, nesting - 1)).flatten();
            let (more, staying) = finer.unwrap_or((vec![whole], stays.into()));
            stay = Some(stay + staying).filter(|&stay| stay <= 1)?;
            all.extend(more);
        }
        Some((all, stay))
    }

    fn put(&mut self, position: usize, node: Node) {
        node.writes().into_iter().for_each(|value| self.uses.writers[value.index()].push(position));
        node.reads().into_iter().for_each(|value| self.uses.readers[value.index()].push(position));
        self.slots[position].push(node);
    }

    fn commit(&mut self, Fused { from, to, node }: Fused) {
        for old in std::mem::take(&mut self.slots[from]) {
            old.writes()
                .into_iter()
                .for_each(|value| self.uses.writers[value.index()].retain(|&writer| writer != from));
        }
        self.put(to, node);
    }

    /// Fuses the map at `position` with the latest producer that can take it.
    fn fused(&self, position: usize, map: &Node, may_move: bool) -> Option<Fused> {
        let mut loads = Vec::new();
        for expr in map.exprs() {
            expr.visit(&mut |part| {
                if let Kind::Load { value, offset, indirect: None } = part.kind()
                    && let &[writer] = &self.uses.writers[value.index()][..]
                {
                    loads.push((writer, *value, offset.clone()));
                }
            });
        }
        loads.sort_by_key(|(writer, ..)| Reverse(*writer));
        loads.into_iter().find_map(|(from, value, offset)| {
            let [producer] = &self.slots[from][..] else { return None };
            let same_scope = self.uses.loops[from] == self.uses.loops[position] && producer.when == map.when;
            let elements = self.graph[value].elements();
            if !same_scope || Dim::product(&producer.shape) != elements {
                return None;
            }
            let store = producer.stores.iter().find(|store| store.value == value)?;
            let order = dense_order(&offset, &map.shape, &elements)?;
            let mut index = vec![Dim::from(0); map.shape.len()];
            let found = Dim::unflatten(&store.offset, &permute(&map.shape, &order));
            order.iter().zip(found).for_each(|(&axis, at)| index[axis] = at);
            let node = self.with_epilogue(position, producer, map, &index)?;
            let to = self.position_for(from, position, producer, &node).filter(|&to| may_move || to == from)?;
            Some(Fused { from, to, node })
        })
    }

    /// The producer with the map's stores at `index`, if the map reads the producer's results only at its own point.
    fn with_epilogue(&self, position: usize, producer: &Node, map: &Node, index: &[Dim]) -> Option<Node> {
        let mut node = producer.clone();
        for store in &map.stores {
            let expr = store.expr.substitute(index).replace(|part| {
                let Kind::Load { value, offset, indirect: None } = part.kind() else { return part };
                let own = producer.stores.iter().find(|store| store.value == *value && store.offset == *offset);
                own.map_or(part, |store| store.expr.clone())
            });
            node.stores.push(Store { value: store.value, offset: store.offset.substitute(index), expr });
        }
        add_origins(&mut node.origins, &map.origins);
        let (reads, writes) = (node.reads(), node.writes());
        let read_later = |store: &&Store| {
            self.uses.ports[store.value.index()]
                || self.uses.readers[store.value.index()].iter().any(|&reader| reader > position)
        };
        let heaviest = node.stores.iter().map(|store| weight(&store.expr)).max().unwrap_or(0);
        let fits = node.stores.iter().filter(read_later).count() <= MAX_STORES && node.stores.len() <= 4 * MAX_STORES;
        (fits && heaviest <= MAX_WEIGHT && !reads.iter().any(|value| writes.contains(value))).then_some(node)
    }

    /// Where the producer is, if all that the epilogue needs is ready by then. Otherwise where the map was, if
    /// nothing in between needs the producer.
    fn position_for(&self, from: usize, position: usize, producer: &Node, fused: &Node) -> Option<usize> {
        let between = |at: &usize| from < *at && *at <= position;
        let writers = fused.reads().into_iter().flat_map(|value| self.uses.writers[value.index()].clone());
        let setters =
            device_symbols(self.graph, fused).into_iter().flat_map(|id| self.uses.setters[id.index()].clone());
        // The epilogue may rely on a check that lies in between.
        let checked = |at: &usize| matches!(self.graph.nodes[*at].op, Op::Check { .. });
        let waits = fused.sized_on_device() && (from..position).any(|at| checked(&at));
        if !waits && !writers.chain(setters).any(|at| between(&at)) {
            return Some(from);
        }
        let needed =
            |store: &Store| self.uses.readers[store.value.index()].iter().any(|at| between(at) && *at != position);
        (self.settled[from] && producer.op.sets().is_none() && !producer.stores.iter().any(needed)).then_some(position)
    }
}

/// The order of the axes in which `offset` counts through all of `elements`, if there is one.
pub fn dense_order(offset: &Dim, shape: &[Dim], elements: &Dim) -> Option<Vec<usize>> {
    let (_, strides) = offset.affine(shape.len()).filter(|(start, _)| start.is(0))?;
    let mut left: Vec<usize> = (0..shape.len()).filter(|&axis| !shape[axis].is(1)).collect();
    let (mut order, mut covered) = (Vec::new(), Dim::from(1));
    while !left.is_empty() {
        let axis = left.remove(left.iter().position(|&axis| strides[axis] == covered)?);
        covered = covered * &shape[axis];
        order.insert(0, axis);
    }
    (covered == *elements).then_some(order)
}

/// A map that chooses by position along one axis, as one map for each stretch. Any other map gives nothing.
fn parts(map: &Node) -> Vec<Node> {
    let [store] = &map.stores[..] else { return vec![] };
    let mut stretches: Vec<(Dim, Expr)> = Vec::new();
    // The choice may lie under functions of it alone, as a concatenation does under an activation.
    let mut choice = &store.expr;
    while let [only] =
        choice.kind().children().into_iter().filter(|child| child.as_const().is_none()).collect::<Vec<_>>()[..]
        && matches!(choice.kind(), Kind::Unary(..) | Kind::Binary(..) | Kind::Cast(_))
    {
        choice = only;
    }
    let (mut rest, mut along) = (choice.clone(), None);
    while let Kind::Select(condition, then, otherwise) = rest.clone().kind()
        && let Some((axis, end)) = boundary(condition).filter(|(axis, _)| along.is_none_or(|along| along == *axis))
        && stretches.last().map_or(&0.into(), |(start, _)| start).at_most(&end)
        && end.at_most(&map.shape[axis])
    {
        stretches.push((end, then.clone()));
        (rest, along) = (otherwise.clone(), Some(axis));
    }
    let Some(axis) = along else { return vec![] };
    stretches.push((map.shape[axis].clone(), rest));
    // The halves of a tensor that was split, and is now joined again, are one stretch.
    stretches.dedup_by(|next, kept| {
        let same = next.1 == kept.1;
        if same {
            kept.0 = next.0.clone();
        }
        same
    });

    let mut start = Dim::from(0);
    let part = |(end, expr): (Dim, Expr)| {
        let mut shape = map.shape.clone();
        shape[axis] = &end - &start;
        let mut index = Dim::axes(&shape);
        index[axis] = &index[axis] + std::mem::replace(&mut start, end);
        let expr = store.expr.replace(|part| if part == *choice { expr.clone() } else { part });
        let whole = Node { stores: vec![Store { expr, ..store.clone() }], ..map.clone() };
        reindexed(&whole, shape, map.shape.len(), &index)
    };
    stretches.into_iter().map(part).collect()
}

/// Matches `axis < end`.
fn boundary(condition: &Expr) -> Option<(usize, Dim)> {
    let flag = condition.as_dim()?;
    let room = match flag.as_atom() {
        Some(Atom::Apply(Function::Positive, of)) => &of[0],
        _ => &flag,
    };
    let axis = room.axis_mask().checked_ilog2()? as usize;
    let (slope, end) = room.along(axis)?;
    (slope.is(-1) && !end.has_axes()).then_some((axis, end))
}
