//! Activations, normalisations, losses and other arithmetic.

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Result, data_type, ensure, fail};
use demitasse_tensor::{DType, Tensor};

use crate::fields::Fields;
use crate::layer::{Layer, call};

pub(super) fn unary(layer: &mut Layer<'_>, kind: &str) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    layer.finish(call(kind, &[&x]))
}

pub(super) fn relu(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let slope = settings.get("negative_slope", 0f32)?;
    layer.finish(if slope == 0.0 { call("Relu", &[&x]) } else { call("LeakyRelu", &[&x]).with("alpha", slope) })
}

pub(super) fn elu(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    layer.finish(call("Elu", &[&x]).with("alpha", settings.get("alpha", 1f32)?))
}

pub(super) fn prelu(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let slopes = layer.vector(0)?;
    ensure!(
        !settings.flag("channel_shared", false)? || slopes.len() == 1,
        "its slopes are {slopes}, but one is wanted"
    );
    let slopes = layer.weight("Slope", slopes);
    layer.finish(call("PRelu", &[&x, &slopes]))
}

pub(super) fn dropout(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let mut operator = call("Dropout", &[&x]).with("ratio", settings.get("dropout_ratio", 0.5f32)?);
    operator.output.push(layer.new_name("mask"));
    layer.finish(operator.with("is_test", layer.is_test))
}

/// `x + number`, for [`Layer::step`] or [`Layer::finish`].
fn shifted(layer: &mut Layer<'_>, x: &String, number: f32) -> OperatorDef {
    call("Add", &[x, &layer.weight("shift", Tensor::vector(&[number]))]).with("broadcast", true)
}

/// `(scale * x + shift) ^ power`.
pub(super) fn power(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let scaled = layer.step(call("Scale", &[&x]).with("scale", settings.get("scale", 1f32)?))?;
    let base = shifted(layer, &scaled, settings.get("shift", 0.0)?);
    let exponent = settings.get("power", 1f32)?;
    if exponent == 1.0 {
        return layer.finish(base);
    }
    let base = layer.step(base)?;
    layer.finish(call("Pow", &[&base]).with("exponent", exponent))
}

pub(super) fn eltwise(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let mut operands = layer.bottoms.clone();
    let factors: Vec<f32> = settings.all("coeff")?;
    ensure!(operands.len() > 1, "it has {} bottoms, but at least 2 are wanted", operands.len());
    ensure!(
        factors.is_empty() || factors.len() == operands.len(),
        "there are {} coeff for {} bottoms",
        factors.len(),
        operands.len()
    );
    match settings.choice("operation", &["PROD", "SUM", "MAX"])? {
        Some("MAX") => layer.finish(call("Max", &Vec::from_iter(&operands))),
        Some("PROD") => {
            let mut product = call("Mul", &[&operands[0], &operands[1]]);
            for operand in &operands[2..] {
                product = call("Mul", &[&layer.step(product)?, operand]);
            }
            layer.finish(product)
        }
        _ => {
            for (operand, &factor) in operands.iter_mut().zip(&factors).filter(|(_, factor)| **factor != 1.0) {
                *operand = layer.step(call("Scale", &[operand]).with("scale", factor))?;
            }
            layer.finish(call("Sum", &Vec::from_iter(&operands)))
        }
    }
}

/// The layer has only the statistics. A `Scale` layer after it has the gain and the bias.
pub(super) fn batch_norm(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let is_frozen = settings.flag("use_global_stats", layer.is_test)?;
    // The file holds weighted sums over the batches, and then the sum of their weights.
    let total = layer.vector(2)?.to_vec::<f32>()?.first().copied().unwrap_or(0.0);
    let factor = if total == 0.0 { 0.0 } else { total.recip() };
    let mut statistic = |position: usize| -> Result<Tensor> {
        let sums = layer.vector(position)?.to_vec::<f32>()?;
        Ok(Tensor::vector(&Vec::from_iter(sums.into_iter().map(|sum| sum * factor))))
    };
    let mean = statistic(0)?;
    let variance = statistic(1)?;
    let gain = layer.weight("scale", Tensor::vector(&vec![1f32; mean.len()]));
    let bias = layer.weight("bias", Tensor::vector(&vec![0f32; mean.len()]));
    let mean = layer.weight("mean", mean);
    let variance = layer.weight("var", variance);
    let mut operator = call("SpatialBN", &[&x, &gain, &bias, &mean, &variance]);
    if !is_frozen {
        operator.output = vec![mean, variance, layer.new_name("saved_mean"), layer.new_name("saved_var")];
        operator = operator.with("momentum", settings.get("moving_average_fraction", 0.999f32)?);
    }
    layer.finish(operator.with("epsilon", settings.get("eps", 1e-5f32)?).with("is_test", is_frozen))
}

