//! A rewritten graph, with what each of its values is to a back end.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;

use unstall_ir::{Dim, Expr, Graph, Kind, Node, Op, ValueId};

use crate::Error;

/// No machine has this much memory, and sums of such sizes cannot overflow.
const MAX_BYTES: u64 = 1 << 48;
/// More than the queries, keys and values of one layer.
const MANY_SLICES: usize = 4;

/// Where a value lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// No step touches it.
    Unused,
    Input(usize),
    /// Later steps may read it.
    Output(usize),
    /// A constant that a step reads.
    Weight,
    /// In a context's own memory, wherever a placement puts it, with room for at least one element.
    Arena,
}

/// A graph that is ready for kernels: its nodes are the steps, in an order in which they may run.
///
/// Its expressions have `Load` and no `Element`. The matrices of one product are views of one type, except that
/// the constant ones of `MatMul` and `Conv` may be wider, for a back end to narrow as it packs them, and
/// that signed codes multiply unsigned ones.
#[derive(Clone, Debug)]
pub struct Plan {
    pub graph: Graph,
    /// By value.
    pub places: Vec<Place>,
    /// As `Graph::loops` gives them.
    pub loops: Vec<RangeInclusive<usize>>,
    /// The rows of the matrix products with weights.
    pub weighted_rows: BTreeSet<Dim>,
    /// The values of which many steps read a slice each, as layers do of the projections that were joined for them.
    pub sliced: BTreeSet<ValueId>,
    /// Whether `Options::narrow` was set.
    pub narrowed: bool,
    /// By a product's place: why it is not one of 8-bit matrices.
    pub(crate) reasons: HashMap<String, &'static str>,
    /// By value: the first and the last step that touch it.
    spans: Vec<Option<(usize, usize)>>,
}

impl Plan {
    /// Takes the graph as it is, but for the constants that no step reads.
    pub fn new(mut graph: Graph, narrowed: bool) -> Result<Self, Error> {
        let mut places = vec![Place::Unused; graph.values.len()];
        graph.inputs.iter().enumerate().for_each(|(i, port)| places[port.value.index()] = Place::Input(i));
        graph.outputs.iter().enumerate().for_each(|(i, port)| places[port.value.index()] = Place::Output(i));
        let mut spans: Vec<Option<(usize, usize)>> = vec![None; graph.values.len()];
        for (step, node) in graph.nodes.iter().enumerate() {
            for value in node.reads().into_iter().chain(node.writes()) {
                spans[value.index()].get_or_insert((step, step)).1 = step;
            }
        }
        for ((value, place), span) in graph.values.iter_mut().zip(&mut places).zip(&spans) {
            let Some((first, _)) = *span else {
                value.constant = None;
                continue;
            };
            if value.max_bytes() > MAX_BYTES {
                return Err(Error(format!(
                    "{}: a tensor of shape {:?} could take more than 2^48 bytes; lower the profile's maxima or give a cap",
                    unstall_ir::escaped(graph.nodes[first].place()),
                    value.shape
                )));
            }
            if value.constant.is_some() {
                *place = Place::Weight;
            } else if *place == Place::Unused {
                *place = Place::Arena;
            }
        }
        let has_weights = |node: &&Node| match &node.op {
            Op::MatMul { b, .. } => b.expr.reads().into_iter().all(|value| graph[value].constant.is_some()),
            _ => false,
        };
        let products = graph.nodes.iter().filter(has_weights);
        let weighted_rows = products.filter_map(|node| node.shape.iter().rev().nth(1).cloned()).collect();
        let (loops, sliced) = (graph.loops(), sliced(&graph));
        Ok(Self { loops, graph, places, weighted_rows, sliced, narrowed, reasons: HashMap::new(), spans })
    }

    /// Whether a step before this one touches the value.
    pub fn exists_before(&self, value: ValueId, step: usize) -> bool {
        self.spans[value.index()].is_some_and(|(first, _)| first < step)
    }

    /// Whether the caller, this step, a later one or the next trip of a loop around it may read the value.
    pub fn is_needed_from(&self, value: ValueId, step: usize) -> bool {
        let carried =
            |steps: &RangeInclusive<usize>| steps.contains(&step) && self.exists_before(value, *steps.start());
        matches!(self.places[value.index()], Place::Output(_))
            || self.spans[value.index()].is_some_and(|(_, last)| last >= step)
            || self.loops.iter().any(|steps| *steps.start() < step && carried(steps))
    }
}

fn sliced(graph: &Graph) -> BTreeSet<ValueId> {
    let mut starts: HashMap<ValueId, BTreeSet<i64>> = HashMap::new();
    for node in &graph.nodes {
        let mut firsts = HashMap::new();
        let mut note = |part: &Expr| {
            if let Kind::Load { value, offset, .. } = part.kind() {
                firsts.entry(*value).or_insert(offset.constant_term());
            }
        };
        node.exprs().for_each(|expr| expr.visit(&mut note));
        firsts.into_iter().for_each(|(value, start)| _ = starts.entry(value).or_default().insert(start));
    }
    starts.into_iter().filter(|(_, starts)| starts.len() >= MANY_SLICES).map(|(value, _)| value).collect()
}
