//! Winograd's minimal filtering F(m, 3) along one axis, which gives `m` outputs for `m + 2` multiplications.
//!
//! Inputs and weights are evaluated as polynomials at a few points, multiplied there, and interpolated back.

use std::f32::consts::{FRAC_1_SQRT_2 as NEAR, SQRT_2 as FAR};

use crate::simd::Simd;

/// `M` outputs from `N = M + 2` inputs.
pub(super) trait Transforms<const M: usize, const N: usize> {
    fn input<S: Simd>(simd: S, d: [S::Vector; N]) -> [S::Vector; N];
    fn weights<S: Simd>(simd: S, g: [S::Vector; 3]) -> [S::Vector; N];
    fn output<S: Simd>(simd: S, m: [S::Vector; N]) -> [S::Vector; M];
    /// The transposes of the last two, which gradients go through.
    fn weights_adjoint<S: Simd>(simd: S, u: [S::Vector; N]) -> [S::Vector; 3];
    fn output_adjoint<S: Simd>(simd: S, y: [S::Vector; M]) -> [S::Vector; N];
    /// Undoes [`Self::weights`], up to rounding.
    fn weights_inverse<S: Simd>(simd: S, u: [S::Vector; N]) -> [S::Vector; 3];
}

/// Applies a transform along both axes of a square.
macro_rules! along_both {
    ($simd:expr, $transform:path, $from:expr => $to:expr, |$row:ident, $column:ident| $read:expr) => {{
        let mut columns = [[$simd.zero(); $from]; $to];
        for $column in 0..$from {
            let mut line = [$simd.zero(); $from];
            for $row in 0..$from {
                line[$row] = $read;
            }
            let line = $transform($simd, line);
            for row in 0..$to {
                columns[row][$column] = line[row];
            }
        }
        columns
    }};
}

/// Calls a function that is generic over the transforms, for patches of this side and an instruction set.
macro_rules! by_side {
    ($set:expr, $side:expr, $function:ident($($argument:expr),*)) => {{
        use $crate::conv::transforms::{Large, Small};
        match $side {
            2 => $crate::simd::dispatch!($set, |simd| $function::<_, Small, 2, 4>(simd, $($argument),*)),
            _ => $crate::simd::dispatch!($set, |simd| $function::<_, Large, 4, 6>(simd, $($argument),*)),
        }
    }};
}
pub(super) use {along_both, by_side};

/// `a + scale * b` and `a - scale * b`.
#[inline(always)]
fn both_signs<S: Simd>(simd: S, a: S::Vector, scale: f32, b: S::Vector) -> [S::Vector; 2] {
    [simd.mul_add(b, simd.splat(scale), a), simd.mul_add(b, simd.splat(-scale), a)]
}

/// The values of three weights at `point` and at its negative, over `divisor`.
#[inline(always)]
fn evaluate<S: Simd>(simd: S, [g0, g1, g2]: [S::Vector; 3], point: f32, divisor: f32) -> [S::Vector; 2] {
    let even = simd.mul(simd.mul_add(g2, simd.splat(point * point), g0), simd.splat(divisor.recip()));
    both_signs(simd, even, point / divisor, g1)
}

/// The transpose of [`evaluate`], added to `g`.
#[inline(always)]
fn gather<S: Simd>(
    simd: S,
    g: [S::Vector; 3],
    [plus, minus]: [S::Vector; 2],
    point: f32,
    divisor: f32,
) -> [S::Vector; 3] {
    let even = simd.add(plus, minus);
    let odd = simd.sub(plus, minus);
    [
        simd.mul_add(even, simd.splat(divisor.recip()), g[0]),
        simd.mul_add(odd, simd.splat(point / divisor), g[1]),
        simd.mul_add(even, simd.splat(point * point / divisor), g[2]),
    ]
}

/// At 0, ±1 and infinity.
pub(super) struct Small;

impl Transforms<2, 4> for Small {
    #[inline(always)]
    fn input<S: Simd>(simd: S, [d0, d1, d2, d3]: [S::Vector; 4]) -> [S::Vector; 4] {
        [simd.sub(d0, d2), simd.add(d2, d1), simd.sub(d2, d1), simd.sub(d3, d1)]
    }

    #[inline(always)]
    fn weights<S: Simd>(simd: S, g: [S::Vector; 3]) -> [S::Vector; 4] {
        let [plus, minus] = evaluate(simd, g, 1.0, 2.0);
        [g[0], plus, minus, g[2]]
    }

