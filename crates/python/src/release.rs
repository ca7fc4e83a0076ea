//! Giving foreign memory back.
//!
//! Releasing it runs Python code, which can do anything. But the last view of the memory may go on any thread, without
//! the GIL, under a blob's lock, or after Python has ended. So a [`Deferred`] is dropped on the spot only inside the
//! drop of a [`DroppedUnlocked`]. Anywhere else it is queued, until Python next runs code.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCFunction;

thread_local! {
    /// Whether this thread is inside the drop of a [`DroppedUnlocked`].
    static HOLDS_NO_LOCK: Cell<bool> = const { Cell::new(false) };
}

/// The queued values. The list has no lock, since a fork could leave a lock held for good.
static PENDING: AtomicPtr<Pending> = AtomicPtr::new(ptr::null_mut());
static IS_EXITING: AtomicBool = AtomicBool::new(false);

struct Pending {
    _value: Box<dyn Send>,
    next: *mut Pending,
}

/// A value that is dropped with the GIL and outside all locks, or never if Python has ended.
pub struct Deferred<T: Send + 'static>(Option<T>);

/// A value that is only ever dropped outside all locks: one that a Python object or a call from Python owns.
pub struct DroppedUnlocked<T>(Option<T>);

macro_rules! wrapper {
    ($name:ident, $($bounds:tt)*) => {
        impl<T: $($bounds)*> $name<T> {
            #[inline]
            pub fn new(value: T) -> Self {
                Self(Some(value))
            }
        }

        impl<T: $($bounds)*> Deref for $name<T> {
            type Target = T;

            #[inline]
            fn deref(&self) -> &T {
                self.0.as_ref().expect("the value is taken only by the drop")
            }
        }
    };
}

wrapper!(Deferred, Send + 'static);
wrapper!(DroppedUnlocked, Sized);

impl<T> Drop for DroppedUnlocked<T> {
    #[inline]
    fn drop(&mut self) {
        let held_no_lock = HOLDS_NO_LOCK.replace(true);
        self.0 = None;
        HOLDS_NO_LOCK.set(held_no_lock);
        if !held_no_lock && !PENDING.load(Relaxed).is_null() {
            Python::try_attach(run_pending);
        }
    }
}

impl<T: Send + 'static> Drop for Deferred<T> {
    #[inline]
    fn drop(&mut self) {
        // The Python code that this runs may take locks of its own.
        if HOLDS_NO_LOCK.replace(false) {
            Python::try_attach(|_| self.0 = None);
            HOLDS_NO_LOCK.set(true);
        }
        if let Some(value) = self.0.take() {
            queue(Box::new(value));
        }
    }
}

fn queue(value: Box<dyn Send>) {
    extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
        Python::try_attach(run_pending);
        0
    }
    let entry = Box::into_raw(Box::new(Pending { _value: value, next: ptr::null_mut() }));
    let link = |next| {
        // SAFETY: no other thread sees the entry until the exchange has succeeded.
        unsafe { (*entry).next = next };
        Some(entry)
    };
    let was_empty = PENDING.fetch_update(Release, Relaxed, link).is_ok_and(|next| next.is_null());
    if was_empty && !IS_EXITING.load(SeqCst) {
        // SAFETY: this needs no GIL, and Python has not begun to end. If its own queue is full, a later call runs ours.
        unsafe { ffi::Py_AddPendingCall(Some(on_main_thread), ptr::null_mut()) };
    }
}

/// Drops the queued values. No lock may be held.
#[inline]
pub fn run_pending(_: Python<'_>) {
    while !PENDING.load(Relaxed).is_null() {
        let mut entries = Vec::new();
        let mut next = PENDING.swap(ptr::null_mut(), Acquire);
        while !next.is_null() {
            // SAFETY: `queue` made each entry from a box, and the swap gave the whole list to this thread.
            let entry = unsafe { Box::from_raw(next) };
            next = entry.next;
            entries.push(entry);
        }
        // A delete hook is queued after its memory, and must run after it too.
        entries.into_iter().rev().for_each(drop);
    }
}

/// Gives back now the foreign memory that is no longer used.
#[pyfunction]
pub fn run_pending_releases(py: Python<'_>) {
    run_pending(py);
}

/// Arranges that nothing is asked of Python once it has begun to end.
pub fn stop_at_exit(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let stop = PyCFunction::new_closure(module.py(), None, None, |arguments, _| {
        IS_EXITING.store(true, SeqCst);
        run_pending(arguments.py());
    })?;
    module.py().import("atexit")?.call_method1("register", (stop,)).map(drop)
}

/// Calls a function when it is dropped. A forked child inherits the hook, but it is the parent's to call.
pub struct DeleteHook {
    function: Py<PyAny>,
    process: u32,
}

impl DeleteHook {
    pub fn deferred(function: Py<PyAny>) -> Deferred<Self> {
        Deferred::new(Self { function, process: std::process::id() })
    }
}

impl Drop for DeleteHook {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            Python::try_attach(|py| call_unraisable(self.function.bind(py)));
        }
    }
}

/// Calls a function where nobody can catch what it raises, and where another exception may be on its way.
pub fn call_unraisable(function: &Bound<'_, PyAny>) {
    let in_flight = PyErr::take(function.py());
    if let Err(error) = function.call0() {
        error.write_unraisable(function.py(), Some(function));
    }
    if let Some(error) = in_flight {
        error.restore(function.py());
    }
}
