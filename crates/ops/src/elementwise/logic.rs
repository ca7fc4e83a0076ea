//! Comparisons, and operators on truth values and bits.

use demitasse_runtime::onnx::Wire;
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{Bool, DType, Extents, Number, by_size};

use crate::elementwise::arithmetic::binary;
use crate::support::broadcast::{Broadcast, combine};
use crate::support::unary::map;

#[derive(Arguments)]
struct Where {
    #[default(false)]
    broadcast_on_rows: bool,
}

/// Which of less, equal, greater and unordered make a comparison true.
#[derive(Clone, Copy)]
struct Outcomes([bool; 4]);

fn compare<T: Number>(
    rule: &Broadcast,
    call: &Call<'_>,
    Outcomes([less, equal, greater, unordered]): Outcomes,
) -> Result<()> {
    combine(rule, call, move |a: T, b: T| {
        let (lt, eq, gt) = (a < b, a == b, a > b);
        Bool::from((less & lt) | (equal & eq) | (greater & gt) | (unordered & !(lt | eq | gt)))
    })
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
        binary(ops, name, doc, Some(DType::Bool))
            .run(move |rule, call| by_dtype!(call, 0, [f32, f64, i32, i64, Bool], T => compare::<T>(rule, call, Outcomes(outcomes))))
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
            .run(move |rule, call| apply::<Bool>(rule, call, bits))
            .onnx(move |rule, form| form.set(0, form.input(0).combine(name, rule.second_input(form)?)))
            .example(|example| {
                example.values(&[2, 1], &[0, 1]).cast(DType::Bool).values(&[2], &[0, 1]).cast(DType::Bool)
            });
        binary(ops, &format!("Bitwise{name}"), doc, None)
            .run(move |rule, call| by_dtype!(call, 0, [i32, i64, Bool], T => apply::<T>(rule, call, bits)))
            .device(move |rule, form| form.set(0, form.input(0).combine(name, rule.second_input(form)?)))
            .example(|example| example.values(&[2], &[12, -1]).values(&[1], &[10]));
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

    ops.declare::<Where>("`A` where the condition holds and `B` elsewhere, by element or by row.")
        .inputs("condition, A, B")
        .shape_like(&[1])
        .run(select)
        .onnx(|_, form| {
            let axes = form.dims(0)?.len() as i64..form.dims(1)?.len() as i64;
            let condition: Wire =
                if axes.is_empty() { form.input(0) } else { form.input(0).combine("Unsqueeze", form.integers(axes)) };
            form.set(0, form.node("Where", [condition, form.input(1), form.input(2)]))
        })
        .example(|example| example.values(&[2], &[0, 1]).cast(DType::Bool).floats(&[2]).floats(&[2]))
        .example(|example| {
            example
                .values(&[2], &[1, 0])
                .cast(DType::Bool)
                .floats(&[2, 3])
                .floats(&[2, 3])
                .with("broadcast_on_rows", true)
        });
}

fn select(op: &Where, call: &Call<'_>) -> Result<()> {
    let (condition, a, b) = (call.input::<Bool>(0)?, call.tensor(1)?, call.tensor(2)?);
    ensure!((a.dtype(), a.shape()) == (b.dtype(), b.shape()), "{:?} is {b}, but {a} is wanted", call.name(2));
    call.expect_shape(0, a.shape()[..if op.broadcast_on_rows { a.rank().min(1) } else { a.rank() }].dims())?;
    let (result, width) = (call.output_tensor(0, a.dtype(), a.shape())?, (a.len() / condition.len().max(1)).max(1));
    by_size!(a.dtype(), T => {
        let rows = a.bits::<T>()?.chunks(width).zip(b.bits::<T>()?.chunks(width)).zip(condition.iter());
        for (row, ((a, b), holds)) in result.bits_mut::<T>()?.chunks_mut(width).zip(rows) {
            row.clone_from_slice(if holds.get() { a } else { b });
        }
    });
    Ok(())
}
