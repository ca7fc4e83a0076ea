//! Nodes on sequences and optionals.

use demitasse_ops::compose::{Val, op};
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Result, data_type};
use demitasse_tensor::{Bool, DType, Tensor};

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("SequenceEmpty", |node| {
        let dtype = node.dtype("dtype")?.unwrap_or(DType::F32);
        Ok(emit(node, op("onnx::SequenceEmpty").with("dtype", data_type::to_onnx(dtype)), &[]))
    }),
    ("SequenceConstruct SequenceInsert SequenceErase SequenceAt SequenceLength", |node| Ok(same(node, &[]))),
    ("SplitToSequence", |node| Ok(same(node, &["axis", "keepdims"]))),
    ("ConcatFromSequence", |node| Ok(same(node, &["axis", "new_axis"]))),
    ("Optional", optional),
    ("OptionalHasElement", |node| {
        Ok(match node.optional(0) {
            Some(value) if value.fact().is_optional() => same(node, &[]),
            given => node.builder.constant(Tensor::scalar(Bool::from(given.is_some()))),
        })
    }),
    ("OptionalGetElement", |node| {
        let value = node.input(0)?;
        Ok(if value.fact().is_optional() { same(node, &[]) } else { value })
    }),
];

fn emit<'b>(node: &Node<'b>, operator: OperatorDef, inputs: &[Val<'b>]) -> Val<'b> {
    node.builder.emit_inferred(operator, inputs, 1)[0]
}

/// ONNX's own operator, with the inputs that are given and these of the node's attributes.
fn same<'b>(node: &Node<'b>, attributes: &[&str]) -> Val<'b> {
    let inputs: Vec<_> = (0..).map_while(|position| node.optional(position)).collect();
    emit(node, node.passing(&format!("onnx::{}", node.kind), attributes), &inputs)
}

fn optional<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let declared = node.value_type("type")?;
    if node.optional(0).is_some() {
        return Ok(same(node, &[]));
    }
    let content = declared.ok_or_else(|| Error::new("it has neither an input nor a type"))?;
    let dtype = content.dtype.map_or_else(|| content.element().known_dtype(), Ok)?;
    let empty = op("onnx::EmptyOptional").with("dtype", data_type::to_onnx(dtype));
    Ok(emit(node, empty.with("of_sequence", content.container.is_some()), &[]))
}
