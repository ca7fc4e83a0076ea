//! Blobs that are one object with a tensor of another framework.
//!
//! That framework may move or free its memory at any time, so at rest the blob holds no address, only the [`Guest`].
//! For the length of a visit the guest lends its memory, and the blob holds an ordinary tensor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use demitasse_tensor::Tensor;
use parking_lot::Mutex;

use crate::{Blob, Object, Result, Value};

/// A tensor of another framework. Its methods are called with the blob's value unlocked.
pub trait Guest: Object {
    /// Its values, in memory that stays where it is until [`Self::take_back`].
    fn lend(&self) -> Result<Tensor>;

    /// Ends the loan and becomes `value`, which is what the blob holds by now. Returns a value that it cannot become.
    fn take_back(&self, value: Value) -> Result<Option<Value>>;
}

/// What a blob holds between visits.
struct Resting(Arc<dyn Guest>);

impl Object for Resting {
    fn description(&self) -> &'static str {
        self.0.description()
    }
}

/// Spares the nets of a process that has never had a guest from looking at each blob.
static ANY_GUEST: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub(crate) struct Lodging {
    occupied: AtomicBool,
    visits: Mutex<Visits>,
}

#[derive(Default)]
struct Visits {
    count: usize,
    lender: Option<Arc<dyn Guest>>,
}

/// Does `work` while each guest among `blobs` has lent its memory.
#[inline]
pub(crate) fn visit<'a, T>(
    blobs: impl Iterator<Item = &'a Blob> + Clone,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if !ANY_GUEST.load(Relaxed) || !blobs.clone().any(Blob::may_have_guest) {
        return work();
    }
    let mut entered = Vec::new();
    let result = blobs
        .filter(|blob| blob.may_have_guest())
        .try_for_each(|blob| blob.enter().map(|()| entered.push(blob)))
        .and_then(|()| crate::guarded(work));
    entered.into_iter().fold(result, |result, blob| {
        let left = blob.leave();
        result.and_then(|value| left.map(|()| value))
    })
}

impl Blob {
    /// Does `work`, during which the blob holds an ordinary tensor even if it is a guest's.
    #[inline]
    pub fn visit<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        visit(std::iter::once(self), work)
    }

    /// If not, there is no need to [`Self::visit`].
    #[inline]
    pub fn may_have_guest(&self) -> bool {
        self.0.lodging.occupied.load(Relaxed)
    }

    /// Makes the blob one object with `guest`.
    pub fn host(&self, guest: Arc<dyn Guest>) -> Result<()> {
        self.between_loans(|| {
            self.set(self.admit(guest));
            Ok(())
        })
    }

    /// The blob's guest, brought up to date. If there is none, `make` turns the blob's tensor into one.
    pub fn guest_or(&self, name: &str, make: impl FnOnce(&Tensor) -> Result<Arc<dyn Guest>>) -> Result<Arc<dyn Guest>> {
        let (guest, _replaced) = self.between_loans(|| {
            let mut value = self.write();
            if let Some(resting) = value.as_object::<Resting>() {
                return Ok((resting.0.clone(), Value::Empty));
            }
            let guest = make(value.tensor(name)?)?;
            Ok((guest.clone(), std::mem::replace(&mut *value, self.admit(guest))))
        })?;
        Ok(guest)
    }

    fn admit(&self, guest: Arc<dyn Guest>) -> Value {
        ANY_GUEST.store(true, Relaxed);
        self.0.lodging.occupied.store(true, Relaxed);
        Value::Object(Arc::new(Resting(guest)))
    }

    /// Interrupts any loan for `change`. Steps enter the blob before they lock it, so new ones wait meanwhile.
    fn between_loans<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut visits = self.0.lodging.visits.lock();
        self.end_loan(&mut visits)?;
        let result = change();
        if visits.count > 0 {
            self.begin_loan(&mut visits)?;
        }
        result
    }

    fn enter(&self) -> Result<()> {
        let mut visits = self.0.lodging.visits.lock();
        if visits.lender.is_none() {
            self.begin_loan(&mut visits)?;
        }
        visits.count += 1;
        Ok(())
    }

    fn leave(&self) -> Result<()> {
        let mut visits = self.0.lodging.visits.lock();
        visits.count -= 1;
        if visits.count == 0 { self.end_loan(&mut visits) } else { Ok(()) }
    }

    fn begin_loan(&self, visits: &mut Visits) -> Result<()> {
        let resting = self.read().as_object::<Resting>();
        match resting {
            Some(resting) => {
                self.set(resting.0.lend()?);
                visits.lender = Some(resting.0.clone());
            }
            None => self.0.lodging.occupied.store(false, Relaxed),
        }
        Ok(())
    }

    fn end_loan(&self, visits: &mut Visits) -> Result<()> {
        let Some(guest) = visits.lender.take() else { return Ok(()) };
        let value = std::mem::replace(&mut *self.write(), self.admit(guest.clone()));
        if let Some(refused) = guest.take_back(value)? {
            self.set(refused);
        }
        Ok(())
    }

    /// Whether a guest has moved in since the caller, who holds the lock on `value`, looked for one.
    #[inline]
    pub(crate) fn has_new_guest(&self, value: &Value) -> bool {
        self.may_have_guest() && value.as_object::<Resting>().is_some()
    }
}
