//! Replacing files so that a kill or a full disk never leaves half of one.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::error::Outcome;
use crate::{Error, Result, os};

const PREFIX: &str = ".demitasse-";
const SUFFIX: &str = ".partial";

/// A temporary file beside its destination. Publishing renames it, and dropping it unpublished removes it.
#[must_use]
pub struct Draft {
    pub(crate) file: BufWriter<File>,
    pub(crate) destination: PathBuf,
    temporary: TempPath,
}

impl Draft {
    pub(crate) fn create(destination: &Path) -> Result<Self> {
        // A link keeps pointing at the file, and the file keeps its permissions.
        let destination = destination.canonicalize().unwrap_or_else(|_| destination.into());
        let old = destination.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::new(&destination, "it is not an ordinary file, so it is not replaced"));
        }
        let mut builder = tempfile::Builder::new();
        os::use_default_permissions(&mut builder);
        let (file, temporary) = builder
            .prefix(PREFIX)
            .suffix(SUFFIX)
            .tempfile_in(folder_of(&destination))
            .map_err(Error::io(&destination))?
            .into_parts();
        if let Some(old) = old {
            file.set_permissions(old.permissions()).map_err(Error::io(&destination))?;
        }
        Ok(Self { file: BufWriter::new(file), destination, temporary })
    }

    /// A draft that holds these parts, one after the other.
    pub fn with_content(destination: &Path, parts: &[&[u8]]) -> Result<Self> {
        let mut draft = Self::create(destination)?;
        for part in parts {
            draft.file.write_all(part).map_err(Error::io(destination))?;
        }
        Ok(draft)
    }

    /// Replaces a file by what `encode` writes.
    pub(crate) fn write(path: &Path, encode: impl FnOnce(&mut BufWriter<File>) -> Outcome<()>) -> Result<()> {
        let mut draft = Self::create(path)?;
        encode(&mut draft.file).map_err(|problem| Error::new(path, problem))?;
        draft.publish()
    }

    /// Replaces the destination in one step. The new file is on the disk when this returns.
    pub fn publish(mut self) -> Result<()> {
        self.sync()?;
        self.rename()
    }

    /// Publishes this draft together with one that it depends on, such as a net with its weights.
    ///
    /// Both are whole on the disk before either destination changes. Two renames are not one step, so this draft's
    /// destination is removed first and appears last: a kill in between leaves a missing file, never a mixed pair.
    pub fn publish_with(mut self, mut dependency: Self) -> Result<()> {
        self.sync()?;
        dependency.sync()?;
        match fs::remove_file(&self.destination) {
            Ok(()) => sync_folder_of(&self.destination)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(Error::io(&self.destination)(error)),
        }
        dependency.rename()?;
        self.rename()
    }

    fn sync(&mut self) -> Result<()> {
        self.file.flush().map_err(Error::io(&self.destination))?;
        self.file.get_ref().sync_data().map_err(Error::io(&self.destination))
    }

    fn rename(self) -> Result<()> {
        self.temporary.persist(&self.destination).map_err(|failure| Error::io(&self.destination)(failure.error))?;
        sync_folder_of(&self.destination)
    }
}

/// Whether a file has the name of a draft.
pub(crate) fn is_draft(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(PREFIX) && name.ends_with(SUFFIX)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes the creation, renaming or removal of a file last through a power cut.
pub(crate) fn sync_folder_of(path: &Path) -> Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder_of(path)).and_then(|folder| folder.sync_all()) {
        // Some file systems cannot sync a folder, and a folder can be writable without being readable.
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => Ok(()),
        result => result.map_err(Error::io(path)),
    }
}
