//! Turns an image file into a model's input, and an output back into an image.

use std::path::Path;

use clap::Args;
use demitasse_formats::Picture;
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::{DType, Tensor};

use super::inputs::{Feeds, image_info, port};
use crate::Model;
use crate::loader::file_error;

/// Far above any photo, and far below what would exhaust memory.
const MAX_PIXELS: u64 = 1 << 28;

#[derive(Args)]
#[command(next_help_heading = "Images, whose values become (pixel * scale - mean) / std")]
pub(super) struct Preprocessing {
    /// Resize the shorter side to this, or the image to WIDTHxHEIGHT [default: to fit the crop]
    #[arg(long, value_parser = parse_size)]
    size: Option<Size>,
    /// Keep the middle, of this size or WIDTHxHEIGHT [default: what the model needs, or 224 for a classifier]
    #[arg(long, value_parser = parse_size)]
    crop: Option<Size>,
    /// Multiply the pixels, which run from 0 to 255, by this number or fraction, such as 1/255
    #[arg(long, value_parser = parse_fraction)]
    scale: Option<f32>,
    /// One value, or one for each channel in the order that they are fed
    #[arg(long, value_delimiter = ',', allow_hyphen_values = true)]
    mean: Vec<f32>,
    /// One value, or one for each channel in the order that they are fed
    #[arg(long, value_delimiter = ',')]
    std: Vec<f32>,
    /// Feed blue first, as models from Caffe expect
    #[arg(long)]
    bgr: bool,
}

#[derive(Clone, Copy)]
enum Size {
    Side(u32),
    Exact([u32; 2]),
}

fn parse_size(text: &str) -> Result<Size, &'static str> {
    let number = |text: &str| text.parse().ok().filter(|&size: &u32| size > 0).ok_or("write it as 224 or 640x480");
    text.split_once('x').map_or_else(
        || Ok(Size::Side(number(text)?)),
        |(width, height)| Ok(Size::Exact([number(width)?, number(height)?])),
    )
}

fn parse_fraction(text: &str) -> Result<f32, &'static str> {
    let (above, below) = text.split_once('/').unwrap_or((text, "1"));
    let value =
        above.trim().parse::<f32>().ok().zip(below.trim().parse::<f32>().ok()).map(|(above, below)| above / below);
    value.filter(|value| value.is_finite()).ok_or("write it as 0.5 or 1/255")
}

/// How an input wants its images.
#[derive(Clone, Copy)]
struct ImageLayout {
    channels: usize,
    channels_last: bool,
    /// The width and the height, if they are fixed.
    size: Option<[u32; 2]>,
}

impl ImageLayout {
    fn of(shape: Option<&[Option<usize>]>) -> Option<Self> {
        let (channels, channels_last, height, width) = match shape {
            None => (3, false, None, None),
            Some(&[_, Some(channels @ (1 | 3 | 4)), height, width]) => (channels, false, height, width),
            Some(&[_, height, width, Some(channels @ (1 | 3 | 4))]) => (channels, true, height, width),
            Some(_) => return None,
        };
        Some(Self {
            channels,
            channels_last,
            size: width.zip(height).map(|(width, height)| [width as u32, height as u32]),
        })
    }

    fn shape(self, width: usize, height: usize) -> Vec<usize> {
        if self.channels_last { vec![1, height, width, self.channels] } else { vec![1, self.channels, height, width] }
    }

    /// The size to crop to unless told: none for a net whose outputs grow with the image, such as a filter or a detector.
    fn default_crop(self, model: &Model, feeds: &Feeds, name: &str) -> Option<[u32; 2]> {
        if image_info(model).is_some() {
            return None;
        }
        let side = feeds.usual_size(model, name, |side| self.shape(side, side));
        let [usual, larger] = [side, 2 * side].map(|side| feeds.outputs_with(model, name, &self.shape(side, side)));
        (larger.is_none() || larger == usual).then_some(self.size.unwrap_or([side as u32; 2]))
    }
}

/// The smallest size with the proportions of `size` that covers `target`.
fn covering(size: [u32; 2], target: [u32; 2]) -> [u32; 2] {
    let factor = (f64::from(target[0]) / f64::from(size[0])).max(f64::from(target[1]) / f64::from(size[1]));
    [0, 1].map(|axis| ((f64::from(size[axis]) * factor + 1e-9) as u32).max(target[axis]))
}

/// A channel's value out of one for each, or one for all.
fn pick(values: &[f32], channel: usize, default: f32) -> f32 {
    values.get(channel).or(values.first()).copied().unwrap_or(default)
}

