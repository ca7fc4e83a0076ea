//! Packed weights that last from one run to the next.

use std::sync::{Arc, Mutex, PoisonError};

use demitasse_tensor::Tensor;
use demitasse_tensor::sharing::{Version, version};

/// The packed form of the weights that an operator saw last.
pub(crate) struct Packed<T>(Mutex<Option<(Option<Version>, Arc<T>)>>);

impl<T> Default for Packed<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> Packed<T> {
    /// The packed form of `weights`. If it `fits` their shape but their values may have changed, `refill` reuses its
    /// memory. The lock is not held while packing, so threads that share the operator never wait for one another.
    pub(crate) fn get(
        &self,
        weights: &Tensor,
        fits: impl FnOnce(&T) -> bool,
        refill: impl FnOnce(&mut T),
        make: impl FnOnce() -> T,
    ) -> Arc<T> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let current = version(weights);
        let mut stale = {
            let mut slot = lock();
            match slot.as_ref().filter(|(_, packed)| fits(packed)) {
                Some((seen, packed)) if current.is_some() && *seen == current => return Arc::clone(packed),
                Some(_) => slot.take().map(|(_, packed)| packed),
                None => None,
            }
        };
        let refilled = stale.as_mut().and_then(Arc::get_mut).map(refill);
        let packed = refilled.and(stale).unwrap_or_else(|| Arc::new(make()));
        *lock() = Some((current, Arc::clone(&packed)));
        packed
    }
}
