//! A constant that is added to a fully connected layer without a bias is its bias. ONNX writes such layers in two nodes.

use demitasse_ir::{Graph, NodeId, Patch, Pattern};
use demitasse_ops::FCTransposed;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let product = Pattern::call::<FCTransposed>(["x", "weights", "zeros"].map(Pattern::value)).named("product");
    let found = (product + Pattern::value("bias")).find(graph, node)?;
    let zeros = graph.facts[found["zeros"]].value.as_ref()?;
    let bias = graph.facts[found["bias"]].value.as_ref()?;
    let is_unbiased = zeros.to_f64s().ok()?.iter().all(|&value| value == 0.0);
    let fits = (bias.dtype(), bias.shape()) == (zeros.dtype(), zeros.shape());
    if !is_unbiased || !fits || graph.reader_count(found["product"]) > 1 {
        return None;
    }
    let layer = graph.writer(found["product"])?.operator.definition().clone();
    Patch::replace(graph, [found["x"], found["weights"], found["bias"]], |inputs| {
        inputs[0].builder.emit(layer, &inputs)
    })
}

#[test]
fn a_sum_after_a_layer_becomes_its_bias() {
    use super::testing::{Case, ramp};
    let zeros = demitasse_tensor::Tensor::vector(&[0f32; 4]);
    let case = Case::new(&[2, 3]).weight("w", ramp(&[3, 4])).weight("zeros", zeros).weight("b", ramp(&[4]));
    let before = ["p = FCTransposed(x, w, zeros)", "y = Add(b, p)", "return y"];
    case.check(rule, &before, &["y = FCTransposed(x, w, b)", "return y"]);
    case.check_unchanged(rule, &["p = FCTransposed(x, w, b)", "y = Add(p, b)", "return y"]);
    case.check_unchanged(rule, &["p = FCTransposed(x, w, zeros)", "y = Add(p, b)", "return y, p"]);
}
