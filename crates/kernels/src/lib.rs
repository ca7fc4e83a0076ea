//! CPU kernels over plain slices, and the threads that run them.
//!
//! Each kernel is written once, generic over an instruction set that is chosen at run time. The functions are safe:
//! they check the extent of each slice on entry, and panic if it does not fit the sizes given. So callers validate
//! what users give them first.
//!
//! The heavy kernels share one register tile (`tile`) that two reductions fill: `product` for matrix products and
//! convolution, and `taps` for depthwise convolution and pooling.

#![allow(unsafe_code)]

mod aligned;
mod attention;
mod blocks;
mod chain;
mod channels;
mod conv;
pub mod elementary;
mod epilogue;
mod images;
pub mod int8;
pub mod math;
mod matmul;
mod matrix;
mod packed_matrix;
mod parallel;
mod peak;
mod pooling;
mod prefetch;
mod product;
mod prologue;
#[cfg(target_arch = "x86_64")]
mod rounded_product;
mod scratch;
mod simd;
mod staging;
mod taps;
#[cfg(test)]
mod testing;
mod tile;
mod transpose;
mod weights;
mod window;
mod workers;

pub use aligned::release_free_memory;
pub use attention::{Attention, Heads};
pub use chain::{Link, Work, chain_pays, run_chain};
pub use channels::Channels;
pub use conv::{Filter, PackedConv, conv_weight_gradient};
pub use epilogue::{Activation, Epilogue, Residual};
pub use images::{Images, Layout, Order};
pub use matmul::{matmul, matmul_packed, packing_pays};
pub use matrix::Matrix;
pub use packed_matrix::PackedMatrix;
pub use parallel::{
    Rows, parallel_chunks_mut, parallel_for, parallel_zip_mut, task_count, threads, with_smallest_tasks, with_threads,
};
pub use peak::peak_flops;
pub use pooling::{Pooling, pool, pool_backward};
pub use prefetch::prefetch;
pub use prologue::Prologue;
pub use scratch::Scratch;
pub use simd::{InstructionSet, vectorized, with_instruction_set};
pub use transpose::transpose;
pub use weights::{Precision, WeightStore};
pub use window::{Axis, Window};
pub use workers::occupying_a_core;
