//! ONNX import: each node becomes a few operators of the graph, by the rule for its type.

mod deferred;
mod description;
mod flex_attention;
mod functions;
mod loops;
mod node;
mod rules;
mod scope;
mod small_integers;
mod tensors;

use std::collections::{BTreeSet, HashMap, HashSet};

use demitasse_ir::{Block, Graph, ValueId};
use demitasse_proto::onnx::{GraphProto, ModelProto};
use demitasse_runtime::{Error, Fact, Result, fail};

pub use self::description::Description;
pub use self::rules::importable_operators;
use self::scope::{Importer, Scope};
pub use self::tensors::ExternalData;

/// The operator sets whose differences the rules know. What only the earliest had is refused as an attribute.
const OPSETS: std::ops::RangeInclusive<i64> = 1..=29;

/// Before this version of the file format, every weight had to be listed as an input, and none could be replaced.
const FIRST_IR_WITH_OVERRIDES: i64 = 4;

/// The engine of a cast that rounds a result only because the file's tensors are 16 bits wide. It may be left out.
pub const IMPLICIT_ROUNDING: &str = "IMPLICIT";

/// An ONNX model as a graph.
pub struct Imported {
    /// Its outputs are the file's, and its facts hold the weights and what the file declares of each input.
    pub graph: Graph,
    /// The file's inputs that have no initializer.
    pub inputs: Vec<ValueId>,
    /// The weights whose values went into arguments, shapes or other weights. They cannot be given new ones.
    pub inlined: HashSet<ValueId>,
}

fn is_standard(domain: Option<&str>) -> bool {
    matches!(domain, None | Some("" | "ai.onnx"))
}

fn unknown_kinds(graph: &GraphProto, found: &mut BTreeSet<String>) {
    for node in &graph.node {
        let domain = node.domain.as_deref().unwrap_or_default();
        let kind = node.op_type.as_deref().unwrap_or_default();
        if !rules::is_importable(domain, kind) {
            found.insert(description::qualified_kind(node));
        }
        node.attribute.iter().flat_map(|attribute| &attribute.g).for_each(|inner| unknown_kinds(inner, found));
    }
}

/// Translates a model. `external` reads the tensors that are stored beside it.
pub fn import_onnx(model: ModelProto, external: &ExternalData<'_>) -> Result<Imported> {
    let Some(mut graph) = model.graph else { fail!("the ONNX model has no graph") };
    functions::inline(&mut graph, &model.functions)?;
    small_integers::resolve(&mut graph, &HashMap::new())?;
    let mut unknown = BTreeSet::new();
    unknown_kinds(&graph, &mut unknown);
    if !unknown.is_empty() {
        return Err(Error::unsupported(format!("these ONNX operators cannot be imported: {unknown:?}")));
    }
    // A function's operators must mean the same in the model's set. A model may also have no standard node at all.
    let mut sets = model.opset_import.iter().chain(model.functions.iter().flat_map(|function| &function.opset_import));
    let standard = sets.find(|set| is_standard(set.domain.as_deref()));
    let opset = match standard {
        None if graph.node.iter().all(|node| !is_standard(node.domain.as_deref())) => *OPSETS.end(),
        _ => standard.and_then(|set| set.version).unwrap_or(0),
    };
    if !OPSETS.contains(&opset) {
        return Err(Error::unsupported(format!("the operator set is {opset}, but one in {OPSETS:?} is wanted"))
            .help("onnx.version_converter converts between them"));
    }

    let sparse = graph.sparse_initializer.iter().filter_map(|weight| weight.values.as_ref());
    let weights: HashSet<_> = graph.initializer.iter().chain(sparse).filter_map(|weight| weight.name.clone()).collect();
    let mut overridable = HashSet::new();
    if model.ir_version >= Some(FIRST_IR_WITH_OVERRIDES) {
        overridable.extend(graph.input.iter().filter_map(|input| input.name.clone()));
    }
    let mut importer = Importer { graph: Graph::default(), inlined: HashSet::new(), overridable, opset, external };
    for name in graph.node.iter().flat_map(|node| &node.output).chain(&weights) {
        importer.graph.reserve_name(name);
    }
    let mut scope = Scope::default();
    let mut inputs = Vec::new();
    for input in std::mem::take(&mut graph.input) {
        let name = input.name.clone().unwrap_or_default();
        if !weights.contains(&name) {
            let fact = tensors::declared(&input).map_err(|error| error.within(format!("the input {name:?}")))?;
            let value = importer.graph.add_source(&name, fact);
            scope.values.insert(name, value);
            inputs.push(value);
        }
    }

    let names: Vec<_> = graph.output.iter().map(|output| output.name.clone().unwrap_or_default()).collect();
    let mut outputs = importer.add_graph(&mut scope, graph)?;
    for (output, name) in outputs.iter_mut().zip(&names) {
        if importer.graph.names[*output] != *name {
            let renamed = importer.graph.add_value(name, Fact::default());
            importer.copy(&mut scope, *output, renamed)?;
            *output = renamed;
        }
    }
    let Importer { mut graph, inlined, .. } = importer;
    graph.body = Block { nodes: scope.nodes, outputs };
    Ok(Imported { graph, inputs, inlined })
}
