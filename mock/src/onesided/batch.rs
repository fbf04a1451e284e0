//! A batch of puts or gets: its checks, and the task that copies the bytes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cann_sys::*;

use super::{
    Service,
    connection::Connection,
    grant::{Grant, WriteGuard},
    internal, not_found,
    window::{Window, Windows},
};
use crate::{
    engine::StoreMode,
    entry::{Bind, In},
    error::{Fail, Result},
    hccl::{self, invalid, runtime},
    memory::{Span, heap},
    platform::Chip,
    reduce::size_of_type,
    settings::settings,
    stream::{Job, Task},
};

const MAX_DESCRIPTORS: u32 = 256;
/// A batch of this size is mostly part of a transfer that outgrows the cache.
const STREAMED_BYTES: usize = 8 << 20;
/// What a failed batch leaves in its destination: a NaN in every floating-point type.
const POISON: u8 = 0xff;

pub(super) fn install(api: &mut Api) {
    api.HcclBatchPut(|comm, peer, descs, count, stream| {
        enqueue(true, comm, peer, descs, count, stream)
    });
    api.HcclBatchGet(|comm, peer, descs, count, stream| {
        enqueue(false, comm, peer, descs, count, stream)
    });
}

/// The source or the destination of a copy.
#[derive(Clone, Copy)]
struct WindowAddress {
    start: *mut u8,
    grant: Grant,
}

struct CopyItem {
    local: WindowAddress,
    remote: WindowAddress,
    bytes: usize,
}

struct Batch {
    is_put: bool,
    items: Vec<CopyItem>,
    /// It keeps the peer's heap mapped.
    connection: Arc<Connection>,
    /// Injected: a failure of the link, and a fault in the local memory.
    injected_failure: Option<Fail>,
    faults_memory: bool,
    /// How long the device waits for the peer.
    timeout: Option<Duration>,
}

// SAFETY: the pointers are into heaps that stay mapped, and never become references.
unsafe impl Send for Batch {}
// SAFETY: as above.
unsafe impl Sync for Batch {}

/// Finds addresses in windows. Neighbouring descriptors are mostly in the same one.
struct WindowFinder<'a>(&'a Windows, Option<Window>);

impl WindowFinder<'_> {
    fn find(&mut self, address: usize, bytes: usize) -> Option<(WindowAddress, bool)> {
        if !self.1.is_some_and(|last| last.range.holds(address, bytes)) {
            self.1 = self.0.holding(address, bytes);
        }
        let Window {
            range,
            start,
            grant,
        } = self.1?;
        let start = start.wrapping_add(address - range.address);
        Some((WindowAddress { start, grant }, range.is_host))
    }
}

fn enqueue(
    is_put: bool,
    comm: HcclComm,
    peer: u32,
    descs: In<HcclOneSideOpDesc>,
    count: u32,
    stream: aclrtStream,
) -> Result {
    let service = Service::get(comm)?;
    match hccl::COMMUNICATORS.get(comm) {
        Some(whole) => hccl::require_resumed(&whole.comm.is_suspended, &service)?,
        None => hccl::require_resumed(&service.is_suspended, &service)?,
    }
    // Unlike a collective, a batch does not use the device that HCCL remembers for the thread.
    let stream = hccl::stream_on(stream, service.device, &service)?;
    if count > MAX_DESCRIPTORS {
        return Err(invalid(format!(
            "a batch holds {MAX_DESCRIPTORS} descriptors, not {count}"
        )));
    }
    service.require_rank(peer)?;
    if peer == service.rank {
        return Err(invalid(format!("rank {peer} is this rank itself")));
    }
    let connection = service.connection(peer).ok_or_else(|| {
        not_found(format!(
            "there is no link to rank {peer}; call HcclCommPrepare first"
        ))
    })?;
    // SAFETY: the array holds `count` descriptors.
    let descs = unsafe { descs.array(count as usize) };
    let mut items = Vec::with_capacity(descs.len());
    let checked = resolve(&service, &connection, descs, &mut items);
    // The host queues each descriptor as it goes, so those before a bad one stay queued.
    if items.is_empty() || (checked.is_err() && service.on_ai_cpu) {
        return checked;
    }
    let mut batch = Batch {
        is_put,
        items,
        connection,
        injected_failure: None,
        faults_memory: false,
        timeout: service.timeout,
    };
    if let Some(faults) = crate::faults::in_force(service.faults.as_ref()) {
        batch.injected_failure =
            faults.inject_at_operation(&stream, service.rank, |other| other == peer)?;
        batch.faults_memory = faults.injects_memory_fault(service.rank);
    }
    stream.submit(Task::Job(Arc::new(batch))).map_err(runtime)?;
    checked
}

