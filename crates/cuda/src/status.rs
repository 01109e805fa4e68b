//! How a call ended: a few words of mapped memory that the device writes and the host watches.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use unstall_cuda_kernels::Listing;
use unstall_cuda_kernels::abi::{DONE_WORD, SITE_WORD, SYMBOLS_WORD, VALUE_WORD};
use unstall_schedule::sizes::Sizes;

use crate::driver::{self, Allocation, Event, Kind, Location, Stream};
use crate::{Error, Program, Result};

/// A faulted kernel sets no flag, so a wait asks the driver this often. From then on it also lets other threads run.
const FAULT_CHECK: Duration = Duration::from_millis(2);

// Watching a flag beats asking the driver: on an H100, a one-kernel call took 11.4 µs from host to host, against 13.9
// with `cuStreamSynchronize` (both in a debug build).

/// What tells the host that a call is complete.
enum Signal {
    Idle,
    Flag(Arc<Stream>),
    Event,
    /// The call is part of the caller's graph, which may run any number of times.
    Captured,
}

/// Belongs to one call, and is reused. Dropping it waits for that call.
pub struct Status {
    memory: Arc<Allocation>,
    event: Event,
    signal: Signal,
}

/// Lets a later call see how this one ended, until its status is used again.
pub struct Watch(Arc<Allocation>);

impl Watch {
    /// Once the call is complete.
    pub fn has_failed(&self) -> bool {
        words(&self.0)[SITE_WORD].load(Ordering::Acquire) != 0
    }
}

pub(crate) fn words(memory: &Allocation) -> &[AtomicI64] {
    // SAFETY: the memory is aligned and initialised, and the device writes whole words.
    unsafe { std::slice::from_raw_parts(memory.host().cast(), memory.bytes() as usize / 8) }
}

/// Waits for a word in mapped memory that a kernel on the stream will write.
pub(crate) fn spin(stream: &Stream, is_set: impl Fn() -> bool) -> Result<()> {
    driver::count(Kind::Synchronize);
    let start = Instant::now();
    let mut next_check = FAULT_CHECK;
    loop {
        for _ in 0..64 {
            if is_set() {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        let waited = start.elapsed();
        if waited > next_check {
            next_check = waited + FAULT_CHECK;
            if stream.has_drained()? && !is_set() {
                return Err(Error::Driver("the stream is idle, but the call never completed".into()));
            }
        }
        if waited > FAULT_CHECK {
            std::thread::yield_now();
        }
    }
}

impl Status {
    pub fn new(program: &Program) -> Result<Self> {
        let bytes = 8 * (SYMBOLS_WORD + program.listing.sizes.device_symbols().len());
        let memory = Arc::new(Allocation::zeroed(program.device, Location::Host, bytes as u64)?);
        Ok(Self { memory, event: Event::new(program.device)?, signal: Signal::Idle })
    }

    fn words(&self) -> &[AtomicI64] {
        words(&self.memory)
    }

    pub fn watch(&self) -> Watch {
        Watch(self.memory.clone())
    }

    /// Where the device finds it.
    pub(crate) fn address(&self) -> u64 {
        self.memory.address()
    }

    /// Clears the status for a new call.
    pub(crate) fn reset(&mut self) {
        self.signal = Signal::Idle;
        self.words()[SITE_WORD].store(0, Ordering::Relaxed);
        self.words()[DONE_WORD].store(0, Ordering::Release);
    }

    pub(crate) fn expect_flag(&mut self, stream: &Arc<Stream>) {
        self.signal = Signal::Flag(stream.clone());
    }

    pub(crate) fn expect_replays(&mut self) {
        self.signal = Signal::Captured;
    }

    /// Makes all that is queued on the stream part of the call, such as copies of its outputs.
    pub fn extend(&mut self, stream: &Stream) -> Result<()> {
        if !self.is_captured() {
            stream.record(&self.event)?;
            self.signal = Signal::Event;
        }
        Ok(())
    }

    pub fn is_captured(&self) -> bool {
        matches!(self.signal, Signal::Captured)
    }

    fn flag(&self) -> bool {
        self.words()[DONE_WORD].load(Ordering::Acquire) != 0
    }

    /// Whether `wait` would return at once.
    pub fn is_done(&self) -> bool {
        match &self.signal {
            _ if driver::check_process().is_err() => true,
            Signal::Idle | Signal::Captured => true,
            Signal::Flag(stream) => self.flag() || stream.has_drained().unwrap_or(true),
            Signal::Event => self.event.is_done().unwrap_or(true),
        }
    }

    /// Waits until the device is done with the call. A captured call is the caller's to wait for.
    pub fn wait(&mut self) -> Result<()> {
        driver::check_process()?;
        let result = match &self.signal {
            Signal::Idle | Signal::Captured => return Ok(()),
            Signal::Flag(stream) => spin(stream, || self.flag()),
            Signal::Event => self.event.synchronize(),
        };
        self.signal = Signal::Idle;
        result
    }

    /// After `read`: the size that had too little room, if that was the failure.
    pub fn overflow(&self, listing: &Listing, sizes: &Sizes) -> Option<unstall_ir::Overflow> {
        let [site, value] = [SITE_WORD, VALUE_WORD].map(|at| self.words()[at].load(Ordering::Acquire));
        listing.failure((site as usize).checked_sub(1)?, value, sizes.symbols())?.overflow
    }

    /// After `wait`: puts the device symbols into `sizes`, and gives the failure that a kernel reported.
    pub fn read(&self, listing: &Listing, sizes: &mut Sizes) -> Result<()> {
        let word = |at: usize| self.words()[at].load(Ordering::Acquire);
        let symbols = listing.sizes.device_symbols();
        if !symbols.is_empty() {
            symbols.iter().enumerate().for_each(|(i, &symbol)| sizes.set(symbol, word(SYMBOLS_WORD + i)));
            listing.sizes.finish(sizes);
        }
        match word(SITE_WORD) {
            0 => Ok(()),
            site => Err(match listing.failure(site as usize - 1, word(VALUE_WORD), sizes.symbols()) {
                Some(failure) => Error::Call(failure.to_string()),
                None => Error::Driver(format!("a kernel reported the unknown failure {site}")),
            }),
        }
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
