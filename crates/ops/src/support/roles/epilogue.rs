//! The element-wise work that a convolution or a matrix product can do while a result is still in a register.

use demitasse_kernels::math::Curve;

use super::Operands;
use crate::support::axes::Order;

/// The function that an epilogue ends with.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub enum Activation {
    #[default]
    None,
    Clamp {
        min: f32,
        max: f32,
    },
    /// Scales negative values by a factor for each channel.
    Slopes(Vec<f32>),
    Curve(Curve),
}

impl Activation {
    /// `max(x, 0)`.
    pub const RELU: Self = Self::Clamp { min: 0.0, max: f32::INFINITY };
}

/// `activation(x * scale + shift + addend)`, with a scale and a shift for each channel.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub struct Epilogue {
    pub scale: Option<Vec<f32>>,
    pub shift: Option<Vec<f32>>,
    /// Whether the operator's other input, which has the same shape, is added.
    pub has_addend: bool,
    pub activation: Activation,
}

impl Epilogue {
    pub(crate) fn activation(activation: Activation) -> Self {
        Self { activation, ..Self::default() }
    }

    pub(crate) fn scale(scale: Vec<f32>) -> Self {
        Self { scale: Some(scale), ..Self::default() }
    }

    pub(crate) fn shift(shift: Vec<f32>) -> Self {
        Self { shift: Some(shift), ..Self::default() }
    }

    /// This epilogue and then `next`, if one epilogue can do both.
    pub fn then(&self, next: &Self) -> Option<Self> {
        let has_activation = !matches!(self.activation, Activation::None);
        if has_activation || (self.has_addend && (next.has_addend || next.scale.is_some())) {
            return None;
        }
        let merge = |a: &Option<Vec<f32>>, b: &Option<Vec<f32>>, combine: fn(f32, f32) -> f32| match (a, b) {
            (Some(a), Some(b)) => Some(a.iter().zip(b).map(|(&a, &b)| combine(a, b)).collect()),
            _ => a.clone().or_else(|| b.clone()),
        };
        let scaled_shift = if self.shift.is_some() { merge(&self.shift, &next.scale, |a, b| a * b) } else { None };
        Some(Self {
            scale: merge(&self.scale, &next.scale, |a, b| a * b),
            shift: merge(&scaled_shift, &next.shift, |a, b| a + b),
            has_addend: self.has_addend || next.has_addend,
            activation: next.activation.clone(),
        })
    }
}

/// The input of an operator that a convolution or a matrix product may have written. The output has its shape.
pub struct Image<'a> {
    /// All the operator's inputs and outputs.
    pub operands: Operands<'a>,
    /// Which input it is.
    pub position: usize,
    /// Where its channels are.
    pub order: Order,
    /// Its shape.
    pub shape: &'a [usize],
}

impl Image<'_> {
    pub(crate) fn channels(&self) -> usize {
        self.shape[self.order.channel_axis(self.shape.len())]
    }

    /// The values of a later input that is a constant with one for each channel, if the image is the first input.
    pub(crate) fn per_channel(&self, input: usize) -> Option<Vec<f32>> {
        let values = self.operands.constant(input)?;
        (self.position == 0 && values.len() == self.channels()).then(|| values.to_vec())
    }

    /// The epilogue of a sum and then an activation, if there are two inputs of the same shape.
    pub(crate) fn sum(&self, activation: Activation) -> Option<Epilogue> {
        let shapes = [0, 1].map(|input| self.operands.shape(input));
        let is_residual = self.operands.inputs.len() == 2 && shapes == [Some(self.shape); 2];
        is_residual.then(|| Epilogue { has_addend: true, activation, ..Epilogue::default() })
    }
}
