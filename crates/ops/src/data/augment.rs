//! Cutting a square from an image, and varying it for training. Colours are in the order blue, green, red.

use demitasse_formats::Picture;
use demitasse_runtime::{Arguments, Error, Result, ensure, fail};
use rand::Rng;
use rand::seq::SliceRandom;
use rand_distr::StandardNormal;

/// The weight of each colour in a pixel's brightness, from ITU-R 601.
const LUMA: [f32; 3] = [0.114, 0.587, 0.299];
/// The principal components of ImageNet's colours, a row for each of red, green and blue, and their eigenvalues.
const LIGHT_DIRECTIONS: [[f32; 3]; 3] =
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]];
const LIGHT_STRENGTHS: [f32; 3] = [0.2175, 0.0188, 0.0045];
const LARGEST_SIDE: u64 = 1 << 15;

#[derive(Arguments)]
pub(super) struct Augmentation {
    #[default(false)]
    is_test: bool,
    #[default(true)]
    color: bool,
    /// The length that the shorter side is resized to. `minsize` does the same, but only ever enlarges.
    #[default(-1)]
    scale: i32,
    #[default(-1)]
    minsize: i32,
    random_scale: Vec<i64>,
    #[default(false)]
    warp: bool,
    crop: usize,
    #[default(false)]
    mirror: bool,
    /// The value 1 crops a part of random size and proportions, as Inception was trained.
    #[default(0)]
    scale_jitter_type: usize,
    #[default(false)]
    color_jitter: bool,
    #[default(0.4)]
    img_saturation: f32,
    #[default(0.4)]
    img_brightness: f32,
    #[default(0.4)]
    img_contrast: f32,
    #[default(false)]
    color_lighting: bool,
    #[default(0.1)]
    color_lighting_std: f32,
    #[default(0.0)]
    mean: f32,
    #[default(1.0)]
    std: f32,
    mean_per_channel: Vec<f32>,
    std_per_channel: Vec<f32>,
}

impl Augmentation {
    /// The height, width and channels of a result.
    pub fn shape(&self) -> [usize; 3] {
        [self.crop, self.crop, if self.color { 3 } else { 1 }]
    }

    pub fn apply(&self, picture: Picture, random: &mut impl Rng) -> Result<Vec<f32>> {
        let [side, _, channels] = self.shape();
        let square = self.square(picture, random)?.pixels(channels)?;
        let mut values: Vec<f32> = square.as_slice::<u8>()?.iter().map(|&value| value.into()).collect();
        if !self.is_test && self.mirror && random.random() {
            // Reversing a row reverses each pixel's colours too.
            values.chunks_exact_mut(side * channels).for_each(<[f32]>::reverse);
        } else {
            values.chunks_exact_mut(channels).for_each(<[f32]>::reverse);
        }
        if !self.is_test && self.color {
            self.vary_colours(values.as_chunks_mut().0, random);
        }
        let per_channel = |name: &str, values: &[f32], otherwise: f32| match *values {
            [] => Ok(vec![otherwise; channels]),
            [value] => Ok(vec![value; channels]),
            _ if values.len() == channels => Ok(values.to_vec()),
            _ => Err(Error::new(format!("{name} has {} values, but there are {channels} channels", values.len()))),
        };
        let means = per_channel("mean_per_channel", &self.mean_per_channel, self.mean)?;
        let deviations = per_channel("std_per_channel", &self.std_per_channel, self.std)?;
        for (value, (mean, deviation)) in values.iter_mut().zip(means.iter().zip(&deviations).cycle()) {
            *value = (*value - mean) / deviation;
        }
        Ok(values)
    }

