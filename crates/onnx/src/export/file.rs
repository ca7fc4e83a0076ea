//! Writes a lowered graph as ONNX messages.

use std::collections::HashSet;

use demitasse_proto::onnx::{
    AttributeProto, Dimension, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, StringStringEntryProto,
    TensorProto, TensorShapeProto, TypeContainer, TypeProto, TypeTensor, ValueInfoProto, attribute_type, data_location,
};
use demitasse_runtime::onnx::{Attribute, Node, WireId};
use demitasse_runtime::{Container, Fact, Result, data_type};
use demitasse_tensor::{DType, Tensor};

use super::{Lowered, local_constants, versions};

/// Smaller constants stay in the model, where shape inference needs them.
const MIN_EXTERNAL_BYTES: usize = 1024;

/// Hands out each name once, since an ONNX value is written once and a blob many times.
#[derive(Default)]
pub(super) struct Names(HashSet<String>);

impl Names {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn claim(&mut self, wanted: &str, number: usize) -> String {
        let mut name = wanted.to_owned();
        while name.is_empty() || !self.0.insert(name.clone()) {
            name = format!("{name}_{number}");
        }
        name
    }
}

impl Lowered {
    /// The model. If a file is named for the weights, also the tensors whose bytes it must hold, one after the other.
    pub fn to_onnx(&self, external: Option<&str>) -> Result<(ModelProto, Vec<Tensor>)> {
        let mut taken = Names::default();
        let mut names = vec![None; self.blobs.len()];
        let mut result = GraphProto { name: Some("main".into()), ..GraphProto::default() };
        for port in &self.inputs {
            result.input.push(describe(names[port.wire].insert(taken.claim(&port.name, port.wire)), &port.fact)?);
        }
        let mut copies = Vec::new();
        for port in &self.outputs {
            let name = taken.claim(&port.name, port.wire);
            result.output.push(describe(&name, &port.fact)?);
            match &mut names[port.wire] {
                slot @ None if self.constants.iter().all(|(wire, _)| *wire != port.wire) => *slot = Some(name),
                _ => copies.push((port.wire, name)),
            }
        }
        let named = self.blobs.iter().enumerate().filter_map(|(wire, blob)| Some((wire, blob.as_deref()?)));
        for (wire, wanted) in named.chain((0..names.len()).map(|wire| (wire, ""))) {
            names[wire].get_or_insert_with(|| taken.claim(wanted, wire));
        }

        let name = |wire: WireId| names[wire].clone().unwrap_or_default();
        let mut outside = Vec::new();
        let mut offset = 0;
        for (wire, value) in &self.constants {
            let length = if value.dtype() == DType::String { 0 } else { value.len() * value.dtype().size() };
            let proto = match external.filter(|_| length >= MIN_EXTERNAL_BYTES) {
                Some(location) => {
                    outside.push(value.contiguous()?);
                    offset += length;
                    stored_outside(value, location, offset - length, length)
                }
                None => tensor(value)?,
            };
            result.initializer.push(TensorProto { name: Some(name(*wire)), ..proto });
        }
        result.node = Writer { name: &name }.nodes(&self.nodes)?;
        result.node.extend(copies.into_iter().map(|(wire, output)| NodeProto {
            op_type: Some("Identity".into()),
            input: vec![name(wire)],
            output: vec![output],
            ..NodeProto::default()
        }));
        local_constants::distribute(&mut result, &mut taken);
        versions::convert(&mut result, self.opset, &mut taken)?;
        let model = ModelProto {
            ir_version: Some(versions::ir_version(self.opset)?),
            producer_name: Some("demitasse".into()),
            producer_version: Some(env!("CARGO_PKG_VERSION").into()),
            opset_import: vec![OperatorSetIdProto { version: Some(self.opset), ..OperatorSetIdProto::default() }],
            graph: Some(result),
            ..ModelProto::default()
        };
        Ok((model, outside))
    }
}

