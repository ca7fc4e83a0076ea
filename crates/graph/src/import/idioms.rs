//! Finds the layers that exporters spell out in arithmetic, by looking back from their last step.
//!
//! The earlier steps stay in the net, and run only if something else reads them.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use demitasse_tensor::DType;

use super::Val;
use super::builder::op;

fn operands<'b>(value: Val<'b>, kind: &str) -> Option<[Val<'b>; 2]> {
    value.made_by(kind)?.1.try_into().ok()
}

fn operand<'b>(value: Val<'b>, kind: &str) -> Option<Val<'b>> {
    value.made_by(kind)?.1.first().copied()
}

/// Tries a function of two operands in both orders.
fn either_way<'b>([a, b]: [Val<'b>; 2], find: impl Fn(Val<'b>, Val<'b>) -> Option<Val<'b>>) -> Option<Val<'b>> {
    find(a, b).or_else(|| find(b, a))
}

fn is_near(value: Val<'_>, wanted: f64) -> bool {
    value.number().is_some_and(|number| (number - wanted).abs() < 1e-7 * wanted)
}

/// `x`, if the value is `x` and this number under a commutative operator.
fn with_number<'b>(value: Val<'b>, kind: &str, number: f64) -> Option<Val<'b>> {
    either_way(operands(value, kind)?, |x, other| is_near(other, number).then_some(x))
}

/// Whether it is a constant with one value for each position on the last axis of `x`.
fn is_row_of(value: Val<'_>, x: Val<'_>) -> bool {
    value.constant().is_some_and(|row| row.rank() == 1 && Some(row.len()) == x.declared_size(-1))
}

/// `x`, if the value is `1 + erf(x / √2)`.
fn doubled_normal(value: Val<'_>) -> Option<Val<'_>> {
    let scaled = operand(with_number(value, "Add", 1.0)?, "Erf")?;
    let divided = operands(scaled, "Div").filter(|&[_, divisor]| is_near(divisor, SQRT_2));
    divided.map(|[x, _]| x).or_else(|| with_number(scaled, "Mul", FRAC_1_SQRT_2))
}

fn gelu<'b>(a: Val<'b>, b: Val<'b>) -> Option<Val<'b>> {
    let halved_last = || {
        either_way(operands(a, "Mul").filter(|_| is_near(b, 0.5))?, |x, sum| {
            doubled_normal(sum).filter(|&found| found == x)
        })
    };
    let halved_first = || doubled_normal(b).filter(|&x| with_number(a, "Mul", 0.5) == Some(x));
    let halved_sum = || doubled_normal(with_number(b, "Mul", 0.5)?).filter(|&x| x == a);
    halved_last().or_else(halved_first).or_else(halved_sum).map(|x| x.apply("Gelu"))
}

/// `x`, if the value is its mean over the last axis.
fn row_mean(value: Val<'_>) -> Option<Val<'_>> {
    let (mean, inputs) = value.made_by("ReduceMean")?;
    let keeps = mean.argument("keepdims").is_none_or(|keeps| keeps.i == Some(1));
    let is_last = |axis: i64| axis == -1 || inputs[0].rank().is_ok_and(|rank| axis == rank - 1);
    matches!(mean.argument("axes")?.ints[..], [axis] if keeps && is_last(axis)).then(|| inputs[0])
}

/// `x` and epsilon, if the value is `x` with each row brought to a mean of 0 and a variance of 1.
fn standardized(value: Val<'_>) -> Option<(Val<'_>, f64)> {
    let [centered, deviation] = operands(value, "Div")?;
    let [x, mean] = operands(centered, "Sub")?;
    let [variance, epsilon] = operands(operand(deviation, "Sqrt")?, "Add")?;
    (row_mean(mean)? == x && operand(row_mean(variance)?, "Sqr")? == centered).then_some((x, epsilon.number()?))
}

fn layer_norm<'b>(scaled: Val<'b>, bias: Val<'b>) -> Option<Val<'b>> {
    either_way(operands(scaled, "Mul")?, |normal, gain| {
        let (x, epsilon) = standardized(normal).filter(|&(x, _)| is_row_of(gain, x) && is_row_of(bias, x))?;
        let norm = op("LayerNorm").with("axis", -1).with("epsilon", epsilon as f32).with("elementwise_affine", true);
        Some(x.builder.emit_all(norm, &[x, gain, bias], 3)[0])
    })
}

fn biased<'b>(product: Val<'b>, bias: Val<'b>) -> Option<Val<'b>> {
    let (layer, inputs) = product.made_by("FCTransposed").filter(|_| is_row_of(bias, product))?;
    let is_unbiased = inputs[2].constant()?.as_slice::<f32>().ok()?.iter().all(|&value| value == 0.0);
    is_unbiased.then(|| product.builder.emit(layer, &[inputs[0], inputs[1], bias]))
}

pub(super) fn sum<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    let fused = either_way([a, b], |a, b| a.is(DType::F32).then(|| biased(a, b).or_else(|| layer_norm(a, b)))?);
    fused.unwrap_or_else(|| a + b)
}

pub(super) fn product<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    let swish = |x: Val<'b>, gate| (operand(gate, "Sigmoid")? == x).then(|| x.apply("Swish"));
    let fused = either_way([a, b], |a, b| a.is(DType::F32).then(|| gelu(a, b).or_else(|| swish(a, b)))?);
    fused.unwrap_or_else(|| a * b)
}
