//! The nodes of detectors.

use demitasse_ops::compose::Val;
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::DType;

use super::Rules;

pub(super) const RULES: Rules = &[
    ("NonMaxSuppression", |node| {
        let suppression = node.passing("onnx::NonMaxSuppression", &["center_point_box"]);
        Ok(node.builder.emit(suppression, &node.inputs_with_gaps()))
    }),
    ("RoiAlign", |node| {
        require_float32(node.input(0)?)?;
        let names = ["mode", "output_height", "output_width", "sampling_ratio", "spatial_scale"];
        let usual = if node.opset < 16 { "output_half_pixel" } else { "half_pixel" };
        let transformation = node.text("coordinate_transformation_mode").unwrap_or(usual.into());
        let pooling =
            node.passing("onnx::RoiAlign", &names).with("coordinate_transformation_mode", transformation.as_str());
        Ok(node.builder.emit(pooling, &node.inputs()?))
    }),
    ("MaxRoiPool", |node| {
        require_float32(node.input(0)?)?;
        let shape = node.ints("pooled_shape").unwrap_or_default();
        ensure!(shape.len() == 2, "pooled_shape is {shape:?}, but a height and a width are wanted");
        let pooling = node.passing("RoIPool", &["spatial_scale"]).with("pooled_h", shape[0]).with("pooled_w", shape[1]);
        Ok(node.builder.emit(pooling.with("is_test", true), &node.inputs()?))
    }),
];

/// Refuses float64, for an operator whose kernel is float32.
fn require_float32(input: Val<'_>) -> Result<()> {
    match input.dtype() {
        DType::F32 => Ok(()),
        other => Err(Error::unsupported(format!("its input is {other}, but float32 or a 16-bit float is wanted"))),
    }
}
