//! Joins the ONNX forms of a graph's nodes.

use demitasse_ir::{Block, Graph, Node, ValueId};
use demitasse_ops::roles::Roles;
use demitasse_runtime::onnx::{self, Attribute, Origin, WireId};
use demitasse_runtime::{Error, ErrorKind, Fact, Result};
use demitasse_tensor::{Dim, Dims};

use super::{Lowered, Terminal};

/// The ONNX nodes of a graph whose facts are complete. Its outputs get the names `outputs`.
pub(super) fn join(graph: &Graph, inputs: &[ValueId], outputs: &[String], opset: i64) -> Result<Lowered> {
    let mut target = onnx::Graph { opset: Some(opset), ..onnx::Graph::default() };
    let constant = |fact: &Fact| Some(target.wire(Origin::Constant(fact.value.clone()?)));
    let mut wires: Vec<_> = graph.facts.iter().map(constant).collect();
    inputs.iter().for_each(|&input| wires[input] = Some(target.wire(Origin::Input)));
    let mut joiner = Joiner { graph, target, wires, failures: Vec::new() };
    joiner.block(&graph.body)?;
    joiner.report_failures()?;

    let facts = facts_with_ranks(graph);
    let terminals = |values: &[ValueId], names: &[String]| -> Result<Vec<Terminal>> {
        let terminal = |(&value, name): (&ValueId, &String)| {
            Ok(Terminal { name: name.clone(), wire: joiner.wire(value)?, fact: facts[value].clone() })
        };
        values.iter().zip(names).map(terminal).collect()
    };
    let inputs = terminals(inputs, &graph.names_of(inputs))?;
    let outputs = terminals(&graph.body.outputs, outputs)?;
    let mut blobs = vec![None; joiner.target.wires.len()];
    for (value, wire) in joiner.wires.iter().enumerate() {
        if let Some(wire) = *wire
            && is_named(graph, value)
        {
            blobs[wire].get_or_insert_with(|| graph.names[value].clone());
        }
    }
    Ok(Lowered::new(joiner.target, blobs, inputs, outputs))
}

/// ONNX wants a type and a rank for each output, even where the sides of a branch disagree. It gets the larger rank.
fn facts_with_ranks(graph: &Graph) -> Vec<Fact> {
    let mut facts = graph.facts.clone();
    for node in graph.walk().into_iter().map(|id| &graph[id]) {
        if node.operator.is_identity() && facts[node.outputs[0]].dims.is_none() {
            facts[node.outputs[0]] = facts[node.inputs[0]].clone();
        }
        if !node.is_branch() {
            continue;
        }
        for (position, &output) in node.outputs.iter().enumerate() {
            let dtype = node.blocks.iter().find_map(|side| facts[side.outputs[position]].dtype);
            facts[output].dtype = facts[output].dtype.or(dtype);
            let ranks = node.blocks.iter().filter_map(|side| Some(facts[side.outputs[position]].dims.as_ref()?.len()));
            if let (None, Some(rank)) = (&facts[output].dims, ranks.max()) {
                facts[output].dims = Some(Dims::from_elem(Dim::UNKNOWN, rank));
            }
        }
    }
    facts
}

/// A constant that the net makes from nothing is no weight, and stays unnamed so that it is not trained.
fn is_named(graph: &Graph, value: ValueId) -> bool {
    if graph.facts[value].value.is_none() {
        return true;
    }
    let mut seen = std::collections::HashSet::new();
    let mut pending = vec![value];
    while let Some(constant) = pending.pop() {
        let Some(writer) = graph.writer(constant) else { return true };
        pending.extend(writer.inputs.iter().filter(|&&input| graph.facts[input].value.is_some() && seen.insert(input)));
    }
    false
}

/// The first error for one type of operator, and how many of that type failed.
struct Failure {
    kind: String,
    error: Error,
    count: usize,
}

struct Joiner<'a> {
    graph: &'a Graph,
    target: onnx::Graph,
    wires: Vec<Option<WireId>>,
    failures: Vec<Failure>,
}

