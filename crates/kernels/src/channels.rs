//! Sums and affine maps for each channel of a dense batch: the parts that the normalisations are made of.

use std::ops::Range;

use crate::epilogue::Activation;
use crate::images::Order;
use crate::math::{self, centered_dot};
use crate::parallel::{parallel_chunks_mut, parallel_zip_mut, share, task_count};
use crate::scratch::Scratch;
use crate::simd::{Simd, dispatch, vectorized};
use crate::tile::each;

/// The number of pixels that are summed in single precision before the sum moves into a double.
const PIXELS_PER_SUM: usize = 64;

/// A batch as `[images, channels, plane]`. With the channels last, each pixel is an image whose planes hold one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Channels {
    images: usize,
    channels: usize,
    plane: usize,
}

impl Channels {
    pub fn new(batch: usize, channels: usize, pixels: usize, order: Order) -> Self {
        match order {
            Order::ChannelsFirst => Self { images: batch, channels, plane: pixels },
            Order::ChannelsLast => Self { images: batch * pixels, channels, plane: 1 },
        }
    }

    pub fn count(self) -> usize {
        self.channels
    }

    pub fn values_per_channel(self) -> usize {
        self.images * self.plane
    }

    fn check(self, batches: &[usize], per_channel: &[usize]) {
        let length = self.values_per_channel() * self.channels;
        assert!(batches.iter().all(|&found| found == length), "the batch must hold {length} values");
        assert!(per_channel.iter().all(|&found| found == self.channels), "each channel needs one value");
    }

    /// `output = activation(input * scale + shift)`, in place if there is no `input`.
    pub fn affine(
        self,
        input: Option<&[f32]>,
        scale: &[f32],
        shift: &[f32],
        activation: Activation,
        output: &mut [f32],
    ) {
        match activation {
            Activation::None => self.map([input], [scale, shift], output, Clamped(f32::NEG_INFINITY, f32::INFINITY)),
            Activation::Clamp { min, max } => self.map([input], [scale, shift], output, Clamped(min, max)),
            Activation::Leaky(slope) => {
                self.map([input], [scale, shift, &Scratch::filled(self.channels, slope)], output, Leaky);
            }
            Activation::Slopes(slopes) => self.map([input], [scale, shift, slopes], output, Leaky),
            Activation::Curve(curve) => {
                self.affine(input, scale, shift, Activation::None, output);
                parallel_chunks_mut(output, 1, 4, |_, values| curve.apply(values));
            }
        }
    }

    /// `output = a * a_scale + (b - b_center) * b_scale + shift`, which is the gradient of a normalisation.
    /// Without `a`, the output is updated in place.
    pub fn blend(
        self,
        a: Option<&[f32]>,
        b: &[f32],
        [a_scale, b_center, b_scale, shift]: [&[f32]; 4],
        output: &mut [f32],
    ) {
        self.map([a, Some(b)], [a_scale, b_center, b_scale, shift], output, Blend);
    }

    /// Computes each output from the inputs at its position and the factors of its channel. The output stands in for
    /// an input that is missing.
    fn map<const INPUTS: usize, const FACTORS: usize>(
        self,
        inputs: [Option<&[f32]>; INPUTS],
        factors: [&[f32]; FACTORS],
        output: &mut [f32],
        formula: impl Formula<INPUTS, FACTORS>,
    ) {
        self.check(&inputs.map(|input| input.map_or(output.len(), <[f32]>::len)), &factors.map(<[f32]>::len));
        self.check(&[output.len()], &[]);
        let length = if self.plane == 1 { self.channels } else { self.plane };
        parallel_chunks_mut(output, length, length, |rows, output| {
            let output = output.as_mut_ptr();
            let inputs =
                inputs.map(|input| input.map_or(output.cast_const(), |all| all[rows.start * length..].as_ptr()));
            // SAFETY: all batches hold these rows, and all factors every channel, as checked above.
            unsafe { dispatch!(|simd| self.map_rows(simd, rows, inputs, factors, output, formula)) }
        });
    }

    /// # Safety
    /// The pointers must point to the first of `rows`, which are pixels or planes, and the factors hold each channel.
    #[inline(always)]
    unsafe fn map_rows<S: Simd, const INPUTS: usize, const FACTORS: usize>(
        self,
        simd: S,
        rows: Range<usize>,
        inputs: [*const f32; INPUTS],
        factors: [&[f32]; FACTORS],
        output: *mut f32,
        formula: impl Formula<INPUTS, FACTORS>,
    ) {
        let length = if self.plane == 1 { self.channels } else { self.plane };
        let mut values = [simd.zero(); INPUTS];
        let mut own = [simd.zero(); FACTORS];
        for (index, row) in rows.enumerate() {
            if self.plane != 1 {
                each!(f in FACTORS, own[f] = simd.splat(factors[f][row % self.channels]));
            }
            let mut column = 0;
            while column < length {
                let at = index * length + column;
                let rest = length - column;
                // SAFETY: no access goes beyond the row.
                unsafe {
                    if self.plane == 1 {
                        each!(f in FACTORS, own[f] = simd.load_up_to(factors[f].as_ptr().add(column), rest));
                    }
                    each!(i in INPUTS, values[i] = simd.load_up_to(inputs[i].add(at), rest));
                    simd.store_up_to(output.add(at), formula.apply(simd, values, own), rest);
                }
                column += S::LANES;
            }
        }
    }

