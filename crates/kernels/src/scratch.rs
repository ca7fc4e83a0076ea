//! Working memory, and its reuse between calls.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

pub(crate) use crate::aligned::Aligned;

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
    use std::io;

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
