//! Holds each declaration against its own kernel, on its examples. The Python tests do the same for the ONNX forms.

use demitasse_ops::registry;
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Declaration, Example, Fact, Grad, Operator, Result, Value, Workspace, ensure};
use demitasse_tensor::{DType, Dim, Extents, Tensor};

/// Runs `check` on every example, and reports all that fail.
fn sweep(check: impl Fn(&Declaration, &Example) -> Result<()>) {
    let mut failures = Vec::new();
    for declaration in registry().names().iter().map(|name| registry().get(name).unwrap()) {
        for (index, example) in declaration.examples().enumerate() {
            if let Err(error) = check(&declaration, &example) {
                failures.push(format!("{}, example {index}: {error}", declaration.name));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Random operators then give the same values on each run.
fn seeded(example: &Example) -> OperatorDef {
    let mut definition = example.definition.clone();
    definition.device_option.get_or_insert_default().random_seed = Some(1);
    definition
}

/// Runs a variation on an example.
fn run(example: &Example, definition: &OperatorDef, inputs: &[Tensor]) -> Result<Workspace> {
    let workspace = workspace_with(example, inputs)?;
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

fn workspace_with(example: &Example, inputs: &[Tensor]) -> Result<Workspace> {
    let workspace = Workspace::new(registry());
    for ((name, input), &quantization) in example.definition.input.iter().zip(inputs).zip(&example.quantizations) {
        workspace.create_blob(name).set(Value::new(input.deep_copy()?, quantization));
    }
    Ok(workspace)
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

#[test]
fn every_pure_operator_is_swept() {
    let mut reached = Vec::new();
    for declaration in registry().names().iter().map(|name| registry().get(name).unwrap()) {
        for example in declaration.examples() {
            let backward = differentiate(&declaration, &example.definition, example.gradient_output);
            reached.extend(
                backward.into_iter().flat_map(|(operators, _)| operators).map(|operator| operator.kind().to_owned()),
            );
            reached.push(declaration.name.clone());
        }
    }
    let mut missed = registry().names();
    missed.retain(|name| registry().get(name).unwrap().is_pure && !reached.contains(name));
    assert!(missed.is_empty(), "no example reaches {missed:?}");
}

#[test]
fn shape_functions_agree_with_kernels() {
    sweep(|_, example| run_and_check_shapes(&workspace_with(example, &example.inputs)?, &example.definition));
}

#[test]
fn running_in_place_or_again_changes_nothing() {
    sweep(|declaration, example| {
        if !declaration.is_pure {
            return Ok(());
        }
        let definition = &example.definition;
        let workspace = run(example, definition, &example.inputs)?;
        let wanted = tensors(&workspace, &definition.output);
        for (name, mut dirty) in
            definition.output.iter().zip(&wanted).filter_map(|(name, output)| Some((name, output.clone()?)))
        {
            dirty.as_mut_bytes().into_iter().for_each(|bytes| bytes.fill(0x55));
            workspace.feed(name, dirty)?;
        }
        workspace.run_operator_once(definition.clone())?;
        ensure!(tensors(&workspace, &definition.output) == wanted, "the result depends on what the outputs held");
        for (output, name) in
            (0..wanted.len()).flat_map(|output| definition.input.iter().map(move |name| (output, name)))
        {
            let mut in_place = definition.clone();
            in_place.output[output] = name.clone();
            let found = tensors(&run(example, &in_place, &example.inputs)?, &in_place.output);
            ensure!(
                wanted[output].is_none() || found == wanted,
                "writing output {output} over {name} changes the result"
            );
        }
        Ok(())
    });
}

#[test]
fn wrong_inputs_are_errors_and_not_panics() {
    sweep(|_, example| {
        for (position, input) in example.inputs.iter().enumerate() {
            let mut shapes = vec![vec![], vec![0], vec![1], [input.shape(), &[2]].concat()];
            for (axis, size) in (0..input.rank()).flat_map(|axis| [(axis, 0), (axis, input.shape()[axis] + 1)]) {
                shapes.push(input.shape().to_vec());
                shapes.last_mut().unwrap()[axis] = size;
            }
            let mut changes: Vec<_> = shapes.iter().map(|shape| Tensor::zeros(input.dtype(), shape).unwrap()).collect();
            changes.extend([DType::U8, DType::String].map(|dtype| Tensor::zeros(dtype, input.shape()).unwrap()));
            if input.dtype().is_integer() {
                // The large one is beyond any index here, and still cheap as the size of every axis.
                changes.extend([-7, 40].map(|value| {
                    Tensor::from_slice(input.shape(), &vec![value; input.len()]).unwrap().cast(input.dtype()).unwrap()
                }));
            }
            for change in changes {
                let mut inputs = example.inputs.clone();
                inputs[position] = change;
                let error =
                    run(example, &example.definition, &inputs).err().map(|error| error.to_string()).unwrap_or_default();
                ensure!(!error.contains("internal error"), "{error}");
            }
        }
        Ok(())
    });
}

#[test]
fn wrong_arguments_are_errors_and_not_panics() {
    sweep(|declaration, example| {
        for name in declaration.arguments().iter().map(|argument| argument.name) {
            let given = example.definition.argument(name).map_or(0, |argument| argument.ints.len());
            for value in [i64::MIN, -7, 0, 40] {
                let list = vec![value; given.max(1)];
                for definition in [seeded(example).with(name, value), seeded(example).with(name, list)] {
                    let error = run(example, &definition, &example.inputs).err().map(|error| error.to_string());
                    let fault = error.filter(|error| error.contains("internal error"));
                    ensure!(fault.is_none(), "with {name}={value}: {}", fault.unwrap_or_default());
                }
            }
        }
        Ok(())
    });
}

#[test]
fn gradients_agree_with_finite_differences() {
    sweep(|declaration, example| {
        if declaration.has_gradient() && example.is_differentiable {
            check_gradient(declaration, example)
        } else {
            Ok(())
        }
    });
}

fn check_gradient(declaration: &Declaration, example: &Example) -> Result<()> {
    const STEP: f64 = 2e-3;
    let (definition, output) = (seeded(example), example.gradient_output);
    let workspace = run(example, &definition, &example.inputs)?;
    let result = workspace.fetch(&definition.output[output])?;
    if result.dtype() != DType::F32 {
        return Ok(());
    }
    // The loss is the output weighted by these, so they are its gradient.
    let weights: Vec<f32> = (0..result.len()).map(|index| (index as f32 * 1.7 + 0.6).sin()).collect();
    workspace.feed("dy", Tensor::from_slice(result.shape(), &weights)?)?;
    for (name, result) in definition.output.iter().zip(tensors(&workspace, &definition.output)) {
        workspace.feed(&format!("{name}_zeros"), Tensor::zeros(DType::F32, result.unwrap_or_default().shape())?)?;
    }
    let (operators, grads) = differentiate(declaration, &definition, output)?;
    operators.iter().try_for_each(|operator| run_and_check_shapes(&workspace, operator))?;

    for (position, input) in example.inputs.iter().enumerate().filter(|(_, input)| input.dtype() == DType::F32) {
        let Some(found) = dense_gradient(&workspace, &grads[position], input)? else { continue };
        for (index, found) in found.into_iter().enumerate() {
            let loss = |step: f64| -> Result<f64> {
                let mut inputs = example.inputs.clone();
                inputs[position].as_mut_slice::<f32>()?[index] += step as f32;
                let values = run(example, &definition, &inputs)?.fetch(&definition.output[output])?.to_f64s()?;
                Ok(values.iter().zip(&weights).map(|(value, &weight)| value * f64::from(weight)).sum())
            };
            let wanted = (loss(STEP)? - loss(-STEP)?) / (2.0 * STEP);
            let close = (found - wanted).abs() <= 3e-3 + 1e-2 * wanted.abs();
            ensure!(close, "element {index} of input {position} has the gradient {found}, not {wanted}");
        }
    }
    Ok(())
}

fn dense_gradient(workspace: &Workspace, grad: &Grad, input: &Tensor) -> Result<Option<Vec<f64>>> {
    Ok(Some(match grad {
        Grad::None => return Ok(None),
        Grad::Dense(name) => {
            let gradient = workspace.fetch(name)?;
            ensure!(gradient.shape() == input.shape(), "{name} is {gradient}, but its input is {input}");
            gradient.to_f64s()?
        }
        Grad::Sparse { indices, values } => {
            let (mut dense, width) = (vec![0.0; input.len()], input.len() / input.shape()[0]);
            for (row, values) in
                workspace.fetch(indices)?.to_f64s()?.iter().zip(workspace.fetch(values)?.to_f64s()?.chunks(width))
            {
                dense[*row as usize * width..].iter_mut().zip(values).for_each(|(total, value)| *total += value);
            }
            dense
        }
    }))
}
