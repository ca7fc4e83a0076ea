//! The graph's values, nodes and blocks.

use std::collections::{HashMap, HashSet};
use std::ops::Index;
use std::sync::Arc;

use demitasse_runtime::{Fact, Operator};

/// Numbers a value of a [`Graph`]. Sub-graphs share the numbers of the graph around them.
pub type ValueId = usize;

/// Numbers a node of a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(usize);

/// Nodes in the order that they run, and the values that they give: a graph, a side of a branch or a loop's body.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub struct Block {
    pub nodes: Vec<NodeId>,
    pub outputs: Vec<ValueId>,
}

/// The blob that holds each input and each output of a node that runs in a workspace.
///
/// The blobs that the operator lists come first, and then those that only the nets in its arguments name.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct BlobNames {
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
}

/// An operator with the values that it reads and writes.
#[derive(Clone)]
pub struct Node {
    /// The operator, with its arguments parsed.
    pub operator: Arc<Operator>,
    /// For a branch, only the condition. Its sides may read any earlier value.
    pub inputs: Vec<ValueId>,
    /// For a branch, the outputs of the side that ran.
    pub outputs: Vec<ValueId>,
    /// For a branch, the side for a true condition and the side for a false one. For a loop, its body.
    pub blocks: Vec<Block>,
    /// For a loop, the values that it gives to each pass of its body.
    pub parameters: Vec<ValueId>,
    /// Set if the node runs in a workspace. No rule changes such a node.
    pub blob_names: Option<BlobNames>,
    /// Whether it runs even if nothing reads its outputs.
    pub has_effects: bool,
}

impl Node {
    /// A node that computes its outputs from its inputs. One without outputs is there for its effects.
    pub fn new(operator: Arc<Operator>, inputs: Vec<ValueId>, outputs: Vec<ValueId>) -> Self {
        let has_effects = outputs.is_empty();
        Self { operator, inputs, outputs, blocks: Vec::new(), parameters: Vec::new(), blob_names: None, has_effects }
    }

    /// A branch on `condition`.
    pub fn branch(operator: Arc<Operator>, condition: ValueId, sides: [Block; 2], outputs: Vec<ValueId>) -> Self {
        Self { blocks: sides.into(), has_effects: false, ..Self::new(operator, vec![condition], outputs) }
    }

    /// A [loop](crate::Loop).
    pub fn looping(
        operator: Arc<Operator>,
        inputs: Vec<ValueId>,
        parameters: Vec<ValueId>,
        body: Block,
        outputs: Vec<ValueId>,
    ) -> Self {
        Self { blocks: vec![body], parameters, has_effects: false, ..Self::new(operator, inputs, outputs) }
    }

    /// Whether it is a branch.
    pub fn is_branch(&self) -> bool {
        self.blocks.len() == 2
    }

    /// Whether it is a branch or a loop.
    pub fn has_blocks(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// The operator's type.
    pub fn kind(&self) -> &str {
        self.operator.definition().kind()
    }

    /// The facts of its inputs, out of those of all values.
    pub fn input_facts<'a>(&self, facts: &'a [Fact]) -> Vec<&'a Fact> {
        self.inputs.iter().map(|&input| &facts[input]).collect()
    }

    /// The facts of its outputs, out of those of all values.
    pub fn output_facts<'a>(&self, facts: &'a [Fact]) -> Vec<&'a Fact> {
        self.outputs.iter().map(|&output| &facts[output]).collect()
    }

    /// Whether it need not run, because the facts hold all its outputs.
    pub fn is_folded(&self, facts: &[Fact]) -> bool {
        !self.has_effects && !self.has_blocks() && self.outputs.iter().all(|&output| facts[output].value.is_some())
    }
}

/// A model as values that are each written once. A clone shares the operators and the tensors.
#[derive(Clone, Default)]
pub struct Graph {
    /// The blob that holds each value. A net that overwrites a blob has several values of that name.
    pub names: Vec<String>,
    /// What is known of each value. A value whose fact holds a tensor is a constant, and needs no node.
    pub facts: Vec<Fact>,
    /// The values that no node writes: inputs, weights and state, in the order of their first use.
    pub sources: Vec<ValueId>,
    /// The nodes outside any branch or loop, and the graph's outputs.
    pub body: Block,
    /// The constants that rules have packed, each with what makes it again.
    pub(crate) packed: HashMap<ValueId, crate::Unpack>,
    /// Every node that was ever added. Only those that a block lists are part of the graph.
    pub(crate) nodes: Vec<Node>,
    pub(crate) writers: Vec<Option<NodeId>>,
    /// How often each value is read. It is kept up to date only while rules run.
    pub(crate) reader_counts: Vec<usize>,
    /// The value that each blob holds at the end.
    pub(crate) blobs: HashMap<String, ValueId>,
    taken_names: HashSet<String>,
}

