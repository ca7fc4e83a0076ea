//! The methods of a local tensor that global tensors, which are written in Python, build on.

use demitasse_eager::Variable;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::Tensor;
use crate::error::{OrRaise, from_exception};

#[pymethods]
impl Tensor {
    /// False, since this tensor lies in this process alone.
    #[getter]
    fn is_global(&self) -> bool {
        false
    }

    /// True, since this tensor lies in this process alone.
    #[getter]
    fn is_local(&self) -> bool {
        true
    }

    /// The global tensor of which this is one rank's part, on `placement` and in the layout `sbp`.
    #[pyo3(signature = (*arguments, **keywords), text_signature = "(self, placement, sbp)")]
    fn to_global<'py>(
        this: Bound<'py, Self>,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let parts: Vec<_> = [this.clone().into_any()].into_iter().chain(arguments).collect();
        let module = this.py().import("demitasse._global.tensor")?;
        module.call_method("from_local", PyTuple::new(this.py(), parts)?, keywords)
    }

    /// Records `result` as computed from this tensor. `backward` turns the result's gradient into this tensor's.
    fn _derive(&self, result: &Self, backward: Py<PyAny>) -> PyResult<Self> {
        let backward = move |gradient| {
            let gradient = Self::from(Variable::new(gradient)?);
            Python::attach(|py| Ok(backward.bind(py).call1((gradient,))?.cast_into::<Self>()?.get().values()))
                .map_err(from_exception)
        };
        self.0.derive_with(result.values(), backward).map(Self::from).or_raise()
    }
}
