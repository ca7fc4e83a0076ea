//! Rules that turn float operators between quantisations into operators on bytes, for the CPU.
//!
//! The import spells every quantised node of ONNX with `QuantizeLinear` and `DequantizeLinear`, or with exact sums that
//! are then scaled. These rules make the bytes unsigned, pack the weights, and keep images with the channels last: each
//! new operator stands between two changes of order, and those that meet cancel.

mod blocks;
mod channels;
mod elementwise;
mod epilogue;
mod layers;
mod movement;
mod signs;
mod strips;

use demitasse_ir::{Graph, Node, NodeId, Patch, Rule, ValueId};
use demitasse_kernels::int8::Rounding;
use demitasse_ops::quantized::{DequantizeLinear, DequantizeWeights, MatMulNBits, QuantizeLinear};
use demitasse_runtime::Arguments;
use demitasse_tensor::Tensor;

use super::{decompose, identity};

/// The passes that come before the float rules. A rule counts readers, and only the end of a pass drops the dead ones.
pub(super) const PASSES: &[&[Rule]] = &[
    &[identity::rule, signs::rule],
    &[
        layers::from_floats,
        layers::from_integers,
        blocks::from_packed,
        blocks::from_floats,
        epilogue::scales,
        epilogue::bias,
        blocks::bias,
        epilogue::rounding,
        elementwise::table,
        elementwise::sum,
        movement::before_dequantizing,
        movement::before_quantizing,
        channels::cancel,
        channels::concat,
        channels::quantize,
    ],
    &[channels::cancel, epilogue::clamp_bytes],
    &[epilogue::residual, channels::dequantize, channels::cancel],
    &[strips::rule, channels::cancel, widen_weights],
];

/// The pass that comes after the float rules, which find activations that are spelled out.
pub(super) const LAST: &[Rule] = &[epilogue::activation, epilogue::float_residual];

/// Whether a graph has anything for these rules.
pub(super) fn is_needed(graph: &Graph) -> bool {
    let is_quantized = |kind: &str| kind.contains("uantize") || kind.ends_with("Integer") || kind.ends_with("NBits");
    graph.walk().into_iter().any(|node| graph[node].kind().strip_prefix("onnx::").is_some_and(is_quantized))
}

/// Quantised weights that no layer has taken become arithmetic, which is then folded to floats.
pub(super) fn widen_weights(graph: &Graph, node: NodeId) -> Option<Patch> {
    let operator = &graph[node].operator;
    if operator.arguments::<DequantizeWeights>().is_none() && operator.arguments::<MatMulNBits>().is_none() {
        return None;
    }
    decompose::rule(graph, node)
}

/// The node whose first output is `value`, and its arguments, if they are an `A`.
fn written_by<A: Arguments>(graph: &Graph, value: ValueId) -> Option<(&Node, &A)> {
    let node = graph.writer(value).filter(|node| node.outputs[0] == value && node.blob_names.is_none())?;
    Some((node, node.operator.arguments()?))
}

/// The inputs of the node whose first output is `value`, if it is of this type.
fn inputs_of<'g>(graph: &'g Graph, value: ValueId, kind: &str) -> Option<&'g [ValueId]> {
    let node = graph.writer(value).filter(|node| node.outputs[0] == value && node.blob_names.is_none())?;
    let is_legacy = node.operator.arguments().is_some_and(demitasse_ops::Broadcast::is_legacy);
    (node.kind() == kind && !is_legacy).then_some(&node.inputs)
}

fn output(graph: &Graph, node: NodeId) -> Option<ValueId> {
    graph[node].outputs.first().copied()
}

fn constant(graph: &Graph, value: ValueId) -> Option<&Tensor> {
    graph.facts[value].value.as_ref()
}

fn rank(graph: &Graph, value: ValueId) -> Option<usize> {
    Some(graph.facts[value].dims.as_ref()?.len())
}

/// Whether two values have one shape in every run.
fn have_same_shape(graph: &Graph, a: ValueId, b: ValueId) -> bool {
    let [a, b] = [a, b].map(|value| graph.facts[value].dims.as_ref());
    a == b && a.is_some_and(|dims| !dims.contains(&demitasse_tensor::Dim::UNKNOWN))
}

/// Whether two values have one rank, and no sizes that are known to differ.
fn may_have_same_shape(graph: &Graph, a: ValueId, b: ValueId) -> bool {
    let (Some(a), Some(b)) = (&graph.facts[a].dims, &graph.facts[b].dims) else { return false };
    a.len() == b.len() && a.iter().zip(b).all(|(a, &b)| a.may_equal(b))
}

/// The first input of a conversion, with its scale and zero point if those are constants of unsigned bytes.
fn conversion(graph: &Graph, node: &Node) -> Option<(ValueId, Rounding)> {
    let &[scale] = constant(graph, node.inputs[1])?.as_slice::<f32>().ok()? else { return None };
    let &[zero_point] = constant(graph, node.inputs[2])?.as_slice::<u8>().ok()? else { return None };
    (scale.is_normal() && scale > 0.0).then(|| (node.inputs[0], Rounding::new(scale, zero_point)))
}

/// The bytes that `value` is dequantised from.
fn dequantized(graph: &Graph, value: ValueId) -> Option<(ValueId, Rounding)> {
    conversion(graph, written_by::<DequantizeLinear>(graph, value)?.0)
}

/// The floats that a node quantises.
fn quantized(graph: &Graph, node: NodeId) -> Option<(ValueId, Rounding)> {
    conversion(graph, written_by::<QuantizeLinear>(graph, output(graph, node)?)?.0)
}
