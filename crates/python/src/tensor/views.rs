//! Indexing, and the methods that give views.

use demitasse_eager::{Index, Operand, Scalar, Variable};
use demitasse_tensor::Shape;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Tensor;
use crate::error::OrRaise;
use crate::indexing::{Selection, select, whole};
use crate::operands::{axis, complete_shape, compute, integers, operand};

impl Tensor {
    fn fill<'py>(this: Bound<'py, Self>, source: &Operand) -> PyResult<Bound<'py, Self>> {
        let variable = this.get().variable();
        compute(this.py(), variable.element_count(), || variable.assign(&[], source))?;
        this.get().report_write(this.py()).map(|()| this)
    }

    fn reshaped(&self, py: Python<'_>, shape: &[usize]) -> PyResult<Self> {
        match self.0.view(shape).or_raise()? {
            Some(view) => Ok(view.into()),
            None => self.derive(py, |variable| variable.reshape(shape)),
        }
    }
}

#[pymethods]
impl Tensor {
    /// Integers, slices, `None` and `...` give a view. Lists, arrays and masks give a copy, by NumPy's rules.
    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> PyResult<Self> {
        match select(key, self.values().shape())? {
            Selection::View(indices) => self.0.index(&indices).or_raise(),
            Selection::Positions(positions) => compute(key.py(), positions.len(), || self.0.take(&positions)),
        }
        .map(Self::from)
    }

    fn __setitem__(&self, key: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = key.py();
        let selection = select(key, self.values().shape())?;
        let source = if value.is_instance_of::<pyo3::types::PyList>() {
            operand(&py.import("numpy")?.call_method1("asarray", (value,))?)?
        } else {
            operand(value)?
        };
        compute(py, self.0.element_count(), || match &selection {
            Selection::View(indices) => self.0.assign(indices, &source),
            Selection::Positions(positions) => self.0.put(positions, &source),
        })?;
        self.report_write(py)
    }

    fn __iter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let builtins = this.py().import("builtins")?;
        builtins.call_method1("map", (this.getattr("__getitem__")?, builtins.call_method1("range", (this.len()?,))?))
    }

    /// Overwrites the elements with those of `source`, broadcast and converted.
    fn copy_<'py>(this: Bound<'py, Self>, source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        Self::fill(this, &operand(source)?)
    }

    /// Sets every element to `value`.
    fn fill_<'py>(this: Bound<'py, Self>, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        Self::fill(this, &operand(value)?)
    }

    /// Sets every element to zero.
    fn zero_(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        Self::fill(this, &Operand::Scalar(Scalar::Integer(0)))
    }

    /// A view in another shape, in which -1 stands for the size that is left over.
    #[pyo3(signature = (*shape))]
    fn view(&self, shape: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let shape = complete_shape(&integers(shape)?, self.0.element_count())?;
        let refuse =
            || PyRuntimeError::new_err(format!("the strides allow no view of the shape {shape:?}; use reshape"));
        self.0.view(&shape).or_raise()?.map(Self::from).ok_or_else(refuse)
    }

    /// `view` where the strides allow one, and otherwise a copy.
    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>) -> PyResult<Self> {
        self.reshaped(shape.py(), &complete_shape(&integers(shape)?, self.0.element_count())?)
    }

    /// `reshape`, with the dimensions from `start_dim` to `end_dim` made one.
    #[pyo3(signature = (start_dim = 0, end_dim = -1))]
    fn flatten(&self, py: Python<'_>, start_dim: isize, end_dim: isize) -> PyResult<Self> {
        let values = self.values();
        let old = if values.rank() == 0 { &[1] } else { values.shape() };
        let start = axis(start_dim, old.len())?;
        let end = axis(end_dim, old.len())?;
        if start > end {
            return Err(PyRuntimeError::new_err(format!("start_dim, {start}, comes after end_dim, {end}")));
        }
        self.reshaped(py, &[&old[..start], &[old[start..=end].iter().product()], &old[end + 1..]].concat())
    }

    /// A view without the dimensions of size one, or without `dim` if it is one.
    #[pyo3(signature = (dim = None))]
    fn squeeze(&self, py: Python<'_>, dim: Option<isize>) -> PyResult<Self> {
        let values = self.values();
        let only = dim.map(|dim| axis(dim, values.rank().max(1))).transpose()?;
        let stays = |&(axis, &size): &(usize, &usize)| size != 1 || only.is_some_and(|only| only != axis);
        self.reshaped(py, &values.shape().iter().enumerate().filter(stays).map(|(_, &size)| size).collect::<Shape>())
    }

    /// A view with a new dimension of size one.
    fn unsqueeze(&self, py: Python<'_>, dim: isize) -> PyResult<Self> {
        let mut shape = Shape::from_slice(self.values().shape());
        shape.insert(axis(dim, shape.len() + 1)?, 1);
        self.reshaped(py, &shape)
    }

    /// A view with the dimensions in this order.
    #[pyo3(signature = (*dims))]
    fn permute(&self, dims: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let axes = integers(dims)?.into_iter().map(|dim| axis(dim, self.ndim())).collect::<PyResult<Shape>>()?;
        self.0.permute(&axes).map(Self::from).or_raise()
    }

    /// A view with two dimensions swapped.
    fn transpose(&self, dim0: isize, dim1: isize) -> PyResult<Self> {
        let mut axes: Shape = (0..self.ndim()).collect();
        axes.swap(axis(dim0, self.ndim())?, axis(dim1, self.ndim())?);
        self.0.permute(&axes).map(Self::from).or_raise()
    }

    /// A view with the dimensions reversed.
    #[getter(T)]
    fn reversed(&self) -> PyResult<Self> {
        self.0.permute(&(0..self.ndim()).rev().collect::<Shape>()).map(Self::from).or_raise()
    }

    /// A view in which dimensions of size one, and new ones before the first, repeat. -1 keeps a size.
    #[pyo3(signature = (*sizes))]
    fn expand(&self, sizes: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let sizes = integers(sizes)?;
        let values = self.values();
        let kept = |axis: usize| Some(values.shape()[(axis + values.rank()).checked_sub(sizes.len())?]);
        let size = |(axis, &size): (usize, &isize)| if size == -1 { kept(axis) } else { size.try_into().ok() };
        let shape = sizes.iter().enumerate().map(size).collect::<Option<Shape>>();
        let shape =
            shape.ok_or_else(|| PyRuntimeError::new_err(format!("{values} cannot be expanded to {sizes:?}")))?;
        self.0.expand(&shape).map(Self::from).or_raise()
    }

    /// A view of `length` positions along `dim`, from `start`.
    fn narrow(&self, dim: isize, start: isize, length: usize) -> PyResult<Self> {
        let values = self.values();
        let axis = axis(dim, values.rank())?;
        let start = if start < 0 { start + values.shape()[axis] as isize } else { start };
        let before = values.shape()[..axis].iter().copied().map(whole);
        let indices: Vec<_> = before.chain([Index::Slice { start, length, step: 1 }]).collect();
        Variable::index(&self.0, &indices).map(Self::from).or_raise()
    }
}