/// The second bottom, or else the trained blob, with the axis of the first bottom from which it lines up.
fn second_operand(layer: &mut Layer<'_>, settings: &Fields, suffix: &str) -> Result<(String, usize)> {
    // A trained blob has its own shape, so the number of its axes says nothing more.
    settings.optional::<i32>("num_axes")?;
    let operand = match layer.bottoms.as_slice() {
        [_, second] => second.clone(),
        [_] => {
            let blob = layer.blob(0)?;
            layer.weight(suffix, blob)
        }
        bottoms => fail!("it has {} bottoms, but 1 or 2 are wanted", bottoms.len()),
    };
    Ok((operand, layer.axis(&layer.bottoms[0], settings.get("axis", 1)?)?))
}

fn along(kind: &str, x: &String, operand: &String, axis: usize) -> OperatorDef {
    call(kind, &[x, operand]).with("broadcast", true).with("axis", axis)
}

pub(super) fn bias(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (bias, axis) = second_operand(layer, settings, "b")?;
    layer.finish(along("Add", &layer.bottoms[0], &bias, axis))
}

pub(super) fn scale(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (scale, axis) = second_operand(layer, settings, "w")?;
    let product = along("Mul", &layer.bottoms[0], &scale, axis);
    if !settings.flag("bias_term", false)? {
        return layer.finish(product);
    }
    let bias = layer.blob(2 - layer.bottoms.len())?;
    let bias = layer.weight("b", bias);
    let product = layer.step(product)?;
    layer.finish(along("Add", &product, &bias, axis))
}

pub(super) fn lrn(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let size = settings.get("local_size", 5u32)? as usize;
    let alpha = settings.get("alpha", 1f32)?;
    let beta = settings.get("beta", 0.75f32)?;
    let bias = settings.get("k", 1f32)?;
    ensure!(size % 2 == 1, "local_size is {size}, but an odd number is wanted");
    if settings.choice("norm_region", &["ACROSS_CHANNELS", "WITHIN_CHANNEL"])? != Some("WITHIN_CHANNEL") {
        let mut operator = call("LRN", &[&x]).with("size", size).with("alpha", alpha).with("beta", beta);
        operator.output.push(layer.new_name("scale"));
        return layer.finish(operator.with("bias", bias));
    }
    // Within a channel, Caffe adds 1 whatever `k` is.
    let squares = layer.step(call("Sqr", &[&x]))?;
    let average = call("AveragePool", &[&squares]).with("kernel", size).with("pad", size / 2);
    let means = layer.step(average.with("count_include_pad", true))?;
    let scaled = layer.step(call("Scale", &[&means]).with("scale", alpha))?;
    let base = shifted(layer, &scaled, 1.0);
    let base = layer.step(base)?;
    let factors = layer.step(call("Pow", &[&base]).with("exponent", -beta))?;
    layer.finish(call("Mul", &[&x, &factors]))
}

/// Caffe's softmax is over one axis, and Caffe2's over all from one on.
pub(super) fn softmax(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let axis = layer.axis(&x, settings.get("axis", 1)?)?;
    let dims = layer.dims(&x)?;
    ensure!(axis < dims.len(), "there is no axis {axis} in {dims:?}");
    if dims[axis + 1..].iter().all(|&size| size == 1) {
        return layer.finish(call("Softmax", &[&x]).with("axis", axis));
    }
    let last = dims.len() - 1;
    let mut swap: Vec<_> = (0..dims.len()).collect();
    swap.swap(axis, last);
    let swapped = layer.step(call("Transpose", &[&x]).with("axes", &swap))?;
    let shares = layer.step(call("Softmax", &[&swapped]).with("axis", last))?;
    layer.finish(call("Transpose", &[&shares]).with("axes", swap))
}

/// A matrix of scores and a vector of integer labels, from the two bottoms of a loss.
fn scores_and_labels(layer: &mut Layer<'_>) -> Result<(String, String)> {
    layer.expect_blobs(2, 1)?;
    let [scores, labels] = [0, 1].map(|position| layer.bottoms[position].clone());
    if layer.dims(&scores)?.iter().skip(2).any(|&size| size != 1) {
        return Err(Error::unsupported("scores for each pixel are not supported"));
    }
    let to_int = data_type::to_caffe2(DType::I32).unwrap_or_default();
    let labels = layer.step(call("Cast", &[&labels]).with("to", to_int))?;
    Ok((layer.step(call("Flatten", &[&scores]))?, layer.step(call("FlattenToVec", &[&labels]))?))
}

pub(super) fn softmax_with_loss(layer: &mut Layer<'_>, _: &Fields) -> Result<()> {
    let (scores, labels) = scores_and_labels(layer)?;
    let shares = layer.step(call("Softmax", &[&scores]))?;
    let losses = layer.step(call("LabelCrossEntropy", &[&shares, &labels]))?;
    layer.finish(call("AveragedLoss", &[&losses]))
}

pub(super) fn accuracy(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (scores, labels) = scores_and_labels(layer)?;
    layer.finish(call("Accuracy", &[&scores, &labels]).with("top_k", settings.get("top_k", 1)?))
}
