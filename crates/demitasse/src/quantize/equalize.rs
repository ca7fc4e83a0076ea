//! Evens out the channels of the images between convolutions, by scaling the weights on both sides.
//!
//! The float results stay the same, and a run takes no longer.

use std::collections::{BTreeMap, HashSet};

use demitasse_runtime::Result;
use demitasse_runtime::onnx::{Node, WireId};
use demitasse_tensor::Tensor;

use super::calibration::{self, Channels, Statistics};
use super::layers::{self, Layer};
use super::net::{Net, input, reads};
use super::weights::Weights;
use super::{Example, Progress, balance};

/// The nodes whose result is scaled by a positive factor for each channel if all their inputs are.
const LINKS: &[&str] = &["Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu", "Sum"];

/// The convolutions around some images that links join.
#[derive(Default)]
struct Group {
    writers: Vec<Layer>,
    readers: Vec<Layer>,
}

/// The groups whose images nothing else writes or reads.
fn find_groups(net: &Net) -> Vec<Group> {
    let is_link = |node: &&Node| LINKS.contains(&&*node.kind) && node.outputs.len() == 1;
    let mut parents: Vec<WireId> = (0..net.blobs.len()).collect();
    let root = |parents: &[WireId], mut wire: WireId| {
        while parents[wire] != wire {
            wire = parents[wire];
        }
        wire
    };
    for node in net.nodes.iter().filter(is_link) {
        for wire in reads(node) {
            let own = root(&parents, wire);
            parents[own] = node.outputs[0];
        }
    }

    let mut groups: BTreeMap<WireId, Group> = BTreeMap::new();
    let mut positions = HashSet::new();
    for layer in layers::find(net).into_iter().filter(Layer::is_convolution) {
        let node = &net.nodes[layer.position];
        if let Some(wire) = layer.input
            && (input(node, 2).is_none() || net.floats(node, 2).is_some())
        {
            positions.insert(layer.position);
            groups.entry(root(&parents, wire)).or_default().readers.push(layer);
            groups.entry(root(&parents, node.outputs[0])).or_default().writers.push(layer);
        }
    }
    let others =
        net.nodes.iter().enumerate().filter(|(position, node)| !positions.contains(position) && !is_link(node));
    let touched = others.flat_map(|(_, node)| reads(node).into_iter().chain(node.outputs.iter().copied()));
    let terminals = net.inputs.iter().chain(&net.outputs).map(|terminal| terminal.wire);
    for wire in touched.chain(terminals).chain(net.constants.keys().copied()) {
        groups.remove(&root(&parents, wire));
    }
    // A sum could broadcast along the channels.
    let shape = |layer: &Layer| net.constants[&layer.weights].shape();
    let are_alike = |a: &Layer, b: &Layer| shape(a)[0] == shape(b)[0] && shape(a).len() == shape(b).len();
    let is_sound = |group: &Group| group.writers.iter().all(|layer| are_alike(layer, &group.writers[0]));
    groups.into_values().filter(|group| !group.readers.is_empty() && is_sound(group)).collect()
}

/// A convolution's weights as they are now.
fn weights<'n>(net: &'n Net, layer: &Layer) -> Weights<'n> {
    let wire = input(&net.nodes[layer.position], 1).unwrap_or(layer.weights);
    Weights { tensor: &net.constants[&wire], kind: layer.kind }
}

/// Multiplies each weight by what `factor` gives for its output and its input channel.
fn scale_weights(net: &mut Net, layer: &Layer, factor: impl Fn(usize, usize) -> f32) -> Result<()> {
    let weights = weights(net, layer);
    let mut values = Vec::with_capacity(weights.tensor.len());
    weights.for_each(|output, channel, value| values.push(value * factor(output, channel)))?;
    let scaled = Tensor::from_slice(weights.tensor.shape(), &values)?;
    net.nodes[layer.position].inputs[1] = Some(net.constant(scaled, layer.weights, ""));
    Ok(())
}

pub(super) fn equalize(net: &mut Net, examples: &[Example<'_>], progress: Progress<'_>) -> Result<()> {
    let groups = find_groups(net);
    let probes =
        |group: &Group| Vec::from_iter(group.readers.iter().filter_map(|layer| Some((layer.input?, Channels::Second))));
    let progress = |done| progress("balancing channels", done, examples.len());
    let statistics = calibration::measure(net, groups.iter().flat_map(probes), examples, progress)?;
    for group in &groups {
        let mut channels = vec![Statistics::default(); weights(net, &group.writers[0]).outputs()];
        for probe in probes(group) {
            channels.iter_mut().zip(&statistics[&probe]).for_each(|(channel, other)| channel.merge(other));
        }
        let readers: Vec<_> = group.readers.iter().map(|layer| weights(net, layer)).collect();
        let Some(factors) = balance::factors(&readers, &channels)? else { continue };
        for layer in &group.readers {
            scale_weights(net, layer, |_, channel| factors[channel].recip())?;
        }
        for layer in &group.writers {
            scale_weights(net, layer, |output, _| factors[output])?;
            if let Some(bias) = net.floats(&net.nodes[layer.position], 2) {
                let scaled: Vec<_> =
                    bias.to_vec::<f32>()?.iter().zip(&factors).map(|(bias, factor)| bias * factor).collect();
                net.nodes[layer.position].inputs[2] =
                    Some(net.constant(Tensor::vector(&scaled), layer.weights, "_bias"));
            }
        }
    }
    Ok(())
}
