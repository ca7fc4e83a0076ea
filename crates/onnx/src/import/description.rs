//! What an ONNX file says of itself, whether or not it can be imported.

use std::collections::{BTreeSet, HashSet};

use demitasse_proto::onnx::{GraphProto, ModelProto, NodeProto, ValueInfoProto};
use demitasse_proto::{Argument, NetDef, OperatorDef};
use demitasse_runtime::Fact;

use super::{is_standard, rules, tensors};

/// An ONNX file without its tensors and attributes.
#[derive(Clone, Default)]
pub struct Description {
    /// The file's own fields, such as its producer and its metadata. It has no graph.
    pub header: ModelProto,
    /// The graph's `doc_string`.
    pub graph_doc: String,
    /// The graph's name and nodes, under the file's own names. A sub-graph is a net in an argument.
    pub net: NetDef,
    /// The inputs that have no initializer, as they are declared.
    pub inputs: Vec<(String, Fact)>,
    /// The inputs that have one.
    pub inputs_with_defaults: Vec<(String, Fact)>,
    /// The outputs, as they are declared.
    pub outputs: Vec<(String, Fact)>,
    /// The shape of each initializer, and of each tensor that a `Constant` node holds.
    pub weights: Vec<(String, Vec<i64>)>,
    /// The types of node that are neither importable nor functions of the file.
    pub unsupported: BTreeSet<String>,
}

/// The type of a node, after its domain unless that is ONNX's own.
pub(super) fn qualified_kind(node: &NodeProto) -> String {
    let kind = node.op_type.as_deref().unwrap_or_default();
    match node.domain.as_deref() {
        Some(domain) if !is_standard(Some(domain)) => format!("{domain}.{kind}"),
        _ => kind.into(),
    }
}

fn port(value: &ValueInfoProto) -> (String, Fact) {
    (value.name.clone().unwrap_or_default(), tensors::declared(value).unwrap_or_default())
}

impl Description {
    /// Describes a model.
    pub fn of(model: &ModelProto) -> Self {
        let header = ModelProto {
            ir_version: model.ir_version,
            producer_name: model.producer_name.clone(),
            producer_version: model.producer_version.clone(),
            domain: model.domain.clone(),
            model_version: model.model_version,
            doc_string: model.doc_string.clone(),
            opset_import: model.opset_import.clone(),
            metadata_props: model.metadata_props.clone(),
            ..ModelProto::default()
        };
        let mut description = Self { header, ..Self::default() };
        let Some(graph) = &model.graph else { return description };
        description.net = description.add_graph(graph, model);
        description.graph_doc = graph.doc_string.clone().unwrap_or_default();
        description.outputs = graph.output.iter().map(port).collect();
        let weights: HashSet<_> = description.weights.iter().map(|(name, _)| name).collect();
        (description.inputs_with_defaults, description.inputs) =
            graph.input.iter().map(port).partition(|(name, _)| weights.contains(name));
        description
    }

    /// Notes a graph's weights and unsupported nodes, and returns it as a net.
    fn add_graph(&mut self, graph: &GraphProto, model: &ModelProto) -> NetDef {
        for weight in &graph.initializer {
            self.weights.push((weight.name.clone().unwrap_or_default(), weight.dims.clone()));
        }
        for weight in &graph.sparse_initializer {
            let name = weight.values.as_ref().and_then(|values| values.name.clone());
            self.weights.push((name.unwrap_or_default(), weight.dims.clone()));
        }
        NetDef {
            name: graph.name.clone(),
            op: graph.node.iter().map(|node| self.add_node(node, model)).collect(),
            external_output: graph.output.iter().filter_map(|output| output.name.clone()).collect(),
            ..NetDef::default()
        }
    }

    fn add_node(&mut self, node: &NodeProto, model: &ModelProto) -> OperatorDef {
        let kind = qualified_kind(node);
        let is_function =
            model.functions.iter().any(|each| (&each.domain, &each.name) == (&node.domain, &node.op_type));
        let domain = node.domain.as_deref().unwrap_or_default();
        if !is_function && !rules::is_importable(domain, node.op_type.as_deref().unwrap_or_default()) {
            self.unsupported.insert(kind.clone());
        }
        let is_given = |name: &&String| !name.is_empty();
        let mut operator =
            OperatorDef::new(&kind, node.input.iter().filter(is_given), node.output.iter().filter(is_given));
        for attribute in &node.attribute {
            if let Some(graph) = &attribute.g {
                let net = self.add_graph(graph, model);
                operator.arg.push(Argument {
                    name: attribute.name.clone(),
                    n: Some(net.into()),
                    ..Argument::default()
                });
            }
            if let (Some(tensor), [name], "Constant") = (&attribute.t, &node.output[..], kind.as_str()) {
                self.weights.push((name.clone(), tensor.dims.clone()));
            }
        }
        operator
    }
}
