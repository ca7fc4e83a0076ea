//! Memory that starts on a cache line.

use std::io;
use std::panic::resume_unwind;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Aligned bytes, zero at first. They lie in a plain `Vec`, whose large allocations cost nothing until they are used.
pub(crate) struct Aligned {
    /// No other `Aligned` has any of these bytes.
    bytes: NonNull<[u8]>,
    /// It is only kept alive, and never read or written through this field.
    allocation: Option<Arc<Vec<u8>>>,
}

// SAFETY: the bytes are plain data that this value alone reaches, under Rust's borrows.
unsafe impl Send for Aligned {}
// SAFETY: as above.
unsafe impl Sync for Aligned {}

impl Default for Aligned {
    fn default() -> Self {
        let start = NonNull::<u64>::dangling().cast();
        Self { bytes: NonNull::slice_from_raw_parts(start, 0), allocation: None }
    }
}

impl Aligned {
    /// Kernels return no errors, so a refusal unwinds with an `io::Error`, which the runtime reports as the operator's.
    pub(crate) fn new<T>(length: usize) -> Self {
        let size = length.saturating_mul(size_of::<T>());
        let alignment = if size >= HUGE_PAGE { HUGE_PAGE } else { CACHE_LINE };
        let mut allocation =
            bytemuck::allocation::try_zeroed_vec::<u8>(size.saturating_add(alignment)).unwrap_or_else(|()| {
                let message = format!("out of memory: the system refused {size} bytes of working memory");
                resume_unwind(Box::new(io::Error::new(io::ErrorKind::OutOfMemory, message)))
            });
        let start = allocation.as_ptr().addr().wrapping_neg() % alignment;
        prefer_huge_pages(&mut allocation[start..][..size - size % HUGE_PAGE]);
        Self { bytes: NonNull::from(&mut allocation[start..][..size]), allocation: Some(Arc::new(allocation)) }
    }

    #[inline]
    pub(crate) fn holds<T>(&self, length: usize) -> bool {
        self.bytes.len() >= length.saturating_mul(size_of::<T>())
    }

    #[inline]
    pub(crate) fn values<T: Pod>(&self, length: usize) -> &[T] {
        // SAFETY: the allocation is alive, and only this value reaches these bytes of it.
        bytemuck::cast_slice(&unsafe { self.bytes.as_ref() }[..length * size_of::<T>()])
    }

    #[inline]
    pub(crate) fn values_mut<T: Pod>(&mut self, length: usize) -> &mut [T] {
        // SAFETY: as in `values`.
        bytemuck::cast_slice_mut(&mut unsafe { self.bytes.as_mut() }[..length * size_of::<T>()])
    }

    /// Gives the first `size` bytes away.
    fn split_off_front(&mut self, size: usize) -> Self {
        let (front, rest) = self.values_mut::<u8>(self.bytes.len()).split_at_mut(size);
        let (front, rest) = (NonNull::from(front), NonNull::from(rest));
        self.bytes = rest;
        Self { bytes: front, allocation: self.allocation.clone() }
    }
}

/// Lays one model's weights one after the other in large blocks, so that even the small ones lie in huge pages.
#[derive(Default)]
pub(crate) struct Arena {
    rest: Aligned,
    allocated: usize,
}

impl Arena {
    /// A model that is smaller than this in all does not fill a huge page.
    const SMALL_MODEL: usize = HUGE_PAGE / 2;
    const BLOCK: usize = 16 * HUGE_PAGE;

    pub(crate) fn allocate(&mut self, size: usize) -> Aligned {
        let size = size.next_multiple_of(CACHE_LINE);
        self.allocated += size;
        if self.allocated < Self::SMALL_MODEL || size > Self::BLOCK / 4 {
            return Aligned::new::<u8>(size);
        }
        if !self.rest.holds::<u8>(size) {
            self.rest = Aligned::new::<u8>(Self::BLOCK);
        }
        self.rest.split_off_front(size)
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

/// Gives freed memory back to the system. glibc would keep a model's unpacked weights for later allocations.
pub fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
