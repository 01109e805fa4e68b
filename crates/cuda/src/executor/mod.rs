//! Runs a program for one context: its memory, and the launches for each size class.

mod graph;
mod launches;
mod rehearsal;
mod resident;
mod timing;
mod workspace;

use std::sync::Arc;

use unstall_schedule::sizes::Sizes;
use unstall_schedule::{Capacity, at_bounds};

use crate::driver::{CUDA_12_3, Event, Stream};
use crate::{Error, Program, Result, Status};
use graph::{Overlap, Recorded};
use launches::Launches;
pub use rehearsal::Rehearsal;
use resident::Resident;
use workspace::Workspace;
pub(crate) use workspace::check_fit;

#[derive(Clone, Debug, Default)]
pub struct Switches {
    pub no_graphs: bool,
    pub no_dependent_launch: bool,
    /// Makes each graph one chain.
    pub no_branches: bool,
    /// Behaves as on a driver older than CUDA 12.3.
    pub old_driver: bool,
    /// Makes building the graphs fail, to test what follows.
    pub break_graphs: bool,
}

/// One call, as the device sees it.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// From the listing's own size program.
    pub sizes: &'a Sizes,
    /// Any class gives the right result; `Listing::class` gives the fastest.
    pub class: usize,
    pub inputs: &'a [u64],
    pub outputs: &'a [u64],
}

pub struct Executor {
    /// First, so that its kernel has left before any memory is freed.
    resident: Option<Resident>,
    classes: Vec<Launches>,
    memory: Workspace,
    /// The table of the call being submitted.
    words: Vec<u64>,
    /// The class of the latest call, if that was submitted and not posted.
    latest: Option<usize>,
    /// Why there are no graphs.
    plain: Option<String>,
    overlap: Overlap,
    /// The stream of the latest call, and the event by which another stream follows it.
    stream: Arc<Stream>,
    handover: Event,
    program: Arc<Program>,
}

impl Executor {
    /// Allocates, builds the graphs, and runs every class once on a stream of its own, so that no call is the first.
    pub fn new(program: Arc<Program>, switches: &Switches) -> Result<Self> {
        let _bound = program.device.bind_relaxed()?;
        let mut executor = Self::with_capacity(program, switches, &at_bounds)?;
        executor.warm_driver()?;
        // SAFETY: it has the capacity for every call.
        unsafe { executor.rehearse() }?;
        Ok(executor)
    }

    /// Allocates and builds the graphs, for calls that need no more than `capacity` gives. Compiles and runs nothing.
    pub fn with_capacity(program: Arc<Program>, switches: &Switches, capacity: Capacity) -> Result<Self> {
        let device = program.device;
        let _bound = device.bind_relaxed()?;
        let stream = Arc::new(Stream::new(device)?);
        let classes = &program.listing.classes;
        let slots = classes.iter().map(|class| class.table.slots.len()).max().unwrap_or(0);
        let memory = Workspace::new(&program, slots, capacity)?;
        let classes = (0..classes.len()).map(|class| Launches::new(&program, class, &memory)).collect::<Result<_>>()?;
        let modern = device.driver_version >= CUDA_12_3 && !switches.old_driver;
        let overlaps = modern && program.listing.target.arch >= 90 && !switches.no_dependent_launch;
        let overlap = if overlaps { Overlap::Always } else { Overlap::Never };
        let (words, handover) = (vec![0; slots], Event::new(device)?);
        let resident = Resident::new(&program, &memory)?;
        let mut executor =
            Self { resident, classes, memory, words, latest: None, plain: None, overlap, stream, handover, program };

        if switches.no_graphs {
            executor.plain = Some("CUDA graphs are turned off".into());
        } else if let Some(reason) = executor.program.plain_loops {
            executor.plain = Some(reason.into());
        } else if let Err(error) = executor.build_graphs(switches) {
            tracing::warn!("using plain launches, because building the CUDA graph failed: {error}");
            executor.classes.iter_mut().for_each(|class| class.graph = None);
            executor.plain = Some(format!("building the CUDA graph failed: {error}"));
        }
        Ok(executor)
    }

    fn build_graphs(&mut self, switches: &Switches) -> Result<()> {
        let mut build = |overlap| {
            self.classes.iter_mut().zip(&self.program.listing.classes).try_for_each(|(launches, class)| {
                let graph = Recorded::new(launches, &class.schedule, &self.stream, overlap, !switches.no_branches)?;
                launches.graph = Some(graph);
                Ok(())
            })
        };
        match build(self.overlap) {
            Ok(()) if switches.break_graphs => Err(Error::Driver("the failure was forced".into())),
            // Not every driver takes programmatic edges in the body of a conditional node.
            Err(error) if self.overlap == Overlap::Always && self.program.listing.has_loops() => {
                tracing::debug!("building again with ordinary edges in loops: {error}");
                self.overlap = Overlap::OutsideLoops;
                build(Overlap::OutsideLoops)
            }
            result => result,
        }
    }

    /// The stream of the latest call: at first, one of the executor's own.
    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    /// Why the executor launches kernels one by one, if it does.
    pub fn plain_reason(&self) -> Option<&str> {
        self.plain.as_deref()
    }

    pub fn dependent_launch(&self) -> bool {
        self.overlap != Overlap::Never
    }

