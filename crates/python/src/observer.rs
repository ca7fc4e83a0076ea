//! `Observer`: counts and times the runs of a net.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use demitasse_runtime as runtime;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

const KINDS: [&str; 2] = ["TimeObserver", "RunCountObserver"];

#[derive(Default)]
struct Runs {
    count: AtomicU64,
    nanoseconds: AtomicU64,
}

impl Runs {
    fn add(&self, time: Duration) {
        self.count.fetch_add(1, Relaxed);
        self.nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    fn mean_milliseconds(&self) -> f64 {
        self.nanoseconds.load(Relaxed) as f64 / 1e6 / self.count.load(Relaxed).max(1) as f64
    }
}

#[derive(Default)]
struct Tally {
    net: Runs,
    operators: Runs,
    inner_operators: AtomicU64,
}

impl runtime::Observer for Tally {
    fn operator_ran(&self, _: usize, time: Duration) {
        self.operators.add(time);
    }

    fn inner_operator_ran(&self) {
        self.inner_operators.fetch_add(1, Relaxed);
    }

    fn net_ran(&self, time: Duration) {
        self.net.add(time);
    }
}

/// The counts and times of a net's runs. One class serves as both of Caffe2's observers.
#[pyclass(frozen, module = "demitasse._native")]
pub struct Observer(Arc<Tally>);

impl Observer {
    pub fn new(kind: &str) -> PyResult<Self> {
        if !KINDS.contains(&kind) {
            return Err(PyRuntimeError::new_err(format!("there is no observer {kind:?}, only {KINDS:?}")));
        }
        Ok(Self(Arc::default()))
    }

    pub fn tally(&self) -> Arc<dyn runtime::Observer> {
        self.0.clone()
    }
}

#[pymethods]
impl Observer {
    /// Milliseconds per run of the net.
    fn average_time(&self) -> f64 {
        self.0.net.mean_milliseconds()
    }

    /// Milliseconds per run of an operator.
    fn average_time_children(&self) -> f64 {
        self.0.operators.mean_milliseconds()
    }

    fn debug_info(&self) -> String {
        format!(
            "Operators have run {} times.",
            self.0.operators.count.load(Relaxed) + self.0.inner_operators.load(Relaxed)
        )
    }
}
