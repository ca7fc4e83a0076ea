//! The losses of a classifier.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Result, fail};
use demitasse_tensor::DType;

use super::reductions::log_softmax;
use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("NegativeLogLikelihoodLoss", |node| likelihood_loss(node, node.input(0)?)),
    ("SoftmaxCrossEntropyLoss", |node| {
        let logarithms = log_softmax(node.input(0)?, 1);
        node.set(1, logarithms);
        likelihood_loss(node, logarithms)
    }),
];

/// The loss for the logarithms of the probabilities, with the classes on axis 1.
fn likelihood_loss<'b>(node: &Node<'b>, logarithms: Val<'b>) -> Result<Val<'b>> {
    let builder = node.builder;
    let targets = node.input(1)?.cast(DType::I64);
    let is_ignored = node.int("ignore_index").map(|index| targets.equals(builder.integer(index)));
    let unless_ignored = |values: Val<'b>| is_ignored.map_or(values, |ignored| ignored.select(values.like(0), values));

    let classes = unless_ignored(targets);
    let picked = builder.emit(op("onnx::GatherElements").with("axis", 1), &[logarithms, classes.unsqueeze(&[1])]);
    let weights = match node.optional(2) {
        Some(weights) => weights.gather(0, classes),
        None => logarithms.like(1).combine("onnx::Expand", classes.shape()),
    };
    let losses = unless_ignored(-picked.combine("onnx::Squeeze", builder.integers(&[1])) * weights);

    let total = |values: Val<'b>| values.reshape(&[-1]).reduce("Sum", &[0]).reshape(&[]);
    Ok(match node.text("reduction").as_deref().unwrap_or("mean") {
        "none" => losses,
        "sum" => total(losses),
        "mean" => total(losses) / total(unless_ignored(weights)),
        other => fail!("the reduction is {other:?}, but none, sum or mean is wanted"),
    })
}
