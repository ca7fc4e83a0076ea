//! Parallel loops, and how many threads they use.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::LocalKey;

use crate::workers;

/// The least cost, in simple operations on one value, that repays handing a task to another thread.
const MIN_TASK_COST: usize = 16_384;
/// There are more tasks than threads, so that a thread that is delayed does not hold up the rest.
const TASKS_PER_THREAD: usize = 4;
pub(crate) const MAX_THREADS: usize = 1024;

thread_local! {
    /// The number of threads for loops started from this thread, or zero for the default.
    static THREADS: Cell<usize> = const { Cell::new(0) };
    static TASK_COST: Cell<usize> = const { Cell::new(MIN_TASK_COST) };
}

/// Runs `body` with a setting of this thread changed, and restores the setting even after a panic.
pub(crate) fn with_setting<T: Copy, R>(setting: &'static LocalKey<Cell<T>>, value: T, body: impl FnOnce() -> R) -> R {
    struct Restore<T: Copy + 'static>(&'static LocalKey<Cell<T>>, T);
    impl<T: Copy> Drop for Restore<T> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(setting, setting.replace(value));
    body()
}

/// The number of threads that parallel loops started from this thread use. Inside a task it is one.
///
/// The default comes from `DEMITASSE_NUM_THREADS`, then `OMP_NUM_THREADS`, then the CPU affinity.
#[inline]
pub fn threads() -> usize {
    match THREADS.get() {
        0 => default_threads(),
        count => count,
    }
}

pub(crate) fn default_threads() -> usize {
    // Not a `OnceLock`, which a fork could leave locked.
    static DEFAULT: AtomicUsize = AtomicUsize::new(0);
    if DEFAULT.load(Relaxed) == 0 {
        let count = ["DEMITASSE_NUM_THREADS", "OMP_NUM_THREADS"]
            .into_iter()
            .find_map(|name| parse_threads(&std::env::var(name).ok()?))
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        DEFAULT.store(count.min(MAX_THREADS), Relaxed);
    }
    DEFAULT.load(Relaxed)
}

/// Reads a thread count. OpenMP allows a list with one count for each level of nesting.
fn parse_threads(text: &str) -> Option<usize> {
    text.split(',').next()?.trim().parse().ok().filter(|&count| count > 0)
}

/// Runs `body` with [`threads`] set to `count`, or to the default if `count` is zero.
pub fn with_threads<R>(count: usize, body: impl FnOnce() -> R) -> R {
    with_setting(&THREADS, count.min(MAX_THREADS), body)
}

/// Runs `body` with even the cheapest jobs shared between the threads, so that small tests reach the threaded paths.
pub fn with_smallest_tasks<R>(body: impl FnOnce() -> R) -> R {
    with_setting(&TASK_COST, 1, body)
}

/// How many tasks to make of a job of `cost` simple operations on one value. Small jobs get one.
#[inline]
pub fn task_count(cost: usize) -> usize {
    let task_cost = TASK_COST.get();
    if cost < 2 * task_cost {
        return 1;
    }
    match threads() {
        1 => 1,
        threads => {
            let tasks = (cost / task_cost).min(threads * TASKS_PER_THREAD);
            if tasks > threads { tasks - tasks % threads } else { tasks }
        }
    }
}

/// Part `index` of `0..count` cut into `parts` that differ by one at most.
#[inline]
pub(crate) fn share(count: usize, parts: usize, index: usize) -> Range<usize> {
    let size = count / parts;
    let larger = count % parts;
    let start = index * size + index.min(larger);
    start..start + size + usize::from(index < larger)
}

/// Calls `task` with each index in `0..tasks`, on [`threads`] threads. A panic in a task reaches the caller.
#[inline]
pub fn parallel_for(tasks: usize, task: impl Fn(usize) + Sync) {
    run_tasks(tasks, &task);
}

fn run_tasks(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    match threads() {
        threads if threads > 1 && tasks > 1 => with_threads(1, || workers::run(threads, tasks, task)),
        _ => (0..tasks).for_each(task),
    }
}

/// Cuts `data` into chunks of whole rows, and calls `task(rows, chunk)` for each in parallel.
///
/// `row_cost` counts simple operations on one value; cheap jobs run at once, as one chunk.
///
/// ```
/// let (x, mut y) = (vec![-1.0_f32; 100_000], vec![1.0; 100_000]);
/// demitasse_kernels::parallel_chunks_mut(&mut y, 1, 1, |range, y| {
///     y.iter_mut().zip(&x[range]).for_each(|(y, x)| *y = x.max(0.0));
/// });
/// assert!(y.iter().all(|&y| y == 0.0));
/// ```
#[inline]
pub fn parallel_chunks_mut<T: Send>(
    data: &mut [T],
    row_length: usize,
    row_cost: usize,
    task: impl Fn(Range<usize>, &mut [T]) + Sync,
) {
    if !data.is_empty() {
        parallel_zip_mut(data.len() / row_length, row_cost, data, task);
    }
}

/// Like [`parallel_chunks_mut`] for a tuple of slices, each of which holds `rows` rows of its own length.
#[inline]
pub fn parallel_zip_mut<D: Rows>(rows: usize, row_cost: usize, data: D, task: impl Fn(Range<usize>, D) + Sync) {
    let tasks = task_count(rows.saturating_mul(row_cost)).min(rows);
    match tasks {
        0 => {}
        1 => task(0..rows, data),
        _ => {
            // Chunks of single values then start on a cache line.
            let grain = if rows >= 256 * tasks { 16 } else { 1 };
            let shared = data.share(rows);
            run_tasks(tasks, &|index| {
                let grains = share(rows.div_ceil(grain), tasks, index);
                let range = grains.start * grain..rows.min(grains.end * grain);
                // SAFETY: each index is run once, and the ranges of different indices are disjoint.
                task(range.clone(), unsafe { D::take(&shared, range) });
            });
        }
    }
}

