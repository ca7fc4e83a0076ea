//! Applies rules to a graph.

use demitasse_runtime::{Result, interrupt};

use crate::prune::Substitutions;
use crate::{Block, Graph, NodeId, Patch, Unpack, ValueId};

/// Returns what should stand in a node's place, or `None` to leave it. A rule must not match what it puts there.
pub type Rule = fn(&Graph, NodeId) -> Option<Patch>;

impl Graph {
    /// Offers each node to the rules in turn, and then the nodes that replace it. Drops what is left unread.
    ///
    /// Rules look back from a node, and all earlier nodes are final by then, so one pass is enough.
    pub fn rewrite(&mut self, rules: &[Rule]) -> Result<()> {
        self.reader_counts = self.count_readers();
        let body = std::mem::take(&mut self.body);
        self.body = self.rewrite_block(body, rules, &mut Substitutions::default())?;
        self.prune();
        if cfg!(debug_assertions) {
            self.verify()?;
        }
        Ok(())
    }

    /// Drops the constants that rules have packed and that nothing else reads. `on_released` gets each of those.
    pub fn release_packed(&mut self, on_released: &mut dyn FnMut(ValueId, Unpack)) {
        let counts = self.count_readers();
        for (value, unpack) in std::mem::take(&mut self.packed) {
            if counts[value] == 0 {
                self.facts[value].value = None;
                on_released(value, unpack);
            }
        }
    }

    fn rewrite_block(&mut self, mut block: Block, rules: &[Rule], substitutions: &mut Substitutions) -> Result<Block> {
        let mut pending = std::mem::take(&mut block.nodes);
        pending.reverse();
        while let Some(id) = pending.pop() {
            interrupt::current().check()?;
            substitutions.apply(&mut self.node_mut(id).inputs);
            for side in std::mem::take(&mut self.node_mut(id).blocks) {
                let side = self.rewrite_block(side, rules, substitutions)?;
                self.node_mut(id).blocks.push(side);
            }
            match self.find_patch(id, rules) {
                Some(patch) => pending.extend(self.apply(id, patch, substitutions)?.into_iter().rev()),
                None => block.nodes.push(id),
            }
        }
        substitutions.apply(&mut block.outputs);
        Ok(block)
    }

    fn find_patch(&self, id: NodeId, rules: &[Rule]) -> Option<Patch> {
        let node = &self[id];
        if node.has_blocks() || node.blob_names.is_some() {
            return None;
        }
        let is_complete = |patch: &Patch| {
            let is_given = |position: usize| matches!(patch.fragment.outputs.get(position), Some(Some(_)));
            let mut outputs = node.outputs.iter().enumerate();
            outputs.all(|(position, &output)| is_given(position) || self.reader_counts[output] == 0)
        };
        rules.iter().filter_map(|rule| rule(self, id)).find(is_complete)
    }

    /// Returns the nodes that replace this one.
    fn apply(&mut self, id: NodeId, patch: Patch, substitutions: &mut Substitutions) -> Result<Vec<NodeId>> {
        let node = self[id].clone();
        self.packed.extend(patch.packed);
        let spliced = self.splice(patch.fragment, &patch.inputs, &node.outputs, Some(&node.operator))?;
        node.inputs.iter().for_each(|&input| self.reader_counts[input] -= 1);
        for (&old, new) in node.outputs.iter().zip(spliced.outputs) {
            if let Some(new) = new.filter(|&new| new != old) {
                self.reader_counts[new] += self.reader_counts[old];
                substitutions.insert(old, new);
            }
        }
        Ok(spliced.nodes)
    }
}
