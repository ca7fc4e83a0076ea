//! Steps along an average of the gradients, scaled by their squares.

use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};

use super::device::{Turns, alike, as_rows, scalar};
use super::update::{Update, map_with, state};
use super::{iteration, squared_norm, step, warmed_up};

#[derive(Arguments, Clone, Copy)]
struct Adam {
    #[default(0.9)]
    beta1: f32,
    #[default(0.999)]
    beta2: f32,
    #[default(1e-5)]
    epsilon: f32,
}

#[derive(Arguments)]
struct SparseAdam {
    #[flatten]
    adam: Adam,
    #[name("enableRAdam")]
    #[default(false)]
    is_rectified: bool,
}

#[derive(Arguments)]
struct DecayAdagrad {
    #[flatten]
    adam: Adam,
    #[default(0.0)]
    weight_decay: f32,
    #[default(true)]
    bias_correction_first: bool,
}

/// The rate and the number of this step, counted from one, which follow the gradient among the inputs.
fn rate_and_steps(call: &Call<'_>, gradient: usize) -> Result<(f32, i64)> {
    Ok((call.scalar(gradient + 1)?, iteration(call, gradient + 2)? + 1))
}

#[inline(always)]
fn blend(decay: f32, average: f32, value: f32) -> f32 {
    decay * average + (1.0 - decay) * value
}

impl Adam {
    fn correction(self, steps: i64) -> f32 {
        warmed_up(self.beta2, steps).sqrt() / warmed_up(self.beta1, steps)
    }

    /// RAdam's factor, or `None` while too few gradients have been seen for their variance to be of use.
    fn rectification(self, steps: i64) -> Option<f32> {
        let beta = f64::from(self.beta2);
        let steps = steps as f64;
        let limit = 2.0 / (1.0 - beta) - 1.0;
        let length = limit - 2.0 * steps * beta.powf(steps) / (1.0 - beta.powf(steps));
        let spread = |length: f64| (length - 4.0) * (length - 2.0) / length;
        (length >= 5.0).then(|| (spread(length) / spread(limit)).sqrt() as f32)
    }

    fn run(self, call: &Call<'_>, indices: Option<usize>, gradient: usize, is_rectified: bool) -> Result<()> {
        let update = Update::new(call, 0, indices, gradient)?;
        let (rate, steps) = rate_and_steps(call, gradient)?;
        let factor = if is_rectified { self.rectification(steps) } else { Some(1.0) };
        let scale = factor.map_or(1.0 / warmed_up(self.beta1, steps), |factor| factor * self.correction(steps));
        let tables = update.tables(call, [(0, 0), (1, 1), (2, 2)])?;
        let is_adaptive = factor.is_some();
        update.reporting(call, tables, gradient, move |[weight, moment, squares], gradient| {
            let moment = blend(self.beta1, moment, gradient);
            let squares = blend(self.beta2, squares, gradient * gradient);
            let step = scale * moment / if is_adaptive { squares.sqrt() + self.epsilon } else { 1.0 };
            ([weight + rate * step, moment, squares], [step])
        })
    }

    fn with_decays<'f, 'a>(self, node: Wire<'f, 'a>) -> Wire<'f, 'a> {
        node.with("beta1", self.beta1).with("beta2", self.beta2)
    }

    /// The step before the rate is applied.
    fn direction<'f, 'a>(self, iteration: Wire<'f, 'a>, moment: Wire<'f, 'a>, squares: Wire<'f, 'a>) -> Wire<'f, 'a> {
        moment * self.with_decays(iteration.apply("BiasCorrection")) / (squares.apply("Sqrt") + self.epsilon)
    }

    fn on_device(self, form: &Form<'_>) -> Result<()> {
        if let (3, Ok(inputs)) = (form.output_count(), alike(form, &[0, 1, 2, 3, 4, 5], 4)) {
            let node = self.with_decays(form.node("AdamStep", inputs)).with("epsilon", self.epsilon);
            return form.set_all(node.outputs(3));
        }
        let gradient = form.input(3).shaped_as(0)?;
        let moment = form.input(1) * self.beta1 + gradient * (1.0 - self.beta1);
        let squares = form.input(2) * self.beta2 + gradient * gradient * (1.0 - self.beta2);
        let direction = self.direction(form.input(5), moment, squares);
        form.set_all([form.input(0) + scalar(form, 4) * direction, moment, squares, direction])
    }

    fn sparse_on_device(self, form: &Form<'_>) -> Result<()> {
        let turns = Turns::new(form, 0, 3)?;
        let gradient = as_rows(form, 4, 0)?;
        let moment = turns.accumulate(1, gradient * (1.0 - self.beta1), self.beta1)?;
        let squares = turns.accumulate(2, gradient * gradient * (1.0 - self.beta2), self.beta2)?;
        let direction = self.direction(form.input(6), moment, squares);
        form.set(0, turns.add(0, scalar(form, 5) * direction))?;
        if form.output_count() > 3 { form.set(3, direction.shaped_as(4)?) } else { Ok(()) }
    }

