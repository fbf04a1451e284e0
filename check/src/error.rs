//! Why an input could not be checked.

/// The result of reading or checking.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An input that cannot be read or checked. Faults in a readable input are
/// [findings](crate::Finding) instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Error {
    /// Empty, or the name of a trace's file and a colon.
    file: String,
    line: Option<usize>,
    message: String,
}

impl Error {
    pub(crate) fn new(message: impl ToString) -> Self {
        Self {
            file: String::new(),
            line: None,
            message: crate::report::printable(&message.to_string()),
        }
    }

    pub(crate) fn at(self, line: impl Into<Option<usize>>) -> Self {
        Self {
            line: line.into(),
            ..self
        }
    }

    pub(crate) fn in_file(self, name: &str) -> Self {
        Self {
            file: crate::report::printable(name) + ": ",
            ..self
        }
    }

    /// The line at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        let text = error.to_string();
        match text.rsplit_once(" at line ") {
            Some((cause, _)) if error.line() > 0 => {
                Self::new(format!("{cause} (column {})", error.column())).at(error.line())
            }
            _ => Self::new(text),
        }
    }
}

/// Returns an [`Error`] made as by `format!`.
macro_rules! bail {
    ($($format:tt)*) => { return Err($crate::Error::new(format_args!($($format)*))) };
}
pub(crate) use bail;

/// The start of `text`, short enough to quote in a message.
pub(crate) fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(60)]
}
