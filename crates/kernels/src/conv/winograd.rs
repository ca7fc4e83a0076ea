//! 3 x 3 convolution by Winograd's method.
//!
//! The output is cut into square *patches* of 2 or 4 pixels a side. For a block of patches, the inputs are transformed
//! into 16 or 36 matrices, one for each *point*, with a row for each patch. Each is multiplied by its own weights, a
//! band of output channels at a time, and the band's products are transformed back while they are still in the cache.

use std::ops::Range;
use std::sync::LazyLock;

use super::transforms::{Transforms, along_both, by_side};
use super::winograd_fallback::were_finite;
use super::{Algorithm, PackedConv};
use crate::epilogue::{Epilogue, Residual};
use crate::images::{Images, Layout};
use crate::matrix::Matrix;
use crate::parallel::{SharedSlice, parallel_for, share, task_count, threads};
use crate::product::{Packing, ROW_BLOCK, Runs};
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::tile::{Grid, Pointers, TILE_ROWS, Target, finish};
use crate::transpose::transpose;
use crate::window::{Axis, Window};

/// The output channels that are multiplied and transformed together: whole panels on every instruction set.
const BAND: usize = 64;
/// Added to the distance between two points' matrices, so that they do not all fall into one set of the cache.
pub(super) const SKEW: usize = 16;

static IS_ALLOWED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("DEMITASSE_WINOGRAD").is_none_or(|value| value != "0"));

pub(super) fn applies(window: &Window) -> bool {
    window.axes[0] == Axis::UNIT
        && window.axes[1..].iter().all(|axis| (axis.kernel, axis.stride, axis.dilation) == (3, 1, 1))
}

/// The side of the patch that makes a convolution quickest, or `None` if the direct method does.
///
/// Costs are in cycles of a core that does two vector multiply-adds in each, and reads two weights from memory. If it
/// `rounds` to bfloat16, both are twice as quick, except with patches of 4, which would lose too many digits.
pub(super) fn choose_side(
    window: &Window,
    [height, width]: [usize; 2],
    batch: usize,
    (sources, results): (usize, usize),
    rounds: bool,
) -> Option<usize> {
    if !*IS_ALLOWED || !applies(window) || sources == 0 {
        return None;
    }
    let lanes = Packing::current().lanes;
    let [inputs, outputs] = [sources, results].map(|channels| channels.div_ceil(lanes) as f64);
    let cost = |points: usize, rows: usize, overhead: f64| {
        let speed = if rounds && points < 36 { 4.0 } else { 2.0 };
        let compute = points as f64 * rows as f64 * (sources as f64 * outputs / speed + overhead);
        let memory = points as f64 * sources as f64 * results as f64 / speed;
        compute.max(memory) + 0.3 * compute.min(memory)
    };
    let by_patches = |side: usize| {
        let patches = batch * height.div_ceil(side) * width.div_ceil(side);
        (cost((side + 2).pow(2), patches, 4.0 * inputs + 6.0 * outputs), Some(side))
    };
    let direct = (0.9 * cost(9, batch * height * width, 0.0), None);
    [direct, by_patches(2), by_patches(4)].into_iter().min_by(|a, b| a.0.total_cmp(&b.0))?.1
}

/// Where the patches of a batch lie.
#[derive(Clone, Copy)]
pub(super) struct Patches {
    pub side: usize,
    /// For the height and the width: the sizes of the input and of the output, and the padding before.
    pub axes: [(usize, usize, isize); 2],
}

impl Patches {
    pub fn new(side: usize, window: &Window, transposed: bool) -> Self {
        let axis = |axis: Axis| {
            if transposed { (axis.output, axis.input, 2 - axis.pad) } else { (axis.input, axis.output, axis.pad) }
        };
        Self { side, axes: [axis(window.axes[1]), axis(window.axes[2])] }
    }

    pub fn per_image(&self) -> usize {
        self.axes[0].1.div_ceil(self.side) * self.axes[1].1.div_ceil(self.side)
    }

    /// A patch's image, and the row and column of its first output.
    #[inline]
    pub fn locate(&self, patch: usize) -> (usize, usize, usize) {
        let across = self.axes[1].1.div_ceil(self.side);
        let within = patch % self.per_image();
        (patch / self.per_image(), within / across * self.side, within % across * self.side)
    }
}