impl Graph {
    /// Adds a value, which the blob of that name holds from now on.
    pub fn add_value(&mut self, name: &str, fact: Fact) -> ValueId {
        let value = self.names.len();
        self.names.push(name.into());
        self.facts.push(fact);
        self.writers.push(None);
        self.reader_counts.push(0);
        self.bind(name, value);
        value
    }

    /// Adds a value that no node writes.
    pub fn add_source(&mut self, name: &str, fact: Fact) -> ValueId {
        let value = self.add_value(name, fact);
        self.sources.push(value);
        value
    }

    /// Adds a node. It runs once a block lists it.
    pub fn add_node(&mut self, node: Node) -> NodeId {
        let id = NodeId(self.nodes.len());
        node.inputs.iter().for_each(|&input| self.reader_counts[input] += 1);
        node.outputs.iter().chain(&node.parameters).for_each(|&output| self.writers[output] = Some(id));
        self.nodes.push(node);
        id
    }

    /// A node, to change how it runs. Its inputs and outputs must stay as they are.
    pub fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0]
    }

    /// Makes the blob of that name hold `value` from now on.
    pub fn bind(&mut self, name: &str, value: ValueId) {
        self.reserve_name(name);
        self.blobs.insert(name.into(), value);
    }

    /// Keeps [`Self::fresh_name`] from giving this name.
    pub fn reserve_name(&mut self, name: &str) {
        if !self.taken_names.contains(name) {
            self.taken_names.insert(name.into());
        }
    }

    /// `wanted`, or a name like it if that one is taken.
    pub fn fresh_name(&self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.taken_names.contains(&name) {
            name = format!("{name}_{}", self.names.len());
        }
        name
    }

    /// The value that a blob holds at the end, if the graph has such a blob.
    pub fn blob(&self, name: &str) -> Option<ValueId> {
        self.blobs.get(name).copied()
    }

    /// The value that a blob holds at the end. A blob that the graph does not have becomes a source.
    pub fn read_blob(&mut self, name: &str) -> ValueId {
        self.blob(name).unwrap_or_else(|| self.add_source(name, Fact::default()))
    }

    /// What a source's blob holds at the end, if the net overwrites it.
    pub fn successor(&self, source: ValueId) -> Option<ValueId> {
        self.blob(&self.names[source]).filter(|&last| last != source)
    }

    /// The node that writes a value.
    pub fn writer(&self, value: ValueId) -> Option<&Node> {
        Some(&self[self.writers[value]?])
    }

    /// How often nodes and blocks read a value. Only a rule may ask.
    pub fn reader_count(&self, value: ValueId) -> usize {
        self.reader_counts[value]
    }

    /// Every node in order, with the blocks of a branch or a loop before that node itself.
    pub fn walk(&self) -> Vec<NodeId> {
        self.walk_nodes(&self.body.nodes)
    }

    /// [`Self::walk`] for some nodes.
    pub fn walk_nodes(&self, nodes: &[NodeId]) -> Vec<NodeId> {
        let mut all = Vec::new();
        for &id in nodes {
            all.extend(self[id].blocks.iter().flat_map(|side| self.walk_nodes(&side.nodes)));
            all.push(id);
        }
        all
    }

    /// The values that a node reads, each as often as it does. That includes all that its blocks read.
    pub fn reads(&self, node: NodeId) -> Vec<ValueId> {
        let mut reads = Vec::new();
        for inner in self.walk_nodes(&[node]) {
            reads.extend(&self[inner].inputs);
            reads.extend(self[inner].blocks.iter().flat_map(|side| &side.outputs));
        }
        reads
    }

    /// For each value, how often the nodes and the graph's outputs read it.
    pub fn count_readers(&self) -> Vec<usize> {
        let mut counts = vec![0; self.names.len()];
        let reads = self.body.nodes.iter().flat_map(|&node| self.reads(node));
        reads.chain(self.body.outputs.iter().copied()).for_each(|value| counts[value] += 1);
        counts
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}
