//! `(x - mean) / sqrt(variance + epsilon) * gain + bias` over the last axis is one LayerNorm.

use demitasse_ir::{Graph, Match, NodeId, Patch, Pattern};
use demitasse_ops::compose::op;
use demitasse_ops::{LayerNorm, Reduce, ReduceMean, Sqr, Sqrt};
use demitasse_runtime::Arguments;
use demitasse_tensor::DType;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let [x, epsilon, gain, bias] = ["x", "epsilon", "gain", "bias"].map(Pattern::value);
    let centered = (&x - x.op::<ReduceMean>().named("mean")).named("centered");
    let variance = centered.op::<Sqr>().op::<ReduceMean>().named("variance");
    let layer_norm = centered / (variance + epsilon).op::<Sqrt>() * gain + bias;

    let fits = |found: &Match<'_>| is_over_last_axis(graph, found, &["mean", "variance"], &["gain", "bias"]);
    let found = layer_norm.find_all(graph, node).find(fits)?;
    let epsilon = found.number("epsilon")? as f32;
    let norm = op(LayerNorm::NAME).with("axis", -1).with("epsilon", epsilon).with("elementwise_affine", true);
    Patch::replace(graph, [found["x"], found["gain"], found["bias"]], |inputs| {
        inputs[0].builder.emit_all(norm, &inputs, 3)[0]
    })
}

/// Whether the `means` are over the last axis of `x`, and the `rows` are constants with a value for each position on it.
pub(super) fn is_over_last_axis(graph: &Graph, found: &Match<'_>, means: &[&str], rows: &[&str]) -> bool {
    let x = &graph.facts[found["x"]];
    let (Some(DType::F32), Some(dims @ [.., length])) = (x.dtype, x.dims.as_deref()) else { return false };
    let is_row_mean =
        |mean: &Reduce| mean.keepdims && mean.axes(dims.len()).is_ok_and(|axes| axes[..] == [dims.len() - 1]);
    let is_row =
        |name: &str| graph.facts[found[name]].value.as_ref().is_some_and(|row| row.rank() == 1 && *length == row.len());
    means.iter().all(|name| found.arguments(name).is_some_and(is_row_mean)) && rows.iter().all(|name| is_row(name))
}

#[test]
fn a_normalization_of_rows_becomes_layer_norm() {
    use super::testing::{Case, ramp};
    let case = Case::new(&[4, 4]).number("epsilon", 0.5).weight("gain", ramp(&[4])).weight("bias", ramp(&[4]));
    let mut lines = [
        "mean = ReduceMean(x, axes=[-1])",
        "centered = Sub(x, mean)",
        "squares = Sqr(centered)",
        "variance = ReduceMean(squares, axes=[1])",
        "padded = Add(variance, epsilon)",
        "deviation = Sqrt(padded)",
        "normal = Div(centered, deviation)",
        "scaled = Mul(gain, normal)",
        "y = Add(scaled, bias)",
        "return y",
    ];
    let after = ["y, y_13, y_14 = LayerNorm(x, gain, bias, axis=-1, epsilon=0.5, elementwise_affine=1)", "return y"];
    case.check(rule, &lines, &after);
    lines[0] = "mean = ReduceMean(x, axes=[0])";
    case.check_unchanged(rule, &lines);
}
