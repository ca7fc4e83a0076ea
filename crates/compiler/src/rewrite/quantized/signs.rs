//! Signed activations become unsigned ones, with a zero point that is 128 larger.

use demitasse_ir::{Graph, NodeId, Patch};
use demitasse_ops::compose::Val;
use demitasse_ops::quantized::{ConvInteger, DequantizeLinear, FlipSigns, MatMulInteger, QuantizeLinear};
use demitasse_tensor::DType;

use super::written_by;

fn flipped(bytes: Val<'_>) -> Val<'_> {
    bytes.apply("onnx::FlipSigns")
}

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let node = &graph[node];
    let operator = &node.operator;
    if operator.arguments::<FlipSigns>().is_some() {
        let (earlier, _) = written_by::<FlipSigns>(graph, node.inputs[0])?;
        return Patch::replace(graph, [earlier.inputs[0]], |[x]| x);
    }
    let writes_bytes = operator.arguments::<QuantizeLinear>().is_some();
    let reads_bytes = operator.arguments::<DequantizeLinear>().is_some()
        || operator.arguments::<MatMulInteger>().is_some()
        || operator.arguments::<ConvInteger>().is_some();
    // All of them have the zero point of their activations third.
    if !(writes_bytes || reads_bytes) || graph.facts[node.inputs[2]].dtype != Some(DType::I8) {
        return None;
    }
    Patch::replace_from(graph, &node.inputs, |inputs| {
        let mut inputs = inputs.to_vec();
        inputs[2] = flipped(inputs[2]);
        if reads_bytes {
            inputs[0] = flipped(inputs[0]);
        }
        let result = inputs[0].builder.emit(operator.definition().clone(), &inputs);
        if writes_bytes { flipped(result) } else { result }
    })
}
