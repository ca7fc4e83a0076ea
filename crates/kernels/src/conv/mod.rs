//! Convolution in one to three dimensions.
//!
//! An output pixel is a row of a matrix product, and that row is read where it lies in the image: one run for each
//! tap, or for each line of the window where its taps are contiguous. So nothing like `im2col` is built.
//! Where it is quicker, a 3 x 3 window goes to [`winograd`] instead.

mod depthwise;
mod dilated;
mod packing;
mod phases;
#[cfg(test)]
mod tests;
mod transforms;
mod weight_gradient;
mod winograd;
mod winograd_fallback;
mod winograd_gradient;

use std::array::from_fn;
use std::ops::Range;

use self::phases::{Phase, TapClasses};
pub use self::weight_gradient::conv_weight_gradient;
use crate::blocks::{Block, Workload};
use crate::epilogue::Epilogue;
use crate::images::{Images, Layout, Order};
use crate::matrix::Matrix;
use crate::parallel::parallel_chunks_mut;
use crate::product::{Packing, Runs};
use crate::prologue::Prologue;
use crate::scratch::{Aligned, Scratch};
use crate::staging::View;
use crate::taps::{CHANNEL_GRAIN, Combine, slide};
use crate::tile::{Grid, Target};
use crate::weights::{Format, Panels, Precision, WeightStore};
use crate::window::{Span, Window};

/// The shape of a convolution's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    /// The channels of the input and of the output, over all groups.
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
    pub order: Order,
}

