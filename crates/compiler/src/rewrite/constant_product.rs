//! A product with a matrix that has turned out to be constant is a fully connected layer, whose weights are packed once.

use demitasse_ir::{Graph, NodeId, Patch, Pattern};
use demitasse_ops::compose::op;
use demitasse_ops::{BatchMatMul, FCTransposed};
use demitasse_runtime::Arguments;
use demitasse_tensor::{DType, Tensor};

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let found = Pattern::call::<BatchMatMul>(["x", "weights"].map(Pattern::value)).named("y").find(graph, node)?;
    let product = found.arguments::<BatchMatMul>("y")?;
    let weights = graph.facts[found["weights"]].value.as_ref()?;
    let rank = graph.facts[found["x"]].dims.as_ref()?.len();
    let is_matrix = weights.dtype() == DType::F32 && weights.rank() == 2 && !weights.is_empty();
    if !is_matrix || rank < 2 || product.trans_a || product.trans_b || !product.broadcast {
        return None;
    }
    let zeros = Tensor::zeros(DType::F32, &weights.shape()[1..]).ok()?;
    Patch::replace(graph, [found["x"], found["weights"]], |[x, weights]| {
        x.builder.emit(op(FCTransposed::NAME).with("axis", rank as i64 - 1), &[x, weights, x.builder.constant(zeros)])
    })
}

#[test]
fn a_product_with_a_constant_matrix_becomes_a_layer() {
    use super::testing::{Case, ramp};
    let case = Case::new(&[2, 3, 3]).weight("w", ramp(&[3, 4]));
    let after = ["y = FCTransposed(x, w, y_3, axis=2)", "return y"];
    case.check(rule, &["y = BatchMatMul(x, w, broadcast=1)", "return y"], &after);
    case.check_unchanged(rule, &["y = BatchMatMul(x, w, broadcast=1, trans_a=1)", "return y"]);
    case.check_unchanged(rule, &["y = BatchMatMul(x, x, broadcast=1)", "return y"]);
}
