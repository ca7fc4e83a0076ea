//! The LMDB library's handle on a database, kept within the library's rules.
//!
//! A process may open a database only once, so readers and writers share one [`Environment`]. A forked child must not
//! use its parent's, so it opens its own. And the map may be resized only while no transaction is open.

#![allow(unsafe_code, reason = "mapping a file is unsafe")]

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use heed::types::Bytes;
use heed::{CommitOrAbort, Env, EnvFlags, EnvOpenOptions, MdbError, RoTxn, RwTxn, WithoutTls};
use parking_lot::Mutex;

use super::{DATA_FILE, LOCK_FILE, pages};
use crate::draft::sync_folder_of;
use crate::{Error, Result};

/// The address space that is mapped beyond the end of the file. It costs no memory and no disk.
const HEADROOM: usize = 16 << 30;
/// The cursors that all processes together may have open.
const MAX_READERS: u32 = 4096;

/// The environments of this process, by the canonical path of their data file.
static OPEN: Mutex<BTreeMap<PathBuf, Weak<Environment>>> = Mutex::new(BTreeMap::new());

/// The unnamed database of an environment, which is the only one that Caffe2 uses.
pub(super) type Table = heed::Database<'static, Bytes, Bytes>;

/// The open read transactions, by the id of their [`Snapshot`].
type Transactions<'e> = BTreeMap<u64, RoTxn<'e, WithoutTls>>;

self_cell::self_cell!(
    struct Mapping {
        owner: Env<WithoutTls>,
        #[covariant]
        dependent: Transactions,
    }
);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
}

/// An open database.
pub(super) struct Environment {
    data_file: PathBuf,
    /// The inode of the data file, which tells whether another file has taken its name.
    inode: Option<u64>,
    /// The process that opened the database.
    process: u32,
    table: Table,
    /// `None` once a newer environment has taken this one's place.
    mapping: Mutex<Option<Mapping>>,
}

impl Environment {
    /// Returns this process's environment for a data file, and opens it if there is none.
    pub fn open(data_file: &Path, access: Access) -> Result<Arc<Self>> {
        let mut open = OPEN.lock();
        if access == Access::Write && create_if_missing(data_file).map_err(Error::io(data_file))? {
            sync_folder_of(data_file)?;
        }
        let data_file = canonical(data_file).map_err(Error::io(data_file))?;
        let metadata = data_file.metadata().map_err(Error::io(&data_file))?;
        if let Some(known) = open.get(&data_file).and_then(Weak::upgrade) {
            if !known.is_inherited() && known.inode == crate::os::inode(&metadata) {
                return Ok(known);
            }
            known.close();
        }
        // The library starts a new database in an empty file.
        if access == Access::Read || metadata.len() > 0 {
            pages::check_before_mapping(&data_file)?;
        }
        let env = map(&data_file).map_err(|error| explain(&data_file, error))?;
        let environment = Arc::new(Self {
            data_file: data_file.clone(),
            inode: crate::os::inode(&metadata),
            process: std::process::id(),
            table: open_table(&env).map_err(|error| explain(&data_file, error))?,
            mapping: Mutex::new(Some(Mapping::new(env, |_| Transactions::new()))),
        });
        open.retain(|_, environment| environment.strong_count() > 0);
        open.insert(data_file, Arc::downgrade(&environment));
        Ok(environment)
    }