/// Transforms the inputs of some patches into rows of the points' matrices, which lie `stride` apart.
#[inline(always)]
pub(super) fn transform_inputs<S: Simd, T: Transforms<M, N>, const M: usize, const N: usize>(
    simd: S,
    layout: &Patches,
    (pixels, zeros): (Matrix, &[f32]),
    patches: Range<usize>,
    (matrices, stride): (&mut [f32], usize),
) {
    let [(height, _, top), (width, _, left)] = layout.axes;
    let channels = pixels.columns;
    let padded = channels.next_multiple_of(S::LANES);
    assert!(zeros.len() >= channels && matrices.len() >= (N * N - 1) * stride + patches.len() * padded);
    for (index, patch) in patches.enumerate() {
        let (image, y, x) = layout.locate(patch);
        let mut sources = [[zeros.as_ptr(); N]; N];
        for (row, line) in sources.iter_mut().enumerate() {
            for (column, source) in line.iter_mut().enumerate() {
                let y = (y + row).wrapping_add_signed(-top);
                let x = (x + column).wrapping_add_signed(-left);
                if y < height && x < width {
                    *source = pixels.data[((image * height + y) * width + x) * pixels.stride..][..channels].as_ptr();
                }
            }
        }
        macro_rules! transform {
            ($channel:expr, $lanes:expr) => {
                // SAFETY: each source has all the channels, and the assertion covers the rows that are written.
                unsafe {
                    let half = along_both!(simd, T::input, N => N, |row, column| simd.load_up_to(sources[row][column].add($channel), $lanes));
                    let first = matrices.as_mut_ptr().add(index * padded + $channel);
                    for row in 0..N {
                        let line = T::input(simd, half[row]);
                        for column in 0..N {
                            simd.store(first.add((row * N + column) * stride), line[column]);
                        }
                    }
                }
            };
        }
        for vector in 0..channels / S::LANES {
            transform!(vector * S::LANES, S::LANES);
        }
        if padded > channels {
            transform!(padded - S::LANES, channels % S::LANES);
        }
    }
}

/// Transforms the products of some patches back, and finishes them into the target's rows, one for each pixel.
///
/// # Safety
/// The target must be valid as for [`sweep`](crate::tile::sweep) at the pixels of these patches.
#[inline(always)]
unsafe fn transform_outputs<S: Simd, T: Transforms<M, N>, const M: usize, const N: usize>(
    simd: S,
    layout: &Patches,
    (products, stride): (&[f32], usize),
    patches: Range<usize>,
    target: &Target,
) {
    let [(_, height, _), (_, width, _)] = layout.axes;
    let padded = target.columns.next_multiple_of(S::LANES);
    assert!(target.columns <= BAND && products.len() >= (N * N - 1) * stride + patches.len() * padded);
    // The pixels of a patch that lie outside the image go here.
    let mut outside = [0f32; BAND];
    let outside = outside.as_mut_ptr().cast_const();
    let addend = target.addend.map_or(target.output, |(grid, _)| grid);
    for (index, patch) in patches.enumerate() {
        let (image, y, x) = layout.locate(patch);
        let mut lines = [Pointers { outputs: [outside; M], addends: [outside; M] }; M];
        for (row, line) in lines.iter_mut().enumerate().take(height - y) {
            for column in 0..M.min(width - x) {
                let pixel = (image * height + y + row) * width + x + column;
                line.outputs[column] = target.output.at(0, pixel);
                line.addends[column] = addend.at(0, pixel);
            }
        }
        for channel in (0..target.columns).step_by(S::LANES) {
            // SAFETY: the assertion covers the products and `outside`, and the caller vouches for the pixels.
            unsafe {
                let first = products.as_ptr().add(index * padded + channel);
                let half = along_both!(simd, T::output, N => M, |row, column| simd.load(first.add((row * N + column) * stride)));
                for row in 0..M {
                    let line = T::output(simd, half[row]);
                    let mut tile = [[simd.zero(); 1]; M];
                    for column in 0..M {
                        tile[column][0] = line[column];
                    }
                    finish(simd, tile, &lines[row], target, channel, S::LANES.min(target.columns - channel));
                }
            }
        }
    }
}

