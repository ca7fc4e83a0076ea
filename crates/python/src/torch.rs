//! A `torch.Tensor` as the external tensor of a blob. The code that needs PyTorch's API is in `demitasse._torch`.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use demitasse_runtime::{Blob, Error, ExternalTensor, Object, Result, Value};
use demitasse_tensor::{DType, Device, Tensor as Values, sharing};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use pyo3::{ffi, intern};

use crate::error::{OrRaise, from_exception};
use crate::gil::released;
use crate::release::{Deferred, call_unraisable};
use crate::tensor::Tensor;

fn adapter(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "demitasse._torch"))
}

pub fn with_python<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::try_attach(work).ok_or_else(|| Error::new("Python is shutting down"))?.map_err(from_exception)
}

/// Whether a value is a `torch.Tensor`. PyTorch is not imported for this.
pub fn is_tensor(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = value.py();
    let modules = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?.cast_into::<PyDict>()?;
    let class = modules.get_item(intern!(py, "torch"))?.and_then(|torch| torch.getattr(intern!(py, "Tensor")).ok());
    class.map_or(Ok(false), |class| value.is_instance(&class))
}

/// `call_method0` without the bound method that it makes under the stable ABI, which costs as much as these calls.
#[allow(unsafe_code)]
fn call_method_directly<'py>(object: &Bound<'py, PyAny>, method: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyAny>> {
    let end = std::ptr::null_mut::<ffi::PyObject>();
    // SAFETY: both objects are alive, the list of arguments is ended, and the result is a new reference or null.
    unsafe {
        Bound::from_owned_ptr_or_err(
            object.py(),
            ffi::PyObject_CallMethodObjArgs(object.as_ptr(), method.as_ptr(), end),
        )
    }
}

/// An array on the memory of a torch tensor on the CPU.
///
/// `numpy()` pins the storage, and refuses every tensor that cannot be shared except one: after a failed `resize_`, the
/// shape reaches past the storage. That case is checked here.
#[pyfunction]
pub fn array_on_torch<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyUntypedArray>> {
    let py = tensor.py();
    let requires_grad = tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
    let plain = if requires_grad { &tensor.call_method0(intern!(py, "detach"))? } else { tensor };
    let array: Bound<'_, PyUntypedArray> = call_method_directly(plain, intern!(py, "numpy"))?.cast_into()?;
    let offset: u64 = call_method_directly(plain, intern!(py, "storage_offset"))?.extract()?;
    let storage = call_method_directly(plain, intern!(py, "untyped_storage"))?;
    let available: u64 = call_method_directly(&storage, intern!(py, "nbytes"))?.extract()?;
    let spans = array.shape().iter().zip(array.strides()).map(|(&size, &stride)| (size as i128 - 1) * stride as i128);
    if spans.sum::<i128>() + (i128::from(offset) + 1) * array.dtype().itemsize() as i128 > available.into() {
        adapter(py)?.call_method1("check_memory", (tensor,))?;
    }
    Ok(array)
}

/// Keeps a torch tensor's memory where it is. Drop the views first: one that outlives the loan pins it for good.
pub struct Loan(Py<PyAny>);

impl Loan {
    pub fn begin(tensor: &Bound<'_, PyAny>) -> PyResult<(Self, Values)> {
        let py = tensor.py();
        let loan = Self(adapter(py)?.call_method1(intern!(py, "lend"), (tensor,))?.unbind());
        let values = loan.0.bind(py).getattr(intern!(py, "memory"))?.cast::<Tensor>()?.get().values();
        Ok((loan, values))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        Python::try_attach(|py| self.0.bind(py).getattr(intern!(py, "end")).map(|end| call_unraisable(&end)));
    }
}

struct ExternalTorchTensor {
    tensor: Deferred<Py<PyAny>>,
    /// The memory while it is borrowed. The view comes before the loan, so that it is dropped first.
    lent: Mutex<Option<(Values, Loan)>>,
}

