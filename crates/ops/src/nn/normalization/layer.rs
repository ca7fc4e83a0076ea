//! Layer normalisation.

use demitasse_kernels::{math, parallel_chunks_mut, parallel_zip_mut, vectorized};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, GradientPorts, Registry, Result, ensure};
use demitasse_tensor::{Dim, Dims, Extents, Number};

use crate::support::axes::{resolve_axis, rows_from};
use crate::support::roles::DeclareRoles;

/// The arguments of `LayerNorm`.
#[derive(Arguments)]
pub struct LayerNorm {
    #[default(1)]
    axis: i64,
    #[default(1e-5)]
    epsilon: f32,
    #[default(false)]
    elementwise_affine: bool,
}

trait Moments: Number {
    /// The mean and the variance of a row.
    fn moments(row: &[Self]) -> (Self, Self);
}

impl Moments for f32 {
    fn moments(row: &[f32]) -> (f32, f32) {
        let mean = math::sum(row) / row.len() as f32;
        (mean, math::centered_dot(row, mean, row, mean) / row.len() as f32)
    }
}

impl Moments for f64 {
    fn moments(row: &[f64]) -> (f64, f64) {
        let mean = row.iter().sum::<f64>() / row.len() as f64;
        (mean, row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / row.len() as f64)
    }
}

/// An input of any shape with `count` values.
fn counted<'a, T: Number>(call: &Call<'a>, input: usize, count: usize) -> Result<&'a [T]> {
    let values = call.input::<T>(input)?.data;
    ensure!(values.len() == count, "{:?} has {} values, but {count} are wanted", call.name(input), values.len());
    Ok(values)
}

impl LayerNorm {
    fn statistics_dims(&self, input: &[Dim]) -> Result<Dims> {
        Ok(input[..resolve_axis(self.axis, input.len())?].iter().copied().chain([Dim::ONE]).collect())
    }

    fn run<T: Moments>(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<T>(0)?;
        let (rows, length) = rows_from(x.shape, self.axis)?;
        let statistics = self.statistics_dims(x.shape.dims())?;
        let affine = if self.elementwise_affine {
            Some((counted::<T>(call, 1, length)?, counted::<T>(call, 2, length)?))
        } else {
            None
        };
        let outputs =
            (call.output::<T>(0, x.shape)?, call.output::<T>(1, &statistics)?, call.output::<T>(2, &statistics)?);
        parallel_zip_mut(rows, 4 * length, outputs, |rows, (y, means, deviations)| {
            for (index, row) in rows.enumerate() {
                let x = &x[row * length..][..length];
                let y = &mut y[index * length..][..length];
                let (mean, variance) = T::moments(x);
                let deviation = (variance.to_f64() + f64::from(self.epsilon)).sqrt();
                means[index] = mean;
                deviations[index] = T::from_f64(deviation);
                let inverse = T::from_f64(deviation.recip());
                let normalised = x.iter().map(move |x| x.minus(mean).times(inverse));
                vectorized(
                    #[inline(always)]
                    || match affine {
                        None => y.iter_mut().zip(normalised).for_each(|(y, value)| *y = value),
                        Some((scale, bias)) => {
                            for ((y, value), (&scale, &bias)) in
                                y.iter_mut().zip(normalised).zip(scale.iter().zip(bias))
                            {
                                *y = value.times(scale).plus(bias);
                            }
                        }
                    },
                );
            }
        });
        Ok(())
    }

    fn run_backward<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<T>(4)?;
        let (rows, length) = rows_from(x.shape, self.axis)?;
        let dy = counted::<T>(call, 0, x.len())?;
        let means = counted::<T>(call, 2, rows)?;
        let deviations = counted::<T>(call, 3, rows)?;
        let found = call.output_count();
        let wanted = if self.elementwise_affine { 3 } else { 1 };
        ensure!(found == wanted, "it has {found} outputs, but this elementwise_affine needs {wanted}");
        let scale = self.elementwise_affine.then(|| counted::<T>(call, 5, length)).transpose()?;
        let normalised = |row: usize, column: usize| x[row * length + column].minus(means[row]).over(deviations[row]);

