//! `demitasse.Tensor`.

use demitasse_tensor::{DType, Tensor as Values};
use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::{Exported, array_from_tensor, tensor_from_array};
use crate::error::OrRaise;

/// An n-dimensional array that a model returned. `numpy()` and `numpy.asarray` share its memory.
#[pyclass(module = "demitasse")]
pub struct Tensor(Values);

impl From<Values> for Tensor {
    fn from(values: Values) -> Self {
        Self(values)
    }
}

/// The values of a `Tensor`, or a copy of anything that NumPy can make an array of. `name` is for an error.
pub fn values_of(value: &Bound<'_, PyAny>, name: &str) -> PyResult<Values> {
    let py = value.py();
    let convert = || match (value.cast::<Tensor>(), value.cast::<PyUntypedArray>()) {
        (Ok(tensor), _) => Ok(tensor.try_borrow()?.0.clone()),
        (_, Ok(array)) => tensor_from_array(array),
        _ => tensor_from_array(py.import("numpy")?.call_method1("asarray", (value,))?.cast()?),
    };
    convert().inspect_err(|error: &PyErr| _ = error.add_note(py, format!("it was fed to {name:?}")))
}

#[pymethods]
impl Tensor {
    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// An array on the same memory. Strings and bfloat16, which NumPy cannot share, are copied.
    fn numpy<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyUntypedArray>> {
        match self.0.dtype() {
            DType::String | DType::BF16 => array_from_tensor(py, &self.0),
            _ => Exported::new(&mut self.0).or_raise()?.into_array(py),
        }
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        &mut self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (array, options) = (self.numpy(py)?, PyDict::new(py));
        options.set_item("dtype", dtype)?;
        if let Some(copy) = copy {
            options.set_item("copy", copy)?;
        }
        py.import("numpy")?.call_method(if copy.is_some() { "array" } else { "asarray" }, (array,), Some(&options))
    }

    fn __repr__(&self) -> String {
        format!("<demitasse.Tensor {}>", self.0)
    }
}
