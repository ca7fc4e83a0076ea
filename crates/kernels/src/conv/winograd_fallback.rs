//! Direct convolution of the patches that hold a NaN or an infinity.
//!
//! Winograd's transforms mix all inputs of a patch, so one such value would spoil outputs whose window does not hold
//! it, and an infinity would become NaN. Only the transformed weights are kept, so the taps are recovered from them.

use std::ops::Range;

use super::PackedConv;
use super::transforms::{Transforms, along_both, by_side};
use super::winograd::Patches;
use crate::matrix::Matrix;
use crate::product::Runs;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::tile::{Grid, Target};
use crate::weights::Panels;

/// Whether the inputs of some patches were all finite, judged by their products, with `width` values for each patch.
///
/// The four corner points together read every input of a patch, and a sum with a term that is not finite is not finite.
/// So four values settle it for each patch.
pub(super) fn were_finite(side: usize, products: &[f32], point_stride: usize, patches: usize, width: usize) -> bool {
    let last = side + 1;
    let corners = [0, last, last * (last + 1), last * (last + 2)];
    corners.iter().all(|point| (0..patches).all(|patch| products[point * point_stride + patch * width].is_finite()))
}

/// Recovers nine equally long runs of weights from the runs of their points, which lie `stride` apart.
#[inline(always)]
fn recover_taps<S: Simd, T: Transforms<M, N>, const M: usize, const N: usize>(
    simd: S,
    points: &[f32],
    stride: usize,
    taps: &mut [f32],
) {
    let length = taps.len() / 9;
    for at in (0..length).step_by(S::LANES) {
        let half = along_both!(simd, T::weights_inverse, N => 3, |row, column| {
            simd.read(&points[(row * N + column) * stride + at..][..S::LANES])
        });
        for (row, line) in half.into_iter().enumerate() {
            for (column, value) in T::weights_inverse(simd, line).into_iter().enumerate() {
                simd.write(&mut taps[(row * 3 + column) * length + at..][..S::LANES], value);
            }
        }
    }
}

/// Copies the square of pixels that a patch reads, with zeros for the padding.
fn copy_inputs(layout: &Patches, pixels: Matrix, patch: usize, square: &mut [f32]) {
    let [(height, _, top), (width, _, left)] = layout.axes;
    let (image, y, x) = layout.locate(patch);
    let size = layout.side + 2;
    for (index, pixel) in square.chunks_exact_mut(pixels.columns).enumerate() {
        let y = (y + index / size).wrapping_add_signed(-top);
        let x = (x + index % size).wrapping_add_signed(-left);
        if y < height && x < width {
            let start = ((image * height + y) * width + x) * pixels.stride;
            pixel.copy_from_slice(&pixels.data[start..][..pixels.columns]);
        } else {
            pixel.fill(0.0);
        }
    }
}

impl PackedConv {
    /// Computes one band of some patches without the transforms. `points` starts with that band's weights.
    ///
    /// # Safety
    /// The target must be valid as for [`sweep`](crate::tile::sweep) at the pixels of these patches.
    #[cold]
    pub(super) unsafe fn run_patches_directly(
        &self,
        layout: &Patches,
        pixels: Matrix,
        patches: Range<usize>,
        points: Panels,
        target: &Target,
    ) {
        let packing = self.packing;
        let sources = pixels.columns;
        let point_stride = sources * packing.padded(target.columns);
        let mut panels = Scratch::new(9 * point_stride);
        for first in (0..target.columns).step_by(packing.width) {
            let width = packing.padded(packing.width.min(target.columns - first));
            let mut widened = Scratch::new((layout.side + 2).pow(2) * sources * width);
            for (point, rows) in widened.chunks_mut(sources * width).enumerate() {
                points.skip(point * point_stride + sources * first).decode(width, rows);
            }
            let panel = &mut panels[9 * sources * first..][..9 * sources * width];
            by_side!(packing.set, layout.side, recover_taps(&widened, sources * width, panel));
        }

        let [(_, height, _), (_, width, _)] = layout.axes;
        let line_step = (layout.side + 2) * sources;
        let runs = Runs { offsets: &[0, line_step, 2 * line_step], length: 3 * sources, step: 1 };
        let mut square = Scratch::new((layout.side + 2) * line_step);
        for patch in patches {
            copy_inputs(layout, pixels, patch, &mut square);
            let input = Grid { start: square.as_ptr(), line_step, step: sources };
            let (image, y, x) = layout.locate(patch);
            let counts = [layout.side.min(height - y), layout.side.min(width - x)];
            let outputs = target.folded(width).lattice([image * height + y, x], [1, 1], counts);
            // SAFETY: the square holds every tap of the patch's outputs, and the caller vouches for the target.
            unsafe { packing.multiply(input, runs, &*panels, &outputs) };
        }
    }
}
