//! Drops the nodes that need not run.

use std::collections::HashMap;

use demitasse_runtime::Result;

use crate::{Block, Graph, NodeId, ValueId};

/// For each value that is gone, the one that its readers get in its place.
#[derive(Default)]
pub(crate) struct Substitutions(HashMap<ValueId, ValueId>);

impl Substitutions {
    pub fn insert(&mut self, old: ValueId, new: ValueId) {
        self.0.insert(old, new);
    }

    pub fn apply(&self, values: &mut [ValueId]) {
        for value in values {
            *value = self.0.get(value).copied().unwrap_or(*value);
        }
    }
}

impl Graph {
    /// Keeps the nodes that have effects, and those that the outputs depend on. A constant depends on none.
    pub fn prune(&mut self) {
        let mut is_needed = vec![false; self.names.len()];
        let body = std::mem::take(&mut self.body);
        self.body = self.prune_block(body, &mut is_needed);
    }

    /// Lets every node be dropped if nothing reads its outputs, as a conversion to a format without effects does.
    pub fn forget_effects(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.has_effects = false);
    }

    fn prune_block(&mut self, block: Block, is_needed: &mut [bool]) -> Block {
        block.outputs.iter().for_each(|&output| is_needed[output] = true);
        let mut nodes = Vec::new();
        for &id in block.nodes.iter().rev() {
            let is_computed = |output: ValueId| is_needed[output] && self.facts[output].value.is_none();
            let computed: Vec<_> = self[id].outputs.iter().map(|&output| is_computed(output)).collect();
            if self[id].is_branch() {
                self.prune_branch(id, &computed, is_needed);
            } else if self[id].has_blocks() && computed.contains(&true) {
                let body = std::mem::take(&mut self.node_mut(id).blocks[0]);
                self.node_mut(id).blocks[0] = self.prune_block(body, is_needed);
            }
            let node = &self[id];
            let side_has_effects = node.is_branch() && node.blocks.iter().any(|side| !side.nodes.is_empty());
            if computed.contains(&true) || node.has_effects || side_has_effects {
                node.inputs.iter().for_each(|&input| is_needed[input] = true);
                nodes.push(id);
            }
        }
        nodes.reverse();
        Block { nodes, outputs: block.outputs }
    }

    /// Keeps some outputs of a branch, and what its sides need for them.
    fn prune_branch(&mut self, id: NodeId, keeps: &[bool], is_needed: &mut [bool]) {
        let kept = |values: &[ValueId]| values.iter().zip(keeps).filter(|(_, keep)| **keep).map(|(v, _)| *v).collect();
        let mut sides = Vec::new();
        for side in std::mem::take(&mut self.node_mut(id).blocks) {
            sides.push(self.prune_block(Block { outputs: kept(&side.outputs), nodes: side.nodes }, is_needed));
        }
        let node = self.node_mut(id);
        node.outputs = kept(&node.outputs);
        node.blocks = sides;
    }

    /// Replaces each branch whose condition is a constant with the side that runs.
    pub(crate) fn inline_decided_branches(&mut self) -> Result<()> {
        let body = std::mem::take(&mut self.body);
        self.body = self.inline_in_block(body, &mut Substitutions::default())?;
        Ok(())
    }

    fn inline_in_block(&mut self, mut block: Block, substitutions: &mut Substitutions) -> Result<Block> {
        for id in std::mem::take(&mut block.nodes) {
            substitutions.apply(&mut self.node_mut(id).inputs);
            let decided = if self[id].is_branch() { self[id].decided_side(&self.facts)?.cloned() } else { None };
            if let Some(side) = decided {
                let side = self.inline_in_block(side, substitutions)?;
                block.nodes.extend(side.nodes);
                for (&output, result) in self[id].outputs.iter().zip(side.outputs) {
                    substitutions.insert(output, result);
                }
                continue;
            }
            for side in std::mem::take(&mut self.node_mut(id).blocks) {
                let side = self.inline_in_block(side, substitutions)?;
                self.node_mut(id).blocks.push(side);
            }
            block.nodes.push(id);
        }
        substitutions.apply(&mut block.outputs);
        Ok(block)
    }
}
