//! Questions about a communicator, and about the library.

use std::ffi::{CStr, c_char};

use cann_sys::*;

use super::{COMMUNICATORS, Communicator};
use crate::{
    context::Context,
    entry::{Bind, In, Out, c_text},
    error::{Fail, Result},
    onesided::Service,
    platform::Chip,
    settings::{as_hardware, settings},
};

pub(super) fn install(api: &mut Api) {
    api.HcclGetRankId(|comm, rank: Out<_>| rank.put(Service::get(comm)?.rank));
    api.HcclGetRankSize(|comm, size: Out<_>| size.put(Service::get(comm)?.size));
    api.HcclGetCommName(name);
    api.HcclCommGetHandleWithName(find);
    api.HcclGetCommAsyncError(async_error);
    api.HcclGetCommConfigCapability = Some(capability);
    api.HcclGetErrorString = Some(error_string);
}

fn name(comm: HcclComm, name: Out<c_char>) -> Result {
    let field = c_text::<{ COMM_NAME_MAX_LENGTH as usize }>(&Service::get(comm)?.name);
    let length = field.iter().take_while(|&&byte| byte != 0).count();
    // SAFETY: the caller's buffer holds COMM_NAME_MAX_LENGTH bytes.
    unsafe { name.as_ptr().copy_from(field.as_ptr(), length + 1) };
    Ok(())
}

fn find(name: In<c_char>, handle: Out<HcclComm>) -> Result {
    let name = name.text();
    let device = Context::current().map_err(super::runtime)?.device;
    let found = COMMUNICATORS
        .filter(|found| found.comm.options.name == name && found.comm.options.device == device);
    let missing = || {
        Fail::hccl(
            HcclResult::HCCL_E_PARA,
            format!("device {device} has no communicator {name:?}"),
        )
    };
    handle.put(found.first().ok_or_else(missing)?.0)
}

fn async_error(comm: HcclComm, error: Out<HcclResult>) -> Result {
    if let Some(link) = Service::link(comm) {
        return error.put(link.async_error());
    }
    let communicator = Communicator::get(comm)?;
    // It succeeds there, and leaves its output unwritten.
    if settings().chip == Chip::A950 {
        return Ok(());
    }
    // Hardware reports only RDMA errors here, and the mock's collectives use no RDMA.
    let failure = communicator.comm.check().err();
    let Some(cause) = failure.filter(|_| !as_hardware()) else {
        return error.put(HcclResult::HCCL_SUCCESS);
    };
    cause.report("HcclGetCommAsyncError");
    error.put(match cause.code() {
        ACL_ERROR_RT_TASK_TIMEOUT => HcclResult::HCCL_E_TIMEOUT,
        ACL_ERROR_RT_SUSPECT_REMOTE_ERROR | ACL_ERROR_RT_LINK_ERROR => HcclResult::HCCL_E_REMOTE,
        _ => HcclResult::HCCL_E_PARA,
    })
}

extern "C" fn capability() -> u32 {
    settings().release.config_capability(settings().chip)
}

extern "C" fn error_string(code: HcclResult) -> *const c_char {
    const MEANINGS: [&CStr; 25] = [
        c"success",
        c"invalid parameter",
        c"null pointer",
        c"memory error",
        c"internal error",
        c"not supported",
        c"not found",
        c"resource unavailable",
        c"system call failed",
        c"timed out",
        c"cannot open a file",
        c"TCP connection failed",
        c"RoCE connection failed",
        c"TCP transfer failed",
        c"RoCE transfer failed",
        c"runtime call failed",
        c"driver call failed",
        c"profiling call failed",
        c"CCE call failed",
        c"network call failed",
        c"try again",
        c"error on a remote rank",
        c"communicator suspended",
        c"retry failed",
        c"out of memory",
    ];
    MEANINGS
        .get(code.0 as usize)
        .unwrap_or(&c"unknown error")
        .as_ptr()
}
