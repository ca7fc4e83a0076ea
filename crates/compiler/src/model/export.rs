//! What a model is converted from: its ONNX nodes, its nets and its weights.

use std::collections::{BTreeSet, HashMap};

use demitasse_graph::fill_operators;
use demitasse_ir::{Graph, NodeId, ValueId};
use demitasse_onnx::{Dialect, Lowered, lower_graph};
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Error, Fact, Result, Value, guarded};
use demitasse_tensor::{Dim, Tensor};

use super::feed::inlined_error;
use super::{Format, Model, Role};
use crate::rewrite::{LargeOperators, restore_layers};

/// The result of one operator.
#[allow(missing_docs)]
pub struct Layer {
    pub operator: OperatorDef,
    pub value: Tensor,
}

impl Model {
    /// The graph to convert, with the weights in its facts, except for those among `inputs`.
    ///
    /// It is not the graph that runs: a conversion keeps the layers and the weights that the user knows.
    fn graph_to_convert(&self, inputs: &[ValueId], large_operators: LargeOperators) -> Result<Graph> {
        let mut graph = self.graph.clone();
        let compiled = self.compiled.lock().clone();
        let is_model_input = |source: ValueId| self.inputs.iter().any(|input| input.name == self.graph.names[source]);
        let pinned = self.pinned_values().into_iter().filter(|(source, _)| !is_model_input(*source));
        for (source, value) in compiled.plain_weights()?.into_iter().chain(pinned) {
            graph.facts[source] = if inputs.contains(&source) { Fact::like_value(&value) } else { Fact::from(&value) };
        }
        if self.format == Format::Onnx {
            guarded(|| restore_layers(&mut graph, large_operators))?;
        }
        Ok(graph)
    }

    /// The sources that `examples` names, and then the sequences and optionals that it does not. Every variable must be
    /// among them.
    fn example_sources(&self, examples: &[(&str, Tensor)]) -> Result<Vec<ValueId>> {
        let mut sources = Vec::new();
        for (name, _) in examples {
            if let Role::Inlined(_) = self.role(name)? {
                return Err(inlined_error(name));
            }
            let source = self.graph.sources.iter().copied().find(|&source| self.graph.names[source] == *name);
            sources.push(
                source.ok_or_else(|| Error::new(format!("the net never reads {name:?}, so it can be no input")))?,
            );
        }
        let is_left_out =
            |source: &&ValueId| self.graph.facts[**source].container.is_some() && !sources.contains(source);
        let containers: Vec<_> = self.variables.iter().filter(is_left_out).collect();
        sources.extend(containers);
        let Some(missing) = self.variables.iter().find(|variable| !sources.contains(variable)) else {
            return Ok(sources);
        };
        let error = Error::new(format!("there is no example for the input {:?}", self.graph.names[*missing]));
        if self.state.contains(missing) {
            let help =
                "the net overwrites it, and ONNX keeps no state: give it as an input, and ask for it as an output";
            return Err(error.help(help));
        }
        Err(error)
    }

    /// The graph that computes the model's outputs from the examples, and the sources that those are.
    fn graph_for(&self, examples: &[(&str, Tensor)], large_operators: LargeOperators) -> Result<(Graph, Vec<ValueId>)> {
        let inputs = self.example_sources(examples)?;
        let mut graph = self.graph_to_convert(&inputs, large_operators)?;
        graph.body.outputs.truncate(self.outputs.len());
        graph.forget_effects();
        graph.prune();
        for (&input, (_, example)) in inputs.iter().zip(examples) {
            if graph.facts[input].container.is_none() {
                graph.facts[input] = Fact::like(example);
            }
        }
        Ok((graph, inputs))
    }

