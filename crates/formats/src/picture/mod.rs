//! Photos and other images.

mod codec;
mod drawing;
mod geometry;

use demitasse_tensor::{Tensor, TensorError};
use image::{DynamicImage, GrayImage, Rgb, RgbImage, RgbaImage};

/// A decoded image, upright.
pub struct Picture(DynamicImage);

impl Picture {
    /// A picture from uint8 `[height, width, channels]`, with 1, 3 or 4 channels.
    pub fn from_pixels(pixels: &Tensor) -> Option<Self> {
        let &[height, width, channels] = pixels.shape() else { return None };
        let width = width.try_into().ok()?;
        let height = height.try_into().ok()?;
        let values = pixels.to_vec::<u8>().ok()?;
        Some(Self(match channels {
            1 => GrayImage::from_raw(width, height, values)?.into(),
            3 => RgbImage::from_raw(width, height, values)?.into(),
            4 => RgbaImage::from_raw(width, height, values)?.into(),
            _ => return None,
        }))
    }

    /// The width and the height.
    pub fn size(&self) -> [u32; 2] {
        [self.0.width(), self.0.height()]
    }

    /// The pixels as uint8 `[height, width, channels]`: grey for one channel, RGBA for four, and otherwise RGB.
    pub fn pixels(&self, channels: usize) -> Result<Tensor, TensorError> {
        let values = match channels {
            1 => self.0.to_rgb8().pixels().map(luma).collect(),
            4 => self.0.to_rgba8().into_raw(),
            _ => self.0.to_rgb8().into_raw(),
        };
        Tensor::from_slice(&[self.0.height() as usize, self.0.width() as usize, channels], &values)
    }
}

/// A pixel's grey level by the weights of ITU-R 601, which Pillow and OpenCV use.
fn luma(pixel: &Rgb<u8>) -> u8 {
    let [red, green, blue] = pixel.0.map(u32::from);
    ((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8
}
