//! Finds the steps of a net that can run compiled.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use demitasse_ir::{Graph, Surroundings};
use demitasse_ops::roles::{Roles, WorkspaceRoles};
use demitasse_runtime::{Blob, CompiledRegion, Net, Step};

use super::{Input, NetRegion, Output, Usage};
use crate::model::Uses;

/// The most elements of an input that is taken for a constant although it is no layer's weight.
const MAX_CONSTANT: usize = 4096;
/// A tensor with more elements that no layer reads is a table. A region would hold on to it, and so make the next
/// update copy all of it.
const MIN_TABLE: usize = 1 << 20;

/// The regions of a net. Each begins with a convolution, since other operators gain little from being compiled.
pub fn find_regions(net: &Net) -> Vec<Box<dyn CompiledRegion>> {
    let steps = net.steps();
    let mut regions: Vec<Box<dyn CompiledRegion>> = Vec::new();
    let Some(blobs) = steps.iter().any(|step| step.operator().convolves()).then(|| Blobs::of(net)).flatten() else {
        return regions;
    };
    let mut start = 0;
    while start < steps.len() {
        let length = if steps[start].operator().convolves() { blobs.region_length(&steps[start..]) } else { 0 };
        if length > 1
            && let Some(region) = blobs.region(net, start..start + length)
        {
            regions.push(Box::new(region));
        }
        start += length.max(1);
    }
    regions
}

/// How a net uses its blobs.
struct Blobs<'a> {
    by_name: HashMap<&'a str, &'a Blob>,
    written: HashSet<&'a str>,
    /// The positions of the first step that reads each blob, and of the last.
    readers: HashMap<&'a str, (usize, usize)>,
}

fn names(names: &[String]) -> impl Iterator<Item = &str> {
    names.iter().map(String::as_str)
}

fn element_count(blob: &Blob) -> usize {
    blob.try_read().and_then(|value| Some(value.parts()?.0.len())).unwrap_or(0)
}

impl<'a> Blobs<'a> {
    /// `None` if one blob goes by two names, which a graph would take for two blobs.
    fn of(net: &'a Net) -> Option<Self> {
        let mut blobs = Self { by_name: HashMap::new(), written: HashSet::new(), readers: HashMap::new() };
        for (position, step) in net.steps().iter().enumerate() {
            let definition = step.operator().definition();
            blobs.by_name.extend(names(&definition.input).zip(step.inputs()));
            blobs.by_name.extend(names(&definition.output).zip(step.outputs()));
            blobs.written.extend(names(&definition.output));
            names(&definition.input)
                .for_each(|name| blobs.readers.entry(name).or_insert((position, position)).1 = position);
        }
        let distinct: HashSet<_> = blobs.by_name.values().map(|blob| blob.id()).collect();
        (distinct.len() == blobs.by_name.len()).then_some(blobs)
    }

    /// How many of the first steps make a region.
    fn region_length(&self, steps: &'a [Step]) -> usize {
        let mut inputs = HashSet::new();
        let mut written = HashSet::new();
        let joins = |step: &&'a Step| {
            let operator = step.operator();
            let declaration = operator.declaration();
            let definition = operator.definition();
            let is_plain = (declaration.is_pure || operator.is_identity()) && !declaration.needs_workspace();
            if !is_plain || declaration.shares_memory() || definition.output.is_empty() {
                return false;
            }
            for (position, name) in names(&definition.input).enumerate().filter(|(_, name)| !written.contains(name)) {
                let is_weight = operator.is_weight(position);
                let takes_images = operator.convolves() || operator.keeps_channels();
                let is_table = !is_weight && !takes_images && element_count(self.by_name[name]) >= MIN_TABLE;
                if is_table || (is_weight && self.written.contains(name)) {
                    return false;
                }
                inputs.insert(name);
            }
            written.extend(names(&definition.output));
            // Only a step by itself updates a blob while no other thread can.
            !names(&definition.output).any(|name| inputs.contains(name))
        };
        steps.iter().take_while(joins).count()
    }

    fn region(&self, net: &Net, steps: Range<usize>) -> Option<NetRegion> {
        let definitions = net.steps()[steps.clone()].iter().map(|step| step.operator().definition().clone());
        let graph = Graph::from_operators(definitions.collect(), &Surroundings::default()).ok()?;
        let uses = Uses::new(&graph);
        let input = |&source: &usize| {
            let name = graph.names[source].as_str();
            let blob = self.by_name[name].clone();
            let usage = if self.written.contains(name) || uses.is_first_operand(source) && !uses.becomes_weight(source)
            {
                Usage::Variable
            } else if uses.becomes_weight(source) {
                Usage::Weight
            } else if element_count(&blob) <= MAX_CONSTANT {
                Usage::Constant
            } else {
                Usage::Variable
            };
            (Input { blob, source }, usage)
        };
        let inputs = graph.sources.iter().map(input).collect();

        let reader_counts = graph.count_readers();
        let declared: HashSet<_> = names(&net.header().external_output).collect();
        let mut outputs = Vec::new();
        for node in graph.body.nodes.iter().map(|&node| &graph[node]) {
            for (position, &value) in node.outputs.iter().enumerate() {
                let name = graph.names[value].as_str();
                let is_read_outside =
                    self.readers.get(name).is_some_and(|(first, last)| !steps.contains(first) || !steps.contains(last));
                let is_result = position == 0 && reader_counts[value] == 0;
                if graph.blob(name) == Some(value) {
                    let is_read = is_read_outside || is_result || declared.contains(name);
                    outputs.push(Output { blob: self.by_name[name].clone(), value, is_read });
                }
            }
        }
        Some(NetRegion::new(steps, graph, inputs, outputs))
    }
}
