//! DLPack, in and out, in both its legacy and its versioned capsule.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use demitasse_tensor::sharing::{self, Foreign};
use demitasse_tensor::{DType, MAX_RANK, Shape, Strides, Tensor as Values, contiguous_strides, element_count};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::release::Deferred;
use crate::tensor::Tensor;

/// DLPack's type and index of the CPU.
pub const CPU: (i32, i32) = (1, 0);
/// The device types that the CPU can read. CUDA and ROCm each have one for page-locked memory.
const HOST_DEVICES: [i32; 3] = [CPU.0, CUDA_HOST, ROCM_HOST];
const CUDA_HOST: i32 = 3;
const ROCM_HOST: i32 = 11;

// The flags of a versioned capsule.
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

// The type codes.
const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const BOOL: u8 = 6;

/// DLPack's `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut u8,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    description: Description,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    description: Description,
}

/// The struct that a capsule holds: DLPack's `DLManagedTensor` or `DLManagedTensorVersioned`.
trait Managed: Sized + 'static {
    const NAME: &CStr;
    const USED_NAME: &CStr;

    fn new(description: Description, flags: u64) -> Self;
    fn contents(&self) -> PyResult<(&Description, u64)>;
    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)>;
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
    const USED_NAME: &CStr = c"used_dltensor";

    fn new(description: Description, _: u64) -> Self {
        Self { description, context: ptr::null_mut(), deleter: Some(delete_export) }
    }

    fn contents(&self) -> PyResult<(&Description, u64)> {
        Ok((&self.description, 0))
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED_NAME: &CStr = c"used_dltensor_versioned";

    fn new(description: Description, flags: u64) -> Self {
        Self { version: [1, 0], context: ptr::null_mut(), deleter: Some(delete_export), flags, description }
    }

    fn contents(&self) -> PyResult<(&Description, u64)> {
        match self.version {
            [1, _] => Ok((&self.description, self.flags)),
            [major, _] => Err(PyBufferError::new_err(format!("the capsule is of DLPack {major}, but 1 is wanted"))),
        }
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

fn type_code(dtype: DType) -> Option<u8> {
    match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => Some(INT),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => Some(UINT),
        DType::F16 | DType::F32 | DType::F64 => Some(FLOAT),
        DType::BF16 => Some(BFLOAT),
        DType::Bool => Some(BOOL),
        _ => None,
    }
}

/// An exported tensor. It begins with the struct that the consumer sees, so one pointer serves for both.
#[repr(C)]
struct Export<M> {
    managed: M,
    _sizes_and_strides: Vec<i64>,
    _values: Values,
}

/// The deleter of our exports. Any thread may call it at any time, since it needs neither the GIL nor Python.
unsafe extern "C" fn delete_export<M>(managed: *mut M) {
    // SAFETY: `capsule` made the pointer from such a box, and DLPack calls a deleter once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

unsafe extern "C" fn delete_unused<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its first name was never consumed, and so still owns the export.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete_export(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>());
        }
    }
}

fn capsule<M: Managed>(py: Python<'_>, values: Values, flags: u64) -> PyResult<Bound<'_, PyAny>> {
    let dtype = values.dtype();
    let rank = values.rank();
    let code = type_code(dtype).ok_or_else(|| PyBufferError::new_err(format!("DLPack has no type for {dtype}")))?;
    let sizes = values.shape().iter().map(|&size| size as i64);
    let numbers: Vec<_> = sizes.chain(values.strides().iter().map(|&stride| stride as i64)).collect();
    sharing::expose(&values);
    let description = Description {
        data: sharing::address(&values),
        device: CPU.into(),
        rank: rank as i32,
        code,
        bits: 8 * dtype.size() as u8,
        lanes: 1,
        shape: numbers.as_ptr(),
        strides: numbers[rank..].as_ptr(),
        byte_offset: 0,
    };
    let export = Export { managed: M::new(description, flags), _sizes_and_strides: numbers, _values: values };
    let export = Box::into_raw(Box::new(export));
    // SAFETY: the name is static. The capsule owns the export if it can be made, and otherwise we still do.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(export.cast(), M::NAME.as_ptr(), Some(delete_unused::<M>)))
            .inspect_err(|_| delete_export(export.cast::<M>()))
    }
}

/// Whether the Python code that is asking for a capsule is PyTorch's. The protocol itself does not say who asks.
fn is_for_torch(py: Python<'_>) -> bool {
    let module = || py.import("sys")?.call_method0("_getframe")?.getattr("f_globals")?.get_item("__name__")?.extract();
    module().is_ok_and(|name: String| name.split('.').next() == Some("torch"))
}

