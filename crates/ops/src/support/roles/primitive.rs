//! The steps that the CPU back end has for float32 tensors. An operator says which one it is.

use demitasse_kernels::{Filter, Pooling, Window};
use demitasse_runtime::Fact;
use demitasse_tensor::{DType, Extents, Shape};

use crate::support::axes::Order;

/// What an operator does, in the terms of the CPU back end.
#[allow(missing_docs)]
pub enum Primitive {
    /// The inputs are the images, the weights and perhaps a bias.
    Conv {
        filter: Filter,
        window: Window,
        order: Order,
        transposed: bool,
    },
    /// The product of each pair of elements, broadcast as in NumPy.
    Product,
    Pool {
        pooling: Pooling,
        window: Window,
        order: Order,
    },
    Mean {
        axes: Shape,
    },
    Concat {
        axis: usize,
    },
    Split {
        axis: usize,
    },
    ChannelShuffle {
        groups: usize,
        order: Order,
    },
    /// Transposes images to this order from the other one.
    ToOrder(Order),
    /// Gives the input unchanged.
    Identity,
}

/// Weights as the right side of a product, `[depth, columns]`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct WeightMatrix {
    pub depth: usize,
    pub columns: usize,
    /// Whether they are stored as `[columns, depth]`.
    pub transposed: bool,
}

/// What is known of an operator's inputs and outputs.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Operands<'a> {
    pub inputs: &'a [&'a Fact],
    pub outputs: &'a [&'a Fact],
}

impl<'a> Operands<'a> {
    /// The shape of a value that is float32 and has elements.
    pub fn float_shape(fact: &Fact) -> Option<&[usize]> {
        let shape = fact.dims.as_ref()?.sizes()?;
        (fact.dtype == Some(DType::F32) && !shape.contains(&0)).then_some(shape)
    }

    /// [`Self::float_shape`] of an input.
    pub fn shape(&self, input: usize) -> Option<&'a [usize]> {
        Self::float_shape(self.inputs.get(input)?)
    }

    /// [`Self::float_shape`] of an output.
    pub fn output_shape(&self, output: usize) -> Option<&'a [usize]> {
        Self::float_shape(self.outputs.get(output)?)
    }

    /// The values of an input that is a float32 constant.
    pub fn constant(&self, input: usize) -> Option<&'a [f32]> {
        self.inputs.get(input)?.value.as_ref()?.as_slice().ok()
    }
}
