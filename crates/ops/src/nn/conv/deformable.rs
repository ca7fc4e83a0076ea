//! Deformable convolution, in which each tap of each output pixel is moved by a learned offset.

use demitasse_kernels::{Epilogue, Matrix, Residual, Scratch, matmul, parallel_chunks_mut};
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};

use super::{Conv, ConvGeometry, shape};
use crate::support::axes::Order;

#[derive(Arguments)]
struct DeformConv {
    #[flatten]
    conv: Conv,
    /// The number of groups of channels, each with offsets of its own.
    #[default(1)]
    deformable_group: usize,
    #[default(false)]
    no_bias: bool,
}

/// One image's sizes. Its samples form a matrix with a row for each channel and tap, and a column for each pixel.
struct Sampling {
    geometry: ConvGeometry,
    taps: usize,
    pixels: usize,
    channels_per_offset: usize,
}

impl Sampling {
    fn rows(&self) -> usize {
        self.geometry.filter.inputs * self.taps
    }

    fn image_length(&self) -> usize {
        self.geometry.filter.inputs * self.geometry.window.input_pixels()
    }

    fn offsets_length(&self) -> usize {
        2 * self.rows() / self.channels_per_offset * self.pixels
    }

    /// The index of a sample's vertical offset among the image's offsets. The horizontal offset is a plane later.
    fn offset_index(&self, row: usize, pixel: usize) -> usize {
        2 * (row / self.taps / self.channels_per_offset * self.taps + row % self.taps) * self.pixels + pixel
    }

    /// Calls `visit` with each element of the image that a sample blends, its weight, and that weight's derivatives
    /// by the two offsets. A sample outside the image is zero.
    #[inline]
    fn blend(&self, offsets: &[f32], row: usize, pixel: usize, mut visit: impl FnMut(usize, f32, [f32; 2])) {
        let [_, height, width] = self.geometry.window.axes();
        let tap = row % self.taps;
        let sides =
            [(height, pixel / width.output, tap / width.kernel), (width, pixel % width.output, tap % width.kernel)];
        let [rows, columns] = [0, 1].map(|side| {
            let (axis, output, tap) = sides[side];
            let at = (output * axis.stride + tap * axis.dilation) as f32 - axis.pad as f32
                + offsets[self.offset_index(row, pixel) + side * self.pixels];
            let low = at as usize;
            let part = at.fract();
            (at >= 0.0 && low < axis.input)
                .then(|| [(low, 1.0 - part, -1.0), ((low + 1).min(axis.input - 1), part, 1.0)])
        });
        for (y, vertical, y_slope) in rows.into_iter().flatten() {
            for (x, horizontal, x_slope) in columns.into_iter().flatten() {
                visit(
                    (row / self.taps * height.input + y) * width.input + x,
                    vertical * horizontal,
                    [y_slope * horizontal, x_slope * vertical],
                );
            }
        }
    }

    fn samples(&self, image: &[f32], offsets: &[f32]) -> Scratch {
        let mut samples = Scratch::filled(self.rows() * self.pixels, 0.0);
        parallel_chunks_mut(&mut samples, self.pixels, 16 * self.pixels, |rows, samples| {
            for (index, sample) in (rows.start * self.pixels..).zip(samples) {
                self.blend(offsets, index / self.pixels, index % self.pixels, |at, weight, _| {
                    *sample += weight * image[at]
                });
            }
        });
        samples
    }

    /// The groups, and the output channels and the rows of each.
    fn groups(&self) -> (usize, usize, usize) {
        let groups = self.geometry.filter.groups;
        (groups, self.geometry.filter.outputs / groups, self.rows() / groups)
    }
}

impl DeformConv {
    fn sampling(&self, call: &Call<'_>) -> Result<Sampling> {
        ensure!(
            self.conv.window.order == Order::Nchw && call.shape(0)?.len() == 4,
            "the input must be NCHW, with 4 dimensions"
        );
        let geometry = self.conv.geometry(call.shape(0)?, call.shape(2)?)?;
        let groups = self.deformable_group;
        let channels = geometry.filter.inputs;
        let taps = geometry.window.taps();
        let pixels = geometry.window.output_pixels();
        ensure!(
            channels > 0 && channels.checked_rem(groups) == Some(0),
            "{channels} channels do not make {groups} deformable groups"
        );
        call.expect_shape(1, [geometry.batch, 2 * groups * taps, geometry.output[2], geometry.output[3]])?;
        Ok(Sampling { geometry, taps, pixels, channels_per_offset: channels / groups })
    }

