//! LCCL's library and its communicator pointer, with no ownership.

use std::{ffi::c_void, mem::MaybeUninit};

use acl::internal::{RawHandle, prelude::*};
use cann_sys::Api;
use hccl::{Error, Result, Runtime};

/// The functions of `liblcal.so`, and those of ACL, from which errors take the vendor's message.
#[derive(Clone, Copy)]
pub(crate) struct Library {
    pub(crate) lcal: &'static Api,
    pub(crate) acl: &'static Api,
}

impl Library {
    pub(crate) fn get() -> Result<Self> {
        let runtime = Runtime::get()?;
        let unavailable = |error: Error| error.with_hint("HCCL works without it");
        Ok(Self {
            lcal: runtime.lcal_api().map_err(unavailable)?,
            acl: runtime.api(),
        })
    }

    /// Whether it has the init call that makes a communicator for graphs.
    pub(crate) fn has_graphs(self) -> bool {
        self.lcal.LcalCommInitRankWithCustDomainSize.is_some()
    }
}

/// An `LcalComm`, which any thread may pass to LCCL.
#[derive(Clone, Copy)]
pub(crate) struct RawComm {
    pub(crate) library: Library,
    handle: RawHandle,
}

impl RawComm {
    pub(crate) fn new(library: Library, comm: *mut c_void) -> Self {
        let handle = RawHandle::new(comm);
        Self { library, handle }
    }

    #[inline]
    pub(crate) fn as_ptr(self) -> *mut c_void {
        self.handle.raw()
    }

    /// Constructs a C++ `Lcal::Lccl` object, passes it to `method` as `this`, and destructs it. The
    /// vendor's own C API does the same for each call.
    ///
    /// # Safety
    /// The communicator must be valid.
    #[inline]
    pub(crate) unsafe fn with_object<R>(
        self,
        method: impl FnOnce(*const c_void) -> Result<R>,
    ) -> Result<R> {
        // The class has 16 bytes. The rest is room for a release that adds fields.
        let mut object = MaybeUninit::<[u128; 16]>::uninit();
        let this = object.as_mut_ptr().cast();
        // SAFETY: `this` is large and aligned enough, and the caller vouches for the communicator.
        unsafe { symbol!(self.library, LcclConstruct)?(this, self.as_ptr()) };
        let outcome = method(this);
        if let Some(destruct) = self.library.lcal.LcclDestruct {
            // SAFETY: the object was constructed above. Its destructor does not free a communicator
            // that it was given.
            unsafe { destruct(this) };
        }
        outcome
    }
}
