//! The maximum within each bin of a region, as in Fast R-CNN.

use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims};

use super::boxes::{Region, indexed_regions};
use super::roi_align::Bins;
use crate::support::axes::Order;
use crate::support::indices::checked_index;
use crate::support::ordering::is_new_maximum;

fn output_dims(op: &Bins, features: &[Dim], rois: &[Dim]) -> Result<Dims> {
    ensure!(op.order == Order::Nchw, "the order must be NCHW");
    op.output_dims(features, rois, 4)
}

/// The pixels of one bin along an axis, which is 0 for the horizontal one.
fn span(op: &Bins, region: &Region, axis: usize, bin: usize, size: usize) -> std::ops::Range<usize> {
    let [first, last] = [axis, axis + 2].map(|edge| (region[edge] * op.spatial_scale).round());
    let step = (last - first + 1.0).max(1.0) / [op.pooled_w, op.pooled_h][axis] as f32;
    let inside = |offset: f32| ((first + offset) as usize).min(size);
    inside((bin as f32 * step).floor())..inside(((bin + 1) as f32 * step).ceil())
}

fn forward(op: &Bins, call: &Call<'_>) -> Result<()> {
    let x = call.input::<f32>(0)?;
    let dims = output_dims(op, call.dims(0)?, call.dims(1)?)?;
    let regions = indexed_regions(call, 1, 4, x.shape[0])?;
    let [channels, height, width] = [1, 2, 3].map(|axis| x.shape[axis]);
    let y = call.output::<f32>(0, &dims)?;
    let mut sources = call.optional_output::<i32>(1, &dims)?;
    for (index, y) in y.iter_mut().enumerate() {
        let plane = index / (op.pooled_h * op.pooled_w);
        let cell = index % (op.pooled_h * op.pooled_w);
        let (image, region) = &regions[plane / channels];
        let values = &x[(image * channels + plane % channels) * height * width..];
        let pixels = span(op, region, 1, cell / op.pooled_w, height)
            .flat_map(|row| span(op, region, 0, cell % op.pooled_w, width).map(move |column| row * width + column));
        let best = pixels.reduce(|best, pixel| if is_new_maximum(values[pixel], values[best]) { pixel } else { best });
        *y = best.map_or(0.0, |pixel| values[pixel]);
        sources.iter_mut().for_each(|sources| sources[index] = best.map_or(-1, |pixel| pixel as i32));
    }
    Ok(())
}

fn backward(op: &Bins, call: &Call<'_>) -> Result<()> {
    let dims = output_dims(op, call.dims(0)?, call.dims(1)?)?;
    let shape = call.shape(0)?;
    [2, 3].into_iter().try_for_each(|input| call.expect_shape(input, &dims))?;
    let regions = indexed_regions(call, 1, 4, shape[0])?;
    let channels = shape[1];
    let pixels = shape[2] * shape[3];
    let sources = call.input::<i32>(2)?;
    let dy = call.input::<f32>(3)?;
    let dx = call.output::<f32>(0, shape)?;
    dx.fill(0.0);
    for (index, (&source, dy)) in sources.iter().zip(dy.iter()).enumerate().filter(|(_, (source, _))| **source != -1) {
        let plane = index / (op.pooled_h * op.pooled_w);
        dx[(regions[plane / channels].0 * channels + plane % channels) * pixels
            + checked_index(source.into(), pixels)?] += dy;
    }
    Ok(())
}

pub(crate) fn register(ops: &Registry) {
    ops.declare_as::<Bins>(
        "RoIPool",
        "The maximum in each of `pooled_h` by `pooled_w` bins of each box, and its pixel.",
    )
    .alias("RoIPoolF")
    .inputs("X, rois")
    .outputs("Y, sources?")
    .shape(|op, facts| {
        let dims = output_dims(op, facts.dims(0)?, facts.dims(1)?)?;
        facts.set(0, facts.float_dtype(0)?, &dims)?;
        facts.set(1, DType::I32, &dims)
    })
    .run(forward)
    .gradient_operator(&[In(0), In(1), Out(1), OutGrad(0)], &[InGrad(0)])
    .onnx(|op, form| {
        let rois = form.input(1).combine("Pad", form.integers([0, 5 - form.size(form.dims(1)?[1])? as i64, 0, 0]));
        let pooled = form.input(0).combine("MaxRoiPool", rois).with("pooled_shape", vec![op.pooled_h, op.pooled_w]);
        form.set(0, pooled.with("spatial_scale", op.spatial_scale))
    })
    .example(|example| {
        let inputs =
            example.floats(&[2, 2, 4, 5]).values(&[2, 5], &[1f32, 0.0, 2.0, 6.0, 7.0, 0.0, 6.0, 4.0, 20.0, 6.0]);
        inputs.with("pooled_h", 2).with("pooled_w", 2).with("spatial_scale", 0.5).outputs(2)
    })
    .example(|example| {
        let inputs = example.floats(&[1, 2, 4, 5]).values(&[1, 5], &[0f32, 1.0, 0.0, 4.0, 2.0]);
        inputs.with("pooled_h", 2).with("pooled_w", 3).with("is_test", true).not_differentiable()
    });

    ops.declare_as::<Bins>("RoIPoolGradient", "Passes each bin's gradient to the pixel of its maximum.")
        .alias("RoIPoolFGradient")
        .inputs("X, rois, sources, dY")
        .shape_like(&[0])
        .run(backward);
}
