use std::collections::TryReserveError;
use std::fmt::Display;
use std::path::Path;

/// The result of reading or writing a file.
pub type Result<T> = std::result::Result<T, Error>;

/// The result of a decoder or an encoder, whose caller knows the file's name.
pub(crate) type Outcome<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A problem with reading or writing a file.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {problem}")]
pub struct Error {
    /// The path of the file.
    pub file: String,
    /// The problem, as a clause that follows the path.
    pub problem: String,
    /// How the user can mend the problem.
    pub help: Option<String>,
    /// Whether the system refused, as opposed to the content being wrong.
    pub is_io: bool,
}

impl Error {
    pub(crate) fn new(path: &Path, problem: impl Display) -> Self {
        Self { file: path.display().to_string(), problem: problem.to_string(), help: None, is_io: false }
    }

    /// Turns the system's error on `path` into ours.
    pub fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |error| Self { is_io: true, ..Self::new(path, error) }
    }

    pub(crate) fn no_memory(path: &Path) -> impl Fn(TryReserveError) -> Self {
        move |_| Self::new(path, demitasse_proto::Error::NoMemory)
    }

    /// Explains why a binary message, such as a "Caffe2 net", could not be read.
    pub(crate) fn undecodable(path: &Path, wanted: &str, error: demitasse_proto::Error) -> Self {
        match error {
            demitasse_proto::Error::Binary { .. } => Self::new(path, format!("it is not a whole {wanted}: {error}"))
                .help("if it was downloaded, it may be cut off; if it is text, save it as UTF-8"),
            _ => Self::new(path, error),
        }
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }
}
