//! The kernels of a plan for one target: a schedule of launches for each size class, which names no address yet.

mod bind;
mod resident;
mod tasks;

use std::fmt;
use std::sync::Arc;

use bind::Binder;
pub use bind::{Bound, Numbering, Region, Weight};
use rayon::prelude::*;
pub use resident::Resident;
pub use tasks::Kernels;
use unstall_ir::Failure;
use unstall_rewrite::Plan;
use unstall_schedule::classes::{Classes, Limits};
use unstall_schedule::sizes::{Register, SizeProgram, Sizes};
use unstall_schedule::{ALIGNMENT, Capacity, Placement, Schedule, at_bounds};

use crate::launch::{Launch, Site, Target};
use crate::table::{Slot, Table};
use crate::{Error, family};

/// The source of the executors' own kernels, which is the first of every listing.
const RUNTIME_SOURCE: &str = "#include \"runtime.cu\"\n";

pub struct Listing {
    pub plan: Arc<Plan>,
    pub target: Target,
    /// The plan's size program, which also computes what the tables hold.
    pub sizes: SizeProgram,
    /// The size classes that differ.
    pub classes: Vec<Class>,
    /// The distinct sources.
    pub sources: Vec<String>,
    pub weights: Vec<Weight>,
    /// If it was asked for: the kernel that stays on the card, or why there is none.
    pub resident: Option<Result<Resident, String>>,
    sites: Vec<Site>,
    /// A call takes the class of the first limits that hold its measures.
    choices: Vec<(Limits, usize)>,
    measures: [Register; 2],
}

pub struct Class {
    /// The symbols that its kernels were chosen for.
    pub typical: Vec<i64>,
    pub schedule: Schedule,
    /// In the order of their tasks.
    pub entries: Vec<Listed>,
    pub table: Table,
    /// The only kernel takes the table by value.
    pub inline: bool,
}

pub struct Listed {
    /// Its source and arguments have moved to the fields below.
    pub launch: Launch,
    /// A position in the schedule's tasks.
    pub task: usize,
    /// A position in `Listing::sources`.
    pub source: usize,
    pub args: Vec<Bound>,
}

/// Where each class has its values. They all use one arena and one scratch space, whose sizes are the most of any.
#[derive(Clone, Debug, Default)]
pub struct Placements {
    pub classes: Vec<Placement>,
    pub arena_bytes: u64,
    pub scratch_bytes: u64,
    pub peak_live_bytes: u64,
}

impl Placements {
    pub fn bytes(&self) -> u64 {
        self.arena_bytes.saturating_add(self.scratch_bytes)
    }
}

impl Listing {
    /// With the kernels that the estimates prefer.
    pub fn new(plan: Arc<Plan>, target: &Target) -> Result<Self, Error> {
        let classes = Self::classes(&plan);
        let kernels = classes.classes.par_iter().map(|class| Kernels::estimated(&plan, target, &class.typical));
        let kernels = kernels.collect::<Result<_, _>>()?;
        Self::with_kernels(plan, target, classes, kernels)
    }

    pub fn classes(plan: &Plan) -> Classes {
        Classes::new(plan, &|index, points| family::compare(plan, index, points))
    }

    /// Takes the kernels of each class from the caller.
    pub fn with_kernels(
        plan: Arc<Plan>,
        target: &Target,
        classes: Classes,
        kernels: Vec<Vec<Kernels>>,
    ) -> Result<Self, Error> {
        let schedule = |(class, kernels): (unstall_schedule::classes::Class, Vec<Kernels>)| {
            let schedule = tasks::schedule(&plan, target, &class.typical, &kernels);
            if cfg!(debug_assertions) {
                let verdict = schedule.verify(&plan, &Placement::new(&plan, &schedule, &at_bounds));
                verdict.map_err(|why| Error(format!("the schedule is wrong: {why}")))?;
            }
            Ok((class, (kernels, schedule)))
        };
        let all: Vec<_> = classes.classes.into_par_iter().zip(kernels).map(schedule).collect::<Result<_, _>>()?;
        let (mut distinct, mut choices) = (Vec::<(Vec<i64>, (Vec<Kernels>, Schedule))>::new(), Vec::new());
        for (class, runs) in all {
            let known = distinct.iter().position(|(_, other)| *other == runs);
            choices.push((class.limits, known.unwrap_or(distinct.len())));
            distinct.extend(known.is_none().then_some((class.typical, runs)));
        }

        let mut binder = Binder::new(&plan);
        binder.sources.number(RUNTIME_SOURCE.into());
        let measures =
            classes.measures.map(|dim| binder.sizes.intern(&if distinct.len() > 1 { dim } else { 0.into() }));
        let class = |(typical, (kernels, schedule))| {
            let (entries, table, inline) = binder.class(kernels)?;
            Ok(Class { typical, schedule, entries, table, inline })
        };
        let classes = distinct.into_iter().map(class).collect::<Result<_, _>>()?;
        let Binder { sizes, sources, sites, weights, .. } = binder;
        let (sources, sites) = (sources.into_vec(), sites.into_vec());
        Ok(Self {
            plan,
            target: target.clone(),
            sizes,
            classes,
            sources,
            weights,
            resident: None,
            sites,
            choices,
            measures,
        })
    }