    fn forward(&self, call: &Call<'_>) -> Result<()> {
        let sampling = self.sampling(call)?;
        let x = call.input::<f32>(0)?;
        let offsets = call.input::<f32>(1)?;
        let weights = call.input::<f32>(2)?;
        let (groups, outputs, rows) = sampling.groups();
        let pixels = sampling.pixels;
        let y = call.output::<f32>(0, &sampling.geometry.output)?;
        let bias = call.optional_input::<f32>(3)?;
        bias.iter().try_for_each(|_| call.expect_shape(3, [groups * outputs]))?;
        for (image, y) in y.chunks_mut((groups * outputs * pixels).max(1)).enumerate() {
            let samples =
                sampling.samples(&x[image * sampling.image_length()..], &offsets[image * sampling.offsets_length()..]);
            for group in 0..groups {
                let weights = Matrix::new(&weights[group * outputs * rows..], outputs, rows);
                let samples = Matrix::new(&samples[group * rows * pixels..], rows, pixels);
                matmul(weights, samples, &mut y[group * outputs * pixels..], pixels, &Epilogue::default());
            }
            y.chunks_mut(pixels)
                .zip(bias.iter().flat_map(|bias| bias.data))
                .for_each(|(plane, bias)| plane.iter_mut().for_each(|y| *y += bias));
        }
        Ok(())
    }

    fn backward(&self, call: &Call<'_>) -> Result<()> {
        let sampling = self.sampling(call)?;
        let x = call.input::<f32>(0)?;
        let offsets = call.input::<f32>(1)?;
        let weights = call.input::<f32>(2)?;
        call.expect_shape(3, &sampling.geometry.output)?;
        let dy = call.input::<f32>(3)?;
        let (groups, outputs, rows) = sampling.groups();
        let pixels = sampling.pixels;
        let doffsets = call.output::<f32>(0, offsets.shape)?;
        let dweights = call.output::<f32>(1, weights.shape)?;
        let mut dx = call.optional_output::<f32>(3 - usize::from(self.no_bias), x.shape)?;
        [&mut *doffsets, &mut *dweights].into_iter().chain(dx.as_deref_mut()).for_each(|gradient| gradient.fill(0.0));
        if !self.no_bias {
            Order::Nchw.channels(dy.shape)?.sums(&dy, call.output(2, [groups * outputs])?);
        }
        let accumulate = Epilogue { residual: Residual::Output { beta: 1.0 }, ..Epilogue::default() };
        for (image, dy) in dy.chunks((groups * outputs * pixels).max(1)).enumerate() {
            let first = image * sampling.image_length();
            let first_offset = image * sampling.offsets_length();
            let mut samples = sampling.samples(&x[first..], &offsets[first_offset..]);
            for group in 0..groups {
                let dy = Matrix::new(&dy[group * outputs * pixels..], outputs, pixels);
                let own = &mut samples[group * rows * pixels..];
                matmul(
                    dy,
                    Matrix::new(own, rows, pixels).transposed(),
                    &mut dweights[group * outputs * rows..],
                    rows,
                    &accumulate,
                );
                matmul(
                    Matrix::new(&weights[group * outputs * rows..], outputs, rows).transposed(),
                    dy,
                    own,
                    pixels,
                    &Epilogue::default(),
                );
            }
            for (index, &gradient) in samples.iter().enumerate() {
                let row = index / pixels;
                let pixel = index % pixels;
                sampling.blend(&offsets[first_offset..], row, pixel, |at, weight, slopes| {
                    dx.iter_mut().for_each(|dx| dx[first + at] += weight * gradient);
                    for (side, slope) in slopes.into_iter().enumerate() {
                        doffsets[first_offset + sampling.offset_index(row, pixel) + side * pixels] +=
                            slope * x[first + at] * gradient;
                    }
                });
            }
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<DeformConv>("`Conv` in two dimensions, with each tap moved by a vertical and a horizontal offset.")
        .inputs("X, offsets, filter, bias?")
        .shape(|op, facts| shape(&op.conv, facts, 2))
        .run(DeformConv::forward)
        .gradient(|gradient| {
            let has_bias = gradient.input_count() == 4;
            let outputs: Vec<_> = [1, 2].into_iter().chain(has_bias.then_some(3)).chain([0]).map(InGrad).collect();
            let backward = gradient.add("DeformConvGradient", &[In(0), In(1), In(2), OutGrad(0)], &outputs)?;
            backward.arg.extend((!has_bias).then(|| demitasse_proto::Argument::new("no_bias", true)));
            Ok(())
        })
        .example(|example| {
            let inputs =
                example.floats(&[2, 4, 3, 3]).between(&[2, 16, 2, 2], 0.1, 0.9).floats(&[2, 2, 2, 2]).floats(&[2]);
            inputs.with("kernel", 2).with("stride", 2).with("pad", 1).with("group", 2).with("deformable_group", 2)
        });

    ops.declare_as::<DeformConv>(
        "DeformConvGradient",
        "The gradients of the offsets, the filter, the bias and the input.",
    )
    .inputs("X, offsets, filter, dY")
    .outputs("doffsets, dfilter, dbias?, dX?")
    .shape(|op, facts| {
        [1, 2].into_iter().try_for_each(|input| facts.set_like(input - 1, input))?;
        facts.set(2, facts.dtype(0)?, facts.dims(2)?.get(..1).unwrap_or_default())?;
        facts.set_like(3 - usize::from(op.no_bias), 0)
    })
    .run(DeformConv::backward);
}
