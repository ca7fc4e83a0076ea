//! Reshaping, slicing and padding by sizes that are computed, and ranges.

use demitasse_runtime::{Arguments, Call, Declare, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents, Shape, Tensor, by_size, filled_vec};

use super::exact::{ADD, Exact, MUL};
use super::{declare, shape_or_rank};
use crate::array::fill::{listed_dims, sizes};
use crate::array::tile::broadcast;
use crate::support::axes::{around, resolve_axes, resolve_axis};
use crate::support::broadcast::align_numpy;

#[derive(Arguments)]
struct Reshape {
    #[default(false)]
    allowzero: bool,
}

#[derive(Arguments)]
struct Slice;

#[derive(Arguments)]
struct Pad {
    #[default("constant")]
    mode: String,
}

impl Reshape {
    fn dims(&self, old: &[Dim], wanted: &[i64]) -> Result<Dims> {
        let size = |(axis, &size): (usize, &i64)| match (size, old.get(axis)) {
            (0, Some(&kept)) if !self.allowzero => Ok(kept),
            (0.., _) => Ok(Dim::from(size as usize)),
            (-1, _) if !wanted[..axis].contains(&-1) => Ok(Dim::ONE),
            _ => fail!("the shape {wanted:?} can have one -1, and no other negative size"),
        };
        let mut dims: Dims = wanted.iter().enumerate().map(size).collect::<Result<_>>()?;
        if let Some(axis) = wanted.iter().position(|&size| size == -1) {
            let sizes = old.volume().known().zip(dims.volume().known());
            dims[axis] = sizes.map_or(Dim::UNKNOWN, |(total, rest)| total.checked_div(rest).unwrap_or(0).into());
        }
        ensure!(dims.volume().may_equal(old.volume()), "the shape {old:?} cannot become {wanted:?}");
        Ok(dims)
    }
}

fn squeezed(dims: &[Dim], axes: &[i64]) -> Result<Dims> {
    let listed = axes;
    let axes = resolve_axes(listed, dims.len())?;
    ensure!(axes.len() == listed.len(), "the axes {listed:?} name one twice");
    ensure!(axes.iter().all(|&axis| dims[axis].may_equal(1)), "the axes {axes:?} of {dims:?} are not all of size 1");
    Ok(crate::reduce::axes::reduced(dims, &axes, false))
}

fn unsqueezed(dims: &[Dim], axes: &[i64]) -> Result<Dims> {
    let (resolved, mut dims) = (resolve_axes(axes, dims.len() + axes.len())?, Dims::from(dims));
    ensure!(resolved.len() == axes.len(), "the axes {axes:?} name one twice");
    resolved.iter().for_each(|&axis| dims.insert(axis, Dim::ONE));
    Ok(dims)
}

/// Declares an operator whose second input lists what `rule` makes the shape from. `rank` needs only its length.
fn reshaper<'r, A: Arguments>(
    ops: &'r Registry,
    name: &'static str,
    rank: fn(usize, usize) -> usize,
    rule: fn(&A, &[Dim], &[i64]) -> Result<Dims>,
    list: &'static [i64],
) -> Declare<'r, A> {
    declare::<A>(ops, name, "X, list")
        .only_reshapes()
        .shape(move |op, facts| {
            if let Some(length) = facts.dims(1)?.volume().known().filter(|&length| length <= demitasse_tensor::MAX_RANK)
            {
                let old = if name == "Reshape" { 0 } else { facts.dims(0)?.len() };
                facts.set(0, facts.dtype(0)?, Dims::from_elem(Dim::UNKNOWN, rank(old, length)))?;
            }
            facts.set(0, facts.dtype(0)?, rule(op, facts.dims(0)?, &facts.integers(1)?)?)
        })
        .run(move |op, call| {
            let dims = rule(op, call.dims(0)?, &call.integers(1)?)?;
            let Some(shape) = dims.sizes() else { fail!("the shape {dims:?} is too large") };
            Ok(call.update_tensor(0, 0)?.reshape(shape)?)
        })
        .onnx_as(name)
        .example(move |example| example.floats(&[2, 1, 3]).values(&[list.len()], list))
}

/// The positions that a slice takes along one axis.
#[derive(Clone, Copy)]
struct Cut {
    axis: usize,
    first: usize,
    count: Dim,
    step: i64,
}

