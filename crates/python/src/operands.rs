//! Python's arguments in the forms that eager tensors take.

use demitasse_eager::{Operand, Scalar, Variable};
use demitasse_runtime::Result;
use demitasse_tensor::Shape;
use numpy::PyUntypedArray;
use pyo3::exceptions::{PyIndexError, PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyTuple};

use crate::error::OrRaise;
use crate::exchange::shared_or_copied;
use crate::gil::released;
use crate::tensor::Tensor;

/// Below this many elements, releasing the GIL costs more than other threads gain.
const MIN_ELEMENTS_WITHOUT_GIL: usize = 1 << 14;

/// Does work on this many elements, without the GIL if they are many.
#[inline]
pub fn compute<T: Send>(py: Python<'_>, elements: usize, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    if elements < MIN_ELEMENTS_WITHOUT_GIL { demitasse_runtime::guarded(work) } else { released(py, work) }.or_raise()
}

/// The number of an operand's elements.
#[inline]
pub fn operand_size(operand: &Operand) -> usize {
    if let Operand::Variable(variable) = operand { variable.element_count() } else { 1 }
}

/// Converts a tensor, an array or a number. Returns `None` for anything that is not meant as an operand.
#[inline]
pub fn try_operand(value: &Bound<'_, PyAny>) -> PyResult<Option<Operand>> {
    Ok(Some(if let Ok(tensor) = value.cast::<Tensor>() {
        Operand::Variable(tensor.get().variable().clone())
    } else if let Ok(number) = value.cast::<PyFloat>() {
        Operand::Scalar(Scalar::Float(number.value()))
    } else if let Ok(truth) = value.cast::<PyBool>() {
        Operand::Scalar(Scalar::Bool(truth.is_true()))
    } else if value.is_instance_of::<PyInt>() {
        Operand::Scalar(Scalar::Integer(value.extract()?))
    } else {
        return foreign_operand(value);
    }))
}

fn foreign_operand(value: &Bound<'_, PyAny>) -> PyResult<Option<Operand>> {
    if let Ok(array) = value.cast::<PyUntypedArray>() {
        return Ok(Some(Operand::Variable(Variable::new(shared_or_copied(array)?).or_raise()?)));
    }
    if value.is_instance(&value.py().import("numpy")?.getattr("generic")?)? {
        let item = value.call_method0("item")?;
        return if item.get_type().is(value.get_type()) { Ok(None) } else { try_operand(&item) };
    }
    if value.hasattr("__dlpack__")? {
        let found = value.get_type().fully_qualified_name()?;
        return Err(PyTypeError::new_err(format!("got a {found}; share it with demitasse.as_tensor first")));
    }
    Ok(None)
}

/// [`try_operand`], with a `TypeError` in place of `None`.
pub fn operand(value: &Bound<'_, PyAny>) -> PyResult<Operand> {
    if let Some(operand) = try_operand(value)? {
        return Ok(operand);
    }
    let found = value.get_type().name()?;
    Err(PyTypeError::new_err(format!("got a {found}, but a tensor or a number is wanted")))
}

/// Integers that are given one by one, or as one sequence.
pub fn integers(arguments: &Bound<'_, PyTuple>) -> PyResult<Vec<isize>> {
    match arguments.len() {
        1 => one_or_more(&arguments.get_item(0)?),
        _ => arguments.extract(),
    }
}

/// One integer, or a sequence of them.
pub fn one_or_more(value: &Bound<'_, PyAny>) -> PyResult<Vec<isize>> {
    value.extract().map(|single| vec![single]).or_else(|_| value.extract())
}

/// An axis, which counts from the end if it is negative.
pub fn axis(dim: isize, rank: usize) -> PyResult<usize> {
    demitasse_eager::resolve_axis(dim, rank).map_err(|error| PyIndexError::new_err(error.to_string()))
}

/// Replaces a -1 among `sizes` by the size that makes `count` elements in all.
pub fn complete_shape(sizes: &[isize], count: usize) -> PyResult<Shape> {
    let known = sizes
        .iter()
        .filter(|&&size| size != -1)
        .try_fold(1usize, |product, &size| product.checked_mul(size.try_into().ok()?));
    let remainder = match (known, sizes.iter().filter(|&&size| size == -1).count()) {
        (Some(_), 0) => 0,
        (Some(known), 1) if known > 0 && count.is_multiple_of(known) => count / known,
        _ => return Err(PyRuntimeError::new_err(format!("{count} elements cannot take the shape {sizes:?}"))),
    };
    Ok(sizes.iter().map(|&size| size.try_into().unwrap_or(remainder)).collect())
}
