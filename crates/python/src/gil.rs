//! Working without the GIL.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use demitasse_runtime::interrupt::Interrupt;
use demitasse_runtime::{Error, ErrorKind, Result, guarded};
use pyo3::prelude::*;

/// Taking the GIL can cost a whole switch interval of 5 ms, so signals are looked at only this often.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

thread_local! {
    static LAST_SIGNAL_CHECK: Cell<Instant> = Cell::new(Instant::now());
}

static SIGNALS: LazyLock<Interrupt> = LazyLock::new(|| Interrupt::new(check_signals));

fn check_signals() -> Result<()> {
    let now = Instant::now();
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
    let result = py.detach(|| guarded(|| SIGNALS.clone().govern(work)));
    crate::release::run_pending(py);
    result
}
