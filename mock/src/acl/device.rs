//! Devices and contexts.

use std::{ptr, time::Instant};

use cann_sys::*;

use crate::{
    context::{Context, device},
    entry::{Bind, Out},
    error::{Fail, Result},
    platform::{Cores, Release},
    settings::settings,
    stream::{STREAMS, Stream},
};

pub(super) fn install(api: &mut Api) {
    api.aclrtGetDeviceInfo(information);
    api.aclGetDeviceCapability(capability);
    api.aclrtGetPrimaryCtxState(default_context_state);
    api.aclrtGetDeviceCount(count);
    api.aclrtSetDevice(|id| Context::retain_default(device(id)?).map(Context::select));
    api.aclrtResetDevice(|id| Context::release_default(device(id)?, 1));
    api.aclrtResetDeviceForce(|id| Context::release_default(device(id)?, u64::MAX));
    api.aclrtGetDevice(|id: Out<_>| id.put(Context::current()?.device as i32));
    api.aclrtCreateContext(create_context);
    api.aclrtDestroyContext(destroy_context);
    api.aclrtGetCurrentContext(current_context);
    api.aclrtSetCurrentContext(|context| named(context).map(Context::select));
    api.aclrtGetPhyDevIdByLogicDevId(physical_id);
    api.aclrtGetLogicDevIdByUserDevId(physical_id);
    api.aclrtGetLogicDevIdByPhyDevId(logical_id);
    api.aclrtSetDeviceSatMode(overflow_mode);
    api.aclrtQueryDeviceStatus(status);
    api.aclrtSynchronizeDevice(|| synchronize(-1));
    api.aclrtSynchronizeDeviceWithTimeout(synchronize);
    api.aclrtDeviceTaskAbort(abort_tasks);
}

fn count(count: Out<u32>) -> Result {
    match &settings().no_device {
        Some(cause) => Err(cause.clone()),
        None => count.put(settings().visible.len() as u32),
    }
}

#[inline]
fn current_context(handle: Out<aclrtContext>) -> Result {
    match Context::current() {
        Ok(context) => handle.put(context.handle()),
        Err(fail)
            if fail.code() == ACL_ERROR_RT_CONTEXT_NULL && settings().release == Release::V8_5 =>
        {
            handle.put(ptr::null_mut())
        }
        Err(fail) => Err(fail),
    }
}

#[inline]
fn named(context: aclrtContext) -> Result<Context> {
    if context.is_null() {
        return Err(Fail::new(ACL_ERROR_INVALID_PARAM, "context is null"));
    }
    Context::from_handle(context)
}

fn create_context(handle: Out<aclrtContext>, id: i32) -> Result {
    let device = device(id)?;
    // A context's default stream counts against the device's limit.
    Stream::reserve(device)?;
    let context = Context::create(device).inspect_err(|_| Stream::unreserve(device))?;
    context.select();
    handle.put(context.handle())
}

fn destroy_context(handle: aclrtContext) -> Result {
    let context = named(handle)?;
    if context.is_default() {
        return Err(Fail::invalid(
            "a default context is released by aclrtResetDevice",
        ));
    }
    context.destroy()?;
    Stream::unreserve(context.device);
    Ok(())
}

fn default_context_state(id: i32, flags: *mut u32, is_active: Out<i32>) -> Result {
    if !flags.is_null() {
        return Err(Fail::new(ACL_ERROR_INVALID_PARAM, "flags must be null"));
    }
    is_active.put(Context::has_default(device(id)?).into())
}

fn physical_id(logical: i32, physical: Out<i32>) -> Result {
    physical.put(settings().visible[device(logical)? as usize] as i32)
}

fn logical_id(physical: i32, logical: Out<i32>) -> Result {
    let found = settings()
        .visible
        .iter()
        .position(|&id| id as i32 == physical);
    let hidden = || {
        Fail::new(
            ACL_ERROR_RT_INVALID_DEVICEID,
            format!("physical device {physical} is not visible"),
        )
    };
    logical.put(found.ok_or_else(hidden)? as i32)
}

fn status(id: i32, status: Out<aclrtDeviceStatus>) -> Result {
    device(id)?;
    status.put(aclrtDeviceStatus::ACL_RT_DEVICE_STATUS_NORMAL)
}

fn overflow_mode(mode: aclrtFloatOverflowMode) -> Result {
    Context::current()?;
    match mode {
        aclrtFloatOverflowMode::ACL_RT_OVERFLOW_MODE_INFNAN => Ok(()),
        _ => Err(Fail::new(
            ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            "the mock's floats overflow to infinity, and cannot saturate",
        )),
    }
}

fn synchronize(milliseconds: i32) -> Result {
    let timeout = super::timeout(milliseconds)?;
    let context = Context::current()?;
    let start = Instant::now();
    let streams = STREAMS.filter(|stream| stream.context == context);
    let outcomes = streams.iter().map(|(_, stream)| {
        stream.synchronize(timeout.map(|timeout| timeout.saturating_sub(start.elapsed())))
    });
    // Every stream is waited for, even after one has failed.
    outcomes.collect::<Vec<_>>().into_iter().collect()
}

fn abort_tasks(id: i32, _timeout: u32) -> Result {
    let device = device(id)?;
    if !settings().chip.aborts_streams() {
        let message = "this chip cannot abort a device's tasks; reset the device";
        return Err(Fail::new(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message));
    }
    crate::hccl::suspend(device);
    for (_, stream) in STREAMS.filter(|stream| stream.device() == device) {
        stream.restart();
    }
    Context::recover_all(device);
    Ok(())
}

/// The host is one server, in one super pod.
fn information(id: u32, attribute: aclrtDevAttr, value: Out<i64>) -> Result {
    let device = device(id.cast_signed())?;
    value.put(match attribute {
        aclrtDevAttr::ACL_DEV_ATTR_AICPU_CORE_NUM => cores().ai_cpus,
        aclrtDevAttr::ACL_DEV_ATTR_AICORE_CORE_NUM => cores().ai_cores,
        aclrtDevAttr::ACL_DEV_ATTR_VECTOR_CORE_NUM => cores().vector_cores,
        aclrtDevAttr::ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE => settings().chip.memory() as i64,
        aclrtDevAttr::ACL_DEV_ATTR_SUPER_POD_DEVICE_ID => {
            settings().visible[device as usize].into()
        }
        aclrtDevAttr::ACL_DEV_ATTR_SUPER_POD_SERVER_ID
        | aclrtDevAttr::ACL_DEV_ATTR_SUPER_POD_ID => 0,
        other => {
            let message = format!("the mock has no attribute {}", other.0);
            return Err(Fail::new(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message));
        }
    })
}

fn cores() -> Cores {
    Cores::of(settings().chip, &settings().soc)
}

fn capability(id: u32, kind: aclDeviceInfo, value: Out<i64>) -> Result {
    let invalid = |message: &str| Fail::new(ACL_ERROR_INVALID_PARAM, message);
    device(id.cast_signed()).map_err(|fail| invalid(fail.message()))?;
    value.put(match kind {
        aclDeviceInfo::ACL_DEVICE_INFO_AI_CORE_NUM => cores().ai_cores,
        aclDeviceInfo::ACL_DEVICE_INFO_VECTOR_CORE_NUM => cores().vector_cores,
        aclDeviceInfo::ACL_DEVICE_INFO_L2_SIZE => cores().l2_bytes,
        _ => return Err(invalid(&format!("deviceInfo is {}; use 0 to 2", kind.0))),
    })
}
