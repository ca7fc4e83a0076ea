//! Reductions, running totals and rankings, along axes that are inputs.

use std::cmp::Ordering;

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents, Shape, filled_vec};

use super::exact::{ADD, DIV, Exact, MAX, MIN, MUL, Operation};
use super::{declare, shape_or_rank, take};
use crate::reduce::axes::reduced;
use crate::support::axes::{around, resolve_axes, resolve_axis, signed};
use crate::support::broadcast::Walk;

#[derive(Arguments)]
struct Reduce {
    #[default(true)]
    keepdims: bool,
    #[default(false)]
    noop_with_empty_axes: bool,
}

#[derive(Arguments)]
struct Cumulative {
    #[default(false)]
    exclusive: bool,
    #[default(false)]
    reverse: bool,
}

#[derive(Arguments)]
struct TopK {
    #[default(-1)]
    axis: i64,
    #[default(true)]
    largest: bool,
}

impl Reduce {
    fn axes(&self, listed: &[i64], rank: usize) -> Result<Shape> {
        if listed.is_empty() && !self.noop_with_empty_axes {
            Ok((0..rank).collect())
        } else {
            resolve_axes(listed, rank)
        }
    }

    fn run(&self, call: &Call<'_>, operation: Operation, start: f64, is_mean: bool) -> Result<()> {
        let (x, full, dtype) = (Exact::read(call.tensor(0)?)?, call.dims(0)?, call.dtype(0)?);
        let axes = self.axes(&call.integers(1)?, full.len())?;
        let output = call.output_tensor(0, dtype, reduced(full, &axes, self.keepdims))?;
        let (mut totals, mut targets) = (filled_vec(output.len(), Exact::within(dtype, start))?, Vec::new());
        Walk::new(full, [&reduced(full, &axes, true)])
            .runs(0..x.len(), |run, [within]| targets.extend(within.cycle().take(run.len())));
        for (&x, target) in x.iter().zip(targets) {
            totals[target] = operation.apply(totals[target], x)?;
        }
        for total in totals.iter_mut().filter(|_| is_mean) {
            let wide = if dtype.is_float() { DType::F64 } else { DType::I64 };
            *total = DIV.apply(*total, Exact::within(wide, (x.len() / output.len()) as f64))?;
        }
        Exact::write(&totals, output)
    }
}

/// The flat positions of each line of elements along an axis.
fn lines(shape: &[usize], axis: usize) -> impl Iterator<Item = Vec<usize>> {
    let (outer, size, inner) = around(shape, axis);
    let count = if size == 0 { 0 } else { outer * inner };
    (0..count).map(move |line| (0..size).map(|place| (line / inner * size + place) * inner + line % inner).collect())
}

fn single(values: &[i64]) -> Result<i64> {
    match values {
        &[value] => Ok(value),
        _ => fail!("the second input has {} elements, but one is wanted", values.len()),
    }
}

impl Cumulative {
    fn run(&self, call: &Call<'_>, operation: Operation, start: f64) -> Result<()> {
        let (x, mut values) = (call.tensor(0)?, Exact::read(call.tensor(0)?)?);
        for mut line in lines(x.shape(), resolve_axis(single(&call.integers(1)?)?, x.rank())?) {
            if self.reverse {
                line.reverse();
            }
            let mut total = Exact::within(x.dtype(), start);
            for position in line {
                let next = operation.apply(total, values[position])?;
                values[position] = if self.exclusive { total } else { next };
                total = next;
            }
        }
        Exact::write(&values, call.output_tensor(0, x.dtype(), x.shape())?)
    }
}

