//! Activations. Caffe2's operators have them for float32, and float64 goes by the formula.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Result, ensure, fail};
use demitasse_tensor::DType;

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("Relu", |node| node.input(0).map(|x| if x.is(DType::F32) { x.apply("Relu") } else { x.max(x.like(0)) })),
    ("Sigmoid", |node| node.input(0).map(sigmoid)),
    ("Softplus", |node| {
        let x = node.input(0)?;
        Ok(if x.is(DType::F64) {
            x.max(x.like(0)) + (-x.abs()).math("Exp").apply("onnx::Log1p")
        } else {
            x.apply("Softplus")
        })
    }),
    ("Softsign", |node| {
        node.input(0).map(|x| if x.is(DType::F64) { x / (x.abs() + x.like(1)) } else { x.apply("Softsign") })
    }),
    ("Mish", |node| Ok(node.input(0)?.apply("Mish"))),
    ("Elu", |node| with_alpha(node, 1.0, elu)),
    ("LeakyRelu", |node| with_alpha(node, 0.01, leaky)),
    ("ThresholdedRelu", |node| with_alpha(node, 1.0, |x, alpha| alpha.less(x).select(x, x.like(0)))),
    ("HardSigmoid", |node| {
        let alpha = node.float("alpha").unwrap_or(0.2);
        Ok(hard_sigmoid(node.input(0)?, alpha.into(), node.float("beta").unwrap_or(0.5)))
    }),
    ("HardSwish", |node| node.input(0).map(|x| x * hard_sigmoid(x, 1.0 / 6.0, 0.5))),
    ("Selu", |node| {
        let x = node.input(0)?;
        let alpha = node.float("alpha").unwrap_or(1.6732632);
        let scale = node.float("gamma").unwrap_or(1.050701);
        Ok(if x.is(DType::F64) {
            elu(x, x.like(alpha)) * x.like(scale)
        } else {
            x.through(op("Selu").with("alpha", alpha).with("scale", scale))
        })
    }),
    ("Celu", |node| {
        let x = node.input(0)?;
        let alpha = x.like(node.float("alpha").unwrap_or(1.0));
        Ok(x.less(x.like(0)).select(alpha * (x / alpha).apply("onnx::Expm1"), x))
    }),
    ("Gelu", |node| Ok(gelu(node.input(0)?, is_approximate(node)?))),
    ("GeGLU", |node| gated(gelu(node.input(0)?, is_approximate(node)?), node.input(1)?)),
    ("Swish", |node| Ok(swish(node.input(0)?, node.float("alpha").unwrap_or(1.0)))),
    ("SwiGLU", |node| gated(swish(node.input(0)?, node.float("alpha").unwrap_or(1.0)), node.input(1)?)),
    ("Shrink", |node| {
        let given = node.input(0)?;
        // The bound and the bias need not be whole, or within the range of an integer type.
        let x = if given.dtype().is_float() { given } else { given.cast(DType::F64) };
        let bias = x.like(node.float("bias").unwrap_or(0.0));
        let bound = x.like(node.float("lambd").unwrap_or(0.5));
        Ok(x.less(-bound).select(x + bias, bound.less(x).select(x - bias, x.like(0))).cast(given.dtype()))
    }),
    ("PRelu", |node| {
        let x = node.input(0)?;
        let slope = node.input(1)?;
        let rank = x.rank()?;
        let by_channel = slope
            .constant()
            .is_some_and(|values| rank > 2 && slope.rank().ok() == Some(rank - 1) && values.len() == values.shape()[0]);
        Ok(if (by_channel && x.is(DType::F32)) || node.opset < 7 {
            x.combine("PRelu", slope.reshape(&[-1]))
        } else {
            leaky(x, slope)
        })
    }),
];

/// Caffe2's operator of the node's name, or `formula` of the input and `alpha` for float64.
fn with_alpha<'b>(node: &Node<'b>, usual: f32, formula: fn(Val<'b>, Val<'b>) -> Val<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let alpha = node.float("alpha").unwrap_or(usual);
    Ok(if x.is(DType::F64) { formula(x, x.like(alpha)) } else { x.through(op(&node.kind).with("alpha", alpha)) })
}

fn elu<'b>(x: Val<'b>, alpha: Val<'b>) -> Val<'b> {
    x.less(x.like(0)).select(alpha * x.apply("onnx::Expm1"), x)
}

fn leaky<'b>(x: Val<'b>, slope: Val<'b>) -> Val<'b> {
    x.less(x.like(0)).select(x * slope, x)
}

fn sigmoid(x: Val<'_>) -> Val<'_> {
    if x.is(DType::F64) { x.like(1) / (x.like(1) + (-x).math("Exp")) } else { x.apply("Sigmoid") }
}

fn hard_sigmoid(x: Val<'_>, alpha: f64, beta: f32) -> Val<'_> {
    if x.is(DType::F64) {
        return (x * x.like(alpha) + x.like(beta)).max(x.like(0)).min(x.like(1));
    }
    x.through(op("HardSigmoid").with("alpha", alpha as f32).with("beta", beta))
}

/// `x * sigmoid(alpha * x)`.
pub(super) fn swish(x: Val<'_>, alpha: f32) -> Val<'_> {
    if alpha == 1.0 && !x.is(DType::F64) { x.apply("Swish") } else { x * sigmoid(x * x.like(alpha)) }
}

fn is_approximate(node: &Node<'_>) -> Result<bool> {
    match node.text("approximate").as_deref() {
        None | Some("none") => Ok(false),
        Some("tanh") => Ok(true),
        Some(other) => fail!("approximate is {other:?}, but none or tanh is wanted"),
    }
}

pub(super) fn gelu(x: Val<'_>, is_approximate: bool) -> Val<'_> {
    if !x.is(DType::F64) {
        return x.through(op("Gelu").with("fast_gelu", is_approximate));
    }
    let sign = if is_approximate {
        ((x + x * x * x * x.like(0.044715)) * x.like(FRAC_2_PI.sqrt())).math("Tanh")
    } else {
        (x / x.like(SQRT_2)).math("Erf")
    };
    (sign + x.like(1)) * x / x.like(2)
}

/// The product of a gate and its values, which must have one shape.
fn gated<'b>(gate: Val<'b>, values: Val<'b>) -> Result<Val<'b>> {
    if let (Some(a), Some(b)) = (gate.fact().dims, values.fact().dims) {
        let fits = a.len() == b.len() && a.iter().zip(&b).all(|(a, &b)| a.may_equal(b));
        ensure!(fits, "the gate is {a:?} and the values are {b:?}, but one shape is wanted");
    }
    Ok(gate * values)
}
