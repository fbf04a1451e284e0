//! The life of an `HcclComm`.

use std::{ffi::c_void, ptr, sync::Arc, time::Duration};

use acl::{
    call,
    internal::{Endpoint, Resource, Status},
};
use cann_sys::HcclResult;

use crate::{Device, DeviceBuffer, ErrorKind, Result, net::Deadline};

const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// An address that any thread may pass to HCCL.
#[derive(Clone, Copy)]
pub(super) struct Raw(usize);

impl Raw {
    pub(super) fn new(raw: *mut c_void) -> Self {
        Self(raw.expose_provenance())
    }

    #[inline]
    pub(super) fn get(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// Who made a communicator, and what must outlive it.
pub(super) enum Origin {
    Ours,
    SubGroup { _parent: Arc<Endpoint> },
    Foreign { _owner: Box<dyn Send + Sync> },
}

pub(super) struct Handle {
    device: Device,
    raw: Raw,
    timeout: Duration,
    origin: Origin,
    /// The memory of the communicator's placeholders.
    _spare: Option<DeviceBuffer<u64>>,
}

impl Handle {
    pub(super) fn new(
        device: Device,
        raw: Raw,
        timeout: Duration,
        origin: Origin,
        spare: Option<DeviceBuffer<u64>>,
    ) -> Self {
        Self {
            device,
            raw,
            timeout,
            origin,
            _spare: spare,
        }
    }
}

impl Resource for Handle {
    fn async_error(&self) -> Result<()> {
        let api = self.device.api();
        if api.HcclGetCommAsyncError.is_none() {
            return Ok(());
        }
        // Ascend 950 leaves the output unwritten.
        let mut status = HcclResult::HCCL_SUCCESS;
        // SAFETY: the handle is valid until `destroy`, and `status` is valid for a write.
        unsafe { call!(api, HcclGetCommAsyncError(self.raw.get(), &mut status)) }?;
        // SAFETY: a device's table is the runtime's.
        let failure = unsafe { status.check(api, "HcclGetCommAsyncError") };
        failure.map_err(|error| match error.kind() {
            // Work was queued, so this is no refusal that the caller can mend.
            ErrorKind::InvalidInput | ErrorKind::Unsupported => error.with_kind(ErrorKind::Vendor),
            _ => error,
        })
    }

    fn destroy(&mut self) -> Result<()> {
        if let Origin::Foreign { .. } = self.origin {
            return Ok(());
        }
        let _span = tracing::info_span!("destroy").entered();
        let (api, raw) = (self.device.api(), self.raw);
        let deadline = Deadline::after(self.timeout);
        let destroy = move || loop {
            // SAFETY: nothing uses the handle any more, and a busy one is left whole.
            match unsafe { call!(api, HcclCommDestroy(raw.get())) } {
                Err(busy) if busy.kind() == ErrorKind::NotReady && deadline.pause(RETRY_PAUSE) => {}
                outcome => return outcome,
            }
        };
        (self.device).detached("HcclCommDestroy", self.timeout, destroy)
    }
}
