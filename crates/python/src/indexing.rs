//! Parses the key of `tensor[key]`.

use demitasse_eager::Index;
use demitasse_tensor::Tensor as Values;
use numpy::PyUntypedArray;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PySlice, PyTuple};

use crate::array::tensor_from_array;
use crate::tensor::Tensor;

/// The elements that a key selects.
pub enum Selection {
    /// The elements of a view.
    View(Vec<Index>),
    /// The elements at these row-major positions, for a key with lists, arrays or masks.
    Positions(Values),
}

/// Whether an item of a key is one integer, as a Python int or as a scalar of NumPy's or ours.
fn is_integer(item: &Bound<'_, PyAny>) -> bool {
    let has_dimensions = item.cast::<Tensor>().is_ok_and(|tensor| tensor.get().values().rank() > 0);
    !item.is_instance_of::<PyBool>()
        && !item.is_instance_of::<PyUntypedArray>()
        && !has_dimensions
        && (item.is_instance_of::<pyo3::types::PyInt>()
            || item.getattr("ndim").and_then(|rank| rank.eq(0)).unwrap_or(false))
        && item.getattr("dtype").map_or(true, |dtype| !dtype.to_string().contains("bool"))
}

pub fn select(key: &Bound<'_, PyAny>, shape: &[usize]) -> PyResult<Selection> {
    let py = key.py();
    let items: Vec<_> = key.cast::<PyTuple>().map_or_else(|_| vec![key.clone()], |tuple| tuple.iter().collect());
    let is_ellipsis = |item: &Bound<'_, PyAny>| item.is(py.Ellipsis());
    let takes_axis = |item: &&Bound<'_, PyAny>| !item.is_none() && !is_ellipsis(item);
    let is_basic = |item: &Bound<'_, PyAny>| {
        item.is_exact_instance_of::<pyo3::types::PyInt>() || item.is_instance_of::<PySlice>() || is_integer(item)
    };
    if !items.iter().filter(takes_axis).all(is_basic) {
        let positions = py.import("demitasse._arrays")?.call_method1("positions", (shape, PyTuple::new(py, items)?))?;
        return Ok(Selection::Positions(tensor_from_array(positions.cast()?)?));
    }
    let Some(unnamed) = shape.len().checked_sub(items.iter().filter(takes_axis).count()) else {
        return Err(PyIndexError::new_err(format!("there are too many indices for the shape {shape:?}")));
    };
    if items.iter().filter(|item| is_ellipsis(item)).count() > 1 {
        return Err(PyIndexError::new_err("an index can have only one ellipsis"));
    }
    let mut indices = Vec::new();
    let mut sizes = shape.iter().copied();
    for item in &items {
        if item.is_none() {
            indices.push(Index::NewAxis);
        } else if is_ellipsis(item) {
            indices.extend(sizes.by_ref().take(unnamed).map(whole));
        } else {
            indices.push(along(item, sizes.next().unwrap_or_default())?);
        }
    }
    Ok(Selection::View(indices))
}

/// Every position of an axis.
pub fn whole(length: usize) -> Index {
    Index::Slice { start: 0, length, step: 1 }
}

fn along(item: &Bound<'_, PyAny>, size: usize) -> PyResult<Index> {
    if let Ok(slice) = item.cast::<PySlice>() {
        let slice = slice.indices(size as isize)?;
        return Ok(Index::Slice { start: slice.start, length: slice.slicelength, step: slice.step });
    }
    let position = item.extract()?;
    demitasse_eager::resolve_axis(position, size)
        .map(Index::At)
        .map_err(|_| PyIndexError::new_err(format!("the index {position} is outside an axis of size {size}")))
}
