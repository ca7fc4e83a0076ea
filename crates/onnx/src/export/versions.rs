//! Respells the nodes that forms write for [`OPSET`] as another version of the operator set wants them.

use demitasse_proto::onnx::{AttributeProto, GraphProto, NodeProto, attribute_type};
use demitasse_runtime::onnx::OPSET;
use demitasse_runtime::{Error, Result};
use demitasse_tensor::Tensor;

use super::file::{Names, tensor};

const OPSETS: std::ops::RangeInclusive<i64> = 13..=29;

/// Each version of the file format, after the first operator set that needs it.
const IR_VERSIONS: [(i64, i64); 8] = [(13, 7), (15, 8), (19, 9), (21, 10), (23, 11), (24, 12), (25, 13), (28, 14)];

/// The nodes that the earliest sets lack, after the set that brought them.
const INTRODUCED: [(i64, &[&str]); 4] = [
    (14, &["HardSwish", "Trilu"]),
    (15, &["Bernoulli", "CastLike", "Optional", "OptionalGetElement", "OptionalHasElement"]),
    (16, &["GridSample"]),
    (17, &["BlackmanWindow", "DFT", "HammingWindow", "HannWindow", "LayerNormalization", "MelWeightMatrix", "STFT"]),
];

/// The version of the file format that goes with an operator set, if that set can be written.
pub(super) fn ir_version(opset: i64) -> Result<i64> {
    match IR_VERSIONS.iter().rfind(|(first, _)| *first <= opset) {
        Some(&(_, version)) if OPSETS.contains(&opset) => Ok(version),
        _ => Err(Error::unsupported(format!("the operator set is {opset}, but one in {OPSETS:?} can be written"))),
    }
}

/// Converts a graph, and the graphs in its nodes. `names` holds the names of all their values.
pub(super) fn convert(graph: &mut GraphProto, opset: i64, names: &mut Names) -> Result<()> {
    if opset == OPSET {
        return Ok(());
    }
    let mut converter = Converter { opset, names, nodes: Vec::new() };
    for mut node in std::mem::take(&mut graph.node) {
        for inner in node.attribute.iter_mut().flat_map(|attribute| &mut attribute.g) {
            convert(inner, opset, converter.names)?;
        }
        if opset > OPSET {
            converter.upgrade(&mut node)?;
        } else {
            converter.downgrade(&mut node)?;
        }
        converter.nodes.push(node);
    }
    graph.node = converter.nodes;
    Ok(())
}

fn attribute(name: &str, kind: i32) -> AttributeProto {
    AttributeProto { name: Some(name.into()), r#type: Some(kind), ..AttributeProto::default() }
}

fn take(node: &mut NodeProto, name: &str) -> Option<AttributeProto> {
    let position = node.attribute.iter().position(|attribute| attribute.name.as_deref() == Some(name))?;
    Some(node.attribute.remove(position))
}

fn take_int(node: &mut NodeProto, name: &str) -> Option<i64> {
    take(node, name)?.i
}

fn take_text(node: &mut NodeProto, name: &str) -> Option<String> {
    String::from_utf8(take(node, name)?.s?).ok()
}

struct Converter<'a> {
    opset: i64,
    names: &'a mut Names,
    /// The converted nodes so far.
    nodes: Vec<NodeProto>,
}

impl Converter<'_> {
    /// Adds a node before the one that is being converted, and returns the name of its output.
    fn add(&mut self, kind: &str, input: Vec<String>, attribute: Vec<AttributeProto>) -> String {
        let name = self.names.claim(&kind.to_lowercase(), self.names.count());
        let output = vec![name.clone()];
        self.nodes.push(NodeProto { op_type: Some(kind.into()), input, output, attribute, ..NodeProto::default() });
        name
    }

    fn constant(&mut self, value: &Tensor) -> Result<String> {
        let value = AttributeProto { t: Some(tensor(value)?), ..attribute("value", attribute_type::TENSOR) };
        Ok(self.add("Constant", Vec::new(), vec![value]))
    }

    fn upgrade(&mut self, node: &mut NodeProto) -> Result<()> {
        let kind = node.op_type.clone().unwrap_or_default();
        match kind.as_str() {
            _ if kind.starts_with("Reduce") => {
                if let Some(axes) = take(node, "axes") {
                    node.input.push(self.constant(&Tensor::vector(&axes.ints))?);
                }
            }
            // A form cannot leave out the caches, which come before the scores. ONNX Runtime refuses them without a past.
            "Attention" => node.output.iter_mut().take(3).skip(1).for_each(String::clear),
            "Split" if node.input.len() == 1 => {
                let count = Some(node.output.len() as i64);
                node.attribute.push(AttributeProto { i: count, ..attribute("num_outputs", attribute_type::INT) });
            }
            "DFT" if self.opset >= 20 => {
                let axis = take_int(node, "axis").unwrap_or(1);
                node.input.resize(2, String::new());
                node.input.push(self.constant(&Tensor::scalar(axis))?);
            }
            "GridSample" if self.opset >= 20 => {
                let mode = take_text(node, "mode").unwrap_or("bilinear".into());
                let mode = Some(mode.trim_start_matches("bi").into());
                node.attribute.push(AttributeProto { s: mode, ..attribute("mode", attribute_type::STRING) });
            }
            _ => {}
        }
        Ok(())
    }

    fn downgrade(&mut self, node: &mut NodeProto) -> Result<()> {
        let kind = node.op_type.clone().unwrap_or_default();
        let needs = |opset: i64| {
            let message = format!("{kind}, which writes {:?}, needs the operator set {opset} or later", node.output[0]);
            Error::unsupported(message)
        };
        if let Some((opset, _)) =
            INTRODUCED.iter().find(|(opset, kinds)| *opset > self.opset && kinds.contains(&&*kind))
        {
            return Err(needs(*opset));
        }
        let (needs_14, needs_16) = (needs(14), needs(16));
        match kind.as_str() {
            "RoiAlign" if self.opset < 16 => {
                let mode = take_text(node, "coordinate_transformation_mode");
                if mode.as_deref() != Some("output_half_pixel") {
                    return Err(needs_16);
                }
            }
            "ScatterElements" | "ScatterND" if self.opset < 16 => {
                let reduction = take_text(node, "reduction");
                if reduction.is_some_and(|reduction| reduction != "none") {
                    return Err(needs_16);
                }
            }
            "Shape" if self.opset < 15 && !node.attribute.is_empty() => {
                let start = take_int(node, "start").unwrap_or(0);
                let end = take_int(node, "end").unwrap_or(i64::MAX);
                let whole = self.add("Shape", std::mem::take(&mut node.input), Vec::new());
                node.input =
                    vec![whole, self.constant(&Tensor::vector(&[start]))?, self.constant(&Tensor::vector(&[end]))?];
                node.op_type = Some("Slice".into());
            }
            // Without this flag a size of zero is read as the input's size, which matters only for an empty tensor.
            "Reshape" if self.opset < 14 => _ = take(node, "allowzero"),
            "GRU" | "LSTM" | "RNN" if self.opset < 14 => {
                let layout = take_int(node, "layout");
                if layout.is_some_and(|layout| layout != 0) {
                    return Err(needs_14);
                }
            }
            _ => {}
        }
        Ok(())
    }
}
