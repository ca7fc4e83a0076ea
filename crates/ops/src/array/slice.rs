//! Taking a block out of a tensor.

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, GradientPorts, Inference, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents, Shape, by_size, contiguous_strides, copy_strided};

use crate::support::axes::{distinct_axes, resolve_axes, resolve_axis};
use crate::support::imported::{declare_onnx, shape_or_rank};

#[derive(Arguments)]
struct Slice {
    starts: Vec<i64>,
    ends: Vec<i64>,
}

/// The block's first index and its size on each axis. A bound of -1 is the end of the axis, not its last element.
fn block(dims: &[Dim], starts: &[i64], ends: &[i64]) -> Result<(Shape, Dims)> {
    let fits = starts.len() == ends.len() && starts.len() <= dims.len();
    ensure!(fits, "starts {starts:?} and ends {ends:?} must be equally long, and no longer than the shape {dims:?}");
    let mut first = Shape::from_elem(0, dims.len());
    let mut sizes = Dims::from(dims);
    for (axis, (&start, &end)) in starts.iter().zip(ends).enumerate().filter(|(_, bounds)| *bounds != (&0, &-1)) {
        let Some(size) = dims[axis].known().map(|size| size as i64) else {
            sizes[axis] = Dim::UNKNOWN;
            continue;
        };
        let [from, to] = [start, end].map(|bound| {
            if size == 0 {
                0
            } else if bound < 0 {
                size + 1 + bound
            } else {
                bound.min(size)
            }
        });
        ensure!(0 <= from && from <= to, "axis {axis} of {dims:?} has no range from {start} to {end}");
        first[axis] = from as usize;
        sizes[axis] = ((to - from) as usize).into();
    }
    Ok((first, sizes))
}

impl Slice {
    /// The index of the block's first element, and its shape. The bounds are inputs if there are at least three.
    fn locate(&self, call: &Call<'_>) -> Result<(usize, Dims)> {
        let (first, sizes) = match call.input_count() {
            ..3 => block(call.dims(0)?, &self.starts, &self.ends)?,
            _ => block(call.dims(0)?, &call.integers(1)?, &call.integers(2)?)?,
        };
        Ok((
            first.iter().zip(contiguous_strides(call.shape(0)?)).map(|(index, stride)| index * stride as usize).sum(),
            sizes,
        ))
    }
}

/// Makes a block of the first input the first output. The block starts at the element `first`.
fn copy_block(call: &Call<'_>, first: usize, dims: &[Dim], strides: &[isize]) -> Result<()> {
    let whole = call.tensor(0)?;
    let part = call.output_tensor(0, whole.dtype(), dims)?;
    let shape = Shape::from(part.shape());
    by_size!(whole.dtype(), T => {
        copy_strided::<T>(&shape, (whole.bits()?, first, strides), (part.bits_mut()?, 0, &contiguous_strides(&shape)))
    });
    Ok(())
}

/// The positions that ONNX's slice takes along one axis.
struct Cut {
    axis: usize,
    first: usize,
    count: Dim,
    step: i64,
}

impl Cut {
    /// Resolves one cut. A negative bound counts from the end, and a bound out of range stops at the axis's end.
    fn new(dims: &[Dim], [start, end, axis, step]: [i64; 4]) -> Result<Self> {
        let axis = resolve_axis(axis, dims.len())?;
        ensure!(step != 0, "a step is 0");
        let Some(size) = dims[axis].known() else { return Ok(Self { axis, first: 0, count: Dim::UNKNOWN, step }) };
        let size = size as i128;
        // Backward, a slice starts at the last element at most, and may end just before the first.
        let (lowest_end, highest) = if step < 0 { (-1, size - 1) } else { (0, size) };
        let from_start = |bound: i64| i128::from(bound) + if bound < 0 { size } else { 0 };
        let first = from_start(start).max(0).min(highest);
        let end = from_start(end).max(lowest_end).min(highest);
        let span = ((end - first) * i128::from(step.signum())).max(0) as u64;
        let count = span.div_ceil(step.unsigned_abs()) as usize;
        // A step that is never taken may be large enough to overflow a stride.
        Ok(Self { axis, first: first.max(0) as usize, count: count.into(), step: if count > 1 { step } else { 1 } })
    }

    /// One cut for each position in the lists of starts, ends, axes and steps.
    fn all(dims: &[Dim], lists: [&[i64]; 4]) -> Result<Vec<Self>> {
        let lengths = lists.map(<[i64]>::len);
        ensure!(lengths == [lengths[0]; 4], "the starts, ends, axes and steps have the lengths {lengths:?}");
        distinct_axes(lists[2], dims.len())?;
        (0..lengths[0]).map(|index| Self::new(dims, lists.map(|list| list[index]))).collect()
    }
}

