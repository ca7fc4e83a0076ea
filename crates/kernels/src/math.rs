//! Vector maths on slices, on the calling thread.
//!
//! The functions are within a few units in the last place, and right for infinities, NaN and underflow. Their
//! polynomials are least-squares fits at Chebyshev nodes, with the highest power first.

use std::ops::Range;

use crate::simd::{InstructionSet, Simd, dispatch, enter};
use crate::tile::each;

/// `(exp(r) - 1 - r) / r²` for `|r| <= ln(2) / 2`.
const EXP: [f32; 5] = [1.3940346e-3, 8.366577e-3, 4.1666366e-2, 1.6666543e-1, 0.5];
/// `(tanh(x) / x - 1) / x²` in `x²`, for `|x| <= 0.625`.
const TANH: [f32; 5] = [-6.1048884e-3, 2.1003589e-2, -5.3852484e-2, 1.3332783e-1, -3.3333328e-1];
/// `erf(x) / x - 1` in `x²`, for `|x| <= 1`.
const ERF_NEAR: [f32; 7] =
    [7.8824974e-5, -8.018855e-4, 5.189312e-3, -2.6854329e-2, 1.1283597e-1, -3.7612626e-1, 1.2837917e-1];
/// `ln(1 - erf(x))` in `x - 1`, for `1 <= x <= 4`. Beyond that, `erf` rounds to one.
const ERF_FAR: [f32; 8] =
    [-2.0137348e-5, 2.8186475e-4, -1.9978308e-3, 1.0034234e-2, -4.155839e-2, -8.43108e-1, -2.6389675, -1.8496056];
/// The binary logarithm of the normal distribution's mass above `x`, for `0 <= x <= 6`.
const NORMAL_TAIL: [f32; 9] = [
    -7.8626255e-7,
    1.3705248e-5,
    -5.9871523e-5,
    -4.4908133e-4,
    7.474833e-3,
    -5.277912e-2,
    -0.4591165,
    -1.1511161,
    -0.99999976,
];
/// `2^r` for `|r| <= 1/2`.
const EXP2: [f32; 6] = [1.3390867e-3, 9.666374e-3, 5.550357e-2, 0.24022348, std::f32::consts::LN_2, 1.0];

/// One step for each of `N` vectors. A function that takes its steps side by side keeps the CPU busy, where one long
/// chain of dependent steps would not.
macro_rules! across {
    (|$index:ident| $value:expr, $simd:ident) => {{
        let mut values = [$simd.zero(); N];
        each!($index in N, values[$index] = $value);
        values
    }};
}

#[inline(always)]
fn polynomials<S: Simd, const TERMS: usize, const N: usize>(
    simd: S,
    coefficients: [f32; TERMS],
    x: [S::Vector; N],
) -> [S::Vector; N] {
    let mut sums = [simd.splat(coefficients[0]); N];
    for &coefficient in &coefficients[1..] {
        sums = across!(|i| simd.mul_add(sums[i], x[i], simd.splat(coefficient)), simd);
    }
    sums
}

#[inline(always)]
fn polynomial<S: Simd, const TERMS: usize>(simd: S, coefficients: [f32; TERMS], x: S::Vector) -> S::Vector {
    polynomials(simd, coefficients, [x])[0]
}

/// Adding this leaves a small number's nearest integer in the lowest bits of the sum.
const ROUNDER: f32 = (3 << 22) as f32;

#[inline(always)]
fn rounded_product<S: Simd>(simd: S, x: S::Vector, factor: f32) -> S::Vector {
    simd.sub(simd.mul_add(x, simd.splat(factor), simd.splat(ROUNDER)), simd.splat(ROUNDER))
}

#[inline(always)]
fn power_of_two<S: Simd>(simd: S, exponent: S::Vector) -> S::Vector {
    simd.shift_to_exponent(simd.add(exponent, simd.splat(ROUNDER + 127.0)))
}

