//! Replacing a file in a single step, so that a crash or a full disk leaves the old one whole.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::npy::Outcome;
use crate::{Error, Result};

/// Makes a file of what `fill` writes.
pub fn write_atomically(path: &Path, fill: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let mut draft = Draft::create(path)?;
    fill(&mut draft.file).map_err(Error::io(path))?;
    draft.publish()
}

/// A file in the making, beside its destination. It is removed unless it is published.
pub(crate) struct Draft {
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

    /// [`write_atomically`], for an encoder that seeks or has errors of its own.
    pub fn write(path: &Path, encode: impl FnOnce(&mut BufWriter<File>) -> Outcome<()>) -> Result<()> {
        let mut draft = Self::create(path)?;
        encode(&mut draft.file).map_err(|problem| Error::new(path, problem))?;
        draft.publish()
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
