//! The numbers that the host and the kernels must agree on. Kernels get them from `abi.cuh`, which is written here.
//!
//! The size table is an array of `i64` slots in device memory, all of which the graph's first node writes. A call's
//! status is an array of `i64` words in mapped host memory.

macro_rules! shared {
    ($($(#[$doc:meta])* $name:ident: $rust:ty = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: $rust = $value;)*

        fn numbers() -> String {
            [$(format!("constexpr int {} = {};\n", stringify!($name), $name)),*].concat()
        }
    };
}

shared! {
    /// Zero until a kernel fails the call. The thread that swaps in another value writes the status.
    FAILED_SLOT: usize = 0;
    /// The address of the status.
    STATUS_SLOT: usize = 1;
    /// The first device symbol. After those comes whatever kernels ask for.
    SYMBOLS_SLOT: usize = 2;

    /// The site that failed, plus one.
    SITE_WORD: usize = 0;
    /// The value that it failed on.
    VALUE_WORD: usize = 1;
    /// Set last, once the call is complete.
    DONE_WORD: usize = 2;
    /// The first device symbol.
    SYMBOLS_WORD: usize = 3;

    /// A resident kernel's mailbox. What the host writes and what the kernel writes lie in different cache lines.
    REQUEST_WORD: usize = 0;
    SERVED_WORD: usize = 16;
    CLOSED_WORD: usize = 17;
    TABLE_WORD: usize = 32;
    STOP_REQUEST: i64 = -1;
    /// Such a kernel leaves after so long without a call, and after so long in any case. The first keeps it through a
    /// loop of 20 Hz; the second bounds the wait of whoever frees memory, at the price of two launches a second.
    RESIDENT_IDLE_MS: u64 = 60;
    RESIDENT_LIFE_MS: u64 = 500;

    /// The bytes of counters that a kernel may use.
    COUNTER_BYTES: u64 = 68 << 10;
    /// The last of those, which only `extremes.cuh` uses.
    RANGE_BYTES: u64 = 4 << 10;

    /// The units of `tiles.cuh`.
    CHUNK_BYTES: i64 = 16;
    LINE_BYTES: i64 = 128;
    /// The columns of packed weights that are permuted among themselves, and those that a thread finishes at once: see
    /// `gemm_epilogue.cuh`.
    PERMUTED_COLUMNS: i64 = 32;
    RUN_COLUMNS: usize = 8;
    /// The columns of a record: see `gemm_codes.cuh`.
    RECORD_COLUMNS: i64 = 16;
    /// Lifts the least `F32` to the least TF32 number: see `parts.cuh`.
    PARTS_LIFT: i32 = 8192;
}

/// The slots that each `begin_N` kernel carries. The most is what fits in the 4,096 bytes of parameters that every
/// driver takes.
pub const CARRIED_SLOTS: [usize; 6] = [16, 32, 64, 128, 256, CHUNK_SLOTS];
pub const CHUNK_SLOTS: usize = 496;

/// The text of `abi.cuh`.
pub(crate) fn header() -> String {
    let each: String = CARRIED_SLOTS.iter().map(|slots| format!(" X({slots})")).collect();
    format!("#pragma once\n{}#define EACH_CARRIER(X){each}\n", numbers())
}
