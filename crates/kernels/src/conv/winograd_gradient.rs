//! The gradient of a 3 x 3 convolution by its weights, by Winograd's method.
//!
//! The forward pass is linear in the transformed weights. So at each point their gradient is the transformed inputs,
//! transposed, times the output's gradient under the adjoint of the output transform, summed over the patches.

use std::ops::Range;

use super::Filter;
use super::transforms::{Transforms, along_both, by_side};
use super::winograd::{Patches, SKEW, interleaved, transform_inputs};
use crate::epilogue::{Epilogue, Residual};
use crate::images::Images;
use crate::math::axpy;
use crate::matrix::Matrix;
use crate::parallel::{parallel_chunks_mut, share, threads};
use crate::product::{Packing, Runs};
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::tile::{Grid, Target};
use crate::window::Window;

/// The patches that one product sums over. Fewer would spend their time on adding to the sums.
const DEPTH: usize = 64;

/// Transforms the gradients of some patches into packed panels, one set for each point, which lie `stride` apart.
#[inline(always)]
fn transform_gradients<S: Simd, T: Transforms<M, N>, const M: usize, const N: usize>(
    simd: S,
    layout: &Patches,
    pixels: Matrix,
    patches: Range<usize>,
    (panels, stride): (&mut [f32], usize),
) {
    let [(_, height, _), (_, width, _)] = layout.axes;
    let padded = pixels.columns.next_multiple_of(S::LANES);
    let full = S::TILE_VECTORS * S::LANES;
    for (index, patch) in patches.clone().enumerate() {
        let (image, y, x) = layout.locate(patch);
        for channel in (0..padded).step_by(S::LANES) {
            let half = along_both!(simd, T::output_adjoint, M => N, |row, column| if y + row < height && x + column < width {
                simd.read(&pixels.data[((image * height + y + row) * width + x + column) * pixels.stride..][channel..pixels.columns])
            } else {
                simd.zero()
            });
            let first = channel / full * full;
            let at = first * patches.len() + index * full.min(padded - first) + channel - first;
            for (row, line) in half.into_iter().enumerate() {
                for (column, value) in T::output_adjoint(simd, line).into_iter().enumerate() {
                    simd.write(&mut panels[(row * N + column) * stride + at..][..S::LANES], value);
                }
            }
        }
    }
}

/// Takes the points' sums, each with a padded row for each input channel, back to the taps of the transposed weights.
#[inline(always)]
fn transform_sums<S: Simd, T: Transforms<M, N>, const M: usize, const N: usize>(
    simd: S,
    filter: Filter,
    sums: &[f32],
    weights: &mut [f32],
) {
    let padded = filter.outputs.next_multiple_of(S::LANES);
    let (tap_step, input_step) = filter.steps(9);
    for input in 0..filter.inputs {
        for output in (0..filter.outputs).step_by(S::LANES) {
            let half = along_both!(simd, T::weights_adjoint, N => 3, |row, column| {
                simd.read(&sums[((row * N + column) * filter.inputs + input) * padded + output..][..S::LANES])
            });
            for (row, line) in half.into_iter().enumerate() {
                for (column, value) in T::weights_adjoint(simd, line).into_iter().enumerate() {
                    let first = ((row * 3 + column) * tap_step + input * input_step) * filter.outputs;
                    simd.write(&mut weights[first..][output..filter.outputs], value);
                }
            }
        }
    }
}

/// Overwrites `transposed`, the weights' gradient with a column for each output channel. The images were checked.
pub(super) fn winograd_weight_gradient(
    (filter, side): (Filter, usize),
    window: &Window,
    input: Images<&[f32]>,
    gradient: Images<&[f32]>,
    transposed: &mut [f32],
) {
    let layout = Patches::new(side, window, false);
    let packing = Packing::current();
    let points = (side + 2).pow(2);
    let depth = packing.padded(filter.inputs);
    let width = packing.padded(filter.outputs);
    let groups = (input.batch / DEPTH.div_ceil(layout.per_image())).max(threads().min(input.batch));
    // Each part of the batch sums into a copy of its own, which makes the result independent of timing.
    let parts = threads().min(groups);
    let length = points * filter.inputs * width;
    let mut sums = Scratch::filled(parts * length, 0.0);
    let add_images = |images: Range<usize>, sums: &mut [f32]| {
        let mut converted = [None, None];
        let zeros = Scratch::filled(filter.inputs, 0.0);
        let patches = images.len() * layout.per_image();
        let [first, second] = &mut converted;
        let inputs = interleaved(&input, images.clone(), window.input_pixels(), first);
        let gradients = interleaved(&gradient, images, window.output_pixels(), second);
        let blocks = (patches / DEPTH).max(1);
        for own in (0..blocks).map(|block| share(patches, blocks, block)) {
            let [left_stride, right_stride] = [depth, width].map(|row| own.len() * row + SKEW);
            let mut left = Scratch::new(points * left_stride);
            let mut right = Scratch::new(points * right_stride);
            by_side!(
                packing.set,
                side,
                transform_inputs(&layout, (inputs, &zeros), own.clone(), (&mut left, left_stride))
            );
            by_side!(
                packing.set,
                side,
                transform_gradients(&layout, gradients, own.clone(), (&mut right, right_stride))
            );
            let accumulate = Epilogue { residual: Residual::Output { beta: 1.0 }, ..Epilogue::default() };
            for (point, sums) in sums.chunks_exact_mut(filter.inputs * width).enumerate() {
                let target = Target::new(Grid::rows(sums.as_mut_ptr(), width), 0..filter.inputs, 0..width, &accumulate);
                let channels = Grid::rows(left[point * left_stride..].as_ptr(), 1);
                let runs = Runs { offsets: &[0], length: own.len(), step: depth };
                // SAFETY: the left matrix has each channel of each patch, and the sums have the target's rows.
                unsafe { packing.multiply(channels, runs, &right[point * right_stride..], &target) };
            }
        }
    };
    parallel_chunks_mut(&mut sums, length, length * layout.per_image() * input.batch / parts / 4, |own, sums| {
        for (part, sums) in own.zip(sums.chunks_exact_mut(length)) {
            share(groups, parts, part).for_each(|group| add_images(share(input.batch, groups, group), sums));
        }
    });
    let (total, others) = sums.split_at_mut(length);
    others.chunks(length).for_each(|other| axpy(1.0, other, total));
    by_side!(packing.set, side, transform_sums(filter, total, transposed));
}
