//! Operators on the patches under a sliding window: unfolding them, and layers with weights for each position.

use demitasse_kernels::math::{axpy, dot};
use demitasse_kernels::{Window, parallel_chunks_mut};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Error, Gradient, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use crate::support::axes::Order;
use crate::support::indices::checked_index;
use crate::support::inputs::expect_count;
use crate::support::ordering::is_new_maximum;
use crate::support::window::{Sizes, Slides, WindowArguments};

#[derive(Arguments)]
struct Unfolding {
    #[flatten]
    window: WindowArguments,
    #[default(1)]
    group: usize,
    #[default(false)]
    no_bias: bool,
    #[default(false)]
    no_gradient_to_input: bool,
}

/// The patches of one image. A patch has its channels first or last, as the image has.
struct Patches {
    window: Window,
    order: Order,
    channels: usize,
}

impl Patches {
    fn count(&self) -> usize {
        self.window.output_pixels()
    }

    fn size(&self) -> usize {
        self.window.taps() * self.channels
    }

    fn image_size(&self) -> usize {
        self.window.input_pixels() * self.channels
    }

    /// The offset of a value among `channels` channels of `pixels` pixels.
    fn place(&self, (channel, channels): (usize, usize), (pixel, pixels): (usize, usize)) -> usize {
        match self.order {
            Order::Nchw => channel * pixels + pixel,
            Order::Nhwc => pixel * channels + channel,
        }
    }

    /// Calls `visit` with the place in the patch and in the image of each value that is not padding.
    fn visit(&self, patch: usize, mut visit: impl FnMut(usize, usize)) {
        let taps = self.window.taps();
        for tap in 0..taps {
            let mut rest = (patch, tap);
            let mut stride = 1;
            let pixel = self.window.axes().iter().rev().try_fold(0, |pixel, axis| {
                let reach = rest.0 % axis.output * axis.stride + rest.1 % axis.kernel * axis.dilation;
                let coordinate = reach.checked_add_signed(-axis.pad).filter(|&coordinate| coordinate < axis.input)?;
                let pixel = pixel + coordinate * stride;
                (rest, stride) = ((rest.0 / axis.output, rest.1 / axis.kernel), stride * axis.input);
                Some(pixel)
            });
            let Some(pixel) = pixel else { continue };
            for channel in (0..self.channels).map(|channel| (channel, self.channels)) {
                visit(self.place(channel, (tap, taps)), self.place(channel, (pixel, self.window.input_pixels())));
            }
        }
    }

    fn read(&self, image: &[f32], patch: usize, values: &mut [f32]) {
        values.fill(0.0);
        self.visit(patch, |inner, outer| values[inner] = image[outer]);
    }
}

impl Unfolding {
    fn slides(&self, spatial: usize) -> Result<(Sizes, Slides)> {
        ensure!(self.group == 1, "group is {}, but only 1 is supported", self.group);
        let kernels = self.window.kernels(spatial)?.ok_or_else(|| Error::new("the argument \"kernel\" is missing"))?;
        Ok((kernels.clone(), self.window.slides(&kernels)?))
    }

    fn patches(&self, images: &[usize]) -> Result<Patches> {
        let (_, channels, spatial) = self.window.order.split(images)?;
        Ok(Patches { window: self.slides(spatial.len())?.1.window(spatial)?, order: self.window.order, channels })
    }

    /// The shape of a result with a pixel for each patch. Without a number of `channels`, they hold the patch.
    fn output_dims(&self, images: &[Dim], channels: Option<Dim>) -> Result<Dims> {
        let (batch, own, spatial) = self.window.order.split(images)?;
        let (kernels, slides) = self.slides(spatial.len())?;
        Ok(self.window.order.join(batch, channels.unwrap_or(own * kernels.volume()), &slides.output(spatial)?))
    }

    fn unfold(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let patches = self.patches(call.shape(0)?)?;
        let y = call.output::<f32>(0, self.output_dims(call.dims(0)?, None)?)?;
        let (size, count) = (patches.size(), patches.count());
        parallel_chunks_mut(y, size * count, size * count, |images, y| {
            y.fill(0.0);
            for (image, y) in images.zip(y.chunks_mut(size * count)) {
                let x = &x[image * patches.image_size()..];
                (0..count).for_each(|patch| {
                    patches.visit(patch, |inner, outer| y[patches.place((inner, size), (patch, count))] = x[outer])
                });
            }
        });
        Ok(())
    }

    fn fold(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let patches = self.patches(call.shape(1)?)?;
        expect_count(call, 0, self.output_dims(call.dims(1)?, None)?.volume().known().unwrap_or(usize::MAX))?;
        let (size, count) = (patches.size(), patches.count());
        parallel_chunks_mut(call.output::<f32>(0, call.shape(1)?)?, patches.image_size(), size * count, |images, y| {
            y.fill(0.0);
            for (image, y) in images.zip(y.chunks_mut(patches.image_size())) {
                let x = &x[image * size * count..];
                (0..count).for_each(|patch| {
                    patches.visit(patch, |inner, outer| y[outer] += x[patches.place((inner, size), (patch, count))])
                });
            }
        });
        Ok(())
    }

