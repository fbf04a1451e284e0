//! LCCL's init calls. Its other three, `LcalCommInit`, `LcalGetUniqueId` and `LcalCommInitRank`,
//! are broken.

use std::{
    ffi::{CString, c_void},
    ptr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use cann_sys::LCAL_ERROR_INTERNAL;
use hccl::{Chip, Device, Error, ErrorKind, Result, Runtime, internal::RankInfo};

use crate::{
    Config, Lccl, Topology, config,
    counter::CallCounter,
    handle::{OwnedComm, Ownership, ThreadGroup},
    raw::{Library, RawComm},
    rules,
    scratch::Scratch,
};
use acl::internal::{Group, prelude::*};

/// What an init allocates besides the staging buffer: 4 MiB of flags, and a page for its arguments.
const EXTRA_MB: usize = 6;

/// The size and options of a group, after the checks that one rank can make alone.
pub(super) struct Plan {
    library: Library,
    size: usize,
    pub(super) config: Config,
    pub(super) timeout: Duration,
}

impl Plan {
    pub(super) fn new(size: usize, config: &Config) -> Result<Self> {
        rules::check_group(Runtime::get()?, size)?;
        config.check(size)?;
        config::check_switches()?;
        Ok(Self {
            library: Library::get()?,
            size,
            config: config.clone(),
            timeout: config.timeout()?,
        })
    }

    pub(super) fn rank_info(&self, rank: usize, device: Device) -> RankInfo {
        let Self { size, timeout, .. } = *self;
        RankInfo {
            device,
            rank,
            size,
            timeout,
        }
    }

    /// Before 9.0, an init that runs out of memory does not say so. Among processes it returns the
    /// code that also stands for PCIe, and among threads it waits ten minutes.
    pub(super) fn check_memory(&self, device: Device) -> Result<()> {
        let needed = self.config.buffer_mb() as usize + EXTRA_MB;
        // The init cannot use what the pool has cached.
        device.trim_pool();
        let free = device.memory_info()?.free >> 20;
        if free >= needed {
            return Ok(());
        }
        let message = format!(
            "LCCL's buffer needs {needed} MiB of device memory, and {free} MiB are free; start the \
             group before you fill the device"
        );
        Err(Error::new(ErrorKind::OutOfMemory, message).on_device(device.logical_id()))
    }

    /// LCCL has one set of kernels for groups with graphs and one for those without. A process
    /// loads only the set of its first group, so a group of the other kind would get the wrong
    /// kernels.
    pub(super) fn choose_kernels(&self) -> Result<()> {
        static GRAPHS: OnceLock<bool> = OnceLock::new();
        match *GRAPHS.get_or_init(|| self.config.graphs) {
            first if first == self.config.graphs => Ok(()),
            first => Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "this process's first LCCL group had `with_graphs({first})`, and LCCL keeps \
                     that one's kernels; choose alike for all, or use HCCL"
                ),
            )),
        }
    }

    pub(super) fn init_thread(&self, info: RankInfo, group: &Arc<ThreadGroup>) -> Result<RawComm> {
        let init = || {
            self.choose_kernels()?;
            let uid = CString::new(group.uid()).map_err(Error::other)?;
            let library = self.library;
            let rank = info.rank as i32;
            let size = info.size as i32;
            let name = "LcalCommInitThread";
            let group_in_call = group.clone();
            let group = group.clone();
            let call = move || {
                // SAFETY: the uid is a C string, and the result is valid for a write.
                let (owned, outcome) = call_init(library, info, |comm| unsafe {
                    lcal!(library, LcalCommInitThread(rank, size, uid.as_ptr(), comm))
                });
                let raw = owned.raw;
                // The group keeps a failed communicator too, because destroying it would erase a
                // table that the other ranks' inits are still reading.
                group_in_call.add(owned);
                outcome.map(|()| raw).map_err(|error| info.tag_error(error))
            };
            // The inner thread makes the C call, which cannot be interrupted. The outer one waits
            // for it under the group's cancel token, so the caller's own token still works too.
            let wait = move || info.device.detached(name, info.timeout, call);
            self.detached(info, name, move || group.run_init(wait))
        };
        init().map_err(|error| info.tag_error(error))
    }

    pub(super) fn init_process(&self, info: RankInfo, domain: u16) -> Result<OwnedComm> {
        let library = self.library;
        let rank = info.rank as i32;
        let size = info.size as i32;
        let domain = i32::from(domain);
        let megabytes = self.config.buffer_mb() as i32;
        let custom = self.config.is_custom();
        let graphs = self.config.graphs;
        self.detached(info, "LcalCommInitRankWithDomain", move || {
            // SAFETY: the rank and the buffer size are in range, and the result is valid for a
            // write.
            let (owned, outcome) = call_init(library, info, |comm| unsafe {
                if !custom {
                    lcal!(
                        library,
                        LcalCommInitRankWithDomain(domain, size, rank, comm)
                    )
                } else {
                    lcal!(
                        library,
                        LcalCommInitRankWithCustDomainSize(
                            domain, megabytes, size, rank, comm, graphs
                        )
                    )
                }
            });
            outcome.map(|()| owned)
        })
    }

    /// Wraps a communicator whose init has succeeded on all ranks.
    pub(super) fn finish(
        &self,
        info: RankInfo,
        group: Group,
        raw: RawComm,
        ownership: Ownership,
        scratch: Scratch,
        counter: CallCounter,
    ) -> Lccl {
        // SAFETY: the communicator is new, and `ownership` keeps it.
        let found = unsafe { Topology::of(raw) }.map(|(_, topology)| topology);
        // Only one rank can come here without the query, because the counter needs it too.
        let a3 = info.device.chip() == Some(Chip::A3);
        let topology = found.unwrap_or(Topology::new(info.size).with_a3(a3));
        let graphs = self.config.graphs;
        let mut lccl = Lccl::from_parts(info, group, raw, ownership, topology, graphs, scratch);
        lccl.counter = counter;
        lccl
    }

    /// Makes an init call on its own thread, and adds the likely cause to its errors.
    fn detached<R: Send + 'static>(
        &self,
        info: RankInfo,
        name: &'static str,
        call: impl FnOnce() -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let RankInfo {
            device, rank, size, ..
        } = info;
        let _span =
            tracing::info_span!(target: "hccl::lccl", "init", call = name, rank, size, ?device)
                .entered();
        // The init allocates, and cannot be repeated on one rank if memory has run out.
        device.trim_pool();
        let pcie = "LCCL refuses more than 2 ranks on cards that are linked by PCIe, as `npu-smi \
                    info -t topo` shows; use HCCL, whose `Comm` takes the same calls";
        device
            .detached(name, self.timeout, call)
            .map_err(|error| match error.kind() {
                // Our own checks rule out the other refusals that have this code.
                _ if size > 2 && error.code() == Some(LCAL_ERROR_INTERNAL) => {
                    error.with_kind(ErrorKind::Unsupported).with_hint(pcie)
                }
                ErrorKind::Timeout if size > 2 => {
                    error.with_hint("a peer may have failed").with_hint(pcie)
                }
                _ => error,
            })
    }
}

/// Runs `init` and takes ownership of its communicator. A failed init can leave one too, which must
/// be destroyed.
fn call_init(
    library: Library,
    info: RankInfo,
    init: impl FnOnce(&mut *mut c_void) -> Result<()>,
) -> (OwnedComm, Result<()>) {
    let mut comm = ptr::null_mut();
    let outcome = init(&mut comm);
    let owned = OwnedComm {
        raw: RawComm::new(library, comm),
        device: info.device,
        timeout: info.timeout,
    };
    let outcome = outcome.and_then(|()| require_device_arguments(owned.raw));
    (owned, outcome)
}

/// Before 9.0, an init succeeds even if it could not allocate the arguments that all kernels read.
fn require_device_arguments(raw: RawComm) -> Result<()> {
    let mut arguments = ptr::null_mut();
    // SAFETY: the init has made the communicator.
    match unsafe {
        lcal!(
            raw.library,
            LcalGetCommArgsDev(raw.as_ptr(), &mut arguments)
        )
    } {
        Ok(()) if arguments.is_null() => Err(Error::new(
            ErrorKind::OutOfMemory,
            "no device memory is left beside LCCL's buffer; start the group before you fill the \
             device",
        )),
        // An old library lacks the query.
        _ => Ok(()),
    }
}
