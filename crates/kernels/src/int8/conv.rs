//! Convolution of images with the channels last, and its transpose.

use std::ops::Range;

use super::Rounding;
use super::dense::Dense;
use super::depthwise::Depthwise;
use super::lanes::{Choice, with_lanes};
use crate::{Axis, Filter, Window, parallel_chunks_mut};

/// The number of multiply-adds that take about as long as one simple operation on a value.
const PRODUCTS_PER_OPERATION: usize = 16;

/// Weights as `[outputs, height, width, inputs / groups]`.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub values: &'a [u8],
    pub zero_point: u8,
}

/// The error for an output channel whose sum could overflow 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overflow(pub usize);

/// The sizes and settings that decide the packed form of the weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Plan {
    pub choice: Choice,
    /// The numbers of channels that are read and written. A transposed convolution exchanges the filter's two.
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
    pub transposed: bool,
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub zero_point: u8,
}

impl Plan {
    fn new(filter: Filter, window: &Window, zero_point: u8, transposed: bool) -> Self {
        let [depth, rows, columns] = *window.axes();
        assert!(depth == Axis::UNIT && !(transposed && rows.dilation * columns.dilation > 1), "{window:?}");
        let Filter { inputs, outputs, groups, .. } = filter;
        let (inputs, outputs) = if transposed { (outputs, inputs) } else { (inputs, outputs) };
        let kernel = [rows.kernel, columns.kernel];
        let stride = [rows.stride, columns.stride];
        Self { choice: Choice::current(), inputs, outputs, groups, transposed, kernel, stride, zero_point }
    }

    pub(super) fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The weight between an output channel and an input channel of its group.
    #[inline]
    pub(super) fn weight(&self, values: &[u8], output: usize, tap: usize, input: usize) -> u8 {
        let inputs = self.inputs / self.groups;
        let outputs = self.outputs / self.groups;
        if self.transposed {
            values[((output / outputs * inputs + input) * self.taps() + tap) * outputs + output % outputs]
        } else {
            values[(output * self.taps() + tap) * inputs + input]
        }
    }
}

/// The inputs and sizes of one convolution, which its tasks share.
pub(super) struct Job<'a> {
    pub plan: &'a Plan,
    /// Height and width. `input` is what is read, even in a transposition.
    pub axes: [Axis; 2],
    pub source: &'a [u8],
    /// A pixel of zero points, which stands for those outside the image.
    pub blank: &'a [u8],
    pub biases: &'a [i32],
    pub rounding: Rounding,
}

impl<'a> Job<'a> {
    /// The image, row and column of each of these output pixels.
    #[inline(always)]
    pub(super) fn positions(&self, pixels: Range<usize>) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [height, width] = self.axes.map(|axis| axis.output);
        let mut next = [pixels.start / width / height, pixels.start / width % height, pixels.start % width];
        pixels.map(move |_| {
            let [image, row, column] = next;
            next = match (row + 1 < height, column + 1 < width) {
                (_, true) => [image, row, column + 1],
                (true, false) => [image, row + 1, 0],
                (false, false) => [image + 1, 0, 0],
            };
            [image, row, column]
        })
    }

    /// All the channels of an input pixel, which may lie in the padding.
    #[inline(always)]
    pub(super) fn pixel(&self, image: usize, row: isize, column: isize) -> &'a [u8] {
        let height = self.axes[0].input;
        let width = self.axes[1].input;
        let channels = self.plan.inputs;
        let (row, column) = (row as usize, column as usize);
        if row < height && column < width {
            &self.source[((image * height + row) * width + column) * channels..][..channels]
        } else {
            &self.blank[..channels]
        }
    }
}

enum Form {
    Dense(Dense),
    Depthwise(Depthwise),
}

/// Weights packed for the kernels. They work for images of any size.
pub struct PackedConv {
    plan: Plan,
    form: Form,
    /// For each output channel, the sum of its weights' distances from their zero point.
    magnitudes: Vec<u64>,
}

impl PackedConv {
    /// Packs for the convolution that `filter` and `window` describe, or for its transpose.
    ///
    /// # Panics
    /// If the window has three axes, a transposed one is dilated, or the weights do not fit.
    pub fn new(filter: Filter, window: &Window, weights: Weights<'_>, transposed: bool) -> Self {
        let plan = Plan::new(filter, window, weights.zero_point, transposed);
        let values = weights.values;
        let inputs = plan.inputs / plan.groups;
        assert_eq!(values.len(), plan.outputs * plan.taps() * inputs);
        let magnitude = |output: usize| {
            let weights = (0..plan.taps()).flat_map(|tap| (0..inputs).map(move |input| (tap, input)));
            weights
                .map(|(tap, input)| u64::from(plan.weight(values, output, tap, input).abs_diff(plan.zero_point)))
                .sum()
        };
        let form = if !transposed && plan.groups == plan.inputs && plan.groups == plan.outputs {
            Form::Depthwise(Depthwise::new(&plan, values))
        } else {
            Form::Dense(with_lanes!(plan.choice, |lanes| Dense::new(lanes, &plan, values)))
        };
        Self { plan, form, magnitudes: (0..plan.outputs).map(magnitude).collect() }
    }

    /// Whether [`Self::new`] would pack the same values in the same way.
    pub fn fits(&self, filter: Filter, window: &Window, zero_point: u8, transposed: bool) -> bool {
        self.plan == Plan::new(filter, window, zero_point, transposed)
    }

    /// Convolves `source`, which has this zero point, adds the biases to the exact sums, and rounds.
    ///
    /// # Panics
    /// If the window is not the one that was packed for, or the slices do not fit it.
    pub fn run(
        &self,
        window: &Window,
        (source, zero_point): (&[u8], u8),
        biases: &[i32],
        rounding: Rounding,
        target: &mut [u8],
    ) -> Result<(), Overflow> {
        let plan = &self.plan;
        let [_, rows, columns] = *window.axes();
        assert!(biases.len() == plan.outputs && [rows.kernel, columns.kernel] == plan.kernel);
        let farthest = u64::from(zero_point.max(u8::MAX - zero_point));
        let overflows =
            |(magnitude, bias): (&u64, &i32)| magnitude * farthest + u64::from(bias.unsigned_abs()) >= 1 << 31;
        if let Some(channel) = self.magnitudes.iter().zip(biases).position(overflows) {
            return Err(Overflow(channel));
        }
        let axes = [rows, columns]
            .map(|axis| if plan.transposed { Axis { input: axis.output, output: axis.input, ..axis } } else { axis });
        let biases = match &self.form {
            Form::Dense(dense) => dense.fold(plan, biases, zero_point),
            Form::Depthwise(depthwise) => depthwise.fold(biases, zero_point),
        };
        let job = Job { plan, axes, source, blank: &vec![zero_point; plan.inputs], biases: &biases, rounding };
        let cost = plan.outputs * (1 + plan.taps() * plan.inputs / plan.groups / PRODUCTS_PER_OPERATION);
        parallel_chunks_mut(target, plan.outputs, cost, |pixels, target| {
            with_lanes!(plan.choice, |lanes| match &self.form {
                Form::Dense(dense) => dense.run(lanes, &job, pixels, target),
                Form::Depthwise(depthwise) => depthwise.run(lanes, &job, pixels, target),
            });
        });
        Ok(())
    }
}
