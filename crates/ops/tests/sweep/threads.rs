//! Several threads give what one thread does, for the examples as declared and for larger forms of them.

use demitasse_kernels::{with_smallest_tasks, with_threads};
use demitasse_ops::registry;
use demitasse_runtime::{Declaration, Example, Result, ensure};
use demitasse_tensor::Tensor;

use super::{Exceptions, differentiate, feed_output_gradients, has_float_result, seeded, sweep, sweep_except, tensors};

/// It divides few sizes, so the tasks are uneven.
const THREADS: usize = 3;

/// Operators with an example that cannot be enlarged.
const ONLY_SMALL: &Exceptions =
    &[("An argument or the values of another input fix the size.", "BooleanUnmask ByteWeightDequant Reshape")];

#[test]
fn threads_agree_on_the_smallest_tasks() {
    sweep(compare_threads);
}

#[test]
fn threads_agree_on_long_axes() {
    sweep(|declaration, example| {
        example.elongated(registry()).iter().try_for_each(|example| compare_threads(declaration, example))
    });
}

#[test]
fn threads_agree_on_large_tensors() {
    sweep(|declaration, example| match example.enlarged(registry()) {
        Some(example) => compare_threads(declaration, &example),
        None => Ok(()),
    });
}

#[test]
fn examples_can_be_enlarged() {
    sweep_except(ONLY_SMALL, |_, example| {
        let has_axes = example.inputs.iter().any(|input| input.len() > 1);
        ensure!(!has_axes || example.enlarged(registry()).is_some(), "it accepts no larger input");
        Ok(())
    });
}

fn compare_threads(declaration: &Declaration, example: &Example) -> Result<()> {
    let shapes: Vec<_> = example.inputs.iter().map(Tensor::shape).collect();
    let run = |threads| with_threads(threads, || forward_and_backward(declaration, example));
    let wanted = run(1)?;
    for found in [run(THREADS)?, with_smallest_tasks(|| run(THREADS))?] {
        for ((name, found), (_, wanted)) in found.iter().zip(&wanted) {
            ensure!(is_close(found, wanted)?, "{name} differs on {THREADS} threads, for the shapes {shapes:?}");
        }
    }
    Ok(())
}

/// Every tensor that the example and its gradient operators write, with its name.
fn forward_and_backward(declaration: &Declaration, example: &Example) -> Result<Vec<(String, Tensor)>> {
    let definition = seeded(example);
    let workspace = example.workspace(registry())?;
    workspace.run_operator_once(definition.clone())?;
    let mut names = definition.output.clone();
    if declaration.has_gradient() && example.is_differentiable && has_float_result(&workspace, example) {
        feed_output_gradients(&workspace, example)?;
        for operator in differentiate(declaration, &definition, example.gradient_output)?.0 {
            names.extend(operator.output.clone());
            workspace.run_operator_once(operator)?;
        }
    }
    let values = tensors(&workspace, &names);
    Ok(names.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?))).collect())
}

/// Floats may differ by the order of a sum. Everything else must be equal.
fn is_close(found: &Tensor, wanted: &Tensor) -> Result<bool> {
    if found == wanted {
        return Ok(true);
    }
    if !wanted.dtype().is_float() || (found.dtype(), found.shape()) != (wanted.dtype(), wanted.shape()) {
        return Ok(false);
    }
    let found = found.to_f64s()?;
    let wanted = wanted.to_f64s()?;
    let largest = wanted.iter().filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most));
    Ok(found.iter().zip(&wanted).all(|(a, b)| a.total_cmp(b).is_eq() || (a - b).abs() <= 2e-5 * largest))
}
