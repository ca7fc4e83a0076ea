//! Norms, summaries and histograms of whole tensors.

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::DType;
use parking_lot::Mutex;

use crate::axes::{around, resolve_axis};

#[derive(Arguments)]
struct LpNorm {
    #[default(2)]
    p: i64,
    #[default(false)]
    average: bool,
}

#[derive(Arguments)]
struct NormalizeL1 {
    #[default(-1)]
    axis: i64,
}

#[derive(Arguments)]
struct Summarize {
    #[default(false)]
    to_file: bool,
}

#[derive(Arguments)]
struct AccumulateHistogram {
    #[default(0.0)]
    lower_bound: f32,
    #[default(1.0)]
    upper_bound: f32,
    #[default(1)]
    num_buckets: usize,
    #[state]
    totals: Mutex<Vec<i64>>,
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
        let total = match self.is_squared()? {
            true => demitasse_kernels::math::dot(&values, &values),
            false => values.iter().map(|&value| f64::from(value.abs())).sum::<f64>() as f32,
        };
        call.output(0, [1usize])?.fill(total / self.divisor(values.len()));
        Ok(())
    }

    fn backward(&self, call: &Call<'_>) -> Result<()> {
        let (values, is_squared) = (call.input::<f32>(0)?, self.is_squared()?);
        let scale = call.scalar::<f32>(1)? / self.divisor(values.len());
        for (dx, &value) in call.output::<f32>(0, values.shape)?.iter_mut().zip(values.data) {
            *dx = scale * if is_squared || value == 0.0 { 2.0 * value } else { value.signum() };
        }
        Ok(())
    }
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

impl Summarize {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        ensure!(!self.to_file, "to_file is not supported; give it an output, and print or fetch that");
        let values = call.input::<f32>(0)?;
        ensure!(!values.is_empty(), "{:?} is empty, so there is nothing to summarize", call.name(0));
        let (wide, count) = (values.iter().map(|&value| f64::from(value)), values.len() as f64);
        let mean = wide.clone().sum::<f64>() / count;
        let variance = wide.clone().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
        let summary = [wide.clone().fold(f64::NAN, f64::min), wide.fold(f64::NAN, f64::max), mean, variance.sqrt()];
        call.output(0, [4usize])?.copy_from_slice(&summary.map(|value| value as f32));
        Ok(())
    }
}

impl AccumulateHistogram {
    fn size(&self) -> Result<usize> {
        match self.num_buckets {
            count @ 1.. if self.lower_bound < self.upper_bound => Ok(count + 2),
            count => fail!("{count} buckets cannot cover the range {}..{}", self.lower_bound, self.upper_bound),
        }
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let Self { lower_bound, upper_bound, num_buckets, .. } = *self;
        let (counts, width) =
            (call.output::<i64>(0, [self.size()?])?, (upper_bound - lower_bound) / num_buckets as f32);
        counts.fill(0);
        for &value in call.input::<f32>(0)?.data {
            counts[match value {
                _ if value < lower_bound => 0,
                _ if value < upper_bound => num_buckets.min(((value - lower_bound) / width) as usize + 1),
                _ => num_buckets + 1,
            }] += 1;
        }
        let mut totals = self.totals.lock();
        totals.resize(counts.len(), 0);
        crate::gather::accumulate(&mut totals, counts);
        call.output_vector(1, &totals)
    }
}

pub(crate) fn register(ops: &Registry) {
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

    ops.declare::<NormalizeL1>("Scales the values so that their magnitudes add up to one along `axis`.")
        .updates(&[(0, 0)])
        .shape_like(&[0])
        .run(NormalizeL1::run)
        .onnx(|op, form| form.set(0, form.input(0).apply("LpNormalization").with("axis", op.axis).with("p", 1)))
        .example(|example| example.floats(&[2, 3, 2]).with("axis", 1));

    ops.declare::<Summarize>("The minimum, the maximum, the mean and the sample's standard deviation.")
        .shape(|_, facts| facts.set(0, DType::F32, [4usize]))
        .run(Summarize::run)
        .example(|example| example.floats(&[2, 3]));

    ops.declare::<AccumulateHistogram>(
        "Counts the values in equal buckets, with one more for those below and one for those above: of this run, \
         and of all runs so far.",
    )
    .outputs("counts, totals")
    .impure()
    .shape(|op, facts| (0..2).try_for_each(|output| facts.set(output, DType::I64, [op.size()?])))
    .run(AccumulateHistogram::run)
    .example(|example| example.floats(&[6]).with("num_buckets", 3));
}
