//! One run of a model: what is bound to each port, the sizes, and how it ended.

mod carry;
mod submit;

use std::ffi::c_void;
use std::fmt;

use unstall_cuda::Status;
use unstall_ir::Overflow;

use crate::buffer::{Queue, User, checked_address};
use crate::error::bail;
use crate::open::{CallSizes, Given};
use crate::port::Among;
use crate::state::Turn;
use crate::{Bound, Buffer, Engine, Error, ErrorKind, Memory, Port, PortKey, Result, State, Tensor};

/// The inputs and outputs of one run. It keeps its bindings and shapes, so only what changes needs setting again, and
/// once it has been made, setting, submitting and waiting allocate nothing.
///
/// From [`Context::submit`](crate::Context::submit) until [`wait`](Self::wait) it is in flight: it holds its buffers
/// and refuses changes. Dropping it then waits.
pub struct Call {
    /// First, so that it waits for the device before the buffers are freed.
    pub(crate) status: Option<Status>,
    /// For the plan's inputs, then its outputs. In each, those of the state follow the caller's.
    slots: Vec<Slot>,
    pub(crate) addresses: Vec<u64>,
    pub(crate) at: CallSizes,
    /// Whether `at` is for the present shapes and values.
    sized: bool,
    /// That of its latest submission, if the next could be the same in every size and address.
    ticket: Option<Ticket>,
    seed: Option<u64>,
    /// The seed of the latest submission, and whether the next one repeats it.
    drawn: (i64, bool),
    /// The size that the latest run had too little room for.
    pub(crate) overflow: Option<Overflow>,
    /// Whether the engine has been told of the present sizes, or is not to be.
    pub(crate) noted: bool,
    /// The queue on which it holds its buffers.
    holding: Option<Queue>,
    pub(crate) phase: Phase,
    /// Room to sort the ports by address.
    spans: Vec<(u64, u64, usize)>,
    /// Its turn on a state while it is at rest, and while it is in flight the state that has it, and its number.
    turn: Option<Turn>,
    carried: Option<(State, u64)>,
    pub(crate) repeats: bool,
    pub(crate) engine: Engine,
}

pub(crate) enum Phase {
    /// The outputs hold no result of the present bindings.
    Fresh,
    /// On the CPU the call has already run, with this failure if any.
    InFlight(Option<Error>),
    Ended(Result<()>),
}

/// A context, and a place in the order of its calls.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Ticket {
    pub context: u64,
    pub number: u64,
}

#[derive(Default)]
struct Slot {
    buffer: Option<Buffer>,
    address: u64,
    /// The elements that there is room for.
    room: usize,
    /// The elements that this call needs.
    needed: usize,
    shape: Vec<usize>,
    has_shape: bool,
    /// The elements of a shape input, and whether they came from `set_values`.
    values: Vec<i64>,
    on_host: bool,
    /// Where those go, if kernels also read them as data.
    own: Option<Buffer>,
    /// Room for a shape input as bytes.
    bytes: Vec<u8>,
}

impl Given for Vec<Slot> {
    fn shape(&self, input: usize) -> &[usize] {
        &self[input].shape
    }

    fn values(&self, input: usize) -> &[i64] {
        &self[input].values
    }
}

impl Call {
    pub(crate) fn new(engine: &Engine) -> Result<Self> {
        let loaded = engine.latest();
        let program = loaded.cuda();
        let slot = |port: &Port| {
            let mut slot = Slot { shape: port.shape(Bound::Min).into(), ..Slot::default() };
            slot.has_shape = port.shape(Bound::Min) == port.shape(Bound::Max);
            if let Some(values) = port.values(Bound::Opt) {
                slot.values.reserve(values.len());
                slot.bytes = vec![0; values.len() * port.dtype().size()];
                let read = engine.is_open() || program.is_none_or(|program| program.listing.reads(port.index()));
                slot.own = read.then(|| engine.buffer(port, Memory::Mapped)).transpose()?;
            }
            Ok(slot)
        };
        let mut slots: Vec<Slot> = engine.planned().ports.iter().flatten().map(slot).collect::<Result<_>>()?;
        slots.resize_with(engine.all_inputs().len() + loaded.sizing.plan.graph.outputs.len(), Slot::default);
        let mut call = Self {
            status: program.map(|program| Status::new(program)).transpose()?,
            addresses: vec![0; slots.len()],
            spans: Vec::with_capacity(slots.len()),
            slots,
            at: CallSizes::new(loaded),
            sized: false,
            ticket: None,
            seed: None,
            drawn: (0, false),
            overflow: None,
            noted: false,
            holding: None,
            phase: Phase::Fresh,
            turn: None,
            carried: None,
            repeats: false,
            engine: engine.clone(),
        };
        call.turn = (!engine.states().is_empty()).then(|| call.new_turn()).transpose()?;
        Ok(call)
    }

