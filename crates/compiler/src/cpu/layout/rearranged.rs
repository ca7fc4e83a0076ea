//! Reshapes, transpositions and broadcasts whose results are never copied, since their readers take views.

use std::collections::HashSet;

use demitasse_ir::{Node, ValueId};
use demitasse_ops::roles::Roles;
use demitasse_tensor::DType;

use super::Layout;
use crate::backend::Stage;
use crate::cpu::steps::Action;

/// Whether a node's result follows from the shape of its only input.
fn only_measures(node: &Node) -> bool {
    let is_unary = (node.inputs.len(), node.outputs.len()) == (1, 1);
    is_unary && node.operator.measures()
}

/// The values that need exist only as views.
pub(super) fn find_uncopied(stage: &Stage<'_>) -> HashSet<ValueId> {
    let mut uncopied = HashSet::new();
    let mut viewed = HashSet::new();
    let mut needed: HashSet<_> = stage.outputs.iter().copied().collect();
    for node in stage.nodes.iter().rev().filter(|node| !only_measures(node)) {
        let operator = &node.operator;
        let is_view = (operator.rearranges() || operator.broadcasts())
            && node.outputs.first().is_some_and(|output| viewed.contains(output))
            && !node.outputs.iter().any(|output| needed.contains(output));
        uncopied.extend(node.outputs.first().filter(|_| is_view));
        let is_plain = matches!(node.outputs[..], [output] if stage.facts[output].dtype == Some(DType::F32));
        for (position, &input) in node.inputs.iter().enumerate() {
            let takes_view = if is_view { position == 0 } else { is_plain && operator.reads_rearranged(position) };
            if takes_view {
                viewed.insert(input)
            } else {
                needed.insert(input)
            };
        }
    }
    uncopied
}

impl Layout<'_> {
    /// Adds the step of a node that makes or measures a view, and returns whether it is one.
    pub(super) fn add_step_on_views(&mut self, node: &Node) -> bool {
        let is_uncopied = |values: &[ValueId]| values.first().is_some_and(|value| self.uncopied.contains(value));
        let action = if is_uncopied(&node.outputs) {
            Action::Rearrange
        } else if is_uncopied(&node.inputs) && only_measures(node) {
            Action::Measure
        } else {
            return false;
        };
        self.add_step_as_declared(node, action);
        true
    }
}
