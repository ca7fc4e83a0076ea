//! The gradient of a convolution by its weights.
//!
//! It is the same product with the roles exchanged: a row is a tap and an input channel, the depth runs over the
//! pixels of a block, and the panels hold the output's gradient.

use std::ops::Range;

use super::winograd_gradient::winograd_weight_gradient;
use super::{Algorithm, Filter, flatten};
use crate::blocks::{Block, Blocks, Workload};
use crate::epilogue::{Epilogue, Residual};
use crate::images::Images;
use crate::math::{axpy, sum};
use crate::matrix::Matrix;
use crate::parallel::{SharedSlice, parallel_chunks_mut, parallel_for, share, task_count, threads};
use crate::product::{Packing, Runs};
use crate::scratch::Scratch;
use crate::staging::View;
use crate::taps::{CHANNEL_GRAIN, Combine, Taps};
use crate::tile::{Grid, Target};
use crate::transpose::transpose;
use crate::weights::Precision;
use crate::window::{Span, Window};

/// Weights beyond this many values are cut between the threads, so that each need not sum into a copy of them all.
const LARGE_WEIGHTS: usize = 128 * 1024;

/// Overwrites `weight_gradient`, which is laid out like the weights.
pub fn conv_weight_gradient(
    filter: Filter,
    window: &Window,
    input: Images<&[f32]>,
    output_gradient: Images<&[f32]>,
    weight_gradient: &mut [f32],
) {
    // Winograd's method shares the images between the threads, so it needs one for each.
    let algorithm = if input.batch < threads() {
        Algorithm::Direct
    } else {
        filter.algorithm(window, input.batch / threads(), false, Precision::Float32)
    };
    by_algorithm((filter, algorithm), window, input, output_gradient, weight_gradient);
}

pub(super) fn by_algorithm(
    (filter, algorithm): (Filter, Algorithm),
    window: &Window,
    mut input: Images<&[f32]>,
    mut output_gradient: Images<&[f32]>,
    weight_gradient: &mut [f32],
) {
    let length = weight_gradient.len();
    filter.check(window.taps(), length);
    input.check(output_gradient.batch, filter.inputs, window.input_pixels());
    output_gradient.check(input.batch, filter.outputs, window.output_pixels());
    if length == 0 || input.batch == 0 || window.output_pixels() == 0 {
        return weight_gradient.fill(0.0);
    }

    if let Algorithm::Winograd(side) = algorithm {
        let mut transposed = Scratch::new(length);
        winograd_weight_gradient((filter, side), window, input, output_gradient, &mut transposed);
        // The transforms spread a NaN or an infinity to taps that never read it, so the direct method starts again.
        if sum(&transposed).is_finite() {
            return transpose(&transposed, weight_gradient, length / filter.outputs, filter.outputs);
        }
    }

    let window = &flatten(window, &mut input, &mut output_gradient);
    let packing = Packing::current();
    let depthwise = filter.is_depthwise();
    let workload = Workload {
        size: window.axes.map(|axis| axis.output),
        inputs_per_pixel: filter.inputs * window.input_pixels().div_ceil(window.output_pixels()).min(window.taps()),
        cost_per_value: length / filter.outputs / if depthwise { 1 } else { 4 } + 1,
        weights: length,
        groups: if depthwise { 1 } else { filter.groups },
        channel_grain: if depthwise { CHANNEL_GRAIN } else { packing.width },
    };
    let values = input.batch * window.output_pixels() * filter.outputs;
    let threads = threads().min(task_count(values.saturating_mul(workload.cost_per_value)));
    let blocks = Blocks::new(input.batch, workload.size, workload.inputs_per_pixel + filter.outputs, threads, threads);
    let by_channel = length > LARGE_WEIGHTS || blocks.count() < threads;
    let channel_parts = if by_channel { threads.min(workload.channel_units(filter.outputs)) } else { 1 };
    let pixel_parts = (threads / channel_parts).min(blocks.count());

    // Each part of the pixels sums into its own transposed copy, which makes the result independent of timing.
    let mut sums = Scratch::filled(pixel_parts * length, 0.0);
    let shared = SharedSlice::new(&mut sums);
    parallel_for(pixel_parts * channel_parts, |task| {
        let part = task % pixel_parts;
        let channels = workload.channel_share(filter.outputs, channel_parts, task / pixel_parts);
        let sums = Sums { filter, window, packing, start: shared.at(part * length) };
        for block in share(blocks.count(), pixel_parts, part).map(|index| blocks.get(index)) {
            let image = input.image(block.image, window.input_pixels());
            let gradient = output_gradient.image(block.image, window.output_pixels());
            let gradient = gradient.part(block.pixels.clone(), 0..filter.outputs);
            // SAFETY: these channels of this copy belong to this task.
            unsafe {
                if depthwise {
                    sums.add_depthwise(&block, image, gradient, channels.clone());
                } else {
                    sums.add_direct(&block, image, gradient, channels.clone());
                }
            }
        }
    });
    let (total, others) = sums.split_at_mut(length);
    parallel_chunks_mut(total, 1, pixel_parts - 1, |range, total| {
        others.chunks(length).for_each(|other| axpy(1.0, &other[range.clone()], total));
    });
    transpose(total, weight_gradient, length / filter.outputs, filter.outputs);
}

