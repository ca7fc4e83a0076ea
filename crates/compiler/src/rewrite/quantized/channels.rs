//! Moves the changes between the orders of an image past other operators, until they meet and cancel.

use demitasse_ir::{Graph, NodeId, Patch, ValueId};
use demitasse_ops::compose::Val;
use demitasse_ops::quantized::{DequantizeLinear, QuantizeLinear};
use demitasse_ops::roles::Roles;
use demitasse_tensor::DType;

use super::{inputs_of, output, rank, written_by};

pub(super) const TO_FIRST: &str = "NHWC2NCHW";
pub(super) const TO_LAST: &str = "NCHW2NHWC";
/// How many operators back [`quantize`] looks for a sign that floats have the channels last.
const MAX_DISTANCE: usize = 12;

/// The image with the channels last that `value` is made from.
pub(super) fn moved_from(graph: &Graph, value: ValueId) -> Option<ValueId> {
    Some(inputs_of(graph, value, TO_FIRST)?[0])
}

/// Applies a function of images with the channels last to one that has them first.
pub(super) fn with_channels_last<'b>(x: Val<'b>, function: impl FnOnce(Val<'b>) -> Val<'b>) -> Val<'b> {
    function(x.apply(TO_LAST)).apply(TO_FIRST)
}

pub(super) fn cancel(graph: &Graph, node: NodeId) -> Option<Patch> {
    let moved = inputs_of(graph, output(graph, node)?, TO_LAST)?[0];
    Patch::replace(graph, [moved_from(graph, moved)?], |[x]| x)
}

/// Makes a node that treats each element of its first input by itself work with the channels last.
fn on_channels_last(graph: &Graph, node: NodeId) -> Option<Patch> {
    let node = &graph[node];
    Patch::replace_from(graph, &node.inputs, |inputs| {
        with_channels_last(inputs[0], |x| {
            x.builder.emit(node.operator.definition().clone(), &[&[x], &inputs[1..]].concat())
        })
    })
}

/// Bytes become floats with the channels last, which the back end then keeps so.
pub(super) fn dequantize(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (found, _) = written_by::<DequantizeLinear>(graph, output(graph, node)?)?;
    moved_from(graph, found.inputs[0])?;
    on_channels_last(graph, node)
}

/// Floats that come from a convolution are quantised as the back end holds them, with the channels last.
pub(super) fn quantize(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (found, _) = written_by::<QuantizeLinear>(graph, output(graph, node)?)?;
    let mut value = found.inputs[0];
    let own_rank = rank(graph, value).filter(|&rank| rank > 2)?;
    for _ in 0..MAX_DISTANCE {
        let writer = graph.writer(value)?;
        if writer.kind() == TO_FIRST || writer.operator.arguments::<demitasse_ops::Conv>().is_some() {
            return on_channels_last(graph, node);
        }
        if writer.kind() == TO_LAST || writer.operator.rearranges() {
            return None;
        }
        let is_image = |&input: &ValueId| rank(graph, input) == Some(own_rank) && graph.facts[input].value.is_none();
        value = writer.inputs.iter().copied().find(is_image)?;
    }
    None
}

/// Bytes are joined with the channels last if some of them have that order.
pub(super) fn concat(graph: &Graph, node: NodeId) -> Option<Patch> {
    let result = output(graph, node)?;
    let parts = inputs_of(graph, result, "Concat")?;
    let definition = graph[node].operator.definition();
    let rank = rank(graph, result)? as i64;
    let axis = definition.argument("axis")?.i?.rem_euclid(rank.max(1));
    let is_moved = parts.iter().any(|&part| moved_from(graph, part).is_some());
    if graph.facts[result].dtype != Some(DType::U8) || !is_moved || definition.arg.len() > 1 {
        return None;
    }
    let axis = match axis {
        0 => 0,
        1 => rank - 1,
        _ => axis - 1,
    };
    Patch::replace_from(graph, parts, |parts| {
        Val::concat(&Vec::from_iter(parts.iter().map(|part| part.apply(TO_LAST))), axis).apply(TO_FIRST)
    })
}
