//! The tiles of a dense layer that share a block of pixels and their output channels.

use std::ops::Range;

use super::epilogue::Channels;
use super::lanes::{LANES, Lanes, array};
use super::layer::Job;
use super::products::{Operands, Plain, Prefetch, Product};

/// The bytes that a block of pixels reads.
pub(super) struct Block<'a> {
    pub pixels: Range<usize>,
    pub source: &'a [u8],
    /// Where in `source` each pixel's window starts.
    pub starts: &'a [usize],
    /// Where each run of bytes starts in a window.
    pub runs: &'a [usize],
}

pub(super) struct Column<'a> {
    pub job: &'a Job<'a>,
    pub block: Block<'a>,
    /// `Σ (x - x₀)` for each pixel, if the weights have zero points.
    pub centered: Option<&'a [i32]>,
    /// The panels from this column's first on.
    pub weights: &'a [i32],
    pub channels: Range<usize>,
}

impl Column<'_> {
    /// Has this many tiles fetch the next column's weights between them, at most a line for each vector that they read.
    #[inline(always)]
    pub(super) fn prefetch(&self, panels: usize, tiles: usize) -> Prefetch {
        Prefetch {
            next: self.weights.as_ptr().wrapping_add(panels * self.job.layout.panel_length() * LANES).cast(),
            step: (4 * LANES * panels).div_ceil(tiles).min(4 * LANES),
        }
    }

    /// # Safety
    /// Every run of every window must be readable in whole words, the channels must fill `N` panels, and no other
    /// thread may use these results.
    #[inline(always)]
    pub(super) unsafe fn run<L: Lanes, const R: usize, const N: usize>(&self, lanes: L) {
        lanes.enter(
            #[inline(always)]
            || {
                let epilogue = &self.job.epilogue;
                let channels = array!(|vector in N| epilogue.channels(lanes, self.channels.start + vector * LANES));
                let pixels = self.block.starts.len();
                let words = self.job.layout.panel_length() / self.block.runs.len();
                let mut ahead = self.prefetch(N, pixels.div_ceil(R));
                let whole = if pixels % R > R - 2 { pixels } else { pixels - pixels % R };
                // SAFETY: the caller vouches for all of it.
                unsafe {
                    for first in (0..whole).step_by(R) {
                        self.tile::<L, R, N>(lanes, first, words, &channels, &mut ahead);
                    }
                    for first in (whole..pixels).step_by(2) {
                        self.tile::<L, 2, N>(lanes, first, words, &channels, &mut ahead);
                    }
                }
            },
        );
    }

    /// Computes `R` pixels from `first` on, in runs of `words` words. Rows past the block's end repeat its last pixel.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize, const N: usize>(
        &self,
        lanes: L,
        first: usize,
        words: usize,
        channels: &[Channels<L>; N],
        ahead: &mut Prefetch,
    ) {
        let Block { starts, ref pixels, source, runs } = self.block;
        let rows = array!(|row in R| (first + row).min(starts.len() - 1));
        let mut sums = [array!(|vector in N| channels[vector].start); R];
        if let Some(centered) = self.centered {
            for (sums, row) in sums.iter_mut().zip(rows) {
                for (sum, channels) in sums.iter_mut().zip(channels) {
                    *sum = lanes.sub(*sum, lanes.mul(channels.zero_points, lanes.splat(centered[row])));
                }
            }
        }
        // SAFETY: the caller vouches for the windows, the panels and the results.
        unsafe {
            let starts = array!(|row in R| *starts.get_unchecked(rows[row]));
            let operands = Operands { source, starts, runs, words, weights: self.weights };
            Plain.add(lanes, operands, &mut sums, ahead);
            let positions =
                array!(|row in R| (pixels.start + rows[row]) * self.job.layout.outputs + self.channels.start);
            self.job.epilogue.store(lanes, sums, channels, positions, self.channels.len());
        }
    }
}
