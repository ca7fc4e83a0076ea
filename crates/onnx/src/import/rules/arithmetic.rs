//! Element-wise nodes, and conversions between types.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Error, Result, data_type, fail};
use demitasse_tensor::DType;

use super::reductions::in_floats;
use super::{Node, Rules};

fn pair<'b>(node: &Node<'b>) -> Result<(Val<'b>, Val<'b>)> {
    Ok((node.input(0)?, node.input(1)?))
}

fn fold<'b>(node: &Node<'b>, step: fn(Val<'b>, Val<'b>) -> Val<'b>) -> Result<Val<'b>> {
    Ok(node.inputs()?.into_iter().skip(1).fold(node.input(0)?, step))
}

pub(super) const RULES: Rules = &[
    ("Add Sum", |node| fold(node, |a, b| a + b)),
    ("Mul", |node| fold(node, |a, b| a * b)),
    ("Sub", |node| pair(node).map(|(a, b)| a - b)),
    ("Div", |node| pair(node).map(|(a, b)| a / b)),
    ("Max", |node| fold(node, Val::max)),
    ("Min", |node| fold(node, Val::min)),
    ("Mean", |node| Ok(fold(node, |a, b| a + b)? / node.input(0)?.like(node.inputs()?.len() as f64))),
    ("Pow", |node| pair(node).map(|(base, exponent)| power(base, exponent))),
    ("Mod", |node| pair(node).map(|(a, b)| a.combine(if node.flag("fmod") { "onnx::Fmod" } else { "onnx::Mod" }, b))),
    ("BitShift", |node| match (node.text("direction").as_deref(), pair(node)?) {
        (Some("LEFT"), (a, b)) => Ok(a.combine("onnx::ShiftLeft", b)),
        (Some("RIGHT"), (a, b)) => Ok(a.combine("onnx::ShiftRight", b)),
        (other, _) => fail!("the direction is {other:?}, but LEFT or RIGHT is wanted"),
    }),
    ("Equal", |node| pair(node).map(|(a, b)| a.equals(b))),
    ("Less", |node| pair(node).map(|(a, b)| a.less(b))),
    ("Greater", |node| pair(node).map(|(a, b)| b.less(a))),
    ("LessOrEqual", |node| pair(node).map(|(a, b)| a.binary("LE", "LessOrEqual", b))),
    ("GreaterOrEqual", |node| pair(node).map(|(a, b)| a.binary("GE", "GreaterOrEqual", b))),
    ("And Or Xor", |node| pair(node).map(|(a, b)| a.combine(&node.kind, b))),
    ("BitwiseAnd BitwiseOr BitwiseXor", |node| {
        pair(node).map(|(a, b)| a.cast(DType::I64).combine(&node.kind, b.cast(DType::I64)).cast(a.dtype()))
    }),
    ("BitwiseNot", |node| node.input(0).map(|x| x.like(-1) - x)),
    ("Not IsNaN", |node| Ok(node.input(0)?.apply(&node.kind))),
    ("Acos Asin Atan Ceil Cos Cosh Exp Floor Log Sin Sinh Sqrt Tan Tanh", |node| Ok(node.input(0)?.math(&node.kind))),
    ("Acosh Asinh Atanh Expm1 Log1p Round", |node| Ok(node.input(0)?.apply(&format!("onnx::{}", node.kind)))),
    ("Erf", |node| Ok(in_floats(node.input(0)?, |x| x.math("Erf")))),
    ("Abs", |node| Ok(node.input(0)?.abs())),
    ("Neg", |node| Ok(-node.input(0)?)),
    ("Reciprocal", |node| node.input(0).map(|x| x.like(1) / x)),
    ("Sign", |node| {
        node.input(0).map(|x| x.like(0).less(x).select(x.like(1), x.less(x.like(0)).select(x.like(-1), x)))
    }),
    ("IsInf", |node| {
        let x = node.input(0)?;
        let [above, below] = [("detect_positive", f64::INFINITY), ("detect_negative", f64::NEG_INFINITY)]
            .map(|(name, infinity)| x.equals(x.like(if node.int(name) == Some(0) { f64::NAN } else { infinity })));
        Ok(above.combine("Or", below))
    }),
    ("Clip", clip),
];

pub(super) const CONVERSIONS: Rules = &[
    ("Cast CastLike", |node| {
        // These are for 8-bit floats.
        node.ignore(&["saturate", "round_mode"]);
        let dtype = node.dtype("to")?.map_or_else(|| node.input(1).map(Val::dtype), Ok)?;
        if dtype == DType::String || node.input(0)?.is(DType::String) {
            return Err(Error::unsupported("casts to and from strings cannot be imported"));
        }
        Ok(node.input(0)?.cast(dtype))
    }),
    ("BitCast", |node| {
        let Some(dtype) = node.dtype("to")? else { fail!("it has no attribute \"to\"") };
        Ok(node.input(0)?.through(op("onnx::BitCast").with("to", data_type::to_onnx(dtype))))
    }),
];

pub(super) fn power<'b>(base: Val<'b>, exponent: Val<'b>) -> Val<'b> {
    match (base.dtype(), exponent.number()) {
        (DType::F32, Some(2.0)) => base.apply("Sqr"),
        (DType::F32, Some(number)) => base.through(op("Pow").with("exponent", number as f32)),
        (DType::F32, None) => base.combine("Pow", exponent.cast(DType::F32)),
        (dtype, _) => {
            let wide = if dtype.is_integer() && exponent.dtype().is_integer() { DType::I64 } else { DType::F64 };
            base.cast(wide).combine("onnx::Pow", exponent.cast(wide)).cast(dtype)
        }
    }
}

fn clip<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let [low, high] =
        [(1, "min"), (2, "max")].map(|(input, name)| node.optional(input).or_else(|| Some(x.like(node.float(name)?))));
    let number =
        |bound: Option<Val<'b>>, otherwise: f64| bound.map_or(Some(otherwise), Val::number).map(|bound| bound as f32);
    Ok(match (number(low, f64::NEG_INFINITY), number(high, f64::INFINITY)) {
        (Some(low), Some(high)) if x.is(DType::F32) && low <= high => {
            x.through(op("Clip").with("min", low).with("max", high))
        }
        _ => high.into_iter().fold(low.into_iter().fold(x, Val::max), Val::min),
    })
}
