//! Categories as ones among zeros, and numbers as categories.

use std::ops::Range;

use demitasse_runtime::{Arguments, Call, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Extents, Number, Tensor};

use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, matrix, rows_of};
use crate::support::picking::spans;

/// The part of the input `values` that belongs to each of `count` features, by the input `lengths`.
pub(crate) fn feature_spans(call: &Call<'_>, lengths: usize, count: usize, values: usize) -> Result<Vec<Range<usize>>> {
    expect_count(call, lengths, count)?;
    spans(call, values, lengths)
}

fn one_hot(call: &Call<'_>) -> Result<()> {
    let size = call.scalar::<i64>(1)?;
    let Ok(size) = usize::try_from(size) else { fail!("{:?} is {size}, which is no size", call.name(1)) };
    let indices = Indices::below(call, 0, size)?;
    call.expect_shape(0, [indices.len()])?;
    let y = call.output::<f32>(0, [indices.len(), size])?;
    y.fill(0.0);
    indices.iter().enumerate().for_each(|(row, index)| y[row * size + index] = 1.0);
    Ok(())
}

fn batch_one_hot<T: Number>(call: &Call<'_>) -> Result<()> {
    let [rows, features] = matrix(call, 0)?;
    let x = call.input::<T>(0)?;
    let values = call.input::<T>(2)?;
    call.expect_shape(2, [values.len()])?;
    let spans = feature_spans(call, 1, features, 2)?;
    let y = call.output::<T>(0, [rows, values.len()])?;
    let matches = x
        .iter()
        .zip(spans.iter().cycle())
        .flat_map(|(x, span)| values[span.clone()].iter().map(move |value| value == x));
    y.iter_mut().zip(matches).for_each(|(y, is_match)| *y = T::from_i64(is_match.into()));
    Ok(())
}

/// The number of boundaries below a value.
fn bucket(boundaries: &[f32], value: f32) -> usize {
    boundaries.partition_point(|&boundary| boundary < value)
}

fn bucket_one_hot(call: &Call<'_>) -> Result<()> {
    let [rows, features] = matrix(call, 0)?;
    let x = call.input::<f32>(0)?;
    let boundaries = call.input::<f32>(2)?;
    call.expect_shape(2, [boundaries.len()])?;
    let spans = feature_spans(call, 1, features, 2)?;
    let width = boundaries.len() + features;
    let y = call.output::<f32>(0, [rows, width])?;
    y.fill(0.0);
    for (index, &value) in x.iter().enumerate() {
        let row = index / features;
        let feature = index % features;
        let own = &boundaries[spans[feature].clone()];
        // A value that equals several boundaries goes between them.
        let middle = bucket(own, value).midpoint(own.partition_point(|&boundary| boundary <= value));
        y[row * width + spans[feature].start + feature + middle] = 1.0;
    }
    Ok(())
}

fn batch_bucketize(call: &Call<'_>) -> Result<()> {
    let [rows, features] = matrix(call, 0)?;
    let x = call.input::<f32>(0)?;
    let boundaries = call.input::<f32>(2)?;
    call.expect_shape(2, [boundaries.len()])?;
    let chosen = Indices::below(call, 1, features)?;
    let spans = feature_spans(call, 3, chosen.len(), 2)?;
    for (index, y) in call.output::<i32>(0, [rows, chosen.len()])?.iter_mut().enumerate() {
        let row = index / chosen.len();
        let place = index % chosen.len();
        *y = bucket(&boundaries[spans[place].clone()], x[row * features + chosen.at(place)]) as i32;
    }
    Ok(())
}

#[derive(Arguments)]
struct Bucketize {
    boundaries: Vec<f32>,
}

impl Bucketize {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        ensure!(self.boundaries.is_sorted(), "the boundaries {:?} do not rise", self.boundaries);
        let x = call.input::<f32>(0)?;
        call.output::<i32>(0, x.shape)?
            .iter_mut()
            .zip(x.data)
            .for_each(|(y, &x)| *y = bucket(&self.boundaries, x) as i32);
        Ok(())
    }
}

/// Sets the facts of an output with a row for each of the first input's.
fn set_rows(facts: &mut Inference<'_>, dtype: DType, width: Dim) -> Result<()> {
    facts.set(0, dtype, [rows_of(facts, 0)?, width])
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("OneHot", "For each index, a row of zeros with a one at that position.")
        .inputs("indices, size")
        .on_host(&[1], &[])
        .run(|(), call| one_hot(call))
        .shape(|(), facts| {
            let size = facts.integers(1).ok().and_then(|size| usize::try_from(*size.first()?).ok());
            set_rows(facts, DType::F32, size.map_or(Dim::UNKNOWN, Dim::from))
        })
        .no_gradient()
        .onnx(|(), form| {
            let [zero, one] = [0i64, 1].map(|value| form.constant(Tensor::scalar(value)));
            let positions = form.node("Range", [zero, form.input(1).reshape([]), one]);
            form.set(0, form.input(0).cast(DType::I64).reshape([-1, 1]).combine("Equal", positions).cast(DType::F32))
        })
        .example(|e| e.values(&[3], &[2i64, 0, 2]).values(&[], &[4i64]));

    ops.declare_as::<()>("BatchOneHot", "Compares each column with each of the values that are listed for it.")
        .inputs("X, lengths, values")
        .run(|(), call| by_dtype!(call, 0, [i32, i64], T => batch_one_hot::<T>(call)))
        .shape(|(), facts| set_rows(facts, facts.dtype(0)?, facts.dims(2)?.volume()))
        .no_gradient()
        .example(|e| e.values(&[2, 2], &[2, 3, 4, 1]).values(&[2], &[2, 1]).values(&[3], &[2, 4, 1]));

    ops.declare_as::<()>(
        "BatchBucketOneHot",
        "For each column, a one in the bucket between its boundaries that holds the value.",
    )
    .inputs("X, lengths, boundaries")
    .run(|(), call| bucket_one_hot(call))
    .shape(|(), facts| set_rows(facts, DType::F32, facts.dims(1)?.volume() + facts.dims(2)?.volume()))
    .no_gradient()
    .example(|e| e.floats(&[3, 2]).values(&[2], &[2, 1]).values(&[3], &[-1f32, 1.0, 0.0]));

    ops.declare_as::<()>(
        "BatchBucketize",
        "For some columns, the number of their boundaries that lie below the value.",
    )
    .inputs("X, columns, boundaries, lengths")
    .run(|(), call| batch_bucketize(call))
    .shape(|(), facts| set_rows(facts, DType::I32, facts.dims(1)?.volume()))
    .no_gradient()
    .example(|e| e.floats(&[3, 3]).values(&[2], &[2, 0]).values(&[3], &[-1f32, 1.0, 0.0]).values(&[2], &[2, 1]));

    ops.declare::<Bucketize>("The number of boundaries that lie below each value.")
        .run(Bucketize::run)
        .shape(|_, facts| facts.set(0, DType::I32, facts.dims(0)?))
        .no_gradient()
        .onnx(|op, form| {
            let last = form.integers([-1]);
            let boundaries = form.constant(Tensor::vector(&op.boundaries));
            let is_above = form.input(0).combine("Unsqueeze", last).combine("Greater", boundaries);
            form.set(0, is_above.cast(DType::I32).combine("ReduceSum", last).with("keepdims", 0))
        })
        .example(|e| e.floats(&[2, 3]).with("boundaries", [-1.0, 0.0, 1.5]));
}
