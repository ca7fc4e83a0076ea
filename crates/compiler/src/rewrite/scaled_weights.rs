//! A scale and a shift after a convolution go into its weights and its bias.
//!
//! This is for a GPU. The CPU back end does the same while it packs the weights, which saves a copy of them.

use demitasse_ir::{Graph, NodeId, Patch, ValueId};
use demitasse_ops::roles::Roles;
use demitasse_ops::{AffineChannel, Conv};
use demitasse_tensor::{DType, Tensor};

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let affine = graph[node].operator.arguments::<AffineChannel>()?;
    let &[images, scale, shift] = graph[node].inputs.as_slice() else { return None };
    let convolution = graph.writer(images).filter(|_| graph.reader_count(images) == 1)?;
    let conv = convolution.operator.arguments::<Conv>()?;
    if conv.window.order != affine.order || convolution.operator.fusion().is_some() {
        return None;
    }

    let floats = |value: ValueId| graph.facts[value].value.as_ref()?.cast(DType::F32).ok()?.to_vec::<f32>().ok();
    let original = graph.facts[convolution.inputs[1]].value.as_ref()?;
    let mut weights = floats(convolution.inputs[1])?;
    let scale = floats(scale)?;
    let shift = floats(shift)?;
    let bias = convolution.inputs.get(2).map_or(Some(vec![0.0; scale.len()]), |&bias| floats(bias))?;
    let channels = *original.shape().first()?;
    if weights.is_empty() || [&scale, &shift, &bias].iter().any(|vector| vector.len() != channels) {
        return None;
    }
    for (filter, scale) in weights.chunks_mut(original.len() / channels).zip(&scale) {
        filter.iter_mut().for_each(|weight| *weight *= scale);
    }
    let bias: Vec<_> = (0..channels).map(|channel| bias[channel] * scale[channel] + shift[channel]).collect();

    let weights = Tensor::from_slice(original.shape(), &weights).ok()?.cast(original.dtype()).ok()?;
    let bias = Tensor::vector(&bias).cast(original.dtype()).ok()?;
    let layer = convolution.operator.definition().clone();
    Patch::replace(graph, [convolution.inputs[0]], |[x]| {
        x.builder.emit(layer, &[x, x.builder.constant(weights), x.builder.constant(bias)])
    })
}

#[test]
fn a_convolution_takes_in_the_scale_and_the_shift() {
    use super::testing::{Case, ramp};
    let case = Case::new(&[1, 2, 3, 3]).weight("w", ramp(&[3, 2, 2, 2])).weight("v", ramp(&[3]));
    let before = ["c = Conv(x, w, v, kernel=2)", "y = AffineChannel(c, v, v)", "return y"];
    case.check(rule, &before, &["y = Conv(x, y_5, y_6, kernel=2)", "return y"]);
    case.check_unchanged(rule, &[before[0], before[1], "return y, c"]);
}
