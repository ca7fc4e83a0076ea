//! The nodes of detectors.

use demitasse_ops::compose::Val;
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Result, ensure};
use demitasse_tensor::DType;

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("NonMaxSuppression", |node| {
        let suppression = node.passing("onnx::NonMaxSuppression", &["center_point_box"]);
        Ok(node.builder.emit(suppression, &node.inputs_with_gaps()))
    }),
    ("RoiAlign", |node| {
        let names = ["mode", "output_height", "output_width", "sampling_ratio", "spatial_scale"];
        let usual = if node.opset < 16 { "output_half_pixel" } else { "half_pixel" };
        let transformation = node.text("coordinate_transformation_mode").unwrap_or(usual.into());
        let pooling =
            node.passing("onnx::RoiAlign", &names).with("coordinate_transformation_mode", transformation.as_str());
        pool_in_float32(node, pooling)
    }),
    ("MaxRoiPool", |node| {
        let shape = node.ints("pooled_shape").unwrap_or_default();
        ensure!(shape.len() == 2, "pooled_shape is {shape:?}, but a height and a width are wanted");
        let pooling = node.passing("RoIPool", &["spatial_scale"]).with("pooled_h", shape[0]).with("pooled_w", shape[1]);
        pool_in_float32(node, pooling.with("is_test", true))
    }),
];

/// The kernels that pool regions are for float32, so the image and the boxes are converted if they are float64.
fn pool_in_float32<'b>(node: &Node<'b>, pooling: OperatorDef) -> Result<Val<'b>> {
    let mut inputs = node.inputs()?;
    inputs.iter_mut().take(2).for_each(|input| *input = input.cast(DType::F32));
    Ok(node.builder.emit(pooling, &inputs).cast(node.input(0)?.dtype()))
}
