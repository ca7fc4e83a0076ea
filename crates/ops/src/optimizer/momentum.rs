//! Steps that turn the gradient into the amount to subtract from the parameter.

use demitasse_kernels::{parallel_zip_mut, vectorized};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Registry, Result};
use demitasse_tensor::{DType, f16};

use super::device::{Rows, scalar};
use super::step;
use super::update::{Update, map};

#[derive(Arguments, Clone, Copy)]
pub(super) struct Momentum {
    #[default(0.0)]
    pub(super) momentum: f32,
    #[default(false)]
    pub(super) nesterov: bool,
}

#[derive(Arguments)]
struct DecayingMomentum {
    #[flatten]
    momentum: Momentum,
    #[default(0.0)]
    weight_decay: f32,
}

#[derive(Arguments)]
struct RmsProp {
    #[default(0.9)]
    decay: f32,
    #[default(0.0)]
    momentum: f32,
    #[default(1e-5)]
    epsilon: f32,
}

impl Momentum {
    fn on_device(self, form: &Form<'_>, indices: Option<usize>, weight_decay: f32) -> Result<()> {
        let rate = scalar(form, 2);
        let rows = Rows::new(form, 1, indices);
        let has_weights = form.input_count() > 3;
        let gradient =
            if weight_decay == 0.0 { rows.gradient(0)? } else { rows.gradient(0)? + rows.table(3) * weight_decay };
        let kept = rows.table(1) * self.momentum;
        let moment = kept + rate * gradient;
        let step = if self.nesterov { moment * (1.0 + self.momentum) - kept } else { moment };
        if has_weights {
            form.set(2, rows.put(3, rows.table(3) - step))?;
        }
        form.set(1, rows.put(1, moment))?;
        form.set(0, rows.put_gradient(0, step))
    }

    /// The step, the new moment and the new weight.
    #[inline(always)]
    pub(super) fn advance(self, rate: f32, [gradient, old_moment, weight]: [f32; 3]) -> [f32; 3] {
        let moment = self.momentum * old_moment + rate * gradient;
        let step = if self.nesterov { (1.0 + self.momentum) * moment - self.momentum * old_moment } else { moment };
        [step, moment, weight - step]
    }
}

/// Applies `rule` to inputs of one size, each of which is updated into the output at its place in the list.
fn transform<const N: usize>(
    call: &Call<'_>,
    inputs: [usize; N],
    rule: impl Fn([f32; N]) -> [f32; N] + Sync + Copy,
) -> Result<()> {
    let update = Update::new(call, 0, None, 0)?;
    let tables = update.tables::<N>(call, std::array::from_fn(|output| (inputs[output], output)))?;
    parallel_zip_mut(update.width, N, tables, |range, tables| {
        vectorized(
            #[inline(always)]
            || map(tables, range.len(), move |values, _| rule(values)),
        );
    });
    Ok(())
}

/// A step whose gradient, moment and parameter are updated, with the rate standing between them.
fn with_parameter<'r, A: Arguments>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    inputs: &'static str,
) -> demitasse_runtime::Declare<'r, A> {
    step(ops, name, doc, (inputs, "step, moment, param"), 2).updates(&[(0, 0), (1, 1), (3, 2)]).shape_like(&[0, 1, 3])
}

