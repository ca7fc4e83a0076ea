//! Caffe2's own operators in an ONNX file, which is how PyTorch exports a call of `torch.ops._caffe2`.

use demitasse_ops::registry;
use demitasse_runtime::{Result, ensure};

use crate::import::node::Node;

pub const CAFFE2_DOMAIN: &str = "org.pytorch._caffe2";

/// Only an operator that is a function of its inputs can be a node.
pub fn is_importable_from_caffe2(kind: &str) -> bool {
    registry().find(kind).is_some_and(|declaration| declaration.is_pure && !declaration.needs_trust)
}

/// The operator of the node's type, with its attributes as arguments.
pub fn operator(node: &Node<'_>) -> Result<()> {
    let attributes = node.plain_attributes();
    let names: Vec<_> = attributes.iter().map(String::as_str).collect();
    let definition = node.passing(&node.kind, &names);
    ensure!(!registry().get(&node.kind)?.writes_file(&definition), "it would write a file, which no ONNX node may");
    node.set_all(&node.builder.emit_inferred(definition, &node.inputs()?, node.output_count));
    Ok(())
}