    /// The sum of each channel.
    pub fn sums(self, input: &[f32], sums: &mut [f32]) {
        self.check(&[input.len()], &[sums.len()]);
        if self.plane == 1 {
            return self
                .sum_pixels(sums, |range, sums| sums.iter_mut().zip(&input[range]).for_each(|(sum, x)| *sum += x));
        }
        parallel_chunks_mut(sums, 1, self.values_per_channel(), |channels, sums| {
            for (channel, sum) in channels.zip(sums) {
                *sum = self.sum_planes(channel, |plane| math::sum(&input[plane]));
            }
        });
    }

    /// The mean of each channel and its biased variance. A batch without values gives zeros.
    pub fn moments(self, input: &[f32], mean: &mut [f32], variance: &mut [f32]) {
        self.check(&[input.len()], &[mean.len(), variance.len()]);
        let count = self.values_per_channel().max(1) as f32;
        if self.plane == 1 {
            self.sums(input, mean);
            mean.iter_mut().for_each(|mean| *mean /= count);
            self.sum_pixels(variance, |range, sums| {
                for ((sum, x), mean) in sums.iter_mut().zip(&input[range]).zip(&*mean) {
                    *sum += (x - mean) * (x - mean);
                }
            });
            return variance.iter_mut().for_each(|variance| *variance /= count);
        }
        // The second pass over a channel finds it in the cache.
        parallel_zip_mut(
            self.channels,
            2 * self.values_per_channel(),
            (mean, variance),
            |channels, (mean, variance)| {
                for (channel, (mean, variance)) in channels.zip(mean.iter_mut().zip(variance)) {
                    *mean = self.sum_planes(channel, |plane| math::sum(&input[plane])) / count;
                    let squares =
                        |plane: Range<usize>| centered_dot(&input[plane.clone()], *mean, &input[plane], *mean);
                    *variance = self.sum_planes(channel, squares) / count;
                }
            },
        );
    }

    /// For each channel, the sum of `gradient` and that of `gradient * (input - center)`.
    pub fn gradient_sums(
        self,
        gradient: &[f32],
        input: &[f32],
        center: &[f32],
        sums: &mut [f32],
        products: &mut [f32],
    ) {
        self.check(&[gradient.len(), input.len()], &[center.len(), sums.len(), products.len()]);
        if self.plane == 1 {
            self.sums(gradient, sums);
            return self.sum_pixels(products, |range, sums| {
                let values = gradient[range.clone()].iter().zip(&input[range]).zip(center);
                sums.iter_mut().zip(values).for_each(|(sum, ((gradient, x), center))| *sum += gradient * (x - center));
            });
        }
        parallel_zip_mut(
            self.channels,
            2 * self.values_per_channel(),
            (sums, products),
            |channels, (sums, products)| {
                for (channel, (sum, product)) in channels.zip(sums.iter_mut().zip(products)) {
                    let dot = |plane: Range<usize>| {
                        centered_dot(&gradient[plane.clone()], 0.0, &input[plane], center[channel])
                    };
                    *product = self.sum_planes(channel, dot);
                    *sum = self.sum_planes(channel, |plane| math::sum(&gradient[plane]));
                }
            },
        );
    }

    fn sum_planes(self, channel: usize, term: impl Fn(Range<usize>) -> f32) -> f32 {
        let starts = (0..self.images).map(|image| (image * self.channels + channel) * self.plane);
        starts.fold(0.0, |sum, start| sum + f64::from(term(start..start + self.plane))) as f32
    }

    /// Calls `add` with the positions of each pixel's channels. The pixels are cut into fixed parts, so that the
    /// result does not depend on which thread takes which.
    fn sum_pixels(self, sums: &mut [f32], add: impl Fn(Range<usize>, &mut [f32]) + Sync) {
        let channels = self.channels;
        let parts = task_count(self.images * self.channels);
        let mut totals = Scratch::filled(parts * channels, 0.0_f64);
        parallel_chunks_mut(&mut totals, channels, self.images * channels / parts, |range, totals| {
            let mut partial = Scratch::new(channels);
            let partial = &mut partial[..];
            for (part, totals) in range.zip(totals.chunks_exact_mut(channels)) {
                let pixels = share(self.images, parts, part);
                vectorized(
                    #[inline(always)]
                    || {
                        for first in pixels.clone().step_by(PIXELS_PER_SUM) {
                            partial.fill(0.0);
                            for pixel in first..pixels.end.min(first + PIXELS_PER_SUM) {
                                add(pixel * channels..(pixel + 1) * channels, partial);
                            }
                            totals.iter_mut().zip(&*partial).for_each(|(total, &sum)| *total += f64::from(sum));
                        }
                    },
                );
            }
        });
        for (channel, sum) in sums.iter_mut().enumerate() {
            *sum = totals[channel..].iter().step_by(channels).sum::<f64>() as f32;
        }
    }
}

