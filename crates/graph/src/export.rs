//! ONNX export: finds which input sizes can stay free, and joins the operators' ONNX forms.

use std::sync::Arc;

use demitasse_runtime::onnx::{Attribute, Graph, Origin, WireId};
use demitasse_runtime::{Error, ErrorKind, Fact, Result};
use demitasse_tensor::{Dim, Dims};

use crate::{Dataflow, Guard, Lowered, Node, Terminal, ValueId};

/// Axes that take one symbol, each as an input and its axis.
type FreeAxes = Vec<(ValueId, usize)>;

/// The ONNX nodes that compute `outputs` from `inputs`.
///
/// `facts` holds the constants, and the shape of an example for each input. The batch size and the sizes of images
/// stay free, unless the net fails at other sizes or an operator's form needs them as numbers.
pub fn lower_net(flow: &Dataflow, facts: &[Fact], inputs: &[ValueId], outputs: &[ValueId]) -> Result<Lowered> {
    let export = Export { flow, given: facts, inputs, outputs };
    let example = export.facts_with(&[], |_, size| size)?;
    let mut free = export.candidates();
    let doubled = |_, size| size * Dim::from(2);
    // The batch keeps the first symbol even if it is fixed.
    free.iter_mut().filter(|axes| export.facts_with(&[axes.to_vec()], doubled).is_err()).for_each(Vec::clear);
    let batchless = [&[Vec::new()], &free[1..]].concat();
    for free in [&free[..], &batchless, &free[..1]] {
        match export
            .facts_with(free, |group, _| Dim::symbol(group as u16))
            .and_then(|facts| export.lower(facts, &example))
        {
            Err(error) if error.kind() != ErrorKind::Interrupted => {}
            result => return result,
        }
    }
    export.lower(example.clone(), &example)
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

    fn lower(&self, mut facts: Vec<Fact>, example: &[Fact]) -> Result<Lowered> {
        // Types and ranks do not change with sizes, so the example supplies those that the symbols hid.
        for (fact, example) in facts.iter_mut().zip(example) {
            fact.dtype = fact.dtype.or(example.dtype);
            fact.quantization = fact.quantization.or(example.quantization);
            fact.dims = fact.dims.take().or_else(|| Some(Dims::from_elem(Dim::UNKNOWN, example.dims.as_ref()?.len())));
        }
        let (mut graph, names) = (Graph::default(), &self.flow.names);
        let mut wires: Vec<_> =
            facts.iter().map(|fact| fact.value.clone().map(|value| graph.wire(Origin::Constant(value)))).collect();
        self.inputs.iter().for_each(|&input| wires[input] = Some(graph.wire(Origin::Input)));
        let (nodes, mut lowering) = (
            self.flow.needed(self.outputs, &facts, false),
            Lowering { names, facts: &facts, graph, wires, failures: Vec::new() },
        );
        lowering.sequence(&nodes, 0)?;
        lowering.report()?;

        // ONNX wants a rank for each output, even where the branches of an If disagree. It gets the larger.
        let mut declared = facts.clone();
        for node in nodes.iter().filter(|node| node.is_merge) {
            let rank = node.inputs[1..].iter().filter_map(|&side| Some(declared[side].dims.as_ref()?.len())).max();
            let fact = &mut declared[node.outputs[0]];
            fact.dims = fact.dims.take().or(rank.map(|rank| Dims::from_elem(Dim::UNKNOWN, rank)));
        }
        let terminals = |values: &[ValueId]| -> Result<Vec<Terminal>> {
            let terminal = |&value: &ValueId| {
                Ok(Terminal { name: names[value].clone(), wire: lowering.wire(value)?, fact: declared[value].clone() })
            };
            values.iter().map(terminal).collect()
        };
        let (inputs, outputs) = (terminals(self.inputs)?, terminals(self.outputs)?);
        let mut blobs = vec![None; lowering.graph.wires.len()];
        // A constant that the net makes from nothing is no weight, and stays unnamed so that it is not trained.
        let mut is_named: Vec<_> = facts.iter().map(|fact| fact.value.is_none()).collect();
        self.flow.sources.iter().for_each(|&source| is_named[source] = true);
        for node in &self.flow.nodes {
            let follows_weights = node.inputs.iter().any(|&input| is_named[input] && facts[input].value.is_some());
            node.outputs.iter().for_each(|&output| is_named[output] |= follows_weights);
        }
        for value in (0..names.len()).filter(|&value| is_named[value]) {
            lowering.wires[value].inspect(|&wire| _ = blobs[wire].get_or_insert_with(|| names[value].clone()));
        }
        Ok(Lowered::new(lowering.graph, blobs, inputs, outputs))
    }
}

