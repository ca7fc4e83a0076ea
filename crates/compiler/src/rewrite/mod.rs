//! The rules that simplify a graph, whatever its source and its device. Each has a file, with its test.

mod attention;
mod attention_result;
mod batch_norm;
mod bias;
mod constant_product;
mod decompose;
mod gelu;
mod hard_swish;
mod identity;
mod layer_norm;
mod log_softmax;
mod narrow;
mod quantized;
mod rms_norm;
mod scaled_weights;
mod swish;
#[cfg(test)]
mod testing;
mod unfuse;
mod unround;

use demitasse_ir::{Graph, Rule};
use demitasse_runtime::Result;
use demitasse_tensor::{DType, Device};

/// Rules that find a layer of Caffe2 which an exporter has spelled out in arithmetic. Conversions use them too.
const LAYERS: &[Rule] = &[bias::rule, gelu::rule, layer_norm::rule, swish::rule];

/// Rules that only prepare a graph for running.
const FOR_RUNNING: &[Rule] = &[
    identity::rule,
    unfuse::rule,
    batch_norm::rule,
    hard_swish::rule,
    constant_product::rule,
    log_softmax::rule,
    attention::rule,
];

/// Rules whose patterns are parts of those above, so they wait for a second pass.
const PARTS_OF_LAYERS: &[Rule] = &[rms_norm::rule];

/// Rules for what only the CPU's kernels can do.
const FOR_THE_CPU: &[Rule] = &[attention_result::rule];

/// Rules for what the CPU back end does by itself, or cannot do.
const FOR_GPUS: &[Rule] = &[scaled_weights::rule];

/// Folds the constants, applies every rule, and frees the folded values that nothing reads any more.
pub(crate) fn optimize(graph: &mut Graph, device: Device) -> Result<()> {
    graph.simplify()?;
    let is_quantized = quantized::is_needed(graph);
    if is_quantized {
        let passes: &[&[Rule]] = if device.is_gpu() { &[&[quantized::widen_weights]] } else { quantized::PASSES };
        passes.iter().try_for_each(|rules| graph.rewrite(rules))?;
        graph.simplify()?;
    }
    if graph.facts.iter().any(|fact| fact.dtype.is_some_and(DType::is_narrow_float)) {
        // The other rules do not look through casts.
        graph.rewrite(&[if device.is_gpu() { narrow::rule } else { unround::rule }])?;
        graph.simplify()?;
    }
    graph.rewrite(&[FOR_RUNNING, LAYERS, if device.is_gpu() { FOR_GPUS } else { FOR_THE_CPU }].concat())?;
    graph.rewrite(PARTS_OF_LAYERS)?;
    if is_quantized {
        graph.rewrite(quantized::LAST)?;
    }
    graph.simplify()?;
    for (value, count) in graph.count_readers().into_iter().enumerate() {
        if count == 0 && graph.writer(value).is_some() {
            graph.facts[value].value = None;
        }
    }
    Ok(())
}

/// What a conversion writes for a large operator, such as attention.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LargeOperators {
    Keep,
    Decompose,
}

/// Prepares a graph from ONNX for a conversion. Nothing is folded, so that its sizes can still be made free.
pub(crate) fn restore_layers(graph: &mut Graph, large_operators: LargeOperators) -> Result<()> {
    let given = graph.facts.clone();
    let mut inferred = given.clone();
    graph.infer(&mut inferred)?;
    for ((fact, inferred), given) in graph.facts.iter_mut().zip(inferred).zip(&given) {
        *fact = inferred;
        fact.value.clone_from(&given.value);
    }
    graph.rewrite(&[unround::rule])?;
    graph.rewrite(LAYERS)?;
    if large_operators == LargeOperators::Decompose {
        graph.rewrite(&[decompose::rule])?;
    }
    graph.forget_computed_facts();
    Ok(())
}