impl ExternalTorchTensor {
    fn of(tensor: Bound<'_, PyAny>) -> Arc<dyn ExternalTensor> {
        Arc::new(Self { tensor: Deferred::new(tensor.unbind()), lent: None.into() })
    }
}

impl Object for ExternalTorchTensor {
    fn description(&self) -> &'static str {
        "a torch.Tensor"
    }
}

/// The values as an argument of the adapter, and whether they must stay shared with other blobs.
fn for_torch(values: &Values) -> PyResult<(Tensor, bool)> {
    let is_alias = sharing::is_alias(values);
    Ok((Tensor::holding(if is_alias { values.clone() } else { values.deep_copy().or_raise()? })?, is_alias))
}

impl ExternalTensor for ExternalTorchTensor {
    fn lend(&self) -> Result<Values> {
        let (loan, values) = with_python(|py| Loan::begin(self.tensor.bind(py)))?;
        let _earlier = self.lent.lock().unwrap_or_else(PoisonError::into_inner).replace((values.clone(), loan));
        Ok(values)
    }

    fn take_back(&self, value: Value) -> Result<Option<Value>> {
        let lent = self.lent.lock().unwrap_or_else(PoisonError::into_inner).take();
        let values = match value {
            Value::Tensor(values) if values.dtype() != DType::String => values,
            other => return Ok(Some(other)),
        };
        with_python(move |py| {
            let is_where_it_was = |(old, _): &(Values, Loan)| {
                sharing::same_storage(old, &values)
                    && (old.dtype(), old.len(), old.storage_offset())
                        == (values.dtype(), values.len(), values.storage_offset())
            };
            let follows = match lent.as_ref().filter(|lent| is_where_it_was(lent)) {
                Some((old, _)) if old.shape() == values.shape() => true,
                Some(_) => adapter(py)?.call_method1("reshape", (&*self.tensor, values.shape()))?.is_truthy()?,
                None => {
                    let (replacement, is_alias) = for_torch(&values)?;
                    adapter(py)?.call_method1("replace", (&*self.tensor, replacement, is_alias))?.is_truthy()?
                }
            };
            let refused = (!follows).then_some(Value::from(values));
            drop(lent);
            Ok(refused)
        })
    }
}

/// Makes a blob share a torch tensor. `blob` is called only once the tensor has been accepted.
///
/// A tensor that lies elsewhere than it is `wanted` is copied there instead, as an array is.
pub fn feed(tensor: &Bound<'_, PyAny>, wanted: Option<Device>, blob: impl FnOnce() -> Blob) -> PyResult<()> {
    let py = tensor.py();
    adapter(py)?.call_method1("check", (tensor,))?;
    let found =
        adapter(py)?.call_method1("gpu_of", (tensor,))?.extract::<Option<u16>>()?.map_or(Device::Cpu, Device::Cuda);
    if let Some(device) = wanted.filter(|&device| device != found) {
        let values = adapter(py)?.call_method1("copy", (tensor,))?.cast::<Tensor>()?.get().values();
        let blob = blob();
        return released(py, || blob.feed(values.to(device)?)).or_raise();
    }
    let external = ExternalTorchTensor::of(tensor.clone());
    let blob = blob();
    released(tensor.py(), || blob.set_external(external)).or_raise()
}

/// The torch tensor that a blob shares. The first call moves the blob's values into a new one.
pub fn fetch(py: Python<'_>, name: &str, blob: &Blob) -> PyResult<Py<PyAny>> {
    adapter(py)?;
    let make = |values: &Values| {
        with_python(|py| adapter(py)?.call_method1("adopt", for_torch(values)?).map(ExternalTorchTensor::of))
    };
    let external: Arc<dyn Any + Send + Sync> = released(py, || blob.external_or(name, make)).or_raise()?;
    let external = external
        .downcast_ref::<ExternalTorchTensor>()
        .ok_or_else(|| Error::new(format!("{name:?} is another framework's")));
    Ok(external.or_raise()?.tensor.clone_ref(py))
}
