//! Element-wise functions that Caffe2 lacks, or has for fewer types.

use demitasse_runtime::{Arguments, Call, Error, Example, Registry, Result, data_type, ensure};
use demitasse_tensor::{Bool, DType, Dim, Dims, Extents, by_size, filled_vec};

use super::declare;
use super::exact::{ADD, DIV, Exact, MAX, MIN, MUL, Operation};
use crate::support::broadcast::{Broadcast, Walk, align_numpy, combine};
use crate::support::unary::map;

#[derive(Arguments)]
struct Cast {
    to: i32,
}

impl Cast {
    fn dtype(&self) -> Result<DType> {
        data_type::from_onnx(self.to).ok_or_else(|| Error::new(format!("ONNX has no type {}", self.to)))
    }
}

macro_rules! comparison {
    ($sign:tt) => { Operation(|a, b| f64::from(a $sign b), |a, b| Some((a $sign b).into())) };
}

const COMPARISONS: [(&str, Operation); 5] = [
    ("Equal", comparison!(==)),
    ("Less", comparison!(<)),
    ("LessOrEqual", comparison!(<=)),
    ("Greater", comparison!(>)),
    ("GreaterOrEqual", comparison!(>=)),
];

const ARITHMETIC: [(&str, Operation); 11] = [
    ("Add", ADD),
    ("Sub", Operation(|a, b| a - b, |a, b| Some(a - b))),
    ("Mul", MUL),
    ("Div", DIV),
    ("Pow", Operation(f64::powf, integer_power)),
    ("Max", MAX),
    ("Min", MIN),
    ("Mod", Operation(floored_remainder, |a, b| Some((a.checked_rem(b)? + b) % b))),
    ("Fmod", Operation(|a, b| a % b, i128::checked_rem)),
    ("ShiftLeft", Operation(|_, _| f64::NAN, |a, b| Some(if (0..64).contains(&b) { a << b } else { 0 }))),
    ("ShiftRight", Operation(|_, _| f64::NAN, |a, b| Some(a >> if b < 0 { 127 } else { b.min(127) }))),
];

