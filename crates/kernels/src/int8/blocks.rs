//! Products of floats with weights of 4 or 8 bits that have a scale for each block of inputs.
//!
//! The weights stay packed, and are widened in registers. A *panel* serves sixteen columns. For each block it holds a
//! vector of scales and then the codes: in each lane four bytes, whose upper halves at 4 bits hold the next four.
//! The zero points follow the panels as bytes, unless all lie in the middle of the range.

use std::ops::Range;

use super::ROUNDER;
use super::lanes::{Choice, LANES, Lanes, array, with_lanes};
use crate::parallel::{SharedSlice, share};
use crate::{Scratch, parallel_for, parallel_zip_mut, task_count};

/// How far ahead of their use weights are asked for, in bytes.
const PREFETCH_DISTANCE: usize = 2048;
/// The number of rows that are multiplied by a panel while it is in the first cache.
const ROWS_PER_PASS: usize = 64;

/// A matrix of unsigned codes as a model holds it. Codes narrower than a byte fill it from its lowest bits.
#[derive(Clone, Copy, Debug)]
pub struct Codes {
    /// 2, 4 or 8.
    pub bits: usize,
    /// The distances in codes from one column of the product to the next, and from one input or block to the next.
    pub strides: [usize; 2],
    /// What is added to each code, with wrapping, to make it unsigned.
    pub shift: u8,
}

impl Codes {
    /// The byte that holds a code, and the code's lowest bit in it.
    #[inline(always)]
    fn place(&self, column: usize, index: usize) -> (usize, usize) {
        let bit = (column * self.strides[0] + index * self.strides[1]) * self.bits;
        (bit / 8, bit % 8)
    }

    #[inline(always)]
    fn get(&self, values: &[u8], column: usize, index: usize) -> u8 {
        let (byte, bit) = self.place(column, index);
        (values[byte] >> bit & u8::MAX >> (8 - self.bits)).wrapping_add(self.shift)
    }
}

