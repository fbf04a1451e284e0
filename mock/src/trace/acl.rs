//! Records memory, copies, events, waits and graphs.

use std::{
    ffi::{c_char, c_void},
    ptr,
};

use cann_sys::*;
use serde_json::{Value, json};

use super::observe::{Address, Call, Observers, Queue};
use crate::{
    entry::{Arg, In},
    memory::{MemoryLocation, Span},
};

type Pointer = In<*mut c_void>;

pub(super) fn install(on: &mut Observers) {
    let on_device = |call: &Call, address, bytes, _: aclrtMemMallocPolicy| {
        allocate(call, address, bytes, "device")
    };
    on.aclrtMalloc(on_device);
    on.aclrtMallocAlign32(on_device);
    on.aclrtMallocHost(|call, address, bytes| allocate(call, address, bytes, "host"));
    on.aclrtHostRegister(
        |call, address: Address, bytes: u64, _: aclrtHostRegisterType, _: Address| {
            call.at_return(
                "alloc",
                json!({"span": [address.0, bytes], "memory": "host"}),
            );
        },
    );
    on.aclrtMapMem(
        |call, address: Address, bytes: usize, _: usize, _: Address, _: u64| {
            call.at_return(
                "alloc",
                json!({"span": [address.0, bytes], "memory": "mapped"}),
            );
        },
    );
    on.aclrtFree(free);
    on.aclrtFreeHost(free);
    on.aclrtHostUnregister(free);
    on.aclrtUnmapMem(free);

    on.aclrtMemcpy(|call, to, _: usize, from, bytes, _: aclrtMemcpyKind| {
        call.at_entry("copy", copy(to, from, bytes))
    });
    on.aclrtMemset(|call, to, _: usize, _: i32, bytes| call.at_entry("copy", fill(to, bytes)));
    on.aclrtMemcpyAsync(copy_async);
    on.aclrtMemsetAsync(|call, to, _: usize, _: i32, bytes, queue: Queue| {
        call.at_entry("work", queue.with(fill(to, bytes)))
    });
    on.hcclMockLaunchKernel(kernel);
    on.aclrtLaunchHostFunc(|call, queue, _: aclrtHostFunc, _: Address| callback(call, queue));
    on.aclrtLaunchCallback(
        |call, _: aclrtCallback, _: Address, _: aclrtCallbackBlockType, queue| {
            callback(call, queue)
        },
    );

    on.aclrtRecordEvent(|call, event, queue: Queue| {
        call.at_entry("record", queue.with(named(event)))
    });
    on.aclrtStreamWaitEvent(|call, queue: Queue, event| {
        call.at_entry("wait", queue.with(named(event)))
    });
    // A word that is written before it is waited for orders two streams as an event does.
    on.aclrtValueWrite(|call, word, _: u64, _: u32, queue: Queue| {
        call.at_entry("record", queue.with(named(word)))
    });
    on.aclrtValueWait(|call, word, _: u64, _: u32, queue: Queue| {
        call.at_entry("wait", queue.with(named(word)))
    });
    on.aclrtSynchronizeEvent(sync_event);
    on.aclrtSynchronizeEventWithTimeout(|call, event, _: i32| sync_event(call, event));
    on.aclrtQueryEventStatus(|call, event, status: In<aclrtEventRecordedStatus>| {
        if *status.get() == aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_COMPLETE {
            sync_event(call, event);
        }
    });
    on.aclrtSynchronizeStream(sync_stream);
    on.aclrtSynchronizeStreamWithTimeout(|call, queue, _: i32| sync_stream(call, queue));
    on.aclrtStreamQuery(|call, queue, status: In<aclrtStreamStatus>| {
        if *status.get() == aclrtStreamStatus::ACL_STREAM_STATUS_COMPLETE {
            sync_stream(call, queue);
        }
    });
    on.aclrtSynchronizeDevice(|call| call.at_return("sync", json!({})));
    on.aclrtSynchronizeDeviceWithTimeout(|call, _: i32| call.at_return("sync", json!({})));
    let destroy = |call: &Call, queue: Queue| call.at_return("end_stream", of(&queue));
    on.aclrtDestroyStream(destroy);
    on.aclrtDestroyStreamForce(destroy);

    on.aclmdlRICaptureBegin(|call, queue: Queue, _: aclmdlRICaptureMode| {
        call.at_entry("capture", queue.with(json!({})))
    });
    on.aclmdlRICaptureEnd(|call, queue: Queue, graph: Pointer| {
        call.at_entry("graph", queue.with(json!({"graph": graph.get().addr()})));
    });
    on.aclmdlRIExecuteAsync(|call, graph: Address, queue: Queue| {
        call.at_entry("replay", queue.with(json!({"graph": graph.0})))
    });
}

fn allocate(call: &Call, address: Pointer, bytes: usize, memory: &str) {
    call.at_return(
        "alloc",
        json!({"span": [address.get().addr(), bytes], "memory": memory}),
    );
}

fn free(call: &Call, address: Address) {
    call.at_entry(
        "free",
        json!({"address": address.0, "detail": format!("{:#x}", address.0)}),
    );
}

/// `None` for pageable memory.
fn place(address: Address) -> Option<MemoryLocation> {
    let span = Span::find(ptr::without_provenance(address.0 as usize), 1);
    span.ok().flatten().map(|span| span.location)
}

fn copy(to: Address, from: Address, bytes: usize) -> Value {
    let [source, target] = [from, to].map(|end| match place(end) {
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
    queue: Queue,
) {
    call.at_entry("work", queue.with(copy(to, from, bytes)));
    // With pageable memory the call returns only when the copy is done.
    if place(to).and(place(from)).is_none() {
        sync_stream(call, queue);
    }
}

#[allow(clippy::too_many_arguments)]
fn kernel(
    call: &Call,
    queue: Queue,
    name: *const c_char,
    accesses: *const hcclMockAccess,
    count: u32,
    _: hcclMockKernel,
    _: aclrtCallback,
    _: Address,
) {
    let list: Option<In<hcclMockAccess>> = Arg::from_c(accesses);
    // SAFETY: the array holds `count` accesses.
    let declared = list
        .as_ref()
        .map_or(&[][..], |list| unsafe { list.array(count as usize) });
    let spans = |wanted: fn(&hcclMockAccess) -> u32| -> Value {
        let chosen = declared.iter().filter(|access| wanted(access) != 0);
        chosen
            .map(|access| json!([access.addr.addr(), access.size]))
            .collect()
    };
    let name = In::from_c(name).map_or_else(String::new, |name: In<c_char>| name.text().into());
    let fields =
        json!({"detail": name, "reads": spans(|it| it.reads), "writes": spans(|it| it.writes)});
    call.at_entry("work", queue.with(fields));
}

fn callback(call: &Call, queue: Queue) {
    call.at_entry("work", queue.with(json!({})));
}

fn named(event: Address) -> Value {
    json!({"event": event.0})
}

fn of(queue: &Queue) -> Value {
    queue.with(json!({"detail": format!("stream {}", queue.id())}))
}

pub(super) fn sync_event(call: &Call, event: Address) {
    call.at_return("sync", named(event));
}

pub(super) fn sync_stream(call: &Call, queue: Queue) {
    call.at_return("sync", of(&queue));
}
