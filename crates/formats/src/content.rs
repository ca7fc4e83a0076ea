//! Telling what a file is from its first bytes.

use std::borrow::Cow;
use std::io::{BufReader, Cursor, Read};
use std::path::Path;

use crate::listing::open_ordinary;
use crate::{Error, Result, archive, database, pickle};

/// How many bytes of a file are looked at. They reach past any comment that opens a text file.
const HEAD: usize = 4096;

/// A file's format, as its first bytes tell it.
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
    /// Compressed by bzip2, xz, Zstandard or 7-Zip.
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
    /// Tells the format of a file from its first bytes.
    pub fn of_file(path: &Path) -> Result<Self> {
        let file = open_ordinary(path)?;
        let mut head = Vec::with_capacity(HEAD);
        (&file).take(HEAD as u64).read_to_end(&mut head).map_err(Error::io(path))?;
        Ok(match Self::of(&head) {
            Self::Zip if archive::is_npz(BufReader::new(file)) => Self::Npz,
            content => content,
        })
    }

    pub(crate) fn of(bytes: &[u8]) -> Self {
        let head = &bytes[..bytes.len().min(HEAD)];
        let (text, ..) = encoding_rs::UTF_8.decode(head);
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
            // So would a TIFF's. A PPM can be all text.
            [b'I', b'I', 42, 0, ..] | [b'M', b'M', 0, 42, ..] | [b'P', b'1'..=b'6', b' ' | b'\n' | b'\r', ..] => {
                Self::Picture
            }
            // So would the byte order mark of UTF-32, for which the decoder has a clear error.
            [0xFF, 0xFE, 0, 0, ..] => Self::Text,
            _ if database::is_database(head) => Self::Database,
            _ if pickle::is_pickle(head) => Self::Pickle,
            // A net has no integer in field 1, where ONNX has its version.
            [0x08, 1..32, ..] => Self::Onnx,
            _ if text.contains(is_unprintable) => image::guess_format(head).map_or(Self::Binary, |_| Self::Picture),
            _ if text.starts_with("version https://git-lfs") => Self::LfsPointer,
            _ if is_html(&text) => Self::WebPage,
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

/// Decodes a text file: UTF-8, or UTF-16 that starts with a byte order mark.
pub(crate) fn decode_text<'a>(bytes: &'a [u8], path: &Path) -> Result<Cow<'a, str>> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let is_bad = |letter: char| letter == '\0' || (is_malformed && letter == char::REPLACEMENT_CHARACTER);
    let Some(position) = text.find(is_bad) else { return Ok(text) };
    let line = text[..position].matches('\n').count() + 1;
    Err(Error::new(path, format!("line {line} is not {} text", encoding.name())).help("save the file as UTF-8"))
}

fn is_unprintable(letter: char) -> bool {
    letter.is_ascii_control() && !letter.is_whitespace()
}

fn is_html(text: &str) -> bool {
    let start = text.trim_start().to_ascii_lowercase();
    start.starts_with("<!doctype html") || start.starts_with("<html")
}
