//! Larger forms of an example, which reach the tiles, blocks and threads that a small one cannot.
//!
//! A declaration does not say which sizes must agree, so the kernel is asked: a set of axes may grow together if the
//! operator still accepts the example afterwards.

use demitasse_tensor::{Shape, Tensor, by_size};

use super::{Example, spread};
use crate::{Registry, Result, Value, Workspace};

/// What a size is multiplied by in each step. It is odd, so sizes do not become whole tiles.
const FACTOR: usize = 3;
/// Longer than the widest register tile.
const LONG_AXIS: usize = 65;
/// More elements than a job that runs on one thread has.
const LARGE_TENSOR: usize = 33_000;
/// No tensor grows past this.
const MAX_ELEMENTS: usize = 5 * LARGE_TENSOR;
/// No axis grows past this, since some operators take quadratic time along one.
const MAX_AXIS: usize = 6_000;

/// An input's position, and one of its axes.
type InputAxis = (usize, usize);

impl Example {
    /// The example with every axis grown that can grow, until a tensor is large enough to be shared between threads.
    ///
    /// It is `None` if the operator accepts no larger input.
    #[doc(hidden)]
    pub fn enlarged(&self, registry: &'static Registry) -> Option<Self> {
        let mut free_axes = self.free_axes(registry);
        let mut largest = None;
        while !free_axes.is_empty() {
            let axes = free_axes.remove(0);
            if let Some((example, elements)) = largest.as_ref().unwrap_or(self).grown(registry, &axes) {
                largest = Some(example);
                if elements >= LARGE_TENSOR {
                    break;
                }
                free_axes.push(axes);
            }
        }
        largest
    }

    /// For each set of axes that can grow, the example with those longer than a register tile.
    #[doc(hidden)]
    pub fn elongated(&self, registry: &'static Registry) -> Vec<Self> {
        let elongate = |axes: Vec<InputAxis>| {
            let mut example = self.clone();
            while example.size(axes[0]) < LONG_AXIS {
                example = example.grown(registry, &axes)?.0;
            }
            Some(example)
        };
        self.free_axes(registry).into_iter().filter_map(elongate).collect()
    }

    fn size(&self, (input, axis): InputAxis) -> usize {
        self.inputs[input].shape()[axis]
    }

    /// Disjoint sets of axes, each of which can grow together. Smaller sets are preferred.
    fn free_axes(&self, registry: &'static Registry) -> Vec<Vec<InputAxis>> {
        let mut all = Vec::new();
        for (input, tensor) in self.inputs.iter().enumerate() {
            all.extend((0..tensor.rank()).filter(|&axis| tensor.shape()[axis] > 0).map(|axis| (input, axis)));
        }
        let mut candidates = Vec::new();
        for (index, &first) in all.iter().enumerate() {
            let with = |matches: &dyn Fn(InputAxis) -> bool| -> Vec<_> {
                all.iter().copied().filter(|&other| matches(other)).collect()
            };
            let same_size = |other: InputAxis| self.size(other) == self.size(first);
            candidates.push(vec![first]);
            candidates.extend(all[..index].iter().map(|&other| vec![other, first]));
            candidates.push(with(&same_size));
            candidates.push(with(&|other| other.1 == first.1 && same_size(other)));
            candidates.push(with(&|other| other.1 == first.1 && self.size(other) > 1));
        }
        candidates.sort_by(|a, b| a.len().cmp(&b.len()).then(a.cmp(b)));
        candidates.dedup();

        let mut free_axes: Vec<Vec<InputAxis>> = Vec::new();
        for axes in candidates {
            let is_taken = free_axes.iter().flatten().any(|axis| axes.contains(axis));
            if !axes.is_empty() && !is_taken && self.grown(registry, &axes).is_some() {
                free_axes.push(axes);
            }
        }
        free_axes
    }

    /// The example with these axes grown by one step, and the length of its largest tensor, if the operator accepts it.
    fn grown(&self, registry: &'static Registry, axes: &[InputAxis]) -> Option<(Self, usize)> {
        let mut example = self.clone();
        for &(input, axis) in axes {
            let old = &example.inputs[input];
            if old.len() * FACTOR > MAX_ELEMENTS || old.shape()[axis] * FACTOR > MAX_AXIS {
                return None;
            }
            let mut shape = Shape::from(old.shape());
            shape[axis] *= FACTOR;
            example.inputs[input] = match self.ranges[input] {
                Some(range) => {
                    let values = spread(old.len() * FACTOR, range, input);
                    Tensor::from_slice(&shape, &values).ok()?.cast(old.dtype()).ok()?
                }
                None => repeat_along(old, axis, &shape).ok()?,
            };
        }
        let elements = example.largest_tensor(registry).ok()?;
        (elements <= MAX_ELEMENTS).then_some((example, elements))
    }

    /// Runs the example, and returns the length of its largest input or output.
    fn largest_tensor(&self, registry: &'static Registry) -> Result<usize> {
        let workspace = self.workspace(registry)?;
        workspace.run_operator_once(self.definition.clone())?;
        let names = self.definition.input.iter().chain(&self.definition.output);
        let lengths = names.filter_map(|name| Some(workspace.find_blob(name)?.read().parts()?.0.len()));
        Ok(lengths.max().unwrap_or(0))
    }

    /// A new workspace that holds copies of the inputs.
    #[doc(hidden)]
    pub fn workspace(&self, registry: &'static Registry) -> Result<Workspace> {
        let workspace = Workspace::new(registry);
        for (position, name) in self.definition.input.iter().enumerate() {
            let value = Value::new(self.inputs[position].deep_copy()?, self.quantizations[position]);
            workspace.create_blob(name).set(value);
        }
        Ok(workspace)
    }
}

/// Repeats each slice along `axis`. Indices stay in range and in order, and lengths add up to the grown size.
fn repeat_along(tensor: &Tensor, axis: usize, shape: &[usize]) -> Result<Tensor> {
    let width = shape[axis + 1..].iter().product::<usize>().max(1);
    let mut result = Tensor::zeros(tensor.dtype(), shape)?;
    by_size!(tensor.dtype(), T => {
        let source = tensor.bits::<T>()?;
        for (index, slice) in result.bits_mut::<T>()?.chunks_mut(width).enumerate() {
            slice.clone_from_slice(&source[index / FACTOR * width..][..width]);
        }
    });
    Ok(result)
}
