//! Keeps quantised tensors in their codes: between layers, in products, and in tables that are gathered from.

mod activations;
mod epilogues;
mod forms;
mod products;
mod tables;
mod trips;
mod weights;

pub use activations::read_codes;
pub use epilogues::shorten_epilogues;
pub use forms::{Dequantiser, Quantiser, ends_of};
pub use products::multiply_codes;
pub use tables::look_up_codes;
pub use trips::{cancel_round_trips, pool_codes};
pub use weights::{gather_codes, narrowed};
