//! Layer norms, with the residual sum or the embeddings before them, and the fixed scalings of early image models.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::Result;
use demitasse_tensor::{DType, Tensor};

use super::fused::with_bias;
use crate::import::node::Node;
use crate::import::rules::Rules;
use crate::import::rules::norms::{inverse_root_mean_square, layer_norm, statistics};

/// The default of the nodes that were made for BERT.
const BERT_EPSILON: f32 = 1e-12;

pub(super) const RULES: Rules = &[
    ("SimplifiedLayerNormalization", |node| {
        let stash = node.dtype("stash_type")?.unwrap_or(DType::F32);
        let x = node.input(0)?;
        let axis = node.int("axis").unwrap_or(-1);
        let epsilon = node.float("epsilon").unwrap_or(1e-5);
        if node.has_output(1) {
            node.set(1, inverse_root_mean_square(x, axis, epsilon)?);
            node.set_type(1, stash);
        }
        node.set_type(0, node.declared_type(1)?);
        Ok(rms_norm(x, node.input(1)?, axis, epsilon))
    }),
    ("SkipLayerNormalization", |node| {
        let sum = residual_sum(node, 4)?;
        let epsilon = node.float("epsilon").unwrap_or(BERT_EPSILON);
        if node.has_output(1) || node.has_output(2) {
            for (output, value) in (1..).zip(statistics(sum, -1, epsilon)?) {
                node.set(output, value);
                node.set_type(output, DType::F32);
            }
        }
        layer_norm(sum, node.input(2)?, node.optional(3), -1, epsilon)
    }),
    ("SkipSimplifiedLayerNormalization", |node| {
        let sum = residual_sum(node, 3)?;
        let epsilon = node.float("epsilon").unwrap_or(BERT_EPSILON);
        if node.has_output(1) || node.has_output(2) {
            let inverse = inverse_root_mean_square(sum, -1, epsilon)?;
            // Nothing is subtracted, so the mean counts as zero.
            for (output, value) in [(1, sum.like(0).combine("onnx::Expand", inverse.shape())), (2, inverse)] {
                node.set(output, value);
                node.set_type(output, DType::F32);
            }
        }
        Ok(rms_norm(sum, node.input(2)?, -1, epsilon))
    }),
    ("EmbedLayerNormalization", embed),
    ("Affine", |node| {
        let x = node.input(0)?;
        Ok(x * x.like(node.float("alpha").unwrap_or(1.0)) + x.like(node.float("beta").unwrap_or(0.0)))
    }),
    ("ImageScaler", |node| {
        let x = node.input(0)?;
        let by_channel = |values: Vec<f32>| node.builder.constant(Tensor::vector(&values)).unsqueeze(&[1, 2]);
        let bias = node.floats("bias").map(|values| by_channel(values).cast(x.dtype()));
        Ok(with_bias(x * x.like(node.float("scale").unwrap_or(1.0)), bias))
    }),
];

fn rms_norm<'b>(x: Val<'b>, scale: Val<'b>, axis: i64, epsilon: f32) -> Val<'b> {
    x.builder.emit(op("onnx::RMSNormalization").with("axis", axis).with("epsilon", epsilon), &[x, scale])
}

/// The sum of the input, its bias and the skip connection. It is also the fourth output.
fn residual_sum<'b>(node: &Node<'b>, bias: usize) -> Result<Val<'b>> {
    // The bias goes first, so that it can join the layer that writes the input.
    let sum = with_bias(node.input(0)?, node.optional(bias)) + node.input(1)?;
    node.set(3, sum);
    Ok(sum)
}

fn embed<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    // It only tells shape inference whether the second output is there.
    node.ignore(&["mask_index_type"]);
    let words = node.input(0)?;
    let positions = node.optional(8).unwrap_or_else(|| words.size(1).count_up());
    let mut sum = node.input(2)?.gather(0, words) + node.input(3)?.gather(0, positions);
    if let Some(segments) = node.optional(1) {
        sum = sum + node.input(4)?.gather(0, segments);
    }
    let lengths = match node.optional(7) {
        Some(mask) => mask.equals(mask.like(1)).cast(DType::I32).reduce("Sum", &[1]).reshape(&[-1]),
        None => words.like(0).combine("onnx::Expand", words.size(0).reshape(&[1])),
    };
    node.set(1, lengths);
    node.set(2, sum);
    let sum_type = node.declared_type(2)?;
    node.set_type(0, sum_type);
    node.set_type(2, sum_type);
    layer_norm(sum, node.input(5)?, node.optional(6), -1, node.float("epsilon").unwrap_or(BERT_EPSILON))
}
