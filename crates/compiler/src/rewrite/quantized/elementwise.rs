//! Element-wise operators between quantisations work on the bytes.

use std::collections::HashMap;

use demitasse_ir::{Graph, NodeId, Patch, ValueId};
use demitasse_ops::compose::op;
use demitasse_ops::quantized::{DequantizeLinear, LookUpBytes, Step};
use demitasse_runtime::Value;
use demitasse_tensor::Tensor;

use super::channels::{TO_FIRST, TO_LAST, moved_from};
use super::epilogue::quantized_and_clamped;
use super::{constant, dequantized, inputs_of, may_have_same_shape, output, quantized, rank, written_by};

/// The most values that the formula of one table may have.
const MAX_VALUES: usize = 64;

/// Finds what values are for each of the 256 bytes that their one source can hold.
struct Tables<'g> {
    graph: &'g Graph,
    /// The bytes, and whether the formula reads them with the channels moved first.
    source: Option<(ValueId, bool)>,
    rank: usize,
    known: HashMap<ValueId, Tensor>,
    visits: usize,
}

impl Tables<'_> {
    fn of_bytes(&mut self, value: ValueId) -> Option<Tensor> {
        let moved = moved_from(self.graph, value);
        let bytes = moved.unwrap_or(value);
        let (source, table) = match written_by::<LookUpBytes>(self.graph, bytes) {
            Some((node, _)) => (node.inputs[0], constant(self.graph, node.inputs[1])?.clone()),
            None => (bytes, Tensor::vector(&Vec::from_iter(0..=u8::MAX))),
        };
        let source = (source, moved.is_some());
        (*self.source.get_or_insert(source) == source && rank(self.graph, value)? == self.rank).then_some(table)
    }

    fn of(&mut self, value: ValueId) -> Option<Tensor> {
        if let Some(constant) = constant(self.graph, value) {
            return constant.reshaped(&[]).ok();
        }
        if let Some(table) = self.known.get(&value) {
            return Some(table.clone());
        }
        self.visits += 1;
        let node = self.graph.writer(value).filter(|node| node.outputs.len() == 1 && node.blob_names.is_none())?;
        let declaration = node.operator.declaration();
        let reads_bytes = node.operator.arguments::<DequantizeLinear>().is_some();
        if self.visits > MAX_VALUES || !(reads_bytes || declaration.is_elementwise && declaration.is_pure) {
            return None;
        }
        let first = if reads_bytes { self.of_bytes(node.inputs[0]) } else { self.of(node.inputs[0]) }?;
        let table = self.apply(node, first)?;
        self.known.insert(value, table.clone());
        Some(table)
    }

    /// Runs a node on `first`, and on the tables of its other inputs.
    fn apply(&mut self, node: &demitasse_ir::Node, first: Tensor) -> Option<Tensor> {
        let mut inputs = vec![first];
        for &input in &node.inputs[1..] {
            inputs.push(self.of(input)?);
        }
        node.operator.evaluate(inputs).ok()?.first().and_then(Value::as_tensor).cloned()
    }
}

/// Any function of one tensor of bytes is a table, and is left out if it changes nothing.
pub(super) fn table(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (floats, _) = quantized(graph, node)?;
    let rank = rank(graph, output(graph, node)?)?;
    let mut tables = Tables { graph, source: None, rank, known: HashMap::new(), visits: 0 };
    let floats = tables.of(floats)?;
    let table = tables.apply(&graph[node], floats)?;
    let (source, is_moved) = tables.source?;
    let is_identity = table.as_slice::<u8>().ok()?.iter().copied().eq(0..=u8::MAX);
    Patch::replace(graph, [source], |[x]| {
        let y = if is_identity { x } else { x.combine("onnx::LookUpBytes", x.builder.constant(table)) };
        if is_moved { y.apply(TO_FIRST) } else { y }
    })
}

/// The sum of two tensors of bytes.
pub(super) fn sum(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (floats, rounding) = quantized_and_clamped(graph, node)?;
    let &[a, b] = inputs_of(graph, floats, "Add")? else { return None };
    let (a, a_rounding) = dequantized(graph, a)?;
    let (b, b_rounding) = dequantized(graph, b)?;
    if !may_have_same_shape(graph, a, b) {
        return None;
    }
    let is_moved = moved_from(graph, a).or(moved_from(graph, b)).is_some();
    let sum =
        op("onnx::AddBytes").with("a", Step(a_rounding)).with("b", Step(b_rounding)).with("rounding", Step(rounding));
    Patch::replace(graph, [a, b], |[a, b]| {
        if is_moved {
            a.builder.emit(sum, &[a.apply(TO_LAST), b.apply(TO_LAST)]).apply(TO_FIRST)
        } else {
            a.builder.emit(sum, &[a, b])
        }
    })
}