impl Slice {
    /// Resolves the starts, ends, axes and steps for an input of this shape.
    fn cuts(dims: &[Dim], [starts, ends, axes, steps]: [&[i64]; 4]) -> Result<Vec<Cut>> {
        let lengths = [starts, ends, axes, steps].map(<[i64]>::len);
        ensure!(lengths == [axes.len(); 4], "the starts, ends, axes and steps have the lengths {lengths:?}");
        ensure!(resolve_axes(axes, dims.len())?.len() == axes.len(), "the axes {axes:?} name one twice");
        let cut = |index: usize| {
            let (axis, step) = (resolve_axis(axes[index], dims.len())?, steps[index]);
            ensure!(step != 0, "a step is 0");
            let Some(size) = dims[axis].known().map(|size| size as i128) else {
                return Ok(Cut { axis, first: 0, count: Dim::UNKNOWN, step });
            };
            let back = i128::from(step < 0);
            let place = |value: i64, lowest: i128| {
                (i128::from(value) + if value < 0 { size } else { 0 }).max(lowest).min(size - back)
            };
            let (first, end) = (place(starts[index], 0), place(ends[index], -back));
            let span = ((end - first) * i128::from(step.signum())).max(0) as u64;
            let count = span.div_ceil(step.unsigned_abs()) as usize;
            Ok(Cut { axis, first: first.max(0) as usize, count: count.into(), step: if count > 1 { step } else { 1 } })
        };
        (0..axes.len()).map(cut).collect()
    }

    fn shape(&self, facts: &mut Inference<'_>) -> Result<()> {
        shape_or_rank(facts, |facts| {
            let mut dims = Dims::from(facts.dims(0)?);
            let lists = (1..5).map(|input| facts.integers(input)).collect::<Result<Vec<_>>>();
            match lists {
                Ok(lists) => Self::cuts(&dims, [0, 1, 2, 3].map(|list| &lists[list][..]))?
                    .into_iter()
                    .for_each(|cut| dims[cut.axis] = cut.count),
                Err(_) => resolve_axes(&facts.integers(3)?, dims.len())?.iter().for_each(|&a| dims[a] = Dim::UNKNOWN),
            }
            Ok(dims)
        })
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (x, lists) = (call.tensor(0)?, (1..5).map(|input| call.integers(input)).collect::<Result<Vec<_>>>()?);
        let (mut shape, mut strides, mut offset) = (Shape::from(x.shape()), x.strides(), x.storage_offset());
        for Cut { axis, first, count, step } in Self::cuts(x.shape().dims(), [0, 1, 2, 3].map(|list| &*lists[list]))? {
            shape[axis] = count.known().unwrap_or(0);
            offset += first * strides[axis] as usize;
            strides[axis] *= step as isize;
        }
        Ok(call.output_value(0)?.make_tensor().copy_from(&x.as_strided(&shape, &strides, offset)?)?)
    }
}

impl Pad {
    fn dims(dims: &[Dim], pads: &[i64]) -> Result<Dims> {
        ensure!(pads.len() == 2 * dims.len(), "there are {} pads, but {dims:?} needs two for each axis", pads.len());
        let grown =
            |(axis, size): (usize, &Dim)| match (size.known(), pads[axis].saturating_add(pads[dims.len() + axis])) {
                (_, 0) => Ok(*size),
                (None, _) => Ok(Dim::UNKNOWN),
                (Some(size), more) => match size.checked_add_signed(more as isize) {
                    Some(size) => Ok(size.into()),
                    None => fail!("the pads {pads:?} take more than there is from {dims:?}"),
                },
            };
        dims.iter().enumerate().map(grown).collect()
    }

    /// The position that is read for one that may lie outside `0..size`, or `None` for the constant.
    fn source(&self, position: i64, size: i64) -> Result<Option<usize>> {
        let period = (2 * size - 2).max(1);
        Ok(match self.mode.as_str() {
            _ if (0..size).contains(&position) => Some(position as usize),
            "constant" => None,
            "edge" | "wrap" | "reflect" if size == 0 => fail!("an empty axis can be padded only with a constant"),
            "edge" => Some(position.clamp(0, size - 1) as usize),
            "wrap" => Some(position.rem_euclid(size) as usize),
            "reflect" => Some(position.rem_euclid(period).min(period - position.rem_euclid(period)) as usize),
            other => fail!("the mode is {other:?}, but constant, edge, reflect or wrap is wanted"),
        })
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (mut x, pads, value) = (call.tensor(0)?.clone(), call.integers(1)?, call.tensor(2)?);
        ensure!(
            value.dtype() == x.dtype() && value.len() == 1,
            "the value is {value}, but one {} is wanted",
            x.dtype()
        );
        let (dims, rank) = (Self::dims(x.shape().dims(), &pads)?, x.rank());
        for axis in (0..rank).filter(|&axis| pads[axis] != 0 || pads[rank + axis] != 0) {
            let ((_, size, inner), mut shape) = (around(x.shape(), axis), Shape::from(x.shape()));
            shape[axis] = dims[axis].known().unwrap_or(usize::MAX);
            // A negative pad crops first, so that what it takes away is neither wrapped nor reflected.
            let [cut, end_cut] = [axis, rank + axis].map(|end| pads[end].saturating_neg().clamp(0, size as i64));
            let (kept, before) = ((size as i64 - cut - end_cut).max(0), pads[axis].max(0));
            let mut padded = Tensor::zeros(x.dtype(), &shape)?;
            by_size!(x.dtype(), T => {
                let (source, value) = (x.bits::<T>()?, &value.bits::<T>()?[0]);
                for (row, target) in padded.bits_mut::<T>()?.chunks_mut(inner.max(1)).enumerate() {
                    match self.source(((row % shape[axis]) as i64).saturating_sub(before), kept)? {
                        Some(from) => target.clone_from_slice(&source[(row / shape[axis] * size + cut as usize + from) * inner..][..inner]),
                        None => target.iter_mut().for_each(|y| y.clone_from(value)),
                    }
                }
            });
            x = padded;
        }
        Ok(call.output_value(0)?.make_tensor().copy_from(&x)?)
    }
}

