//! Makes one function of some nodes of a graph.

use std::collections::HashMap;

use demitasse_ir::{Node, ValueId};
use demitasse_runtime::device::{self, FunctionBuilder, OperatorError, Outcome};
use demitasse_runtime::onnx::WireId;
use demitasse_runtime::{Fact, Result, Value};
use demitasse_tensor::{DType, Device, Extents, sharing};

/// A constant with no more elements than this is written into the function. Any other is one of its inputs.
const MAX_LITERAL: usize = 16;

/// Whether a value is a plain tensor of numbers, whose type and shape are known.
fn is_plain(fact: &Fact) -> bool {
    let has_sizes = fact.dims.as_ref().is_some_and(|dims| dims.sizes().is_some());
    has_sizes && fact.dtype.is_some_and(|dtype| dtype != DType::String) && fact.quantization.is_none()
}

/// Whether a value is likely to list sizes or axes, and so to lie on the host.
fn lists_sizes(fact: &Fact) -> bool {
    let length = fact.dims.as_ref().and_then(|dims| dims.volume().known());
    fact.dtype.is_some_and(DType::is_integer) && length.is_some_and(|length| length <= MAX_LITERAL)
}

/// Whether a node may be part of a function, if its form turns out to fit.
pub(super) fn can_hold(node: &Node, facts: &[Fact]) -> bool {
    let declaration = node.operator.declaration();
    let inputs = node.input_facts(facts);
    let outputs = node.output_facts(facts);
    let is_constant = |facts: &[&Fact], positions: &[usize]| {
        positions.iter().all(|&position| facts.get(position).is_none_or(|fact| fact.value.is_some()))
    };
    let works_on_sizes = inputs.iter().chain(&outputs).all(|fact| lists_sizes(fact));
    // A layer that would need a workspace also gives what it keeps for its gradient, which is no tensor.
    let is_layer = declaration.needs_workspace();
    let tensors = if is_layer { &outputs[..1] } else { &outputs[..] };
    (declaration.is_pure || is_layer)
        && declaration.has_device_form()
        && !node.has_effects
        && !works_on_sizes
        && inputs.iter().chain(tensors).all(|fact| is_plain(fact))
        && is_constant(&inputs, declaration.host_inputs)
        && is_constant(&outputs, declaration.host_outputs)
}

/// A compiled function on a GPU.
pub(super) struct Function {
    gpu: u16,
    compiled: device::Function,
    /// The values that it takes.
    pub inputs: Vec<ValueId>,
}

impl Function {
    /// The function that computes `outputs`. The inner error is the position of the first node that cannot be part of it.
    pub fn compile(gpu: u16, nodes: &[&Node], facts: &[Fact], outputs: &[ValueId]) -> Result<Result<Self, usize>> {
        let mut builder = FunctionBuilder::new(gpu);
        let mut wires = HashMap::<ValueId, WireId>::new();
        // The values that a form left out, each with the position of its node.
        let mut unstated = HashMap::new();
        let mut inputs = Vec::new();
        for (position, node) in nodes.iter().enumerate() {
            if let Some(&writer) = node.inputs.iter().find_map(|input| unstated.get(input)) {
                return Ok(Err(writer));
            }
            let wire_of = |&value: &ValueId| {
                *wires.entry(value).or_insert_with(|| match &facts[value].value {
                    Some(constant) if constant.len() <= MAX_LITERAL => builder.constant(constant.clone()),
                    _ => {
                        inputs.push(value);
                        builder.parameter()
                    }
                })
            };
            let operands: Vec<_> = node.inputs.iter().map(wire_of).collect();
            let results =
                builder.add(&node.operator, &operands, &node.input_facts(facts), &node.output_facts(facts))?;
            // An update in place needs its own step, which copies the input first.
            let updates = builder.last_is_loop() || operands.iter().any(|&wire| builder.last_overwrites(wire));
            let (Some(results), false) = (results, updates) else { return Ok(Err(position)) };
            for (&output, result) in node.outputs.iter().zip(results).filter(|(id, _)| facts[**id].value.is_none()) {
                match result {
                    Some(wire) => drop(wires.insert(output, wire)),
                    None => drop(unstated.insert(output, position)),
                }
            }
        }
        if let Some(&writer) = outputs.iter().find_map(|output| unstated.get(output)) {
            return Ok(Err(writer));
        }
        let results = outputs.iter().map(|&output| (wires[&output], facts[output].clone())).collect();
        Ok(builder.finish(results)?.map(|compiled| Self { gpu, compiled, inputs }))
    }

    pub fn call(&self, inputs: &[Value]) -> Result<Vec<Value>, OperatorError> {
        let unplaced = |error| OperatorError { operator: 0, error };
        let upload = |input: &Value| Ok(input.tensor("an input")?.to(Device::Cuda(self.gpu))?);
        let inputs = inputs.iter().map(upload).collect::<Result<Vec<_>>>().map_err(unplaced)?;
        let value = |outcome| match outcome {
            Outcome::New(result) => Ok(result.into()),
            Outcome::Input(input) => Ok(sharing::snapshot(&inputs[input])?.into()),
        };
        self.compiled.call(&inputs)?.into_iter().map(value).collect::<Result<_>>().map_err(unplaced)
    }
}
