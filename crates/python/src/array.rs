//! NumPy arrays as tensors, and tensors as arrays.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;

use demitasse_proto::{Message, TensorProto};
use demitasse_runtime::saved;
use demitasse_tensor::sharing::{self, Foreign};
use demitasse_tensor::{ByteString, DType, Device, Strides, Tensor};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NPY_TYPES, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArray1, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};

use crate::error::OrRaise;
use crate::release::{Deferred, DroppedUnlocked};

/// Each type that NumPy has too, with NumPy's kind letter and type number.
const TYPES: [(DType, u8, NPY_TYPES); 12] = [
    (DType::F32, b'f', NPY_TYPES::NPY_FLOAT),
    (DType::F64, b'f', NPY_TYPES::NPY_DOUBLE),
    (DType::F16, b'f', NPY_TYPES::NPY_HALF),
    (DType::I32, b'i', NPY_TYPES::NPY_INT),
    (DType::I64, b'i', if size_of::<std::ffi::c_long>() == 8 { NPY_TYPES::NPY_LONG } else { NPY_TYPES::NPY_LONGLONG }),
    (DType::I16, b'i', NPY_TYPES::NPY_SHORT),
    (DType::I8, b'i', NPY_TYPES::NPY_BYTE),
    (DType::U8, b'u', NPY_TYPES::NPY_UBYTE),
    (DType::U16, b'u', NPY_TYPES::NPY_USHORT),
    (DType::U32, b'u', NPY_TYPES::NPY_UINT),
    (
        DType::U64,
        b'u',
        if size_of::<std::ffi::c_long>() == 8 { NPY_TYPES::NPY_ULONG } else { NPY_TYPES::NPY_ULONGLONG },
    ),
    (DType::Bool, b'b', NPY_TYPES::NPY_BOOL),
];

/// The type that has NumPy's kind letter and this size in bytes.
#[inline]
fn find_type(kind: u8, size: usize) -> Option<DType> {
    TYPES.iter().find(|(dtype, letter, _)| *letter == kind && dtype.size() == size).map(|(dtype, ..)| *dtype)
}

/// A copy of an array of any strides and byte order. Arrays of text or objects become tensors of strings.
pub fn tensor_from_array(array: &Bound<'_, PyUntypedArray>) -> PyResult<Tensor> {
    let mut tensor = Tensor::default();
    match Numbers::of(array)? {
        Some(numbers) => numbers.copy_to(&mut tensor)?,
        None => tensor = strings_from_array(array)?,
    }
    Ok(tensor)
}

/// An array of numbers that lie side by side, in the machine's byte order.
pub struct Numbers<'py> {
    array: Bound<'py, PyUntypedArray>,
    dtype: DType,
}

impl<'py> Numbers<'py> {
    /// Wraps the array if it has that form, and otherwise a copy. Returns `None` for an array of text or objects.
    pub fn of(array: &Bound<'py, PyUntypedArray>) -> PyResult<Option<Self>> {
        let py = array.py();
        let descriptor = array.dtype();
        let kind = descriptor.kind();
        let size = descriptor.itemsize();
        if b"SUOT".contains(&kind) {
            return Ok(None);
        }
        let Some(dtype) = find_type(kind, size) else {
            return Err(PyRuntimeError::new_err(format!("the array holds {descriptor}, which no tensor can")));
        };
        if !array.is_exact_instance_of::<PyUntypedArray>() {
            refuse_masked(array)?;
        }
        if array.is_c_contiguous() && descriptor.is_native_byteorder() != Some(false) {
            return Ok(Some(Self { array: array.clone(), dtype }));
        }
        let numpy = py.import(intern!(py, "numpy"))?;
        let array = numpy.call_method1(intern!(py, "asarray"), (array, dtype.name(), "C"))?.cast_into()?;
        Ok(Some(Self { array, dtype }))
    }

    /// Gives `tensor` the array's type, shape and values, in the memory that it has where possible.
    pub fn copy_to(&self, tensor: &mut Tensor) -> PyResult<()> {
        tensor.reset(self.dtype, self.array.shape()).or_raise()?;
        let target = tensor.as_mut_bytes().or_raise()?;
        // SAFETY: the array is contiguous with this shape and element size, so it has as many bytes as the tensor, and
        // holding the GIL keeps it from being resized. `copy` allows the array to be a view of this very tensor.
        unsafe { ptr::copy((*self.array.as_array_ptr()).fields.data.cast(), target.as_mut_ptr(), target.len()) };
        Ok(())
    }
}

