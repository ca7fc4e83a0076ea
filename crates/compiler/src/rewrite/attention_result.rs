//! Attention writes its result with the tokens before the heads, if that is how it is read.

use demitasse_ir::{Graph, NodeId, Patch};
use demitasse_ops::Attention;
use demitasse_ops::roles::Roles;

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let exchanges_heads_and_tokens = graph[node].operator.permutation(4)?[..] == [0, 2, 1, 3];
    let result = graph[node].inputs[0];
    let attention = graph.writer(result).filter(|writer| writer.outputs == [result] && writer.blob_names.is_none())?;
    let has_four_axes = graph.facts[result].dims.as_ref()?.len() == 4;
    let is_plain = !attention.operator.arguments::<Attention>()?.tokens_first;
    if !exchanges_heads_and_tokens || !has_four_axes || !is_plain || graph.reader_count(result) > 1 {
        return None;
    }
    let definition = attention.operator.definition().clone().with("tokens_first", true);
    Patch::replace_from(graph, &attention.inputs, |inputs| inputs[0].builder.emit(definition, inputs))
}

#[test]
fn a_transposition_joins_attention() {
    let case = super::testing::Case::new(&[2, 3, 5, 4]);
    let mut lines = ["a = onnx::Attention(x, x, x)", "y = Transpose(a, axes=[0,2,1,3])", "return y"];
    case.check(rule, &lines, &["y = onnx::Attention(x, x, x, tokens_first=1)", "return y"]);
    lines[1] = "y = Transpose(a)";
    case.check_unchanged(rule, &lines);
}