    /// A port and its slot, to change.
    fn edit(&mut self, key: impl PortKey, among: Among) -> Result<(&Port, &mut Slot, &mut bool)> {
        let port = self.engine.port(key, among)?;
        self.check_idle()?;
        self.phase = Phase::Fresh;
        let at = position(&self.engine, port);
        Ok((port, &mut self.slots[at], &mut self.sized))
    }

    fn check_idle(&self) -> Result<()> {
        if self.is_in_flight() {
            bail!(Busy, "the call is in flight; wait for it first, or use another call");
        }
        Ok(())
    }

    pub(crate) fn is_in_flight(&self) -> bool {
        matches!(self.phase, Phase::InFlight(_)) && !self.is_captured()
    }

    /// Whether its latest submission was recorded in a stream capture. It must then be kept, unchanged, for as long
    /// as that graph.
    pub fn is_captured(&self) -> bool {
        self.status.as_ref().is_some_and(Status::is_captured)
    }

    /// Binds a buffer to an input or an output, with no copy. It may hold more elements than the call needs.
    /// Outputs must overlap nothing, and a port that is empty needs no buffer.
    ///
    /// A shape input that is bound to [`Memory::Device`] has to be read back when the call is submitted, which waits.
    pub fn bind(&mut self, port: impl PortKey, buffer: &Buffer) -> Result<&mut Self> {
        let device = self.engine.device();
        let (port, slot, _) = self.edit(port, Among::InputsFirst)?;
        if buffer.dtype() != port.dtype() {
            bail!(Input, "{port}: the buffer holds {}, but the model has {}", buffer.dtype(), port.dtype());
        }
        if buffer.device() != device {
            bail!(Input, "{port}: the buffer is for {}, but the engine is on {device}", buffer.device());
        }
        (slot.address, slot.room, slot.on_host) = (buffer.address(), buffer.len(), false);
        slot.buffer = Some(buffer.clone());
        Ok(self)
    }

    /// Binds `len` elements of the port's type in someone else's memory on the engine's device, with no copy.
    /// The pointer must be aligned to an element, and may be null if `len` is zero.
    ///
    /// # Safety
    /// The memory must be valid whenever the call runs or is [`read`](Self::read), until the port is bound again.
    /// While the call runs, nothing else may write its inputs or use its outputs.
    pub unsafe fn bind_raw(&mut self, port: impl PortKey, pointer: *mut c_void, len: usize) -> Result<&mut Self> {
        let (port, slot, _) = self.edit(port, Among::InputsFirst)?;
        slot.address = checked_address(pointer, port.dtype(), len).map_err(|error| error.at(port))?;
        (slot.room, slot.buffer, slot.on_host) = (len, None, false);
        Ok(self)
    }

    /// Sets an input's shape, which one of static shape does not need. It is checked when the call is submitted.
    pub fn set_shape(&mut self, input: impl PortKey, shape: &[usize]) -> Result<&mut Self> {
        let (port, slot, sized) = self.edit(input, Among::Inputs)?;
        if shape.len() != port.rank() {
            let (rank, dims) = (shape.len(), port.dims().join(", "));
            bail!(
                Input,
                "{port}: the shape {shape:?} has rank {rank}, but the model takes rank {}: [{dims}]",
                port.rank()
            );
        }
        *sized &= slot.shape == shape;
        slot.shape.copy_from_slice(shape);
        slot.has_shape = true;
        Ok(self)
    }

