//! Holds each declaration against its own kernel, on its examples. The Python tests do the same for the ONNX forms.

mod gradients;
mod non_finite;
mod robustness;
mod threads;

use demitasse_ops::registry;
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Declaration, Example, Fact, Grad, Operator, Result, Workspace, ensure};
use demitasse_tensor::{DType, Dim, Extents, Tensor};

/// A reason, and the names of the operators that fail a check for that reason, with spaces between them.
type Exceptions = [(&'static str, &'static str)];

/// Runs `check` on every example, and reports all that fail.
fn sweep(check: impl Fn(&Declaration, &Example) -> Result<()>) {
    sweep_except(&[], check);
}

/// [`sweep`], in which each of the listed operators must fail on some example, and no other may.
fn sweep_except(exceptions: &Exceptions, check: impl Fn(&Declaration, &Example) -> Result<()>) {
    let mut failures = Vec::new();
    for_each_example(|declaration, index, example| {
        if let Err(error) = check(declaration, example) {
            failures.push((declaration.name.clone(), format!("example {index}: {error}")));
        }
    });
    assert_listed(exceptions, &failures);
}

fn for_each_example(mut visit: impl FnMut(&Declaration, usize, &Example)) {
    for name in registry().names() {
        let declaration = registry().get(&name).unwrap();
        for (index, example) in declaration.examples().enumerate() {
            visit(&declaration, index, &example);
        }
    }
}

/// Asserts that the failures, each a name and a message, are exactly those that are listed.
fn assert_listed(exceptions: &Exceptions, failures: &[(String, String)]) {
    let listed: Vec<_> = exceptions.iter().flat_map(|(_, names)| names.split_whitespace()).collect();
    let mut report = Vec::new();
    for (name, message) in failures {
        if !listed.contains(&name.as_str()) {
            report.push(format!("{name}, {message}"));
        }
    }
    for name in listed {
        if !failures.iter().any(|(failed, _)| failed == name) {
            report.push(format!("{name} is listed as an exception, but passes"));
        }
    }
    assert!(
        report.is_empty(),
        "{}",
        report.join(
            "
"
        )
    );
}

/// Random operators then give the same values on each run.
fn seeded(example: &Example) -> OperatorDef {
    let mut definition = example.definition.clone();
    definition.device_option.get_or_insert_default().random_seed = Some(1);
    definition
}

/// Runs a variation on an example.
fn run(example: &Example, definition: &OperatorDef, inputs: &[Tensor]) -> Result<Workspace> {
    let mut example = example.clone();
    example.inputs = inputs.to_vec();
    let workspace = example.workspace(registry())?;
    workspace.run_operator_once(definition.clone())?;
    Ok(workspace)
}

fn tensors(workspace: &Workspace, names: &[String]) -> Vec<Option<Tensor>> {
    names.iter().map(|name| Fact::from(&*workspace.find_blob(name)?.read()).value?.deep_copy().ok()).collect()
}

/// Runs an operator, and compares its outputs with what its shape function says for constant, fixed and free inputs.
fn run_and_check_shapes(workspace: &Workspace, definition: &OperatorDef) -> Result<()> {
    let inputs = tensors(workspace, &definition.input);
    let quantization = |name: &String| workspace.find_blob(name)?.read().parts()?.1;
    let quantizations: Vec<_> = definition.input.iter().map(quantization).collect();
    workspace.run_operator_once(definition.clone())?;
    let operator = Operator::new(registry(), definition.clone(), None)?;
    let free = |tensor: &Tensor| Fact::new(tensor.dtype(), vec![Dim::UNKNOWN; tensor.rank()]);
    let kinds: [&dyn Fn(&Tensor) -> Fact; 3] = [&|tensor| Fact::constant(tensor.clone()), &Fact::like, &free];
    for (kind, describe) in kinds.into_iter().enumerate() {
        let mut facts: Vec<_> = inputs.iter().map(|input| input.as_ref().map(describe).unwrap_or_default()).collect();
        facts.iter_mut().zip(&quantizations).for_each(|(fact, &quantization)| fact.quantization = quantization);
        let inferred = operator.infer(&facts.iter().collect::<Vec<_>>())?;
        for (fact, real) in inferred.iter().zip(tensors(workspace, &definition.output)) {
            let Some(real) = real else { continue };
            let fits = |dims: &[Dim]| {
                dims.len() == real.rank() && dims.iter().zip(real.shape().dims()).all(|(a, &b)| a.may_equal(b))
            };
            let agrees = fact.dtype.is_none_or(|dtype| dtype == real.dtype())
                && fact.dims.as_deref().map_or(kind > 0 || !operator.declaration().is_pure, fits)
                && fact.value.as_ref().is_none_or(|value| *value == real);
            ensure!(agrees, "{} infers {fact}, but gives {real}", definition.kind());
        }
    }
    Ok(())
}

