//! Reading the records of a database in order.

use std::path::{Path, PathBuf};

use super::bounded_file::BoundedFile;
use super::{leveldb, lmdb, minidb};
use crate::{ModelFile, Result};

/// One way to read a database. The methods are those of [`Cursor`].
pub(super) trait Reader: Send + Sync {
    fn rewind(&mut self);
    fn advance(&mut self) -> Result<Option<Vec<u8>>>;
    fn value(&mut self) -> Result<Vec<u8>>;
}

/// Reads a database in order: that of writing for minidb, and that of the keys for LMDB and LevelDB.
///
/// A cursor sees the records that were committed when it was opened.
pub struct Cursor {
    path: PathBuf,
    is_sorted: bool,
    reader: Box<dyn Reader>,
}

impl Cursor {
    /// Opens a database of the user's own. An LMDB is read by the LMDB library, which takes locks and trusts the file.
    pub fn open(path: &Path) -> Result<Self> {
        if leveldb::is_leveldb(path) {
            let reader = Box::new(leveldb::SnapshotReader::open(path)?);
            return Ok(Self { path: path.into(), is_sorted: true, reader });
        }
        let is_folder = path.is_dir();
        let path = if is_folder { path.join(lmdb::DATA_FILE) } else { path.into() };
        let file = BoundedFile::open(&ModelFile::on_disk(&path))?;
        if !is_folder && !is_lmdb(&file)? {
            return Ok(Self::minidb(file));
        }
        let reader: Box<dyn Reader> = match lmdb::SnapshotReader::open(&path) {
            Ok(reader) => Box::new(reader),
            // No lock can be taken in a read-only folder, or beside a program with another format of locks. The
            // checking reader needs none, and reports whatever else is wrong.
            Err(_) => Box::new(lmdb::PageReader::open(file)?),
        };
        Ok(Self { path, is_sorted: true, reader })
    }

    /// Opens a minidb, or the `data.mdb` of an LMDB, that may be damaged or hostile. Every offset in it is checked.
    pub fn untrusted(file: &ModelFile) -> Result<Self> {
        let file = BoundedFile::open(file)?;
        if is_lmdb(&file)? {
            Ok(Self { path: file.path.clone(), is_sorted: true, reader: Box::new(lmdb::PageReader::open(file)?) })
        } else {
            Ok(Self::minidb(file))
        }
    }

    fn minidb(file: BoundedFile) -> Self {
        Self { path: file.path.clone(), is_sorted: false, reader: Box::new(minidb::RecordReader::new(file)) }
    }

    /// The file that the cursor reads.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the keys ascend.
    pub fn is_sorted(&self) -> bool {
        self.is_sorted
    }

    /// Goes back to before the first record.
    pub fn rewind(&mut self) {
        self.reader.rewind();
    }

    /// Moves to the next record and returns its key, or `None` at the end.
    pub fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        self.reader.advance()
    }

    /// Reads the value of the record whose key [`Self::advance`] returned last.
    pub fn value(&mut self) -> Result<Vec<u8>> {
        self.reader.value()
    }
}

fn is_lmdb(file: &BoundedFile) -> Result<bool> {
    Ok(lmdb::is_lmdb(&file.read(0..file.length.min(32))?))
}
