//! Convolution as a product of gathered pixels and packed weights.
//!
//! The instructions multiply unsigned inputs `x` by signed weights, so the weights are packed as `w - 128`, and
//!
//! ```text
//! Σ (x - x₀)(w - w₀) = Σ x (w - 128) + (128 - w₀) Σ x - x₀ Σ (w - w₀)
//! ```
//!
//! The second term is found once for each pixel, and the third is folded into the bias. Terms may wrap, since the
//! whole is known to fit.

use std::ops::Range;

use super::Rounding;
use super::conv::{Job, Plan};
use super::lanes::Lanes;
use crate::Scratch;
use crate::scratch::Aligned;

const TILE_ROWS: usize = 6;
/// The number of pixels that are gathered at once, and multiplied by each panel of weights while it is in the cache.
const BLOCK_ROWS: usize = 8 * TILE_ROWS;

/// The output pixels that use the same taps. A convolution has one phase, and its transpose one for each remainder of
/// the position by the stride, so that it multiplies no inserted zeros.
struct Phase {
    taps: Vec<[usize; 2]>,
    /// The number of words in a gathered row.
    words: usize,
    /// `[group][panel][word][column]`. A word holds as many successive weights as one lane multiplies.
    weights: Aligned,
    /// The sum of each output channel's weights, less their zero point.
    sums: Vec<i32>,
}

pub(super) struct Dense {
    phases: Vec<Phase>,
    /// The number of phases along the width.
    across: usize,
    /// The output channels of a group, rounded up to whole vectors.
    padded: usize,
}

/// An output pixel that waits for its block to fill.
#[derive(Clone, Copy)]
struct Pending {
    /// The pixel's offset in the task's target.
    offset: usize,
    image: usize,
    /// The input pixel that tap zero reads.
    origin: [isize; 2],
}

impl Phase {
    fn new<L: Lanes>(plan: &Plan, values: &[u8], taps: Vec<[usize; 2]>, padded: usize) -> Self {
        let inputs = plan.inputs / plan.groups;
        let outputs = plan.outputs / plan.groups;
        let words = (taps.len() * inputs).div_ceil(L::DEPTH);
        let widest = L::TILE_VECTORS * L::LANES;
        let bits = 32 / L::DEPTH;
        let mut weights = Aligned::new::<u32>(plan.groups * words * padded);
        let mut sums = vec![0_i32; plan.outputs];
        let packed = weights.values_mut::<u32>(plan.groups * words * padded);
        for (output, sum) in sums.iter_mut().enumerate() {
            let group = output / outputs;
            let column = output % outputs;
            let first = column - column % widest;
            let start = (group * padded + first) * words + column - first;
            let width = widest.min(padded - first);
            for (index, tap) in taps.iter().enumerate() {
                for input in 0..inputs {
                    let weight = i32::from(plan.weight(values, output, tap[0] * plan.kernel[1] + tap[1], input));
                    let depth = index * inputs + input;
                    let part = (weight - 128) as u32 & ((1 << bits) - 1);
                    packed[start + depth / L::DEPTH * width] |= part << (depth % L::DEPTH * bits);
                    *sum = sum.wrapping_add(weight - i32::from(plan.zero_point));
                }
            }
        }
        Self { taps, words, weights, sums }
    }
}

impl Dense {
    pub(super) fn new<L: Lanes>(_: L, plan: &Plan, values: &[u8]) -> Self {
        // The remainders that no tap reaches share one empty phase.
        let [rows, columns] = [0, 1].map(|axis| {
            let kernel = plan.kernel[axis];
            let step = if plan.transposed { plan.stride[axis] } else { 1 };
            (0..step.min(kernel + 1)).map(|first| (first..kernel).step_by(step)).collect::<Vec<_>>()
        });
        let padded = (plan.outputs / plan.groups).next_multiple_of(L::LANES);
        let mut phases = Vec::new();
        for (rows, columns) in rows.iter().flat_map(|rows| columns.iter().map(move |columns| (rows, columns))) {
            let taps = rows.clone().flat_map(|row| columns.clone().map(move |column| [row, column]));
            phases.push(Phase::new::<L>(plan, values, taps.collect(), padded));
        }
        Self { phases, across: columns.len(), padded }
    }