/// The first value, the step and the length of a range.
fn range(limits: [&Tensor; 3]) -> Result<(Exact, Exact, usize)> {
    let [start, end, step] = limits.map(Exact::read);
    let (start, step, count) = match (&start?[..], &end?[..], &step?[..]) {
        (&[start @ Exact::Float(a)], &[Exact::Float(b)], &[step @ Exact::Float(c)]) => (start, step, (b - a) / c),
        (&[start @ Exact::Integer(a)], &[Exact::Integer(b)], &[step @ Exact::Integer(c)]) => {
            (start, step, (b - a) as f64 / c as f64)
        }
        _ => fail!("the start, the limit and the step must be single numbers of one type"),
    };
    ensure!(count.is_finite(), "the range has no end");
    Ok((start, step, count.ceil() as usize))
}

pub(super) fn register(ops: &Registry) {
    reshaper(ops, "Reshape", |_, length| length, Reshape::dims, &[0, -1])
        .onnx(|op, form| form.set(0, form.node("Reshape", form.inputs()).with("allowzero", op.allowzero)));
    reshaper::<()>(ops, "Squeeze", usize::saturating_sub, |_, dims, axes| squeezed(dims, axes), &[-2]);
    reshaper::<()>(ops, "Unsqueeze", |old, length| old + length, |_, dims, axes| unsqueezed(dims, axes), &[-1, 0]);

    declare(ops, "Slice", "X, starts, ends, axes, steps").shape(Slice::shape).run(Slice::run).onnx_as("Slice").example(
        |example| {
            let lists: [[i64; 2]; 4] = [[1, -1], [99, -99], [0, -1], [1, -2]];
            lists.iter().fold(example.floats(&[3, 5]), |example, list| example.values(&[2], list))
        },
    );

    declare::<Pad>(ops, "Pad", "X, pads, value")
        .shape(|_, facts| shape_or_rank(facts, |facts| Pad::dims(facts.dims(0)?, &facts.integers(1)?)))
        .run(Pad::run)
        .onnx(|op, form| {
            ensure!(op.mode != "wrap", "the ONNX that is written has no padding that wraps");
            form.set(0, form.node("Pad", form.inputs()).with("mode", op.mode.as_str()))
        })
        .example(|example| example.floats(&[2, 3]).values(&[4], &[1i64, -1, 0, 2]).floats(&[]))
        .example(|e| e.floats(&[1, 2, 4]).values(&[6], &[0i64, 0, 2, 0, 0, 1]).floats(&[]).with("mode", "reflect"));

    declare::<()>(ops, "Expand", "X, shape")
        .shape(|_, facts| {
            facts.set(0, facts.dtype(0)?, align_numpy(facts.dims(0)?, &listed_dims(facts, 1, sizes)?)?.result)
        })
        .run(|_, call| {
            let aligned = align_numpy(call.dims(0)?, &sizes(&call.integers(1)?)?)?;
            broadcast(call, (&aligned.a, &aligned.result), &aligned.result)
        })
        .onnx_as("Expand")
        .example(|example| example.floats(&[3, 1]).values(&[3], &[2i64, 1, 2]));

    declare::<()>(ops, "Range", "start, limit, step")
        .shape(|_, facts| {
            facts.set(0, facts.dtype(0)?, [Dim::UNKNOWN])?;
            facts.set(0, facts.dtype(0)?, [range([facts.value(0)?, facts.value(1)?, facts.value(2)?])?.2])
        })
        .run(|_, call| {
            let (start, step, count) = range([call.tensor(0)?, call.tensor(1)?, call.tensor(2)?])?;
            let output = call.output_tensor(0, call.dtype(0)?, [count])?;
            let wide = if output.dtype().is_float() { DType::F64 } else { DType::I64 };
            let mut values = filled_vec(count, start)?;
            for (index, value) in values.iter_mut().enumerate() {
                *value = ADD.apply(start, MUL.apply(step, Exact::within(wide, index as f64))?)?;
            }
            Exact::write(&values, output)
        })
        .onnx_as("Range")
        .example(|example| example.values(&[], &[7i64]).values(&[], &[0i64]).values(&[], &[-3i64]));
}
