//! Tensors in memory that other processes can map. It is passed as file descriptors, which Windows does not have.

#![allow(unsafe_code)]

pub use imp::*;

#[cfg(unix)]
mod imp {
    use std::fs::File;
    use std::os::fd::{BorrowedFd, RawFd};

    use demitasse_tensor::shared_memory;
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    use crate::dtype::ElementType;
    use crate::error::OrRaise;
    use crate::tensor::Tensor;

    pub fn share(tensor: &Tensor) -> PyResult<()> {
        // The GIL is kept, so that no thread can fork while the list of mapped files is locked.
        tensor.variable().share_memory().or_raise()
    }

    pub fn is_shared(tensor: &Tensor) -> bool {
        shared_memory::location(&tensor.values()).is_some()
    }

    /// The descriptor, first byte and size of a storage in shared memory.
    #[pyfunction]
    pub fn shared_location(tensor: &Tensor) -> PyResult<(RawFd, usize, usize)> {
        let location = shared_memory::location(&tensor.values());
        let location = location.ok_or_else(|| PyValueError::new_err("the tensor is not in shared memory"))?;
        Ok((location.descriptor, location.start, location.bytes))
    }

    /// A view, with its shape, strides and offset, of the storage at a location. The descriptor stays the caller's.
    #[pyfunction]
    pub fn open_shared(
        location: (RawFd, usize, usize),
        dtype: &ElementType,
        layout: (Vec<usize>, Vec<isize>, usize),
    ) -> PyResult<Tensor> {
        let (descriptor, start, bytes) = location;
        let (shape, strides, offset) = layout;
        // SAFETY: the caller keeps the descriptor open during this call.
        let file = File::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?);
        // SAFETY: the tensor becomes a variable, and processes that share it take turns, as the manual says.
        let storage = unsafe { shared_memory::open(file, start, bytes, dtype.0) }.or_raise()?;
        Tensor::holding(storage.as_strided(&shape, &strides, offset).or_raise()?)
    }
}

#[cfg(not(unix))]
mod imp {
    use pyo3::exceptions::PyNotImplementedError;
    use pyo3::prelude::*;

    use crate::tensor::Tensor;

    fn refuse() -> PyResult<()> {
        Err(PyNotImplementedError::new_err("tensors cannot be shared between processes on Windows; send a copy"))
    }

    pub fn share(_: &Tensor) -> PyResult<()> {
        refuse()
    }

    pub fn is_shared(_: &Tensor) -> bool {
        false
    }

    #[pyfunction]
    pub fn shared_location(_tensor: &Tensor) -> PyResult<()> {
        refuse()
    }

    #[pyfunction]
    pub fn open_shared(_location: Py<PyAny>, _dtype: Py<PyAny>, _layout: Py<PyAny>) -> PyResult<()> {
        refuse()
    }
}
