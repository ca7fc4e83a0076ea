//! Batches of images in memory.

use crate::matrix::{Matrix, extent};

/// The position of the channels among the axes of a dense tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// NCHW, and `[M, C / groups, kernel..]` for weights.
    ChannelsFirst,
    /// NHWC, and `[M, kernel.., C / groups]` for weights.
    ChannelsLast,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// A plane for each channel. Kernels convert these a block at a time, within the cache.
    Planar,
    /// The channels of a pixel stand together. With a stride larger than their number, they are a part of the
    /// channels of a wider tensor, and the others are left alone.
    Interleaved { pixel_stride: usize },
}

/// A batch of images in a slice, which may be `&[f32]` or `&mut [f32]`. A [`Window`](crate::Window) gives their size.
#[derive(Clone, Copy, Debug)]
pub struct Images<D> {
    pub data: D,
    pub batch: usize,
    pub channels: usize,
    pub layout: Layout,
}

impl<D: AsRef<[f32]>> Images<D> {
    pub fn dense(data: D, batch: usize, channels: usize, order: Order) -> Self {
        match order {
            Order::ChannelsFirst => Self { data, batch, channels, layout: Layout::Planar },
            Order::ChannelsLast => Self::interleaved(data, batch, channels, channels),
        }
    }

    pub fn interleaved(data: D, batch: usize, channels: usize, pixel_stride: usize) -> Self {
        Self { data, batch, channels, layout: Layout::Interleaved { pixel_stride } }
    }

    pub(crate) fn check(&self, batch: usize, channels: usize, pixels: usize) {
        assert_eq!((self.batch, self.channels), (batch, channels), "the batch or the channels do not match");
        let stride = match self.layout {
            Layout::Planar => channels,
            Layout::Interleaved { pixel_stride } => pixel_stride,
        };
        let needed = extent(batch.saturating_mul(pixels), channels, stride);
        assert!(stride >= channels && self.data.as_ref().len() >= needed, "the images need {needed} values");
    }
}

impl<'a> Images<&'a [f32]> {
    /// One image, with a row for each of its `pixels` and a column for each channel.
    pub(crate) fn image(&self, index: usize, pixels: usize) -> Matrix<'a> {
        let from = |stride: usize| self.data.get(index * pixels * stride..).unwrap_or_default();
        match self.layout {
            Layout::Planar => Matrix::new(from(self.channels), self.channels, pixels).transposed(),
            Layout::Interleaved { pixel_stride } => {
                Matrix::strided(from(pixel_stride), pixels, self.channels, pixel_stride)
            }
        }
    }
}