    /// Sets the elements of a shape input from the host, in any integer type. It then needs no buffer.
    pub fn set_values<T: Copy + TryInto<i64>>(&mut self, input: impl PortKey, values: &[T]) -> Result<&mut Self> {
        let (port, slot, sized) = self.edit(input, Among::Inputs)?;
        if !port.is_shape_input() {
            bail!(Input, "{port} is no shape input; bind a buffer to it");
        }
        let dtype = port.dtype().to_ir();
        let fits = |value: &i64| dtype.limits().is_none_or(|(least, most)| (least..=most).contains(&(*value).into()));
        let convert = |&value: &T| value.try_into().ok().filter(fits);
        if let Some(at) = values.iter().position(|value| convert(value).is_none()) {
            bail!(Input, "{port}: element {at} does not fit in {dtype}");
        }
        if values.len() > port.capacity() {
            bail!(Input, "{port} has at most {} elements, but {} were given", port.capacity(), values.len());
        }
        *sized &= replace(&mut slot.values, values.iter().filter_map(convert));
        (slot.buffer, slot.on_host) = (slot.own.clone(), true);
        (slot.address, slot.room) = (slot.own.as_ref().map_or(0, Buffer::address), values.len());
        if let Some(own) = &slot.own {
            let bytes = &mut slot.bytes[..values.len() * dtype.size()];
            for (&value, bytes) in slot.values.iter().zip(bytes.chunks_exact_mut(dtype.size())) {
                let scalar = unstall_ir::Scalar::Int(value).cast(unstall_ir::DType::I64, dtype.computed());
                unstall_ir::tensor::write(dtype, scalar, bytes);
            }
            own.write_bytes(bytes)?;
        }
        Ok(self)
    }

    /// Fixes the seed of this call's random operators. With `None`, the default, each submission takes the next seed
    /// of its context.
    pub fn set_seed(&mut self, seed: Option<u64>) -> &mut Self {
        self.seed = seed;
        self
    }

    /// Checks the inputs' shapes and values, and works out the outputs' sizes, without running. Submitting does this
    /// too: it is for choosing output buffers by [`capacity`](Self::capacity). A shape input that is bound to a buffer
    /// is read now, so whatever writes it must have finished.
    pub fn resolve(&mut self) -> Result<&mut Self> {
        self.take_shapes(None, 0)?;
        self.resolve_as_is()
    }

    pub(crate) fn resolve_as_is(&mut self) -> Result<&mut Self> {
        self.check_idle()?;
        self.phase = Phase::Fresh;
        if self.engine.is_open() {
            self.follow(&self.engine.latest())?;
            self.sized &= !self.at.learn_rooms();
        }
        self.fetch_values(None)?;
        self.compute_sizes(None, false)?;
        Ok(self)
    }

    /// A port's shape. An output has one once the call is resolved or submitted, or, if it is data-dependent, once
    /// the call has been waited for.
    pub fn shape(&self, port: impl PortKey) -> Result<&[usize]> {
        let port = self.engine.port(port, Among::OutputsFirst)?;
        let slot = &self.slots[position(&self.engine, port)];
        match &self.phase {
            _ if port.is_input() && !slot.has_shape => bail!(Input, "{port} has no shape yet; call set_shape"),
            _ if port.is_input() => {}
            Phase::Ended(Err(error)) if port.is_data_dependent() => return Err(error.clone()),
            Phase::Fresh | Phase::InFlight(_) if port.is_data_dependent() => {
                bail!(Input, "the shape of {port} depends on data; submit the call and wait for it first")
            }
            _ if !self.sized => bail!(Input, "{port} has no shape yet; resolve or submit the call first"),
            _ => {}
        }
        Ok(&slot.shape)
    }

    /// The elements that a port's buffer needs for this call, once it is resolved or submitted: the product of its
    /// shape, or for a data-dependent output the most that it can be.
    pub fn capacity(&self, port: impl PortKey) -> Result<usize> {
        let port = self.engine.port(port, Among::OutputsFirst)?;
        if !self.sized {
            bail!(Input, "{port} has no size yet; resolve or submit the call first");
        }
        Ok(self.slots[position(&self.engine, port)].needed)
    }

    /// Whether the call failed only because a size that data decides, and that has no cap, outgrew its room. It has
    /// then been given more: bind outputs of its new [`capacity`](Self::capacity), and submit it again. That run draws
    /// the same random numbers.
    pub fn retry(&mut self) -> bool {
        let overflow =
            self.overflow.take().filter(|_| matches!(self.phase, Phase::Ended(Err(_))) && !self.is_captured());
        let again = overflow.is_some_and(|overflow| self.at.make_room(&self.engine, overflow));
        if again {
            (self.sized, self.drawn.1, self.phase) = (false, true, Phase::Fresh);
        }
        again
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.status.as_ref().is_none_or(Status::is_done)
    }

