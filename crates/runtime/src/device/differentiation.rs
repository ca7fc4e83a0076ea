//! Lowers a gradient operator that has no form, by having the engine differentiate the form of its forward operator.
//!
//! That computes the forward pass again, so the operators that take a net's time have forms for their gradients.

use demitasse_proto::OperatorDef;
use demitasse_tensor::{DType, Extents, Tensor};

use crate::declaration::lacks;
use crate::onnx::{Graph, Origin, WireId};
use crate::{Declaration, Example, Fact, Grad, Operator, Registry, Result};

/// A use of the forward operator whose gradient is the operator in hand.
struct Forward {
    definition: OperatorDef,
    /// The output that the gradient flows back from, and where among the gradient's inputs it arrives.
    seed: (usize, usize),
    /// For each of its inputs, where the gradient operator reads it, and where it writes its gradient.
    inputs: Vec<(Option<usize>, Option<usize>)>,
}

/// Finds it by differentiating each candidate.
fn forward_of(registry: &Registry, gradient: &OperatorDef) -> Option<Forward> {
    let declaration = registry.find(gradient.kind().strip_suffix("Gradient")?)?;
    // Where the two differ, Caffe2's gradient is not the derivative.
    (declaration.has_onnx() && declaration.examples().all(|example| example.is_differentiable)).then_some(())?;
    let candidate = |inputs: usize, outputs: usize, from: usize| {
        let names = |letter: char, count: usize| (0..count).map(|index| format!("{letter}{index}")).collect::<Vec<_>>();
        let mut definition = OperatorDef::new(&declaration.name, names('x', inputs), names('y', outputs));
        definition.arg.clone_from(&gradient.arg);
        let grads: Vec<_> =
            (0..outputs).map(|output| if output == from { Grad::Dense("dy".into()) } else { Grad::None }).collect();
        let (operators, input_grads) = declaration.differentiate(&definition, &grads).ok()?;
        let [made] = &operators[..] else { return None };
        let is_same = (made.kind(), made.input.len(), made.output.len())
            == (gradient.kind(), gradient.input.len(), gradient.output.len())
            && made.arg.iter().all(|argument| gradient.arg.contains(argument));
        let find = |list: &[String], name: &str| list.iter().position(|other| other == name);
        let written = |grad: &Grad| if let Grad::Dense(name) = grad { find(&made.output, name) } else { None };
        let inputs: Vec<_> = definition
            .input
            .iter()
            .zip(&input_grads)
            .map(|(name, grad)| (find(&made.input, name), written(grad)))
            .collect();
        // A gradient that reads neither an input nor any output cannot depend on that input, so zeros stand in for it.
        let reads_outputs = definition.output.iter().any(|name| made.input.contains(name));
        let is_complete = inputs.iter().all(|(read, written)| read.is_some() || (written.is_some() && !reads_outputs));
        (is_same && is_complete).then_some(Forward { seed: (from, find(&made.input, "dy")?), definition, inputs })
    };
    let counts = |least: usize, most: usize| least..=most.min(least + gradient.input.len() + gradient.output.len());
    counts(declaration.inputs.least, declaration.inputs.most).find_map(|inputs| {
        counts(declaration.outputs.least, declaration.outputs.most)
            .find_map(|outputs| (0..outputs).find_map(|from| candidate(inputs, outputs, from)))
    })
}

/// Whether an operator can run on a GPU, for some arguments and inputs at least.
pub fn has_lowering(registry: &Registry, declaration: &Declaration) -> bool {
    let is_derived = || {
        let forward = registry.find(declaration.name.strip_suffix("Gradient")?)?;
        forward.examples().find_map(|example| {
            let mut grads = vec![Grad::None; example.gradient_output];
            grads.push(Grad::Dense("dy".into()));
            forward
                .differentiate(&example.definition, &grads)
                .ok()?
                .0
                .iter()
                .find_map(|made| forward_of(registry, made))
        })
    };
    let has_form = declaration.device.is_some() || (declaration.has_onnx() && !declaration.needs_workspace());
    // Quantised tensors and strings stay on the host.
    let takes_numbers = |example: Example| {
        example.quantizations.iter().all(Option::is_none)
            && example.inputs.iter().all(|input| input.dtype() != DType::String)
    };
    let has_use = declaration.examples().next().is_none() || declaration.examples().any(takes_numbers);
    has_use && (has_form || declaration.only_reshapes || declaration.takes_any_device || is_derived().is_some())
}

pub(super) fn lower_by_differentiation(
    registry: &Registry,
    gradient: &Operator,
    graph: &mut Graph,
    wires: &[WireId],
    facts: &[&Fact],
    results: &[&Fact],
) -> Result<Vec<Option<WireId>>> {
    let lacking = || lacks(gradient.declaration(), "lowering");
    let Forward { definition, seed, inputs } = forward_of(registry, gradient.definition()).ok_or_else(lacking)?;
    let (mut operands, mut operand_facts, mut tracked) = (Vec::new(), Vec::new(), Vec::new());
    for (read, written) in inputs {
        let fact = read.map(|input| facts[input]).or(written.map(|output| results[output])).ok_or_else(lacking)?;
        let mut wire = match read {
            Some(input) => wires[input],
            None => {
                let shape: Vec<_> =
                    fact.known_dims()?.sizes().ok_or_else(lacking)?.iter().map(|&size| size as i64).collect();
                let parts = [Tensor::zeros(fact.known_dtype()?, &[])?, Tensor::vector(&shape)];
                let parts = parts.map(|part| Some(graph.wire(Origin::Constant(part))));
                graph.add("Expand", parts.into(), 1)[0]
            }
        };
        if let Some(output) = written {
            fact.known_dtype()?.is_float().then_some(()).ok_or_else(lacking)?;
            wire = graph.add("Track", vec![Some(wire)], 1)[0];
            tracked.push((output, wire));
        }
        operands.push(wire);
        operand_facts.push(fact);
    }
    let forward = Operator::new(registry, definition, None)?;
    let outputs = forward.infer(&operand_facts)?;
    let y = forward.lower(graph, &operands, &operand_facts, &outputs.iter().collect::<Vec<_>>())?[seed.0]
        .ok_or_else(lacking)?;
    let inputs = [y, wires[seed.1]].into_iter().chain(tracked.iter().map(|&(_, wire)| wire)).map(Some).collect();
    let mut lowered = vec![None; results.len()];
    tracked
        .iter()
        .zip(graph.add("Gradient", inputs, tracked.len()))
        .for_each(|(&(output, _), wire)| lowered[output] = Some(wire));
    Ok(lowered)
}