    pub fn placements(&self) -> &unstall_cuda_kernels::listing::Placements {
        &self.memory.placements
    }

    /// The arena, the scratch space and the table.
    pub fn bytes(&self) -> u64 {
        self.memory.allocation.bytes()
    }

    /// Makes `stream` follow the earlier calls, unless it is being captured: then the order is the caller's to keep.
    #[inline]
    pub fn move_to(&mut self, stream: &Arc<Stream>) -> Result<()> {
        if Arc::ptr_eq(stream, &self.stream) { Ok(()) } else { self.hand_over(stream) }
    }

    fn hand_over(&mut self, stream: &Arc<Stream>) -> Result<()> {
        if !stream.is_capturing()? {
            if stream.raw() != self.stream.raw() && !self.stream.is_capturing()? {
                self.stream.record(&self.handover)?;
                stream.follow(&self.handover)?;
            }
            self.stream = stream.clone();
        }
        Ok(())
    }

    /// Queues a call after all earlier ones, on whichever stream they were. Only a loop without a graph waits.
    ///
    /// # Safety
    /// Each input must hold its shape's elements and each output have room for its capacity, until `status` is done.
    /// `status` must be this program's, and not in use.
    pub unsafe fn submit(&mut self, stream: &Arc<Stream>, request: Request, status: &mut Status) -> Result<()> {
        let table = &self.program.listing.classes[request.class].table;
        table.fill(&mut self.words, request.sizes, request.inputs, request.outputs, status.address());
        self.classes[request.class].set_table(&self.words);
        self.latest = Some(request.class);
        // SAFETY: the caller's promise.
        unsafe { self.resubmit(stream, status) }
    }

    pub fn can_resubmit(&self) -> bool {
        self.latest.is_some()
    }

    /// Queues the latest call again, with its sizes and addresses.
    ///
    /// # Safety
    /// As for `submit`, and `status` must be that call's.
    #[inline]
    pub unsafe fn resubmit(&mut self, stream: &Arc<Stream>, status: &mut Status) -> Result<()> {
        let number = self.latest.expect("a call has been submitted");
        self.settle()?;
        let _bound = self.program.device.bind()?;
        self.move_to(stream)?;
        let listing = &self.program.listing;
        let capturing = stream.is_capturing()?;
        if capturing && listing.has_loops() {
            return Err(Error::Unsupported(
                "a model with a Loop cannot be recorded in a stream capture; submit it outside the capture".into(),
            ));
        }
        let (class, launches) = (&listing.classes[number], &mut self.classes[number]);
        status.reset();
        // SAFETY: the caller's promise, and the executor waits before it frees its own memory.
        let mut result =
            unsafe { launches.launch(&class.schedule, stream, !capturing, self.overlap != Overlap::Never) };
        if capturing {
            status.expect_replays();
            return result;
        }
        if result.is_ok() && (!class.inline || class.entries[0].launch.signals) {
            status.expect_flag(stream);
        } else {
            result = result.and_then(|()| status.extend(stream));
        }
        // Kernels that were queued before a failure must not outlive the caller's buffers.
        result.inspect_err(|_| stream.drain())
    }

    /// Has the latest call's graph patched at its next launch, even if its table stays the same. A class of one kernel
    /// is spared, since a patch is up to a tenth of its whole call.
    pub fn patch_anyway(&mut self) {
        if let Some(launches) = self.latest.map(|class| &mut self.classes[class]) {
            launches.carriers[0].stale |= !launches.tasks.is_empty();
        }
    }

    /// The class of the calls that a kernel which stays on the card can take.
    pub fn resident_class(&self) -> Option<usize> {
        self.resident.as_ref().map(|resident| resident.class)
    }

    /// Hands a call of that class to that kernel, which takes it at once: it follows no stream.
    ///
    /// # Safety
    /// As for `submit`, and no other work may use its buffers.
    pub unsafe fn post(&mut self, request: Request, status: &mut Status) -> Result<()> {
        let resident = self.resident.as_mut().filter(|own| own.class == request.class).expect("the class is resident");
        resident.settle()?;
        let table = &self.program.listing.classes[request.class].table;
        table.fill(&mut self.words, request.sizes, request.inputs, request.outputs, status.address());
        status.reset();
        self.latest = None;
        // SAFETY: the caller's promise.
        unsafe { resident.post(&self.words, status) }
    }

    /// Waits for the call that such a kernel has in hand.
    #[inline]
    pub fn settle(&self) -> Result<()> {
        self.resident.iter().try_for_each(Resident::settle)
    }

    /// Fills the arena and the scratch space with bytes that are NaN in every float type, for tests.
    pub fn poison(&mut self) -> Result<()> {
        let bytes = self.memory.table + self.bytes() - self.memory.scratch;
        // SAFETY: the range is the executor's own, and the stream orders the write between calls.
        unsafe { self.stream.fill(self.memory.scratch, 0xff, bytes as usize) }
    }

    /// Whether every kernel has left the counters zero, for tests.
    pub fn counters_are_zero(&self) -> Result<bool> {
        let mut counters = vec![0; (self.memory.scratch - self.memory.counters(0)) as usize];
        // SAFETY: the range is the executor's own.
        unsafe { self.stream.read(&mut counters, self.memory.counters(0)) }?;
        Ok(counters == vec![0; counters.len()])
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.stream.drain();
    }
}
