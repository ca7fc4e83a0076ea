//! Arithmetic on two tensors, with broadcasting.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use demitasse_kernels::elementary::pow_in_place;
use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Declare, Example, Gradient, GradientPorts, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Extents, Number};

use crate::support::broadcast::{Broadcast, Walk, combine, combine_runs, sum_to};
use crate::support::imported::onnx_name;
use crate::support::roles::{Activation, DeclareRoles, Epilogue, Primitive};
use crate::support::unary::{copy_and_change, map_in_place};
use crate::support::wide::{wide_type, widened};

#[derive(Arguments)]
struct Pow {
    exponent: Option<f32>,
    #[flatten]
    rule: Broadcast,
}

fn operands(example: Example, a: &[usize], b: &[usize]) -> Example {
    example.between(a, 0.5, 2.0).between(b, 0.5, 2.0)
}

/// Starts the declaration of a broadcasting operator. Its result has the type `dtype`, or else its inputs'.
pub(crate) fn binary<'r>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    dtype: Option<DType>,
) -> Declare<'r, Broadcast> {
    ops.declare_as::<Broadcast>(name, doc)
        .inputs("A, B")
        .elementwise()
        .shape(move |rule, facts| {
            facts.set(0, dtype.map_or_else(|| facts.dtype(0), Ok)?, rule.align(facts.dims(0)?, facts.dims(1)?)?.result)
        })
        .flops(|_, facts| Ok(facts.output_dims(0)?.volume()))
}

fn arithmetic<'r>(ops: &'r Registry, name: &'static str, doc: &'static str) -> Declare<'r, Broadcast> {
    binary(ops, name, doc, None)
        .alias(onnx_name(name))
        .gradient_operator(&[OutGrad(0), In(0), In(1)], &[InGrad(0), InGrad(1)])
        .onnx(move |rule, form| form.set(0, form.input(0).combine(name, rule.second_input(form)?)))
        .onnx_stand_in(|dtype, opset| (opset < 14 && dtype.is_integer() && dtype.size() < 4).then_some(DType::I32))
        .example(|example| operands(example, &[2, 3], &[2, 3]))
        .example(|example| operands(example, &[2, 1, 4], &[3, 1]))
        .example(|example| operands(example, &[2, 3, 4], &[3]).with("broadcast", 1).with("axis", 1))
        .example(|example| operands(example, &[2, 3], &[1, 1, 1]).with("broadcast", 1))
        .example(|example| example.values(&[3], &[7i64, -7, 9]).values(&[], &[2i64]))
}

fn gradient<'r>(ops: &'r Registry, name: &str) -> Declare<'r, Broadcast> {
    ops.declare_as::<Broadcast>(name, "The gradients of both inputs, each summed over the axes that were broadcast.")
        .inputs("dC, A, B")
        .outputs("dA, dB")
        .shape_like(&[1, 2])
}

pub(super) fn register(ops: &Registry) {
    arithmetic(ops, "Add", "`A + B`.")
        .epilogue(|rule, image| image.sum(Activation::None).or_else(|| rule.per_channel(image).map(Epilogue::shift)))
        .run(|rule, call| by_wide_type!(call, 0, T => combine(rule, call, T::plus)));
    gradient(ops, "AddGradient").run(|rule, call| by_dtype!(call, 0, T => linear_gradient::<T>(rule, call, false)));

    arithmetic(ops, "Sub", "`A - B`.")
        .epilogue(|rule, image| rule.second_per_channel(image, |value| -value).map(Epilogue::shift))
        .run(|rule, call| by_wide_type!(call, 0, T => combine(rule, call, T::minus)));
    gradient(ops, "SubGradient").run(|rule, call| by_dtype!(call, 0, T => linear_gradient::<T>(rule, call, true)));

    arithmetic(ops, "Mul", "`A * B`.")
        .epilogue(|rule, image| rule.per_channel(image).map(Epilogue::scale))
        .primitive(|rule, _| (!rule.is_legacy()).then_some(Primitive::Product))
        .run(|rule, call| by_wide_type!(call, 0, T => combine(rule, call, T::times)));
    gradient(ops, "MulGradient").run(|rule, call| {
        by_dtype!(call, 0, T => chain(rule, call, [0, 1, 2, 0], |dc: T, a, b, _| (dc.times(b), dc.times(a))))
    });

    arithmetic(ops, "Div", "`A / B`. Integers round toward zero.")
        .epilogue(|rule, image| rule.second_per_channel(image, f32::recip).map(Epilogue::scale))
        .run(|rule, call| by_wide_type!(call, 0, T => divide::<T>(rule, call)))
        .gradient_operator(&[OutGrad(0), In(0), In(1), Out(0)], &[InGrad(0), InGrad(1)]);
    // Old nets hold a form with the three inputs B, C and dC.
    gradient(ops, "DivGradient")
        .inputs("dC, A, B, C?")
        .shape(|_, facts| {
            facts.set_like(0, 1)?;
            facts.set_like(1, if facts.input_count() == 3 { 0 } else { 2 })
        })
        .run(|rule, call| {
            let positions = if call.input_count() == 3 { [2, 1, 0, 1] } else { [0, 1, 2, 3] };
            by_dtype!(call, 0, T => chain(rule, call, positions, |dc: T, _, b, c| {
                (dc.over(b), T::default().minus(dc.times(c).over(b)))
            }))
        });

    register_pow(ops);

    ops.declare_as::<Broadcast>("SumReduceLike", "Sums `A` down to the shape of `B`: the reverse of `broadcast=1`.")
        .inputs("A, B")
        .shape(|_, facts| facts.set(0, facts.dtype(0)?, facts.dims(1)?))
        .run(|rule, call| {
            let aligned = rule.align_legacy(call.dims(0)?, call.dims(1)?)?;
            by_dtype!(call, 0, T => sum_to(&call.input::<T>(0)?, &aligned.a, call.output(0, call.dims(1)?)?, &aligned.b));
            Ok(())
        })
        .onnx(|rule, form| {
            let kept = rule.align_legacy(form.dims(0)?, form.dims(1)?)?.b;
            let axes = form.integers((0..kept.len()).filter(|&axis| kept[axis] == 1).map(|axis| axis as i64));
            let sums = form.input(0).combine("ReduceSum", axes).with("noop_with_empty_axes", 1);
            form.set(0, sums.reshape_to(form.input(1).apply("Shape")))
        })
        .example(|example| example.floats(&[2, 3, 4]).floats(&[3]).with("axis", 1));
}