#[inline(always)]
fn exp_lanes<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // ln(2) in two parts, the first so short that its product with the exponent is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    // Lanes that vanish are computed at zero, since an underflow is slow on many CPUs and masked scores are common.
    let lowest = simd.splat(-104.0);
    let bounded = simd.select_less(x, lowest, simd.zero(), simd.min(simd.splat(89.0), x));
    let exponent = rounded_product(simd, bounded, std::f32::consts::LOG2_E);
    let rest = simd.mul_add(exponent, simd.splat(-LN_2_LOW), simd.mul_add(exponent, simd.splat(-LN_2_HIGH), bounded));
    let mantissa = simd.add(simd.mul_add(polynomial(simd, EXP, rest), simd.mul(rest, rest), rest), simd.splat(1.0));
    // Two factors reach the subnormals and infinity, which one cannot.
    let half = rounded_product(simd, exponent, 0.5);
    let result = simd.mul(simd.mul(mantissa, power_of_two(simd, half)), power_of_two(simd, simd.sub(exponent, half)));
    simd.select_less(x, lowest, simd.zero(), result)
}

/// `2^x` for `-126 <= x <= 128`, in half the work of [`exp_lanes`]. Above 127.5 it is infinite.
#[inline(always)]
fn exp2_lanes<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    let rounder = simd.splat(ROUNDER + 127.0);
    let biased = across!(|i| simd.add(x[i], rounder), simd);
    let mantissas = polynomials(simd, EXP2, across!(|i| simd.sub(x[i], simd.sub(biased[i], rounder)), simd));
    across!(|i| simd.mul(mantissas[i], simd.shift_to_exponent(biased[i])), simd)
}

/// The exponential of a value that is not positive, for a softmax. Below -88 it is exactly zero.
#[inline(always)]
pub(crate) fn vanishing_exp_lanes<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    let powers = across!(|i| simd.mul(x[i], simd.splat(std::f32::consts::LOG2_E)), simd);
    // At -127 the exponent field of the power of two is empty.
    exp2_lanes(simd, across!(|i| simd.max(simd.splat(-127.0), powers[i]), simd))
}

#[inline(always)]
fn sigmoid_lanes<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let small = exp_lanes(simd, simd.sub(simd.zero(), simd.abs(x)));
    let one = simd.splat(1.0);
    simd.div(simd.select_less(x, simd.zero(), small, one), simd.add(one, small))
}

#[inline(always)]
fn tanh_lanes<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let size = simd.abs(x);
    let square = simd.mul(x, x);
    let one = simd.splat(1.0);
    let near = simd.mul_add(simd.mul(polynomial(simd, TANH, square), square), size, size);
    let far = simd.sub(one, simd.div(simd.splat(2.0), simd.add(exp_lanes(simd, simd.add(size, size)), one)));
    simd.with_sign(simd.select_less(size, simd.splat(0.625), near, far), x)
}

#[inline(always)]
fn erf_lanes<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let size = simd.min(simd.splat(4.0), simd.abs(x));
    let one = simd.splat(1.0);
    let near = simd.mul_add(polynomial(simd, ERF_NEAR, simd.mul(size, size)), size, size);
    let far = simd.sub(one, exp_lanes(simd, polynomial(simd, ERF_FAR, simd.sub(size, one))));
    simd.with_sign(simd.select_less(size, one, near, far), x)
}

/// `x` less `|x|` times the tail beyond `|x|`, which takes a third of the work of going through `erf`.
#[inline(always)]
fn gelu_vectors<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    let sizes = across!(|i| simd.min(simd.splat(6.0), simd.abs(x[i])), simd);
    let tails = exp2_lanes(simd, polynomials(simd, NORMAL_TAIL, sizes));
    across!(|i| simd.sub(simd.max(simd.zero(), x[i]), simd.mul(sizes[i], tails[i])), simd)
}

#[inline(always)]
fn gelu_lanes<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    gelu_vectors(simd, [x])[0]
}

