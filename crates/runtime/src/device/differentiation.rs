//! Lowers a gradient operator that has no form, by having the engine differentiate the form of its forward operator.
//!
//! That computes the forward pass again, so the operators that take a net's time have forms for their gradients.

use demitasse_proto::OperatorDef;
use demitasse_tensor::{DType, Extents, Tensor};

use crate::declaration::lacks;
use crate::onnx::{Graph, Origin, WireId};
use crate::{Declaration, Example, Fact, Grad, GradientPorts, Operator, Port, Registry, Result};

/// A use of the forward operator whose gradient is the operator in hand.
struct Forward {
    definition: OperatorDef,
    /// The output that the gradient flows back from, and where among the gradient's inputs it arrives.
    seed: (usize, usize),
    /// For each of its inputs, where the gradient operator reads it, and where it writes its gradient.
    inputs: Vec<(Option<usize>, Option<usize>)>,
}

/// Returns the forward operator whose gradient this operator is, if differentiating its form gives that gradient.
fn forward_of(registry: &Registry, gradient: &OperatorDef) -> Option<Forward> {
    let (declaration, GradientPorts { inputs: reads, outputs: writes }) = registry.forward_of(gradient)?;
    // Where an example is marked so, Caffe2's gradient is not the derivative.
    if !declaration.has_device_form() || !declaration.examples().all(|example| example.is_differentiable) {
        return None;
    }
    let mut input_count = declaration.inputs.least;
    let mut output_count = declaration.outputs.least;
    let mut seeds = Vec::new();
    for (position, port) in reads.iter().chain(&writes).enumerate() {
        match *port {
            Port::In(input) | Port::InGrad(input) => input_count = input_count.max(input + 1),
            Port::Out(output) | Port::OutGrad(output) => output_count = output_count.max(output + 1),
            Port::Named(_) => {}
        }
        if let Port::OutGrad(output) = *port {
            seeds.push((output, position));
        }
    }
    let &[seed] = seeds.as_slice() else { return None };

    let find = |ports: &[Port<'_>], wanted: Port<'_>| ports.iter().position(|&port| port == wanted);
    let uses = |input| (find(&reads, Port::In(input)), find(&writes, Port::InGrad(input)));
    let inputs: Vec<_> = (0..input_count).map(uses).collect();
    // A gradient that reads neither an input nor any output cannot depend on that input, so zeros stand in for it.
    let reads_outputs = reads.iter().any(|port| matches!(port, Port::Out(_)));
    if inputs.iter().any(|(read, written)| read.is_none() && (written.is_none() || reads_outputs)) {
        return None;
    }
    let names = |letter: char, count: usize| (0..count).map(|index| format!("{letter}{index}")).collect::<Vec<_>>();
    let mut definition = OperatorDef::new(&declaration.name, names('x', input_count), names('y', output_count));
    definition.arg.clone_from(&gradient.arg);
    Some(Forward { definition, seed, inputs })
}

/// Whether an operator can run on a GPU, for some arguments and inputs at least.
pub fn has_lowering(registry: &Registry, declaration: &Declaration) -> bool {
    let is_derived = || {
        let forward = registry.forward_declaration(&declaration.name)?;
        forward.examples().find_map(|example| {
            let mut grads = vec![Grad::None; example.gradient_output];
            grads.push(Grad::Dense("dy".into()));
            let (operators, _) = forward.differentiate(&example.definition, &grads).ok()?;
            operators.iter().find_map(|made| forward_of(registry, made))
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
    let mut operands = Vec::new();
    let mut operand_facts = Vec::new();
    let mut tracked = Vec::new();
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
            if !fact.known_dtype()?.is_float() {
                return Err(lacking());
            }
            wire = graph.add("Track", vec![Some(wire)], 1)[0];
            tracked.push((output, wire));
        }
        operands.push(wire);
        operand_facts.push(fact);
    }
    // If the arguments or the inputs are wrong, the gradient's kernel says how.
    let forward = Operator::new(registry, definition, None).map_err(|_| lacking())?;
    let outputs = forward.infer(&operand_facts).map_err(|_| lacking())?;
    let lowered = forward.lower_for_device(graph, &operands, &operand_facts, &Vec::from_iter(&outputs))?;
    let y = lowered[seed.0].ok_or_else(lacking)?;
    let inputs = [y, wires[seed.1]].into_iter().chain(tracked.iter().map(|&(_, wire)| wire)).map(Some).collect();
    let mut lowered = vec![None; results.len()];
    tracked
        .iter()
        .zip(graph.add("Gradient", inputs, tracked.len()))
        .for_each(|(&(output, _), wire)| lowered[output] = Some(wire));
    Ok(lowered)
}
