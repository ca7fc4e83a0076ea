//! Adds the weights and nodes of ONNX graphs to the graph that is being built.

use std::collections::{HashMap, HashSet};

use demitasse_ir::{Block, Graph, Node as GraphNode, NodeId, ValueId};
use demitasse_ops::compose::{Builder, Fragment, op};
use demitasse_proto::NetDef;
use demitasse_proto::onnx::{GraphProto, NodeProto};
use demitasse_runtime::{Error, ErrorKind, Fact, Result, ensure, interrupt, truth};
use demitasse_tensor::{DType, Dim, Dims, Tensor};

use super::flex_attention::is_flex_attention;
use super::node::Node;
use super::{ExternalData, IMPLICIT_ROUNDING, deferred, loops, rules, tensors};

/// The highest rank that is tried for an input whose rank only the run will tell.
const MAX_ASSUMED_RANK: usize = 5;

/// What all the graphs of one model share.
pub(super) struct Importer<'a> {
    pub graph: Graph,
    /// The weights whose values went into arguments, shapes or other weights.
    pub inlined: HashSet<ValueId>,
    /// The names of the weights that the file lists as inputs too, so that a caller may give them other values.
    pub overridable: HashSet<String>,
    pub opset: i64,
    pub external: &'a ExternalData<'a>,
}

/// The values that the nodes of one ONNX graph can name, and the nodes so far.
#[derive(Default)]
pub(super) struct Scope {
    pub values: HashMap<String, ValueId>,
    pub nodes: Vec<NodeId>,
    /// A sub-graph may use names that the main graph has too, so its values get others.
    is_side: bool,
    /// The number of loops around it.
    pub loop_depth: usize,
}

impl Scope {
    /// The scope of a sub-graph.
    pub fn inner(&self) -> Self {
        Self { values: self.values.clone(), nodes: Vec::new(), is_side: true, loop_depth: self.loop_depth }
    }

    fn get(&self, name: &str) -> Result<ValueId> {
        let missing = || Error::new(format!("{name:?} is read, but nothing writes it before"));
        self.values.get(name).copied().ok_or_else(missing)
    }
}

