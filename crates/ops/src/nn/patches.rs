//! The patches under a sliding window, and the operators that unfold and fold them.

use demitasse_kernels::{Window, parallel_chunks_mut};
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Error, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use crate::support::axes::Order;
use crate::support::inputs::expect_count;
use crate::support::window::{Sizes, Slides, WindowArguments};

#[derive(Arguments)]
pub(super) struct Unfolding {
    #[flatten]
    pub window: WindowArguments,
    #[default(1)]
    group: usize,
    #[default(false)]
    pub no_bias: bool,
    #[default(false)]
    pub no_gradient_to_input: bool,
}

/// The patches of one image. A patch has its channels first or last, as the image has.
pub(super) struct Patches {
    pub window: Window,
    pub order: Order,
    pub channels: usize,
}

impl Patches {
    pub(super) fn count(&self) -> usize {
        self.window.output_pixels()
    }

    pub(super) fn size(&self) -> usize {
        self.window.taps() * self.channels
    }

    pub(super) fn image_size(&self) -> usize {
        self.window.input_pixels() * self.channels
    }

    /// The offset of a value among `channels` channels of `pixels` pixels.
    pub(super) fn place(&self, (channel, channels): (usize, usize), (pixel, pixels): (usize, usize)) -> usize {
        match self.order {
            Order::Nchw => channel * pixels + pixel,
            Order::Nhwc => pixel * channels + channel,
        }
    }

    /// Calls `visit` with the place in the patch and in the image of each value that is not padding.
    pub(super) fn visit(&self, patch: usize, mut visit: impl FnMut(usize, usize)) {
        let taps = self.window.taps();
        for tap in 0..taps {
            let mut rest = (patch, tap);
            let mut stride = 1;
            let pixel = self.window.axes().iter().rev().try_fold(0, |pixel, axis| {
                let reach = rest.0 % axis.output * axis.stride + rest.1 % axis.kernel * axis.dilation;
                let coordinate = reach.checked_add_signed(-axis.pad).filter(|&coordinate| coordinate < axis.input)?;
                let pixel = pixel + coordinate * stride;
                rest = (rest.0 / axis.output, rest.1 / axis.kernel);
                stride *= axis.input;
                Some(pixel)
            });
            let Some(pixel) = pixel else { continue };
            for channel in (0..self.channels).map(|channel| (channel, self.channels)) {
                visit(self.place(channel, (tap, taps)), self.place(channel, (pixel, self.window.input_pixels())));
            }
        }
    }

    pub(super) fn read(&self, image: &[f32], patch: usize, values: &mut [f32]) {
        values.fill(0.0);
        self.visit(patch, |inner, outer| values[inner] = image[outer]);
    }
}

impl Unfolding {
    pub(super) fn slides(&self, spatial: usize) -> Result<(Sizes, Slides)> {
        ensure!(self.group == 1, "group is {}, but only 1 is supported", self.group);
        let kernels = self.window.kernels(spatial)?.ok_or_else(|| Error::new("the argument \"kernel\" is missing"))?;
        Ok((kernels.clone(), self.window.slides(&kernels)?))
    }

    pub(super) fn patches(&self, images: &[usize]) -> Result<Patches> {
        let (_, channels, spatial) = self.window.order.split(images)?;
        Ok(Patches { window: self.slides(spatial.len())?.1.window(spatial)?, order: self.window.order, channels })
    }

    /// The shape of a result with a pixel for each patch. Without a number of `channels`, they hold the patch.
    pub(super) fn output_dims(&self, images: &[Dim], channels: Option<Dim>) -> Result<Dims> {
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
}
