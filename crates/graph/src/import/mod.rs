//! ONNX import: each node becomes Caffe2's operators where they do the same, and `onnx::…` operators elsewhere.

mod arithmetic;
mod attention;
mod builder;
mod idioms;
mod layers;
mod movement;
mod node;
mod reductions;
mod tensors;
mod value;
mod windows;

use std::collections::{BTreeSet, HashMap};

use demitasse_proto::NetDef;
use demitasse_proto::onnx::{GraphProto, ModelProto, NodeProto};
use demitasse_runtime::{Error, Fact, Registry, Result, ensure, fail, interrupt, truth};
use demitasse_tensor::{DType, Tensor};

use builder::Builder;
use node::Node;
pub use tensors::ExternalData;
use value::Val;

/// The operator sets whose differences the rules know. What only the earliest had is refused as an attribute.
const OPSETS: std::ops::RangeInclusive<i64> = 1..=29;

/// States a node's first output. It gives any others to [`Node::set`].
type Rule = for<'b> fn(&Node<'b>) -> Result<Val<'b>>;

/// Rules, each after the types of node that it is for.
type Rules = &'static [(&'static str, Rule)];

/// Rules that compute. For them, 16-bit floats are widened before and narrowed after.
const COMPUTING: [Rules; 5] = [arithmetic::RULES, attention::RULES, layers::RULES, reductions::RULES, windows::RULES];
const MOVING: [Rules; 2] = [arithmetic::CONVERSIONS, movement::RULES];

/// An ONNX model as a net.
#[allow(missing_docs)]
pub struct Imported {
    pub net: NetDef,
    pub weights: Vec<(String, Tensor)>,
    /// What the file declares of each input.
    pub inputs: Vec<(String, Fact)>,
}

/// The types of node that can be imported, sorted.
pub fn importable_operators() -> Vec<&'static str> {
    let names = COMPUTING.iter().chain(&MOVING).flat_map(|rules| rules.iter().flat_map(|rule| rule.0.split(' ')));
    names.chain(["If"]).collect::<BTreeSet<_>>().into_iter().collect()
}

fn find(tables: &[Rules], kind: &str) -> Option<Rule> {
    let mut rules = tables.iter().flat_map(|rules| rules.iter());
    rules.find(|(kinds, _)| kinds.split(' ').any(|known| known == kind)).map(|rule| rule.1)
}

fn is_standard(domain: Option<&str>) -> bool {
    matches!(domain, None | Some("" | "ai.onnx"))
}

fn unknown_kinds(graph: &GraphProto, known: &[&str], found: &mut BTreeSet<String>) {
    for node in &graph.node {
        let (domain, kind) = (node.domain.as_deref(), node.op_type.as_deref().unwrap_or_default());
        if !is_standard(domain) {
            found.insert(format!("{}.{kind}", domain.unwrap_or_default()));
        } else if !known.contains(&kind) {
            found.insert(kind.into());
        }
        node.attribute.iter().flat_map(|attribute| &attribute.g).for_each(|inner| unknown_kinds(inner, known, found));
    }
}

/// Translates a model. `external` reads the tensors that are stored beside it.
pub fn import_onnx(registry: &Registry, model: ModelProto, external: &ExternalData<'_>) -> Result<Imported> {
    let Some(mut graph) = model.graph else { fail!("the ONNX model has no graph") };
    let mut unknown = BTreeSet::new();
    unknown_kinds(&graph, &importable_operators(), &mut unknown);
    if !unknown.is_empty() {
        return Err(Error::unsupported(format!("these ONNX operators cannot be imported: {unknown:?}")));
    }
    let standard = model.opset_import.iter().find(|set| is_standard(set.domain.as_deref()));
    let opset = standard.and_then(|set| set.version).unwrap_or(0);
    if !OPSETS.contains(&opset) {
        return Err(Error::unsupported(format!("the operator set is {opset}, but one in {OPSETS:?} is wanted"))
            .help("onnx.version_converter converts between them"));
    }

    let builder = Builder::new(registry);
    let mut scope = Scope { builder: &builder, opset, external, values: HashMap::new() };
    let (declared, mut inputs) = (std::mem::take(&mut graph.input), Vec::new());
    for input in &declared {
        let name = input.name.clone().unwrap_or_default();
        // Old files list their weights among the inputs.
        if !graph.initializer.iter().any(|weight| weight.name == input.name) {
            let fact = tensors::declared(input).map_err(|error| error.within(format!("the input {name:?}")))?;
            scope.bind(&name, builder.source(fact.clone()));
            inputs.push((name, fact));
        }
    }
    let names: Vec<_> = graph.output.iter().map(|output| output.name.clone().unwrap_or_default()).collect();
    let outputs = scope.graph(graph)?;
    let outputs: Vec<_> = outputs.into_iter().zip(&names).map(|(value, name)| value.named(name)).collect();
    let (op, weights) = builder.finish(&outputs)?;
    let external_input = inputs.iter().map(|(name, _)| name.clone()).collect();
    let net = NetDef { name: Some("onnx".into()), op, external_input, external_output: names, ..NetDef::default() };
    Ok(Imported { net, weights, inputs })
}

