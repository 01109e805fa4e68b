//! Where calls run, one after another.

mod carry;
mod cpu;
mod cuda;
mod grow;
mod submit;

use std::fmt;
use std::sync::Arc;

use cpu::Cpu;
pub(crate) use cpu::check_host_memory;
use cuda::Cuda;
pub(crate) use cuda::kernel_name;
use unstall_cuda::Rehearsal;

use crate::call::Ticket;
use crate::engine::unique_id;
use crate::error::bail;
use crate::generate::Generator;
use crate::loaded::{Loaded, Program};
use crate::run::Staging;
use crate::seeds::Seeds;
use crate::{Call, Engine, Error, ErrorKind, InputSizes, Result, State, Stream};

/// How a context runs a call. Prints as `graph`, `plain`, `resident` or `cpu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Executor {
    /// As one launch of a CUDA graph.
    Graph,
    /// As one launch for each kernel.
    Plain,
    /// With no launch, if it is small and on the host: see [`Options::resident`](crate::Options::resident).
    Resident,
    /// On the CPU, during [`Context::submit`].
    Cpu,
}

impl fmt::Display for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The time of one kernel in a call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// Its family and variant.
    pub name: String,
    /// The model's nodes that it runs. Their names are exactly the model's, so escape them before showing them.
    pub origins: Vec<String>,
    /// The mean, over all the trips of a loop.
    pub microseconds: f64,
    /// Kernels that run one operation together divide its work in proportion to their times.
    pub work: Work,
}

/// The least that a call or a kernel must do, which bounds its time from below. A loop counts as one trip.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Work {
    /// Two for each multiply-add of a matrix product, a convolution or attention.
    pub flops: f64,
    /// The inputs and weights that are really read, and the outputs, each element once.
    pub bytes: f64,
}

/// An arena, a stream and the graphs that run in them. Calls on one context run in the order of their submission.
///
/// Contexts of one engine share its weights, and run side by side. Dropping a context waits for its calls.
pub struct Context {
    pub(crate) generator: Option<Box<Generator>>,
    backend: Backend,
    /// That of the latest call. Anything after which that call needs checking again takes one too.
    ticket: Ticket,
    seeds: Seeds,
    loaded: Arc<Loaded>,
    /// The bytes that the back end has for each of the plan's needs, and the most of each that it has grown for.
    capacity: Vec<u64>,
    peak: Vec<u64>,
    growths: u64,
    pub(crate) staging: Option<Box<Staging>>,
    state: Option<State>,
    engine: Engine,
}

enum Backend {
    Cpu(Box<Cpu>),
    Cuda(Box<Cuda>),
}

impl Context {
    pub(crate) fn new(engine: &Engine) -> Result<Self> {
        let loaded = engine.latest();
        let (sizing, seed) = (&loaded.sizing, engine.shared.seed);
        let backend = sizing.needs.with(&sizing.least, |capacity| {
            Ok::<_, Error>(match &loaded.program {
                Program::Cpu(program, sizes) => Backend::Cpu(Box::new(Cpu::new(engine, program, sizes, capacity)?)),
                Program::Cuda(program) => {
                    Backend::Cuda(Box::new(Cuda::new(program, &engine.shared.switches, capacity)?))
                }
            })
        })?;
        let mut context = Self {
            backend,
            ticket: Ticket { context: unique_id(), number: 0 },
            seeds: Seeds::new(seed),
            loaded: loaded.clone(),
            capacity: sizing.least.clone(),
            peak: vec![0; sizing.least.len()],
            growths: 0,
            staging: None,
            state: None,
            generator: None,
            engine: engine.clone(),
        };
        let has_room = |pick: fn(unstall_ir::Range) -> i64| {
            loaded.sizes().nearest(pick).is_none_or(|call| sizing.takes(loaded.sizes(), &InputSizes::all(call)))
        };
        if let (Backend::Cuda(cuda), Some(program)) = (&mut context.backend, loaded.cuda())
            && (sizing.least.is_empty() || has_room(|range| range.opt) && has_room(|range| range.min))
        {
            // SAFETY: it has the capacity for both calls.
            unsafe { cuda.executor.rehearse() }?;
            if !program.listing.has_loops()
                && let Some(rehearsal) = Rehearsal::new(program)?
                // A model may well refuse its zeros, or sizes that nobody means to use.
                && let Err(error) = context.rehearse(&rehearsal)
                && error.kind() == ErrorKind::Driver
            {
                return Err(error);
            }
            context.seeds = Seeds::new(seed);
        }
        context.state = (!engine.states().is_empty()).then(|| engine.state()).transpose()?;
        Ok(context)
    }

