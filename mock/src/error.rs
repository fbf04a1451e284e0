//! Failures, and the per-thread message that `aclGetRecentErrMsg` hands out.

use std::{
    cell::Cell,
    ffi::{CString, c_char},
    io, ptr,
};

use cann_sys::*;

pub(crate) type Result<T = (), E = Fail> = std::result::Result<T, E>;

/// A C result code and its explanation.
#[derive(Clone, Debug)]
pub(crate) struct Fail(Box<(i32, String)>);

impl Fail {
    #[cold]
    pub(crate) fn new(code: i32, message: impl Into<String>) -> Self {
        Self(Box::new((code, message.into())))
    }

    pub(crate) fn hccl(code: HcclResult, message: impl Into<String>) -> Self {
        Self::new(code.0 as i32, message)
    }

    /// An argument that the ACL runtime refuses.
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ACL_ERROR_RT_PARAM_INVALID, message)
    }

    /// An error of the host's operating system.
    pub(crate) fn os(attempt: &str, error: impl Into<io::Error>) -> Self {
        let message = format!("the mock could not {attempt}: {}", error.into());
        Self::new(ACL_ERROR_RT_INTERNAL_ERROR, message)
    }

    /// Whether CANN takes this failure of `call` for a normal answer.
    pub(crate) fn is_normal_for(&self, call: &str) -> bool {
        matches!(
            (call, self.code()),
            ("aclInit", ACL_ERROR_REPEAT_INITIALIZE)
                | (
                    "aclrtGetCurrentContext" | "aclrtGetDevice",
                    ACL_ERROR_RT_CONTEXT_NULL
                )
        )
    }

    pub(crate) fn code(&self) -> i32 {
        self.0.0
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.1
    }

    /// The same cause as HCCL reports it.
    pub(crate) fn into_hccl(self, code: HcclResult) -> Self {
        Self::hccl(code, self.0.1)
    }

    /// Puts `subject` before the message.
    #[cold]
    pub(crate) fn about(self, subject: impl std::fmt::Display) -> Self {
        Self::new(self.code(), format!("{subject}: {}", self.message()))
    }

    /// Logs this, and makes it the thread's most recent message.
    #[cold]
    pub(crate) fn report(&self, call: &str) {
        crate::log::failure(call, self);
        crate::last_error::record(call, self);
        let text = format!("{call}: {}", self.message()).replace('\0', "\\0");
        let _ = LAST_MESSAGE.try_with(|recent| recent.set(CString::new(text).ok()));
    }
}

/// Runs `rare` out of line, so that a check on a small call's path is short enough to be inlined.
#[cold]
#[inline(never)]
pub(crate) fn cold<T>(rare: impl FnOnce() -> T) -> T {
    rare()
}

thread_local! {
    static LAST_MESSAGE: Cell<Option<CString>> = const { Cell::new(None) };
    static RETURNED: Cell<Option<CString>> = const { Cell::new(None) };
}

/// Clears the thread's message, and returns a pointer to it that is valid until the next call.
pub(crate) fn take_recent() -> *const c_char {
    crate::last_error::message_was_read();
    let message = LAST_MESSAGE.try_with(Cell::take).ok().flatten();
    let text = message.as_deref().map_or(ptr::null(), |text| text.as_ptr());
    RETURNED
        .try_with(|lent| lent.set(message))
        .map_or(ptr::null(), |()| text)
}
