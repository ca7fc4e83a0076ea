//! Normalisation by the root of the mean square, as ONNX defines it.

use demitasse_kernels::{math, parallel_chunks_mut, vectorized};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Extents};

use crate::support::axes::resolve_axis;
use crate::support::broadcast::align_numpy;
use crate::support::compose::{self, Val};
use crate::support::roles::DeclareRoles;

#[derive(Arguments)]
struct RmsNormalization {
    #[default(-1)]
    axis: i64,
    #[default(1e-5)]
    epsilon: f32,
}

impl RmsNormalization {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shape = call.shape(0)?;
        let row_shape = &shape[resolve_axis(self.axis, shape.len())?..];
        if call.dtype(0)? != DType::F32 || call.shape(1)? != row_shape {
            return compose::run(Self::decompose, self, call);
        }
        let x = call.input::<f32>(0)?;
        let scale = call.input::<f32>(1)?;
        let length = scale.len();
        parallel_chunks_mut(call.output::<f32>(0, shape)?, length, 3 * length, |rows, y| {
            for (x, y) in x[rows.start * length..].chunks(length).zip(y.chunks_mut(length)) {
                let factor = (math::dot(x, x) / length as f32 + self.epsilon).sqrt().recip();
                vectorized(
                    #[inline(always)]
                    || y.iter_mut().zip(x).zip(scale.data).for_each(|((y, x), scale)| *y = x * factor * scale),
                );
            }
        });
        Ok(())
    }

    fn decompose<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let (x, scale) = (inputs[0], inputs[1]);
        let axes = Vec::from_iter(x.axis(self.axis)?..x.rank()?);
        let mean_square = (x * x).reduce("Mean", &axes);
        Ok(vec![x / (mean_square + x.like(self.epsilon)).math("Sqrt") * scale])
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<RmsNormalization>(
        "onnx::RMSNormalization",
        "Divides each row by the root of its mean square, and scales it. The dimensions from `axis` on make a row.",
    )
    .inputs("X, scale")
    .weights(&[1])
    .run(RmsNormalization::run)
    .shape(|op, facts| {
        resolve_axis(op.axis, facts.dims(0)?.len())?;
        facts.set(0, facts.dtype(0)?, align_numpy(facts.dims(0)?, facts.dims(1)?)?.result)
    })
    .flops(|_, facts| Ok(Dim::from(4) * facts.dims(0)?.volume()))
    .decomposition(RmsNormalization::decompose)
    .onnx_since(23, |op, form| {
        let node = form.node("RMSNormalization", form.inputs()).with("axis", op.axis).with("epsilon", op.epsilon);
        form.set(0, node.with("stash_type", form.dtype(0)?))
    })
    .device(|op, form| {
        let dims = form.dims(0)?;
        let fits = form.dims(1)? == &dims[resolve_axis(op.axis, dims.len())?..] && form.dtype(0)? == form.dtype(1)?;
        ensure!(fits, "the scale is not like a row");
        form.set(0, form.node("FusedRmsNorm", form.inputs()).with("eps", op.epsilon))
    })
    .example(|e| e.floats(&[2, 3, 4]).floats(&[4]))
    .example(|e| e.floats(&[2, 3, 4]).floats(&[4]).with("axis", 1).with("epsilon", 0.1f32));
}
