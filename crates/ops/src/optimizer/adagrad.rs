//! Steps that shrink as the squares of the gradients add up.

use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};

use super::device::{Rows, Turns, alike, as_rows, expect_floats, scalar};
use super::update::{Update, map_with, state};
use super::{iteration, squared_norm, step};
use crate::support::indices::Indices;
use crate::support::inputs::expect_count;

#[derive(Arguments, Clone, Copy)]
pub(super) struct Adagrad {
    #[default(1e-5)]
    epsilon: f32,
    #[default(1.0)]
    decay: f32,
    #[default(0.0)]
    weight_decay: f32,
}

#[derive(Arguments)]
pub(super) struct RowWiseSparseAdagrad {
    #[default(1e-5)]
    epsilon: f32,
    #[default(0.0)]
    weight_decay: f32,
    #[default(-1)]
    counter_halflife: i64,
}

#[derive(Arguments)]
struct RowWiseCounter {
    #[default(-1)]
    counter_halflife: i64,
}

#[derive(Arguments, Clone, Copy)]
struct Adadelta {
    #[default(1e-5)]
    epsilon: f32,
    #[default(0.95)]
    decay: f32,
}

#[derive(Arguments)]
struct Wngrad {
    #[default(1e-5)]
    epsilon: f32,
}

#[derive(Arguments)]
struct Storm {
    #[default(10.0)]
    momentum: f32,
    #[default(0.1)]
    beta: f32,
}

impl Adagrad {
    fn on_device(self, form: &Form<'_>, indices: Option<usize>, gradient: usize) -> Result<()> {
        ensure!(indices.is_none() || self.decay == 1.0, "decay must be 1 with a sparse gradient");
        expect_floats(form, 1)?;
        if let (None, 2, Ok(inputs)) = (indices, form.output_count(), alike(form, &[0, 1, 2, 3], 3)) {
            let node = form.node("AdagradStep", inputs).with("epsilon", self.epsilon).with("decay", self.decay);
            return form.set_all(node.with("weight_decay", self.weight_decay).outputs(2));
        }
        let rate = scalar(form, gradient + 1);
        if let (Some(indices), 0.0) = (indices, self.weight_decay) {
            let turns = Turns::new(form, 0, indices)?;
            let gradient = as_rows(form, gradient, 0)?;
            let squares = turns.accumulate(1, gradient * gradient, 1.0)?;
            return form.set(0, turns.add(0, rate * gradient / (squares.apply("Sqrt") + self.epsilon)));
        }
        let rows = Rows::new(form, 0, indices)?;
        let weights = rows.table(0);
        let gradient = rows.gradient(gradient)?;
        let gradient = if self.weight_decay == 0.0 { gradient } else { gradient + weights * self.weight_decay };
        let squares = rows.table(1) * self.decay + gradient * gradient;
        let rate = rate / (squares.apply("Sqrt") + self.epsilon);
        let step = rate * gradient;
        [(2, rate), (3, step)].into_iter().try_for_each(|(output, wire)| form.set(output, wire))?;
        rows.set([weights + step, squares])
    }

    fn run(self, call: &Call<'_>, indices: Option<usize>, gradient: usize) -> Result<()> {
        let update = Update::new(call, 0, indices, gradient)?;
        let rate = call.scalar::<f32>(gradient + 1)?;
        update.reporting(call, update.tables(call, [(0, 0), (1, 1)])?, gradient, move |state, gradient| {
            self.rule(state, gradient, rate)
        })
    }

    /// The new state, and the effective rate and the step.
    #[inline(always)]
    pub(super) fn rule(self, [weight, squares]: [f32; 2], gradient: f32, rate: f32) -> ([f32; 2], [f32; 2]) {
        let gradient = gradient + self.weight_decay * weight;
        let squares = self.decay * squares + gradient * gradient;
        let rate = rate / (squares.sqrt() + self.epsilon);
        ([weight + rate * gradient, squares], [rate, rate * gradient])
    }
}

