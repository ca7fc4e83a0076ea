//! ONNX Runtime's quantised nodes.

use demitasse_ops::compose::{Val, op};
use demitasse_ops::quantized::{DequantizeWeights, unpacked};
use demitasse_runtime::{Result, ensure};
use demitasse_tensor::DType;

use super::fused::with_bias;
use crate::import::node::Node;
use crate::import::rules::layers::{product, transposed};
use crate::import::rules::quantized::{
    dequantize, dequantize_linear, operand, qlinear_conv, quantize_dynamically, quantize_linear, result, scaled_bias,
    with_channels_first, zero_point,
};
use crate::import::rules::{Rules, softmax_along, windows};

pub(super) const RULES: Rules = &[
    ("QuantizeLinear", quantize_linear),
    ("DequantizeLinear", dequantize_linear),
    ("QLinearConv", qlinear_conv),
    ("QLinearAdd", |node| result(node, 6, operand(node, 0, 1)? + operand(node, 3, 1)?)),
    ("QLinearMul", |node| result(node, 6, operand(node, 0, 1)? * operand(node, 3, 1)?)),
    ("QLinearSigmoid", |node| result(node, 3, operand(node, 0, 1)?.apply("Sigmoid"))),
    ("QLinearLeakyRelu", |node| {
        result(
            node,
            3,
            operand(node, 0, 1)?.through(op("LeakyRelu").with("alpha", node.float("alpha").unwrap_or(0.01))),
        )
    }),
    ("QLinearSoftmax", |node| {
        let x = operand(node, 0, 1)?;
        let axis = x.axis(node.int("axis").unwrap_or(-1))?;
        let end = if node.int("opset").is_some_and(|opset| opset < 13) { x.rank()? } else { axis + 1 };
        result(node, 3, softmax_along(x, &Vec::from_iter(axis..end))?)
    }),
    ("QLinearWhere", |node| result(node, 7, node.input(0)?.select(operand(node, 1, 1)?, operand(node, 4, 1)?))),
    ("QLinearConcat", |node| {
        let positions = (2..).step_by(3).take_while(|&position| position == 2 || node.optional(position).is_some());
        let parts = positions.map(|position| operand(node, position, 1)).collect::<Result<Vec<_>>>()?;
        result(node, 0, Val::concat(&parts, parts[0].axis(node.int("axis").unwrap_or(0))?))
    }),
    ("QLinearAveragePool", |node| with_channels_first(node, |x| windows::pool(node, "AveragePool", x), 3)),
    ("QLinearGlobalAveragePool", |node| {
        with_channels_first(node, |x| Ok(x.through(op("AveragePool").with("global_pooling", true))), 3)
    }),
    ("QGemm", gemm),
    ("MatMulIntegerToFloat", |node| {
        let inputs = [node.input(0)?, node.input(1)?, zero_point(node, 0, 4)?, zero_point(node, 1, 5)?];
        node.set_type(0, node.declared_type(2)?);
        Ok(with_bias(scaled_product(inputs, node.input(2)? * node.input(3)?), node.optional(6)))
    }),
    ("DynamicQuantizeMatMul", |node| {
        let a = quantize_dynamically(node.input(0)?);
        let inputs = [a[0], node.input(1)?, a[2], zero_point(node, 1, 3)?];
        Ok(with_bias(scaled_product(inputs, a[1] * node.input(2)?), node.optional(4)))
    }),
    ("MatMulNBits", |node| {
        node.refuse_input(4, "g_idx")?;
        node.refuse_flag("weight_prepacked")?;
        let inputs =
            Vec::from_iter([node.input(0)?, node.input(1)?, node.input(2)?].into_iter().chain(node.optional(3)));
        let product = node.passing("onnx::MatMulNBits", &["K", "N", "bits", "block_size", "accuracy_level"]);
        Ok(with_bias(node.builder.emit(product, &inputs), node.optional(5)))
    }),
    ("GatherBlockQuantized", gather_blocks),
];

fn scaled_product<'b>(inputs: [Val<'b>; 4], scales: Val<'b>) -> Val<'b> {
    scales.builder.emit(op("onnx::MatMulInteger"), &inputs).cast(DType::F32) * scales
}

fn gemm<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let a = if node.flag("transA") { transposed(node.input(0)?) } else { node.input(0)? };
    let a = dequantize(a, node.input(1)?, node.optional(2), &DequantizeWeights { axis: 0, block_size: 0 })?;
    let b = if node.flag("transB") { transposed(operand(node, 3, 0)?) } else { operand(node, 3, 1)? };
    let scales = [node.input(1)?, node.input(4)?];
    let y = with_bias(product(a, b)?, node.optional(6).map(|bias| scaled_bias(bias, scales)));
    let y = match node.float("alpha") {
        None | Some(1.0) => y,
        Some(alpha) => y * y.like(alpha),
    };
    if node.optional(7).is_some() { result(node, 7, y) } else { Ok(y) }
}

/// Picks rows of a table that is quantised in blocks, and widens only those.
fn gather_blocks<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let table = node.input(0)?;
    let indices = node.input(1)?;
    let gather_axis = table.axis(node.int("gather_axis").unwrap_or(0))?;
    let axis = table.axis(node.int("quantize_axis").unwrap_or(1))?;
    let block_size = node.int("block_size").unwrap_or(128);
    let bits = node.int("bits").unwrap_or(4);
    ensure!(
        (1..1 << 30).contains(&block_size) && matches!(bits, 2 | 4 | 8),
        "its blocks are {block_size} of {bits} bits"
    );
    ensure!(gather_axis != axis, "it gathers along the axis that its blocks lie on");
    // Unlike those of a 4-bit type, the codes in a table of bytes lie side by side.
    let is_packed = !node.flag(crate::import::small_integers::HAS_SMALL_INTEGERS);
    ensure!(
        !is_packed || axis == table.rank()? - 1,
        "its bytes are packed along the axis {axis}, which is not the last"
    );
    let picked = |x: Val<'b>| x.gather(gather_axis, indices);
    let codes = |x: Val<'b>| if is_packed { unpacked(picked(x), bits as usize) } else { Ok(picked(x)) };
    let x = codes(table)?;
    let default = x.like(if is_packed { 1 << (bits - 1) } else { 0 });
    let zero_points = node.optional(3).map_or(Ok(default), codes)?;
    let axis = if axis > gather_axis { axis + indices.rank()? - 1 } else { axis };
    node.set_type(0, node.declared_type(2)?);
    let along = DequantizeWeights { axis, block_size: block_size as usize };
    Ok(along.decompose(&[x, picked(node.input(2)?), zero_points])?[0])
}
