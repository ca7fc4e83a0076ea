//! The worker threads.
//!
//! The caller posts a job to each worker's mailbox and works on it too. When no task is left it takes back the jobs
//! that were not picked up, so it never waits for a worker that is asleep or has lost its core.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::parallel::{share, with_threads};
use crate::simd::{InstructionSet, with_instruction_set};

/// How long a worker spins before it sleeps: past the gap between two operators, but not so long as to keep an idle
/// process busy.
const SPIN_TIME: Duration = Duration::from_micros(200);
const SPINS_PER_CHECK: usize = 64;

/// Gives a value its own pair of cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// Null when the worker is idle, [`TAKEN`] while it works, and otherwise a [`Job`] that waits for it.
type Mailbox = Padded<AtomicPtr<()>>;
const TAKEN: *mut () = ptr::without_provenance_mut(1);

struct Worker {
    mailbox: Arc<Mailbox>,
    thread: Thread,
}

#[derive(Default)]
struct Pool {
    workers: Vec<Worker>,
    /// The next task in each participant's share.
    cursors: Vec<Padded<AtomicUsize>>,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    cursors: &'a [Padded<AtomicUsize>],
    instruction_set: InstructionSet,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    /// Runs the participant's own share, then helps with the others. Since the shares are the same from one job to
    /// the next, a thread tends to find in its cache what it wrote in the last.
    fn work(&self, participant: usize) {
        let participants = self.cursors.len();
        let claim_all = || {
            for owner in (participant..participants).chain(0..participant) {
                let end = share(self.tasks, participants, owner).end;
                loop {
                    let index = self.cursors[owner].0.fetch_add(1, Relaxed);
                    if index >= end {
                        break;
                    }
                    (self.task)(index);
                }
            }
        };
        let outcome = with_instruction_set(self.instruction_set, || catch_unwind(AssertUnwindSafe(claim_all)));
        if let Err(payload) = outcome {
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
        }
    }
}

impl Pool {
    /// Starts workers until there are `count`, or as many as the system allows.
    fn grow(&mut self, count: usize) {
        while self.workers.len() < count {
            let mailbox = Arc::<Mailbox>::default();
            let participant = self.workers.len() + 1;
            let inbox = Arc::clone(&mailbox);
            let builder = thread::Builder::new().name(format!("demitasse-{participant}"));
            let Ok(handle) = builder.spawn(move || with_threads(1, || serve(&inbox.0, participant))) else { break };
            self.workers.push(Worker { mailbox, thread: handle.thread().clone() });
        }
        self.cursors.resize_with(self.workers.len() + 1, Padded::default);
    }
}

fn serve(mailbox: &AtomicPtr<()>, participant: usize) {
    let mut idle_since = Instant::now();
    loop {
        for _ in 0..SPINS_PER_CHECK {
            let job = mailbox.load(Relaxed);
            if !job.is_null() && mailbox.compare_exchange(job, TAKEN, Acquire, Relaxed).is_ok() {
                // SAFETY: `run` keeps the job alive until this mailbox is empty again.
                unsafe { &*job.cast::<Job>() }.work(participant);
                mailbox.store(null_mut(), Release);
                idle_since = Instant::now();
            }
            std::hint::spin_loop();
        }
        if idle_since.elapsed() > SPIN_TIME {
            thread::park();
            idle_since = Instant::now();
        }
    }
}

static POOL: AtomicPtr<Mutex<Pool>> = AtomicPtr::new(null_mut());

fn global() -> &'static Mutex<Pool> {
    if POOL.load(Acquire).is_null() {
        forget_pool_after_fork();
        let fresh = Box::into_raw(Box::default());
        if POOL.compare_exchange(null_mut(), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: another thread won, so this box was never shared.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
    // SAFETY: the pointer was set above or before, and a pool is never freed.
    unsafe { &*POOL.load(Acquire) }
}

/// Makes a forked child start a new pool. The child has the old pool's memory but not its threads, and may find its
/// lock held for ever.
fn forget_pool_after_fork() {
    #[cfg(unix)]
    {
        extern "C" fn forget() {
            POOL.store(null_mut(), Release);
        }
        // SAFETY: the handler only stores to an atomic, which is allowed between fork and exec.
        unsafe { libc::pthread_atfork(None, None, Some(forget)) };
    }
}

/// Runs `task(0..tasks)` on up to `threads` threads, or on this one alone if another is using the pool.
pub(crate) fn run(threads: usize, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let Ok(mut pool) = global().try_lock() else { return (0..tasks).for_each(task) };
    let wanted = threads.min(tasks) - 1;
    pool.grow(wanted);
    let helpers = &pool.workers[..wanted.min(pool.workers.len())];
    let cursors = &pool.cursors[..=helpers.len()];
    for (owner, cursor) in cursors.iter().enumerate() {
        cursor.0.store(share(tasks, cursors.len(), owner).start, Relaxed);
    }

    let job = Job { task, tasks, cursors, instruction_set: InstructionSet::current(), panic: Mutex::new(None) };
    let address = ptr::from_ref(&job).cast_mut().cast();
    for helper in helpers {
        helper.mailbox.0.store(address, Release);
        helper.thread.unpark();
    }
    job.work(0);
    for helper in helpers {
        if helper.mailbox.0.compare_exchange(address, null_mut(), Relaxed, Relaxed).is_err() {
            wait_until_empty(&helper.mailbox.0);
        }
    }

    let panic = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner);
    drop(pool);
    if let Some(payload) = panic {
        resume_unwind(payload);
    }
}

fn wait_until_empty(mailbox: &AtomicPtr<()>) {
    let mut spins = 0;
    while !mailbox.load(Acquire).is_null() {
        spins += 1;
        // The worker may be waiting for this very core.
        if spins > 16 * SPINS_PER_CHECK { thread::yield_now() } else { std::hint::spin_loop() }
    }
}