impl RowWiseSparseAdagrad {
    fn on_device<'f, 'a>(&self, form: &'f Form<'a>) -> Result<()> {
        ensure!(self.counter_halflife <= 0 && form.dims(0)?.len() == 2, "a device takes a matrix, and no counts");
        expect_floats(form, 1)?;
        let keeps_axis = form.dims(1)?.len() > 1;
        let mean_square = |gradient: Wire<'f, 'a>| {
            (gradient * gradient).apply("ReduceMean").with("axes", vec![1i64]).with("keepdims", keeps_axis)
        };
        let step = |gradient: Wire<'f, 'a>, squares: Wire<'f, 'a>| {
            scalar(form, 4) / (squares.apply("Sqrt") + self.epsilon).reshape([-1, 1]) * gradient
        };
        if self.weight_decay == 0.0 {
            let turns = Turns::new(form, 0, 2)?;
            let gradient = as_rows(form, 3, 0)?;
            let squares = turns.accumulate(1, mean_square(gradient), 1.0)?;
            return form.set(0, turns.add(0, step(gradient, squares)));
        }
        let rows = Rows::new(form, 0, Some(2))?;
        let weights = rows.table(0);
        let gradient = rows.gradient(3)? + weights * self.weight_decay;
        let squares = rows.table(1) + mean_square(gradient);
        rows.set([weights + step(gradient, squares), squares])
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let update = Update::new(call, 0, Some(2), 3)?;
        let rate = call.scalar::<f32>(4)?;
        let counts = match self.counter_halflife {
            ..=0 => None,
            _ => Some(expect_count(call, 5, update.rows).and_then(|()| call.input::<f64>(5))?.data),
        };
        let tables = [call.update(0, 0)?, state(call, 1, 1, update.rows)?];
        self.apply(update, tables, &call.input(3)?, rate, counts);
        Ok(())
    }

    pub(super) fn apply(
        &self,
        update: Update<'_>,
        tables: [&mut [f32]; 2],
        gradient: &[f32],
        rate: f32,
        counts: Option<&[f64]>,
    ) {
        update.by_rows(
            tables,
            gradient,
            #[inline(always)]
            |row, [weights, squares], gradient| {
                let decay = match counts.map(|counts| counts[row]) {
                    Some(count) if count > 0.0 => self.weight_decay * (self.counter_halflife as f64 / count) as f32,
                    _ => self.weight_decay,
                };
                let total = match decay {
                    0.0 => squared_norm(gradient),
                    _ => {
                        weights.iter().zip(gradient).map(|(weight, gradient)| (gradient + decay * weight).powi(2)).sum()
                    }
                };
                squares[0] += total / gradient.len() as f32;
                let rate = rate / (squares[0].sqrt() + self.epsilon);
                map_with([weights], gradient, |[weight], gradient| [weight + rate * (gradient + decay * weight)]);
            },
        );
    }
}

impl RowWiseCounter {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let last_seen = call.update::<i64>(0, 0)?;
        let counts = state::<f64>(call, 1, 1, last_seen.len())?;
        if self.counter_halflife > 0 {
            let now = iteration(call, 3)?;
            for row in Indices::below(call, 2, counts.len())?.iter() {
                let age = now.saturating_sub(last_seen[row]).max(0);
                counts[row] = 1.0 + counts[row] * (-age as f64 / self.counter_halflife as f64).exp2();
                last_seen[row] = last_seen[row].max(now);
            }
        }
        Ok(())
    }
}

impl Adadelta {
    fn on_device(self, form: &Form<'_>, indices: Option<usize>, gradient: usize) -> Result<()> {
        let Self { epsilon, decay } = self;
        let rate = scalar(form, gradient + 1);
        let rows = Rows::new(form, 0, indices)?;
        let gradient = rows.gradient(gradient)?;
        let step_squares = rows.table(2);
        let squares = rows.table(1) * decay + gradient * gradient * (1.0 - decay);
        let step = ((step_squares + epsilon) / (squares + epsilon)).apply("Sqrt") * gradient;
        rows.set([rows.table(0) + rate * step, squares, step_squares * decay + step * step * (1.0 - decay)])
    }

    fn run(self, call: &Call<'_>, indices: Option<usize>, gradient: usize) -> Result<()> {
        let Self { epsilon, decay } = self;
        ensure!(epsilon >= 0.0, "epsilon is {epsilon}, but must not be negative");
        ensure!(decay > 0.0 && decay < 1.0, "decay is {decay}, but must lie between 0 and 1");
        let update = Update::new(call, 0, indices, gradient)?;
        let rate = call.scalar::<f32>(gradient + 1)?;
        let tables = update.tables(call, [(0, 0), (1, 1), (2, 2)])?;
        update.by_elements(tables, &call.input(gradient)?, move |[weight, squares, step_squares], gradient| {
            let squares = decay * squares + (1.0 - decay) * gradient * gradient;
            let step = (step_squares + epsilon).sqrt() / (squares + epsilon).sqrt() * gradient;
            [weight + rate * step, squares, decay * step_squares + (1.0 - decay) * step * step]
        });
        Ok(())
    }
}

impl Wngrad {
    fn run(&self, call: &Call<'_>, indices: Option<usize>, gradient: usize) -> Result<()> {
        let update = Update::new(call, 0, indices, gradient)?;
        let rate = call.scalar::<f32>(gradient + 1)?;
        let gradient = call.input::<f32>(gradient)?;
        let total = &mut state::<f32>(call, 1, 1, 1)?[0];
        let rate = rate / (*total + self.epsilon);
        *total += squared_norm(&gradient) / if indices.is_some() { *total } else { *total + self.epsilon };
        update.by_elements([call.update(0, 0)?], &gradient, move |[weight], gradient| [weight + rate * gradient]);
        if let Some(effective_rate) = call.optional_output(2, call.shape(1)?)? {
            effective_rate.fill(rate);
        }
        if let Some(steps) = call.optional_output(3, gradient.shape)? {
            map_with([steps], &gradient, |_, gradient| [rate * gradient]);
        }
        Ok(())
    }
}

