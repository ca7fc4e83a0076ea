//! LMDB databases.
//!
//! The LMDB library writes them, and reads the user's own. It maps a file and trusts it, so a damaged one can crash the
//! process. A model's file may come from a stranger, and is therefore read by [`PageReader`], which checks every page.

mod environment;
mod pages;

use std::path::{Path, PathBuf};

use demitasse_tensor::collect_vec;
pub(super) use pages::{PageReader, is_lmdb};

use self::environment::{Access, Environment, Snapshot};
use super::Record;
use super::cursor::Reader;
use crate::Result;

pub(super) const DATA_FILE: &str = "data.mdb";
pub(crate) const LOCK_FILE: &str = "lock.mdb";

pub(super) const MAX_KEY: usize = 511;
pub(super) const MAX_VALUE: usize = u32::MAX as usize;

/// Reads the records as they were when it was opened, whatever is committed later.
pub(super) struct SnapshotReader {
    snapshot: Snapshot,
    /// The current record's key, or `None` before the first.
    key: Option<Vec<u8>>,
}

impl SnapshotReader {
    pub fn open(data_file: &Path) -> Result<Self> {
        let environment = Environment::open(data_file, Access::Read)?;
        Ok(Self { snapshot: Snapshot::take(environment)?, key: None })
    }
}

impl Reader for SnapshotReader {
    fn rewind(&mut self) {
        self.key = None;
    }

    fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        let next = self.snapshot.read(|table, transaction| {
            let record = match &self.key {
                Some(key) => table.get_greater_than(transaction, key)?,
                None => table.first(transaction)?,
            };
            Ok(record.map(|(key, _)| key.to_vec()))
        })?;
        if next.is_some() {
            self.key.clone_from(&next);
        }
        Ok(next)
    }

    fn value(&mut self) -> Result<Vec<u8>> {
        let key = self.key.as_deref().unwrap_or_default();
        self.snapshot.read(|table, transaction| {
            let value = table.get(transaction, key)?.ok_or(heed::MdbError::NotFound)?;
            collect_vec(value.iter().copied()).map_err(|error| heed::Error::Decoding(error.into()))
        })
    }
}

/// Commits records to a folder, each time in one transaction.
///
/// The database is open only during a commit. In between, the process may fork, the folder may be deleted, and programs
/// with another format of locks may use it.
pub(super) struct Committer {
    data_file: PathBuf,
}

impl Committer {
    /// Makes the folder if there is none.
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self { data_file: super::make_folder(folder)?.join(DATA_FILE) })
    }

    /// Adds records to the old ones.
    pub fn add(&self, records: &[Record]) -> Result<()> {
        self.commit(records, true)
    }

    /// Puts records in the place of all old ones.
    pub fn replace(&self, records: &[Record]) -> Result<()> {
        self.commit(records, false)
    }

    fn commit(&self, records: &[Record], keeps_old: bool) -> Result<()> {
        Environment::open(&self.data_file, Access::Write)?.write(|table, transaction| {
            if !keeps_old {
                table.clear(transaction)?;
            }
            records.iter().try_for_each(|(key, value)| table.put(transaction, key, value))
        })
    }
}
