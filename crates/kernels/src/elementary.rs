//! Sines, logarithms and powers of slices, on the calling thread.
//!
//! They are plain loops without branches, which the compiler vectorises. Each works in float64 by Taylor's series, and
//! so is right to the last place or nearly. The rare arguments that this does not cover go to the system's function.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E, PI};

use crate::simd::dispatch;

/// Adding this leaves a small number's nearest integer in the lowest bits of the sum.
const ROUNDER: f64 = (3_u64 << 51) as f64;
/// Up to here, taking multiples of π off an angle leaves enough digits.
const MAX_ANGLE: f32 = 1e6;

/// The sum of `ratio(1) * ... * ratio(n) * x^n` over the first `TERMS` powers.
#[inline(always)]
fn series<const TERMS: usize>(x: f64, ratio: impl Fn(f64) -> f64) -> f64 {
    let mut coefficients = [1.0; TERMS];
    for n in 1..TERMS {
        coefficients[n] = coefficients[n - 1] * ratio(n as f64);
    }
    coefficients[..TERMS - 1].iter().rev().fold(coefficients[TERMS - 1], |sum, coefficient| sum * x + coefficient)
}

/// `sin(x + half_turns * π)`.
#[inline(always)]
fn sine(x: f32, half_turns: f64) -> f32 {
    // π in two parts, the first so short that its product with the number of turns is exact.
    const PI_HIGH: f64 = std::f32::consts::PI as f64;
    const PI_LOW: f64 = PI - PI_HIGH + 1.224_646_799_147_353_2e-16;
    let x = f64::from(x);
    let biased = x * FRAC_1_PI + half_turns + ROUNDER;
    let turns = biased - ROUNDER - half_turns;
    let rest = x - turns * PI_HIGH - turns * PI_LOW;
    let sine = rest * series::<7>(rest * rest, |n| -1.0 / (2.0 * n * (2.0 * n + 1.0)));
    f64::from_bits(sine.to_bits() ^ biased.to_bits() << 63) as f32
}

/// The natural logarithm of a positive and finite value.
#[inline(always)]
fn logarithm(x: f32) -> f64 {
    const MANTISSA: u64 = (1 << 52) - 1;
    // The mantissa is taken between the roots of a half and of two.
    let bits = f64::from(x).to_bits().wrapping_add(1_f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let exponent = f64::from_bits(ROUNDER.to_bits() | bits >> 52) - (ROUNDER + 1023.0);
    let mantissa = f64::from_bits((bits & MANTISSA) + FRAC_1_SQRT_2.to_bits());
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    exponent * LN_2 + 2.0 * ratio * series::<7>(ratio * ratio, |n| (2.0 * n - 1.0) / (2.0 * n + 1.0))
}

#[inline(always)]
fn exponential(x: f64) -> f32 {
    let x = x.clamp(-200.0, 200.0);
    let biased = x * LOG2_E + (ROUNDER + 1023.0);
    let rest = x - (biased - (ROUNDER + 1023.0)) * LN_2;
    (series::<9>(rest, f64::recip) * f64::from_bits(biased.to_bits() << 52)) as f32
}

/// Replaces each value by `usual` of it if it `is_usual`, and else by `rare` of it.
#[inline(always)]
fn map(values: &mut [f32], is_usual: impl Fn(f32) -> bool, usual: impl Fn(f32) -> f32, rare: impl Fn(f32) -> f32) {
    dispatch!(|_simd| {
        for block in values.chunks_mut(256) {
            if block.iter().fold(true, |all, &x| all & is_usual(x)) {
                for x in block {
                    *x = usual(*x);
                }
            } else {
                block.iter_mut().for_each(|x| *x = if is_usual(*x) { usual(*x) } else { rare(*x) });
            }
        }
    });
}

#[inline(always)]
fn is_positive(x: f32) -> bool {
    (x > 0.0) & (x < f32::INFINITY)
}

pub fn sin_in_place(values: &mut [f32]) {
    map(
        values,
        |x| x.abs() < MAX_ANGLE,
        #[inline(always)]
        |x| if x == 0.0 { x } else { sine(x, 0.0) },
        f32::sin,
    );
}

pub fn cos_in_place(values: &mut [f32]) {
    map(
        values,
        |x| x.abs() < MAX_ANGLE,
        #[inline(always)]
        |x| sine(x, 0.5),
        f32::cos,
    );
}

pub fn ln_in_place(values: &mut [f32]) {
    map(
        values,
        is_positive,
        #[inline(always)]
        |x| logarithm(x) as f32,
        f32::ln,
    );
}

pub fn pow_in_place(values: &mut [f32], exponent: f32) {
    let rare = |x: f32| x.powf(exponent);
    let wide = f64::from(exponent);
    match exponent {
        2.0 => map(values, |_| true, |x| x * x, rare),
        3.0 => map(values, |_| true, |x| (f64::from(x) * f64::from(x) * f64::from(x)) as f32, rare),
        -1.0 => map(values, |_| true, f32::recip, rare),
        0.5 => map(values, |x| x >= 0.0, |x| x.abs().sqrt(), rare),
        _ if exponent == 0.0 || !exponent.is_finite() => values.iter_mut().for_each(|x| *x = rare(*x)),
        _ => {
            let takes_negatives = exponent.fract() == 0.0;
            let sign = if exponent.abs() % 2.0 == 1.0 { 1 << 31 } else { 0 };
            let at_zero = rare(0.0);
            map(
                values,
                |x| x.is_finite() & (takes_negatives | (x >= 0.0)),
                #[inline(always)]
                |x| {
                    let power = exponential(wide * logarithm(x.abs()));
                    let magnitude = if x == 0.0 { at_zero } else { power };
                    f32::from_bits(magnitude.to_bits() | x.to_bits() & sign)
                },
                rare,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::check;

    #[test]
    fn functions_are_within_a_unit_in_the_last_place() {
        check(40, |random| {
            let scale = random.pick(&[1e-40, 1e-3, 2.0, 50.0, 9e5, 1e30]);
            let mut input: Vec<f32> = random.values(700).iter().map(|x| x * scale).collect();
            input[..300].iter_mut().for_each(|x| *x = x.abs());
            input.extend([0.0, -0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, PI as f32]);
            let exponent = random.pick(&[2.0, 3.0, -1.0, 0.5, 0.0, 1.0, -0.75, 4.0, -3.0, 2.2, 100.0, f32::INFINITY]);
            type Case<'a> = (&'a dyn Fn(&mut [f32]), &'a dyn Fn(f64) -> f64);
            let cases: [Case; 4] = [
                (&sin_in_place, &f64::sin),
                (&cos_in_place, &f64::cos),
                (&ln_in_place, &f64::ln),
                (&|values| pow_in_place(values, exponent), &|x| x.powf(exponent.into())),
            ];
            for (function, exact) in cases {
                let mut output = input.clone();
                function(&mut output);
                for (&x, found) in input.iter().zip(output) {
                    let expected = exact(x.into()) as f32;
                    let is_close = found.to_bits().abs_diff(expected.to_bits()) <= 1;
                    assert!(
                        is_close || (found.is_nan() && expected.is_nan()),
                        "{found} != {expected} at {x}, {exponent}"
                    );
                }
            }
        });
    }
}
