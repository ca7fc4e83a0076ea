//! Passes float32 from one computing node to the next, where the file has 16-bit floats between them.
//!
//! Each such node is computed in float32 anyway. Rounding in between would lose digits, and its two conversions would
//! keep the compiler from fusing the nodes. A `Cast` in the file always rounds.

use std::collections::HashMap;

use demitasse_ir::{Graph, ValueId};
use demitasse_ops::compose::{Fragment, Origin, op};
use demitasse_tensor::DType;

/// For each 16-bit result of a computing node, the float32 value that it was rounded from.
#[derive(Default)]
pub(super) struct Unrounded(HashMap<ValueId, ValueId>);

impl Unrounded {
    /// Notes the results of a computing node.
    pub fn note(&mut self, graph: &Graph, results: impl Iterator<Item = ValueId>, inputs: &[ValueId]) {
        for result in results.filter(|result| !inputs.contains(result)) {
            let Some(cast) = graph.writer(result).filter(|node| matches!(node.kind(), "Cast" | "onnx::Cast")) else {
                continue;
            };
            let is_narrow = matches!(graph.facts[result].dtype, Some(DType::F16 | DType::BF16));
            if is_narrow && graph.facts[cast.inputs[0]].dtype == Some(DType::F32) {
                self.0.insert(result, cast.inputs[0]);
            }
        }
    }

    /// Has a computing node's fragment read the float32 value wherever it would only widen the rounded one.
    pub fn substitute(&self, fragment: &mut Fragment, inputs: &mut [ValueId]) {
        let Fragment { values, parts, outputs, .. } = fragment;
        for (id, (origin, _)) in values.iter().enumerate() {
            let Origin::Input(position) = *origin else { continue };
            let Some(&wide) = self.0.get(&inputs[position]) else { continue };
            let readers: Vec<_> = parts.iter_mut().filter(|part| part.inputs.contains(&id)).collect();
            let only_widens = readers
                .iter()
                .all(|part| part.definition.kind() == "Cast" && values[part.outputs[0]].1.dtype == Some(DType::F32));
            if only_widens && !outputs.contains(&Some(id)) {
                readers.into_iter().for_each(|part| part.definition = op("Copy"));
                inputs[position] = wide;
            }
        }
    }
}
