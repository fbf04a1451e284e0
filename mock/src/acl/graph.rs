//! Graph capture.

use std::ptr;

use cann_sys::*;

use crate::{
    context::Context,
    entry::{Arg, Bind, Out},
    error::{Fail, Result, cold},
    stream::{
        Stream,
        capture::{Capture, GRAPHS},
    },
};

pub(super) fn install(api: &mut Api) {
    api.aclmdlRICaptureBegin(begin);
    api.aclmdlRICaptureGetInfo(info);
    api.aclmdlRICaptureEnd(|stream, graph: Out<_>| {
        graph.put(Capture::end(&*Stream::current(stream)?)?)
    });
    api.aclmdlRIExecuteAsync(|graph, stream| {
        Capture::graph(graph)?.replay(&*Stream::current(stream)?)
    });
    api.aclmdlRIDestroy(destroy);
    api.aclmdlRICaptureTaskGrpBegin(|stream| Stream::current(stream)?.begin_group());
    api.aclmdlRICaptureTaskGrpEnd(|stream, group: Out<_>| {
        group.put(Stream::current(stream)?.end_group()?)
    });
    api.aclmdlRICaptureTaskUpdateBegin(|stream, group| {
        Stream::current(stream)?.begin_update(group)
    });
    api.aclmdlRICaptureTaskUpdateEnd(|stream| Stream::current(stream)?.end_update());
}

fn destroy(graph: aclmdlRI) -> Result {
    Capture::graph(graph)?.require_context(Context::current()?)?;
    GRAPHS.remove(graph);
    Ok(())
}

fn begin(stream: aclrtStream, mode: aclmdlRICaptureMode) -> Result {
    let stream = Stream::current(stream)?;
    if mode.0 > aclmdlRICaptureMode::ACL_MODEL_RI_CAPTURE_MODE_RELAXED.0 {
        return Err(Fail::invalid(format!("{} is not a capture mode", mode.0)));
    }
    if stream.is_default {
        let message = "a default stream cannot capture; create a stream";
        return Err(Fail::new(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message));
    }
    Capture::begin(&stream, mode)
}

/// Either output may be null.
#[inline]
fn info(stream: aclrtStream, status: *mut aclmdlRICaptureStatus, graph: *mut aclmdlRI) -> Result {
    use aclmdlRICaptureStatus as Status;
    let (state, handle) = match Stream::get(stream)?.capture() {
        None => (Status::ACL_MODEL_RI_CAPTURE_STATUS_NONE, ptr::null_mut()),
        Some(capture) => cold(move || match capture.is_invalidated() {
            true => (
                Status::ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED,
                capture.handle(),
            ),
            false => (Status::ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE, capture.handle()),
        }),
    };
    Out::from_c(status).map_or(Ok(()), |status: Out<Status>| status.put(state))?;
    Out::from_c(graph).map_or(Ok(()), |graph: Out<aclmdlRI>| graph.put(handle))
}
