//! Records of databases, under `workspace.C.create_db`.

use std::path::PathBuf;

use demitasse_formats::database::{Cursor, Entry, Writer};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

fn raise(error: demitasse_formats::Error) -> PyErr {
    let help = error.help.as_ref().map(|help| format!("\nhelp: {help}")).unwrap_or_default();
    PyRuntimeError::new_err(format!("{error}{help}"))
}

/// A place in a database, at first on its first record.
#[pyclass(module = "demitasse._native")]
pub struct DatabaseCursor {
    cursor: Cursor,
    entry: Option<Entry>,
}

impl DatabaseCursor {
    fn entry(&self) -> PyResult<&Entry> {
        self.entry.as_ref().ok_or_else(|| PyRuntimeError::new_err("the cursor is past the last record"))
    }
}

#[pymethods]
impl DatabaseCursor {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        let mut cursor = Cursor::open(&path).map_err(raise)?;
        Ok(Self { entry: cursor.advance().map_err(raise)?, cursor })
    }

    fn valid(&self) -> bool {
        self.entry.is_some()
    }

    fn key(&self) -> PyResult<&[u8]> {
        Ok(&self.entry()?.key)
    }

    fn value(&self) -> PyResult<Vec<u8>> {
        self.cursor.value(self.entry()?).map_err(raise)
    }

    fn next(&mut self) -> PyResult<()> {
        self.entry = self.cursor.advance().map_err(raise)?;
        Ok(())
    }

    fn seek_to_first(&mut self) -> PyResult<()> {
        self.cursor.rewind();
        self.next()
    }

    fn supports_seek(&self) -> bool {
        self.cursor.is_sorted()
    }
}

/// Adds records to a database.
#[pyclass(module = "demitasse._native")]
pub struct DatabaseWriter(Option<Writer>);

#[pymethods]
impl DatabaseWriter {
    #[new]
    fn new(kind: &str, path: PathBuf, keeps_records: bool) -> PyResult<Self> {
        Ok(Self(Some(Writer::edit(kind, &path, keeps_records).map_err(raise)?)))
    }

    fn put(&mut self, key: &[u8], value: &[u8]) -> PyResult<()> {
        let writer = self.0.as_mut().ok_or_else(|| PyRuntimeError::new_err("the database is closed"))?;
        writer.put(key, value).map_err(raise)
    }

    fn flush(&mut self) -> PyResult<()> {
        self.0.as_mut().map_or(Ok(()), Writer::flush).map_err(raise)
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.take().map_or(Ok(()), Writer::finish)).map_err(raise)
    }
}
