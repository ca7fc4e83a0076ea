//! Comparisons, and operators on truth values and bits.

use demitasse_runtime::{Call, Registry, Result};
use demitasse_tensor::{Bool, DType, Number};

use crate::elementwise::arithmetic::binary;
use crate::support::broadcast::{Broadcast, combine};
use crate::support::imported::onnx_name;
use crate::support::inputs::expect_dtype;
use crate::support::unary::map;

/// Which of less, equal, greater and unordered make a comparison true.
#[derive(Clone, Copy)]
struct Outcomes([bool; 4]);

fn compare<T: Number>(
    rule: &Broadcast,
    call: &Call<'_>,
    Outcomes([less, equal, greater, unordered]): Outcomes,
) -> Result<()> {
    combine(rule, call, move |a: T, b: T| {
        let lt = a < b;
        let eq = a == b;
        let gt = a > b;
        Bool::from((less & lt) | (equal & eq) | (greater & gt) | (unordered & !(lt | eq | gt)))
    })
}

/// Shifts integers. A count that is negative, or as large as the type, shifts every bit out.
fn shift(rule: &Broadcast, call: &Call<'_>, to_left: bool) -> Result<()> {
    if !call.dtype(0)?.is_integer() {
        return Err(call.wrong_dtype(0, &[DType::U32]));
    }
    let shifted = move |value: i128, count: i64| {
        let count = if (0..64).contains(&count) { count } else { 64 };
        if to_left { value << count } else { value >> count }
    };
    if call.dtype(0)? == DType::U64 {
        return combine(rule, call, |value: u64, count: u64| shifted(value.into(), count as i64) as u64);
    }
    combine(rule, call, |value: i64, count: i64| shifted(value.into(), count) as i64)
}

pub(super) fn register(ops: &Registry) {
    for (name, doc, onnx, outcomes) in [
        ("EQ", "`A == B`.", "Equal", [false, true, false, false]),
        ("NE", "`A != B`.", "Equal", [true, false, true, true]),
        ("LT", "`A < B`.", "Less", [true, false, false, false]),
        ("LE", "`A <= B`.", "LessOrEqual", [true, true, false, false]),
        ("GT", "`A > B`.", "Greater", [false, false, true, false]),
        ("GE", "`A >= B`.", "GreaterOrEqual", [false, true, true, false]),
    ] {
        let comparison = binary(ops, name, doc, Some(DType::Bool));
        // ONNX has no operator for `!=`.
        let comparison = if name == "NE" { comparison } else { comparison.alias(onnx_name(onnx)) };
        comparison
            .run(move |rule, call| by_wide_type!(call, 0, T => compare::<T>(rule, call, Outcomes(outcomes))))
            .onnx(move |rule, form| {
                let result = form.input(0).combine(onnx, rule.second_input(form)?);
                form.set(0, if name == "NE" { result.apply("Not") } else { result })
            })
            .example(|example| example.values(&[2, 2], &[1f32, 2.0, 3.0, f32::NAN]).values(&[2], &[2f32, 2.0]))
            .example(|example| example.values(&[3], &[1, 2, 3]).values(&[], &[2]));
    }

    type Bits = fn(i64, i64) -> i64;
    let connectives: [(&str, &'static str, Bits); 3] = [
        ("And", "Where both are set.", |a, b| a & b),
        ("Or", "Where either is set.", |a, b| a | b),
        ("Xor", "Where exactly one is set.", |a, b| a ^ b),
    ];
    for (name, doc, bits) in connectives {
        fn apply<T: Number>(rule: &Broadcast, call: &Call<'_>, bits: Bits) -> Result<()> {
            combine(rule, call, |a: T, b: T| T::from_i64(bits(a.to_i64(), b.to_i64())))
        }
        binary(ops, name, doc, None)
            .run(move |rule, call| {
                expect_dtype(call, 0, DType::Bool)?;
                apply::<Bool>(rule, call, bits)
            })
            .onnx(move |rule, form| form.set(0, form.input(0).combine(name, rule.second_input(form)?)))
            .example(|example| {
                example.values(&[2, 1], &[0, 1]).cast(DType::Bool).values(&[2], &[0, 1]).cast(DType::Bool)
            });
        binary(ops, &format!("Bitwise{name}"), doc, None)
            .run(move |rule, call| by_dtype!(call, 0, [i32, i64, Bool], T => apply::<T>(rule, call, bits)))
            .onnx_since(18, move |rule, form| {
                let kind = if form.dtype(0)? == DType::Bool { name.into() } else { format!("Bitwise{name}") };
                form.set(0, form.input(0).combine(&kind, rule.second_input(form)?))
            })
            .device(move |rule, form| form.set(0, form.input(0).combine(name, rule.second_input(form)?)))
            .example(|example| example.values(&[2], &[12, -1]).values(&[1], &[10]));
    }

    for (name, direction) in [("onnx::ShiftLeft", "LEFT"), ("onnx::ShiftRight", "RIGHT")] {
        binary(ops, name, "Shifts the bits of `A` by `B` places.", None)
            .run(move |rule, call| shift(rule, call, direction == "LEFT"))
            .onnx(move |_, form| {
                if matches!(form.dtype(0)?, DType::I8 | DType::I16 | DType::I32 | DType::I64) {
                    form.require_opset(28, "a shift of signed integers")?;
                }
                form.set(0, form.node("BitShift", form.inputs()).with("direction", direction))
            })
            .example(|example| example.values(&[2, 1], &[7u32, 3]).values(&[2], &[3u32, 2]));
    }

    ops.declare_as::<()>("Not", "The opposite truth value.")
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .run(|_, call| map(call, |x: Bool| (!x.get()).into()))
        .onnx_same_name()
        .example(|example| example.values(&[2], &[0, 1]).cast(DType::Bool));

    ops.declare_as::<()>("IsNaN", "Where the value is not a number.")
        .shape(|_, facts| facts.set(0, DType::Bool, facts.dims(0)?))
        .run(|_, call| {
            by_dtype!(call, 0, [f32, f64], T => {
                let x = call.input::<T>(0)?;
                call.output::<Bool>(0, x.shape)?.iter_mut().zip(x.iter()).for_each(|(y, x)| *y = x.is_nan().into());
                Ok(())
            })
        })
        .onnx_same_name()
        .example(|example| example.values(&[2], &[1.0, f32::NAN]));
}