/// The values that a graph's nodes can name.
#[derive(Clone)]
struct Scope<'b> {
    builder: &'b Builder<'b>,
    opset: i64,
    external: &'b ExternalData<'b>,
    values: HashMap<String, Val<'b>>,
}

impl<'b> Scope<'b> {
    fn bind(&mut self, name: &str, value: Val<'b>) {
        let is_shared_weight = value.constant().is_some() && value.name().is_some();
        self.values.insert(name.into(), if is_shared_weight { value } else { value.named(name) });
    }

    fn get(&self, name: &str) -> Result<Val<'b>> {
        self.values
            .get(name)
            .copied()
            .ok_or_else(|| Error::new(format!("{name:?} is read, but nothing writes it before")))
    }

    /// Adds a graph's weights and nodes, and returns its outputs.
    fn graph(&mut self, graph: GraphProto) -> Result<Vec<Val<'b>>> {
        for weight in graph.initializer {
            let name = weight.name.clone().unwrap_or_default();
            let tensor =
                tensors::read(weight, self.external).map_err(|error| error.within(format!("the weight {name:?}")))?;
            self.bind(&name, self.builder.constant(tensor));
        }
        for (index, node) in graph.node.into_iter().enumerate() {
            interrupt::current().check()?;
            let (kind, names) = (node.op_type.clone().unwrap_or_default(), node.output.clone());
            self.builder.name_after(names.first().map_or("", String::as_str));
            let outputs = self.node(&kind, node).and_then(|outputs| self.builder.check().map(|()| outputs));
            let place = || format!("ONNX node {index} ({kind}, writes {:?})", names.first().map_or("", String::as_str));
            let outputs = outputs.map_err(|error| error.within(place()))?;
            for (position, name) in names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
                let lacking = || Error::unsupported(format!("its output {name:?} cannot be imported")).within(place());
                self.bind(name, outputs.get(position).copied().flatten().ok_or_else(lacking)?);
            }
        }
        graph.output.iter().map(|output| self.get(output.name.as_deref().unwrap_or_default())).collect()
    }

    fn node(&self, kind: &str, proto: NodeProto) -> Result<Vec<Option<Val<'b>>>> {
        let inputs = proto.input.iter().map(|name| (!name.is_empty()).then(|| self.get(name)).transpose());
        let mut node = Node::new(self, kind, inputs.collect::<Result<_>>()?, proto);
        let (rule, narrow) = match find(&COMPUTING, kind) {
            _ if kind == "If" => return self.branches(&node),
            Some(rule) => (Some(rule), node.widen_inputs()),
            None => (find(&MOVING, kind), None),
        };
        let first = rule.ok_or_else(|| Error::unsupported("it cannot be imported"))?(&node)?;
        node.set(0, first);
        let narrowed =
            |value: Val<'b>| narrow.filter(|_| value.is(DType::F32)).map_or(value, |dtype| value.cast(dtype));
        Ok(node.finish()?.into_iter().map(|output| output.map(narrowed)).collect())
    }

    fn branches(&self, node: &Node<'b>) -> Result<Vec<Option<Val<'b>>>> {
        let (condition, graphs) = (node.input(0)?, [node.graph("then_branch")?, node.graph("else_branch")?]);
        ensure!(graphs[0].output.len() == graphs[1].output.len(), "its branches differ in their number of outputs");
        let [then, otherwise] = graphs.map(|graph| move || self.clone().graph(graph));
        // What the declared shapes decide is decided now, since the other branch may well fail for them.
        let outputs = match condition.fact().value.map(|value| truth(&value, "of an If")).transpose()? {
            Some(true) => then()?,
            Some(false) => otherwise()?,
            None => self.builder.branch(condition, then, otherwise)?,
        };
        Ok(outputs.into_iter().map(Some).collect())
    }
}
