//! LCCL's init calls. Its other three, `LcalCommInit`, `LcalGetUniqueId` and `LcalCommInitRank`, are
//! broken.

use std::{
    ffi::{CString, c_void},
    ptr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use cann_sys::LCAL_ERROR_INTERNAL;
use hccl::{Chip, Device, Error, ErrorKind, Result, Runtime, SharedBuffer};

use crate::{
    Config, Lccl, Topology, config,
    group::Place,
    handle::{Library, Owned, Raw, Team, Tenure},
    rules,
};

/// A group that this host and its LCCL can serve, as far as one rank can tell alone.
pub(super) struct Plan {
    library: Library,
    size: usize,
    pub(super) config: Config,
    pub(super) timeout: Duration,
}

impl Place {
    pub(super) fn blame(&self, error: Error) -> Error {
        (error.on_rank(self.rank)).on_device(self.device.logical_id())
    }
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

    pub(super) fn place(&self, rank: usize, device: Device) -> Place {
        let Self { size, timeout, .. } = *self;
        Place {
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

    pub(super) fn init_thread(&self, place: Place, team: &Arc<Team>) -> Result<Raw> {
        let init = || {
            self.choose_kernels()?;
            let uid = CString::new(team.uid()).map_err(Error::other)?;
            let (library, rank, size) = (self.library, place.rank as i32, place.size as i32);
            let (name, own, waiting) = ("LcalCommInitThread", team.clone(), team.clone());
            let call = move || {
                // SAFETY: the uid is a C string, and the result is valid for a write.
                let (owned, outcome) = make(library, place, |comm| unsafe {
                    lcal!(library, LcalCommInitThread(rank, size, uid.as_ptr(), comm))
                });
                let raw = owned.raw;
                // Even a failed one: its destructor erases what the other threads are reading.
                own.add(owned);
                outcome.map(|()| raw).map_err(|error| place.blame(error))
            };
            let wait = move || place.device.detached(name, place.timeout, call);
            self.detached(place, name, move || waiting.fail_together(wait))
        };
        init().map_err(|error| place.blame(error))
    }

    pub(super) fn init_process(&self, place: Place, domain: u16) -> Result<Owned> {
        let (library, rank, size) = (self.library, place.rank as i32, place.size as i32);
        let (domain, megabytes) = (i32::from(domain), self.config.buffer_mb() as i32);
        let (custom, graphs) = (self.config.is_custom(), self.config.graphs);
        self.detached(place, "LcalCommInitRankWithDomain", move || {
            // SAFETY: the rank and the buffer size are in range, and the result is valid for a write.
            let (owned, outcome) = make(library, place, |comm| unsafe {
                match custom {
                    false => lcal!(
                        library,
                        LcalCommInitRankWithDomain(domain, size, rank, comm)
                    ),
                    true => lcal!(
                        library,
                        LcalCommInitRankWithCustDomainSize(
                            domain, megabytes, size, rank, comm, graphs
                        )
                    ),
                }
            });
            outcome.map(|()| owned)
        })
    }

    pub(super) fn finish(
        &self,
        place: Place,
        raw: Raw,
        tenure: Tenure,
        spare: SharedBuffer<i32>,
    ) -> Lccl {
        // SAFETY: the communicator is new, and `tenure` keeps it.
        let found = unsafe { Topology::of(raw) }.map(|(_, topology)| topology);
        // A library that cannot tell may be on PCIe wherever it would start on it.
        let topology = found.unwrap_or_else(|_| {
            let a3 = place.device.chip() == Some(Chip::A3);
            (Topology::new(place.size).with_a3(a3))
                .with_pcie(!a3 && place.size == 2)
                .with_deterministic(config::deterministic())
        });
        Lccl::assemble(place, raw, tenure, topology, self.config.graphs, spare)
    }

    fn detached<R: Send + 'static>(
        &self,
        place: Place,
        name: &'static str,
        call: impl FnOnce() -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let Place {
            device, rank, size, ..
        } = place;
        let _span = tracing::info_span!("init", call = name, rank, size, ?device).entered();
        let pcie = "LCCL refuses more than 2 ranks on cards that are linked by PCIe, as `npu-smi \
                    info -t topo` shows; use HCCL, whose `Comm` takes the same calls";
        (device.detached(name, self.timeout, call)).map_err(|error| match error.kind() {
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
    place: Place,
    init: impl FnOnce(&mut *mut c_void) -> Result<()>,
) -> (Owned, Result<()>) {
    let mut comm = ptr::null_mut();
    let outcome = init(&mut comm);
    let owned = Owned {
        raw: Raw::new(library, comm),
        device: place.device,
        timeout: place.timeout,
    };
    (owned, outcome)
}
