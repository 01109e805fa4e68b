//! A context on a GPU.

use std::sync::Arc;

use unstall_cuda::{Executor, Program, Request, Switches, driver};
use unstall_cuda_kernels::listing::{Listed, Listing};
use unstall_schedule::Capacity;

use super::{KernelTime, Work};
use crate::{Call, Result};

pub(super) struct Cuda {
    pub executor: Executor,
    /// Where calls are queued. The context alone holds this handle of a caller's stream, so that it can bequeath it.
    pub stream: Arc<driver::Stream>,
    /// Where the order of calls is kept while no other stream can be relied on.
    own: Arc<driver::Stream>,
    pub program: Arc<Program>,
    /// Whether a graph of the caller's has recorded the executor's addresses.
    captured: bool,
    /// Executors that have been outgrown, and that such a graph may run at any time.
    kept: Vec<Executor>,
}

/// Its family and variant.
pub(crate) fn kernel_name(entry: &Listed) -> String {
    format!("{} {}", entry.launch.entry, entry.launch.detail).trim_end().into()
}

fn request<'a>(listing: &Listing, sizes: &'a unstall_schedule::sizes::Sizes, addresses: &'a [u64]) -> Request<'a> {
    let (inputs, outputs) = addresses.split_at(listing.plan.graph.inputs.len());
    Request { sizes, class: listing.class(sizes), inputs, outputs }
}

impl Cuda {
    pub fn new(program: &Arc<Program>, switches: &Switches, capacity: Capacity) -> Result<Self> {
        let executor = Executor::with_capacity(program.clone(), switches, capacity)?;
        executor.warm_driver()?;
        let own = executor.stream().clone();
        Ok(Self { stream: own.clone(), own, executor, program: program.clone(), captured: false, kept: Vec::new() })
    }

    /// Takes an executor of another capacity or program, once the earlier calls are done. A failure changes nothing.
    pub fn rebuild(&mut self, program: &Arc<Program>, switches: &Switches, capacity: Capacity) -> Result<()> {
        self.executor.move_to(&self.own)?;
        let new = Executor::with_capacity(program.clone(), switches, capacity)?;
        self.own.synchronize().and_then(|()| self.executor.settle())?;
        // Freeing memory waits for the whole device, which a capture does not allow.
        let keeps = self.captured || self.stream.is_capturing()?;
        let old = std::mem::replace(&mut self.executor, new);
        self.kept.extend(keeps.then_some(old));
        (self.program, self.captured) = (program.clone(), false);
        Ok(())
    }

    /// The next call may come from another thread, where the per-thread default stream is another stream.
    pub fn leave_thread(&mut self) {
        if self.stream.is_per_thread() && self.executor.move_to(&self.own).is_err() {
            self.stream.drain();
        }
    }

    pub fn set_stream(&mut self, stream: &Arc<driver::Stream>) -> Result<()> {
        if stream.raw() == self.stream.raw() {
            return Ok(());
        }
        if self.stream.is_mortal() {
            self.executor.move_to(&self.own)?;
            self.stream.bequeath(&self.own);
        }
        self.stream = match stream.is_mortal() {
            // SAFETY: the promise of `Stream::from_raw`.
            true => Arc::new(unsafe { driver::Stream::foreign(stream.device, stream.raw()) }),
            false => stream.clone(),
        };
        Ok(())
    }

    /// `is_latest` says that the call is the latest once more, with the same sizes and addresses.
    pub fn submit(&mut self, call: &mut Call, is_latest: bool) -> Result<()> {
        if let Some(class) = self.executor.resident_class() {
            let request = request(&self.program.listing, &call.at.sizes, &call.addresses);
            if request.class == class && Arc::ptr_eq(&self.stream, &self.own) && call.is_at_hand() {
                let status = call.status.as_mut().expect("a call for a GPU has a status");
                // SAFETY: the call has checked the room of its buffers, and is their only user until its status is done.
                return Ok(unsafe { self.executor.post(request, status) }?);
            }
            self.executor.settle()?;
        }
        let stream = &self.stream;
        // SAFETY: the call has checked the room of its buffers, and holds them until its status is done, which is
        // after the last copy. If anything fails, the stream is drained before they are released.
        let mut queue = || unsafe {
            call.pinned(false).try_for_each(|(host, device, bytes)| stream.upload(device, host, bytes))?;
            let status = call.status.as_mut().expect("a call for a GPU has a status");
            if is_latest && self.executor.can_resubmit() {
                self.executor.resubmit(stream, status)?;
            } else {
                let request = request(&self.program.listing, &call.at.sizes, &call.addresses);
                self.executor.submit(stream, request, status)?;
            }
            self.captured |= status.is_captured();
            // Whichever thread waits must not ask its own default stream about the call.
            if call.pinned(true).next().is_some() || stream.is_per_thread() {
                call.pinned(true).try_for_each(|(host, device, bytes)| stream.download(host, device, bytes))?;
                call.status.iter_mut().try_for_each(|status| status.extend(stream))?;
            }
            Ok(())
        };
        queue().inspect_err(|_| stream.drain())
    }

    pub fn time_kernels(&mut self, call: &Call, symbols: &[i64], runs: usize) -> Result<Vec<KernelTime>> {
        let listing = &self.program.listing;
        let request = request(listing, &call.at.sizes, &call.addresses);
        // SAFETY: the call has checked the room of its buffers, and holds them. The timing waits for its work.
        let times = unsafe { self.executor.time_launches(request, runs) }?;
        let timed = || listing.classes[request.class].entries.iter().zip(times.iter().copied());
        let work = |steps: &std::ops::Range<usize>, microseconds: f64| {
            let together: f64 = timed().filter(|(other, _)| other.launch.steps == *steps).map(|(_, time)| time).sum();
            let share = if together > 0.0 { microseconds / together } else { 1.0 };
            let whole = listing.plan.work(steps.clone(), symbols);
            Work { flops: share * whole.flops, bytes: share * whole.bytes }
        };
        let time = |(entry, microseconds): (&Listed, f64)| KernelTime {
            name: kernel_name(entry),
            origins: listing.origins(&entry.launch).iter().map(|origin| origin.to_string()).collect(),
            microseconds,
            work: work(&entry.launch.steps, microseconds),
        };
        Ok(timed().map(time).collect())
    }
}
