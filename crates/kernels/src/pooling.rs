//! Maximum and average pooling, and their gradients.

use crate::blocks::Workload;
use crate::epilogue::Epilogue;
use crate::images::{Images, Layout, Order};
use crate::math;
use crate::parallel::parallel_chunks_mut;
use crate::product::ROW_BLOCK;
use crate::scratch::Scratch;
use crate::simd::vectorized;
use crate::taps::{CHANNEL_GRAIN, Combine, slide};
use crate::transpose::transpose;
use crate::window::Window;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Gives NaN for a window that holds one. As in Caffe2, a window that holds only padding gives `f32::MIN`.
    Max,
    /// Divides by the size of the whole window if `count_padding`, and else by the part inside the image.
    Average { count_padding: bool },
}

/// Pools each channel. The two layouts may differ.
pub fn pool(kind: Pooling, window: &Window, input: Images<&[f32]>, output: Images<&mut [f32]>) {
    let pixels = window.input_pixels();
    let channels = output.channels;
    input.check(output.batch, channels, pixels);
    if window.is_global() && input.layout == Layout::Planar && output.layout == Layout::Planar {
        return parallel_chunks_mut(&mut output.data[..output.batch * channels], 1, pixels, |planes, results| {
            for (result, plane) in results.iter_mut().zip(input.data[planes.start * pixels..].chunks(pixels)) {
                *result = match kind {
                    Pooling::Max => math::max(plane),
                    Pooling::Average { .. } => math::sum(plane) / pixels as f32,
                };
            }
        });
    }

    let (combine, alpha): (fn() -> Combine, f32) = match kind {
        Pooling::Max => (|| Combine::Max, 1.0),
        Pooling::Average { count_padding: false } => (|| Combine::Mean, 1.0),
        Pooling::Average { count_padding: true } => (|| Combine::Sum, 1.0 / window.taps() as f32),
    };
    let workload = Workload {
        size: window.axes.map(|axis| axis.output),
        inputs_per_pixel: channels * pixels.div_ceil(window.output_pixels().max(1)),
        cost_per_value: window.taps(),
        weights: 0,
        groups: 1,
        channel_grain: CHANNEL_GRAIN,
    };
    workload.run(output, &Epilogue { alpha, ..Epilogue::default() }, &|block, channels, target| {
        let spans = std::array::from_fn(|axis| window.axes[axis].span(block.ranges[axis].clone()));
        // SAFETY: there are no weights, and the target is that of the block which the spans were made from.
        unsafe { slide(input.image(block.image, pixels).part(0..pixels, channels), &spans, combine(), &target) };
    });
}

/// The gradient of [`pool`] on dense tensors. Each input that equals a maximum gets all of that output's gradient.
#[expect(clippy::too_many_arguments)]
pub fn pool_backward(
    kind: Pooling,
    window: &Window,
    order: Order,
    channels: usize,
    input: &[f32],
    output: &[f32],
    output_gradient: &[f32],
    input_gradient: &mut [f32],
) {
    assert!(input.len() == input_gradient.len() && output.len() == output_gradient.len());
    let pixels = window.input_pixels();
    let results = window.output_pixels();
    if order == Order::ChannelsFirst && kind != Pooling::Max && window.is_global() {
        return parallel_chunks_mut(input_gradient, pixels, pixels, |planes, input_gradient| {
            for (plane, gradient) in input_gradient.chunks_mut(pixels).zip(&output_gradient[planes]) {
                plane.fill(gradient / pixels as f32);
            }
        });
    }
    // The rows that threads share are planes, or whole images if the channels come last.
    let planes_at_once = (ROW_BLOCK / pixels.max(1)).clamp(8, 64) / 8 * 8;
    let (row, rows_at_once) = if order == Order::ChannelsFirst { (1, planes_at_once) } else { (channels, 1) };
    let cost = (row * results).saturating_mul(window.taps());
    parallel_chunks_mut(input_gradient, row * pixels, cost, |rows, input_gradient| {
        for (first, sums) in rows.step_by(rows_at_once).zip(input_gradient.chunks_mut(rows_at_once * row * pixels)) {
            let first = first * row;
            let count = sums.len() / pixels;
            let parts = [(input, pixels), (output, results), (output_gradient, results)];
            let parts = parts.map(|(all, size)| &all[first * size..][..count * size]);
            let scatter_into = |parts: [&[f32]; 3], sums: &mut [f32]| {
                vectorized(
                    #[inline(always)]
                    || scatter(kind, window, count, parts, sums),
                )
            };
            if order == Order::ChannelsLast {
                scatter_into(parts, sums);
                continue;
            }
            // Some planes become the channels of one image, which fill vectors where the pixels of a plane cannot.
            let [x, y, dy] = parts.map(|planes| {
                let mut channels_last = Scratch::new(planes.len());
                transpose(planes, &mut channels_last, count, planes.len() / count);
                channels_last
            });
            let mut channels_last = Scratch::new(sums.len());
            scatter_into([&x, &y, &dy], &mut channels_last);
            transpose(&channels_last, sums, pixels, count);
        }
    });
}

