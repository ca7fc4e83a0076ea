//! The readers of a copy read the original, since no value is ever overwritten.

use demitasse_ir::{Graph, NodeId, Patch};
use demitasse_ops::roles::Roles;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let node = &graph[node];
    if !node.operator.is_identity() {
        return None;
    }
    Patch::replace(graph, [node.inputs[0]], |[x]| x)
}

#[test]
fn copies_are_left_out() {
    let before = ["a = Copy(x)", "b = Relu(a)", "b = Dropout(b, is_test=1)", "y = StopGradient(b)", "return y, a"];
    super::testing::Case::new(&[2, 3]).check(rule, &before, &["b = Relu(x)", "return b, x"]);
}
