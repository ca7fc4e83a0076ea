//! The largest values, and quantiles.

use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents, Number};

use crate::axes::{around, resolve_axis};
use crate::indices::{Indices, checked_index};
use crate::inputs::expect_count;
use crate::softmax::rows_from;

/// The positions of the `most` largest scores, largest first, and the earlier first among equals.
pub(crate) fn largest(scores: &[f32], most: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..scores.len()).collect();
    // Adding zero makes a negative zero equal to a positive one.
    let compare = |a: &usize, b: &usize| (scores[*b] + 0.0).total_cmp(&(scores[*a] + 0.0)).then(a.cmp(b));
    if most < order.len() {
        order.select_nth_unstable_by(most, compare);
        order.truncate(most);
    }
    order.sort_unstable_by(compare);
    order
}

#[derive(Arguments)]
struct TopK {
    #[default(-1)]
    k: i64,
    #[default(-1)]
    axis: i64,
}

impl TopK {
    /// The count, from the second input's values if there is one.
    fn count(&self, given: Option<&[i64]>) -> Result<usize> {
        match given.unwrap_or(&[self.k]) {
            &[count] if count >= 1 => Ok(count as usize),
            other => fail!("k is {other:?}, but one positive number is wanted"),
        }
    }

    fn output_dims(&self, dims: &[Dim], count: Dim) -> Result<Dims> {
        let mut dims = Dims::from_slice(dims);
        let axis = resolve_axis(self.axis, dims.len())?;
        dims[axis] = count;
        Ok(dims)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let count = self.count((call.input_count() > 1).then(|| call.integers(1)).transpose()?.as_deref())?;
        let (x, dims) = (call.input::<f32>(0)?, self.output_dims(call.dims(0)?, count.into())?);
        let (outer, size, inner) = around(x.shape, resolve_axis(self.axis, x.shape.len())?);
        let (values, indices) = (call.output::<f32>(0, &dims)?, call.output::<i64>(1, &dims)?);
        let mut flat = call.optional_output::<i64>(2, [values.len()])?;
        for (block, offset) in (0..outer * inner).map(|line| (line / inner, line % inner)) {
            let source = |position: usize| (block * size + position) * inner + offset;
            let best = largest(&(0..size).map(|position| x[source(position)]).collect::<Vec<_>>(), count);
            for (rank, position) in (0..count).map(|rank| (rank, best.get(rank).copied())) {
                let target = (block * count + rank) * inner + offset;
                values[target] = position.map_or(0.0, |position| x[source(position)]);
                indices[target] = position.map_or(-1, |position| position as i64);
                if let Some(flat) = &mut flat {
                    flat[target] = position.map_or(-1, |position| source(position) as i64);
                }
            }
        }
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let (dy, indices, shape) = (call.input::<f32>(0)?, call.integers(1)?, call.shape(2)?);
        let axis = resolve_axis(self.axis, shape.len())?;
        let ((_, size, inner), count) = (around(shape, axis), dy.shape.get(axis).copied().unwrap_or(0));
        (0..2).try_for_each(|input| call.expect_shape(input, self.output_dims(shape.dims(), count.into())?))?;
        let dx = call.output::<f32>(0, shape)?;
        dx.fill(0.0);
        for (at, &index) in indices.iter().enumerate().filter(|(_, index)| **index != -1) {
            dx[(at / (count * inner) * size + checked_index(index, size)?) * inner + at % inner] = dy[at];
        }
        Ok(())
    }

    fn infer(&self, facts: &mut Inference<'_>) -> Result<()> {
        let count = match facts.input_count() {
            1 => self.count(None)?.into(),
            _ => facts.integers(1).map_or(Ok(Dim::UNKNOWN), |given| self.count(Some(&given)).map(Dim::from))?,
        };
        let dims = self.output_dims(facts.dims(0)?, count)?;
        facts.set(0, DType::F32, &dims)?;
        facts.set(1, DType::I64, &dims)?;
        facts.set(2, DType::I64, [dims.volume()])
    }
}

/// The length of the first input's rows, and how many values the second input wants from each.
fn row_counts<'a>(call: &Call<'a>) -> Result<(usize, Indices<'a>)> {
    let (rows, width) = rows_from(call.shape(0)?, -1)?;
    expect_count(call, 1, rows)?;
    Ok((width, Indices::below(call, 1, width + 1)?))
}

fn flexible_top(call: &Call<'_>) -> Result<()> {
    let ((width, counts), x) = (row_counts(call)?, call.input::<f32>(0)?);
    let total = [counts.iter().sum::<usize>()];
    let places = call.output::<f32>(0, total)?.iter_mut().zip(call.output::<i64>(1, total)?);
    let rows = x.chunks(width.max(1)).zip(counts.iter());
    let picked =
        rows.flat_map(|(row, count)| largest(row, count).into_iter().map(|position| (row[position], position as i64)));
    places.zip(picked).for_each(|((value, index), pick)| (*value, *index) = pick);
    Ok(())
}