    fn run_row_wise(&self, call: &Call<'_>) -> Result<()> {
        let update = Update::new(call, 0, Some(3), 4)?;
        let (rate, steps) = rate_and_steps(call, 4)?;
        let [weights, moments] = update.tables(call, [(0, 0), (1, 1)])?;
        let correction = self.correction(steps);
        let squares = state::<f32>(call, 2, 2, update.rows)?;
        let gradient = call.input::<f32>(4)?;
        let advance = |[weights, moments, squares]: [&mut [f32]; 3], gradient: &[f32]| {
            squares[0] = blend(self.beta2, squares[0], squared_norm(gradient) / gradient.len().max(1) as f32);
            let scale = correction / (squares[0].sqrt() + self.epsilon);
            map_with([weights, moments], gradient, |[weight, moment], gradient| {
                let moment = blend(self.beta1, moment, gradient);
                [weight + rate * scale * moment, moment]
            });
            scale
        };
        let Some(directions) = call.optional_output::<f32>(3, gradient.shape)? else {
            update.by_rows([weights, moments, squares], &gradient, |_, rows, gradient| _ = advance(rows, gradient));
            return Ok(());
        };
        for (row, span, part) in update.spans() {
            let rows = [&mut weights[span.clone()], &mut moments[span.clone()], &mut squares[row..=row]];
            let scale = advance(rows, &gradient[part.clone()]);
            map_with([&mut directions[part]], &moments[span], |_, moment| [scale * moment]);
        }
        Ok(())
    }

    fn run_catching_up(&self, call: &Call<'_>) -> Result<()> {
        let Self { beta1, beta2, epsilon } = *self;
        ensure!((0.0..1.0).contains(&beta1), "beta1 is {beta1}, but must be at least 0 and less than 1");
        let update = Update::new(call, 0, Some(4), 5)?;
        let (rate, steps) = rate_and_steps(call, 5)?;
        let mut tables = update.tables(call, [(0, 0), (1, 1), (2, 2)])?;
        let gradient = call.input::<f32>(5)?;
        let last_seen = call.update::<i64>(3, 3)?;
        let per_row = last_seen.len() / update.rows.max(1);
        let fits = last_seen.len() == per_row * update.rows && (per_row == 1 || per_row == update.width);
        ensure!(fits, "{:?} is {}, but one value for each row is wanted", call.name(3), call.describe(3));
        for (row, span, part) in update.spans() {
            if per_row == 0 {
                break;
            }
            let last_seen = &mut last_seen[row * per_row..][..per_row];
            let elapsed = steps.saturating_sub(last_seen[0]).max(0);
            last_seen.fill(steps);
            let kept = 1.0 - warmed_up(beta1, elapsed);
            let kept_squares = 1.0 - warmed_up(beta2, elapsed);
            // The old moment would have moved the row in each step that it missed, a little less each time.
            let missed = beta1 * warmed_up(beta1, (elapsed - 1).max(0)) / (1.0 - beta1);
            let rows = tables.each_mut().map(|table| &mut table[span.clone()]);
            map_with(rows, &gradient[part], |[weight, old_moment, squares], gradient| {
                let moment = kept * old_moment + (1.0 - beta1) * gradient;
                let squares = kept_squares * squares + (1.0 - beta2) * gradient * gradient;
                [weight + rate * (missed * old_moment + moment) / (squares.sqrt() + epsilon), moment, squares]
            });
        }
        Ok(())
    }
}

impl DecayAdagrad {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let update = Update::new(call, 0, None, 3)?;
        let (rate, steps) = rate_and_steps(call, 3)?;
        let Self { adam: Adam { beta1, epsilon, .. }, weight_decay, bias_correction_first } = *self;
        let share = if bias_correction_first { warmed_up(beta1, steps) } else { 1.0 };
        let tables = update.tables(call, [(0, 0), (1, 1), (2, 2)])?;
        update.by_elements(tables, &call.input(3)?, move |[weight, moment, squares], gradient| {
            let moment = blend(beta1, moment, gradient);
            let squares = squares + gradient * gradient;
            [weight + rate * (moment / share / (squares.sqrt() + epsilon) + weight_decay * weight), moment, squares]
        });
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    let dense = "param, moment, squares, grad, lr, iteration";
    let outputs = "param, moment, squares, direction?";
    let doc = "Steps along the average gradient, divided by the root of the average square.";
    step::<Adam>(ops, "Adam", doc, (dense, outputs), 3)
        .on_host(&[5], &[])
        .run(|op, call| op.run(call, None, 3, false))
        .device(|op, form| op.on_device(form));

    let ports = ("param, moment, squares, indices, grad, lr, iteration", outputs);
    step::<SparseAdam>(ops, "SparseAdam", "`Adam`, or rectified Adam, on the rows that `indices` names.", ports, 3)
        .on_host(&[6], &[])
        .run(|op, call| op.adam.run(call, Some(3), 4, op.is_rectified))
        .device(|op, form| {
            ensure!(!op.is_rectified, "a device does not rectify");
            op.adam.sparse_on_device(form)
        });

    let inputs = "param, moment, row_squares, indices, grad, lr, iteration";
    let doc = "`SparseAdam` with one average square for each row.";
    step(ops, "RowWiseSparseAdam", doc, (inputs, "param, moment, row_squares, direction?"), 3)
        .on_host(&[6], &[])
        .run(Adam::run_row_wise)
        .example(move |example| super::with_inputs(example, inputs).outputs(4));

    let inputs = "param, moment, squares, last_seen, indices, grad, lr, iteration";
    let doc = "`SparseAdam` in which a row first makes up for the steps since it was last seen.";
    step(ops, "SmartDecaySparseAdam", doc, (inputs, "param, moment, squares, last_seen"), 4)
        .on_host(&[7], &[])
        .run(Adam::run_catching_up);

    let doc = "`Adagrad` with momentum, and weight decay that bypasses the scaling.";
    step(ops, "DecayAdagrad", doc, (dense, "param, moment, squares"), 3).on_host(&[5], &[]).run(DecayAdagrad::run);
}
