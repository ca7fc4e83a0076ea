//! The error type, and suggestions for misspelt names.

use std::fmt;

use demitasse_proto::OperatorDef;
use demitasse_tensor::TensorError;

const REPORT: &str = "this is a bug in Demitasse";

/// The result of anything that can fail in Demitasse.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A net, an argument or a tensor is not what it must be.
    Invalid,
    /// The request is sound, but not something that Demitasse does.
    Unsupported,
    /// A file could not be read or written.
    Io,
    /// The user stopped the run.
    Interrupted,
    /// An operator worked as declared, and reported a failure.
    Failed,
    /// A shape or a value is not known before the net runs.
    Undetermined,
}

/// An error, with the operator that it happened in and advice on what to do, if those are known.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    operator: Option<(Option<usize>, String)>,
    notes: Vec<String>,
    help: Option<String>,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

/// Returns an [`Error`] with a formatted message.
#[macro_export]
macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::Error::new(format!($($message)*))) };
}

/// Returns an [`Error`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if let false = $condition {
            $crate::fail!($($message)*);
        }
    };
}

impl Error {
    /// An error of the kind [`ErrorKind::Invalid`].
    #[cold]
    pub fn new(message: impl Into<String>) -> Self {
        Self::of_kind(ErrorKind::Invalid, message)
    }

    /// An error of any kind.
    #[cold]
    pub fn of_kind(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details { kind, message, operator: None, notes: Vec::new(), help: None, source: None }))
    }

    /// An error of the kind [`ErrorKind::Unsupported`].
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::of_kind(ErrorKind::Unsupported, message)
    }

    /// The error for a panic.
    pub(crate) fn internal(text: &str) -> Self {
        Self::new(format!("internal error: {text}")).help(REPORT)
    }

    pub(crate) fn is_internal(&self) -> bool {
        self.0.help.as_deref() == Some(REPORT)
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Adds advice on what to do.
    #[must_use]
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Suggests the name that `wrong` most resembles, if there is one.
    #[doc(hidden)]
    #[must_use]
    pub fn suggest(self, wrong: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        match nearest(wrong, names) {
            Some(name) => self.help(format!("did you mean {name:?}?")),
            None => self,
        }
    }

    /// Adds a line of detail.
    #[doc(hidden)]
    #[must_use]
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.0.notes.push(note.into());
        self
    }

    /// Puts a place, such as a file, before the message.
    #[doc(hidden)]
    #[must_use]
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// Keeps the error that led to this one, such as a Python exception.
    #[doc(hidden)]
    #[must_use]
    pub fn caused_by(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Box::new(source));
        self
    }

    /// Names the operator that failed. An operator of a sub-net that is already named moves into the message.
    #[doc(hidden)]
    #[must_use]
    pub fn in_operator(mut self, index: Option<usize>, definition: &OperatorDef) -> Self {
        if self.0.operator.is_some() {
            self.0.message = self.headline();
        }
        let number = index.map(|index| format!("{index} ")).unwrap_or_default();
        let writes = definition.output.first().map(|name| format!(", writes {name:?}")).unwrap_or_default();
        self.0.operator = Some((index, format!("operator {number}({}{writes})", definition.kind().escape_debug())));
        self
    }

    /// Whether the error happened in an operator.
    #[doc(hidden)]
    pub fn is_from_operator(&self) -> bool {
        self.0.operator.is_some()
    }

    /// The position in its net of the operator that failed.
    pub fn operator_index(&self) -> Option<usize> {
        self.0.operator.as_ref()?.0
    }

    fn headline(&self) -> String {
        match &self.0.operator {
            Some((_, operator)) => format!("{operator}: {}", self.0.message),
            None => self.0.message.clone(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        self.0.notes.iter().try_for_each(|note| write!(f, "\n{note}"))?;
        self.0.help.iter().try_for_each(|help| write!(f, "\nhelp: {help}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<TensorError> for Error {
    fn from(error: TensorError) -> Self {
        Self::new(error.to_string())
    }
}

impl From<demitasse_proto::Error> for Error {
    fn from(error: demitasse_proto::Error) -> Self {
        Self::new(error.to_string())
    }
}

/// The name that `wrong` most resembles, if any is close enough to be a slip.
pub fn nearest(wrong: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> Option<String> {
    const LONGEST_COMPARED: usize = 256;
    let simplified = |name: &str| name.chars().take(LONGEST_COMPARED).collect::<String>().to_lowercase();
    let wrong = simplified(wrong);
    let distance = |name: &str| {
        let name = simplified(name);
        // A forgotten name scope is likelier than a typing error.
        if name.rsplit('/').next() == wrong.rsplit('/').next() { 0 } else { strsim::osa_distance(&wrong, &name) }
    };
    let (distance, name) = names.into_iter().map(|name| (distance(name.as_ref()), name.as_ref().to_owned())).min()?;
    (distance <= wrong.len().div_ceil(3)).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_close_names_are_suggested() {
        let names = ["Elu", "Relu", "Conv", "gpu_0/data"];
        let cases = [("relu", Some("Relu")), ("Cnov", Some("Conv")), ("data", Some("gpu_0/data")), ("Softmax", None)];
        for (wrong, wanted) in cases {
            assert_eq!(nearest(wrong, names).as_deref(), wanted);
        }
    }
}
