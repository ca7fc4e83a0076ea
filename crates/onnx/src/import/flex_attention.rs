//! `FlexAttention`, in which a graph may change the scores, and another the probabilities.

use demitasse_ir::ValueId;
use demitasse_ops::compose::Val;
use demitasse_proto::onnx::NodeProto;
use demitasse_runtime::{Result, ensure, fail};
use demitasse_tensor::DType;

use super::loops::Attributes;
use super::scope::{Importer, Scope};
use super::{rules, tensors};

pub(super) fn is_flex_attention(domain: &str, kind: &str) -> bool {
    domain == "ai.onnx.preview" && kind == "FlexAttention"
}

/// The keys or the values, with a head for each head of the queries.
fn for_each_head<'b>(x: Val<'b>, queries: Val<'b>) -> Val<'b> {
    x.gather(1, queries.size(1).count_up() / (queries.size(1) / x.size(1)))
}

/// A tensor that must have four axes, even if the file does not declare that.
fn with_four_axes(x: Val<'_>) -> Val<'_> {
    if x.rank().is_ok() { x } else { x.reshape(&[0; 4]) }
}

/// The type that a value is computed in.
fn widened(x: Val<'_>) -> Val<'_> {
    if x.is(DType::F64) { x } else { x.cast(DType::F32) }
}

impl Importer<'_> {
    pub(super) fn add_flex_attention(
        &mut self,
        scope: &mut Scope,
        proto: NodeProto,
        inputs: &[Option<ValueId>],
    ) -> Result<ValueId> {
        let &[Some(queries), Some(keys), Some(values)] = inputs else { fail!("three inputs are wanted") };
        let mut attributes = Attributes(proto);
        let scale = attributes.take("scale").and_then(|attribute| attribute.f);
        let precision = attributes.take("softmax_precision").and_then(|attribute| attribute.i);
        let precision = precision.map(tensors::element_type).transpose()?;
        let modifiers = ["score_mod", "prob_mod"].map(|name| attributes.take(name).and_then(|attribute| attribute.g));
        attributes.finish()?;
        let modify = |importer: &mut Self, scope: &mut Scope, stage: usize, value: ValueId| {
            let Some(graph) = &modifiers[stage] else { return Ok(value) };
            let mut inner = scope.inner();
            let results = importer.call(&mut inner, graph, &[value])?;
            scope.nodes.extend(inner.nodes);
            ensure!(results.len() == 1, "a modifier has {} outputs, but one is wanted", results.len());
            Ok(results[0])
        };

        let scores = self.compute(scope, &[queries, keys], |_, operands| {
            let [queries, keys] = [operands[0], operands[1]].map(with_four_axes).map(widened);
            let usual_scale = || queries.like(1) / queries.size(3).cast(queries.dtype()).math("Sqrt");
            let products = queries.matmul(for_each_head(keys, queries).transpose(&[0, 1, 3, 2]));
            let scores = products * scale.map_or_else(usual_scale, |scale| queries.like(scale));
            Ok(scores.cast(precision.unwrap_or(scores.dtype())))
        })?;
        let scores = modify(self, scope, 0, scores)?;
        let weights = self.compute(scope, &[scores], |_, scores| {
            Ok(rules::softmax_along(widened(with_four_axes(scores[0])), &[3])?.cast(scores[0].dtype()))
        })?;
        let weights = modify(self, scope, 1, weights)?;
        self.compute(scope, &[weights, values], |_, operands| {
            let values = widened(for_each_head(with_four_axes(operands[1]), with_four_axes(operands[0])));
            Ok(operands[0].cast(values.dtype()).matmul(values).cast(operands[1].dtype()))
        })
    }
}
