//! Element-wise operators on any number of tensors of one shape.

use demitasse_kernels::{parallel_chunks_mut, vectorized};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Declare, GradientPorts, Registry, Result, ensure};
use demitasse_tensor::{Dim, Extents, Number};
use smallvec::SmallVec;

use super::arithmetic::binary;
use crate::optimizer::device;
use crate::support::broadcast;
use crate::support::imported::onnx_name;
use crate::support::ordering::{maximum, minimum};
use crate::support::roles::{Activation, DeclareRoles};
use crate::support::unary::source_and_target;

#[derive(Arguments)]
struct WeightedSum {
    #[default(false)]
    grad_on_w: bool,
}

/// The inputs at these positions, each of which must have the shape of the first input.
fn alike<'a, T: Number>(call: &Call<'a>, inputs: impl Iterator<Item = usize>) -> Result<SmallVec<[&'a [T]; 8]>> {
    inputs
        .map(|input| call.expect_shape(input, call.dims(0)?).and_then(|()| Ok(call.input::<T>(input)?.data)))
        .collect()
}

/// Writes `finish` of the fold of all inputs by `step`, which also gets the position of the input.
fn fold<T: Number>(
    call: &Call<'_>,
    others: &[&[T]],
    start: impl Fn(T) -> T + Sync,
    step: impl Fn(T, T, usize) -> T + Sync,
    finish: impl Fn(T) -> T + Sync,
) -> Result<()> {
    /// The number of elements summed at a time, so that the running totals stay in the first-level cache.
    const BLOCK: usize = 2048;
    let (first, result) = source_and_target(call.transform::<T>(0, 0)?);
    parallel_chunks_mut(result, 1, 1 + others.len(), |range, result| {
        vectorized(
            #[inline(always)]
            || {
                for (at, totals) in range.step_by(BLOCK).zip(result.chunks_mut(BLOCK)) {
                    match first {
                        Some(first) => totals.iter_mut().zip(&first[at..]).for_each(|(total, &x)| *total = start(x)),
                        None => totals.iter_mut().for_each(|total| *total = start(*total)),
                    }
                    for (position, other) in others.iter().enumerate() {
                        totals.iter_mut().zip(&other[at..]).for_each(|(total, &x)| *total = step(*total, x, position));
                    }
                    totals.iter_mut().for_each(|total| *total = finish(*total));
                }
            },
        );
    });
    Ok(())
}

fn combine<T: Number>(call: &Call<'_>, step: impl Fn(T, T) -> T + Sync, finish: impl Fn(T) -> T + Sync) -> Result<()> {
    fold(call, &alike(call, 1..call.input_count())?, |x| x, |total, x, _| step(total, x), finish)
}

fn variadic<'r, A: Arguments>(ops: &'r Registry, name: &str, doc: &'static str) -> Declare<'r, A> {
    ops.declare_as::<A>(name, doc)
        .inputs("X...")
        .elementwise()
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .flops(|_, facts| Ok(facts.dims(0)?.volume() * Dim::from(facts.input_count() - 1)))
}

fn three(example: demitasse_runtime::Example) -> demitasse_runtime::Example {
    example.floats(&[2, 3]).floats(&[2, 3]).floats(&[2, 3])
}

pub(super) fn register(ops: &Registry) {
    variadic::<()>(ops, "Sum", "The sum of the tensors.")
        .alias("SumInt")
        .epilogue(|_, image| image.sum(Activation::None))
        .run(|_, call| by_dtype!(call, 0, T => combine(call, T::plus, |x| x)))
        .gradient(|gradient| {
            (0..gradient.input_count())
                .for_each(|input| gradient.set_input_grad(input, gradient.output_grad(0).clone()));
            Ok(())
        })
        .onnx(|_, form| {
            form.set(0, form.inputs().into_iter().reduce(|a, b| a.combine("Add", b)).unwrap_or(form.absent()))
        })
        .example(three);

    variadic::<()>(ops, "SumRelu", "`Sum`, and then `Relu`.")
        .epilogue(|_, image| image.sum(Activation::RELU))
        .run(|_, call| by_dtype!(call, 0, T => combine(call, T::plus, |x| if x < T::default() { T::default() } else { x })))
        .onnx(|_, form| form.set(0, form.node("Sum", form.inputs()).apply("Relu")))
        .example(three);

    variadic::<()>(ops, "Mean", "The mean of the tensors.")
        .run(|_, call| {
            by_dtype!(call, 0, [f32, f64], T => {
                let count = call.input_count() as T;
                combine(call, T::plus, |total| total / count)
            })
        })
        .varying_gradient_operator(
            |_, count| GradientPorts::new([OutGrad(0)], (0..count).map(InGrad)),
            |gradient| gradient.output.len(),
        )
        .onnx_same_name()
        .example(three);

    ops.declare_as::<()>("MeanGradient", "An equal share of `dY` for each input.")
        .outputs("dX...")
        .shape(|_, facts| (0..facts.output_count()).try_for_each(|output| facts.set_like(output, 0)))
        .run(|_, call| by_dtype!(call, 0, [f32, f64], T => {
            let dy = call.input::<T>(0)?;
            let count = call.output_count();
            for output in 0..count {
                call.output::<T>(output, dy.shape)?.iter_mut().zip(dy.iter()).for_each(|(dx, dy)| *dx = dy / count as T);
            }
            Ok(())
        }));

    register_extremes(ops);
    register_weighted(ops);
}