pub(super) fn register(ops: &Registry) {
    let doc = "Adds the scaled gradient to what is kept of the moment, and gives the step to subtract.";
    step::<Momentum>(ops, "MomentumSGD", doc, ("grad, moment, lr", "step, moment"), 2)
        .run(|&op, call| {
            let rate = call.scalar(2)?;
            transform(call, [0, 1], move |[gradient, moment]| {
                let [step, moment, _] = op.advance(rate, [gradient, moment, 0.0]);
                [step, moment]
            })
        })
        .device(|op, form| op.on_device(form, None, 0.0));

    let inputs = "grad, moment, lr, param";
    with_parameter::<Momentum>(
        ops,
        "MomentumSGDUpdate",
        "`MomentumSGD`, with the step subtracted from `param`.",
        inputs,
    )
    .run(|&op, call| {
        let rate = call.scalar(2)?;
        transform(call, [0, 1, 3], move |values| op.advance(rate, values))
    })
    .device(|op, form| op.on_device(form, None, 0.0));

    let doc = "`MomentumSGDUpdate`, with `weight_decay` times the parameter added to the gradient.";
    with_parameter::<DecayingMomentum>(ops, "FP32MomentumSGDUpdate", doc, inputs)
        .run(|op, call| {
            let rate = call.scalar(2)?;
            let DecayingMomentum { momentum, weight_decay } = op;
            transform(call, [0, 1, 3], move |[gradient, moment, weight]| {
                momentum.advance(rate, [gradient + weight_decay * weight, moment, weight])
            })
        })
        .device(|op, form| op.momentum.on_device(form, None, op.weight_decay));

    ops.declare_as::<DecayingMomentum>(
        "FP16MomentumSGDUpdate",
        "`FP32MomentumSGDUpdate` on float16, computed in float32.",
    )
    .inputs(inputs)
    .outputs("step, moment, param")
    .updates(&[(0, 0), (1, 1), (3, 2)])
    .shape_like(&[0, 1, 3])
    .no_gradient()
    .run(|op, call| {
        [1, 3].into_iter().try_for_each(|input| call.expect_shape(input, call.shape(0)?))?;
        let rate = call.scalar(2)?;
        let mut tables = [call.update::<f16>(0, 0)?, call.update(1, 1)?, call.update(3, 2)?];
        for at in 0..tables[0].len() {
            let [gradient, moment, weight] = tables.each_ref().map(|table| table[at].to_f32());
            let results = op.momentum.advance(rate, [gradient + op.weight_decay * weight, moment, weight]);
            tables.iter_mut().zip(results).for_each(|(table, result)| table[at] = f16::from_f32(result));
        }
        Ok(())
    })
    .example(|e| {
        e.floats(&[3]).cast(DType::F16).floats(&[3]).cast(DType::F16).floats(&[1]).floats(&[3]).cast(DType::F16)
    });

    let doc = "`MomentumSGDUpdate` on the rows that `indices` names.";
    with_parameter::<Momentum>(ops, "SparseMomentumSGDUpdate", doc, "grad, moment, lr, param, indices")
        .run(|&op, call| {
            let update = Update::new(call, 3, Some(4), 0)?;
            let rate = call.scalar(2)?;
            let [moments, weights] = update.tables(call, [(1, 1), (3, 2)])?;
            let steps = call.update::<f32>(0, 0)?;
            for (_, row, part) in update.spans() {
                let rows = [&mut steps[part], &mut moments[row.clone()], &mut weights[row]];
                map(rows, update.width, |values, _| op.advance(rate, values));
            }
            Ok(())
        })
        .device(|op, form| op.on_device(form, Some(4), 0.0));

    let doc = "`MomentumSGD` on gradients that are divided by the root of their average square.";
    step::<RmsProp>(ops, "RmsProp", doc, ("grad, squares, moment, lr", "step, squares, moment"), 3)
        .run(|op, call| {
            let rate = call.scalar::<f32>(3)?;
            let RmsProp { decay, momentum, epsilon } = op;
            let (decay, momentum, epsilon) = (*decay, *momentum, *epsilon);
            transform(call, [0, 1, 2], move |[gradient, squares, moment]| {
                let squares = squares + (1.0 - decay) * (gradient * gradient - squares);
                let moment = momentum * moment + rate * gradient / (epsilon + squares).sqrt();
                [moment, squares, moment]
            })
        })
        .device(|op, form| {
            let [gradient, squares, moment] = [0, 1, 2].map(|input| form.input(input));
            let squares = squares + (gradient * gradient - squares) * (1.0 - op.decay);
            let moment = moment * op.momentum + scalar(form, 3) * gradient / (squares + op.epsilon).apply("Sqrt");
            Rows::new(form, 0, None).set([moment, squares, moment])
        });
}
