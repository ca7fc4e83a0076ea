//! Resampling regions of a feature map to a fixed size, by averaging bilinear samples.

mod onnx;

use demitasse_kernels::{Scratch, parallel_chunks_mut, transpose, vectorized};
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Example, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use super::boxes::{Region, columns, has_image_index, indexed_regions};
use crate::support::axes::Order;
use crate::support::ordering::maximum;
use crate::support::resample::expect_image;

/// The largest number of samples in one region. A box on a 4096 x 4096 map stays below it, and a huge box would hang.
const MAX_SAMPLES: f32 = (1 << 26) as f32;

/// The arguments that all poolings of regions share.
#[derive(Arguments, Clone, Copy)]
pub(super) struct Bins {
    #[default(1.0)]
    pub spatial_scale: f32,
    #[default(1)]
    pub pooled_h: usize,
    #[default(1)]
    pub pooled_w: usize,
    #[default(Order::Nchw)]
    pub order: Order,
}

impl Bins {
    pub fn output_dims(&self, features: &[Dim], rois: &[Dim], numbers: usize) -> Result<Dims> {
        expect_image(features, 2)?;
        has_image_index(rois, numbers)?;
        ensure!(self.pooled_h > 0 && self.pooled_w > 0, "pooled_h and pooled_w must be positive");
        Ok(self.order.join(rois[0], self.order.split(features)?.1, [self.pooled_h, self.pooled_w].dims()))
    }
}

#[derive(Arguments)]
struct RoIAlign {
    #[flatten]
    bins: Bins,
    #[default(-1)]
    sampling_ratio: i64,
    #[default(false)]
    aligned: bool,
    /// If set, each bilinear weight is rounded to a multiple of its reciprocal, as in `Int8RoIAlign`. The ONNX form
    /// cannot do that.
    #[name("_weight_steps")]
    weight_steps: Option<f32>,
}

/// What a bin makes of its samples.
#[derive(Clone, Copy)]
enum Pooling {
    Average,
    /// As ONNX defines it: the largest of all pixels times their bilinear weights, and zero for a sample off the map.
    Maximum,
}

/// The positions of one region's samples on its image. Pairs are vertical and then horizontal.
struct Sampler {
    image: usize,
    /// The point that the region turns around, and its first corner relative to that.
    origin: [f32; 2],
    corner: [f32; 2],
    sin_cos: (f32, f32),
    bin: [f32; 2],
    samples: [usize; 2],
    weight_steps: Option<f32>,
}

/// The sizes of a feature map.
#[derive(Clone, Copy)]
pub(super) struct Map {
    pub channels: usize,
    pub size: [usize; 2],
}

impl Map {
    pub fn pixels(self) -> usize {
        self.size[0] * self.size[1]
    }

    /// Calls `visit` with each pixel that a sample at this row and column blends, and its weight.
    #[inline(always)]
    pub fn bilinear(self, at: [f32; 2], mut visit: impl FnMut(usize, f32)) {
        let (Some(rows), Some(columns)) = (self.blend(0, at[0]), self.blend(1, at[1])) else { return };
        for (row, vertical) in rows {
            for (column, horizontal) in columns {
                visit(row * self.size[1] + column, vertical * horizontal);
            }
        }
    }

    /// The two positions along an axis that a sample blends, with their weights, unless it misses the map.
    fn blend(self, axis: usize, at: f32) -> Option<[(usize, f32); 2]> {
        let last = self.size[axis].checked_sub(1).filter(|&last| (-1.0..=last as f32 + 1.0).contains(&at))?;
        let at = at.clamp(0.0, last as f32);
        let low = (at as usize).min(last);
        Some([(low, 1.0 - (at - low as f32)), (last.min(low + 1), at - low as f32)])
    }
}

impl Sampler {
    /// Calls `visit` with each pixel that the bin at this row and column blends, and its weight.
    #[inline(always)]
    fn taps(&self, map: Map, cell: [usize; 2], mut visit: impl FnMut(usize, f32)) {
        let (sin, cos) = self.sin_cos;
        let share = 1.0 / (self.samples[0] * self.samples[1]) as f32;
        let rounded = |weight: f32| self.weight_steps.map_or(weight, |steps| (weight * steps).round() / steps);
        let offsets = |axis: usize| {
            let start = self.corner[axis] + cell[axis] as f32 * self.bin[axis];
            (0..self.samples[axis])
                .map(move |sample| start + (sample as f32 + 0.5) * self.bin[axis] / self.samples[axis] as f32)
        };
        for y in offsets(0) {
            for x in offsets(1) {
                let at = [self.origin[0] + y * cos - x * sin, self.origin[1] + x * cos + y * sin];
                map.bilinear(
                    at,
                    #[inline(always)]
                    |pixel, weight| visit(pixel, share * rounded(weight)),
                );
            }
        }
    }

