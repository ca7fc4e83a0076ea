//! CPU kernels over plain slices, and the threads that run them.
//!
//! Each kernel is written once, generic over an instruction set that is chosen at run time. The functions are safe:
//! they check the extent of each slice on entry, and panic if it does not fit the sizes given. So callers validate
//! what users give them first.

#![allow(unsafe_code)]

pub mod math;
mod parallel;
mod pool;
mod scratch;
#[expect(dead_code)]
mod simd;
#[cfg(test)]
mod testing;

pub use parallel::{Rows, parallel_chunks_mut, parallel_for, parallel_zip_mut, task_count, threads, with_threads};
pub use scratch::Scratch;
pub use simd::{InstructionSet, vectorized, with_instruction_set};