/// Mutable data that can be cut by rows: a slice, an optional one, or a tuple or an array of those.
pub trait Rows: Sized {
    #[doc(hidden)]
    type Shared: Sync;

    #[doc(hidden)]
    fn share(self, rows: usize) -> Self::Shared;

    /// # Safety
    /// The range must lie within the rows that were shared, and no row may be taken twice.
    #[doc(hidden)]
    unsafe fn take(shared: &Self::Shared, rows: Range<usize>) -> Self;
}

/// A mutable slice that tasks write disjoint parts of.
pub struct SharedSlice<'a, T> {
    start: *mut T,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: this gives out only a raw pointer, through which threads may reach values that can be sent to them.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub(crate) fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), borrow: PhantomData }
    }

    pub(crate) fn at(&self, offset: usize) -> *mut T {
        self.start.wrapping_add(offset)
    }
}

impl<'a, T: Send> Rows for &'a mut [T] {
    type Shared = (SharedSlice<'a, T>, usize);

    fn share(self, rows: usize) -> Self::Shared {
        assert!(self.len().is_multiple_of(rows), "{} values do not make {rows} equal rows", self.len());
        let row_length = self.len() / rows;
        (SharedSlice::new(self), row_length)
    }

    unsafe fn take((slice, row_length): &Self::Shared, rows: Range<usize>) -> Self {
        // SAFETY: the caller takes rows that exist, and each only once.
        unsafe { std::slice::from_raw_parts_mut(slice.at(rows.start * row_length), rows.len() * row_length) }
    }
}

impl<D: Rows> Rows for Option<D> {
    type Shared = Option<D::Shared>;

    fn share(self, rows: usize) -> Self::Shared {
        self.map(|data| data.share(rows))
    }

    unsafe fn take(shared: &Self::Shared, rows: Range<usize>) -> Self {
        // SAFETY: the caller's promise holds for the content.
        shared.as_ref().map(|shared| unsafe { D::take(shared, rows) })
    }
}

impl<D: Rows, const N: usize> Rows for [D; N] {
    type Shared = [D::Shared; N];

    fn share(self, rows: usize) -> Self::Shared {
        self.map(|data| data.share(rows))
    }

    unsafe fn take(shared: &Self::Shared, rows: Range<usize>) -> Self {
        // SAFETY: the caller's promise holds for each member.
        shared.each_ref().map(|shared| unsafe { D::take(shared, rows.clone()) })
    }
}

macro_rules! tuple_rows {
    ($($name:ident $index:tt),*) => {
        impl<$($name: Rows),*> Rows for ($($name,)*) {
            type Shared = ($($name::Shared,)*);

            fn share(self, rows: usize) -> Self::Shared {
                ($(self.$index.share(rows),)*)
            }

            unsafe fn take(shared: &Self::Shared, rows: Range<usize>) -> Self {
                // SAFETY: the caller's promise holds for each member.
                unsafe { ($($name::take(&shared.$index, rows.clone()),)*) }
            }
        }
    };
}
tuple_rows!(A 0, B 1);
tuple_rows!(A 0, B 1, C 2);
tuple_rows!(A 0, B 1, C 2, D 3);
tuple_rows!(A 0, B 1, C 2, D 3, E 4);

#[cfg(test)]
mod tests {
    use super::*;

    fn each_task_runs_once(tasks: usize) -> bool {
        let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        with_threads(3, || parallel_for(tasks, |index| _ = counts[index].fetch_add(1, Relaxed)));
        counts.iter().all(|count| count.load(Relaxed) == 1)
    }

    #[test]
    fn callers_on_many_threads_each_get_all_their_tasks_run() {
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| assert!((0..300).all(each_task_runs_once)));
            }
        });
    }

    #[test]
    fn nested_loops_run_inline() {
        let total = AtomicUsize::new(0);
        with_threads(3, || parallel_for(5, |_| parallel_for(7, |_| _ = total.fetch_add(threads(), Relaxed))));
        assert_eq!(total.into_inner(), 35);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let run = || with_threads(3, || parallel_for(9, |index| assert!(index != 7, "seven")));
        let payload = std::panic::catch_unwind(run).unwrap_err();
        assert_eq!(payload.downcast_ref::<&str>(), Some(&"seven"));
        assert!(each_task_runs_once(20));
    }

    #[test]
    fn zipped_chunks_cover_matching_rows() {
        let mut narrow = vec![0; 10_007];
        let mut wide = vec![0; 3 * 10_007];
        with_threads(3, || {
            parallel_zip_mut(10_007, 100, (&mut narrow[..], &mut wide[..]), |rows, (narrow, wide)| {
                for ((row, narrow), wide) in rows.zip(narrow).zip(wide.chunks_mut(3)) {
                    *narrow += row;
                    wide.fill(row);
                }
            })
        });
        assert!((0..10_007).all(|row| narrow[row] == row && wide[3 * row..][..3] == [row; 3]));
    }

    #[test]
    fn thread_counts_are_read_as_openmp_writes_them() {
        assert_eq!(["4", " 2,1", "0", "many", ""].map(parse_threads), [Some(4), Some(2), None, None, None]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_forked_child_starts_its_own_workers() {
        assert!(each_task_runs_once(8));
        // SAFETY: the child only runs the pool, which is the subject here, and leaves without unwinding.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(20);
                // Each task waits for the other, so this ends only if a second thread takes part.
                let barrier = std::sync::Barrier::new(2);
                with_threads(2, || parallel_for(2, |_| _ = barrier.wait()));
                libc::_exit(0);
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            assert_eq!(status, 0);
        }
    }
}