fn onnx_slice_dims(facts: &Inference<'_>) -> Result<Dims> {
    let mut dims = Dims::from(facts.dims(0)?);
    let axes = facts.integers(3)?;
    if let (Ok(starts), Ok(ends), Ok(steps)) = (facts.integers(1), facts.integers(2), facts.integers(4)) {
        for cut in Cut::all(&dims, [&starts, &ends, &axes, &steps])? {
            dims[cut.axis] = cut.count;
        }
    } else {
        for axis in resolve_axes(&axes, dims.len())? {
            dims[axis] = Dim::UNKNOWN;
        }
    }
    Ok(dims)
}

fn onnx_slice(call: &Call<'_>) -> Result<()> {
    let mut dims = Dims::from(call.dims(0)?);
    let mut strides = call.tensor(0)?.strides();
    let mut first = 0;
    for cut in Cut::all(&dims, [&call.integers(1)?, &call.integers(2)?, &call.integers(3)?, &call.integers(4)?])? {
        dims[cut.axis] = cut.count;
        first += cut.first * strides[cut.axis] as usize;
        strides[cut.axis] *= cut.step as isize;
    }
    copy_block(call, first, &dims, &strides)
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Slice>("The block from `starts` up to `ends`. A negative bound counts back from one past the end.")
        .inputs("X, starts?, ends?")
        .shape(|op, facts| {
            let dims = facts.dims(0)?;
            facts.set(0, facts.dtype(0)?, Dims::from_elem(Dim::UNKNOWN, dims.len()))?;
            let (_, sizes) = match facts.input_count() {
                1 => block(dims, &op.starts, &op.ends)?,
                _ => block(dims, &facts.integers(1)?, &facts.integers(2)?)?,
            };
            facts.set(0, facts.dtype(0)?, sizes)
        })
        .run(|op, call| {
            ensure!(call.input_count() != 2, "starts is an input, so ends must be one too");
            let (first, sizes) = op.locate(call)?;
            copy_block(call, first, &sizes, &call.tensor(0)?.strides())
        })
        .varying_gradient_operator(
            |_, count| GradientPorts::new((0..count).map(In).chain([OutGrad(0)]), [InGrad(0)]),
            |gradient| gradient.input.len().saturating_sub(1),
        )
        .onnx(|op, form| {
            let [starts, ends] = [(1, &op.starts), (2, &op.ends)].map(|(input, bounds)| {
                if form.input_count() == 1 {
                    return form.integers(
                        bounds.iter().map(|&bound| if bound == -1 { i64::MAX } else { bound + i64::from(bound < 0) }),
                    );
                }
                let bounds = form.input(input).cast(DType::I64);
                let constant = |value| form.integers([value]);
                let shifted = bounds.combine("Add", bounds.combine("Less", constant(0)).cast(DType::I64));
                form.node("Where", [bounds.combine("Equal", constant(-1)), constant(i64::MAX), shifted])
            });
            form.set(0, form.node("Slice", [form.input(0), starts, ends]))
        })
        .example(|example| example.floats(&[3, 5]).with("starts", [0, 1]).with("ends", [-1, -2]))
        .example(|example| example.floats(&[4, 3, 2]).values(&[2], &[-3, 0]).values(&[2], &[9, -1]));

    ops.declare_as::<Slice>("SliceGradient", "Zeros in the shape of `X`, with `dY` in the block.")
        .inputs("X, starts?, ends?, dY")
        .shape_like(&[0])
        .run(|op, call| {
            let last = call.input_count() - 1;
            let (first, sizes) = op.locate(call)?;
            call.expect_shape(last, sizes.dims())?;
            let part = call.tensor(last)?;
            let whole = call.output_tensor(0, part.dtype(), call.shape(0)?)?;
            let strides = whole.strides();
            by_size!(part.dtype(), T => {
                whole.bits_mut()?.fill(T::default());
                copy_strided::<T>(part.shape(), (part.bits()?, 0, &part.strides()), (whole.bits_mut()?, first, &strides));
            });
            Ok(())
        });

    declare_onnx::<()>(ops, "Slice", "X, starts, ends, axes, steps")
        .shape(|_, facts| shape_or_rank(facts, onnx_slice_dims))
        .run(|_, call| onnx_slice(call))
        .onnx(|(), form| {
            let lists = (1..form.input_count()).map(|input| form.input_as(input, DType::I64));
            form.set(0, form.node("Slice", [form.input(0)].into_iter().chain(lists)))
        })
        .example(|example| {
            let lists: [[i64; 2]; 4] = [[1, -1], [99, -99], [0, -1], [1, -2]];
            lists.iter().fold(example.floats(&[3, 5]), |example, list| example.values(&[2], list))
        });
}
