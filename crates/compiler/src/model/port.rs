//! What a model tells of its inputs and outputs.

use std::fmt;

use demitasse_runtime::{Fact, Quantization, Sequence, Value};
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
    /// Whether it is an ONNX sequence. The type and the shape are then those of each of its tensors.
    pub is_sequence: bool,
    /// Whether it is an ONNX optional, which may hold nothing.
    pub is_optional: bool,
    /// What the integers of an output stand for, if it is a quantised blob.
    pub quantization: Option<Quantization>,
}

impl Port {
    #[doc(hidden)]
    pub fn new(name: &str, fact: &Fact) -> Self {
        let is_optional = fact.is_optional();
        let content = fact.content();
        let is_sequence = content.container.is_some();
        let tensor = if is_sequence { content.element() } else { content.clone() };
        let shape = tensor.dims.map(|dims| dims.iter().map(|size| size.known()).collect());
        Self {
            name: name.into(),
            dtype: tensor.dtype,
            shape,
            is_sequence,
            is_optional,
            quantization: tensor.quantization,
        }
    }

    /// A run's result for this output. A quantised blob gives its integers, if the port tells what they stand for.
    pub(crate) fn present(&self, result: Value) -> Value {
        match result.parts() {
            Some((integers, Some(quantization))) if self.quantization == Some(quantization) => integers.clone().into(),
            _ => result,
        }
    }

    pub(crate) fn admits(&self, value: &Value) -> bool {
        match (value, value.as_object::<Sequence>()) {
            (Value::Empty, _) => self.is_optional,
            (Value::Tensor(tensor), _) => !self.is_sequence && self.admits_tensor(tensor),
            (_, Some(sequence)) => self.is_sequence && sequence.tensors().iter().all(|each| self.admits_tensor(each)),
            _ => false,
        }
    }

    fn admits_tensor(&self, tensor: &Tensor) -> bool {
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
        let optional = if self.is_optional { "optional " } else { "" };
        let sequence = if self.is_sequence { "sequence of " } else { "" };
        write!(
            f,
            "{:?} {optional}{sequence}{}",
            self.name,
            Fact { dtype: self.dtype, dims, quantization: self.quantization, ..Fact::default() }
        )
    }
}
