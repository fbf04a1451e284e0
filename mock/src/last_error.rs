//! The runtime's last error in each thread, and what brings an explanation through torch_npu.

use std::cell::Cell;

use cann_sys::*;

use crate::{
    error::{Fail, Result},
    os,
    settings::as_hardware,
};

thread_local! {
    /// What `aclrtPeekAtLastError` gives.
    static CODE: Cell<i32> = const { Cell::new(ACL_SUCCESS) };
    /// The last failure, if it was a stream's synchronize and its message has not been read.
    static UNREAD_WAIT: Cell<Option<Fail>> = const { Cell::new(None) };
}

/// Notes a failed call. Only the runtime's own codes become the last error: not those of ACL's
/// checks above it, nor HCCL's or an operator's.
pub(crate) fn record(call: &str, fail: &Fail) {
    if matches!(fail.code() / 1000, 107 | 207 | 507) && !fail.is_normal_for(call) {
        CODE.set(fail.code());
    }
    let is_wait = call.starts_with("aclrtSynchronizeStream");
    let _ = UNREAD_WAIT.try_with(|wait| wait.set(is_wait.then(|| fail.clone())));
}

/// Follows the report of a call that the mock lacks.
///
/// torch_npu takes the runtime's "not supported" for an old driver, and goes on as if the call had
/// worked. But it believes the last error over the call's result. So the last error is ACL's other
/// code for "not supported", for which it raises.
pub(crate) fn mark_unmodelled(fail: &Fail) {
    if fail.code() == ACL_ERROR_RT_FEATURE_NOT_SUPPORT {
        CODE.set(ACL_ERROR_FEATURE_UNSUPPORTED);
    }
}

pub(crate) fn message_was_read() {
    let _ = UNREAD_WAIT.try_with(Cell::take);
    // CANN would not have left this code, so it must not be blamed for a later failure.
    if CODE.get() == ACL_ERROR_FEATURE_UNSUPPORTED {
        CODE.set(ACL_SUCCESS);
    }
}

pub(crate) fn peek() -> i32 {
    CODE.get()
}

pub(crate) fn take() -> i32 {
    CODE.replace(ACL_SUCCESS)
}

/// Fails torch_npu's copy after a failed synchronize, in the default mode.
///
/// Its `cpu()` synchronizes, copies whatever the outcome, and raises if either has failed. Only the
/// copy's message goes into the exception.
pub(crate) fn repeat_failed_wait() -> Result {
    match UNREAD_WAIT.try_with(Cell::take) {
        Ok(Some(fail)) if !as_hardware() && os::has_torch_npu() => {
            Err(fail.about("the work before this copy has failed"))
        }
        _ => Ok(()),
    }
}