    fn lower_graph(&self, graph: Graph, inputs: &[ValueId], outputs: &[String], dialect: Dialect) -> Result<Lowered> {
        let is_pinned = |&value: &ValueId| self.target.pinned.is_aliased(&graph.names[value]);
        if let Some(value) = graph.walk().into_iter().flat_map(|node| graph[node].inputs.clone()).find(is_pinned) {
            let name = &graph.names[value];
            return Err(Error::unsupported(format!(
                "{name:?} shares its memory with another blob, and a write to one shows in the other, which cannot be converted"
            )));
        }
        let declared = inputs.iter().map(|&input| (input, self.graph.facts[input].clone())).collect();
        guarded(|| lower_graph(graph, inputs, &declared, outputs, dialect))
    }

    /// The model as ONNX nodes. Its inputs are the blobs that `examples` names, weights included, in that order.
    pub fn lower(&self, examples: &[(&str, Tensor)], dialect: Dialect) -> Result<Lowered> {
        let (graph, inputs) = self.graph_for(examples, LargeOperators::Keep)?;
        self.lower_graph(graph, &inputs, &self.output_names(), dialect)
    }

    /// Whether its file declares which sizes of its inputs are free, as an ONNX file does.
    pub fn declares_sizes(&self) -> bool {
        self.format == Format::Onnx
    }

    /// The sizes that the file declares for an input. Inputs that share a symbol share that size.
    pub fn declared_dims(&self, name: &str) -> Option<&[Dim]> {
        let source = self.graph.sources.iter().find(|&&source| self.graph.names[source] == name)?;
        self.graph.facts[*source].dims.as_deref()
    }

    /// The name and the facts of each weight and input, and then of each value in the order of the file's nodes.
    ///
    /// A node whose inputs do not suit it is no error here: its outputs stay unknown.
    pub fn value_facts(&self, examples: &[(&str, Tensor)]) -> Result<Vec<(String, Fact)>> {
        let graph = &self.graph;
        let mut facts = graph.facts.clone();
        let compiled = self.compiled.lock().clone();
        for (source, value) in compiled.plain_weights()? {
            facts[source] = Fact::from(&value);
        }
        for &source in &graph.sources {
            if let Some((_, example)) = examples.iter().find(|(name, _)| *name == graph.names[source]) {
                facts[source] = Fact::like(example);
            }
        }
        let mut values = graph.sources.clone();
        for node in graph.body.nodes.iter().map(|&id| &graph[id]) {
            _ = guarded(|| graph.infer_node(node, &mut facts));
            values.extend(&node.outputs);
        }
        Ok(values.into_iter().map(|value| (graph.names[value].clone(), facts[value].clone())).collect())
    }

    fn output_names(&self) -> Vec<String> {
        self.outputs.iter().map(|output| output.name.clone()).collect()
    }

    /// What each operator outside a branch gives for these inputs, by its ordinary kernel.
    pub fn layers(&self, examples: &[(&str, Tensor)]) -> Result<Vec<Layer>> {
        let (graph, inputs) = self.graph_for(examples, LargeOperators::Decompose)?;
        let layer =
            |(node, value): (NodeId, Tensor)| Layer { operator: graph[node].operator.definition().clone(), value };
        Ok(trace(&graph, &inputs, examples)?.into_iter().map(layer).collect())
    }

    /// [`Self::lower`], with an output for each of the [`Self::layers`].
    pub fn lower_layers(&self, examples: &[(&str, Tensor)], dialect: Dialect) -> Result<Lowered> {
        let (mut graph, inputs) = self.graph_for(examples, LargeOperators::Decompose)?;
        let layers = trace(&graph, &inputs, examples)?;
        graph.body.outputs = layers.into_iter().map(|(node, _)| graph[node].outputs[0]).collect();
        let names = graph.names_of(&graph.body.outputs);
        self.lower_graph(graph, &inputs, &names, dialect)
    }

