//! An operator that Caffe2 fused from two, such as ConvRelu, becomes those two. The back end then fuses what it can.

use demitasse_ir::{Graph, NodeId, Patch};
use demitasse_ops::compose::op;
use demitasse_ops::roles::Roles;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let node = &graph[node];
    let fusion = node.operator.fusion()?;
    let mut first = op(fusion.first);
    first.arg.clone_from(&node.operator.definition().arg);
    Patch::replace_from(graph, &node.inputs, |inputs| inputs[0].builder.emit(first, inputs).apply(fusion.then))
}

#[test]
fn conv_relu_becomes_conv_and_relu() {
    let case = super::testing::Case::new(&[1, 2, 3, 3]).weight("w", super::testing::ramp(&[2, 2, 2, 2]));
    let after = ["y_3 = Conv(x, w, kernel=2)", "y = Relu(y_3)", "return y"];
    case.check(rule, &["y = ConvRelu(x, w, kernel=2)", "return y"], &after);
}
