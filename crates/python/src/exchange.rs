//! The ways into a tensor from arrays and other frameworks.

use std::ffi::CString;

use demitasse_tensor::{Tensor as Values, sharing};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyUserWarning, PyValueError};
use pyo3::prelude::*;

use crate::array::{array_for_reading, number_type, tensor_from_array, tensor_on_array};
use crate::error::OrRaise;
use crate::tensor::Tensor;
use crate::torch::{self, Loan};

/// A tensor on the memory of a NumPy array.
///
/// An array that is not contiguous is copied, with a warning. `copy=False` shares any strides, and fails if it cannot.
/// `copy=True` always copies. A read-only array gives a read-only tensor.
#[pyfunction]
#[pyo3(signature = (array, /, *, copy = None))]
pub fn from_numpy(array: &Bound<'_, PyUntypedArray>, copy: Option<bool>) -> PyResult<Tensor> {
    let Some(dtype) = number_type(array)? else {
        return Err(PyTypeError::new_err(format!("the array holds {}, but real numbers are wanted", array.dtype())));
    };
    let (values, warning) = match (tensor_on_array(array, dtype)?, copy) {
        (Ok(values), Some(false)) => return Tensor::holding(values),
        (Ok(values), None) if values.is_contiguous() => return Tensor::holding(values),
        (Ok(values), _) => (values.deep_copy().or_raise()?, "it is not contiguous; copy=False shares any strides"),
        (Err(reason), Some(false)) => {
            return Err(PyValueError::new_err(format!("the array cannot be shared: {reason}")));
        }
        (Err(reason), _) => (tensor_from_array(array)?, reason),
    };
    if copy.is_none() {
        let warning = CString::new(format!("from_numpy copies this array, because {warning}"))?;
        PyErr::warn(array.py(), &array.py().get_type::<PyUserWarning>(), &warning, 1)?;
    }
    Tensor::holding(values)
}

/// The array's own memory where that can be shared, and otherwise a copy.
pub fn shared_or_copied(array: &Bound<'_, PyUntypedArray>) -> PyResult<Values> {
    let shared = number_type(array)?.map(|dtype| tensor_on_array(array, dtype)).transpose()?;
    shared.and_then(Result::ok).map_or_else(|| tensor_from_array(array), Ok)
}

/// A read-only view of any array or tensor that is fed to `name`. The loan must outlive the view.
pub fn values_of(value: &Bound<'_, PyAny>, name: &str) -> PyResult<(Values, Option<Loan>)> {
    let py = value.py();
    let convert = || match (value.cast::<Tensor>(), value.cast::<PyUntypedArray>()) {
        (Ok(tensor), _) => Ok((tensor.get().values(), None)),
        (_, Ok(array)) => Ok((shared_or_copied(array)?, None)),
        _ if torch::is_tensor(value)? => Loan::begin(value).map(|(loan, values)| (values, Some(loan))),
        _ if value.hasattr("__dlpack__")? => {
            let tensor = py.import("demitasse._exchange")?.call_method1("as_tensor", (value,))?;
            Ok((tensor.cast::<Tensor>()?.get().values(), None))
        }
        _ => Ok((shared_or_copied(py.import("numpy")?.call_method1("asarray", (value,))?.cast()?)?, None)),
    };
    let (values, loan) =
        convert().inspect_err(|error: &PyErr| _ = error.add_note(py, format!("it was fed to {name:?}")))?;
    Ok((sharing::protect(values), loan))
}

/// A copy of an array of `bytes` objects.
#[pyfunction]
pub fn strings(array: &Bound<'_, PyUntypedArray>) -> PyResult<Tensor> {
    Tensor::holding(tensor_from_array(array)?)
}

/// An array for reading the values at once. Unlike `numpy()`, it does not count as an export.
#[pyfunction]
pub fn peek<'py>(tensor: &Bound<'py, Tensor>) -> PyResult<Bound<'py, PyUntypedArray>> {
    array_for_reading(tensor.py(), tensor.get().values())
}

/// How many other tensors and exports hold the tensor's memory, and how often it has been written.
#[pyfunction]
pub fn inspect_memory(tensor: &Tensor) -> (usize, u64) {
    let values = tensor.values();
    // The tensor itself and `values` do not count.
    (sharing::view_count(&values) - 2, sharing::write_count(&values))
}
