//! Inferring types, shapes and costs before a net runs.

use std::fmt;
use std::sync::Arc;

use demitasse_tensor::{DType, Dim, Dims, Extents, Tensor};

use crate::operator::guarded;
use crate::{Container, Error, ErrorKind, Operator, Quantization, Result, Value};

/// A blob's type, shape and value, as far as they are known before the net runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fact {
    /// The type of its elements.
    pub dtype: Option<DType>,
    /// Its shape, if at least the rank is known.
    pub dims: Option<Dims>,
    /// Its values, if it is a constant.
    pub value: Option<Tensor>,
    /// The scale and zero point, if the blob is quantised. The other fields then describe its integers.
    pub quantization: Option<Quantization>,
    /// Set if the blob is a sequence or an optional. The other fields are then empty.
    pub container: Option<Arc<Container>>,
}

impl Fact {
    /// A tensor of this type and shape.
    pub fn new(dtype: DType, shape: impl Extents) -> Self {
        Self { dtype: Some(dtype), dims: Some(shape.dims().into()), ..Self::default() }
    }

    /// A tensor with the type and shape of `tensor`.
    pub fn like(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape())
    }

    /// A blob with the type, shape and quantisation of `value`.
    pub fn like_value(value: &Value) -> Self {
        value.parts().map(|(tensor, quantization)| Self { quantization, ..Self::like(tensor) }).unwrap_or_default()
    }

    /// The contents of the blob, if it is a constant.
    pub fn to_value(&self) -> Option<Value> {
        Some(Value::new(self.value.clone()?, self.quantization))
    }

    /// A blob that always holds `tensor`.
    pub fn constant(tensor: Tensor) -> Self {
        let fact = Self::like(&tensor);
        Self { value: Some(tensor), ..fact }
    }

    /// What holds of a value that is this one or the other.
    #[must_use]
    pub fn either(&self, other: &Self) -> Self {
        if self.container.is_some() || other.container.is_some() {
            return Container::either(self, other).map(Self::from).unwrap_or_default();
        }
        let shapes = self.dims.as_ref().zip(other.dims.as_ref()).filter(|(a, b)| a.len() == b.len());
        let common = |(&a, &b): (&Dim, &Dim)| if a == b { a } else { Dim::UNKNOWN };
        let dims = shapes.map(|(a, b)| a.iter().zip(b).map(common).collect());
        let dtype = if self.dtype == other.dtype { self.dtype } else { None };
        let quantization = if self.quantization == other.quantization { self.quantization } else { None };
        Self { dtype, dims, quantization, ..Self::default() }
    }

    /// What holds of a value of the same type, in any shape.
    #[must_use]
    pub fn without_shape(&self) -> Self {
        match self.container.as_deref() {
            None => Self { dims: None, value: None, ..self.clone() },
            Some(Container::Optional(content)) => Container::Optional(content.without_shape()).into(),
            Some(_) => Container::Sequence(self.element().without_shape()).into(),
        }
    }

    /// The size in bytes, if it is known.
    pub fn bytes(&self) -> Option<usize> {
        self.dims.as_ref()?.volume().known()?.checked_mul(self.dtype?.size())
    }

    /// The type, or the error [`ErrorKind::Undetermined`].
    pub fn known_dtype(&self) -> Result<DType> {
        self.dtype.ok_or_else(|| undetermined("the type of an input"))
    }

    /// The shape, or the error [`ErrorKind::Undetermined`].
    pub fn known_dims(&self) -> Result<&[Dim]> {
        self.dims.as_deref().ok_or_else(|| undetermined("the rank of an input"))
    }

    /// The values, or the error [`ErrorKind::Undetermined`].
    pub fn known_value(&self) -> Result<&Tensor> {
        self.value.as_ref().ok_or_else(|| undetermined("the value of an input"))
    }
}

impl From<&Value> for Fact {
    fn from(value: &Value) -> Self {
        Self { value: value.parts().map(|(tensor, _)| tensor.clone()), ..Self::like_value(value) }
    }
}

impl fmt::Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(container) = &self.container {
            return container.fmt(f);
        }
        match (self.dtype, &self.dims) {
            (Some(dtype), Some(dims)) => write!(f, "{dtype} {dims:?}"),
            (Some(dtype), None) => write!(f, "{dtype}"),
            (None, Some(dims)) => write!(f, "{dims:?}"),
            (None, None) => f.write_str("unknown"),
        }
    }
}

pub(crate) fn undetermined(what: &str) -> Error {
    Error::of_kind(ErrorKind::Undetermined, format!("{what} is not known before the net runs"))
}

