//! A kernel's view of its inputs and outputs.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

use demitasse_proto::OperatorDef;
use demitasse_tensor::{DType, Dim, Element, Extents, Shape, Tensor};
use rand_xoshiro::Xoshiro256PlusPlus;
use smallvec::SmallVec;

use crate::{Error, Object, Operator, Result, Value, fail};

pub(crate) enum Input<'a> {
    Value(&'a Value),
    /// The tensor already lies in the output that the declaration pairs it with.
    InOutput(DType, Shape),
}

/// The inputs and outputs of one run of a kernel. The inputs are contiguous, and the outputs overlap none of them.
///
/// Each output can be taken once. All methods take `&self`, so inputs and outputs can be held together.
pub struct Call<'a> {
    pub(crate) operator: &'a Operator,
    pub(crate) inputs: SmallVec<[Input<'a>; 6]>,
    pub(crate) outputs: SmallVec<[Cell<Option<&'a mut Value>>; 6]>,
}

/// The elements of an input, with its shape.
pub struct View<'a, T> {
    /// In row-major order.
    pub data: &'a [T],
    /// The size of each dimension.
    pub shape: &'a [usize],
}

impl<T> Deref for View<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.data
    }
}

/// An input and an output of the same type and shape, which may be one tensor.
pub enum Transform<'a, T> {
    /// The output holds the input.
    InPlace(&'a mut [T]),
    /// The input, and an output with arbitrary values.
    Apart(&'a [T], &'a mut [T]),
}