#[inline(always)]
fn swish_vectors<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    let powers = across!(|i| simd.mul(x[i], simd.splat(-std::f32::consts::LOG2_E)), simd);
    let powers = across!(|i| simd.min(simd.splat(128.0), simd.max(simd.splat(-64.0), powers[i])), simd);
    let exponentials = exp2_lanes(simd, powers);
    across!(|i| simd.div(x[i], simd.add(exponentials[i], simd.splat(1.0))), simd)
}

#[inline(always)]
fn swish_lanes<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    swish_vectors(simd, [x])[0]
}

/// An activation with too much code to be repeated in every shape of tile. It is applied to a tile that was just stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Curve {
    Gelu,
    Swish,
    /// `x * clamp(slope * x + offset, 0, 1)`.
    HardSwish {
        slope: f32,
        offset: f32,
    },
}

impl Curve {
    pub fn apply(self, values: &mut [f32]) {
        // SAFETY: the one row is the slice.
        unsafe { dispatch!(|simd| self.apply_to_rows(simd, &[values.as_mut_ptr().cast_const()], 0..values.len())) }
    }

    /// # Safety
    /// These columns of each row must be readable and writable.
    #[inline(never)]
    pub(crate) unsafe fn apply_to_rows<S: Simd>(self, simd: S, rows: &[*const f32], columns: Range<usize>) {
        // SAFETY: the caller vouches for these values.
        enter!(simd, unsafe {
            match self {
                Self::Gelu => Self::Gelu.map_rows(simd, rows, columns),
                Self::Swish => Self::Swish.map_rows(simd, rows, columns),
                Self::HardSwish { slope, offset } => Self::HardSwish { slope, offset }.map_rows(simd, rows, columns),
            }
        })
    }

    /// Takes four vectors at a time: from four rows, from two, or else from one.
    ///
    /// # Safety
    /// As for [`Self::apply_to_rows`].
    #[inline(always)]
    unsafe fn map_rows<S: Simd>(self, simd: S, rows: &[*const f32], columns: Range<usize>) {
        let lanes = S::LANES;
        let mut column = columns.start;
        // SAFETY: each address has a whole vector, or `count` values, before the end of its row.
        unsafe {
            while columns.end - column >= 4 * lanes {
                for row in rows.iter().map(|row| row.add(column)) {
                    self.map(simd, [row, row.add(lanes), row.add(2 * lanes), row.add(3 * lanes)], lanes);
                }
                column += 4 * lanes;
            }
            if columns.end - column >= 2 * lanes {
                let (pairs, rest) = rows.as_chunks::<2>();
                for pair in pairs {
                    let [first, second] = [pair[0].add(column), pair[1].add(column)];
                    self.map(simd, [first, first.add(lanes), second, second.add(lanes)], lanes);
                }
                for row in rest {
                    self.map(simd, [row.add(column), row.add(column + lanes)], lanes);
                }
                column += 2 * lanes;
            }
            while column < columns.end {
                let count = columns.end - column;
                let (fours, rest) = rows.as_chunks::<4>();
                for [a, b, c, d] in fours {
                    self.map(simd, [a.add(column), b.add(column), c.add(column), d.add(column)], count);
                }
                for row in rest {
                    self.map(simd, [row.add(column)], count);
                }
                column += lanes;
            }
        }
    }

    /// # Safety
    /// Up to a vector of `count` values must be readable and writable at each address.
    #[inline(always)]
    unsafe fn map<S: Simd, const N: usize>(self, simd: S, addresses: [*const f32; N], count: usize) {
        // SAFETY: the caller vouches for these values.
        let x = across!(|i| unsafe { simd.load_up_to(addresses[i], count) }, simd);
        let results = match self {
            Self::Gelu => gelu_vectors(simd, x),
            Self::Swish => swish_vectors(simd, x),
            Self::HardSwish { slope, offset } => {
                let gates = across!(|i| simd.mul_add(x[i], simd.splat(slope), simd.splat(offset)), simd);
                across!(|i| simd.mul(x[i], simd.min(simd.splat(1.0), simd.max(simd.zero(), gates[i]))), simd)
            }
        };
        // SAFETY: as above.
        each!(i in N, unsafe { simd.store_up_to(addresses[i].cast_mut(), results[i], count) });
    }
}