fn register_pow(ops: &Registry) {
    ops.declare::<Pow>("Raises `X` to the power `exponent`, which is an argument or a second input.")
        .inputs("X, exponent?")
        .shape(|op, facts| match facts.input_count() {
            1 => facts.set_like(0, 0),
            _ => facts.set(0, facts.dtype(0)?, op.rule.align(facts.dims(0)?, facts.dims(1)?)?.result),
        })
        .run(|op, call| match (op.exponent, call.input_count()) {
            (Some(exponent), 1) => map_in_place(call, &|values| pow_in_place(values, exponent)),
            (None, 2) => {
                let is_natural = call.dtype(1)?.is_float() || call.integers(1)?.iter().all(|&exponent| exponent >= 0);
                ensure!(is_natural, "{:?} holds a negative exponent, which needs floating-point numbers", call.name(1));
                power(&op.rule, call)
            }
            _ => fail!("the exponent must be given once, as an argument or as a second input"),
        })
        .gradient(pow_gradient)
        .gradient_ports(|_| Some(GradientPorts::new([OutGrad(0), In(0), In(1), Out(0)], [InGrad(0), InGrad(1)])))
        .onnx(|op, form| {
            let exponent = op.exponent.map_or_else(|| op.rule.second_input(form), |exponent| form.scalar(exponent))?;
            form.set(0, form.input(0).combine("Pow", exponent))
        })
        .example(|example| example.between(&[2, 3], 0.5, 2.0).with("exponent", -1.5))
        .example(|example| operands(example, &[2, 3], &[2]).with("broadcast", 1).with("axis", 0));

    binary(ops, "onnx::Pow", "`A` to the power `B`. A negative power of an integer rounds toward zero.", None)
        .run(power)
        .onnx_as("Pow")
        .example(|example| operands(example, &[2, 1], &[3]))
        .example(|example| example.values(&[2, 1], &[7, 3]).values(&[2], &[3, 2]));

    gradient(ops, "PowGradient").inputs("dC, A, B, C").run(|rule, call| {
        // Where the power is constant its slope is zero, though the general rules would give NaN at zero.
        by_dtype!(call, 0, [f32, f64], T => chain(rule, call, [0, 1, 2, 3], |dc: T, a, b, c| {
            let by_base = if b == 0.0 { 0.0 } else { b * a.powf(b - 1.0) };
            (dc * by_base, if a == 0.0 && b >= 0.0 { 0.0 } else { dc * c * a.ln() })
        }))
    });
}

fn power(rule: &Broadcast, call: &Call<'_>) -> Result<()> {
    match wide_type(call, 0)? {
        DType::F32 => combine_runs(rule, call, &float_powers),
        DType::F64 => combine(rule, call, f64::powf),
        DType::U64 => integer_powers::<u64>(rule, call),
        _ => integer_powers::<i64>(rule, call),
    }
}

/// Each operand is as long as the result, or is a single element.
fn float_powers(bases: &[f32], exponents: &[f32], powers: &mut [f32]) {
    if let &[exponent] = exponents {
        return copy_and_change(bases, powers, &|values| pow_in_place(values, exponent));
    }
    for ((power, base), &exponent) in powers.iter_mut().zip(bases.iter().cycle()).zip(exponents) {
        *power = base.powf(exponent);
    }
}

