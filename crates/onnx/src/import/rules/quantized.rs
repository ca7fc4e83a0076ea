//! Quantised nodes. Those that have scales become float operators between conversions, which the compiler joins again.

use demitasse_ops::compose::{Val, op};
use demitasse_ops::quantized::{DequantizeWeights, saturated};
use demitasse_runtime::{Result, ensure, fail};
use demitasse_tensor::{DType, Tensor};

use super::layers::product;
use super::{Node, Rules, windows};
use crate::import::small_integers::SmallInteger;
use crate::import::tensors::element_type;

pub(super) const CONVERSIONS: Rules = &[
    ("QuantizeLinear", quantize_linear),
    ("DequantizeLinear", dequantize_linear),
    ("DynamicQuantizeLinear", |node| Ok(node.set_all(&quantize_dynamically(node.input(0)?)))),
];

pub(super) const PRODUCTS: Rules = &[
    ("QLinearConv", qlinear_conv),
    ("QLinearMatMul", |node| result(node, 6, product(operand(node, 0, -2)?, operand(node, 3, -1)?)?)),
    ("ConvInteger", |node| windows::convolve_integers(node, [zero_point(node, 0, 2)?, zero_point(node, 1, 3)?])),
    ("MatMulInteger", |node| {
        let inputs = [node.input(0)?, node.input(1)?, zero_point(node, 0, 2)?, zero_point(node, 1, 3)?];
        Ok(node.builder.emit(op("onnx::MatMulInteger"), &inputs))
    }),
];

pub(super) fn is_byte(x: Val<'_>) -> bool {
    x.is(DType::U8) || x.is(DType::I8)
}

/// The input at `position`, or else a zero of the type of the input `owner`.
pub(super) fn zero_point<'b>(node: &Node<'b>, owner: usize, position: usize) -> Result<Val<'b>> {
    node.optional(position).map_or_else(|| Ok(node.input(owner)?.like(0)), Ok)
}

/// The value as a scalar, if it has one element.
fn single(value: Val<'_>) -> Result<Option<Val<'_>>> {
    Ok(match value.rank()? {
        0 => Some(value),
        1 if value.declared_size(0) == Some(1) => Some(value.reshape(&[])),
        _ => None,
    })
}

fn granularity(node: &Node<'_>) -> Result<DequantizeWeights> {
    let block_size = node.int("block_size").unwrap_or(0);
    ensure!((0..1 << 30).contains(&block_size), "the block size is {block_size}");
    Ok(DequantizeWeights { axis: node.int("axis").unwrap_or(1), block_size: block_size as usize })
}

/// The float32 numbers that integers stand for.
pub(super) fn dequantize<'b>(
    x: Val<'b>,
    scale: Val<'b>,
    zero_point: Option<Val<'b>>,
    along: &DequantizeWeights,
) -> Result<Val<'b>> {
    let builder = x.builder;
    let mut inputs = Vec::from_iter([x, scale.cast(DType::F32)].into_iter().chain(zero_point));
    let scalars = single(inputs[1])?.zip(single(zero_point.unwrap_or_else(|| x.like(0)))?);
    if let Some((scale, zero_point)) = scalars {
        inputs = vec![x, scale, zero_point];
    }
    let are_constant = inputs.iter().all(|input| input.constant().is_some());
    let has_like_shapes = inputs.get(2).is_none_or(|zero_point| zero_point.fact().dims == inputs[1].fact().dims);
    if is_byte(x) && are_constant && has_like_shapes && x.rank()? > 1 && (along.block_size > 0 || inputs[1].rank()? < 2)
    {
        let (axis, block_size) = if scalars.is_some() { (0, 0) } else { (x.axis(along.axis)?, along.block_size) };
        check_scales(x, inputs[1], axis, block_size)?;
        return Ok(
            builder.emit(op("onnx::DequantizeWeights").with("axis", axis).with("block_size", block_size), &inputs)
        );
    }
    if is_byte(x) && scalars.is_some() {
        return Ok(builder.emit(op("onnx::DequantizeLinear"), &inputs));
    }
    Ok(along.decompose(&inputs)?[0])
}

/// Checks the shape of the scales of constant weights.
fn check_scales(weights: Val<'_>, scales: Val<'_>, axis: i64, block_size: usize) -> Result<()> {
    let (Some(weights), Some(scales)) = (weights.constant(), scales.constant()) else { return Ok(()) };
    let mut wanted = weights.shape().to_vec();
    let size = wanted[axis as usize];
    match block_size {
        0 => wanted = vec![size],
        _ => wanted[axis as usize] = size.div_ceil(block_size),
    }
    ensure!(scales.rank() == 0 || scales.shape() == wanted, "the scales are {scales}, but {weights} needs {wanted:?}");
    Ok(())
}

pub(super) fn dequantize_linear<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let numbers = dequantize(node.input(0)?, node.input(1)?, node.optional(2), &granularity(node)?)?;
    let dtype = node.dtype("output_dtype")?.unwrap_or(node.declared_type(1)?);
    Ok(numbers.cast(dtype))
}