    /// Waits until the call is complete, releases its buffers, and gives any failure that only the data could
    /// reveal. Waiting again gives the same answer.
    ///
    /// A call that was captured in the caller's graph is the caller's to wait for. After that, this reports on the
    /// graph's latest run.
    pub fn wait(&mut self) -> Result<()> {
        let result = match &mut self.phase {
            Phase::Fresh => bail!(Input, "the call has not been submitted since it was last changed"),
            Phase::InFlight(failure) => failure.take().map_or(Ok(()), Err),
            Phase::Ended(_) if self.status.as_ref().is_some_and(Status::is_captured) => Ok(()),
            Phase::Ended(result) => return result.clone(),
        };
        let waited = self.status.iter_mut().try_for_each(Status::wait);
        let CallSizes { loaded, sizes, .. } = &mut self.at;
        let result = match (&self.status, loaded.listing()) {
            (Some(status), Some(listing)) => {
                let read =
                    |()| status.read(listing, sizes).inspect_err(|_| self.overflow = status.overflow(listing, sizes));
                waited.and_then(read).map_err(Error::from)
            }
            _ => result,
        };
        self.release();
        if !self.at.loaded.sizes().device_symbols().is_empty() {
            result.iter().for_each(|()| self.at.prove_rooms());
            self.copy_output_sizes();
        }
        let result = self.end_turn(result);
        self.phase = Phase::Ended(result.clone());
        result
    }

    /// Copies an output to the host, once the call has been waited for.
    pub fn read(&self, output: impl PortKey) -> Result<Tensor> {
        let port = self.engine.port(output, Among::Outputs)?;
        let Phase::Ended(result) = &self.phase else {
            let kind = if matches!(self.phase, Phase::Fresh) { ErrorKind::Input } else { ErrorKind::Busy };
            return Err(Error::new(kind, format!("{port} has no result yet; submit the call and wait for it first")));
        };
        result.clone()?;
        let slot = &self.slots[position(&self.engine, port)];
        let tensor = match &slot.buffer {
            Some(buffer) => buffer.to_tensor(&slot.shape),
            // SAFETY: the promise of `bind_raw`.
            None => unsafe { Buffer::from_raw(self.engine.device(), slot.address as _, port.dtype(), slot.room) }
                .and_then(|buffer| buffer.to_tensor(&slot.shape)),
        };
        tensor.map_err(|error| error.at(port))
    }

    /// Waits if it is in flight, and lets go of every buffer.
    pub(crate) fn clear(&mut self) {
        if self.is_in_flight() {
            let _ = self.wait();
        }
        self.phase = Phase::Fresh;
        self.slots.iter_mut().for_each(|slot| (slot.buffer, slot.room, slot.on_host) = (None, 0, false));
    }

    pub(crate) fn unbind(&mut self, port: &Port) {
        let slot = &mut self.slots[position(&self.engine, port)];
        (slot.buffer, slot.room, self.ticket) = (None, 0, None);
    }

    /// Lets others use the buffers again.
    pub(crate) fn release(&mut self) {
        if let Some(queue) = self.holding.take() {
            self.release_first(self.slots.len(), queue);
        }
    }

    fn release_first(&self, slots: usize, queue: Queue) {
        for (at, slot) in self.slots[..slots].iter().enumerate().filter(|(_, slot)| slot.needed > 0) {
            let writes = at >= self.engine.all_inputs().len();
            slot.buffer.iter().for_each(|buffer| buffer.access().release(User::Call(queue), writes));
        }
    }
}

fn position(engine: &Engine, port: &Port) -> usize {
    port.index() + if port.is_input() { 0 } else { engine.all_inputs().len() }
}

/// Replaces the elements, and says whether they were the same.
fn replace(old: &mut Vec<i64>, new: impl Iterator<Item = i64> + Clone) -> bool {
    let same = old.iter().copied().eq(new.clone());
    old.clear();
    old.extend(new);
    same
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.carried.is_some() {
            let _ = self.wait();
        }
        self.status = None;
        self.release();
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("in_flight", &self.is_in_flight()).finish_non_exhaustive()
    }
}
