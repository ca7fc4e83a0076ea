//! The transpose of a convolution, as a convolution with more output channels whose results are spread over pixels.
//!
//! The results whose position has the same remainder by the stride use the same taps. Each such *phase* gets channels
//! of its own, so no inserted zeros are multiplied.

use super::{Bytes, Layer, Layout, Order, Rounding, Target, Weights};
use crate::{Axis, Filter, Scratch, Window, parallel_chunks_mut};

/// The transpose of the convolution that a filter and a window describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transposed {
    /// That of the convolution which computes all phases.
    pub layout: Layout,
    kernel: [usize; 2],
    stride: [usize; 2],
    /// The remainders that no tap reaches share one phase.
    phases: [usize; 2],
}

impl Transposed {
    /// `None` if the window has three axes or is dilated, or there are no weights.
    pub fn new(filter: Filter, window: &Window) -> Option<Self> {
        let [depth, rows, columns] = *window.axes();
        if depth != Axis::UNIT || rows.dilation > 1 || columns.dilation > 1 {
            return None;
        }
        let axes = [rows, columns];
        let phases = axes.map(|axis| axis.stride.min(axis.kernel + 1));
        let filter = Filter { inputs: filter.outputs, outputs: filter.inputs * phases[0] * phases[1], ..filter };
        let layout = Layout::new(filter, &phase_window(window))?;
        Some(Self { layout, kernel: axes.map(|axis| axis.kernel), stride: axes.map(|axis| axis.stride), phases })
    }

    fn phase_count(&self) -> usize {
        self.phases[0] * self.phases[1]
    }

    /// The number of the results' channels in one group.
    fn group_outputs(&self) -> usize {
        self.layout.outputs / self.layout.groups / self.phase_count()
    }

    /// Packs unsigned weights of the shape `[inputs, height, width, outputs / groups]`.
    pub fn pack(&self, values: &[u8], zero_point: u8, packed: &mut [i32]) {
        let layout = self.layout;
        let inputs = layout.inputs / layout.groups;
        let outputs = self.group_outputs();
        let mut spread = vec![zero_point; layout.outputs * layout.depth()];
        for (index, &value) in values.iter().enumerate() {
            let tap = index / outputs % (self.kernel[0] * self.kernel[1]);
            let input = index / outputs / (self.kernel[0] * self.kernel[1]);
            let tap = [tap / self.kernel[1], tap % self.kernel[1]];
            let phase = tap[0] % self.stride[0] * self.phases[1] + tap[1] % self.stride[1];
            let [row, column] = [0, 1].map(|axis| layout.kernel[axis] - 1 - tap[axis] / self.stride[axis]);
            let channel = (input / inputs * self.phase_count() + phase) * outputs + index % outputs;
            spread[channel * layout.depth() + (row * layout.kernel[1] + column) * inputs + input % inputs] = value;
        }
        let zero_points = &[zero_point.into()];
        layout.pack(Weights { values: &spread, is_signed: false, order: Order::ChannelsLast, zero_points }, packed);
    }

    /// A value for each of the layout's channels, given one for each of the results'.
    pub fn spread<T: Copy>(&self, values: &[T]) -> Vec<T> {
        values.chunks(self.group_outputs()).flat_map(|group| group.repeat(self.phase_count())).collect()
    }

    /// Runs `layer`, which has this layout, and spreads its results over `target`.
    pub fn run(&self, layer: &Layer<'_>, window: &Window, input: Bytes<'_>, rounding: Rounding, target: &mut [u8]) {
        if target.is_empty() {
            return;
        }
        let [_, rows, columns] = *window.axes();
        let outputs = self.group_outputs();
        let channels = outputs * self.layout.groups;
        let batch = target.len() / (window.input_pixels() * channels);
        let inner = phase_window(window);
        let mut results = Scratch::new((batch * self.layout.outputs).saturating_mul(inner.output_pixels()));
        layer.run(&inner, input, Target::Bytes { values: &mut results, rounding, residual: None });

        let [_, height, width] = inner.axes().map(|axis| axis.output);
        let results = &results[..];
        parallel_chunks_mut(target, columns.input * channels, columns.input * channels, |lines, target| {
            for (line, target) in lines.zip(target.chunks_exact_mut(columns.input * channels)) {
                let (row, down) = locate(rows, line % rows.input);
                for (column, target) in target.chunks_exact_mut(channels).enumerate() {
                    let (column, across) = locate(columns, column);
                    let pixel = ((line / rows.input * height + row) * width + column) * self.layout.outputs;
                    for (group, target) in target.chunks_exact_mut(outputs).enumerate() {
                        let phase = group * self.phase_count() + down * self.phases[1] + across;
                        target.copy_from_slice(&results[pixel + phase * outputs..][..outputs]);
                    }
                }
            }
        });
    }
}

/// The pixel of the phases' convolution that holds a result, and its phase.
fn locate(axis: Axis, position: usize) -> (usize, usize) {
    let stride = axis.stride as isize;
    let shifted = position as isize + axis.pad;
    let pixel = shifted.div_euclid(stride) - axis.pad.div_euclid(stride);
    (pixel as usize, axis.kernel.min(shifted.rem_euclid(stride) as usize))
}

fn phase_window(window: &Window) -> Window {
    let [_, rows, columns] = *window.axes();
    Window::new(&[rows, columns].map(|axis| {
        let kernel = axis.kernel.div_ceil(axis.stride);
        let output = locate(axis, axis.input.saturating_sub(1)).0 + 1;
        let pad = kernel as isize - 1 - axis.pad.div_euclid(axis.stride as isize);
        Axis { input: axis.output, output, kernel, pad, ..Axis::UNIT }
    }))
}