macro_rules! elementwise {
    ($($(#[$doc:meta])* $name:ident, $in_place:ident = $lanes:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(input: &[f32], output: &mut [f32]) {
            assert_eq!(input.len(), output.len());
            dispatch!(|simd| {
                for (input, output) in input.chunks(lanes(simd)).zip(output.chunks_mut(lanes(simd))) {
                    simd.write(output, $lanes(simd, simd.read(input)));
                }
            })
        }

        $(#[$doc])*
        pub fn $in_place(values: &mut [f32]) {
            dispatch!(|simd| {
                for values in values.chunks_mut(lanes(simd)) {
                    simd.write(values, $lanes(simd, simd.read(values)));
                }
            })
        }
    )*};
}

#[inline(always)]
fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}

elementwise! {
    /// The exponential of each value.
    exp, exp_in_place = exp_lanes;
    /// `1 / (1 + exp(-x))` of each value.
    sigmoid, sigmoid_in_place = sigmoid_lanes;
    /// The hyperbolic tangent of each value.
    tanh, tanh_in_place = tanh_lanes;
    /// The error function of each value.
    erf, erf_in_place = erf_lanes;
    /// Each value times the normal distribution's mass below it. Far below zero the error is not relative, but 1e-8.
    gelu, gelu_in_place = gelu_lanes;
    /// Each value times its sigmoid. Its error is like that of `gelu`.
    swish, swish_in_place = swish_lanes;
}

/// Adds up `term(a, b)` over two slices of one length. Four chains of additions hide their latency, and moving them
/// into a double every so often keeps the error of a long sum small.
#[inline(always)]
fn sum_terms<S: Simd>(
    simd: S,
    a: &[f32],
    b: &[f32],
    add_term: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
    term: impl Fn(f32, f32) -> f32,
) -> f32 {
    assert_eq!(a.len(), b.len());
    let mut total = 0.0;
    for (mut a, mut b) in a.chunks(4096).zip(b.chunks(4096)) {
        let mut sums = [simd.zero(); 4];
        while a.len() >= 4 * S::LANES && b.len() >= 4 * S::LANES {
            for sum in &mut sums {
                *sum = add_term(simd.read(a), simd.read(b), *sum);
                a = &a[S::LANES..];
                b = &b[S::LANES..];
            }
        }
        while a.len() >= S::LANES && b.len() >= S::LANES {
            sums[0] = add_term(simd.read(a), simd.read(b), sums[0]);
            a = &a[S::LANES..];
            b = &b[S::LANES..];
        }
        let whole = simd.sum_lanes(simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3])));
        total += f64::from(a.iter().zip(b).fold(whole, |sum, (&a, &b)| sum + term(a, b)));
    }
    total as f32
}

pub fn sum(values: &[f32]) -> f32 {
    dispatch!(|simd| sum_terms(
        simd,
        values,
        values,
        #[inline(always)]
        |a, _, sum| simd.add(a, sum),
        |a, _| a
    ))
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    dispatch!(|simd| sum_terms(
        simd,
        a,
        b,
        #[inline(always)]
        |a, b, sum| simd.mul_add(a, b, sum),
        |a, b| a * b
    ))
}

/// The sum of `(a - a_center) * (b - b_center)`, which gives variances without cancellation.
pub fn centered_dot(a: &[f32], a_center: f32, b: &[f32], b_center: f32) -> f32 {
    dispatch!(|simd| sum_terms(
        simd,
        a,
        b,
        #[inline(always)]
        |a, b, sum| simd.mul_add(simd.sub(a, simd.splat(a_center)), simd.sub(b, simd.splat(b_center)), sum),
        |a, b| (a - a_center) * (b - b_center)
    ))
}

