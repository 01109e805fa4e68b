//! Giving a context the memory that a call needs.

use std::sync::Arc;

use super::{Backend, Context, Cpu, check_host_memory};
use crate::error::bail;
use crate::loaded::{Loaded, Program};
use crate::needs::{most, with_spare};
use crate::open::{beyond_memory, describe};
use crate::{Call, ErrorKind, MemoryUse, Result};

impl Context {
    /// Resolves a call, and grows now if it will have to, so that submitting the call need not. It does nothing more
    /// where every size has a range.
    pub fn reserve(&mut self, call: &mut Call) -> Result<()> {
        self.reserve_ahead(call, 0)
    }

    /// How often it has grown. Such a call waits for those before it, and allocates.
    pub fn growths(&self) -> u64 {
        self.growths
    }

    /// The engine's weights, and what the context holds now, with the buffers of [`run`](Self::run) as its ports.
    pub fn memory(&self) -> MemoryUse {
        let [inputs, outputs] = self.staging.as_ref().map_or([0; 2], |staging| staging.bytes());
        let placed = self.loaded.sizing.place(self.loaded.listing(), &self.capacity);
        self.loaded.with_weights(MemoryUse {
            inputs,
            outputs,
            state: self.state.as_ref().map_or(0, |state| state.bytes()),
            ..placed
        })
    }

    #[inline]
    pub(super) fn make_room(&mut self, call: &mut Call) -> Result<()> {
        let same = Arc::ptr_eq(&call.at.loaded, &self.loaded);
        if same && self.loaded.sizing.needs.fit(&call.at.sizes, &self.capacity) {
            Ok(())
        } else {
            self.grow(call, same)
        }
    }

    #[cold]
    fn grow(&mut self, call: &mut Call, same_plan: bool) -> Result<()> {
        let loaded = call.at.loaded.clone();
        if !self.engine.is_open() {
            let inputs = describe(&self.engine, call.given());
            bail!(Input, "for {inputs}, a call needs more memory than any of the profile's largest; add it to them");
        }
        let own: Vec<u64> = loaded.sizing.needs.of(&call.at.sizes).collect();
        let peak = if same_plan { most(&self.peak, own.iter().copied()) } else { own.clone() };
        let with_least = |capacity: Vec<u64>| most(&loaded.sizing.least, capacity);
        let (spare, exact) = (with_least(with_spare(&peak)), with_least(own.clone()));
        // The old memory stays until the new is there, unless only its bytes make that possible.
        let grown = match self.rebuild(&loaded, &spare)? {
            true => Some(peak),
            false
                if self.bytes(&loaded, &exact)
                    > self.free()?.saturating_add(self.bytes(&self.loaded, &self.capacity)) =>
            {
                None
            }
            false => {
                let old = self.loaded.clone();
                self.rebuild(&old, &old.sizing.least)?;
                self.peak.fill(0);
                match self.rebuild(&loaded, &spare)? {
                    true => Some(peak),
                    false => self.rebuild(&loaded, &exact)?.then_some(own),
                }
            }
        };
        let Some(peak) = grown else {
            call.forget_rooms();
            let free = format!("{:.1} GB free", self.free()? as f64 / 1e9);
            return Err(beyond_memory(&self.engine, call.given(), self.bytes(&loaded, &exact), &free));
        };
        tracing::debug!(
            "grew to {} bytes for {}",
            self.bytes(&loaded, &self.capacity),
            describe(&self.engine, call.given())
        );
        (self.peak, self.growths) = (peak, self.growths + 1);
        Ok(())
    }

    fn bytes(&self, loaded: &Loaded, capacity: &[u64]) -> u64 {
        let placed = loaded.sizing.place(loaded.listing(), capacity);
        placed.arena.saturating_add(placed.scratch)
    }

    fn free(&self) -> Result<u64> {
        Ok(match self.engine.shared.gpu {
            Some(gpu) => gpu.memory()?.0,
            None => unstall_host::available_memory(),
        })
    }

    /// Takes that plan and capacity, unless there is no memory for them. Compiles nothing.
    fn rebuild(&mut self, loaded: &Arc<Loaded>, capacity: &[u64]) -> Result<bool> {
        let on_host = loaded.cuda().is_none().then(|| self.bytes(loaded, capacity));
        let rebuilt = loaded.sizing.needs.with(capacity, |capacity| match (&mut self.backend, &loaded.program) {
            (Backend::Cuda(cuda), Program::Cuda(program)) => {
                cuda.rebuild(program, &self.engine.shared.switches, capacity)
            }
            (Backend::Cpu(cpu), Program::Cpu(program, sizes)) => {
                check_host_memory(on_host.unwrap_or(0))?;
                Cpu::new(&self.engine, program, sizes, capacity).map(|new| **cpu = new)
            }
            _ => unreachable!("an engine stays on its device"),
        });
        match rebuilt {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(false),
            result => result?,
        }
        (self.loaded, self.capacity) = (loaded.clone(), capacity.into());
        self.ticket.number += 1;
        Ok(true)
    }
}
