//! The packed form of a layer's 8-bit weights.
//!
//! A *panel* serves sixteen output channels. It is a list of vectors, in which each lane holds four signed weights of
//! its channel. After the panels come each channel's sum of weights, then its zero point, and then one word that tells
//! whether any of those is not zero.

use super::lanes::LANES;
use crate::{Axis, Filter, Window};

/// The order of the axes of weights that are not packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// `[outputs, inputs, height, width]`.
    ChannelsFirst,
    /// `[outputs, height, width, inputs]`.
    ChannelsLast,
    /// `[height, width, inputs, outputs]`, as on the right of a matrix product.
    OutputsLast,
}

/// Weights as a model holds them.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub values: &'a [u8],
    /// Whether the bytes are `i8`.
    pub is_signed: bool,
    pub order: Order,
    /// One for each output channel, or one for all. They lie in the range of the bytes.
    pub zero_points: &'a [i32],
}

/// The sizes that decide where a weight is packed. They hold for images of any size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) groups: usize,
    pub(super) kernel: [usize; 2],
    /// Whether a row of taps reads consecutive bytes.
    pub(super) joins_taps: bool,
}

/// The parts of packed weights.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a> {
    pub panels: &'a [i32],
    pub sums: &'a [i32],
    /// `None` if all are zero.
    pub zero_points: Option<&'a [i32]>,
}

impl Layout {
    /// `None` if the window has three axes, or there are no weights.
    pub fn new(filter: Filter, window: &Window) -> Option<Self> {
        let [depth, rows, columns] = *window.axes();
        let Filter { inputs, outputs, groups, .. } = filter;
        let divides = groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups);
        if depth != Axis::UNIT || inputs == 0 || outputs == 0 || !divides {
            return None;
        }
        let joins_taps = groups == 1 && columns.dilation == 1;
        Some(Self { inputs, outputs, groups, kernel: [rows.kernel, columns.kernel], joins_taps })
    }

    /// The number of output channels.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The number of weights of one output channel.
    pub fn depth(&self) -> usize {
        self.kernel[0] * self.kernel[1] * (self.inputs / self.groups)
    }

    /// Whether each channel reads only itself. A lane then holds the taps of four rows.
    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.inputs && self.groups == self.outputs
    }

    /// The number of runs of consecutive bytes that an output reads, and the length of each.
    pub(super) fn runs(&self) -> (usize, usize) {
        let [height, width] = self.kernel;
        if self.joins_taps { (height, width * self.inputs) } else { (height * width, self.inputs / self.groups) }
    }

    /// The number of vectors in a panel.
    pub(super) fn panel_length(&self) -> usize {
        if self.is_depthwise() {
            return self.kernel[0].div_ceil(4) * self.kernel[1];
        }
        let (runs, length) = self.runs();
        runs * length.div_ceil(4)
    }

    /// The number of output channels that fill panels together.
    pub(super) fn span(&self) -> usize {
        if self.is_depthwise() { self.outputs } else { self.outputs / self.groups }
    }

    fn panel_words(&self) -> usize {
        self.outputs / self.span() * self.span().next_multiple_of(LANES) * self.panel_length()
    }

    /// The length of the packed weights.
    pub fn words(&self) -> usize {
        self.panel_words() + 2 * self.outputs + 1
    }

    pub(super) fn parts<'a>(&self, packed: &'a [i32]) -> Packed<'a> {
        assert_eq!(packed.len(), self.words(), "the weights were packed for another layer");
        let (panels, rest) = packed.split_at(self.panel_words());
        let (sums, rest) = rest.split_at(self.outputs);
        let (zero_points, flag) = rest.split_at(self.outputs);
        Packed { panels, sums, zero_points: (flag[0] != 0).then_some(zero_points) }
    }

    /// Calls `visit` with the output channel of each weight, its index in `order`, and its byte in the panels.
    #[inline(always)]
    fn for_each_weight(&self, order: Order, mut visit: impl FnMut(usize, usize, usize)) {
        let [height, width] = self.kernel;
        let inputs = self.inputs / self.groups;
        let [output_stride, tap_stride, input_stride] = match order {
            Order::ChannelsFirst => [self.depth(), 1, height * width],
            Order::ChannelsLast => [self.depth(), inputs, 1],
            Order::OutputsLast => [1, inputs * self.outputs, self.outputs],
        };
        let run_length = self.runs().1.next_multiple_of(4);
        let mut places = Vec::with_capacity(self.depth());
        for tap in 0..height * width {
            let (row, column) = (tap / width, tap % width);
            for input in 0..inputs {
                let depth = if self.is_depthwise() {
                    (row / 4 * width + column) * 4 + row % 4
                } else if self.joins_taps {
                    row * run_length + column * inputs + input
                } else {
                    tap * run_length + input
                };
                places.push((tap * tap_stride + input * input_stride, depth / 4 * 4 * LANES + depth % 4));
            }
        }

        let span = self.span();
        let mut panel = 0;
        for end in (span..=self.outputs).step_by(span) {
            for first in (end - span..end).step_by(LANES) {
                for &(index, byte) in &places {
                    for output in first..end.min(first + LANES) {
                        visit(output, output * output_stride + index, panel + byte + 4 * (output - first));
                    }
                }
                panel += 4 * LANES * self.panel_length();
            }
        }
    }

    /// Fills `packed`, which has [`Self::words`] words.
    pub fn pack(&self, weights: Weights<'_>, packed: &mut [i32]) {
        let Weights { values, is_signed, order, zero_points } = weights;
        assert!(packed.len() == self.words() && values.len() == self.outputs * self.depth());
        assert!(zero_points.len() == 1 || zero_points.len() == self.outputs);
        packed.fill(0);
        let (panels, rest) = packed.split_at_mut(self.panel_words());
        let (sums, rest) = rest.split_at_mut(self.outputs);
        let (zeros, flag) = rest.split_at_mut(self.outputs);
        let panels: &mut [i8] = bytemuck::cast_slice_mut(panels);
        let shift = unsigned_shift(is_signed);
        self.for_each_weight(order, |output, index, byte| {
            panels[byte] = (values[index] ^ shift) as i8;
            sums[output] = sums[output].wrapping_add(panels[byte].into());
        });
        for (zero, given) in zeros.iter_mut().zip(zero_points.iter().cycle()) {
            *zero = given - i32::from(shift);
        }
        flag[0] = zeros.iter().any(|&zero| zero != 0).into();
    }

    /// Writes the values that were packed.
    pub fn unpack(&self, packed: &[i32], is_signed: bool, order: Order, values: &mut [u8]) {
        let panels: &[u8] = bytemuck::cast_slice(self.parts(packed).panels);
        self.for_each_weight(order, |_, index, byte| values[index] = panels[byte] ^ unsigned_shift(is_signed));
    }

    /// For each output channel, the sum of its weights' distances from their zero point.
    pub fn magnitudes(&self, packed: &[i32]) -> Vec<u64> {
        let Packed { panels, zero_points, .. } = self.parts(packed);
        let panels: &[i8] = bytemuck::cast_slice(panels);
        let mut magnitudes = vec![0; self.outputs];
        self.for_each_weight(Order::ChannelsLast, |output, _, byte| {
            let zero_point = zero_points.map_or(0, |zero_points| zero_points[output]);
            magnitudes[output] += u64::from(zero_point.abs_diff(panels[byte].into()));
        });
        magnitudes
    }
}

/// What is taken off a weight to make it a signed byte.
fn unsigned_shift(is_signed: bool) -> u8 {
    if is_signed { 0 } else { 128 }
}
