//! The memory behind tensors.

#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::any::Any;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use crate::{ByteString, DType, Device};

/// The alignment of our own memory. It is a cache line, and JAX copies any buffer that has less.
const ALIGNMENT: usize = 64;

/// A block of memory that tensors view.
pub(crate) struct Storage {
    pub(crate) data: NonNull<u8>,
    pub(crate) bytes: usize,
    owner: Owner,
    pub(crate) id: u64,
    /// How often the memory has been handed out for writing. With `id`, it is the version that caches go by.
    pub(crate) writes: AtomicU64,
    /// Writes go to this memory even while other tensors view it.
    pub(crate) aliased: AtomicBool,
    /// Code that does not count its writes can reach this memory.
    pub(crate) exposed: AtomicBool,
    pub(crate) read_only: bool,
    /// On a GPU, `data` is an address of the GPU's, and must never be read.
    pub(crate) device: Device,
    /// This field comes after `owner`, so that the drop guards go only once the memory has been given back.
    pub(crate) extras: OnceLock<Box<Extras>>,
}

/// The fields that few storages need, kept apart so that the others stay small.
#[derive(Default)]
pub(crate) struct Extras {
    /// Values whose destructors announce the end of this memory, such as a delete hook.
    pub(crate) drop_guards: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    /// The storage in shared memory that has replaced this one.
    pub(crate) successor: OnceLock<Arc<Storage>>,
    pub(crate) upload: OnceLock<crate::device::Upload>,
}

enum Owner {
    Heap { base: NonNull<u8>, layout: Layout },
    Strings(#[expect(dead_code, reason = "held for its destructor")] Vec<ByteString>),
    Foreign(Box<dyn Any + Send + Sync>),
}

// SAFETY: the pointers lead to plain data that `owner` keeps alive, and every owner may move between threads.
unsafe impl Send for Storage {}
// SAFETY: access to the data is governed by `Tensor`'s borrows; the other fields are atomic or never change.
unsafe impl Sync for Storage {}

impl Storage {
    fn new(data: NonNull<u8>, bytes: usize, owner: Owner) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self {
            data,
            bytes,
            owner,
            id,
            writes: 0.into(),
            aliased: false.into(),
            exposed: false.into(),
            read_only: false,
            device: Device::Cpu,
            extras: OnceLock::new(),
        }
    }

    /// Allocates zeros or empty strings. Returns `None` if there is no memory for them.
    pub(crate) fn zeroed(dtype: DType, len: usize) -> Option<Self> {
        let bytes = len.checked_mul(dtype.size())?;
        if dtype == DType::String {
            let mut strings = Vec::new();
            strings.try_reserve_exact(len).ok()?;
            strings.resize(len, ByteString::new());
            return Some(Self::new(NonNull::new(strings.as_mut_ptr().cast())?, bytes, Owner::Strings(strings)));
        }
        // Aligning by hand keeps the allocator on `calloc`, which does not touch fresh pages.
        let layout = Layout::array::<u8>(bytes.checked_add(ALIGNMENT)?).ok()?;
        // SAFETY: the layout is not empty.
        let base = NonNull::new(unsafe { alloc_zeroed(layout) })?;
        // SAFETY: the offset is below `ALIGNMENT`, and the block has that much to spare.
        let data = unsafe { base.add(base.addr().get().wrapping_neg() % ALIGNMENT) };
        #[cfg(target_os = "linux")]
        prefer_huge_pages(data, bytes);
        Some(Self::new(data, bytes, Owner::Heap { base, layout }))
    }

    pub(crate) fn foreign(data: NonNull<u8>, bytes: usize, writable: bool, owner: Box<dyn Any + Send + Sync>) -> Self {
        let mut storage = Self::new(data, bytes, Owner::Foreign(owner));
        storage.aliased = writable.into();
        storage.exposed = true.into();
        storage.read_only = !writable;
        storage
    }

    pub(crate) fn foreign_owner(&self) -> Option<&(dyn Any + Send + Sync)> {
        match &self.owner {
            Owner::Foreign(owner) => Some(owner.as_ref()),
            _ => None,
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Owner::Heap { base, layout } = self.owner {
            // SAFETY: `zeroed` allocated this block with this layout, and no view of it is left.
            unsafe { dealloc(base.as_ptr(), layout) }
        }
    }
}

/// Asks Linux for huge pages. Large tensors otherwise cost a page fault every 4 KiB when first written, and TLB misses
/// ever after.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(data: NonNull<u8>, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    if bytes >= 2 * HUGE_PAGE {
        let skipped = data.addr().get().wrapping_neg() % HUGE_PAGE;
        let length = (bytes - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies inside our block, and the advice changes no contents. Failure is harmless.
        unsafe { libc::madvise(data.as_ptr().add(skipped).cast(), length, libc::MADV_HUGEPAGE) };
    }
}
