//! Reductions that keep the channels apart: depthwise convolution and pooling.
//!
//! A tile is six pixels by two vectors of channels. Padding is never read. Instead the outputs are cut into rectangles
//! whose pixels all use the same taps, so a tile on the left border runs down the image as fast as one inside it.

use crate::matrix::Matrix;
use crate::simd::{Simd, dispatch};
use crate::staging::View;
use crate::tile::{Grid, Reduction, TILE_ROWS, Target, each, load_row, sweep};
use crate::window::Span;

/// A multiple of the tile's width on every instruction set, and of a cache line.
pub(crate) const CHANNEL_GRAIN: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Combine {
    /// The sum of products with weights, which lie `steps` apart from one tap to the next along each axis.
    Weighted {
        weights: *const f32,
        steps: [usize; 3],
    },
    Sum,
    /// The sum, over the number of taps that miss the padding.
    Mean,
    Max,
}

/// A box of taps, which lie `steps` apart in the input.
pub(crate) struct Taps {
    pub counts: [usize; 3],
    pub steps: [usize; 3],
    pub combine: Combine,
}

impl Taps {
    /// # Safety
    /// The target's columns must be readable at each tap, in the weights and from each row of `input`. The target must
    /// be valid as for [`sweep`].
    pub(crate) unsafe fn run(mut self, input: Grid, target: &Target) {
        // SAFETY: this is the caller's promise.
        unsafe { dispatch!(|simd| sweep(simd, &mut self, input, target)) }
    }

    #[inline(always)]
    unsafe fn reduce_row<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        tile: &mut [[S::Vector; VECTORS]; ROWS],
        inputs: &[*const f32; TILE_ROWS],
        (z, y, column): (usize, usize, usize),
        last: usize,
    ) {
        let row_start = |steps: [usize; 3]| z * steps[0] + y * steps[1] + column;
        let start = row_start(self.steps);
        // Folds the input at one tap into the tile.
        macro_rules! fold {
            ($tap:ident, |$value:ident, $sum:ident, $vector:ident| $combined:expr) => {
                each!(r in ROWS, {
                    let values = load_row::<S, VECTORS>(simd, inputs[r].wrapping_add(start + $tap * self.steps[2]), last);
                    each!($vector in VECTORS, {
                        let $value = values[$vector];
                        let $sum = tile[r][$vector];
                        tile[r][$vector] = $combined;
                    });
                })
            };
        }
        let count = self.counts[2];
        // SAFETY: these are the taps that the caller of `run` vouches for.
        unsafe {
            match self.combine {
                Combine::Weighted { weights, steps } => {
                    for tap in 0..count {
                        let weights =
                            load_row::<S, VECTORS>(simd, weights.add(row_start(steps) + tap * steps[2]), last);
                        fold!(tap, |value, sum, v| simd.mul_add(value, weights[v], sum));
                    }
                }
                Combine::Sum | Combine::Mean => each!(tap in count, fold!(tap, |value, sum, v| simd.add(value, sum))),
                Combine::Max => each!(tap in count, fold!(tap, |value, most, v| simd.max_or_nan(value, most))),
            }
        }
    }
}

impl<S: Simd> Reduction<S> for Taps {
    const VECTORS: usize = 2;
    const IS_LONG: bool = false;

    #[inline(always)]
    unsafe fn reduce<const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        inputs: &[*const f32; TILE_ROWS],
        column: usize,
        last: usize,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        let start = match self.combine {
            Combine::Max if self.counts.contains(&0) => f32::MIN,
            Combine::Max => f32::NEG_INFINITY,
            _ => 0.0,
        };
        let mut tile = [[simd.splat(start); VECTORS]; ROWS];
        for z in 0..self.counts[0] {
            for y in 0..self.counts[1] {
                // SAFETY: this is the caller's promise. The two calls give full tiles loops without masks.
                unsafe {
                    if last == S::LANES {
                        self.reduce_row(simd, &mut tile, inputs, (z, y, column), S::LANES);
                    } else {
                        self.reduce_row(simd, &mut tile, inputs, (z, y, column), last);
                    }
                }
            }
        }
        tile
    }
}

/// Combines the taps of each output in a block. `image` has a row for each pixel and the target's channels.
///
/// # Safety
/// Weights must be readable for all taps of the spans. The target must be valid as for [`sweep`], and have the outputs
/// of the spans, which all lie at one depth.
pub(crate) unsafe fn slide(image: Matrix, spans: &[Span; 3], combine: Combine, target: &Target) {
    assert!(image.columns == target.columns && image.rows == spans.iter().map(|span| span.input).product());
    let view = View::unpadded(image, spans);
    let depth_taps = spans[0].valid_taps(0);
    for (lines, height_taps) in spans[1].regions() {
        for (positions, width_taps) in spans[2].regions() {
            let taps = [&depth_taps, &height_taps, &width_taps];
            let counts = taps.map(|taps| taps.len());
            let first_tap = |steps: [usize; 3]| {
                (0..3).fold(0_usize, |sum, axis| sum.wrapping_add(taps[axis].start.wrapping_mul(steps[axis])))
            };
            let mut region = target.lattice([lines.start, positions.start], [1, 1], [lines.len(), positions.len()]);
            let mut combine = combine;
            match &mut combine {
                Combine::Weighted { weights, steps } => *weights = weights.wrapping_add(first_tap(*steps)),
                Combine::Mean => region.alpha /= counts.iter().product::<usize>() as f32,
                Combine::Sum | Combine::Max => {}
            }
            let input = Grid { start: view.grid().at(lines.start, positions.start), ..view.grid() };
            // SAFETY: the region's taps lie inside the image, and the caller vouches for the rest.
            unsafe {
                Taps { counts, steps: view.tap_steps, combine }.run(input.shifted(first_tap(view.tap_steps)), &region)
            };
        }
    }
}
