//! Reads ONNX and lowers it to the primitives.
//!
//! Invariant: this crate knows neither plans nor devices.

mod error;
mod file;
pub mod limits;
mod lower;
mod model;
mod ops;

#[allow(clippy::all, dead_code)]
mod proto {
    include!(concat!(env!("OUT_DIR"), "/onnx.rs"));
}

pub use error::{Error, Result};
pub use file::tensor::read_tensor;
pub use model::{Declared, DeclaredDim, LowerOptions, Metadata, Model};
