//! Convolution in which each channel reads only itself. A lane is a channel.
//!
//! For each line of results, the bytes of four input lines are first interleaved to a *band* of words. One dot product
//! then does a column of four taps.

use std::ops::Range;

use super::lanes::{Choice, LANES, Lanes, array, with_lanes};
use super::layer::Job;
use crate::parallel::share;
use crate::window::inside;
use crate::{Scratch, parallel_for, task_count};

/// A line is done in pieces whose bands fit the first cache.
const MAX_BAND_WORDS: usize = 6 << 10;
/// The number of pixels whose sums are in flight together.
const TILE: usize = 4;

pub(super) fn run(job: &Job<'_>) {
    let [rows, columns] = job.axes;
    let layout = job.layout;
    let lines = job.batch * rows.output;
    let tasks = task_count(lines * columns.output * layout.outputs * layout.panel_length() / 3).min(lines);
    let bands = rows.kernel.div_ceil(4);
    let most = (MAX_BAND_WORDS / (bands * columns.stride * layout.inputs)).max(4 * TILE);
    let piece = columns.output.div_ceil(columns.output.div_ceil(most)).next_multiple_of(TILE);
    let band_length = columns.span(0..piece).reach().saturating_mul(layout.inputs);
    let offset =
        |tap: usize| tap / columns.kernel * band_length + tap % columns.kernel * columns.dilation * layout.inputs;

    let choice = Choice::current();
    parallel_for(tasks, |task| {
        // The last vector of a pixel may reach past its channels.
        let mut words = Scratch::<i32>::new(band_length.saturating_mul(bands).saturating_add(LANES));
        let mut taps = Scratch::<usize>::new(layout.panel_length());
        taps.iter_mut().enumerate().for_each(|(index, tap)| *tap = offset(index));
        let blank = Scratch::<u8>::filled(columns.input * layout.inputs, job.input.zero_point);
        with_lanes!(choice, |lanes| {
            let vectors = layout.outputs.div_ceil(LANES);
            let mut constants = Vec::with_capacity(vectors);
            for vector in 0..vectors {
                constants.push(job.epilogue.channels(lanes, vector * LANES));
            }
            for line in share(lines, tasks, task) {
                for first in (0..columns.output).step_by(piece) {
                    let outputs = first..columns.output.min(first + piece);
                    for (band, words) in words.chunks_exact_mut(band_length).take(bands).enumerate() {
                        interleave(job, line, band, outputs.clone(), &blank, words);
                    }
                    let pixels = line * columns.output + first..line * columns.output + outputs.end;
                    let piece = Piece { job, words: &words, pixels };
                    // SAFETY: the bands hold a whole number of tiles, and each task has its own lines.
                    unsafe {
                        match taps[..] {
                            // With the count of taps known, their weights stay in registers.
                            [a, b, c] if job.weights.zero_points.is_none() => {
                                piece.run(lanes, &constants, &[a, b, c], false)
                            }
                            _ => piece.run(lanes, &constants, &taps, job.weights.zero_points.is_some()),
                        }
                    }
                }
            }
        });
    });
}

/// Writes the band of words that some outputs of a line read, with the padding.
#[inline(always)]
fn interleave(job: &Job<'_>, line: usize, band: usize, outputs: Range<usize>, blank: &[u8], words: &mut [i32]) {
    let [rows, columns] = job.axes;
    let channels = job.layout.inputs;
    let span = columns.span(outputs);
    let valid = inside(span.origin, 1, span.reach(), span.input);
    let (before, rest) = words[..span.reach() * channels].split_at_mut(valid.start * channels);
    let (words, after) = rest.split_at_mut(valid.len() * channels);
    let zero_point = i32::from_ne_bytes([job.input.zero_point; 4]);
    before.fill(zero_point);
    after.fill(zero_point);
    if words.is_empty() {
        return;
    }

    let start = (span.origin + valid.start as isize) as usize * channels;
    let top = (line % rows.output * rows.stride) as isize - rows.pad;
    let [a, b, c, d] = array!(|index in 4| {
        // A tap past the kernel's end meets weights of zero.
        let tap = (4 * band + index).min(rows.kernel - 1);
        let source = job.line(line / rows.output, top + (tap * rows.dilation) as isize).unwrap_or(blank);
        &source[start..][..words.len()]
    });
    let quads: &mut [[u8; 4]] = bytemuck::cast_slice_mut(words);
    for (quad, ((&a, &b), (&c, &d))) in quads.iter_mut().zip(a.iter().zip(b).zip(c.iter().zip(d))) {
        *quad = [a, b, c, d];
    }
}

/// Consecutive pixels of a line, with their bands.
struct Piece<'a> {
    job: &'a Job<'a>,
    words: &'a [i32],
    pixels: Range<usize>,
}

impl Piece<'_> {
    /// `taps` holds where each vector of a panel finds its inputs in the bands.
    ///
    /// # Safety
    /// The bands must hold whole vectors for all the pixels, and no other thread may use their results.
    #[inline(always)]
    unsafe fn run<L: Lanes>(
        &self,
        lanes: L,
        constants: &[super::epilogue::Channels<L>],
        taps: &[usize],
        has_zero_points: bool,
    ) {
        let job = self.job;
        let epilogue = job.epilogue;
        let channels = job.layout.outputs;
        let [height, width] = job.layout.kernel;
        let step = job.axes[1].stride * channels;
        let last = self.pixels.len() - 1;
        for (vector, (&constants, panel)) in
            constants.iter().zip(job.weights.panels.chunks(taps.len() * LANES)).enumerate()
        {
            let first_channel = vector * LANES;
            let count = LANES.min(channels - first_channel);
            // SAFETY: the caller vouches for the bands and the results, and a panel has a vector for each tap.
            unsafe {
                for first in (0..=last).step_by(TILE) {
                    let pixels = array!(|row in TILE| (first + row).min(last));
                    let windows = array!(|row in TILE| self.words.as_ptr().add(pixels[row] * step + first_channel));
                    let mut sums = [[constants.start]; TILE];
                    for (index, &tap) in taps.iter().enumerate() {
                        let weights = lanes.signed(lanes.load(panel.as_ptr().add(index * LANES)));
                        for ([sum], window) in sums.iter_mut().zip(windows) {
                            *sum = lanes.dot(*sum, lanes.unsigned(lanes.load(window.add(tap))), weights);
                        }
                    }
                    if has_zero_points {
                        let centering = (height * width) as i32 * (L::SHIFT - i32::from(job.input.zero_point));
                        let mut centered = [lanes.splat(centering); TILE];
                        for (band, taps) in taps.chunks(width).enumerate() {
                            let ones = array!(|row in 4| u8::from(4 * band + row < height));
                            let ones = lanes.signed(lanes.splat(i32::from_ne_bytes(ones)));
                            for &tap in taps {
                                for (sum, window) in centered.iter_mut().zip(windows) {
                                    *sum = lanes.dot(*sum, lanes.unsigned(lanes.load(window.add(tap))), ones);
                                }
                            }
                        }
                        for ([sum], centered) in sums.iter_mut().zip(centered) {
                            *sum = lanes.sub(*sum, lanes.mul(centered, constants.zero_points));
                        }
                    }
                    let positions = array!(|row in TILE| (self.pixels.start + pixels[row]) * channels + first_channel);
                    epilogue.store(lanes, sums, &[constants], positions, count);
                }
            }
        }
        // SAFETY: as above.
        unsafe { job.epilogue.finish(self.pixels.clone(), 0..channels) };
    }
}
