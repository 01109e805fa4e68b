//! The families of kernels: a folder for each, with its Rust beside its CUDA. See `Family`.

pub mod attention;
pub mod bundle;
pub mod chain;
pub mod compact;
pub mod control;
pub mod convolution;
pub mod depthwise;
pub mod exchange;
pub(crate) mod extremes;
pub mod fourier;
pub mod gemm;
pub mod group_norm;
pub mod grouped;
pub mod map;
pub mod nms;
pub mod norm;
pub mod normed;
pub mod own;
pub mod pool;
pub mod product;
pub mod recurrence;
pub mod reduce;
pub mod scaled;
pub mod scan;
pub mod scatter;
pub mod search;
pub mod segments;
pub mod select;
pub mod sort;
pub mod summed;

/// The least power of two that is at least `n`.
fn power_of_two(n: i64) -> i64 {
    (n.clamp(1, 1 << 62) as u64).next_power_of_two() as i64
}
