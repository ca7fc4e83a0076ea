//! A tensor's elements in another shape or order, without a copy.
//!
//! A model passes such a value where reshapes, transpositions and broadcasts lead to an operator that reads it in place,
//! as attention does with its heads. Unlike with plain strides, an axis may consist of several parts, so merging a batch
//! with its heads, or repeating the heads of grouped keys, needs no copy either.

use demitasse_runtime::{Fact, Object, Result, Value};
use demitasse_tensor::{Shape, Strides, Tensor, by_size, contiguous_strides, copy_strided};
use smallvec::SmallVec;

/// A run of evenly spaced positions. Its size is never one.
#[derive(Clone, Copy)]
struct Part {
    size: usize,
    stride: usize,
}

/// The parts of one axis, with the one that varies slowest first.
type Axis = SmallVec<[Part; 2]>;

/// A view of a contiguous tensor.
#[derive(Clone)]
pub struct Rearranged {
    base: Tensor,
    axes: SmallVec<[Axis; 5]>,
}

impl Object for Rearranged {
    fn description(&self) -> &'static str {
        "a rearranged tensor"
    }
}

fn axis(size: usize, stride: usize) -> Axis {
    if size == 1 { Axis::new() } else { Axis::from_slice(&[Part { size, stride }]) }
}

impl Rearranged {
    /// The view that shows a tensor as it is.
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let strides = contiguous_strides(tensor.shape());
        let axes = tensor.shape().iter().zip(strides).map(|(&size, stride)| axis(size, stride as usize)).collect();
        Ok(Self { base: tensor.contiguous()?, axes })
    }

    /// The view that a value holds, or that of its tensor. `name` is for the error.
    pub fn of(value: &Value, name: &str) -> Result<Self> {
        match value.as_object::<Self>() {
            Some(view) => Ok(Self::clone(&view)),
            None => Self::new(value.tensor(name)?),
        }
    }

    /// The size of each axis.
    pub fn shape(&self) -> Shape {
        self.axes.iter().map(|parts| parts.iter().map(|part| part.size).product()).collect()
    }

    /// Its type and shape.
    pub fn fact(&self) -> Fact {
        Fact::new(self.base.dtype(), &self.shape()[..])
    }

    /// The tensor whose elements it shows.
    pub(crate) fn base(&self) -> &Tensor {
        &self.base
    }

    /// The view with its axes in this order.
    pub(crate) fn permuted(self, order: &[usize]) -> Self {
        Self { axes: order.iter().map(|&axis| self.axes[axis].clone()).collect(), base: self.base }
    }

    /// The view broadcast to a shape that it fits.
    pub(crate) fn broadcast(mut self, shape: &[usize]) -> Self {
        self.axes.insert_many(0, std::iter::repeat_n(Axis::new(), shape.len() - self.axes.len()));
        for (parts, &size) in self.axes.iter_mut().zip(shape).filter(|(parts, _)| parts.is_empty()) {
            *parts = axis(size, 0);
        }
        self
    }

    /// The same elements in a shape that has as many. They are copied only if the new axes cut across the parts.
    pub(crate) fn reshaped(self, shape: &[usize]) -> Result<Self> {
        match self.regrouped(shape) {
            Some(axes) => Ok(Self { axes, ..self }),
            None => Self::new(&self.to_tensor()?.reshaped(shape)?),
        }
    }

    fn regrouped(&self, shape: &[usize]) -> Option<SmallVec<[Axis; 5]>> {
        let mut parts = SmallVec::<[Part; 8]>::new();
        for &part in self.axes.iter().flatten() {
            match parts.last_mut() {
                Some(outer) if outer.stride == part.size * part.stride => {
                    *outer = Part { size: outer.size * part.size, stride: part.stride };
                }
                _ => parts.push(part),
            }
        }
        let mut axes = SmallVec::<[Axis; 5]>::from_elem(Axis::new(), shape.len());
        for (axis, &size) in axes.iter_mut().zip(shape).rev() {
            let mut missing = size;
            while missing != 1 {
                let part = parts.pop()?;
                let taken = part.size.min(missing);
                if taken == 0 || !part.size.is_multiple_of(taken) || !missing.is_multiple_of(taken) {
                    return None;
                }
                axis.insert(0, Part { size: taken, stride: part.stride });
                parts
                    .extend((taken < part.size).then(|| Part { size: part.size / taken, stride: part.stride * taken }));
                missing /= taken;
            }
        }
        Some(axes)
    }

    /// The distance between neighbours along an axis, if it is the same throughout.
    pub(crate) fn stride(&self, axis: usize) -> Option<usize> {
        match self.axes[axis][..] {
            [] => Some(1),
            [part] => Some(part.stride),
            _ => None,
        }
    }

    /// How far a position along an axis lies from the first.
    pub(crate) fn offset(&self, axis: usize, mut position: usize) -> usize {
        let mut offset = 0;
        for part in self.axes[axis].iter().rev() {
            offset += position % part.size * part.stride;
            position /= part.size;
        }
        offset
    }

    /// A copy of the elements in their new order.
    pub(crate) fn to_tensor(&self) -> Result<Tensor> {
        let parts = self.axes.iter().flatten();
        let (sizes, strides): (Shape, Strides) = parts.map(|part| (part.size, part.stride as isize)).unzip();
        let mut tensor = Tensor::zeros(self.base.dtype(), &self.shape())?;
        by_size!(tensor.dtype(), T => {
            copy_strided::<T>(&sizes, (self.base.bits()?, 0, &strides), (tensor.bits_mut()?, 0, &contiguous_strides(&sizes)));
        });
        Ok(tensor)
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::{IndexedRandom, SliceRandom};
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn random_chains_give_what_copying_gives() {
        let random = &mut rand::rngs::StdRng::seed_from_u64(0);
        for _ in 0..300 {
            let mut tensor = Tensor::from_slice(&[2, 1, 6, 3], &Vec::from_iter(0..36_i32)).unwrap();
            let mut view = Rearranged::new(&tensor).unwrap();
            for _ in 0..5 {
                let mut shape = Shape::from(tensor.shape());
                match random.random_range(0..3) {
                    0 => {
                        let mut order = Vec::from_iter(0..shape.len());
                        order.shuffle(random);
                        tensor = tensor.permute(&order).unwrap();
                        view = view.permuted(&order);
                    }
                    1 => {
                        let strides: Strides = tensor
                            .strides()
                            .iter()
                            .zip(&shape)
                            .map(|(&stride, &size)| stride * isize::from(size > 1))
                            .collect();
                        shape.iter_mut().for_each(|size| *size = 2.max(*size));
                        tensor = tensor.as_strided(&shape, &strides, 0).unwrap();
                        view = view.broadcast(&shape);
                    }
                    _ => {
                        let mut rest = tensor.len();
                        for size in &mut shape[1..] {
                            *size = *Vec::from_iter((1..=6).filter(|&size| rest.is_multiple_of(size)))
                                .choose(random)
                                .unwrap();
                            rest /= *size;
                        }
                        shape[0] = rest;
                        tensor = tensor.reshaped(&shape).unwrap();
                        view = view.reshaped(&shape).unwrap();
                    }
                }
                assert_eq!(view.to_tensor().unwrap(), tensor);
            }
        }
    }
}
