//! The epilogue: the scale, bias, residual and activation that are applied to a result while it is in a register.

use std::ops::Range;

use crate::math::Curve;
use crate::matrix::extent;

/// Turns each sum into `activation(alpha * scale * sum + bias + residual)`.
///
/// A column of a matrix product is a channel of a convolution, and a row is a pixel.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue<'a> {
    pub alpha: f32,
    /// The scale and the bias have one value for each column.
    pub scale: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
    pub residual: Residual<'a>,
    pub activation: Activation<'a>,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Residual<'a> {
    #[default]
    None,
    /// Values shaped like the output, with `stride` from one row to the next.
    Values { data: &'a [f32], stride: usize },
    /// `beta` times what the output held before.
    Output { beta: f32 },
}

/// The last step of an epilogue. Every activation passes NaN on.
#[derive(Clone, Copy, Debug, Default)]
pub enum Activation<'a> {
    #[default]
    None,
    Clamp {
        min: f32,
        max: f32,
    },
    /// Scales negative values.
    Leaky(f32),
    /// Scales negative values by a factor for each column.
    Slopes(&'a [f32]),
    Curve(Curve),
}

impl Default for Epilogue<'_> {
    fn default() -> Self {
        Self { alpha: 1.0, scale: None, bias: None, residual: Residual::None, activation: Activation::None }
    }
}

impl<'a> Epilogue<'a> {
    pub fn with_bias(bias: Option<&'a [f32]>) -> Self {
        Self { bias, ..Self::default() }
    }

    #[inline]
    pub(crate) fn check(&self, rows: usize, columns: usize) {
        assert!(self.bias.is_none_or(|bias| bias.len() == columns), "the bias must hold {columns} values");
        assert!(self.scale.is_none_or(|scale| scale.len() == columns), "the scale must hold {columns} values");
        if let Residual::Values { data, stride } = self.residual {
            assert!(data.len() >= extent(rows, columns, stride), "the residual is too short");
        }
        if let Activation::Slopes(slopes) = self.activation {
            assert_eq!(slopes.len(), columns, "there must be a slope for each column");
        }
    }

    /// Applies the epilogue to one sum, for paths that do not go through a tile.
    #[inline(always)]
    pub(crate) fn store(&self, sum: f32, row: usize, column: usize, output: &mut f32) {
        let factor = self.alpha * self.scale.map_or(1.0, |scale| scale[column]);
        let value = factor * sum + self.bias.map_or(0.0, |bias| bias[column]);
        let value = match self.residual {
            Residual::None => value,
            Residual::Values { data, stride } => value + data[row * stride + column],
            Residual::Output { beta } => value + beta * *output,
        };
        *output = self.activation.apply(value, column);
    }
}

impl Activation<'_> {
    pub const RELU: Self = Self::Clamp { min: 0.0, max: f32::INFINITY };

    #[inline(always)]
    pub(crate) fn apply(self, value: f32, column: usize) -> f32 {
        match self {
            Self::Clamp { min, max } => {
                let raised = if min > value { min } else { value };
                if max < raised { max } else { raised }
            }
            Self::Leaky(slope) if value < 0.0 => slope * value,
            Self::Slopes(slopes) if value < 0.0 => slopes[column] * value,
            Self::Curve(curve) => {
                let mut values = [value];
                curve.apply(&mut values);
                values[0]
            }
            _ => value,
        }
    }

    #[inline]
    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        match self {
            Self::Slopes(slopes) => Self::Slopes(&slopes[columns]),
            other => other,
        }
    }
}
