//! minidb: each record is the lengths of its key and its value as int32, then the key, then the value.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::Record;
use super::bounded_file::BoundedFile;
use super::cursor::Reader;
use crate::draft::sync_folder_of;
use crate::{Error, Result, os};

/// The most bytes that a key or a value can have.
pub(super) const MAX_LENGTH: usize = i32::MAX as usize;

const HEADER_SIZE: u64 = 8;

/// Stands in for the first key's length while a commit is being written. Readers stop there, so they see all of a
/// commit or none. As a length it is negative, so no record has it, and unlike the zeros or ones of a damaged disk.
const UNCOMMITTED: &[u8] = b"WIP\xFF";

pub(super) fn is_minidb(head: &[u8]) -> bool {
    matches!(head, [low, high, 0, 0, _, _, _, 0..128, _, ..] if low | high != 0)
}

/// Writes a record whose lengths have been checked.
pub(super) fn write_record(file: &mut impl Write, key: &[u8], value: &[u8]) -> io::Result<()> {
    file.write_all(&(key.len() as i32).to_le_bytes())?;
    write_after_key_length(file, key, value)
}

fn write_after_key_length(file: &mut impl Write, key: &[u8], value: &[u8]) -> io::Result<()> {
    file.write_all(&(value.len() as i32).to_le_bytes())?;
    file.write_all(key)?;
    file.write_all(value)
}

/// Reads the records in the order of the file.
pub(super) struct RecordReader {
    file: BoundedFile,
    /// Where the current record's value lies. The next record starts at its end.
    value: Range<u64>,
}

impl RecordReader {
    pub fn new(file: BoundedFile) -> Self {
        Self { file, value: 0..0 }
    }
}

impl Reader for RecordReader {
    fn rewind(&mut self) {
        self.value = 0..0;
    }

    fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        let start = self.value.end;
        if start == self.file.length {
            return Ok(None);
        }
        let header = self.file.read(start..self.file.length.min(start + HEADER_SIZE))?;
        if header.starts_with(UNCOMMITTED) {
            return Ok(None);
        }
        self.file.span(start, HEADER_SIZE)?;
        let [key, value] = [0, 1].map(|index| i32::from_le_bytes(header.as_chunks().0[index]));
        let (Ok(key_length @ 1..), Ok(value_length)) = (u64::try_from(key), u64::try_from(value)) else {
            let problem = format!("the record at {start} has a key of {key} bytes and a value of {value}");
            return Err(self.file.damaged(problem));
        };
        let key = self.file.span(start + HEADER_SIZE, key_length)?;
        self.value = self.file.span(key.end, value_length)?;
        self.file.read(key).map(Some)
    }

    fn value(&mut self) -> Result<Vec<u8>> {
        self.file.read(self.value.clone())
    }
}

/// Appends commits to a file, under a lock that other writers take too.
pub(super) struct Committer {
    path: PathBuf,
    /// The file as the last commit found it, and the end of its records. They need not be checked again. Keeping the
    /// file open stops another one from getting its inode.
    checked: Option<(File, u64)>,
}

impl Committer {
    /// Makes the file if there is none.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.exists() {
            File::options().append(true).create(true).open(path).map_err(Error::io(path))?;
            sync_folder_of(path)?;
        }
        // The program may change its working directory between commits.
        Ok(Self { path: std::path::absolute(path).map_err(Error::io(path))?, checked: None })
    }

    /// Appends all of the records, or none. A file that is not whole is refused.
    pub fn add(&mut self, records: &[Record]) -> Result<()> {
        // Each commit opens the file anew: it may have been replaced, and a forked child would share an older lock.
        let file = File::options().read(true).write(true).open(&self.path).map_err(Error::io(&self.path))?;
        match file.lock() {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {}
            result => result.map_err(Error::io(&self.path))?,
        }
        let start = self.end_of_records(&file)?;
        let end = append(&file, start, records).inspect_err(|_| _ = file.set_len(start));
        _ = file.unlock();
        self.checked = Some((file, end.map_err(Error::io(&self.path))?));
        Ok(())
    }

    fn end_of_records(&self, file: &File) -> Result<u64> {
        let inode = |file: &File| os::inode(&file.metadata().ok()?);
        // On Windows the lock keeps out every handle that is opened anew.
        let same_file = file.try_clone().map_err(Error::io(&self.path))?;
        let mut reader = RecordReader::new(BoundedFile::on_disk(&self.path, same_file)?);
        if let Some((old, end)) = &self.checked
            && inode(old).is_some_and(|old| Some(old) == inode(file))
            && *end <= reader.file.length
        {
            reader.value = *end..*end;
        }
        loop {
            match reader.advance() {
                Ok(Some(_)) => {}
                Ok(None) => return Ok(reader.value.end),
                Err(error) => {
                    let whole = reader.value.end;
                    return Err(error.help(format!("its first {whole} bytes are whole; truncate it there to add more")));
                }
            }
        }
    }
}

/// Writes records from `start` on, over any commit that a killed writer left unfinished. Returns their end.
fn append(file: &File, start: u64, records: &[Record]) -> io::Result<u64> {
    let [(first_key, first_value), others @ ..] = records else { return Ok(start) };
    file.set_len(start)?;
    let mut writer = BufWriter::new(file);
    writer.seek(SeekFrom::Start(start))?;
    writer.write_all(UNCOMMITTED)?;
    write_after_key_length(&mut writer, first_key, first_value)?;
    for (key, value) in others {
        write_record(&mut writer, key, value)?;
    }
    writer.flush()?;
    file.sync_data()?;
    let end = writer.stream_position()?;
    writer.seek(SeekFrom::Start(start))?;
    writer.write_all(&(first_key.len() as i32).to_le_bytes())?;
    writer.flush()?;
    file.sync_data()?;
    Ok(end)
}
