//! Puts `QuantizeLinear` and `DequantizeLinear` around a net's layers.

use std::collections::{BTreeMap, HashMap};

use demitasse_runtime::Result;
use demitasse_runtime::onnx::{Node, WireId};
use demitasse_tensor::{DType, Tensor};

use super::calibration::{self, Channels, Grid, Histogram, Statistics};
use super::layers::{self, Layer, stored_wires};
use super::net::{Net, input};
use super::weights::{Input, Rounded, Weights};
use super::{Example, Narrower, Progress, balance};

pub(super) struct Int8<'a> {
    net: &'a Net,
    layers: Vec<Layer>,
    rounded: Vec<Rounded>,
    grids: BTreeMap<WireId, Grid>,
    /// The factors for the channels of the inputs that are balanced.
    factors: HashMap<WireId, Vec<f32>>,
}

fn weights<'n>(net: &'n Net, layer: &Layer) -> Weights<'n> {
    Weights { tensor: &net.constants[&layer.weights], kind: layer.kind }
}

fn probe(layer: &Layer) -> Option<(WireId, Channels)> {
    Some((layer.input?, if layer.is_convolution() { Channels::Second } else { Channels::Last }))
}

/// The bias of a layer whose node can take it as int32. A convolution without one gets zeros.
fn bias(net: &Net, layer: &Layer) -> Option<Vec<f32>> {
    let node = &net.nodes[layer.position];
    let outputs = weights(net, layer).outputs();
    if layer.is_convolution() && input(node, 2).is_none() {
        return Some(vec![0.0; outputs]);
    }
    let bias = net.floats(node, 2).filter(|bias| bias.shape() == [outputs])?.to_vec::<f32>().ok()?;
    bias.iter().all(|value| value.is_finite()).then_some(bias)
}

impl<'a> Int8<'a> {
    /// Calibrates the activations, and rounds the weights.
    pub fn new(net: &'a Net, examples: &[Example<'_>], progress: Progress<'_>) -> Result<Self> {
        let layers = layers::find(net);
        let stored = stored_wires(net, &layers, &vec![true; layers.len()]);
        let owner = |wire: WireId| stored.get(&wire).copied().unwrap_or(wire);
        let wires: Vec<_> = stored.keys().copied().chain(layers.iter().filter_map(|layer| layer.input)).collect();
        let probes = wires.iter().map(|&wire| (owner(wire), Channels::None)).chain(layers.iter().filter_map(probe));
        let first_pass = |done| progress("calibrating", done, 2 * examples.len());
        let statistics = calibration::measure(net, probes, examples, first_pass)?;

        let mut factors = HashMap::new();
        let mut histograms = BTreeMap::new();
        for (&(wire, _), whole) in statistics.iter().filter(|(probe, _)| probe.1 == Channels::None) {
            let mut histogram = Histogram::new(whole, vec![1.0]);
            let readers: Vec<_> = layers.iter().filter(|layer| layer.input == Some(wire)).collect();
            if !stored.contains_key(&wire)
                && !readers.iter().any(|layer| layer.is_convolution())
                && let Some(channels) = statistics.get(&(wire, Channels::Last))
                && let Some(found) =
                    balance::factors(&Vec::from_iter(readers.iter().map(|layer| weights(net, layer))), channels)?
            {
                histogram = Histogram::new(channels, found.clone());
                factors.insert(wire, found);
            }
            histograms.insert(wire, histogram);
        }
        let grids = calibration::choose_grids(net, histograms, examples, progress)?;
        let grids: BTreeMap<_, _> = wires.iter().map(|&wire| (wire, grids[&owner(wire)])).collect();

