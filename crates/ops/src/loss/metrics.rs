//! Measures of a model's predictions.

use std::collections::VecDeque;

use demitasse_runtime::{Arguments, Call, Inference, Registry, Result};
use demitasse_tensor::{DType, Dim, Dims};
use parking_lot::Mutex;

use super::cross_entropy::{labelled, sum_last_axis};
use crate::support::axes::SCALAR;
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, matrix};
use crate::support::ordering::largest;

#[derive(Arguments)]
struct APMeter {
    #[default(1000)]
    buffer_size: usize,
    /// For each class, the latest scores and whether each was a hit.
    #[state]
    seen: Mutex<Vec<VecDeque<(f32, bool)>>>,
}

impl APMeter {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let [rows, classes] = matrix(call, 0)?;
        let mut seen = self.seen.lock();
        let shape = [rows, if seen.is_empty() { classes } else { seen.len() }];
        (0..2).try_for_each(|input| call.expect_shape(input, shape))?;
        let scores = call.input::<f32>(0)?;
        let labels = call.integers(1)?;
        seen.resize_with(classes, VecDeque::new);
        for (class, (result, seen)) in call.output::<f32>(0, [classes])?.iter_mut().zip(&mut *seen).enumerate() {
            seen.extend((0..rows).map(|row| row * classes + class).map(|at| (scores[at], labels[at] == 1)));
            seen.drain(..seen.len().saturating_sub(self.buffer_size));
            let order = largest(&seen.iter().map(|entry| entry.0).collect::<Vec<_>>(), seen.len());
            let ranks: Vec<_> =
                (1..).zip(order).filter(|&(_, item)| seen[item].1).map(|(rank, _)| rank as f32).collect();
            *result = (1..).zip(&ranks).fold(0.0, |total, (hits, rank)| total + hits as f32 / rank)
                / ranks.len().max(1) as f32;
        }
        Ok(())
    }
}

fn class_accuracies(call: &Call<'_>) -> Result<()> {
    let [rows, classes] = matrix(call, 0)?;
    expect_count(call, 1, rows)?;
    let scores = call.input::<f32>(0)?;
    let labels = Indices::below(call, 1, classes)?;
    let shares = call.output::<f32>(0, [classes])?;
    let counts = call.output::<i32>(1, [classes])?;
    shares.fill(0.0);
    counts.fill(0);
    for (row, label) in scores.chunks(classes.max(1)).zip(labels.iter()) {
        shares[label] += f32::from(largest(row, 1) == [label]);
        counts[label] += 1;
    }
    shares.iter_mut().zip(counts).for_each(|(share, count)| *share /= (*count).max(1) as f32);
    Ok(())
}

fn one_per_class(facts: &mut Inference<'_>) -> Result<()> {
    let classes = [facts.dims(0)?.last().copied().unwrap_or(Dim::UNKNOWN)];
    facts.set(0, DType::F32, classes).and(facts.set(1, DType::I32, classes))
}

#[derive(Arguments)]
struct Accuracy {
    #[default(1)]
    top_k: usize,
}

impl Accuracy {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let scores = call.input::<f32>(0)?;
        let [examples, classes] = matrix(call, 0)?;
        // Of equal scores the earlier class wins, and a NaN never does.
        let is_correct = |&at: &usize| {
            let rivals = at - at % classes..at - at % classes + classes;
            let better =
                rivals.filter(|&rival| scores[rival] > scores[at] || (scores[rival] == scores[at] && rival < at));
            !scores[at].is_nan() && better.count() < self.top_k
        };
        call.output_scalar(0, labelled(call)?.filter(is_correct).count() as f32 / examples as f32)
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<APMeter>("The average precision of each class, over the last `buffer_size` examples of all runs.")
        .inputs("scores, labels")
        .impure()
        .run(APMeter::run)
        .shape(|_, facts| one_per_class(facts))
        .no_gradient()
        .example(|e| e.floats(&[3, 2]).values(&[3, 2], &[1, 0, 0, 1, 1, 0]));

    ops.declare_as::<()>(
        "MultiClassAccuracy",
        "For each class, the share of its examples that score best there, and their number.",
    )
    .inputs("scores, labels")
    .outputs("accuracies, counts")
    .run(|(), call| class_accuracies(call))
    .shape(|(), facts| one_per_class(facts))
    .no_gradient()
    .example(|e| e.floats(&[3, 2]).values(&[3], &[1, 0, 1]));

    ops.declare_as::<()>("Perplexity", "The reciprocal of the geometric mean of the probabilities.")
        .run(|(), call| {
            let x = call.input::<f32>(0)?;
            let total: f64 = x.iter().map(|&probability| f64::from(probability).ln()).sum();
            call.output_scalar(0, (-total / x.len().max(1) as f64).exp() as f32)
        })
        .shape(|(), facts| facts.set(0, DType::F32, SCALAR))
        .onnx(|(), form| {
            form.set(0, form.input(0).apply("Log").apply("ReduceMean").with("keepdims", 0).apply("Neg").apply("Exp"))
        })
        .example(|e| e.between(&[4], 0.1, 0.9));

    ops.declare::<Accuracy>("The share of the examples whose label has one of the `top_k` highest scores.")
        .inputs("scores, labels")
        .shape_from(|_, _| Ok(Dims::new()))
        .run(Accuracy::run)
        .onnx(|op, form| {
            let count = form.integers([op.top_k as i64]).combine("Min", form.input(0).sizes(1..2));
            let best = form.input(0).combine("TopK", count).outputs(2)[1];
            let hits = best.combine("Equal", form.input(1).cast(DType::I64).reshape([-1, 1])).cast(DType::F32);
            form.set(0, sum_last_axis(form, hits).apply("ReduceMean").with("keepdims", 0))
        })
        .example(|example| example.floats(&[3, 4]).values(&[3], &[1, 3, 0]).with("top_k", 2));
}
