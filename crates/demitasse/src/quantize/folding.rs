//! Makes each layer read its weights directly, and moves the norms that follow a convolution into them.

use std::collections::HashSet;

use demitasse_runtime::Result;
use demitasse_runtime::onnx::{Attribute, Node};
use demitasse_tensor::Tensor;

use super::Example;
use super::net::{Net, attribute, input};

/// The nodes that an export puts between a weight and its layer.
const MOVING: &[&str] = &["Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"];

/// Replaces the nodes that only rearrange constants with their results.
pub(super) fn fold_constants(net: &mut Net, example: &Example<'_>) -> Result<()> {
    let mut known: HashSet<_> = net.constants.keys().copied().collect();
    let mut folded = Vec::new();
    for node in net.nodes.iter().filter(|node| MOVING.contains(&&*node.kind)) {
        if let (Some(source), true) = (input(node, 0), node.inputs.iter().flatten().all(|wire| known.contains(wire))) {
            let result = node.outputs[0];
            known.insert(result);
            folded.push(result);
            net.blobs[result] = net.blobs[source].clone().or(net.blobs[result].take());
        }
    }
    if !folded.is_empty() {
        let values = net.compile_for(&folded)?.0.run(example, None)?;
        net.constants.extend(folded.into_iter().zip(values));
        net.nodes.retain(|node| !known.contains(&node.outputs[0]));
    }
    Ok(())
}

/// The scale and the shift of each channel, if that is what `node` does to the result of a convolution.
fn affine(net: &Net, node: &Node, weights: &Tensor) -> Option<[Vec<f32>; 2]> {
    let channels = weights.shape()[0];
    if node.kind == "BatchNormalization" && node.outputs.len() == 1 {
        let vector = |position| net.floats(node, position)?.to_vec::<f32>().ok().filter(|it| it.len() == channels);
        let [gain, bias, mean, variance] = [vector(1)?, vector(2)?, vector(3)?, vector(4)?];
        let Some(&Attribute::Float(epsilon)) = attribute(node, "epsilon") else { return None };
        let scale: Vec<_> =
            gain.iter().zip(variance).map(|(gain, variance)| gain / (variance + epsilon).sqrt()).collect();
        let shift = (0..channels).map(|channel| bias[channel] - mean[channel] * scale[channel]).collect();
        return Some([scale, shift]);
    }
    let operand = net.floats(node, 1).or(net.floats(node, 0))?;
    let spatial_rank = weights.rank() - 2;
    let is_by_channel = operand.shape().iter().rev().nth(spatial_rank) == Some(&channels);
    if !is_by_channel || operand.len() != channels || operand.rank() > weights.rank() {
        return None;
    }
    match &*node.kind {
        "Mul" => Some([operand.to_vec().ok()?, vec![0.0; channels]]),
        "Add" => Some([vec![1.0; channels], operand.to_vec().ok()?]),
        _ => None,
    }
}

/// Folds batch norms, and scales and shifts for each channel, into the convolutions before them.
pub(super) fn fold_norms(net: &mut Net) -> Result<()> {
    let readers = net.only_readers();
    let mut absorbed = HashSet::new();
    for position in 0..net.nodes.len() {
        while let conv = &net.nodes[position]
            && conv.kind == "Conv"
            && let (Some(wire), Some(weights)) = (input(conv, 1), net.floats(conv, 1))
            && !weights.is_empty()
            && (input(conv, 2).is_none() || net.floats(conv, 2).is_some())
            && let Some(&reader) = readers.get(&conv.outputs[0])
            && let Some([scale, mut shift]) = affine(net, &net.nodes[reader], weights)
        {
            let mut weights = weights.deep_copy()?;
            let depth = weights.len() / scale.len();
            for (filter, scale) in weights.as_mut_slice::<f32>()?.chunks_mut(depth).zip(&scale) {
                filter.iter_mut().for_each(|weight| *weight *= scale);
            }
            let bias = net.floats(conv, 2).map_or(Ok(Vec::new()), Tensor::to_vec::<f32>)?;
            shift.iter_mut().zip(bias.iter().zip(scale)).for_each(|(shift, (bias, scale))| *shift += bias * scale);

            let weights = net.constant(weights, wire, "");
            let bias = net.constant(Tensor::vector(&shift), wire, "_bias");
            net.nodes[position].inputs.splice(1.., [Some(weights), Some(bias)]);
            net.nodes[position].outputs = net.nodes[reader].outputs.clone();
            absorbed.insert(reader);
        }
    }
    let nodes = std::mem::take(&mut net.nodes).into_iter().enumerate();
    net.nodes = nodes.filter(|(position, _)| !absorbed.contains(position)).map(|(_, node)| node).collect();
    Ok(())
}
