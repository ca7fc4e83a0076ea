//! Dividing vectors by their norm.

use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result};
use demitasse_tensor::Number;

use crate::support::axes::{around, resolve_axis, rows_from};
use crate::support::inputs::expect_count;
use crate::support::ordering::maximum;

/// The least length that a vector counts as having, so that zeros stay zeros.
const LEAST_LENGTH: f32 = 1e-12;

#[derive(Arguments)]
struct Normalize {
    #[default(-1)]
    axis: i64,
}

impl Normalize {
    /// The positions of each vector along the axis.
    fn vectors(
        &self,
        shape: &[usize],
    ) -> Result<impl Iterator<Item = impl Iterator<Item = usize> + Clone + use<>> + use<>> {
        let (outer, size, inner) = around(shape, resolve_axis(self.axis, shape.len())?);
        Ok((0..outer * inner)
            .map(move |vector| (vector / inner * size * inner + vector % inner..).step_by(inner).take(size)))
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let vectors = self.vectors(call.shape(0)?)?;
        let y = call.update::<f32>(0, 0)?;
        for vector in vectors {
            let length = maximum(vector.clone().map(|at| y[at] * y[at]).sum::<f32>().sqrt(), LEAST_LENGTH);
            vector.for_each(|at| y[at] /= length);
        }
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        call.expect_shape(1, x.shape)?;
        let dx = call.update::<f32>(1, 0)?;
        for vector in self.vectors(x.shape)? {
            let length = maximum(vector.clone().map(|at| x[at] * x[at]).sum::<f32>().sqrt(), LEAST_LENGTH);
            let along = vector.clone().map(|at| x[at] * dx[at]).sum::<f32>() / (length * length);
            vector.for_each(|at| dx[at] = (dx[at] - along * x[at]) / length);
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct RMSNorm {
    #[default(1)]
    axis: i64,
    #[default(0.0)]
    eps: f32,
}

impl RMSNorm {
    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<T>(0)?;
        let scale = call.input::<T>(1)?;
        let bias = call.input::<T>(2)?;
        let width = rows_from(x.shape, self.axis)?.1;
        let y = call.output::<T>(0, x.shape)?;
        (1..3).try_for_each(|input| expect_count(call, input, width))?;
        for (row, factor) in
            call.output::<T>(1, &x.shape[..resolve_axis(self.axis, x.shape.len())?])?.iter_mut().enumerate()
        {
            let x = &x[row * width..][..width];
            let y = &mut y[row * width..][..width];
            let mean_square = x.iter().map(|x| x.to_f64().powi(2)).sum::<f64>() / width as f64;
            *factor = T::from_f64((mean_square + f64::from(self.eps)).sqrt().recip());
            (0..width).for_each(|at| y[at] = x[at].times(*factor).times(scale[at]).plus(bias[at]));
        }
        Ok(())
    }

    fn run_backward<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let [dy, x, scale, factors] = [call.input::<T>(0)?, call.input(1)?, call.input(2)?, call.input(3)?];
        let (rows, width) = rows_from(x.shape, self.axis)?;
        [(0, x.len()), (2, width), (3, rows)]
            .into_iter()
            .try_for_each(|(input, count)| expect_count(call, input, count))?;
        let [dx, dscale, dbias] =
            [call.output::<T>(0, x.shape)?, call.output(1, scale.shape)?, call.output(2, scale.shape)?];
        dscale.fill(T::default());
        dbias.fill(T::default());
        for (row, &factor) in factors.iter().enumerate() {
            let x = &x[row * width..][..width];
            let dy = &dy[row * width..][..width];
            let along = (0..width).map(|at| dy[at].times(scale[at]).times(x[at]).to_f64()).sum::<f64>() / width as f64;
            let along = T::from_f64(along * factor.to_f64().powi(2));
            for at in 0..width {
                dx[row * width + at] = dy[at].times(scale[at]).minus(along.times(x[at])).times(factor);
                dscale[at] = dscale[at].plus(dy[at].times(x[at]).times(factor));
                dbias[at] = dbias[at].plus(dy[at]);
            }
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct NormalizeL1 {
    #[default(-1)]
    axis: i64,
}

impl NormalizeL1 {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (_, size, inner) = around(call.shape(0)?, resolve_axis(self.axis, call.shape(0)?.len())?);
        for block in call.update::<f32>(0, 0)?.chunks_exact_mut((size * inner).max(1)) {
            for start in 0..inner {
                let total: f32 = block[start..].iter().step_by(inner).map(|value| value.abs()).sum();
                if total != 0.0 {
                    block[start..].iter_mut().step_by(inner).for_each(|value| *value /= total);
                }
            }
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Normalize>("Scales each vector along `axis` to the length one.")
        .updates(&[(0, 0)])
        .run(Normalize::run)
        .shape_like(&[0])
        .gradient_operator(&[In(0), OutGrad(0)], &[InGrad(0)])
        .onnx(|op, form| {
            let length = form.input(0).apply("ReduceL2").with("axes", vec![op.axis]);
            form.set(0, form.input(0).combine("Div", length.combine("Max", form.scalar(LEAST_LENGTH)?)))
        })
        .example(|e| e.floats(&[2, 3, 2]).with("axis", 1));
    ops.declare_as::<Normalize>("NormalizeGradient", "The gradient of `Normalize`.")
        .inputs("X, dY")
        .updates(&[(1, 0)])
        .run(Normalize::run_backward)
        .shape_like(&[0]);

    ops.declare::<RMSNorm>("Divides the values from `axis` on by their root mean square, and scales and shifts each.")
        .inputs("X, scale, bias")
        .outputs("Y, inverse_root")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => op.run::<T>(call)))
        .shape(|op, facts| {
            facts.set_like(0, 0)?;
            facts.set(1, facts.dtype(0)?, &facts.dims(0)?[..resolve_axis(op.axis, facts.dims(0)?.len())?])
        })
        .gradient_operator(&[OutGrad(0), In(0), In(1), Out(1)], &[InGrad(0), InGrad(1), InGrad(2)])
        .onnx(|op, form| {
            let x = form.input(0);
            let rank = form.dims(0)?.len();
            let axis = resolve_axis(op.axis, rank)?;
            let mean_square = x.combine("Mul", x).apply("ReduceMean").with("axes", (axis..rank).collect::<Vec<_>>());
            let factor = mean_square.combine("Add", form.scalar(op.eps)?).apply("Sqrt").apply("Reciprocal");
            let [scale, bias] = [1, 2].map(|input| form.input(input).reshape_to(x.sizes(axis..rank)));
            form.set(1, factor.reshape_to(x.sizes(0..axis)))?;
            let scaled = if form.opset() >= 23 {
                let node = x.combine("RMSNormalization", scale).with("axis", axis).with("epsilon", op.eps);
                node.with("stash_type", form.dtype(0)?)
            } else {
                x * factor * scale
            };
            form.set(0, scaled + bias)
        })
        .example(|e| e.floats(&[2, 3, 2]).floats(&[3, 2]).floats(&[3, 2]).with("eps", 0.1));
    ops.declare_as::<RMSNorm>("RMSNormGradient", "The gradient of `RMSNorm`.")
        .inputs("dY, X, scale, inverse_root")
        .outputs("dX, dscale, dbias")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => op.run_backward::<T>(call)))
        .shape_like(&[1, 2, 2]);

    ops.declare::<NormalizeL1>("Scales the values so that their magnitudes add up to one along `axis`.")
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .run(NormalizeL1::run)
        .onnx(|op, form| form.set(0, form.input(0).apply("LpNormalization").with("axis", op.axis).with("p", 1)))
        .example(|example| example.floats(&[2, 3, 2]).with("axis", 1));
}
