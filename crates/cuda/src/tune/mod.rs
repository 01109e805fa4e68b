//! Times the best few candidates of each step on the card, and keeps the choices in the cache so that results repeat.

mod measure;
mod record;

use std::collections::HashMap;

pub use measure::{Bench, Timing, Way};
use rayon::prelude::*;
use record::Choices;
use unstall_cuda_kernels::listing::Kernels;
use unstall_cuda_kernels::{Choice, Listing, Step};
use unstall_schedule::classes::Classes;

use crate::{Error, Result};

/// How many of a step's candidates are compiled and timed, the estimate's own among them.
const CANDIDATES: usize = 5;
/// The share of its time that a kernel must save to replace the estimate's. Repeated timings differ by about 2%.
const LEAST_GAIN: f64 = 0.03;

impl Bench<'_> {
    /// The listing of the measured choices: those in the cache, or else new ones.
    pub fn tuned(&self) -> Result<Listing> {
        let folder = self.compiler.cache.as_ref().ok_or_else(|| {
            Error::Cache("tuning keeps its choices in the kernel cache, which has no folder; set UNSTALL_CACHE".into())
        })?;
        let classes = Listing::classes(self.plan);
        let listing = |choices: &Choices| -> Result<Listing> {
            let all = (0..classes.classes.len()).into_par_iter().map(|class| self.kernels(&classes, class, choices));
            Ok(Listing::with_kernels(self.plan.clone(), self.target, classes.clone(), all.collect::<Result<_>>()?)?)
        };
        let path = record::path(folder, self.device, &listing(&Choices::new())?);
        let unwritten = |error| {
            Error::Cache(format!(
                "cannot keep the tuned choices in {folder:?}: {error}; set UNSTALL_CACHE to another folder"
            ))
        };
        listing(&match record::read(&path) {
            Some(choices) => choices,
            None => record::write(&path, self.confirmed(&classes, self.quickest(&classes)?)?).map_err(unwritten)?,
        })
    }

    fn kernels(&self, classes: &Classes, class: usize, choices: &Choices) -> Result<Vec<Kernels>> {
        let prefer = |step: Step| {
            let name = choices.get(&(class, step.index))?;
            Choice::best(step, CANDIDATES).into_iter().find(|choice| choice.configuration() == *name)
        };
        Ok(Kernels::choose(self.plan, self.target, &classes.classes[class].typical, prefer)?)
    }

    /// A step's candidate of this rank, if a call on zeros gives the step its real work.
    fn ranked(&self, step: Step, rank: usize) -> Option<Choice> {
        let in_loop = self.plan.loops.iter().any(|steps| steps.contains(&step.index));
        let works = !in_loop && step.node().when.is(1) && !step.node().sized_on_device();
        Choice::best(step, CANDIDATES).into_iter().nth(rank).filter(|_| works)
    }

    /// Runs each class once for each rank. Equal layers are judged together, so that they keep sharing a kernel.
    fn quickest(&self, classes: &Classes) -> Result<Choices> {
        let way = |number: usize| {
            let (symbols, rank) = (&classes.classes[number / CANDIDATES].typical[..], number % CANDIDATES);
            let kernels = Kernels::choose(self.plan, self.target, symbols, |step| self.ranked(step, rank))?;
            Ok(Way { symbols, kernels })
        };
        let ways: Vec<Way> = (0..classes.classes.len() * CANDIDATES).into_par_iter().map(way).collect::<Result<_>>()?;
        let mut layers = HashMap::<_, Vec<usize>>::new();
        for (class, estimated) in ways.iter().step_by(CANDIDATES).enumerate() {
            for kernels in &estimated.kernels {
                let (steps, launch) = (kernels.steps(), &kernels.launches[0]);
                let key = (class, blake3::hash(launch.source.as_bytes()), &self.plan.graph.nodes[steps.start].shape);
                // Only one step against one step is a fair race.
                layers.entry(key).or_default().extend((steps.len() == 1).then_some(steps.start));
            }
        }

        let (timings, mut choices) = (self.measure(ways)?, Choices::new());
        for ((class, ..), steps) in layers.into_iter().filter(|(_, steps)| !steps.is_empty()) {
            let (symbols, mut best) = (&classes.classes[class].typical[..], None);
            let time = |rank: usize| -> Option<f64> {
                let timing = timings[class * CANDIDATES + rank].as_ref()?;
                steps.iter().map(|step| timing.tasks.get(step)).sum()
            };
            let Some(mut least) = time(0).map(|time| time * (1.0 - LEAST_GAIN)) else { continue };
            for rank in 1..CANDIDATES {
                let step = Step { plan: self.plan, target: self.target, symbols, index: steps[0], watched: None };
                if let Some((choice, time)) = self.ranked(step, rank).zip(time(rank)).filter(|(_, time)| *time < least)
                {
                    (best, least) = (Some(choice.configuration()), time);
                }
            }
            choices.extend(best.iter().flat_map(|name| steps.iter().map(move |&step| ((class, step), name.clone()))));
        }
        Ok(choices)
    }

    /// The choices of those classes whose whole call they make quicker: a kernel also delays or hastens its neighbours.
    fn confirmed(&self, classes: &Classes, mut choices: Choices) -> Result<Choices> {
        let mut changed: Vec<usize> = choices.keys().map(|&(class, _)| class).collect();
        changed.dedup();
        if changed.is_empty() {
            return Ok(choices);
        }
        let none = Choices::new();
        let pairs = changed.par_iter().flat_map_iter(|&class| [(class, &none), (class, &choices)]);
        let way = |(class, choices): (usize, &Choices)| {
            Ok(Way { symbols: &classes.classes[class].typical, kernels: self.kernels(classes, class, choices)? })
        };
        let timings = self.measure(pairs.map(way).collect::<Result<_>>()?)?;
        for (&class, pair) in changed.iter().zip(timings.chunks(2)) {
            let times = pair[0].as_ref().zip(pair[1].as_ref()).map(|(before, after)| (before.whole, after.whole));
            tracing::debug!("class {class}: {times:.1?} µs by the estimates and tuned");
            choices.retain(|&(own, _), _| own != class || times.is_some_and(|(before, after)| after < before));
        }
        Ok(choices)
    }
}
