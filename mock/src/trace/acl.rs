//! Records memory, copies, events, waits and graphs.

use std::{ffi::c_void, ptr};

use cann_sys::*;
use serde_json::{Value, json};

use super::observe::{Address, Call, Observers, StreamArg};
use crate::{
    entry::In,
    memory::{MemoryLocation, Span},
    os,
};

/// Keeps a line of the trace well below the length that the checker reads.
const ROWS_PER_RECORD: usize = 1 << 16;

type Pointer = In<*mut c_void>;

pub(super) fn install(observers: &mut Observers) {
    observers.aclrtMalloc(|call, address, bytes, _: aclrtMemMallocPolicy| {
        allocate(call, address, bytes, "device")
    });
    observers.aclrtMallocAlign32(|call, address, bytes, _: aclrtMemMallocPolicy| {
        let mut fields = allocation(address, bytes, "device");
        // torch_npu's allocators get their blocks by this call.
        if os::has_torch_npu() {
            fields["torch"] = true.into();
        }
        call.at_return("alloc", fields);
    });
    observers.aclrtMallocHost(|call, address, bytes| allocate(call, address, bytes, "host"));
    observers.aclrtHostRegister(
        |call, address: Address, bytes: u64, _: aclrtHostRegisterType, _: Address| {
            call.at_return(
                "alloc",
                json!({"span": [address.0, bytes], "memory": "host"}),
            );
        },
    );
    observers.aclrtMapMem(
        |call, address: Address, bytes: usize, _: usize, _: Address, _: u64| {
            call.at_return(
                "alloc",
                json!({"span": [address.0, bytes], "memory": "mapped"}),
            );
        },
    );
    observers.aclrtFree(free);
    observers.aclrtFreeHost(free);
    observers.aclrtHostUnregister(free);
    observers.aclrtUnmapMem(free);

    observers.aclrtMemcpy(|call, to, _: usize, from, bytes, _: aclrtMemcpyKind| {
        call.at_entry("copy", copy(to, from, bytes))
    });
    observers
        .aclrtMemset(|call, to, _: usize, _: i32, bytes| call.at_entry("copy", fill(to, bytes)));
    observers.aclrtMemcpyAsync(copy_async);
    observers.aclrtMemcpy2dAsync(copy_rows);
    observers.aclrtMemsetAsync(|call, to, _: usize, _: i32, bytes, stream: StreamArg| {
        call.at_entry("work", stream.add_to(fill(to, bytes)))
    });
    observers
        .aclrtLaunchHostFunc(|call, stream, _: aclrtHostFunc, _: Address| callback(call, stream));
    observers.aclrtLaunchCallback(
        |call, _: aclrtCallback, _: Address, _: aclrtCallbackBlockType, stream| {
            callback(call, stream)
        },
    );

    observers.aclrtRecordEvent(|call, event, stream: StreamArg| {
        call.at_entry("record", stream.add_to(event_fields(event)))
    });
    observers.aclrtStreamWaitEvent(|call, stream: StreamArg, event| {
        call.at_entry("wait", stream.add_to(event_fields(event)))
    });
    // A word that is written before it is waited for orders two streams as an event does.
    observers.aclrtValueWrite(|call, word, _: u64, _: u32, stream: StreamArg| {
        call.at_entry("record", stream.add_to(event_fields(word)))
    });
    observers.aclrtValueWait(|call, word, _: u64, _: u32, stream: StreamArg| {
        call.at_entry("wait", stream.add_to(event_fields(word)))
    });
    observers.aclrtSynchronizeEvent(sync_event);
    observers.aclrtSynchronizeEventWithTimeout(|call, event, _: i32| sync_event(call, event));
    observers.aclrtQueryEventStatus(|call, event, status: In<aclrtEventRecordedStatus>| {
        if *status.get() == aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_COMPLETE {
            sync_event(call, event);
        }
    });
    observers.aclrtSynchronizeStream(sync_stream);
    observers.aclrtSynchronizeStreamWithTimeout(|call, stream, _: i32| sync_stream(call, stream));
    observers.aclrtStreamQuery(|call, stream, status: In<aclrtStreamStatus>| {
        if *status.get() == aclrtStreamStatus::ACL_STREAM_STATUS_COMPLETE {
            sync_stream(call, stream);
        }
    });
    observers.aclrtSynchronizeDevice(|call| call.at_return("sync", json!({})));
    observers.aclrtSynchronizeDeviceWithTimeout(|call, _: i32| call.at_return("sync", json!({})));
    let destroy =
        |call: &Call, stream: StreamArg| call.at_return("end_stream", sync_fields(&stream));
    observers.aclrtDestroyStream(destroy);
    observers.aclrtDestroyStreamForce(destroy);

    observers.aclmdlRICaptureBegin(|call, stream: StreamArg, _: aclmdlRICaptureMode| {
        call.at_entry("capture", stream.add_to(json!({})))
    });
    observers.aclmdlRICaptureEnd(|call, stream: StreamArg, graph: Pointer| {
        call.at_entry("graph", stream.add_to(json!({"graph": graph.get().addr()})));
    });
    observers.aclmdlRIExecuteAsync(|call, graph: Address, stream: StreamArg| {
        call.at_entry("replay", stream.add_to(json!({"graph": graph.0})))
    });
}

