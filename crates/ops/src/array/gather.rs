//! Picking slices of a tensor by index.

use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Grad, Gradient, GradientPorts, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Number, by_size};

use crate::support::axes::{around, rank_for, resolve_axis};
use crate::support::imported::declare_onnx;
use crate::support::indices::checked_index;
use crate::support::rows::accumulate;
use crate::support::selection::{Selection, slice_dims};

#[derive(Arguments)]
struct Gather {
    axis: Option<i64>,
    #[default(false)]
    match_outer: bool,
    wrap_indices: Option<bool>,
    #[default(false)]
    dense_gradient: bool,
}

#[derive(Arguments)]
struct GatherElements {
    #[default(0)]
    axis: i64,
}

#[derive(Arguments)]
struct GatherND {
    #[default(0)]
    batch_dims: usize,
}

impl Gather {
    /// The axis and the output's shape. With `match_outer`, the indices begin with the data's axes before it.
    fn layout(&self, default_axis: i64, data: &[Dim], indices: &[Dim]) -> Result<(usize, Dims)> {
        let axis = resolve_axis(self.axis.unwrap_or(default_axis), data.len())?;
        let shared = if self.match_outer { axis } else { 0 };
        let matches = indices.len() >= shared && (0..shared).all(|i| indices[i].may_equal(data[i]));
        ensure!(matches, "with match_outer, the indices {indices:?} must begin as the data {data:?} do");
        Ok((axis, data[..axis].iter().chain(&indices[shared..]).chain(&data[axis + 1..]).copied().collect()))
    }

    /// Calls `visit` with each slice's offset in the data, its offset in the output, and its length.
    fn slices(&self, call: &Call<'_>, axis: usize, mut visit: impl FnMut(usize, usize, usize)) -> Result<()> {
        let (outer, size, inner) = around(call.shape(0)?, axis);
        let indices = call.integers(1)?;
        let wraps = self.wraps(axis);
        let count = if self.match_outer { indices.len() / outer.max(1) } else { indices.len() };
        if count == 0 {
            return Ok(());
        }
        for block in 0..outer {
            let first = if self.match_outer { block * count } else { 0 };
            for (position, &index) in indices[first..][..count].iter().enumerate() {
                let index = checked_index(if wraps && index < 0 { index + size as i64 } else { index }, size)?;
                visit((block * size + index) * inner, (block * count + position) * inner, inner);
            }
        }
        Ok(())
    }

    fn run(&self, call: &Call<'_>, default_axis: i64) -> Result<()> {
        let data = call.tensor(0)?;
        let (axis, dims) = self.layout(default_axis, call.dims(0)?, call.dims(1)?)?;
        let output = call.output_tensor(0, data.dtype(), dims)?;
        by_size!(data.dtype(), T => {
            let (data, output) = (data.bits::<T>()?, output.bits_mut::<T>()?);
            self.slices(call, axis, |from, to, length| output[to..][..length].clone_from_slice(&data[from..][..length]))
        })
    }

    fn backward<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let (axis, dims) = self.layout(1, call.dims(0)?, call.dims(1)?)?;
        call.expect_shape(2, dims)?;
        let dy = call.input::<T>(2)?;
        let dx = call.output::<T>(0, call.shape(0)?)?;
        dx.fill(T::default());
        self.slices(call, axis, |to, from, length| accumulate(&mut dx[to..][..length], &dy[from..]))
    }

    /// PyTorch reads an index that has no axes back to the host, so one that is no constant is made a list.
    fn one_on_device(&self, form: &Form<'_>, default_axis: i64) -> Result<()> {
        ensure!(form.dims(1)?.is_empty() && form.fact(1).value.is_none() && !self.match_outer, "it is a list");
        let (axis, _) = self.layout(default_axis, form.dims(0)?, form.dims(1)?)?;
        let list = self.checked_indices(form, axis)?.reshape([1]);
        let slices = form.input(0).combine("Gather", list).with("axis", axis);
        form.set(0, slices.combine("Squeeze", form.integers([axis as i64])))
    }

    fn checked_indices<'f, 'a>(&self, form: &'f Form<'a>, axis: usize) -> Result<Wire<'f, 'a>> {
        let Ok(dims) = form.dims(0) else { return Ok(form.input(1).cast(DType::I64)) };
        Ok(form.indices_within(1, dims[axis], self.wraps(axis)).cast(DType::I64))
    }

    fn wraps(&self, axis: usize) -> bool {
        self.wrap_indices.unwrap_or(axis == 0)
    }

    fn onnx(&self, form: &Form<'_>, default_axis: i64) -> Result<()> {
        let axis = self.axis.unwrap_or(default_axis);
        let axis = resolve_axis(axis, rank_for(&[axis], form.dims(0))?)?;
        let indices = self.checked_indices(form, axis)?;
        form.set(
            0,
            if self.match_outer && axis > 0 {
                form.input(0)
                    .combine("GatherND", indices.combine("Unsqueeze", form.integers([-1])))
                    .with("batch_dims", axis)
            } else {
                form.input(0).combine("Gather", indices).with("axis", axis)
            },
        )
    }
}

