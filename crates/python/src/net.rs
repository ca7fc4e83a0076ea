//! `Net`: a net that has been created in a workspace.

use std::sync::Arc;
use std::time::Instant;

use demitasse_runtime::{self as runtime, ErrorKind, interrupt};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::to_exception_in_net;
use crate::gil::released;
use crate::observer::Observer;

/// A net that is ready to run.
#[pyclass(frozen, module = "demitasse._native")]
pub struct Net(pub Arc<runtime::Net>);

impl Net {
    fn repeat(
        &self,
        py: Python<'_>,
        runs: usize,
        mut run: impl FnMut() -> runtime::Result<()> + Send,
    ) -> runtime::Result<()> {
        released(py, || {
            let interrupt = self.0.cancellable(interrupt::current());
            // An empty net never asks for an interrupt itself.
            let repeat = || (0..runs).try_for_each(|_| interrupt.check().and_then(|()| run()));
            interrupt.clone().govern(|| self.0.with_borrowed(repeat))
        })
    }

    fn raise(&self, py: Python<'_>, error: runtime::Error) -> PyErr {
        to_exception_in_net(py, error, self.0.header().name())
    }
}

#[pymethods]
impl Net {
    /// Runs the net. With `allow_fail`, returns `False` where an operator reports failure. Errors are raised all the
    /// same.
    #[pyo3(signature = (runs = 1, allow_fail = false))]
    fn run(&self, py: Python<'_>, runs: usize, allow_fail: bool) -> PyResult<bool> {
        match self.repeat(py, runs, || self.0.run()) {
            Ok(()) => Ok(true),
            Err(error) if allow_fail && error.kind() == ErrorKind::Failed => Ok(false),
            Err(error) => Err(self.raise(py, error)),
        }
    }

    /// Makes the run in progress fail, even while it waits for a queue, or else the next run.
    fn cancel(&self) {
        self.0.cancel();
    }

    /// The seconds that these runs take together.
    fn time(&self, py: Python<'_>, runs: usize) -> PyResult<f64> {
        let start = Instant::now();
        self.run(py, runs, false).map(|_| start.elapsed().as_secs_f64())
    }

    /// The type of each operator, and the seconds that it takes in these runs together.
    fn time_operators(&self, py: Python<'_>, runs: usize) -> PyResult<Vec<(&str, f64)>> {
        let mut times: Vec<_> = self.0.steps().iter().map(|step| (step.operator().definition().kind(), 0.0)).collect();
        let run = || {
            self.0.run_with(|index, step| {
                let start = Instant::now();
                step.run().inspect(|()| times[index].1 += start.elapsed().as_secs_f64())
            })
        };
        self.repeat(py, runs, run).map_err(|error| self.raise(py, error))?;
        Ok(times)
    }

    fn add_observer(&self, kind: &str) -> PyResult<Observer> {
        let observer = Observer::new(kind)?;
        self.0.observe(observer.tally());
        Ok(observer)
    }

    fn remove_observer(&self, observer: &Observer) -> PyResult<()> {
        if self.0.remove_observer(&observer.tally()) {
            return Ok(());
        }
        Err(PyRuntimeError::new_err(format!("the net {:?} has no such observer", self.0.header().name())))
    }

    fn observer_count(&self) -> usize {
        self.0.observer_count()
    }
}
