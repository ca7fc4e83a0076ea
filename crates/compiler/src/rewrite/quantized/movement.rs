//! Operators that move, pick or average values work on the bytes.

use demitasse_ir::{Graph, Node, NodeId, Patch};
use demitasse_ops::compose::{Val, op};
use demitasse_ops::quantized::{DequantizeWeights, Step};
use demitasse_ops::roles::Roles;
use demitasse_proto::OperatorDef;

use super::channels::with_channels_last;
use super::epilogue::quantized_and_clamped;
use super::{constant, dequantized, inputs_of, quantized, rank, written_by};

/// The pooling of bytes with a node's window, if its images have one or two axes and the channels first.
fn pooling(graph: &Graph, node: &Node) -> Option<OperatorDef> {
    let definition = node.operator.definition();
    if !matches!(rank(graph, node.inputs[0])?, 3 | 4) || definition.argument("order").is_some() {
        return None;
    }
    Some(OperatorDef { arg: definition.arg.clone(), ..op("onnx::PoolBytes") }.with("order", "NHWC"))
}

/// Applies a node to other values than its own, and returns its first result.
fn repeat<'b>(node: &Node, inputs: &[Val<'b>]) -> Val<'b> {
    inputs[0].builder.emit_all(node.operator.definition().clone(), inputs, node.outputs.len())[0]
}

/// The floats that a node gives, as the dequantised result of `on_bytes`, which gets the bytes and its other inputs.
fn dequantize_later(
    graph: &Graph,
    node: &Node,
    on_bytes: impl for<'b> FnOnce(&[Val<'b>]) -> Val<'b>,
    then: Option<&Node>,
) -> Option<Patch> {
    dequantized(graph, node.inputs[0])?;
    let dequantize = graph.writer(node.inputs[0])?;
    let later = then.map_or(&[][..], |then| &then.inputs[1..]);
    Patch::replace_from(graph, &[&dequantize.inputs, &node.inputs[1..], later].concat(), |inputs| {
        let (inputs, later) = inputs.split_at(inputs.len() - later.len());
        let floats = repeat(dequantize, &[on_bytes(&[&inputs[..1], &inputs[3..]].concat()), inputs[1], inputs[2]]);
        then.map_or(floats, |then| repeat(then, &[&[floats], later].concat()))
    })
}

/// A reshape, a maximum, and a look-up in a quantised table come before the dequantisation.
pub(super) fn before_dequantizing(graph: &Graph, node: NodeId) -> Option<Patch> {
    let node = &graph[node];
    if node.operator.declaration().only_reshapes {
        return dequantize_later(graph, node, |inputs| repeat(node, inputs), None);
    }
    match node.kind() {
        "MaxPool" => {
            let pooling = pooling(graph, node)?;
            dequantize_later(graph, node, |inputs| with_channels_last(inputs[0], |x| x.through(pooling)), None)
        }
        "Gather" => gather(graph, node),
        _ => None,
    }
}

fn gather(graph: &Graph, node: &Node) -> Option<Patch> {
    let (table, _) = written_by::<DequantizeWeights>(graph, node.inputs[0])?;
    let &[bytes, scale, zero_point] = table.inputs.as_slice() else { return None };
    constant(graph, scale).filter(|scale| scale.rank() == 0)?;
    Patch::replace(graph, [bytes, node.inputs[1], scale, zero_point], |[bytes, indices, scale, zero_point]| {
        bytes.builder.emit(op("onnx::DequantizeLinear"), &[repeat(node, &[bytes, indices]), scale, zero_point])
    })
}

/// A transposition, a concatenation or an average of dequantised bytes that is quantised again.
pub(super) fn before_quantizing(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (floats, _) = quantized(graph, node)?;
    let quantize = &graph[node];
    let writer = graph.writer(floats).filter(|writer| writer.outputs[0] == floats && writer.blob_names.is_none())?;
    if writer.operator.rearranges() {
        return dequantize_later(graph, writer, |inputs| repeat(writer, inputs), Some(quantize));
    }
    if let Some(parts) = inputs_of(graph, floats, "Concat").filter(|_| graph.reader_count(floats) == 1) {
        parts.iter().find_map(|&part| dequantized(graph, part))?;
        return Patch::replace_from(graph, &[&quantize.inputs[1..], parts].concat(), |inputs| {
            let parts = inputs[2..].iter().map(|&part| repeat(quantize, &[part, inputs[0], inputs[1]]));
            repeat(writer, &Vec::from_iter(parts))
        });
    }
    let (floats, rounding) = quantized_and_clamped(graph, node)?;
    let (bytes, input) = dequantized(graph, inputs_of(graph, floats, "AveragePool")?[0])?;
    let pooling = pooling(graph, graph.writer(floats)?)?.with("input", Step(input)).with("rounding", Step(rounding));
    Patch::replace(graph, [bytes], |[x]| with_channels_last(x, |x| x.through(pooling)))
}
