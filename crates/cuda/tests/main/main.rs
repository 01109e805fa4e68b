//! The CUDA back end against the reference evaluator. `harness` says what runs without a GPU.

mod attention;
mod branches;
mod chain;
mod classes;
mod counts;
mod depthwise;
mod eight_bit;
mod executor;
mod few_rows;
mod fit;
mod fourier;
mod gemm;
mod gemm_graphs;
mod generated;
mod graphs;
mod harness;
mod large;
mod map;
mod packed;
mod product;
mod recurrence;
mod reduce;
mod segments;
mod select;
mod timing;
mod tune;
