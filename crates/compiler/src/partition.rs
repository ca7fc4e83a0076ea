//! Cuts a graph into regions, each of which one thing runs.

use std::collections::{BTreeSet, HashMap, HashSet};

use demitasse_ir::{Block, Graph, Node, NodeId, ValueId};

/// What runs a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Runner {
    /// The model's back end.
    Backend,
    Workspace,
    /// The region is one branch, whose sides are cut into regions of their own.
    Branch,
    /// The region is one loop, whose body is cut into regions of its own.
    Loop,
}

impl Runner {
    fn of(node: &Node) -> Self {
        if node.is_branch() {
            Self::Branch
        } else if node.has_blocks() {
            Self::Loop
        } else if node.blob_names.is_some() {
            Self::Workspace
        } else {
            Self::Backend
        }
    }
}

/// Consecutive nodes with the same runner.
pub(crate) struct Region {
    pub runner: Runner,
    pub nodes: Vec<NodeId>,
    /// The values from outside that it reads, other than constants.
    pub inputs: Vec<ValueId>,
    /// The values that it writes and that are read after it.
    pub outputs: Vec<ValueId>,
    /// The values of its block that nothing reads after it.
    pub last_reads: Vec<ValueId>,
}

/// The regions of a block, in order.
pub(crate) fn partition(graph: &Graph, block: &Block) -> Vec<Region> {
    let goes_on = |&a: &NodeId, &b: &NodeId| Runner::of(&graph[a]) == Runner::of(&graph[b]) && !graph[a].has_blocks();
    let groups: Vec<_> = block.nodes.chunk_by(goes_on).collect();
    let mut last_reader = HashMap::new();
    for (position, nodes) in groups.iter().enumerate() {
        last_reader.extend(nodes.iter().flat_map(|&node| graph.reads(node)).map(|value| (value, position)));
    }
    last_reader.extend(block.outputs.iter().map(|&output| (output, groups.len())));

    let written_by =
        |nodes: &[NodeId]| -> Vec<_> { nodes.iter().flat_map(|&node| graph[node].outputs.clone()).collect() };
    let of_block: HashSet<_> = written_by(&block.nodes).into_iter().collect();
    let is_variable = |value: &ValueId| graph.facts[*value].value.is_none();
    let mut regions = Vec::new();
    for (position, nodes) in groups.into_iter().enumerate() {
        let inner = graph.walk_nodes(nodes);
        let parameters = inner.iter().flat_map(|&node| graph[node].parameters.clone());
        let own: HashSet<_> = written_by(&inner).into_iter().chain(parameters).collect();
        let reads = nodes.iter().flat_map(|&node| graph.reads(node));
        let inputs: BTreeSet<_> = reads.filter(|value| is_variable(value) && !own.contains(value)).collect();
        let is_read_later = |value: &ValueId| last_reader.get(value).is_some_and(|&reader| reader > position);
        regions.push(Region {
            runner: Runner::of(&graph[nodes[0]]),
            nodes: nodes.into(),
            outputs: written_by(nodes).into_iter().filter(|value| is_variable(value) && is_read_later(value)).collect(),
            last_reads: inputs
                .iter()
                .copied()
                .filter(|value| of_block.contains(value) && !is_read_later(value))
                .collect(),
            inputs: inputs.into_iter().collect(),
        });
    }
    regions
}
