//! One rank's communicator.

use std::{
    ffi::c_void,
    fmt,
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use acl::internal::{CommState, Group, prelude::*};
use hccl::{
    Counters, Device, Error, Result, Runtime,
    internal::{RankInfo, random},
};

use crate::{
    Kernel, Topology,
    clearing::Clearing,
    config,
    counter::CallCounter,
    handle::{CloseMode, LcclHandle, Ownership, Peers},
    identity::Identity,
    raw::{Library, RawComm},
    rules::{self, Rules},
    scratch::Scratch,
};

/// One rank's communicator in an LCCL group.
///
/// Every operation queues work on a [`Stream`](hccl::Stream) of the group's device and returns. All
/// ranks must make the same calls in the same order, with the same type, count, op and root: LCCL
/// does not compare them, and its kernels wait for ever. Ranks from [`spawn`](crate::spawn), a
/// launcher or a watched [`Comm`](hccl::Comm) watch each other, so calls that differ, or a rank
/// that dies, fail the group within seconds.
///
/// An operation checks its arguments first, and a refusal leaves the group usable. A timeout or a
/// failure poisons it: later calls fail at once, and the survivors drop it and form a new one. With
/// one rank, each operation is a copy.
///
/// Dropping it lets its queued work finish, up to its [timeout](Self::timeout). Peers read each
/// other's buffers, so LCCL's object is destroyed only after every rank has done so, or died.
///
/// # Errors of every start
/// A start that fails on one rank fails on all, with the same kind.
/// - `Unavailable`: `liblcal.so` is missing, or the port of the domain is taken.
/// - `Unsupported`: LCCL cannot run on this chip, these links, this number of ranks or with these
///   options, the processes do not see the same cards, or `liblcal.so` is of a release whose count
///   of calls cannot be found. HCCL can run there.
/// - `InvalidInput`: an option or a variable is bad or differs between ranks, or two ranks have the
///   same device.
/// - `OutOfMemory`: the device has no room for the staging buffer.
/// - `Timeout`: a rank did not come.
///
/// # Errors of every operation
/// - `InvalidInput`: a buffer is host memory, is on another device or overlaps another, or the
///   stream is of another device.
/// - `Unsupported`: the stream is being captured and the group has no
///   [graphs](crate::Config::with_graphs), or the call has 100 MiB or more with `LCCL_PARALLEL`.
/// - `Poisoned`: earlier work has failed, timed out or was aborted.
/// - `Vendor`: LCCL could not launch its kernel. This poisons the communicator.
///
/// A failure of the queued work is reported by the next wait on its stream.
#[doc(alias = "LcalComm", alias = "LcalCommPtr")]
pub struct Lccl {
    pub(crate) state: Arc<CommState>,
    pub(crate) raw: RawComm,
    pub(crate) rules: Rules,
    pub(crate) scratch: Scratch,
    pub(crate) counter: CallCounter,
    pub(crate) clearing: Clearing,
    /// The other ranks, if they are processes.
    peers: Option<Peers>,
    close_mode: Arc<OnceLock<CloseMode>>,
}

impl Lccl {
    /// It must not fail, because the ranks have already agreed that the group has started.
    pub(crate) fn from_parts(
        info: RankInfo,
        group: Group,
        raw: RawComm,
        ownership: Ownership,
        topology: Topology,
        graphs: bool,
        scratch: Scratch,
    ) -> Self {
        let peers = match &ownership {
            Ownership::Process(_, peers) => Some(peers.clone()),
            _ => None,
        };
        let is_foreign = matches!(ownership, Ownership::Foreign { .. });
        let handle = LcclHandle::new(ownership, scratch.zeros.clone());
        let close_mode = handle.close_mode.clone();
        let state = CommState::new(info.device, info.rank, info.timeout, group, handle);
        Self {
            scratch,
            counter: CallCounter::Unused,
            clearing: Clearing::new(info.size, graphs, is_foreign),
            peers,
            state,
            raw,
            rules: Rules {
                topology,
                graphs,
                parallel: config::parallel(),
                has_old_kernels: Runtime::get().is_ok_and(rules::has_old_kernels),
            },
            close_mode,
        }
    }

    /// Wraps a communicator that another library made, such as ATB. It is never destroyed here.
    ///
    /// LCCL numbers its calls from 1, and its kernels can take data that equals such a number for a
    /// flag. So each operation first moves the communicator's count to a safe range, from where the
    /// owner's calls go on. An operation that one rank makes through an `Lccl`, all must make
    /// through theirs: ranks whose counts differ wait until the stream's deadline. If the
    /// communicator takes graphs, that costs each operation a copy of one byte on its stream.
    ///
    /// The owner's data is not seen, so each kernel that could take it for a flag first has its flags
    /// cleared, by two small collectives and at least two copies. If the communicator takes graphs,
    /// that includes the all-reduce and reduce-scatter below 2 MiB of 4 or more ranks.
    ///
    /// # Errors
    /// `InvalidInput` if the communicator is not initialised. `Unsupported` if LCCL has no kernels
    /// for this chip or number of ranks, or its count cannot be found, as in ATB 8.2.
    ///
    /// # Safety
    /// `raw` must be an initialised `LcalComm` on `device`, and stay valid for as long as `owner`
    /// lives. Nobody else may call LCCL with it during this call or one that uses the result, or
    /// have work of it running on another stream. If it takes graphs, nobody may run a quantized
    /// all-reduce on it, which resets its count.
    pub unsafe fn from_raw(
        device: Device,
        raw: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let raw = RawComm::new(Library::get()?, raw);
        // SAFETY: the caller vouches for the communicator.
        let (rank, topology) = unsafe { Topology::of(raw) }?;
        let size = topology.size();
        let timeout = device.default_timeout();
        if rank >= size {
            let message = "the communicator is not initialised, as `LcalCommInit` leaves it";
            return Err(Error::invalid(message));
        }
        rules::check_group(Runtime::get()?, size)?;
        // LCCL has no query for graph support. But a broadcast on two ranks takes two cores, and
        // only a communicator with that support counts them as one block.
        // SAFETY: the caller vouches for the communicator.
        let blocks = || unsafe { Topology::new(2).blocks(raw, Kernel::Broadcast, 0) };
        let graphs = raw.library.has_graphs() && device.with_context(blocks)? == 1;
        let info = RankInfo {
            device,
            rank,
            size,
            timeout,
        };
        // SAFETY: the caller vouches for the communicator, which `owner` keeps.
        let counter = unsafe { CallCounter::find(raw, info, graphs) }?;
        let scratch = Scratch::new(info)?;
        let _owner = Box::new(owner);
        let ownership = Ownership::Foreign { _owner };
        // Nothing in an `LcalComm` identifies its group, so each rank's record stands alone.
        let group = Identity::named("foreign lccl").into_group(random::u64()?, size);
        let mut lccl = Self::from_parts(info, group, raw, ownership, topology, graphs, scratch);
        lccl.counter = counter;
        lccl.state.expose();
        Ok(lccl)
    }

    /// The `LcalComm`, which is valid while `self` lives.
    ///
    /// Calls by this handle are not recorded, so this rank's calls are no longer compared with
    /// those of its peers. A call that one rank makes by this handle, all must make by theirs.
    pub fn as_raw(&self) -> *mut c_void {
        self.state.expose();
        self.raw.as_ptr()
    }

    /// This rank's number, from 0. It need not be that of its device.
    #[inline]
    pub fn rank(&self) -> usize {
        self.state.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.rules.topology.size()
    }

    /// The device that this rank runs on.
    #[inline]
    pub fn device(&self) -> Device {
        self.state.device()
    }

    /// The deadline of its set-up and teardown. A wait for its work has the stream's deadline.
    pub fn timeout(&self) -> Duration {
        self.state.timeout()
    }

    /// Its running totals.
    pub fn counters(&self) -> Counters {
        self.state.counters()
    }

    /// Tells whether the communicator is still usable. It does not block.
    ///
    /// `Ok` does not show that the peers are making their calls: only a deadline does.
    ///
    /// # Errors
    /// `Poisoned` after a failure or an abort. `Disconnected` if another rank's process has died,
    /// which poisons it.
    pub fn check(&self) -> Result<()> {
        self.state.check()?;
        let Some(peers) = &self.peers else {
            return Ok(());
        };
        let alive = peers.lock().check();
        alive
            .map_err(|error| self.state.tag_error(error))
            .inspect_err(|error| self.state.poison(error))
    }

    /// Poisons this rank from any thread, and [aborts](hccl::Stream::abort) the stream of its
    /// unfinished work unless that is foreign. The peers are not told.
    pub fn abort(&self) -> Result<()> {
        self.state.abort(&Error::intended("it was aborted"))
    }

    /// Does what dropping does, and returns what went wrong.
    ///
    /// A rank that has a process to itself also waits, up to its timeout, until the others have
    /// closed or dropped theirs. A drop waits a second for that, and leaves the rest to a thread.
    ///
    /// # Errors
    /// The failure of its queued work, `Poisoned` after an earlier failure, or `Timeout` if other
    /// processes have not closed theirs in time.
    #[doc(alias = "LcclCommDestroy")]
    pub fn close(self) -> Result<()> {
        let drained = self.state.drain();
        let state = self.state.clone();
        self.close_mode.get_or_init(|| match drained {
            Ok(()) => CloseMode::Closed,
            Err(_) => CloseMode::Failed,
        });
        drop(self);
        drained.and(state.release())
    }
}

impl Drop for Lccl {
    fn drop(&mut self) {
        // `close` has already waited for the queued work.
        if self.close_mode.get().is_some() {
            return;
        }
        if !self.state.drain_on_drop() || thread::panicking() {
            self.close_mode.get_or_init(|| CloseMode::Failed);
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