fn register_extremes(ops: &Registry) {
    let extreme = |name: &'static str, doc| {
        ops.declare_as::<()>(format!("{name}Gradient"), "Passes `dY` to each input that equals the result.")
            .inputs("Y, dY, X...")
            .outputs("dX...")
            .shape(|_, facts| (0..facts.output_count()).try_for_each(|output| facts.set_like(output, 0)))
            .run(|_, call| by_dtype!(call, 0, T => extreme_gradient::<T>(call)));
        variadic::<()>(ops, name, doc).onnx_same_name().example(three).varying_gradient_operator(
            |_, count| {
                GradientPorts::new([Out(0), OutGrad(0)].into_iter().chain((0..count).map(In)), (0..count).map(InGrad))
            },
            |gradient| gradient.output.len(),
        )
    };
    extreme("Max", "The largest of the tensors' elements at each position.")
        .run(|_, call| by_dtype!(call, 0, T => combine(call, maximum::<T>, |x| x)));
    extreme("Min", "The smallest of the tensors' elements at each position.")
        .run(|_, call| by_dtype!(call, 0, T => combine(call, minimum::<T>, |x| x)));

    // ONNX's `Max` and `Min` broadcast, unlike Caffe2's.
    let of_two = |name: &'static str, doc| {
        binary(ops, &onnx_name(name), doc, None).onnx_as(name).example(|example| example.floats(&[2, 1]).floats(&[3]))
    };
    of_two("Max", "The larger of two elements.")
        .run(|rule, call| by_wide_type!(call, 0, T => broadcast::combine(rule, call, maximum::<T>)));
    of_two("Min", "The smaller of two elements.")
        .run(|rule, call| by_wide_type!(call, 0, T => broadcast::combine(rule, call, minimum::<T>)));
}

fn extreme_gradient<T: Number>(call: &Call<'_>) -> Result<()> {
    let inputs = alike::<T>(call, 0..call.input_count())?;
    for (output, x) in inputs[2..].iter().enumerate() {
        for (index, dx) in call.output::<T>(output, call.shape(0)?)?.iter_mut().enumerate() {
            *dx = if x[index] == inputs[0][index] { inputs[1][index] } else { T::default() };
        }
    }
    Ok(())
}

fn register_weighted(ops: &Registry) {
    variadic::<WeightedSum>(ops, "WeightedSum", "The sum of the tensors, each times the one number that follows it.")
        .inputs("X, weight, more?...")
        .run(|_, call| {
            let count = call.input_count();
            ensure!(count % 2 == 0, "it has {count} inputs, but takes pairs of a tensor and a weight");
            let weights: SmallVec<[f32; 8]> =
                (1..count).step_by(2).map(|input| call.scalar(input)).collect::<Result<_>>()?;
            let first = weights[0];
            let weights = &weights[1..];
            fold(
                call,
                &alike(call, (2..count).step_by(2))?,
                |x| first * x,
                |total, x: f32, at| total + weights[at] * x,
                |x| x,
            )
        })
        .varying_gradient_operator(
            |op, count| {
                let weights = if op.grad_on_w { count } else { 0 };
                let outputs = (0..count).step_by(2).chain((1..weights).step_by(2)).map(InGrad);
                GradientPorts::new([OutGrad(0)].into_iter().chain((0..count).map(In)), outputs)
            },
            |gradient| gradient.input.len().saturating_sub(1),
        )
        .onnx(|_, form| {
            let inputs = form.inputs();
            form.set(
                0,
                form.node("Sum", inputs.chunks_exact(2).map(|pair| pair[0].combine("Mul", pair[1].reshape([])))),
            )
        })
        .device(|_, form| {
            ensure!(form.input_count() == 4, "only pairs are joined");
            form.set(0, form.node("WeightedPair", device::alike(form, &[0, 2, 1, 3], 2)?))
        })
        .example(|example| example.floats(&[2, 3]).floats(&[1]).floats(&[2, 3]).floats(&[1]).with("grad_on_w", true));

    ops.declare_as::<WeightedSum>("WeightedSumGradient", "The gradient of each tensor, and then of each weight.")
        .inputs("dY, X, weight, more?...")
        .outputs("gradient...")
        .shape(|_, facts| {
            let pairs = facts.input_count() / 2;
            (0..pairs)
                .try_for_each(|pair| facts.set_like(pair, 0).and_then(|()| facts.set_like(pairs + pair, 2 * pair + 2)))
        })
        .run(|op, call| {
            let dy = call.input::<f32>(0)?;
            let pairs = call.input_count() / 2;
            for (pair, x) in alike::<f32>(call, (1..call.input_count()).step_by(2))?.into_iter().enumerate() {
                let weight = call.scalar::<f32>(2 * pair + 2)?;
                call.output::<f32>(pair, dy.shape)?.iter_mut().zip(dy.iter()).for_each(|(dx, dy)| *dx = weight * dy);
                if op.grad_on_w {
                    call.output(pairs + pair, call.shape(2 * pair + 2)?)?.fill(demitasse_kernels::math::dot(&dy, x));
                }
            }
            Ok(())
        });
}