/// `y += alpha * x`.
pub fn axpy(alpha: f32, x: &[f32], y: &mut [f32]) {
    assert_eq!(x.len(), y.len());
    dispatch!(|simd| {
        let whole = x.len() - x.len() % lanes(simd);
        for (x, y) in x.chunks_exact(lanes(simd)).zip(y.chunks_exact_mut(lanes(simd))) {
            simd.write(y, simd.mul_add(simd.splat(alpha), simd.read(x), simd.read(y)));
        }
        let x = &x[whole..];
        let y = &mut y[whole..];
        simd.write(y, simd.mul_add(simd.splat(alpha), simd.read(x), simd.read(y)));
    })
}

/// The largest value that is not NaN, or minus infinity.
#[inline(always)]
fn max_of<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let vectors = values.chunks_exact(S::LANES);
    let rest = vectors.remainder().iter().fold(f32::NEG_INFINITY, |most, &x| if x > most { x } else { most });
    let mut most = simd.splat(rest);
    for vector in vectors {
        most = simd.max(simd.read(vector), most);
    }
    simd.max_lanes(most)
}

/// The largest value, or NaN if there is one. With no values it is minus infinity.
pub fn max(values: &[f32]) -> f32 {
    dispatch!(|simd| {
        let vectors = values.chunks_exact(lanes(simd));
        let rest = vectors.remainder().iter();
        let mut most =
            simd.splat(rest.fold(f32::NEG_INFINITY, |most, &x| if x > most || x.is_nan() { x } else { most }));
        for vector in vectors {
            most = simd.max_or_nan(simd.read(vector), most);
        }
        // Magnitudes cannot cancel, so their sum is NaN only if a lane is.
        if simd.sum_lanes(simd.abs(most)).is_nan() { f32::NAN } else { simd.max_lanes(most) }
    })
}

/// The softmax of each row of `row_length` values.
pub fn softmax(input: &[f32], output: &mut [f32], row_length: usize) {
    output.copy_from_slice(input);
    softmax_in_place(output, row_length);
}

/// The softmax of each row of `row_length` values.
pub fn softmax_in_place(values: &mut [f32], row_length: usize) {
    dispatch!(InstructionSet::for_length(row_length), |simd| {
        for row in values.chunks_mut(row_length.max(1)) {
            softmax_row(simd, row);
        }
    })
}

