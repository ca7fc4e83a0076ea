//! Databases of keys and values: minidb files, and LMDB and LevelDB folders.

mod bounded_file;
mod cursor;
mod leveldb;
mod lmdb;
mod minidb;
mod writer;

use std::path::{Path, PathBuf};

pub use cursor::Cursor;
pub(crate) use leveldb::is_leveldb;
pub(crate) use lmdb::LOCK_FILE as LMDB_LOCK_FILE;
pub use writer::{Editor, Writer};

use crate::draft::sync_folder_of;
use crate::{Error, Result};

/// A key and its value.
type Record = (Vec<u8>, Vec<u8>);

#[derive(Clone, Copy)]
enum Kind {
    Minidb,
    Lmdb,
    Leveldb,
}

impl Kind {
    /// Reads a `db_type`. `path` is for the error.
    fn parse(name: &str, path: &Path) -> Result<Self> {
        match name.to_lowercase().as_str() {
            "minidb" => Ok(Self::Minidb),
            "lmdb" => Ok(Self::Lmdb),
            "leveldb" => Ok(Self::Leveldb),
            _ => Err(Error::new(
                path,
                format!(r#"the database's type is {name:?}, but "minidb", "lmdb" or "leveldb" is wanted"#),
            )),
        }
    }

    /// Refuses a record that this kind of database cannot hold. `path` is for the error.
    fn check_record(self, key: &[u8], value: &[u8], path: &Path) -> Result<()> {
        let (name, max_key, max_value) = match self {
            Self::Minidb => ("minidb", minidb::MAX_LENGTH, minidb::MAX_LENGTH),
            Self::Lmdb => ("LMDB", lmdb::MAX_KEY, lmdb::MAX_VALUE),
            Self::Leveldb => ("LevelDB", leveldb::MAX_LENGTH, leveldb::MAX_LENGTH),
        };
        if (1..=max_key).contains(&key.len()) && value.len() <= max_value {
            return Ok(());
        }
        let found = format!("a record has a key of {} bytes and a value of {}", key.len(), value.len());
        let wanted = format!("{name} takes keys of 1 to {max_key} bytes and values of up to {max_value}");
        Err(Error::new(path, format!("{found}, but {wanted}")))
    }
}

/// Whether these are the first bytes of a database's file.
pub(crate) fn is_database(head: &[u8]) -> bool {
    lmdb::is_lmdb(head) || minidb::is_minidb(head)
}

/// Makes a database's folder if there is none, and returns its absolute path.
fn make_folder(folder: &Path) -> Result<PathBuf> {
    match std::fs::create_dir(folder) {
        Ok(()) => sync_folder_of(folder)?,
        Err(_) if folder.is_dir() => {}
        Err(error) => return Err(Error::io(folder)(error)),
    }
    folder.canonicalize().map_err(Error::io(folder))
}
