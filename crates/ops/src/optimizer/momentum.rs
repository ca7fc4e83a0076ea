//! Steps that turn the gradient into the amount to subtract from the parameter.

use demitasse_kernels::{parallel_zip_mut, vectorized};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Registry, Result};
use demitasse_tensor::{DType, f16};

use super::device::{Turns, alike, as_rows, expect_floats, scalar};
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
    fn on_device(self, form: &Form<'_>, weight_decay: f32) -> Result<()> {
        if form.input_count() == 3 {
            let scaled = scalar(form, 2) * form.input(0);
            let moment = form.input(1) * self.momentum + scaled;
            return form.set_all([self.step(scaled, moment), moment]);
        }
        expect_floats(form, 1)?;
        let inputs = [form.input(0).shaped_as(3)?, form.input(1).shaped_as(3)?, form.input(3), form.input(2)];
        let results = self.with_options(form.node("MomentumStep", inputs), weight_decay).outputs(3);
        for (output, result) in results.into_iter().enumerate() {
            let is_reshaped = output < 2 && form.dims(output)? != form.dims(3)?;
            form.set(output, if is_reshaped { result.shaped_as(output)? } else { result })?;
        }
        Ok(())
    }

    fn with_options<'f, 'a>(self, node: Wire<'f, 'a>, weight_decay: f32) -> Wire<'f, 'a> {
        node.with("momentum", self.momentum).with("nesterov", self.nesterov).with("weight_decay", weight_decay)
    }

    fn sparse_on_device(self, form: &Form<'_>) -> Result<()> {
        expect_floats(form, 1)?;
        let turns = Turns::new(form, 3, 4)?;
        let scaled = scalar(form, 2) * as_rows(form, 0, 3)?;
        let step = self.step(scaled, turns.accumulate(1, scaled, self.momentum)?);
        form.set(0, step.shaped_as(0)?)?;
        form.set(2, turns.add(3, step.apply("Neg")))
    }

    /// The step, from the gradient times the rate, and the new moment.
    fn step<'f, 'a>(self, scaled: Wire<'f, 'a>, moment: Wire<'f, 'a>) -> Wire<'f, 'a> {
        if self.nesterov { scaled + moment * self.momentum } else { moment }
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
        .device(|op, form| op.on_device(form, 0.0));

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
    .device(|op, form| op.on_device(form, 0.0));

    let doc = "`MomentumSGDUpdate`, with `weight_decay` times the parameter added to the gradient.";
    with_parameter::<DecayingMomentum>(ops, "FP32MomentumSGDUpdate", doc, inputs)
        .run(|op, call| {
            let rate = call.scalar(2)?;
            let DecayingMomentum { momentum, weight_decay } = op;
            transform(call, [0, 1, 3], move |[gradient, moment, weight]| {
                momentum.advance(rate, [gradient + weight_decay * weight, moment, weight])
            })
        })
        .device(|op, form| op.momentum.on_device(form, op.weight_decay));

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
    .device(|op, form| {
        let [gradient, moment, weights] = [0, 1, 3].map(|input| form.input(input).cast(DType::F32));
        let node = form.node("MomentumStep", [gradient, moment, weights, form.input(2)]);
        let results = op.momentum.with_options(node, op.weight_decay).outputs(3);
        form.set_all(results.into_iter().map(|result| result.cast(DType::F16)))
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
        .device(|op, form| op.sparse_on_device(form));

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
            let node = form.node("RmsPropStep", alike(form, &[0, 1, 2, 3], 3)?).with("decay", op.decay);
            let results = node.with("momentum", op.momentum).with("epsilon", op.epsilon).outputs(2);
            form.set_all([results[1], results[0], results[1]])
        });
}