struct Lowering<'a> {
    names: &'a [String],
    facts: &'a [Fact],
    graph: Graph,
    wires: Vec<Option<WireId>>,
    /// For each type of operator that could not be lowered, the first error and the number of them.
    failures: Vec<(String, Error, usize)>,
}

impl Lowering<'_> {
    fn wire(&self, value: ValueId) -> Result<WireId> {
        self.wires[value].ok_or_else(|| Error::unsupported(format!("{:?} has no value in ONNX", self.names[value])))
    }

    /// The guard at this depth among those that are not decided.
    fn guard(&self, node: &Node, depth: usize) -> Option<Guard> {
        node.guards.iter().copied().filter(|&(condition, _)| self.facts[condition].value.is_none()).nth(depth)
    }

    /// Lowers nodes that lie within `depth` branches.
    fn sequence(&mut self, mut nodes: &[&Node], depth: usize) -> Result<()> {
        loop {
            let (inner, rest) =
                nodes.split_at(nodes.iter().take_while(|node| self.guard(node, depth).is_some()).count());
            let Some(&node) = rest.first() else { return Ok(()) };
            let mut count = 1;
            if !node.is_merge {
                self.operator(node).or_else(|error| self.pass_over(node, error))?;
            } else if let Some(value) = node.merged(self.facts)? {
                self.wires[node.outputs[0]] = self.wires[value];
            } else {
                count = rest.iter().take_while(|other| Arc::ptr_eq(&other.operator, &node.operator)).count();
                self.branches(inner, &rest[..count], depth).map_err(|error| node.operator.blame(error))?;
            }
            nodes = &rest[count..];
        }
    }

    /// Notes a failure and goes on, so that all can be listed at once.
    fn pass_over(&mut self, node: &Node, error: Error) -> Result<()> {
        let kind = node.operator.definition().kind();
        match self.failures.iter_mut().find(|(known, ..)| known == kind) {
            _ if error.kind() == ErrorKind::Interrupted => return Err(error),
            Some((.., count)) => *count += 1,
            None => self.failures.push((kind.into(), error, 1)),
        }
        node.outputs.iter().for_each(|&output| self.wires[output] = Some(self.graph.wire(Origin::Input)));
        Ok(())
    }

    fn report(&mut self) -> Result<()> {
        let total: usize = self.failures.iter().map(|failure| failure.2).sum();
        let lines = self.failures.iter().map(|(kind, error, count)| format!("\n{count} × {kind}, such as {error}"));
        match total {
            0 => Ok(()),
            1 => Err(self.failures.remove(0).1),
            _ => {
                Err(Error::unsupported(format!("{total} operators cannot be converted:{}", lines.collect::<String>())))
            }
        }
    }

    fn operator(&mut self, node: &Node) -> Result<()> {
        let inputs = node.inputs.iter().map(|&input| self.wire(input)).collect::<Result<Vec<_>>>();
        let inputs = inputs.map_err(|error| node.operator.blame(error))?;
        let output_facts: Vec<_> = node.outputs.iter().map(|&output| &self.facts[output]).collect();
        let results = node.operator.lower(&mut self.graph, &inputs, &node.input_facts(self.facts), &output_facts)?;
        node.outputs
            .iter()
            .zip(results)
            .for_each(|(&output, result)| self.wires[output] = self.wires[output].or(result));
        Ok(())
    }

    /// Adds an `If` with the nodes of both its branches, whose outputs are the merges'.
    fn branches(&mut self, inner: &[&Node], merges: &[&Node], depth: usize) -> Result<()> {
        let mut attributes = Vec::new();
        for (name, holds, side) in [("then_branch", true, 1), ("else_branch", false, 2)] {
            let own: Vec<_> = inner
                .iter()
                .copied()
                .filter(|node| self.guard(node, depth).is_some_and(|guard| guard.1 == holds))
                .collect();
            let (first, mut outputs) = (self.graph.nodes.len(), Vec::new());
            self.sequence(&own, depth + 1)?;
            for merge in merges {
                outputs.extend(self.graph.add("Identity", vec![Some(self.wire(merge.inputs[side])?)], 1));
            }
            attributes.push((name, Attribute::Branch(self.graph.nodes.split_off(first), outputs)));
        }
        let outputs = self.graph.add("If", vec![Some(self.wire(merges[0].inputs[0])?)], merges.len());
        merges.iter().zip(outputs).for_each(|(merge, output)| self.wires[merge.outputs[0]] = Some(output));
        self.graph.nodes.last_mut().into_iter().for_each(|node| node.attributes = std::mem::take(&mut attributes));
        Ok(())
    }
}
