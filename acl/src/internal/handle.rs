//! Addresses that belong to the vendor's libraries.

use std::{ffi::c_void, ptr};

/// A vendor's handle or a device address, which any thread may pass to the vendor's calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawHandle(usize);

impl RawHandle {
    /// Wraps `raw`. Whoever uses the result must know that it is still valid.
    #[inline]
    pub fn new(raw: *mut c_void) -> Self {
        Self(raw.expose_provenance())
    }

    /// The pointer for a C call.
    #[inline]
    pub fn raw(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }
}
