//! Norms, summaries and quantiles of whole tensors.

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Number};

use crate::support::inputs::all_values;
use crate::support::log_file::LogFile;
use crate::support::ordering::{ascending, maximum, minimum};

#[derive(Arguments)]
struct LpNorm {
    #[default(2)]
    p: i64,
    #[default(false)]
    average: bool,
}

#[derive(Arguments)]
struct Summarize {
    #[default(false)]
    to_file: bool,
    #[state]
    log: LogFile,
}

impl LpNorm {
    fn is_squared(&self) -> Result<bool> {
        ensure!(matches!(self.p, 1 | 2), "p is {}, but must be 1 or 2", self.p);
        Ok(self.p == 2)
    }

    fn divisor(&self, count: usize) -> f32 {
        if self.average { count.max(1) as f32 } else { 1.0 }
    }

    fn forward(&self, call: &Call<'_>) -> Result<()> {
        let values = call.input::<f32>(0)?;
        let total = if self.is_squared()? {
            demitasse_kernels::math::dot(&values, &values)
        } else {
            values.iter().map(|&value| f64::from(value.abs())).sum::<f64>() as f32
        };
        call.output(0, [1usize])?.fill(total / self.divisor(values.len()));
        Ok(())
    }

    fn backward(&self, call: &Call<'_>) -> Result<()> {
        let values = call.input::<f32>(0)?;
        let is_squared = self.is_squared()?;
        let scale = call.scalar::<f32>(1)? / self.divisor(values.len());
        for (dx, &value) in call.output::<f32>(0, values.shape)?.iter_mut().zip(values.data) {
            *dx = scale * if is_squared || value == 0.0 { 2.0 * value } else { value.signum() };
        }
        Ok(())
    }
}

impl Summarize {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let values = call.input::<f32>(0)?;
        ensure!(!values.is_empty(), "{:?} is empty, so there is nothing to summarize", call.name(0));
        let wide = values.iter().map(|&value| f64::from(value));
        let count = values.len() as f64;
        let mean = wide.clone().sum::<f64>() / count;
        let variance = wide.clone().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
        let summary =
            [wide.clone().fold(f64::INFINITY, minimum), wide.fold(f64::NEG_INFINITY, maximum), mean, variance.sqrt()];
        let summary = summary.map(|value| value as f32);
        if self.to_file {
            self.log.write_line(call, "summary", &summary.map(|value| value.to_string()).join(" "))?;
        }
        if let Some(output) = call.optional_output(0, [4usize])? {
            output.copy_from_slice(&summary);
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct Quantile {
    quantile: f32,
    #[default(true)]
    abs: bool,
}

impl Quantile {
    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        ensure!((0.0..=1.0).contains(&self.quantile), "quantile is {}, but must lie between 0 and 1", self.quantile);
        let mut values = all_values::<T>(call, self.abs)?;
        ensure!(!values.is_empty(), "there are no values");
        let rank = ((values.len() as f32 * self.quantile).ceil() as usize).clamp(1, values.len()) - 1;
        let nan = values.iter().copied().find(|value| value.to_f64().is_nan());
        let quantile = nan.unwrap_or_else(|| *values.select_nth_unstable_by(rank, |&a, &b| ascending(a, b)).1);
        call.output(0, [1usize])?[0] = quantile;
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<LpNorm>("The sum, or the mean, of the magnitudes raised to `p`. No root is taken.")
        .shape(|_, facts| facts.set(0, DType::F32, [1usize]))
        .run(LpNorm::forward)
        .gradient_operator(&[In(0), OutGrad(0)], &[InGrad(0)])
        .onnx(|op, form| {
            let x = form.input(0);
            let terms = if op.is_squared()? { x.combine("Mul", x) } else { x.apply("Abs") };
            form.set(0, terms.apply(if op.average { "ReduceMean" } else { "ReduceSum" }).reshape([1]))
        })
        .example(|example| example.floats(&[2, 3]))
        .example(|example| example.floats(&[2, 3]).with("p", 1).with("average", true));
    ops.declare_as::<LpNorm>("LpNormGradient", "The gradient of `LpNorm`.")
        .inputs("X, dY")
        .shape_like(&[0])
        .run(LpNorm::backward);

    ops.declare::<Summarize>("The minimum, the maximum, the mean and the sample's standard deviation.")
        .outputs("Y?")
        .writes_file_if("to_file")
        .shape(|_, facts| facts.set(0, DType::F32, [4usize]))
        .run(Summarize::run)
        .example(|example| example.floats(&[2, 3]).outputs(1));

    ops.declare::<Quantile>("The least value that this share of all inputs' values, or magnitudes, do not exceed.")
        .inputs("X...")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => op.run::<T>(call)))
        .shape(|_, facts| facts.set(0, facts.dtype(0)?, [1usize]))
        .example(|e| e.floats(&[2, 3]).floats(&[4]).with("quantile", 0.3));
}