impl Filter {
    fn check(&self, taps: usize, weights: usize) {
        let divides = |channels: usize| channels.is_multiple_of(self.groups);
        assert!(self.groups > 0 && divides(self.inputs) && divides(self.outputs), "{self:?} has uneven groups");
        let needed = self.outputs.saturating_mul(self.inputs / self.groups).saturating_mul(taps);
        assert_eq!(weights, needed, "the weights do not fit {self:?} with {taps} taps");
    }

    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.inputs && self.groups == self.outputs
    }

    /// Whether several groups fill a vector exactly.
    fn is_narrow(&self) -> bool {
        let width = self.inputs / self.groups;
        self.inputs == self.outputs && width.is_power_of_two() && width < Packing::current().lanes
    }

    fn algorithm(&self, window: &Window, batch: usize, transposed: bool, precision: Precision) -> Algorithm {
        let size = [1, 2].map(|axis| if transposed { window.axes[axis].input } else { window.axes[axis].output });
        let channels = if transposed { (self.outputs, self.inputs) } else { (self.inputs, self.outputs) };
        match self.groups {
            1 => {
                let rounds = !transposed && Format::rounds(precision, channels.0);
                winograd::choose_side(window, size, batch, channels, rounds)
                    .map_or(Algorithm::Direct, Algorithm::Winograd)
            }
            _ if self.is_depthwise() => Algorithm::Depthwise,
            _ if !transposed && self.is_narrow() && depthwise::suits_groups(window) => Algorithm::Narrow,
            _ => Algorithm::Direct,
        }
    }

    /// How far apart two taps, and two input channels, lie among the weights of one output channel.
    fn steps(&self, taps: usize) -> (usize, usize) {
        match self.order {
            Order::ChannelsFirst => (1, taps),
            Order::ChannelsLast => (self.inputs / self.groups, 1),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Algorithm {
    /// The weights of a phase are `[group][panel][tap][channel][column]`.
    Direct,
    /// The weights of a phase are `[tap][channel]`.
    Depthwise,
    /// For groups that are narrower than a vector. The weights are `[tap][mask][channel]`, for the input channel
    /// `channel ^ mask`.
    Narrow,
    /// With patches of this side. The weights are `[band][point][panel][channel][column]`.
    Winograd(usize),
}

/// Weights packed for the algorithm that is quickest at one size of batch and image. They work at any other size too.
pub struct PackedConv {
    filter: Filter,
    transposed: bool,
    algorithm: Algorithm,
    packing: Packing,
    classes: [TapClasses; 3],
    precision: Precision,
    format: Format,
    memory: Aligned,
}

impl PackedConv {
    /// Packs `weights`, each times the `scale` of the channel that it helps to compute.
    pub fn new(filter: Filter, window: &Window, batch: usize, weights: &[f32], scale: Option<&[f32]>) -> Self {
        Self::build(filter, window, (false, filter.algorithm(window, batch, false, Precision::Float32)), weights, scale)
    }

    /// Packs the transpose of the convolution that `filter` and `window` describe. It reads images shaped like that
    /// convolution's output and writes ones shaped like its input: it is `ConvTranspose`, and the gradient by data.
    pub fn transposed(filter: Filter, window: &Window, batch: usize, weights: &[f32], scale: Option<&[f32]>) -> Self {
        Self::build(filter, window, (true, filter.algorithm(window, batch, true, Precision::Float32)), weights, scale)
    }

    /// [`Self::new`] or [`Self::transposed`] for weights that never change, in the narrowest format that suits them.
    pub fn stored(
        filter: Filter,
        window: &Window,
        (batch, transposed): (usize, bool),
        weights: &[f32],
        scale: Option<&[f32]>,
        store: &WeightStore,
    ) -> Self {
        let algorithm = filter.algorithm(window, batch, transposed, store.precision);
        let mut conv = Self::build(filter, window, (transposed, algorithm), weights, scale);
        conv.move_into(store);
        conv
    }

    fn panels(&self) -> Panels<'_> {
        Panels::new(self.format, &self.memory, self.packed_length())
    }

    fn build(
        filter: Filter,
        window: &Window,
        (transposed, algorithm): (bool, Algorithm),
        weights: &[f32],
        scale: Option<&[f32]>,
    ) -> Self {
        filter.check(window.taps(), weights.len());
        let mut conv = Self {
            filter,
            transposed,
            algorithm,
            packing: Packing::current(),
            classes: window.axes.map(|axis| TapClasses::new(&axis, transposed)),
            precision: Precision::Float32,
            format: Format::F32,
            memory: Aligned::default(),
        };
        conv.memory = Aligned::new::<f32>(conv.packed_length());
        conv.repack(weights, scale);
        conv
    }

    /// Whether these weights are packed as they would be for this convolution.
    pub fn fits(&self, filter: Filter, window: &Window, batch: usize) -> bool {
        self.filter == filter
            && self.serves(window)
            && self.algorithm == filter.algorithm(window, batch, self.transposed, self.precision)
    }

    /// Whether the weights were packed for this window's kernel, strides and dilations.
    fn serves(&self, window: &Window) -> bool {
        let suits = match self.algorithm {
            Algorithm::Winograd(_) => winograd::applies(window),
            Algorithm::Narrow => depthwise::suits_groups(window),
            Algorithm::Direct | Algorithm::Depthwise => true,
        };
        suits && self.classes == window.axes.map(|axis| TapClasses::new(&axis, self.transposed))
    }

    /// Whether the output can be computed a few lines at a time with no loss of speed.
    pub(crate) fn is_divisible(&self) -> bool {
        !self.transposed && !matches!(self.algorithm, Algorithm::Winograd(_))
    }

    /// The numbers of channels that are read and written.
    fn channels(&self) -> (usize, usize) {
        let Filter { inputs, outputs, .. } = self.filter;
        if self.transposed { (outputs, inputs) } else { (inputs, outputs) }
    }

    /// The numbers of channels that one group reads and writes.
    fn group_channels(&self) -> (usize, usize) {
        (self.channels().0 / self.filter.groups, self.channels().1 / self.filter.groups)
    }

    fn taps(&self) -> usize {
        self.classes.iter().map(|classes| classes.kernel).product()
    }

    fn values_per_tap(&self) -> usize {
        match self.algorithm {
            Algorithm::Direct | Algorithm::Winograd(_) => {
                self.channels().0 * self.packing.padded(self.group_channels().1)
            }
            Algorithm::Depthwise | Algorithm::Narrow => self.filter.outputs * self.group_channels().0,
        }
    }

    pub(crate) fn packed_length(&self) -> usize {
        self.values_per_tap()
            * if let Algorithm::Winograd(side) = self.algorithm { (side + 2).pow(2) } else { self.taps() }
    }

    /// Convolves a batch. The two layouts may differ; a residual needs an interleaved output.
    pub fn run(&self, window: &Window, input: Images<&[f32]>, output: Images<&mut [f32]>, epilogue: &Epilogue) {
        self.run_after(None, window, input, output, epilogue);
    }

    /// [`Self::run`], on what a prologue makes of the input.
    pub fn run_after(
        &self,
        prologue: Option<&Prologue>,
        window: &Window,
        mut input: Images<&[f32]>,
        mut output: Images<&mut [f32]>,
        epilogue: &Epilogue,
    ) {
        assert!(self.serves(window), "the weights were packed for another window");
        let (sources, results) = self.channels();
        let pixels = |window: &Window| {
            let inputs = window.input_pixels();
            let outputs = window.output_pixels();
            if self.transposed { (outputs, inputs) } else { (inputs, outputs) }
        };
        input.check(output.batch, sources, pixels(window).0);
        output.check(input.batch, results, pixels(window).1);

        // Only the direct method stages its input.
        if let Some(prologue) = prologue.filter(|_| self.algorithm != Algorithm::Direct || self.filter.groups > 1) {
            let changed = apply_to_all(prologue, &input, pixels(window).0);
            return self.run(window, Images::interleaved(&changed, input.batch, sources, sources), output, epilogue);
        }

        let keeps_images = prologue.is_some_and(Prologue::varies_by_image);
        let window = &if keeps_images { *window } else { flatten(window, &mut input, &mut output) };
        let (source_pixels, result_pixels) = pixels(window);
        let (groups, channel_grain, cost_per_value) = match self.algorithm {
            Algorithm::Winograd(_) => return self.run_winograd(window, input, output, epilogue),
            Algorithm::Direct => {
                (self.filter.groups, self.packing.width, 1 + self.taps() * self.group_channels().0 / 4)
            }
            Algorithm::Depthwise | Algorithm::Narrow => (1, CHANNEL_GRAIN, self.taps() * self.group_channels().0),
        };
        let workload = Workload {
            size: window.axes.map(|axis| if self.transposed { axis.input } else { axis.output }),
            inputs_per_pixel: sources * source_pixels.div_ceil(result_pixels.max(1)).min(self.taps()),
            cost_per_value,
            weights: self.packed_length(),
            groups,
            channel_grain,
        };
        workload.run(output, epilogue, &|block, channels, target| {
            let prologue = prologue.map(|prologue| prologue.of_image(block.image));
            let source = Source { image: input.image(block.image, source_pixels), prologue: prologue.as_ref() };
            self.run_block(window, source, block, channels, target);
        });
    }

    fn run_block(&self, window: &Window, source: Source, block: &Block, channels: Range<usize>, target: Target) {
        let phases = |axis: usize| self.classes[axis].phases(window.axes[axis], block.ranges[axis].clone());
        for z in phases(0) {
            for y in phases(1) {
                for x in phases(2) {
                    let target = target.lattice([y.first, x.first], [y.step, x.step], [y.span.outputs, x.span.outputs]);
                    // SAFETY: the phases divide the block, for which `Workload::run` gave a valid target.
                    unsafe { self.run_phase(source, [z, y, x], channels.clone(), &target) };
                }
            }
        }
    }

    /// # Safety
    /// The target must be valid as for [`sweep`](crate::tile::sweep), and have the outputs of the phases.
    unsafe fn run_phase(&self, source: Source, phases: [Phase; 3], channels: Range<usize>, target: &Target) {
        let image = source.image;
        let spans = phases.map(|phase| phase.span);
        let taps: usize = spans.iter().map(|span| span.taps).product();
        if taps == 0 || image.columns == 0 {
            // SAFETY: nothing is read, and the caller vouches for the target.
            return unsafe {
                self.packing.multiply(Grid::rows(image.data.as_ptr(), 0), Runs::contiguous(0), self.panels(), target)
            };
        }
        let first = self.taps_before(phases.map(|phase| phase.class)) * self.values_per_tap();
        let weights = self.panels().skip(first);
        match self.algorithm {
            algorithm
                if algorithm == Algorithm::Narrow
                    || (algorithm == Algorithm::Depthwise && depthwise::suits(&spans)) =>
            {
                let rows = taps * self.group_channels().0;
                let weights = Matrix::new(weights.floats(), rows, self.filter.outputs).part(0..rows, channels.clone());
                // SAFETY: the caller vouches for the target.
                unsafe {
                    depthwise::convolve(self.packing.set, image.part(0..image.rows, channels), &spans, weights, target)
                };
            }
            Algorithm::Depthwise => {
                let steps = [spans[1].taps * spans[2].taps, spans[2].taps, 1].map(|taps| taps * self.filter.groups);
                let combine = Combine::Weighted { weights: weights.floats()[channels.start..].as_ptr(), steps };
                // SAFETY: the weights hold these channels for each tap, and the caller vouches for the target.
                unsafe { slide(image.part(0..image.rows, channels), &spans, combine, target) };
            }
            // SAFETY: the caller vouches for the target.
            _ if self.skips_padding(source, &spans) => unsafe {
                self.run_by_taps(image, &spans, weights, channels, target)
            },
            // SAFETY: the caller vouches for the target.
            _ => unsafe { self.run_direct(source, &spans, weights, channels, target) },
        }
    }

    /// # Safety
    /// As for [`Self::run_phase`].
    unsafe fn run_direct(
        &self,
        Source { image, prologue }: Source,
        spans: &[Span; 3],
        weights: Panels,
        channels: Range<usize>,
        target: &Target,
    ) {
        let (sources, results) = self.group_channels();
        let groups = channels.start / results..channels.end.div_ceil(results);
        let view =
            View::after(prologue, image.part(0..image.rows, groups.start * sources..groups.end * sources), spans);

        let mut counts = spans.map(|span| span.taps);
        let length =
            if view.tap_steps[2] == sources { std::mem::replace(&mut counts[2], 1) * sources } else { sources };
        let mut offsets = Scratch::new(counts.iter().product());
        for (offset, tap) in offsets.iter_mut().zip(positions(counts)) {
            *offset = (0..3).map(|axis| tap[axis] * view.tap_steps[axis]).sum();
        }
        let runs = Runs { offsets: &offsets, length, step: 1 };
        let depth = offsets.len() * length;

        for group in groups.clone() {
            let own = channels.start.max(group * results)..channels.end.min((group + 1) * results);
            let panels = weights.skip(depth * (group * self.packing.padded(results) + own.start - group * results));
            let input = view.grid().shifted((group - groups.start) * sources);
            let target = target.columns(own.start - channels.start..own.end - channels.start);
            // SAFETY: a padded view holds every tap of every output, and the caller vouches for the target.
            unsafe { self.packing.multiply(input, runs, panels, &target) };
        }
    }

    /// The number of taps in all phases that are packed before this one.
    fn taps_before(&self, class: [usize; 3]) -> usize {
        let [depth, height, width] = &self.classes;
        let before: [usize; 3] = from_fn(|axis| self.classes[axis].taps_before(class[axis]));
        before[0] * height.kernel * width.kernel
            + depth.taps(class[0]) * (before[1] * width.kernel + height.taps(class[1]) * before[2])
    }
}

/// One image, with a row for each pixel, and what is applied to it before it is convolved.
#[derive(Clone, Copy)]
struct Source<'a> {
    image: Matrix<'a>,
    prologue: Option<&'a Prologue<'a>>,
}