    /// The biases as `[phase][group][padded]`, corrected for the input's zero point.
    pub(super) fn fold(&self, plan: &Plan, biases: &[i32], zero_point: u8) -> Vec<i32> {
        let outputs = (plan.outputs / plan.groups).max(1);
        let mut folded = Vec::new();
        for (biases, sums) in
            self.phases.iter().flat_map(|phase| biases.chunks(outputs).zip(phase.sums.chunks(outputs)))
        {
            folded.extend(
                biases.iter().zip(sums).map(|(bias, sum)| bias.wrapping_sub(sum.wrapping_mul(zero_point.into()))),
            );
            folded.resize(folded.len() + self.padded - outputs, 0);
        }
        folded
    }

    pub(super) fn run<L: Lanes>(&self, lanes: L, job: &Job<'_>, pixels: Range<usize>, target: &mut [u8]) {
        let mut rows = Scratch::<i32>::new(BLOCK_ROWS * self.phases[0].words);
        let mut blocks = vec![Vec::new(); self.phases.len()];
        let mut flush = |phase: usize, block: &mut Vec<Pending>| {
            lanes.enter(
                #[inline(always)]
                || self.block(lanes, job, phase, block, &mut rows, target),
            );
            block.clear();
        };
        let locate = |axis: usize, position: usize| match (&job.axes[axis], job.plan.transposed) {
            (axis, false) => (0, (position * axis.stride) as isize - axis.pad),
            (axis, true) => {
                let shifted = position as isize + axis.pad;
                let stride = axis.stride as isize;
                (axis.kernel.min(shifted.rem_euclid(stride) as usize), shifted.div_euclid(stride))
            }
        };
        for (index, [image, row, column]) in job.positions(pixels).enumerate() {
            let (down, top) = locate(0, row);
            let (across, left) = locate(1, column);
            let phase = down * self.across + across;
            blocks[phase].push(Pending { offset: index * job.plan.outputs, image, origin: [top, left] });
            if blocks[phase].len() == BLOCK_ROWS {
                flush(phase, &mut blocks[phase]);
            }
        }
        blocks
            .iter_mut()
            .enumerate()
            .filter(|(_, block)| !block.is_empty())
            .for_each(|(phase, block)| flush(phase, block));
    }

    #[inline(always)]
    fn block<L: Lanes>(
        &self,
        lanes: L,
        job: &Job<'_>,
        index: usize,
        block: &[Pending],
        rows: &mut [i32],
        target: &mut [u8],
    ) {
        let plan = job.plan;
        let phase = &self.phases[index];
        let padded = self.padded;
        let widest = L::TILE_VECTORS * L::LANES;
        let outputs = plan.outputs / plan.groups;
        let words = phase.words;
        let mut corrections = [0; BLOCK_ROWS];
        let weights = phase.weights.values::<i32>(plan.groups * words * padded);
        for group in 0..plan.groups {
            let sums = gather::<L>(job, phase, group, block, rows);
            for (correction, sum) in corrections.iter_mut().zip(sums) {
                *correction = sum.wrapping_mul(128 - i32::from(plan.zero_point));
            }
            for first in (0..padded).step_by(widest) {
                let width = widest.min(padded - first);
                for (number, pixels) in block.chunks(TILE_ROWS).enumerate() {
                    let tile = Tile {
                        rows: &rows[number * TILE_ROWS * words..][..TILE_ROWS * words],
                        corrections: &corrections[number * TILE_ROWS..][..TILE_ROWS],
                        weights: &weights[(group * padded + first) * words..][..width * words],
                        biases: &job.biases[(index * plan.groups + group) * padded + first..][..width],
                        pixels,
                        channels: group * outputs + first..group * outputs + outputs.min(first + width),
                        rounding: job.rounding,
                    };
                    match width / L::LANES {
                        4 if L::TILE_VECTORS >= 4 => tile.run::<L, 4>(lanes, target),
                        3 if L::TILE_VECTORS >= 3 => tile.run::<L, 3>(lanes, target),
                        2 if L::TILE_VECTORS >= 2 => tile.run::<L, 2>(lanes, target),
                        _ => tile.run::<L, 1>(lanes, target),
                    }
                }
            }
        }
    }
}

