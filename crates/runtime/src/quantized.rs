//! Quantised tensors.

use std::fmt;

use demitasse_tensor::Tensor;

/// The scale and zero point of a quantised tensor. The integer `q` stands for `(q - zero_point) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct Quantization {
    /// The distance between the numbers that neighbouring integers stand for.
    pub scale: f32,
    /// The integer that stands for zero.
    pub zero_point: i32,
}

impl PartialEq for Quantization {
    fn eq(&self, other: &Self) -> bool {
        self.scale.to_bits() == other.scale.to_bits() && self.zero_point == other.zero_point
    }
}

impl Eq for Quantization {}

/// Integers that stand for real numbers: uint8, or int32 for biases.
///
/// Ordinary operators refuse a quantised tensor, so that none mistakes its integers for the real numbers.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Quantized {
    pub integers: Tensor,
    pub quantization: Quantization,
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the scale {} and the zero point {}", self.scale, self.zero_point)
    }
}
