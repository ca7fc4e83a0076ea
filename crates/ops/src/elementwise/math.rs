//! Mathematical functions of one element.

use std::f32::consts::FRAC_2_SQRT_PI;

use demitasse_kernels::{elementary, math};
use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Registry, fail};
use demitasse_tensor::Number;

use crate::elementwise::activation::clamp;
use crate::support::imported::declare_onnx;
use crate::support::roles::{DeclareRoles, Epilogue};
use crate::support::unary::{DeclareUnary, Unary, map};

/// The arguments of `Scale`.
#[derive(Arguments)]
pub struct Scale {
    /// The factor.
    #[default(1.0)]
    pub scale: f32,
}

#[derive(Arguments)]
struct Logit {
    #[default(1e-6)]
    eps: f32,
}

#[derive(Arguments)]
struct ReplaceNaN {
    #[default(0.0)]
    value: f32,
}

/// The operator `Erf`.
#[derive(Arguments)]
pub struct Erf {}

/// The operator `Exp`.
#[derive(Arguments)]
pub struct Exp {}

/// The operator `Log`.
#[derive(Arguments)]
pub struct Log {}

/// The operator `Sqr`.
#[derive(Arguments)]
pub struct Sqr {}

/// The operator `Sqrt`.
#[derive(Arguments)]
pub struct Sqrt {}

pub(super) fn register(ops: &Registry) {
    ops.unary::<ReplaceNaN>("`value` in place of what is not a number.")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => map(call, |x: T| if x.is_nan() { T::from_f64(op.value.into()) } else { x })))
        .no_gradient()
        .onnx(|op, form| form.set(0, form.node("Where", [form.input(0).apply("IsNaN"), form.scalar(op.value)?, form.input(0)])));

    ops.declare_as::<Scale>("ScaleBlobs", "Multiplies each input by `scale`.")
        .inputs("X...")
        .outputs("Y...")
        .updates_if(|input, output| input == output)
        .run(|op, call| {
            (0..call.output_count().max(call.input_count())).try_for_each(|index| {
                call.update::<f32>(index, index).map(|y| y.iter_mut().for_each(|y| *y *= op.scale))
            })
        })
        .shape(|_, facts| (0..facts.input_count()).try_for_each(|index| facts.set_like(index, index)))
        .onnx(|op, form| {
            (0..form.input_count())
                .try_for_each(|index| form.set(index, form.input(index).combine("Mul", form.scalar(op.scale)?)))
        })
        .example(|example| example.floats(&[2]).floats(&[3]).with("scale", 1.5).outputs(2));

    register_signs(ops);
    register_powers(ops);
    register_exponentials(ops);
    register_angles(ops);
    register_onnx_only(ops);
}

fn sign<T: Number>(x: T) -> T {
    T::from_i64(i64::from(x > T::default()) - i64::from(x < T::default()))
}

fn register_signs(ops: &Registry) {
    ops.unary_as::<()>("Negative", "`-x`.")
        .run(|_, call| by_dtype!(call, 0, T => map(call, |x: T| x.times(T::from_i64(-1)))))
        .gradient(|gradient| gradient.add("Negative", &[OutGrad(0)], &[InGrad(0)]).map(drop))
        .onnx_as("Neg");

    ops.unary_as::<()>("Abs", "The absolute value.")
        .run(|_, call| by_dtype!(call, 0, T => map(call, |x: T| x.times(sign(x)))))
        .backward_from_input(|_, x, dy| sign(x) * dy)
        .onnx_same_name()
        .signed_example();

    ops.unary_as::<()>("Sign", "-1, 0 or 1, by the sign.")
        .run(|_, call| by_dtype!(call, 0, T => map(call, sign::<T>)))
        .onnx_same_name()
        .signed_example();

    ops.unary_as::<()>("Floor", "Rounds down.")
        .forward_floats(f32::floor, f64::floor)
        .onnx_same_name()
        .signed_example();
    ops.unary_as::<()>("Ceil", "Rounds up.").forward_floats(f32::ceil, f64::ceil).onnx_same_name().signed_example();

    ops.unary::<Scale>("Multiplies by `scale`.")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => map(call, |x: T| T::from(op.scale) * x)))
        .gradient(|gradient| gradient.add("Scale", &[OutGrad(0)], &[InGrad(0)]).map(drop))
        .onnx(|op, form| form.set(0, form.input(0).combine("Mul", form.scalar(op.scale)?)))
        .epilogue(|op, image| Some(Epilogue::scale(vec![op.scale; image.channels()])))
        .example(|example| example.floats(&[4]).with("scale", -2.5));
}

