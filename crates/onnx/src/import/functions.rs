//! Replaces each call of a function that the model defines with that function's nodes.

use std::collections::{HashMap, HashSet};

use demitasse_proto::onnx::{AttributeProto, FunctionProto, GraphProto, NodeProto};
use demitasse_runtime::{Error, Result, ensure, interrupt};

/// Calls nest no deeper. This is also what stops a function that calls itself.
const MAX_DEPTH: usize = 64;

/// A few lines of functions that each call the next twice would otherwise fill the memory.
const MAX_NODES: usize = 1 << 20;

/// The domain, the name and the overload, which together tell one function.
type Key = [String; 3];

fn key(parts: [&Option<String>; 3]) -> Key {
    parts.map(|part| part.clone().unwrap_or_default())
}

fn callee(node: &NodeProto) -> Key {
    key([&node.domain, &node.op_type, &node.overload])
}

fn subgraphs(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute.iter().flat_map(|attribute| &attribute.g)
}

/// Leaves no call of any of the `functions` in the graph, or in the graphs inside it.
pub(super) fn inline(graph: &mut GraphProto, functions: &[FunctionProto]) -> Result<()> {
    if functions.is_empty() {
        return Ok(());
    }
    let functions = functions.iter().map(|each| (key([&each.domain, &each.name, &each.overload]), each)).collect();
    let mut inliner = Inliner { functions, sizes: HashMap::new(), names: HashSet::new(), call_count: 0 };
    let size = inliner.inlined_size(&graph.node, 0)?;
    ensure!(size <= MAX_NODES, "its functions expand to more than {MAX_NODES} nodes");
    visit_names(graph, &mut |name| _ = inliner.names.insert(name.clone()));
    graph.node = inliner.expand(std::mem::take(&mut graph.node))?;
    Ok(())
}

/// Visits each place where a graph names a value.
fn visit_names(graph: &mut GraphProto, visit: &mut dyn FnMut(&mut String)) {
    let ports = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
    ports.filter_map(|port| port.name.as_mut()).for_each(&mut *visit);
    let sparse = graph.sparse_initializer.iter_mut().filter_map(|weight| weight.values.as_mut());
    graph.initializer.iter_mut().chain(sparse).filter_map(|weight| weight.name.as_mut()).for_each(&mut *visit);
    for node in &mut graph.node {
        node.input.iter_mut().chain(&mut node.output).for_each(&mut *visit);
        for inner in node.attribute.iter_mut().flat_map(|attribute| &mut attribute.g) {
            visit_names(inner, visit);
        }
    }
}

/// Gives each attribute that refers to one of the function's own its value. Without one, the attribute is dropped.
fn bind_attributes(nodes: &mut [NodeProto], given: &[&AttributeProto]) {
    for node in nodes {
        node.attribute.retain_mut(|attribute| {
            let Some(reference) = attribute.ref_attr_name.take().filter(|name| !name.is_empty()) else {
                attribute.g.iter_mut().for_each(|inner| bind_attributes(&mut inner.node, given));
                return true;
            };
            let Some(&value) = given.iter().find(|value| value.name.as_ref() == Some(&reference)) else { return false };
            *attribute = AttributeProto { name: attribute.name.take(), ..value.clone() };
            true
        });
    }
}

struct Inliner<'m> {
    functions: HashMap<Key, &'m FunctionProto>,
    /// For each function that has been measured, the number of nodes that a call becomes.
    sizes: HashMap<Key, usize>,
    /// The names of values that are taken.
    names: HashSet<String>,
    call_count: usize,
}

impl Inliner<'_> {
    fn inlined_size(&mut self, nodes: &[NodeProto], depth: usize) -> Result<usize> {
        let mut size = nodes.len();
        for node in nodes {
            size = size.saturating_add(self.call_size(node, depth)?);
            for inner in subgraphs(node) {
                size = size.saturating_add(self.inlined_size(&inner.node, depth)?);
            }
        }
        Ok(size)
    }

    /// The number of nodes that a call becomes, or zero if the node is no call.
    fn call_size(&mut self, node: &NodeProto, depth: usize) -> Result<usize> {
        let key = callee(node);
        let Some(&function) = self.functions.get(&key) else { return Ok(0) };
        let name = &key[1];
        if subgraphs(node).next().is_some() || function.attribute_proto.iter().any(|usual| usual.g.is_some()) {
            return Err(Error::unsupported(format!("the function {name:?} takes a graph, which cannot be imported")));
        }
        if let Some(&size) = self.sizes.get(&key) {
            return Ok(size);
        }
        ensure!(depth < MAX_DEPTH, "the function {name:?} calls itself, or lies more than {MAX_DEPTH} calls deep");
        let size = self.inlined_size(&function.node, depth + 1)?;
        self.sizes.insert(key, size);
        Ok(size)
    }

    fn expand(&mut self, mut pending: Vec<NodeProto>) -> Result<Vec<NodeProto>> {
        let mut expanded = Vec::new();
        pending.reverse();
        while let Some(mut node) = pending.pop() {
            interrupt::current().check()?;
            if let Some(&function) = self.functions.get(&callee(&node)) {
                pending.extend(self.instantiate(function, &node)?.into_iter().rev());
                continue;
            }
            for inner in node.attribute.iter_mut().flat_map(|attribute| &mut attribute.g) {
                inner.node = self.expand(std::mem::take(&mut inner.node))?;
            }
            expanded.push(node);
        }
        Ok(expanded)
    }

    /// The function's nodes, with the values and attributes of one call.
    fn instantiate(&mut self, function: &FunctionProto, call: &NodeProto) -> Result<Vec<NodeProto>> {
        let name = function.name.as_deref().unwrap_or_default();
        let found = [call.input.len(), call.output.len()];
        let most = [function.input.len(), function.output.len()];
        ensure!(
            found[0] <= most[0] && found[1] <= most[1],
            "a call of {name:?} has {found:?} inputs and outputs, but the function has {most:?}"
        );
        let mut body = GraphProto { node: function.node.clone(), ..GraphProto::default() };
        let mut renamed = HashMap::from([(String::new(), String::new())]);
        for (position, input) in function.input.iter().enumerate() {
            renamed.insert(input.clone(), call.input.get(position).cloned().unwrap_or_default());
        }
        let mut copies = Vec::new();
        for (output, target) in function.output.iter().zip(&call.output).filter(|(_, target)| !target.is_empty()) {
            // An output that is also an input, or an earlier output, has its name already.
            let source = renamed.entry(output.clone()).or_insert_with(|| target.clone());
            if source != target {
                let (input, output) = (vec![source.clone()], vec![target.clone()]);
                copies.push(NodeProto { op_type: Some("Identity".into()), input, output, ..NodeProto::default() });
            }
        }
        self.call_count += 1;
        let prefix = format!("{name}_{}", self.call_count);
        visit_names(&mut body, &mut |value| {
            let fresh = || self.fresh_name(format!("{prefix}/{value}"));
            *value = renamed.entry(value.clone()).or_insert_with(fresh).clone();
        });
        bind_attributes(&mut body.node, &Vec::from_iter(call.attribute.iter().chain(&function.attribute_proto)));
        body.node.extend(copies);
        Ok(body.node)
    }

    fn fresh_name(&mut self, mut name: String) -> String {
        while !self.names.insert(name.clone()) {
            name.push('_');
        }
        name
    }
}
