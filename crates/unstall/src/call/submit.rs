//! All that the host does before a call is queued: sizes, checks, and taking hold of the buffers.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use unstall_cuda::{Status, driver};

use super::{Call, Phase, Ticket, replace};
use crate::buffer::{MAPPED_BYTES, Queue, User};
use crate::error::bail;
use crate::loaded::Loaded;
use crate::open::{CallSizes, Given};
use crate::seeds::Seeds;
use crate::tensor::integers;
use crate::{Memory, Port, Result, seeds};

impl Call {
    /// Checks everything. `seeds` are the context's, of which it takes the next unless it repeats a run. With
    /// `anyway`, an engine with ranges works out even sizes that it knows.
    pub(crate) fn check(
        &mut self,
        queue: Queue,
        stream: Option<&driver::Stream>,
        seeds: &mut Seeds,
        anyway: bool,
    ) -> Result<()> {
        self.check_idle()?;
        (self.phase, self.overflow) = (Phase::Fresh, None);
        self.fetch_values(Some((queue, stream)))?;
        if !self.drawn.1 {
            self.drawn.0 = seeds.next();
        }
        self.compute_sizes(Some(self.drawn.0), anyway && !self.engine.is_open())?;
        self.check_buffers()
    }

    /// Keeps the ticket of its submission, unless the next has sizes of its own: from a seed, a state or memory.
    pub(crate) fn keep(&mut self, ticket: Ticket) {
        let mut inputs = self.engine.all_inputs().iter().zip(&self.slots);
        let stays = !self.at.loaded.sizes().is_seeded()
            && self.engine.planned().states.is_empty()
            && inputs.all(|(port, slot)| slot.on_host || !port.is_shape_input());
        self.ticket = stays.then_some(ticket);
    }

    /// If it went well with the ticket before this one and nothing has been set since, takes this one, and needs no check.
    #[inline]
    pub(crate) fn renew(&mut self, ticket: Ticket) -> bool {
        let before = Ticket { number: ticket.number - 1, ..ticket };
        let is_same = self.ticket == Some(before) && matches!(self.phase, Phase::Ended(Ok(())));
        if is_same {
            (self.ticket, self.phase) = (Some(ticket), Phase::Fresh);
        }
        is_same
    }

    /// Moves to a plan if that is later than its own.
    pub(crate) fn follow(&mut self, loaded: &Arc<Loaded>) -> Result<()> {
        if loaded.number > self.at.loaded.number {
            self.check_idle()?;
            self.move_to(self.at.moved_to(loaded.clone()))?;
        }
        Ok(())
    }

    fn move_to(&mut self, at: CallSizes) -> Result<()> {
        self.status = at.loaded.cuda().map(|program| Status::new(program)).transpose()?;
        let ports = self.engine.all_inputs().len() + at.loaded.sizing.plan.graph.outputs.len();
        self.slots.resize_with(ports, Default::default);
        self.addresses.resize(ports, 0);
        (self.at, self.sized, self.ticket) = (at, false, None);
        Ok(())
    }

    /// Its inputs, for a message about its size.
    pub(crate) fn given(&self) -> &impl Given {
        &self.slots
    }

    /// Gives up the room that a retry asked for, which there is no memory for.
    pub(crate) fn forget_rooms(&mut self) {
        self.at.forget_rooms();
        (self.sized, self.drawn.1) = (false, false);
    }

    /// Takes hold of the buffers of a call that has been checked, and says whether its addresses are as they were.
    /// After an error, it holds nothing.
    pub(crate) fn hold(&mut self, queue: Queue) -> Result<bool> {
        let (inputs, mut same) = (self.engine.all_inputs().len(), true);
        for (at, slot) in self.slots.iter().enumerate() {
            let address = slot.buffer.as_ref().map_or(slot.address, |buffer| buffer.address_for(slot.needed));
            let address = if slot.needed == 0 { 0 } else { address };
            same &= std::mem::replace(&mut self.addresses[at], address) == address;
            if let Some(buffer) = slot.buffer.as_ref().filter(|_| slot.needed > 0)
                && let Err(error) = buffer.access().acquire(User::Call(queue), at >= inputs)
            {
                self.release_first(at, queue);
                return Err(error.at(self.port(at)));
            }
        }
        (self.holding, self.drawn.1) = (Some(queue), false);
        if !std::mem::replace(&mut self.noted, true) {
            self.engine.planned().open.iter().for_each(|open| open.note(&self.slots));
        }
        Ok(same)
    }

