//! Chooses the kernels of one size class, and makes a schedule of what their arguments declare.

use std::collections::BTreeSet;
use std::ops::Range;

use unstall_ir::{Dim, Node};
use unstall_rewrite::{Place, Plan};
use unstall_schedule::{Cost, Resource, Schedule, Task};

use crate::families::gemm::Stream;
use crate::launch::{Arg, Launch, Memory, Target};
use crate::{Choice, Error, Step};

/// What a kernel of a chain takes with no work to speak of, in nanoseconds on an H100.
const LAUNCH: f64 = 2200.0;
/// What it takes longer if it waits for another branch of the graph.
const CROSSING: f64 = 1500.0;
/// What one multiprocessor does in a nanosecond, in kernels that are small enough for branches to matter.
const FLOPS: f64 = 3000.0;
const BYTES: f64 = 25.0;

/// The launches of one task.
#[derive(Clone, PartialEq)]
pub struct Kernels {
    pub family: &'static str,
    pub configuration: String,
    /// At least one.
    pub launches: Vec<Launch>,
}

impl Kernels {
    /// Those of a whole plan, at the typical symbols of one class. `prefer` may overrule the estimates.
    pub fn choose(
        plan: &Plan,
        target: &Target,
        symbols: &[i64],
        mut prefer: impl FnMut(Step) -> Option<Choice>,
    ) -> Result<Vec<Self>, Error> {
        let (mut all, mut index) = (Vec::new(), 0);
        while index < plan.graph.nodes.len() {
            let step = Step { plan, target, symbols, index, watched: None };
            let choice = prefer(step).or_else(|| Choice::best(step, 1).pop());
            let Some(choice) = choice else {
                let (place, name) = (unstall_ir::escaped(step.node().place()), step.node().op.name());
                return Err(Error(format!("{place}: the GPU has no kernel for {name}; load the model on the CPU")));
            };
            let launches = choice.emit(step)?;
            index = launches.last().map_or(0, |last| last.steps.end).max(index + 1);
            if !launches.is_empty() {
                all.push(Self { family: choice.family, configuration: choice.configuration(), launches });
            }
        }
        Stream::make_room(all.iter_mut().flat_map(|kernels: &mut Self| &mut kernels.launches).collect());
        Ok(all)
    }

    pub fn steps(&self) -> Range<usize> {
        self.launches[0].steps.start..self.launches[self.launches.len() - 1].steps.end
    }

    /// A kernel reaches memory through its arguments alone, so they are all that it can touch.
    fn task(&self, plan: &Plan) -> Task {
        let (mut touched, mut fails, mut scratch) = (BTreeSet::new(), false, Dim::from(0));
        for arg in self.launches.iter().flat_map(|launch| &launch.args) {
            match (arg, arg.memory()) {
                (&Arg::Port(value), _) | (_, Some(&Memory::Value(value))) => {
                    let changes = !matches!(plan.places[value.index()], Place::Weight | Place::Input(_));
                    touched.extend(changes.then_some(Resource::Value(value)));
                }
                (_, Some(Memory::Scratch(bytes))) => scratch = scratch.maximum(bytes),
                (&Arg::Symbol(symbol), _) => _ = touched.insert(Resource::Symbol(symbol)),
                (Arg::Site(_), _) => fails = true,
                _ => {}
            }
        }
        let named = Task::of_steps(plan, self.steps());
        let mut writes = &touched & &named.writes;
        let mut reads = &(&touched - &writes) | &(&touched & &named.reads);
        writes.extend(fails.then_some(Resource::Failure));
        reads.extend(plan.graph.nodes[self.steps()].iter().any(Node::sized_on_device).then_some(Resource::Failure));
        Task { family: self.family, configuration: self.configuration.clone(), reads, writes, scratch, ..named }
    }
}

pub(super) fn schedule(plan: &Plan, target: &Target, symbols: &[i64], kernels: &[Kernels]) -> Schedule {
    let cost = |number: usize, task: &Task| {
        let work = plan.work(task.steps.clone(), symbols);
        let busy = (work.flops / FLOPS).max(work.bytes / BYTES) / f64::from(target.multiprocessors);
        Cost { latency: LAUNCH * kernels[number].launches.len() as f64, busy, crossing: CROSSING }
    };
    Schedule::new(plan, kernels.iter().map(|kernels| kernels.task(plan)).collect()).branched(plan, symbols, cost)
}