/// Transforms nine equally long runs of weights into runs that lie `stride` apart.
#[inline(always)]
fn transform_weights<S: Simd, T: Transforms<M, N>, const M: usize, const N: usize>(
    simd: S,
    taps: &[f32],
    points: &mut [f32],
    stride: usize,
) {
    let length = taps.len() / 9;
    for at in (0..length).step_by(S::LANES) {
        let half = along_both!(simd, T::weights, 3 => N, |row, column| simd.read(&taps[(row * 3 + column) * length + at..][..S::LANES]));
        for row in 0..N {
            for (column, value) in T::weights(simd, half[row]).into_iter().enumerate() {
                simd.write(&mut points[(row * N + column) * stride + at..][..S::LANES], value);
            }
        }
    }
}

/// Returns some images as a matrix with a row for each pixel. Planar images are first transposed into `converted`.
pub(super) fn interleaved<'a>(
    all: &Images<&'a [f32]>,
    images: Range<usize>,
    pixels: usize,
    converted: &'a mut Option<Scratch>,
) -> Matrix<'a> {
    let first = images.start * pixels;
    let rows = images.len() * pixels;
    let channels = all.channels;
    match all.layout {
        Layout::Interleaved { pixel_stride } => {
            Matrix::strided(all.data.get(first * pixel_stride..).unwrap_or_default(), rows, channels, pixel_stride)
        }
        Layout::Planar => {
            let converted = converted.insert(Scratch::new(rows * channels));
            transpose(&all.data[first * channels..][..rows * channels], converted, channels, pixels);
            Matrix::new(converted, rows, channels)
        }
    }
}

impl PackedConv {
    pub(super) fn bands(&self) -> usize {
        self.channels().1.div_ceil(BAND)
    }

    pub(super) fn band(&self, index: usize) -> Range<usize> {
        index * BAND..self.channels().1.min((index + 1) * BAND)
    }

    pub(super) fn pack_winograd(&self, side: usize, weights: &[f32], scale: Option<&[f32]>, packed: &mut [f32]) {
        let sources = self.channels().0;
        let points = (side + 2).pow(2);
        let packing = self.packing;
        let taps: [usize; 9] = std::array::from_fn(|tap| if self.transposed { 8 - tap } else { tap });
        let tasks = task_count(2 * packed.len()).min(self.bands());
        let packed = SharedSlice::new(packed);
        parallel_for(tasks, |task| {
            for band in share(self.bands(), tasks, task).map(|index| self.band(index)) {
                let stride = sources * packing.padded(band.len());
                // SAFETY: the bands divide the weights between them, and each is packed by one task.
                let own = unsafe {
                    std::slice::from_raw_parts_mut(packed.at(points * sources * band.start), points * stride)
                };
                for first in band.clone().step_by(packing.width) {
                    let columns = first..band.end.min(first + packing.width);
                    let mut panel = Scratch::filled(9 * sources * packing.padded(columns.len()), 0.0);
                    self.fill_panel(weights, scale, &taps, columns, &mut panel);
                    by_side!(
                        packing.set,
                        side,
                        transform_weights(&panel, &mut own[(first - band.start) * sources..], stride)
                    );
                }
            }
        });
    }

    /// Planar images are converted first, as few at a time as fill a block of patches.
    pub(super) fn run_winograd(
        &self,
        window: &Window,
        input: Images<&[f32]>,
        output: Images<&mut [f32]>,
        epilogue: &Epilogue,
    ) {
        let Algorithm::Winograd(side) = self.algorithm else {
            unreachable!("the weights are packed for another algorithm")
        };
        let layout = Patches::new(side, window, self.transposed);
        let results = self.channels().1;
        let read = layout.axes[0].0 * layout.axes[1].0;
        let written = layout.axes[0].1 * layout.axes[1].1;
        let batch = input.batch;
        epilogue.check(batch * written, results);
        let has_residual = !matches!(epilogue.residual, Residual::None);
        assert!(output.layout != Layout::Planar || !has_residual, "planes take no residual");
        if batch * written * results == 0 {
            return;
        }
        let is_planar = input.layout == Layout::Planar || output.layout == Layout::Planar;
        let parts =
            if is_planar && !has_residual { batch / self.most_patches(side).div_ceil(layout.per_image()) } else { 1 };
        let parts = if parts < 2 * threads() { 1 } else { parts };
        let target = SharedSlice::new(output.data);
        parallel_for(parts, |part| {
            let images = share(batch, parts, part);
            let mut converted = None;
            let pixels = interleaved(&input, images.clone(), read, &mut converted);
            // SAFETY: the output and the epilogue were checked, and these images belong to this part alone.
            unsafe {
                match output.layout {
                    Layout::Interleaved { pixel_stride: step } => {
                        let own = std::slice::from_raw_parts_mut(
                            target.at(images.start * written * step),
                            (images.len() * written - 1) * step + results,
                        );
                        self.run_patches(&layout, images.len(), pixels, (own, step), epilogue);
                    }
                    Layout::Planar => {
                        let mut scratch = Scratch::new(images.len() * written * results);
                        self.run_patches(&layout, images.len(), pixels, (&mut scratch, results), epilogue);
                        let planes =
                            std::slice::from_raw_parts_mut(target.at(images.start * written * results), scratch.len());
                        transpose(&scratch, planes, written, results);
                    }
                }
            }
        });
    }

