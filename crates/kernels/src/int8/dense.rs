//! Convolution by register tiles, which read the image where it lies, or from a padded copy of a few lines.
//!
//! The instructions multiply unsigned inputs `x` by signed weights `w`, and
//!
//! ```text
//! Σ (x - x₀)(w - w₀) = Σ x w - x₀ Σ w - w₀ Σ (x - x₀)
//! ```
//!
//! A sum starts from the second term. The third is found for each pixel, if any `w₀` is not zero. Terms may wrap.

use std::ops::Range;

use super::column::{Block, Column};
use super::lanes::{Choice, LANES, Lanes, with_lanes};
use super::layer::Job;
use super::saturating::Saturating;
use crate::parallel::share;
use crate::{Scratch, parallel_for, task_count, threads};

/// The most output channels of any tile. Tasks get whole *slices* of so many.
const SLICE: usize = 4 * LANES;
/// A multiple of the rows of every tile.
const GRAIN: usize = 12;
/// A *block* of pixels is multiplied by each slice of weights in turn, so its input should stay in the second cache.
const MAX_BLOCK_BYTES: usize = 256 << 10;
const MAX_BLOCK: usize = 32 * GRAIN;
/// Weights of this size stay in the first cache, and a small block's results then stay there until they are whole.
const SMALL_WEIGHTS: usize = 24 << 10;
const SMALL_BLOCK: usize = 8 * GRAIN;
/// The number of multiply-adds that take about as long as one simple operation on a value.
const PRODUCTS_PER_OPERATION: usize = 64;

pub(super) fn run(job: &Job<'_>) {
    let layout = job.layout;
    let pixels = job.batch * job.axes[0].output * job.axes[1].output;
    let slices = layout.groups * layout.span().div_ceil(SLICE);
    let grains = pixels.div_ceil(GRAIN);
    let weights = layout.outputs * layout.depth();
    let cost = (weights / PRODUCTS_PER_OPERATION + layout.outputs / 4).saturating_mul(pixels.max(GRAIN));
    let tasks = task_count(cost);

    // Threads that share the pixels each read all the weights, and the other way round.
    let shares_weights = weights > 2 * job.input.values.len() || grains < tasks;
    let tasks = if shares_weights { tasks.min(2 * threads()) } else { tasks };
    let mut across = if shares_weights { tasks.min(slices) } else { 1 };
    if slices < 4 * across && grains >= tasks {
        across = (1..=across).rfind(|&count| slices.is_multiple_of(count) && tasks.is_multiple_of(count)).unwrap_or(1);
    }
    let down = tasks.div_ceil(across).min(grains);

    let choice = Choice::current();
    parallel_for(across * down, |task| {
        let grains = share(grains, down, task % down);
        let own = grains.start * GRAIN..pixels.min(grains.end * GRAIN);
        run_task(choice, job, own, share(slices, across, task / down));
    });
}

fn run_task(choice: Choice, job: &Job<'_>, pixels: Range<usize>, slices: Range<usize>) {
    let layout = job.layout;
    let [rows, columns] = job.axes;
    let [down, across] = job.axes.map(|axis| axis.span(0..axis.output));
    let (run_count, run_length) = layout.runs();
    // A tile reads whole words, so it would read past the end of an image whose runs are not.
    let is_staged = down.needs_padding() || across.needs_padding() || !run_length.is_multiple_of(4);
    let [height, width] = if is_staged { [down.reach(), across.reach()] } else { [rows.input, columns.input] };
    let pitch = width * layout.inputs;
    let origin = if is_staged { 0 } else { down.origin as usize * pitch + across.origin as usize * layout.inputs };

    let runs_per_row = run_count / rows.kernel;
    let mut runs = Scratch::<usize>::new(run_count);
    for (index, run) in runs.iter_mut().enumerate() {
        *run = index / runs_per_row * rows.dilation * pitch + index % runs_per_row * columns.dilation * layout.inputs;
    }
    let most = if !is_staged && 4 * job.weights.panels.len() <= SMALL_WEIGHTS {
        SMALL_BLOCK
    } else {
        (MAX_BLOCK_BYTES / layout.inputs / GRAIN * GRAIN).clamp(4 * GRAIN, MAX_BLOCK)
    };
    let step = pixels.len().div_ceil(pixels.len().div_ceil(most)).next_multiple_of(GRAIN);

    // The images lie one below the other, and lines are counted through all of them.
    let first_line = |output_line: usize| output_line / rows.output * height + output_line % rows.output * rows.stride;
    let mut starts = [0; MAX_BLOCK];
    for first in pixels.clone().step_by(step) {
        let pixels = first..pixels.end.min(first + step);
        let output_lines = first / columns.output..(pixels.end - 1) / columns.output + 1;
        let top = if is_staged { first_line(output_lines.start) } else { 0 };
        let bottom = first_line(output_lines.end - 1) + (rows.kernel - 1) * rows.dilation;
        for line in output_lines {
            let start = origin + (first_line(line) - top) * pitch;
            let left = line * columns.output;
            for pixel in left.max(first)..pixels.end.min(left + columns.output) {
                starts[pixel - first] = start + (pixel - left) * columns.stride * layout.inputs;
            }
        }
        let staged = is_staged.then(|| stage(job, top..bottom + 1, height, pitch));
        let source = staged.as_deref().unwrap_or(job.input.values);
        let block = Block { starts: &starts[..pixels.len()], pixels, source, runs: &runs };
        with_lanes!(choice, |lanes| multiply(lanes, job, &block, slices.clone()));
    }
}

