//! Lists of ids and values as matrices, and back.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Example, Registry, Result, ensure, fail};
use demitasse_tensor::{Bool, DType, Dim, Dims, Extents, Number, Shape, by_size};

use super::Lengths;
use crate::support::axes::{around, resolve_axis};
use crate::support::indices::{Indices, checked_index};
use crate::support::inputs::{expect_count, expect_vector, matrix, rows_of};
use crate::support::picking::{pick_rows, with_front};
use crate::support::rows::accumulate;

/// The cell of each id of the second input, in a matrix with a row for each of the first input's lists.
fn cells<'a>(call: &Call<'a>, width: usize) -> Result<(usize, impl Iterator<Item = usize> + 'a)> {
    expect_vector(call, 1)?;
    let lengths = Lengths::covering(call, 0, 1)?;
    let columns = Indices::below(call, 1, width)?;
    Ok((lengths.count(), lengths.owners().zip(columns.iter()).map(move |(row, column)| row * width + column)))
}

#[derive(Arguments)]
struct BatchSparseToDense {
    #[default(-1)]
    dense_last_dim: i64,
    #[default(0.0)]
    default_value: f32,
}

impl BatchSparseToDense {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let like = (call.input_count() == 4).then(|| matrix(call, 3)).transpose()?.map(|[_, width]| width);
        let width = match (usize::try_from(self.dense_last_dim).ok(), like) {
            (Some(width), Some(like)) if width != like => {
                fail!("dense_last_dim is {width}, but the last input has {like} columns")
            }
            (Some(width), _) | (_, Some(width)) => width,
            _ => fail!("it needs dense_last_dim, or a fourth input with the shape of the result"),
        };
        let (rows, cells) = cells(call, width)?;
        expect_count(call, 2, call.tensor(1)?.len())?;
        let dense = call.output::<f32>(0, [rows, width])?;
        dense.fill(self.default_value);
        cells.zip(call.input::<f32>(2)?.data).for_each(|(cell, &value)| dense[cell] = value);
        Ok(())
    }
}

#[derive(Arguments)]
struct SparseToDenseMask {
    /// The id of each column.
    mask: Vec<i64>,
    #[default(false)]
    return_presence_mask: bool,
    /// The number of examples with a negative id, over all runs, at which the operator fails.
    #[default(50)]
    max_skipped_indices: usize,
    #[state]
    columns: OnceLock<HashMap<i64, usize>>,
    #[state]
    skipped: AtomicUsize,
}

impl SparseToDenseMask {
    /// The first axes of the result, and the cell of each id that has one. The input `lengths` may be absent.
    fn cells(&self, call: &Call<'_>, lengths: usize) -> Result<(Shape, Vec<Option<usize>>)> {
        let columns = self.columns.get_or_init(|| self.mask.iter().copied().zip(0..).collect());
        let is_valid = columns.len() == self.mask.len() && self.mask.iter().all(|&id| id >= 0);
        ensure!(is_valid, "mask must hold ids that are not negative, each once");
        expect_vector(call, 0)?;
        let ids = call.integers(0)?;
        let width = columns.len();
        let cell = |(row, id): (usize, &i64)| Some(row * width + columns.get(id)?);
        if lengths >= call.input_count() {
            return Ok((Shape::from_slice(&[width]), std::iter::repeat(0).zip(&*ids).map(cell).collect()));
        }
        let lengths = Lengths::covering(call, lengths, 0)?;
        Ok((Shape::from_slice(&[lengths.count(), width]), lengths.owners().zip(&*ids).map(cell).collect()))
    }

