//! Convolution of images with the channels last. A matrix product is a convolution of single pixels.

use super::epilogue::Epilogue;
use super::weights::Packed;
use super::{Bytes, Layout, Target, dense, depthwise};
use crate::{Axis, Window};

/// Gives `(sum + offset) * input scale * scale + bias` for each output channel, where the sum is exact.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub layout: Layout,
    /// What [`Layout::pack`] wrote.
    pub packed: &'a [i32],
    /// The scales of the weights: one for each channel, or one for all.
    pub scales: &'a [f32],
    /// One for each channel, or none.
    pub offsets: &'a [i32],
    /// One for each channel, or none.
    pub bias: &'a [f32],
}

/// The operands and sizes of one run, which its tasks share.
pub(super) struct Job<'a> {
    pub layout: Layout,
    pub weights: Packed<'a>,
    pub batch: usize,
    /// Height and width.
    pub axes: [Axis; 2],
    pub input: Bytes<'a>,
    pub epilogue: Epilogue<'a>,
}

impl Job<'_> {
    /// A line of an input image, unless it lies in the padding.
    #[inline(always)]
    pub(super) fn line(&self, image: usize, row: isize) -> Option<&[u8]> {
        let [rows, columns] = self.axes;
        let length = columns.input * self.layout.inputs;
        let row = usize::try_from(row).ok().filter(|&row| row < rows.input)?;
        Some(&self.input.values[(image * rows.input + row) * length..][..length])
    }
}

impl Layer<'_> {
    /// Convolves as many images as `target` holds. The padding stands for zeros.
    ///
    /// # Panics
    /// If the window is not one that the layout was made for, or the slices do not fit it.
    pub fn run(&self, window: &Window, input: Bytes<'_>, target: Target<'_>) {
        let layout = self.layout;
        let [depth, rows, columns] = *window.axes();
        assert!(depth == Axis::UNIT && [rows.kernel, columns.kernel] == layout.kernel);
        assert!(!layout.joins_taps || columns.dilation == 1);
        let length = target.length();
        if length == 0 {
            return;
        }
        let image_length = window.output_pixels().saturating_mul(layout.outputs);
        let batch = length / image_length;
        assert!(length == batch * image_length);
        assert!(input.values.len() == window.input_pixels().saturating_mul(batch * layout.inputs));
        let weights = layout.parts(self.packed);
        let epilogue = Epilogue::new(self, weights, input, target);
        let job = Job { layout, weights, batch, axes: [rows, columns], input, epilogue };
        if layout.is_depthwise() { depthwise::run(&job) } else { dense::run(&job) }
    }
}
