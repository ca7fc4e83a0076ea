//! Convolution by register tiles, which read the image where it lies, or from a padded copy of a few lines.
//!
//! The instructions multiply unsigned inputs `x` by signed weights `w`, and
//!
//! ```text
//! Σ (x - x₀)(w - w₀) = Σ x w - x₀ Σ w - w₀ Σ (x - x₀)
//! ```
//!
//! A sum starts from the second term. The third is found for each pixel, if any `w₀` is not zero. Terms may wrap.
//!
//! Where the quickest instruction saturates, it serves the tiles with [`Headroom`]. For the others, each panel is first
//! split or widened, as an [`ExactPanel`].

use std::ops::Range;

use super::epilogue::Channels;
use super::headroom::{Headroom, Survey};
use super::lanes::{Choice, LANES, Lanes, array, with_lanes};
use super::layer::Job;
use super::products::{Operands, Plain, Prefetch, Product, Quads, Wide};
use super::split::{ExactPanel, Split, widen_inputs};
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
/// With fewer tiles that need it, splitting or widening a panel costs more than it saves.
const MIN_PREPARED_TILES: usize = 3;
/// The number of multiply-adds that take about as long as one simple operation on a value.
const PRODUCTS_PER_OPERATION: usize = 64;

/// The rows of a tile on a CPU that saturates.
const EXACT_ROWS: usize = 4;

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

/// The bytes that a block of pixels reads.
struct Block<'a> {
    pixels: Range<usize>,
    source: &'a [u8],
    /// Where in `source` each pixel's window starts.
    starts: &'a [usize],
    /// Where each run of bytes starts in a window.
    runs: &'a [usize],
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
    let mut headroom = [Headroom::None; MAX_BLOCK / EXACT_ROWS];
    let headroom = &mut headroom[..block.starts.len().div_ceil(EXACT_ROWS)];
    if L::SATURATES {
        find_headroom(lanes, job, block, span_of_inputs.clone(), headroom);
    }
    let large_tiles = headroom.iter().filter(|&&tile| tile == Headroom::None).count();
    let prepares = L::SATURATES && large_tiles >= MIN_PREPARED_TILES;
    let mut panel = prepares.then(|| ExactPanel::new(layout.panel_length()));
    let mut wide_inputs = None;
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
            let mut exact = Exact::Plain;
            if let Some(panel) = &mut panel {
                if wide_inputs.is_none() && !panel.split(lanes, weights, block.runs) {
                    wide_inputs = Some(widen_inputs(&block.source[span_of_inputs.clone()]));
                }
                exact = match &wide_inputs {
                    Some(inputs) => {
                        let source = inputs[group * run_length..].as_ptr().wrapping_sub(span_of_inputs.start);
                        Exact::Wide(Wide { source, weights: panel.widen(lanes, weights) })
                    }
                    None => Exact::Split(panel.parts()),
                };
            }
            let column = Column {
                job,
                block: Block { source, pixels: block.pixels.clone(), ..*block },
                centered: centered.as_deref(),
                weights,
                channels: group * span + first..group * span + span.min(first + L::TILE[1] * LANES),
            };
            // SAFETY: the assertion covers the last window, which starts furthest. Tasks have their own pixels or slices.
            unsafe {
                match (L::TILE, column.channels.len().div_ceil(LANES)) {
                    _ if L::SATURATES => column.run_by_headroom(lanes, exact, headroom),
                    ([6, 4], 4) => column.run::<L, 6, 4>(lanes, Plain, |_| true),
                    ([6, 4], 3) => column.run::<L, 6, 3>(lanes, Plain, |_| true),
                    ([6, 4], 2) => column.run::<L, 6, 2>(lanes, Plain, |_| true),
                    ([6, _], _) => column.run::<L, 6, 1>(lanes, Plain, |_| true),
                    ([4, _], _) => column.run::<L, 4, 1>(lanes, Plain, |_| true),
                    _ => column.run::<L, 2, 1>(lanes, Plain, |_| true),
                }
                job.epilogue.finish(block.pixels.clone(), column.channels);
            }
        }
    }
}