/// Appends the copies, up to the first descriptor that is wrong.
fn resolve(
    service: &Service,
    connection: &Connection,
    descs: &[HcclOneSideOpDesc],
    items: &mut Vec<CopyItem>,
) -> Result {
    let state = service.state.lock();
    let enabled = connection.windows.lock();
    let mut ours = WindowFinder(&state.windows, None);
    let mut theirs = WindowFinder(&enabled, None);
    let reaches_host = connection.is_roce || settings().chip == Chip::A3;
    for (index, desc) in descs.iter().enumerate() {
        let size = size_of_type(desc.dataType);
        let bytes = size.and_then(|size| size.checked_mul(desc.count as usize));
        let Some(bytes @ 1..) = bytes else {
            return Err(invalid(format!(
                "descriptor {index} has a wrong count or type"
            )));
        };
        let missed = |address: *mut _, whose: &str| {
            format!(
                "descriptor {index}: {bytes} bytes at {address:p} do not lie in one region of \
                 {whose}; only what was bound before HcclCommPrepare counts, and over HCCS no \
                 host memory{}",
                if reaches_host { " of the peer's" } else { "" }
            )
        };
        let Some((remote, _)) = theirs.find(desc.remoteAddr.addr(), bytes) else {
            let message = missed(desc.remoteAddr, &format!("rank {}", connection.peer));
            return Err(if service.on_ai_cpu {
                invalid(message)
            } else {
                internal(message)
            });
        };
        let local = ours.find(desc.localAddr.addr(), bytes);
        let local =
            local.filter(|&(end, is_host)| end.grant.is_live() && (reaches_host || !is_host));
        let (local, _) = local.ok_or_else(|| internal(missed(desc.localAddr, "this rank")))?;
        items.push(CopyItem {
            local,
            remote,
            bytes,
        });
    }
    Ok(())
}

impl Batch {
    fn ends(&self, step: &CopyItem) -> (WindowAddress, WindowAddress) {
        if self.is_put {
            (step.local, step.remote)
        } else {
            (step.remote, step.local)
        }
    }

    fn transfer(&self) -> Result {
        if let Some(cause) = self
            .connection
            .failure
            .get()
            .or(self.injected_failure.as_ref())
        {
            return Err(cause.clone());
        }
        if self.faults_memory {
            self.items[0]
                .local
                .grant
                .set_faulted(self.connection.is_roce);
            return Err(memory_fault("this rank's"));
        }
        self.require_peer()?;
        let stores = match self.items.iter().map(|step| step.bytes).sum() {
            ..STREAMED_BYTES => StoreMode::Cached,
            _ => StoreMode::Streaming,
        };
        self.write_each(|step| {
            require_grant(step.local.grant, "this rank's")?;
            require_grant(step.remote.grant, "the peer's")?;
            let (from, to) = self.ends(step);
            // SAFETY: each end lies in a window, and both heaps are mapped.
            unsafe { stores.copy(from.start, to.start, step.bytes) };
            Ok(())
        })?;
        self.require_peer()
    }

    fn require_peer(&self) -> Result {
        if self.connection.pipe.is_open() {
            Ok(())
        } else {
            Err(Fail::new(
                ACL_ERROR_RT_SUSPECT_REMOTE_ERROR,
                "the peer died, or the communicator was destroyed at either end",
            ))
        }
    }

    /// Overwrites the destinations, whose contents hardware leaves undefined. Memory that is no
    /// longer exposed is skipped, since it may have been reused.
    fn poison(&self) {
        let _ = self.write_each(|step| {
            let (_, to) = self.ends(step);
            if to.grant.is_live() {
                // SAFETY: the destination lies in a window, whose heap is mapped.
                unsafe { to.start.write_bytes(POISON, step.bytes) };
            }
            Ok(())
        });
    }

    /// Runs `write` for each copy, registered as a writer with the owner of its destination.
    fn write_each(&self, write: impl Fn(&CopyItem) -> Result) -> Result {
        let process = heap()?.process;
        let destination = |step: &CopyItem| self.ends(step).1.grant;
        for steps in self.items.chunk_by(|a, b| destination(a) == destination(b)) {
            let grant = destination(&steps[0]);
            let _writing: WriteGuard<'_> = grant.begin_write(process);
            steps.iter().try_for_each(&write)?;
        }
        Ok(())
    }
}

fn require_grant(grant: Grant, whose: &str) -> Result {
    if grant.is_usable() {
        Ok(())
    } else if grant.is_live() {
        Err(memory_fault(whose))
    } else {
        Err(Fail::new(
            ACL_ERROR_RT_SUSPECT_REMOTE_ERROR,
            format!("{whose} region was deregistered or freed"),
        ))
    }
}

#[cold]
fn memory_fault(whose: &str) -> Fail {
    Fail::new(
        ACL_ERROR_RT_DEVICE_MEM_ERROR,
        format!("{whose} region had a memory fault (injected); RoCE needs HcclRemapRegistedMemory"),
    )
}

impl Job for Batch {
    fn name(&self) -> String {
        let (verb, way) = if self.is_put {
            ("put", "to")
        } else {
            ("get", "from")
        };
        let count = self.items.len();
        let peer = self.connection.peer;
        format!("a {verb} of {count} ranges {way} rank {peer}")
    }

    /// Freeing a region revokes its grant, which is checked instead.
    fn spans(&self) -> &[Span] {
        &[]
    }

    fn may_block(&self) -> bool {
        false
    }

    fn run(&self) -> Result {
        self.transfer().map_err(|cause| {
            self.poison();
            let cause = self.connection.failure.get_or_init(|| cause);
            cause.clone().about(self.name())
        })
    }

    fn cancel(&self) {
        self.poison();
    }

    fn hang_on_hardware(&self, cause: &Fail) -> Option<Task> {
        let is_absent_peer =
            cause.code() == ACL_ERROR_RT_SUSPECT_REMOTE_ERROR && self.injected_failure.is_none();
        let end = self.timeout.map(|timeout| Instant::now() + timeout);
        is_absent_peer.then(|| Task::Hang(end, settings().chip.peer_timeout_code()))
    }
}
