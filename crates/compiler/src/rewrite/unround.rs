//! Float32 passes from one computing node to the next, where an ONNX file has 16-bit floats between them.
//!
//! The CPU computes each such node in float32 anyway. Rounding in between would lose digits, and its two conversions
//! would keep the other rules from fusing the nodes. A `Cast` that the file itself holds always rounds.

use demitasse_ir::{Graph, NodeId, Patch};
use demitasse_onnx::IMPLICIT_ROUNDING;
use demitasse_ops::roles::Roles;
use demitasse_tensor::DType;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let node = &graph[node];
    let rounding = graph.writer(*node.inputs.first()?).filter(|writer| writer.operator.converts())?;
    let definition = rounding.operator.definition();
    if definition.engine.as_deref() != Some(IMPLICIT_ROUNDING) {
        return None;
    }
    let operator = &node.operator;
    if operator.converts() && graph.facts[node.outputs[0]].dtype == Some(DType::F32) {
        return Patch::replace(graph, [rounding.inputs[0]], |[wide]| wide);
    }
    if !(operator.rearranges() || operator.broadcasts() || operator.measures() || operator.is_identity()) {
        return None;
    }

    // The rounding moves past an operator that only moves values, and one that reads only the shape does without it.
    let inputs = [&rounding.inputs[..1], &node.inputs[1..]].concat();
    Patch::replace_from(graph, &inputs, |inputs| {
        let moved = inputs[0].builder.emit_all(operator.definition().clone(), inputs, node.outputs.len())[0];
        if operator.measures() { moved } else { moved.through(definition.clone()) }
    })
}
