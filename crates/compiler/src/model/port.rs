//! What a model tells of its inputs and outputs.

use std::fmt;

use demitasse_runtime::Fact;
use demitasse_tensor::{DType, Dim, Tensor};

/// An input or an output of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The blob's name.
    pub name: String,
    /// The type of its elements, if the net tells.
    pub dtype: Option<DType>,
    /// Its shape, if the net tells at least the rank. A size that is free or not known is `None`.
    pub shape: Option<Vec<Option<usize>>>,
}

impl Port {
    pub(crate) fn new(name: &str, fact: &Fact) -> Self {
        let shape = fact.dims.as_ref().map(|dims| dims.iter().map(|size| size.known()).collect());
        Self { name: name.into(), dtype: fact.dtype, shape }
    }

    pub(crate) fn admits(&self, tensor: &Tensor) -> bool {
        let fits = |shape: &Vec<Option<usize>>| {
            let mut sizes = shape.iter().zip(tensor.shape());
            shape.len() == tensor.rank() && sizes.all(|(wanted, found)| wanted.is_none_or(|wanted| wanted == *found))
        };
        self.dtype.is_none_or(|dtype| dtype == tensor.dtype()) && self.shape.as_ref().is_none_or(fits)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims =
            self.shape.as_ref().map(|shape| shape.iter().map(|size| size.map_or(Dim::UNKNOWN, Dim::from)).collect());
        write!(f, "{:?} {}", self.name, Fact { dtype: self.dtype, dims, ..Fact::default() })
    }
}
