//! Reading zip, tar and gzip files into memory. Nothing is written to disk, and links are never followed.

use std::io::{self, BufRead, Read, Seek};
use std::path::{Component, Path};

use flate2::bufread::MultiGzDecoder;
use zip::ZipArchive;

use crate::{Content, Error, ModelFile, Result};

/// An archive may unpack to `MAX_GROWTH` times its size, plus `FREE_BYTES`. Trained weights hardly compress, so only
/// a decompression bomb needs more.
const MAX_GROWTH: u64 = 100;
const FREE_BYTES: u64 = 256 << 20;
const TAR_HEADER: u64 = 512;

/// The content of an archive, or of a single compressed file.
pub(crate) enum Unpacked {
    Folder(Vec<ModelFile>),
    File(ModelFile),
}

/// The bytes that an archive may still unpack to.
pub(crate) struct Allowance(u64);

impl Allowance {
    pub fn new(archive_size: u64) -> Self {
        Self(archive_size.saturating_mul(MAX_GROWTH).saturating_add(FREE_BYTES))
    }

    fn spend(&mut self, size: u64) -> io::Result<()> {
        let excessive = || io::Error::other(format!("it would unpack to over {MAX_GROWTH} times its size"));
        self.0 = self.0.checked_sub(size).ok_or_else(excessive)?;
        Ok(())
    }

    /// Reads an entry. Memory grows with the bytes that arrive, and not with the size that the entry declares.
    pub fn read(&mut self, entry: impl Read, size: u64) -> io::Result<Vec<u8>> {
        self.spend(size)?;
        let mut bytes = Vec::new();
        // Checksums are compared only when a read passes the end.
        match entry.take(size + 1).read_to_end(&mut bytes)? as u64 {
            found if found == size => Ok(bytes),
            found => Err(io::Error::other(format!("an entry declares {size} bytes, but has {found}"))),
        }
    }
}

/// Whether a zip file holds arrays and nothing else.
pub(crate) fn is_npz(file: impl Read + Seek) -> bool {
    ZipArchive::new(file).is_ok_and(|zip| !zip.is_empty() && zip.file_names().all(|name| name.ends_with(".npy")))
}

/// Reads a file of `size` bytes whose `content` is zip, tar or gzip.
pub(crate) fn unpack(path: &Path, file: impl BufRead + Seek, size: u64, content: Content) -> Result<Unpacked> {
    let archive = Archive { path, allowance: Allowance::new(size), files: Vec::new() };
    let unpacked = match content {
        Content::Zip => archive.zip(file),
        Content::Tar => archive.tar(file),
        _ => archive.gzip(file),
    };
    unpacked.map_err(|problem| {
        Error::new(path, format!("the archive cannot be read: {problem}"))
            .help("if it was downloaded, it may be cut off")
    })
}

struct Archive<'a> {
    path: &'a Path,
    allowance: Allowance,
    files: Vec<ModelFile>,
}

impl Archive<'_> {
    fn add(&mut self, name: &Path, size: u64, entry: impl Read) -> io::Result<()> {
        if !stays_inside(name) {
            return Err(io::Error::other(format!("the entry {name:?} lies outside its folder")));
        }
        self.files.push(ModelFile::unpacked(self.path.join(name), self.allowance.read(entry, size)?));
        Ok(())
    }

    fn zip(mut self, file: impl Read + Seek) -> io::Result<Unpacked> {
        let mut zip = ZipArchive::new(file)?;
        for index in 0..zip.len() {
            let entry = zip.by_index(index)?;
            if entry.is_file() {
                self.add(Path::new(&entry.name().replace('\\', "/")), entry.size(), entry)?;
            }
        }
        Ok(Unpacked::Folder(self.files))
    }

    fn tar(mut self, file: impl Read) -> io::Result<Unpacked> {
        let mut tar = tar::Archive::new(file);
        for entry in tar.entries()? {
            let entry = entry?;
            if entry.header().entry_type().is_file() {
                let name = entry.path()?.into_owned();
                self.add(&name, entry.size(), entry)?;
            }
        }
        // The checksum of a gzip file follows the padding.
        io::copy(&mut tar.into_inner(), &mut io::sink())?;
        Ok(Unpacked::Folder(self.files))
    }

    fn gzip(mut self, file: impl BufRead) -> io::Result<Unpacked> {
        let mut stream = MultiGzDecoder::new(file).take(self.allowance.0.saturating_add(1));
        let mut bytes = Vec::new();
        stream.by_ref().take(TAR_HEADER).read_to_end(&mut bytes)?;
        if Content::of(&bytes) == Content::Tar {
            return self.tar(bytes.chain(stream));
        }
        stream.read_to_end(&mut bytes)?;
        self.allowance.spend(bytes.len() as u64)?;
        Ok(Unpacked::File(ModelFile::unpacked(self.path.into(), bytes)))
    }
}

/// Whether a path that a file names stays within the folder that it starts from.
pub(crate) fn stays_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
