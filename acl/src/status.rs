//! Calling a C function through the table, and turning its status into an [`Error`].

use std::ffi::CStr;

use cann_sys::{Api, HcclResult};

use crate::{
    Error, ErrorKind, Result,
    codes::{self, KnownCode},
    internal::prelude::*,
};

/// `call!(api, name(args))` gives a `Result<()>`. Like the call itself, it needs an `unsafe` block.
#[doc(hidden)]
#[macro_export]
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let api = $api;
        match api.$name {
            Some(function) => {
                $crate::internal::Status::check(function($($argument),*), api, stringify!($name))
            }
            None => Err($crate::internal::missing(stringify!($name))),
        }
    }};
}

/// What a C function returns.
pub trait Status: Copy {
    /// The number, which is 0 for success.
    fn code(self) -> i32;

    /// The kind of a failure, and what it means to the user.
    fn meaning(self) -> (ErrorKind, &'static str);

    /// The name that the vendor's headers give it.
    fn name(self) -> Option<&'static str> {
        None
    }

    /// Must run on the thread that made the call, which holds CANN's message.
    ///
    /// # Safety
    /// `api` must be a table that the runtime has loaded.
    #[inline]
    unsafe fn check(self, api: &Api, call: &'static str) -> Result<()> {
        match self.code() {
            0 => Ok(()),
            _ => Err(failure(api, call, self)),
        }
    }
}

#[cold]
fn failure(api: &Api, call: &'static str, status: impl Status) -> Error {
    let code = status.code();
    let (kind, meaning) = status.meaning();
    let message = match status.name() {
        Some(name) => format!("{meaning} ({name}, code {code})"),
        None => format!("{meaning} (code {code})"),
    };
    let error = Error::new(kind, message)
        .in_call(call)
        .with_code(code, vendor_message(api));
    match timeout_setting(code) {
        Some(setting) => error.with_timeout_setting(Some(setting)),
        None => error,
    }
}

/// The setting behind a timeout on the device. A timeout on the host is named by whoever set it.
fn timeout_setting(code: i32) -> Option<&'static str> {
    use cann_sys::*;
    match code {
        ACL_ERROR_RT_TASK_TIMEOUT
        | ACL_ERROR_RT_FFTS_PLUS_TIMEOUT
        | ACL_ERROR_RT_CCU_TIMEOUT
        | ACL_ERROR_RT_AICPU_TIMEOUT => {
            Some("HCCL_EXEC_TIMEOUT or `Config::with_execution_timeout`, if the task was HCCL's")
        }
        ACL_ERROR_RT_AICORE_TIMEOUT
        | ACL_ERROR_RT_VECTOR_CORE_TIMEOUT
        | ACL_ERROR_RT_REPORT_TIMEOUT
        | ACL_ERROR_RT_WAIT_TIMEOUT
        | ACL_ERROR_RT_TIMEOUT => Some("CANN's own limit for such a task"),
        _ => None,
    }
}

/// The error for a function that the loaded libraries do not export.
#[cold]
pub fn missing(call: &'static str) -> Error {
    let release = crate::Runtime::loaded().and_then(crate::Runtime::release);
    let release = release.unwrap_or("of unknown release");
    let message = format!("unsupported on CANN {release}, which lacks this call; use a newer CANN");
    Error::new(ErrorKind::Unsupported, message).in_call(call)
}

/// Takes this thread's message.
fn vendor_message(api: &Api) -> Option<String> {
    // SAFETY: the call takes no arguments.
    let text = unsafe { api.aclGetRecentErrMsg?() };
    if text.is_null() {
        return None;
    }
    // SAFETY: the vendor returns a C string that lasts until this thread's next such call.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn meaning(known: Option<KnownCode>) -> (ErrorKind, &'static str) {
    let unknown = "failed with a code that hccl-rs does not know";
    known.map_or((ErrorKind::Vendor, unknown), |known| {
        (known.kind, known.meaning)
    })
}

impl Status for cann_sys::aclError {
    fn code(self) -> i32 {
        self
    }

    fn meaning(self) -> (ErrorKind, &'static str) {
        meaning(codes::of_acl(self))
    }

    fn name(self) -> Option<&'static str> {
        codes::of_acl(self).map(|known| known.name)
    }
}

impl Status for HcclResult {
    fn code(self) -> i32 {
        self.0.cast_signed()
    }

    fn meaning(self) -> (ErrorKind, &'static str) {
        meaning(codes::of_hccl(self))
    }

    fn name(self) -> Option<&'static str> {
        codes::of_hccl(self).map(|known| known.name)
    }
}
