//! The GELUs, and products and convolutions with what follows them. The compiler fuses those again where it pays.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Error, Result, ensure};

use crate::import::node::Node;
use crate::import::rules::activations::{gelu, swish};
use crate::import::rules::layers::{gemm, product, transposed};
use crate::import::rules::{Rules, windows};

pub(super) const RULES: Rules = &[
    ("Gelu BiasGelu", |node| Ok(gelu(with_bias(node.input(0)?, node.optional(1)), false))),
    ("FastGelu", |node| Ok(gelu(with_bias(node.input(0)?, node.optional(1)), true))),
    ("QuickGelu", |node| Ok(swish(node.input(0)?, node.float("alpha").unwrap_or(1.702)))),
    ("GemmFastGelu", |node| Ok(gelu(with_bias(product(node.input(0)?, node.input(1)?)?, node.optional(2)), true))),
    ("BiasSplitGelu", |node| {
        let x = node.input(0)? + node.input(1)?;
        let half = x.size(-1) / node.builder.integer(2);
        Ok(x.between(-1, half.like(0), half) * gelu(x.between(-1, half, x.size(-1)), false))
    }),
    ("FusedMatMul", |node| {
        let y = product(factor(node, 0, "A")?, factor(node, 1, "B")?)?;
        Ok(match node.float("alpha") {
            None | Some(1.0) => y,
            Some(alpha) => y * y.like(alpha),
        })
    }),
    ("FusedGemm", |node| {
        let names = ["activation_alpha", "activation_beta", "activation_gamma"];
        activation(node, gemm(node)?, &Vec::from_iter(names.into_iter().map_while(|name| node.float(name))))
    }),
    ("FusedConv", |node| {
        let y = with_bias(windows::conv(node)?, node.optional(3));
        activation(node, y, &node.floats("activation_params").unwrap_or_default())
    }),
];

pub(super) fn with_bias<'b>(x: Val<'b>, bias: Option<Val<'b>>) -> Val<'b> {
    bias.map_or(x, |bias| x + bias)
}

/// A side of a `FusedMatMul`. With `transBatch`, its first axis moves behind the batch's.
fn factor<'b>(node: &Node<'b>, input: usize, side: &str) -> Result<Val<'b>> {
    let mut x = node.input(input)?;
    let rank = x.rank()?;
    if node.flag(&format!("transBatch{side}")) {
        ensure!(rank >= 3, "transBatch{side} needs at least 3 dimensions, but there are {rank}");
        x = x.transpose(&Vec::from_iter((1..rank - 1).chain([0, rank - 1])));
    }
    Ok(if node.flag(&format!("trans{side}")) { transposed(x) } else { x })
}

/// Applies the activation that the node names.
fn activation<'b>(node: &Node<'b>, x: Val<'b>, parameters: &[f32]) -> Result<Val<'b>> {
    let kind = node.text("activation").unwrap_or_default();
    Ok(match (kind.as_str(), parameters) {
        ("", _) => x,
        ("Relu" | "Sigmoid" | "Softplus" | "Softsign" | "Tanh", _) => x.apply(&kind),
        ("Elu" | "LeakyRelu" | "ThresholdedRelu", &[alpha, ..]) => x.through(op(&kind).with("alpha", alpha)),
        ("HardSigmoid", &[alpha, beta, ..]) => x.through(op(&kind).with("alpha", alpha).with("beta", beta)),
        ("HardSwish", _) => x * x.through(op("HardSigmoid").with("alpha", 1f32 / 6.0)),
        ("Clip", &[low, high, ..]) => x.through(op(&kind).with("min", low).with("max", high)),
        _ => return Err(Error::unsupported(format!("the activation {kind:?} with {parameters:?} cannot be imported"))),
    })
}
