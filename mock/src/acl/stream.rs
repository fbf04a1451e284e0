//! Streams.

use std::ffi::c_void;

use cann_sys::*;

use crate::{
    context::Context,
    entry::{Bind, In, Out},
    error::{Fail, Result},
    platform::Chip,
    settings::settings,
    stream::{Stream, Value},
};

pub(super) fn install(api: &mut Api) {
    api.aclrtCreateStream(create);
    api.aclrtCreateStreamWithConfig(|stream, _priority: u32, _flags: u32| create(stream));
    api.aclrtCtxGetCurrentDefaultStream(|stream: Out<_>| {
        stream.put(Context::current()?.default_stream()?)
    });
    api.aclrtDestroyStream(|stream| destroy(stream, false));
    api.aclrtDestroyStreamForce(|stream| destroy(stream, true));
    api.aclrtGetStreamAvailableNum(|count: Out<_>| {
        count.put(Stream::available(Context::current()?.device))
    });
    api.aclrtSetStreamAttribute(set_attribute);
    api.aclrtSetStreamFailureMode(set_failure_mode);
    api.aclrtStreamAbort(abort);
    api.aclrtStreamGetId(|stream, id: Out<_>| id.put(Stream::get(stream)?.id as i32));
    api.aclrtStreamQuery(query);
    api.aclrtSynchronizeStream(|stream| Stream::get(stream)?.synchronize(None));
    api.aclrtSynchronizeStreamWithTimeout(|stream, timeout| {
        Stream::get(stream)?.synchronize(super::timeout(timeout)?)
    });
    api.aclrtValueWait(|word: Out<c_void>, value, condition, stream| {
        let stream = Stream::current(stream)?;
        Value::new(word.as_ptr(), value, &stream)?.queue_wait(condition, &stream)
    });
    api.aclrtValueWrite(write_value);
}

fn create(stream: Out<aclrtStream>) -> Result {
    stream.put(Stream::create(Context::current()?, false)?)
}

fn destroy(handle: aclrtStream, force: bool) -> Result {
    if handle.is_null() {
        return Err(Fail::new(ACL_ERROR_INVALID_PARAM, "stream is null"));
    }
    let stream = Stream::current(handle)?;
    stream.refuse_if_capturing("destroyed")?;
    if stream.is_default {
        return Err(Fail::invalid(
            "a default stream is destroyed with its context",
        ));
    }
    Stream::destroy(handle, force);
    Ok(())
}

fn abort(stream: aclrtStream) -> Result {
    let stream = Stream::current(stream)?;
    if !settings().chip.aborts_streams() {
        return Err(Fail::new(
            ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            format!("{stream} runs on, since this chip cannot abort a stream"),
        ));
    }
    stream.abort(ACL_ERROR_RT_STREAM_ABORT);
    Ok(())
}

fn set_failure_mode(handle: aclrtStream, mode: u64) -> Result {
    let refuse = |message| Err(Fail::new(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message));
    if handle.is_null() && settings().chip == Chip::P310 {
        return refuse("this chip takes no mode for the null stream");
    }
    let stream = Stream::current(handle)?;
    if mode & 1 == u64::from(ACL_STOP_ON_FAILURE) {
        stream.set_stop_mode();
    } else if stream.was_asked_to_stop() {
        return refuse("stop mode cannot be undone");
    }
    Ok(())
}

/// But for the failure mode, the attributes serve only the profiler and saturating floats.
fn set_attribute(
    stream: aclrtStream,
    attribute: aclrtStreamAttr,
    value: In<aclrtStreamAttrValue>,
) -> Result {
    if attribute == aclrtStreamAttr::ACL_STREAM_ATTR_FAILURE_MODE {
        // SAFETY: the attribute says which member the caller has set.
        return set_failure_mode(stream, unsafe { value.get().failureMode });
    }
    Stream::current(stream)?;
    match attribute {
        aclrtStreamAttr::ACL_STREAM_ATTR_USER_CUSTOM_TAG => Ok(()),
        aclrtStreamAttr::ACL_STREAM_ATTR_FLOAT_OVERFLOW_CHECK
        | aclrtStreamAttr::ACL_STREAM_ATTR_CACHE_OP_INFO => {
            // SAFETY: both of these attributes' members are the union's first 32 bits.
            match unsafe { value.get().overflowSwitch } {
                0 | 1 => Ok(()),
                other => Err(Fail::invalid(format!("the switch is {other}; use 0 or 1"))),
            }
        }
        _ => Err(Fail::invalid(format!(
            "stmAttrType is {}; use 1 to 4",
            attribute.0
        ))),
    }
}

fn write_value(word: Out<c_void>, value: u64, flag: u32, stream: aclrtStream) -> Result {
    if flag != 0 {
        return Err(Fail::invalid(format!("the flag is {flag}, but must be 0")));
    }
    let stream = Stream::current(stream)?;
    Value::new(word.as_ptr(), value, &stream)?.queue_write(&stream)
}

fn query(stream: aclrtStream, status: Out<aclrtStreamStatus>) -> Result {
    status.put(if Stream::get(stream)?.is_idle()? {
        aclrtStreamStatus::ACL_STREAM_STATUS_COMPLETE
    } else {
        aclrtStreamStatus::ACL_STREAM_STATUS_NOT_READY
    })
}