/// Fails for an array with masked values. Those are arbitrary, and a tensor has no way to say so.
fn refuse_masked(array: &Bound<'_, PyUntypedArray>) -> PyResult<()> {
    if array.py().import("numpy.ma")?.call_method1("is_masked", (array,))?.is_truthy()? {
        return Err(PyRuntimeError::new_err("the array has masked values; choose them with .filled(value) first"));
    }
    Ok(())
}

/// The bytes of a `bytes`, or the UTF-8 of a `str`.
pub fn byte_string(value: &Bound<'_, PyAny>) -> Option<PyResult<ByteString>> {
    match (value.cast::<PyBytes>(), value.cast::<PyString>()) {
        (Ok(bytes), _) => Some(Ok(bytes.as_bytes().to_vec())),
        (_, Ok(text)) => Some(text.to_str().map(|text| text.as_bytes().to_vec())),
        _ => None,
    }
}

fn strings_from_array(array: &Bound<'_, PyUntypedArray>) -> PyResult<Tensor> {
    let string = |item: PyResult<Bound<'_, PyAny>>| {
        let item = item?;
        byte_string(&item).unwrap_or_else(|| {
            let found = item.get_type().name()?;
            Err(PyRuntimeError::new_err(format!("an array of objects must hold bytes or str, but this has {found}")))
        })
    };
    let strings: Vec<_> = array.getattr("flat")?.try_iter()?.map(string).collect::<PyResult<_>>()?;
    Tensor::from_slice(array.shape(), &strings).or_raise()
}

/// A new array with the tensor's values. Strings become `bytes` objects, and bfloat16, which NumPy lacks, float32.
pub fn array_from_tensor<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyUntypedArray>> {
    match tensor.dtype() {
        _ if tensor.device().is_gpu() => return array_from_tensor(py, &tensor.to(Device::Cpu).or_raise()?),
        DType::BF16 => return array_from_tensor(py, &tensor.cast(DType::F32).or_raise()?),
        _ if !tensor.is_contiguous() => return array_from_tensor(py, &tensor.contiguous().or_raise()?),
        DType::String => {
            let strings = tensor.as_slice::<ByteString>().or_raise()?.iter();
            let flat = PyArray1::from_iter(py, strings.map(|string| PyBytes::new(py, string).into_any().unbind()));
            return Ok(flat.call_method1("reshape", (PyTuple::new(py, tensor.shape())?,))?.cast_into()?);
        }
        _ => {}
    }
    let bytes = tensor.as_bytes().or_raise()?;
    // SAFETY: with no address given, NumPy allocates a contiguous array of the tensor's shape and element size.
    unsafe {
        let array = new_array(py, tensor, ptr::null_mut(), true)?;
        ptr::copy_nonoverlapping(bytes.as_ptr(), (*array.as_array_ptr()).fields.data.cast(), bytes.len());
        Ok(array)
    }
}

/// Keeps a tensor's memory alive for the arrays that view it.
#[pyclass(frozen, module = "demitasse._native")]
struct ArrayMemory(DroppedUnlocked<Tensor>);

