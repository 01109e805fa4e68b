//! Chooses and writes the CUDA kernels of a plan.
//!
//! Each step goes to a [`Family`], whose launches become a task of a schedule. A [`Listing`] has such a schedule for
//! each size class.
//!
//! Invariant: this crate knows neither ONNX nor the driver, and compiles nothing.

pub mod abi;
mod cache;
mod device;
pub mod emit;
pub mod families;
mod family;
pub mod fitted;
pub mod headers;
pub mod launch;
pub mod listing;
mod step;
pub mod table;

pub use family::{Choice, Entry, Family, Kind, format, sole};
pub use listing::Listing;
pub use step::Step;

/// A plan that no kernel can run.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);
