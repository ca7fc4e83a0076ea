//! Nodes that draw random numbers. They draw float32, and convert it.

use demitasse_ops::compose::Val;
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Result};
use demitasse_tensor::{DType, Tensor};

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("RandomUniform RandomUniformLike", |node| fill(node, "onnx::RandomUniformLike", &["low", "high"])),
    ("RandomNormal RandomNormalLike", |node| fill(node, "onnx::RandomNormalLike", &["mean", "scale"])),
    ("Bernoulli", |node| {
        let chances = node.input(0)?;
        let draws = draw(node, node.passing("onnx::RandomUniformLike", &[]), chances);
        Ok(draws.less(chances.cast(DType::F32)).cast(node.dtype("dtype")?.unwrap_or(chances.dtype())))
    }),
    ("Multinomial", |node| {
        let logits = node.input(0)?.cast(DType::F32);
        let classes = draw(node, node.passing("onnx::Multinomial", &["sample_size"]), logits);
        Ok(classes.cast(node.dtype("dtype")?.unwrap_or(DType::I32)))
    }),
];

/// Adds a random operator with the node's seed, if it has one.
fn draw<'b>(node: &Node<'b>, mut operator: OperatorDef, input: Val<'b>) -> Val<'b> {
    if let Some(seed) = node.float("seed") {
        operator = operator.with("seed", seed);
        operator.device_option.get_or_insert_default().random_seed = Some(seed.to_bits());
    }
    node.builder.emit(operator, &[input])
}

fn fill<'b>(node: &Node<'b>, kind: &str, parameters: &[&str]) -> Result<Val<'b>> {
    let like = if node.kind.ends_with("Like") {
        node.input(0)?
    } else {
        let shape = node.ints("shape").ok_or_else(|| Error::new("it has no shape"))?;
        node.builder.constant(Tensor::scalar(0f32)).combine("onnx::Expand", node.builder.integers(&shape))
    };
    let dtype = node.dtype("dtype")?.unwrap_or_else(|| like.dtype());
    Ok(draw(node, node.passing(kind, parameters), like).cast(dtype))
}
