//! Normalisations. Caffe2's operators have them for float32, and float64 goes by the formula.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Result, ensure, fail};
use demitasse_tensor::{DType, Dim};

use super::arithmetic::power;
use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("BatchNormalization", batch_norm),
    ("InstanceNormalization", |node| {
        let x = node.input(0)?;
        if !x.is(DType::F64) {
            return Ok(node.builder.emit(node.passing("InstanceNorm", &["epsilon"]), &node.inputs()?));
        }
        let normal = standardized(x, &Vec::from_iter(2..x.rank()?), epsilon(node));
        Ok(normal * by_channel(node.input(1)?, x)? + by_channel(node.input(2)?, x)?)
    }),
    ("GroupNormalization", group_norm),
    ("LayerNormalization", |node| {
        let x = node.input(0)?;
        let axis = node.int("axis").unwrap_or(-1);
        let epsilon = epsilon(node);
        let stash = node.dtype("stash_type")?.unwrap_or(DType::F32);
        if node.output_count > 1 {
            for (output, value) in (1..).zip(statistics(x, axis, epsilon)?) {
                node.set(output, value);
                node.set_type(output, stash);
            }
        }
        layer_norm(x, node.input(1)?, node.optional(2), axis, epsilon)
    }),
    ("RMSNormalization", |node| {
        node.ignore(&["stash_type"]);
        node.set_type(0, node.declared_type(1)?);
        let x = node.input(0)?;
        let norm = node.passing("onnx::RMSNormalization", &["axis", "epsilon"]);
        Ok(node.builder.emit(norm, &[x, node.input(1)?.cast(x.dtype())]))
    }),
    ("MeanVarianceNormalization", |node| {
        let x = node.input(0)?;
        let axes = node.ints("axes").unwrap_or(vec![0, 2, 3]);
        let (_, centered, variance) = moments(x, &axes);
        Ok(centered / (variance.math("Sqrt") + x.like(node.float("epsilon").unwrap_or(1e-9))))
    }),
    ("LRN", local_response_norm),
];

fn epsilon(node: &Node<'_>) -> f32 {
    node.float("epsilon").unwrap_or(1e-5)
}

/// The mean, the distances from it, and the variance.
fn moments<'b>(x: Val<'b>, axes: &[i64]) -> (Val<'b>, Val<'b>, Val<'b>) {
    let mean = x.reduce("Mean", axes);
    let centered = x - mean;
    (mean, centered, (centered * centered).reduce("Mean", axes))
}

fn inverse_root(x: Val<'_>, epsilon: f32) -> Val<'_> {
    x.like(1) / (x + x.like(epsilon)).math("Sqrt")
}

/// `x` with a mean of zero and a variance of one along these axes.
fn standardized<'b>(x: Val<'b>, axes: &[i64], epsilon: f32) -> Val<'b> {
    let (_, centered, variance) = moments(x, axes);
    centered * inverse_root(variance, epsilon)
}

/// A vector with the type of `x`, and a shape that broadcasts along its channels.
fn by_channel<'b>(vector: Val<'b>, x: Val<'b>) -> Result<Val<'b>> {
    Ok(vector.cast(x.dtype()).unsqueeze(&Vec::from_iter(1..x.rank()? - 1)))
}

fn axes_from(x: Val<'_>, axis: i64) -> Result<Vec<i64>> {
    Ok((x.axis(axis)?..x.rank()?).collect())
}

/// The mean and the inverse standard deviation of each row. The dimensions from `axis` on make a row.
pub(super) fn statistics(x: Val<'_>, axis: i64, epsilon: f32) -> Result<[Val<'_>; 2]> {
    let (mean, _, variance) = moments(x, &axes_from(x, axis)?);
    Ok([mean, inverse_root(variance, epsilon)])
}