        let round = |layer: &Layer| {
            let weights = weights(net, layer);
            let Some(probe) = probe(layer) else {
                let width = weights.tensor.shape()[1];
                return weights.round(&Input { scale: 1.0, factors: vec![1.0; width], means: vec![0.0; width] }, None);
            };
            let means: Vec<_> = statistics[&probe].iter().map(Statistics::mean).collect();
            let factors = factors.get(&probe.0).cloned().unwrap_or_else(|| vec![1.0; means.len()]);
            weights.round(&Input { scale: grids[&probe.0].scale, factors, means }, bias(net, layer))
        };
        let rounded = layers.iter().map(round).collect::<Result<_>>()?;
        Ok(Self { net, layers, rounded, grids, factors })
    }

    /// Adds the nodes that round a wire to bytes, and returns the floats that those stand for.
    fn add_pair(&self, net: &mut Net, wire: WireId) -> WireId {
        let mut floats = wire;
        if let Some(factors) = self.factors.get(&wire) {
            let factors = net.constant(Tensor::vector(factors), wire, "_factors");
            let balanced = net.wire(wire, "_balanced");
            floats = net.add("Mul", &[wire, factors], Vec::new(), balanced);
        }
        let grid = self.grids[&wire];
        let scale = net.constant(Tensor::scalar(grid.scale), wire, "_scale");
        let zero_point = net.constant(Tensor::scalar(grid.zero_point), wire, "_zero_point");
        let bytes = net.wire(wire, "_quantized");
        let result = net.wire(wire, "_dequantized");
        net.add("QuantizeLinear", &[floats, scale, zero_point], Vec::new(), bytes);
        net.add("DequantizeLinear", &[bytes, scale, zero_point], Vec::new(), result)
    }

    /// Makes a product read its rounded weights and bias.
    fn add_weights(&self, net: &mut Net, node: &mut Node, index: usize, input_scale: f32) -> Result<()> {
        let layer = &self.layers[index];
        let Rounded { integers, scales, bias } = &self.rounded[index];
        let mut dequantized = |integers: Tensor, scales: &[f32], axis: usize, part: &str| -> Result<_> {
            let zeros = Tensor::zeros(integers.dtype(), &[scales.len()])?;
            let parts = [(integers, "quantized"), (Tensor::vector(scales), "scale"), (zeros, "zero_point")];
            let inputs = parts.map(|(tensor, name)| net.constant(tensor, layer.weights, &format!("{part}_{name}")));
            let result = net.wire(layer.weights, part);
            Ok(Some(net.add("DequantizeLinear", &inputs, vec![("axis", axis.into())], result)))
        };
        node.inputs[1] = dequantized(integers.clone(), scales, weights(self.net, layer).output_axis(), "")?;
        if let Some(bias) = bias {
            let scales: Vec<_> = scales.iter().map(|scale| scale * input_scale).collect();
            node.inputs.splice(2.., [dequantized(Tensor::vector(bias), &scales, 0, "_bias")?]);
        }
        Ok(())
    }

    /// Picks rows of bytes and their scales, so that the whole table is never widened.
    fn add_look_up(&self, net: &mut Net, node: &Node, index: usize) -> Result<()> {
        let table = self.layers[index].weights;
        let Rounded { integers, scales, .. } = &self.rounded[index];
        let scales = Tensor::from_slice(&[scales.len(), 1], scales)?;
        let [bytes, scales] = [(integers.clone(), "_quantized"), (scales, "_scale")].map(|(tensor, suffix)| {
            let whole = net.constant(tensor, table, suffix);
            let rows = net.wire(whole, "_rows");
            net.nodes.push(Node { inputs: vec![Some(whole), input(node, 1)], outputs: vec![rows], ..node.clone() });
            rows
        });
        let floats = net.wire(table, "_rows");
        net.add("Cast", &[bytes], vec![("to", DType::F32.into())], floats);
        net.add("Mul", &[floats, scales], Vec::new(), node.outputs[0]);
        Ok(())
    }
}

impl Narrower for Int8<'_> {
    fn layers(&self) -> Vec<(usize, WireId)> {
        self.layers.iter().map(|layer| (layer.position, layer.weights)).collect()
    }

    fn narrowed(&self, chosen: &[bool]) -> Result<Net> {
        let stored = stored_wires(self.net, &self.layers, chosen);
        let mut net = self.net.clone();
        // For each wire that has been rounded, the result.
        let mut rounded = HashMap::new();
        let mut layers = self.layers.iter().enumerate().filter(|(index, _)| chosen[*index]).peekable();
        for (position, mut node) in std::mem::take(&mut net.nodes).into_iter().enumerate() {
            for wire in node.inputs.iter_mut().flatten().filter(|wire| stored.contains_key(wire)) {
                *wire = rounded[wire];
            }
            // Other runtimes have a quantised form only of `Add`.
            if node.kind == "Sum" && node.inputs.len() == 2 {
                node.kind = "Add".into();
            }
            if let Some((index, layer)) = layers.next_if(|(_, layer)| layer.position == position) {
                let Some(wire) = layer.input else {
                    self.add_look_up(&mut net, &node, index)?;
                    continue;
                };
                node.inputs[0] = Some(*rounded.entry(wire).or_insert_with(|| self.add_pair(&mut net, wire)));
                self.add_weights(&mut net, &mut node, index, self.grids[&wire].scale)?;
            }
            let result = node.outputs[0];
            net.nodes.push(node);
            if stored.contains_key(&result) {
                rounded.insert(result, self.add_pair(&mut net, result));
            }
        }
        Ok(net)
    }
}
