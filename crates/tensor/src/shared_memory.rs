//! Storage that other processes can map.
//!
//! Such storage lies in files without a name, so that nothing is left behind however a process ends. Small storages are
//! packed into one file, because each file costs a descriptor. An offset in that file is never used twice, since only
//! the kernel knows when the last process has unmapped it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::storage::Storage;
use crate::{DType, Result, Shape, Tensor, TensorError, sharing};

const SLAB_BYTES: usize = 8 << 20;
const MAX_PACKED_BYTES: usize = SLAB_BYTES / 8;
const ALIGNMENT: usize = 64;

/// A mapped file.
struct Segment {
    file: File,
    data: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the mapping belongs to the process, and not to a thread.
unsafe impl Send for Segment {}
// SAFETY: no field changes, and access to the bytes is governed by the tensors on them.
unsafe impl Sync for Segment {}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: `Segments::map` made this mapping, and each storage in it holds the segment.
        unsafe { libc::munmap(self.data.as_ptr().cast(), self.bytes) };
    }
}

/// The files that this process has mapped.
struct Segments {
    by_inode: BTreeMap<(u64, u64), Weak<Segment>>,
    /// The file into which small storages are being packed.
    slab: Weak<Segment>,
    slab_used: usize,
    /// The process that packs the slab. A forked child must leave the rest of the slab to its parent.
    slab_process: u32,
}

fn segments() -> MutexGuard<'static, Segments> {
    static SEGMENTS: Mutex<Segments> =
        Mutex::new(Segments { by_inode: BTreeMap::new(), slab: Weak::new(), slab_used: 0, slab_process: 0 });
    SEGMENTS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Segments {
    fn map(&mut self, file: File) -> io::Result<Arc<Segment>> {
        let metadata = file.metadata()?;
        let inode = (metadata.dev(), metadata.ino());
        let bytes = metadata.len() as usize;
        if let Some(segment) = self.by_inode.get(&inode).and_then(Weak::upgrade) {
            return Ok(segment);
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no memory in use is affected.
        let data = unsafe { libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        if data == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let data = NonNull::new(data.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let segment = Arc::new(Segment { file, data, bytes });
        self.by_inode.retain(|_, segment| segment.strong_count() > 0);
        self.by_inode.insert(inode, Arc::downgrade(&segment));
        Ok(segment)
    }

    fn create(&mut self, bytes: usize) -> io::Result<Arc<Segment>> {
        let file = nameless_file()?;
        file.set_len(bytes as u64)?;
        self.map(file)
    }

    /// Reserves `bytes`, and returns their segment and their offset in it.
    fn allocate(&mut self, bytes: usize) -> io::Result<(Arc<Segment>, usize)> {
        if bytes > MAX_PACKED_BYTES {
            return Ok((self.create(bytes)?, 0));
        }
        let process = std::process::id();
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let has_room = self.slab_process == process && self.slab_used + bytes <= SLAB_BYTES;
        let (slab, start) = match self.slab.upgrade() {
            Some(slab) if has_room => (slab, self.slab_used),
            _ => (self.create(SLAB_BYTES)?, 0),
        };
        self.slab = Arc::downgrade(&slab);
        self.slab_used = start + bytes;
        self.slab_process = process;
        Ok((slab, start))
    }
}

#[cfg(target_os = "linux")]
fn nameless_file() -> io::Result<File> {
    // SAFETY: the name ends in a zero.
    match unsafe { libc::memfd_create(c"demitasse".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        descriptor => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor) }),
    }
}

#[cfg(not(target_os = "linux"))]
fn nameless_file() -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;

    let path = std::env::temp_dir().join(format!("demitasse-{}", std::process::id()));
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
    std::fs::remove_file(path).map(|()| file)
}

fn storage_in(segment: Arc<Segment>, start: usize, bytes: usize) -> Result<Storage> {
    if !start.is_multiple_of(ALIGNMENT) || start.checked_add(bytes).is_none_or(|end| end > segment.bytes) {
        let size = segment.bytes;
        return Err(TensorError::View(format!("{bytes} bytes from {start} are no storage in a file of {size}")));
    }
    // SAFETY: the range was just found to lie inside the mapping.
    Ok(Storage::foreign(unsafe { segment.data.add(start) }, bytes, true, Box::new(segment)))
}

/// Where a storage lies in shared memory.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    /// The file, which stays open while a tensor on the storage lives.
    pub descriptor: RawFd,
    /// The offset of the storage in the file.
    pub start: usize,
    /// The storage's size.
    pub bytes: usize,
}

/// Where the tensor's storage lies, if that is in shared memory.
pub fn location(tensor: &Tensor) -> Option<Location> {
    let storage = &tensor.storage;
    let segment = sharing::foreign_owner(tensor)?.downcast_ref::<Arc<Segment>>()?;
    let start = storage.data.addr().get() - segment.data.addr().get();
    Some(Location { descriptor: segment.file.as_raw_fd(), start, bytes: storage.bytes })
}

/// Moves the tensor's whole storage to shared memory, where [`sharing::moved`] then finds it for each view.
///
/// # Safety
/// The tensors on shared memory are aliases, so the caller keeps [the aliasing rule](sharing#the-aliasing-rule).
pub unsafe fn relocate(tensor: &Tensor) -> Result<()> {
    tensor.require_host()?;
    if tensor.dtype == DType::String {
        return Err(TensorError::View("strings cannot lie in shared memory".into()));
    }
    if location(tensor).is_some() || sharing::moved(tensor).is_some() {
        return Ok(());
    }
    let old = &tensor.storage;
    let (segment, start) = segments().allocate(old.bytes)?;
    // SAFETY: a storage of numbers is that many initialised bytes.
    let contents = unsafe { std::slice::from_raw_parts(old.data.as_ptr(), old.bytes) };
    // A copy through the mapping would fault on every page, and a lack of memory would be a signal, not an error.
    segment.file.write_all_at(contents, start as u64)?;
    let new = storage_in(segment, start, old.bytes)?;
    let extras = old.extras.get_or_init(Box::default);
    let drop_guards = extras.drop_guards.lock().unwrap_or_else(PoisonError::into_inner).clone();
    new.extras
        .get_or_init(|| Box::new(crate::storage::Extras { drop_guards: drop_guards.into(), ..Default::default() }));
    extras.successor.get_or_init(|| Arc::new(new));
    Ok(())
}

/// All of the storage that another process found at a [`Location`] in `file`, as a vector.
///
/// # Safety
/// The tensors on shared memory are aliases, so the caller keeps [the aliasing rule](sharing#the-aliasing-rule).
pub unsafe fn open(file: File, start: usize, bytes: usize, dtype: DType) -> Result<Tensor> {
    if dtype == DType::String {
        return Err(TensorError::View("strings cannot lie in shared memory".into()));
    }
    let segment = segments().map(file)?;
    let storage = Arc::new(storage_in(segment, start, bytes)?);
    let len = bytes / dtype.size();
    Ok(Tensor { storage, offset: 0, dtype, shape: Shape::from_slice(&[len]), len, strides: None })
}
