//! LCCL's init calls. Its other three, `LcalCommInit`, `LcalGetUniqueId` and `LcalCommInitRank`,
//! are broken.

use std::{
    ffi::{CString, c_void},
    ptr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use cann_sys::LCAL_ERROR_INTERNAL;
use hccl::{Chip, Device, Error, ErrorKind, Result, Runtime, SharedBuffer, internal::RankInfo};

use crate::{
    Config, Lccl, Topology, config,
    handle::{Library, Owned, Raw, Team, Tenure},
    rules,
};
use acl::internal::prelude::*;

/// A group that this host and its LCCL can serve, as far as one rank can tell alone.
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

    /// LCCL loads one of its sets of kernels at a process's first init, and runs every later group
    /// on that set, with a wrong count of cores if it is the other.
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

    pub(super) fn init_thread(&self, info: RankInfo, team: &Arc<Team>) -> Result<Raw> {
        let init = || {
            self.choose_kernels()?;
            let uid = CString::new(team.uid()).map_err(Error::other)?;
            let library = self.library;
            let rank = info.rank as i32;
            let size = info.size as i32;
            let name = "LcalCommInitThread";
            let own = team.clone();
            let waiting = team.clone();
            let call = move || {
                // SAFETY: the uid is a C string, and the result is valid for a write.
                let (owned, outcome) = make(library, info, |comm| unsafe {
                    lcal!(library, LcalCommInitThread(rank, size, uid.as_ptr(), comm))
                });
                let raw = owned.raw;
                // Even a failed one: its destructor erases what the other threads are reading.
                own.add(owned);
                outcome.map(|()| raw).map_err(|error| info.tag_error(error))
            };
            let wait = move || info.device.detached(name, info.timeout, call);
            self.detached(info, name, move || waiting.fail_together(wait))
        };
        init().map_err(|error| info.tag_error(error))
    }

    pub(super) fn init_process(&self, info: RankInfo, domain: u16) -> Result<Owned> {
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
            let (owned, outcome) = make(library, info, |comm| unsafe {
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

    pub(super) fn finish(
        &self,
        info: RankInfo,
        raw: Raw,
        tenure: Tenure,
        scratch: SharedBuffer<i32>,
    ) -> Lccl {
        // SAFETY: the communicator is new, and `tenure` keeps it.
        let found = unsafe { Topology::of(raw) }.map(|(_, topology)| topology);
        // A library that cannot tell may be on PCIe wherever it would start on it.
        let topology = found.unwrap_or_else(|_| {
            let a3 = info.device.chip() == Some(Chip::A3);
            Topology::new(info.size)
                .with_a3(a3)
                .with_pcie(!a3 && info.size == 2)
                .with_deterministic(config::deterministic())
        });
        Lccl::assemble(info, raw, tenure, topology, self.config.graphs, scratch)
    }

    fn detached<R: Send + 'static>(
        &self,
        info: RankInfo,
        name: &'static str,
        call: impl FnOnce() -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let RankInfo {
            device, rank, size, ..
        } = info;
        let _span = tracing::info_span!("init", call = name, rank, size, ?device).entered();
        let pcie = "LCCL refuses more than 2 ranks on cards that are linked by PCIe, as `npu-smi \
                    info -t topo` shows; use HCCL, whose `Comm` takes the same calls";
        device
            .detached(name, self.timeout, call)
            .map_err(|error| match error.kind() {
                // It is the one refusal of this code that the checks before the call leave.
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

/// A failed init can leave a communicator too, which must be destroyed.
fn make(
    library: Library,
    info: RankInfo,
    init: impl FnOnce(&mut *mut c_void) -> Result<()>,
) -> (Owned, Result<()>) {
    let mut comm = ptr::null_mut();
    let outcome = init(&mut comm);
    let owned = Owned {
        raw: Raw::new(library, comm),
        device: info.device,
        timeout: info.timeout,
    };
    (owned, outcome)
}
