//! Writes a lowered graph as ONNX messages.

use std::collections::HashSet;

use demitasse_proto::onnx::{
    AttributeProto, Dimension, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, TensorShapeProto,
    TypeProto, TypeTensor, ValueInfoProto, attribute_type,
};
use demitasse_runtime::onnx::{Attribute, Graph, Node, OPSET, Origin, WireId};
use demitasse_runtime::{Fact, Result, data_type};
use demitasse_tensor::{DType, Tensor};

/// The version of the file format that goes with [`OPSET`].
const IR_VERSION: i64 = 8;

/// An input or an output of the model.
pub(crate) struct Port<'a> {
    pub name: &'a str,
    pub wire: WireId,
    pub fact: &'a Fact,
}

/// Hands out each name once, since an ONNX value is written once and a blob many times.
#[derive(Default)]
struct Names(HashSet<String>);

impl Names {
    fn claim(&mut self, wanted: &str, number: usize) -> String {
        let mut name = wanted.to_owned();
        while name.is_empty() || !self.0.insert(name.clone()) {
            name = format!("{name}_{number}");
        }
        name
    }
}

/// The model, without the nodes and constants that no output needs. `blobs` suggests a name for some wires.
pub(crate) fn assemble<'a>(
    graph: &Graph,
    inputs: &[Port<'_>],
    outputs: &[Port<'_>],
    blobs: impl Iterator<Item = (WireId, &'a str)>,
) -> Result<ModelProto> {
    let mut used = vec![false; graph.wires.len()];
    outputs.iter().for_each(|port| used[port.wire] = true);
    mark_used(&graph.nodes, &mut used);

    let (mut taken, mut names) = (Names::default(), vec![None; graph.wires.len()]);
    let mut result = GraphProto { name: Some("main".into()), ..GraphProto::default() };
    for port in inputs {
        result.input.push(describe(names[port.wire].insert(taken.claim(port.name, port.wire)), port.fact)?);
    }
    let mut copies = Vec::new();
    for port in outputs {
        let name = taken.claim(port.name, port.wire);
        result.output.push(describe(&name, port.fact)?);
        match (&graph.wires[port.wire], &mut names[port.wire]) {
            (Origin::Node(_), slot @ None) => *slot = Some(name),
            _ => copies.push((port.wire, name)),
        }
    }
    for (wire, wanted) in blobs.chain((0..names.len()).map(|wire| (wire, ""))) {
        names[wire].get_or_insert_with(|| taken.claim(wanted, wire));
    }

    let name = |wire: WireId| names[wire].clone().unwrap_or_default();
    for (wire, origin) in graph.wires.iter().enumerate().filter(|(wire, _)| used[*wire]) {
        if let Origin::Constant(value) = origin {
            result.initializer.push(TensorProto { name: Some(name(wire)), ..tensor(value)? });
        }
    }
    result.node = Writer { name: &name, used: &used }.nodes(&graph.nodes)?;
    result.node.extend(copies.into_iter().map(|(wire, output)| NodeProto {
        op_type: Some("Identity".into()),
        input: vec![name(wire)],
        output: vec![output],
        ..NodeProto::default()
    }));
    Ok(ModelProto {
        ir_version: Some(IR_VERSION),
        producer_name: Some("demitasse".into()),
        producer_version: Some(env!("CARGO_PKG_VERSION").into()),
        opset_import: vec![OperatorSetIdProto { version: Some(OPSET), ..OperatorSetIdProto::default() }],
        graph: Some(result),
        ..ModelProto::default()
    })
}

fn describe(name: &str, fact: &Fact) -> Result<ValueInfoProto> {
    let unknown = |error: demitasse_runtime::Error| error.within(format!("{name:?} cannot be declared"));
    let dim = fact.known_dims().map_err(unknown)?.iter().map(|size| Dimension {
        dim_value: size.known().map(|size| size as i64),
        dim_param: size.symbol_index().map(|_| size.to_string()),
        ..Dimension::default()
    });
    let tensor_type = Some(TypeTensor {
        elem_type: Some(data_type::to_onnx(fact.known_dtype().map_err(unknown)?)),
        shape: Some(TensorShapeProto { dim: dim.collect(), ..TensorShapeProto::default() }),
        ..TypeTensor::default()
    });
    let r#type = Some(TypeProto { tensor_type, ..TypeProto::default() });
    Ok(ValueInfoProto { name: Some(name.into()), r#type, ..ValueInfoProto::default() })
}

fn tensor(value: &Tensor) -> Result<TensorProto> {
    let mut proto = TensorProto {
        dims: value.shape().iter().map(|&size| size as i64).collect(),
        data_type: Some(data_type::to_onnx(value.dtype())),
        ..TensorProto::default()
    };
    match value.dtype() {
        DType::String => proto.string_data = value.to_vec()?,
        _ => proto.raw_data = Some(value.contiguous()?.as_bytes()?.to_vec()),
    }
    Ok(proto)
}

/// Marks all that the wires marked so far depend on.
fn mark_used(nodes: &[Node], used: &mut [bool]) {
    for node in nodes.iter().rev() {
        if node.outputs.iter().any(|&wire| used[wire]) {
            node.inputs.iter().flatten().for_each(|&wire| used[wire] = true);
            for (_, attribute) in &node.attributes {
                if let Attribute::Branch(inner, outputs) = attribute {
                    outputs.iter().for_each(|&wire| used[wire] = true);
                    mark_used(inner, used);
                }
            }
        }
    }
}

struct Writer<'a> {
    name: &'a dyn Fn(WireId) -> String,
    used: &'a [bool],
}

impl Writer<'_> {
    fn nodes(&self, nodes: &[Node]) -> Result<Vec<NodeProto>> {
        let write = |node: &Node| {
            Ok(NodeProto {
                op_type: Some(node.kind.clone()),
                input: node.inputs.iter().map(|input| input.map(self.name).unwrap_or_default()).collect(),
                output: node.outputs.iter().copied().map(self.name).collect(),
                attribute: node
                    .attributes
                    .iter()
                    .map(|(name, value)| self.attribute(name, value))
                    .collect::<Result<_>>()?,
                ..NodeProto::default()
            })
        };
        nodes.iter().filter(|node| node.outputs.iter().any(|&wire| self.used[wire])).map(write).collect()
    }

    fn attribute(&self, name: &str, value: &Attribute) -> Result<AttributeProto> {
        let typed = |kind| AttributeProto { name: Some(name.into()), r#type: Some(kind), ..AttributeProto::default() };
        Ok(match value {
            Attribute::Int(value) => AttributeProto { i: Some(*value), ..typed(attribute_type::INT) },
            Attribute::Float(value) => AttributeProto { f: Some(*value), ..typed(attribute_type::FLOAT) },
            Attribute::Text(value) => AttributeProto { s: Some(value.clone().into()), ..typed(attribute_type::STRING) },
            Attribute::Ints(values) => AttributeProto { ints: values.clone(), ..typed(attribute_type::INTS) },
            Attribute::Floats(values) => AttributeProto { floats: values.clone(), ..typed(attribute_type::FLOATS) },
            Attribute::Tensor(value) => AttributeProto { t: Some(tensor(value)?), ..typed(attribute_type::TENSOR) },
            Attribute::Branch(nodes, outputs) => {
                let output = outputs
                    .iter()
                    .map(|&wire| ValueInfoProto { name: Some((self.name)(wire)), ..ValueInfoProto::default() });
                let graph = GraphProto {
                    name: Some(name.into()),
                    node: self.nodes(nodes)?,
                    output: output.collect(),
                    ..GraphProto::default()
                };
                AttributeProto { g: Some(graph), ..typed(attribute_type::GRAPH) }
            }
        })
    }
}
