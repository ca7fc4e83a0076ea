//! Reading a file within its bounds.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use demitasse_tensor::filled_vec;

use crate::listing::open_ordinary;
use crate::{Bytes, Error, ModelFile, Result, os};

enum Medium {
    Disk(File),
    Memory(Bytes),
}

/// A file that is read by position, so that forked processes do not move each other's offset.
pub(super) struct BoundedFile {
    pub path: PathBuf,
    pub length: u64,
    medium: Medium,
}

impl BoundedFile {
    pub fn open(ModelFile { path, unpacked }: &ModelFile) -> Result<Self> {
        match unpacked {
            Some(bytes) => {
                Ok(Self { path: path.clone(), length: bytes.len() as u64, medium: Medium::Memory(bytes.clone()) })
            }
            None => Self::on_disk(path, open_ordinary(path)?),
        }
    }

    pub fn on_disk(path: &Path, file: File) -> Result<Self> {
        let length = file.metadata().map_err(Error::io(path))?.len();
        Ok(Self { path: path.into(), length, medium: Medium::Disk(file) })
    }

    /// The range of `size` bytes from `start`, if the file has them.
    pub fn span(&self, start: u64, size: u64) -> Result<Range<u64>> {
        match start.checked_add(size).filter(|&end| end <= self.length) {
            Some(end) => Ok(start..end),
            None => Err(self.damaged(format!("it declares {size} bytes at {start}, but ends at {}", self.length))),
        }
    }

    /// Reads a range that [`Self::span`] has returned.
    pub fn read(&self, span: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes =
            filled_vec((span.end - span.start) as usize, 0).map_err(|error| Error::new(&self.path, error))?;
        match &self.medium {
            Medium::Disk(file) => os::read_exact_at(file, &mut bytes, span.start).map_err(Error::io(&self.path))?,
            Medium::Memory(all) => bytes.copy_from_slice(&all[span.start as usize..span.end as usize]),
        }
        Ok(bytes)
    }

    pub fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::new(&self.path, format!("it is not a whole database: {problem}"))
            .help("if it was copied or downloaded, it may be cut off")
    }
}