fn allocation(address: Pointer, bytes: usize, memory: &str) -> Value {
    json!({"span": [address.get().addr(), bytes], "memory": memory})
}

fn allocate(call: &Call, address: Pointer, bytes: usize, memory: &str) {
    call.at_return("alloc", allocation(address, bytes, memory));
}

fn free(call: &Call, address: Address) {
    call.at_entry(
        "free",
        json!({"address": address.0, "detail": format!("{:#x}", address.0)}),
    );
}

/// `None` for pageable memory.
fn location(address: Address) -> Option<MemoryLocation> {
    let span = Span::find(ptr::without_provenance(address.0 as usize), 1);
    span.ok().flatten().map(|span| span.location)
}

fn copy(to: Address, from: Address, bytes: usize) -> Value {
    let [source, target] = [from, to].map(|end| match location(end) {
        Some(MemoryLocation::Host) | None => "host",
        Some(_) => "device",
    });
    let detail = format!("{bytes} bytes, {source} to {target}");
    json!({"detail": detail, "reads": [[from.0, bytes]], "writes": [[to.0, bytes]]})
}

fn fill(to: Address, bytes: usize) -> Value {
    json!({"detail": format!("{bytes} bytes"), "writes": [[to.0, bytes]]})
}

fn copy_async(
    call: &Call,
    to: Address,
    _: usize,
    from: Address,
    bytes: usize,
    _: aclrtMemcpyKind,
    stream: StreamArg,
) {
    call.at_entry("work", stream.add_to(copy(to, from, bytes)));
    // With pageable memory the call returns only when the copy is done.
    if location(to).and(location(from)).is_none() {
        sync_stream(call, stream);
    }
}

/// Each row is a range of its own, since other work may use the gaps between them.
#[allow(clippy::too_many_arguments)]
fn copy_rows(
    call: &Call,
    to: Address,
    to_pitch: usize,
    from: Address,
    from_pitch: usize,
    width: usize,
    height: usize,
    _: aclrtMemcpyKind,
    stream: StreamArg,
) {
    for first in (0..height).step_by(ROWS_PER_RECORD) {
        let rows = |start: Address, pitch: usize| -> Value {
            let rows = first..height.min(first + ROWS_PER_RECORD);
            rows.map(|row| json!([start.0 + (row * pitch) as u64, width]))
                .collect()
        };
        let fields = json!({
            "detail": format!("{height} rows of {width} bytes"),
            "reads": rows(from, from_pitch),
            "writes": rows(to, to_pitch),
        });
        call.at_entry("work", stream.add_to(fields));
    }
    if location(to).and(location(from)).is_none() {
        sync_stream(call, stream);
    }
}

fn callback(call: &Call, stream: StreamArg) {
    call.at_entry("work", stream.add_to(json!({})));
}

fn event_fields(event: Address) -> Value {
    json!({"event": event.0})
}

fn sync_fields(stream: &StreamArg) -> Value {
    stream.add_to(json!({"detail": format!("stream {}", stream.id())}))
}

pub(super) fn sync_event(call: &Call, event: Address) {
    call.at_return("sync", event_fields(event));
}

pub(super) fn sync_stream(call: &Call, stream: StreamArg) {
    call.at_return("sync", sync_fields(&stream));
}
