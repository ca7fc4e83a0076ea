//! Kernels on quantised bytes, in which `q` stands for `(q - zero_point) * scale`.
//!
//! Products are summed exactly in 32 bits. Only the last step, to a byte, rounds (ties to even) and clamps. Packed
//! weights have one layout for every instruction set, so they are plain words that a tensor can hold.

mod blocks;
mod column;
mod dense;
mod depthwise;
mod elementwise;
mod epilogue;
mod headroom;
mod lanes;
mod layer;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pooling;
mod products;
mod saturating;
mod split;
mod strips;
#[cfg(test)]
mod tests;
mod transposed;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use self::blocks::{BlockLayout, BlockWeights, Codes};
pub use self::elementwise::{add, dequantize, flip_signs, look_up, quantize, range, transpose};
pub use self::epilogue::{Residual, Target};
pub use self::layer::Layer;
pub use self::pooling::{average_pool, max_pool};
pub use self::strips::{Link, run_strips};
pub use self::transposed::Transposed;
pub use self::weights::{Layout, Order, Weights};

/// Quantised values.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    pub values: &'a [u8],
    pub scale: f32,
    pub zero_point: u8,
}

/// The scale, zero point and bounds with which real numbers are rounded to bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rounding {
    pub scale: f32,
    pub zero_point: u8,
    /// The smallest result. Setting it to the zero point is a ReLU.
    pub min: u8,
    pub max: u8,
}

impl Rounding {
    pub fn new(scale: f32, zero_point: u8) -> Self {
        Self { scale, zero_point, min: 0, max: u8::MAX }
    }

    /// The rounding of numbers that are first clamped to `min..=max`.
    #[must_use]
    pub fn clamped(self, min: f32, max: f32) -> Self {
        Self { min: self.round_steps(min / self.scale), max: self.round_steps(max / self.scale), ..self }
    }

    /// The bytes that this rounding gave.
    pub fn bytes(self, values: &[u8]) -> Bytes<'_> {
        Bytes { values, scale: self.scale, zero_point: self.zero_point }
    }

    /// The range that a count of steps is clamped to, before the zero point is added.
    #[inline(always)]
    fn limits(self) -> [f32; 2] {
        let zero_point = f32::from(self.zero_point);
        [f32::from(self.min) - zero_point, f32::from(self.max) - zero_point]
    }

    /// The byte for a number that counts in steps of the scale. NaN becomes the smallest result.
    #[inline(always)]
    fn round_steps(self, steps: f32) -> u8 {
        let [low, high] = self.limits();
        let raised = if steps > low { steps } else { low };
        let clamped = if raised < high { raised } else { high };
        ((clamped + ROUNDER).to_bits() as u8).wrapping_add(self.zero_point)
    }
}

/// Adding 1.5 * 2^23 rounds a small number, and leaves the integer in the lowest bits. Unlike `as`, that vectorises.
const ROUNDER: f32 = 12_582_912.0;
