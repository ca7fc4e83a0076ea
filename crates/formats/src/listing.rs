//! The files that may make up a model, wherever they lie.

use std::fs::File;
use std::io::{BufReader, Cursor};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::archive::{Unpacked, unpack};
use crate::{Content, Error, Result, database, draft};

/// A file's whole content, which is cheap to clone.
#[derive(Clone)]
pub struct Bytes(Arc<Vec<u8>>);

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// A file on disk, or one from an archive, which is held in memory.
#[derive(Clone)]
pub struct ModelFile {
    /// For an entry, the archive's path and then its own.
    pub path: PathBuf,
    pub(crate) unpacked: Option<Bytes>,
}

impl ModelFile {
    /// A file that is read when it is needed.
    pub fn on_disk(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), unpacked: None }
    }

    /// A file that is held in memory. Errors call it by `path`.
    pub fn unpacked(path: PathBuf, bytes: Vec<u8>) -> Self {
        Self { path, unpacked: Some(bytes.into()) }
    }

    /// The format of the file, as its first bytes tell it.
    pub fn content(&self) -> Result<Content> {
        self.unpacked.as_ref().map_or_else(|| Content::of_file(&self.path), |bytes| Ok(Content::of(bytes)))
    }

    pub(crate) fn bytes(&self) -> Result<Bytes> {
        let read = || std::fs::read(&self.path).map(Bytes::from).map_err(Error::io(&self.path));
        self.unpacked.clone().map_or_else(read, Ok)
    }

    fn size(&self) -> u64 {
        let on_disk = || self.path.metadata().map_or(0, |metadata| metadata.len());
        self.unpacked.as_ref().map_or_else(on_disk, |bytes| bytes.len() as u64)
    }
}

/// Opens a file, but no pipe or device: those can wait, or go on, for ever.
pub(crate) fn open_ordinary(path: &Path) -> Result<File> {
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::new(path, "it is not an ordinary file"));
    }
    File::open(path).map_err(Error::io(path))
}

pub(crate) struct Candidate {
    pub file: ModelFile,
    /// Whether the user named the file itself, and not its folder or archive.
    pub is_named: bool,
}

/// The files that some paths lead to, smallest first.
pub struct Listing {
    /// The path that an error names if it is about the model as a whole.
    pub(crate) first_path: PathBuf,
    pub(crate) candidates: Vec<Candidate>,
}

impl Listing {
    /// Lists files, the files directly in folders, and all files in archives.
    pub fn new(paths: &[impl AsRef<Path>]) -> Result<Self> {
        Self::of_files(paths.iter().map(|path| ModelFile::on_disk(path.as_ref())).collect(), Vec::new())
    }

    /// [`Self::new`] for files that may be in memory. The `nearby` ones count as lying in the same folder.
    pub fn of_files(named: Vec<ModelFile>, nearby: Vec<ModelFile>) -> Result<Self> {
        let first = named.first().ok_or_else(|| Error::new(Path::new("the model"), "no file or folder is given"))?;
        let first_path = first.path.clone();
        let mut candidates: Vec<_> = nearby.into_iter().map(|file| Candidate { file, is_named: false }).collect();
        for file in named {
            match expand(file)? {
                Unpacked::File(file) => candidates.push(Candidate { file, is_named: true }),
                Unpacked::Folder(files) => {
                    let files = files.into_iter().filter(|file| !is_scratch(&file.path));
                    candidates.extend(files.map(|file| Candidate { file, is_named: false }));
                }
            }
        }
        candidates.sort_by_cached_key(|each| (each.file.size(), each.file.path.clone(), !each.is_named));
        candidates.dedup_by(|a, b| a.file.path == b.file.path);
        Ok(Self { first_path, candidates })
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &ModelFile> {
        self.candidates.iter().map(|candidate| &candidate.file)
    }
}

/// Whether a file is a draft that a killed writer has left behind, or an LMDB's lock file.
///
/// A lock file must not even be looked at: closing it would release the locks that this process holds on it.
fn is_scratch(path: &Path) -> bool {
    draft::is_draft(path) || path.ends_with(database::LMDB_LOCK_FILE)
}

fn expand(file: ModelFile) -> Result<Unpacked> {
    let path = &file.path;
    if file.unpacked.is_none() && path.is_dir() {
        let entries = path.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let paths = entries.map_err(Error::io(path))?.into_iter().map(|entry| entry.path());
        return Ok(Unpacked::Folder(paths.filter(|path| path.is_file()).map(ModelFile::on_disk).collect()));
    }
    let content = file.content()?;
    if !matches!(content, Content::Zip | Content::Tar | Content::Gzip) {
        return Ok(Unpacked::File(file));
    }
    match &file.unpacked {
        Some(bytes) => unpack(path, Cursor::new(&**bytes), file.size(), content),
        None => unpack(path, BufReader::new(open_ordinary(path)?), file.size(), content),
    }
}