/// Weights as a model holds them. A code `q` stands for `(q - zero_point) * scale`.
#[derive(Clone, Copy)]
pub struct BlockWeights<'a> {
    pub codes: (&'a [u8], Codes),
    /// With their strides, as for codes.
    pub scales: (&'a [f32], [usize; 2]),
    /// There are some if and only if the layout has zero points.
    pub zero_points: Option<(&'a [u8], Codes)>,
}

/// The sizes of weights `[depth, columns]` that are packed in blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockLayout {
    pub depth: usize,
    pub columns: usize,
    /// The number of inputs that share a scale: a multiple of eight, up to 2^15.
    pub block: usize,
    /// 4 or 8.
    pub bits: usize,
    /// Without zero points, each is half of the range.
    pub has_zero_points: bool,
}

impl BlockLayout {
    /// Whether the kernels take these sizes.
    pub fn is_valid(&self) -> bool {
        let has_blocks = self.block.is_multiple_of(8) && (8..=1 << 15).contains(&self.block);
        has_blocks
            && matches!(self.bits, 4 | 8)
            && [self.depth, self.columns].iter().all(|size| (1..1 << 30).contains(size))
    }

    fn blocks(&self) -> usize {
        self.depth.div_ceil(self.block)
    }

    /// The number of vectors that a panel has for each block.
    fn block_vectors(&self) -> usize {
        1 + self.block * self.bits / 32
    }

    fn panel_words(&self) -> usize {
        self.columns.next_multiple_of(LANES) * self.blocks() * self.block_vectors()
    }

    /// The length of the packed weights.
    pub fn words(&self) -> usize {
        let zero_points = self.columns.next_multiple_of(LANES) * self.blocks() / 4;
        self.panel_words() + if self.has_zero_points { zero_points } else { 0 }
    }

    /// Calls `visit` with the column and the number of each block, and its lane among those of all blocks.
    #[inline(always)]
    fn for_each_block(&self, mut visit: impl FnMut(usize, usize, usize)) {
        for first in (0..self.columns).step_by(LANES) {
            for block in 0..self.blocks() {
                for column in first..self.columns.min(first + LANES) {
                    visit(column, block, first * self.blocks() + block * LANES + column - first);
                }
            }
        }
    }

    /// The word that holds the scale of a block's lane.
    #[inline(always)]
    fn scale_word(&self, lane: usize) -> usize {
        lane / LANES * LANES * self.block_vectors() + lane % LANES
    }

    /// Calls `visit` with the column and the input of each code, its byte in the panels, and its lowest bit in that.
    #[inline(always)]
    fn for_each_code(&self, depth: usize, mut visit: impl FnMut(usize, usize, usize, usize)) {
        self.for_each_block(|column, block, lane| {
            let start = 4 * (self.scale_word(lane) + LANES);
            for index in 0..self.block.min(depth - block * self.block) {
                let quad = index / 4;
                let (vector, bit) = if self.bits == 4 { (quad / 2, quad % 2 * 4) } else { (quad, 0) };
                visit(column, block * self.block + index, start + vector * 4 * LANES + index % 4, bit);
            }
        });
    }

    /// Fills `packed`, which has [`Self::words`] words. The first `depth` inputs have codes, perhaps to a block's end.
    pub fn pack(&self, weights: BlockWeights<'_>, depth: usize, packed: &mut [i32]) {
        assert!(self.is_valid() && packed.len() == self.words() && depth >= self.depth);
        assert_eq!(weights.zero_points.is_some(), self.has_zero_points);
        packed.fill(0);
        let (panels, zero_points) = packed.split_at_mut(self.panel_words());
        let zero_points: &mut [u8] = bytemuck::cast_slice_mut(zero_points);
        let (scales, strides) = weights.scales;
        self.for_each_block(|column, block, lane| {
            panels[self.scale_word(lane)] = scales[column * strides[0] + block * strides[1]].to_bits() as i32;
            if let Some((values, codes)) = weights.zero_points {
                zero_points[lane] = codes.get(values, column, block);
            }
        });
        let panels: &mut [u8] = bytemuck::cast_slice_mut(panels);
        let (values, codes) = weights.codes;
        self.for_each_code(depth, |column, input, byte, bit| panels[byte] |= codes.get(values, column, input) << bit);
    }

    /// Writes the codes that were packed into `values`, which must be zeros.
    pub fn unpack_codes(&self, packed: &[i32], codes: Codes, depth: usize, values: &mut [u8]) {
        let panels: &[u8] = bytemuck::cast_slice(packed);
        self.for_each_code(depth, |column, input, byte, bit| {
            let code = (panels[byte] >> bit & u8::MAX >> (8 - self.bits)).wrapping_sub(codes.shift);
            let (byte, bit) = codes.place(column, input);
            values[byte] |= code << bit;
        });
    }

    /// Writes the scales that were packed.
    pub fn unpack_scales(&self, packed: &[i32], strides: [usize; 2], scales: &mut [f32]) {
        self.for_each_block(|column, block, lane| {
            scales[column * strides[0] + block * strides[1]] = f32::from_bits(packed[self.scale_word(lane)] as u32);
        });
    }

    /// Sets `y` to the product of the rows `x` and the weights, plus the bias unless that is empty.
    ///
    /// With `rounds_inputs`, each block of a row is first rounded to signed bytes, and multiplied as integers.
    pub fn multiply(&self, packed: &[i32], x: &[f32], bias: &[f32], rounds_inputs: bool, y: &mut [f32]) {
        assert!(self.is_valid() && packed.len() == self.words() && [0, self.columns].contains(&bias.len()));
        let rows = y.len() / self.columns;
        assert!(y.len() == rows * self.columns && x.len() == rows * self.depth);
        if rows == 0 {
            return;
        }
        let choice = Choice::current();
        let blocks = self.blocks();
        let row_length = blocks * if rounds_inputs { 2 + self.block / 4 } else { self.block };
        let mut inputs = Scratch::<f32>::new(rows * row_length);
        parallel_zip_mut(rows, self.depth, &mut inputs[..], |rows, inputs| {
            let x = x[rows.start * self.depth..].chunks(self.depth);
            with_lanes!(choice, |_lanes| {
                for (x, inputs) in x.zip(inputs.chunks_exact_mut(row_length)) {
                    if rounds_inputs {
                        for (x, rounded) in x.chunks(self.block).zip(inputs.chunks_exact_mut(2 + self.block / 4)) {
                            round_block(x, rounded);
                        }
                    } else {
                        inputs[..self.depth].copy_from_slice(x);
                        inputs[self.depth..].fill(0.0);
                    }
                }
            });
        });

        let (panels, zero_points) = packed.split_at(self.panel_words());
        let zero_points = bytemuck::cast_slice(zero_points);
        let y = SharedSlice::new(y);
        let job = Job { layout: *self, panels, zero_points, inputs: &inputs, row_length, rounds_inputs, bias, y };
        let count = self.columns.div_ceil(LANES);
        let tasks = task_count((self.depth * self.columns / 16).saturating_mul(rows + 4)).min(count);
        parallel_for(tasks, |task| {
            for first in (0..rows).step_by(ROWS_PER_PASS) {
                let rows = first..rows.min(first + ROWS_PER_PASS);
                let panels = share(count, tasks, task);
                with_lanes!(choice, |lanes| if self.bits == 4 {
                    job.run::<_, 4>(lanes, rows, panels);
                } else {
                    job.run::<_, 8>(lanes, rows, panels);
                });
            }
        });
    }
}

/// Writes a block's scale, its negated sum of bytes, and the bytes. What is not finite makes the scale so.
#[inline(always)]
fn round_block(x: &[f32], rounded: &mut [f32]) {
    let largest = f32::from_bits(x.iter().fold(0, |largest, x| largest.max(x.abs().to_bits())));
    let scale = largest / 127.0;
    let factor = if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 };
    let (header, bytes) = rounded.split_at_mut(2);
    let (bytes, padding) = bytemuck::cast_slice_mut::<_, i8>(bytes).split_at_mut(x.len());
    let mut sum = 0;
    for (byte, x) in bytes.iter_mut().zip(x) {
        *byte = (x * factor + ROUNDER).to_bits() as i8;
        sum += i32::from(*byte);
    }
    if !padding.is_empty() {
        padding.fill(0);
    }
    header.copy_from_slice(&[scale, -sum as f32]);
}

