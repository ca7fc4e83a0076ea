//! The steps of optimizers. Each takes a parameter with its state, and gives them back updated, usually in place.
//!
//! Except with momentum, the learning rate is added, so it is negative in order to descend.

mod adagrad;
mod adam;
pub(crate) mod device;
mod ftrl;
mod learning_rate;
mod momentum;
mod scaling;
mod tables;
pub(crate) mod update;
mod yellow_fin;

use demitasse_runtime::{Arguments, Call, Declare, Example, Registry, Result, ensure};

/// Declares a step whose first `states` inputs become its first outputs. Any further output is like the gradient.
///
/// Its example is made from the names of its inputs.
fn step<'r, A: Arguments>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    (inputs, outputs): (&'static str, &'static str),
    states: usize,
) -> Declare<'r, A> {
    let gradient = inputs.split(", ").position(|name| name == "grad").unwrap_or_default();
    ops.declare_as::<A>(name, doc)
        .inputs(inputs)
        .outputs(outputs)
        .updates_if(move |input, output| input == output && input < states)
        .shape(move |_, facts| {
            (0..facts.output_count())
                .try_for_each(|output| facts.set_like(output, if output < states { output } else { gradient }))
        })
        .example(move |example| with_inputs(example, inputs))
}

/// Gives an example a parameter of shape `[3, 2]` and inputs to match.
fn with_inputs(example: Example, inputs: &str) -> Example {
    let is_sparse = inputs.contains("indices");
    inputs.split(", ").filter(|name| !name.ends_with('?')).fold(example, |example, name| match name {
        "grad" if is_sparse => example.floats(&[4, 2]),
        "indices" => example.values(&[4], &[2, 0, 2, 1]),
        "lr" | "total" | "mu" => example.values(&[1], &[0.25f32]),
        "iteration" => example.values(&[1], &[6i64]),
        "last_seen" => example.values(&[3], &[0i64, 5, 2]),
        "row_squares" => example.between(&[3], 0.1, 1.0),
        "squares_and_sums" => example.between(&[3, 2, 2], 0.1, 1.0),
        "curvatures" => example.floats(&[20]),
        "averages" => example.between(&[5], 0.1, 1.0),
        _ => example.between(&[3, 2], 0.1, 1.0),
    })
}

fn iteration(call: &Call<'_>, input: usize) -> Result<i64> {
    let iteration = call.scalar::<i64>(input)?;
    let is_valid = (0..i64::MAX).contains(&iteration);
    ensure!(is_valid, "{:?} is {iteration}, which cannot be the number of an iteration", call.name(input));
    Ok(iteration)
}

/// `1 - decay ^ steps`: the bias correction of a moving average that started from zero.
fn warmed_up(decay: f32, steps: i64) -> f32 {
    (1.0 - f64::from(decay).powf(steps as f64)) as f32
}

fn squared_norm(values: &[f32]) -> f32 {
    demitasse_kernels::math::dot(values, values)
}

pub(crate) fn register(ops: &Registry) {
    adagrad::register(ops);
    adam::register(ops);
    ftrl::register(ops);
    learning_rate::register(ops);
    momentum::register(ops);
    scaling::register(ops);
    tables::register(ops);
    yellow_fin::register(ops);
}
