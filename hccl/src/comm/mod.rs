//! Communicators, and the operations on them.

mod batch;
mod batch_peers;
mod collectives;
mod config;
mod connections;
mod first_call;
mod handle;
mod init;
mod issue;
mod movement;
pub(crate) mod names;
mod packing;
mod point_to_point;
mod reduce_op;
mod reduction;
pub(crate) mod remedy;
mod root_info;
mod rounds;
mod rules;
mod servers;
mod splits;
mod sub_group;
mod table_file;
mod uneven;
mod watching;
mod words;

use std::{
    ffi::c_void,
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use acl::{
    call,
    internal::{CommState, Group, RawHandle, prelude::*},
};
use connections::Connections;
use hccl_records::Library;

use crate::{
    Counters, Device, Error, Result, SharedBuffer,
    internal::{RankInfo, digest},
    watch::Watch,
};
pub(crate) use batch::Batch;
pub use collectives::{Collectives, SealedCollectives};
pub use config::{Config, Determinism, Expansion};
use handle::{Identity, Origin};
pub use point_to_point::SendRecv;
pub use reduce_op::{ReduceOp, ReduceOpExt};
pub use root_info::RootInfo;
pub(crate) use rules::Kind;
use rules::Rules;
pub(crate) use servers::check_mesh_order;
pub use splits::{CountMatrix, Splits};
use sub_group::SubGroups;
pub use words::CommExt;

/// One rank's end of a group of devices.
///
/// Every operation queues work on a [`Stream`](crate::Stream) of the communicator's device and
/// returns. All ranks must make the same collective calls in the same order, with the same type,
/// count, op and root.
///
/// The first call of each kind and size, and every captured call, connects to the peers. It blocks
/// until they make it too, up to the stream's or the config's timeout. So give each rank its own
/// thread, and make these calls in the same order on all ranks.
///
/// An operation checks its arguments first, and a refusal leaves the communicator usable. A timeout
/// or a failure of queued work poisons it: later calls fail at once, and the survivors drop it and
/// form a new one.
///
/// Dropping it lets queued work finish, up to its [timeout](Self::timeout).
///
/// # Errors of operations
/// `Ok` means that the work is queued. A failure of the work comes from a later wait, such as
/// [`Stream::synchronize`](crate::Stream::synchronize). The call itself may give:
/// - `InvalidInput`: a length, type or rank is wrong, a buffer is host memory or on another device,
///   or an output overlaps another buffer. The communicator stays usable.
/// - `Unsupported`: this chip or release cannot do it. The communicator stays usable.
/// - `Timeout`: the peers did not make their first call in time. The stream has failed too.
/// - `Poisoned`, or the kind of the cause: the communicator or the stream has failed.
#[doc(alias = "HcclComm")]
pub struct Comm {
    state: Arc<CommState>,
    raw: RawHandle,
    size: usize,
    rules: Rules,
    connections: Arc<Connections>,
    /// That of its config, if that has one.
    own_timeout: Option<Duration>,
    /// Device addresses that stand in for an empty send and receive buffer.
    placeholders: [RawHandle; 2],
    scratch: SharedBuffer<u8>,
    sub_groups: SubGroups,
    watch: OnceLock<Watch>,
    /// Tells the record of names whether this has been dropped.
    _alive: Arc<()>,
    closed: bool,
}

impl Comm {
    /// Takes in a communicator that another library made, such as torch_npu. It is never destroyed
    /// here.
    ///
    /// # Errors
    /// `InvalidInput` if its ranks are in an order in which HCCL gives wrong results, as for
    /// [`from_root_info`](Self::from_root_info).
    ///
    /// # Safety
    /// `raw` must be an `HcclComm` on `device`, and stay valid for as long as `owner` lives. Nobody
    /// else may call HCCL on that device during a call that uses the result.
    pub unsafe fn from_raw(
        device: Device,
        raw: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let api = device.api();
        let raw = RawHandle::new(raw);
        let timeout = device.default_timeout();
        let mut rank = 0;
        let mut size = 0;
        // SAFETY: the caller vouches for the handle, and both outputs are valid for writes.
        device.hccl_call(timeout, || unsafe {
            call!(api, HcclGetRankId(raw.raw(), &mut rank))?;
            call!(api, HcclGetRankSize(raw.raw(), &mut size))
        })?;
        let info = RankInfo::new(device, rank as usize, size as usize, timeout)?;
        let _owner = Box::new(owner);
        let scratch = words::scratch(device, info.size);
        // SAFETY: the caller vouches for the handle.
        let name = device.hccl_call(timeout, || unsafe { handle::name_of(raw, device) });
        let name = name.map_or("foreign".into(), |it| it.to_string_lossy().into_owned());
        let identity = Identity {
            origin: Origin::Foreign { _owner },
            group: Group::new(Library::Hccl, digest(&name), name, info.size),
        };
        let comm = Self::assemble(info, raw, identity, None, scratch)?;
        comm.state.expose();
        Ok(comm)
    }

    /// The `HcclComm`, which is valid while `self` lives.
    ///
    /// Calls by this handle are not recorded, so this rank's calls are no longer compared with
    /// those of its peers.
    pub fn as_raw(&self) -> *mut c_void {
        self.state.expose();
        self.raw.raw()
    }

    /// This end's number, from 0. It need not be that of its device.
    #[doc(alias = "HcclGetRankId")]
    #[inline]
    pub fn rank(&self) -> usize {
        self.state.rank()
    }

    /// The number of ranks.
    #[doc(alias = "HcclGetRankSize")]
    #[inline]
    pub fn size(&self) -> usize {
        self.size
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

    /// The name by which fused kernels find the communicator: that of its [`Config`], or HCCL's
    /// own.
    #[doc(alias = "HcclGetCommName")]
    pub fn name(&self) -> Result<String> {
        let device = self.device();
        let raw = self.raw;
        // SAFETY: the handle lives as long as `self`.
        let name = device
            .hccl_call(self.timeout(), || unsafe { handle::name_of(raw, device) })
            .map_err(|error| self.state.tag_error(error))?;
        Ok(name.to_string_lossy().into())
    }

    /// Its running totals.
    pub fn counters(&self) -> Counters {
        self.state.counters()
    }

    /// Fails if the communicator is poisoned, or if HCCL knows of a failure of its queued work. It
    /// does not block.
    ///
    /// Real HCCL reports only RDMA errors and inconsistent calls here, and nothing on Ascend 950. A
    /// dead peer shows only if the ranks [watch each other](Self::watch_peers).
    #[doc(alias = "HcclGetCommAsyncError", alias = "async_error")]
    pub fn check(&self) -> Result<()> {
        self.state.async_error()?;
        self.state.check()
    }

    /// Poisons the communicator from any thread, and [aborts](crate::Stream::abort) the stream of
    /// its unfinished work unless that is foreign.
    ///
    /// A first call that is still connecting returns an error. The peers are not told.
    pub fn abort(&self) -> Result<()> {
        self.state.abort(&Error::intended("it was aborted"))
    }

    /// Does what dropping does, and returns what went wrong.
    ///
    /// HCCL's object goes when the last graph and sub-group that use it have gone.
    ///
    /// # Errors
    /// The communicator's failure if it is poisoned, `Timeout` if its work did not finish in time,
    /// or the error of HCCL's destroy. It is given up in every case.
    #[doc(alias = "HcclCommDestroy")]
    pub fn close(mut self) -> Result<()> {
        let drained = self.state.drain();
        let state = self.state.clone();
        self.closed = true;
        drop(self);
        drained.and(state.release())
    }

    /// A second owner of the same end, whose drop waits for nothing.
    pub(crate) fn alias(&self) -> Self {
        Self {
            state: self.state.clone(),
            connections: self.connections.clone(),
            scratch: self.scratch.clone(),
            sub_groups: SubGroups::new(true, None),
            watch: self.watch.clone(),
            _alive: Arc::default(),
            closed: true,
            ..*self
        }
    }

    /// Refuses what the chip cannot do, ahead of the call.
    pub(crate) fn check_type(&self, kind: Kind, data_type: crate::DataType) -> Result<()> {
        self.rules.check(kind, data_type)
    }

    pub(crate) fn state(&self) -> &Arc<CommState> {
        &self.state
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if !self.closed {
            self.state.drain_on_drop();
        }
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm")
            .field("rank", &self.rank())
            .field("size", &self.size)
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}