impl Importer<'_> {
    /// Adds a graph's weights and nodes, and returns its outputs.
    pub fn add_graph(&mut self, scope: &mut Scope, graph: GraphProto) -> Result<Vec<ValueId>> {
        for weight in graph.initializer {
            let name = weight.name.clone().unwrap_or_default();
            self.add_weight(scope, name, tensors::read(weight, self.external))?;
        }
        for weight in graph.sparse_initializer {
            let name = weight.values.as_ref().and_then(|values| values.name.clone()).unwrap_or_default();
            self.add_weight(scope, name, tensors::read_sparse(weight, self.external))?;
        }
        for (index, node) in graph.node.into_iter().enumerate() {
            interrupt::current().check()?;
            let kind = node.op_type.as_deref().unwrap_or_default();
            let place =
                format!("ONNX node {index} ({kind}, writes {:?})", node.output.first().map_or("", String::as_str));
            self.add_node(scope, node).map_err(|error| error.within(place))?;
        }
        graph.output.iter().map(|output| scope.get(output.name.as_deref().unwrap_or_default())).collect()
    }

    fn add_weight(&mut self, scope: &mut Scope, name: String, tensor: Result<Tensor>) -> Result<()> {
        let tensor = tensor.map_err(|error| error.within(format!("the weight {name:?}")))?;
        let value = self.graph.add_source(&self.blob_name(scope, &name), Fact::constant(tensor));
        scope.values.insert(name, value);
        Ok(())
    }

    fn blob_name(&self, scope: &Scope, name: &str) -> String {
        if scope.is_side || name.is_empty() || scope.values.contains_key(name) {
            return self.graph.fresh_name(if name.is_empty() { "unused" } else { name });
        }
        name.into()
    }

    fn add_node(&mut self, scope: &mut Scope, proto: NodeProto) -> Result<()> {
        let names = proto.output.clone();
        let given = |name: &String| if name.is_empty() { Ok(None) } else { scope.get(name).map(Some) };
        let inputs = proto.input.iter().map(given).collect::<Result<Vec<_>>>()?;
        let mut targets = Vec::new();
        for name in &names {
            targets.push(self.graph.add_value(&self.blob_name(scope, name), Fact::default()));
        }
        let kind = proto.op_type.as_deref().unwrap_or_default();
        let outputs = if kind == "If" {
            self.add_branch(scope, proto, &inputs, &targets)?.into_iter().map(Some).collect()
        } else if loops::KINDS.contains(&kind) {
            self.add_looping_node(scope, proto, &inputs)?.into_iter().map(Some).collect()
        } else if is_flex_attention(proto.domain.as_deref().unwrap_or_default(), kind) {
            vec![Some(self.add_flex_attention(scope, proto, &inputs)?)]
        } else {
            self.add_by_rule(scope, proto, &inputs, &targets)?
        };
        for (position, name) in names.into_iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let lacking = || Error::unsupported(format!("its output {name:?} cannot be imported"));
            let output = outputs.get(position).copied().flatten().ok_or_else(lacking)?;
            let value = self.deliver(scope, output, targets[position])?;
            scope.values.insert(name, value);
        }
        Ok(())
    }

    fn add_by_rule(
        &mut self,
        scope: &mut Scope,
        proto: NodeProto,
        inputs: &[Option<ValueId>],
        targets: &[ValueId],
    ) -> Result<Vec<Option<ValueId>>> {
        let [domain, kind] = [&proto.domain, &proto.op_type].map(|name| name.as_deref().unwrap_or_default());
        let computes = rules::computes(domain, kind);
        let mut fragment = self.translate_keeping_overrides(proto, inputs)?;
        let inputs: Vec<_> = inputs.iter().copied().flatten().collect();
        self.inlined.extend(fragment.inlined_inputs.iter().map(|&input| inputs[input]));
        if computes {
            mark_implicit_roundings(&mut fragment);
        }
        let spliced = self.graph.splice(fragment, &inputs, targets, None)?;
        scope.nodes.extend(spliced.nodes);
        Ok(spliced.outputs)
    }

    fn is_weight(&self, value: ValueId) -> bool {
        self.graph.facts[value].value.is_some() && self.graph.writer(value).is_none()
    }

    /// Makes the blob of `target` hold `value`, and returns what it holds. A weight gets a second name, and is not copied.
    fn deliver(&mut self, scope: &mut Scope, value: ValueId, target: ValueId) -> Result<ValueId> {
        if value != target && !self.is_weight(value) {
            self.copy(scope, value, target)?;
            return Ok(target);
        }
        self.graph.bind(&self.graph.names[target].clone(), value);
        Ok(value)
    }

    pub fn copy(&mut self, scope: &mut Scope, value: ValueId, target: ValueId) -> Result<()> {
        let operator = self.graph.operator_between(op("Copy"), &[value], &[target])?;
        self.graph.facts[target] = self.graph.facts[value].clone();
        scope.nodes.push(self.graph.add_node(GraphNode::new(operator.into(), vec![value], vec![target])));
        Ok(())
    }

    /// The operators that compute a node's outputs from those of its inputs that are given.
    ///
    /// An input whose rank is not known is taken to have `assumed_rank`, if that is given.
    fn translate(&self, proto: NodeProto, inputs: &[Option<ValueId>], assumed_rank: Option<usize>) -> Result<Fragment> {
        let builder = Builder::new(proto.output.first().map_or("", String::as_str));
        let input = |value: ValueId| {
            let name = &self.graph.names[value];
            let mut fact = self.graph.facts[value].clone();
            fact.dims = fact.dims.or(assumed_rank.map(|rank| Dims::from_elem(Dim::UNKNOWN, rank)));
            match fact.value {
                Some(tensor) if self.is_weight(value) => builder.weight(name, tensor),
                _ => builder.input(name, fact),
            }
        };
        let inputs = inputs.iter().map(|value| value.map(input)).collect();
        let outputs = rules::apply(Node::new(&builder, self.opset, self.external, inputs, proto))?;
        builder.finish(outputs)
    }

    fn is_overridable(&self, value: ValueId) -> bool {
        self.is_weight(value) && self.overridable.contains(&self.graph.names[value])
    }

    /// [`Self::translate_or_defer`], without building in the value of a weight that a caller may replace.
    ///
    /// The compiler still folds such a weight, each time that it gets a new value.
    fn translate_keeping_overrides(&mut self, proto: NodeProto, inputs: &[Option<ValueId>]) -> Result<Fragment> {
        let given: Vec<_> = inputs.iter().copied().flatten().collect();
        if !given.iter().any(|&input| self.is_overridable(input)) {
            return self.translate_or_defer(proto, inputs);
        }
        let fragment = self.translate_or_defer(proto.clone(), inputs)?;
        let inlined = fragment.inlined_inputs.iter().map(|&position| given[position]);
        let hidden: HashSet<_> = inlined.filter(|&input| self.is_overridable(input)).collect();
        if hidden.is_empty() {
            return Ok(fragment);
        }
        let values: Vec<_> = hidden.into_iter().map(|input| (input, self.graph.facts[input].value.take())).collect();
        let general = self.translate_or_defer(proto, inputs);
        for (input, value) in values {
            self.graph.facts[input].value = value;
        }
        // A rule that cannot do without the value keeps it, and feeding that weight is then refused.
        Ok(general.unwrap_or(fragment))
    }

    /// [`Self::translate`], or one deferred operator if the node's rule needs a rank or a size that is not known.
    fn translate_or_defer(&self, proto: NodeProto, inputs: &[Option<ValueId>]) -> Result<Fragment> {
        let is_undetermined = |error: &Error| error.kind() == ErrorKind::Undetermined;
        if inputs.iter().flatten().all(|&input| self.graph.facts[input].bytes().is_some()) {
            return self.translate(proto, inputs, None);
        }
        match self.translate(proto.clone(), inputs, None) {
            Err(error) if is_undetermined(&error) => {}
            result => return result,
        }
        let types = match self.types_by_trial(&proto, inputs) {
            // The rules that need a size all give results of their first input's type.
            Err(error) if is_undetermined(&error) => {
                vec![
                    Some(inputs.iter().flatten().next().and_then(|&input| self.graph.facts[input].dtype));
                    proto.output.len().max(1)
                ]
            }
            types => types?,
        };
        let builder = Builder::new("deferred");
        let input = |&value: &ValueId| builder.input(&self.graph.names[value], self.graph.facts[value].clone());
        let operands: Vec<_> = inputs.iter().flatten().map(input).collect();
        let outputs = builder.emit_all(deferred::operator(&proto, self.opset), &operands, types.len());
        let mut fragment = builder.finish(outputs.into_iter().map(Some))?;
        for (output, dtype) in fragment.outputs.iter_mut().zip(types) {
            match (*output, dtype) {
                (Some(value), Some(dtype)) => fragment.values[value].1.dtype = dtype,
                _ => *output = None,
            }
        }
        Ok(fragment)
    }

    /// For each output that a node's rule computes, its type if that is known.
    ///
    /// Some rank must fit the inputs that have none, or the node is wrong. The types are the same for all that do.
    fn types_by_trial(&self, proto: &NodeProto, inputs: &[Option<ValueId>]) -> Result<Vec<Option<Option<DType>>>> {
        let trial = |rank: usize| self.translate(proto.clone(), inputs, Some(rank));
        let fragment = (0..MAX_ASSUMED_RANK).find_map(|rank| trial(rank).ok());
        let fragment = fragment.map_or_else(|| trial(MAX_ASSUMED_RANK), Ok)?;
        Ok(fragment.outputs.iter().map(|output| output.map(|value| fragment.values[value].1.dtype)).collect())
    }

    fn add_branch(
        &mut self,
        scope: &mut Scope,
        proto: NodeProto,
        inputs: &[Option<ValueId>],
        targets: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let condition = inputs.first().copied().flatten().ok_or_else(|| Error::new("its input 0 is missing"))?;
        let mut graphs: HashMap<_, _> = proto.attribute.into_iter().filter_map(|each| each.name.zip(each.g)).collect();
        let mut take = |name: &str| graphs.remove(name).ok_or_else(|| Error::new(format!("it has no {name}")));
        let then = take("then_branch")?;
        let otherwise = take("else_branch")?;
        let counts = [then.output.len(), otherwise.output.len()];
        ensure!(counts[0] == counts[1], "its branches differ in their number of outputs");

        // What the declared shapes decide is decided now, since the other side may well fail for them.
        if let Some(decision) = &self.graph.facts[condition].value
            && !self.is_overridable(condition)
        {
            let taken = if truth(decision, "of an If")? { then } else { otherwise };
            self.inlined.insert(condition);
            let side = self.add_side(scope, taken)?;
            scope.nodes.extend(side.nodes);
            return Ok(side.outputs);
        }
        let mut sides = [self.add_side(scope, then)?, self.add_side(scope, otherwise)?];
        let outputs = targets[..targets.len().min(counts[0])].to_vec();
        sides.iter_mut().for_each(|side| side.outputs.truncate(outputs.len()));
        for (position, &output) in outputs.iter().enumerate() {
            let [a, b] = sides.each_ref().map(|side| &self.graph.facts[side.outputs[position]]);
            self.graph.facts[output] = a.either(b);
        }
        let definition = op("If").with("then_net", NetDef::default());
        let operator = self.graph.operator_between(definition, &[condition], &outputs)?;
        scope.nodes.push(self.graph.add_node(GraphNode::branch(operator.into(), condition, sides, outputs.clone())));
        Ok(outputs)
    }

    fn add_side(&mut self, outer: &Scope, graph: GraphProto) -> Result<Block> {
        let mut scope = outer.inner();
        let outputs = self.add_graph(&mut scope, graph)?;
        Ok(Block { nodes: scope.nodes, outputs })
    }
}

/// Marks the casts that round a computing node's float32 results to 16 bits. The file has no `Cast` there.
fn mark_implicit_roundings(fragment: &mut Fragment) {
    let Fragment { values, parts, outputs, .. } = fragment;
    for part in parts.iter_mut().filter(|part| matches!(part.definition.kind(), "Cast" | "onnx::Cast")) {
        let [from, to] = [part.inputs[0], part.outputs[0]].map(|value| values[value].1.dtype);
        if from == Some(DType::F32)
            && to.is_some_and(DType::is_narrow_float)
            && outputs.contains(&Some(part.outputs[0]))
        {
            part.definition.engine = Some(IMPLICIT_ROUNDING.into());
        }
    }
}
