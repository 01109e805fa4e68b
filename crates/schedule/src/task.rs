//! The unit of a schedule, and what it declares.

use std::collections::BTreeSet;
use std::ops::Range;

use unstall_ir::{Dim, SymbolId, ValueId};
use unstall_rewrite::{Place, Plan};

/// Something that changes during a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Value(ValueId),
    /// A size that the device computes.
    Symbol(SymbolId),
    /// The flag that the call has failed. It orders failures, so that a call always reports the same one.
    Failure,
}

/// Consecutive steps that run as one.
#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub steps: Range<usize>,
    /// The family of kernels that runs it, and which of that family's configurations.
    pub family: &'static str,
    pub configuration: String,
    pub reads: BTreeSet<Resource>,
    pub writes: BTreeSet<Resource>,
    /// The bytes that it needs while it runs, and no longer.
    pub scratch: Dim,
}

impl Task {
    /// A task that touches all that its steps name, and has no scratch space.
    pub fn of_steps(plan: &Plan, steps: Range<usize>) -> Self {
        let nodes = || plan.graph.nodes[steps.clone()].iter();
        let changes = |value: &ValueId| !matches!(plan.places[value.index()], Place::Weight | Place::Input(_));
        let reads = nodes().flat_map(|node| node.reads()).filter(changes).map(Resource::Value).collect();
        let symbols = nodes().filter_map(|node| node.op.sets()).map(Resource::Symbol);
        let writes = nodes().flat_map(|node| node.writes()).map(Resource::Value).chain(symbols).collect();
        Self { steps, family: "", configuration: String::new(), reads, writes, scratch: 0.into() }
    }

    /// At the bounds: the bytes of its scratch space, and those of the tensors that its steps read and write.
    pub fn most_scratch(&self, plan: &Plan) -> (u64, u64) {
        let nodes = plan.graph.nodes[self.steps.clone()].iter();
        let values: BTreeSet<ValueId> = nodes.flat_map(|node| node.reads().into_iter().chain(node.writes())).collect();
        let served = values.into_iter().map(|value| plan.graph[value].max_bytes()).fold(0, u64::saturating_add);
        (self.scratch.max_value().max(0) as u64, served)
    }

    /// The values that it reads or writes, each once.
    pub fn values(&self) -> impl Iterator<Item = ValueId> {
        self.reads.union(&self.writes).filter_map(|resource| match resource {
            Resource::Value(value) => Some(*value),
            _ => None,
        })
    }
}
