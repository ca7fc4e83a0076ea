//! Reading and writing elements by their coordinates.

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{Bool, DType, Dim, Dims, by_size, contiguous_strides, filled_vec};

use super::exact::{ADD, Exact, MAX, MIN, MUL};
use super::{coordinates, declare, take};
use crate::support::axes::resolve_axis;
use crate::support::indices::checked_index;

#[derive(Arguments)]
struct Indexing {
    #[default(0)]
    axis: i64,
    #[default(0)]
    batch_dims: usize,
    #[default("none")]
    reduction: String,
}

fn wrapped(index: i64, size: usize) -> Result<usize> {
    checked_index(if index < 0 { index + size as i64 } else { index }, size)
}

impl Indexing {
    /// For each index, the flat position that has its coordinates, but its value along the axis.
    fn elements(&self, call: &Call<'_>) -> Result<Vec<usize>> {
        let (data, shape) = (call.shape(0)?, call.shape(1)?);
        let (axis, strides) = (resolve_axis(self.axis, data.len())?, contiguous_strides(data));
        let fits =
            shape.len() == data.len() && (0..data.len()).all(|other| other == axis || shape[other] <= data[other]);
        ensure!(fits, "the indices {shape:?} do not lie within the data {data:?}");
        let position = |(flat, &index): (usize, &i64)| {
            let chosen = wrapped(index, data[axis])?;
            let offset =
                |(along, place): (usize, usize)| strides[along] as usize * if along == axis { chosen } else { place };
            Ok(coordinates(shape, flat).map(offset).sum())
        };
        call.integers(1)?.iter().enumerate().map(position).collect()
    }

    /// The shape of the slices that rows of coordinates pick, and the length of a row.
    fn slice_dims(&self, data: &[Dim], indices: &[Dim]) -> Result<(Dims, Option<usize>)> {
        let Some((depth, rows)) = indices.split_last() else { fail!("the indices are a scalar") };
        let (batch, depth) = (self.batch_dims, depth.known());
        let fits = batch <= rows.len()
            && depth.is_none_or(|depth| depth > 0)
            && batch + depth.unwrap_or(0) <= data.len()
            && rows.iter().zip(data).take(batch).all(|(a, &b)| a.may_equal(b));
        ensure!(fits, "the indices {indices:?} do not fit the data {data:?}");
        Ok((rows.iter().chain(&data[batch + depth.unwrap_or(0)..]).copied().collect(), depth))
    }

    /// The flat positions of those slices, and their shape.
    fn slices(&self, call: &Call<'_>) -> Result<(Vec<usize>, Dims)> {
        let (dims, depth) = self.slice_dims(call.dims(0)?, call.dims(1)?)?;
        let (data, indices, depth) = (call.shape(0)?, call.integers(1)?, depth.unwrap_or(1));
        let (batches, inner) = data.split_at(self.batch_dims);
        let rows_in_batch = indices.len() / depth / batches.iter().product::<usize>().max(1);
        let width = inner[depth..].iter().product::<usize>();
        let mut positions = filled_vec((indices.len() / depth).saturating_mul(width), 0)?;
        for (row, indices) in indices.chunks(depth).enumerate() {
            let mut first = row / rows_in_batch;
            for (&index, &size) in indices.iter().zip(inner) {
                first = first * size + wrapped(index, size)?;
            }
            positions[row * width..][..width].iter_mut().zip(first * width..).for_each(|(slot, at)| *slot = at);
        }
        Ok((positions, dims))
    }

    fn scatter(&self, call: &Call<'_>, positions: &[usize], dims: &[Dim]) -> Result<()> {
        call.expect_shape(2, dims)?;
        let (updates, output) = (call.tensor(2)?, call.update_tensor(0, 0)?);
        ensure!(updates.dtype() == output.dtype(), "the updates are {updates}, but {} is wanted", output.dtype());
        let operation = match self.reduction.as_str() {
            "add" | "mean" => ADD,
            "mul" => MUL,
            "max" => MAX,
            "min" => MIN,
            "none" => {
                by_size!(updates.dtype(), T => {
                    let output = output.bits_mut::<T>()?;
                    positions.iter().zip(updates.bits::<T>()?).for_each(|(&at, value)| output[at].clone_from(value));
                });
                return Ok(());
            }
            other => fail!("the reduction is {other:?}, but none, add, mul, max, min or mean is wanted"),
        };
        let (mut values, mut counts) = (Exact::read(output)?, filled_vec(output.len(), 1)?);
        for (&at, update) in positions.iter().zip(Exact::read(updates)?) {
            values[at] = operation.apply(values[at], update)?;
            counts[at] += 1;
        }
        for (value, count) in values.iter_mut().zip(counts).filter(|_| self.reduction == "mean") {
            *value = match *value {
                Exact::Float(sum) => Exact::Float(sum / count as f64),
                Exact::Integer(sum) => Exact::Integer(sum.div_euclid(count)),
            };
        }
        Exact::write(&values, output)
    }

