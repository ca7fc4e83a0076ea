//! Reading a file within its bounds.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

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
