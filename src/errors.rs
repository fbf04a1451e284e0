//! The command's own errors.

use std::{fmt::Display, io::Write};

use hccl::{Error, ErrorKind};
use rustix::io::Errno;

/// A wrong flag, file or variable.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// An operating-system failure while doing `what`, such as "starting the job".
pub fn io(what: impl Display, error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("{what}: {error}"))
}

/// A failure to start a process or a thread. If a limit is the cause, it names the limit.
pub fn starting(what: impl Display, error: std::io::Error) -> Error {
    let remedy = match Errno::from_io_error(&error) {
        Some(Errno::AGAIN) => "; raise `ulimit -u`, or the container's limit on processes",
        Some(Errno::MFILE) => "; raise `ulimit -n`",
        _ => "",
    };
    Error::new(
        ErrorKind::Io,
        format!("cannot start {what}: {error}{remedy}"),
    )
}

/// Prints one line on standard error. Unlike `eprintln!`, it does not panic if that fails.
pub fn print(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("hccl-rs: {message}\n").as_bytes());
}

/// `error`, followed by a remedy.
pub fn with_hint(error: &Error, hint: &str) -> Error {
    Error::new(error.kind(), format!("{error}; {hint}"))
}