type Function = (&'static str, fn(f64) -> f64);

const FUNCTIONS: [Function; 21] = [
    ("Acos", f64::acos),
    ("Acosh", f64::acosh),
    ("Asin", f64::asin),
    ("Asinh", f64::asinh),
    ("Atan", f64::atan),
    ("Atanh", f64::atanh),
    ("Ceil", f64::ceil),
    ("Cos", f64::cos),
    ("Cosh", f64::cosh),
    ("Erf", libm::erf),
    ("Exp", f64::exp),
    ("Expm1", f64::exp_m1),
    ("Floor", f64::floor),
    ("Log", f64::ln),
    ("Log1p", f64::ln_1p),
    ("Round", f64::round_ties_even),
    ("Sin", f64::sin),
    ("Sinh", f64::sinh),
    ("Sqrt", f64::sqrt),
    ("Tan", f64::tan),
    ("Tanh", f64::tanh),
];

/// A negative power rounds toward zero.
fn integer_power(base: i128, exponent: i128) -> Option<i128> {
    let power = base.wrapping_pow(u32::try_from(exponent.unsigned_abs()).unwrap_or(128 + (exponent & 1) as u32));
    if exponent >= 0 || base.abs() == 1 { Some(power) } else { (base != 0).then_some(0) }
}

/// The remainder with the divisor's sign.
fn floored_remainder(a: f64, b: f64) -> f64 {
    match a % b {
        0.0 => 0f64.copysign(b),
        rest if (rest < 0.0) != (b < 0.0) => rest + b,
        rest => rest,
    }
}

fn binary(call: &Call<'_>, operation: Operation, dtype: Option<DType>) -> Result<()> {
    let (a, b) = (call.tensor(0)?, call.tensor(1)?);
    ensure!(a.dtype() == b.dtype(), "{:?} is {b}, but {} is wanted", call.name(1), a.dtype());
    let aligned = align_numpy(call.dims(0)?, call.dims(1)?)?;
    let output = call.output_tensor(0, dtype.unwrap_or(a.dtype()), &aligned.result)?;
    let (a, b) = (Exact::read(a)?, Exact::read(b)?);
    let (mut results, mut outcome) = (filled_vec(output.len(), Exact::Integer(0))?, Ok(()));
    Walk::new(&aligned.result, [&aligned.a, &aligned.b]).runs(0..output.len(), |run, [in_a, in_b]| {
        let mut pairs = results[run].iter_mut().zip(a[in_a].iter().cycle().zip(b[in_b].iter().cycle()));
        if outcome.is_ok() {
            outcome = pairs.try_for_each(|(y, (&a, &b))| operation.apply(a, b).map(|result| *y = result));
        }
    });
    outcome.and_then(|()| Exact::write(&results, output))
}

/// The shape that three broadcast to, and each of them at its rank.
fn align_three(shapes: [&[Dim]; 3]) -> Result<(Dims, [Dims; 3])> {
    let result = align_numpy(&align_numpy(shapes[0], shapes[1])?.result, shapes[2])?.result;
    let pad = |dims: &[Dim]| std::iter::repeat_n(Dim::ONE, result.len() - dims.len()).chain(dims.to_vec()).collect();
    let padded = shapes.map(pad);
    Ok((result, padded))
}

fn select(call: &Call<'_>) -> Result<()> {
    let (condition, a, b) = (call.input::<Bool>(0)?, call.tensor(1)?, call.tensor(2)?);
    ensure!(a.dtype() == b.dtype(), "{:?} is {b}, but {} is wanted", call.name(2), a.dtype());
    let (dims, [first, second, third]) = align_three([call.dims(0)?, call.dims(1)?, call.dims(2)?])?;
    let output = call.output_tensor(0, a.dtype(), &dims)?;
    by_size!(a.dtype(), T => {
        let (a, b, output) = (a.bits::<T>()?, b.bits::<T>()?, output.bits_mut::<T>()?);
        Walk::new(dims.dims(), [&first, &second, &third]).runs(0..output.len(), |run, within| {
            let at = |operand: usize, index: usize| (within[operand].start + index).min(within[operand].end - 1);
            for (index, y) in output[run].iter_mut().enumerate() {
                y.clone_from(if condition[at(0, index)].get() { &a[at(1, index)] } else { &b[at(2, index)] });
            }
        });
    });
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    let results = std::iter::repeat(Some(DType::Bool)).zip(COMPARISONS).chain(std::iter::repeat(None).zip(ARITHMETIC));
    for (dtype, (name, operation)) in results {
        let kind = if name.starts_with("Shift") { DType::U32 } else { DType::I32 };
        crate::elementwise::arithmetic::binary(ops, &format!("onnx::{name}"), "ONNX's function of two numbers.", dtype)
            .run(move |rule: &Broadcast, call| match (name, call.dtype(0)?) {
                ("Max", DType::F32) => combine(rule, call, |a: f32, b: f32| if a > b || a.is_nan() { a } else { b }),
                ("Min", DType::F32) => combine(rule, call, |a: f32, b: f32| if a < b || a.is_nan() { a } else { b }),
                ("ShiftLeft" | "ShiftRight", found) if found.is_float() => Err(call.wrong_dtype(0, &[DType::U32])),
                _ => binary(call, operation, dtype),
            })
            .onnx(move |_, form| {
                let node = |kind| form.node(kind, form.inputs());
                let result = match name {
                    "Fmod" => node("Mod").with("fmod", 1),
                    "Mod" if form.dtype(0)?.is_float() => {
                        form.input(0).combine("Sub", node("Div").apply("Floor").combine("Mul", form.input(1)))
                    }
                    "ShiftLeft" => node("BitShift").with("direction", "LEFT"),
                    "ShiftRight" => node("BitShift").with("direction", "RIGHT"),
                    _ => node(name),
                };
                form.set(0, result)
            })
            .example(move |example: Example| {
                example.values(&[2, 1], &[7, 3]).cast(kind).values(&[2], &[3, 2]).cast(kind)
            });
    }

    for (name, function) in FUNCTIONS {
        let low = if name == "Acosh" { 1.1 } else { 0.1 };
        declare::<()>(ops, name, "X")
            .elementwise()
            .updates(&[(0, 0)])
            .shape_like(&[0])
            .run(move |_, call| match call.dtype(0)? {
                DType::F64 => map(call, function),
                _ => map(call, |x: f32| function(x.into()) as f32),
            })
            .onnx(move |_, form| {
                let result = match name {
                    "Expm1" => form.input(0).apply("Exp").combine("Sub", form.scalar(1)?),
                    "Log1p" => form.input(0).combine("Add", form.scalar(1)?).apply("Log"),
                    _ => form.input(0).apply(name),
                };
                form.set(0, result)
            })
            .example(move |example| example.between(&[2, 3], low, low + 0.8));
    }

    declare::<Cast>(ops, "Cast", "X")
        .shape(|op, facts| facts.set(0, op.dtype()?, facts.dims(0)?))
        .run(|op, call| Ok(call.output_tensor(0, op.dtype()?, call.dims(0)?)?.convert_from(call.tensor(0)?)?))
        .onnx(|op, form| form.set(0, form.input(0).cast(op.dtype()?)))
        .example(|example| example.between(&[3], 0.0, 9.0).with("to", data_type::to_onnx(DType::U32)));

    declare::<()>(ops, "Where", "condition, A, B")
        .shape(|_, facts| {
            facts.set(0, facts.dtype(1)?, align_three([facts.dims(0)?, facts.dims(1)?, facts.dims(2)?])?.0)
        })
        .run(|_, call| select(call))
        .onnx_as("Where")
        .example(|example| example.values(&[2, 1], &[0, 1]).cast(DType::Bool).floats(&[3]).floats(&[]));
}
