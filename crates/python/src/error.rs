//! Rust errors as Python exceptions, and back.

use std::error::Error as _;

use demitasse_runtime::{Error, ErrorKind};
use pyo3::exceptions::{PyOSError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

static OPERATOR_ERROR_HOOK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// The exception for an error: the one that Python code raised, if that was the cause, and otherwise `RuntimeError`.
pub fn to_exception(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    if let Some(raised) = error.source().and_then(|source| source.downcast_ref::<PyErr>()) {
        return Python::attach(|py| raised.clone_ref(py));
    }
    if error.kind() == ErrorKind::Io {
        return PyOSError::new_err(error.to_string());
    }
    // Programs written for Caffe2 look for these two words.
    let prefix = if error.is_from_operator() { "enforce fail in " } else { "" };
    PyRuntimeError::new_err(format!("{prefix}{error}"))
}

/// Carries an exception through Rust code, so that [`to_exception`] raises it again as it was.
pub fn from_exception(exception: PyErr) -> Error {
    Error::new(exception.to_string()).caused_by(exception)
}

/// [`to_exception`], with a note on where in the user's code the failing operator of a net was added.
pub fn to_exception_in_net(py: Python<'_>, error: Error, net: &str) -> PyErr {
    let position = error.operator_index();
    let exception = to_exception(error);
    if let (Some(hook), Some(position)) = (OPERATOR_ERROR_HOOK.get(py), position)
        && let Err(failure) = hook.call1(py, (exception.value(py), net, position))
    {
        failure.write_unraisable(py, None);
    }
    exception
}

/// Sets, once, the function that gets each operator's exception with the net's name and the operator's position.
#[pyfunction]
pub fn set_operator_error_hook(py: Python<'_>, hook: Py<PyAny>) {
    OPERATOR_ERROR_HOOK.get_or_init(py, || hook);
}

/// Turns the error of a result into an exception.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(to_exception)
    }
}
