//! ONNX's `RoiAlign`. It has the images' numbers in an input of their own, takes boxes of negative size, and can pool
//! by the maximum.

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims};

use super::{Bins, Map, Pooling, RoIAlign};
use crate::detection::boxes::region;
use crate::support::axes::Order;
use crate::support::imported::declare_onnx;
use crate::support::indices::Indices;

#[derive(Arguments)]
struct RoiAlign {
    #[default(1)]
    output_height: usize,
    #[default(1)]
    output_width: usize,
    #[default(1.0)]
    spatial_scale: f32,
    #[default(0)]
    sampling_ratio: i64,
    /// "avg" or "max".
    #[default("avg")]
    mode: String,
    /// "half_pixel" or "output_half_pixel".
    #[default("half_pixel")]
    coordinate_transformation_mode: String,
}

impl RoiAlign {
    fn twin(&self) -> Result<(RoIAlign, Pooling)> {
        let aligned = match self.coordinate_transformation_mode.as_str() {
            "half_pixel" => true,
            "output_half_pixel" => false,
            other => fail!("the transformation is {other:?}, but half_pixel or output_half_pixel is wanted"),
        };
        let pooling = match self.mode.as_str() {
            "avg" => Pooling::Average,
            "max" => Pooling::Maximum,
            other => fail!("the mode is {other:?}, but avg or max is wanted"),
        };
        let Self { output_height: pooled_h, output_width: pooled_w, spatial_scale, sampling_ratio, .. } = *self;
        let bins = Bins { spatial_scale, pooled_h, pooled_w, order: Order::Nchw };
        Ok((RoIAlign { bins, sampling_ratio, aligned, weight_steps: None }, pooling))
    }

    fn output_dims(&self, features: &[Dim], boxes: &[Dim]) -> Result<Dims> {
        ensure!(boxes.len() == 2 && boxes[1].may_equal(4), "the boxes are {boxes:?}, but rows of 4 values are wanted");
        self.twin()?.0.bins.output_dims(features, boxes, 4)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let dims = self.output_dims(call.dims(0)?, call.dims(1)?)?;
        let (twin, pooling) = self.twin()?;
        let x = call.input::<f32>(0)?;
        let boxes = call.input::<f32>(1)?;
        call.expect_shape(2, [boxes.shape[0]])?;
        let images = Indices::below(call, 2, x.shape[0])?;
        let samplers =
            images.iter().zip(boxes.chunks(4)).map(|(image, edges)| twin.sampler(false, image, region(edges)));
        let map = Map { channels: x.shape[1], size: [x.shape[2], x.shape[3]] };
        twin.pool(pooling, &x, map, &samplers.collect::<Result<Vec<_>>>()?, call.output(0, dims)?);
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    let inputs = |example: demitasse_runtime::Example| {
        let boxes = [1f32, 1.5, 7.0, 5.0, 0.25, 2.0, 3.0, 9.5];
        example.floats(&[2, 3, 4, 5]).values(&[2, 4], &boxes).values(&[2], &[1i64, 0]).with("output_height", 2)
    };
    declare_onnx::<RoiAlign>(ops, "RoiAlign", "X, boxes, images")
        .shape(|op, facts| facts.set(0, DType::F32, op.output_dims(facts.dims(0)?, facts.dims(1)?)?))
        .run(RoiAlign::run)
        .onnx(|op, form| {
            let pooled = form
                .node("RoiAlign", form.inputs())
                .with("coordinate_transformation_mode", op.coordinate_transformation_mode.as_str())
                .with("mode", op.mode.as_str())
                .with("output_height", op.output_height)
                .with("output_width", op.output_width)
                .with("sampling_ratio", op.sampling_ratio.max(0))
                .with("spatial_scale", op.spatial_scale);
            form.set(0, pooled)
        })
        .example(move |example| inputs(example).with("output_width", 3).with("spatial_scale", 0.5))
        .example(move |example| inputs(example).with("mode", "max").with("sampling_ratio", 2));
}