/// Finds the headroom of each tile, unless it is plain that few have any.
#[inline(always)]
fn find_headroom<L: Lanes>(lanes: L, job: &Job<'_>, block: &Block<'_>, span: Range<usize>, tiles: &mut [Headroom]) {
    let layout = job.layout;
    let run_length = layout.runs().1;
    let most = match (run_length | layout.inputs).trailing_zeros() {
        0 => return,
        1 | 2 => Headroom::Pairs,
        _ => Headroom::Quads,
    };
    let Some(survey) = Survey::new(lanes, &block.source[span.clone()]) else { return };
    let length = (layout.groups - 1) * run_length + run_length.next_multiple_of(4);
    for (starts, tile) in block.starts.chunks(EXACT_ROWS).zip(tiles) {
        *tile = most;
        for start in starts.iter().map(|start| start - span.start) {
            for run in block.runs {
                *tile = survey.of(start + run..start + run + length).min(*tile);
            }
        }
    }
}

/// How a CPU that saturates multiplies a tile without headroom.
#[derive(Clone, Copy)]
enum Exact<'a> {
    /// It widens the operands as it goes.
    Plain,
    Split(Split<'a>),
    Wide(Wide<'a>),
}

/// The tiles of a block that share their output channels.
struct Column<'a> {
    job: &'a Job<'a>,
    block: Block<'a>,
    /// `Σ (x - x₀)` for each pixel, if the weights have zero points.
    centered: Option<&'a [i32]>,
    /// The panels from this column's first on.
    weights: &'a [i32],
    channels: Range<usize>,
}

impl Column<'_> {
    /// Gives each tile the quickest product that is exact for it.
    ///
    /// # Safety
    /// As for [`Self::run`], with one panel.
    #[inline(always)]
    unsafe fn run_by_headroom<L: Lanes>(&self, lanes: L, exact: Exact<'_>, tiles: &[Headroom]) {
        for headroom in [Headroom::Quads, Headroom::Pairs, Headroom::None] {
            if !tiles.contains(&headroom) {
                continue;
            }
            let takes = |pixel: usize| tiles[pixel / EXACT_ROWS] == headroom;
            let whole = Split { small: self.weights, rest: [&[]; 2] };
            // SAFETY: this is the caller's promise.
            unsafe {
                match (headroom, exact) {
                    (Headroom::Quads, _) => self.run::<L, EXACT_ROWS, 1>(lanes, Quads, takes),
                    (Headroom::Pairs, _) => self.run::<L, EXACT_ROWS, 1>(lanes, whole, takes),
                    (_, Exact::Split(split)) => self.run::<L, EXACT_ROWS, 1>(lanes, split, takes),
                    (_, Exact::Wide(wide)) => self.run::<L, EXACT_ROWS, 1>(lanes, wide, takes),
                    (_, Exact::Plain) => self.run::<L, EXACT_ROWS, 1>(lanes, Plain, takes),
                }
            }
        }
    }

    /// Computes the tiles whose first pixel it `takes`. Inlined together, the products would run out of registers.
    ///
    /// # Safety
    /// Every run of every window must be readable in whole words, the channels must fill `N` panels, the product's
    /// operands must be this column's, and no other thread may use these results.
    #[inline(never)]
    unsafe fn run<L: Lanes, const R: usize, const N: usize>(
        &self,
        lanes: L,
        product: impl Product,
        takes: impl Fn(usize) -> bool,
    ) {
        lanes.enter(
            #[inline(always)]
            || {
                let epilogue = &self.job.epilogue;
                let channels = array!(|vector in N| epilogue.channels(lanes, self.channels.start + vector * LANES));
                let pixels = self.block.starts.len();
                let panel_length = self.job.layout.panel_length();
                let words = panel_length / self.block.runs.len();
                // The tiles fetch the next column's weights between them, at most a line for each vector that they read.
                let mut ahead = Prefetch {
                    next: self.weights.as_ptr().wrapping_add(N * panel_length * LANES).cast(),
                    step: (4 * LANES * N).div_ceil(pixels.div_ceil(R)).min(4 * LANES),
                };
                let whole = if pixels % R > R - 2 { pixels } else { pixels - pixels % R };
                // SAFETY: the caller vouches for all of it.
                unsafe {
                    for first in (0..whole).step_by(R).filter(|&first| takes(first)) {
                        self.tile::<L, R, N>(lanes, product, first, words, &channels, &mut ahead);
                    }
                    for first in (whole..pixels).step_by(2).filter(|&first| takes(first)) {
                        self.tile::<L, 2, N>(lanes, product, first, words, &channels, &mut ahead);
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
        product: impl Product,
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
            product.add(lanes, operands, &mut sums, ahead);
            let positions =
                array!(|row in R| (pixels.start + rows[row]) * self.job.layout.outputs + self.channels.start);
            self.job.epilogue.store(lanes, sums, channels, positions, self.channels.len());
        }
    }
}