#[inline(always)]
fn softmax_row<S: Simd>(simd: S, row: &mut [f32]) {
    const LANE_NUMBERS: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

    let most = simd.splat(max_of(simd, row));
    let (whole, rest) = row.split_at_mut(row.len() - row.len() % S::LANES);
    let powers = exp_lanes(simd, simd.sub(simd.read(rest), most));
    let last = simd.select_less(simd.read(&LANE_NUMBERS), simd.splat(rest.len() as f32), powers, simd.zero());
    let mut sum = last;
    for vector in whole.chunks_exact_mut(S::LANES) {
        let powers = exp_lanes(simd, simd.sub(simd.read(vector), most));
        simd.write(vector, powers);
        sum = simd.add(sum, powers);
    }
    let scale = simd.splat(1.0 / simd.sum_lanes(sum));
    for vector in whole.chunks_exact_mut(S::LANES) {
        simd.write(vector, simd.mul(simd.read(vector), scale));
    }
    simd.write(rest, simd.mul(last, scale));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, check};

    /// The series with only positive terms, which does not cancel.
    fn exact_erf(x: f64) -> f64 {
        if x.abs() > 6.0 {
            return x.signum();
        }
        let terms = (1..150).scan(x, |term, n| {
            *term *= 2.0 * x * x / f64::from(2 * n + 1);
            Some(*term)
        });
        (x + terms.sum::<f64>()) * (-x * x).exp() * std::f64::consts::FRAC_2_SQRT_PI
    }

    #[test]
    fn functions_are_within_three_units_in_the_last_place() {
        type Case = (fn(&[f32], &mut [f32]), fn(&mut [f32]), fn(f64) -> f64);
        let cases: [Case; 4] = [
            (exp, exp_in_place, f64::exp),
            (sigmoid, sigmoid_in_place, |x| 1.0 / (1.0 + (-x).exp())),
            (tanh, tanh_in_place, f64::tanh),
            (erf, erf_in_place, exact_erf),
        ];
        check(20, |random| {
            let scale = random.pick(&[1e-20, 0.01, 1.0, 2.0, 5.0, 110.0]);
            let mut input: Vec<f32> = random.values(1001).iter().map(|x| x * scale).collect();
            input.extend([0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, f32::MIN, 88.7, 88.8, -103.0]);
            for (apart, in_place, exact) in cases {
                let mut output = vec![0.0; input.len()];
                let mut overwritten = input.clone();
                apart(&input, &mut output);
                in_place(&mut overwritten);
                for ((&x, found), again) in input.iter().zip(output).zip(overwritten) {
                    let expected = exact(x.into()) as f32;
                    let close = found.to_bits().abs_diff(expected.to_bits()) <= 3;
                    assert!(close || (found.is_nan() && expected.is_nan()), "{found} != {expected} at {x}");
                    assert_eq!(found.to_bits(), again.to_bits());
                }
            }
        });
    }

    #[test]
    fn curves_are_close_to_their_definitions() {
        let far = [88.0, -88.0, -89.0, 1e30, -1e30, f32::MAX, f32::MIN, f32::NAN];
        let input: Vec<_> = (-2000..2000).map(|step| step as f32 / 100.0).chain(far).collect();
        let normal: fn(f64) -> f64 = |x| (1.0 + exact_erf(x * std::f64::consts::FRAC_1_SQRT_2)) / 2.0;
        for (curve, gate) in [(Curve::Gelu, normal), (Curve::Swish, |x| 1.0 / (1.0 + (-x).exp()))] {
            let mut values = input.clone();
            curve.apply(&mut values);
            for (found, &x) in values.into_iter().zip(&input) {
                let expected = (f64::from(x) * gate(x.into())) as f32;
                let close = (found - expected).abs() <= 3e-7 * expected.max(1.0);
                assert!(close || (found.is_nan() && expected.is_nan()), "{found} != {expected} at {x}");
            }
        }
    }

    #[test]
    fn reductions_and_axpy_match_plain_loops() {
        check(40, |random| {
            let length = random.pick(&[0, 30, 4090]) + random.size(0..=70);
            let a = random.values(length);
            let mut b = random.values(length);
            let total =
                |term: fn(f32, f32) -> f32| a.iter().zip(&b).map(|(&a, &b)| term(a, b) as f64).sum::<f64>() as f32;
            assert_close(
                &[sum(&a), dot(&a, &b), centered_dot(&a, 0.5, &b, -0.25)],
                &[total(|a, _| a), total(|a, b| a * b), total(|a, b| (a - 0.5) * (b + 0.25))],
            );
            assert_eq!(max(&a), a.iter().copied().fold(f32::NEG_INFINITY, f32::max));
            let expected: Vec<f32> = a.iter().zip(&b).map(|(a, b)| 3.0 * a + b).collect();
            axpy(3.0, &a, &mut b);
            assert_close(&b, &expected);
        });
    }

    #[test]
    fn softmax_matches_its_definition_far_from_zero() {
        check(40, |random| {
            let length = random.size(1..=70);
            let offset = random.pick(&[-300.0, 0.0, 300.0]);
            let input: Vec<f32> = random.values(3 * length).iter().map(|x| 5.0 * x + offset).collect();
            let mut expected = Vec::new();
            for row in input.chunks(length) {
                let powers = row.iter().map(|&x| f64::from(x).exp());
                let total: f64 = powers.clone().sum();
                expected.extend(powers.map(|power| (power / total) as f32));
            }
            let mut output = vec![0.0; input.len()];
            softmax(&input, &mut output, length);
            assert_close(&output, &expected);
        });
    }
}