trait Formula<const INPUTS: usize, const FACTORS: usize>: Copy + Sync {
    fn apply<S: Simd>(self, simd: S, inputs: [S::Vector; INPUTS], factors: [S::Vector; FACTORS]) -> S::Vector;
}

#[derive(Clone, Copy)]
struct Clamped(f32, f32);

impl Formula<1, 2> for Clamped {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, [x]: [S::Vector; 1], [scale, shift]: [S::Vector; 2]) -> S::Vector {
        simd.min(simd.splat(self.1), simd.max(simd.splat(self.0), simd.mul_add(x, scale, shift)))
    }
}

#[derive(Clone, Copy)]
struct Leaky;

impl Formula<1, 3> for Leaky {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, [x]: [S::Vector; 1], [scale, shift, slope]: [S::Vector; 3]) -> S::Vector {
        let y = simd.mul_add(x, scale, shift);
        simd.select_less(y, simd.zero(), simd.mul(y, slope), y)
    }
}

#[derive(Clone, Copy)]
struct Blend;

impl Formula<2, 4> for Blend {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, [a, b]: [S::Vector; 2], factors: [S::Vector; 4]) -> S::Vector {
        let [a_scale, b_center, b_scale, shift] = factors;
        simd.mul_add(a, a_scale, simd.mul_add(simd.sub(b, b_center), b_scale, shift))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Random, assert_close, check};

    /// A shape, two batches, and the channel of each position.
    fn case(random: &mut Random) -> (Channels, [Vec<f32>; 2], Vec<usize>) {
        let batch = random.size(0..=3);
        let count = random.pick(&[1, 3, 16, 37]);
        let pixels = random.pick(&[0, 1, 7, 49, 700]);
        let order = random.pick(&[Order::ChannelsFirst, Order::ChannelsLast]);
        let channel = |index| if order == Order::ChannelsFirst { index / pixels % count } else { index % count };
        let length = batch * count * pixels;
        let values = [random.values(length), random.values(length)];
        (Channels::new(batch, count, pixels, order), values, (0..length).map(channel).collect())
    }

    #[test]
    fn maps_match_plain_loops() {
        check(60, |random| {
            let (shape, [a, b], channels) = case(random);
            let [p, q, r, s] = [(); 4].map(|()| random.values(shape.count()));
            let (activation, slope): (_, &dyn Fn(usize) -> f32) = match random.size(0..=3) {
                0 => (Activation::None, &|_| 1.0),
                1 => (Activation::RELU, &|_| 0.0),
                2 => (Activation::Leaky(0.5), &|_| 0.5),
                _ => (Activation::Slopes(&r), &|c| r[c]),
            };
            let plain = |value: &dyn Fn(usize, usize) -> f32| -> Vec<f32> {
                channels.iter().enumerate().map(|(index, &channel)| value(index, channel)).collect()
            };
            for (input, before) in [(Some(&a[..]), &b), (None, &a)] {
                let mut output = before.clone();
                shape.affine(input, &p, &q, activation, &mut output);
                let linear = plain(&|i, c| a[i] * p[c] + q[c]);
                assert_close(&output, &plain(&|i, c| linear[i].max(0.0) + slope(c) * linear[i].min(0.0)));
                output.clone_from(before);
                shape.blend(input, &b, [&p, &q, &r, &s], &mut output);
                assert_close(&output, &plain(&|i, c| a[i] * p[c] + (b[i] - q[c]) * r[c] + s[c]));
            }
        });
    }

    #[test]
    fn sums_match_plain_loops_far_from_zero() {
        check(60, |random| {
            let (shape, [a, b], channels) = case(random);
            let a: Vec<f32> = a.iter().map(|a| a + 100.0).collect();
            let plain = |term: &dyn Fn(usize, usize) -> f32, count: usize| -> Vec<f32> {
                let mut sums = vec![0.0; shape.count()];
                channels.iter().enumerate().for_each(|(index, &c)| sums[c] += f64::from(term(index, c)));
                sums.iter().map(|sum| (sum / count.max(1) as f64) as f32).collect()
            };
            let [mut mean, mut variance, mut sums, mut products] = [(); 4].map(|()| random.values(shape.count()));
            shape.moments(&a, &mut mean, &mut variance);
            shape.gradient_sums(&b, &a, &mean, &mut sums, &mut products);
            assert_close(&mean, &plain(&|i, _| a[i], shape.values_per_channel()));
            assert_close(&variance, &plain(&|i, c| (a[i] - mean[c]).powi(2), shape.values_per_channel()));
            assert_close(&sums, &plain(&|i, _| b[i], 1));
            assert_close(&products, &plain(&|i, c| b[i] * (a[i] - mean[c]), 1));
        });
    }
}
