//! A batch norm with frozen statistics is a scale and a shift for each channel.
//!
//! They are not multiplied into the weights of a convolution here, which would copy those. The CPU back end does that
//! while it packs them.

use demitasse_ir::{Graph, NodeId, Patch};
use demitasse_ops::compose::op;
use demitasse_ops::{AffineChannel, SpatialBN};
use demitasse_runtime::Arguments;
use demitasse_tensor::{DType, Tensor};

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let node = &graph[node];
    let norm = node.operator.arguments::<SpatialBN>().filter(|norm| norm.is_test)?;
    let (&[x, gain, bias, mean, variance], [_]) = (node.inputs.as_slice(), node.outputs.as_slice()) else {
        return None;
    };
    let constant = |value: usize| graph.facts[value].value.as_ref()?.cast(DType::F32).ok()?.to_vec::<f32>().ok();
    let [gain, bias, mean, variance] = [constant(gain)?, constant(bias)?, constant(mean)?, constant(variance)?];
    if [&bias, &mean, &variance].iter().any(|vector| vector.len() != gain.len()) {
        return None;
    }

    let scale: Vec<_> =
        gain.iter().zip(variance).map(|(gain, variance)| gain / (variance + norm.epsilon).sqrt()).collect();
    let shift: Vec<_> = (0..scale.len()).map(|channel| bias[channel] - mean[channel] * scale[channel]).collect();
    let dtype = graph.facts[x].dtype.filter(|dtype| dtype.is_float()).unwrap_or(DType::F32);
    let mut affine = op(AffineChannel::NAME);
    affine.arg.extend(node.operator.definition().argument("order").cloned());
    Patch::replace(graph, [x], |[x]| {
        let [scale, shift] = [scale, shift].map(|vector| x.builder.constant(Tensor::vector(&vector)).cast(dtype));
        x.builder.emit(affine, &[x, scale, shift])
    })
}

#[test]
fn a_frozen_batch_norm_becomes_a_scale_and_a_shift() {
    use super::testing::{Case, ramp};
    let case = Case::new(&[2, 3, 2, 2]).weight("w", ramp(&[3])).weight("v", Tensor::vector(&[4f32, 0.5, 2.0]));
    let before = ["y = SpatialBN(x, w, v, w, v, is_test=1)", "return y"];
    case.check(rule, &before, &["y = AffineChannel(x, y_4, y_5)", "return y"]);
}