/// The gradient from `dy` at one output. The others get zeros if the operator needs theirs too.
fn differentiate(
    declaration: &Declaration,
    definition: &OperatorDef,
    output: usize,
) -> Result<(Vec<OperatorDef>, Vec<Grad>)> {
    let with_others = |other: fn(&String) -> Grad| {
        let names = definition.output.iter().enumerate();
        let grads: Vec<_> =
            names.map(|(at, name)| if at == output { Grad::Dense("dy".into()) } else { other(name) }).collect();
        declaration.differentiate(definition, &grads)
    };
    with_others(|_| Grad::None).or_else(|_| with_others(|name| Grad::Dense(format!("{name}_zeros"))))
}

/// Feeds what [`differentiate`] reads to a workspace in which the example has run, and returns `dy`.
fn feed_output_gradients(workspace: &Workspace, example: &Example) -> Result<Vec<f32>> {
    let outputs = &example.definition.output;
    let result = workspace.fetch(&outputs[example.gradient_output])?;
    // The mean is not zero, so that long sums do not cancel down to their rounding errors.
    let dy: Vec<f32> = (0..result.len()).map(|index| (index as f32 * 1.7 + 0.6).sin() + 0.25).collect();
    workspace.feed("dy", Tensor::from_slice(result.shape(), &dy)?)?;
    for (name, result) in outputs.iter().zip(tensors(workspace, outputs)) {
        workspace.feed(&format!("{name}_zeros"), Tensor::zeros(DType::F32, result.unwrap_or_default().shape())?)?;
    }
    Ok(dy)
}

/// Whether the output that the example's gradient flows back from is of float32, in a workspace where it has run.
fn has_float_result(workspace: &Workspace, example: &Example) -> bool {
    let name = example.definition.output.get(example.gradient_output);
    name.and_then(|name| workspace.fetch(name).ok()).is_some_and(|result| result.dtype() == DType::F32)
}

/// The positions of the example's float32 inputs.
fn float_inputs(example: &Example) -> impl Iterator<Item = usize> {
    (0..example.inputs.len()).filter(|&position| example.inputs[position].dtype() == DType::F32)
}

#[test]
fn every_pure_operator_is_swept() {
    let mut reached = Vec::new();
    for_each_example(|declaration, _, example| {
        let backward = differentiate(declaration, &example.definition, example.gradient_output);
        reached.extend(
            backward.into_iter().flat_map(|(operators, _)| operators).map(|operator| operator.kind().to_owned()),
        );
        reached.push(declaration.name.clone());
    });
    let mut missed = registry().names();
    missed.retain(|name| registry().get(name).unwrap().is_pure && !reached.contains(name));
    assert_eq!(missed, ["Recurrent", "RecurrentGradient"], "only these run on no CPU, so tests/cuda has them");
}

#[test]
fn every_argument_of_an_example_is_read() {
    const UNREAD: &Exceptions = &[("Real nets carry it, and it changes no result.", "AliasWithName RoIPool RoIPoolF")];
    sweep_except(UNREAD, |declaration, example| {
        let warnings = declaration.argument_warnings(&example.definition);
        ensure!(warnings.is_empty(), "{}", warnings.join("\n"));
        Ok(())
    });
}

#[test]
fn shape_functions_agree_with_kernels() {
    sweep(|_, example| run_and_check_shapes(&example.workspace(registry())?, &example.definition));
}