    /// Adds the bin at this row and column to `sums`, from an image with the channels last.
    #[inline(always)]
    fn add_average(&self, map: Map, image: &[f32], cell: [usize; 2], sums: &mut [f32]) {
        self.taps(
            map,
            cell,
            #[inline(always)]
            |pixel, weight| {
                sums.iter_mut().zip(&image[pixel * map.channels..]).for_each(|(sum, value)| *sum += weight * value);
            },
        );
    }

    /// [`Self::add_average`] for [`Pooling::Maximum`]. `largest` starts as zeros.
    fn find_maximum(&self, map: Map, image: &[f32], cell: [usize; 2], largest: &mut [f32]) {
        let samples = self.samples[0] * self.samples[1];
        let mut taps = Vec::new();
        self.taps(map, cell, |pixel, share| taps.push((pixel, share * samples as f32)));
        if samples > 0 && taps.len() == 4 * samples {
            largest.fill(f32::NEG_INFINITY);
        }
        for (pixel, weight) in taps {
            for (largest, value) in largest.iter_mut().zip(&image[pixel * map.channels..]) {
                *largest = maximum(*largest, weight * value);
            }
        }
    }
}

impl RoIAlign {
    fn sampler(&self, rotated: bool, image: usize, region: Region) -> Result<Sampler> {
        let [a, b, c, d, _] = region.map(|number| number * self.bins.spatial_scale);
        let size = if rotated { [d, c] } else { [d - b, c - a] };
        let shift = if self.aligned { 0.5 } else { 0.0 };
        let size = size.map(|side| if self.aligned { side } else { side.max(1.0) });
        let cells = [self.bins.pooled_h, self.bins.pooled_w];
        let bin = [0, 1].map(|axis| size[axis] / cells[axis] as f32);
        let samples = bin.map(|side| if self.sampling_ratio > 0 { self.sampling_ratio as f32 } else { side.ceil() });
        let [rows, columns] = [0, 1].map(|axis| samples[axis].max(1.0) * cells[axis] as f32);
        ensure!(
            rows * columns <= MAX_SAMPLES,
            "the box {region:?} would take {rows} by {columns} samples, which is too many"
        );
        let start = [b - shift, a - shift];
        let samples = samples.map(|count| count as usize);
        let weight_steps = self.weight_steps;
        Ok(if rotated {
            Sampler {
                image,
                origin: start,
                corner: size.map(|side| -0.5 * side),
                sin_cos: region[4].to_radians().sin_cos(),
                bin,
                samples,
                weight_steps,
            }
        } else {
            Sampler { image, origin: [0.0; 2], corner: start, sin_cos: (0.0, 1.0), bin, samples, weight_steps }
        })
    }

    /// The features' sizes, each region's sampler, and the shape of the result.
    fn plan(&self, call: &Call<'_>, rotated: bool) -> Result<(Map, Vec<Sampler>, Dims)> {
        let numbers = 4 + usize::from(rotated);
        let dims = self.bins.output_dims(call.dims(0)?, call.dims(1)?, numbers)?;
        let (images, channels, size) = self.bins.order.split(call.shape(0)?)?;
        let samplers = indexed_regions(call, 1, numbers, images)?.into_iter().map(|(image, region)| {
            let sampler = self.sampler(rotated, image, region)?;
            ensure!(sampler.bin.iter().all(|&side| side >= 0.0), "the box {region:?} has a negative size");
            Ok(sampler)
        });
        Ok((Map { channels, size: [size[0], size[1]] }, samplers.collect::<Result<_>>()?, dims))
    }

    /// A copy with the channels last, if they are not there already. Each tap is then one run of values.
    fn interleaved(&self, values: &[f32], channels: usize, pixels: usize) -> Option<Scratch> {
        (self.bins.order == Order::Nchw).then(|| {
            let mut copy = Scratch::new(values.len());
            transpose(values, &mut copy, channels, pixels);
            copy
        })
    }

    fn forward(&self, call: &Call<'_>, rotated: bool) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let (map, samplers, dims) = self.plan(call, rotated)?;
        self.pool(Pooling::Average, &x, map, &samplers, call.output(0, dims)?);
        Ok(())
    }

