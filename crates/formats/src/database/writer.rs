//! Writing a database: all at once, or commit by commit.

use std::path::{Path, PathBuf};

use super::{Kind, Record, leveldb, lmdb, minidb};
use crate::{Draft, Error, Result};

/// minidb has no transactions, so programs fill a large one without committing. An editor commits for them when this
/// many bytes are waiting.
const MAX_PENDING_MINIDB_BYTES: usize = 64 << 20;

/// Writes a whole database, which replaces the old one in a single step when it is finished.
pub struct Writer {
    path: PathBuf,
    kind: Kind,
    pending: Pending,
}

enum Pending {
    Minidb(Draft),
    /// The records for an LMDB or a LevelDB.
    Sorted(Vec<Record>),
}

impl Writer {
    /// Starts a `"minidb"`, an `"lmdb"` or a `"leveldb"`.
    pub fn create(kind: &str, path: &Path) -> Result<Self> {
        let kind = Kind::parse(kind, path)?;
        let pending = match kind {
            Kind::Minidb => Pending::Minidb(Draft::create(path)?),
            Kind::Lmdb | Kind::Leveldb => Pending::Sorted(Vec::new()),
        };
        Ok(Self { path: path.into(), kind, pending })
    }

    /// Adds a record. Except in a minidb, it replaces one with the same key.
    pub fn put(&mut self, key: &[u8], value: Vec<u8>) -> Result<()> {
        self.kind.check_record(key, &value, &self.path)?;
        match &mut self.pending {
            Pending::Minidb(draft) => {
                minidb::write_record(&mut draft.file, key, &value).map_err(Error::io(&self.path))?
            }
            Pending::Sorted(records) => records.push((key.into(), value)),
        }
        Ok(())
    }

    /// Replaces the old database.
    pub fn finish(self) -> Result<()> {
        match (self.pending, self.kind) {
            (Pending::Minidb(draft), _) => draft.publish(),
            (Pending::Sorted(records), Kind::Leveldb) => leveldb::Committer::open(&self.path)?.replace(&records),
            (Pending::Sorted(records), _) => lmdb::Committer::open(&self.path)?.replace(&records),
        }
    }
}

/// Adds records to a database in place. Any number of editors, in any processes, may work on one database.
pub struct Editor {
    path: PathBuf,
    kind: Kind,
    committer: Committer,
    pending: Vec<Record>,
    pending_bytes: usize,
    /// The process that put the pending records.
    process: u32,
}

enum Committer {
    Minidb(minidb::Committer),
    Lmdb(lmdb::Committer),
    Leveldb(leveldb::Committer),
}

impl Committer {
    fn add(&mut self, records: &[Record]) -> Result<()> {
        match self {
            Self::Minidb(committer) => committer.add(records),
            Self::Lmdb(committer) => committer.add(records),
            Self::Leveldb(committer) => committer.add(records),
        }
    }
}

impl Editor {
    /// Opens a `"minidb"`, an `"lmdb"` or a `"leveldb"`, which is made if there is none, and emptied unless `keeps_records`.
    pub fn open(kind: &str, path: &Path, keeps_records: bool) -> Result<Self> {
        if !keeps_records {
            Writer::create(kind, path)?.finish()?;
        }
        let kind = Kind::parse(kind, path)?;
        let mut committer = match kind {
            Kind::Minidb => Committer::Minidb(minidb::Committer::open(path)?),
            Kind::Lmdb => Committer::Lmdb(lmdb::Committer::open(path)?),
            Kind::Leveldb => Committer::Leveldb(leveldb::Committer::open(path)?),
        };
        // An empty commit makes the files, or finds what is wrong with them.
        committer.add(&[])?;
        let process = std::process::id();
        Ok(Self { path: path.into(), kind, committer, pending: Vec::new(), pending_bytes: 0, process })
    }

    /// Adds a record to the next commit. Except in a minidb, it replaces one with the same key.
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.kind.check_record(key, value, &self.path)?;
        self.forget_parents_records();
        if matches!(self.kind, Kind::Minidb) && self.pending_bytes > MAX_PENDING_MINIDB_BYTES {
            self.commit()?;
        }
        self.pending.push((key.into(), value.into()));
        self.pending_bytes += size_of::<Record>() + key.len() + value.len();
        Ok(())
    }

    /// Stores all pending records or none. They are on the disk when this returns, and stay pending if it fails.
    pub fn commit(&mut self) -> Result<()> {
        self.forget_parents_records();
        if self.pending.is_empty() {
            return Ok(());
        }
        self.committer.add(&self.pending)?;
        self.clear_pending();
        Ok(())
    }

    /// A forked child inherits the pending records, but they are the parent's to commit.
    fn forget_parents_records(&mut self) {
        if self.process != std::process::id() {
            self.process = std::process::id();
            self.clear_pending();
        }
    }

    fn clear_pending(&mut self) {
        self.pending.clear();
        self.pending_bytes = 0;
    }
}
