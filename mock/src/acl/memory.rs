//! Allocation, copies and fills.

use std::{ffi::c_void, ptr, sync::Arc};

use cann_sys::*;

use crate::{
    context::Context,
    entry::{Bind, In, Out},
    error::{Fail, Result},
    faults, last_error,
    memory::{MemoryLocation, Span, heap},
    settings::settings,
    stream::{Stream, Task, capture},
};

pub(super) fn install(api: &mut Api) {
    api.aclrtMalloc(allocate_on_device);
    api.aclrtMallocAlign32(allocate_on_device);
    api.aclrtMallocHost(|address, bytes| allocate(address, bytes, |_| MemoryLocation::Host));
    api.aclrtFree(|address| free(address, false));
    api.aclrtFreeHost(|address| free(address, true));
    api.aclrtGetMemInfo(memory_info);
    api.aclrtMemcpy(copy);
    api.aclrtMemcpyAsync(copy_async);
    api.aclrtMemset(fill);
    api.aclrtMemsetAsync(fill_async);
    api.aclrtPointerGetAttributes(attributes);
}

fn free(address: Out<c_void>, pinned: bool) -> Result {
    crate::onesided::revoke_on_free(address.as_ptr());
    heap()?.free(address.as_ptr(), pinned)
}

fn allocate_on_device(address: Out<*mut c_void>, bytes: usize, _: aclrtMemMallocPolicy) -> Result {
    allocate(address, bytes, MemoryLocation::Device)
}

fn allocate(
    address: Out<*mut c_void>,
    bytes: usize,
    location: fn(u32) -> MemoryLocation,
) -> Result {
    if bytes == 0 {
        return Err(Fail::new(ACL_ERROR_INVALID_PARAM, "the size is 0"));
    }
    let heap = heap()?;
    let location = location(Context::current()?.device);
    if let MemoryLocation::Device(device) = location {
        faults::inject_at_allocation(device, heap.used(device).saturating_add(bytes))?;
    }
    address.put(heap.allocate(location, bytes)?)
}

fn memory_info(_: aclrtMemAttr, free: Out<usize>, total: Out<usize>) -> Result {
    let memory = settings().chip.memory();
    free.put(memory - heap()?.used(Context::current()?.device))?;
    total.put(memory)
}

fn attributes(address: In<c_void>, attributes: Out<aclrtPtrAttributes>) -> Result {
    use aclrtMemLocationType as Location;
    let (id, type_) = match Span::find(address.as_ptr(), 1)?.map(|span| span.location) {
        Some(MemoryLocation::Device(device)) => (device, Location::ACL_MEM_LOCATION_TYPE_DEVICE),
        Some(MemoryLocation::Host) => (0, Location::ACL_MEM_LOCATION_TYPE_HOST),
        None => (0, Location::ACL_MEM_LOCATION_TYPE_UNREGISTERED),
    };
    attributes.put(aclrtPtrAttributes {
        location: aclrtMemLocation { id, type_ },
        pageSize: rustix::param::page_size() as u32,
        rsv: [0; 4],
    })
}

#[inline]
fn check_count(count: usize, room: usize) -> Result {
    if (1..=room).contains(&count) {
        return Ok(());
    }
    check_unusual_count(count, room)
}

#[cold]
fn check_unusual_count(count: usize, room: usize) -> Result {
    if count > room {
        return Err(Fail::invalid(format!(
            "the count is {count}, but the destination holds {room} bytes"
        )));
    }
    if count == 0 && !settings().release.copies_zero_bytes() {
        return Err(Fail::invalid("the count is 0"));
    }
    Ok(())
}

/// One end of a copy. Ordinary host memory has no span.
pub(super) struct CopyEnd {
    pub(super) host: *mut u8,
    pub(super) span: Option<Span>,
}

impl CopyEnd {
    #[inline(always)]
    pub(super) fn new(address: *const c_void, bytes: usize) -> Result<Self> {
        let span = Span::find(address, bytes)?;
        Ok(Self {
            host: span.map_or(address.cast_mut().cast(), |span| span.host),
            span,
        })
    }

    #[inline]
    pub(super) fn is_on_device(&self) -> bool {
        matches!(self.location(), Some(MemoryLocation::Device(_)))
    }

    #[inline]
    fn location(&self) -> Option<MemoryLocation> {
        self.span.as_ref().map(|span| span.location)
    }
}

/// Checks a copy, and returns its destination and source.
#[inline(always)]
fn ends(
    to: Out<c_void>,
    room: usize,
    from: In<c_void>,
    count: usize,
    kind: aclrtMemcpyKind,
) -> Result<[CopyEnd; 2]> {
    check_count(count, room)?;
    let to = CopyEnd::new(to.as_ptr(), count).map_err(|fail| fail.about("dst"))?;
    let from = CopyEnd::new(from.as_ptr(), count).map_err(|fail| fail.about("src"))?;
    check_kind(&to, &from, count, kind)?;
    Ok([to, from])
}