    fn count_skipped(&self, call: &Call<'_>) -> Result<()> {
        let ids = call.integers(0)?;
        let has_negative = |ids: &[i64]| ids.iter().any(|&id| id < 0);
        let now = match call.input_count() {
            4 => Lengths::of(call, 3)?.runs().filter(|run| has_negative(&ids[run.clone()])).count(),
            _ => has_negative(&ids).into(),
        };
        let skipped = self.skipped.fetch_add(now, Relaxed) + now;
        ensure!(
            now == 0 || skipped < self.max_skipped_indices,
            "{skipped} examples in {:?} had a negative id",
            call.name(0)
        );
        Ok(())
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (front, cells) = self.cells(call, 3)?;
        let values = call.tensor(1)?;
        let default = call.tensor(2)?;
        self.count_skipped(call)?;
        let width = default.len();
        let fits = values.dtype() == default.dtype() && values.rank() == default.rank() + 1;
        ensure!(
            fits && values.len() == cells.len() * width,
            "there are {} ids and the values {values}, but the default is {default}",
            cells.len()
        );
        let dense = call.output_tensor(0, values.dtype(), [&front, default.shape()].concat())?;
        let present = || cells.iter().enumerate().filter_map(|(item, &cell)| Some((item, cell?)));
        by_size!(values.dtype(), T => {
            let dense = dense.bits_mut::<T>()?;
            let values = values.bits::<T>()?;
            let default = default.bits::<T>()?;
            dense.chunks_exact_mut(width.max(1)).for_each(|cell| cell.clone_from_slice(default));
            present().for_each(|(item, cell)| dense[cell * width..][..width].clone_from_slice(&values[item * width..][..width]));
        });
        if self.return_presence_mask {
            let presence = call.output::<Bool>(1, front)?;
            presence.fill(false.into());
            present().for_each(|(_, cell)| presence[cell] = true.into());
        }
        Ok(())
    }

    fn backward(&self, call: &Call<'_>) -> Result<()> {
        let (front, mut cells) = self.cells(call, 2)?;
        ensure!(
            call.shape(1)?.starts_with(&front),
            "{:?} is {}, but must start with {front:?}",
            call.name(1),
            call.describe(1)
        );
        // Of the values for one cell, only the last was kept.
        let mut is_taken = std::collections::HashSet::new();
        cells.iter_mut().rev().for_each(|cell| *cell = cell.filter(|&cell| is_taken.insert(cell)));
        pick_rows(call, (1, front.len()), (0, &[cells.len()]), cells.iter().copied()).map(drop)
    }
}

#[derive(Arguments)]
struct SparseToDense {
    #[default(0)]
    output_first_dim: usize,
}