/// An array on the memory of a tensor from `sharing::export` or `sharing::adopt`, which is writable if the tensor is.
#[inline]
pub fn array_on_tensor(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyUntypedArray>> {
    sharing::expose(&tensor);
    let writable = !sharing::is_read_only(&tensor);
    view(py, tensor, writable)
}

/// A read-only array on the tensor's memory, or a copy of strings and bfloat16.
pub fn array_for_reading(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyUntypedArray>> {
    if has_numpy_type(tensor.dtype()) && tensor.device().is_cpu() {
        view(py, tensor, false)
    } else {
        array_from_tensor(py, &tensor)
    }
}

/// Whether NumPy can view elements of this type.
#[inline]
pub fn has_numpy_type(dtype: DType) -> bool {
    !matches!(dtype, DType::String | DType::BF16)
}

#[inline]
fn view(py: Python<'_>, tensor: Tensor, writable: bool) -> PyResult<Bound<'_, PyUntypedArray>> {
    tensor.require_host().or_raise()?;
    let owner = Bound::new(py, ArrayMemory(DroppedUnlocked::new(tensor)))?;
    let tensor = &*owner.get().0;
    // SAFETY: `owner` keeps the memory alive. The array takes over our reference to it, even if that fails.
    unsafe {
        let array = new_array(py, tensor, sharing::address(tensor).cast(), writable)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// An array with the type, shape and strides of `like`, on `data`. If that is null, `like` must be contiguous.
///
/// # Safety
/// Unless it is null, `data` must be valid for all elements as long as the array is used.
#[inline]
unsafe fn new_array<'py>(
    py: Python<'py>,
    like: &Tensor,
    data: *mut c_void,
    writable: bool,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let Some(&(.., number)) = TYPES.iter().find(|(dtype, ..)| *dtype == like.dtype()) else {
        return Err(PyRuntimeError::new_err(format!("NumPy has no type for {}", like.dtype())));
    };
    let flags = if writable && !data.is_null() { NPY_ARRAY_WRITEABLE } else { 0 };
    let in_bytes = |stride: isize| stride.wrapping_mul(like.dtype().size() as isize);
    let mut strides: Strides =
        if like.is_contiguous() { Strides::new() } else { like.strides().into_iter().map(in_bytes).collect() };
    // SAFETY: a tensor's sizes fit an `isize`, and NumPy only reads them. It returns a new array or sets an exception.
    unsafe {
        let array = PY_ARRAY_API.PyArray_New(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            like.rank() as c_int,
            like.shape().as_ptr().cast::<npy_intp>().cast_mut(),
            number as c_int,
            if strides.is_empty() { ptr::null_mut() } else { strides.as_mut_ptr() },
            data,
            0,
            flags,
            ptr::null_mut(),
        );
        Ok(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked())
    }
}

/// The type of an array's numbers, whatever their byte order.
#[inline]
pub fn number_type(array: &Bound<'_, PyUntypedArray>) -> PyResult<Option<DType>> {
    let descriptor = array.dtype();
    let kind = descriptor.kind();
    let size = descriptor.itemsize();
    if let Some(dtype) = find_type(kind, size) {
        return Ok(Some(dtype));
    }
    // The package ml_dtypes adds this type to NumPy, and JAX uses it.
    Ok((size == 2 && descriptor.getattr("name")?.eq("bfloat16")?).then_some(DType::BF16))
}

/// A tensor on the memory of an array of `dtype`, or the reason why there can be none.
#[inline]
pub fn tensor_on_array(array: &Bound<'_, PyUntypedArray>, dtype: DType) -> PyResult<Result<Tensor, &'static str>> {
    if !array.is_exact_instance_of::<PyUntypedArray>() {
        refuse_masked(array)?;
    }
    // SAFETY: the pointer is that of a live array.
    let (first, flags) = unsafe { ((*array.as_array_ptr()).fields.data, (*array.as_array_ptr()).fields.flags) };
    // Sizes are powers of two, and divisions would be a good part of the time that this takes.
    let shape = array.shape();
    let size = dtype.size() as isize;
    let is_odd = |(&length, &stride): (&usize, &isize)| length > 1 && stride & (size - 1) != 0;
    if array.dtype().is_native_byteorder() == Some(false) {
        return Ok(Err("its byte order is not the machine's"));
    }
    if first.addr() & (dtype.size() - 1) != 0 || shape.iter().zip(array.strides()).any(is_odd) {
        return Ok(Err("its elements are not aligned"));
    }
    let strides: Strides = array.strides().iter().map(|stride| stride >> size.trailing_zeros()).collect();
    let writable = flags & NPY_ARRAY_WRITEABLE != 0;
    let owner = Box::new(Deferred::new(array.clone().unbind()));
    // SAFETY: the owner keeps the array alive, and NumPy does not resize an array that others refer to.
    unsafe { sharing::import(Foreign { first: first.cast(), dtype, shape, strides: &strides, writable, owner }) }
        .map(Ok)
        .or_raise()
}

/// The array that a serialized `TensorProto` holds.
#[pyfunction]
pub fn array_from_proto<'py>(py: Python<'py>, tensor: &[u8]) -> PyResult<Bound<'py, PyUntypedArray>> {
    array_from_tensor(py, &saved::tensor_from_proto(&TensorProto::decode(tensor).or_raise()?).or_raise()?)
}

/// An array as a serialized `TensorProto`.
#[pyfunction]
pub fn array_to_proto(array: &Bound<'_, PyUntypedArray>) -> PyResult<Vec<u8>> {
    Ok(saved::tensor_to_proto(&tensor_from_array(array)?).or_raise()?.encode())
}
