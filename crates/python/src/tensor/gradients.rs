//! The methods of the tape.

use pyo3::prelude::*;

use super::Tensor;
use crate::error::OrRaise;
use crate::gil::released;

#[pymethods]
impl Tensor {
    /// Whether gradients flow to this tensor.
    #[getter]
    fn requires_grad(&self) -> bool {
        self.0.requires_grad()
    }

    #[setter]
    fn set_requires_grad(&self, requires_grad: bool) -> PyResult<()> {
        self.0.set_requires_grad(requires_grad).or_raise()
    }

    /// Sets `requires_grad`, and returns this tensor.
    #[pyo3(signature = (requires_grad = true))]
    fn requires_grad_(this: Bound<'_, Self>, requires_grad: bool) -> PyResult<Bound<'_, Self>> {
        this.get().set_requires_grad(requires_grad).map(|()| this)
    }

    /// Whether no recorded operator has computed this tensor. Only such a tensor gets a `grad`.
    #[getter]
    fn is_leaf(&self) -> bool {
        self.0.is_leaf()
    }

    /// The sum of the gradients that have reached this tensor, or `None`.
    #[getter]
    fn grad(&self) -> Option<Self> {
        self.0.grad().map(Self::from)
    }

    #[setter]
    fn set_grad(&self, grad: Option<&Self>) -> PyResult<()> {
        self.0.set_grad(grad.map(|grad| grad.variable().clone())).or_raise()
    }

    /// `detach()`. Setting it gives this tensor another's memory, type and shape.
    #[getter]
    fn data(&self) -> Self {
        self.detach()
    }

    #[setter]
    fn set_data(&self, data: &Self) -> PyResult<()> {
        self.0.set_values(&data.0).or_raise()
    }

    /// A tensor on the same memory, through which no gradient flows.
    fn detach(&self) -> Self {
        self.0.detach().into()
    }

    /// Adds to the `grad` of each leaf that this tensor was computed from.
    ///
    /// `gradient` is the gradient of this tensor, which for a single element is one by default.
    #[pyo3(signature = (gradient = None, retain_graph = false))]
    fn backward(&self, py: Python<'_>, gradient: Option<&Self>, retain_graph: bool) -> PyResult<()> {
        released(py, || self.0.backward(gradient.map(Self::variable), retain_graph)).or_raise()
    }
}