/// The numbers of the quantised input at `position`, whose scale and zero point follow it and may vary along `axis`.
pub(super) fn operand<'b>(node: &Node<'b>, position: usize, axis: i64) -> Result<Val<'b>> {
    let along = DequantizeWeights { axis, block_size: 0 };
    dequantize(node.input(position)?, node.input(position + 1)?, node.optional(position + 2), &along)
}

/// Rounds `y` by the scale at `position` and the zero point after it, without which it gets the first input's type.
pub(super) fn result<'b>(node: &Node<'b>, position: usize, y: Val<'b>) -> Result<Val<'b>> {
    let zero_point = zero_point(node, 0, position + 1)?;
    let scalar = |value: Val<'b>| single(value).map(|found| found.unwrap_or_else(|| value.reshape(&[])));
    Ok(node.builder.emit(op("onnx::QuantizeLinear"), &[y, scalar(node.input(position)?)?, scalar(zero_point)?]))
}

/// Applies a function that only picks among its inputs to bytes.
pub(super) fn as_numbers<'b>(x: Val<'b>, function: impl FnOnce(Val<'b>) -> Result<Val<'b>>) -> Result<Val<'b>> {
    let one = x.builder.constant(Tensor::scalar(1f32));
    let y = function(x.builder.emit(op("onnx::DequantizeLinear"), &[x, one, x.like(0)]))?;
    Ok(x.builder.emit(op("onnx::QuantizeLinear"), &[y, one, x.like(0)]))
}

/// The bytes, the scale and the zero point.
pub(super) fn quantize_dynamically(x: Val<'_>) -> Vec<Val<'_>> {
    x.builder.emit_all(op("onnx::DynamicQuantizeLinear"), &[x.cast(DType::F32)], 3)
}

pub(super) fn quantize_linear<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    // This is for 8-bit floats.
    node.ignore(&["saturate"]);
    let code = node.int("output_dtype").filter(|&code| code != 0);
    let small = code.and_then(SmallInteger::of);
    let dtype = match (small, code) {
        (Some(small), _) => small.dtype(),
        (None, Some(code)) => element_type(code)?,
        (None, None) => node.optional(2).map_or(DType::U8, Val::dtype),
    };
    let limits = match (small, dtype) {
        (Some(small), _) => small.limits(),
        (_, DType::U8) => [0.0, u8::MAX.into()],
        (_, DType::I8) => [i8::MIN.into(), i8::MAX.into()],
        (_, DType::U16) => [0.0, u16::MAX.into()],
        (_, DType::I16) => [i16::MIN.into(), i16::MAX.into()],
        (_, other) => fail!("the result is {other}, but an integer of up to 16 bits is wanted"),
    };
    let along = granularity(node)?;
    let precision = node.dtype("precision")?.unwrap_or(node.declared_type(1)?);
    let precision = if precision.is_float() { precision } else { DType::F32 };
    let x = node.input(0)?.cast(precision).cast(DType::F32);
    let scale = node.input(1)?.cast(DType::F32);
    let zero_point = node.optional(2).unwrap_or_else(|| node.builder.integer(0)).cast(dtype);
    if let (Some(scale), Some(zero_point), None, DType::F32) = (single(scale)?, single(zero_point)?, small, precision)
        && is_byte(zero_point)
    {
        return Ok(node.builder.emit(op("onnx::QuantizeLinear"), &[x, scale, zero_point]));
    }
    let steps = (x / along.spread(x, scale)?).cast(precision).cast(DType::F32);
    Ok(saturated(steps, along.spread(x, zero_point)?, dtype, limits))
}

/// An int32 bias that counts in the product of two scales.
pub(super) fn scaled_bias<'b>(bias: Val<'b>, scales: [Val<'b>; 2]) -> Val<'b> {
    bias.cast(DType::F32) * (scales[0] * scales[1])
}

/// Applies a function of images with the channels first to images that may have them last.
pub(super) fn with_channels_first<'b>(
    node: &Node<'b>,
    function: impl FnOnce(Val<'b>) -> Result<Val<'b>>,
    result_position: usize,
) -> Result<Val<'b>> {
    let is_last = node.domain == super::microsoft::DOMAIN && node.flag("channels_last");
    let x = node.input(0)?;
    let x = if is_last { x.apply("NHWC2NCHW") } else { x };
    let along = DequantizeWeights { axis: 1, block_size: 0 };
    let y = result(node, result_position, function(dequantize(x, node.input(1)?, node.optional(2), &along)?)?)?;
    Ok(if is_last { y.apply("NCHW2NHWC") } else { y })
}

pub(super) fn qlinear_conv<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let scales = [node.input(1)?, node.input(4)?];
    let bias = node.optional(8).map(|bias| scaled_bias(bias, scales));
    with_channels_first(node, |x| windows::convolve(node, x, operand(node, 3, 0)?, bias), 6)
}