fn register_powers(ops: &Registry) {
    // Caffe2 doubles the incoming gradient in place, which corrupts it for any other operator that shares it.
    ops.unary::<Sqr>("`x * x`.")
        .forward(|_, x| x * x)
        .gradient(|gradient| {
            gradient.add("Mul", &[OutGrad(0), In(0)], &[InGrad(0)])?;
            gradient.add("Scale", &[InGrad(0)], &[InGrad(0)])?.arg.push(Argument::new("scale", 2.0));
            Ok(())
        })
        .onnx(|_, form| form.set(0, form.input(0).combine("Mul", form.input(0))));

    ops.unary::<Sqrt>("The square root.")
        .forward_floats(f32::sqrt, f64::sqrt)
        .gradient(|gradient| {
            gradient.add("Scale", &[OutGrad(0)], &[InGrad(0)])?.arg.push(Argument::new("scale", 0.5));
            gradient.add("Div", &[InGrad(0), Out(0)], &[InGrad(0)]).map(drop)
        })
        .onnx_same_name();

    ops.unary_as::<()>("Rsqrt", "`1 / sqrt(x)`.")
        .forward(|_, x| x.sqrt().recip())
        .backward(&[OutGrad(0), Out(0)], |_, y, dy| -0.5 * dy * y * y * y)
        .device_gradient(|_, form| form.set(0, form.input(0) * form.input(1).combine("Pow", form.scalar(3)?) * -0.5))
        .onnx(|_, form| form.set(0, form.input(0).apply("Sqrt").apply("Reciprocal")));

    ops.unary_as::<()>("Reciprocal", "`1 / x`.")
        .forward(|_, x| x.recip())
        .backward_from_output(|_, y, dy| -dy * y * y)
        .device_from_output(|_, y, dy| (dy * y * y).apply("Neg"))
        .onnx_same_name();

    ops.unary_as::<()>("Cube", "`x * x * x`.")
        .run(|_, call| by_dtype!(call, 0, T => map(call, |x: T| x.times(x).times(x))))
        .backward(&[OutGrad(0), In(0)], |_, x, dy| 3.0 * x * x * dy)
        .onnx(|_, form| form.set(0, form.input(0).combine("Mul", form.input(0)).combine("Mul", form.input(0))));

    ops.unary_as::<()>("Cbrt", "The cube root.")
        .forward(|_, x| x.cbrt())
        .backward(&[OutGrad(0), Out(0)], |_, y, dy| dy / (3.0 * y * y))
        .device_gradient(|_, form| form.set(0, form.input(0) / (form.input(1) * form.input(1) * 3.0)))
        .onnx(|_, form| {
            let root = form.input(0).apply("Abs").combine("Pow", form.scalar(1.0 / 3.0)?);
            form.set(0, form.input(0).apply("Sign").combine("Mul", root))
        })
        .example(|example| example.between(&[5], -2.0, -1.0));
}

