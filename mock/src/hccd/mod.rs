//! The nine calls of `libhccd.so`: tagged messages between host buffers.
//!
//! As in the real library, a send posts only a header. The receiver then reads the sender's memory
//! and acknowledges it, so a send cannot finish before it is received.

mod comm;
mod nic;
mod outgoing;
mod table;
mod wire;

use std::{
    collections::HashSet,
    ffi::{c_char, c_int, c_void},
    hash::{DefaultHasher, Hash, Hasher},
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use cann_sys::{
    Api, CommAttr, HcclComm, HcclDataType, HcclMessage, HcclRequest, HcclResult, HcclStatus,
    WorkMode,
};
use comm::{HccdComm, Progress, TaggedMessage};
use nic::CHECKSUM;
use parking_lot::Mutex;
use wire::MessageHeader;

use crate::{
    entry::{Bind, In, Out},
    error::{Fail, Result},
    handle::Handles,
    platform::Chip,
    reduce::{size_of_type, type_name},
    settings::settings,
};

static COMMS: Handles<Mutex<HccdComm>> = Handles::new(20);
static MESSAGES: Handles<Pending> = Handles::new(21);
static REQUESTS: Handles<Pending> = Handles::new(22);

/// What an `HcclMessage` or an `HcclRequest` stands for.
struct Pending {
    comm: usize,
    transfer: TaggedMessage,
}

pub(crate) fn install(api: &mut Api) {
    api.HcclInitComm(init);
    api.HcclFinalizeComm(finalize);
    api.HcclRegisterMemory(register);
    api.HcclUnregisterMemory(unregister);
    api.HcclIsend(send);
    api.HcclImprobe(probe);
    api.HcclGetCount(get_count);
    api.HcclImrecv(receive);
    api.HcclTestSome(test_some);
}

fn refuse<T>(code: HcclResult, why: impl Into<String>) -> Result<T> {
    Err(Fail::hccl(code, why))
}

fn invalid<T>(why: impl Into<String>) -> Result<T> {
    refuse(HcclResult::HCCL_E_PARA, why)
}

fn find<T>(handles: &Handles<T>, handle: *mut c_void, what: &str) -> Result<Arc<T>> {
    match handles.get(handle) {
        Some(found) => Ok(found),
        None if handle.is_null() => refuse(HcclResult::HCCL_E_PTR, format!("the {what} is null")),
        None => invalid(format!(
            "{handle:p} is no live {what} of libhccd: it is used up, finalised, or of another \
             library"
        )),
    }
}

fn with_comm<T>(handle: HcclComm, action: impl FnOnce(&mut HccdComm) -> Result<T>) -> Result<T> {
    action(&mut find(&COMMS, handle, "communicator")?.lock())
}

fn insert_handle<T>(handles: &Handles<T>, object: T) -> Result<*mut c_void> {
    let full = || Fail::hccl(HcclResult::HCCL_E_MEMORY, "too many handles are live");
    handles.insert(Arc::new(object)).ok_or_else(full)
}

impl Pending {
    fn new(comm: HcclComm, transfer: TaggedMessage) -> Self {
        let comm = comm.addr();
        Self { comm, transfer }
    }

    fn comm(&self) -> HcclComm {
        ptr::without_provenance_mut(self.comm)
    }
}

fn init(table: In<c_char>, rank: u32, attr: In<CommAttr>, comm: Out<HcclComm>) -> Result {
    let text = table.text();
    let mode = attr.get().mode;
    let ports = table::ports(&text).or_else(|why| {
        refuse(
            HcclResult::HCCL_E_INTERNAL,
            format!("the rank table is wrong: {why}"),
        )
    })?;
    if [WorkMode::HCCL_MODE_PS, WorkMode::HCCL_MODE_AI_CPU].contains(&mode) {
        let why = format!(
            "mode {} skips the set-up that sends need; use mode 0",
            mode.0
        );
        return refuse(HcclResult::HCCL_E_NOT_SUPPORT, why);
    }
    let mut checksum = DefaultHasher::new();
    text.hash(&mut checksum);
    CHECKSUM.store(checksum.finish(), Relaxed);
    let depth = if settings().chip == Chip::A2 {
        96
    } else {
        1023
    };
    comm.put(insert_handle(
        &COMMS,
        Mutex::new(HccdComm::new(rank as usize, ports, depth)?),
    )?)
}

fn finalize(comm: HcclComm) -> Result {
    if comm.is_null() {
        return Ok(());
    }
    find(&COMMS, comm, "communicator")?;
    drop(COMMS.remove(comm));
    for handles in [&MESSAGES, &REQUESTS] {
        for (handle, _) in handles.filter(|pending| pending.comm() == comm) {
            handles.remove(handle);
        }
    }
    CHECKSUM.store(0, Relaxed);
    Ok(())
}

fn register(comm: HcclComm, buffer: In<c_void>, size: u64) -> Result {
    with_comm(comm, |comm| {
        if size == 0 {
            return invalid("the size is 0");
        }
        *comm.regions.entry(buffer.as_ptr().addr()).or_default() += 1;
        Ok(())
    })
}

fn unregister(comm: HcclComm, buffer: In<c_void>) -> Result {
    let start = buffer.as_ptr();
    with_comm(comm, |comm| {
        match comm.regions.remove(&start.addr()) {
            None => return invalid(format!("no registered region starts at {start:p}")),
            Some(1) => {}
            Some(count) => drop(comm.regions.insert(start.addr(), count - 1)),
        }
        Ok(())
    })
}

/// The bytes of a buffer.
fn byte_len(buffer: *mut c_void, count: c_int, data_type: HcclDataType) -> Result<usize> {
    if count < 0 || (buffer.is_null() && count > 0) {
        return invalid(format!("{buffer:p} cannot hold {count} elements"));
    }
    match size_of_type(data_type) {
        Some(size) => Ok(count as usize * size),
        None => refuse(
            HcclResult::HCCL_E_NOT_SUPPORT,
            format!("there is no {}", type_name(data_type)),
        ),
    }
}

fn send(
    buffer: *mut c_void,
    count: c_int,
    data_type: HcclDataType,
    peer: c_int,
    tag: c_int,
    comm: HcclComm,
    request: Out<HcclRequest>,
) -> Result {
    static SENT: AtomicU64 = AtomicU64::new(0);
    let id = SENT.fetch_add(1, Relaxed);
    let bytes = byte_len(buffer, count, data_type)?;
    let header = MessageHeader {
        id,
        tag,
        count,
        bytes,
    };
    let transfer = with_comm(comm, |comm| {
        // SAFETY: the caller's buffer is the library's until the request has finished.
        unsafe { comm.send(comm.peer(peer)?, header, buffer.expose_provenance()) }
    })?;
    request.put(insert_handle(&REQUESTS, Pending::new(comm, transfer))?)
}

fn probe(
    peer: c_int,
    tag: c_int,
    comm: HcclComm,
    flag: Out<c_int>,
    message: Out<HcclMessage>,
    status: Out<HcclStatus>,
) -> Result {
    let found = with_comm(comm, |comm| comm.probe(comm.peer(peer)?, tag))?;
    let handle = found.map(|transfer| insert_handle(&MESSAGES, Pending::new(comm, transfer)));
    message.put(handle.transpose()?.unwrap_or(ptr::null_mut()))?;
    let [peer, tag, error, count] = found.map_or([-1; 4], |it| [peer, tag, 0, it.header.count]);
    // SAFETY: the caller passed the status as an output.
    unsafe {
        report(status.as_ptr(), peer, tag, error);
        (*status.as_ptr()).count = count;
    }
    flag.put(found.is_some().into())
}

/// Writes only the fields that the real library does.
///
/// # Safety
/// `status` must be valid for writes.
unsafe fn report(status: *mut HcclStatus, sender: c_int, tag: c_int, error: c_int) {
    // SAFETY: the caller vouches for it.
    unsafe {
        (*status).srcRank = sender;
        (*status).tag = tag;
        (*status).error = error;
    }
}

fn get_count(status: In<HcclStatus>, _: HcclDataType, count: Out<c_int>) -> Result {
    // SAFETY: the status is an input, of which a probe has written these two fields.
    match unsafe { ((*status.as_ptr()).error, (*status.as_ptr()).count) } {
        (0, elements) => count.put(elements),
        (error, _) => invalid(format!("the status holds the error {error}")),
    }
}

fn receive(
    buffer: *mut c_void,
    count: c_int,
    data_type: HcclDataType,
    message: In<HcclMessage>,
    request: Out<HcclRequest>,
) -> Result {
    let room = byte_len(buffer, count, data_type)?;
    let handle = *message.get();
    let pending = find(&MESSAGES, handle, "message")?;
    let TaggedMessage { peer, header, .. } = pending.transfer;
    if room < header.bytes {
        return invalid(format!(
            "the message from rank {peer} on tag {} has {} bytes, and the buffer {room}; \
             the real library would write past its end",
            header.tag, header.bytes
        ));
    }
    with_comm(pending.comm(), |comm| {
        MESSAGES.remove(handle);
        // SAFETY: the buffer holds the message, and is the library's until the request has
        // finished.
        unsafe { comm.receive(pending.transfer, buffer.expose_provenance()) };
        Ok(())
    })?;
    request.put(insert_handle(
        &REQUESTS,
        Pending::new(pending.comm(), pending.transfer),
    )?)
}

fn test_some(
    count: c_int,
    requests: Out<HcclRequest>,
    done: Out<c_int>,
    indices: Out<c_int>,
    statuses: Out<HcclStatus>,
) -> Result {
    // SAFETY: the caller's array holds `count` requests.
    let requests = unsafe { slice::from_raw_parts_mut(requests.as_ptr(), count.max(0) as usize) };
    let mut listed = 0;
    let mut advanced = HashSet::new();
    let mut outcome = Ok(());
    done.put(0)?;
    for (index, request) in requests
        .iter_mut()
        .enumerate()
        .filter(|(_, it)| !it.is_null())
    {
        let pending = find(&REQUESTS, *request, "request")?;
        let TaggedMessage {
            peer,
            header,
            is_send,
        } = pending.transfer;
        let (progress, rank) = with_comm(pending.comm(), |comm| {
            if advanced.insert((pending.comm, peer)) {
                comm.advance(peer)?;
            }
            Ok((comm.test(pending.transfer), comm.rank))
        })?;
        let error = match progress {
            Progress::Running => continue,
            Progress::Finished => {
                REQUESTS.remove(std::mem::take(request));
                HcclResult::HCCL_SUCCESS
            }
            Progress::Failed => {
                let why = format!("rank {peer} has died or been finalised");
                outcome = refuse(HcclResult::HCCL_E_IN_STATUS, why);
                HcclResult::HCCL_E_ROCE_TRANSFER
            }
        };
        let sender = if is_send { rank } else { peer } as c_int;
        // SAFETY: both outputs hold `count` entries, and no request is listed twice.
        unsafe {
            indices.as_ptr().add(listed).write(index as c_int);
            report(
                statuses.as_ptr().add(listed),
                sender,
                header.tag,
                error.0 as c_int,
            );
        }
        listed += 1;
        done.put(listed as c_int)?;
    }
    outcome
}