/// The facts of an operator's inputs, and those of its outputs for a shape function to set.
///
/// Asking for an unknown fact gives the error [`ErrorKind::Undetermined`], which the function may pass on with `?`.
/// That is no failure: the outputs that it has not set yet stay unknown.
pub struct Inference<'a> {
    inputs: &'a [&'a Fact],
    outputs: Vec<Fact>,
}

impl<'a> Inference<'a> {
    /// The number of inputs.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The number of outputs.
    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// The facts of an input.
    pub fn input(&self, input: usize) -> Result<&'a Fact> {
        self.inputs.get(input).copied().ok_or_else(|| Error::new(format!("at least {} inputs are wanted", input + 1)))
    }

    /// The type of an input.
    pub fn dtype(&self, input: usize) -> Result<DType> {
        self.input(input)?.known_dtype()
    }

    /// The type of an input if it is a 16-bit float, which only a GPU computes in, and otherwise float32.
    pub fn float_dtype(&self, input: usize) -> Result<DType> {
        Ok(self.input(input)?.dtype.filter(|dtype| dtype.is_narrow_float()).unwrap_or(DType::F32))
    }

    /// The shape of an input.
    pub fn dims(&self, input: usize) -> Result<&'a [Dim]> {
        self.input(input)?.known_dims()
    }

    /// The values of a constant input.
    pub fn value(&self, input: usize) -> Result<&'a Tensor> {
        self.input(input)?.known_value()
    }

    /// The values of a constant input that holds sizes, axes or indices.
    pub fn integers(&self, input: usize) -> Result<Vec<i64>> {
        Ok(self.value(input)?.cast(DType::I64)?.to_vec()?)
    }

    /// The shape of an output that has been set.
    pub fn output_dims(&self, output: usize) -> Result<&[Dim]> {
        self.outputs.get(output).ok_or_else(|| undetermined("an output"))?.known_dims()
    }

    /// Sets an output's type and shape. An output that the operator does not have is ignored.
    pub fn set(&mut self, output: usize, dtype: DType, shape: impl Extents) -> Result<()> {
        self.set_fact(output, Fact::new(dtype, shape))
    }

    /// Gives an output the type and shape of an input.
    pub fn set_like(&mut self, output: usize, input: usize) -> Result<()> {
        self.set_fact(output, Fact { value: None, ..self.input(input)?.clone() })
    }

    /// Sets all facts of an output.
    pub fn set_fact(&mut self, output: usize, fact: Fact) -> Result<()> {
        if let Some(slot) = self.outputs.get_mut(output) {
            *slot = fact;
        }
        Ok(())
    }
}

/// The work of one run of an operator. What is not known counts as zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Cost {
    pub flops: usize,
    pub bytes_read: usize,
    pub bytes_written: usize,
}

impl Operator {
    /// Infers the outputs' facts from the inputs'. An error means that the kernel would fail.
    pub fn infer(&self, inputs: &[&Fact]) -> Result<Vec<Fact>> {
        let (inference, verdict) = self.inference(inputs);
        verdict.map(|()| inference.outputs)
    }

    /// Estimates the work of one run. As in Caffe2, the inputs need only be valid enough to give the output's shape.
    pub fn cost(&self, inputs: &[&Fact]) -> Result<Cost> {
        let (inference, verdict) = self.inference(inputs);
        if inference.output_dims(0).is_err() {
            verdict?;
        }
        let flops = self.declaration.flops.as_ref().and_then(|rule| rule(&*self.arguments, &inference).ok()?.known());
        Ok(Cost {
            flops: flops.unwrap_or(0),
            bytes_read: inputs.iter().filter_map(|fact| fact.bytes()).fold(0, usize::saturating_add),
            bytes_written: inference.outputs.iter().filter_map(Fact::bytes).fold(0, usize::saturating_add),
        })
    }

    fn inference<'a>(&self, inputs: &'a [&'a Fact]) -> (Inference<'a>, Result<()>) {
        let mut inference = Inference { inputs, outputs: vec![Fact::default(); self.definition().output.len()] };
        let Some(rule) = &self.declaration.shape else { return (inference, Ok(())) };
        let verdict = match guarded(|| rule(&*self.arguments, &mut inference)) {
            Err(error) if error.kind() != ErrorKind::Undetermined => {
                let found = self.definition().input.iter().zip(inputs).map(|(name, fact)| format!("{name:?} {fact}"));
                Err(self.blame(error.note(format!("inputs: {}", found.collect::<Vec<_>>().join(", ")))))
            }
            _ => Ok(()),
        };
        (inference, verdict)
    }
}