    fn port(&self, at: usize) -> &Port {
        let inputs = self.engine.all_inputs();
        inputs.get(at).unwrap_or_else(|| &self.engine.outputs()[at - inputs.len()])
    }

    /// Reads the shape inputs that are bound to memory: if the call is being submitted, after the earlier calls.
    pub(super) fn fetch_values(&mut self, after: Option<(Queue, Option<&driver::Stream>)>) -> Result<()> {
        let shared = &self.engine.shared;
        for (port, slot) in self.engine.all_inputs().iter().zip(&mut self.slots) {
            if !slot.has_shape {
                bail!(Input, "{port} has no shape yet; call set_shape with one like [{}]", port.dims().join(", "));
            }
            if !port.is_shape_input() {
                continue;
            }
            let count = slot.shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
            if count > port.capacity() {
                // The size program will refuse the shape before it looks at a value.
                self.sized = false;
                continue;
            }
            if slot.room < count || slot.on_host && slot.room > count {
                bail!(Input, "{port} decides sizes and needs {count} values, but has {}; call set_values", slot.room);
            }
            if slot.on_host {
                continue;
            }
            let bytes = &mut slot.bytes[..count * port.dtype().size()];
            let at_hand = slot.buffer.as_ref().filter(|buffer| buffer.host().is_some());
            match (at_hand.map(|buffer| buffer.read_bytes(bytes)), shared.gpu) {
                (Some(Ok(())), _) => {}
                (Some(Err(error)), gpu) if gpu.is_none() || after.is_none() => return Err(error.at(port)),
                // SAFETY: the promise of `bind_raw`, and the room has been checked.
                (_, None) => bytes.copy_from_slice(unsafe { host_bytes(slot.address, bytes.len()) }),
                (_, Some(gpu)) => {
                    let (user, stream) =
                        after.map_or((User::Host, None), |(queue, stream)| (User::Call(queue), stream));
                    let stream = stream.map_or_else(|| gpu.copies(), Ok)?;
                    if stream.is_capturing()? {
                        bail!(
                            Input,
                            "{port} decides sizes, and cannot be read back in a stream capture; call set_values"
                        );
                    }
                    if !shared.warned.swap(true, Ordering::Relaxed) {
                        tracing::warn!(
                            "{port} decides sizes and is on the device, so each call waits to read it back; pass it \
                             from the host, or declare it as a device input"
                        );
                    }
                    let access = slot.buffer.as_ref().map(|buffer| buffer.access());
                    access.iter().try_for_each(|access| access.acquire(user, false)).map_err(|error| error.at(port))?;
                    let address = slot.buffer.as_ref().and_then(|buffer| buffer.across_the_bus());
                    // SAFETY: the memory is held, or is under the promise of `bind_raw`, and the room has been checked.
                    let read = unsafe { stream.read(bytes, address.unwrap_or(slot.address)) };
                    access.iter().for_each(|access| access.release(user, false));
                    read?;
                }
            }
            self.sized &= replace(&mut slot.values, integers(port.dtype(), bytes));
        }
        Ok(())
    }

    /// Runs the size program if anything that it reads has changed, or `anyway`. `seed` is the context's next.
    pub(super) fn compute_sizes(&mut self, seed: Option<i64>, anyway: bool) -> Result<()> {
        if self.sized && !self.at.loaded.sizes().is_seeded() && !anyway {
            return Ok(());
        }
        let seed = self.seed.map(seeds::spread).or(seed).unwrap_or(0);
        self.noted &= std::mem::take(&mut self.sized);
        let wider = self.at.compute(&self.engine, &self.slots, seed).inspect_err(|_| self.drawn.1 = false)?;
        wider.into_iter().try_for_each(|wider| self.move_to(wider))?;
        self.sized = true;
        let (inputs, outputs) = self.slots.split_at_mut(self.engine.all_inputs().len());
        for slot in inputs {
            slot.needed = slot.shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        }
        for (output, slot) in outputs.iter_mut().enumerate() {
            slot.needed = self.at.loaded.sizes().output_capacity(&self.at.sizes, output);
        }
        self.copy_output_sizes();
        Ok(())
    }