/// Copies lines of the padded images, which are `height` lines of `pitch` bytes each, with a spare word at the end.
fn stage(job: &Job<'_>, lines: Range<usize>, height: usize, pitch: usize) -> Scratch<u8> {
    let [rows, columns] = job.axes;
    let channels = job.layout.inputs;
    let zero_point = job.input.zero_point;
    let mut staged = Scratch::new(lines.len().saturating_mul(pitch).saturating_add(4));
    for (line, target) in lines.zip(staged.chunks_exact_mut(pitch)) {
        let source = job.line(line / height, (line % height) as isize - rows.pad).unwrap_or_default();
        let source = source.get((-columns.pad).max(0) as usize * channels..).unwrap_or_default();
        let (before, rest) = target.split_at_mut(pitch.min(columns.pad.max(0) as usize * channels));
        let (inside, after) = rest.split_at_mut(source.len().min(rest.len()));
        before.fill(zero_point);
        inside.copy_from_slice(&source[..inside.len()]);
        after.fill(zero_point);
    }
    staged
}

/// Multiplies a block by some slices of the weights.
#[inline(always)]
fn multiply<L: Lanes>(lanes: L, job: &Job<'_>, block: &Block<'_>, slices: Range<usize>) {
    let layout = job.layout;
    let span = layout.span();
    let slices_per_group = span.div_ceil(SLICE);
    let run_length = layout.runs().1;
    let reach = block.runs[block.runs.len() - 1] + (layout.groups - 1) * run_length + run_length.next_multiple_of(4);
    assert!(block.starts[block.starts.len() - 1] + reach <= block.source.len());

    let span_of_inputs = block.starts[0]..block.starts[block.starts.len() - 1] + reach;
    let mut saturating = if L::SATURATES { Some(Saturating::new(lanes, layout, block, span_of_inputs)) } else { None };
    let mut centered = job.weights.zero_points.map(|_| Scratch::<i32>::new(block.starts.len()));
    for slice in slices.clone() {
        let group = slice / slices_per_group;
        let first = slice % slices_per_group * SLICE;
        let source = &block.source[group * run_length..];
        if let Some(centered) = centered.as_mut().filter(|_| first == 0 || slice == slices.start) {
            let zeros = (layout.depth() as i32).wrapping_mul(job.input.zero_point.into());
            for (sum, start) in centered.iter_mut().zip(block.starts) {
                *sum = zeros.wrapping_neg();
                for run in block.runs {
                    *sum = source[start + run..][..run_length].iter().fold(*sum, |sum, &x| sum.wrapping_add(x.into()));
                }
            }
        }
        for first in (first..span.min(first + SLICE)).step_by(L::TILE[1] * LANES) {
            let weights = &job.weights.panels[(group * span.next_multiple_of(LANES) + first) * layout.panel_length()..];
            let column = Column {
                job,
                block: Block { source, pixels: block.pixels.clone(), ..*block },
                centered: centered.as_deref(),
                weights,
                channels: group * span + first..group * span + span.min(first + L::TILE[1] * LANES),
            };
            // SAFETY: the assertion covers the last window, which starts furthest. Tasks have their own pixels or slices.
            unsafe {
                match (&mut saturating, L::TILE, column.channels.len().div_ceil(LANES)) {
                    (Some(saturating), ..) => saturating.run(lanes, &column, group * run_length),
                    (_, [6, 4], 4) => column.run::<L, 6, 4>(lanes),
                    (_, [6, 4], 3) => column.run::<L, 6, 3>(lanes),
                    (_, [6, 4], 2) => column.run::<L, 6, 2>(lanes),
                    (_, [6, _], _) => column.run::<L, 6, 1>(lanes),
                    (_, [4, _], _) => column.run::<L, 4, 1>(lanes),
                    _ => column.run::<L, 2, 1>(lanes),
                }
                job.epilogue.finish(block.pixels.clone(), column.channels);
            }
        }
    }
}
