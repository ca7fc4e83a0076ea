//! Databases of keys and values: minidb files and LMDB folders.

mod bounded_file;
mod cursor;
mod lmdb;
mod minidb;
mod writer;

use std::path::Path;

pub use cursor::Cursor;
pub(crate) use lmdb::LOCK_FILE as LMDB_LOCK_FILE;
pub use writer::{Editor, Writer};

use crate::{Error, Result};

/// A key and its value.
type Record = (Vec<u8>, Vec<u8>);

#[derive(Clone, Copy)]
enum Kind {
    Minidb,
    Lmdb,
}

impl Kind {
    /// Reads a `db_type`. `path` is for the error.
    fn parse(name: &str, path: &Path) -> Result<Self> {
        match name.to_lowercase().as_str() {
            "minidb" => Ok(Self::Minidb),
            "lmdb" => Ok(Self::Lmdb),
            _ => Err(unsupported(path, name)),
        }
    }

    /// Refuses a record that this kind of database cannot hold. `path` is for the error.
    fn check_record(self, key: &[u8], value: &[u8], path: &Path) -> Result<()> {
        let (name, max_key, max_value) = match self {
            Self::Minidb => ("minidb", minidb::MAX_LENGTH, minidb::MAX_LENGTH),
            Self::Lmdb => ("LMDB", lmdb::MAX_KEY, lmdb::MAX_VALUE),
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

fn unsupported(path: &Path, kind: &str) -> Error {
    Error::new(path, format!("the database's type is {kind:?}, but only \"minidb\" and \"lmdb\" are supported")).help(
        "to convert a LevelDB, read its records with the plyvel package and put them into \
         workspace.C.create_db(\"lmdb\", path, workspace.C.Mode.new)",
    )
}
