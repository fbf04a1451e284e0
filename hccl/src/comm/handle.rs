//! The life of an `HcclComm`.

use std::{
    ffi::{CStr, CString, c_void},
    ptr,
    sync::Arc,
    time::Duration,
};

use acl::{
    call,
    internal::{Context, Endpoint, Resource, Status},
};
use cann_sys::{COMM_NAME_MAX_LENGTH, HcclResult};

use super::{Comm, Family, Place, Rules, names::Name};
use crate::{Device, Error, ErrorKind, Result, Runtime, SharedBuffer, net::Deadline};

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

    /// # Safety
    /// This must be a valid communicator of `device`.
    pub(super) unsafe fn name(self, device: Device) -> Result<CString> {
        let mut name = [0u8; COMM_NAME_MAX_LENGTH as usize + 1];
        let (api, out) = (device.api(), name.as_mut_ptr().cast());
        // SAFETY: the caller vouches for the handle, and HCCL writes at most COMM_NAME_MAX_LENGTH.
        unsafe { call!(api, HcclGetCommName(self.get(), out)) }?;
        let name = CStr::from_bytes_until_nul(&name).map_err(Error::other)?;
        Ok(name.into())
    }
}

/// Who made a communicator, and what must outlive it.
pub(super) enum Origin {
    Ours,
    SubGroup { parent: Arc<Endpoint> },
    Foreign { _owner: Box<dyn Send + Sync> },
}

/// What belongs to a communicator that we have made.
pub(super) struct Made {
    pub(super) name: Name,
    /// HCCL keeps streams of its own there.
    pub(super) context: Arc<Context>,
}

struct Handle {
    device: Device,
    raw: Raw,
    timeout: Duration,
    /// `None` if the communicator is not ours to destroy.
    made: Option<Made>,
    _origin: Origin,
    /// The memory of the communicator's placeholders.
    _spare: Option<SharedBuffer<u8>>,
}

impl Comm {
    /// Takes charge of `raw`, which is destroyed even if this fails, if it was `made` here.
    pub(super) fn assemble(
        place: Place,
        raw: Raw,
        origin: Origin,
        made: Option<Made>,
        spare: Result<SharedBuffer<u8>>,
    ) -> Result<Self> {
        let is_sub_group = matches!(origin, Origin::SubGroup { .. });
        let name = made.as_ref().map(|made| &made.name);
        let family = Family::new(is_sub_group, name.map(Name::text));
        let register = name.map(Name::registration);
        let handle = Handle {
            device: place.device,
            raw,
            timeout: place.timeout,
            made,
            _origin: origin,
            _spare: spare.as_ref().ok().cloned(),
        };
        let endpoint = Endpoint::new(place.device, place.rank, place.timeout, handle);
        let alive = Arc::default();
        if let Some(register) = register {
            register(&alive, &endpoint);
        }
        let spare = spare?;
        let placeholder = |offset| Raw::new(spare.as_raw().wrapping_byte_add(offset));
        Ok(Self {
            placeholders: [0, size_of::<u64>()].map(placeholder),
            endpoint,
            raw,
            size: place.size,
            rules: Rules::of(Runtime::get()?),
            spare,
            family,
            _alive: alive,
            closed: false,
        })
    }
}

impl Resource for Handle {
    fn context(&self) -> Option<Arc<Context>> {
        self.made.as_ref().map(|made| made.context.clone())
    }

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
        let Some(Made { name, context }) = self.made.take() else {
            return Ok(());
        };
        let _span = tracing::info_span!("destroy").entered();
        let (device, api, raw) = (self.device, self.device.api(), self.raw);
        let deadline = Deadline::after(self.timeout);
        let destroy = move || loop {
            // SAFETY: nothing uses the handle any more, and a busy one is left whole.
            match unsafe { call!(api, HcclCommDestroy(raw.get())) } {
                Err(busy) if busy.kind() == ErrorKind::NotReady && deadline.pause(RETRY_PAUSE) => {}
                outcome => return outcome,
            }
        };
        // SAFETY: the handle is valid until `destroy` has run.
        let hccl_name = move |_: &str| unsafe { raw.name(device) };
        context.detached("HcclCommDestroy", self.timeout, move || {
            name.destroy(hccl_name, destroy)
        })
    }
}
