//! Watching the runs of a net.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use demitasse_tensor::Device;

use crate::{Blob, Error, Net, Result, Step};

/// Receives the timings of the net that it is attached to, on the thread that ran the net.
pub trait Observer: Send + Sync {
    /// Called after the operator at `index` has run.
    fn operator_ran(&self, index: usize, time: Duration);
    /// Called after an operator of a nested net, such as the body of a `While`, has run.
    fn inner_operator_ran(&self) {}
    /// Called after the whole net has run.
    fn net_ran(&self, time: Duration);
}

static FINITE_RESULTS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The observers of the nets that this thread is in the middle of.
    static ENCLOSING: RefCell<Vec<Arc<dyn Observer>>> = RefCell::default();
}

/// Makes it an error, in all workspaces, for an operator to turn finite inputs into an infinity or a NaN.
///
/// This is for finding where training diverges, and reads every input and output once more.
pub fn require_finite_results(required: bool) {
    FINITE_RESULTS.store(required, Relaxed);
}

impl Net {
    /// Attaches an observer, which sees the runs that start from now on.
    pub fn observe(&self, observer: Arc<dyn Observer>) {
        self.observers.write().push(observer);
    }

    /// Detaches an observer, and says whether it was attached.
    pub fn remove_observer(&self, observer: &Arc<dyn Observer>) -> bool {
        self.observers.write().extract_if(.., |attached| Arc::ptr_eq(attached, observer)).count() > 0
    }

    /// The number of attached observers.
    pub fn observer_count(&self) -> usize {
        self.observers.read().len()
    }

    pub(crate) fn is_watched(&self) -> bool {
        FINITE_RESULTS.load(Relaxed) || self.observer_count() > 0 || ENCLOSING.with_borrow(|outer| !outer.is_empty())
    }

    pub(crate) fn run_watched(&self) -> Result<()> {
        let observers = self.observers.read().clone();
        let outer = ENCLOSING.with_borrow(Vec::clone);
        ENCLOSING.set([&outer[..], &observers].concat());
        let net_start = Instant::now();
        let result = self.run_with(|index, step| {
            let start = Instant::now();
            step.run_checked()?;
            let time = start.elapsed();
            observers.iter().for_each(|observer| observer.operator_ran(index, time));
            outer.iter().for_each(|observer| observer.inner_operator_ran());
            Ok(())
        });
        ENCLOSING.set(outer);
        result?;
        let time = net_start.elapsed();
        observers.iter().for_each(|observer| observer.net_ran(time));
        Ok(())
    }
}

impl Step {
    /// [`Self::run`], with the check that [`require_finite_results`] may have asked for.
    pub fn run_checked(&self) -> Result<()> {
        // An operator without inputs may well be meant to fill a blob with infinities.
        let applies = FINITE_RESULTS.load(Relaxed) && !self.inputs().is_empty() && self.inputs().iter().all(is_finite);
        self.run()?;
        if !applies {
            return Ok(());
        }
        match self.outputs().iter().position(|blob| !is_finite(blob)) {
            Some(output) => {
                let name = &self.operator().definition().output[output];
                Err(self.operator().blame(Error::new(format!("{name:?} got an infinity or a NaN from finite inputs"))))
            }
            None => Ok(()),
        }
    }
}

/// Whether a blob holds no NaN and no infinity. Anything but a tensor of floats counts as finite.
fn is_finite(blob: &Blob) -> bool {
    let value = blob.read();
    let Some(tensor) = value.as_tensor().filter(|tensor| tensor.dtype().is_float()) else { return true };
    let Ok(values) = tensor.to(Device::Cpu).and_then(|tensor| tensor.to_f64s()) else { return true };
    values.iter().all(|value| value.is_finite())
}