impl Storm {
    fn run(&self, call: &Call<'_>, indices: Option<usize>) -> Result<()> {
        let update = Update::new(call, 0, indices, 3)?;
        let rate = call.scalar::<f32>(call.input_count() - 1)?;
        let gradient = call.input::<f32>(3)?;
        let total = &mut state::<f32>(call, 2, 2, 1)?[0];
        *total += squared_norm(&gradient);
        let rate = rate / (self.beta + *total).cbrt();
        let kept = 1.0 - self.momentum * rate * rate;
        update.by_elements(update.tables(call, [(0, 0), (1, 1)])?, &gradient, move |[weight, moment], gradient| {
            let moment = gradient + kept * (moment - gradient);
            [weight + rate * moment, moment]
        });
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    let ports = ("param, squares, grad, lr", "param, squares, effective_lr?, step?");
    step::<Adagrad>(ops, "Adagrad", "Divides the rate by the root of each element's summed squares.", ports, 2)
        .run(|op, call| op.run(call, None, 2))
        .device(|op, form| op.on_device(form, None, 2))
        .example(|example| super::with_inputs(example, "param, squares, grad, lr").outputs(4));

    let ports = ("param, squares, indices, grad, lr", "param, squares");
    step::<Adagrad>(ops, "SparseAdagrad", "`Adagrad` on the rows that `indices` names.", ports, 2)
        .run(|op, call| {
            ensure!(op.decay == 1.0, "decay is {}, but must be 1 with a sparse gradient", op.decay);
            op.run(call, Some(2), 3)
        })
        .device(|op, form| op.on_device(form, Some(2), 3));

    let ports = ("param, row_squares, indices, grad, lr, counts?", "param, row_squares");
    let doc = "`SparseAdagrad` with one sum for each row. With `counts`, rare rows get more weight decay.";
    step(ops, "RowWiseSparseAdagrad", doc, ports, 2)
        .run(RowWiseSparseAdagrad::run)
        .device(|op, form| op.on_device(form));

    ops.declare::<RowWiseCounter>("Counts the updates of each row, halving the counts every `counter_halflife` steps.")
        .inputs("last_seen, counts, indices, iteration")
        .outputs("last_seen, counts")
        .updates(&[(0, 0), (1, 1)])
        .shape_like(&[0, 1])
        .run(RowWiseCounter::run)
        .example(|example| {
            let example = example.values(&[2], &[0i64, 3]).values(&[2], &[1f64, 2.0]).values(&[2], &[1, 1]);
            example.values(&[1], &[5i64]).with("counter_halflife", 4)
        });

    let outputs = "param, squares, step_squares";
    let doc = "Scales each gradient by the ratio of the recent steps' size to the recent gradients'.";
    step::<Adadelta>(ops, "Adadelta", doc, ("param, squares, step_squares, grad, lr", outputs), 3)
        .run(|op, call| op.run(call, None, 3))
        .device(|op, form| op.on_device(form, None, 3));
    let ports = ("param, squares, step_squares, indices, grad, lr", outputs);
    step::<Adadelta>(ops, "SparseAdadelta", "`Adadelta` on the rows that `indices` names.", ports, 3)
        .run(|op, call| op.run(call, Some(3), 4))
        .device(|op, form| op.on_device(form, Some(3), 4));

    let ports = ("param, total, grad, lr", "param, total, effective_lr?, step?");
    step::<Wngrad>(ops, "Wngrad", "Divides the rate by one total, which grows with the gradient's norm.", ports, 2)
        .shape_like(&[0, 1, 1, 2])
        .run(|op, call| op.run(call, None, 2));
    let ports = ("param, total, indices, grad, lr", "param, total");
    step::<Wngrad>(ops, "SparseWngrad", "`Wngrad` on the rows that `indices` names.", ports, 2)
        .run(|op, call| op.run(call, Some(2), 3));

    let outputs = "param, moment, total";
    let doc = "Momentum whose rate and memory follow the cube root of all squared gradients so far.";
    step::<Storm>(ops, "Storm", doc, ("param, moment, total, grad, lr", outputs), 3).run(|op, call| op.run(call, None));
    let ports = ("param, moment, total, grad, indices, lr", outputs);
    step::<Storm>(ops, "SparseStorm", "`Storm` on the rows that `indices` names.", ports, 3)
        .run(|op, call| op.run(call, Some(4)));
}
