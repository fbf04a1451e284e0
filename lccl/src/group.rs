//! One rank's end of a group.

use std::{
    ffi::c_void,
    fmt,
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use acl::internal::{CommState, prelude::*};
use hccl::{Device, Error, Result, Runtime, SharedBuffer, internal::RankInfo};

use crate::{
    Kernel, Topology, config,
    handle::{Handle, Library, Parting, Peers, Raw, Tenure},
    rules::{self, Rules},
};

/// One rank's end of an LCCL group.
///
/// Every operation queues work on a [`Stream`](hccl::Stream) of the group's device and returns. All
/// ranks must make the same calls in the same order, with the same type, count, op and root: LCCL
/// does not compare them, and its kernels wait for ever.
///
/// An operation checks its arguments first, and a refusal leaves the group usable. A timeout or a
/// failure poisons it: later calls fail at once, and the survivors drop it and form a new one. With
/// one rank, each operation is a copy.
///
/// Dropping it lets its queued work finish, up to its [timeout](Self::timeout). LCCL's object goes
/// once every rank has done so, or died, since peers read each other's buffers.
#[doc(alias = "LcalComm", alias = "LcalCommPtr")]
pub struct Lccl {
    pub(crate) state: Arc<CommState>,
    pub(crate) raw: Raw,
    pub(crate) rules: Rules,
    /// One element for each rank and one more, which a barrier gathers.
    pub(crate) scratch: SharedBuffer<i32>,
    /// The other ranks, if they are processes.
    peers: Option<Peers>,
    parting: Arc<OnceLock<Parting>>,
}

/// The memory of [`Lccl::scratch`].
pub(crate) fn new_scratch(info: RankInfo) -> Result<SharedBuffer<i32>> {
    let scratch = info.device.alloc(info.size + 1)?.into_shared();
    let api = info.device.api();
    let bytes = scratch.byte_len();
    // SAFETY: the buffer is new, and holds `bytes`.
    let clear = || unsafe { acl::call!(api, aclrtMemset(scratch.as_raw(), bytes, 0, bytes)) };
    info.device.with_context(clear)?;
    Ok(scratch)
}

impl Lccl {
    /// Takes charge of `raw`. It cannot fail, since the ranks have agreed that the group started.
    pub(crate) fn assemble(
        info: RankInfo,
        raw: Raw,
        tenure: Tenure,
        topology: Topology,
        graphs: bool,
        scratch: SharedBuffer<i32>,
    ) -> Self {
        let peers = match &tenure {
            Tenure::Process(_, peers) => Some(peers.clone()),
            _ => None,
        };
        let handle = Handle::new(tenure);
        let parting = handle.parting.clone();
        let state = CommState::new(info.device, info.rank, info.timeout, handle);
        Self {
            scratch,
            peers,
            state,
            raw,
            rules: Rules {
                topology,
                graphs,
                parallel: config::parallel(),
            },
            parting,
        }
    }

    /// Takes in a communicator that another library made, such as ATB. It is never destroyed here.
    ///
    /// # Safety
    /// `raw` must be an initialised `LcalComm` on `device`, and stay valid for as long as `owner`
    /// lives. Nobody else may call LCCL with it during a call that uses the result, or have work of
    /// it running on another stream.
    pub unsafe fn from_raw(
        device: Device,
        raw: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let raw = Raw::new(Library::get()?, raw);
        // SAFETY: the caller vouches for the communicator.
        let (rank, topology) = unsafe { Topology::of(raw) }?;
        let size = topology.size();
        let timeout = device.default_timeout();
        if rank >= size {
            let message = "the communicator is not initialised, as `LcalCommInit` leaves it";
            return Err(Error::invalid(message));
        }
        rules::check_group(Runtime::get()?, size)?;
        // Only a communicator that counts its calls on the device launches two cores as one block.
        // SAFETY: as above.
        let pair = || unsafe { Topology::new(2).blocks(raw, Kernel::Broadcast, 0) };
        let graphs = matches!(device.with_context(pair), Ok(1));
        let info = RankInfo {
            device,
            rank,
            size,
            timeout,
        };
        let scratch = new_scratch(info)?;
        let _owner = Box::new(owner);
        let tenure = Tenure::Foreign { _owner };
        Ok(Self::assemble(info, raw, tenure, topology, graphs, scratch))
    }

    /// The `LcalComm`, which is valid while `self` lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.get()
    }

    /// This end's number, from 0. It need not be that of its device.
    #[inline]
    pub fn rank(&self) -> usize {
        self.state.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.rules.topology.size()
    }

    /// The device that this end runs on.
    #[inline]
    pub fn device(&self) -> Device {
        self.state.device()
    }

    /// The deadline of its set-up and teardown. A wait for its work has the stream's deadline.
    pub fn timeout(&self) -> Duration {
        self.state.timeout()
    }

    /// Fails if this end is poisoned, or if another rank's process has died, which poisons it. It
    /// does not block.
    ///
    /// `Ok` does not show that the peers are making their calls: only a deadline does.
    pub fn check(&self) -> Result<()> {
        self.state.check()?;
        let alive = self
            .peers
            .as_ref()
            .map_or(Ok(()), |peers| peers.lock().check());
        alive
            .map_err(|error| self.state.tag_error(error))
            .inspect_err(|error| self.state.poison(error))
    }

    /// Poisons this end from any thread, and [aborts](hccl::Stream::abort) the stream of its
    /// unfinished work unless that is foreign. The peers are not told.
    pub fn abort(&self) -> Result<()> {
        self.state.abort(&Error::intended("it was aborted"))
    }

    /// Does what dropping does, and returns what went wrong.
    ///
    /// A rank that has a process to itself also waits, up to its timeout, until the others have
    /// closed or dropped theirs. A drop waits a second for that, and leaves the rest to a thread.
    #[doc(alias = "LcclCommDestroy")]
    pub fn close(self) -> Result<()> {
        let drained = self.state.drain();
        let state = self.state.clone();
        self.parting.get_or_init(|| match drained {
            Ok(()) => Parting::Closed,
            Err(_) => Parting::Failed,
        });
        drop(self);
        drained.and(state.release())
    }
}

impl Drop for Lccl {
    fn drop(&mut self) {
        if self.parting.get().is_some() {
            return;
        }
        if !self.state.drain_on_drop() || thread::panicking() {
            self.parting.get_or_init(|| Parting::Failed);
        }
    }
}

impl fmt::Debug for Lccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lccl")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}
