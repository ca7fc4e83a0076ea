//! Rows times packed weights: the core of matrix products and of convolution.
//!
//! The weights are packed into *panels*, each as wide as a tile and stored row after row, so that a tile reads them
//! in one stream. The left side is not packed. A row of it is a list of equally long *runs*: one for a matrix, and
//! one for each line of the window for a convolution.
//!
//! The weights are taken in blocks that fit the cache, and every row passes over a block before the next is taken.
//! Meanwhile the tiles prefetch that next block, so weights that come from main memory do not stall them.

use std::ops::Range;

use crate::epilogue::Activation;
use crate::matrix::Matrix;
use crate::simd::{InstructionSet, Simd, dispatch};
use crate::tile::{CACHE_LINE, Grid, Reduction, TILE_ROWS, Target, each, load_row, sweep};

/// The size of a block of weights, in values. It stays in the second-level cache beside a block of rows.
pub(crate) const WEIGHT_BLOCK: usize = 16 * 1024;
/// The size of the rows that pass over a block of weights, inputs and outputs together, in values.
pub(crate) const ROW_BLOCK: usize = 64 * 1024;
/// The fewest rows worth fetching a block of weights for.
pub(crate) const MIN_BLOCK_ROWS: usize = 96;
/// The steps along the depth in one turn of the inner loop, which prefetches one cache line.
const UNROLL: usize = 4;

/// The geometry of panels for one instruction set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub set: InstructionSet,
    pub lanes: usize,
    /// The number of columns in a full panel.
    pub width: usize,
}

impl Packing {
    pub(crate) fn current() -> Self {
        fn sizes<S: Simd>(_: S) -> (usize, usize) {
            (S::LANES, S::TILE_VECTORS * S::LANES)
        }
        let set = InstructionSet::current();
        let (lanes, width) = dispatch!(set, |simd| sizes(simd));
        Self { set, lanes, width }
    }

    /// The number of columns with the zeros that fill the last panel up to whole vectors.
    pub(crate) fn padded(self, columns: usize) -> usize {
        columns.next_multiple_of(self.lanes)
    }

    pub(crate) fn panels(self, columns: usize) -> usize {
        columns.div_ceil(self.width)
    }

    /// The columns that a range of panels holds, out of `columns` in all.
    pub(crate) fn columns(self, panels: Range<usize>, columns: usize) -> Range<usize> {
        columns.min(panels.start * self.width)..columns.min(panels.end * self.width)
    }

    /// Packs a matrix into `matrix.rows * self.padded(matrix.columns)` values.
    pub(crate) fn pack(self, matrix: Matrix, panels: &mut [f32]) {
        for panel in 0..self.panels(matrix.columns) {
            let columns = self.columns(panel..panel + 1, matrix.columns);
            let width = self.padded(columns.len());
            let panel = &mut panels[columns.start * matrix.rows..][..width * matrix.rows];
            if width > columns.len() {
                panel.fill(0.0);
            }
            matrix.part(0..matrix.rows, columns).copy_to(panel, width);
        }
    }

    /// Computes `target` from the rows of `input` and from `panels`, which starts with the target's first column.
    ///
    /// # Safety
    /// The runs must be readable from each row of `input`, and the target valid as for [`sweep`].
    pub(crate) unsafe fn multiply(self, input: Grid, runs: Runs, panels: &[f32], target: &Target) {
        let depth = runs.offsets.len() * runs.length;
        assert!(panels.len() >= depth * self.padded(target.columns));
        let depth_limit = WEIGHT_BLOCK / self.width;
        let block_panels = (depth_limit / depth.max(1)).max(1);
        for first_panel in (0..self.panels(target.columns)).step_by(block_panels) {
            let columns = self.columns(first_panel..first_panel + block_panels, target.columns);
            let block = target.columns(columns.clone());
            let weights = &panels[columns.start * depth..];
            let mut done = 0;
            runs.for_each_chunk(depth_limit, |shift, runs| {
                let chunk_depth = runs.offsets.len() * runs.length;
                let mut chunk = block;
                if done > 0 {
                    chunk.bias = None;
                    chunk.addend = Some((block.output, 1.0));
                }
                if done + chunk_depth < depth {
                    chunk.activation = Activation::None;
                }
                // A block is either whole panels or a part of a single one, so it is contiguous.
                let width = self.padded(columns.len());
                let (weights, later) = weights[done * width..].split_at(chunk_depth * width);
                let upcoming = later[..later.len().min(weights.len())].as_ptr_range();
                let mut product = Product { runs, weights: weights.as_ptr(), upcoming };
                // SAFETY: the chunk is a part of what the caller vouches for, and its weights were sliced above.
                unsafe { dispatch!(self.set, |simd| sweep(simd, &mut product, input.shifted(shift), &chunk)) };
                done += chunk_depth;
            });
        }
    }
}