    /// The reduction, if the operator set that is written has it.
    fn written_reduction(&self) -> Result<&str> {
        let name = self.reduction.as_str();
        ensure!(["none", "add", "mul"].contains(&name), "the ONNX that is written has no reduction {name:?}");
        Ok(&self.reduction)
    }
}

fn nonzero(call: &Call<'_>) -> Result<()> {
    let x = call.tensor(0)?.cast(DType::Bool)?;
    let found: Vec<_> = x.as_slice::<Bool>()?.iter().enumerate().filter(|(_, x)| x.get()).map(|(at, _)| at).collect();
    let output = call.output::<i64>(0, [x.rank(), found.len()])?;
    for (column, &flat) in found.iter().enumerate() {
        coordinates(x.shape(), flat).for_each(|(axis, place)| output[axis * found.len() + column] = place as i64);
    }
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    declare::<Indexing>(ops, "GatherElements", "data, indices")
        .shape(|_, facts| facts.set(0, facts.dtype(0)?, facts.dims(1)?))
        .run(|op, call| take(call, call.tensor(0)?, call.shape(1)?, op.elements(call)?.into_iter()))
        .onnx(|op, form| form.set(0, form.node("GatherElements", form.inputs()).with("axis", op.axis)))
        .example(|example| example.floats(&[2, 3]).values(&[2, 2], &[2i64, 0, -1, 1]).with("axis", 1));

    declare::<Indexing>(ops, "GatherND", "data, indices")
        .shape(|op, facts| match op.slice_dims(facts.dims(0)?, facts.dims(1)?)? {
            (dims, Some(_)) => facts.set(0, facts.dtype(0)?, dims),
            _ => Ok(()),
        })
        .run(|op, call| {
            let (positions, dims) = op.slices(call)?;
            take(call, call.tensor(0)?, dims, positions.into_iter())
        })
        .onnx(|op, form| form.set(0, form.node("GatherND", form.inputs()).with("batch_dims", op.batch_dims)))
        .example(|example| example.floats(&[2, 3, 2]).values(&[2, 2], &[1i64, 2, 0, -1]))
        .example(|example| example.floats(&[2, 3, 2]).values(&[2, 1], &[1i64, 2]).with("batch_dims", 1));

    declare::<Indexing>(ops, "ScatterElements", "data, indices, updates")
        .shape_like(&[0])
        .run(|op, call| op.scatter(call, &op.elements(call)?, call.dims(1)?))
        .onnx(|op, form| {
            let node = form.node("ScatterElements", form.inputs()).with("axis", op.axis);
            form.set(0, node.with("reduction", op.written_reduction()?))
        })
        .example(|e| e.floats(&[3, 2]).values(&[2, 1], &[2i64, 2]).floats(&[2, 1]).with("reduction", "add"));

    declare::<Indexing>(ops, "ScatterND", "data, indices, updates")
        .shape_like(&[0])
        .run(|op, call| op.slices(call).and_then(|(positions, dims)| op.scatter(call, &positions, &dims)))
        .onnx(|op, form| form.set(0, form.node("ScatterND", form.inputs()).with("reduction", op.written_reduction()?)))
        .example(|example| example.floats(&[3, 2]).values(&[2, 1], &[2i64, 0]).floats(&[2, 2]));

    declare::<()>(ops, "NonZero", "X")
        .shape(|_, facts| facts.set(0, DType::I64, [facts.dims(0)?.len().into(), Dim::UNKNOWN]))
        .run(|_, call| nonzero(call))
        .onnx_as("NonZero")
        .example(|example| example.values(&[2, 2], &[0f32, 2.0, 3.0, 0.0]));
}