impl<'a> Call<'a> {
    /// The operator's definition.
    pub fn definition(&self) -> &'a OperatorDef {
        self.operator.definition()
    }

    /// The folder that the operator's files belong in. An empty path stands for the working directory.
    pub fn root_folder(&self) -> &'a std::path::Path {
        &self.operator.root_folder
    }

    /// The number of inputs.
    #[inline]
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The number of outputs.
    #[inline]
    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// The blob name of an input.
    #[inline]
    pub fn name(&self, input: usize) -> &'a str {
        self.definition().input.get(input).map_or("", String::as_str)
    }

    /// An input of any kind. An input that is declared with `updates` is read through [`Self::update`] instead.
    #[inline]
    pub fn value(&self, input: usize) -> Result<&'a Value> {
        match self.inputs.get(input) {
            Some(Input::Value(value)) => Ok(value),
            Some(Input::InOutput(..)) => fail!("{:?} cannot be both read and overwritten here", self.name(input)),
            None => fail!("there are {} inputs, but at least {} are wanted", self.inputs.len(), input + 1),
        }
    }

    /// An input tensor of any type.
    #[inline]
    pub fn tensor(&self, input: usize) -> Result<&'a Tensor> {
        self.value(input)?.tensor(self.name(input))
    }

    /// An input tensor of type `T`.
    #[inline]
    pub fn input<T: Element>(&self, input: usize) -> Result<View<'a, T>> {
        let tensor = self.tensor(input)?;
        let data = tensor.as_slice().map_err(|_| self.wrong_dtype(input, &[T::DTYPE]))?;
        Ok(View { data, shape: tensor.shape() })
    }

    /// [`Self::input`], or `None` if the operator has fewer inputs.
    #[inline]
    pub fn optional_input<T: Element>(&self, input: usize) -> Result<Option<View<'a, T>>> {
        (input < self.inputs.len()).then(|| self.input(input)).transpose()
    }

    /// The values of an input of any integer type: sizes, axes or indices.
    pub fn integers(&self, input: usize) -> Result<std::borrow::Cow<'a, [i64]>> {
        match self.tensor(input)? {
            tensor if tensor.dtype() == DType::I64 => Ok(tensor.as_slice()?.into()),
            tensor if tensor.dtype().is_integer() => Ok(tensor.cast(DType::I64)?.to_vec()?.into()),
            _ => Err(self.wrong_dtype(input, &[DType::I32, DType::I64])),
        }
    }

    /// The value of an input with one element.
    pub fn scalar<T: Element>(&self, input: usize) -> Result<T> {
        match self.input::<T>(input)?.data {
            [value] => Ok(value.clone()),
            values => fail!("{:?} has {} elements, but one is wanted", self.name(input), values.len()),
        }
    }

    /// An input that holds a `T`.
    pub fn object<T: Object>(&self, input: usize) -> Result<Arc<T>> {
        self.value(input)?.object(self.name(input))
    }

    /// The type of an input, in place or not.
    #[inline]
    pub fn dtype(&self, input: usize) -> Result<DType> {
        match self.inputs.get(input) {
            Some(Input::InOutput(dtype, _)) => Ok(*dtype),
            _ => Ok(self.tensor(input)?.dtype()),
        }
    }

    /// The shape of an input, in place or not.
    #[inline]
    pub fn shape(&self, input: usize) -> Result<&[usize]> {
        match self.inputs.get(input) {
            Some(Input::InOutput(_, shape)) => Ok(shape),
            _ => Ok(self.tensor(input)?.shape()),
        }
    }

    /// [`Self::shape`], in the form that shape functions take.
    #[inline]
    pub fn dims(&self, input: usize) -> Result<&[Dim]> {
        Ok(self.shape(input)?.dims())
    }

    /// Fails unless an input has this shape.
    #[inline]
    pub fn expect_shape(&self, input: usize, wanted: impl Extents) -> Result<()> {
        let found = self.dims(input)?;
        let wanted = wanted.dims();
        crate::ensure!(found == wanted, "{:?} has the shape {found:?}, but {wanted:?} is wanted", self.name(input));
        Ok(())
    }

    /// The error for an input whose type is none of `wanted`.
    #[cold]
    pub fn wrong_dtype(&self, input: usize, wanted: &[DType]) -> Error {
        let wanted = wanted.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or ");
        Error::new(format!("{:?} is {}, but {wanted} is wanted", self.name(input), self.describe(input)))
    }

    /// The type and shape of an input, for a message.
    pub fn describe(&self, input: usize) -> String {
        match self.inputs.get(input) {
            Some(Input::Value(value)) => value.to_string(),
            Some(Input::InOutput(dtype, shape)) => format!("{dtype} {shape:?}"),
            None => "missing".into(),
        }
    }

    /// Takes an output, which holds what the last run left in it.
    #[inline]
    pub fn output_value(&self, output: usize) -> Result<&'a mut Value> {
        match self.outputs.get(output).and_then(Cell::take) {
            Some(value) => Ok(value),
            None => fail!("there are {} outputs, but at least {} are wanted", self.outputs.len(), output + 1),
        }
    }

    /// Makes an output hold an object.
    pub fn output_object(&self, output: usize, object: impl Object) -> Result<()> {
        *self.output_value(output)? = Value::Object(Arc::new(object));
        Ok(())
    }

    /// Makes an output hold the object that an input holds, which the operator has changed.
    pub fn pass_on(&self, input: usize, output: usize) -> Result<()> {
        self.output_value(output)?.clone_from(self.value(input)?);
        Ok(())
    }

    /// Makes an output a vector of these values.
    pub fn output_vector<T: Element>(&self, output: usize, values: &[T]) -> Result<()> {
        self.output(output, [values.len()])?.clone_from_slice(values);
        Ok(())
    }

    /// Makes an output one value, with no dimensions.
    pub fn output_scalar<T: Element>(&self, output: usize, value: T) -> Result<()> {
        self.output(output, [0usize; 0])?.fill(value);
        Ok(())
    }

    /// Takes an output and gives it a type and shape. Its values are arbitrary: write them all.
    #[inline]
    pub fn output_tensor(&self, output: usize, dtype: DType, shape: impl Extents) -> Result<&'a mut Tensor> {
        let tensor = self.output_value(output)?.make_tensor();
        tensor.reset(dtype, sizes(&shape)?)?;
        Ok(tensor)
    }

    /// [`Self::output_tensor`], as a slice.
    #[inline]
    pub fn output<T: Element>(&self, output: usize, shape: impl Extents) -> Result<&'a mut [T]> {
        Ok(self.output_tensor(output, T::DTYPE, shape)?.as_mut_slice()?)
    }

    /// [`Self::output`], or `None` if the operator has fewer outputs.
    #[inline]
    pub fn optional_output<T: Element>(&self, output: usize, shape: impl Extents) -> Result<Option<&'a mut [T]>> {
        (output < self.outputs.len()).then(|| self.output(output, shape)).transpose()
    }

    /// Takes an output that starts as a copy of an input. In place, if `updates` declares the pair, nothing is copied.
    #[inline]
    pub fn update_tensor(&self, input: usize, output: usize) -> Result<&'a mut Tensor> {
        let tensor = self.output_value(output)?.make_tensor();
        if !self.is_in_place(input) {
            tensor.copy_from(self.tensor(input)?)?;
        }
        Ok(tensor)
    }

    /// [`Self::update_tensor`], as a slice.
    #[inline]
    pub fn update<T: Element>(&self, input: usize, output: usize) -> Result<&'a mut [T]> {
        if self.dtype(input)? != T::DTYPE {
            return Err(self.wrong_dtype(input, &[T::DTYPE]));
        }
        Ok(self.update_tensor(input, output)?.as_mut_slice()?)
    }

    /// Like [`Self::update`], but saves the copy when the kernel can read one slice and write another.
    #[inline]
    pub fn transform<T: Element>(&self, input: usize, output: usize) -> Result<Transform<'a, T>> {
        if self.is_in_place(input) {
            return Ok(Transform::InPlace(self.update(input, output)?));
        }
        let source = self.input(input)?;
        Ok(Transform::Apart(source.data, self.output(output, source.shape)?))
    }

    /// Whether an input already lies in the output that `updates` pairs it with.
    #[inline]
    pub fn is_in_place(&self, input: usize) -> bool {
        matches!(self.inputs.get(input), Some(Input::InOutput(..)))
    }

    /// A generator for this run. With `random_seed` in the device option, the runs of a net repeat exactly.
    pub fn random(&self) -> Xoshiro256PlusPlus {
        self.operator.next_generator()
    }
}

#[inline]
fn sizes(shape: &impl Extents) -> Result<&[usize]> {
    shape.sizes().ok_or_else(|| Error::new(format!("the output's shape {:?} is too large", shape.dims())))
}