    /// Makes one call as a caller would, so that the first real one finds this code paged in.
    fn rehearse(&mut self, rehearsal: &Rehearsal) -> Result<()> {
        let engine = self.engine.clone();
        let mut call = engine.call()?;
        let (inputs, outputs) = rehearsal.buffers.split_at(rehearsal.inputs.len());
        call.stand_in(rehearsal);
        for (port, &(address, len)) in engine.inputs().iter().zip(inputs).chain(engine.outputs().iter().zip(outputs)) {
            // SAFETY: the rehearsal's memory outlives the call, and has no other use.
            unsafe { call.bind_raw(port, address as _, len) }?;
        }
        for (port, input) in engine.inputs().iter().zip(&rehearsal.inputs) {
            call.set_shape(port, &input.shape)?;
            input.values.iter().try_for_each(|values| call.set_values(port, values).map(drop))?;
        }
        call.resolve_as_is()?.noted = true;
        self.submit(&mut call)?;
        call.wait()
    }

    /// The engine that made it.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// How it runs calls. In the caller's stream capture it always launches kernel by kernel.
    pub fn executor(&self) -> Executor {
        match &self.backend {
            Backend::Cpu(_) => Executor::Cpu,
            Backend::Cuda(cuda) if cuda.executor.resident_class().is_some() => Executor::Resident,
            Backend::Cuda(cuda) if cuda.executor.plain_reason().is_some() => Executor::Plain,
            Backend::Cuda(_) => Executor::Graph,
        }
    }

    /// Why it runs them that way.
    pub fn executor_reason(&self) -> &str {
        match &self.backend {
            Backend::Cpu(_) => self.engine.device_reason(),
            Backend::Cuda(cuda) if cuda.program.listing.resident.is_some() => {
                let refusal = cuda.program.listing.resident.iter().find_map(|resident| resident.as_ref().err());
                refusal.map_or("a kernel stays on the card, for small calls on host memory", String::as_str)
            }
            Backend::Cuda(cuda) => cuda.executor.plain_reason().unwrap_or(match cuda.executor.dependent_launch() {
                true => "CUDA graphs are on, with dependent launch",
                false => "CUDA graphs are on",
            }),
        }
    }

    /// The stream that calls are queued on: at first, one of its own.
    pub fn stream(&self) -> Stream {
        Stream(if let Backend::Cuda(cuda) = &self.backend { Some(cuda.stream.clone()) } else { None })
    }

    /// Queues later calls on another stream. They still run after the earlier ones, and the host does not wait.
    /// The context and its calls never use the old stream again.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        if stream.device() != self.engine.device() {
            bail!(Input, "the stream is on {}, but the engine is on {}", stream.device(), self.engine.device());
        }
        if let (Backend::Cuda(cuda), Some(stream)) = (&mut self.backend, &stream.0) {
            cuda.set_stream(stream)?;
        }
        Ok(())
    }

    /// Runs a call, because its sizes may depend on its data, and gives its work. A state stays as it is.
    pub fn count_work(&mut self, call: &mut Call) -> Result<Work> {
        self.aside(call, |context, call| context.submit(call).and_then(|()| call.wait()))?;
        let plan = &self.loaded.sizing.plan;
        let work = plan.work(0..plan.graph.nodes.len(), call.at.sizes.symbols());
        Ok(Work { flops: work.flops, bytes: work.bytes })
    }

    /// Runs a call that many times on the GPU, and gives the time of each of its kernels, in order. A state stays as
    /// it is.
    pub fn time_kernels(&mut self, call: &mut Call, runs: usize) -> Result<Vec<KernelTime>> {
        self.aside(call, |context, call| context.time_repeats(call, runs))
    }

    fn time_repeats(&mut self, call: &mut Call, runs: usize) -> Result<Vec<KernelTime>> {
        self.submit(call)?;
        call.wait()?;
        let symbols = call.at.sizes.symbols().to_vec();
        let state = self.state.clone();
        let mut held = state.as_ref().map(State::lock);
        self.ticket.number += 1;
        self.prepare(call, held.as_deref_mut())?;
        let times = match &mut self.backend {
            Backend::Cuda(_) if call.status.as_ref().is_some_and(|status| status.is_captured()) => {
                Err(Error::new(ErrorKind::Unsupported, "kernels cannot be timed in a stream capture"))
            }
            Backend::Cuda(cuda) => cuda.time_kernels(call, &symbols, runs.max(1)),
            Backend::Cpu(_) => Err(Error::new(ErrorKind::Unsupported, "kernels are timed on a GPU, not on the CPU")),
        };
        call.release();
        self.leave_thread();
        times
    }

    /// Queues a kernel that only takes time, for this project's tests.
    #[doc(hidden)]
    pub fn delay(&mut self, duration: std::time::Duration) -> Result<()> {
        if let Backend::Cuda(cuda) = &mut self.backend {
            cuda.executor.move_to(&cuda.stream)?;
            cuda.program.delay(&cuda.stream, duration)?;
        }
        self.leave_thread();
        Ok(())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("engine", &self.engine).field("executor", &self.executor()).finish()
    }
}