/// Writes what each pixel reads of one group as a row, and returns the rows' sums.
///
/// The end of a row's last word keeps whatever it held, and meets weights of zero.
#[inline(always)]
fn gather<L: Lanes>(
    job: &Job<'_>,
    phase: &Phase,
    group: usize,
    block: &[Pending],
    rows: &mut [i32],
) -> [i32; BLOCK_ROWS] {
    let inputs = job.plan.inputs / job.plan.groups;
    let mut sums = [0_i32; BLOCK_ROWS];
    for (index, tap) in phase.taps.iter().enumerate() {
        let [down, across] = [0, 1].map(|axis| {
            if job.plan.transposed {
                -((tap[axis] / job.axes[axis].stride) as isize)
            } else {
                (tap[axis] * job.axes[axis].dilation) as isize
            }
        });
        for (pixel, row) in block.iter().zip(rows.chunks_exact_mut(phase.words.max(1))) {
            let source = job.pixel(pixel.image, pixel.origin[0] + down, pixel.origin[1] + across);
            let source = &source[group * inputs..][..inputs];
            if L::DEPTH == 4 {
                bytemuck::cast_slice_mut(row)[index * inputs..][..inputs].copy_from_slice(source);
            } else {
                let halves = &mut bytemuck::cast_slice_mut::<_, i16>(row)[index * inputs..];
                halves.iter_mut().zip(source).for_each(|(half, &byte)| *half = byte.into());
            }
        }
    }
    let depth = phase.taps.len() * inputs;
    for (row, sum) in rows.chunks_exact(phase.words.max(1)).zip(&mut sums).take(block.len()) {
        *sum = match L::DEPTH {
            4 => bytemuck::cast_slice::<_, u8>(row)[..depth].iter().fold(0, |sum, &x| sum.wrapping_add(x.into())),
            _ => bytemuck::cast_slice::<_, i16>(row)[..depth].iter().fold(0, |sum, &x| sum.wrapping_add(x.into())),
        };
    }
    sums
}

/// The product of six rows and one panel. Rows beyond `pixels` are multiplied too, and dropped.
struct Tile<'a> {
    rows: &'a [i32],
    corrections: &'a [i32],
    weights: &'a [i32],
    biases: &'a [i32],
    pixels: &'a [Pending],
    channels: Range<usize>,
    rounding: Rounding,
}

impl Tile<'_> {
    #[inline(always)]
    fn run<L: Lanes, const VECTORS: usize>(&self, lanes: L, target: &mut [u8]) {
        let words = self.rows.len() / TILE_ROWS;
        let width = VECTORS * L::LANES;
        assert!(self.weights.len() == words * width && self.biases.len() == width);
        let mut sums = [[lanes.splat(0); VECTORS]; TILE_ROWS];
        let mut weights = [lanes.splat(0); VECTORS];
        // SAFETY: the assertion covers the weights and the biases, and each of the rows has `words` words.
        unsafe {
            for (sums, &correction) in sums.iter_mut().zip(&self.corrections[..TILE_ROWS]) {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = lanes.add(lanes.load(self.biases.as_ptr().add(vector * L::LANES)), lanes.splat(correction));
                }
            }
            for word in 0..words {
                for (vector, weights) in weights.iter_mut().enumerate() {
                    *weights = lanes.load(self.weights.as_ptr().add(word * width + vector * L::LANES));
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    let inputs = lanes.splat(*self.rows.get_unchecked(row * words + word));
                    for (sum, &weights) in sums.iter_mut().zip(&weights) {
                        *sum = lanes.dot(*sum, inputs, weights);
                    }
                }
            }
        }
        for (pixel, sums) in self.pixels.iter().zip(sums) {
            let target = &mut target[pixel.offset..][self.channels.clone()];
            for (vector, sum) in sums.into_iter().enumerate() {
                lanes.round(sum, self.rounding, &mut target[vector * L::LANES..]);
            }
        }
    }
}
