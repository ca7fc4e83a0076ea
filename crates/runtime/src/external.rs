//! Blobs that share a tensor of another framework, through any change of its size or type.
//!
//! That framework may move or free its memory at any time, so between uses the blob holds no address, only the
//! [`ExternalTensor`]. While its memory is borrowed, the blob holds an ordinary tensor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use demitasse_tensor::Tensor;
use parking_lot::Mutex;

use crate::{Blob, Object, Result, Value};

/// A tensor of another framework. Its methods are called with the blob's value unlocked.
pub trait ExternalTensor: Object {
    /// Returns the values, in memory that stays where it is until [`Self::take_back`].
    fn lend(&self) -> Result<Tensor>;

    /// Ends the loan, and makes this tensor follow `value`, which is what the blob holds by now.
    ///
    /// Returns the value if the framework cannot hold it.
    fn take_back(&self, value: Value) -> Result<Option<Value>>;
}

/// The value of a blob whose external tensor is not borrowed.
struct NotBorrowed(Arc<dyn ExternalTensor>);

impl Object for NotBorrowed {
    fn description(&self) -> &'static str {
        self.0.description()
    }
}

/// Whether this process has ever had an external tensor. If not, nets need not look at each blob.
static ANY_EXTERNAL: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub(crate) struct BorrowState {
    is_external: AtomicBool,
    borrows: Mutex<Borrows>,
}

#[derive(Default)]
struct Borrows {
    count: usize,
    lender: Option<Arc<dyn ExternalTensor>>,
}

/// Does `work` while the memory of each external tensor among `blobs` is borrowed.
#[inline]
pub(crate) fn with_borrowed<'a, T>(
    blobs: impl Iterator<Item = &'a Blob> + Clone,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if !ANY_EXTERNAL.load(Relaxed) || !blobs.clone().any(Blob::may_be_external) {
        return work();
    }
    let mut borrowed = Vec::new();
    let result = blobs
        .filter(|blob| blob.may_be_external())
        .try_for_each(|blob| blob.begin_borrow().map(|()| borrowed.push(blob)))
        .and_then(|()| crate::guarded(work));
    borrowed.into_iter().fold(result, |result, blob| {
        let left = blob.end_borrow();
        result.and_then(|value| left.map(|()| value))
    })
}

impl Blob {
    /// Does `work`, during which the blob holds an ordinary tensor even if it shares an external one.
    #[inline]
    pub fn with_borrowed<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        with_borrowed(std::iter::once(self), work)
    }

    /// Whether the blob may share an external tensor. If not, there is no need for [`Self::with_borrowed`].
    #[inline]
    pub fn may_be_external(&self) -> bool {
        self.0.borrow_state.is_external.load(Relaxed)
    }

    /// Makes the blob share `external` from now on.
    pub fn set_external(&self, external: Arc<dyn ExternalTensor>) -> Result<()> {
        self.between_loans(|| {
            self.set(self.mark_external(external));
            Ok(())
        })
    }

    /// The blob's external tensor, brought up to date. If there is none, `make` turns the blob's tensor into one.
    pub fn external_or(
        &self,
        name: &str,
        make: impl FnOnce(&Tensor) -> Result<Arc<dyn ExternalTensor>>,
    ) -> Result<Arc<dyn ExternalTensor>> {
        let (external, _replaced) = self.between_loans(|| {
            let mut value = self.write();
            if let Some(held) = value.as_object::<NotBorrowed>() {
                return Ok((held.0.clone(), Value::Empty));
            }
            let external = make(value.tensor(name)?)?;
            Ok((external.clone(), std::mem::replace(&mut *value, self.mark_external(external))))
        })?;
        Ok(external)
    }

    fn mark_external(&self, external: Arc<dyn ExternalTensor>) -> Value {
        ANY_EXTERNAL.store(true, Relaxed);
        self.0.borrow_state.is_external.store(true, Relaxed);
        Value::Object(Arc::new(NotBorrowed(external)))
    }

    /// Interrupts any loan for `change`. Steps borrow the blob before they lock it, so new ones wait meanwhile.
    fn between_loans<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut borrows = self.0.borrow_state.borrows.lock();
        self.end_loan(&mut borrows)?;
        let result = change();
        if borrows.count > 0 {
            self.begin_loan(&mut borrows)?;
        }
        result
    }

    fn begin_borrow(&self) -> Result<()> {
        let mut borrows = self.0.borrow_state.borrows.lock();
        if borrows.lender.is_none() {
            self.begin_loan(&mut borrows)?;
        }
        borrows.count += 1;
        Ok(())
    }

    fn end_borrow(&self) -> Result<()> {
        let mut borrows = self.0.borrow_state.borrows.lock();
        borrows.count -= 1;
        if borrows.count == 0 { self.end_loan(&mut borrows) } else { Ok(()) }
    }

    fn begin_loan(&self, borrows: &mut Borrows) -> Result<()> {
        let held = self.read().as_object::<NotBorrowed>();
        match held {
            Some(held) => {
                self.set(held.0.lend()?);
                borrows.lender = Some(held.0.clone());
            }
            None => self.0.borrow_state.is_external.store(false, Relaxed),
        }
        Ok(())
    }

    fn end_loan(&self, borrows: &mut Borrows) -> Result<()> {
        let Some(external) = borrows.lender.take() else { return Ok(()) };
        let value = std::mem::replace(&mut *self.write(), self.mark_external(external.clone()));
        if let Some(refused) = external.take_back(value)? {
            self.set(refused);
        }
        Ok(())
    }

    /// Whether the blob got an external tensor after the caller borrowed it. The caller holds the lock on `value`.
    #[inline]
    pub(crate) fn has_become_external(&self, value: &Value) -> bool {
        self.may_be_external() && value.as_object::<NotBorrowed>().is_some()
    }
}
