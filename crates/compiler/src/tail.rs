//! The element-wise work that follows a convolution, or stands alone.

use demitasse_kernels::math::Curve;
use demitasse_kernels::{self as kernels, Epilogue, Residual, parallel_chunks_mut, vectorized};

use crate::execute::{Source, Target};

#[derive(Clone, Default)]
pub(crate) enum Activation {
    #[default]
    None,
    Clamp(f32, f32),
    /// The factor of negative values, for each channel.
    Slopes(Vec<f32>),
    Curve(Curve),
}

/// `activation(x * scale + shift + addend)`, with a scale and a shift for each channel.
#[derive(Clone, Default)]
pub(crate) struct Tail {
    pub scale: Option<Vec<f32>>,
    pub shift: Option<Vec<f32>>,
    pub has_addend: bool,
    pub activation: Activation,
}

impl Tail {
    /// This tail and then `next`, if one tail can do both.
    pub fn then(&self, next: &Self) -> Option<Self> {
        if !matches!(self.activation, Activation::None)
            || (self.has_addend && (next.has_addend || next.scale.is_some()))
        {
            return None;
        }
        let merge = |a: &Option<Vec<f32>>, b: &Option<Vec<f32>>, combine: fn(f32, f32) -> f32| match (a, b) {
            (Some(a), Some(b)) => Some(a.iter().zip(b).map(|(&a, &b)| combine(a, b)).collect()),
            _ => a.clone().or_else(|| b.clone()),
        };
        let scaled_shift = self.shift.as_ref().and_then(|_| merge(&self.shift, &next.scale, |a, b| a * b));
        Some(Self {
            scale: merge(&self.scale, &next.scale, |a, b| a * b),
            shift: merge(&scaled_shift, &next.shift, |a, b| a + b),
            has_addend: self.has_addend || next.has_addend,
            activation: next.activation.clone(),
        })
    }

    /// All but the scale, which a convolution packs into its weights.
    pub fn epilogue<'a>(&'a self, addend: Option<Source<'a>>) -> Epilogue<'a> {
        Epilogue {
            residual: addend.map_or(Residual::None, |Source { data, stride }| Residual::Values { data, stride }),
            activation: match &self.activation {
                Activation::None => kernels::Activation::None,
                &Activation::Clamp(min, max) => kernels::Activation::Clamp { min, max },
                Activation::Slopes(slopes) => kernels::Activation::Slopes(slopes),
                &Activation::Curve(curve) => kernels::Activation::Curve(curve),
            },
            ..Epilogue::with_bias(self.shift.as_deref())
        }
    }

    /// Gives it the scale and the shift that [`Self::apply`] needs.
    pub fn complete(&mut self, channels: usize) {
        self.scale.get_or_insert_with(|| vec![1.0; channels]);
        self.shift.get_or_insert_with(|| vec![0.0; channels]);
    }

    pub fn apply(&self, input: Source<'_>, addend: Option<Source<'_>>, target: Target<'_>) {
        let (scale, shift) = (self.scale.as_deref().unwrap_or_default(), self.shift.as_deref().unwrap_or_default());
        let Target { pixels, offset, channels, stride } = target;
        parallel_chunks_mut(pixels, stride, 2 * channels, |range, pixels| {
            vectorized(
                #[inline(always)]
                || {
                    for (pixel, row) in range.zip(pixels.chunks_exact_mut(stride)) {
                        let y = &mut row[offset..][..channels];
                        let values = input
                            .pixel(pixel)
                            .iter()
                            .zip(scale)
                            .zip(shift)
                            .map(|((x, scale), shift)| x * scale + shift);
                        match addend {
                            None => self.activate(y, values),
                            Some(addend) => {
                                self.activate(y, values.zip(addend.pixel(pixel)).map(|(x, addend)| x + addend))
                            }
                        }
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn activate(&self, y: &mut [f32], values: impl Iterator<Item = f32>) {
        let pairs = y.iter_mut().zip(values);
        match &self.activation {
            Activation::None => pairs.for_each(|(y, x)| *y = x),
            Activation::Curve(curve) => {
                pairs.for_each(|(y, x)| *y = x);
                curve.apply(y);
            }
            &Activation::Clamp(min, max) => pairs.for_each(|(y, x)| *y = demitasse_ops::clamp(x, min, max)),
            Activation::Slopes(slopes) => {
                pairs.zip(slopes).for_each(|((y, x), slope)| *y = if x < 0.0 { x * slope } else { x })
            }
        }
    }
}
