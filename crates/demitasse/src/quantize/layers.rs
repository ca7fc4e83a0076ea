//! Finds the layers whose weights can be bytes, and the values between them that stay bytes.

use std::collections::{HashMap, HashSet};

use demitasse_runtime::onnx::{Attribute, Node, WireId};

use super::net::{Net, attribute, input, int, reads};

/// A smaller table is more likely a list of exact values, such as anchors, than an embedding.
const MIN_TABLE_LENGTH: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Convolution {
        groups: usize,
    },
    /// A matrix product whose weights have their outputs along this axis.
    Product {
        output_axis: usize,
    },
    /// A look-up of rows.
    Table,
}

#[derive(Clone, Copy)]
pub(super) struct Layer {
    /// The position of its node.
    pub position: usize,
    pub kind: Kind,
    pub weights: WireId,
    /// The activations that it multiplies. A table has none.
    pub input: Option<WireId>,
}

impl Layer {
    fn of(net: &Net, position: usize, node: &Node) -> Option<Self> {
        let place = usize::from(node.kind != "Gather");
        let weights = net.floats(node, place).filter(|weights| !weights.is_empty())?;
        let is_one = |name| attribute(node, name).is_none_or(|factor| *factor == Attribute::Float(1.0));
        let kind = match (&*node.kind, weights.rank()) {
            ("Conv", 3 | 4) => Kind::Convolution { groups: int(node, "group", 1) as usize },
            ("MatMul", 2) => Kind::Product { output_axis: 1 },
            ("Gemm", 2) if int(node, "transA", 0) == 0 && is_one("alpha") && is_one("beta") => {
                Kind::Product { output_axis: usize::from(int(node, "transB", 0) == 0) }
            }
            ("Gather", 2) if int(node, "axis", 0) == 0 && weights.len() >= MIN_TABLE_LENGTH => Kind::Table,
            _ => return None,
        };
        if !weights.to_vec::<f32>().ok()?.iter().all(|weight| weight.is_finite()) {
            return None;
        }
        Some(Self {
            position,
            kind,
            weights: input(node, place)?,
            input: input(node, 0).filter(|_| kind != Kind::Table),
        })
    }

    pub fn is_convolution(&self) -> bool {
        matches!(self.kind, Kind::Convolution { .. })
    }
}

pub(super) fn find(net: &Net) -> Vec<Layer> {
    net.nodes.iter().enumerate().filter_map(|(position, node)| Layer::of(net, position, node)).collect()
}

/// The wires that some layer's input depends on. Rounding any other would cost accuracy and gain nothing.
fn leading_to_layers(net: &Net, layers: &[Layer]) -> HashSet<WireId> {
    let mut wires: HashSet<_> = layers.iter().filter_map(|layer| layer.input).collect();
    for node in net.nodes.iter().rev() {
        if node.outputs.iter().any(|output| wires.contains(output)) {
            wires.extend(reads(node));
        }
    }
    wires
}

/// The wires that all readers get as bytes if the `chosen` layers are quantised, each with the wire whose scale it has.
///
/// These are the results of convolutions, after their activations, and of the sums and poolings between them. A matrix
/// product gives floats, since in a transformer a norm or a softmax reads them.
pub(super) fn stored_wires(net: &Net, layers: &[Layer], chosen: &[bool]) -> HashMap<WireId, WireId> {
    let useful = leading_to_layers(net, layers);
    let readers = net.only_readers();
    let activated = |wire: WireId| match readers.get(&wire).map(|&reader| &net.nodes[reader]) {
        Some(reader) if matches!(&*reader.kind, "Relu" | "Clip") && input(reader, 0) == Some(wire) => reader.outputs[0],
        _ => wire,
    };
    let convolutions = || layers.iter().zip(chosen).filter(|(layer, is_chosen)| **is_chosen && layer.is_convolution());
    let positions: HashSet<_> = convolutions().map(|(layer, _)| layer.position).collect();
    let convolved: HashSet<_> = convolutions().filter_map(|(layer, _)| layer.input).collect();

    let mut stored = HashMap::new();
    for (position, node) in net.nodes.iter().enumerate().filter(|(_, node)| node.outputs.len() == 1) {
        let result = activated(node.outputs[0]);
        let count = node.inputs.iter().flatten().filter(|wire| stored.contains_key(*wire)).count();
        let entry = match &*node.kind {
            "Conv" if positions.contains(&position) => Some((result, result)),
            "Add" | "Sum" | "Concat" if count == node.inputs.len() || (count > 0 && convolved.contains(&result)) => {
                Some((result, result))
            }
            "AveragePool" | "GlobalAveragePool" if count > 0 => Some((result, result)),
            "Flatten" | "MaxPool" | "Reshape" | "Transpose" => {
                input(node, 0).and_then(|wire| stored.get(&wire)).map(|&owner| (node.outputs[0], owner))
            }
            _ => None,
        };
        stored.extend(entry.filter(|(wire, _)| useful.contains(wire)));
    }
    stored
}
