//! Drawing positions with given weights.

use demitasse_runtime::{Arguments, Call, Error, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents};
use rand::Rng;
use rand::distr::weighted::WeightedIndex;

use crate::support::inputs::matrix;

pub(crate) fn distribution(weights: &[f32], name: &str) -> Result<WeightedIndex<f64>> {
    let weights = weights.iter().map(|&weight| f64::from(weight));
    ensure!(weights.clone().all(f64::is_finite), "{name:?} holds weights that are not finite");
    WeightedIndex::new(weights).map_err(|_| Error::new(format!("{name:?} holds a negative weight, or only zeros")))
}

fn sample_rows(call: &Call<'_>) -> Result<()> {
    let [rows, width] = matrix(call, 0)?;
    let weights = call.input::<f32>(0)?;
    let mut generator = call.random();
    let count: &[usize] = if weights.is_empty() { &[0] } else { &[rows, 1] };
    let picks = call.output::<i32>(0, count)?;
    for (pick, row) in picks.iter_mut().zip(weights.chunks(width.max(1))) {
        *pick = generator.sample(distribution(row, call.name(0))?) as i32;
    }
    if let Some(picked) = call.optional_output::<f32>(1, count)? {
        call.expect_shape(1, weights.shape)?;
        let values = call.input::<f32>(1)?;
        picked.iter_mut().enumerate().for_each(|(row, value)| *value = values[row * width + picks[row] as usize]);
    }
    Ok(())
}

#[derive(Arguments)]
struct WeightedMultiSampling {
    #[default(0)]
    num_samples: usize,
}

impl WeightedMultiSampling {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let weights = call.input::<f32>(0)?;
        call.expect_shape(0, [weights.len()])?;
        if weights.is_empty() {
            return call.output::<i32>(0, [0usize]).map(drop);
        }
        ensure!(call.input_count() == 1 || self.num_samples == 0, "both num_samples and a second input are given");
        let shape: Dims = if call.input_count() > 1 { call.dims(1)?.into() } else { [self.num_samples].dims().into() };
        let picks = call.random().sample_iter(distribution(&weights, call.name(0))?);
        call.output::<i32>(0, shape)?.iter_mut().zip(picks).for_each(|(y, pick)| *y = pick as i32);
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("WeightedSample", "Draws a position from each row of weights, and gives the value there.")
        .inputs("weights, values?")
        .outputs("positions, values?")
        .impure()
        .run(|(), call| sample_rows(call))
        .shape(|(), facts| {
            let count = match *facts.dims(0)? {
                [rows, _] if !facts.dims(0)?.volume().may_equal(0) => [rows, Dim::ONE],
                _ => return Ok(()),
            };
            facts.set(0, DType::I32, count).and(facts.set(1, DType::F32, count))
        })
        .no_gradient()
        .example(|e| e.between(&[2, 3], 0.0, 1.0).floats(&[2, 3]).outputs(2));

    ops.declare::<WeightedMultiSampling>(
        "Draws positions with replacement: `num_samples`, or one for each element of `like`.",
    )
    .inputs("weights, like?")
    .impure()
    .run(WeightedMultiSampling::run)
    .shape(|op, facts| match facts.input_count() {
        _ if facts.dims(0)?.volume() == 0 => facts.set(0, DType::I32, [0usize]),
        1 => facts.set(0, DType::I32, [op.num_samples]),
        _ => facts.set(0, DType::I32, facts.dims(1)?),
    })
    .no_gradient()
    .example(|e| e.between(&[3], 0.0, 1.0).with("num_samples", 4));
}