    pub(super) fn copy_output_sizes(&mut self) {
        for (output, slot) in self.slots[self.engine.all_inputs().len()..].iter_mut().enumerate() {
            slot.shape.clear();
            slot.shape.extend(self.at.loaded.sizes().output_shape(&self.at.sizes, output));
        }
    }

    /// Every port has room, and no output overlaps anything.
    fn check_buffers(&mut self) -> Result<()> {
        self.spans.clear();
        let inputs = self.engine.all_inputs().len();
        let callers = (0..self.engine.inputs().len()).chain(inputs..inputs + self.engine.outputs().len());
        for (at, slot) in callers.map(|at| (at, &self.slots[at])).filter(|(_, slot)| slot.needed > 0) {
            let port = self.port(at);
            if slot.room < slot.needed {
                let needed = slot.needed;
                match (slot.room, &slot.buffer) {
                    (0, None) => bail!(Input, "{port} is not bound; bind a buffer of at least {needed} elements"),
                    (room, _) if port.is_data_dependent() => {
                        bail!(Input, "{port} may have up to {needed} elements, but its buffer holds {room}")
                    }
                    (room, _) => {
                        bail!(
                            Input,
                            "{port} has the shape {:?}, or {needed} elements, but its buffer holds {room}",
                            slot.shape
                        )
                    }
                }
            }
            let end = slot.address + (slot.needed * port.dtype().size()) as u64;
            self.spans.push((slot.address, end, at));
        }
        self.spans.sort_unstable();
        // Among the spans so far, the end and the port of the one that reaches furthest: of all, and of the outputs.
        let (mut any, mut output) = ((0, 0), (0, 0));
        for &(start, end, at) in &self.spans {
            let (reach, other) = if at >= inputs { any } else { output };
            if start < reach {
                bail!(Input, "{} overlaps {}; an output needs memory of its own", self.port(at), self.port(other));
            }
            any = any.max((end, at));
            if at >= inputs {
                output = output.max((end, at));
            }
        }
        Ok(())
    }

    /// Whether it is small, and has only buffers in host memory that no other work is using. It must hold them.
    pub(crate) fn is_at_hand(&self) -> bool {
        let mut bytes = 0;
        self.slots.iter().filter(|slot| slot.needed > 0).all(|slot| {
            slot.buffer.as_ref().is_some_and(|buffer| {
                bytes += slot.needed * buffer.dtype().size();
                bytes <= MAPPED_BYTES && buffer.is_private_to_host() && buffer.access().has_one_call()
            })
        })
    }

    /// For each pinned buffer of the inputs or outputs that is copied: its host side, its device side, and the bytes in use.
    pub(crate) fn pinned(&self, outputs: bool) -> impl Iterator<Item = (*mut u8, u64, usize)> {
        let inputs = self.engine.all_inputs().len();
        (if outputs { inputs..self.slots.len() } else { 0..inputs }).filter_map(|at| {
            let slot = Some(&self.slots[at]).filter(|slot| slot.needed > 0 && self.addresses[at] == slot.address)?;
            let buffer = slot.buffer.as_ref().filter(|buffer| buffer.memory() == Memory::Pinned)?;
            Some((buffer.host()?, slot.address, slot.needed * buffer.dtype().size()))
        })
    }
}

/// # Safety
/// That many bytes at the address must be readable while the result lives.
unsafe fn host_bytes<'a>(address: u64, bytes: usize) -> &'a [u8] {
    let start = std::ptr::with_exposed_provenance(address as usize);
    // SAFETY: the caller's promise.
    if bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, bytes) } }
}
