//! Matrix products and normalisations.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::{DType, Tensor};

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("MatMul", |node| product(node.input(0)?, node.input(1)?)),
    ("Gemm", gemm),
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
    ("BatchNormalization", batch_norm),
    ("InstanceNormalization", |node| {
        Ok(node.builder.emit(node.passing("InstanceNorm", &["epsilon"]), &node.inputs()?))
    }),
    ("GroupNormalization", |node| {
        node.ignore(&["stash_type"]);
        let x = node.input(0)?;
        let groups = node.int("num_groups").unwrap_or(0);
        // Before operator set 21, there is one scale and one bias for each group.
        let owners = || x.size(1).count_up() / (x.size(1) / node.builder.integer(groups));
        let [scale, bias] =
            [node.input(1)?, node.input(2)?].map(|v| if node.opset < 21 { v.gather(0, owners()) } else { v });
        Ok(node.builder.emit(node.passing("GroupNorm", &["epsilon"]).with("group", groups), &[x, scale, bias]))
    }),
    ("LayerNormalization", layer_norm),
    ("RMSNormalization", |node| {
        node.ignore(&["stash_type"]);
        let norm = node.passing("onnx::RMSNormalization", &["axis", "epsilon"]);
        Ok(node.builder.emit(norm, &[node.input(0)?, node.input(1)?]))
    }),
    ("MeanVarianceNormalization", |node| {
        let x = node.input(0)?;
        let axes = node.ints("axes").unwrap_or(vec![0, 2, 3]);
        let (_, centered, variance) = moments(x, &axes);
        Ok(centered / (variance.math("Sqrt") + x.like(node.float("epsilon").unwrap_or(1e-9))))
    }),
    ("LRN", |node| {
        let numbers = [("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)];
        let with =
            |norm: demitasse_proto::OperatorDef, (name, usual)| norm.with(name, node.float(name).unwrap_or(usual));
        Ok(node.input(0)?.through(numbers.into_iter().fold(node.passing("LRN", &["size"]), with)))
    }),
];

/// The mean, the distances from it, and the variance.
fn moments<'b>(x: Val<'b>, axes: &[i64]) -> (Val<'b>, Val<'b>, Val<'b>) {
    let mean = x.reduce("Mean", axes);
    let centered = x - mean;
    (mean, centered, (centered * centered).reduce("Mean", axes))
}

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

fn product<'b>(a: Val<'b>, b: Val<'b>) -> Result<Val<'b>> {
    ensure!(a.dtype().is_float() || a.rank()?.min(b.rank()?) > 1, "a product of integers needs matrices, not vectors");
    let general = || match a.dtype() {
        dtype if dtype.is_float() => a.matmul(b),
        _ => (a.unsqueeze(&[-1]) * b.unsqueeze(&[-3]))
            .reduce("Sum", &[-2])
            .combine("onnx::Squeeze", a.builder.integers(&[-2])),
    };
    let result = fully_connected("FCTransposed", a, b, None).unwrap_or_else(general);
    Ok(if [a, b].iter().all(|side| side.rank().is_ok_and(|rank| rank == 1)) { result.reshape(&[]) } else { result })
}

fn gemm<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let transposed = |x: Val<'b>, transposes: bool| match x.rank().unwrap_or(2) {
        rank @ 2.. if transposes => x.transpose(&Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2]))),
        _ => x,
    };
    let a = transposed(node.input(0)?, node.flag("transA"));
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
    let result = scaled(product(a, transposed(b, is_transposed))?, alpha);
    let wide = |x: Val<'b>| if a.dtype().is_float() || [alpha, beta] == [1.0; 2] { x } else { x.cast(DType::F64) };
    Ok(bias.map_or(result, |bias| wide(result) + wide(bias)).cast(a.dtype()))
}

fn batch_norm<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let inputs = node.inputs()?;
    let epsilon = node.float("epsilon").unwrap_or(1e-5);
    let x = inputs[0];
    let momentum = node.float("momentum").unwrap_or(0.9);
    ensure!(
        inputs.len() == 5 && node.int("spatial") != Some(0),
        "five inputs, with one value for each channel, are wanted"
    );
    if !node.flag("training_mode") {
        ensure!(node.output_count == 1, "it has the outputs of training, but no training_mode");
        return Ok(node.builder.emit(op("SpatialBN").with("is_test", true).with("epsilon", epsilon), &inputs));
    }
    let (mean, centered, variance) = moments(x, &Vec::from_iter((0..x.rank()?).filter(|&axis| axis != 1)));
    for (output, new) in [(1, mean), (2, variance)] {
        node.set(output, inputs[2 + output] * x.like(momentum) + new.reshape(&[-1]) * x.like(1.0 - momentum));
    }
    let [scale, bias] = [inputs[1], inputs[2]].map(|vector| vector.reshape_to(&[mean.shape()]));
    Ok(centered / (variance + x.like(epsilon)).math("Sqrt") * scale + bias)
}

/// The axes that a layer's normalisation covers, and its epsilon.
fn trailing_axes(node: &Node<'_>) -> Result<(Vec<i64>, f32)> {
    node.ignore(&["stash_type"]);
    let x = node.input(0)?;
    Ok(((x.axis(node.int("axis").unwrap_or(-1))?..x.rank()?).collect(), node.float("epsilon").unwrap_or(1e-5)))
}

fn layer_norm<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let scale = node.input(1)?;
    let (axes, epsilon) = trailing_axes(node)?;
    let bias = node.optional(2).unwrap_or_else(|| scale.like(0).combine("onnx::Expand", scale.shape()));
    let is_whole_row = |vector: Val<'b>| {
        vector.rank().ok() == Some(1) && vector.declared_size(0).is_some_and(|size| size > 1) && axes.len() == 1
    };
    if x.is(DType::F32) && node.output_count == 1 && is_whole_row(scale) && is_whole_row(bias) {
        let norm = op("LayerNorm").with("axis", axes[0]).with("epsilon", epsilon).with("elementwise_affine", true);
        return Ok(node.builder.emit_all(norm, &[x, scale, bias], 3)[0]);
    }
    let (mean, centered, variance) = moments(x, &axes);
    let inverse = x.like(1) / (variance + x.like(epsilon)).math("Sqrt");
    Ok(node.set_all(&[centered * inverse * scale + bias, mean, inverse]))
}