impl TopK {
    fn dims(&self, dims: &[Dim], count: Option<i64>) -> Result<(usize, Dims)> {
        let (axis, mut dims) = (resolve_axis(self.axis, dims.len())?, Dims::from(dims));
        let fits = |count: i64| count >= 0 && dims[axis].known().is_none_or(|size| count as usize <= size);
        ensure!(count.is_none_or(fits), "k is {}, but the axis has {} values", count.unwrap_or(0), dims[axis]);
        dims[axis] = count.map_or(Dim::UNKNOWN, |count| (count as usize).into());
        Ok((axis, dims))
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (x, count) = (call.tensor(0)?, single(&call.integers(1)?)?);
        let ((axis, dims), values) = (self.dims(call.dims(0)?, Some(count))?, Exact::read(x)?);
        let (indices, (_, size, inner)) = (call.output::<i64>(1, &dims)?, around(x.shape(), axis));
        let (mut sources, is_nan) =
            (filled_vec(indices.len(), 0)?, |at: usize| values[at].partial_cmp(&values[at]).is_none());
        let order = |a: usize, b: usize| values[a].partial_cmp(&values[b]).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)));
        for (mut line, targets) in lines(x.shape(), axis).zip(lines(dims.sizes().unwrap_or_default(), axis)) {
            line.sort_by(|&a, &b| -> Ordering {
                if self.largest { order(b, a) } else { order(a, b) }
            });
            for (source, target) in line.into_iter().zip(targets) {
                (sources[target], indices[target]) = (source, (source / inner % size) as i64);
            }
        }
        take(call, x, dims, sources.into_iter())
    }
}

pub(super) fn register(ops: &Registry) {
    for (name, operation, start) in [
        ("ReduceSum", ADD, 0.0),
        ("ReduceMean", ADD, 0.0),
        ("ReduceProd", MUL, 1.0),
        ("ReduceMax", MAX, f64::NEG_INFINITY),
        ("ReduceMin", MIN, f64::INFINITY),
    ] {
        declare::<Reduce>(ops, name, "X, axes")
            .shape(|op, facts| {
                let (dtype, dims) = (facts.dtype(0)?, facts.dims(0)?);
                if op.keepdims {
                    facts.set(0, dtype, Dims::from_elem(Dim::UNKNOWN, dims.len()))?;
                }
                facts.set(0, dtype, reduced(dims, &op.axes(&facts.integers(1)?, dims.len())?, op.keepdims))
            })
            .run(move |op, call| op.run(call, operation, start, name == "ReduceMean"))
            .onnx(move |op, form| {
                let (x, axes) = (form.input(0), signed(&op.axes(&form.integer_values(1)?, form.dims(0)?.len())?));
                let node = match name {
                    _ if axes.is_empty() => return form.set(0, x),
                    "ReduceSum" => x.combine(name, form.integers(axes)),
                    _ => x.apply(name).with("axes", axes),
                };
                form.set(0, node.with("keepdims", op.keepdims))
            })
            .example(|example| example.floats(&[2, 3, 2]).values(&[2], &[-1i64, 0]).with("keepdims", false));
    }

    declare::<Cumulative>(ops, "CumProd", "X, axis")
        .shape_like(&[0])
        .run(|op, call| op.run(call, MUL, 1.0))
        .example(|example| example.floats(&[2, 3]).values(&[], &[1i64]));
    declare::<Cumulative>(ops, "CumSum", "X, axis")
        .shape_like(&[0])
        .run(|op, call| op.run(call, ADD, 0.0))
        .onnx(|op, form| {
            form.set(0, form.node("CumSum", form.inputs()).with("exclusive", op.exclusive).with("reverse", op.reverse))
        })
        .example(|example| example.floats(&[2, 3]).values(&[], &[1i64]).with("exclusive", true).with("reverse", true));

    declare::<TopK>(ops, "TopK", "X, k")
        .outputs("values, indices")
        .shape(|op, facts| {
            let count = facts.integers(1).ok().map(|count| single(&count)).transpose()?;
            shape_or_rank(facts, |facts| Ok(op.dims(facts.dims(0)?, count)?.1))?;
            facts.set(1, DType::I64, Dims::from(facts.output_dims(0)?))
        })
        .run(TopK::run)
        .onnx(|op, form| {
            let node = form.node("TopK", form.inputs()).with("axis", op.axis).with("largest", op.largest);
            node.outputs(2).into_iter().enumerate().try_for_each(|(output, wire)| form.set(output, wire))
        })
        .example(|example| example.floats(&[4, 3]).values(&[1], &[2i64]).with("axis", 0));
}
