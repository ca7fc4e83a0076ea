//! The file operations that Unix and Windows spell differently.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;

pub(crate) use imp::*;

#[cfg(unix)]
mod imp {
    use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

    use super::*;

    /// Fills `bytes` from that position of the file. Several threads may read one file in this way.
    pub fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        file.read_exact_at(bytes, offset)
    }

    /// The number that tells a file from another one that takes its name, if the system has one.
    pub fn inode(metadata: &Metadata) -> Option<u64> {
        Some(metadata.ino())
    }

    /// Gives a temporary file the permissions of any new file. By default only its owner could read it.
    pub fn use_default_permissions(builder: &mut tempfile::Builder<'_, '_>) {
        builder.permissions(PermissionsExt::from_mode(0o666));
    }

    pub fn symlink(original: &Path, link: &Path) -> io::Result<()> {
        std::os::unix::fs::symlink(original, link)
    }

    /// Opens a LevelDB's folder, on which its readers and writers take a lock.
    pub fn open_folder(path: &Path) -> io::Result<File> {
        File::open(path)
    }
}

#[cfg(windows)]
mod imp {
    use std::os::windows::fs::FileExt;

    use super::*;

    pub fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            match file.seek_read(&mut bytes[done..], offset + done as u64)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }

    pub fn inode(_: &Metadata) -> Option<u64> {
        None
    }

    pub fn use_default_permissions(_: &mut tempfile::Builder<'_, '_>) {}

    pub fn symlink(original: &Path, link: &Path) -> io::Result<()> {
        std::os::windows::fs::symlink_file(original, link)
    }

    pub fn open_folder(_: &Path) -> io::Result<File> {
        let reason = "a LevelDB needs a lock on its folder, which Windows does not have; use lmdb or minidb";
        Err(io::Error::new(io::ErrorKind::Unsupported, reason))
    }
}
