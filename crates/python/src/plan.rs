//! `BackgroundPlan`: a plan that runs on a thread of its own.

use std::sync::{Arc, OnceLock};
use std::thread;

use demitasse_proto::PlanDef;
use demitasse_runtime::{Workspace, fork, guarded};
use pyo3::prelude::*;

/// A plan that has been started. It runs to its end even if this object is dropped.
#[pyclass(frozen, module = "demitasse._native")]
pub struct BackgroundPlan {
    succeeded: Arc<OnceLock<bool>>,
}

impl BackgroundPlan {
    pub fn start(workspace: Workspace, plan: PlanDef) -> PyResult<Self> {
        let succeeded = Arc::new(OnceLock::new());
        let outcome = succeeded.clone();
        thread::Builder::new().name("demitasse-plan".into()).spawn(move || {
            let result = fork::busy(|| guarded(|| workspace.run_plan(&plan)));
            // No caller is there to catch the error, and Python prints the exceptions of its own threads too.
            if let Err(error) = &result {
                eprintln!("the background plan {:?} failed: {error}", plan.name.unwrap_or_default());
            }
            outcome.get_or_init(|| result.is_ok());
        })?;
        Ok(Self { succeeded })
    }
}

#[pymethods]
impl BackgroundPlan {
    fn is_done(&self) -> bool {
        self.succeeded.get().is_some()
    }

    /// Whether the plan has ended without an error.
    fn is_succeeded(&self) -> bool {
        self.succeeded.get() == Some(&true)
    }
}