#[inline(always)]
fn scatter(
    kind: Pooling,
    window: &Window,
    channels: usize,
    [input, output, output_gradient]: [&[f32]; 3],
    input_gradient: &mut [f32],
) {
    input_gradient.fill(0.0);
    let [depth, height, width] = &window.axes;
    let mut outputs = output.chunks_exact(channels).zip(output_gradient.chunks_exact(channels));
    for planes in (0..depth.output).map(|z| depth.inputs(z)) {
        for lines in (0..height.output).map(|y| height.inputs(y)) {
            for (positions, (maxima, gradients)) in (0..width.output).map(|x| width.inputs(x)).zip(&mut outputs) {
                let padding_counts = kind == Pooling::Average { count_padding: true };
                let taps = if padding_counts { window.taps() } else { planes.len() * lines.len() * positions.len() };
                let share = 1.0 / taps as f32;
                for z in planes.clone() {
                    for y in lines.clone() {
                        for x in positions.clone() {
                            let pixel = ((z * height.input + y) * width.input + x) * channels;
                            let sums = input_gradient[pixel..][..channels].iter_mut().zip(gradients);
                            if kind == Pooling::Max {
                                for ((sum, &gradient), (value, most)) in sums.zip(input[pixel..].iter().zip(maxima)) {
                                    *sum += if value == most { gradient } else { 0.0 };
                                }
                            } else {
                                sums.for_each(|(sum, gradient)| *sum += share * gradient);
                            }
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Batch, assert_close, check, connections};

    const KINDS: [Pooling; 3] =
        [Pooling::Max, Pooling::Average { count_padding: false }, Pooling::Average { count_padding: true }];

    #[test]
    fn both_directions_match_plain_loops() {
        check(150, |random| {
            let window = if random.size(0..=5) == 0 { Window::global(random.size(1..=60)) } else { random.window() };
            let kind = random.pick(&KINDS);
            let batch = random.size(0..=2);
            let channels = random.pick(&[1, 3, 8, 21, 70]);
            let order = random.pick(&[Order::ChannelsFirst, Order::ChannelsLast]);
            let dense = random.pick(&[None, Some(order)]);
            let mut images = |pixels| Batch::new(random, batch, channels, pixels, dense);
            let mut input = images(window.input_pixels());
            let mut input_gradient = images(window.input_pixels());
            let mut output = images(window.output_pixels());
            let output_gradient = images(window.output_pixels());
            match random.size(0..=3) {
                0 => random.spoil(&mut input.data),
                1 => input.data.iter_mut().filter(|x| **x < 0.9).for_each(|x| *x = f32::NEG_INFINITY),
                _ => {}
            }

            let (mut expected, mut expected_gradient) = (output.clone(), input_gradient.clone());
            expected_gradient.data.fill(0.0);
            for (pixel, taps) in connections(&window).iter().enumerate() {
                for (image, channel) in (0..batch * channels).map(|index| (index / channels, index % channels)) {
                    let values = taps.iter().map(|&(_, source)| input[(image, source, channel)]);
                    let count = if kind == KINDS[2] { window.taps() } else { taps.len() } as f32;
                    let pooled = match kind {
                        Pooling::Max if values.clone().any(f32::is_nan) => f32::NAN,
                        Pooling::Max => values.reduce(f32::max).unwrap_or(f32::MIN),
                        Pooling::Average { .. } => values.sum::<f32>() / count,
                    };
                    expected[(image, pixel, channel)] = pooled;
                    for &(_, source) in taps {
                        let is_largest = f32::from(input[(image, source, channel)] == pooled);
                        let share = if kind == Pooling::Max { is_largest } else { 1.0 / count };
                        expected_gradient[(image, source, channel)] += share * output_gradient[(image, pixel, channel)];
                    }
                }
            }
            pool(kind, &window, input.images(), output.images_mut());
            assert_close(&output.data, &expected.data);
            if dense.is_some() {
                let x = &input.data;
                let y = &output.data;
                let dy = &output_gradient.data;
                pool_backward(kind, &window, order, channels, x, y, dy, &mut input_gradient.data);
                assert_close(&input_gradient.data, &expected_gradient.data);
            }
        });
    }
}
