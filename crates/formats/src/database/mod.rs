//! Databases of keys and values: minidb files and LMDB folders.

mod files;
mod lmdb;
mod lmdb_writer;
mod minidb;

use std::ops::Range;
use std::path::Path;

use self::files::Source;
use crate::draft::Draft;
use crate::{Error, ModelFile, Result};

pub(crate) const LMDB_FILE: &str = "data.mdb";

/// A record whose value has not been read yet.
pub struct Entry {
    /// Its key.
    pub key: Vec<u8>,
    value: Range<u64>,
}

enum Walk {
    Minidb { offset: u64 },
    Lmdb(lmdb::Tree),
}

/// Reads a database in order: that of writing for minidb, and that of the keys for LMDB.
pub struct Cursor {
    source: Source,
    walk: Walk,
}

impl Cursor {
    /// Opens a database of either kind.
    pub fn open(path: &Path) -> Result<Self> {
        if path.join("CURRENT").is_file() {
            return Err(unsupported(path, "LevelDB"));
        }
        let is_folder = path.is_dir();
        Self::start(&ModelFile::on_disk(if is_folder { path.join(LMDB_FILE) } else { path.into() }), is_folder)
    }

    /// Opens a minidb, or the `data.mdb` of an LMDB.
    pub fn of(file: &ModelFile) -> Result<Self> {
        Self::start(file, false)
    }

    fn start(file: &ModelFile, must_be_lmdb: bool) -> Result<Self> {
        let source = Source::open(file)?;
        let walk = match must_be_lmdb || lmdb::is_lmdb(&source.read(0..source.length.min(32))?) {
            true => Walk::Lmdb(lmdb::Tree::open(&source)?),
            false => Walk::Minidb { offset: 0 },
        };
        Ok(Self { source, walk })
    }

    /// The file that it reads.
    pub fn path(&self) -> &Path {
        &self.source.path
    }

    /// Whether the keys ascend.
    pub fn is_sorted(&self) -> bool {
        matches!(self.walk, Walk::Lmdb(_))
    }

    /// Goes back to before the first record.
    pub fn rewind(&mut self) {
        match &mut self.walk {
            Walk::Minidb { offset } => *offset = 0,
            Walk::Lmdb(tree) => tree.rewind(),
        }
    }

    /// The next record, or `None` at the end.
    pub fn advance(&mut self) -> Result<Option<Entry>> {
        match &mut self.walk {
            Walk::Minidb { offset } => minidb::advance(&self.source, offset),
            Walk::Lmdb(tree) => tree.advance(&self.source),
        }
    }

    /// Reads the value of one of its records.
    pub fn value(&self, entry: &Entry) -> Result<Vec<u8>> {
        self.source.read(entry.value.clone())
    }
}

enum Sink {
    Minidb(Draft),
    /// The file itself, so that readers see each record once it is flushed.
    GrowingMinidb(minidb::Appender),
    Lmdb(lmdb_writer::Builder),
}

/// Writes a database.
pub struct Writer(Sink);

impl Writer {
    /// Starts a `"minidb"` or an `"lmdb"`, which replaces what is at `path` only when it is finished.
    pub fn create(kind: &str, path: &Path) -> Result<Self> {
        Ok(Self(match kind.to_lowercase().as_str() {
            "minidb" => Sink::Minidb(Draft::create(path)?),
            "lmdb" => Sink::Lmdb(lmdb_writer::Builder::create(path)?),
            _ => return Err(unsupported(path, kind)),
        }))
    }

    /// Adds to a database, which is made if there is none, or emptied if `keeps_records` is false.
    ///
    /// A minidb grows in place. An LMDB is replaced when it is finished.
    pub fn edit(kind: &str, path: &Path, keeps_records: bool) -> Result<Self> {
        if kind.eq_ignore_ascii_case("minidb") {
            return Ok(Self(Sink::GrowingMinidb(minidb::Appender::open(path, keeps_records)?)));
        }
        let mut writer = Self::create(kind, path)?;
        if keeps_records && path.join(LMDB_FILE).exists() {
            let mut cursor = Cursor::open(path)?;
            while let Some(entry) = cursor.advance()? {
                writer.put(&entry.key, &cursor.value(&entry)?)?;
            }
        }
        Ok(writer)
    }

    /// Adds a record. In an LMDB it replaces one with the same key.
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        match &mut self.0 {
            Sink::Minidb(draft) => minidb::put(&mut draft.file, key, value).map_err(Error::io(&draft.destination)),
            Sink::GrowingMinidb(appender) => appender.put(key, value),
            Sink::Lmdb(builder) => builder.put(key, value),
        }
    }

    /// Shows readers the records so far, if the database grows in place.
    pub fn flush(&mut self) -> Result<()> {
        match &mut self.0 {
            Sink::GrowingMinidb(appender) => appender.flush(),
            _ => Ok(()),
        }
    }

    /// Completes the database.
    pub fn finish(self) -> Result<()> {
        match self.0 {
            Sink::Minidb(draft) => draft.publish(),
            Sink::GrowingMinidb(mut appender) => appender.flush(),
            Sink::Lmdb(builder) => builder.finish(),
        }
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
