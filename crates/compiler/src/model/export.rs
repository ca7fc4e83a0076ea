//! What a model is converted from: its lowering, its nets and its weights.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use demitasse_graph::{Lowered, ValueId, fill_operators, lower_net};
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Error, Fact, Result, Value, guarded};
use demitasse_tensor::Tensor;

use super::{Model, Structure};

/// The result of one operator.
#[allow(missing_docs)]
pub struct Layer {
    pub operator: OperatorDef,
    pub value: Tensor,
}

impl Model {
    /// The weights' facts, with those that `describe` makes of the examples, and the examples' values.
    fn given(&self, examples: &[(&str, Tensor)], describe: fn(&Tensor) -> Fact) -> Result<(Vec<Fact>, Vec<ValueId>)> {
        let Structure { flow, variables, .. } = &self.structure;
        let (program, mut facts, mut inputs) =
            (self.program.lock().clone(), vec![Fact::default(); flow.names.len()], Vec::new());
        flow.sources.iter().for_each(|&source| facts[source] = program.facts[source].clone());
        for (name, tensor) in examples {
            self.role(name)?;
            let source = flow.sources.iter().copied().find(|&source| flow.names[source] == *name);
            let source =
                source.ok_or_else(|| Error::new(format!("the net never reads {name:?}, so it can be no input")))?;
            facts[source] = describe(tensor);
            inputs.push(source);
        }
        if let Some(&missing) = variables.iter().find(|variable| !inputs.contains(variable)) {
            let error = Error::new(format!("there is no example for the input {:?}", flow.names[missing]));
            return Err(match flow.successor(missing) {
                Some(_) => error.help(
                    "the net overwrites it, and ONNX keeps no state: give it as an input, and ask for it as an output",
                ),
                None => error,
            });
        }
        Ok((facts, inputs))
    }

    fn results(&self) -> &[ValueId] {
        &self.structure.results[..self.outputs.len()]
    }

    /// The model as ONNX nodes. Its inputs are the blobs that `examples` names, weights included, in that order.
    pub fn lower(&self, examples: &[(&str, Tensor)]) -> Result<Lowered> {
        let (facts, inputs) = self.given(examples, Fact::like)?;
        guarded(|| lower_net(&self.structure.flow, &facts, &inputs, self.results()))
    }

    /// The first result of each operator outside a branch, from its ordinary kernel, and the value that it is.
    fn trace(&self, examples: &[(&str, Tensor)]) -> Result<Vec<(ValueId, Layer)>> {
        let (flow, (mut facts, _)) =
            (&self.structure.flow, self.given(examples, |tensor| Fact::constant(tensor.clone()))?);
        let nodes = flow.needed(self.results(), &self.program.lock().facts, false);
        guarded(|| flow.propagate(self.results(), &mut facts, false))?;
        let layers = nodes.into_iter().filter(|node| node.guards.is_empty()).filter_map(|node| {
            let (id, operator) = (node.outputs[0], node.operator.definition().clone());
            let value = facts[id].value.clone().filter(|_| facts[id].quantization.is_none())?;
            Some((id, Layer { operator, value }))
        });
        Ok(layers.collect())
    }

    /// What each operator gives for these inputs.
    pub fn layers(&self, examples: &[(&str, Tensor)]) -> Result<Vec<Layer>> {
        Ok(self.trace(examples)?.into_iter().map(|(_, layer)| layer).collect())
    }

    /// [`Self::lower`], with an output for each of the [`Self::layers`].
    pub fn lower_layers(&self, examples: &[(&str, Tensor)]) -> Result<Lowered> {
        let (facts, inputs) = self.given(examples, Fact::like)?;
        let outputs: Vec<_> = self.trace(examples)?.into_iter().map(|(id, _)| id).collect();
        guarded(|| lower_net(&self.structure.flow, &facts, &inputs, &outputs))
    }

    /// The predict net, without the operators that no output needs.
    pub fn predict_net(&self) -> NetDef {
        let Structure { flow, results, .. } = &self.structure;
        let nodes = flow.needed(results, &vec![Fact::default(); flow.names.len()], true);
        let needed: HashSet<_> = nodes.iter().map(|node| Arc::as_ptr(&node.operator)).collect();
        let kept = flow
            .operators
            .iter()
            .filter(|operator| self.interpreter.is_some() || needed.contains(&Arc::as_ptr(operator)));
        let inputs = self.inputs.iter().map(|input| input.name.clone());
        NetDef {
            name: self.name.clone(),
            op: kept.map(|operator| operator.definition().clone()).collect(),
            external_input: inputs.chain(self.weights().into_iter().map(|(name, _)| name)).collect(),
            external_output: self.outputs.iter().map(|output| output.name.clone()).collect(),
            ..NetDef::default()
        }
    }

    /// The weights and the state, as they are now.
    pub fn weights(&self) -> Vec<(String, Value)> {
        let Structure { flow, variables, .. } = &self.structure;
        let (program, remembered) = (self.program.lock().clone(), self.remembered.lock());
        let weight = |&source: &ValueId| {
            let name = Some(&flow.names[source]).filter(|&name| self.inputs.iter().all(|input| input.name != *name))?;
            let state = || remembered[variables.iter().position(|&variable| variable == source)?].clone();
            Some((name.clone(), program.facts[source].to_value().or_else(state)?))
        };
        flow.sources.iter().filter_map(weight).collect()
    }

    /// The init net. As Caffe2's exporter does, it fills each input with a zero, so that the predict net can be created.
    pub fn init_net(&self) -> Result<NetDef> {
        let placeholder = |name: &str| OperatorDef::new("ConstantFill", [""; 0], [name]).with("shape", [1]);
        let fills =
            self.weights().iter().map(|(name, value)| fill_operators(name, value)).collect::<Result<Vec<_>>>()?;
        let op = fills.into_iter().flatten().chain(self.inputs.iter().map(|input| placeholder(&input.name))).collect();
        Ok(NetDef { name: self.name.as_ref().map(|name| format!("{name}_init")), op, ..NetDef::default() })
    }

    /// Fails if the model came from ONNX, and uses what Caffe2 cannot say.
    pub fn require_caffe2(&self) -> Result<()> {
        let Structure { flow, results, .. } = &self.structure;
        let nodes = flow.needed(results, &vec![Fact::default(); flow.names.len()], true);
        let kinds = nodes.iter().filter_map(|node| node.operator.definition().kind().strip_prefix("onnx::"));
        match kinds.collect::<BTreeSet<_>>() {
            kinds if kinds.is_empty() => Ok(()),
            kinds => Err(Error::unsupported(format!("Caffe2 has nothing for the model's uses of ONNX's {kinds:?}"))),
        }
    }
}
