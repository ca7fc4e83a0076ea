//! Reads a net into a graph: each write to a blob becomes a new value.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use demitasse_ops::registry;
use demitasse_ops::roles::{Roles, WorkspaceRoles};
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Fact, Operator, Result};

use super::blob_use::InnerBlobs;
use super::{Pinned, SIDES};
use crate::{BlobNames, Block, Graph, Node, NodeId, ValueId};

/// What is known of the workspace that a net would run in.
#[derive(Default)]
pub struct Surroundings {
    /// The blobs that exist or will be fed before it runs. A loop or a step net can read them without listing them.
    pub blobs: HashSet<String>,
    /// The blobs that must stay in that workspace.
    pub pinned: Pinned,
}

impl Graph {
    /// Parses every operator. An error names all the types that the registry lacks. The graph has no outputs yet.
    pub fn from_operators(operators: Vec<OperatorDef>, surroundings: &Surroundings) -> Result<Self> {
        let kinds = operators.iter().map(OperatorDef::kind);
        let unknown: BTreeSet<_> = kinds.filter(|kind| registry().find(kind).is_none()).collect();
        if unknown.len() > 1 {
            let message = format!("the net uses operators that Demitasse does not have: {unknown:?}");
            return Err(Error::unsupported(message));
        }
        let mut reader = Reader { graph: Self::default(), surroundings, overwritten: Vec::new() };
        let nodes = reader.nodes(operators)?;
        let mut graph = reader.graph;
        graph.body.nodes = nodes;
        // An operator that works on blobs may look at whatever an impure one changes, such as a counter.
        if graph.nodes.iter().any(|node| !node.is_branch() && node.operator.declaration().needs_workspace()) {
            for node in graph.nodes.iter_mut().filter(|node| !node.is_branch() && !node.operator.is_identity()) {
                let declaration = node.operator.declaration();
                node.has_effects |= !declaration.is_pure || declaration.writes_file(node.operator.definition());
            }
        }
        Ok(graph)
    }
}

struct Reader<'a> {
    graph: Graph,
    surroundings: &'a Surroundings,
    /// Each value that was written, with the one that its blob held before.
    overwritten: Vec<(ValueId, Option<ValueId>)>,
}

impl Reader<'_> {
    fn nodes(&mut self, definitions: Vec<OperatorDef>) -> Result<Vec<NodeId>> {
        let mut nodes = Vec::new();
        for (index, definition) in definitions.into_iter().enumerate() {
            let operator = Arc::new(Operator::new(registry(), definition, Some(index))?);
            let declaration = operator.declaration();
            let names_pinned_blob = self.surroundings.pinned.is_named_by(operator.definition());
            let node = if declaration.branches() && !names_pinned_blob {
                self.branch(&operator).map_err(|error| operator.blame(error))?
            } else if names_pinned_blob || (declaration.needs_workspace() && !operator.is_identity()) {
                self.workspace_node(operator)
            } else {
                let inputs = self.read_all(&operator.definition().input);
                let outputs = self.write_all(&operator.definition().output);
                Node::new(operator, inputs, outputs)
            };
            nodes.push(self.graph.add_node(node));
        }
        Ok(nodes)
    }

    fn read_all(&mut self, names: &[String]) -> Vec<ValueId> {
        names.iter().map(|name| self.graph.read_blob(name)).collect()
    }

    fn write_all(&mut self, names: &[String]) -> Vec<ValueId> {
        names.iter().map(|name| self.write(name)).collect()
    }

    fn write(&mut self, name: &str) -> ValueId {
        let previous = self.graph.blob(name);
        let value = self.graph.add_value(name, Fact::default());
        self.overwritten.push((value, previous));
        value
    }

    /// A branch has an output for each blob that either side writes.
    fn branch(&mut self, operator: &Arc<Operator>) -> Result<Node> {
        let definition = operator.definition();
        let condition = self.graph.read_blob(&definition.input[0]);
        let mut sides = [Block::default(), Block::default()];
        let mut written = BTreeMap::<String, [Option<ValueId>; 2]>::new();
        for (side, argument) in SIDES.into_iter().enumerate() {
            let net = definition.argument(argument).and_then(|argument| argument.n.as_ref());
            let first_write = self.overwritten.len();
            sides[side].nodes = self.nodes(net.map(|net| net.op.clone()).unwrap_or_default())?;
            // The side's writes are undone, so that the other side starts from the same blobs.
            for (value, previous) in self.overwritten.drain(first_write..).rev() {
                let name = self.graph.names[value].clone();
                written.entry(name.clone()).or_default()[side].get_or_insert(value);
                match previous {
                    Some(previous) => self.graph.blobs.insert(name, previous),
                    None => self.graph.blobs.remove(&name),
                };
            }
        }
        let mut outputs = Vec::new();
        for (name, values) in written {
            for (side, value) in sides.iter_mut().zip(values) {
                side.outputs.push(value.unwrap_or_else(|| self.graph.read_blob(&name)));
            }
            outputs.push(self.write(&name));
        }
        Ok(Node::branch(operator.clone(), condition, sides, outputs))
    }

    /// A node that reads and writes every blob that its operator might.
    fn workspace_node(&mut self, operator: Arc<Operator>) -> Node {
        let definition = operator.definition();
        let declaration = operator.declaration();
        let inner = InnerBlobs::of(definition);
        let exists = |name: &str| self.graph.blob(name).is_some() || self.surroundings.blobs.contains(name);
        let mut reads: BTreeSet<_> = inner.reads.iter().copied().filter(|name| exists(name)).collect();
        // A net with a workspace of its own shares only the blobs that it reads first.
        let mut writes = if declaration.has_inline_nets { inner.writes } else { &inner.writes & &reads };
        // Code can write to its inputs.
        if declaration.needs_trust {
            let is_computed = |name: &&str| self.graph.blob(name).and_then(|value| self.graph.writer(value)).is_some();
            writes.extend(definition.input.iter().map(String::as_str).filter(is_computed));
        }
        // A blob that it may leave unwritten keeps its earlier value.
        if declaration.needs_workspace() {
            let written = writes.iter().copied().chain(definition.output.iter().map(String::as_str));
            reads.extend(written.filter(|name| self.graph.blob(name).is_some()));
        }

        let listed_and = |listed: &[String], mut others: BTreeSet<&str>| -> Vec<String> {
            listed.iter().for_each(|name| _ = others.remove(name.as_str()));
            listed.iter().cloned().chain(others.into_iter().map(Into::into)).collect()
        };
        let names =
            BlobNames { inputs: listed_and(&definition.input, reads), outputs: listed_and(&definition.output, writes) };
        let inputs = self.read_all(&names.inputs);
        let outputs = self.write_all(&names.outputs);
        Node { blob_names: Some(names), has_effects: true, ..Node::new(operator, inputs, outputs) }
    }
}
