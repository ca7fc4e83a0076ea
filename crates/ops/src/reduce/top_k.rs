//! The largest values along an axis, with their positions.

use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents, Number};

use crate::support::axes::{around, resolve_axis, rows_from};
use crate::support::imported::{declare_onnx, shape_or_rank};
use crate::support::indices::{Indices, checked_index};
use crate::support::inputs::{expect_count, single_integer};
use crate::support::ordering::{ascending, first_in_order, largest};
use crate::support::wide::{widened, write_narrowed};

/// Writes the `count` largest or smallest values along `axis`, their positions there, and their flat positions if there
/// is a third output. Where the axis has fewer values, the rest are 0 at position -1.
fn write_top<T: Number>(call: &Call<'_>, axis: usize, count: usize, largest: bool) -> Result<()> {
    let tensor = widened::<T>(call, 0)?;
    let x = tensor.as_slice::<T>()?;
    let (outer, size, inner) = around(tensor.shape(), axis);
    let mut dims = Dims::from(call.dims(0)?);
    dims[axis] = count.into();
    let positions = call.output::<i64>(1, &dims)?;
    let mut flat_positions = call.optional_output::<i64>(2, [positions.len()])?;
    write_narrowed(call, 0, call.dtype(0)?, &dims, |values: &mut [T]| {
        for line in 0..outer * inner {
            let block = line / inner;
            let offset = line % inner;
            let source = |position: usize| (block * size + position) * inner + offset;
            let order = |a: usize, b: usize| ascending(x[source(a)], x[source(b)]);
            let best = first_in_order(size, count, |a, b| if largest { order(b, a) } else { order(a, b) });
            for rank in 0..count {
                let position = best.get(rank).copied();
                let target = (block * count + rank) * inner + offset;
                values[target] = position.map_or(T::default(), |position| x[source(position)]);
                positions[target] = position.map_or(-1, |position| position as i64);
                if let Some(flat_positions) = &mut flat_positions {
                    flat_positions[target] = position.map_or(-1, |position| source(position) as i64);
                }
            }
        }
        Ok(())
    })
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
        let given = if call.input_count() > 1 { Some(call.integers(1)?) } else { None };
        let count = self.count(given.as_deref())?;
        write_top::<f32>(call, resolve_axis(self.axis, call.input::<f32>(0)?.shape.len())?, count, true)
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let dy = call.input::<f32>(0)?;
        let indices = call.integers(1)?;
        let shape = call.shape(2)?;
        let axis = resolve_axis(self.axis, shape.len())?;
        let (_, size, inner) = around(shape, axis);
        let count = dy.shape.get(axis).copied().unwrap_or(0);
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

#[derive(Arguments)]
struct OnnxTopK {
    #[default(-1)]
    axis: i64,
    #[default(true)]
    largest: bool,
}

impl OnnxTopK {
    /// The result's shape, for the values of `k` if they are known.
    fn output_dims(&self, dims: &[Dim], k: Option<&[i64]>) -> Result<Dims> {
        let axis = resolve_axis(self.axis, dims.len())?;
        let mut result = Dims::from(dims);
        result[axis] = Dim::UNKNOWN;
        if let Some(k) = k {
            let count = single_integer(k, "k")?;
            let fits = count >= 0 && dims[axis].known().is_none_or(|size| count as usize <= size);
            ensure!(fits, "k is {count}, but the axis has {} values", dims[axis]);
            result[axis] = (count as usize).into();
        }
        Ok(result)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let dims = self.output_dims(call.dims(0)?, Some(&call.integers(1)?))?;
        let axis = resolve_axis(self.axis, dims.len())?;
        let count = dims[axis].known().unwrap_or(0);
        by_wide_type!(call, 0, T => write_top::<T>(call, axis, count, self.largest))
    }
}

/// The length of the first input's rows, and how many values the second input wants from each.
fn row_counts<'a>(call: &Call<'a>) -> Result<(usize, Indices<'a>)> {
    let (rows, width) = rows_from(call.shape(0)?, -1)?;
    expect_count(call, 1, rows)?;
    Ok((width, Indices::below(call, 1, width + 1)?))
}

fn flexible_top(call: &Call<'_>) -> Result<()> {
    let (width, counts) = row_counts(call)?;
    let x = call.input::<f32>(0)?;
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
    let dy = call.input::<f32>(2)?;
    let indices = Indices::below(call, 3, width)?;
    let dx = call.output::<f32>(0, call.shape(0)?)?;
    dx.fill(0.0);
    let rows = counts.iter().enumerate().flat_map(|(row, count)| std::iter::repeat_n(row, count));
    rows.zip(indices.iter()).zip(dy.data).for_each(|((row, index), &dy)| dx[row * width + index] = dy);
    Ok(())
}

pub(super) fn register(ops: &Registry) {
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

    declare_onnx::<OnnxTopK>(ops, "TopK", "X, k")
        .outputs("values, indices")
        .shape(|op, facts| {
            shape_or_rank(facts, |facts| op.output_dims(facts.dims(0)?, facts.integers(1).ok().as_deref()))?;
            facts.set(1, DType::I64, Dims::from(facts.output_dims(0)?))
        })
        .run(OnnxTopK::run)
        .onnx(|op, form| {
            let node = form.node("TopK", form.inputs()).with("axis", op.axis).with("largest", op.largest);
            node.outputs(2).into_iter().enumerate().try_for_each(|(output, wire)| form.set(output, wire))
        })
        .example(|example| example.floats(&[4, 3]).values(&[1], &[2i64]).with("axis", 0));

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
}
