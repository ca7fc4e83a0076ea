//! A model's ONNX nodes, in a form that can be edited and run.

use std::collections::HashMap;

use demitasse_onnx::{Lowered, Terminal, import_onnx};
use demitasse_runtime::onnx::{Attribute, Graph, Node, Origin, WireId};
use demitasse_runtime::{Fact, Result, fail};
use demitasse_tensor::{DType, Tensor};

use crate::{Loader, Model};

#[derive(Clone)]
pub(super) struct Net {
    pub nodes: Vec<Node>,
    pub constants: HashMap<WireId, Tensor>,
    /// The name of each wire, if it has one.
    pub blobs: Vec<Option<String>>,
    pub inputs: Vec<Terminal>,
    pub outputs: Vec<Terminal>,
    opset: i64,
    threads: usize,
}

/// The wire at one of a node's positions.
pub(super) fn input(node: &Node, position: usize) -> Option<WireId> {
    node.inputs.get(position).copied().flatten()
}

pub(super) fn attribute<'n>(node: &'n Node, name: &str) -> Option<&'n Attribute> {
    node.attributes.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
}

/// An integer attribute, or its default.
pub(super) fn int(node: &Node, name: &str, default: i64) -> i64 {
    match attribute(node, name) {
        Some(&Attribute::Int(value)) => value,
        _ => default,
    }
}

/// The wires that a node reads, also from inside its sub-graphs.
pub(super) fn reads(node: &Node) -> Vec<WireId> {
    let mut wires: Vec<_> = node.inputs.iter().copied().flatten().collect();
    for (_, attribute) in &node.attributes {
        if let Attribute::Branch(nodes, outputs) | Attribute::Body(nodes, outputs, _) = attribute {
            wires.extend(nodes.iter().flat_map(reads).chain(outputs.iter().copied()));
        }
    }
    wires
}

impl Net {
    pub fn new(lowered: Lowered, threads: usize) -> Self {
        let Lowered { nodes, constants, blobs, inputs, outputs, opset } = lowered;
        Self { nodes, constants: constants.into_iter().collect(), blobs, inputs, outputs, opset, threads }
    }

    /// The float32 constant at one of a node's positions.
    pub fn floats(&self, node: &Node, position: usize) -> Option<&Tensor> {
        self.constants.get(&input(node, position)?).filter(|tensor| tensor.dtype() == DType::F32)
    }

    /// For each wire that one node reads once and that is no output, the position of that node.
    pub fn only_readers(&self) -> HashMap<WireId, usize> {
        let mut readers = HashMap::new();
        for (position, node) in self.nodes.iter().enumerate() {
            for wire in reads(node) {
                readers.entry(wire).and_modify(|reader| *reader = None).or_insert(Some(position));
            }
        }
        readers.extend(self.outputs.iter().map(|output| (output.wire, None)));
        readers.into_iter().filter_map(|(wire, reader)| Some((wire, reader?))).collect()
    }

    /// A new wire, named after another if that has a name.
    pub fn wire(&mut self, like: WireId, suffix: &str) -> WireId {
        self.blobs.push(self.blobs[like].as_ref().map(|name| format!("{name}{suffix}")));
        self.blobs.len() - 1
    }

    pub fn constant(&mut self, tensor: Tensor, like: WireId, suffix: &str) -> WireId {
        let wire = self.wire(like, suffix);
        self.constants.insert(wire, tensor);
        wire
    }

    /// Appends a node, and returns its output.
    pub fn add(
        &mut self,
        kind: &str,
        inputs: &[WireId],
        attributes: Vec<(&'static str, Attribute)>,
        output: WireId,
    ) -> WireId {
        let inputs = inputs.iter().copied().map(Some).collect();
        self.nodes.push(Node { kind: kind.into(), inputs, outputs: vec![output], attributes });
        output
    }

    /// The nodes and constants that the outputs need.
    pub fn lowered(&self) -> Lowered {
        let origin = |wire| self.constants.get(&wire).cloned().map_or(Origin::Input, Origin::Constant);
        let wires = (0..self.blobs.len()).map(origin).collect();
        let graph = Graph { nodes: self.nodes.clone(), wires, opset: Some(self.opset), ..Graph::default() };
        Lowered::new(graph, self.blobs.clone(), self.inputs.clone(), self.outputs.clone())
    }

    pub fn weight_bytes(&self) -> usize {
        self.lowered().constants.iter().map(|(_, tensor)| tensor.len() * tensor.dtype().size()).sum()
    }

    /// The model that its file would load as.
    pub fn compile(&self) -> Result<Model> {
        let (file, _) = self.lowered().to_onnx(None)?;
        let imported = import_onnx(file, &|location, _, _, _| fail!("{location:?} was never written"))?;
        Loader::new().threads(self.threads).open_imported(imported)
    }

    /// A model whose outputs are these wires.
    pub fn compile_for(&self, wires: &[WireId]) -> Result<Model> {
        // The import infers the type of an output, whatever is declared.
        let output =
            |&wire: &WireId| Terminal { name: format!("wire {wire}"), wire, fact: Fact::new(DType::F32, [0usize; 0]) };
        Self { outputs: wires.iter().map(output).collect(), ..self.clone() }.compile()
    }
}