    /// The weights and the state that a graph reads, as they are now.
    fn weights_of(&self, graph: &Graph) -> Vec<(String, Value)> {
        let counts = graph.count_readers();
        let mut state: HashMap<_, _> = self.remembered.lock().clone();
        let mut weights = Vec::new();
        for &source in graph.sources.iter().filter(|&&source| counts[source] > 0) {
            let name = &graph.names[source];
            if self.inputs.iter().all(|input| input.name != *name) {
                let value = graph.facts[source].to_value().or_else(|| state.remove(&source));
                weights.extend(value.map(|value| (name.clone(), value)));
            }
        }
        weights
    }

    /// The weights and the state, as they are now.
    pub fn weights(&self) -> Result<Vec<(String, Value)>> {
        Ok(self.weights_of(&self.graph_to_convert(&[], LargeOperators::Decompose)?))
    }

    /// The predict net, without the operators that no output needs.
    pub fn predict_net(&self) -> Result<NetDef> {
        let graph = self.graph_to_convert(&[], LargeOperators::Decompose)?;
        let inputs = self.inputs.iter().map(|input| input.name.clone());
        Ok(NetDef {
            name: self.name.clone(),
            op: graph.to_operators(&self.output_names()),
            external_input: inputs.chain(self.weights_of(&graph).into_iter().map(|(name, _)| name)).collect(),
            external_output: self.output_names(),
            ..NetDef::default()
        })
    }

    /// The init net. As Caffe2's exporter does, it fills each input with a zero, so that the predict net can be created.
    pub fn init_net(&self) -> Result<NetDef> {
        let mut net = self.weight_fills()?;
        net.op.extend(self.inputs.iter().map(|input| placeholder(&input.name)));
        Ok(net)
    }

    /// The init net for a copy of this model, in which an input that is not fed has the same value as here, or none.
    pub fn init_net_for_copy(&self) -> Result<NetDef> {
        let mut net = self.weight_fills()?;
        for (&source, value) in self.remembered.lock().iter() {
            let name = &self.graph.names[source];
            if self.inputs.iter().any(|input| input.name == *name) {
                // The placeholder is what marks a filled blob as an input.
                net.op.push(placeholder(name));
                net.op.extend(fill_operators(name, value)?);
            }
        }
        Ok(net)
    }

    fn weight_fills(&self) -> Result<NetDef> {
        let mut op = Vec::new();
        for (name, value) in self.weights()? {
            op.extend(fill_operators(&name, &value)?);
        }
        Ok(NetDef { name: self.name.as_ref().map(|name| format!("{name}_init")), op, ..NetDef::default() })
    }

    /// Fails if the model came from ONNX, and uses what Caffe2 cannot say.
    pub fn require_caffe2(&self) -> Result<()> {
        let graph = self.graph_to_convert(&[], LargeOperators::Decompose)?;
        let kinds: BTreeSet<_> =
            graph.walk().into_iter().filter_map(|node| graph[node].kind().strip_prefix("onnx::")).collect();
        if kinds.is_empty() {
            return Ok(());
        }
        Err(Error::unsupported(format!("Caffe2 has nothing for the model's uses of ONNX's {kinds:?}")))
    }
}

fn placeholder(name: &str) -> OperatorDef {
    OperatorDef::new("ConstantFill", [""; 0], [name]).with("shape", [1])
}

/// The first result of each node outside a branch that depends on the examples.
fn trace(graph: &Graph, inputs: &[ValueId], examples: &[(&str, Tensor)]) -> Result<Vec<(NodeId, Tensor)>> {
    let mut graph = graph.clone();
    inputs.iter().for_each(|&input| graph.facts[input] = Fact::default());
    guarded(|| graph.simplify())?;
    for (&input, (_, example)) in inputs.iter().zip(examples) {
        graph.facts[input] = Fact::constant(example.clone());
    }
    let mut facts = graph.facts.clone();
    guarded(|| graph.infer(&mut facts))?;
    let result = |&node: &NodeId| {
        let fact = &facts[*graph[node].outputs.first()?];
        if fact.quantization.is_some() { None } else { Some((node, fact.value.clone()?)) }
    };
    Ok(graph.body.nodes.iter().filter_map(result).collect())
}
