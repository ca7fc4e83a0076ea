//! Runs an epilogue: inside a kernel, or as a step of its own.

use demitasse_kernels::{self as kernels, Residual, parallel_chunks_mut, vectorized};
use demitasse_ops::roles::{Activation, Epilogue};

use super::images::{Pixels, PixelsMut};

fn activation(epilogue: &Epilogue) -> kernels::Activation<'_> {
    match &epilogue.activation {
        Activation::None => kernels::Activation::None,
        &Activation::Clamp { min, max } => kernels::Activation::Clamp { min, max },
        Activation::Slopes(slopes) => kernels::Activation::Slopes(slopes),
        &Activation::Curve(curve) => kernels::Activation::Curve(curve),
    }
}

/// The epilogue as a kernel takes it.
pub(super) fn for_kernel<'a>(epilogue: &'a Epilogue, addend: Option<Pixels<'a>>) -> kernels::Epilogue<'a> {
    kernels::Epilogue {
        scale: epilogue.scale.as_deref(),
        residual: addend.map_or(Residual::None, |Pixels { data, stride }| Residual::Values { data, stride }),
        activation: activation(epilogue),
        ..kernels::Epilogue::with_bias(epilogue.shift.as_deref())
    }
}

/// A complete epilogue as a convolution's prologue, with the `gate` in place of its scale if there is one.
pub(super) fn as_prologue<'a>(epilogue: &'a Epilogue, gate: Option<&'a [f32]>) -> kernels::Prologue<'a> {
    kernels::Prologue {
        scale: gate.or(epilogue.scale.as_deref()).unwrap_or_default(),
        shift: epilogue.shift.as_deref().unwrap_or_default(),
        activation: activation(epilogue),
    }
}

/// Gives an epilogue the scale and the shift that [`apply`] needs.
pub(super) fn complete(epilogue: &mut Epilogue, channels: usize) {
    epilogue.scale.get_or_insert_with(|| vec![1.0; channels]);
    epilogue.shift.get_or_insert_with(|| vec![0.0; channels]);
}

pub(super) fn apply(epilogue: &Epilogue, input: Pixels<'_>, addend: Option<Pixels<'_>>, target: PixelsMut<'_>) {
    let scale = epilogue.scale.as_deref().unwrap_or_default();
    let shift = epilogue.shift.as_deref().unwrap_or_default();
    let PixelsMut { pixels, offset, channels, stride } = target;
    parallel_chunks_mut(pixels, stride, 2 * channels, |range, pixels| {
        vectorized(
            #[inline(always)]
            || {
                for (pixel, row) in range.zip(pixels.chunks_exact_mut(stride)) {
                    let y = &mut row[offset..][..channels];
                    let terms = input.pixel(pixel).iter().zip(scale).zip(shift);
                    let values = terms.map(|((x, scale), shift)| x * scale + shift);
                    match addend {
                        None => activate(&epilogue.activation, y, values),
                        Some(addend) => {
                            let sums = values.zip(addend.pixel(pixel)).map(|(x, addend)| x + addend);
                            activate(&epilogue.activation, y, sums);
                        }
                    }
                }
            },
        );
    });
}

#[inline(always)]
fn activate(activation: &Activation, y: &mut [f32], values: impl Iterator<Item = f32>) {
    let pairs = y.iter_mut().zip(values);
    match activation {
        Activation::None => pairs.for_each(|(y, x)| *y = x),
        Activation::Curve(curve) => {
            pairs.for_each(|(y, x)| *y = x);
            curve.apply(y);
        }
        &Activation::Clamp { min, max } => pairs.for_each(|(y, x)| *y = demitasse_ops::clamp(x, min, max)),
        Activation::Slopes(slopes) => {
            pairs.zip(slopes).for_each(|((y, x), slope)| *y = if x < 0.0 { x * slope } else { x });
        }
    }
}
