//! Reductions over runs of rows that need a whole run at once, such as its maximum.

use std::ops::Range;

use demitasse_kernels::parallel_chunks_mut;
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim};

use super::{Lengths, forms, runs_of, set_rows};
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, expect_vector, rows_and_width, rows_of};
use crate::support::ordering::maximum;
use crate::support::rows::with_rows;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reducer {
    Sum,
    Mean,
    Max,
    LogSumExp,
    LogMeanExp,
}

impl Reducer {
    /// Reduces `rows`, which holds at least one row as wide as `result`.
    fn reduce(self, rows: &[f32], result: &mut [f32]) {
        let width = result.len();
        let count = (rows.len() / result.len()) as f32;
        let combine: fn(f32, f32) -> f32 = if matches!(self, Self::Sum | Self::Mean) { |a, b| a + b } else { maximum };
        result.copy_from_slice(&rows[..width]);
        for row in rows.chunks_exact(width).skip(1) {
            result.iter_mut().zip(row).for_each(|(result, &value)| *result = combine(*result, value));
        }
        for (column, result) in result.iter_mut().enumerate() {
            let exponentials =
                || rows[column..].iter().step_by(width).map(|value| (value - *result).exp()).sum::<f32>();
            *result = match self {
                Self::Mean => *result / count,
                Self::LogSumExp if result.is_finite() => *result + exponentials().ln(),
                Self::LogMeanExp if result.is_finite() => *result + (exponentials() / count).ln(),
                _ => *result,
            };
        }
    }

    /// The derivative of a result by one of the `count` values that made it.
    fn slope(self, value: f32, result: f32, count: usize) -> f32 {
        match self {
            Self::Sum => 1.0,
            Self::Mean => 1.0 / count as f32,
            Self::Max => f32::from(value == result),
            Self::LogSumExp => (value - result).exp(),
            Self::LogMeanExp => (value - result).exp() / count as f32,
        }
    }

    fn forward(self, call: &Call<'_>, runs: &[Range<usize>]) -> Result<()> {
        let data = call.input::<f32>(0)?.data;
        let (rows, width) = rows_and_width(call, 0)?;
        let output = call.output::<f32>(0, with_rows(call.dims(0)?, runs.len())?)?;
        parallel_chunks_mut(output, width, (1 + rows / runs.len().max(1)) * width, |segments, output| {
            for (run, result) in runs[segments].iter().zip(output.chunks_exact_mut(width)) {
                if run.is_empty() {
                    result.fill(0.0)
                } else {
                    self.reduce(&data[run.start * width..run.end * width], result)
                }
            }
        });
        Ok(())
    }

    fn backward(self, call: &Call<'_>, [x, y, dy]: [usize; 3], runs: &[Range<usize>]) -> Result<()> {
        let width = rows_and_width(call, x)?.1;
        let dx = call.output::<f32>(0, call.shape(x)?)?;
        [y, dy].into_iter().try_for_each(|input| expect_count(call, input, runs.len() * width))?;
        let x = call.input::<f32>(x)?;
        let y = call.input::<f32>(y)?;
        let dy = call.input::<f32>(dy)?;
        for (segment, run) in runs.iter().enumerate() {
            for (at, result) in
                (run.start * width..run.end * width).zip((segment * width..(segment + 1) * width).cycle())
            {
                dx[at] = dy[result] * self.slope(x[at], y[result], run.len());
            }
        }
        Ok(())
    }
}

/// The runs of the first input's rows that have the same number in another.
fn numbered_runs(call: &Call<'_>, input: usize) -> Result<Vec<Range<usize>>> {
    let rows = rows_and_width(call, 0)?.0;
    expect_vector(call, input).and_then(|()| expect_count(call, input, rows))?;
    let numbers: Vec<_> = Indices::below(call, input, rows)?.iter().collect();
    let runs: Vec<_> = runs_of(numbers.chunk_by(usize::eq).map(<[usize]>::len)).collect();
    let ascends = runs.iter().enumerate().all(|(segment, run)| numbers[run.start] == segment);
    ensure!(ascends, "{:?} must start at 0 and ascend with no gaps", call.name(input));
    Ok(runs)
}

pub(super) fn register(ops: &Registry) {
    for (reducer, doc) in [
        (Reducer::Sum, "The sum of each run of rows that have the same number."),
        (Reducer::Mean, "The mean of each run of rows that have the same number."),
        (Reducer::Max, "The maximum of each run of rows that have the same number."),
        (Reducer::LogSumExp, "The logarithm of the summed exponentials of each run of rows that have the same number."),
        (Reducer::LogMeanExp, "The logarithm of the mean exponential of each run of rows that have the same number."),
    ] {
        let name = format!("SortedSegmentRange{reducer:?}");
        let forward = ops
            .declare_as::<()>(&name, doc)
            .inputs("data, segment_ids")
            .shape(|(), facts| set_rows(facts, 0, 0, Dim::UNKNOWN))
            .run(move |(), call| reducer.forward(call, &numbered_runs(call, 1)?))
            .gradient_operator(&[In(0), Out(0), OutGrad(0), In(1)], &[InGrad(0)])
            .example(|example| example.floats(&[5, 2]).values(&[5], &[0, 0, 0, 1, 2]));
        if matches!(reducer, Reducer::Sum | Reducer::Mean) {
            forward.onnx(move |(), form| {
                let rows = (form.input(0), form.dims(0)?.len());
                let numbers = form.input(1).cast(DType::I64);
                let segments = (numbers, forms::count_of(form, numbers));
                form.set(0, forms::reduce(form, rows, segments, reducer == Reducer::Mean))
            });
        }
        ops.declare_as::<()>(name + "Gradient", "Gives each row its share of its segment's gradient.")
            .inputs("data, Y, dY, segment_ids")
            .outputs("dData")
            .shape_like(&[0])
            .run(move |(), call| reducer.backward(call, [0, 1, 2], &numbered_runs(call, 3)?));
    }

    const MAX_GRADIENT: &str = "LengthsMaxWithMainInputAndForwardOutputGradient";
    let runs = |call: &Call<'_>, lengths, data| {
        Lengths::covering(call, lengths, data).map(|lengths| Vec::from_iter(lengths.runs()))
    };
    ops.declare_as::<()>("LengthsMax", "The maximum of each list of rows, or zero if it is empty.")
        .inputs("data, lengths")
        .shape(|(), facts| set_rows(facts, 0, 0, rows_of(facts, 1)?))
        .run(move |(), call| Reducer::Max.forward(call, &runs(call, 1, 0)?))
        .gradient(|gradient| gradient.add(MAX_GRADIENT, &[Out(0), OutGrad(0), In(1), In(0)], &[InGrad(0)]).map(drop))
        .example(|example| example.floats(&[5, 2]).values(&[3], &[3, 0, 2]));
    ops.declare_as::<()>(MAX_GRADIENT, "Gives a list's gradient to the rows that hold its maximum.")
        .inputs("Y, dY, lengths, data")
        .outputs("dData")
        .shape_like(&[3])
        .run(move |(), call| Reducer::Max.backward(call, [3, 0, 1], &runs(call, 2, 3)?));
}
