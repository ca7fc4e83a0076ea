//! Convolution in which each channel reads only itself. A lane is a channel.

use std::ops::Range;

use super::conv::{Job, Plan};
use super::lanes::Lanes;
use crate::scratch::Aligned;

/// Rows of weights and biases are padded to a multiple of every vector's length.
const WIDEST: usize = 16;

pub(super) struct Depthwise {
    /// `[tap][padded]`, less the zero point, each in the lower half of its word.
    weights: Aligned,
    padded: usize,
    /// The sum of each channel's weights.
    sums: Vec<i32>,
}

impl Depthwise {
    pub(super) fn new(plan: &Plan, values: &[u8]) -> Self {
        let padded = plan.outputs.next_multiple_of(WIDEST);
        let taps = plan.taps();
        let mut weights = Aligned::new::<i32>(taps * padded);
        let mut sums = vec![0_i32; plan.outputs];
        for (tap, row) in weights.values_mut::<i32>(taps * padded).chunks_mut(padded).enumerate() {
            for (channel, (word, sum)) in row.iter_mut().zip(&mut sums).enumerate() {
                let weight = i32::from(plan.weight(values, channel, tap, 0)) - i32::from(plan.zero_point);
                *word = weight & 0xFFFF;
                *sum = sum.wrapping_add(weight);
            }
        }
        Self { weights, padded, sums }
    }

    /// The biases, corrected for the input's zero point.
    pub(super) fn fold(&self, biases: &[i32], zero_point: u8) -> Vec<i32> {
        let folded =
            biases.iter().zip(&self.sums).map(|(bias, sum)| bias.wrapping_sub(sum.wrapping_mul(zero_point.into())));
        folded.chain(std::iter::repeat(0)).take(self.padded).collect()
    }

    pub(super) fn run<L: Lanes>(&self, lanes: L, job: &Job<'_>, pixels: Range<usize>, target: &mut [u8]) {
        lanes.enter(
            #[inline(always)]
            || match job.plan.kernel {
                // With the count of taps known, their loop unrolls and their addresses stay in registers.
                [3, 3] => self.convolve(lanes, job, pixels, target, 3, &mut [job.blank; 9]),
                [_, width] => self.convolve(lanes, job, pixels, target, width, &mut vec![job.blank; job.plan.taps()]),
            },
        );
    }

    #[inline(always)]
    fn convolve<'a, L: Lanes>(
        &self,
        lanes: L,
        job: &Job<'a>,
        pixels: Range<usize>,
        target: &mut [u8],
        width: usize,
        taps: &mut [&'a [u8]],
    ) {
        let [rows, columns] = job.axes;
        let channels = job.plan.inputs;
        let padded = self.padded;
        let rounding = job.rounding;
        let weights = self.weights.values::<i32>(taps.len() * padded);
        let biases = &job.biases[..padded];
        for ([image, row, column], target) in job.positions(pixels).zip(target.chunks_exact_mut(channels)) {
            let top = (row * rows.stride) as isize - rows.pad;
            let left = (column * columns.stride) as isize - columns.pad;
            for (tap, pixel) in taps.iter_mut().enumerate() {
                let down = tap / width * rows.dilation;
                let across = tap % width * columns.dilation;
                *pixel = job.pixel(image, top + down as isize, left + across as isize);
            }
            let (whole, rest) = target.split_at_mut(channels - channels % L::LANES);
            for (index, target) in whole.chunks_exact_mut(L::LANES).enumerate() {
                // SAFETY: each tap has all the channels, and the vector lies within them.
                let sums = unsafe { sum(lanes, taps, weights, biases, index * L::LANES, L::LANES) };
                lanes.round(sums, rounding, target);
            }
            if !rest.is_empty() {
                // SAFETY: as above, for the channels that remain.
                lanes.round(unsafe { sum(lanes, taps, weights, biases, whole.len(), rest.len()) }, rounding, rest);
            }
        }
    }
}

/// The sums for `count` channels from `first` on.
///
/// # Safety
/// Each tap must have those channels, `biases` a whole vector from `first` on, and `weights` such a row for each tap.
#[inline(always)]
unsafe fn sum<L: Lanes>(
    lanes: L,
    taps: &[&[u8]],
    weights: &[i32],
    biases: &[i32],
    first: usize,
    count: usize,
) -> L::Vector {
    // SAFETY: the caller vouches for all three.
    unsafe {
        let mut sums = lanes.load(biases.as_ptr().add(first));
        for (tap, pixel) in taps.iter().enumerate() {
            let weights = lanes.load(weights.as_ptr().add(tap * biases.len() + first));
            sums = lanes.dot_pairs(sums, lanes.widen(pixel.as_ptr().add(first), count), weights);
        }
        sums
    }
}
