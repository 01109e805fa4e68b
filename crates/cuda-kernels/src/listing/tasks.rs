//! Chooses the kernels of one size class, and makes a schedule of what their arguments declare.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use rayon::prelude::*;
use unstall_ir::{Dim, Node};
use unstall_rewrite::{Place, Plan};
use unstall_schedule::{Cost, Resource, Schedule, Task};

use crate::families::gemm::Stream;
use crate::launch::{Arg, Launch, Memory, Target};
use crate::{Choice, Error, Step};

/// What a kernel of a chain takes with no work to speak of, in nanoseconds on an H100.
const LAUNCH: f64 = 2200.0;
/// What it takes longer if it waits for another branch of the graph. Over 18 shapes of six models on an H100, 300 was
/// as quick as 700 and 1,500, or up to 8% quicker.
const CROSSING: f64 = 300.0;
/// What one multiprocessor does in a nanosecond, in kernels that are small enough for branches to matter.
const FLOPS: f64 = 3000.0;
const BYTES: f64 = 25.0;
/// The steps that a thread takes at a time: about 15 ms of work in a U-Net.
const SHARE_STEPS: usize = 48;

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
        Self::in_turn(Step { plan, target, symbols, index: 0, watched: None }, |step| Self::of(step, prefer(step)))
    }

    /// The same by the estimates alone, on all threads.
    pub fn estimated(plan: &Plan, target: &Target, symbols: &[i64]) -> Result<Vec<Self>, Error> {
        let (first, count) = (Step { plan, target, symbols, index: 0, watched: None }, plan.graph.nodes.len());
        // A share may start among steps that an earlier kernel takes. What it finds there is not asked for.
        let share = |mut index: usize| {
            let (end, mut found) = (count.min(index + SHARE_STEPS), Vec::new());
            while index < end {
                let own = Self::of(Step { index, ..first }, None);
                let next = own.as_ref().map_or(end, |own| own.next(index));
                found.push((std::mem::replace(&mut index, next), own));
            }
            found
        };
        let mut found: HashMap<_, _> = (0..count).into_par_iter().step_by(SHARE_STEPS).flat_map_iter(share).collect();
        Self::in_turn(first, |step| found.remove(&step.index).unwrap_or_else(|| Self::of(step, None)))
    }

    /// With no launches, if the step has nothing to do.
    fn of(step: Step, preferred: Option<Choice>) -> Result<Self, Error> {
        let Some(choice) = preferred.or_else(|| Choice::best(step, 1).pop()) else {
            let (place, name) = (unstall_ir::escaped(step.node().place()), step.node().op.name());
            return Err(Error(format!("{place}: the GPU has no kernel for {name}; load the model on the CPU")));
        };
        Ok(Self { family: choice.family, configuration: choice.configuration(), launches: choice.emit(step)? })
    }

    /// The first step after those that it runs, from `index` on.
    fn next(&self, index: usize) -> usize {
        self.launches.last().map_or(0, |last| last.steps.end).max(index + 1)
    }

    fn in_turn(mut step: Step, mut of: impl FnMut(Step) -> Result<Self, Error>) -> Result<Vec<Self>, Error> {
        let mut all = Vec::new();
        while step.index < step.plan.graph.nodes.len() {
            let own = of(step)?;
            step.index = own.next(step.index);
            all.extend(Some(own).filter(|own| !own.launches.is_empty()));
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
