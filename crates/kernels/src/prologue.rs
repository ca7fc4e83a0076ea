//! The prologue: the scale, shift and activation that are applied to a convolution's input on its way into the cache.

use crate::epilogue::Activation;
use crate::matrix::{Matrix, extent};
use crate::simd::{Simd, dispatch};

/// Turns each value into `activation(x * scale + shift)`. Padding stays zero.
#[derive(Clone, Copy, Debug)]
pub struct Prologue<'a> {
    /// One value for each channel, or one for each channel of each image.
    pub scale: &'a [f32],
    /// One value for each channel.
    pub shift: &'a [f32],
    pub activation: Activation<'a>,
}

impl Prologue<'_> {
    pub(crate) fn varies_by_image(&self) -> bool {
        self.scale.len() > self.shift.len()
    }

    pub(crate) fn of_image(self, image: usize) -> Self {
        let channels = self.shift.len();
        if self.varies_by_image() { Self { scale: &self.scale[image * channels..][..channels], ..self } } else { self }
    }

    /// Writes the result for each row of `pixels`, one after the other.
    pub(crate) fn copy(&self, pixels: Matrix, target: &mut [f32]) {
        assert!(
            pixels.columns == self.shift.len() && target.len() >= extent(pixels.rows, pixels.columns, pixels.columns)
        );
        if pixels.column_major {
            pixels.copy_to(target, pixels.columns);
            return self.apply(&mut target[..pixels.rows * pixels.columns]);
        }
        // SAFETY: a matrix lies within its slice, and the target was checked.
        unsafe { self.map(pixels.data.as_ptr(), pixels.stride, target.as_mut_ptr(), pixels.rows) }
    }

    /// Changes whole pixels in place.
    pub(crate) fn apply(&self, pixels: &mut [f32]) {
        let channels = self.shift.len();
        let start = pixels.as_mut_ptr();
        // SAFETY: the slice holds that many pixels.
        unsafe { self.map(start, channels, start, pixels.len() / channels.max(1)) }
    }

    /// # Safety
    /// The source must hold `rows` pixels that lie `stride` apart, and the target as many that follow one another.
    unsafe fn map(&self, source: *const f32, stride: usize, target: *mut f32, rows: usize) {
        let channels = self.shift.len();
        assert_eq!(self.scale.len(), channels);
        // SAFETY: this is the caller's promise.
        unsafe {
            dispatch!(|simd| self.map_with(simd, source, stride, target, rows));
            if let Activation::Curve(curve) = self.activation {
                curve.apply(std::slice::from_raw_parts_mut(target, rows * channels));
            }
        }
    }

    #[inline(always)]
    unsafe fn map_with<S: Simd>(&self, simd: S, source: *const f32, stride: usize, target: *mut f32, rows: usize) {
        let channels = self.shift.len();
        macro_rules! map {
            (|$x:ident, $channel:ident| $result:expr) => {
                for row in 0..rows {
                    for $channel in (0..channels).step_by(S::LANES) {
                        let rest = channels - $channel;
                        // SAFETY: no access goes beyond the channels of a pixel.
                        unsafe {
                            let scale = simd.load_up_to(self.scale.as_ptr().add($channel), rest);
                            let shift = simd.load_up_to(self.shift.as_ptr().add($channel), rest);
                            let $x =
                                simd.mul_add(simd.load_up_to(source.add(row * stride + $channel), rest), scale, shift);
                            simd.store_up_to(target.add(row * channels + $channel), $result, rest);
                        }
                    }
                }
            };
        }
        match self.activation {
            Activation::None | Activation::Curve(_) => map!(|x, channel| x),
            Activation::Clamp { min, max } => {
                map!(|x, channel| simd.min(simd.splat(max), simd.max(simd.splat(min), x)))
            }
            Activation::Leaky(slope) => {
                map!(|x, channel| simd.select_less(x, simd.zero(), simd.mul(x, simd.splat(slope)), x))
            }
            Activation::Slopes(slopes) => {
                map!(|x, channel| simd.select_less(x, simd.zero(), simd.mul(x, simd.read(&slopes[channel..])), x))
            }
        }
    }
}
