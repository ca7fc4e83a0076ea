//! Records of databases, under `workspace.C.create_db`.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use demitasse_formats::database::{Cursor, Editor};
use demitasse_runtime::Error;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::gil::released;

/// Programs written for Caffe2 expect a `RuntimeError`, even when the system refused.
fn plain_error(error: demitasse_formats::Error) -> Error {
    let converted = Error::new(error.to_string());
    error.help.into_iter().fold(converted, Error::help)
}

/// A position in a database, at first on its first record.
#[pyclass(module = "demitasse._native")]
pub struct DatabaseCursor {
    cursor: Cursor,
    /// The current record's key, or `None` past the last record.
    key: Option<Vec<u8>>,
}

#[pymethods]
impl DatabaseCursor {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        let mut this = Self { cursor: Cursor::open(&path).map_err(plain_error).or_raise()?, key: None };
        this.next()?;
        Ok(this)
    }

    fn valid(&self) -> bool {
        self.key.is_some()
    }

    fn key(&self) -> PyResult<&[u8]> {
        self.key.as_deref().ok_or_else(|| PyRuntimeError::new_err("the cursor is past the last record"))
    }

    fn value(&mut self) -> PyResult<Vec<u8>> {
        self.key()?;
        self.cursor.value().map_err(plain_error).or_raise()
    }

    fn next(&mut self) -> PyResult<()> {
        self.key = self.cursor.advance().map_err(plain_error).or_raise()?;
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

/// Adds records to a database. It holds `None` once it is closed.
#[pyclass(frozen, module = "demitasse._native")]
pub struct DatabaseWriter(Mutex<Option<Editor>>);

impl DatabaseWriter {
    /// A commit may wait for the disk or for another process, so the editor is used without the GIL.
    fn with_editor(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Option<Editor>) -> Result<(), Error> + Send,
    ) -> PyResult<()> {
        released(py, || work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))).or_raise()
    }
}

fn commit(editor: Option<&mut Editor>) -> Result<(), Error> {
    editor.map_or(Ok(()), Editor::commit).map_err(plain_error)
}

#[pymethods]
impl DatabaseWriter {
    #[new]
    fn new(py: Python<'_>, kind: &str, path: PathBuf, keeps_records: bool) -> PyResult<Self> {
        let editor = released(py, || Editor::open(kind, &path, keeps_records).map_err(plain_error)).or_raise()?;
        Ok(Self(Mutex::new(Some(editor))))
    }

    fn put(&self, py: Python<'_>, key: &[u8], value: &[u8]) -> PyResult<()> {
        self.with_editor(py, |editor| match editor {
            Some(editor) => editor.put(key, value).map_err(plain_error),
            None => Err(Error::new("the database is closed")),
        })
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        self.with_editor(py, |editor| commit(editor.as_mut()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.with_editor(py, |editor| commit(editor.take().as_mut()))
    }
}
