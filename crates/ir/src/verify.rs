//! Checks that a graph is well formed. Debug builds do so after every rewrite.

use demitasse_runtime::{Result, ensure};

use crate::{Block, Graph, Node, ValueId};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unwritten,
    Visible,
    /// It was written in a block that has ended.
    OutOfScope,
}

impl Graph {
    /// Fails unless each value is written once and read only where it is visible, and each node fits its operator.
    pub fn verify(&self) -> Result<()> {
        let mut states = vec![State::Unwritten; self.names.len()];
        self.sources.iter().for_each(|&source| states[source] = State::Visible);
        self.verify_block(&self.body, &mut states).map_err(|error| error.within("the graph is broken"))
    }

    fn verify_block(&self, block: &Block, states: &mut [State]) -> Result<()> {
        for &id in &block.nodes {
            self.verify_node(&self[id], states).map_err(|error| self[id].operator.blame(error))?;
        }
        self.verify_reads(&block.outputs, states)?;
        for &output in block.nodes.iter().flat_map(|&id| &self[id].outputs) {
            states[output] = State::OutOfScope;
        }
        Ok(())
    }

    fn verify_node(&self, node: &Node, states: &mut [State]) -> Result<()> {
        self.verify_reads(&node.inputs, states)?;
        let definition = node.operator.definition();
        let wanted = match &node.blob_names {
            Some(names) => (names.inputs.len(), names.outputs.len()),
            None if node.is_branch() => (1, node.outputs.len()),
            None => (definition.input.len(), definition.output.len()),
        };
        let found = (node.inputs.len(), node.outputs.len());
        ensure!(found == wanted, "it has {found:?} inputs and outputs, but {wanted:?} are wanted");
        // A loop's body also gives the next condition.
        let wanted = found.1 + usize::from(node.as_loop().is_some());
        node.parameters.iter().for_each(|&parameter| states[parameter] = State::Visible);
        for block in &node.blocks {
            let count = block.outputs.len();
            ensure!(count == wanted, "a block gives {count} values, but {wanted} are wanted");
            self.verify_block(block, states)?;
        }
        node.parameters.iter().for_each(|&parameter| states[parameter] = State::OutOfScope);
        for &output in &node.outputs {
            ensure!(states[output] == State::Unwritten, "{:?} is written twice", self.names[output]);
            states[output] = State::Visible;
        }
        Ok(())
    }

    fn verify_reads(&self, values: &[ValueId], states: &[State]) -> Result<()> {
        for &value in values {
            let is_there = states[value] == State::Visible || self.facts[value].value.is_some();
            ensure!(is_there, "{:?} is read where nothing has written it", self.names[value]);
        }
        Ok(())
    }
}