fn flexible_top_backward(call: &Call<'_>) -> Result<()> {
    let (width, counts) = row_counts(call)?;
    (2..4).try_for_each(|input| expect_count(call, input, counts.iter().sum()))?;
    let (dy, indices, dx) =
        (call.input::<f32>(2)?, Indices::below(call, 3, width)?, call.output::<f32>(0, call.shape(0)?)?);
    dx.fill(0.0);
    let rows = counts.iter().enumerate().flat_map(|(row, count)| std::iter::repeat_n(row, count));
    rows.zip(indices.iter()).zip(dy.data).for_each(|((row, index), &dy)| dx[row * width + index] = dy);
    Ok(())
}

/// The values of all inputs, or their magnitudes.
pub(crate) fn all_values<T: Number>(call: &Call<'_>, magnitudes: bool) -> Result<Vec<T>> {
    let mut values = Vec::new();
    (0..call.input_count()).try_for_each(|input| call.input::<T>(input).map(|x| values.extend_from_slice(&x)))?;
    let negative = values.iter_mut().filter(|value| magnitudes && **value < T::default());
    negative.for_each(|value| *value = T::default().minus(*value));
    Ok(values)
}

#[derive(Arguments)]
struct Quantile {
    quantile: f32,
    #[default(true)]
    abs: bool,
}

impl Quantile {
    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        ensure!((0.0..=1.0).contains(&self.quantile), "quantile is {}, but must lie between 0 and 1", self.quantile);
        let mut values = all_values::<T>(call, self.abs)?;
        ensure!(!values.is_empty(), "there are no values");
        let rank = ((values.len() as f32 * self.quantile).ceil() as usize).clamp(1, values.len()) - 1;
        call.output(0, [1usize])?[0] = *values.select_nth_unstable_by(rank, |a, b| a.to_f64().total_cmp(&b.to_f64())).1;
        Ok(())
    }
}

pub(crate) fn register(ops: &Registry) {
    ops.declare::<TopK>(
        "The `k` largest values along `axis`, in order. Where there are fewer, the rest are 0 at position -1.",
    )
    .inputs("X, k?")
    .outputs("values, positions, flat_positions?")
    .on_host(&[1], &[])
    .run(TopK::run)
    .shape(TopK::infer)
    .gradient_operator(&[OutGrad(0), Out(1), In(0)], &[InGrad(0)])
    .onnx(|op, form| {
        let count =
            if form.input_count() > 1 { form.input(1).cast(DType::I64).reshape([1]) } else { form.integers([op.k]) };
        let size = form.dims(0)?[resolve_axis(op.axis, form.dims(0)?.len())?].known();
        ensure!(size.is_none_or(|size| op.k <= size as i64), "ONNX cannot take {} values from fewer", op.k);
        let outputs = form.input(0).combine("TopK", count).with("axis", op.axis).outputs(2);
        outputs.into_iter().enumerate().try_for_each(|(output, wire)| form.set(output, wire))
    })
    .example(|e| e.floats(&[2, 4, 2]).with("k", 2).with("axis", 1).outputs(3))
    .example(|e| e.floats(&[2, 3]).values(&[1], &[2i64]))
    .example(|e| e.floats(&[2, 2]).with("k", 3));
    ops.declare_as::<TopK>("TopKGradient", "Puts each gradient where its value came from.")
        .inputs("dvalues, positions, X")
        .run(TopK::run_backward)
        .shape_like(&[2]);

    ops.declare_as::<()>(
        "FlexibleTopK",
        "The largest values of each row, as many as `k` says for it, one row after another.",
    )
    .inputs("X, k")
    .outputs("values, positions")
    .run(|(), call| flexible_top(call))
    .shape(|(), facts| facts.set(0, DType::F32, [Dim::UNKNOWN]).and(facts.set(1, DType::I64, [Dim::UNKNOWN])))
    .gradient_operator(&[In(0), In(1), OutGrad(0), Out(1)], &[InGrad(0)])
    .example(|e| e.floats(&[2, 4]).values(&[2], &[3i64, 1]));
    ops.declare_as::<()>("FlexibleTopKGradient", "Puts each gradient where its value came from.")
        .inputs("X, k, dvalues, positions")
        .run(|(), call| flexible_top_backward(call))
        .shape_like(&[0]);

    ops.declare::<Quantile>("The least value that this share of all inputs' values, or magnitudes, do not exceed.")
        .inputs("X...")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => op.run::<T>(call)))
        .shape(|_, facts| facts.set(0, facts.dtype(0)?, [1usize]))
        .example(|e| e.floats(&[2, 3]).floats(&[4]).with("quantile", 0.3));
}
