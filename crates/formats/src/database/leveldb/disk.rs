//! The files of a LevelDB, as the library reaches them.
//!
//! The library passes over a table that it cannot read, and never syncs a file. So each read of a table is checked here,
//! the first failure is kept for the caller to report, and a flush reaches the disk.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rusty_leveldb::env::{Env, FileLock, Logger, RandomAccess};
use rusty_leveldb::{PosixDiskEnv, Result};

/// The last bytes of every table.
const TABLE_MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
/// A block is followed by a byte for its compression, and a checksum of both.
const TRAILER_BYTES: usize = 5;

/// What was first found wrong with a table.
pub type Damage = Arc<OnceLock<String>>;

pub struct Disk {
    inner: PosixDiskEnv,
    damage: Damage,
}

impl Disk {
    pub fn new(damage: Damage) -> Self {
        Self { inner: PosixDiskEnv::new(), damage }
    }

    fn synced(&self, file: io::Result<File>) -> Result<Box<dyn Write>> {
        Ok(Box::new(SyncedFile { file: file?, damage: self.damage.clone() }))
    }
}

fn noting<T>(damage: &Damage, table: &Path, result: io::Result<T>) -> Result<T> {
    if let Err(error) = &result {
        let name = table.file_name().unwrap_or_default();
        damage.get_or_init(|| format!("its table {name:?} cannot be read: {error}"));
    }
    Ok(result?)
}

fn has_right_checksum(block_and_trailer: &[u8]) -> bool {
    const MASK: u32 = 0xa282_ead8;
    let Some((checked, stored)) = block_and_trailer.split_last_chunk() else { return false };
    crc32c::crc32c(checked).rotate_right(15).wrapping_add(MASK) == u32::from_le_bytes(*stored)
}

struct Table {
    file: File,
    path: PathBuf,
    damage: Damage,
}

impl Table {
    /// Reads the footer, a block with its trailer, or a block of filters, which is asked for without its trailer.
    fn read_checked(&self, offset: u64, bytes: &mut [u8]) -> io::Result<usize> {
        crate::os::read_exact_at(&self.file, bytes, offset)?;
        if has_right_checksum(bytes) || bytes.ends_with(&TABLE_MAGIC) {
            return Ok(bytes.len());
        }
        let mut trailer = [0; TRAILER_BYTES];
        let has_trailer = crate::os::read_exact_at(&self.file, &mut trailer, offset + bytes.len() as u64).is_ok();
        if has_trailer && has_right_checksum(&[bytes, &trailer[..]].concat()) {
            return Ok(bytes.len());
        }
        Err(io::Error::other(format!("it is damaged at byte {offset}")))
    }
}

impl RandomAccess for Table {
    fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<usize> {
        noting(&self.damage, &self.path, self.read_checked(offset as u64, bytes))
    }
}

struct SyncedFile {
    file: File,
    damage: Damage,
}

impl Write for SyncedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A compaction that has passed over a damaged block must not replace the old tables.
        match self.damage.get() {
            Some(damage) => Err(io::Error::other(damage.clone())),
            None => self.file.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }
}

impl Env for Disk {
    fn open_random_access_file(&self, path: &Path) -> Result<Box<dyn RandomAccess>> {
        let file = noting(&self.damage, path, File::open(path))?;
        Ok(Box::new(Table { file, path: path.into(), damage: self.damage.clone() }))
    }

    fn size_of(&self, path: &Path) -> Result<usize> {
        let size = noting(&self.damage, path, path.metadata())?.len();
        if size == 0 && path.extension().is_some_and(|extension| extension == "ldb") {
            return noting(&self.damage, path, Err(io::Error::other("it is empty")));
        }
        Ok(size as usize)
    }

    fn open_writable_file(&self, path: &Path) -> Result<Box<dyn Write>> {
        // A compaction that is running, or was cut short, leaves a table whose number the manifest has as free. In a
        // reader's mirror that is a link to the original, which must not be written through.
        match fs::remove_file(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => self.synced(File::create_new(path)),
        }
    }

    fn open_appendable_file(&self, path: &Path) -> Result<Box<dyn Write>> {
        self.synced(File::options().create(true).append(true).open(path))
    }

    fn open_sequential_file(&self, path: &Path) -> Result<Box<dyn Read>> {
        self.inner.open_sequential_file(path)
    }

    fn exists(&self, path: &Path) -> Result<bool> {
        self.inner.exists(path)
    }

    fn children(&self, path: &Path) -> Result<Vec<PathBuf>> {
        self.inner.children(path)
    }

    fn delete(&self, path: &Path) -> Result<()> {
        self.inner.delete(path)
    }

    fn mkdir(&self, path: &Path) -> Result<()> {
        self.inner.mkdir(path)
    }

    fn rmdir(&self, path: &Path) -> Result<()> {
        self.inner.rmdir(path)
    }

    fn rename(&self, old: &Path, new: &Path) -> Result<()> {
        self.inner.rename(old, new)
    }

    fn lock(&self, path: &Path) -> Result<FileLock> {
        self.inner.lock(path)
    }

    fn unlock(&self, lock: FileLock) -> Result<()> {
        self.inner.unlock(lock)
    }

    fn new_logger(&self, path: &Path) -> Result<Logger> {
        self.inner.new_logger(path)
    }

    fn micros(&self) -> u64 {
        self.inner.micros()
    }

    fn sleep_for(&self, micros: u32) {
        self.inner.sleep_for(micros);
    }
}
