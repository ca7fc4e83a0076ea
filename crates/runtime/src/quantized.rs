use std::fmt;

use demitasse_tensor::Tensor;

/// What the integers of a quantised tensor mean: `q` stands for `(q - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Quantization {
    pub scale: f32,
    pub zero_point: i32,
}

/// Integers that stand for real numbers: uint8, or int32 for biases.
///
/// It is no tensor to the ordinary operators, so none of them can mistake the integers for the numbers.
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