/// Checks that `kind` describes the two ends, and that their devices reach each other.
#[inline(always)]
pub(super) fn check_kind(
    to: &CopyEnd,
    from: &CopyEnd,
    count: usize,
    kind: aclrtMemcpyKind,
) -> Result {
    use aclrtMemcpyKind as Kind;
    let actual = [from.is_on_device(), to.is_on_device()];
    let stated = match kind {
        Kind::ACL_MEMCPY_HOST_TO_HOST => [false, false],
        Kind::ACL_MEMCPY_HOST_TO_DEVICE | Kind::ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE => [false, true],
        Kind::ACL_MEMCPY_DEVICE_TO_HOST => [true, false],
        Kind::ACL_MEMCPY_DEVICE_TO_DEVICE
        | Kind::ACL_MEMCPY_INNER_DEVICE_TO_DEVICE
        | Kind::ACL_MEMCPY_INTER_DEVICE_TO_DEVICE => [true, true],
        Kind::ACL_MEMCPY_DEFAULT => actual,
        _ => return Err(unknown_kind(kind)),
    };
    if stated != actual && count > 0 {
        return Err(wrong_kind(stated, actual));
    }
    match [to.location(), from.location()] {
        [
            Some(MemoryLocation::Device(a)),
            Some(MemoryLocation::Device(b)),
        ] if a != b => super::peer::require_access(a, b),
        _ => Ok(()),
    }
}

#[cold]
fn unknown_kind(kind: aclrtMemcpyKind) -> Fail {
    let message = format!("{} is not a kind of copy", kind.0);
    Fail::new(ACL_ERROR_INVALID_PARAM, message)
}

/// Each says whether the source and the destination are on a device.
#[cold]
fn wrong_kind(stated: [bool; 2], actual: [bool; 2]) -> Fail {
    let name = |ends: [bool; 2]| {
        ends.map(|device| if device { "device" } else { "host" })
            .join(" to ")
    };
    Fail::invalid(format!(
        "the kind is {}, but the pointers are {}",
        name(stated),
        name(actual)
    ))
}

fn copy(
    to: Out<c_void>,
    room: usize,
    from: In<c_void>,
    count: usize,
    kind: aclrtMemcpyKind,
) -> Result {
    capture::refuse_synchronous_call(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT)?;
    last_error::repeat_failed_wait()?;
    let [to, from] = ends(to, room, from, count, kind)?;
    // SAFETY: each end is a checked span, or host memory that the caller vouches for.
    unsafe { ptr::copy(from.host, to.host, count) };
    Ok(())
}

#[inline]
fn copy_async(
    to: Out<c_void>,
    room: usize,
    from: In<c_void>,
    count: usize,
    kind: aclrtMemcpyKind,
    stream: aclrtStream,
) -> Result {
    let stream = Stream::current(stream)?;
    if kind == aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_HOST {
        return Err(Fail::new(
            ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            "a stream cannot copy from host to host",
        ));
    }
    let [to, from] = ends(to, room, from, count, kind)?;
    if let (Some(to), Some(from)) = (to.span, from.span) {
        return stream.submit_with(move || Task::Copy { to, from });
    }
    await_pageable_copy(&stream)?;
    // SAFETY: each end is a checked span, or host memory that the caller vouches for.
    unsafe { ptr::copy(from.host, to.host, count) };
    Ok(())
}

/// A stream's copy of pageable memory first waits for the stream, with no timeout.
#[inline(never)]
pub(super) fn await_pageable_copy(stream: &Arc<Stream>) -> Result {
    let captured = stream.refuse_if_capturing("given a copy of host memory that is not pinned");
    captured.map_err(|fail| Fail::invalid(fail.message()))?;
    stream.synchronize(None)?;
    capture::refuse_synchronous_call(ACL_ERROR_RT_CAPTURE_MODE_BLOCK_ASYNC)
}

fn filled(to: Out<c_void>, room: usize, count: usize) -> Result<Span> {
    check_count(count, room)?;
    let span = Span::find(to.as_ptr(), count)?;
    span.ok_or_else(|| {
        Fail::invalid(format!(
            "{:p} is neither device nor pinned memory",
            to.as_ptr()
        ))
    })
}

fn fill(to: Out<c_void>, room: usize, value: i32, count: usize) -> Result {
    capture::refuse_synchronous_call(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT)?;
    // SAFETY: the span is mapped, and holds `count` bytes.
    unsafe {
        filled(to, room, count)?
            .host
            .write_bytes(value as u8, count)
    };
    Ok(())
}

fn fill_async(
    to: Out<c_void>,
    room: usize,
    value: i32,
    count: usize,
    stream: aclrtStream,
) -> Result {
    Stream::current(stream)?.submit(Task::Fill {
        to: filled(to, room, count)?,
        byte: value as u8,
    })
}