impl Joiner<'_> {
    fn wire(&self, value: ValueId) -> Result<WireId> {
        let missing = || Error::unsupported(format!("{:?} has no value in ONNX", self.graph.names[value]));
        self.wires[value].ok_or_else(missing)
    }

    fn block(&mut self, block: &Block) -> Result<()> {
        for node in block.nodes.iter().map(|&id| &self.graph[id]) {
            if node.has_blocks() {
                self.node_with_blocks(node).map_err(|error| node.operator.blame(error))?;
            } else if let Err(error) = self.operator(node) {
                self.note_failure(node, error)?;
            }
        }
        Ok(())
    }

    fn operator(&mut self, node: &Node) -> Result<()> {
        // The nets in an operator's arguments may use more blobs, which are no part of its form.
        let definition = node.operator.definition();
        let input_count = definition.input.len();
        let output_count = definition.output.len();
        let inputs = node.inputs[..input_count].iter().map(|&input| self.wire(input)).collect::<Result<Vec<_>>>();
        let inputs = inputs.map_err(|error| node.operator.blame(error))?;
        let input_facts = &node.input_facts(&self.graph.facts)[..input_count];
        let output_facts = &node.output_facts(&self.graph.facts)[..output_count];
        let results = node.operator.lower(&mut self.target, &inputs, input_facts, output_facts)?;
        for (&output, result) in node.outputs.iter().zip(results) {
            self.wires[output] = self.wires[output].or(result);
        }
        Ok(())
    }

    /// The nodes and the outputs of a sub-graph.
    fn sub_graph(&mut self, block: &Block) -> Result<(Vec<onnx::Node>, Vec<WireId>)> {
        let first = self.target.nodes.len();
        self.block(block)?;
        let mut outputs = Vec::new();
        for &output in &block.outputs {
            outputs.extend(self.target.add("Identity", vec![Some(self.wire(output)?)], 1));
        }
        Ok((self.target.nodes.split_off(first), outputs))
    }

    /// Adds an `If` or a `Loop`.
    fn node_with_blocks(&mut self, node: &Node) -> Result<()> {
        let mut attributes = Vec::new();
        if node.is_branch() {
            for (name, side) in ["then_branch", "else_branch"].into_iter().zip(&node.blocks) {
                let (nodes, outputs) = self.sub_graph(side)?;
                attributes.push((name, Attribute::Branch(nodes, outputs)));
            }
        } else {
            let inputs: Vec<_> = node.parameters.iter().map(|_| self.target.wire(Origin::Input)).collect();
            node.parameters.iter().zip(&inputs).for_each(|(&parameter, &wire)| self.wires[parameter] = Some(wire));
            let (nodes, outputs) = self.sub_graph(&node.blocks[0])?;
            attributes.push(("body", Attribute::Body(nodes, outputs, inputs)));
        }
        let inputs = node.inputs.iter().map(|&input| self.wire(input).map(Some)).collect::<Result<_>>()?;
        let results = self.target.add(if node.is_branch() { "If" } else { "Loop" }, inputs, node.outputs.len());
        for (&output, result) in node.outputs.iter().zip(results) {
            self.wires[output] = Some(result);
        }
        if let Some(added) = self.target.nodes.last_mut() {
            added.attributes = attributes;
        }
        Ok(())
    }

    /// Notes a failure and goes on, so that all can be listed at once.
    fn note_failure(&mut self, node: &Node, error: Error) -> Result<()> {
        if error.kind() == ErrorKind::Interrupted {
            return Err(error);
        }
        match self.failures.iter_mut().find(|failure| failure.kind == node.kind()) {
            Some(failure) => failure.count += 1,
            None => self.failures.push(Failure { kind: node.kind().into(), error, count: 1 }),
        }
        node.outputs.iter().for_each(|&output| self.wires[output] = Some(self.target.wire(Origin::Input)));
        Ok(())
    }

    fn report_failures(&mut self) -> Result<()> {
        let line = |Failure { kind, error, count }: &Failure| format!("\n{count} × {kind}, such as {error}");
        match self.failures.iter().map(|failure| failure.count).sum::<usize>() {
            0 => Ok(()),
            1 => Err(self.failures.remove(0).error),
            total => {
                let lines: String = self.failures.iter().map(line).collect();
                Err(Error::unsupported(format!("{total} operators cannot be converted:{lines}")))
            }
        }
    }
}
