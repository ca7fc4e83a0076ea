//! Working without the GIL.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::Duration;

use demitasse_runtime::interrupt::{self, Interrupt};
use demitasse_runtime::{Error, ErrorKind, Result, fork, guarded};
use pyo3::prelude::*;

use crate::error::OrRaise;

/// Taking the GIL can cost a whole switch interval of 5 ms, so signals are looked at only this often.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

thread_local! {
    static LAST_SIGNAL_CHECK: Cell<Duration> = Cell::new(coarse_clock());
}

static SIGNALS: LazyLock<Interrupt> = LazyLock::new(|| Interrupt::new(check_signals));

/// A cheap clock. It is read before each operator, and an exact one would add a tenth to the smallest operator's time.
#[cfg(target_os = "linux")]
fn coarse_clock() -> Duration {
    use rustix::time::{ClockId, clock_gettime};
    clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
}

#[cfg(not(target_os = "linux"))]
fn coarse_clock() -> Duration {
    static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    START.elapsed()
}

fn check_signals() -> Result<()> {
    let now = coarse_clock();
    if now < LAST_SIGNAL_CHECK.get() + SIGNAL_INTERVAL {
        return Ok(());
    }
    LAST_SIGNAL_CHECK.set(now);
    Python::try_attach(|py| py.check_signals())
        .unwrap_or(Ok(()))
        .map_err(|exception| Error::of_kind(ErrorKind::Interrupted, "interrupted").caused_by(exception))
}

/// Does `work` with the GIL released. Ctrl-C stops the nets that it runs, and a panic becomes an error.
///
/// Anything that may wait for a blob belongs in here: the operator that holds the blob may be waiting for the GIL.
pub fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let result = py.detach(|| fork::busy(|| guarded(|| SIGNALS.clone().govern(work))));
    crate::release::run_pending(py);
    result
}

/// Raises if the run that has called back into Python should stop: on Ctrl-C, `net.cancel()`, or a plan's failure.
#[pyfunction]
pub fn check_interrupt() -> PyResult<()> {
    interrupt::current().check().or_raise()
}