impl Preprocessing {
    pub fn is_given(&self) -> bool {
        self.size.is_some() || self.crop.is_some() || self.changes_values() || self.bgr
    }

    fn changes_values(&self) -> bool {
        self.scale.is_some() || !self.mean.is_empty() || !self.std.is_empty()
    }

    /// The image at `path` as a batch of one for the input `name`, and the picture that this shows.
    pub fn tensor(&self, path: &Path, model: &Model, feeds: &Feeds, name: &str) -> Result<(Tensor, Picture)> {
        let port = port(model, name);
        let place = path.display();
        let shape = port.and_then(|port| port.shape.as_deref());
        let layout = ImageLayout::of(shape)
            .ok_or_else(|| Error::new(format!("{place}: it is an image, but the input {name:?} is none")))?;
        let picture = Picture::read(path).map_err(file_error)?;
        let crop = match (self.crop, self.size) {
            (Some(Size::Side(side)), _) => Some([side; 2]),
            (Some(Size::Exact(size)), _) => Some(size),
            (None, Some(Size::Exact(_))) => None,
            (None, Some(Size::Side(side))) => {
                layout.default_crop(model, feeds, name).map(|crop| crop.map(|size| size.min(side)))
            }
            (None, None) => layout.default_crop(model, feeds, name),
        };
        let size = match self.size {
            Some(Size::Exact(size)) => size,
            Some(Size::Side(side)) => covering(picture.size(), [side; 2]),
            None => crop.map_or(picture.size(), |crop| covering(picture.size(), crop)),
        };
        ensure!(u64::from(size[0]) * u64::from(size[1]) <= MAX_PIXELS, "{place}: {size:?} pixels are too many");
        let crop = crop.unwrap_or(size);
        let picture = picture.resized(size, path).map_err(file_error)?.cropped(crop);
        let picture =
            picture.ok_or_else(|| Error::new(format!("{place}: the crop {crop:?} exceeds the size {size:?}")))?;

        let mut pixels = picture.pixels(layout.channels)?;
        if self.bgr && layout.channels >= 3 {
            pixels.as_mut_slice::<u8>()?.chunks_mut(layout.channels).for_each(|pixel| pixel.swap(0, 2));
        }
        if self.changes_values() || port.is_none_or(|port| port.dtype != Some(DType::U8)) {
            pixels = self.normalized(&pixels, layout.channels)?;
        }
        let ordered = if layout.channels_last { pixels } else { pixels.permute(&[2, 0, 1])? };
        Ok((ordered.reshaped(&layout.shape(crop[0] as usize, crop[1] as usize))?, picture))
    }

    /// The picture in an output that is one image, with the options undone.
    pub fn picture(&self, tensor: &Tensor) -> Option<Picture> {
        let shape: Vec<_> = tensor.shape().iter().copied().map(Some).collect();
        let layout = ImageLayout::of(Some(&shape)).filter(|_| shape[0] == Some(1))?;
        let image = tensor.reshaped(&tensor.shape()[1..]).ok()?;
        let mut values =
            if layout.channels_last { image } else { image.permute(&[1, 2, 0]).ok()? }.cast(DType::F32).ok()?;
        for pixel in values.as_mut_slice::<f32>().ok()?.chunks_mut(layout.channels) {
            for (channel, value) in pixel.iter_mut().enumerate() {
                let level = (*value * pick(&self.std, channel, 1.0) + pick(&self.mean, channel, 0.0))
                    / self.scale.unwrap_or(1.0);
                *value = level.round().clamp(0.0, 255.0);
            }
            if self.bgr && layout.channels >= 3 {
                pixel.swap(0, 2);
            }
        }
        Picture::from_pixels(&values.cast(DType::U8).ok()?)
    }

    fn normalized(&self, pixels: &Tensor, channels: usize) -> Result<Tensor> {
        for (flag, values) in [("--mean", &self.mean), ("--std", &self.std)] {
            ensure!(
                [0, 1, channels].contains(&values.len()),
                "{flag} has {} values, but the input has {channels} channels",
                values.len()
            );
        }
        ensure!(!self.std.contains(&0.0), "--std cannot be zero");
        let mut values = pixels.cast(DType::F32)?;
        for (value, channel) in values.as_mut_slice::<f32>()?.iter_mut().zip((0..channels).cycle()) {
            *value =
                (*value * self.scale.unwrap_or(1.0) - pick(&self.mean, channel, 0.0)) / pick(&self.std, channel, 1.0);
        }
        Ok(values)
    }
}
