//! A net as ONNX nodes, from which both ONNX files and PyTorch code are written.

use std::collections::HashSet;

use demitasse_runtime::Fact;
use demitasse_runtime::onnx::{Attribute, Graph, Node, Origin, WireId};
use demitasse_tensor::Tensor;

/// An input or an output.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Terminal {
    pub name: String,
    pub wire: WireId,
    pub fact: Fact,
}

/// The nodes and constants that some outputs need.
#[allow(missing_docs)]
pub struct Lowered {
    pub nodes: Vec<Node>,
    pub constants: Vec<(WireId, Tensor)>,
    /// For each wire, the blob that it stands for, if any. A blob that is overwritten has several.
    pub blobs: Vec<Option<String>>,
    pub inputs: Vec<Terminal>,
    pub outputs: Vec<Terminal>,
    pub opset: i64,
}

impl Lowered {
    /// Keeps what `outputs` need.
    pub fn new(mut graph: Graph, blobs: Vec<Option<String>>, inputs: Vec<Terminal>, outputs: Vec<Terminal>) -> Self {
        let opset = graph.opset();
        let mut used = outputs.iter().map(|output| output.wire).collect();
        prune(&mut graph.nodes, &mut used);
        let constant = |(wire, origin)| match origin {
            Origin::Constant(value) if used.contains(&wire) => Some((wire, value)),
            _ => None,
        };
        let constants = graph.wires.into_iter().enumerate().filter_map(constant).collect();
        Self { nodes: graph.nodes, constants, blobs, inputs, outputs, opset }
    }
}

/// Drops the nodes that no used wire depends on, and adds what the others read to those.
fn prune(nodes: &mut Vec<Node>, used: &mut HashSet<WireId>) {
    nodes.reverse();
    nodes.retain_mut(|node| {
        if !node.outputs.iter().any(|wire| used.contains(wire)) {
            return false;
        }
        used.extend(node.inputs.iter().flatten());
        for (_, attribute) in &mut node.attributes {
            if let Attribute::Branch(inner, outputs) | Attribute::Body(inner, outputs, _) = attribute {
                used.extend(outputs.iter());
                prune(inner, used);
            }
        }
        true
    });
    nodes.reverse();
}
