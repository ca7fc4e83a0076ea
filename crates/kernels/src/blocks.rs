//! Cuts the output of a windowed kernel into blocks that fit the cache, and shares them between threads.

use std::ops::Range;

use crate::epilogue::{Epilogue, Residual};
use crate::images::{Images, Layout};
use crate::matrix::Matrix;
use crate::parallel::{SharedSlice, parallel_for, share, task_count, threads};
use crate::product::{MIN_BLOCK_ROWS, ROW_BLOCK};
use crate::scratch::Scratch;
use crate::tile::{Grid, TILE_ROWS, Target};

/// Consecutive pixels of one image: some whole lines at one depth, or a part of a single line.
pub(crate) struct Block {
    pub image: usize,
    pub ranges: [Range<usize>; 3],
    /// The same pixels, numbered through the image.
    pub pixels: Range<usize>,
}

/// A batch of images cut into blocks.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    batch: usize,
    size: [usize; 3],
    /// The number of blocks down a plane, and the number along each line.
    parts: [usize; 2],
}

impl Blocks {
    /// Cuts blocks that fit the cache at `pixel_values` values a pixel. Their number is a multiple of `threads`, and
    /// reaches `wanted` unless that would make them too small.
    pub(crate) fn new(batch: usize, size: [usize; 3], pixel_values: usize, wanted: usize, threads: usize) -> Self {
        let [depth, height, width] = size;
        let planes = batch * size[0];
        let for_cache = height * width / (ROW_BLOCK / pixel_values.max(1)).max(MIN_BLOCK_ROWS);
        let for_threads = wanted.div_ceil(planes).min(height * width / (MIN_BLOCK_ROWS / 2));
        let mut pieces = for_cache.max(for_threads).max(1);
        if pieces > 1 && planes < threads {
            pieces = pieces.next_multiple_of(threads);
        }
        let parts = [pieces.min(height), (pieces / height).clamp(1, width.div_ceil(TILE_ROWS))];
        Self { batch, size: [depth, height, width], parts }
    }

    pub(crate) fn count(&self) -> usize {
        self.batch * self.size[0] * self.parts[0] * self.parts[1]
    }

    pub(crate) fn get(&self, index: usize) -> Block {
        let [depth, height, width] = self.size;
        let [line_parts, width_parts] = self.parts;
        let strips = share(width.div_ceil(TILE_ROWS), width_parts, index % width_parts);
        let across = strips.start * TILE_ROWS..width.min(strips.end * TILE_ROWS);
        let lines = share(height, line_parts, index / width_parts % line_parts);
        let plane = index / width_parts / line_parts;
        let z = plane % depth;
        let first = (z * height + lines.start) * width + across.start;
        Block {
            image: plane / depth,
            pixels: first..first + lines.len() * across.len(),
            ranges: [z..z + 1, lines, across],
        }
    }
}

/// The sizes and costs of a kernel, from which its work is divided between threads.
pub(crate) struct Workload {
    /// The output's depth, height and width.
    pub size: [usize; 3],
    /// The input values that each output pixel brings into the cache.
    pub inputs_per_pixel: usize,
    /// The cost of each output value, in simple operations.
    pub cost_per_value: usize,
    pub weights: usize,
    /// Threads may cut the channels within each of this many groups, at multiples of `channel_grain`.
    pub groups: usize,
    pub channel_grain: usize,
}

impl Workload {
    pub(crate) fn channel_units(&self, channels: usize) -> usize {
        self.groups * (channels / self.groups).div_ceil(self.channel_grain)
    }

    /// Part `index` of the channels, cut into `parts`.
    pub(crate) fn channel_share(&self, channels: usize, parts: usize, index: usize) -> Range<usize> {
        let units = self.channel_units(channels);
        let group_channels = channels / self.groups;
        let per_group = units / self.groups;
        let first_channel = |unit: usize| unit / per_group * group_channels + unit % per_group * self.channel_grain;
        let units = share(units, parts, index);
        first_channel(units.start)..first_channel(units.end)
    }

    /// Calls `compute` with blocks and ranges of channels that cover the output once, each with a target that is valid
    /// for [`sweep`](crate::tile::sweep). The output and the epilogue are checked here.
    pub(crate) fn run(
        &self,
        output: Images<&mut [f32]>,
        epilogue: &Epilogue,
        compute: &(dyn Fn(&Block, Range<usize>, Target) + Sync),
    ) {
        let Images { batch, channels, layout, .. } = output;
        let pixels = self.size.into_iter().fold(1, usize::saturating_mul);
        output.check(batch, channels, pixels);
        epilogue.check(batch.saturating_mul(pixels), channels);
        assert!(layout != Layout::Planar || matches!(epilogue.residual, Residual::None), "planes take no residual");
        if batch == 0 || pixels == 0 || channels == 0 {
            return;
        }

        // Every thread reads the whole of the operand that is not split, so the larger of weights and pixels is split.
        let tasks = task_count((batch * pixels * channels).saturating_mul(self.cost_per_value));
        let threads = threads().min(tasks);
        let units = self.channel_units(channels);
        let by_channel = self.weights > 2 * batch * pixels * self.inputs_per_pixel && units >= 2 * threads;
        let pixel_values = self.inputs_per_pixel + channels;
        let (wanted, multiple) = if by_channel { (1, 1) } else { (tasks, threads) };
        let blocks = Blocks::new(batch, self.size, pixel_values, wanted, multiple);
        let channel_parts = if by_channel { threads } else { threads.div_ceil(blocks.count()).min(units) };
        let items = channel_parts * blocks.count();

        let output = SharedSlice::new(output.data);
        let run_item = |item: usize| {
            let block = blocks.get(item % blocks.count());
            let part = self.channel_share(channels, channel_parts, item / blocks.count());
            let rows = block.image * pixels + block.pixels.start..block.image * pixels + block.pixels.end;
            let compute_into = |grid: Grid| {
                let target = Target::new(grid, rows.clone(), part.clone(), epilogue).folded(block.ranges[2].len());
                compute(&block, part.clone(), target);
            };
            match layout {
                Layout::Interleaved { pixel_stride } => {
                    compute_into(Grid::rows(output.at(rows.start * pixel_stride + part.start), pixel_stride));
                }
                Layout::Planar => {
                    let mut results = Scratch::new(rows.len() * part.len());
                    compute_into(Grid::rows(results.as_mut_ptr(), part.len()));
                    let planes = output.at((block.image * channels + part.start) * pixels + block.pixels.start);
                    // SAFETY: the output was checked, and these pixels of these planes belong to this item alone.
                    unsafe { Matrix::new(&results, rows.len(), part.len()).transposed().write(planes, pixels) };
                }
            }
        };
        let tasks = if items < 4 * tasks && tasks > 1 { items } else { tasks };
        parallel_for(tasks, |task| share(items, tasks, task).for_each(run_item));
    }
}