    /// The class that suits a call.
    pub fn class(&self, sizes: &Sizes) -> usize {
        let measures = self.measures.map(|register| sizes[register]);
        self.choices.iter().find(|(limits, _)| limits.hold(measures)).map_or(0, |&(_, class)| class)
    }

    /// The class that stands for one of those that the listing was made with. Equal ones are kept once.
    pub fn class_of(&self, given: usize) -> usize {
        self.choices[given].1
    }

    pub fn place(&self, capacity: Capacity) -> Placements {
        let classes: Vec<_> = self.classes.iter().map(|c| Placement::new(&self.plan, &c.schedule, capacity)).collect();
        let most = |bytes: fn(&Placement) -> u64| classes.iter().map(bytes).max().unwrap_or(0);
        Placements {
            arena_bytes: most(|placement| placement.arena_bytes),
            scratch_bytes: most(|placement| placement.scratch_bytes),
            peak_live_bytes: most(|placement| placement.peak_live_bytes),
            classes,
        }
    }

    /// The bytes that must be mapped before and after the regions that `among` picks. A tensor map's base may lie before
    /// its value, and its tiles reach as far past the end.
    pub fn margin(&self, among: fn(Region) -> bool) -> u64 {
        let args = self.classes.iter().flat_map(|class| &class.entries).flat_map(|entry| &entry.args);
        let reach = |arg: &Bound| match arg {
            Bound::TensorMap(region, map) if among(*region) => map.byte_offset.unsigned_abs(),
            _ => 0,
        };
        args.map(reach).max().unwrap_or(0).next_multiple_of(ALIGNMENT)
    }

    pub fn has_loops(&self) -> bool {
        !self.plan.loops.is_empty()
    }

    /// Whether a kernel reads an input's buffer.
    pub fn reads(&self, input: usize) -> bool {
        self.classes.iter().any(|class| class.table.slots.contains(&Slot::Input(input)))
    }

    /// What a kernel reported, unless there is no such site.
    pub fn failure(&self, site: usize, value: i64, symbols: &[i64]) -> Option<Failure> {
        Some(match self.sites.get(site)? {
            Site::Index { place, extent } => Failure::index(place, value, extent.eval(symbols, &[])),
            Site::Bounds { place, symbol } => Failure::bounds(place, &self.plan.graph.symbols[symbol.index()].0, value),
            Site::Check(message) => Failure::check(message, symbols),
        })
    }

    /// The model's nodes that a launch runs. Untrusted text.
    pub fn origins(&self, launch: &Launch) -> Vec<Arc<str>> {
        let mut origins = Numbering::default();
        for origin in self.plan.graph.nodes[launch.steps.clone()].iter().flat_map(|node| &node.origins) {
            origins.number(origin.clone());
        }
        origins.into_vec()
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (arch, count, classes) = (self.target.arch, self.sources.len() - 1, self.classes.len());
        writeln!(f, "sm_{arch}: {count} distinct kernels in {classes} size classes")?;
        for (number, class) in self.classes.iter().enumerate() {
            write!(f, "class {number}: {} launches, {} table slots", class.entries.len(), class.table.slots.len())?;
            if class.schedule.lanes() > 1 {
                write!(f, ", {} branches", class.schedule.lanes())?;
            }
            let varying = self.plan.graph.symbols.iter().filter(|(symbol, _)| symbol.range.min < symbol.range.max);
            let varying = varying.filter(|(_, source)| matches!(source, unstall_ir::Source::Dimension)).take(6);
            let sizes = varying
                .map(|(symbol, _)| format!("{}={}", symbol.name.escape_debug(), class.typical[symbol.id.index()]));
            match sizes.collect::<Vec<_>>().join(" ") {
                sizes if sizes.is_empty() => writeln!(f)?,
                sizes => writeln!(f, ", for {sizes}")?,
            }
            for Listed { launch, source, task, .. } in &class.entries {
                let name = format!("{}{} {}", "| ".repeat(class.schedule.lane(*task)), launch.entry, launch.detail);
                write!(f, "  #{source:<4} {name:<36} {}", unstall_ir::listed(&self.origins(launch)))?;
                match class.schedule.tasks[*task].most_scratch(&self.plan) {
                    (0, _) => writeln!(f)?,
                    (bytes, served) => writeln!(f, "; {bytes} bytes of scratch for {served} of tensors")?,
                }
            }
        }
        Ok(())
    }
}
