//! Taking a block out of a tensor.

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents, Shape, by_size, contiguous_strides, copy_strided};

#[derive(Arguments)]
struct Slice {
    starts: Vec<i64>,
    ends: Vec<i64>,
}

/// The block's first index and its size on each axis. A bound of -1 is the end of the axis, not its last element.
fn block(dims: &[Dim], starts: &[i64], ends: &[i64]) -> Result<(Shape, Dims)> {
    let fits = starts.len() == ends.len() && starts.len() <= dims.len();
    ensure!(fits, "starts {starts:?} and ends {ends:?} must be equally long, and no longer than the shape {dims:?}");
    let (mut first, mut sizes) = (Shape::from_elem(0, dims.len()), Dims::from(dims));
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
        (first[axis], sizes[axis]) = (from as usize, ((to - from) as usize).into());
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
            let (whole, (first, sizes)) = (call.tensor(0)?, op.locate(call)?);
            let part = call.output_tensor(0, whole.dtype(), sizes)?;
            let shape = Shape::from(part.shape());
            by_size!(whole.dtype(), T => copy_strided::<T>(
                &shape,
                (whole.bits()?, first, &whole.strides()),
                (part.bits_mut()?, 0, &contiguous_strides(&shape)),
            ));
            Ok(())
        })
        .gradient(|gradient| {
            let inputs: Vec<_> = (0..gradient.input_count()).map(In).chain([OutGrad(0)]).collect();
            gradient.add("SliceGradient", &inputs, &[InGrad(0)]).map(drop)
        })
        .onnx(|op, form| {
            let [starts, ends] = [(1, &op.starts), (2, &op.ends)].map(|(input, bounds)| {
                if form.input_count() == 1 {
                    return form.integers(
                        bounds.iter().map(|&bound| if bound == -1 { i64::MAX } else { bound + i64::from(bound < 0) }),
                    );
                }
                let (bounds, constant) = (form.input(input).cast(DType::I64), |value| form.integers([value]));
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
            let (last, (first, sizes)) = (call.input_count() - 1, op.locate(call)?);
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
}
