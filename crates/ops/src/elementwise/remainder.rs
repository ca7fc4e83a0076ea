//! Remainders of division.

use demitasse_runtime::{Arguments, Call, Registry, Result, fail};
use demitasse_tensor::{DType, Number, Tensor};

use super::arithmetic::{binary, expect_no_integer_zero};
use crate::support::broadcast::{Broadcast, combine};
use crate::support::unary::map;

#[derive(Arguments)]
struct Mod {
    divisor: i64,
    #[default(false)]
    sign_follow_divisor: bool,
}

/// The remainder with the sign of `value`, as in C.
#[inline]
fn truncated<T: Number>(value: T, divisor: T) -> T {
    if T::DTYPE.is_float() {
        return T::from_f64(value.to_f64() % divisor.to_f64());
    }
    value.minus(value.over(divisor).times(divisor))
}

/// The remainder with the sign of `divisor`, as in Python.
#[inline]
fn floored<T: Number>(value: T, divisor: T) -> T {
    let zero = T::default();
    let rest = truncated(value, divisor);
    if rest == zero {
        T::from_f64(0f64.copysign(divisor.to_f64()))
    } else if (rest < zero) != (divisor < zero) {
        rest.plus(divisor)
    } else {
        rest
    }
}

impl Mod {
    fn of(&self, value: i64) -> i64 {
        if self.sign_follow_divisor { floored(value, self.divisor) } else { truncated(value, self.divisor) }
    }
}

fn remainders<T: Number>(rule: &Broadcast, call: &Call<'_>, remainder: impl Fn(T, T) -> T + Sync) -> Result<()> {
    expect_no_integer_zero::<T>(call, 1)?;
    combine(rule, call, remainder)
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Mod>("The remainder of integers by `divisor`, with their own sign or with the divisor's.")
        .elementwise()
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .run(|op, call| match op.divisor {
            0 => fail!("the divisor is 0"),
            _ => by_dtype!(call, 0, [i32, i64], T => map(call, |x: T| T::from_i64(op.of(x.to_i64())))),
        })
        .no_gradient()
        .onnx(|op, form| {
            let x = form.input(0).cast(DType::I64);
            let divisor = form.constant(Tensor::scalar(op.divisor));
            // ONNX divides integers towards zero.
            let rest = || x.combine("Sub", x.combine("Div", divisor).combine("Mul", divisor));
            form.set(0, if op.sign_follow_divisor { x.combine("Mod", divisor) } else { rest() }.cast(form.dtype(0)?))
        })
        .example(|example| example.values(&[3], &[7, -7, 6]).with("divisor", -3))
        .example(|example| example.values(&[3], &[7i64, -7, 6]).with("divisor", -3).with("sign_follow_divisor", 1));

    binary(ops, "onnx::Mod", "The remainder, with the sign of `B`.", None)
        .run(|rule, call| by_wide_type!(call, 0, T => remainders(rule, call, floored::<T>)))
        .onnx(|_, form| {
            let (a, b) = (form.input(0), form.input(1));
            // Before operator set 28, floats have only the remainder with the sign of `A`.
            if form.dtype(0)?.is_float() && form.opset() < 28 {
                let zero = form.scalar(0)?;
                let rest = a.combine("Mod", b).with("fmod", 1);
                let has_other_sign = (rest.apply("Sign") * b.apply("Sign")).combine("Less", zero);
                return form.set(0, has_other_sign.select(rest + b, rest));
            }
            form.set(0, a.combine("Mod", b))
        })
        .example(|example| example.values(&[2, 1], &[7, -7]).values(&[2], &[3, -2]));

    binary(ops, "onnx::Fmod", "The remainder, with the sign of `A`.", None)
        .run(|rule, call| by_wide_type!(call, 0, T => remainders(rule, call, truncated::<T>)))
        .onnx(|_, form| form.set(0, form.node("Mod", form.inputs()).with("fmod", 1)))
        .example(|example| example.values(&[2, 1], &[7, -7]).values(&[2], &[3, -2]));
}
