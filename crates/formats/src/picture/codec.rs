//! Reading and writing image files.

use std::io::Cursor;
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult};

use super::Picture;
use crate::{Draft, Error, Result};

/// The most memory that a decoded image may take. A few bytes can declare any size.
const MAX_BYTES: u64 = 512 << 20;

const JPEG_START: [u8; 2] = [0xFF, 0xD8];
const JPEG_END: [u8; 2] = [0xFF, 0xD9];

impl Picture {
    /// Reads a PNG, JPEG, WebP, GIF, BMP, TIFF or PPM file, and turns it as its EXIF orientation says.
    pub fn read(path: &Path) -> Result<Self> {
        Self::decode(&std::fs::read(path).map_err(Error::io(path))?, path)
    }

    /// [`Self::read`], from memory. `name` is for the error.
    pub fn decode(bytes: &[u8], name: &Path) -> Result<Self> {
        // The decoder would paint the missing part of a JPEG grey.
        if bytes.strip_prefix(&JPEG_START).is_some_and(|segments| !has_jpeg_end(segments)) {
            return Err(Error::new(name, "the JPEG image has no end").help("if it was downloaded, it may be cut off"));
        }
        let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(Error::io(name))?;
        let decoder = reader.into_decoder().map_err(|problem| Error::new(name, problem))?;
        if decoder.total_bytes() > MAX_BYTES {
            let (width, height) = decoder.dimensions();
            let limit = MAX_BYTES >> 20;
            return Err(Error::new(
                name,
                format!("its {width} x {height} pixels need more than the limit of {limit} MB"),
            ));
        }
        decode_upright(decoder).map(Self).map_err(|problem| Error::new(name, problem))
    }

    /// Writes a PNG or, if the name says so, a JPEG file.
    pub fn write(&self, path: &Path) -> Result<()> {
        Draft::write(path, |file| match ImageFormat::from_path(path) {
            Ok(ImageFormat::Jpeg) => Ok(self.0.to_rgb8().write_to(file, ImageFormat::Jpeg)?),
            _ => Ok(self.0.write_to(file, ImageFormat::Png)?),
        })
    }
}

fn decode_upright(mut decoder: impl ImageDecoder) -> ImageResult<DynamicImage> {
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

fn has_jpeg_end(mut segments: &[u8]) -> bool {
    // The header segments are passed over, since a thumbnail among them has an end marker of its own.
    while let &[0xFF, 0xC0..=0xCF | 0xDB..=0xFE, high, low, ..] = segments {
        let length = usize::from(u16::from_be_bytes([high, low]));
        segments = segments.get(2 + length..).unwrap_or_default();
    }
    segments.windows(2).rev().any(|pair| pair == JPEG_END)
}
