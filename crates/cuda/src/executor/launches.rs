//! The kernels of one size class with their addresses, and how to launch them one by one.

use std::ops::Range;

use unstall_cuda_kernels::abi::CHUNK_SLOTS;
use unstall_cuda_kernels::listing::{Bound, Region};
use unstall_host::nvtx::Label;
use unstall_schedule::{Item, Schedule};

use super::graph::Recorded;
use super::workspace::Workspace;
use crate::driver::{Kernel, Parameter, Stream, encode_tensor_map};
use crate::{Program, Result};

pub struct Link {
    pub kernel: Kernel,
    /// The parameters that take the handle of the loop that it decides on.
    pub handles: Vec<usize>,
}

/// A leading kernel, which takes a part of the table by value.
pub struct Carrier {
    pub kernel: Kernel,
    parameter: usize,
    slots: Range<usize>,
    /// Whether the graph is to be patched with its parameters.
    pub stale: bool,
}

pub struct Launches {
    /// Each ends before anything else starts, so the table is whole.
    pub carriers: Vec<Carrier>,
    /// By task. An inline class has none: its kernel is the carrier.
    pub tasks: Vec<Vec<Link>>,
    /// Follows every task.
    pub finish: Option<Kernel>,
    /// By task: the address of its scratch space.
    scratch: Vec<u64>,
    pub graph: Option<Recorded>,
}

impl From<Kernel> for Link {
    fn from(kernel: Kernel) -> Self {
        Self { kernel, handles: Vec::new() }
    }
}

impl Launches {
    /// The device must be bound, here and in every other method.
    pub fn new(program: &Program, number: usize, memory: &Workspace) -> Result<Self> {
        let (class, placement) = (&program.listing.classes[number], &memory.placements.classes[number]);
        let slots = class.table.slots.len();
        let word = |word: u64| Parameter::from([word]);
        let scratch: Vec<u64> = placement.scratch.iter().map(|bytes| memory.scratch + bytes.start).collect();
        let address = |region: Region, task: usize| match region {
            Region::Weight(number) => program.weight(number),
            Region::Arena(value) => memory.arena + placement.values[&value].start,
            Region::Scratch => scratch[task],
            Region::Counters => memory.counters(class.schedule.lane(task)),
        };
        let mut carriers = Vec::new();
        for start in (0..slots).step_by(CHUNK_SLOTS).filter(|_| !class.inline) {
            let count = (slots - start).min(CHUNK_SLOTS);
            let begin = &program.shared.begin;
            let (room, function) = begin[begin.partition_point(|&(room, _)| room < count)];
            let parameters = vec![vec![0; room].into(), word(memory.table + 8 * start as u64)];
            let kernel = Kernel::new(function, 1, count as u32, 0, parameters);
            carriers.push(Carrier { kernel, parameter: 0, slots: start..start + count, stale: false });
        }
        let mut tasks: Vec<Vec<Link>> = class.schedule.tasks.iter().filter(|_| !class.inline).map(|_| vec![]).collect();
        for (entry, &(function, blocks)) in class.entries.iter().zip(&program.functions[number]) {
            let parameter = |arg: &Bound| match arg {
                Bound::Table if class.inline => Ok(vec![0; slots].into()),
                Bound::Table => Ok(word(memory.table)),
                Bound::Word(value) => Ok(word(*value)),
                Bound::Address(region) => Ok(word(address(*region, entry.task))),
                Bound::TensorMap(region, map) => encode_tensor_map(map, address(*region, entry.task)),
                Bound::LoopHandle => Ok(word(0)),
            };
            let parameters = entry.args.iter().map(parameter).collect::<Result<_>>()?;
            let mut kernel = Kernel::new(function, blocks, entry.launch.threads, entry.launch.shared_bytes, parameters);
            kernel.label = Label::new(|| unstall_ir::listed(&program.listing.origins(&entry.launch)));
            let those = |test: fn(&Bound) -> bool| (0..entry.args.len()).filter(move |&at| test(&entry.args[at]));
            match those(|arg| matches!(arg, Bound::Table)).next().filter(|_| class.inline) {
                Some(parameter) => carriers.push(Carrier { kernel, parameter, slots: 0..slots, stale: false }),
                None => {
                    let handles = those(|arg| matches!(arg, Bound::LoopHandle)).collect();
                    tasks[entry.task].push(Link { kernel, handles });
                }
            }
        }
        let symbols = word(program.listing.sizes.device_symbols().len() as u64);
        let finish = Kernel::new(program.shared.finish, 1, 32, 0, vec![word(memory.table), symbols]);
        Ok(Self { carriers, tasks, finish: (!class.inline).then_some(finish), scratch, graph: None })
    }

    pub fn set_table(&mut self, words: &[u64]) {
        for carrier in &mut self.carriers {
            carrier.stale |= carrier.kernel.set(carrier.parameter, &words[carrier.slots.clone()]);
        }
    }

    /// The outermost region of the tasks that there are.
    pub fn items<'a>(&self, schedule: &'a Schedule) -> &'a [Item] {
        if self.tasks.is_empty() { &[] } else { &schedule.items }
    }

    /// Launches the graph, if there is one and `use_graph` allows, and otherwise each kernel, in one chain. With
    /// `overlap`, such a kernel may start before its predecessor ends.
    ///
    /// # Safety
    /// The table must describe a valid call, whose memory outlives the work.
    pub unsafe fn launch(
        &mut self,
        schedule: &Schedule,
        stream: &Stream,
        use_graph: bool,
        overlap: bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(graph) = self.graph.as_mut().filter(|_| use_graph) {
                return graph.launch(&mut self.carriers, stream);
            }
            self.carriers.iter().try_for_each(|carrier| carrier.kernel.launch(stream, false))?;
            let mut plain = Plain { launches: self, stream, overlap, follows_kernel: false };
            plain.region(self.items(schedule))?;
            self.finish.iter().try_for_each(|finish| plain.kernel(finish))
        }
    }
}

/// A call that is launched kernel by kernel. Its methods are unsafe as `Launches::launch` is.
struct Plain<'a> {
    launches: &'a Launches,
    stream: &'a Stream,
    overlap: bool,
    /// Whether the latest thing on the stream is a task's kernel.
    follows_kernel: bool,
}

impl Plain<'_> {
    unsafe fn kernel(&mut self, kernel: &Kernel) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(self.stream, std::mem::replace(&mut self.follows_kernel, true) && self.overlap) }
    }

    unsafe fn task(&mut self, task: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.launches.tasks[task].iter().try_for_each(|link| unsafe { self.kernel(&link.kernel) })
    }

    /// Runs an end of a loop, and waits to learn whether there is another trip.
    unsafe fn decide(&mut self, task: usize) -> Result<bool> {
        let mut more = [0; 4];
        // SAFETY: the caller's promise, and such a task has four bytes of scratch space.
        unsafe { self.task(task).and_then(|()| self.stream.read(&mut more, self.launches.scratch[task])) }?;
        self.follows_kernel = false;
        Ok(more != [0; 4])
    }

    unsafe fn region(&mut self, items: &[Item]) -> Result<()> {
        for item in items {
            // SAFETY: the caller's promise.
            unsafe {
                match item {
                    Item::Task(task) => self.task(*task)?,
                    Item::Loop(region) => {
                        let mut more = self.decide(region.head)?;
                        while more {
                            self.region(&region.body)?;
                            more = self.decide(region.tail)?;
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
