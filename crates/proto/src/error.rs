use std::collections::TryReserveError;
use std::fmt::Display;

/// Why a message could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The binary format is damaged, or holds some other message.
    #[error("at byte {offset}, in {path}: {problem}")]
    Binary {
        offset: usize,
        /// The way from the outermost message to the field, as in `NetDef.op[3].arg[0]`.
        path: String,
        problem: String,
    },
    /// The text format has a mistake. Lines and columns count from one.
    #[error("line {line}, column {column}: {problem}")]
    Text { line: usize, column: usize, problem: String },
    /// This error has no details, since there may be no memory for them until the message is dropped.
    #[error("there is no memory to read it")]
    NoMemory,
    /// The input is hardly more than empty messages.
    #[error("its messages would take over {} times its size in memory", crate::memory::MAX_GROWTH)]
    TooManyMessages,
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Self::NoMemory
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Puts the enclosing field or message in front of the path.
    #[cold]
    pub(crate) fn inside(mut self, outer: impl Display) -> Self {
        if let Self::Binary { path, .. } = &mut self {
            *path = if path.is_empty() { outer.to_string() } else { format!("{outer}.{path}") };
        }
        self
    }
}
