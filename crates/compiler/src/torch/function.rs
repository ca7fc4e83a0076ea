//! Joins the device forms of some nodes into one function.

use std::collections::HashMap;

use demitasse_ir::{Node, ValueId};
use demitasse_runtime::device::{self, Outcome, PUT_ROWS};
use demitasse_runtime::onnx::{Graph, Origin, WireId};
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
    declaration.is_pure
        && declaration.has_device_form()
        && !node.has_effects
        && !works_on_sizes
        && inputs.iter().chain(&outputs).all(|fact| is_plain(fact))
        && is_constant(&inputs, declaration.host_inputs)
        && is_constant(&outputs, declaration.host_outputs)
}

/// A compiled function on a GPU.
pub(super) struct Function {
    gpu: u16,
    compiled: Box<device::Function>,
    /// What is expected of each result.
    results: Vec<Fact>,
}

impl Function {
    /// The function that computes `outputs`, and the values that it takes. `None` if some node has no form that fits.
    pub fn compile(
        gpu: u16,
        nodes: &[&Node],
        facts: &[Fact],
        outputs: &[ValueId],
    ) -> Result<Option<(Self, Vec<ValueId>)>> {
        let mut graph = Graph::default();
        // A value that a form left out has the wire `None`.
        let mut wires = HashMap::<ValueId, Option<WireId>>::new();
        let mut inputs = Vec::new();
        let mut parameters = Vec::new();
        for node in nodes {
            let mut wire_of = |value: ValueId| {
                *wires.entry(value).or_insert_with(|| match &facts[value].value {
                    Some(constant) if constant.len() <= MAX_LITERAL => {
                        Some(graph.wire(Origin::Constant(constant.clone())))
                    }
                    _ => {
                        let wire = graph.wire(Origin::Input);
                        inputs.push(value);
                        parameters.push((wire, false));
                        Some(wire)
                    }
                })
            };
            let operands: Option<Vec<_>> = node.inputs.iter().map(|&input| wire_of(input)).collect();
            let Some(operands) = operands else { return Ok(None) };
            let input_facts = node.input_facts(facts);
            let output_facts = node.output_facts(facts);
            let results = node.operator.lower_for_device(&mut graph, &operands, &input_facts, &output_facts)?;
            for (position, &output) in node.outputs.iter().enumerate().filter(|(_, id)| facts[**id].value.is_none()) {
                wires.insert(output, results.get(position).copied().flatten());
            }
        }

        // An update in place needs its own step, which copies the input first.
        let updates = graph.nodes.iter().any(|node| node.kind == PUT_ROWS);
        let results: Option<Vec<_>> = outputs.iter().map(|output| wires[output]).collect();
        let (Some(results), false) = (results, updates) else { return Ok(None) };
        let Some(compiled) = device::compile(gpu, graph, &parameters, &results)? else { return Ok(None) };
        let results = outputs.iter().map(|&output| facts[output].clone()).collect();
        Ok(Some((Self { gpu, compiled, results }, inputs)))
    }

    pub fn call(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let upload = |input: &Value| Ok(input.tensor("an input")?.to(Device::Cuda(self.gpu))?);
        let inputs = inputs.iter().map(upload).collect::<Result<Vec<_>>>()?;
        let mut results = Vec::new();
        for (outcome, fact) in (self.compiled)(&inputs)?.into_iter().zip(&self.results) {
            let result = match outcome {
                Outcome::New(result) => result,
                Outcome::Input(input) => sharing::snapshot(&inputs[input])?,
            };
            results.push(device::expected(result, fact)?.into());
        }
        Ok(results)
    }
}