    /// The largest number of patches in a block. A block fits the cache, unless large weights would then be read too
    /// often.
    fn most_patches(&self, side: usize) -> usize {
        let for_cache = ROW_BLOCK / ((side + 2).pow(2) * (self.channels().0 + self.band(0).len()));
        let for_weights = match self.packed_length() / ROW_BLOCK {
            0 => 12,
            1..8 => 24,
            _ => 60,
        };
        for_cache.max(for_weights)
    }

    /// # Safety
    /// The output must hold all the pixels at that step, and the epilogue must have been checked against them.
    unsafe fn run_patches(
        &self,
        layout: &Patches,
        batch: usize,
        pixels: Matrix,
        (output, step): (&mut [f32], usize),
        epilogue: &Epilogue,
    ) {
        let (sources, results) = self.channels();
        let side = layout.side;
        let packing = self.packing;
        let patches = batch * layout.per_image();
        let points = (side + 2).pow(2);
        let depth = packing.padded(sources);
        let threads = threads().min(task_count(patches * points * results * (1 + sources / 4)));
        // The threads split either the patches or the bands. If they split the bands, each transforms all the inputs.
        let few_blocks = patches.div_ceil(self.most_patches(side));
        let parts = if few_blocks < threads && self.bands() >= threads { threads } else { 1 };
        let strips = patches.div_ceil(TILE_ROWS);
        let blocks = if parts > 1 { few_blocks } else { few_blocks.next_multiple_of(threads).min(strips) };
        let weights = self.panels();
        let output = SharedSlice::new(output);
        let run_item = |item: usize| {
            let own = share(strips, blocks, item / parts);
            let own = own.start * TILE_ROWS..patches.min(own.end * TILE_ROWS);
            let stride = own.len() * depth + SKEW;
            let zeros = Scratch::filled(sources, 0.0);
            let mut matrices = Scratch::new(points * stride);
            by_side!(
                packing.set,
                side,
                transform_inputs(layout, (pixels, &zeros), own.clone(), (&mut matrices, stride))
            );
            for band in share(self.bands(), parts, item % parts).map(|index| self.band(index)) {
                let width = packing.padded(band.len());
                let product_stride = own.len() * width + SKEW;
                let weights = weights.skip(points * sources * band.start);
                let mut products = Scratch::<f32>::new(points * product_stride);
                for point in 0..points {
                    let rows = Grid::rows(products[point * product_stride..].as_mut_ptr(), width);
                    let input = Grid::rows(matrices[point * stride..].as_ptr(), depth);
                    let panels = weights.skip(point * sources * width);
                    let target = Target::new(rows, 0..own.len(), 0..width, &Epilogue::default());
                    // SAFETY: both matrices have a row for each of the block's patches.
                    unsafe { packing.multiply(input, Runs::contiguous(sources), panels, &target) };
                }
                let target = Target::new(Grid::rows(output.at(band.start), step), 0..0, band, epilogue);
                if !were_finite(side, &products, product_stride, own.len(), width) {
                    // SAFETY: the caller vouches for the output, and this item alone writes this part of it.
                    unsafe { self.run_patches_directly(layout, pixels, own.clone(), weights, &target) };
                    continue;
                }
                // SAFETY: the caller vouches for the output, and this item alone writes this part of it.
                unsafe {
                    by_side!(
                        packing.set,
                        side,
                        transform_outputs(layout, (&products, product_stride), own.clone(), &target)
                    )
                };
            }
        };
        match threads {
            1 => (0..blocks * parts).for_each(run_item),
            _ => parallel_for(blocks * parts, run_item),
        }
    }
}