/// The transposed weights, with a column for each output channel.
struct Sums<'a> {
    filter: Filter,
    window: &'a Window,
    packing: Packing,
    start: *mut f32,
}

impl Sums<'_> {
    fn spans(&self, block: &Block) -> [Span; 3] {
        std::array::from_fn(|axis| self.window.axes[axis].span(block.ranges[axis].clone()))
    }

    /// Adds to `lines` x `width` rows, which start at row `first` and lie `steps` apart.
    fn target(&self, first: usize, steps: [usize; 2], [lines, width]: [usize; 2], columns: Range<usize>) -> Target<'_> {
        let [line_step, step] = steps.map(|rows| rows * self.filter.outputs);
        let output = Grid { start: self.start, line_step, step }.shifted(first * self.filter.outputs + columns.start);
        let accumulate = Epilogue { residual: Residual::Output { beta: 1.0 }, ..Epilogue::default() };
        Target { lines, ..Target::new(output, 0..width, columns, &accumulate) }
    }

    /// # Safety
    /// No other thread may use these channels of the sums. `gradient` must have a row for each pixel of the block.
    unsafe fn add_direct(&self, block: &Block, image: Matrix, gradient: Matrix, channels: Range<usize>) {
        let sources = self.filter.inputs / self.filter.groups;
        let results = self.filter.outputs / self.filter.groups;
        let spans = self.spans(block);
        let groups = channels.start / results..channels.end.div_ceil(results);
        let view = View::padded(image.part(0..image.rows, groups.start * sources..groups.end * sources), &spans);
        let mut offsets = Scratch::new(spans[1].outputs);
        offsets.iter_mut().enumerate().for_each(|(line, offset)| *offset = line * view.output_steps[1]);
        let runs = Runs { offsets: &offsets, length: spans[2].outputs, step: view.output_steps[2] };
        let (tap_step, input_step) = self.filter.steps(self.window.taps());

        for group in groups.clone() {
            let own = channels.start.max(group * results)..channels.end.min((group + 1) * results);
            let mut panels = Scratch::new(gradient.rows * self.packing.padded(own.len()));
            self.packing.pack(gradient.part(0..gradient.rows, own.clone()), &mut panels);
            for line in 0..spans[0].taps * spans[1].taps {
                let offset = line / spans[1].taps * view.tap_steps[0] + line % spans[1].taps * view.tap_steps[1];
                let input = Grid { line_step: view.tap_steps[2], step: 1, ..view.grid() };
                let input = input.shifted(offset + (group - groups.start) * sources);
                let first = line * spans[2].taps * tap_step;
                let target = self.target(first, [tap_step, input_step], [spans[2].taps, sources], own.clone());
                // SAFETY: a padded view holds every tap of every output, and the caller vouches for the sums.
                unsafe { self.packing.multiply(input, runs, &*panels, &target) };
            }
        }
    }

    /// # Safety
    /// As for [`Self::add_direct`].
    unsafe fn add_depthwise(&self, block: &Block, image: Matrix, gradient: Matrix, channels: Range<usize>) {
        let spans = self.spans(block);
        let view = View::padded(image.part(0..image.rows, channels.clone()), &spans);
        let mut factors = Scratch::new(gradient.rows * channels.len());
        gradient.part(0..gradient.rows, channels.clone()).copy_to(&mut factors, channels.len());
        let [depth, height, width] = spans.map(|span| span.taps);
        for z in 0..depth {
            let steps = [0, spans[2].outputs * channels.len(), channels.len()];
            let combine = Combine::Weighted { weights: factors.as_ptr(), steps };
            let pixels = Taps { counts: spans.map(|span| span.outputs), steps: view.output_steps, combine };
            let input = Grid { line_step: view.tap_steps[1], step: view.tap_steps[2], ..view.grid() };
            let target = self.target(z * height * width, [width, 1], [height, width], channels.clone());
            // SAFETY: a padded view holds every tap of every output, and the caller vouches for the sums.
            unsafe { pixels.run(input.shifted(z * view.tap_steps[0]), &target) };
        }
    }
}