    fn square(&self, picture: Picture, random: &mut impl Rng) -> Result<Picture> {
        ensure!(
            (1..=LARGEST_SIDE).contains(&(self.crop as u64)),
            "crop is {}, but must be 1 to {LARGEST_SIDE}",
            self.crop
        );
        ensure!(self.scale_jitter_type <= 1, "scale_jitter_type is {}, but must be 0 or 1", self.scale_jitter_type);
        let size = [self.crop as u32; 2];
        if self.scale_jitter_type == 1
            && !self.is_test
            && let Some(part) = (0..10).find_map(|_| random_part(&picture, random))
        {
            return resized(part, size);
        }
        let picture = self.scaled(picture, random)?;
        let square = if self.is_test { picture.cropped(size) } else { random_region(&picture, size, random) };
        square
            .ok_or_else(|| Error::new(format!("the scaled image is {:?}, too small to crop {size:?}", picture.size())))
    }

    fn scaled(&self, picture: Picture, random: &mut impl Rng) -> Result<Picture> {
        let (scale, minsize) = (self.scale, self.minsize);
        ensure!((scale > 0) != (minsize > 0), "scale is {scale} and minsize {minsize}, but just one must be given");
        let (wanted, may_shrink) = match self.random_scale[..] {
            [] | [-1, -1] => (scale.max(minsize) as u64, scale > 0),
            [least, most] if 0 < least && least <= most => (random.random_range(least..=most) as u64, scale > 0),
            _ => fail!("random_scale is {:?}, but the least and the most size are wanted", self.random_scale),
        };
        let old = picture.size().map(u64::from);
        let shorter = old[0].min(old[1]).max(1);
        let new = old.map(|side| if self.warp { wanted } else { side.saturating_mul(wanted) / shorter });
        ensure!(new.iter().all(|side| (1..=LARGEST_SIDE).contains(side)), "an image of {old:?} would become {new:?}");
        let is_resized = may_shrink || new[0] > old[0] || new[1] > old[1];
        if is_resized { resized(picture, new.map(|side| side as u32)) } else { Ok(picture) }
    }

    fn vary_colours(&self, pixels: &mut [[f32; 3]], random: &mut impl Rng) {
        let grey = |pixel: &[f32; 3]| pixel.iter().zip(LUMA).map(|(value, weight)| value * weight).sum::<f32>();
        // Each change moves the pixels from or towards some grey: their own, black, or the image's mean.
        let mut changes =
            [(self.img_saturation, 1.0, 0.0), (self.img_brightness, 0.0, 0.0), (self.img_contrast, 0.0, 1.0)];
        changes.shuffle(random);
        let changes = if self.color_jitter { &changes[..] } else { &[] };
        for &(spread, own, common) in changes {
            let kept = 1.0 + spread * random.random_range(-1.0..=1.0f32);
            let mean = pixels.iter().map(|pixel| f64::from(grey(pixel))).sum::<f64>() as f32 / pixels.len() as f32;
            for pixel in &mut *pixels {
                let target = own * grey(pixel) + common * mean;
                *pixel = pixel.map(|value| kept * value + (1.0 - kept) * target);
            }
        }
        if self.color_lighting {
            let amounts = LIGHT_STRENGTHS
                .map(|strength| 255.0 * strength * self.color_lighting_std * random.sample::<f32, _>(StandardNormal));
            let shifts = LIGHT_DIRECTIONS.map(|row| row.iter().zip(amounts).map(|(a, b)| a * b).sum::<f32>());
            pixels.iter_mut().for_each(|pixel| *pixel = [0, 1, 2].map(|colour| pixel[colour] + shifts[2 - colour]));
        }
    }
}

fn resized(picture: Picture, size: [u32; 2]) -> Result<Picture> {
    picture.resized(size, "the scaled image".as_ref()).map_err(super::file_error)
}

fn random_region(picture: &Picture, size: [u32; 2], random: &mut impl Rng) -> Option<Picture> {
    let corner = [0, 1].map(|axis| random.random_range(0..=picture.size()[axis].saturating_sub(size[axis])));
    if size.contains(&0) { None } else { picture.region(corner, size) }
}

fn random_part(picture: &Picture, random: &mut impl Rng) -> Option<Picture> {
    let [width, height] = picture.size().map(f64::from);
    let area = width * height * random.random_range(0.08..=1.0);
    let ratio = random.random_range(0.75..=4.0 / 3.0);
    random_region(picture, [area * ratio, area / ratio].map(|square: f64| square.sqrt() as u32), random)
}