fn integer_powers<T: Number>(rule: &Broadcast, call: &Call<'_>) -> Result<()> {
    let divides_by_zero = AtomicBool::new(false);
    combine(rule, call, |base: T, exponent: T| {
        if base == T::default() && exponent < T::default() {
            divides_by_zero.store(true, Relaxed);
        }
        integer_power(base, exponent)
    })?;
    ensure!(!divides_by_zero.into_inner(), "an integer zero is raised to a negative power");
    Ok(())
}

/// The power by repeated squaring, which wraps. A negative power rounds toward zero.
fn integer_power<T: Number>(base: T, exponent: T) -> T {
    // Only 1 and -1 have a reciprocal that is not zero, and each is its own.
    if exponent < T::default() && base.to_i64().unsigned_abs() != 1 {
        return T::default();
    }
    let bits = exponent.to_i64();
    let mut power = T::from_i64(1);
    for bit in (0..i64::BITS - bits.leading_zeros()).rev() {
        power = power.times(power);
        if (bits >> bit) & 1 == 1 {
            power = power.times(base);
        }
    }
    power
}

fn pow_gradient(gradient: &mut Gradient<'_>) -> Result<()> {
    let Some(exponent) = gradient.arguments::<Pow>()?.exponent else {
        return gradient.add("PowGradient", &[OutGrad(0), In(0), In(1), Out(0)], &[InGrad(0), InGrad(1)]).map(drop);
    };
    // The slope of a constant is zero even at zero, where the general rule would give NaN.
    let lowered = if exponent == 0.0 { 0.0 } else { exponent - 1.0 };
    gradient.omit_arguments().add("Pow", &[In(0)], &[InGrad(0)])?.arg.push(Argument::new("exponent", lowered));
    gradient.add("Mul", &[InGrad(0), OutGrad(0)], &[InGrad(0)])?;
    gradient.add("Scale", &[InGrad(0)], &[InGrad(0)])?.arg.push(Argument::new("scale", exponent));
    Ok(())
}

pub(super) fn expect_no_integer_zero<T: Number>(call: &Call<'_>, divisors: usize) -> Result<()> {
    let has_zero = !T::DTYPE.is_float() && widened::<T>(call, divisors)?.as_slice()?.contains(&T::default());
    ensure!(!has_zero, "{:?} holds an integer zero", call.name(divisors));
    Ok(())
}

fn divide<T: Number>(rule: &Broadcast, call: &Call<'_>) -> Result<()> {
    expect_no_integer_zero::<T>(call, 1)?;
    combine(rule, call, T::over)
}

/// The gradient of a sum or a difference, which needs only the shapes of the operands.
fn linear_gradient<T: Number>(rule: &Broadcast, call: &Call<'_>, subtracts: bool) -> Result<()> {
    let dc = call.input::<T>(0)?;
    let aligned = rule.align(call.dims(1)?, call.dims(2)?)?;
    call.expect_shape(0, &aligned.result)?;
    sum_to(&dc, &aligned.result, call.output(0, call.dims(1)?)?, &aligned.a);
    let db = call.output::<T>(1, call.dims(2)?)?;
    sum_to(&dc, &aligned.result, db, &aligned.b);
    if subtracts {
        db.iter_mut().for_each(|value| *value = T::default().minus(*value));
    }
    Ok(())
}

/// Accumulates both gradients from `terms(dc, a, b, c)`. `positions` says which inputs those four are.
fn chain<T: Number>(
    rule: &Broadcast,
    call: &Call<'_>,
    positions: [usize; 4],
    terms: impl Fn(T, T, T, T) -> (T, T),
) -> Result<()> {
    let [dc, a, b, c] = positions.map(|position| call.input::<T>(position));
    let (dc, a, b, c) = (dc?, a?, b?, c?);
    let aligned = rule.align(a.shape.dims(), b.shape.dims())?;
    call.expect_shape(positions[0], &aligned.result)?;
    call.expect_shape(positions[3], &aligned.result)?;
    let da = call.output::<T>(0, a.shape)?;
    let db = call.output::<T>(1, b.shape)?;
    da.fill(T::default());
    db.fill(T::default());
    Walk::new(&aligned.result, [&aligned.a, &aligned.b]).runs(0..dc.len(), |run, [in_a, in_b]| {
        let a_step = usize::from(in_a.len() > 1);
        let b_step = usize::from(in_b.len() > 1);
        for (offset, index) in run.enumerate() {
            let i = in_a.start + offset * a_step;
            let j = in_b.start + offset * b_step;
            let (for_a, for_b) = terms(dc[index], a[i], b[j], c[index]);
            da[i] = da[i].plus(for_a);
            db[j] = db[j].plus(for_b);
        }
    });
    Ok(())
}
