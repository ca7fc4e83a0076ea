//! minidb: each record is the lengths of its key and its value as int32, then the key, then the value.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::Entry;
use super::files::Source;
use crate::{Error, Result};

const HEADER: u64 = 8;

pub(super) fn is_minidb(head: &[u8]) -> bool {
    matches!(head, [low, high, 0, 0, _, _, _, 0..128, _, ..] if low | high != 0)
}

pub(super) fn advance(source: &Source, offset: &mut u64) -> Result<Option<Entry>> {
    if *offset == source.length {
        return Ok(None);
    }
    let header = source.read(source.span(*offset, HEADER)?)?;
    let [key, value] = [0, 1].map(|index| i32::from_le_bytes(header.as_chunks().0[index]));
    let (Ok(key_length @ 1..), Ok(value_length)) = (u64::try_from(key), u64::try_from(value)) else {
        return Err(source.damaged(format!("the record at {offset} has a key of {key} bytes and a value of {value}")));
    };
    let key = source.span(*offset + HEADER, key_length)?;
    let value = source.span(key.end, value_length)?;
    *offset = value.end;
    Ok(Some(Entry { key: source.read(key)?, value }))
}

pub(super) fn put(file: &mut impl Write, key: &[u8], value: &[u8]) -> io::Result<()> {
    let (Ok(key_length @ 1..), Ok(value_length)) = (i32::try_from(key.len()), i32::try_from(value.len())) else {
        return Err(io::Error::other(format!(
            "a record has a key of {} bytes and a value of {}, but a key cannot be empty, nor either reach 2 GiB",
            key.len(),
            value.len()
        )));
    };
    [&key_length.to_le_bytes(), &value_length.to_le_bytes(), key, value]
        .iter()
        .try_for_each(|part| file.write_all(part))
}

pub(super) struct Appender {
    path: PathBuf,
    file: BufWriter<File>,
}

impl Appender {
    pub fn open(path: &Path, keeps_records: bool) -> Result<Self> {
        let file =
            if keeps_records { File::options().append(true).create(true).open(path) } else { File::create(path) };
        Ok(Self { path: path.into(), file: BufWriter::new(file.map_err(Error::io(path))?) })
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        put(&mut self.file, key, value).map_err(Error::io(&self.path))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().map_err(Error::io(&self.path))
    }
}
