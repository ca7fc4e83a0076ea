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
use crate::scratch::Scratch;
use crate::simd::{InstructionSet, Simd, dispatch};
use crate::tile::{Grid, Reduction, TILE_ROWS, Target, each, sweep};
use crate::weights::{Format, Panels};

/// The size of a block of weights, in values. It stays in the second-level cache beside a block of rows.
pub(crate) const WEIGHT_BLOCK: usize = 16 * 1024;
/// The size of the rows that pass over a block of weights, inputs and outputs together, in values.
pub(crate) const ROW_BLOCK: usize = 64 * 1024;
/// The fewest rows worth fetching a block of weights for.
pub(crate) const MIN_BLOCK_ROWS: usize = 96;
/// The steps along the depth in one turn of the inner loop, which prefetches at least one cache line.
const UNROLL: usize = 4;
/// With this many rows, float16 weights are widened once for each block, and not again in each tile.
const MIN_ROWS_TO_WIDEN: usize = 48;
const LINE_BYTES: usize = 64;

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
    pub(crate) unsafe fn multiply<'a>(self, input: Grid, runs: Runs, panels: impl Into<Panels<'a>>, target: &Target) {
        // SAFETY: this is the caller's promise.
        unsafe { self.multiply_panels(input, runs, panels.into(), target) }
    }

    unsafe fn multiply_panels(self, input: Grid, runs: Runs, panels: Panels, target: &Target) {
        assert!(panels.len() >= runs.depth() * self.padded(target.columns));
        let has_pairs = runs.step == 1 && runs.length.is_multiple_of(2);
        assert!(has_pairs || matches!(panels.format, Format::F32 | Format::F16), "bfloat16 is stored in pairs");
        macro_rules! with_factor {
            ($factor:expr) => {
                self.for_each_block(runs, panels, target, &mut |shift, stream, chunk| {
                    let mut product = Product { factor: $factor, stream };
                    // SAFETY: the chunk is a part of what the caller vouches for, and the weights were checked.
                    unsafe { dispatch!(self.set, |simd| sweep(simd, &mut product, input.shifted(shift), chunk)) };
                })
            };
        }
        match panels.format {
            Format::F32 => with_factor!(F32),
            Format::F16 if target.lines * target.width >= MIN_ROWS_TO_WIDEN => {
                self.for_each_block(runs, panels, target, &mut |shift, stream, chunk| {
                    let mut wide = Scratch::new(stream.runs.depth() * self.padded(chunk.columns));
                    // SAFETY: as in the macro. The block has that many weights.
                    unsafe {
                        dispatch!(self.set, |simd| widen(simd, stream.weights.cast(), &mut wide));
                        let mut product =
                            Product { factor: F32, stream: Stream { weights: wide.as_ptr().cast(), ..stream } };
                        dispatch!(self.set, |simd| sweep(simd, &mut product, input.shifted(shift), chunk));
                    }
                });
            }
            Format::F16 => with_factor!(F16),
            Format::Bf16 => with_factor!(Bf16),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: this is the caller's promise, and the weights were checked.
            Format::Bf16Products => unsafe { crate::rounded_product::multiply(self, input, runs, panels, target) },
            #[cfg(not(target_arch = "x86_64"))]
            Format::Bf16Products => unreachable!("only x86 multiplies in bfloat16"),
        }
    }

    /// Cuts a product into blocks of weights. `visit` gets each with a shift for the input, and the target for it.
    pub(crate) fn for_each_block(
        self,
        runs: Runs,
        panels: Panels,
        target: &Target,
        visit: &mut dyn FnMut(usize, Stream, &Target),
    ) {
        let depth = runs.depth();
        let depth_limit = WEIGHT_BLOCK / self.width;
        let block_panels = (depth_limit / depth.max(1)).max(1);
        let strips = (target.lines * target.width).div_ceil(TILE_ROWS).max(1);
        let lines_per_turn = (UNROLL * self.width * panels.format.size()).div_ceil(LINE_BYTES * strips);
        for first_panel in (0..self.panels(target.columns)).step_by(block_panels) {
            let columns = self.columns(first_panel..first_panel + block_panels, target.columns);
            let block = target.columns(columns.clone());
            let mut done = 0;
            runs.for_each_chunk(depth_limit, |shift, runs| {
                let mut chunk = block;
                if done > 0 {
                    chunk.bias = None;
                    chunk.addend = Some((block.output, 1.0));
                }
                if done + runs.depth() < depth {
                    chunk.activation = Activation::None;
                }
                // A block is either whole panels or a part of a single one, so it is contiguous.
                let width = self.padded(columns.len());
                let weights = panels.skip(columns.start * depth + done * width).bytes;
                let (weights, later) = weights.split_at(runs.depth() * width * panels.format.size());
                let upcoming = later[..later.len().min(weights.len())].as_ptr_range();
                visit(shift, Stream { runs, weights: weights.as_ptr(), upcoming, lines_per_turn }, &chunk);
                done += runs.depth();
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

    pub(crate) fn depth(self) -> usize {
        self.offsets.len() * self.length
    }

    /// Cuts the row evenly into chunks of at most `limit` values, each with a shift to add to its offsets.
    fn for_each_chunk(self, limit: usize, mut visit: impl FnMut(usize, Self)) {
        let even = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
        if self.depth() <= limit {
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

/// How a tile reads and multiplies weights of one [`Format`].
pub(crate) trait Factor<S: Simd>: Copy {
    /// The bytes of one weight.
    const SIZE: usize;

    /// One vector of the weights for step `step` from `rows`, which points into a panel that is `width` values wide.
    ///
    /// # Safety
    /// The panel must have that step, and `rows` must point to an even one if the format holds pairs.
    unsafe fn load(simd: S, rows: *const u8, width: usize, step: usize, column: usize) -> S::Vector;

    #[inline(always)]
    fn mul_add(self, simd: S, value: S::Vector, weights: S::Vector, sum: S::Vector) -> S::Vector {
        simd.mul_add(value, weights, sum)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct F32;
#[derive(Clone, Copy)]
struct F16;
#[derive(Clone, Copy)]
struct Bf16;

impl<S: Simd> Factor<S> for F32 {
    const SIZE: usize = 4;

    #[inline(always)]
    unsafe fn load(simd: S, rows: *const u8, width: usize, step: usize, column: usize) -> S::Vector {
        // SAFETY: the caller vouches for the panel.
        unsafe { simd.load(rows.cast::<f32>().add(step * width + column)) }
    }
}

impl<S: Simd> Factor<S> for F16 {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn load(simd: S, rows: *const u8, width: usize, step: usize, column: usize) -> S::Vector {
        // SAFETY: the caller vouches for the panel.
        unsafe { simd.load_f16(rows.cast::<u16>().add(step * width + column)) }
    }
}

impl<S: Simd> Factor<S> for Bf16 {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn load(simd: S, rows: *const u8, width: usize, step: usize, column: usize) -> S::Vector {
        // SAFETY: the caller vouches for the panel.
        let pairs = unsafe { simd.load(rows.cast::<f32>().add(step / 2 * width + column)) };
        if step.is_multiple_of(2) { simd.first_of_pairs(pairs) } else { simd.second_of_pairs(pairs) }
    }
}

/// One block of weights, and the runs that it multiplies.
pub(crate) struct Stream<'a> {
    runs: Runs<'a>,
    weights: *const u8,
    /// The part of the next block that no tile has prefetched yet.
    upcoming: Range<*const u8>,
    /// The cache lines to prefetch in each turn of the inner loop, so that all strips together fetch the next block.
    lines_per_turn: usize,
}

pub(crate) struct Product<'a, F> {
    pub factor: F,
    pub stream: Stream<'a>,
}

impl<S: Simd, F: Factor<S>> Reduction<S> for Product<'_, F> {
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
        let stream = &mut self.stream;
        let Runs { offsets, length, step } = stream.runs;
        let width = VECTORS * S::LANES;
        let mut weights = stream.weights.wrapping_add(column * stream.runs.depth() * F::SIZE);
        // Once the next block is in the cache, prefetching this one again is cheaper than a branch in the loop.
        let mut ahead = if stream.upcoming.is_empty() { weights } else { stream.upcoming.start };
        let lines = stream.lines_per_turn;
        let turns = offsets.len() * (length / UNROLL);
        stream.upcoming.start = stream.upcoming.start.wrapping_add(turns * lines * LINE_BYTES);

        // A small tile has too few sums to hide the FMA's latency, so odd steps go to a second one.
        let mut tiles = [[[simd.zero(); VECTORS]; ROWS]; 2];
        let odd = usize::from(VECTORS == 1 || ROWS * VECTORS <= 4);
        let factor = self.factor;
        // Adds the outer products of some values from each row and as many rows of the panel.
        macro_rules! accumulate {
            ($steps:expr, $at:ident, $step:expr) => {{
                const STEPS: usize = $steps;
                each!(k in STEPS, {
                    let tile = &mut tiles[k & odd];
                    let mut row = [simd.zero(); VECTORS];
                    each!(v in VECTORS, row[v] = F::load(simd, weights, width, k, v * S::LANES));
                    each!(r in ROWS, {
                        let value = simd.splat(*inputs[r].add($at + k * $step));
                        each!(v in VECTORS, tile[r][v] = factor.mul_add(simd, value, row[v], tile[r][v]));
                    });
                });
                $at = $at.wrapping_add(STEPS * $step);
                weights = weights.add(STEPS * width * F::SIZE);
            }};
        }
        // SAFETY: the caller vouches for the runs, and the panel holds `width` values for each of their values.
        unsafe {
            for &offset in offsets {
                let mut at = offset;
                let mut remaining = length;
                if step == 1 {
                    while remaining >= UNROLL {
                        simd.prefetch(ahead.cast());
                        ahead = ahead.wrapping_add(LINE_BYTES);
                        if lines > 1 {
                            ahead = prefetch_lines(simd, ahead, lines - 1);
                        }
                        accumulate!(UNROLL, at, 1);
                        remaining -= UNROLL;
                    }
                }
                while remaining >= 2 {
                    accumulate!(2, at, step);
                    remaining -= 2;
                }
                if remaining > 0 {
                    accumulate!(1, at, step);
                    _ = at;
                }
            }
        }
        if odd == 1 {
            each!(r in ROWS, v in VECTORS, tiles[0][r][v] = simd.add(tiles[0][r][v], tiles[1][r][v]));
        }
        tiles[0]
    }
}

/// # Safety
/// As many float16 values must be readable as `wide` holds, which is a number of whole vectors.
#[inline(always)]
unsafe fn widen<S: Simd>(simd: S, narrow: *const u16, wide: &mut [f32]) {
    for (index, vector) in wide.chunks_exact_mut(S::LANES).enumerate() {
        // SAFETY: this is the caller's promise.
        simd.write(vector, unsafe { simd.load_f16(narrow.add(index * S::LANES)) });
    }
}

/// Prefetches some cache lines, and returns the address after them.
#[inline(always)]
fn prefetch_lines<S: Simd>(simd: S, mut address: *const u8, lines: usize) -> *const u8 {
    for _ in 0..lines {
        simd.prefetch(address.cast());
        address = address.wrapping_add(LINE_BYTES);
    }
    address
}
