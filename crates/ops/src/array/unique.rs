//! Distinct values and repeated ones.

use std::collections::HashSet;
use std::hash::Hash;

use demitasse_runtime::{Call, Registry, Result};
use demitasse_tensor::{DType, Dim, Element, Extents, Number, by_size};

use crate::support::inputs::expect_vector;

fn unique<T: Number + Ord>(call: &Call<'_>) -> Result<()> {
    let values = call.input::<T>(0)?;
    expect_vector(call, 0)?;
    let mut distinct = values.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    call.output_vector(0, &distinct)?;
    for (place, value) in call.optional_output::<i32>(1, values.shape)?.into_iter().flatten().zip(values.data) {
        *place = distinct.partition_point(|other| other < value) as i32;
    }
    Ok(())
}

fn duplicates<T: Element + Eq + Hash>(call: &Call<'_>) -> Result<()> {
    let values = call.tensor(0)?.bits::<T>()?;
    let mut seen = HashSet::new();
    call.expect_shape(0, [values.len()])?;
    let repeats: Vec<i64> =
        (0..).zip(values).filter(|&(_, value)| !seen.insert(value)).map(|(place, _)| place).collect();
    call.output_vector(0, &repeats)
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("Unique", "The distinct values in ascending order, and where each input value is among them.")
        .inputs("indices")
        .outputs("distinct, places?")
        .shape(|(), facts| {
            facts.set(0, facts.dtype(0)?, [facts.dims(0)?.volume().map(|count| (count <= 1).then_some(count))])?;
            if facts.output_count() > 1 { facts.set(1, DType::I32, facts.dims(0)?) } else { Ok(()) }
        })
        .run(|(), call| by_dtype!(call, 0, [i32, i64], T => unique::<T>(call)))
        .onnx(|(), form| {
            let results = form.input(0).cast(DType::I64).apply("Unique").outputs(3);
            form.set(0, results[0].cast(form.dtype(0)?))?;
            if form.output_count() > 1 { form.set(1, results[2].cast(DType::I32)) } else { Ok(()) }
        })
        .example(|example| example.values(&[4], &[3, 1, 3, 2]).outputs(2));

    ops.declare_as::<()>("FindDuplicateElements", "The positions of the values that have come before.")
        .run(|(), call| by_size!(call.dtype(0)?, T => duplicates::<T>(call)))
        .shape(|(), facts| facts.set(0, DType::I64, [Dim::UNKNOWN]))
        .no_gradient()
        .example(|e| e.values(&[3], &[4, 7, 4]));
}
