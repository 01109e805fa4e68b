//! The public API, on the CPU and on the GPU if there is one. `common` lists the variables that the tests read.

mod buffers;
mod calls;
mod common;
mod decoders;
mod executors;
mod generate;
mod loading;
mod lowering;
#[cfg(target_os = "linux")]
mod machines;
#[cfg(target_os = "linux")]
mod mock;
mod models;
mod open;
mod ops;
mod precision;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
mod profiler;
mod profiles;
mod refusals;
mod repeats;
mod resident;
mod state;
mod timing;
mod workloads;