struct Job<'a> {
    layout: BlockLayout,
    panels: &'a [i32],
    zero_points: &'a [u8],
    /// The rows, each filled up to whole blocks, and rounded if `rounds_inputs` is set.
    inputs: &'a [f32],
    row_length: usize,
    rounds_inputs: bool,
    bias: &'a [f32],
    y: SharedSlice<'a, f32>,
}

impl Job<'_> {
    #[inline(always)]
    fn run<L: Lanes, const BITS: usize>(&self, lanes: L, rows: Range<usize>, panels: Range<usize>) {
        for panel in panels {
            let mut row = rows.start;
            while row < rows.end {
                row += match rows.end - row {
                    8.. if L::TILE[1] >= 4 => self.tile::<L, BITS, 8>(lanes, row, panel),
                    2.. => self.tile::<L, BITS, 2>(lanes, row, panel),
                    _ => self.tile::<L, BITS, 1>(lanes, row, panel),
                };
            }
        }
    }

    /// Multiplies `R` rows by a panel, and returns `R`.
    #[inline(always)]
    fn tile<L: Lanes, const BITS: usize, const R: usize>(&self, lanes: L, first: usize, panel: usize) -> usize {
        let layout = self.layout;
        let blocks = layout.blocks();
        let block_words = layout.block_vectors() * LANES;
        let rows = array!(|row in R| self.inputs[(first + row) * self.row_length..][..self.row_length].as_ptr());
        let mut totals = [lanes.read_floats(self.bias.get(panel * LANES..).unwrap_or_default()); R];
        for (block, words) in
            self.panels[panel * blocks * block_words..].chunks_exact(block_words).take(blocks).enumerate()
        {
            let (vectors, _) = words.as_chunks::<LANES>();
            let zero_points = if layout.has_zero_points {
                lanes.read_bytes(&self.zero_points[(panel * blocks + block) * LANES..][..LANES])
            } else {
                lanes.splat(1 << (BITS - 1))
            };
            lanes.prefetch(words.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
            let scales = lanes.bits_to_floats(lanes.read(&vectors[0]));
            // SAFETY: each row has all the blocks, in the form that `rounds_inputs` tells.
            unsafe {
                if self.rounds_inputs {
                    let inputs = array!(|row in R| rows[row].add(block * (2 + layout.block / 4)));
                    let sums = integer_sums::<L, BITS, R>(lanes, &vectors[1..], inputs);
                    let zero_points = lanes.to_floats(lanes.sub(zero_points, lanes.splat(L::SHIFT)));
                    for ((total, sum), inputs) in totals.iter_mut().zip(sums).zip(inputs) {
                        let sum = lanes.mul_add(zero_points, lanes.splat_float(*inputs.add(1)), lanes.to_floats(sum));
                        *total = lanes.mul_add(sum, lanes.mul_floats(scales, lanes.splat_float(*inputs)), *total);
                    }
                } else {
                    let inputs = array!(|row in R| rows[row].add(block * layout.block));
                    let sums = float_sums::<L, BITS, R>(lanes, &vectors[1..], zero_points, inputs);
                    for (total, sum) in totals.iter_mut().zip(sums) {
                        *total = lanes.mul_add(sum, scales, *total);
                    }
                }
            }
        }
        let count = LANES.min(layout.columns - panel * LANES);
        for (row, total) in totals.into_iter().enumerate() {
            let start = self.y.at((first + row) * layout.columns + panel * LANES);
            // SAFETY: the inputs have this row and so the results do, and each task has its own panels.
            lanes.write_floats(unsafe { std::slice::from_raw_parts_mut(start, count) }, total);
        }
        R
    }
}

