//! The methods that hand the memory to other frameworks and processes.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;

use demitasse_tensor::{Device, sharing};
use numpy::PyUntypedArray;
use pyo3::exceptions::{PyAttributeError, PyBufferError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::Tensor;
use crate::array::{array_from_tensor, array_on_tensor, has_numpy_type};
use crate::cuda;
use crate::dlpack::{self, Producer};
use crate::error::OrRaise;
use crate::release::{Deferred, DeleteHook};
use crate::shared_memory;

impl Tensor {
    /// Tells the framework that owns the memory that it has been written, so that its own tape notices.
    pub(super) fn report_write(&self, py: Python<'_>) -> PyResult<()> {
        let values = self.values();
        let producer = sharing::foreign_owner(&values).and_then(|owner| owner.downcast_ref::<Deferred<Producer>>());
        producer.and_then(|producer| producer.on_write.as_ref()).map_or(Ok(()), |report| report.call0(py).map(drop))
    }
}

#[pymethods]
impl Tensor {
    /// An array on the same memory. Strings and bfloat16, which NumPy cannot share, are copied.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyUntypedArray>> {
        let values = self.values();
        if let Device::Cuda(gpu) = values.device() {
            return Err(PyTypeError::new_err(format!(
                "the tensor lies on cuda:{gpu}, where NumPy cannot; use cpu() first"
            )));
        }
        if has_numpy_type(values.dtype()) { array_on_tensor(py, values) } else { array_from_tensor(py, &values) }
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) && !has_numpy_type(self.0.dtype()) {
            return Err(PyValueError::new_err(format!("NumPy cannot share {}; allow a copy", self.0.dtype())));
        }
        let array = self.numpy(py)?;
        let options = PyDict::new(py);
        options.set_item("dtype", dtype)?;
        if let Some(copy) = copy {
            options.set_item("copy", copy)?;
        }
        py.import("numpy")?.call_method(if copy.is_some() { "array" } else { "asarray" }, (array,), Some(&options))
    }

    /// Makes `array * tensor` a tensor, so that its gradient is not lost.
    #[classattr]
    fn __array_priority__() -> f64 {
        1000.0
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let dtype = this.get().0.dtype();
        if !has_numpy_type(dtype) {
            return Err(PyBufferError::new_err(format!("the buffer protocol has no format for {dtype}")));
        }
        // SAFETY: Python passes a view to fill. It refers to the array, which keeps the memory and releases the view.
        match unsafe { ffi::PyObject_GetBuffer(this.get().numpy(this.py())?.as_ptr(), view, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if self.0.requires_grad() {
            return Err(PyBufferError::new_err("the tensor requires grad, which DLPack would lose; use detach()"));
        }
        if self.0.device().is_gpu() {
            let values = self.values();
            let copies = sharing::is_read_only(&values) && copy != Some(false);
            let view = cuda::expose(py, &if copies { values.deep_copy().or_raise()? } else { values })?;
            return cuda::adapter(py)?.call_method1("export", (view, stream, (max_version, dl_device, copy)));
        }
        if stream.is_some_and(|stream| stream != -1) || dl_device.is_some_and(|device| device != dlpack::CPU) {
            return Err(PyBufferError::new_err(
                "the tensor lies on the CPU, but a stream or another device is asked for",
            ));
        }
        dlpack::export(py, self.values(), max_version.is_some_and(|(major, _)| major >= 1), copy)
    }

    fn __dlpack_device__(&self, py: Python<'_>) -> PyResult<(i32, i32)> {
        match self.0.device() {
            Device::Cuda(gpu) => cuda::adapter(py)?.call_method1("dlpack_device", (gpu,))?.extract(),
            Device::Cpu => Ok(dlpack::CPU),
        }
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if self.0.device().is_cpu() {
            return Err(PyAttributeError::new_err("the tensor lies on the CPU"));
        }
        if self.0.requires_grad() {
            return Err(PyBufferError::new_err("the tensor requires grad, which sharing would lose; use detach()"));
        }
        cuda::adapter(py)?.call_method1("array_interface", (cuda::torch_view(py, self)?,))
    }

    /// The address of the first element.
    fn data_ptr(&self) -> usize {
        let values = self.values();
        sharing::expose(&values);
        sharing::address(&values).expose_provenance()
    }

    /// Moves the memory to where other processes can map it. Its views follow; other frameworks keep the old memory.
    fn share_memory_(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        shared_memory::share(this.get()).map(|()| this)
    }

    /// Whether the tensor lies in shared memory.
    fn is_shared(&self) -> bool {
        shared_memory::is_shared(self)
    }

    /// Calls `hook` once, after the last view and the last export of this tensor's memory have gone.
    fn _register_storage_delete_hook(&self, hook: Bound<'_, PyAny>) -> PyResult<()> {
        if !hook.is_callable() {
            return Err(PyTypeError::new_err(format!(
                "the hook is a {}, but must be callable",
                hook.get_type().name()?
            )));
        }
        sharing::add_drop_guard(&self.values(), Arc::new(DeleteHook::deferred(hook.unbind())));
        Ok(())
    }
}