/// The result of `__dlpack__`.
///
/// PyTorch writes to memory that is flagged read-only, so such memory is shared only if a consumer insists and is not
/// PyTorch. It also aborts on negative strides.
pub fn export(py: Python<'_>, values: Values, versioned: bool, copy: Option<bool>) -> PyResult<Bound<'_, PyAny>> {
    values.require_host().or_raise()?;
    let is_read_only = sharing::is_read_only(&values);
    let copies = copy.unwrap_or(is_read_only);
    if !copies && is_read_only && (!versioned || is_for_torch(py)) {
        return Err(PyBufferError::new_err("the tensor is read-only, which this consumer would ignore; allow a copy"));
    }
    if !copies && !values.is_contiguous() && values.strides().iter().any(|&stride| stride < 0) && is_for_torch(py) {
        return Err(PyBufferError::new_err("the tensor has a negative stride, but PyTorch has none; use contiguous()"));
    }
    let mut flags = if copies { IS_COPIED } else { 0 };
    if is_read_only && copy != Some(true) {
        flags |= READ_ONLY;
    }
    let values = if copies { values.deep_copy().or_raise()? } else { values };
    if versioned { capsule::<Versioned>(py, values, flags) } else { capsule::<Legacy>(py, values, flags) }
}

/// A consumed capsule's contents.
struct Imported<M: Managed>(NonNull<M>);

// SAFETY: DLPack lets any thread call the deleter, and nothing else is done with the pointer.
unsafe impl<M: Managed> Send for Imported<M> {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl<M: Managed> Sync for Imported<M> {}

impl<M: Managed> Drop for Imported<M> {
    fn drop(&mut self) {
        // SAFETY: renaming the capsule made its contents ours, to be deleted once.
        unsafe { self.0.as_ref().deleter().inspect(|delete| delete(self.0.as_ptr())) };
    }
}

/// Owns the memory from a capsule.
pub struct Producer {
    _contents: Box<dyn Send + Sync>,
    /// Tells the producer of a write.
    pub on_write: Option<Py<PyAny>>,
}

fn import<M: Managed>(capsule: &Bound<'_, PyAny>, read_only: bool, on_write: Option<Py<PyAny>>) -> PyResult<Values> {
    // SAFETY: the caller found a capsule of this name, which by the protocol holds an `M`.
    let managed = NonNull::new(unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), M::NAME.as_ptr()) }.cast::<M>());
    let managed = managed.ok_or_else(|| PyErr::fetch(capsule.py()))?;
    // SAFETY: as above; it lives until its deleter is called.
    let (description, flags) = unsafe { managed.as_ref() }.contents()?;
    let &Description { data, device: [device, _], rank, code, bits, lanes, shape, strides, byte_offset } = description;
    let refuse = |problem: String| PyBufferError::new_err(format!("the DLPack tensor {problem}"));
    if !HOST_DEVICES.contains(&device) {
        return Err(refuse(format!("lies on the device type {device}, but only the CPU is available")));
    }
    let matches = |dtype: &&DType| (type_code(**dtype), 8 * dtype.size(), 1) == (Some(code), bits.into(), lanes);
    let &dtype = (DType::ALL.iter().find(matches)).ok_or_else(|| {
        refuse(format!("has the type code {code}, with {lanes} x {bits} bits, which no tensor can hold"))
    })?;
    if !(0..=MAX_RANK as i32).contains(&rank) || (rank > 0 && shape.is_null()) {
        return Err(refuse(format!("has {rank} dimensions, or no shape")));
    }
    // SAFETY: by the protocol, a list that is not null has one number for each dimension.
    let numbers = |list: *const i64| (0..rank as usize).map(move |axis| unsafe { list.add(axis).read() });
    // A negative size becomes one that is too large.
    let shape: Shape = numbers(shape).map(|size| size as usize).collect();
    element_count(dtype, &shape).or_raise()?;
    let strides: Strides = if strides.is_null() {
        contiguous_strides(&shape)
    } else {
        numbers(strides).map(|step| step as isize).collect()
    };

    // SAFETY: it is a valid capsule, and the name is static.
    unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr()) };
    let owner = Box::new(Deferred::new(Producer { _contents: Box::new(Imported(managed)), on_write }));
    let first = data.wrapping_add(byte_offset as usize);
    let writable = !read_only && flags & READ_ONLY == 0;
    // SAFETY: the producer keeps this memory until the owner calls the deleter.
    unsafe { sharing::import(Foreign { first, dtype, shape: &shape, strides: &strides, writable, owner }) }.or_raise()
}

/// Consumes a capsule. `on_write` is called after each write in place through the tensor or its views.
#[pyfunction]
#[pyo3(signature = (capsule, read_only = false, on_write = None))]
pub fn from_capsule(capsule: &Bound<'_, PyAny>, read_only: bool, on_write: Option<Py<PyAny>>) -> PyResult<Tensor> {
    // SAFETY: the check accepts any object.
    let is_named = |name: &CStr| unsafe { ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) == 1 };
    if is_named(Versioned::NAME) {
        return Tensor::holding(import::<Versioned>(capsule, read_only, on_write)?);
    }
    if is_named(Legacy::NAME) {
        return Tensor::holding(import::<Legacy>(capsule, read_only, on_write)?);
    }
    let found = capsule.get_type().name()?;
    let wanted = "an object with __dlpack__, or a DLPack capsule that has not been used";
    Err(PyTypeError::new_err(format!("got a {found}, but {wanted} is wanted")))
}
