//! Kernels that treat each byte by itself.

use std::sync::Mutex;

use super::lanes::{Choice, LANES, Lanes, array, with_lanes};
use super::{Bytes, Rounding};
use crate::parallel::share;
use crate::{parallel_chunks_mut, parallel_for, task_count, vectorized};

/// The number of bytes that are stored at once.
const CHUNK: usize = 4 * LANES;

/// Fills `$y` with the rounded steps that `$steps` gives for the vector of values from the position `$at` on.
macro_rules! round_all {
    ($y:expr, $rounding:expr, |$lanes:ident, $at:ident| $steps:expr) => {{
        let choice = Choice::current();
        parallel_chunks_mut($y, 1, 1, |range, y| {
            with_lanes!(choice, |$lanes| {
                let rounding = $rounding;
                let (whole, rest) = y.as_chunks_mut::<CHUNK>();
                let mut first = range.start;
                for y in whole {
                    let steps = array!(|vector in 4| {
                        let $at = first + vector * LANES..first + (vector + 1) * LANES;
                        $lanes.round_steps($steps, rounding)
                    });
                    $lanes.write_bytes(y, steps, rounding.zero_point);
                    first += CHUNK;
                }
                for y in rest.chunks_mut(LANES) {
                    let $at = first..first + y.len();
                    $lanes.write_bytes(y, [$lanes.round_steps($steps, rounding)], rounding.zero_point);
                    first += LANES;
                }
            });
        });
    }};
}

/// Rounds numbers to bytes. NaN becomes the smallest result.
pub fn quantize(x: &[f32], y: &mut [u8], rounding: Rounding) {
    assert_eq!(x.len(), y.len());
    round_all!(y, rounding, |lanes, at| lanes.div_floats(lanes.read_floats(&x[at]), lanes.splat_float(rounding.scale)));
}

/// Rounds the sums of two operands.
pub fn add(a: Bytes<'_>, b: Bytes<'_>, y: &mut [u8], rounding: Rounding) {
    assert!(a.values.len() == y.len() && b.values.len() == y.len());
    let factors = [a.scale / rounding.scale, b.scale / rounding.scale];
    round_all!(y, rounding, |lanes, at| {
        let first = lanes.read_centered(&a.values[at.clone()], a.zero_point);
        let second = lanes.mul_floats(lanes.read_centered(&b.values[at], b.zero_point), lanes.splat_float(factors[1]));
        lanes.mul_add(first, lanes.splat_float(factors[0]), second)
    });
}

#[inline(always)]
fn map<Y: Send>(x: &[u8], y: &mut [Y], rule: impl Fn(u8) -> Y + Copy + Sync) {
    assert_eq!(x.len(), y.len());
    parallel_chunks_mut(y, 1, 1, |range, y| {
        let x = &x[range];
        vectorized(
            #[inline(always)]
            move || {
                // A local copy cannot alias `y`, so what it captures stays in registers.
                let rule = std::convert::identity(rule);
                y.iter_mut().zip(x).for_each(|(y, &x)| *y = rule(x));
            },
        );
    });
}

/// Writes the real numbers that the bytes stand for.
pub fn dequantize(x: Bytes<'_>, y: &mut [f32]) {
    let Bytes { values, scale, zero_point } = x;
    map(values, y, move |x| (i32::from(x) - i32::from(zero_point)) as f32 * scale);
}

/// Turns signed bytes into unsigned ones that are 128 larger, or back.
pub fn flip_signs(x: &[u8], y: &mut [u8]) {
    map(x, y, |x| x ^ 0x80);
}

/// Applies any function of a byte.
pub fn look_up(x: &[u8], y: &mut [u8], table: &[u8; 256]) {
    assert_eq!(x.len(), y.len());
    parallel_chunks_mut(y, 1, 1, |range, y| {
        let x = &x[range];
        #[cfg(target_arch = "x86_64")]
        if let Choice::Avx512(lanes) = Choice::current()
            && lanes.look_up(x, y, table)
        {
            return;
        }
        y.iter_mut().zip(x).for_each(|(y, &x)| *y = table[usize::from(x)]);
    });
}

/// The smallest and the largest among zero and the numbers. Both are NaN if a number is not finite.
pub fn range(x: &[f32]) -> [f32; 2] {
    let tasks = task_count(x.len());
    let choice = Choice::current();
    let found = Mutex::new([0.0_f32; 2]);
    parallel_for(tasks, |task| {
        let mut ends = [[0.0_f32; LANES]; 3];
        with_lanes!(choice, |lanes| {
            let (whole, rest) = x[share(x.len(), tasks, task)].as_chunks::<CHUNK>();
            let mut low = [lanes.splat_float(0.0); 4];
            let mut high = low;
            // Times zero, only a finite number is zero.
            let zero = lanes.splat_float(0.0);
            let mut poison = zero;
            for chunk in whole {
                let mut own = zero;
                for (vector, (low, high)) in low.iter_mut().zip(&mut high).enumerate() {
                    let values = lanes.read_floats(&chunk[vector * LANES..][..LANES]);
                    *low = lanes.min(values, *low);
                    *high = lanes.max(values, *high);
                    own = lanes.mul_add(values, zero, own);
                }
                poison = lanes.add_floats(poison, own);
            }
            let mut low = lanes.min(lanes.min(low[0], low[1]), lanes.min(low[2], low[3]));
            let mut high = lanes.max(lanes.max(high[0], high[1]), lanes.max(high[2], high[3]));
            for values in rest.chunks(LANES) {
                low = lanes.min(lanes.read_floats(values), low);
                high = lanes.max(lanes.read_floats(values), high);
                poison = lanes.mul_add(lanes.read_floats(values), zero, poison);
            }
            lanes.write_floats(&mut ends[0], low);
            lanes.write_floats(&mut ends[1], high);
            lanes.write_floats(&mut ends[2], poison);
        });
        let low = ends[0].into_iter().fold(0.0, f32::min);
        let high = ends[1].into_iter().fold(0.0, f32::max);
        let mut found = found.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let is_spoilt = found[0].is_nan() || ends[2].iter().any(|lane| lane.is_nan());
        *found = if is_spoilt { [f32::NAN; 2] } else { [found[0].min(low), found[1].max(high)] };
    });
    found.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Transposes each of a batch of matrices of bytes.
pub fn transpose(x: &[u8], y: &mut [u8], rows: usize, columns: usize) {
    assert_eq!(x.len(), y.len());
    if y.is_empty() {
        return;
    }
    for (x, y) in x.chunks_exact(rows * columns).zip(y.chunks_exact_mut(rows * columns)) {
        parallel_chunks_mut(y, rows, rows, |range, y| {
            let row = |row: usize| &x[row * columns..][range.clone()];
            if rows == 3 {
                // The planes of a colour image.
                let planes = row(0).iter().zip(row(1)).zip(row(2));
                return vectorized(
                    #[inline(always)]
                    || y.as_chunks_mut().0.iter_mut().zip(planes).for_each(|(y, ((&a, &b), &c))| *y = [a, b, c]),
                );
            }
            for (block, y) in y.chunks_mut(CHUNK * rows).enumerate() {
                for index in 0..rows {
                    y.chunks_exact_mut(rows).zip(&row(index)[block * CHUNK..]).for_each(|(y, &x)| y[index] = x);
                }
            }
        });
    }
}
