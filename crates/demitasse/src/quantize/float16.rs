//! Stores weights as float16, each with a cast to float32 before its layer.

use std::collections::HashMap;

use demitasse_runtime::Result;
use demitasse_runtime::onnx::WireId;
use demitasse_tensor::{DType, Tensor, f16};

use super::Narrower;
use super::net::{Net, input};

/// The types of layer, with the positions of their weights.
const LAYERS: &[(&str, &[usize])] = &[
    ("Conv", &[1]),
    ("ConvTranspose", &[1]),
    ("Gather", &[0]),
    ("Gemm", &[0, 1]),
    ("GRU", &[1, 2]),
    ("LSTM", &[1, 2]),
    ("MatMul", &[0, 1]),
    ("RNN", &[1, 2]),
];

pub(super) struct Float16<'a> {
    net: &'a Net,
    /// The position of a node, and the wire of its weights.
    layers: Vec<(usize, WireId)>,
}

/// Whether a tensor is a matrix or more, and has no finite number that float16 would make infinite.
fn fits(weights: &Tensor) -> bool {
    let overflows = |value: &f32| value.is_finite() && value.abs() > f16::MAX.to_f32();
    weights.rank() > 1 && weights.to_vec::<f32>().is_ok_and(|values| !values.iter().any(overflows))
}

impl<'a> Float16<'a> {
    pub fn new(net: &'a Net) -> Self {
        let mut layers = Vec::new();
        for (position, node) in net.nodes.iter().enumerate() {
            let places = LAYERS.iter().filter(|(kind, _)| *kind == node.kind).flat_map(|(_, places)| *places);
            let places = places.filter(|&&place| net.floats(node, place).is_some_and(fits));
            layers.extend(places.filter_map(|&place| Some((position, input(node, place)?))));
        }
        Self { net, layers }
    }
}

impl Narrower for Float16<'_> {
    fn layers(&self) -> Vec<(usize, WireId)> {
        self.layers.clone()
    }

    fn narrowed(&self, chosen: &[bool]) -> Result<Net> {
        let mut net = self.net.clone();
        let mut halves = HashMap::new();
        let mut layers =
            self.layers.iter().zip(chosen).filter_map(|(layer, &is_chosen)| is_chosen.then_some(layer)).peekable();
        let to_float32 = || vec![("to", DType::F32.into())];
        for (position, mut node) in std::mem::take(&mut net.nodes).into_iter().enumerate() {
            let mut late_cast = None;
            while let Some(&(_, weights)) = layers.next_if(|layer| layer.0 == position) {
                let half = match halves.get(&weights) {
                    Some(&half) => half,
                    None => net.constant(net.constants[&weights].cast(DType::F16)?, weights, "_float16"),
                };
                halves.insert(weights, half);
                // Only the rows that are picked from a table are widened.
                let replacement = if node.kind == "Gather" {
                    let rows = net.wire(weights, "_rows");
                    late_cast = Some((rows, std::mem::replace(&mut node.outputs[0], rows)));
                    half
                } else {
                    let wide = net.wire(weights, "_float32");
                    net.add("Cast", &[half], to_float32(), wide)
                };
                node.inputs.iter_mut().flatten().filter(|wire| **wire == weights).for_each(|wire| *wire = replacement);
            }
            net.nodes.push(node);
            if let Some((rows, result)) = late_cast {
                net.add("Cast", &[rows], to_float32(), result);
            }
        }
        Ok(net)
    }
}
