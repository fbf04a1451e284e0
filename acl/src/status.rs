//! Calling a C function through the table, and turning its status into an [`Error`].

use std::ffi::CStr;

use cann_sys::{Api, HcclResult};

use crate::{Error, ErrorKind, Result, internal::prelude::*};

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

    /// Must run on the thread that made the call, which holds CANN's message.
    ///
    /// # Safety
    /// `api` must be a table that the runtime has loaded.
    #[inline]
    unsafe fn check(self, api: &Api, call: &'static str) -> Result<()> {
        match self.code() {
            0 => Ok(()),
            code => Err(failure(api, call, code, self.meaning())),
        }
    }
}

#[cold]
fn failure(api: &Api, call: &'static str, code: i32, (kind, meaning): (ErrorKind, &str)) -> Error {
    let error = Error::new(kind, format!("{meaning} (code {code})"))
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

impl Status for cann_sys::aclError {
    fn code(self) -> i32 {
        self
    }

    #[cold]
    fn meaning(self) -> (ErrorKind, &'static str) {
        use ErrorKind::*;
        use cann_sys::*;
        match self {
            ACL_ERROR_INVALID_PARAM | ACL_ERROR_RT_PARAM_INVALID => {
                (InvalidInput, "an argument was refused")
            }
            ACL_ERROR_RT_INVALID_DEVICEID => (InvalidInput, "no such device"),
            ACL_ERROR_RT_CONTEXT_NULL => (
                InvalidInput,
                "the thread has no context, or its device was reset",
            ),
            ACL_ERROR_RT_STREAM_CONTEXT | ACL_ERROR_RT_MODEL_CONTEXT => (
                InvalidInput,
                "the stream or graph belongs to another context",
            ),
            ACL_ERROR_RT_INVALID_HANDLE => (InvalidInput, "the handle is not valid"),
            ACL_ERROR_RT_CAPTURE_DEPENDENCY..=ACL_ERROR_RT_STREAM_CAPTURE_IMPLICIT
            | ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED => (
                InvalidInput,
                "this breaks the rules of graph capture, which allow only asynchronous work on \
                 streams that join by an event and are joined back",
            ),

            ACL_ERROR_API_NOT_SUPPORT
            | ACL_ERROR_FEATURE_UNSUPPORTED
            | ACL_ERROR_RT_FEATURE_NOT_SUPPORT => {
                (Unsupported, "unsupported on this chip or release")
            }
            ACL_ERROR_RT_NO_DEVICE => (
                Unavailable,
                "no NPU is visible; check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES",
            ),
            ACL_ERROR_RT_RESOURCE_ALLOC_FAIL
            | ACL_ERROR_RT_NO_EVENT_RESOURCE..=ACL_ERROR_RT_NO_MODEL_RESOURCE => (
                Unavailable,
                "the device has no stream, event, notify or graph left; drop some",
            ),
            ACL_ERROR_RT_STREAM_TASK_FULL => (
                Unavailable,
                "the stream's queue is full; wait for some of its work",
            ),
            ACL_ERROR_RT_STREAM_ABORT => (Poisoned, "the stream was aborted"),
            ACL_ERROR_RT_DEVICE_TASK_ABORT => (Poisoned, "the device's tasks were aborted"),
            ACL_ERROR_BAD_ALLOC | ACL_ERROR_RT_MEMORY_ALLOCATION | ACL_ERROR_RT_DEVICE_OOM => {
                (OutOfMemory, "out of memory")
            }

            ACL_ERROR_RT_STREAM_SYNC_TIMEOUT | ACL_ERROR_RT_EVENT_SYNC_TIMEOUT => {
                (Timeout, "the work did not finish in time")
            }
            ACL_ERROR_RT_WAIT_TIMEOUT | ACL_ERROR_RT_TIMEOUT => {
                (Timeout, "the runtime gave up waiting for the device")
            }
            ACL_ERROR_RT_REPORT_TIMEOUT => {
                (Timeout, "the device's scheduler did not report in time")
            }
            ACL_ERROR_RT_TASK_TIMEOUT
            | ACL_ERROR_RT_FFTS_PLUS_TIMEOUT
            | ACL_ERROR_RT_CCU_TIMEOUT => (
                Timeout,
                "a task timed out on the device, most often while it waited for a peer",
            ),
            ACL_ERROR_RT_AICORE_TIMEOUT => (Timeout, "a kernel timed out on an AI Core"),
            ACL_ERROR_RT_VECTOR_CORE_TIMEOUT => (Timeout, "a kernel timed out on a vector core"),
            ACL_ERROR_RT_AICPU_TIMEOUT => (Timeout, "a task timed out on the AI CPU"),

            ACL_ERROR_RT_LINK_ERROR => (Disconnected, "the link to a peer is down"),
            ACL_ERROR_RT_SUSPECT_DEVICE_MEM_ERROR => {
                (Disconnected, "a peer's memory seems to have a fault")
            }
            ACL_ERROR_RT_SUSPECT_REMOTE_ERROR => (
                Disconnected,
                "a peer or its memory was lost, or a task here went out of bounds",
            ),
            ACL_ERROR_RT_COMM_OP_RETRY_FAIL => {
                (Disconnected, "a peer did not answer a retried operation")
            }

            ACL_ERROR_RT_AICORE_EXCEPTION | ACL_ERROR_RT_AICORE_TRAP_EXCEPTION => {
                (Vendor, "a kernel faulted on an AI Core")
            }
            ACL_ERROR_RT_VECTOR_CORE_EXCEPTION | ACL_ERROR_RT_VECTOR_CORE_TRAP_EXCEPTION => {
                (Vendor, "a kernel faulted on a vector core")
            }
            ACL_ERROR_RT_AICPU_EXCEPTION => (Vendor, "a task faulted on the AI CPU"),
            ACL_ERROR_RT_FFTS_PLUS_EXCEPTION | ACL_ERROR_RT_FFTS_PLUS_TRAP_EXCEPTION => {
                (Vendor, "a fused task faulted")
            }
            ACL_ERROR_RT_MODEL_EXECUTE => (Vendor, "a task of a graph faulted"),
            ACL_ERROR_RT_SYS_DMA => (Vendor, "the copy engine faulted"),
            ACL_ERROR_RT_CCU_EXCEPTION => (Vendor, "the collective engine faulted"),

            ACL_ERROR_RT_DEVICE_MEM_ERROR | ACL_ERROR_RT_HBM_MULTI_BIT_ECC_ERROR => (
                Vendor,
                "device memory has an uncorrectable fault; only a repair or a reset helps",
            ),
            ACL_ERROR_RT_LOST_HEARTBEAT => (
                Vendor,
                "the device has stopped answering; only a reset helps",
            ),
            ACL_ERROR_RT_SOCKET_CLOSE => (
                Vendor,
                "the host's channel to the device has closed; only a reset helps",
            ),
            ACL_ERROR_RT_DEV_SETUP_ERROR => {
                (Vendor, "the device failed to start; only a reset helps")
            }
            ACL_ERROR_RT_L3_PORT_ERROR => (
                Vendor,
                "a port of the device has failed; only a reset helps",
            ),

            ACL_ERROR_RT_INTERNAL_ERROR => (Vendor, "an internal error of the runtime"),
            ACL_ERROR_RT_TS_ERROR => (Vendor, "an internal error of the device's scheduler"),
            ACL_ERROR_RT_DRV_INTERNAL_ERROR => (Vendor, "an internal error of the driver"),
            _ => (Vendor, "failed"),
        }
    }
}

impl Status for HcclResult {
    fn code(self) -> i32 {
        self.0.cast_signed()
    }

    #[cold]
    fn meaning(self) -> (ErrorKind, &'static str) {
        use ErrorKind::*;
        match self {
            Self::HCCL_E_PARA | Self::HCCL_E_PTR => (InvalidInput, "an argument was refused"),
            Self::HCCL_E_NOT_SUPPORT => {
                (Unsupported, "unsupported on this chip, release or topology")
            }
            Self::HCCL_E_UNAVAIL => (Unavailable, "a resource is missing or taken"),
            Self::HCCL_E_TIMEOUT => (Timeout, "a peer did not answer in time"),
            Self::HCCL_E_AGAIN => (NotReady, "busy"),
            Self::HCCL_E_MEMORY | Self::HCCL_E_OOM => (OutOfMemory, "out of memory"),
            Self::HCCL_E_NOT_FOUND => (InvalidInput, "a peer, region or other thing was not found"),
            Self::HCCL_E_SUSPENDING => (Poisoned, "a device abort has suspended the communicator"),
            Self::HCCL_E_TCP_CONNECT => (Disconnected, "could not connect to a peer over TCP"),
            Self::HCCL_E_ROCE_CONNECT => (Disconnected, "could not connect to a peer over RoCE"),
            Self::HCCL_E_REMOTE | Self::HCCL_E_TCP_TRANSFER | Self::HCCL_E_ROCE_TRANSFER => {
                (Disconnected, "a peer or the link to it was lost")
            }
            Self::HCCL_E_NETWORK => (Disconnected, "the network failed"),
            Self::HCCL_E_OPRETRY_FAIL => (
                Disconnected,
                "an operation was cut off, and cannot be retried",
            ),
            Self::HCCL_E_INTERNAL => (Vendor, "an internal error of HCCL"),
            Self::HCCL_E_RUNTIME => (Vendor, "HCCL's call to the runtime failed"),
            Self::HCCL_E_DRV => (Vendor, "HCCL's call to the driver failed"),
            _ => (Vendor, "failed"),
        }
    }
}
