//! Measures what this machine can do at best, to hold a kernel's speed against.

use std::hint::black_box;
use std::time::Instant;

use crate::parallel::{parallel_for, threads};
use crate::simd::{Simd, dispatch};
use crate::tile::each;

/// Floating-point operations per second of [`threads`] threads that only multiply and add in registers.
///
/// It is the best of a few tries, which take some hundredths of a second in all.
pub fn peak_flops() -> f64 {
    let threads = threads();
    let once = |_| {
        let start = Instant::now();
        parallel_for(threads, |_| dispatch!(|simd| multiply_and_add(simd)));
        (threads * dispatch!(|simd| flops(simd))) as f64 / start.elapsed().as_secs_f64()
    };
    (0..20).map(once).fold(0.0, f64::max)
}

/// Enough independent sums to hide the latency.
const SUMS: usize = 12;
const TURNS: usize = 1 << 20;

fn flops<S: Simd>(_: S) -> usize {
    2 * SUMS * TURNS * S::LANES
}

#[inline(always)]
fn multiply_and_add<S: Simd>(simd: S) {
    let mut sums = black_box([simd.zero(); SUMS]);
    let half = simd.splat(black_box(0.5));
    for _ in 0..TURNS {
        each!(index in SUMS, sums[index] = simd.mul_add(half, half, sums[index]));
    }
    black_box(sums);
}
