//! `TensorCPU`: the tensor in a blob, to be read and written where it lies.
#![allow(unsafe_code)]

use demitasse_runtime::{Blob, Error, Result, data_type};
use demitasse_tensor::{DType, Tensor, element_count, sharing};
use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{array_from_tensor, array_on_tensor, has_numpy_type};
use crate::blob::{current_value, feed};
use crate::error::OrRaise;
use crate::gil::released;

/// The tensor in a blob. Python operators get their inputs and outputs in this form.
#[pyclass(frozen, name = "TensorCPU", module = "demitasse._native")]
pub struct TensorView {
    name: String,
    blob: Blob,
}

impl TensorView {
    pub fn new(name: &str, blob: &Blob) -> Self {
        Self { name: name.into(), blob: blob.clone() }
    }

    fn change<T: Send>(&self, py: Python<'_>, change: impl FnOnce(&mut Tensor) -> Result<T> + Send) -> PyResult<T> {
        released(py, || self.blob.with_borrowed(|| change(self.blob.write().make_tensor()))).or_raise()
    }

    fn tensor(&self, py: Python<'_>) -> PyResult<Tensor> {
        Ok(current_value(py, &self.blob)?.make_tensor().clone())
    }
}

#[pymethods]
impl TensorView {
    /// An array on the tensor's own memory, or a copy if it holds strings or lies on a GPU.
    ///
    /// The array stays valid when the blob is resized or dropped, but no longer shows the blob then.
    #[getter]
    fn data<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyUntypedArray>> {
        let export = |tensor: &mut Tensor| {
            if !has_numpy_type(tensor.dtype()) || tensor.device().is_gpu() {
                return Ok(None);
            }
            // SAFETY: the alias goes to a NumPy array, and Rust takes no slice of it.
            Ok(Some(unsafe { sharing::export(tensor) }?))
        };
        match self.change(py, export)? {
            Some(exported) => array_on_tensor(py, exported),
            None => self.fetch(py),
        }
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor(py)?.shape())
    }

    /// Changes the shape and keeps the type, which is float32 at first. The values stay if their number does.
    fn reshape(&self, py: Python<'_>, shape: Vec<usize>) -> PyResult<()> {
        self.change(py, |tensor| {
            if element_count(tensor.dtype(), &shape)? == tensor.len() {
                Ok(tensor.reshape(&shape)?)
            } else {
                Ok(tensor.reset(tensor.dtype(), &shape)?)
            }
        })
    }

    /// Gives the tensor a shape and a `DataType`, with arbitrary values.
    fn init(&self, py: Python<'_>, dims: Vec<usize>, data_type: i32) -> PyResult<()> {
        self.change(py, |tensor| match data_type::from_caffe2(data_type) {
            None => Err(Error::new(format!("{data_type} is not the number of a DataType"))),
            Some(DType::String) => Err(Error::new("strings cannot be written in place; use feed")),
            Some(dtype) => Ok(tensor.reset(dtype, &dims)?),
        })
    }

    /// Copies in an array.
    fn feed(&self, value: &Bound<'_, PyUntypedArray>) -> PyResult<()> {
        feed(&self.name, || self.blob.clone(), value, None)
    }

    /// The blob itself.
    fn _blob(&self) -> crate::blob::Blob {
        crate::blob::Blob { name: self.name.clone(), blob: self.blob.clone() }
    }

    /// A copy of the values.
    fn fetch<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyUntypedArray>> {
        array_from_tensor(py, &self.tensor(py)?)
    }
}
