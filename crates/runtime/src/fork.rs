//! Keeps `fork` from copying a lock that is held.
//!
//! A forked child has its parent's locks but only one of its threads, so a lock that another thread held would stay
//! held for ever. Work that takes locks therefore runs within [`busy`], and a fork waits until no thread is busy. Long
//! work lets it through at a [`safe_point`], and a thread that waits for something else does so within [`idle`].
//!
//! Only atomics are used here, since a lock of this module's own would have the same fault.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// How often a thread looks whether a fork, or the last busy thread, is done.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

static BUSY_THREADS: AtomicUsize = AtomicUsize::new(0);
static PENDING_FORKS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The calls of [`busy`] that this thread is within.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// Whether this thread is between [`prepare`] and the end of its fork. It then neither waits nor counts as busy.
    static IS_FORKING: Cell<bool> = const { Cell::new(false) };
}

/// Does work that takes locks. It does not start while a fork is pending.
///
/// Within a second `busy`, [`safe_point`] and [`idle`] do nothing. So code that holds a lock while it runs a net must
/// call this too.
pub fn busy<T>(work: impl FnOnce() -> T) -> T {
    at_depth(DEPTH.get() + 1, work)
}

/// Does work that may wait for long, and during which this thread holds no lock that a child could need.
pub fn idle<T>(work: impl FnOnce() -> T) -> T {
    if DEPTH.get() == 1 { at_depth(0, work) } else { work() }
}

/// Lets a pending fork happen. The thread must hold no lock.
#[inline]
pub fn safe_point() {
    if PENDING_FORKS.load(Relaxed) > 0 {
        idle(|| ());
    }
}

fn at_depth<T>(depth: usize, work: impl FnOnce() -> T) -> T {
    struct Restore(usize);
    impl Drop for Restore {
        fn drop(&mut self) {
            set_depth(self.0);
        }
    }
    let _restore = Restore(set_depth(depth));
    work()
}

/// Returns the old depth.
fn set_depth(depth: usize) -> usize {
    let old = DEPTH.replace(depth);
    if IS_FORKING.get() {
        return old;
    }
    if old == 0 && depth > 0 {
        become_busy();
    } else if old > 0 && depth == 0 {
        BUSY_THREADS.fetch_sub(1, SeqCst);
    }
    old
}

fn become_busy() {
    loop {
        BUSY_THREADS.fetch_add(1, SeqCst);
        if PENDING_FORKS.load(SeqCst) == 0 {
            return;
        }
        BUSY_THREADS.fetch_sub(1, SeqCst);
        while PENDING_FORKS.load(SeqCst) > 0 {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

/// Stops the other threads at their next safe point. Returns whether all of them got there within `timeout`.
///
/// The same thread must then call [`resume_in_parent`] or [`resume_in_child`]. Calling any of the three twice in
/// a row does no harm.
pub fn prepare(timeout: Duration) -> bool {
    if IS_FORKING.replace(true) {
        return true;
    }
    if DEPTH.get() > 0 {
        BUSY_THREADS.fetch_sub(1, SeqCst);
    }
    PENDING_FORKS.fetch_add(1, SeqCst);
    let start = Instant::now();
    while BUSY_THREADS.load(SeqCst) > 0 {
        if start.elapsed() > timeout {
            return false;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    true
}

/// Lets the threads that [`prepare`] has stopped go on.
pub fn resume_in_parent() {
    if IS_FORKING.replace(false) {
        BUSY_THREADS.fetch_add(usize::from(DEPTH.get() > 0), SeqCst);
        PENDING_FORKS.fetch_sub(1, SeqCst);
    }
}

/// Forgets the parent's other threads.
pub fn resume_in_child() {
    IS_FORKING.set(false);
    BUSY_THREADS.store(usize::from(DEPTH.get() > 0), SeqCst);
    PENDING_FORKS.store(0, SeqCst);
}