    /// The shape of a pooling's result, which has the images' own channels.
    fn pooled_dims(&self, images: &[Dim]) -> Result<Dims> {
        self.output_dims(images, Some(self.window.order.split(images)?.1))
    }

    fn largest(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let patches = self.patches(call.shape(0)?)?;
        let dims = self.pooled_dims(call.dims(0)?)?;
        ensure!(patches.order == Order::Nchw, "the order must be NCHW");
        let y = call.output::<f32>(0, &dims)?;
        let pixels = patches.window.input_pixels();
        let count = patches.count();
        let plane = Patches { channels: 1, ..patches };
        for (at, (y, index)) in y.iter_mut().zip(call.output::<i32>(1, &dims)?).enumerate() {
            let x = &x[at / count * pixels..];
            (*y, *index) = (f32::MIN, -1);
            plane.visit(at % count, |_, pixel| {
                if *index < 0 || is_new_maximum(x[pixel], *y) {
                    (*y, *index) = (x[pixel], pixel as i32);
                }
            });
        }
        Ok(())
    }

    fn largest_backward(&self, call: &Call<'_>) -> Result<()> {
        (1..3).try_for_each(|input| call.expect_shape(input, self.pooled_dims(call.dims(0)?)?))?;
        let window = self.patches(call.shape(0)?)?.window;
        let dx = call.output::<f32>(0, call.shape(0)?)?;
        let dy = call.input::<f32>(1)?;
        let pixels = window.input_pixels();
        dx.fill(0.0);
        for (at, &index) in call.integers(2)?.iter().enumerate().filter(|(_, index)| **index != -1) {
            dx[at / window.output_pixels() * pixels + checked_index(index, pixels)?] += dy[at];
        }
        Ok(())
    }

    /// The shapes of a locally connected layer's result and bias. The weights are `[positions..., outputs, patch...]`.
    fn layer_dims(&self, images: &[Dim], weights: &[Dim]) -> Result<(Dims, Dims)> {
        let (_, channels, spatial) = self.window.order.split(images)?;
        let (kernels, slides) = self.slides(spatial.len())?;
        let outputs = weights.get(spatial.len()).copied().unwrap_or(Dim::UNKNOWN);
        let mut wanted = slides.output(spatial)?;
        wanted.extend(self.window.order.join(outputs, channels, kernels.dims()));
        let fits = weights.len() == wanted.len() && weights.iter().zip(&wanted).all(|(a, &b)| a.may_equal(b));
        ensure!(fits, "the weights have the shape {weights:?}, but {wanted:?} is wanted");
        Ok((self.output_dims(images, Some(outputs))?, weights[..=spatial.len()].into()))
    }

    fn layer(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let weights = call.input::<f32>(1)?;
        let patches = self.patches(call.shape(0)?)?;
        let (dims, bias_dims) = self.layer_dims(call.dims(0)?, call.dims(1)?)?;
        let bias = call.optional_input::<f32>(2)?;
        bias.iter().try_for_each(|_| call.expect_shape(2, &bias_dims))?;
        let size = patches.size();
        let count = patches.count();
        let outputs = weights.shape[x.shape.len() - 2];
        parallel_chunks_mut(call.output::<f32>(0, dims)?, outputs * count, weights.len(), |images, y| {
            let mut values = vec![0.0; size];
            for (image, y) in images.zip(y.chunks_mut(outputs * count)) {
                for patch in 0..count {
                    patches.read(&x[image * patches.image_size()..], patch, &mut values);
                    for (output, unit) in (patch * outputs..).take(outputs).enumerate() {
                        let sum = dot(&values, &weights[unit * size..][..size]);
                        y[patches.place((output, outputs), (patch, count))] =
                            sum + bias.as_ref().map_or(0.0, |bias| bias[unit]);
                    }
                }
            }
        });
        Ok(())
    }

    fn layer_backward(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let weights = call.input::<f32>(1)?;
        let patches = self.patches(call.shape(0)?)?;
        let (dims, bias_dims) = self.layer_dims(call.dims(0)?, call.dims(1)?)?;
        let dy = call.input::<f32>(2)?;
        call.expect_shape(2, dims)?;
        let dweights = call.output::<f32>(0, weights.shape)?;
        let mut dbias = if self.no_bias { None } else { Some(call.output::<f32>(1, bias_dims)?) };
        let mut dx = call.optional_output::<f32>(2 - usize::from(self.no_bias), x.shape)?;
        dweights.fill(0.0);
        dbias.iter_mut().chain(&mut dx).for_each(|total| total.fill(0.0));
        let size = patches.size();
        let count = patches.count();
        let outputs = weights.shape[x.shape.len() - 2];
        let (mut values, mut slopes) = (vec![0.0; size], vec![0.0; size]);
        for (image, patch) in (0..x.shape[0] * count).map(|index| (index / count, index % count)) {
            let start = image * patches.image_size();
            patches.read(&x[start..], patch, &mut values);
            slopes.fill(0.0);
            for (output, unit) in (patch * outputs..).take(outputs).enumerate() {
                let dy = dy[image * outputs * count + patches.place((output, outputs), (patch, count))];
                axpy(dy, &values, &mut dweights[unit * size..][..size]);
                axpy(dy, &weights[unit * size..][..size], &mut slopes);
                dbias.iter_mut().for_each(|dbias| dbias[unit] += dy);
            }
            dx.iter_mut().for_each(|dx| patches.visit(patch, |inner, outer| dx[start + outer] += slopes[inner]));
        }
        Ok(())
    }
}

