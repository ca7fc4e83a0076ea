//! Rounds a layer's weights to signed bytes, with a scale for each output channel.

use demitasse_runtime::Result;
use demitasse_tensor::{DType, Tensor};

use super::layers::Kind;

/// A bias may count this many steps, which leaves half of an int32 for the sum.
const MAX_BIAS_STEPS: f32 = (1 << 30) as f32;

/// A layer's float weights.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    pub tensor: &'a Tensor,
    pub kind: Kind,
}

/// What is known of the input of a layer.
pub(super) struct Input {
    /// The scale of its bytes.
    pub scale: f32,
    /// What each channel is multiplied by before it is rounded, which the weights must undo.
    pub factors: Vec<f32>,
    /// The mean of each channel, before that.
    pub means: Vec<f32>,
}

pub(super) struct Rounded {
    pub integers: Tensor,
    pub scales: Vec<f32>,
    /// The bias, in steps of the product of the input's scale and the weights'.
    pub bias: Option<Vec<i32>>,
}

impl Weights<'_> {
    pub fn output_axis(&self) -> usize {
        if let Kind::Product { output_axis } = self.kind { output_axis } else { 0 }
    }

    pub fn outputs(&self) -> usize {
        self.tensor.shape()[self.output_axis()]
    }

    /// Calls `visit` with the output channel, the input channel and the value of each weight, in their order.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize, f32)) -> Result<()> {
        let tensor = self.tensor.contiguous()?;
        let shape = tensor.shape();
        let taps: usize = shape[2..].iter().product();
        let groups = if let Kind::Convolution { groups } = self.kind { groups } else { 1 };
        let is_transposed = self.output_axis() == 1;
        for (row, values) in tensor.as_slice::<f32>()?.chunks(shape[1] * taps).enumerate() {
            let first_input = row / (shape[0] / groups) * shape[1];
            for (index, &value) in values.iter().enumerate() {
                if is_transposed {
                    visit(index, row, value);
                } else {
                    visit(row, first_input + index / taps, value);
                }
            }
        }
        Ok(())
    }

    /// Rounds the weights. The bias takes up what that changes in the mean of each output.
    pub fn round(&self, input: &Input, bias: Option<Vec<f32>>) -> Result<Rounded> {
        let mut scales = vec![0f32; self.outputs()];
        self.for_each(|output, channel, value| {
            scales[output] = scales[output].max((value / input.factors[channel]).abs() / 127.0);
        })?;
        for (scale, bias) in scales.iter_mut().zip(bias.iter().flatten()) {
            *scale = scale.max(bias.abs() / MAX_BIAS_STEPS / input.scale);
        }
        scales.iter_mut().filter(|scale| !(**scale * input.scale).is_normal()).for_each(|scale| *scale = 1.0);

        let mut integers = Tensor::zeros(DType::I8, self.tensor.shape())?;
        let mut bytes = integers.as_mut_slice::<i8>()?.iter_mut();
        let mut drifts = vec![0f32; scales.len()];
        self.for_each(|output, channel, value| {
            let step = scales[output] * input.factors[channel];
            let steps = (value / step).round_ties_even();
            drifts[output] += (steps * step - value) * input.means[channel];
            if let Some(byte) = bytes.next() {
                *byte = steps as i8;
            }
        })?;
        let in_steps =
            |(output, bias): (usize, f32)| ((bias - drifts[output]) / (scales[output] * input.scale)).round() as i32;
        let bias = bias.map(|bias| bias.into_iter().enumerate().map(in_steps).collect());
        Ok(Rounded { integers, scales, bias })
    }
}
