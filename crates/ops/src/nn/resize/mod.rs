//! Changing the size of images.

mod interpolate;
mod onnx;

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Declare, GradientPorts, Registry, Result, ensure};
use demitasse_tensor::{Dim, Dims, Tensor};
use smallvec::SmallVec;

use self::interpolate::{Taps, interpolate};
use crate::support::axes::Order;
use crate::support::resample::{PixelMap, expect_image};

#[derive(Arguments)]
struct Resize {
    #[default(1.0)]
    temporal_scale: f32,
    #[default(1.0)]
    height_scale: f32,
    #[default(1.0)]
    width_scale: f32,
    #[default(Order::Nchw)]
    order: Order,
}

type Scales = SmallVec<[f32; 3]>;

/// The inputs that a linear interpolation from `old` to `new` positions blends at `index`, with the ends aligned.
fn aligned_taps(old: usize, new: usize, index: usize) -> Taps {
    let last = old - 1;
    let step = if new > 1 { last as f32 / (new - 1) as f32 } else { 0.0 };
    let position = step * index as f32;
    let low = position as usize;
    let taps = [(low.min(last), 1.0 - position.fract()), ((low + 1).min(last), position.fract())];
    // A weight of zero would spread a NaN.
    taps.into_iter().filter(|&(_, weight)| weight != 0.0).map(|(position, weight)| (position, weight.into())).collect()
}

impl Resize {
    /// The factor of each spatial axis, from the arguments unless an input gives them.
    fn scales(&self, spatial: usize, given: Option<&[f32]>) -> Result<Scales> {
        let scales =
            Scales::from(given.unwrap_or(&[self.temporal_scale, self.height_scale, self.width_scale][3 - spatial..]));
        let valid = scales.len() == spatial && scales.iter().all(|&scale| scale > 0.0);
        ensure!(valid, "the scales are {scales:?}, but {spatial} positive ones are wanted");
        Ok(scales)
    }

    fn resized(&self, dims: &[Dim], scales: &[f32]) -> Result<Dims> {
        expect_image(dims, scales.len())?;
        let mut resized = Dims::from(dims);
        for (axis, &scale) in self.order.spatial_axes(dims.len()).zip(scales) {
            resized[axis] = dims[axis].map(|size| Some((size as f32 * scale) as usize));
        }
        Ok(resized)
    }

    /// The scales and the new shape for the image at input `x`, which the scales may follow.
    fn plan(&self, call: &Call<'_>, spatial: usize, x: usize) -> Result<(Scales, Dims)> {
        let scales = self.scales(spatial, call.optional_input::<f32>(x + 1)?.map(|view| view.data))?;
        self.resized(call.dims(x)?, &scales).map(|dims| (scales, dims))
    }

    fn nearest(&self, old: &[Dim], new: &[Dim], scales: &[f32]) -> Result<PixelMap> {
        let sizes = &old[self.order.spatial_axes(old.len())];
        PixelMap::new(self.order.spatial_axes(old.len()), old, new, |axis, index| {
            Some(((index as f32 / scales[axis]) as usize).min(sizes[axis].known()?.checked_sub(1)?))
        })
    }

    fn bilinear(&self, call: &Call<'_>) -> Result<()> {
        ensure!(self.order == Order::Nchw, "the order must be NCHW");
        let old = call.input::<f32>(0)?.shape;
        let (_, new) = self.plan(call, 2, 0)?;
        let stretch = |x: &Tensor, y: &mut Tensor, axis: usize| {
            let count = new[axis].known().unwrap_or(usize::MAX);
            interpolate(x, y, (axis, count), 0f32, |index| Ok(aligned_taps(old[axis], count, index)))
        };
        let mut widened = Tensor::default();
        stretch(call.tensor(0)?, &mut widened, 3)?;
        stretch(&widened, call.output_value(0)?.make_tensor(), 2)
    }

    /// Calls `visit` with each output index, an input index that it blends, and the weight.
    fn for_each_tap(&self, old: &[usize], new: &[usize], mut visit: impl FnMut(usize, usize, f32)) -> Result<()> {
        ensure!(self.order == Order::Nchw, "the order must be NCHW");
        let neighbours = |axis: usize, index: usize| aligned_taps(old[axis], new[axis], index);
        if new[3] == 0 {
            return Ok(());
        }
        for line in 0..new[0] * new[1] * new[2] {
            for (row, vertical) in neighbours(2, line % new[2]) {
                let start = (line / new[2] * old[2] + row) * old[3];
                for index in 0..new[3] {
                    for (column, horizontal) in neighbours(3, index) {
                        visit(line * new[3] + index, start + column, vertical as f32 * horizontal as f32);
                    }
                }
            }
        }
        Ok(())
    }

