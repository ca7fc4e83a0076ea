//! Photos and other images.

use std::path::Path;

use demitasse_tensor::{Tensor, TensorError};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult};

use crate::{Error, Result};

/// A decoded image, upright.
pub struct Picture(DynamicImage);

impl Picture {
    /// Reads a PNG, JPEG, WebP, GIF or BMP file, and turns it as its EXIF orientation says.
    pub fn read(path: &Path) -> Result<Self> {
        let reader = ImageReader::open(path).and_then(ImageReader::with_guessed_format).map_err(Error::io(path))?;
        let decode = || -> ImageResult<_> {
            let mut decoder = reader.into_decoder()?;
            let orientation = decoder.orientation()?;
            let mut image = DynamicImage::from_decoder(decoder)?;
            image.apply_orientation(orientation);
            Ok(image)
        };
        decode().map(Self).map_err(|problem| Error::new(path, problem))
    }

    /// The width and the height.
    pub fn size(&self) -> [u32; 2] {
        [self.0.width(), self.0.height()]
    }

    /// Scales it with a bilinear filter that averages when it shrinks, as Pillow does.
    #[must_use]
    pub fn resized(self, [width, height]: [u32; 2]) -> Self {
        if self.size() == [width, height] {
            self
        } else {
            Self(self.0.resize_exact(width, height, FilterType::Triangle))
        }
    }

    /// The middle of it, or `None` if it is smaller than that.
    pub fn cropped(&self, [width, height]: [u32; 2]) -> Option<Self> {
        let (left, top) = (self.0.width().checked_sub(width)? / 2, self.0.height().checked_sub(height)? / 2);
        Some(Self(self.0.crop_imm(left, top, width, height)))
    }

    /// The pixels as uint8 `[height, width, channels]`: grey for one channel, RGBA for four, and otherwise RGB.
    pub fn pixels(&self, channels: usize) -> std::result::Result<Tensor, TensorError> {
        let values = match channels {
            // The weights of ITU-R 601, which Pillow and OpenCV use.
            1 => self
                .0
                .to_rgb8()
                .pixels()
                .map(|&image::Rgb([r, g, b])| {
                    ((299 * u32::from(r) + 587 * u32::from(g) + 114 * u32::from(b) + 500) / 1000) as u8
                })
                .collect(),
            4 => self.0.to_rgba8().into_raw(),
            _ => self.0.to_rgb8().into_raw(),
        };
        Tensor::from_slice(&[self.0.height() as usize, self.0.width() as usize, channels], &values)
    }
}