/// The factor by which an RMS norm scales each row.
pub(super) fn inverse_root_mean_square(x: Val<'_>, axis: i64, epsilon: f32) -> Result<Val<'_>> {
    Ok(inverse_root((x * x).reduce("Mean", &axes_from(x, axis)?), epsilon))
}

pub(super) fn layer_norm<'b>(
    x: Val<'b>,
    scale: Val<'b>,
    bias: Option<Val<'b>>,
    axis: i64,
    epsilon: f32,
) -> Result<Val<'b>> {
    let axes = axes_from(x, axis)?;
    let bias = bias.unwrap_or_else(|| scale.like(0).combine("onnx::Expand", scale.shape()));
    let row = x.fact().dims.map(|dims| dims[axes[0] as usize..].to_vec()).unwrap_or_default();
    // A size of one would be broadcast, unless the row has that size too.
    let is_whole_row = |values: Val<'b>| {
        let fits = |(size, own): (&Dim, &Dim)| size.known().is_some_and(|number| number > 1 || size == own);
        values.fact().dims.is_some_and(|dims| dims.len() == row.len() && dims.iter().zip(&row).all(fits))
    };
    if x.is(DType::F32) && is_whole_row(scale) && is_whole_row(bias) {
        let norm = op("LayerNorm").with("axis", axes[0]).with("epsilon", epsilon).with("elementwise_affine", true);
        return Ok(x.builder.emit_all(norm, &[x, scale, bias], 3)[0]);
    }
    Ok(standardized(x, &axes, epsilon) * scale + bias)
}

fn group_norm<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    node.ignore(&["stash_type"]);
    let x = node.input(0)?;
    let groups = node.int("num_groups").unwrap_or(0);
    // Before operator set 21, there is one scale and one bias for each group.
    let owners = || x.size(1).count_up() / (x.size(1) / node.builder.integer(groups));
    let [scale, bias] =
        [node.input(1)?, node.input(2)?].map(|v| if node.opset < 21 { v.gather(0, owners()) } else { v });
    if !x.is(DType::F64) {
        return Ok(node.builder.emit(node.passing("GroupNorm", &["epsilon"]).with("group", groups), &[x, scale, bias]));
    }
    let normal = standardized(x.reshape(&[0, groups, -1]), &[2], epsilon(node)).reshape_to(&[x.shape()]);
    Ok(normal * by_channel(scale, x)? + by_channel(bias, x)?)
}

fn batch_norm<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let inputs = Vec::from_iter(node.inputs()?.into_iter().map(|input| input.cast(x.dtype())));
    let &[_, scale, bias, old_mean, old_variance] = &inputs[..] else {
        fail!("it has {} inputs, but 5 are wanted", inputs.len())
    };
    let epsilon = epsilon(node);
    let momentum = node.float("momentum").unwrap_or(0.9);
    // Before operator set 9, there may be a value for each position too.
    let is_spatial = node.int("spatial") != Some(0);
    let spread = |values: Val<'b>| if is_spatial { by_channel(values, x) } else { Ok(values) };
    let normalize = |centered: Val<'b>, variance: Val<'b>| -> Result<Val<'b>> {
        Ok(centered * inverse_root(variance, epsilon) * spread(scale)? + spread(bias)?)
    };
    if !node.flag("training_mode") {
        ensure!(node.output_count == 1, "it has the outputs of training, but no training_mode");
        if x.is(DType::F64) || !is_spatial {
            return normalize(x - spread(old_mean)?, spread(old_variance)?);
        }
        return Ok(node.builder.emit(op("SpatialBN").with("is_test", true).with("epsilon", epsilon), &inputs));
    }
    let (mean, centered, variance) = moments(x, &Vec::from_iter((0..x.rank()?).filter(|&axis| axis != 1)));
    for (output, old, new) in [(1, old_mean, mean), (2, old_variance, variance)] {
        node.set(output, old * x.like(momentum) + new.reshape(&[-1]) * x.like(1.0 - momentum));
        node.set_type(output, node.declared_type(2 + output)?);
    }
    normalize(centered, variance)
}

fn local_response_norm<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let builder = node.builder;
    let size = node.int("size").unwrap_or(0);
    ensure!((1..1 << 20).contains(&size), "its size is {size}, but a positive one is wanted");
    let alpha = node.float("alpha").unwrap_or(1e-4);
    let beta = node.float("beta").unwrap_or(0.75);
    let bias = node.float("bias").unwrap_or(1.0);
    let rank = x.rank()?;
    if x.is(DType::F32) && rank == 4 && size % 2 == 1 {
        return Ok(x.through(op("LRN").with("size", size).with("alpha", alpha).with("beta", beta).with("bias", bias)));
    }
    let mut pads = vec![0; 2 * rank as usize];
    pads[x.axis(1)? as usize] = (size - 1) / 2;
    pads[rank as usize + 1] = size / 2;
    let neighbours = builder.integer(size).count_up().unsqueeze(&[1]) + x.size(1).count_up();
    let squares = (x * x).pad(builder.integers(&pads), 0.0).gather(1, neighbours);
    let mean = squares.reduce("Mean", &[1]).reshape_to(&[x.shape()]);
    Ok(x / power(mean * x.like(alpha) + x.like(bias), x.like(beta)))
}