fn register_exponentials(ops: &Registry) {
    ops.unary::<Exp>("The exponential.")
        .forward_float_slices(math::exp, math::exp_in_place, f64::exp)
        .gradient(|gradient| gradient.add("Mul", &[Out(0), OutGrad(0)], &[InGrad(0)]).map(drop))
        .onnx_same_name();

    ops.unary::<Log>("The natural logarithm.")
        .forward_floats_in_place(elementary::ln_in_place, f64::ln)
        .gradient(|gradient| gradient.add("Div", &[OutGrad(0), In(0)], &[InGrad(0)]).map(drop))
        .onnx_same_name();

    ops.unary_as::<()>("Log1p", "`log(1 + x)`, exact near zero.")
        .forward_floats(f32::ln_1p, f64::ln_1p)
        .backward_from_input(|_, x, dy| dy / (1.0 + x))
        .onnx(|_, form| form.set(0, form.input(0).combine("Add", form.scalar(1)?).apply("Log")));

    let logit = |x: f32| (x / (1.0 - x)).ln();
    ops.unary::<Logit>("`log(x / (1 - x))`, with `x` kept at least `eps` away from zero and one.")
        .run(move |op, call| match op.eps {
            eps if eps > 0.0 && eps < 0.5 => map(call, |x| logit(clamp(x, eps, 1.0 - eps))),
            eps => fail!("eps is {eps}, but must lie between 0 and 0.5"),
        })
        .backward_from_input(|op, x, dy| if x < op.eps || x > 1.0 - op.eps { 0.0 } else { dy / (x * (1.0 - x)) })
        .onnx(|op, form| {
            let x = form.node("Clip", [form.input(0), form.scalar(op.eps)?, form.scalar(1.0 - op.eps)?]);
            form.set(0, x.combine("Div", form.scalar(1)?.combine("Sub", x)).apply("Log"))
        });

    ops.unary::<Erf>("The error function.")
        .forward_float_slices(math::erf, math::erf_in_place, libm::erf)
        .backward_from_input(|_, x, dy| dy * FRAC_2_SQRT_PI * (-x * x).exp())
        .onnx_same_name();
}

fn register_angles(ops: &Registry) {
    /// A name, a doc line, the function in both precisions, and its derivative.
    type Row = (&'static str, &'static str, fn(&mut [f32]), fn(f64) -> f64, fn(f32) -> f32);
    fn each(values: &mut [f32], function: impl Fn(f32) -> f32) {
        values.iter_mut().for_each(|x| *x = function(*x));
    }
    let functions: [Row; 8] = [
        ("Sin", "The sine.", elementary::sin_in_place, f64::sin, f32::cos),
        ("Cos", "The cosine.", elementary::cos_in_place, f64::cos, |x| -x.sin()),
        ("Tan", "The tangent.", |x| each(x, f32::tan), f64::tan, |x| x.cos().powi(-2)),
        ("Asin", "The inverse sine.", |x| each(x, f32::asin), f64::asin, |x| (1.0 - x * x).sqrt().recip()),
        ("Acos", "The inverse cosine.", |x| each(x, f32::acos), f64::acos, |x| -(1.0 - x * x).sqrt().recip()),
        ("Atan", "The inverse tangent.", |x| each(x, f32::atan), f64::atan, |x| (1.0 + x * x).recip()),
        ("Sinh", "The hyperbolic sine.", |x| each(x, f32::sinh), f64::sinh, f32::cosh),
        ("Cosh", "The hyperbolic cosine.", |x| each(x, f32::cosh), f64::cosh, f32::sinh),
    ];
    for (name, doc, single, double, derivative) in functions {
        let inputs = if name.ends_with('h') { &[OutGrad(0), In(0)] } else { &[In(0), OutGrad(0)] };
        ops.unary_as::<()>(name, doc)
            .forward_floats_in_place(single, double)
            .backward(inputs, move |_, x, dy| dy * derivative(x))
            .onnx_same_name();
    }
}

/// The functions that ONNX has and Caffe2 lacks. Each is computed in float64.
fn register_onnx_only(ops: &Registry) {
    let declare = |name, function: fn(f64) -> f64, low: f32| {
        declare_onnx::<()>(ops, name, "X")
            .elementwise()
            .updates(&[(0, 0)])
            .shape_like(&[0])
            .run(
                move |_, call| by_dtype!(call, 0, [f32, f64], T => map(call, |x: T| T::from_f64(function(x.to_f64())))),
            )
            .onnx_as(name)
            .example(move |example| example.between(&[2, 3], low, low + 0.8))
    };
    declare("Acosh", f64::acosh, 1.1);
    declare("Asinh", f64::asinh, 0.1);
    declare("Atanh", f64::atanh, 0.1);
    declare("Round", f64::round_ties_even, 0.1)
        .run(|_, call| by_dtype!(call, 0, [f32, f64], T => map(call, T::round_ties_even)));
    declare("Expm1", f64::exp_m1, 0.1)
        .onnx(|_, form| form.set(0, form.input(0).apply("Exp").combine("Sub", form.scalar(1)?)));
}
