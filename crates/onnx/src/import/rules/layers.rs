//! Matrix products, and dropout.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Error, Result};
use demitasse_tensor::{DType, Tensor};

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("MatMul", |node| product(node.input(0)?, node.input(1)?)),
    ("Gemm", gemm),
    ("GroupedMatMul", |node| {
        let groups = node.input(2)?;
        let grouped = op("onnx::GroupedMatMul").with("trans_b", node.flag("transB"));
        let products = node.builder.emit(grouped, &[node.input(0)?, node.input(1)?, groups]);
        Ok(node.optional(3).map_or(products, |biases| products + biases.gather(0, groups)))
    }),
    ("Det", |node| Ok(node.input(0)?.apply("onnx::Det"))),
    ("Dropout", |node| {
        node.ignore(&["ratio", "seed"]);
        let x = node.input(0)?;
        if node.optional(2).is_some_and(|training| training.number() != Some(0.0)) {
            return Err(Error::unsupported("a dropout that may be training cannot be imported"));
        }
        let kept = if node.opset < 10 { x.like(1) } else { x.like(1).cast(DType::Bool) };
        node.set(1, kept.combine("onnx::Expand", x.shape()));
        Ok(x)
    }),
];

/// A layer with constant weights and no bias, if the right side is such weights.
fn fully_connected<'b>(kind: &str, x: Val<'b>, weights: Val<'b>, bias: Option<Val<'b>>) -> Option<Val<'b>> {
    let matrix =
        weights.constant().filter(|matrix| matrix.rank() == 2 && matrix.dtype() == DType::F32 && !matrix.is_empty())?;
    let columns = matrix.shape()[usize::from(kind != "FC")];
    let axis = x.rank().ok().filter(|&rank| rank > 1)? - 1;
    let bias = match bias {
        Some(bias) => bias.constant().is_some_and(|values| values.shape() == [columns]).then_some(bias)?,
        None => x.builder.constant(Tensor::zeros(DType::F32, &[columns]).ok()?),
    };
    Some(x.builder.emit(op(kind).with("axis", axis), &[x, weights, bias]))
}

pub(super) fn product<'b>(a: Val<'b>, b: Val<'b>) -> Result<Val<'b>> {
    // Integers wrap, so the low bits of a product of int64 are those of any other.
    let general = || match a.dtype() {
        dtype if dtype.is_float() || a.is_common() => a.matmul(b),
        dtype => a.cast(DType::I64).matmul(b.cast(DType::I64)).cast(dtype),
    };
    let result = fully_connected("FCTransposed", a, b, None).unwrap_or_else(general);
    let may_be_vectors = [a, b].iter().all(|side| !side.rank().is_ok_and(|rank| rank > 1));
    Ok(if may_be_vectors && a.rank()? == b.rank()? { result.reshape(&[]) } else { result })
}

/// Each matrix transposed. A vector stays as it is.
pub(super) fn transposed(x: Val<'_>) -> Val<'_> {
    match x.rank().unwrap_or(2) {
        rank @ 2.. => x.transpose(&Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2]))),
        _ => x,
    }
}

pub(super) fn gemm<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let a = if node.flag("transA") { transposed(node.input(0)?) } else { node.input(0)? };
    let b = node.input(1)?;
    let is_transposed = node.flag("transB");
    let [alpha, beta] = ["alpha", "beta"].map(|name| node.float(name).unwrap_or(1.0));
    let scaled = |x: Val<'b>, factor: f32| match x.dtype() {
        _ if factor == 1.0 => x,
        dtype if dtype.is_float() => x * x.like(factor),
        _ => x.cast(DType::F64) * x.cast(DType::F64).like(factor),
    };
    let bias = node.optional(2).filter(|_| beta != 0.0).map(|bias| scaled(bias, beta));
    let kind = if is_transposed { "FC" } else { "FCTransposed" };
    if let Some(layer) = (alpha == 1.0).then(|| fully_connected(kind, a, b, bias)).flatten() {
        return Ok(layer);
    }
    let result = scaled(product(a, if is_transposed { transposed(b) } else { b })?, alpha);
    let wide = |x: Val<'b>| if a.dtype().is_float() || [alpha, beta] == [1.0; 2] { x } else { x.cast(DType::F64) };
    Ok(bias.map_or(result, |bias| wide(result) + wide(bias)).cast(a.dtype()))
}
