//! Reading a file within its bounds, and replacing one in a single step.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Error, Result};

/// A file that is read by position, so that forked processes do not move each other.
pub(super) struct Source {
    pub path: PathBuf,
    pub length: u64,
    file: File,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        if !path.metadata().map_err(Error::io(path))?.is_file() {
            return Err(Error::new(path, "it is not an ordinary file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        Ok(Self { path: path.into(), length: file.metadata().map_err(Error::io(path))?.len(), file })
    }

    /// The range of `size` bytes from `start`, if the file has them.
    pub fn span(&self, start: u64, size: u64) -> Result<Range<u64>> {
        match start.checked_add(size).filter(|&end| end <= self.length) {
            Some(end) => Ok(start..end),
            None => Err(self.damaged(format!("it declares {size} bytes at {start}, but ends at {}", self.length))),
        }
    }

    pub fn read(&self, span: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (span.end - span.start) as usize];
        self.file.read_exact_at(&mut bytes, span.start).map_err(Error::io(&self.path))?;
        Ok(bytes)
    }

    pub fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::new(&self.path, format!("it is not a whole database: {problem}"))
            .help("if it was copied or downloaded, it may be cut off")
    }
}

/// A file in the making, beside its destination. It is removed unless it is published.
pub(super) struct Draft {
    pub file: BufWriter<File>,
    pub destination: PathBuf,
    temporary: PathBuf,
}

impl Draft {
    pub fn create(destination: &Path) -> Result<Self> {
        static DRAFTS: AtomicU64 = AtomicU64::new(0);
        // A link keeps pointing at the file, and the file keeps its permissions.
        let destination = destination.canonicalize().unwrap_or_else(|_| destination.into());
        let old = destination.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::new(&destination, "it is not an ordinary file, so it is not replaced"));
        }
        let name = format!(".demitasse-{}-{}.partial", std::process::id(), DRAFTS.fetch_add(1, Relaxed));
        let temporary = destination.with_file_name(name);
        let file = match File::create_new(&temporary) {
            // A process that had the same number was killed while it saved.
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => return Self::create(&destination),
            file => file.map_err(Error::io(&destination))?,
        };
        let draft = Self { file: BufWriter::new(file), destination, temporary };
        if let Some(old) = old {
            draft.file.get_ref().set_permissions(old.permissions()).map_err(Error::io(&draft.destination))?;
        }
        Ok(draft)
    }

    pub fn publish(mut self) -> Result<()> {
        self.file
            .flush()
            .and_then(|()| self.file.get_ref().sync_data())
            .and_then(|()| fs::rename(&self.temporary, &self.destination))
            .map_err(Error::io(&self.destination))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // Once it is published, there is nothing by this name.
        _ = fs::remove_file(&self.temporary);
    }
}
