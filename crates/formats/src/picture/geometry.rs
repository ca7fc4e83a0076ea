//! Scaling and cropping.

use std::path::Path;

use image::imageops::FilterType;

use super::Picture;
use crate::{Error, Result};

/// The most pixels that scaling may make. The filter works in four floats for each, so they take 4 GB.
const MAX_SCALED_PIXELS: u64 = 1 << 28;

impl Picture {
    /// Scales the picture with a bilinear filter that averages when it shrinks, as Pillow does. `name` is for the
    /// error.
    pub fn resized(self, size @ [width, height]: [u32; 2], name: &Path) -> Result<Self> {
        if self.size() == size {
            return Ok(self);
        }
        // The filter changes the height first, so the old width counts too.
        if u64::from(width.max(self.0.width())) * u64::from(height) > MAX_SCALED_PIXELS {
            let problem = format!("scaling it to {width} x {height} needs over {MAX_SCALED_PIXELS} pixels, the limit");
            return Err(Error::new(name, problem));
        }
        Ok(Self(self.0.resize_exact(width, height, FilterType::Triangle)))
    }

    /// The middle of the picture, or `None` if the picture is smaller than `size`.
    pub fn cropped(&self, size @ [width, height]: [u32; 2]) -> Option<Self> {
        let left = self.0.width().checked_sub(width)? / 2;
        let top = self.0.height().checked_sub(height)? / 2;
        self.region([left, top], size)
    }

    /// The part of this size from `[left, top]` on, or `None` if that reaches outside the picture.
    pub fn region(&self, [left, top]: [u32; 2], [width, height]: [u32; 2]) -> Option<Self> {
        let fits = left.checked_add(width)? <= self.0.width() && top.checked_add(height)? <= self.0.height();
        fits.then(|| Self(self.0.crop_imm(left, top, width, height)))
    }
}