    fn pool(&self, pooling: Pooling, x: &[f32], map: Map, samplers: &[Sampler], y: &mut [f32]) {
        if y.is_empty() {
            return;
        }
        let channels = map.channels;
        let copy = self.interleaved(x, channels, map.pixels());
        let cells = self.bins.pooled_h * self.bins.pooled_w;
        let features = copy.as_deref().unwrap_or(x);
        parallel_chunks_mut(y, cells * channels, 8 * cells * channels, |range, y| {
            let mut sums = Scratch::<f32>::new(cells * channels);
            for (sampler, y) in samplers[range].iter().zip(y.chunks_mut(cells * channels)) {
                let image = &features[sampler.image * map.pixels() * channels..];
                sums.fill(0.0);
                vectorized(
                    #[inline(always)]
                    || {
                        for (cell, sums) in sums.chunks_mut(channels).enumerate() {
                            let cell = [cell / self.bins.pooled_w, cell % self.bins.pooled_w];
                            match pooling {
                                Pooling::Average => sampler.add_average(map, image, cell, sums),
                                Pooling::Maximum => sampler.find_maximum(map, image, cell, sums),
                            }
                        }
                    },
                );
                if self.bins.order == Order::Nchw {
                    transpose(&sums, y, cells, channels)
                } else {
                    y.copy_from_slice(&sums)
                }
            }
        });
    }

    fn backward(&self, call: &Call<'_>, rotated: bool) -> Result<()> {
        let dy = call.input::<f32>(2)?;
        let (map, samplers, dims) = self.plan(call, rotated)?;
        call.expect_shape(2, dims)?;
        let dx = call.output::<f32>(0, call.shape(0)?)?;
        let channels = map.channels;
        let cells = self.bins.pooled_h * self.bins.pooled_w;
        let copy = self.interleaved(&dy, channels, cells);
        let mut sums = Scratch::filled(dx.len(), 0f32);
        for (index, dy) in copy.as_deref().unwrap_or(&dy).chunks(channels.max(1)).enumerate() {
            let sampler = &samplers[index / cells];
            let cell = index % cells;
            sampler.taps(map, [cell / self.bins.pooled_w, cell % self.bins.pooled_w], |pixel, weight| {
                let sums = &mut sums[(sampler.image * map.pixels() + pixel) * channels..];
                sums.iter_mut().zip(dy).for_each(|(sum, dy)| *sum += weight * dy);
            });
        }
        if self.bins.order == Order::Nchw {
            transpose(&sums, dx, map.pixels(), channels)
        } else {
            dx.copy_from_slice(&sums)
        }
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let rois = form.input(1);
        let Bins { spatial_scale, pooled_h, pooled_w, order } = self.bins;
        let first = columns(form, rois, &[0]).reshape([-1]).cast(DType::I64);
        let (boxes, images) = match form.size(form.dims(1)?[1])? {
            4 => (rois, first.combine("Mul", form.integers([0]))),
            _ => (columns(form, rois, &[1, 2, 3, 4]), first),
        };
        let pooled = form
            .node("RoiAlign", [order.to_onnx(form.input(0), 4), boxes, images])
            .with("coordinate_transformation_mode", if self.aligned { "half_pixel" } else { "output_half_pixel" })
            .with("output_height", pooled_h)
            .with("output_width", pooled_w)
            .with("sampling_ratio", self.sampling_ratio.max(0))
            .with("spatial_scale", spatial_scale);
        form.set(0, order.restore(pooled, 4))
    }
}

pub(crate) fn register(ops: &Registry) {
    onnx::register(ops);
    for (name, doc, rotated) in [
        (
            "RoIAlign",
            "Resamples each box of a feature map to `pooled_h` by `pooled_w` averages of bilinear samples.",
            false,
        ),
        ("RoIAlignRotated", "`RoIAlign` for rotated boxes.", true),
    ] {
        let numbers = 4 + usize::from(rotated);
        let binned = |example: Example| example.with("pooled_h", 2).with("pooled_w", 3).with("spatial_scale", 0.5);
        let forward = ops
            .declare_as::<RoIAlign>(name, doc)
            .inputs("X, rois")
            .shape(move |op, facts| {
                facts.set(0, facts.float_dtype(0)?, op.bins.output_dims(facts.dims(0)?, facts.dims(1)?, numbers)?)
            })
            .run(move |op, call| op.forward(call, rotated))
            .gradient_operator(&[In(0), In(1), OutGrad(0)], &[InGrad(0)])
            .example(move |example| {
                binned(example)
                    .floats(&[2, 2, 4, 5])
                    .values(&[1, numbers + 1], &[1f32, 1.5, 2.0, 13.0, 7.0, 30.0][..=numbers])
            })
            .example(move |example| {
                let inputs = binned(example)
                    .floats(&[1, 4, 5, 2])
                    .values(&[1, numbers], &[3f32, 2.5, 4.0, 6.0, -60.0][..numbers]);
                inputs.with("order", "NHWC").with("aligned", true).with("sampling_ratio", 2)
            });
        if !rotated {
            forward.onnx(RoIAlign::onnx);
        }
        ops.declare_as::<RoIAlign>(
            format!("{name}Gradient"),
            "Spreads each bin's gradient over the pixels that it blends.",
        )
        .inputs("X, rois, dY")
        .shape_like(&[0])
        .run(move |op, call| op.backward(call, rotated));
    }
}