fn layer_gradient(gradient: &mut Gradient<'_>) -> Result<()> {
    let has_bias = gradient.input_count() > 2;
    let kind = format!("{}Gradient", gradient.definition().kind());
    let served = [(1, true), (2, has_bias), (0, !gradient.arguments::<Unfolding>()?.no_gradient_to_input)];
    let outputs: Vec<_> = served.iter().filter(|entry| entry.1).map(|entry| InGrad(entry.0)).collect();
    let operator = gradient.add(&kind, &[In(0), In(1), OutGrad(0)], &outputs)?;
    operator.arg.extend((!has_bias).then(|| demitasse_proto::Argument::new("no_bias", true)));
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<Unfolding>("Im2Col", "Makes the values of each patch the channels of one pixel.")
        .run(Unfolding::unfold)
        .shape_from(|op, dims| op.output_dims(dims, None))
        .gradient(|gradient| gradient.add("Col2Im", &[OutGrad(0), In(0)], &[InGrad(0)]).map(drop))
        .example(|e| e.floats(&[2, 2, 4, 3]).with("kernel", 2).with("pad", 1).with("stride", 2))
        .example(|e| e.floats(&[1, 4, 3, 2]).with("kernel", 2).with("dilation", 2).with("order", "NHWC"));
    ops.declare_as::<Unfolding>("Col2Im", "Adds patches back into images of the shape of `like`.")
        .inputs("patches, like")
        .run(Unfolding::fold)
        .shape(|_, facts| facts.set(0, DType::F32, facts.dims(1)?))
        .gradient(|gradient| gradient.add("Im2Col", &[OutGrad(0)], &[InGrad(0)]).map(drop))
        .example(|e| e.floats(&[1, 4, 2, 2]).floats(&[1, 1, 3, 3]).with("kernel", 2));

    ops.declare_as::<Unfolding>(
        "MaxPoolWithIndex",
        "`MaxPool`, and the number of the pixel that each maximum comes from.",
    )
    .outputs("Y, indices")
    .run(Unfolding::largest)
    .shape(|op, facts| {
        let dims = op.pooled_dims(facts.dims(0)?)?;
        facts.set(0, DType::F32, &dims).and(facts.set(1, DType::I32, &dims))
    })
    .gradient_operator(&[In(0), OutGrad(0), Out(1)], &[InGrad(0)])
    .example(|e| e.floats(&[2, 2, 4, 3]).with("kernel", 2).with("pad", 1).with("stride", 2));
    ops.declare_as::<Unfolding>(
        "MaxPoolWithIndexGradient",
        "Adds each gradient to the pixel that its maximum came from.",
    )
    .inputs("X, dY, indices")
    .run(Unfolding::largest_backward)
    .shape_like(&[0]);

    let layer = |name: &str| {
        ops.declare_as::<Unfolding>(
            format!("{name}Gradient"),
            "The gradients of the weights, the bias and the images.",
        )
        .inputs("X, filter, dY")
        .outputs("dfilter, dbias?, dX?")
        .run(Unfolding::layer_backward)
        .shape(|op, facts| {
            facts.set_like(0, 1)?;
            facts.set_like(2 - usize::from(op.no_bias), 0)?;
            if op.no_bias { Ok(()) } else { facts.set(1, DType::F32, op.layer_dims(facts.dims(0)?, facts.dims(1)?)?.1) }
        });
        ops.declare_as::<Unfolding>(
            name,
            "A locally connected layer: a convolution with other weights at each position.",
        )
        .inputs("X, filter, bias?")
        .run(Unfolding::layer)
        .shape(|op, facts| facts.set(0, DType::F32, op.layer_dims(facts.dims(0)?, facts.dims(1)?)?.0))
        .gradient(layer_gradient)
    };
    layer("LC").example(|e| e.floats(&[2, 2, 3, 2]).floats(&[2, 1, 2, 2, 2, 2]).floats(&[2, 1, 2]).with("kernel", 2));
    layer("LC1D").example(|e| e.floats(&[2, 2, 3]).floats(&[4, 1, 2, 2]).with("kernels", [2]).with("pads", [1, 1]));
    layer("LC2D")
        .example(|e| e.floats(&[1, 2, 3, 3]).floats(&[1, 2, 2, 2, 2, 3]).with("kernel", 2).with("order", "NHWC"));
    layer("LC3D").example(|e| e.floats(&[1, 1, 2, 2, 3]).floats(&[1, 1, 2, 2, 1, 2, 2, 2]).with("kernels", [2, 2, 2]));
}
