//! Inputs of other sizes than the examples', on which `convert --check` runs a conversion again.

use demitasse_onnx::Lowered;
use demitasse_runtime::Result;
use demitasse_tensor::{DType, Dim, Tensor};

use crate::Model;

pub(super) type Inputs<'a> = Vec<(&'a str, Tensor)>;

/// Axes that change together, each as the position of an example and one of its axes.
pub(super) type FreeSize = Vec<(usize, usize)>;

/// The sizes that a conversion has left free. Axes with one symbol are one size.
pub(super) fn sizes_of_conversion(lowered: &Lowered) -> Vec<FreeSize> {
    let mut sizes: Vec<(Dim, FreeSize)> = Vec::new();
    for (position, input) in lowered.inputs.iter().enumerate() {
        for (axis, &size) in input.fact.dims.iter().flatten().enumerate().filter(|(_, size)| size.known().is_none()) {
            match sizes.iter_mut().find(|(symbol, _)| *symbol == size) {
                Some((_, axes)) => axes.push((position, axis)),
                None => sizes.push((size, vec![(position, axis)])),
            }
        }
    }
    sizes.into_iter().map(|(_, axes)| axes).collect()
}

/// The axes for which the model's inputs state no size.
pub(super) fn sizes_of_model(model: &Model, examples: &[(&str, Tensor)]) -> Vec<FreeSize> {
    let mut sizes = Vec::new();
    for (position, (name, _)) in examples.iter().enumerate() {
        let shape = super::inputs::port(model, name).and_then(|port| port.shape.as_ref());
        let free = shape.into_iter().flatten().enumerate().filter(|(_, size)| size.is_none());
        sizes.extend(free.map(|(axis, _)| vec![(position, axis)]));
    }
    sizes
}

/// Other inputs that the model takes, and its results for them. `None` if it takes none of those that are tried.
///
/// All sizes are doubled, which keeps the sums and the multiples among them. Failing that they are halved, and failing
/// that each is doubled alone.
pub(super) fn find<'a>(
    model: &Model,
    examples: &[(&'a str, Tensor)],
    free: &[FreeSize],
) -> Result<Option<(Inputs<'a>, Vec<Tensor>)>> {
    let mut free = free.to_vec();
    if model.0.declares_sizes() {
        let taken = sizes_of_model(model, examples).concat();
        free.retain(|size| size.iter().all(|axis| taken.contains(axis)));
    }
    let double: fn(usize) -> usize = |size| 2 * size;
    let halve: fn(usize) -> usize = |size| size.div_ceil(2);
    let each_alone = free.chunks(1).map(|size| (size, double));
    for (sizes, change) in [(&free[..], double), (&free, halve)].into_iter().chain(each_alone) {
        let mut inputs = examples.to_vec();
        for &(position, axis) in sizes.iter().flatten() {
            let tensor = &mut inputs[position].1;
            *tensor = resized(tensor, axis, change(tensor.shape()[axis]))?;
        }
        let differs = inputs.iter().zip(examples).any(|(new, old)| new.1.shape() != old.1.shape());
        if differs && let Ok(results) = model.0.run(&inputs, None) {
            return Ok(Some((inputs, results)));
        }
    }
    Ok(None)
}

/// The tensor cut short along an axis, or repeated. Its values stay ones that the model is known to take.
fn resized(tensor: &Tensor, axis: usize, size: usize) -> Result<Tensor> {
    if tensor.dtype() == DType::String {
        return Ok(tensor.clone());
    }
    let mut shape = tensor.shape().to_vec();
    let old_size = std::mem::replace(&mut shape[axis], size);
    let mut result = Tensor::zeros(tensor.dtype(), &shape)?;
    if result.is_empty() {
        return Ok(result);
    }
    let slice_bytes = shape[axis + 1..].iter().product::<usize>() * tensor.dtype().size();
    let old = tensor.contiguous()?;
    let old_blocks = old.as_bytes()?.chunks(old_size * slice_bytes);
    for (new_block, old_block) in result.as_mut_bytes()?.chunks_mut(size * slice_bytes).zip(old_blocks) {
        for part in new_block.chunks_mut(old_block.len()) {
            part.copy_from_slice(&old_block[..part.len()]);
        }
    }
    Ok(result)
}