/// The values of a row: from each of `offsets` on, `length` values that lie `step` apart.
#[derive(Clone, Copy)]
pub(crate) struct Runs<'a> {
    pub offsets: &'a [usize],
    pub length: usize,
    pub step: usize,
}

impl Runs<'_> {
    pub(crate) fn contiguous(length: usize) -> Self {
        Self { offsets: &[0], length, step: 1 }
    }

    /// Cuts the row evenly into chunks of at most `limit` values, each with a shift to add to its offsets.
    fn for_each_chunk(self, limit: usize, mut visit: impl FnMut(usize, Self)) {
        let even = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
        if self.offsets.len() * self.length <= limit {
            visit(0, self);
        } else if self.length <= limit {
            let chunks = self.offsets.chunks(even(self.offsets.len(), limit / self.length));
            chunks.for_each(|offsets| visit(0, Self { offsets, ..self }));
        } else {
            let piece = even(self.length, limit).next_multiple_of(UNROLL);
            for offsets in self.offsets.chunks(1) {
                for start in (0..self.length).step_by(piece) {
                    visit(start * self.step, Self { offsets, length: piece.min(self.length - start), ..self });
                }
            }
        }
    }
}

struct Product<'a> {
    runs: Runs<'a>,
    weights: *const f32,
    /// The part of the next block that no tile has prefetched yet.
    upcoming: Range<*const f32>,
}

impl<S: Simd> Reduction<S> for Product<'_> {
    const VECTORS: usize = S::TILE_VECTORS;
    const IS_LONG: bool = true;

    #[inline(always)]
    unsafe fn reduce<const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        inputs: &[*const f32; TILE_ROWS],
        column: usize,
        _last: usize,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        let Runs { offsets, length, step } = self.runs;
        let depth = offsets.len() * length;
        let width = VECTORS * S::LANES;
        let mut weights = self.weights.wrapping_add(column * depth);
        // Once the next block is in the cache, prefetching this one again is cheaper than a branch in the loop.
        let mut ahead = if self.upcoming.is_empty() { weights } else { self.upcoming.start };
        self.upcoming.start = self.upcoming.start.wrapping_add(offsets.len() * (length / UNROLL) * CACHE_LINE);

        // A tile one vector wide has too few sums to hide the FMA's latency, so odd steps go to a second one.
        let mut tiles = [[[simd.zero(); VECTORS]; ROWS]; 2];
        let odd = usize::from(VECTORS == 1);
        // SAFETY: the caller vouches for the runs, and the panel holds `width` values for each of their values.
        unsafe {
            for &offset in offsets {
                let (mut at, mut remaining) = (offset, length);
                if step == 1 {
                    while remaining >= UNROLL {
                        simd.prefetch(ahead);
                        each!(k in UNROLL, accumulate(simd, &mut tiles[k & odd], inputs, at + k, weights.add(k * width)));
                        at += UNROLL;
                        remaining -= UNROLL;
                        weights = weights.add(UNROLL * width);
                        ahead = ahead.wrapping_add(CACHE_LINE);
                    }
                }
                while VECTORS == 1 && remaining >= 2 {
                    accumulate(simd, &mut tiles[0], inputs, at, weights);
                    accumulate(simd, &mut tiles[1], inputs, at + step, weights.add(width));
                    at = at.wrapping_add(2 * step);
                    weights = weights.add(2 * width);
                    remaining -= 2;
                }
                for _ in 0..remaining {
                    accumulate(simd, &mut tiles[0], inputs, at, weights);
                    at = at.wrapping_add(step);
                    weights = weights.add(width);
                }
            }
        }
        if VECTORS == 1 {
            each!(r in ROWS, tiles[0][r][0] = simd.add(tiles[0][r][0], tiles[1][r][0]));
        }
        tiles[0]
    }
}

/// Adds the outer product of one value from each row and one row of a panel.
#[inline(always)]
unsafe fn accumulate<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: &mut [[S::Vector; VECTORS]; ROWS],
    inputs: &[*const f32; TILE_ROWS],
    offset: usize,
    weights: *const f32,
) {
    // SAFETY: see `Product::reduce`.
    unsafe {
        let weights = load_row::<S, VECTORS>(simd, weights, S::LANES);
        each!(r in ROWS, {
            let value = simd.splat(*inputs[r].add(offset));
            each!(v in VECTORS, tile[r][v] = simd.mul_add(value, weights[v], tile[r][v]));
        });
    }
}
