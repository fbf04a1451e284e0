//! The command's own errors.

use std::fmt::Display;

use hccl::{Error, ErrorKind};

/// A wrong flag, file or variable.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// An operating-system failure while doing `what`, such as "starting the job".
pub fn io(what: impl Display, error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("{what}: {error}"))
}

/// `error`, followed by a remedy.
pub fn with_hint(error: &Error, hint: &str) -> Error {
    Error::new(error.kind(), format!("{error}; {hint}"))
}
