//! The `[ERROR]` lines of CANN's log. With `ASCEND_SLOG_PRINT_TO_STDOUT=1` they are printed, as
//! CANN prints them.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::LazyLock,
};

use crate::{error::Fail, settings::variable};

static IS_PRINTED: LazyLock<bool> =
    LazyLock::new(|| variable("ASCEND_SLOG_PRINT_TO_STDOUT").is_some_and(|value| value == "1"));

pub(crate) fn error(call: &str, message: impl Display) {
    if *IS_PRINTED {
        let _ = io::stdout().write_all(format!("[ERROR] MOCK: {call}: {message}\n").as_bytes());
    }
}

/// Logs a failed call, unless CANN takes that failure for a normal answer.
pub(crate) fn failure(call: &str, fail: &Fail) {
    if !fail.is_normal_for(call) {
        error(call, fail.message());
    }
}
