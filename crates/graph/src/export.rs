//! ONNX export: finds which input sizes can stay free, and joins the operators' ONNX forms.

use demitasse_proto::onnx::ModelProto;
use demitasse_runtime::onnx::{Graph, Origin, WireId};
use demitasse_runtime::{Error, ErrorKind, Fact, Result};
use demitasse_tensor::{Dim, Dims};

use crate::onnx_file::{self, Port};
use crate::{Dataflow, ValueId};

/// Axes that take one symbol, each as an input and its axis.
type FreeAxes = Vec<(ValueId, usize)>;

/// The ONNX model that computes `outputs` from `inputs`.
///
/// `facts` holds the constants, and the shape of an example for each input. The batch size and the sizes of images
/// stay free, unless the net fails at other sizes or an operator's form needs them as numbers.
pub fn export_onnx(flow: &Dataflow, facts: &[Fact], inputs: &[ValueId], outputs: &[ValueId]) -> Result<ModelProto> {
    let export = Export { flow, given: facts, inputs, outputs };
    let example = export.facts_with(&[], |_, size| size)?;
    let mut free = export.candidates();
    let doubled = |_, size| size * Dim::from(2);
    // The batch keeps the first symbol even if it is fixed.
    free.iter_mut().filter(|axes| export.facts_with(&[axes.to_vec()], doubled).is_err()).for_each(Vec::clear);
    loop {
        let symbolic = export.facts_with(&free, |group, _| Dim::symbol(group as u16));
        match symbolic.and_then(|facts| export.lower(facts, &example)) {
            Err(error) if error.kind() != ErrorKind::Interrupted && !free.is_empty() => {
                free.truncate(usize::from(free.len() > 1))
            }
            result => return result,
        }
    }
}

struct Export<'a> {
    flow: &'a Dataflow,
    given: &'a [Fact],
    inputs: &'a [ValueId],
    outputs: &'a [ValueId],
}

impl Export<'_> {
    /// The batch, which is the first axis wherever it has the first input's size, and then each other axis of an image.
    fn candidates(&self) -> Vec<FreeAxes> {
        let dims = |input: ValueId| self.given[input].dims.as_deref().unwrap_or_default();
        let batch = self.inputs.iter().find_map(|&input| dims(input).first());
        let batched = self.inputs.iter().filter(|&&input| batch.is_some() && dims(input).first() == batch);
        let images = self.inputs.iter().filter(|&&input| dims(input).len() >= 3);
        let others = images.flat_map(|&input| (1..dims(input).len()).map(move |axis| vec![(input, axis)]));
        [batched.map(|&input| (input, 0)).collect()].into_iter().chain(others).collect()
    }

    /// All facts, after `change` has given each group of axes another size.
    fn facts_with(&self, groups: &[FreeAxes], change: impl Fn(usize, Dim) -> Dim) -> Result<Vec<Fact>> {
        let mut facts = self.given.to_vec();
        for (group, axes) in groups.iter().enumerate() {
            for &(input, axis) in axes {
                facts[input].dims.iter_mut().for_each(|dims| dims[axis] = change(group, dims[axis]));
            }
        }
        self.flow.propagate(self.outputs, &mut facts, false)?;
        Ok(facts)
    }

    fn lower(&self, mut facts: Vec<Fact>, example: &[Fact]) -> Result<ModelProto> {
        // Types and ranks do not change with sizes, so the example supplies those that the symbols hid.
        for (fact, example) in facts.iter_mut().zip(example) {
            fact.dtype = fact.dtype.or(example.dtype);
            fact.dims = fact.dims.take().or_else(|| Some(Dims::from_elem(Dim::UNKNOWN, example.dims.as_ref()?.len())));
        }
        let (mut graph, names) = (Graph::default(), &self.flow.names);
        let mut wires: Vec<Option<WireId>> =
            facts.iter().map(|fact| fact.value.clone().map(|value| graph.wire(Origin::Constant(value)))).collect();
        self.inputs.iter().for_each(|&input| wires[input] = Some(graph.wire(Origin::Input)));
        let wire = |wires: &[Option<WireId>], value: ValueId| {
            wires[value].ok_or_else(|| Error::unsupported(format!("{:?} has no value in ONNX", names[value])))
        };

        for node in self.flow.needed(self.outputs, &facts, false) {
            let inputs = node.inputs.iter().map(|&input| wire(&wires, input)).collect::<Result<Vec<_>>>();
            let inputs = inputs.map_err(|error| node.operator.blame(error))?;
            let output_facts: Vec<_> = node.outputs.iter().map(|&output| &facts[output]).collect();
            let results = node.operator.lower(&mut graph, &inputs, &node.input_facts(&facts), &output_facts)?;
            node.outputs.iter().zip(results).for_each(|(&output, result)| wires[output] = wires[output].or(result));
        }

        let ports = |values: &[ValueId]| -> Result<Vec<Port<'_>>> {
            values
                .iter()
                .map(|&value| Ok(Port { name: &names[value], wire: wire(&wires, value)?, fact: &facts[value] }))
                .collect()
        };
        let named = wires.iter().zip(names).filter_map(|(wire, name)| Some(((*wire)?, name.as_str())));
        onnx_file::assemble(&graph, &ports(self.inputs)?, &ports(self.outputs)?, named)
    }
}
