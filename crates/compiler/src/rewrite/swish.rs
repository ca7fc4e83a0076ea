//! `x * sigmoid(x)` is one Swish.

use demitasse_ir::{Graph, NodeId, Patch, Pattern};
use demitasse_ops::{Sigmoid, Swish};
use demitasse_runtime::Arguments;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let x = Pattern::value("x");
    let found = (&x * x.op::<Sigmoid>()).find(graph, node)?;
    Patch::replace(graph, [found["x"]], |[x]| x.apply(Swish::NAME))
}

#[test]
fn a_value_times_its_own_sigmoid_becomes_swish() {
    let case = super::testing::Case::new(&[2, 3]);
    case.check(rule, &["s = Sigmoid(x)", "y = Mul(s, x)", "return y"], &["y = Swish(x)", "return y"]);
    case.check_unchanged(rule, &["s = Sigmoid(x)", "t = Tanh(x)", "y = Mul(t, s)", "return y"]);
}