    fn onnx<'f, 'a>(&self, form: &'f Form<'a>, spatial: usize) -> Result<Wire<'f, 'a>> {
        let ones = |count| form.constant(Tensor::vector(&vec![1f32; count]));
        let before = self.order.spatial_axes(spatial + 2).start;
        let scales = if form.input_count() == 2 {
            form.node("Concat", [ones(before), form.input(1), ones(2 - before)]).with("axis", 0)
        } else {
            let scales = [&vec![1.0; before][..], &self.scales(spatial, None)?, &vec![1.0; 2 - before]].concat();
            form.constant(Tensor::vector(&scales))
        };
        Ok(form.node("Resize", [form.input(0), form.absent(), scales]))
    }
}

/// Starts the declarations of a resizing operator and of its gradient operator.
fn declare<'r>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    spatial: usize,
) -> (Declare<'r, Resize>, Declare<'r, Resize>) {
    let backward_name = format!("{name}Gradient");
    let backward = ops.declare_as(&backward_name, "Adds the gradient of each pixel to those that it came from.");
    let forward = ops
        .declare_as::<Resize>(name, doc)
        .inputs("X, scales?")
        .shape(move |op, facts| {
            let mut dims = op.resized(facts.dims(0)?, &op.scales(spatial, None)?)?;
            if facts.input_count() == 2 {
                dims[op.order.spatial_axes(spatial + 2)].fill(Dim::UNKNOWN);
                facts.set(0, facts.dtype(0)?, &dims)?;
                dims = op.resized(facts.dims(0)?, &op.scales(spatial, Some(&facts.value(1)?.to_vec()?))?)?;
            }
            facts.set(0, facts.dtype(0)?, dims)
        })
        .varying_gradient_operator(
            |_, count| GradientPorts::new([OutGrad(0)].into_iter().chain((0..count).map(In)), [InGrad(0)]),
            |gradient| gradient.input.len().saturating_sub(1),
        );
    (forward, backward.inputs("dY, X, scales?").shape_like(&[1]))
}

pub(super) fn register(ops: &Registry) {
    for (name, spatial) in [("ResizeNearest", 2), ("ResizeNearest3D", 3)] {
        let (forward, backward) = declare(ops, name, "Scales images by repeating or dropping pixels.", spatial);
        forward
            .run(move |op, call| {
                let (scales, new) = op.plan(call, spatial, 0)?;
                let x = call.input::<f32>(0)?;
                let y = call.output::<f32>(0, &new)?;
                op.nearest(call.dims(0)?, &new, &scales)?.apply(&x, y, &0.0);
                Ok(())
            })
            .onnx(move |op, form| {
                let resized = op.onnx(form, spatial)?.with("coordinate_transformation_mode", "asymmetric");
                form.set(0, resized.with("nearest_mode", "floor"))
            })
            .example(move |example| {
                example.floats(&[1, 2, 2, 3, 2][..spatial + 2]).with("height_scale", 2.0).with("width_scale", 2.0)
            })
            .example(move |example| {
                example.floats(&[1, 2, 2, 3, 2][..spatial + 2]).with("height_scale", 2.0).with("width_scale", 1.5)
            })
            .example(move |example| {
                example
                    .floats(&[1, 4, 2, 2, 2][..spatial + 2])
                    .values(&[spatial], &[0.5f32, 3.0, 1.0][..spatial])
                    .with("order", "NHWC")
            });
        backward.run(move |op, call| {
            let (scales, new) = op.plan(call, spatial, 1)?;
            call.expect_shape(0, &new)?;
            op.nearest(call.dims(1)?, &new, &scales)?.backward(call, 0, call.dims(1)?)
        });
    }

    let (forward, backward) =
        declare(ops, "UpsampleBilinear", "Scales images by blending pixels, with the corners aligned.", 2);
    forward
        .run(Resize::bilinear)
        .onnx(|op, form| {
            form.set(
                0,
                op.onnx(form, 2)?.with("mode", "linear").with("coordinate_transformation_mode", "align_corners"),
            )
        })
        .example(|example| example.floats(&[1, 2, 2, 3]).with("height_scale", 2.0).with("width_scale", 1.5));
    backward.run(|op, call| {
        call.expect_shape(0, op.plan(call, 2, 1)?.1)?;
        let dy = call.input::<f32>(0)?;
        let dx = call.output::<f32>(0, call.shape(1)?)?;
        dx.fill(0.0);
        op.for_each_tap(call.shape(1)?, dy.shape, |new, old, weight| dx[old] += weight * dy[new])
    });

    onnx::register(ops);
}
