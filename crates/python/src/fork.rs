//! Makes `os.fork` wait until no other thread holds one of the runtime's locks.

use std::time::Duration;

use demitasse_runtime::fork;
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// A run that has not reached a safe point by then may be waiting for the thread that forks.
const MAX_WAIT: Duration = Duration::from_secs(60);

/// Registers the hooks with `os.register_at_fork`. Windows has no `fork`.
///
/// Python calls the newest hook first. So a module whose own hook takes a lock that operators need calls this again.
#[pyfunction]
pub fn pause_runs_at_fork(py: Python<'_>) -> PyResult<()> {
    if cfg!(windows) {
        return Ok(());
    }
    let hooks = PyDict::new(py);
    hooks.set_item("before", wrap_pyfunction!(prepare, py)?)?;
    hooks.set_item("after_in_parent", wrap_pyfunction!(resume_in_parent, py)?)?;
    hooks.set_item("after_in_child", wrap_pyfunction!(resume_in_child, py)?)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&hooks)).map(drop)
}

#[pyfunction]
fn prepare(py: Python<'_>) -> PyResult<()> {
    // The other threads may need the GIL to reach a safe point.
    if py.detach(|| fork::prepare(MAX_WAIT)) {
        return Ok(());
    }
    let message = c"forking while another thread is inside an operator or a model; the child must not use that one";
    PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), message, 1)
}

#[pyfunction]
fn resume_in_parent() {
    fork::resume_in_parent();
}

#[pyfunction]
fn resume_in_child() {
    fork::resume_in_child();
}
