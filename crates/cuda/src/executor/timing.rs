//! Times a call on the device, whole and launch by launch.

use super::graph::Recorded;
use super::launches::{Launches, Link};
use super::{Executor, Request};
use crate::driver::{Allocation, Event, Kernel, Location};
use crate::{Result, Status};

impl Executor {
    /// Microseconds for each of `runs` calls queued back to back.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn time(&mut self, request: Request, runs: usize) -> Result<f64> {
        let (device, stream) = (self.program.device, self.stream.clone());
        let (start, end, mut status) = (Event::timed(device)?, Event::timed(device)?, Status::new(&self.program)?);
        let result = (0..=runs).try_for_each(|run| {
            // SAFETY: the caller's promise. The calls share a status that nobody reads, and are waited for below.
            unsafe { self.submit(&stream, request, &mut status) }?;
            if run == 0 { stream.record(&start) } else { Ok(()) }
        });
        result.and(stream.record(&end)).and(stream.synchronize())?;
        Ok(end.microseconds_since(&start)? / runs as f64)
    }

    /// The mean microseconds of each entry of the class, over all the trips of a loop.
    ///
    /// A small kernel reads the clock after each one, and what two such kernels take back to back is subtracted.
    /// So kernels still overlap as they do in a chain, and find the caches as they would there.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn time_launches(&mut self, request: Request, runs: usize) -> Result<Vec<f64>> {
        let (program, stream) = (self.program.clone(), self.stream.clone());
        let _bound = program.device.bind_relaxed()?;
        let class = &program.listing.classes[request.class];
        let count = class.entries.len();
        if class.inline {
            // SAFETY: the caller's promise.
            return Ok(vec![unsafe { self.time(request, runs) }?]);
        }
        // After the clock's own word come the entries' totals, the cost of a stamp, and a total that is thrown away.
        let (overhead, ignored) = (count, count + 1);
        let mut totals = vec![0i64; count + 3];
        let memory = Allocation::new(program.device, Location::Transient, 8 * totals.len() as u64)?;
        let stamp = |total: usize| {
            let parameters = vec![[memory.address()].into(), [total as u64].into()];
            Link::from(Kernel::new(program.shared.stamp, 1, 1, 0, parameters))
        };
        let mut chain = Launches::new(&program, request.class, &self.memory)?;
        chain.finish = None;
        let mut entries = 0..;
        for (task, links) in chain.tasks.iter_mut().enumerate() {
            let mut stamped: Vec<Link> =
                [ignored, ignored, ignored, overhead].into_iter().filter(|_| task == 0).map(stamp).collect();
            for (link, entry) in std::mem::take(links).into_iter().zip(&mut entries) {
                let decides = !link.handles.is_empty();
                stamped.extend([link].into_iter().chain((!decides).then(|| stamp(entry))));
            }
            *links = stamped;
        }
        if self.plain.is_none() {
            chain.graph = Some(Recorded::new(&mut chain, &class.schedule, &stream, self.overlap, false)?);
        }
        let status = Status::new(&program)?;
        class.table.fill(&mut self.words, request.sizes, request.inputs, request.outputs, status.address());
        chain.set_table(&self.words);
        // SAFETY: the caller's promise, and the reading waits for all the work.
        unsafe {
            let result = (0..=runs).try_for_each(|run| {
                if run <= 1 {
                    stream.fill(memory.address(), 0, memory.bytes() as usize)?;
                }
                chain.launch(&class.schedule, &stream, true, self.dependent_launch())
            });
            result.and(stream.read(bytemuck::cast_slice_mut(&mut totals), memory.address()))?;
        }
        let mean = |total: &i64| (total - totals[1 + overhead]).max(0) as f64 / runs as f64 / 1e3;
        Ok(totals[1..=count].iter().map(mean).collect())
    }
}
