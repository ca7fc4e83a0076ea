//! `x * hard_sigmoid(x)` is one HardSwish.

use demitasse_ir::{Graph, NodeId, Patch, Pattern};
use demitasse_ops::{HardSigmoid, HardSwish};

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let x = Pattern::value("x");
    let found = (&x * x.op::<HardSigmoid>().named("gate")).find(graph, node)?;
    let hard_swish = HardSwish::gated_by(found.arguments("gate")?);
    Patch::replace(graph, [found["x"]], |[x]| x.through(hard_swish))
}

#[test]
fn a_value_times_its_own_hard_sigmoid_becomes_hard_swish() {
    let before = ["s = HardSigmoid(x, alpha=0.25)", "y = Mul(x, s)", "return y"];
    let after = ["y = onnx::HardSwish(x, alpha=0.25, beta=0.5)", "return y"];
    super::testing::Case::new(&[2, 3]).check(rule, &before, &after);
}
