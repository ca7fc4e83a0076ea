//! Stopping a run from outside. Executors check between operators, and an operator that waits checks while it waits.

use std::cell::RefCell;
use std::sync::Arc;

use crate::Result;

/// A check of whether a run should stop. Clone it to hand it to another thread.
#[derive(Clone, Default)]
pub struct Interrupt(Option<Arc<dyn Fn() -> Result<()> + Send + Sync>>);

thread_local! {
    static CURRENT: RefCell<Interrupt> = RefCell::default();
}

/// The interrupt that runs on this thread check.
pub fn current() -> Interrupt {
    CURRENT.with_borrow(Interrupt::clone)
}

impl Interrupt {
    /// `check` returns the error that ends the run. It is called before every operator, so it must be quick.
    pub fn new(check: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(check)))
    }

    /// Fails if the run should stop.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |check| check())
    }

    /// Calls `work` with this interrupt as the thread's [`current`] one.
    pub fn govern<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Interrupt);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(std::mem::take(&mut self.0));
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        work()
    }
}
