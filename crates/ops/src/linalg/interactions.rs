//! Dot products between pairs of features, as in a recommender's interaction layer.

use demitasse_kernels::math::dot;
use demitasse_runtime::{Call, Registry, Result};
use demitasse_tensor::DType;

use crate::support::indices::Indices;
use crate::support::inputs::{rows_and_width, rows_of};
use crate::support::picking::with_front;

fn interactions(call: &Call<'_>) -> Result<()> {
    let (rows, width) = rows_and_width(call, 1)?;
    let count = call.input_count() - 1;
    let features =
        (1..=count).map(|input| call.expect_shape(input, call.shape(1)?).and_then(|()| call.input::<f32>(input)));
    let features = features.collect::<Result<Vec<_>>>()?;
    let pairs = Indices::below(call, 0, count * count)?;
    for (at, y) in call.output::<f32>(0, with_front(call.dims(0)?, 0, &[rows.into()])?)?.iter_mut().enumerate() {
        let row = at / pairs.len();
        let pair = pairs.at(at % pairs.len());
        let [a, b] = [pair / count, pair % count].map(|feature| &features[feature][row * width..][..width]);
        *y = dot(a, b);
    }
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>(
        "ConcatBatchMatMulBatchGatherOp",
        "For each row, the dot products of some pairs of features. A pair's number is `first * features + second`.",
    )
    .inputs("pairs, features...")
    .run(|(), call| interactions(call))
    .shape(|(), facts| facts.set(0, DType::F32, with_front(facts.dims(0)?, 0, &[rows_of(facts, 1)?])?))
    .example(|e| e.values(&[2], &[1, 3]).floats(&[3, 2]).floats(&[3, 2]));
}
