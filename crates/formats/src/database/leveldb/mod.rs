//! LevelDB databases, through the `rusty-leveldb` library.

mod disk;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use parking_lot::Mutex;
use rusty_leveldb::{DB, DBIterator, LdbIterator, Options, WriteBatch};
use tempfile::TempDir;

use self::disk::{Damage, Disk};
use super::Record;
use super::cursor::Reader;
use crate::draft::sync_folder_of;
use crate::{Error, Result};

/// The file that names the current manifest.
const CURRENT_FILE: &str = "CURRENT";

pub(super) const MAX_LENGTH: usize = u32::MAX as usize;

pub(crate) fn is_leveldb(folder: &Path) -> bool {
    folder.join(CURRENT_FILE).is_file()
}

/// The library's view of a database, with a cursor.
struct Database {
    /// It shares counted references with `tables`, and nothing outside this struct does.
    cursor: Option<DBIterator>,
    tables: DB,
    damage: Damage,
    /// The folder that errors name.
    name: PathBuf,
}

// SAFETY: every clone of the library's `Rc`s lies within the struct, so they all move to another thread together.
#[allow(unsafe_code)]
unsafe impl Send for Database {}

fn error(name: &Path, damage: &Damage, status: &rusty_leveldb::Status) -> Error {
    Error::new(name, damage.get().cloned().unwrap_or_else(|| format!("it is no usable LevelDB: {}", status.err)))
}

impl Database {
    fn open(folder: &Path, name: &Path) -> Result<Self> {
        let damage = Damage::default();
        let options = Options {
            env: Rc::new(Box::new(Disk::new(damage.clone()))),
            create_if_missing: !is_leveldb(folder),
            // A log that a kill has cut short would hide whatever is added to it.
            reuse_logs: false,
            reuse_manifest: false,
            ..Options::default()
        };
        let tables = DB::open(folder, options).map_err(|status| error(name, &damage, &status))?;
        Ok(Self { cursor: None, tables, damage, name: name.into() })
    }

    fn check(&self) -> Result<()> {
        self.damage.get().map_or(Ok(()), |damage| Err(Error::new(&self.name, damage)))
    }

    fn next_record(&mut self) -> Result<Option<Record>> {
        if self.cursor.is_none() {
            self.cursor = Some(self.tables.new_iter().map_err(|status| error(&self.name, &self.damage, &status))?);
        }
        let record = self.cursor.as_mut().and_then(LdbIterator::next);
        self.check()?;
        Ok(record)
    }
}

/// Reads the records as they were when it was opened.
///
/// Opening a LevelDB writes to it and locks out everyone else. So the reader opens a temporary folder, with links to the
/// tables and copies of the other files.
pub(super) struct SnapshotReader {
    database: Mutex<Database>,
    value: Vec<u8>,
    is_at_end: bool,
    _mirror: Mirror,
}

/// A temporary folder that only the process which made it removes.
struct Mirror {
    folder: TempDir,
    process: u32,
}

impl Mirror {
    fn of(original: &Path) -> io::Result<Self> {
        let turn = crate::os::open_folder(original)?;
        turn.lock_shared()?;
        let folder = tempfile::Builder::new().prefix("demitasse-leveldb-").tempdir()?;
        for entry in original.canonicalize()?.read_dir()? {
            let file = entry?.path();
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            let mirrored = folder.path().join(&*name);
            if name.ends_with(".ldb") || name.ends_with(".sst") {
                // A hard link outlasts a compaction of the original, but cannot leave its file system.
                let link = mirrored.with_extension("ldb");
                fs::hard_link(&file, &link).or_else(|_| crate::os::symlink(&file, &link))?;
            } else if name == CURRENT_FILE || name.starts_with("MANIFEST-") || name.ends_with(".log") {
                io::copy(&mut File::open(&file)?, &mut File::create(mirrored)?)?;
            }
        }
        turn.unlock()?;
        Ok(Self { folder, process: std::process::id() })
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.folder.disable_cleanup(self.process != std::process::id());
    }
}

impl SnapshotReader {
    pub fn open(folder: &Path) -> Result<Self> {
        let mirror = Mirror::of(folder).map_err(Error::io(folder))?;
        let database = Database::open(mirror.folder.path(), folder)?.into();
        Ok(Self { database, value: Vec::new(), is_at_end: false, _mirror: mirror })
    }
}

impl Reader for SnapshotReader {
    fn rewind(&mut self) {
        self.database.get_mut().cursor = None;
        self.is_at_end = false;
    }

    fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        // The library's cursor would start over.
        if self.is_at_end {
            return Ok(None);
        }
        let (key, value) = self.database.get_mut().next_record()?.unzip();
        self.is_at_end = key.is_none();
        self.value = value.unwrap_or_default();
        Ok(key)
    }

    fn value(&mut self) -> Result<Vec<u8>> {
        Ok(self.value.clone())
    }
}

/// Commits records to a folder, each time as one batch. The database is open only during a commit.
pub(super) struct Committer {
    folder: PathBuf,
}

impl Committer {
    /// Makes the folder if there is none.
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self { folder: super::make_folder(folder)? })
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
        let folder = &self.folder;
        let turn = crate::os::open_folder(folder).map_err(Error::io(folder))?;
        turn.lock().map_err(Error::io(folder))?;
        let result = self.write(records, keeps_old);
        // Closing the file would not release the lock while a forked child has it open too.
        turn.unlock().map_err(Error::io(folder))?;
        result?;
        sync_folder_of(&folder.join(CURRENT_FILE))
    }

    fn write(&self, records: &[Record], keeps_old: bool) -> Result<()> {
        let mut database = Database::open(&self.folder, &self.folder)?;
        let mut batch = WriteBatch::default();
        while !keeps_old && let Some((key, _)) = database.next_record()? {
            batch.delete(&key);
        }
        records.iter().for_each(|(key, value)| batch.put(key, value));
        if batch.count() > 0 {
            database.tables.write(batch, true).map_err(|status| error(&self.folder, &database.damage, &status))?;
        }
        database.check()
    }
}
