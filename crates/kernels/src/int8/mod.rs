//! Kernels on quantised bytes, in which `q` stands for `(q - zero_point) * scale`.
//!
//! Products are summed exactly in 32 bits. Only the last step, to a byte, rounds (ties to even) and clamps.

mod conv;
mod dense;
mod depthwise;
mod lanes;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use self::conv::{Overflow, PackedConv, Weights};
use crate::{parallel_chunks_mut, vectorized};

/// The scale, zero point and lower bound with which real numbers are rounded to bytes.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    /// The factor that turns a number into steps of the output's scale.
    pub multiplier: f32,
    pub zero_point: u8,
    /// The smallest result. Setting it to the zero point is a ReLU.
    pub least: u8,
}

impl Rounding {
    /// The range that a count of steps is clamped to, before the zero point is added.
    #[inline(always)]
    fn limits(self) -> (f32, f32) {
        (f32::from(self.least) - f32::from(self.zero_point), f32::from(u8::MAX - self.zero_point))
    }

    #[inline(always)]
    fn apply(self, value: f32) -> u8 {
        // Adding 1.5 * 2^23 leaves the rounded integer in the lowest bits. Unlike `as`, that vectorises.
        const SHIFTER: f32 = 12_582_912.0;
        let (low, high) = self.limits();
        let steps = value * self.multiplier;
        let raised = if steps > low { steps } else { low };
        let clamped = if raised < high { raised } else { high };
        ((clamped + SHIFTER).to_bits() as u8).wrapping_add(self.zero_point)
    }
}

/// Sets each `y` from the elements of `a` and `b` at its position.
#[inline(always)]
fn zip<A: Copy + Sync, Y: Send>(a: &[A], b: &[A], y: &mut [Y], rule: impl Fn(A, A) -> Y + Copy + Sync) {
    assert!(a.len() == y.len() && b.len() == y.len());
    parallel_chunks_mut(y, 1, 1, |range, y| {
        let a = &a[range.clone()];
        let b = &b[range];
        vectorized(
            #[inline(always)]
            move || {
                // A local copy cannot alias `y`, so what it captures stays in registers.
                let rule = std::convert::identity(rule);
                y.iter_mut().zip(a.iter().zip(b)).for_each(|(y, (&a, &b))| *y = rule(a, b));
            },
        );
    });
}

#[inline(always)]
fn centered(byte: u8, zero_point: u8) -> f32 {
    (i32::from(byte) - i32::from(zero_point)) as f32
}

/// Rounds numbers to bytes. NaN becomes the smallest result.
pub fn quantize(x: &[f32], y: &mut [u8], rounding: Rounding) {
    zip(x, x, y, move |x, _| rounding.apply(x));
}

/// Writes the real numbers that the bytes stand for.
pub fn dequantize(x: &[u8], y: &mut [f32], scale: f32, zero_point: u8) {
    zip(x, x, y, move |x, _| centered(x, zero_point) * scale);
}

/// Raises bytes to at least `least`.
pub fn at_least(x: &[u8], y: &mut [u8], least: u8) {
    zip(x, x, y, move |x, _| x.max(least));
}

/// Adds two operands, each given as its bytes, its scale and its zero point.
pub fn add(a: (&[u8], f32, u8), b: (&[u8], f32, u8), y: &mut [u8], rounding: Rounding) {
    let (a, a_scale, a_zero) = a;
    let (b, b_scale, b_zero) = b;
    zip(a, b, y, move |a, b| rounding.apply(centered(a, a_zero) * a_scale + centered(b, b_zero) * b_scale));
}
