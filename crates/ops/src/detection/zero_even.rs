//! The operator with which Detectron shows how to add one.

use demitasse_runtime::{Registry, ensure};

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("ZeroEven", "A vector with zeros at its even positions.")
        .shape_like(&[0])
        .updates(&[(0, 0)])
        .run(|(), call| {
            // Programs written for Detectron's operator match the words in brackets.
            let is_vector = call.shape(0)?.len() == 1;
            ensure!(is_vector, "{:?} is {}, but a vector is wanted (X.ndim() == 1)", call.name(0), call.describe(0));
            call.update::<f32>(0, 0)?.iter_mut().step_by(2).for_each(|value| *value = 0.0);
            Ok(())
        })
        .example(|example| example.floats(&[5]));
}