/// The products of a block's codes and each row's bytes.
///
/// # Safety
/// Each of `inputs` must point to what [`round_block`] wrote for a block of this size.
#[inline(always)]
unsafe fn integer_sums<L: Lanes, const BITS: usize, const R: usize>(
    lanes: L,
    vectors: &[[i32; LANES]],
    inputs: [*const f32; R],
) -> [L::Ints; R] {
    let mut sums = [lanes.splat(0); R];
    // SAFETY: the caller vouches for the block.
    unsafe {
        if BITS == 8 {
            for (index, vector) in vectors.iter().enumerate() {
                lanes.prefetch(vector.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
                let codes = lanes.unsigned(lanes.read(vector));
                for (sum, inputs) in sums.iter_mut().zip(inputs) {
                    *sum = lanes.dot(*sum, codes, lanes.signed(lanes.splat(*inputs.add(2 + index).cast())));
                }
            }
            return sums;
        }
        let (groups, rest) = vectors.as_chunks::<4>();
        let mut inputs = array!(|row in R| inputs[row].add(2).cast::<i32>());
        for group in groups {
            add_nibbles(lanes, group, &mut inputs, &mut sums);
        }
        if !rest.is_empty() {
            add_nibbles(lanes, rest, &mut inputs, &mut sums);
        }
    }
    sums
}

/// Adds the products of up to four vectors of 4-bit codes, and moves the inputs past them.
///
/// # Safety
/// Each of `inputs` must point to two words for each vector.
#[inline(always)]
unsafe fn add_nibbles<L: Lanes, const R: usize>(
    lanes: L,
    vectors: &[[i32; LANES]],
    inputs: &mut [*const i32; R],
    sums: &mut [L::Ints; R],
) {
    let mut partial = [lanes.splat(0); R];
    for vector in vectors {
        lanes.prefetch(vector.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
        let words = lanes.read(vector);
        for half in [words, lanes.shift_right(words, 4)] {
            let codes = lanes.and(half, lanes.splat(0x0F0F_0F0F));
            for (partial, inputs) in partial.iter_mut().zip(&mut *inputs) {
                // SAFETY: the caller vouches for the word.
                *partial = lanes.dot_nibbles(*partial, codes, lanes.splat(unsafe { **inputs }));
                *inputs = inputs.wrapping_add(1);
            }
        }
    }
    for (sum, partial) in sums.iter_mut().zip(partial) {
        *sum = lanes.add(*sum, lanes.complete(partial));
    }
}

/// The products of a block's centred codes and each row's floats.
///
/// # Safety
/// Each of `inputs` must point to a block of floats.
#[inline(always)]
unsafe fn float_sums<L: Lanes, const BITS: usize, const R: usize>(
    lanes: L,
    vectors: &[[i32; LANES]],
    zero_points: L::Ints,
    inputs: [*const f32; R],
) -> [L::Floats; R] {
    // A single row has two sums, so that each need not wait for the last product.
    let mut sums = [[lanes.splat_float(0.0); R]; 2];
    let per_vector = 32 / BITS;
    for (index, vector) in vectors.iter().enumerate() {
        lanes.prefetch(vector.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
        let words = lanes.read(vector);
        for input in 0..per_vector {
            let shifted = lanes.shift_right(words, (input % 4 * 8 + input / 4 * 4) as i32);
            let weights = lanes.to_floats(lanes.sub(lanes.and(shifted, lanes.splat((1 << BITS) - 1)), zero_points));
            for (sum, inputs) in sums[if R == 1 { input % 2 } else { 0 }].iter_mut().zip(inputs) {
                // SAFETY: the caller vouches for the block.
                let x = unsafe { *inputs.add(index * per_vector + input) };
                *sum = lanes.mul_add(weights, lanes.splat_float(x), *sum);
            }
        }
    }
    if R == 1 { [lanes.add_floats(sums[0][0], sums[1][0]); R] } else { sums[0] }
}
