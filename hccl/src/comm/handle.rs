//! The life of an `HcclComm`.

use std::{
    ffi::{CStr, CString},
    sync::{Arc, OnceLock},
    time::Duration,
};

use acl::{
    call,
    internal::{CommState, Context, Deadline, Group, RawHandle, Status, VendorComm, prelude::*},
};
use cann_sys::{COMM_NAME_MAX_LENGTH, HcclResult};

use super::{Comm, Connections, Rules, SubGroups, names::Name, servers::Servers};
use crate::{Device, Error, ErrorKind, Result, Runtime, SharedBuffer, internal::RankInfo};

const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// HCCL's name for a communicator.
///
/// # Safety
/// `comm` must be a valid communicator of `device`.
pub(super) unsafe fn name_of(comm: RawHandle, device: Device) -> Result<CString> {
    let mut name = [0u8; COMM_NAME_MAX_LENGTH as usize + 1];
    let out = name.as_mut_ptr().cast();
    // SAFETY: the caller vouches for the handle, and HCCL writes at most COMM_NAME_MAX_LENGTH.
    unsafe { call!(device.api(), HcclGetCommName(comm.raw(), out)) }?;
    let name = CStr::from_bytes_until_nul(&name).map_err(Error::other)?;
    Ok(name.into())
}

/// Who made a communicator, and what must outlive it.
pub(super) enum Origin {
    Ours,
    SubGroup { parent: Arc<CommState> },
    Foreign { _owner: Box<dyn Send + Sync> },
}

/// Where a communicator comes from, and what its ranks know it by.
pub(super) struct Identity {
    pub(super) origin: Origin,
    pub(super) group: Group,
}

/// What belongs to a communicator that we have made.
pub(super) struct Owned {
    pub(super) name: Name,
    /// HCCL keeps streams of its own there.
    pub(super) context: Arc<Context>,
}

struct HcclComm {
    device: Device,
    raw: RawHandle,
    timeout: Duration,
    /// `None` if the communicator is not ours to destroy.
    owned: Option<Owned>,
    _origin: Origin,
    /// The memory of the communicator's placeholders.
    _scratch: Option<SharedBuffer<u8>>,
}

impl Comm {
    /// Takes charge of `raw`, which is destroyed even if this fails, if it was made here.
    pub(super) fn assemble(
        info: RankInfo,
        raw: RawHandle,
        identity: Identity,
        owned: Option<Owned>,
        scratch: Result<SharedBuffer<u8>>,
    ) -> Result<Self> {
        let Identity { origin, group } = identity;
        let is_sub_group = matches!(origin, Origin::SubGroup { .. });
        let is_foreign = owned.is_none();
        let name = owned.as_ref().map(|owned| &owned.name);
        let sub_groups = SubGroups::new(is_sub_group, name.map(Name::text));
        let register = name.map(Name::registration);
        let handle = HcclComm {
            device: info.device,
            raw,
            timeout: info.timeout,
            owned,
            _origin: origin,
            _scratch: scratch.as_ref().ok().cloned(),
        };
        let state = CommState::new(info.device, info.rank, info.timeout, group, handle);
        let alive = Arc::default();
        if let Some(register) = register {
            register(&alive, &state);
        }
        let scratch = scratch?;
        // SAFETY: `state` keeps the communicator.
        let servers = unsafe { Servers::of(raw, info) }?;
        let mut rules = Rules::of(Runtime::get()?).on(servers);
        rules.is_foreign = is_foreign;
        let placeholder = |offset| RawHandle::new(scratch.as_raw().wrapping_byte_add(offset));
        Ok(Self {
            placeholders: [0, size_of::<u64>()].map(placeholder),
            state,
            raw,
            size: info.size,
            rules,
            connections: Arc::new(Connections::new()),
            own_timeout: None,
            scratch,
            sub_groups,
            watch: OnceLock::new(),
            _alive: alive,
            closed: false,
        })
    }
}

impl VendorComm for HcclComm {
    fn context(&self) -> Option<Arc<Context>> {
        self.owned.as_ref().map(|owned| owned.context.clone())
    }

    fn async_error(&self) -> Result<()> {
        let api = self.device.api();
        if api.HcclGetCommAsyncError.is_none() {
            return Ok(());
        }
        // Ascend 950 leaves the output unwritten.
        let mut status = HcclResult::HCCL_SUCCESS;
        // SAFETY: the handle is valid until `destroy`, and `status` is valid for a write.
        unsafe { call!(api, HcclGetCommAsyncError(self.raw.raw(), &mut status)) }?;
        // SAFETY: a device's table is the runtime's.
        let failure = unsafe { status.check(api, "HcclGetCommAsyncError") };
        failure.map_err(|error| match error.kind() {
            // Work was queued, so this is no refusal that the caller can mend.
            ErrorKind::InvalidInput | ErrorKind::Unsupported => error.with_kind(ErrorKind::Vendor),
            _ => error,
        })
    }

    fn destroy(&mut self) -> Result<()> {
        let Some(Owned { name, context }) = self.owned.take() else {
            return Ok(());
        };
        let _span = tracing::info_span!("destroy").entered();
        let device = self.device;
        let api = self.device.api();
        let raw = self.raw;
        let deadline = Deadline::after(self.timeout);
        let destroy = move || loop {
            // SAFETY: nothing uses the handle any more, and a busy one is left whole.
            match unsafe { call!(api, HcclCommDestroy(raw.raw())) } {
                Err(busy) if busy.kind() == ErrorKind::NotReady && deadline.pause(RETRY_PAUSE) => {}
                outcome => return outcome,
            }
        };
        // SAFETY: the handle is valid until `destroy` has run.
        let hccl_name = move |_: &str| unsafe { name_of(raw, device) };
        context.detached("HcclCommDestroy", self.timeout, move || {
            name.destroy(hccl_name, destroy)
        })
    }
}
