//! Writes a graph as the operators of a net.

use demitasse_proto::{NetDef, OperatorDef};

use super::SIDES;
use crate::{Block, Graph, Node};

impl Graph {
    /// The operators that leave the graph's outputs in the blobs `outputs`.
    ///
    /// Values are written to the blobs that they are named after. So if names repeat, as in a net that works in place,
    /// no rule may have made a node read an earlier value than it did.
    pub fn to_operators(&self, outputs: &[String]) -> Vec<OperatorDef> {
        self.block_operators(&self.body, outputs)
    }

    fn block_operators(&self, block: &Block, outputs: &[String]) -> Vec<OperatorDef> {
        let mut operators: Vec<_> = block.nodes.iter().map(|&node| self.definition(&self[node])).collect();
        for (found, wanted) in self.names_of(&block.outputs).into_iter().zip(outputs) {
            if found != *wanted {
                operators.push(OperatorDef::new("Copy", [found], [wanted]));
            }
        }
        operators
    }

    fn definition(&self, node: &Node) -> OperatorDef {
        let mut definition = node.operator.definition().clone();
        if node.blob_names.is_some() {
            return definition;
        }
        definition.input = self.names_of(&node.inputs);
        definition.output = self.names_of(&node.outputs);
        if let Some(parts) = node.as_loop() {
            let external_input = self.names_of(&node.parameters);
            let external_output = self.names_of(&parts.body.outputs);
            let op = self.block_operators(parts.body, &external_output);
            return definition.with("body", NetDef { op, external_input, external_output, ..NetDef::default() });
        }
        for (argument, side) in SIDES.into_iter().zip(&node.blocks) {
            let net = NetDef { op: self.block_operators(side, &definition.output), ..NetDef::default() };
            definition.arg.retain(|other| other.name() != argument);
            definition = definition.with(argument, net);
        }
        definition
    }
}