/// What a prologue makes of images of so many pixels, with the channels last.
fn apply_to_all(prologue: &Prologue, images: &Images<&[f32]>, pixels: usize) -> Scratch {
    let channels = images.channels;
    let mut changed = Scratch::new(images.batch * pixels * channels);
    for (index, target) in changed.chunks_mut((pixels * channels).max(1)).enumerate() {
        let image = images.image(index, pixels);
        let prologue = prologue.of_image(index);
        parallel_chunks_mut(target, channels, channels, |rows, target| {
            prologue.copy(image.part(rows, 0..channels), target)
        });
    }
    changed
}

/// The positions in a box, with the last axis fastest.
fn positions([depth, height, width]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..depth).flat_map(move |z| (0..height).flat_map(move |y| (0..width).map(move |x| [z, y, x])))
}

/// Without a neighbourhood, an image is one long line, and so is a whole batch that is interleaved.
fn flatten<A, B>(window: &Window, first: &mut Images<A>, second: &mut Images<B>) -> Window {
    if !window.is_pointwise() {
        return *window;
    }
    let mut pixels = window.input_pixels();
    if first.layout != Layout::Planar && second.layout != Layout::Planar {
        pixels *= first.batch;
        first.batch = 1;
        second.batch = 1;
    }
    Window::pointwise(pixels)
}
