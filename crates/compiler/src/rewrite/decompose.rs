//! A large operator becomes the simpler ones that it declares, for a format that lacks it.

use demitasse_ir::{Graph, NodeId, Patch};
use demitasse_ops::roles::Roles;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let node = &graph[node];
    let fragment = node.operator.decomposition(&node.input_facts(&graph.facts))?.ok()?;
    Some(Patch::new(fragment, node.inputs.clone()))
}

#[test]
fn a_norm_becomes_its_arithmetic() {
    let case = super::testing::Case::new(&[2, 3]).weight("w", super::testing::ramp(&[3]));
    let after = [
        "y_3 = Mul(x, x)",
        "y_4 = ReduceMean(y_3, axes=[1])",
        "y_6 = Add(y_4, y_5)",
        "y_7 = Sqrt(y_6)",
        "y_8 = Div(x, y_7)",
        "y = Mul(y_8, w)",
        "return y",
    ];
    case.check(rule, &["y = onnx::RMSNormalization(x, w)", "return y"], &after);
}
