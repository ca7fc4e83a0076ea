//! Images with the channels last, which may be some of the channels of wider ones.

use demitasse_kernels::Images;

/// Images to read: pixel `p` starts at `p * stride`.
#[derive(Clone, Copy)]
pub(super) struct Pixels<'a> {
    pub data: &'a [f32],
    pub stride: usize,
}

impl<'a> Pixels<'a> {
    /// A pixel's channels, and whatever follows them.
    #[inline(always)]
    pub fn pixel(&self, index: usize) -> &'a [f32] {
        &self.data[index * self.stride..]
    }
}

/// Images to write: some channels of each of the `pixels`, which are `stride` values long.
pub(super) struct PixelsMut<'a> {
    pub pixels: &'a mut [f32],
    pub offset: usize,
    pub channels: usize,
    pub stride: usize,
}

impl<'a> PixelsMut<'a> {
    pub fn images(self, batch: usize) -> Images<&'a mut [f32]> {
        Images::interleaved(&mut self.pixels[self.offset..], batch, self.channels, self.stride)
    }
}
