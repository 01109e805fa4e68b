//! Queueing a call: the long way, which checks everything, and the short way for the latest call once more.

use unstall_cuda::driver;

use super::{Backend, Context};
use crate::buffer::Queue;
use crate::call::Phase;
use crate::error::bail;
use crate::state::Held;
use crate::{Call, Error, Result, State};

/// One call in so many does all that a new shape would, to keep that code in the processor's caches. Without that, the
/// first change after a long run took 5 µs more for its sizes and 7 µs more for its patch (tcn, on an H200's host).
const WARMING_PERIOD: u64 = 8;

impl Context {
    /// Checks a call and queues it, without waiting for the GPU or allocating. On the CPU, it runs the call. Where sizes
    /// are open, a call that needs more memory than any before it first grows the context, which does both.
    ///
    /// An error here is one that the host can see, and nothing has been queued. [`Call::wait`] gives the others.
    pub fn submit(&mut self, call: &mut Call) -> Result<()> {
        self.ticket.number += 1;
        let result = if !self.is_warming() && call.renew(self.ticket) { self.repeat(call) } else { self.begin(call) };
        self.leave_thread();
        let failure = result?;
        // The CPU is done with the buffers, and the caller's graph may run at any time or never.
        if call.status.as_ref().is_none_or(|status| status.is_captured()) {
            call.release();
        }
        call.phase = Phase::InFlight(failure);
        Ok(())
    }

    fn is_warming(&self) -> bool {
        self.ticket.number.is_multiple_of(WARMING_PERIOD)
    }

    /// Queues a call the short way. As `begin`, it gives the failure of one that has run on the CPU.
    fn repeat(&mut self, call: &mut Call) -> Result<Option<Error>> {
        self.check_process()?;
        let is_latest = call.hold(self.queue()?)?;
        self.seeds.next();
        self.start(call, is_latest)
    }

    /// Out of line, so that the short way's code lies close together.
    #[inline(never)]
    fn begin(&mut self, call: &mut Call) -> Result<Option<Error>> {
        let state = self.state.clone();
        let mut held = state.as_ref().map(State::lock);
        let queue = self.prepare(call, held.as_deref_mut())?;
        if let (true, Backend::Cuda(cuda)) = (self.is_warming(), &mut self.backend) {
            cuda.executor.patch_anyway();
        }
        let failure = self.start(call, false)?;
        if let (Some(state), Some(held)) = (&state, &mut held) {
            let done = if let Backend::Cpu(cpu) = &self.backend { Some(cpu.state.steps_done()) } else { None };
            call.begin_turn(state, held, queue, done.filter(|_| failure.is_some()));
        }
        call.keep(self.ticket);
        Ok(failure)
    }

    fn start(&mut self, call: &mut Call, is_latest: bool) -> Result<Option<Error>> {
        match &mut self.backend {
            Backend::Cpu(cpu) => Ok(cpu.run(call).err()),
            Backend::Cuda(cuda) => cuda.submit(call, is_latest).inspect_err(|_| call.release()).map(|()| None),
        }
    }

    pub(super) fn leave_thread(&mut self) {
        if let Backend::Cuda(cuda) = &mut self.backend {
            cuda.leave_thread();
        }
    }

    pub(super) fn check_engine(&self, call: &Call) -> Result<()> {
        if !std::ptr::eq(call.engine.planned(), self.engine.planned()) {
            bail!(Input, "the call belongs to another engine or profile than the context");
        }
        self.check_process()
    }

    fn check_process(&self) -> Result<()> {
        if matches!(self.backend, Backend::Cuda(_)) { Ok(driver::check_process()?) } else { Ok(()) }
    }

    /// Makes the stream follow the earlier calls, and gives the place in which the next one is queued.
    pub(super) fn queue(&mut self) -> Result<Queue> {
        let context = self.ticket.context;
        let Backend::Cuda(cuda) = &mut self.backend else { return Ok(Queue { context, stream: None }) };
        cuda.executor.move_to(&cuda.stream)?;
        let is_shared = !cuda.stream.is_per_thread() && cuda.executor.resident_class().is_none();
        Ok(Queue { context, stream: is_shared.then(|| cuda.stream.raw() as usize) })
    }

    /// Checks a call, makes room for it, and has it take hold of its buffers.
    pub(super) fn prepare(&mut self, call: &mut Call, state: Option<&mut Held>) -> Result<Queue> {
        self.check_engine(call)?;
        call.follow(&self.loaded)?;
        // A shape input that is read back may be an earlier call's output.
        let queue = self.queue()?;
        if let Some(held) = &state {
            held.journal.check_next(queue)?;
            call.take_shapes(Some(&held.parts), 0)?;
        }
        let stream = if let Backend::Cuda(cuda) = &self.backend { Some(&*cuda.stream) } else { None };
        let mut seeds = self.seeds.clone();
        call.check(queue, stream, &mut seeds, self.is_warming())?;
        self.make_room(call)?;
        state.into_iter().try_for_each(|held| self.bind_state(call, held))?;
        call.hold(queue)?;
        self.seeds = seeds;
        Ok(queue)
    }
}
