//! `x - log(sum(exp(x)))` along one axis is one LogSoftmax, which neither overflows nor rounds small results away.

use demitasse_ir::{Graph, NodeId, Patch, Pattern};
use demitasse_ops::compose::op;
use demitasse_ops::{Exp, Log, Reduce, ReduceSum};

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let x = Pattern::value("x");
    let sum = x.op_on_floats::<Exp>().op::<ReduceSum>().named("sum");
    let found = (&x - sum.op_on_floats::<Log>()).find(graph, node)?;
    let sum = found.arguments::<Reduce>("sum").filter(|sum| sum.keepdims)?;
    let [axis] = sum.axes(graph.facts[found["x"]].dims.as_ref()?.len()).ok()?[..] else { return None };
    Patch::replace(graph, [found["x"]], |[x]| x.through(op("onnx::LogSoftmax").with("axis", axis as i64)))
}

#[test]
fn a_difference_from_the_logarithm_of_a_sum_becomes_log_softmax() {
    let case = super::testing::Case::new(&[3, 3]);
    let mut lines = ["e = Exp(x)", "s = ReduceSum(e, axes=[0])", "l = Log(s)", "y = Sub(x, l)", "return y"];
    case.check(rule, &lines, &["y = onnx::LogSoftmax(x, axis=0)", "return y"]);
    lines[1] = "s = ReduceSum(e, axes=[1], keepdims=0)";
    case.check_unchanged(rule, &lines);
}
