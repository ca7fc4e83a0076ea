//! Memory that starts on a cache line, and its reuse between calls.

use std::cell::RefCell;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::resume_unwind;

use bytemuck::Pod;

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Aligned bytes, zero at first. They lie in a plain `Vec`, whose large allocations cost nothing until they are used.
#[derive(Default)]
pub(crate) struct Aligned {
    bytes: Vec<u8>,
    start: usize,
}

impl Aligned {
    /// Kernels return no errors, so a refusal unwinds with an `io::Error`, which the runtime reports as the operator's.
    pub(crate) fn new<T>(length: usize) -> Self {
        let size = length.saturating_mul(size_of::<T>());
        let alignment = if size >= HUGE_PAGE { HUGE_PAGE } else { CACHE_LINE };
        let mut bytes =
            bytemuck::allocation::try_zeroed_vec::<u8>(size.saturating_add(alignment)).unwrap_or_else(|()| {
                let message = format!("out of memory: the system refused {size} bytes of working memory");
                resume_unwind(Box::new(io::Error::new(io::ErrorKind::OutOfMemory, message)))
            });
        let start = bytes.as_ptr().addr().wrapping_neg() % alignment;
        prefer_huge_pages(&mut bytes[start..][..size - size % HUGE_PAGE]);
        Self { bytes, start }
    }

    #[inline]
    fn holds<T>(&self, length: usize) -> bool {
        !self.bytes.is_empty() && self.bytes.len() - self.start >= length.saturating_mul(size_of::<T>())
    }

    #[inline]
    pub(crate) fn values<T: Pod>(&self, length: usize) -> &[T] {
        bytemuck::cast_slice(&self.bytes[self.start..][..length * size_of::<T>()])
    }

    #[inline]
    pub(crate) fn values_mut<T: Pod>(&mut self, length: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.bytes[self.start..][..length * size_of::<T>()])
    }
}

/// Asks for huge pages. Weights are read once in each run, so with small pages each 4 KiB would miss the TLB.
fn prefer_huge_pages(_pages: &mut [u8]) {
    #[cfg(target_os = "linux")]
    if !_pages.is_empty() {
        // SAFETY: the memory is ours, and the advice changes no contents. Failure is harmless.
        unsafe { libc::madvise(_pages.as_mut_ptr().cast(), _pages.len(), libc::MADV_HUGEPAGE) };
    }
}

thread_local! {
    /// This thread's spare buffers. They form a stack, so a steady run finds at each depth the buffer that it grew
    /// there.
    static SPARE: RefCell<Vec<Aligned>> = const { RefCell::new(Vec::new()) };
}

/// A temporary slice, aligned to 64 bytes, that goes back to its thread's store when it is dropped.
pub struct Scratch<T = f32> {
    memory: Aligned,
    length: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    /// `length` values, which hold whatever the last user left.
    pub fn new(length: usize) -> Self {
        let spare = SPARE.with_borrow_mut(Vec::pop).filter(|spare| spare.holds::<T>(length));
        Self { memory: spare.unwrap_or_else(|| Aligned::new::<T>(length)), length, element: PhantomData }
    }

    pub fn filled(length: usize, value: T) -> Self {
        let mut scratch = Self::new(length);
        scratch.fill(value);
        scratch
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.memory.values(self.length)
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        self.memory.values_mut(self.length)
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        // This fails only while the thread ends, and then the memory is simply freed.
        _ = SPARE.try_with(|spare| spare.borrow_mut().push(std::mem::take(&mut self.memory)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_buffers_are_aligned_distinct_and_reused() {
        let addresses = || {
            let outer = Scratch::<f32>::new(1000);
            let inner = Scratch::<u64>::new(3);
            [outer.as_ptr().addr(), inner.as_ptr().addr()]
        };
        let first = addresses();
        assert!(first[0] != first[1] && first.iter().all(|address| address % 64 == 0));
        assert_eq!(addresses(), first);
    }

    #[test]
    fn memory_that_is_refused_unwinds_with_an_error() {
        let refusal = std::panic::catch_unwind(|| Scratch::<f32>::new(1 << 60).len()).unwrap_err();
        assert_eq!(refusal.downcast_ref::<io::Error>().map(io::Error::kind), Some(io::ErrorKind::OutOfMemory));
    }
}
