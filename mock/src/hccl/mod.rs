//! HCCL's C functions. They check their arguments as HCCL does, and hand the work to the engine.

mod checked;
mod collectives;
pub(crate) mod config;
mod determinism;
pub(crate) mod dispatchers;
mod gaps;
mod group;
mod init;
mod queries;
mod servers;
mod staging;
mod suspend;
pub(crate) mod table;
mod transfers;
mod uniqueness;
pub(crate) mod variables;

use std::{
    cell::Cell,
    ffi::c_void,
    fmt::Display,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use cann_sys::{Api, HcclComm, HcclResult, aclrtStream};

pub(crate) use self::suspend::{require_resumed, suspend};
use crate::{
    context::Context,
    engine::{Action, Call, Comm},
    error::{Fail, Result, cold},
    handle::Handles,
    memory::Span,
    onesided::Service,
    platform::Topology,
    reduce::{op_name, size_of_type, type_name},
    settings::{Settings, settings},
    stream::{Stream, StreamRef},
};

const MAX_COUNT: u64 = 0x7_ffff_ffff;

pub(crate) fn install(api: &mut Api) {
    collectives::install(api);
    determinism::install(api);
    dispatchers::install(api);
    group::install(api);
    init::install(api);
    queries::install(api);
    servers::install(api);
    suspend::install(api);
    transfers::install(api);
}

pub(crate) static COMMUNICATORS: Handles<Communicator> = Handles::new(5);

thread_local! {
    /// The thread's device, as HCCL caches it. Only init and destroy refresh it.
    static REMEMBERED_DEVICE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// What an `HcclComm` stands for.
pub(crate) struct Communicator {
    pub(crate) comm: Arc<Comm>,
    pub(crate) topology: Topology,
    pub(crate) one_sided: OnceLock<Arc<Service>>,
    layout: servers::Layout,
    /// Whether an uneven all-to-all has moved data between this rank and another.
    has_exchanged: AtomicBool,
    staging: staging::StagingBuffers,
}

pub(crate) fn invalid(message: impl Into<String>) -> Fail {
    Fail::hccl(HcclResult::HCCL_E_PARA, message)
}

pub(crate) fn null(parameter: &str) -> Fail {
    Fail::hccl(HcclResult::HCCL_E_PTR, format!("{parameter} is null"))
}

pub(crate) fn unsupported(message: impl Into<String>) -> Fail {
    Fail::hccl(HcclResult::HCCL_E_NOT_SUPPORT, message)
}

#[cold]
pub(crate) fn runtime(fail: Fail) -> Fail {
    fail.into_hccl(HcclResult::HCCL_E_RUNTIME)
}

/// The thread's device, which HCCL remembers from now on.
pub(crate) fn refresh_device() -> Result<u32> {
    let device = Context::current().map_err(runtime)?.device;
    REMEMBERED_DEVICE.set(Some(device));
    Ok(device)
}

/// The stream behind `handle`, if it is of this thread's context and of `comm`'s `device`.
#[inline(always)]
pub(crate) fn stream_on(handle: aclrtStream, device: u32, comm: &dyn Display) -> Result<StreamRef> {
    if handle.is_null() {
        return Err(cold(|| null("stream")));
    }
    let stream = Stream::current(handle).map_err(runtime)?;
    if stream.device() != device {
        return Err(cold(|| {
            invalid(format!(
                "{comm} is on device {device}, so it cannot use {stream}"
            ))
        }));
    }
    Ok(stream)
}

/// The stream behind `handle`, if this thread may enqueue the work of `comm` on it.
#[inline(always)]
fn stream_of(comm: &Comm, handle: aclrtStream) -> Result<StreamRef> {
    require_resumed(&comm.is_suspended, comm)?;
    let device = comm.options.device;
    let stream = stream_on(handle, device, comm)?;
    // The call uses the device which HCCL remembers for this thread.
    let remembered = REMEMBERED_DEVICE.get().unwrap_or(device);
    REMEMBERED_DEVICE.set(Some(remembered));
    if remembered != device {
        return Err(cold(move || {
            invalid(format!(
                "HCCL remembers that this thread is on device {remembered}, and would use it in \
                 place of device {device}; use a thread per device"
            ))
        }));
    }
    if *comm.context.get_or_init(|| stream.context) != stream.context {
        return Err(cold(|| {
            let message = format!(
                "{comm} has streams of its own in another context than {stream}; make all its \
                 calls in one context"
            );
            Fail::hccl(HcclResult::HCCL_E_RUNTIME, message)
        }));
    }
    Ok(stream)
}

impl Communicator {
    #[inline]
    pub(crate) fn get(handle: HcclComm) -> Result<Arc<Self>> {
        COMMUNICATORS.get(handle).ok_or_else(|| {
            if handle.is_null() {
                null("comm")
            } else if Service::link(handle).is_some() {
                unsupported(
                    "a communicator from HcclCommInitClusterInfoMemConfig takes only one-sided \
                     calls",
                )
            } else {
                invalid(format!(
                    "{handle:p} is not a communicator, or it was destroyed"
                ))
            }
        })
    }

    /// The stream behind `handle`, if this thread may enqueue this communicator's work on it.
    pub(crate) fn stream(&self, handle: aclrtStream) -> Result<StreamRef> {
        stream_of(&self.comm, handle)
    }

    /// Checks a call's count, type, operation and root or peer.
    #[inline]
    fn check(&self, call: &Call) -> Result {
        let size = self.comm.size;
        let Settings { chip, soc, .. } = settings();
        variables::check_operation(call.kind)?;
        if call.count > MAX_COUNT {
            return Err(invalid(format!(
                "the count is {}, above the limit of {MAX_COUNT}",
                call.count
            )));
        }
        if size_of_type(call.data_type).is_none() || !chip.takes(call) {
            let op = if call.kind.reduces() {
                format!(" with {}", op_name(call.op))
            } else {
                String::new()
            };
            return Err(unsupported(format!(
                "{soc} has no {:?} of {}{op}",
                call.kind,
                type_name(call.data_type)
            )));
        }
        if !chip.spans(call.kind, &self.topology) {
            return Err(unsupported(format!(
                "{soc} has {:?} only within one server",
                call.kind
            )));
        }
        self.require_determinism_is_possible(call.kind)?;
        if call.root >= size {
            return Err(invalid(format!(
                "there is no rank {} in a group of {size}",
                call.root
            )));
        }
        Ok(())
    }

    /// Checks a buffer. If it is empty, it may be null.
    #[inline]
    fn buffer(
        &self,
        name: &str,
        address: *const c_void,
        bytes: usize,
        call: &Call,
    ) -> Result<Span> {
        if bytes > 0 && address.is_null() {
            return Err(null(name));
        }
        if bytes > 0 && call.kind.reduces() && address.addr() & (call.element() - 1) != 0 {
            return Err(invalid(format!(
                "{name} is {address:p}, which is not aligned to its elements"
            )));
        }
        let span = Span::on_device(address, bytes, self.comm.options.device);
        span.map_err(|fail| fail.about(name).into_hccl(HcclResult::HCCL_E_PARA))
    }

    #[inline]
    fn submit(&self, stream: &Arc<Stream>, action: Action) -> Result {
        self.staging.require(&self.comm)?;
        if matches!(action, Action::Collective(_)) {
            self.require_consecutive_ranks()?;
        }
        submit_or_defer(self.comm.clone(), stream, action)
    }
}

#[inline(always)]
fn submit_or_defer(comm: Arc<Comm>, stream: &Arc<Stream>, action: Action) -> Result {
    if group::is_open() {
        group::defer(comm, stream, action);
        return Ok(());
    }
    submit(comm, stream, action)
}

#[inline(always)]
fn submit(comm: Arc<Comm>, stream: &Arc<Stream>, action: Action) -> Result {
    // The runtime's codes have six digits. A smaller one is injected, and is HCCL's own.
    comm.submit(stream, action).map_err(|fail| {
        if fail.code() < 100_000 {
            fail
        } else {
            runtime(fail)
        }
    })
}
