//! The worker threads.
//!
//! The caller posts a job to the mailboxes of idle workers, and works on it too. When no task is left it takes back the
//! jobs that were not picked up, so it never waits for a worker that is asleep or has lost its core.
//!
//! Threads that call at once share the cores evenly. With as many callers as cores, each works alone.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::parallel::{MAX_THREADS, default_threads, share, with_setting, with_threads};
use crate::simd::{InstructionSet, with_instruction_set};

/// How long a worker spins before it sleeps: past the gap between two operators, but not so long as to keep an idle
/// process busy.
const SPIN_TIME: Duration = Duration::from_micros(200);
const SPINS_PER_CHECK: usize = 64;

/// Gives a value its own pair of cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// Null when the worker is idle, [`TAKEN`] while it works, and otherwise a [`Seat`] that waits for it.
type Mailbox = Padded<AtomicPtr<()>>;
const TAKEN: *mut () = ptr::without_provenance_mut(1);

struct Worker {
    mailbox: Arc<Mailbox>,
    thread: Thread,
}

struct Pool {
    /// Each is started when it is first wanted. It is `None` if the system refused the thread.
    workers: Box<[OnceLock<Option<Worker>>]>,
    /// The threads that are computing, workers aside.
    callers: Padded<AtomicUsize>,
}

/// One worker's part in a job.
struct Seat<'a> {
    job: &'a Job<'a>,
    participant: usize,
    is_finished: AtomicBool,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    /// The next task in each participant's share.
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

impl Worker {
    fn start(number: usize) -> Option<Self> {
        let mailbox = Arc::<Mailbox>::default();
        let inbox = Arc::clone(&mailbox);
        let builder = thread::Builder::new().name(format!("demitasse-{number}"));
        let handle = builder.spawn(move || with_threads(1, || serve(&inbox.0))).ok()?;
        Some(Self { mailbox, thread: handle.thread().clone() })
    }

    /// Posts a seat, unless the worker has another.
    fn offer(&self, seat: &Seat) -> bool {
        let is_posted = self.mailbox.0.compare_exchange(null_mut(), seat.address(), Release, Relaxed).is_ok();
        if is_posted {
            self.thread.unpark();
        }
        is_posted
    }

    /// Takes a seat back, or else waits until the worker has finished with it.
    fn dismiss(&self, seat: &Seat) {
        if self.mailbox.0.compare_exchange(seat.address(), null_mut(), Relaxed, Relaxed).is_ok() {
            return;
        }
        let mut spins = 0;
        while !seat.is_finished.load(Acquire) {
            spins += 1;
            // The worker may be waiting for this very core.
            if spins > 16 * SPINS_PER_CHECK { thread::yield_now() } else { std::hint::spin_loop() }
        }
    }
}

impl Seat<'_> {
    fn address(&self) -> *mut () {
        ptr::from_ref(self).cast_mut().cast()
    }
}

fn serve(mailbox: &AtomicPtr<()>) {
    let mut idle_since = Instant::now();
    loop {
        for _ in 0..SPINS_PER_CHECK {
            let posted = mailbox.load(Relaxed);
            if !posted.is_null() && mailbox.compare_exchange(posted, TAKEN, Acquire, Relaxed).is_ok() {
                // SAFETY: `run` keeps a seat that was taken, and its job, alive until the seat is finished.
                let seat = unsafe { &*posted.cast::<Seat>() };
                seat.job.work(seat.participant);
                mailbox.store(null_mut(), Release);
                seat.is_finished.store(true, Release);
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

static POOL: AtomicPtr<Pool> = AtomicPtr::new(null_mut());

fn global() -> &'static Pool {
    if POOL.load(Acquire).is_null() {
        forget_pool_after_fork();
        let workers = (1..MAX_THREADS).map(|_| OnceLock::new()).collect();
        let fresh = Box::into_raw(Box::new(Pool { workers, callers: Padded::default() }));
        if POOL.compare_exchange(null_mut(), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: another thread won, so this box was never shared.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
    // SAFETY: the pointer was set above or before, and a pool is never freed.
    unsafe { &*POOL.load(Acquire) }
}

/// Makes a forked child start a new pool. The child has the old pool's memory but not its threads, and may find a
/// worker half started.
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

thread_local! {
    static IS_CALLER: Cell<bool> = const { Cell::new(false) };
}

/// Counts this thread as the user of a core while `body` runs, so that other callers leave it that core between its
/// parallel loops too. The body must compute, and not wait.
pub fn occupying_a_core<R>(body: impl FnOnce() -> R) -> R {
    struct Leave(&'static AtomicUsize);
    impl Drop for Leave {
        fn drop(&mut self) {
            self.0.fetch_sub(1, Relaxed);
        }
    }
    if IS_CALLER.get() {
        return body();
    }
    let callers = &global().callers.0;
    callers.fetch_add(1, Relaxed);
    let _leave = Leave(callers);
    with_setting(&IS_CALLER, true, body)
}

/// Runs `task(0..tasks)` on up to `threads` threads: fewer, if other callers need the cores.
pub(crate) fn run(threads: usize, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    occupying_a_core(|| {
        let pool = global();
        let cores = threads.max(default_threads());
        match threads.min(tasks).min(cores / pool.callers.0.load(Relaxed).max(1)) {
            0 | 1 => (0..tasks).for_each(task),
            participants => run_with_workers(&pool.workers[..cores - 1], participants, tasks, task),
        }
    });
}

fn run_with_workers(
    workers: &[OnceLock<Option<Worker>>],
    participants: usize,
    tasks: usize,
    task: &(dyn Fn(usize) + Sync),
) {
    let first_task = |owner: usize| Padded(AtomicUsize::new(share(tasks, participants, owner).start));
    let cursors: SmallVec<[_; 8]> = (0..participants).map(first_task).collect();
    let instruction_set = InstructionSet::current();
    let job = Job { task, tasks, cursors: &cursors, instruction_set, panic: Mutex::new(None) };
    let seat = |participant: usize| Seat { job: &job, participant, is_finished: AtomicBool::new(false) };
    let seats: SmallVec<[_; 8]> = (1..participants).map(seat).collect();

    // The shares of the seats that find no idle worker are taken over by the other participants.
    let mut workers =
        (1..).zip(workers).filter_map(|(number, slot)| slot.get_or_init(|| Worker::start(number)).as_ref());
    let helpers: SmallVec<[_; 8]> = seats.iter().map_while(|seat| workers.find(|worker| worker.offer(seat))).collect();
    job.work(0);
    helpers.iter().zip(&seats).for_each(|(helper, seat)| helper.dismiss(seat));

    let panic = job.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(payload) = panic {
        resume_unwind(payload);
    }
}
