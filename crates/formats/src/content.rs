//! Telling what a file is from its first bytes.

use std::io::{BufReader, Cursor, Read};
use std::path::Path;

use crate::listing::open_ordinary;
use crate::{Error, Result, archive, database, text};

/// Enough to get past any comment that opens a text file.
const HEAD: usize = 4096;

/// What a file seems to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Content {
    Empty,
    Picture,
    Npy,
    Npz,
    Zip,
    Tar,
    Gzip,
    /// By bzip2, xz, Zstandard or 7-Zip.
    Compressed,
    LfsPointer,
    WebPage,
    Onnx,
    Pickle,
    Safetensors,
    Database,
    Text,
    /// Anything else, a binary net included.
    Binary,
}

impl Content {
    /// Reads the start of a file.
    pub fn of_file(path: &Path) -> Result<Self> {
        let (file, mut head) = (open_ordinary(path)?, Vec::with_capacity(HEAD));
        (&file).take(HEAD as u64).read_to_end(&mut head).map_err(Error::io(path))?;
        Ok(match Self::of(&head) {
            Self::Zip if archive::is_npz(BufReader::new(file)) => Self::Npz,
            content => content,
        })
    }

    pub(crate) fn of(bytes: &[u8]) -> Self {
        let head = &bytes[..bytes.len().min(HEAD)];
        let decoded = text::decode(head).unwrap_or_default();
        match head {
            [] => Self::Empty,
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Self::Npy,
            [b'P', b'K', 3, 4, ..] if archive::is_npz(Cursor::new(bytes)) => Self::Npz,
            [b'P', b'K', 3 | 5, 4 | 6, ..] => Self::Zip,
            [0x1F, 0x8B, ..] => Self::Gzip,
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..]
            | [0xFD, b'7', b'z', b'X', b'Z', ..]
            | [0x28, 0xB5, 0x2F, 0xFD, ..]
            | [b'7', b'z', 0xBC, 0xAF, ..] => Self::Compressed,
            _ if matches!(head.get(257..265), Some(b"ustar\x0000" | b"ustar  \0")) => Self::Tar,
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            // A small bitmap's header would pass for a minidb's.
            [b'B', b'M', _, _, _, _, 0, 0, 0, 0, ..] => Self::Picture,
            _ if database::is_database(head) => Self::Database,
            [0x80, 2..=5, ..] | [b'(', b'd', b'p', ..] | [b'}', b'q', 0 | 1, ..] => Self::Pickle,
            // A net has no integer in field 1, where ONNX has its version.
            [0x08, 1..32, ..] => Self::Onnx,
            _ if !text::is_printable(&decoded) => image::guess_format(head).map_or(Self::Binary, |_| Self::Picture),
            _ if decoded.starts_with("version https://git-lfs") => Self::LfsPointer,
            _ if decoded.trim_start().starts_with('<') => Self::WebPage,
            _ => Self::Text,
        }
    }

    /// The error for a file with this content, where `wanted` should have been.
    pub fn instead_of(self, wanted: &str, path: &Path) -> Error {
        let found = match self {
            Self::Empty => "empty",
            Self::Picture => "an image",
            Self::Npy => "a NumPy array",
            Self::Npz => "an archive of NumPy arrays",
            Self::Zip => "a zip archive",
            Self::Tar => "a tar archive",
            Self::Compressed => "compressed by bzip2, xz, Zstandard or 7-Zip",
            Self::Gzip => "compressed by gzip",
            Self::LfsPointer => "a Git LFS pointer",
            Self::WebPage => "a web page",
            Self::Onnx => "an ONNX model",
            Self::Pickle => "a pickle",
            Self::Safetensors => "a safetensors file",
            Self::Database => "a database",
            Self::Text => "text",
            Self::Binary => "in a format that is not known",
        };
        let error = Error::new(path, format!("the file is {found}, but {wanted} is wanted"));
        match self {
            Self::Empty => error.help("if it was downloaded, download it again"),
            Self::Zip | Self::Tar | Self::Gzip | Self::Compressed => error.help("unpack it first"),
            Self::LfsPointer => error.help("run `git lfs pull` in its repository to get the real file"),
            Self::WebPage => error.help("download the raw file, not the page that shows it"),
            _ => error,
        }
    }
}