fn describe(name: &str, fact: &Fact) -> Result<ValueInfoProto> {
    let unknown = |error: demitasse_runtime::Error| error.within(format!("{name:?} cannot be declared"));
    if fact.container.is_none() {
        fact.known_dims().map_err(unknown)?;
    }
    let r#type = Some(type_of(fact).map_err(unknown)?);
    Ok(ValueInfoProto { name: Some(name.into()), r#type, ..ValueInfoProto::default() })
}

fn type_of(fact: &Fact) -> Result<TypeProto> {
    let holding = |inner: &Fact| -> Result<_> {
        Ok(Some(Box::new(TypeContainer { elem_type: Some(type_of(inner)?), ..TypeContainer::default() })))
    };
    let mut result = TypeProto::default();
    match fact.container.as_deref() {
        Some(Container::Optional(content)) => result.optional_type = holding(content)?,
        Some(_) => result.sequence_type = holding(&fact.element())?,
        None => {
            let dimension = |size: &demitasse_tensor::Dim| Dimension {
                dim_value: size.known().map(|size| size as i64),
                dim_param: size.is_symbolic().then(|| size.to_string()),
                ..Dimension::default()
            };
            let dim = fact.dims.as_ref().map(|dims| dims.iter().map(dimension).collect());
            result.tensor_type = Some(TypeTensor {
                elem_type: Some(data_type::to_onnx(fact.known_dtype()?)),
                shape: dim.map(|dim| TensorShapeProto { dim, ..TensorShapeProto::default() }),
                ..TypeTensor::default()
            });
        }
    }
    Ok(result)
}

fn without_data(value: &Tensor) -> TensorProto {
    TensorProto {
        dims: value.shape().iter().map(|&size| size as i64).collect(),
        data_type: Some(data_type::to_onnx(value.dtype())),
        ..TensorProto::default()
    }
}

fn stored_outside(value: &Tensor, location: &str, offset: usize, length: usize) -> TensorProto {
    let entries = [("location", location.into()), ("offset", offset.to_string()), ("length", length.to_string())];
    let entry = |(key, value): (&str, String)| StringStringEntryProto {
        key: Some(key.into()),
        value: Some(value),
        ..StringStringEntryProto::default()
    };
    let external_data = entries.map(entry).into();
    let data_location = Some(data_location::EXTERNAL);
    TensorProto { external_data, data_location, ..without_data(value) }
}

pub(super) fn tensor(value: &Tensor) -> Result<TensorProto> {
    let mut proto = without_data(value);
    match value.dtype() {
        DType::String => proto.string_data = value.to_vec()?,
        _ => proto.raw_data = Some(value.contiguous()?.as_bytes()?.to_vec()),
    }
    Ok(proto)
}

struct Writer<'a> {
    name: &'a dyn Fn(WireId) -> String,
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
        nodes.iter().map(write).collect()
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
            Attribute::Texts(values) => {
                let strings = values.iter().map(|value| value.clone().into()).collect();
                AttributeProto { strings, ..typed(attribute_type::STRINGS) }
            }
            Attribute::Type(fact) => AttributeProto { tp: Some(type_of(fact)?), ..typed(attribute_type::TYPE_PROTO) },
            Attribute::Branch(nodes, outputs) => {
                AttributeProto { g: Some(self.sub_graph(name, nodes, outputs)?), ..typed(attribute_type::GRAPH) }
            }
            Attribute::Body(nodes, outputs, inputs) => {
                let mut body = self.sub_graph(name, nodes, outputs)?;
                body.input = self.untyped(inputs);
                // ONNX Runtime reads the ranks of the pass's number and of the condition. It infers the other types.
                for (input, dtype) in body.input.iter_mut().zip([DType::I64, DType::Bool]) {
                    input.r#type = Some(type_of(&Fact::new(dtype, [0usize; 0]))?);
                }
                AttributeProto { g: Some(body), ..typed(attribute_type::GRAPH) }
            }
        })
    }

    fn sub_graph(&self, name: &str, nodes: &[Node], outputs: &[WireId]) -> Result<GraphProto> {
        let output = self.untyped(outputs);
        Ok(GraphProto { name: Some(name.into()), node: self.nodes(nodes)?, output, ..GraphProto::default() })
    }

    fn untyped(&self, wires: &[WireId]) -> Vec<ValueInfoProto> {
        let named = |&wire: &WireId| ValueInfoProto { name: Some((self.name)(wire)), ..ValueInfoProto::default() };
        wires.iter().map(named).collect()
    }
}