        parallel_chunks_mut(call.output::<T>(0, x.shape)?, length, 16 * length, |rows, dx| {
            for (row, dx) in rows.zip(dx.chunks_mut(length)) {
                let (mut sum, mut product) = (0.0, 0.0);
                for (column, (dx, &dy)) in dx.iter_mut().zip(&dy[row * length..]).enumerate() {
                    *dx = scale.map_or(dy, |scale| dy.times(scale[column]));
                    sum += dx.to_f64();
                    product += dx.times(normalised(row, column)).to_f64();
                }
                let [mean, slope] = [sum, product].map(|total| T::from_f64(total / length as f64));
                for (column, dx) in dx.iter_mut().enumerate() {
                    *dx = dx.minus(mean).minus(slope.times(normalised(row, column))).over(deviations[row]);
                }
            }
        });
        if self.elementwise_affine {
            let outputs = (call.output::<T>(1, call.shape(5)?)?, call.output::<T>(2, call.shape(5)?)?);
            parallel_zip_mut(length, 8 * rows, outputs, |columns, (dscale, dbias)| {
                dscale.fill(T::default());
                dbias.fill(T::default());
                for row in 0..rows {
                    for (column, (dscale, dbias)) in columns.clone().zip(dscale.iter_mut().zip(&mut *dbias)) {
                        let dy = dy[row * length + column];
                        *dscale = dscale.plus(dy.times(normalised(row, column)));
                        *dbias = dbias.plus(dy);
                    }
                }
            });
        }
        Ok(())
    }

    fn on_device(&self, form: &Form<'_>) -> Result<()> {
        let count = if self.elementwise_affine { 3 } else { 1 };
        let rank = form.dims(0)?.len();
        let is_vector = |input: usize| input < form.input_count() && form.dims(input).is_ok_and(|dims| dims.len() == 1);
        ensure!(resolve_axis(self.axis, rank)? + 1 == rank && (1..count).all(is_vector), "the rows have several axes");
        let inputs = form.inputs().into_iter().take(count);
        let outputs = form.node("FusedLayerNorm", inputs).with("eps", self.epsilon).outputs(3);
        let dtype = form.dtype(0)?;
        form.set(0, outputs[0])?;
        form.set(1, outputs[1].cast(dtype))?;
        form.set(2, outputs[2].apply("Reciprocal").cast(dtype))
    }

    fn backward_on_device(&self, form: &Form<'_>) -> Result<()> {
        ensure!(form.input_count() == 6 || !self.elementwise_affine, "it has no scale");
        let rank = form.dims(4)?.len();
        let axis = resolve_axis(self.axis, rank)?;
        let [dy, x] = [0, 4].map(|input| form.input(input).apply("Flatten").with("axis", axis));
        let [mean, deviation] = [2, 3].map(|input| form.input(input).reshape([-1, 1]));
        let scale = if self.elementwise_affine { form.input(5).reshape([-1]) } else { form.absent() };
        let results = form.node("LayerNormGradient", [dy, x, mean, deviation, scale]).outputs(3);
        form.set(0, results[0].shaped_as(4)?)?;
        if self.elementwise_affine {
            (1..3).try_for_each(|output| form.set(output, results[output].shaped_as(5)?))?;
        }
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let x = form.input(0);
        let rank = form.dims(0)?.len();
        let axis = resolve_axis(self.axis, rank)?;
        let row_shape = || x.sizes(axis..rank);
        let (scale, bias) = match self.elementwise_affine {
            true if form.dims(1)?.len() == 1 && form.dims(2)?.len() == 1 && axis + 1 == rank => {
                (form.input(1), form.input(2))
            }
            true => (form.input(1).reshape_to(row_shape()), form.input(2).reshape_to(row_shape())),
            false => (form.scalar(1.0)?.combine("Expand", row_shape()), form.absent()),
        };
        let outputs = if form.opset() >= 17 {
            let node = form.node("LayerNormalization", [x, scale, bias]).with("axis", axis);
            node.with("epsilon", self.epsilon).outputs(3)
        } else {
            let axes = Vec::from_iter(axis..rank);
            let mean = x.apply("ReduceMean").with("axes", &axes[..]);
            let centered = x - mean;
            let variance = centered.combine("Pow", form.scalar(2)?).apply("ReduceMean").with("axes", axes);
            let deviation = (variance + form.scalar(self.epsilon)?).apply("Sqrt");
            let normal = centered / deviation;
            vec![
                if self.elementwise_affine { normal * scale + bias } else { normal },
                mean,
                deviation.apply("Reciprocal"),
            ]
        };
        let dtype = form.dtype(0)?;
        form.set(0, outputs[0])?;
        for (output, values) in [(1, outputs[1]), (2, outputs[2].apply("Reciprocal"))] {
            form.set(output, values.reshape(std::iter::repeat_n(0, axis).chain([1])).cast(dtype))?;
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<LayerNorm>("Normalises each row. The dimensions from `axis` on make a row.")
        .alias("C10LayerNorm_DontUseThisOpYet")
        .inputs("X, scale?, bias?")
        .weights(&[1, 2])
        .outputs("Y, mean, deviation")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => op.run::<T>(call)))
        .shape(|op, facts| {
            facts.set_like(0, 0)?;
            let dtype = facts.dtype(0)?;
            let dims = op.statistics_dims(facts.dims(0)?)?;
            (1..3).try_for_each(|output| facts.set(output, dtype, &dims))
        })
        .flops(|_, facts| Ok(Dim::from(6) * facts.dims(0)?.volume()))
        .varying_gradient_operator(
            |op, _| {
                let inputs = [OutGrad(0), Out(0), Out(1), Out(2), In(0)];
                if op.elementwise_affine {
                    GradientPorts::new(inputs.into_iter().chain([In(1)]), (0..3).map(InGrad))
                } else {
                    GradientPorts::new(inputs, [InGrad(0)])
                }
            },
            |gradient| gradient.output.len(),
        )
        .onnx(LayerNorm::onnx)
        .device(LayerNorm::on_device)
        .example(|e| e.floats(&[2, 2, 3]))
        .example(|e| e.floats(&[2, 2, 5]).floats(&[5]).floats(&[5]).with("axis", -1).with("elementwise_affine", 1));
    ops.declare_as::<LayerNorm>("LayerNormGradient", "The gradient of `LayerNorm`.")
        .inputs("dY, Y, mean, deviation, X, scale?")
        .outputs("dX, dscale?, dbias?")
        .run(|op, call| by_dtype!(call, 4, [f32, f64], T => op.run_backward::<T>(call)))
        .device(LayerNorm::backward_on_device)
        .shape_like(&[4, 5, 5]);
}