fn gradient(gradient: &mut Gradient<'_>, default_axis: i64) -> Result<()> {
    let op = gradient.arguments::<Gather>()?;
    match op.axis.unwrap_or(default_axis) {
        0 if op.dense_gradient => gradient.add("SparseToDense", &[In(1), OutGrad(0), In(0)], &[InGrad(0)]).map(drop),
        0 => {
            let sparse = Grad::Sparse { indices: gradient.name(In(1))?, values: gradient.name(OutGrad(0))? };
            gradient.set_input_grad(0, sparse);
            Ok(())
        }
        axis => {
            let backward = gradient.add("BatchGatherGradient", &[In(0), In(1), OutGrad(0)], &[InGrad(0)])?;
            backward.arg.extend(op.axis.map(|_| Argument::new("axis", axis)));
            Ok(())
        }
    }
}

pub(super) fn register(ops: &Registry) {
    for (name, doc, axis) in [
        ("Gather", "Picks the slices that `indices` names along `axis`, by default the first.", 0),
        ("BatchGather", "`Gather` along the second axis.", 1),
    ] {
        ops.declare_as::<Gather>(name, doc)
            .inputs("data, indices")
            .shape(move |op, facts| facts.set(0, facts.dtype(0)?, op.layout(axis, facts.dims(0)?, facts.dims(1)?)?.1))
            .run(move |op, call| op.run(call, axis))
            .gradient(move |builder| gradient(builder, axis))
            .gradient_ports(|_| Some(GradientPorts::new([In(0), In(1), OutGrad(0)], [InGrad(0)])))
            .onnx(move |op, form| op.onnx(form, axis))
            .device(move |op, form| op.one_on_device(form, axis))
            .example(|example| example.floats(&[3, 4, 2]).values(&[2, 2], &[2, 0, 2, 1]))
            .example(|example| example.floats(&[3, 3]).values(&[2], &[2i64, 2]).with("dense_gradient", true))
            .example(|example| {
                example.floats(&[2, 3, 2]).values(&[2, 2], &[2, 0, 1, 1]).with("axis", 1).with("match_outer", true)
            });
    }

    ops.declare_as::<Gather>("BatchGatherGradient", "Adds each slice of `dY` to where it was gathered from.")
        .inputs("data, indices, dY")
        .shape_like(&[0])
        .run(|op, call| by_dtype!(call, 2, T => op.backward::<T>(call)));

    declare_onnx::<GatherElements>(ops, "GatherElements", "data, indices")
        .shape(|_, facts| facts.set(0, facts.dtype(0)?, facts.dims(1)?))
        .run(|op, call| Selection::of_elements(call, op.axis)?.gather(call))
        .onnx(|op, form| form.set(0, form.node("GatherElements", form.inputs()).with("axis", op.axis)))
        .example(|example| example.floats(&[2, 3]).values(&[2, 2], &[2i64, 0, -1, 1]).with("axis", 1));

    declare_onnx::<GatherND>(ops, "GatherND", "data, indices")
        .shape(|op, facts| match slice_dims(facts.dims(0)?, facts.dims(1)?, op.batch_dims)? {
            Some(dims) => facts.set(0, facts.dtype(0)?, dims),
            None => Ok(()),
        })
        .run(|op, call| Selection::of_slices(call, op.batch_dims)?.gather(call))
        .onnx(|op, form| {
            form.set(
                0,
                form.input(0).combine("GatherND", form.input_as(1, DType::I64)).with("batch_dims", op.batch_dims),
            )
        })
        .example(|example| example.floats(&[2, 3, 2]).values(&[2, 2], &[1i64, 2, 0, -1]))
        .example(|example| example.floats(&[2, 3, 2]).values(&[2, 1], &[1i64, 2]).with("batch_dims", 1));
}
