//! Activation functions.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use demitasse_kernels::math::Curve;
use demitasse_kernels::{Scratch, math, parallel_chunks_mut};
use demitasse_runtime::Port::{In, Out, OutGrad};
use demitasse_runtime::onnx::Wire;
use demitasse_runtime::{Arguments, Call, OperatorDef, Registry, Result, ensure};
use demitasse_tensor::{Dim, Dims};

use crate::support::axes::resolve_axis;
use crate::support::compose::{Val, op};
use crate::support::roles::{Activation, DeclareRoles, Epilogue};
use crate::support::unary::{DeclareUnary, Unary, map_slices};

/// The arguments of `LeakyRelu`.
#[derive(Arguments)]
pub struct LeakyRelu {
    /// The slope below zero.
    #[default(0.01)]
    pub alpha: f32,
}

/// The arguments of `Clip`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct Clip {
    #[default(f32::MIN)]
    pub min: f32,
    #[default(f32::MAX)]
    pub max: f32,
}

/// The arguments of `ReluN`.
#[derive(Arguments)]
pub struct ReluN {
    /// The upper bound.
    #[default(6.0)]
    pub n: f32,
}

#[derive(Arguments)]
struct Alpha {
    #[default(1.0)]
    alpha: f32,
}

#[derive(Arguments)]
struct Selu {
    #[default(1.6732632)]
    alpha: f32,
    #[default(1.050701)]
    scale: f32,
}

/// The arguments of `HardSigmoid`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct HardSigmoid {
    #[default(0.2)]
    pub alpha: f32,
    #[default(0.5)]
    pub beta: f32,
}

/// The arguments of `HardSwish`.
#[derive(Arguments)]
pub struct HardSwish {
    #[flatten]
    gate: HardSigmoid,
}

impl HardSwish {
    const KIND: &str = "onnx::HardSwish";

    /// The operator that multiplies its input by this gate of it.
    pub fn gated_by(gate: &HardSigmoid) -> OperatorDef {
        op(Self::KIND).with("alpha", gate.alpha).with("beta", gate.beta)
    }

    fn decompose<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let gate = op("HardSigmoid").with("alpha", self.gate.alpha).with("beta", self.gate.beta);
        Ok(vec![inputs[0] * inputs[0].through(gate)])
    }
}

/// The operator `Sigmoid`.
#[derive(Arguments)]
pub struct Sigmoid {}

/// The operator `Swish`.
#[derive(Arguments)]
pub struct Swish {}

/// The arguments of `Gelu`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct Gelu {
    #[default(false)]
    pub fast_gelu: bool,
}

/// Unlike `f32::clamp`, this cannot panic; like it, it lets NaN through.
#[inline(always)]
pub fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x < low { low } else { x };
    if x > high { high } else { x }
}

