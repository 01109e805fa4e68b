//! What the kernel writers hand to the executors: sources and arguments that name no address yet.

use std::ops::Range;
use std::sync::Arc;

use unstall_ir::{Code, DType, Dim, Message, SymbolId, ValueId};

/// The card that kernels are written for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The compute capability, such as 80 or 90.
    pub arch: u32,
    pub multiprocessors: u32,
    /// The most shared memory that one block may have.
    pub shared_bytes: u32,
    /// Use `wgmma` and TMA, and compile for `sm_90a`.
    pub wgmma: bool,
    /// `F32` products may round their operands to TF32.
    pub tf32: bool,
    /// Compile no further than PTX, which the driver finishes for a newer card.
    pub ptx: bool,
}

impl Target {
    /// The usual card of an architecture, for compiling without one. Kernels are tuned for the number of
    /// multiprocessors, so a card with another number may want others.
    pub fn usual(arch: u32) -> Option<Self> {
        let (multiprocessors, shared_kib) = match arch {
            75 => (40, 64),
            80 => (108, 163),
            86 => (72, 99),
            87 => (16, 163),
            89 => (58, 99),
            90 => (132, 227),
            100 | 103 => (148, 227),
            110 => (20, 227),
            120 => (170, 99),
            121 => (48, 99),
            _ => return None,
        };
        Some(Self {
            arch,
            multiprocessors,
            shared_bytes: shared_kib * 1024,
            wgmma: arch == 90,
            tf32: false,
            ptx: false,
        })
    }

    /// Whether its tensor cores take matrices of this type.
    pub fn multiplies(&self, dtype: DType) -> bool {
        match dtype {
            DType::F16 => true,
            DType::BF16 | DType::F32 => self.arch >= 80,
            _ => self.eight_bit().contains(&dtype),
        }
    }

    /// Whether three TF32 products are quicker than one in `F32`. On other cards TF32 has at most four times its rate.
    pub fn gains_by_parts(&self) -> bool {
        matches!(self.arch, 80 | 90 | 100 | 103)
    }

    /// The 8-bit types that its tensor cores multiply.
    pub fn eight_bit(&self) -> Vec<DType> {
        let first = [(DType::U8, 75), (DType::I8, 75), (DType::Code(Code::F8E4M3Fn), 89)];
        first.into_iter().filter(|&(_, arch)| arch <= self.arch).map(|(dtype, _)| dtype).collect()
    }
}

/// Weights in a kernel's own layout. `pack` runs once for each distinct `key` of a plan, at load, on any thread.
#[derive(Clone)]
pub struct Packed {
    pub key: String,
    /// The length of what `pack` gives.
    pub bytes: u64,
    pub pack: Arc<dyn Fn() -> Vec<u8> + Send + Sync>,
}

impl PartialEq for Packed {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

/// Device memory whose address is fixed once a context exists. Each starts at a multiple of 256 bytes.
#[derive(Clone, PartialEq)]
pub enum Memory {
    /// A weight, as the plan has it, or a value in the arena.
    Value(ValueId),
    Packed(Packed),
    /// So many bytes that the task has to itself. They keep their contents from one of its launches to the next.
    Scratch(Dim),
    /// `COUNTER_BYTES` that are zero when a kernel starts, and that it must leave zero.
    Counters,
}

/// A tiled TMA descriptor. Axes are listed innermost first; what lies outside `extents` reads as zero.
#[derive(Clone, PartialEq)]
pub struct TensorMap {
    pub memory: Memory,
    /// May lead to before a value of the arena, as long as no load does: see `device/rows.rs`.
    pub byte_offset: i64,
    /// 1, 2 or 4.
    pub element_bytes: u32,
    pub extents: Vec<u64>,
    /// Of every axis but the first.
    pub byte_strides: Vec<u64>,
    pub tile: Vec<u32>,
    /// 0, 32, 64 or 128.
    pub swizzle_bytes: u32,
}

/// A way for a kernel to fail the call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Site {
    /// The value is the index.
    Index {
        place: Arc<str>,
        extent: Dim,
    },
    /// The value is the count, which is outside the symbol's bounds.
    Bounds {
        place: Arc<str>,
        symbol: SymbolId,
    },
    Check(Message),
}

/// One kernel parameter.
#[derive(Clone, PartialEq)]
pub enum Arg {
    /// The size table, declared by the macro `TABLE_PARAMETER`. A plan of one kernel that cannot fail is compiled
    /// with `INLINE_TABLE` defined as the number of slots, and then takes the table by value and is its own first node.
    Table,
    /// A pointer.
    Address(Memory),
    /// A `u32` slot that holds the address of a caller's buffer, which is aligned only to its element.
    Port(ValueId),
    /// A `u32` slot that holds a size of host symbols alone.
    Size(Dim),
    /// A `u32` slot for dividing `n < 2^31` by such a size `d < 2^31`, taken as at least 1: its low half is the
    /// multiplier `ceil(2^shift / d)` and its high half is `shift = 31 + ceil(log2(d))`, so `n / d` is
    /// `u64(n) * multiplier >> shift`.
    Divisor(Dim),
    /// A `u32` slot that holds a device symbol. Read it after the wait.
    Symbol(SymbolId),
    /// A `u32` site number.
    Site(Site),
    /// 128 bytes, as a `__grid_constant__`.
    TensorMap(TensorMap),
    /// For a kernel that decides on a loop's next trip: the `u64` handle of the loop's conditional node, or zero on the
    /// plain executor, which reads the answer from the first `u32` of the scratch space.
    LoopHandle,
    I64(i64),
}

impl Arg {
    /// The memory whose address it holds.
    pub fn memory(&self) -> Option<&Memory> {
        match self {
            Self::Address(memory) | Self::TensorMap(TensorMap { memory, .. }) => Some(memory),
            _ => None,
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Launch {
    /// The name of the `extern "C"` kernel, which is its family's.
    pub entry: &'static str,
    /// May include any CUDA file of this crate by name. Equal sources are compiled and loaded once.
    pub source: String,
    pub args: Vec<Arg>,
    pub threads: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// The grid is this many blocks, or as many as the card holds at once if that is less, in whole clusters.
    pub max_blocks: u32,
    /// Blocks in a cluster, as the source declares it; 0 for none.
    pub cluster: u32,
    /// If it is a whole call, it tells the host itself when it is done: see `signal.cuh`.
    pub signals: bool,
    /// It leaves the extremes of `Step::watched` in the counters.
    pub watches: bool,
    /// It does without L1 cache, so that later kernels with much shared memory can start beside it.
    pub makes_room: bool,
    /// The steps of the plan that it runs.
    pub steps: Range<usize>,
    /// The variant, for reports: `wgmma 128x192`.
    pub detail: String,
}