    #[inline(always)]
    fn output<S: Simd>(simd: S, [m0, m1, m2, m3]: [S::Vector; 4]) -> [S::Vector; 2] {
        [simd.add(m0, simd.add(m1, m2)), simd.add(m3, simd.sub(m1, m2))]
    }

    #[inline(always)]
    fn weights_adjoint<S: Simd>(simd: S, [u0, u1, u2, u3]: [S::Vector; 4]) -> [S::Vector; 3] {
        gather(simd, [u0, simd.zero(), u3], [u1, u2], 1.0, 2.0)
    }

    #[inline(always)]
    fn output_adjoint<S: Simd>(simd: S, [y0, y1]: [S::Vector; 2]) -> [S::Vector; 4] {
        [y0, simd.add(y0, y1), simd.sub(y0, y1), y1]
    }

    #[inline(always)]
    fn weights_inverse<S: Simd>(simd: S, [u0, u1, u2, u3]: [S::Vector; 4]) -> [S::Vector; 3] {
        [u0, simd.sub(u1, u2), u3]
    }
}

/// At 0, ±1/√2, ±√2 and infinity. With the usual ±1 and ±2, the error is several times as large.
pub(super) struct Large;

impl Transforms<4, 6> for Large {
    #[inline(always)]
    fn input<S: Simd>(simd: S, [d0, d1, d2, d3, d4, d5]: [S::Vector; 6]) -> [S::Vector; 6] {
        let two = simd.splat(-2.0);
        let half = simd.splat(-0.5);
        let both = simd.splat(-2.5);
        let near = both_signs(simd, simd.mul_add(d2, two, d4), NEAR, simd.mul_add(d1, two, d3));
        let far = both_signs(simd, simd.mul_add(d2, half, d4), FAR, simd.mul_add(d1, half, d3));
        let zero = simd.mul_add(d2, both, simd.add(d0, d4));
        let infinity = simd.mul_add(d3, both, simd.add(d1, d5));
        [zero, near[0], near[1], far[0], far[1], infinity]
    }

    #[inline(always)]
    fn weights<S: Simd>(simd: S, g: [S::Vector; 3]) -> [S::Vector; 6] {
        let near = evaluate(simd, g, NEAR, -1.5);
        let far = evaluate(simd, g, FAR, 6.0);
        [g[0], near[0], near[1], far[0], far[1], g[2]]
    }

    #[inline(always)]
    fn output<S: Simd>(simd: S, [m0, m1, m2, m3, m4, m5]: [S::Vector; 6]) -> [S::Vector; 4] {
        let (near_even, far_even) = (simd.add(m1, m2), simd.add(m3, m4));
        let near_odd = simd.mul(simd.sub(m1, m2), simd.splat(NEAR));
        let far_odd = simd.mul(simd.sub(m3, m4), simd.splat(FAR));
        let (half, two) = (simd.splat(0.5), simd.splat(2.0));
        [
            simd.add(m0, simd.add(near_even, far_even)),
            simd.add(near_odd, far_odd),
            simd.mul_add(far_even, two, simd.mul(near_even, half)),
            simd.mul_add(far_odd, two, simd.mul_add(near_odd, half, m5)),
        ]
    }

    #[inline(always)]
    fn weights_adjoint<S: Simd>(simd: S, [u0, u1, u2, u3, u4, u5]: [S::Vector; 6]) -> [S::Vector; 3] {
        gather(simd, gather(simd, [u0, simd.zero(), u5], [u1, u2], NEAR, -1.5), [u3, u4], FAR, 6.0)
    }

    #[inline(always)]
    fn output_adjoint<S: Simd>(simd: S, [y0, y1, y2, y3]: [S::Vector; 4]) -> [S::Vector; 6] {
        let (half, two) = (simd.splat(0.5), simd.splat(2.0));
        let near = both_signs(simd, simd.mul_add(y2, half, y0), NEAR, simd.mul_add(y3, half, y1));
        let far = both_signs(simd, simd.mul_add(y2, two, y0), FAR, simd.mul_add(y3, two, y1));
        [y0, near[0], near[1], far[0], far[1], y3]
    }

    #[inline(always)]
    fn weights_inverse<S: Simd>(simd: S, [u0, u1, u2, _, _, u5]: [S::Vector; 6]) -> [S::Vector; 3] {
        [u0, simd.mul(simd.sub(u1, u2), simd.splat(-1.5 / (2.0 * NEAR))), u5]
    }
}
