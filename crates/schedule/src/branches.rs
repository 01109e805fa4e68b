//! Moves the paths that nothing waits for into lanes of their own, where that is estimated to save time.

use unstall_ir::Dim;
use unstall_rewrite::Plan;

use crate::order::{LANES, Order};
use crate::{Capacity, Placement, Schedule, Task, at_bounds};

/// The longest paths are the only ones tried, so that loading stays quick.
const MOST_PATHS: usize = 48;
/// The share of a call's time that branches must save.
const LEAST_GAIN: f64 = 0.04;
/// Values of different lanes cannot share memory. Branches may add this share to the arena.
const MOST_GROWTH: f64 = 0.25;
/// They may add any share to an arena that stays this small at the bounds. On an H100, graphs of 5 to 24 tiny kernels
/// each took 2.5 to 17 µs less with them.
const SMALL_ARENA: u64 = 16 << 20;

/// A task's nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// In which the device could do other work too: starting, and waiting for memory.
    pub latency: f64,
    /// In which it could not.
    pub busy: f64,
    /// What it takes longer if it has to wait for another lane.
    pub crossing: f64,
}

impl Schedule {
    /// The same tasks side by side, if that pays at these sizes.
    pub fn branched(self, plan: &Plan, symbols: &[i64], cost: impl Fn(usize, &Task) -> Cost) -> Self {
        let conflicts = self.conflicts(plan);
        if (1..conflicts.len()).all(|task| conflicts[task].last() == Some(&(task - 1))) {
            return self;
        }
        let costs: Vec<Cost> = self.tasks.iter().enumerate().map(|(number, task)| cost(number, task)).collect();
        let chain = duration(&self.order, &costs);
        let mut best = (chain, self.order.clone());
        for path in paths(&conflicts, &costs).into_iter().skip(1) {
            let in_lane = |lane| {
                let mut lanes = best.1.lanes.clone();
                path.iter().for_each(|&task| lanes[task] = lane);
                let order = Order::new(lanes, &conflicts);
                (duration(&order, &costs), order)
            };
            let unused = best.1.lanes.iter().max().map_or(1, |last| last + 1);
            let moved = (1..LANES.min(unused + 1)).map(in_lane).min_by(|a, b| a.0.total_cmp(&b.0));
            best = moved.filter(|moved| moved.0 < best.0).unwrap_or(best);
        }
        if best.0 > chain * (1.0 - LEAST_GAIN) {
            return self;
        }
        let branched = Self { order: best.1, ..self.clone() };
        let typical = |bytes: &Dim| bytes.eval(symbols, &[]).max(0) as u64;
        let arena = |of: &Self, capacity: Capacity| Placement::new(plan, of, capacity).arena_bytes;
        let fits = arena(&branched, &typical) as f64 <= arena(&self, &typical) as f64 * (1.0 + MOST_GROWTH);
        if fits || arena(&branched, &at_bounds) <= SMALL_ARENA { branched } else { self }
    }
}

/// The longest path, then the longest among the other tasks, and so on.
fn paths(conflicts: &[Vec<usize>], costs: &[Cost]) -> Vec<Vec<usize>> {
    let (mut paths, mut taken) = (Vec::new(), vec![false; costs.len()]);
    while paths.len() < MOST_PATHS {
        // By task: the longest path that ends with it, and the task before it there.
        let mut longest: Vec<(f64, Option<usize>)> = Vec::new();
        let best_of = |longest: &[(f64, _)], tasks: &mut dyn Iterator<Item = usize>| {
            tasks.filter(|&task| !taken[task]).max_by(|&a, &b| longest[a].0.total_cmp(&longest[b].0))
        };
        for (earlier, cost) in conflicts.iter().zip(costs) {
            let before = best_of(&longest, &mut earlier.iter().copied());
            longest.push((before.map_or(0.0, |task| longest[task].0) + cost.latency + cost.busy, before));
        }
        let Some(last) = best_of(&longest, &mut (0..costs.len())) else { break };
        let path: Vec<usize> = std::iter::successors(Some(last), |&task| longest[task].1).collect();
        path.iter().for_each(|&task| taken[task] = true);
        paths.push(path);
    }
    paths
}

/// When the last task ends. The time in which other lanes fill the device holds up lane 0 too.
fn duration(order: &Order, costs: &[Cost]) -> f64 {
    let (mut ends, mut taken_from_first) = (Vec::<f64>::new(), 0.0);
    for ((after, &lane), cost) in order.after.iter().zip(&order.lanes).zip(costs) {
        let start = after.iter().map(|&task| ends[task]).fold(0.0, f64::max);
        let crosses = after.iter().any(|&task| order.lanes[task] != lane);
        ends.push(start + cost.latency + cost.busy + if crosses { cost.crossing } else { 0.0 });
        taken_from_first += if lane > 0 { cost.busy } else { 0.0 };
    }
    ends.into_iter().fold(0.0, f64::max) + taken_from_first
}