    /// Commits what `change` does. It may be called again, if the map turns out to be too small.
    pub fn write(&self, change: impl Fn(Table, &mut RwTxn<'_>) -> heed::Result<()>) -> Result<()> {
        self.with_room(|env, _| {
            let mut transaction = env.write_txn()?;
            change(self.table, &mut transaction)?;
            transaction.commit()
        })
    }

    /// Runs `work` until it finds the map large enough. Another process may have grown the file past the map, too.
    fn with_room<T>(
        &self,
        work: impl for<'e> Fn(&'e Env<WithoutTls>, &mut Transactions<'e>) -> heed::Result<T>,
    ) -> Result<T> {
        self.with_mapping(|env, transactions| {
            loop {
                match work(env, transactions) {
                    Err(heed::Error::Mdb(MdbError::MapFull | MdbError::MapResized)) if transactions.is_empty() => {
                        // SAFETY: no transaction is open. Those that read are in `transactions`, and those that write
                        // end within `work`. The lock on the mapping keeps other threads out.
                        unsafe { env.resize(2 * env.info().map_size)? };
                    }
                    result => return result,
                }
            }
        })
    }

    fn with_mapping<T>(
        &self,
        work: impl for<'e> FnOnce(&'e Env<WithoutTls>, &mut Transactions<'e>) -> heed::Result<T>,
    ) -> Result<T> {
        let mut mapping = self.mapping.lock();
        let Some(mapping) = mapping.as_mut() else {
            return Err(Error::new(&self.data_file, "it was deleted or replaced while it was open"));
        };
        mapping
            .with_dependent_mut(|env, transactions| work(env, transactions))
            .map_err(|error| explain(&self.data_file, error))
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    fn close(&self) {
        if let Some(mut mapping) = self.mapping.lock().take()
            && self.is_inherited()
        {
            // Ending the parent's transactions would free their slots in the lock file while the parent still reads.
            mapping.with_dependent_mut(|_, transactions| std::mem::forget(std::mem::take(transactions)));
        }
    }
}

impl Drop for Environment {
    fn drop(&mut self) {
        self.close();
    }
}

/// A read transaction. The environment holds the transaction itself, so that a forked child can close both.
pub(super) struct Snapshot {
    environment: Arc<Environment>,
    id: u64,
}

impl Snapshot {
    pub fn take(environment: Arc<Environment>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        environment.with_room(|env, transactions| {
            transactions.insert(id, env.read_txn()?);
            Ok(())
        })?;
        Ok(Self { environment, id })
    }

    /// Looks at the records. A forked child first takes a snapshot of its own.
    pub fn read<T>(&mut self, look: impl FnOnce(Table, &RoTxn<'_>) -> heed::Result<T>) -> Result<T> {
        if self.environment.is_inherited() {
            *self = Self::take(Environment::open(&self.environment.data_file, Access::Read)?)?;
        }
        self.environment.with_mapping(|_, transactions| look(self.environment.table, &transactions[&self.id]))
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if !self.environment.is_inherited() {
            _ = self.environment.with_mapping(|_, transactions| {
                transactions.remove(&self.id);
                Ok(())
            });
        }
    }
}

fn open_table(env: &Env<WithoutTls>) -> heed::Result<Table> {
    let opened = env.open_databases_and_commit(env.read_txn()?, |opener, transaction| {
        let table = opener.open_database::<Bytes, Bytes>(transaction, None)?;
        heed::Result::Ok(table.map_or(CommitOrAbort::Abort(()), CommitOrAbort::Commit))
    })?;
    match opened {
        CommitOrAbort::Commit(table) => Ok(table),
        CommitOrAbort::Abort(()) => Err(MdbError::NotFound.into()),
    }
}

/// Resolves links in the folder's path. The data file may be a link too, but its lock file lies beside the link.
fn canonical(data_file: &Path) -> std::io::Result<PathBuf> {
    let data_file = std::path::absolute(data_file)?;
    match (data_file.parent(), data_file.file_name()) {
        (Some(folder), Some(name)) => Ok(folder.canonicalize()?.join(name)),
        _ => Ok(data_file),
    }
}

/// Returns whether the file is new. heed would make one that only its owner can read.
fn create_if_missing(path: &Path) -> std::io::Result<bool> {
    match File::create_new(path) {
        Ok(_) => Ok(true),
        Err(_) if path.exists() => Ok(false),
        Err(error) => Err(error),
    }
}

fn map(data_file: &Path) -> heed::Result<Env<WithoutTls>> {
    let (path, flags) = match data_file.parent() {
        Some(folder) if data_file.ends_with(DATA_FILE) => {
            // If the lock file cannot be made, the library says why.
            _ = create_if_missing(&folder.join(LOCK_FILE));
            (folder, EnvFlags::empty())
        }
        _ => (data_file, EnvFlags::NO_SUB_DIR),
    };
    // Another thread may have dropped the last reference, and still be closing the database.
    if let Some(closing) = heed::env_closing_event(path) {
        closing.wait_timeout(Duration::from_secs(10));
    }
    let size = (data_file.metadata()?.len() as usize).next_multiple_of(1 << 20) + HEADROOM;
    let mut options = EnvOpenOptions::new().read_txn_without_tls();
    options.map_size(size).max_readers(MAX_READERS);
    // SAFETY: no flag turns LMDB's locks off, and they keep writers away from the pages that are read. As with every
    // program that uses LMDB, the user must not change the file by other means.
    let env = unsafe { options.flags(flags).open(path) }?;
    env.clear_stale_readers()?;
    Ok(env)
}

fn explain(data_file: &Path, error: heed::Error) -> Error {
    match error {
        // The library reports a write that was cut short as this error.
        heed::Error::Io(error) if cfg!(unix) && error.raw_os_error() == Some(libc::EIO) => {
            Error::io(data_file)(error).help("the disk may be full")
        }
        heed::Error::Io(error) => Error::io(data_file)(error),
        heed::Error::Mdb(MdbError::MapFull | MdbError::MapResized) => {
            Error::new(data_file, format!("it has grown by over {} GiB under an open cursor", HEADROOM >> 30))
                .help("drop the cursors and readers that this process has on it")
        }
        heed::Error::Mdb(MdbError::VersionMismatch) => {
            Error::new(data_file, "a program whose LMDB has another format of locks has it open")
                .help("close that program")
        }
        other => Error::new(data_file, other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_map_grows_once_no_cursor_is_open() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let environment = Environment::open(&folder.path().join(DATA_FILE), Access::Write)?;
        // SAFETY: no transaction is open yet.
        environment.with_mapping(|env, _| unsafe { env.resize(1 << 20) })?;
        let value = vec![7; 5 << 20];
        let put = || environment.write(|table, transaction| table.put(transaction, b"key", &value));

        let snapshot = Snapshot::take(environment.clone())?;
        assert!(put().unwrap_err().problem.contains("under an open cursor"));
        drop(snapshot);
        put()?;
        let mut snapshot = Snapshot::take(environment.clone())?;
        assert!(snapshot.read(|table, transaction| Ok(table.get(transaction, b"key")? == Some(&value)))?);
        Ok(())
    }
}
