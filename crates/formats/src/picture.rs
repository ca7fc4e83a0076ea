//! Photos and other images.

use std::io::Cursor;
use std::path::Path;

use demitasse_tensor::{Tensor, TensorError};
use font8x8::legacy::BASIC_LEGACY;
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult};

use crate::draft::Draft;
use crate::room::check_room;
use crate::{Error, Result};

/// A decoded image, upright.
pub struct Picture(DynamicImage);

/// The bytes for each pixel that a decoder's own tables, or a conversion to RGBA, take beside the image.
const SPARE_BYTES_PER_PIXEL: u64 = 8;

fn area([width, height]: [u32; 2]) -> u64 {
    u64::from(width) * u64::from(height)
}

/// The decoder would paint the missing part of a JPEG grey.
fn has_jpeg_end(bytes: &[u8]) -> bool {
    let mut rest = &bytes[2..];
    // The headers are passed over, since a thumbnail among them has an end of its own.
    while let &[0xFF, 0xC0..=0xCF | 0xDB..=0xFE, high, low, ..] = rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|pair| pair == [0xFF, 0xD9])
}

impl Picture {
    /// Reads a PNG, JPEG, WebP, GIF or BMP file, and turns it as its EXIF orientation says.
    pub fn read(path: &Path) -> Result<Self> {
        Self::decode(&std::fs::read(path).map_err(Error::io(path))?, path)
    }

    /// [`Self::read`], from memory. `name` is for the error.
    pub fn decode(bytes: &[u8], name: &Path) -> Result<Self> {
        if bytes.starts_with(&[0xFF, 0xD8]) && !has_jpeg_end(bytes) {
            return Err(Error::new(name, "the JPEG image has no end").help("if it was downloaded, it may be cut off"));
        }
        let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(Error::io(name))?;
        let decoder = reader.into_decoder().map_err(|problem| Error::new(name, problem))?;
        let (bytes, (width, height)) = (decoder.total_bytes(), decoder.dimensions());
        image::Limits::default().reserve(bytes).map_err(|problem| Error::new(name, problem))?;
        check_room(2 * bytes + SPARE_BYTES_PER_PIXEL * area([width, height])).map_err(Error::no_memory(name))?;
        Self::upright(decoder).map_err(|problem| Error::new(name, problem))
    }

    fn upright(mut decoder: impl ImageDecoder) -> ImageResult<Self> {
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        Ok(Self(image))
    }

    /// A picture from uint8 `[height, width, channels]`, with 1, 3 or 4 channels.
    pub fn from_pixels(pixels: &Tensor) -> Option<Self> {
        let (&[height, width, channels], values) = (pixels.shape(), pixels.to_vec::<u8>().ok()?) else { return None };
        let (width, height) = (width.try_into().ok()?, height.try_into().ok()?);
        Some(Self(match channels {
            1 => image::GrayImage::from_raw(width, height, values)?.into(),
            3 => image::RgbImage::from_raw(width, height, values)?.into(),
            4 => image::RgbaImage::from_raw(width, height, values)?.into(),
            _ => return None,
        }))
    }

    /// Writes a PNG or, if the name says so, a JPEG file.
    pub fn write(&self, path: &Path) -> Result<()> {
        let is_jpeg = ImageFormat::from_path(path).is_ok_and(|format| format == ImageFormat::Jpeg);
        Draft::write(path, |file| match is_jpeg {
            true => Ok(self.0.to_rgb8().write_to(file, ImageFormat::Jpeg)?),
            false => Ok(self.0.write_to(file, ImageFormat::Png)?),
        })
    }

    /// Blends a colour into the pixels of `[left, top, right, bottom]`, each by its `opacity(x, y)`.
    pub fn paint(&mut self, [left, top, right, bottom]: [u32; 4], colour: [u8; 3], opacity: impl Fn(u32, u32) -> f32) {
        if self.0.as_rgb8().is_none() {
            self.0 = self.0.to_rgb8().into();
        }
        let Some(image) = self.0.as_mut_rgb8() else { return };
        for y in top..bottom.min(image.height()) {
            for x in left..right.min(image.width()) {
                let (pixel, opacity) = (image.get_pixel_mut(x, y), opacity(x, y));
                pixel.0 =
                    [0, 1, 2].map(|i| (f32::from(pixel[i]) * (1.0 - opacity) + f32::from(colour[i]) * opacity) as u8);
            }
        }
    }

    /// Writes white text on a coloured strip, in letters that are 8 times `zoom` pixels square.
    pub fn label(&mut self, [left, top]: [u32; 2], text: &str, colour: [u8; 3], zoom: u32) {
        let letters: Vec<_> = text
            .chars()
            .take(64)
            .map(|letter| BASIC_LEGACY[if letter.is_ascii() { letter } else { '?' } as usize])
            .collect();
        let (width, height) = (8 * zoom * letters.len() as u32, 8 * zoom);
        self.paint([left, top, left + width + 2 * zoom, top + height + 2 * zoom], colour, |_, _| 1.0);
        let (left, top) = (left + zoom, top + zoom);
        self.paint([left, top, left + width, top + height], [255; 3], |x, y| {
            let (column, row) = ((x - left) / zoom, (y - top) / zoom);
            f32::from(letters[column as usize / 8][row as usize] >> (column % 8) & 1)
        });
    }

    /// The width and the height.
    pub fn size(&self) -> [u32; 2] {
        [self.0.width(), self.0.height()]
    }

    /// Scales it with a bilinear filter that averages when it shrinks, as Pillow does. `name` is for the error.
    pub fn resized(self, size @ [width, height]: [u32; 2], name: &Path) -> Result<Self> {
        if self.size() == size {
            return Ok(self);
        }
        // The height changes first, into four floats for each pixel. Callers make as many of the result.
        let pixels = area([self.0.width(), height]).saturating_add(area(size));
        check_room(pixels.saturating_mul(16 + SPARE_BYTES_PER_PIXEL)).map_err(Error::no_memory(name))?;
        Ok(Self(self.0.resize_exact(width, height, FilterType::Triangle)))
    }

    /// The middle of it, or `None` if it is smaller than that.
    pub fn cropped(&self, [width, height]: [u32; 2]) -> Option<Self> {
        let (left, top) = (self.0.width().checked_sub(width)? / 2, self.0.height().checked_sub(height)? / 2);
        Some(Self(self.0.crop_imm(left, top, width, height)))
    }

    /// The part of this size from `[left, top]` on, or `None` if that reaches outside.
    pub fn region(&self, [left, top]: [u32; 2], [width, height]: [u32; 2]) -> Option<Self> {
        let fits = left.checked_add(width)? <= self.0.width() && top.checked_add(height)? <= self.0.height();
        fits.then(|| Self(self.0.crop_imm(left, top, width, height)))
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