impl SparseToDense {
    fn dims(&self, indices: &[Dim], values: &[Dim], rows: Dim) -> Result<Dims> {
        let matches = values.len() >= indices.len() && indices.iter().zip(values).all(|(a, &b)| a.may_equal(b));
        ensure!(matches, "the values {values:?} must begin with the shape of the indices, {indices:?}");
        let rows = if self.output_first_dim > 0 { self.output_first_dim.into() } else { rows };
        Ok([rows].iter().chain(&values[indices.len()..]).copied().collect())
    }

    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let indices = call.integers(0)?;
        let values = call.input::<T>(1)?;
        let rows = match call.input_count() {
            3 => call.dims(2)?[resolve_axis(0, call.dims(2)?.len())?],
            _ => indices.iter().max().map_or(0, |&last| last.max(0) as usize + 1).into(),
        };
        let dense = call.output_tensor(0, T::DTYPE, self.dims(call.dims(0)?, values.shape.dims(), rows)?)?;
        let (_, rows, width) = around(dense.shape(), 0);
        let dense = dense.as_mut_slice::<T>()?;
        dense.fill(T::default());
        for (position, &index) in indices.iter().enumerate() {
            accumulate(&mut dense[checked_index(index, rows)? * width..][..width], &values[position * width..]);
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    let lists = |example: Example| example.values(&[3], &[2, 0, 1]).values(&[3], &[3i64, 0, 1]);

    ops.declare::<BatchSparseToDense>("A matrix with a row for each list, which has the values in the columns `ids`.")
        .inputs("lengths, ids, values, shape_like?")
        .shape(|op, facts| {
            let like = facts.dims(3).ok().and_then(|dims| dims.get(1).copied()).unwrap_or(Dim::UNKNOWN);
            facts.set(0, DType::F32, [rows_of(facts, 0)?, usize::try_from(op.dense_last_dim).map_or(like, Dim::from)])
        })
        .run(BatchSparseToDense::run)
        .gradient(|gradient| gradient.add("BatchDenseToSparse", &[In(0), In(1), OutGrad(0)], &[InGrad(2)]).map(drop))
        .example(move |example| lists(example).floats(&[3]).with("dense_last_dim", 4).with("default_value", 0.5));

    ops.declare_as::<()>("BatchDenseToSparse", "For each list, the values of its row in the columns `ids`.")
        .inputs("lengths, ids, dense")
        .shape(|(), facts| facts.set(0, facts.dtype(2)?, [rows_of(facts, 1)?]))
        .run(|(), call| {
            let [_, width] = matrix(call, 2)?;
            let (rows, cells) = cells(call, width)?;
            call.expect_shape(2, [rows, width])?;
            pick_rows(call, (2, 2), (0, call.shape(1)?), cells.map(Some)).map(drop)
        })
        .gradient(|gradient| {
            gradient.add("BatchSparseToDense", &[In(0), In(1), OutGrad(0), In(2)], &[InGrad(2)]).map(drop)
        })
        .example(move |example| lists(example).floats(&[3, 4]));

    ops.declare_as::<()>("SegmentOneHot", "A matrix with a row for each list, which has ones in the columns `ids`.")
        .inputs("lengths, ids, width")
        .no_gradient()
        .shape(|(), facts| facts.set(0, DType::F32, [rows_of(facts, 0)?, Dim::UNKNOWN]))
        .run(|(), call| {
            let width = call.scalar::<i64>(2)?;
            ensure!(width > 0, "{:?} is {width}, but must be positive", call.name(2));
            let (rows, cells) = cells(call, width as usize)?;
            let dense = call.output::<f32>(0, [rows, width as usize])?;
            dense.fill(0.0);
            cells.for_each(|cell| dense[cell] = 1.0);
            Ok(())
        })
        .example(move |example| lists(example).values(&[], &[4i64]));

    ops.declare::<SparseToDenseMask>("For each list, the value of each id in `mask`, or else the default.")
        .inputs("ids, values, default, lengths?")
        .outputs("dense, presence?")
        .shape(|op, facts| {
            let lists = (facts.input_count() == 4).then(|| rows_of(facts, 3)).transpose()?;
            let front: Dims = lists.into_iter().chain([op.mask.len().into()]).collect();
            facts.set(0, facts.dtype(1)?, with_front(facts.dims(2)?, 0, &front)?)?;
            facts.set(1, DType::Bool, front)
        })
        .run(SparseToDenseMask::run)
        .gradient(|gradient| {
            let inputs = &[In(0), OutGrad(0), In(3)][..gradient.input_count() - 1];
            gradient.add("SparseToDenseMaskGradient", inputs, &[InGrad(1)]).map(drop)
        })
        .example(|example| example.values(&[3], &[6, 1, 2]).floats(&[3]).floats(&[]).with("mask", [2, 9, 6]))
        .example(|example| {
            let example = example.values(&[4], &[6i64, 2, 6, 2]).floats(&[4, 2]).floats(&[2]).values(&[2], &[3, 1]);
            example.with("mask", [2, 9, 6]).with("return_presence_mask", true).outputs(2)
        });
    ops.declare_as::<SparseToDenseMask>("SparseToDenseMaskGradient", "Gives each cell's gradient to the value in it.")
        .inputs("ids, dY, lengths?")
        .outputs("dValues")
        .shape(|_, facts| {
            facts.set(0, facts.dtype(1)?, with_front(facts.dims(1)?, facts.input_count() - 1, &[rows_of(facts, 0)?])?)
        })
        .run(SparseToDenseMask::backward);

    ops.declare::<SparseToDense>("Zeros, with each row of `values` added to the row that its index names.")
        .inputs("indices, values, like?")
        .shape(|op, facts| {
            let rows = if facts.input_count() == 3 { facts.dims(2)?.first().copied() } else { None };
            facts.set(0, facts.dtype(1)?, op.dims(facts.dims(0)?, facts.dims(1)?, rows.unwrap_or(Dim::UNKNOWN))?)
        })
        .run(|op, call| by_dtype!(call, 1, T => op.run::<T>(call)))
        .gradient(|gradient| gradient.add("Gather", &[OutGrad(0), In(0)], &[InGrad(1)]).map(drop))
        .onnx(|op, form| {
            let indices = form.input(0).cast(DType::I64);
            let values = form.input(1);
            let rows = match (op.output_first_dim, form.input_count()) {
                (0, 3) => form.input(2).sizes(0..1),
                (0, _) => indices.apply("ReduceMax").reshape([1]).combine("Add", form.integers([1])),
                (rows, _) => form.integers([rows as i64]),
            };
            let shape = rows.combine("Concat", values.sizes(form.dims(0)?.len()..form.dims(1)?.len())).with("axis", 0);
            let zeros = form.scalar(0)?.cast(form.dtype(1)?).combine("Expand", shape);
            let indices = indices.combine("Unsqueeze", form.integers([-1]));
            form.set(0, form.node("ScatterND", [zeros, indices, values]).with("reduction", "add"))
        })
        .example(|example| example.values(&[3], &[3, 0, 3]).floats(&[3, 2]));
}
