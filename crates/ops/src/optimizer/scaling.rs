//! Adjusting a rate, a gradient or a weight outside the optimizer's own step.

use demitasse_kernels::math::dot;
use demitasse_runtime::{Arguments, Registry, ensure};
use demitasse_tensor::{DType, Tensor};

use super::squared_norm;
use super::update::state;
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, rows_and_width};
use crate::support::ordering::{maximum, minimum};

#[derive(Arguments)]
struct Lars {
    #[default(0.5)]
    offset: f32,
    #[default(0.02)]
    lr_min: f32,
}

#[derive(Arguments)]
struct LearningRateAdaption {
    #[default(0.01)]
    lr_alpha: f32,
    #[default(true)]
    normalized_lr_adaption: bool,
}

#[derive(Arguments)]
struct ClipTensorByScaling {
    threshold: f32,
}

fn norm(values: &[f32]) -> f32 {
    squared_norm(values).sqrt()
}

#[derive(Arguments)]
struct WeightScale {
    #[default(i64::MAX)]
    stepsize: i64,
    #[default(i64::MAX)]
    upper_bound_iter: i64,
    #[default(1.0)]
    scale: f32,
}

#[derive(Arguments)]
struct EnsureClipped {
    #[default(f32::MIN)]
    min: f32,
    #[default(f32::MAX)]
    max: f32,
}

#[derive(Arguments)]
struct Accumulate {
    #[default(1.0)]
    gamma: f32,
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<WeightScale>("Scales the weights at every `stepsize`th iteration before `upper_bound_iter`.")
        .inputs("param, iteration")
        .on_host(&[1], &[])
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .no_gradient()
        .run(|op, call| {
            ensure!(op.stepsize > 0, "stepsize is {}, but must be positive", op.stepsize);
            let count = super::iteration(call, 1)? + 1;
            let weights = call.update::<f32>(0, 0)?;
            if count % op.stepsize == 0 && count < op.upper_bound_iter {
                weights.iter_mut().for_each(|weight| *weight *= op.scale);
            }
            Ok(())
        })
        .example(|example| example.floats(&[3]).values(&[1], &[3i64]).with("stepsize", 2).with("scale", 0.5));

    ops.declare::<EnsureClipped>("Clips a parameter, or only the rows of it that `indices` names.")
        .inputs("param, indices?, grad?")
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .no_gradient()
        .run(|op, call| {
            let clip =
                |values: &mut [f32]| values.iter_mut().for_each(|value| *value = crate::clamp(*value, op.min, op.max));
            if call.input_count() == 1 {
                return call.update(0, 0).map(clip);
            }
            let (rows, width) = rows_and_width(call, 0)?;
            let indices = Indices::below(call, 1, rows)?;
            let table = call.update::<f32>(0, 0)?;
            indices.iter().for_each(|row| clip(&mut table[row * width..][..width]));
            Ok(())
        })
        .example(|example| example.floats(&[3, 2]).values(&[1], &[2]).floats(&[1, 2]).with("min", 0.0));

    ops.declare::<Accumulate>("Adds the input to `gamma` times what the output holds, which starts as zeros.")
        .impure()
        .shape_like(&[0])
        .no_gradient()
        .run(|op, call| {
            let x = call.input::<f32>(0)?;
            let total = call.output_value(0)?.make_tensor();
            if (total.dtype(), total.shape()) != (DType::F32, x.shape) {
                *total = Tensor::zeros(DType::F32, x.shape)?;
            }
            total.as_mut_slice::<f32>()?.iter_mut().zip(x.data).for_each(|(total, x)| *total = x + op.gamma * *total);
            Ok(())
        })
        .example(|example| example.floats(&[3]));

    ops.declare::<Lars>("A factor for one layer's rate, from the ratio of its weights' norm to its gradient's.")
        .inputs("param, grad, weight_decay, trust, lr_max")
        .outputs("factor")
        .shape(|_, facts| facts.set(0, DType::F32, [1usize]))
        .run(|op, call| {
            let weights = call.input::<f32>(0)?;
            let gradient = call.input::<f32>(1)?;
            expect_count(call, 1, weights.len())?;
            let decay = call.scalar::<f32>(2)?;
            let trust = call.scalar::<f32>(3)?;
            let most = call.scalar::<f32>(4)?;
            let size = norm(&weights);
            let factor = if size == 0.0 { 1.0 } else { trust / (norm(&gradient) / size + decay + op.offset) };
            call.output(0, [1usize])?.fill(maximum(minimum(factor, most), op.lr_min));
            Ok(())
        })
        .example(|example| {
            (0..3).fold(example.floats(&[4]).floats(&[4]), |example, _| example.between(&[1], 0.0, 1.0))
        });

    ops.declare::<LearningRateAdaption>("Changes the rate by how well the gradient agrees with the step's direction.")
        .inputs("lr, grad, direction")
        .outputs("lr")
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .no_gradient()
        .run(|op, call| {
            const LEAST_NORM: f32 = 1e-12;
            let gradient = call.input::<f32>(1)?;
            let direction = call.input::<f32>(2)?;
            expect_count(call, 2, gradient.len())?;
            let rate = &mut state::<f32>(call, 0, 0, 1)?[0];
            let scale = if op.normalized_lr_adaption {
                *rate / (norm(&gradient).max(LEAST_NORM) * norm(&direction).max(LEAST_NORM))
            } else {
                1.0
            };
            *rate -= op.lr_alpha * scale * dot(&gradient, &direction);
            Ok(())
        })
        .example(|example| example.floats(&[1]).floats(&[4]).floats(&[4]));

    ops.declare::<ClipTensorByScaling>("Scales `X` down so that its `norm` is at most `threshold`, times `factor`.")
        .inputs("X, norm, factor?")
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .run(|op, call| {
            ensure!(op.threshold > 0.0, "threshold is {}, but must be positive", op.threshold);
            let limit = op.threshold * if call.input_count() > 2 { call.scalar(2)? } else { 1.0 };
            let norm = call.scalar::<f32>(1)?;
            let values = call.update::<f32>(0, 0)?;
            if norm > limit {
                values.iter_mut().for_each(|value| *value *= limit / norm);
            }
            Ok(())
        })
        .onnx(|op, form| {
            let scalar = |input: usize| form.input(input).reshape([]);
            let limit = form.scalar(op.threshold)?;
            let limit = if form.input_count() > 2 { limit.combine("Mul", scalar(2)) } else { limit };
            let scaled = form.input(0).combine("Mul", limit.combine("Div", scalar(1)));
            form.set(0, form.node("Where", [scalar(1).combine("Greater", limit), scaled, form.input(0)]))
        })
        .example(|example| example.floats(&[2, 3]).values(&[1], &[3f32]).with("threshold", 0.5f32));
}
