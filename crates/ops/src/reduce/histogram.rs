//! Histograms.

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Number};
use parking_lot::Mutex;

use crate::support::inputs::all_values;

#[derive(Arguments)]
struct Histogram {
    bin_edges: Vec<f32>,
}

impl Histogram {
    fn bins(&self) -> Result<usize> {
        let count = self.bin_edges.len();
        ensure!(count >= 2, "Number of bin edges must be greater than or equal to 2, but is {count}");
        ensure!(
            self.bin_edges.is_sorted_by(|a, b| a < b),
            "bin_edges must be a strictly increasing sequence of values"
        );
        Ok(count - 1)
    }

    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let counts = call.output::<i64>(0, [self.bins()?])?;
        counts.fill(0);
        for input in 0..call.input_count() {
            for value in call.input::<T>(input)?.iter().map(|value| value.to_f64()) {
                let bin = self.bin_edges.partition_point(|&edge| f64::from(edge) <= value).wrapping_sub(1);
                counts.get_mut(bin).into_iter().for_each(|count| *count += 1);
            }
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct SelfBinningHistogram {
    #[default(0)]
    num_bins: i32,
    #[default("linear")]
    bin_spacing: String,
    #[default(1e-24)]
    logspace_start: f32,
    #[default(false)]
    abs: bool,
}

impl SelfBinningHistogram {
    /// The range grows by this factor, so that the largest value lies inside the last bin.
    const MARGIN: f64 = 1.0001;

    fn edge_count(&self) -> Result<usize> {
        ensure!(self.num_bins >= 1, "Number of bins must be greater than or equal to 1, but is {}", self.num_bins);
        Ok(self.num_bins as usize + 1)
    }

    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let edges = call.output::<T>(0, [self.edge_count()?])?;
        let counts = call.output::<i64>(1, [self.edge_count()?])?;
        let is_linear = match self.bin_spacing.as_str() {
            "linear" => true,
            "logarithmic" if self.logspace_start > 0.0 => false,
            "logarithmic" => fail!("logspace_start is {}, but must be positive", self.logspace_start),
            other => fail!("bin_spacing is {other:?}, but must be \"linear\" or \"logarithmic\""),
        };
        let values = all_values::<T>(call, self.abs)?;
        edges.fill(T::default());
        counts.fill(0);
        if values.is_empty() {
            return Ok(());
        }
        let wide = || values.iter().map(|value| value.to_f64());
        ensure!(wide().all(f64::is_finite), "the values must be finite");
        let floor = if is_linear { f64::MIN } else { self.logspace_start.into() };
        let least = wide().fold(f64::MAX, f64::min).max(floor);
        let most = wide().fold(floor, f64::max);
        let end = least + (most - least) * Self::MARGIN;
        for (index, edge) in edges.iter_mut().enumerate() {
            let share = index as f64 / f64::from(self.num_bins);
            *edge = T::from_f64(if is_linear {
                least + share * (end - least)
            } else {
                least * (share * (end.ln() - least.ln())).exp()
            });
        }
        // A range too narrow to divide is all one bin.
        let starts = if edges[edges.len() - 1].to_f64() > most { &edges[1..edges.len() - 1] } else { &[] };
        values.iter().for_each(|value| counts[starts.partition_point(|start| start <= value)] += 1);
        Ok(())
    }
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

impl AccumulateHistogram {
    fn size(&self) -> Result<usize> {
        match self.num_buckets {
            count @ 1.. if self.lower_bound < self.upper_bound => Ok(count + 2),
            count => fail!("{count} buckets cannot cover the range {}..{}", self.lower_bound, self.upper_bound),
        }
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let Self { lower_bound, upper_bound, num_buckets, .. } = *self;
        let counts = call.output::<i64>(0, [self.size()?])?;
        let width = (upper_bound - lower_bound) / num_buckets as f32;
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
        crate::support::rows::accumulate(&mut totals, counts);
        call.output_vector(1, &totals)
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Histogram>("How many values lie from each of `bin_edges` up to the next.")
        .inputs("X...")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => op.run::<T>(call)))
        .shape(|op, facts| facts.set(0, DType::I64, [op.bins()?]))
        .no_gradient()
        .example(|e| e.floats(&[2, 3]).floats(&[4]).with("bin_edges", [-1.0, 0.0, 1.5]));

    ops.declare::<SelfBinningHistogram>("Divides the range of the values into bins, and gives their edges and counts.")
        .inputs("X...")
        .outputs("edges, counts")
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => op.run::<T>(call)))
        .shape(|op, facts| {
            facts.set(1, DType::I64, [op.edge_count()?])?;
            facts.set(0, facts.dtype(0)?, [op.edge_count()?])
        })
        .no_gradient()
        .example(|e| e.floats(&[2, 3]).with("num_bins", 3))
        .example(|e| e.floats(&[2, 3]).with("num_bins", 3).with("bin_spacing", "logarithmic").with("abs", true));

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
