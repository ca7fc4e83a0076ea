//! Softmax.

use demitasse_kernels::{math, parallel_chunks_mut};
use demitasse_runtime::Port::{InGrad, Out, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Registry, Result, Transform};
use demitasse_tensor::{Dim, Extents};

use crate::linalg::matmul::flattened;
use crate::support::axes::{resolve_axis, rows_from};

/// The cost of a softmax for each value, in simple operations.
const COST: usize = 8;
/// The lower bound that keeps the logarithm of a probability finite.
pub(crate) const LEAST_PROBABILITY: f32 = 1e-20;

pub(crate) fn softmax(x: &[f32], y: &mut [f32], length: usize) {
    parallel_chunks_mut(y, length, COST * length, |rows, y| {
        math::softmax(&x[rows.start * length..][..y.len()], y, length)
    });
}

/// The arguments of `Softmax`.
#[derive(Arguments)]
pub struct Softmax {
    /// The dimensions from this one on make a row.
    #[default(1)]
    pub axis: i64,
}

impl Softmax {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (_, length) = rows_from(call.shape(0)?, self.axis)?;
        match call.transform::<f32>(0, 0)? {
            Transform::Apart(x, y) => softmax(x, y, length),
            Transform::InPlace(y) => {
                parallel_chunks_mut(y, length, COST * length, |_, y| math::softmax_in_place(y, length))
            }
        }
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let y = call.input::<f32>(0)?;
        let (_, length) = rows_from(y.shape, self.axis)?;
        call.expect_shape(1, y.shape)?;
        parallel_chunks_mut(call.update::<f32>(1, 0)?, length, 4 * length, |rows, gradients| {
            for (gradient, y) in gradients.chunks_mut(length).zip(y[rows.start * length..].chunks(length)) {
                let mean = math::dot(gradient, y);
                gradient.iter_mut().zip(y).for_each(|(gradient, y)| *gradient = (*gradient - mean) * y);
            }
        });
        Ok(())
    }
}

/// The ONNX form. ONNX normalises one axis and Caffe2 all from `axis` on, so those may be flattened first.
pub(crate) fn softmax_form<'f, 'a>(form: &'f Form<'a>, axis: i64) -> Result<Wire<'f, 'a>> {
    let rank = form.dims(0)?.len();
    if resolve_axis(axis, rank)? + 1 == rank {
        return Ok(form.input(0).apply("Softmax").with("axis", -1));
    }
    Ok(flattened(form, 0, axis)?.apply("Softmax").with("axis", -1).reshape_to(form.input(0).apply("Shape")))
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Softmax>("Turns each row into probabilities. The dimensions from `axis` on make a row.")
        .updates(&[(0, 0)])
        .run(Softmax::run)
        .shape_like(&[0])
        .flops(|_, facts| Ok(Dim::from(3) * facts.dims(0)?.volume()))
        .gradient_operator(&[Out(0), OutGrad(0)], &[InGrad(0)])
        .onnx(|op, form| form.set(0, softmax_form(form, op.axis)?))
        .example(|e| e.floats(&[2, 5]))
        .example(|e| e.floats(&[2, 3, 2]))
        .example(|e| e.floats(&[2, 3, 2]).with("axis", -1));
    ops.declare_as::<Softmax>("SoftmaxGradient", "The gradient of `Softmax`.")
        .inputs("Y, dY")
        .outputs("dX")
        .updates(&[(1, 0)])
        .run(Softmax::run_backward)
        .device(|op, form| {
            let y = form.input(0);
            let dy = form.input(1);
            let rank = form.dims(0)?.len();
            if resolve_axis(op.axis, rank)? + 1 == rank {
                return form.set(0, y.combine("SoftmaxGradient", dy).with("axis", -1));
            }
            let means = (dy * y).combine("ReduceSum", form.integers(resolve_axis(op.axis, rank)? as i64..rank as i64));
            form.set(0, (dy - means) * y)
        })
        .shape_like(&[0]);
}
