//! `x / sqrt(mean(x²) + epsilon) * gain` over the last axis is one RMS norm.

use demitasse_ir::{Graph, NodeId, Patch, Pattern};
use demitasse_ops::compose::op;
use demitasse_ops::{ReduceMean, Sqr, Sqrt};

use super::layer_norm::is_over_last_axis;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let [x, epsilon, gain] = ["x", "epsilon", "gain"].map(Pattern::value);
    let root = (x.op::<Sqr>().op::<ReduceMean>().named("mean") + epsilon).op::<Sqrt>();
    let rms_norm = (&x / &root).or(&x * (Pattern::from(1.0) / root)) * gain;

    let found = rms_norm.find_all(graph, node).find(|found| is_over_last_axis(graph, found, &["mean"], &["gain"]))?;
    let norm = op("onnx::RMSNormalization").with("epsilon", found.number("epsilon")? as f32);
    Patch::replace(graph, [found["x"], found["gain"]], |inputs| inputs[0].builder.emit(norm, &inputs))
}

#[test]
fn a_division_by_the_root_mean_square_becomes_a_norm() {
    use super::testing::{Case, ramp};
    let case = Case::new(&[4, 4]).number("epsilon", 0.5).number("one", 1.0).weight("gain", ramp(&[4]));
    let mut lines = [
        "squares = Sqr(x)",
        "mean = ReduceMean(squares, axes=[1])",
        "padded = Add(mean, epsilon)",
        "root = Sqrt(padded)",
        "factor = Div(one, root)",
        "normal = Mul(x, factor)",
        "y = Mul(gain, normal)",
        "return y",
    ];
    case.check(rule, &lines, &["y = onnx::RMSNormalization(x, gain, epsilon=0.5)", "return y"]);
    lines[1] = "mean = ReduceMean(squares, axes=[0])";
    case.check_unchanged(rule, &lines);
}