#[inline(always)]
fn gate(open: bool, value: f32) -> f32 {
    if open { value } else { 0.0 }
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

#[derive(Arguments)]
struct Glu {
    #[default(-1)]
    dim: i64,
}

impl Glu {
    fn halved(&self, dims: &[Dim]) -> Result<Dims> {
        let axis = resolve_axis(self.dim, dims.len())?;
        let mut dims = Dims::from_slice(dims);
        ensure!(dims[axis].known().is_none_or(|size| size % 2 == 0), "axis {axis} of {dims:?} cannot be halved");
        dims[axis] = dims[axis].map(|size| Some(size / 2));
        Ok(dims)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let y = call.output::<f32>(0, self.halved(call.dims(0)?)?)?;
        let half = (x.shape[resolve_axis(self.dim, x.shape.len())?..].iter().product::<usize>() / 2).max(1);
        for (y, (values, gates)) in y.chunks_mut(half).zip(x.chunks(2 * half).map(|block| block.split_at(half))) {
            math::sigmoid(gates, y);
            y.iter_mut().zip(values).for_each(|(y, value)| *y *= value);
        }
        Ok(())
    }
}

fn is_between<'f, 'a>(y: Wire<'f, 'a>, low: f32, high: f32) -> Wire<'f, 'a> {
    y.compared("Greater", low).combine("And", y.compared("Less", high))
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Glu>("The first half along `dim`, times the sigmoid of the second.")
        .run(Glu::run)
        .shape_from(Glu::halved)
        .onnx(|op, form| {
            let halves = form.input(0).apply("Split").with("axis", op.dim).outputs(2);
            form.set(0, halves[0].combine("Mul", halves[1].apply("Sigmoid")))
        })
        .example(|example| example.floats(&[2, 4, 3]).with("dim", 1));

    register_piecewise(ops);
    register_smooth(ops);
    register_gated(ops);
}

fn register_piecewise(ops: &Registry) {
    ops.unary_as::<()>("Relu", "Replaces negative values by zero.")
        .forward(|_, x| if x < 0.0 { 0.0 } else { x })
        .backward_from_output(|_, y, dy| gate(y > 0.0, dy))
        .device_from_output(|_, y, dy| y.combine("ReluGradient", dy))
        .onnx_same_name()
        .activation(|_| Activation::RELU)
        .signed_example();

    ops.unary::<LeakyRelu>("Keeps positive values and scales the others by `alpha`.")
        .forward(|op, x| if x > 0.0 { x } else { op.alpha * x })
        .backward_from_output(|op, y, dy| if y > 0.0 { dy } else { op.alpha * dy })
        .device_from_output(|op, y, dy| y.compared("Greater", 0.0).select(dy, dy * op.alpha))
        .onnx(|op, form| form.set(0, form.input(0).apply("LeakyRelu").with("alpha", op.alpha)))
        .epilogue(|op, image| Some(Epilogue::activation(Activation::Slopes(vec![op.alpha; image.channels()]))))
        .example(|example| example.floats(&[4, 5]).with("alpha", 0.3));

    ops.unary_as::<Alpha>("ThresholdedRelu", "Keeps values above `alpha` and replaces the others by zero.")
        .forward(|op, x| gate(x > op.alpha, x))
        .backward_from_output(|_, y, dy| gate(y != 0.0, dy))
        .device_from_output(|_, y, dy| dy.kept_if(y.compared("Equal", 0.0).apply("Not")))
        .onnx(|op, form| form.set(0, form.input(0).apply("ThresholdedRelu").with("alpha", op.alpha)))
        .signed_example();

    ops.unary::<Clip>("Limits values to the range from `min` to `max`.")
        .forward(|op, x| clamp(x, op.min, op.max))
        .backward_from_output(|op, y, dy| gate(y > op.min && y < op.max, dy))
        .device_from_output(|op, y, dy| dy.kept_if(is_between(y, op.min, op.max)))
        .onnx(|op, form| form.set(0, form.node("Clip", [form.input(0), form.scalar(op.min)?, form.scalar(op.max)?])))
        .activation(|op| Activation::Clamp { min: op.min, max: op.max })
        .example(|example| example.floats(&[4, 5]).with("min", -1.0).with("max", 0.6));

    ops.unary::<ReluN>("Limits values to the range from zero to `n`.")
        .forward(|op, x| clamp(x, 0.0, op.n))
        .backward_from_output(|op, y, dy| gate(y > 0.0 && y < op.n, dy))
        .device_from_output(|op, y, dy| dy.kept_if(is_between(y, 0.0, op.n)))
        .onnx(|op, form| form.set(0, form.node("Clip", [form.input(0), form.scalar(0)?, form.scalar(op.n)?])))
        .activation(|op| Activation::Clamp { min: 0.0, max: op.n })
        .example(|example| example.floats(&[4, 5]).with("n", 1.0));

    ops.unary::<HardSigmoid>("`alpha * x + beta`, limited to the range from zero to one.")
        .forward(|op, x| clamp(op.alpha * x + op.beta, 0.0, 1.0))
        .backward_from_output(|op, y, dy| gate(y > 0.0 && y < 1.0, op.alpha * dy))
        .device_from_output(|op, y, dy| (dy * op.alpha).kept_if(is_between(y, 0.0, 1.0)))
        .onnx(|op, form| form.set(0, form.input(0).apply("HardSigmoid").with("alpha", op.alpha).with("beta", op.beta)))
        .example(|example| example.floats(&[4, 5]).with("alpha", 0.5));
}

fn register_smooth(ops: &Registry) {
    ops.unary::<Sigmoid>("`1 / (1 + exp(-x))`.")
        .forward_slices(math::sigmoid, math::sigmoid_in_place)
        .backward_from_output(|_, y, dy| dy * y * (1.0 - y))
        .device_from_output(|_, y, dy| y.combine("SigmoidGradient", dy))
        .onnx_same_name();

    ops.unary_as::<()>("Tanh", "The hyperbolic tangent.")
        .forward_float_slices(math::tanh, math::tanh_in_place, f64::tanh)
        .backward_from_output(|_, y, dy| dy * (1.0 - y * y))
        .device_from_output(|_, y, dy| y.combine("TanhGradient", dy))
        .onnx_same_name();

    ops.unary_as::<Alpha>("Elu", "Keeps positive values, and gives `alpha * (exp(x) - 1)` for the others.")
        .forward(|op, x| if x < 0.0 { op.alpha * x.exp_m1() } else { x })
        .backward_from_output(|op, y, dy| if y < 0.0 { dy * (y + op.alpha) } else { dy })
        .device_from_output(|op, y, dy| y.compared("Less", 0.0).select(dy * (y + op.alpha), dy))
        .onnx(|op, form| form.set(0, form.input(0).apply("Elu").with("alpha", op.alpha)))
        .signed_example();

    ops.unary::<Selu>("`Elu`, multiplied by `scale`.")
        .forward(|op, x| op.scale * if x > 0.0 { x } else { op.alpha * x.exp_m1() })
        .backward_from_output(|op, y, dy| dy * if y > 0.0 { op.scale } else { y + op.scale * op.alpha })
        .device_from_output(|op, y, dy| {
            y.compared("Greater", 0.0).select(dy * op.scale, dy * (y + op.scale * op.alpha))
        })
        .onnx(|op, form| form.set(0, form.input(0).apply("Selu").with("alpha", op.alpha).with("gamma", op.scale)))
        .signed_example();

    ops.unary_as::<()>("Softplus", "`log(1 + exp(x))`.")
        .forward(|_, x| softplus(x))
        .backward_from_output(|_, y, dy| -dy * (-y).exp_m1())
        .device_from_output(|_, y, dy| dy - dy * y.apply("Neg").apply("Exp"))
        .onnx_same_name()
        .signed_example();

    ops.unary_as::<()>("Softsign", "`x / (1 + |x|)`.")
        .forward(|_, x| x / (1.0 + x.abs()))
        .backward_from_input(|_, x, dy| dy / (1.0 + x.abs()).powi(2))
        .onnx_same_name()
        .signed_example();
}

/// `sqrt(2 / pi)`, and the cubic coefficient, of GELU's approximation by a hyperbolic tangent.
const GELU_SCALE: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f32 = 0.044715;

fn register_gated(ops: &Registry) {
    ops.unary::<Swish>("`x * sigmoid(x)`.")
        .forward_slices(math::swish, math::swish_in_place)
        .backward(&[In(0), Out(0), OutGrad(0)], |_, x, dy| {
            let gate = sigmoid(x);
            dy * gate * (1.0 + x * (1.0 - gate))
        })
        .onnx(|_, form| form.set(0, form.input(0).apply("Sigmoid").combine("Mul", form.input(0))))
        .device(|_, form| form.set(0, form.input(0).apply("FusedSwish")))
        .activation(|_| Activation::Curve(Curve::Swish))
        .signed_example();

    ops.unary_as::<HardSwish>(HardSwish::KIND, "`x` times its `HardSigmoid`.")
        .forward(|op, x| x * clamp(op.gate.alpha * x + op.gate.beta, 0.0, 1.0))
        .activation(|op| Activation::Curve(Curve::HardSwish { slope: op.gate.alpha, offset: op.gate.beta }))
        .decomposition(HardSwish::decompose)
        .device(|op, form| {
            ensure!((op.gate.alpha, op.gate.beta) == (1.0 / 6.0, 0.5), "PyTorch has one gate");
            form.set(0, form.input(0).apply("FusedHardSwish"))
        })
        .example(|example| example.floats(&[4, 5]).with("alpha", 0.5));

    ops.unary_as::<()>("Mish", "`x * tanh(softplus(x))`.")
        .run(|_, call| match call.dtype(0)? {
            demitasse_tensor::DType::F64 => crate::support::unary::map(call, |x: f64| x * x.exp().ln_1p().tanh()),
            _ => gated(call, softplus, math::tanh_in_place, |x, gate| x * gate),
        })
        .backward(&[In(0), Out(0), OutGrad(0)], |_, x, dy| {
            let gate = softplus(x).tanh();
            dy * (gate + x * (1.0 - gate * gate) * sigmoid(x))
        })
        .onnx(|_, form| form.set(0, form.input(0).apply("Softplus").apply("Tanh").combine("Mul", form.input(0))))
        .signed_example();

    let cubic = |x: f32| GELU_SCALE * (x + GELU_CUBIC * x * x * x);
    let blend = |x: f32, odd: f32| 0.5 * x * (1.0 + odd);
    ops.unary::<Gelu>("`x` times the normal distribution's mass below `x`; `fast_gelu` approximates that by a tanh.")
        .run(move |op, call| {
            if op.fast_gelu {
                gated(call, cubic, math::tanh_in_place, blend)
            } else {
                map_slices(call, &math::gelu, &math::gelu_in_place)
            }
        })
        .backward(&[OutGrad(0), In(0)], move |op, x, dy| {
            let (odd, slope) = if op.fast_gelu {
                let odd = cubic(x).tanh();
                (odd, (1.0 - odd * odd) * (1.0 + 3.0 * GELU_CUBIC * x * x))
            } else {
                let mut odd = [x * FRAC_1_SQRT_2];
                math::erf_in_place(&mut odd);
                (odd[0], (-0.5 * x * x).exp())
            };
            0.5 * dy * (1.0 + odd + x * GELU_SCALE * slope)
        })
        .device(|op, form| {
            let approximation = if op.fast_gelu { "tanh" } else { "none" };
            form.set(0, form.input(0).apply("FusedGelu").with("approximate", approximation))
        })
        .onnx(|op, form| {
            let x = form.input(0);
            let odd = if op.fast_gelu {
                let cube = x.combine("Mul", x).combine("Mul", x).combine("Mul", form.scalar(GELU_CUBIC)?);
                x.combine("Add", cube).combine("Mul", form.scalar(GELU_SCALE)?).apply("Tanh")
            } else {
                x.combine("Mul", form.scalar(FRAC_1_SQRT_2)?).apply("Erf")
            };
            form.set(0, odd.combine("Add", form.scalar(1)?).combine("Mul", x).combine("Mul", form.scalar(0.5)?))
        })
        .onnx_since(20, |op, form| {
            form.set(0, form.input(0).apply("Gelu").with("approximate", if op.fast_gelu { "tanh" } else { "none" }))
        })
        .epilogue(|op, _| (!op.fast_gelu).then_some(Epilogue::activation(Activation::Curve(Curve::Gelu))))
        .signed_example()
        .example(|example| example.floats(&[4, 5]).with("fast_gelu", true));
}

/// `after(x, kernel(before(x)))`, a block at a time so that the vector kernel works within the cache.
fn gated(
    call: &Call<'_>,
    before: impl Fn(f32) -> f32 + Sync,
    kernel: fn(&mut [f32]),
    after: impl Fn(f32, f32) -> f32 + Sync,
) -> Result<()> {
    const BLOCK: usize = 1024;
    parallel_chunks_mut(call.update::<f32>(0, 0)?, 1, 8, |_, values| {
        let mut gates = Scratch::<f32>::new(BLOCK);
        for block in values.chunks_mut(BLOCK) {
            let gates = &mut gates[..block.len()];
            gates.iter_mut().zip(&*block).for_each(|(gate, &x)| *gate = before(x));
            kernel(gates);
            block.iter_mut().zip(gates).for_each(|(x, gate)| *x = after(*x, *gate));
        }
    });
    Ok(())
}
