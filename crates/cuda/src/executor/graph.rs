//! A size class as a CUDA graph, whose edges are its schedule's.

use unstall_schedule::{Item, Schedule};

use super::launches::{Carrier, Launches, Link};
use crate::Result;
use crate::driver::{Edge, Graph, GraphExec, GraphNode, Scope, Stream};

/// Which kernels may start before their predecessors end.
#[derive(Clone, Copy, PartialEq)]
pub enum Overlap {
    Never,
    OutsideLoops,
    Always,
}

pub struct Recorded {
    graph: GraphExec,
    carriers: Vec<GraphNode>,
}

struct Recorder<'a> {
    schedule: &'a Schedule,
    tasks: &'a mut [Vec<Link>],
    overlap: Overlap,
    branches: bool,
    /// By task: the edge by which another follows it. A loop's is kept with its tail.
    ends: Vec<Option<Edge>>,
}

impl Recorded {
    /// Without `branches`, the tasks run in one chain.
    pub fn new(
        launches: &mut Launches,
        schedule: &Schedule,
        stream: &Stream,
        overlap: Overlap,
        branches: bool,
    ) -> Result<Self> {
        let graph = Graph::new(stream.device)?;
        let (scope, mut start, mut carriers) = (graph.scope(), None, Vec::new());
        for carrier in &launches.carriers {
            let from = scope.kernel(&carrier.kernel, start.as_slice())?;
            start = Some(Edge { from, early: false });
            carriers.push(from);
        }
        let (items, count) = (launches.items(schedule), launches.tasks.len());
        let mut recorder =
            Recorder { schedule, tasks: &mut launches.tasks, overlap, branches, ends: vec![None; count] };
        recorder.region(&scope, items, start, false)?;
        if let Some(finish) = &launches.finish {
            let mut awaited = vec![false; count];
            (0..count).flat_map(|task| recorder.after(task)).for_each(|task| awaited[task] = true);
            let last = (0..count).rev().filter(|&task| !awaited[task]).collect();
            scope.kernel(finish, &recorder.edges(last, start))?;
        }
        Ok(Self { graph: graph.instantiate(stream)?, carriers })
    }

    /// # Safety
    /// As for `Launches::launch`.
    pub unsafe fn launch(&mut self, carriers: &mut [Carrier], stream: &Stream) -> Result<()> {
        for (carrier, &node) in carriers.iter_mut().zip(&self.carriers).filter(|(carrier, _)| carrier.stale) {
            self.graph.patch(node, &carrier.kernel)?;
            carrier.stale = false;
        }
        // SAFETY: the caller's promise.
        unsafe { self.graph.launch(stream) }
    }
}

impl Recorder<'_> {
    fn after(&self, task: usize) -> Vec<usize> {
        if self.branches { self.schedule.after(task).into() } else { task.checked_sub(1).into_iter().collect() }
    }

    /// The edges from these tasks, or `start` if none of them is in the scope.
    fn edges(&self, tasks: Vec<usize>, start: Option<Edge>) -> Vec<Edge> {
        let edges: Vec<Edge> = tasks.into_iter().filter_map(|task| self.ends[task]).collect();
        if edges.is_empty() { start.into_iter().collect() } else { edges }
    }

    /// Adds a task's kernels, and gives the last. `handle` is that of the loop that it decides on, if any.
    fn task(&mut self, scope: &Scope, task: usize, start: Option<Edge>, in_loop: bool, handle: u64) -> Result<Edge> {
        let early = self.overlap == Overlap::Always || self.overlap == Overlap::OutsideLoops && !in_loop;
        let mut edges = self.edges(self.after(task), start);
        for Link { kernel, handles } in &mut self.tasks[task] {
            handles.iter().for_each(|&parameter| _ = kernel.set(parameter, &[handle]));
            let node = scope.kernel(kernel, &edges);
            handles.iter().for_each(|&parameter| _ = kernel.set(parameter, &[0]));
            edges = vec![Edge { from: node?, early }];
        }
        Ok(edges[0])
    }

    fn region(&mut self, scope: &Scope, items: &[Item], start: Option<Edge>, in_loop: bool) -> Result<()> {
        for item in items {
            match item {
                &Item::Task(task) => self.ends[task] = Some(self.task(scope, task, start, in_loop, 0)?),
                Item::Loop(region) => {
                    let handle = scope.condition()?;
                    let head = self.task(scope, region.head, start, in_loop, handle)?;
                    let (from, body) = scope.repeat(handle, head.from)?;
                    self.region(&body, &region.body, None, true)?;
                    self.task(&body, region.tail, None, true, handle)?;
                    self.ends[region.tail] = Some(Edge { from, early: false });
                }
            }
        }
        Ok(())
    }
}
