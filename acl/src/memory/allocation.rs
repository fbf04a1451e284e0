//! One allocation, which is freed when its last buffer and its last queued use are gone.

use std::{
    ffi::c_void,
    mem, ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use cann_sys::aclrtMemMallocPolicy as Policy;

use super::pinned::PinnedUses;
use crate::{
    Device, Result,
    internal::{RawHandle, log_failure, prelude::*},
    pool::{self, Piece},
};

/// Memory that peers reach over HCCS must start on a huge page.
const HUGE_PAGE: usize = 2 << 20;
/// Host memory that is registered must start on a page, and many Ascend hosts have pages of 64 KiB.
pub const HOST_PAGE: usize = 64 << 10;

pub(crate) enum Kind {
    Device,
    /// Device memory that starts on a huge page.
    Aligned,
    /// Device memory that is freed by whoever owns this.
    Foreign(#[expect(dead_code, reason = "only dropped")] Box<dyn Send + Sync>),
    /// Device memory that goes back to a pool.
    Pooled(Piece),
    /// Pinned memory that the host borrows between copies.
    Pinned(PinnedUses),
    /// Pinned memory that the host only copies from and to. It starts on a [`HOST_PAGE`].
    SharedHost,
}

pub struct Allocation {
    pub(crate) device: Device,
    pub(crate) kind: Kind,
    base: RawHandle,
    /// Its size, until a stream first keeps it.
    fresh_bytes: AtomicUsize,
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Allocation")
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}

impl Allocation {
    /// Host memory comes zeroed. Before it reports that memory has run out, this frees what is
    /// cached, and what only finished work still holds.
    pub(crate) fn new(device: Device, kind: Kind, bytes: usize) -> Result<Self> {
        let base = device
            .with_reclaim(|| device.with_default_context(|| allocate(device, &kind, bytes)))
            .map_err(|error| pool::explain_shortage(device, bytes, error))?;
        // SAFETY: `allocate` has just given `base` for these.
        Ok(unsafe { Self::adopt(device, kind, base, bytes) })
    }

    /// Like [`new`](Self::new), with one attempt.
    pub(crate) fn without_reclaim(device: Device, kind: Kind, bytes: usize) -> Result<Self> {
        let base = device.with_default_context(|| allocate(device, &kind, bytes))?;
        // SAFETY: `allocate` has just given `base` for these.
        Ok(unsafe { Self::adopt(device, kind, base, bytes) })
    }

    /// # Safety
    /// `base` must come from [`allocate`] with the same arguments, and have no other owner.
    unsafe fn adopt(device: Device, kind: Kind, base: RawHandle, bytes: usize) -> Self {
        let allocation = Self {
            device,
            kind,
            base,
            fresh_bytes: bytes.max(1).into(),
        };
        if allocation.is_host() {
            let start = base.raw().cast::<u8>().with_addr(allocation.start());
            // SAFETY: `aclrtMallocHost` gave `bytes` from `start` on, which nobody else knows yet.
            unsafe { start.write_bytes(0, bytes) };
        }
        allocation
    }

    pub(crate) fn of_piece(device: Device, piece: Piece, bytes: usize) -> Self {
        Self {
            device,
            base: RawHandle::new(ptr::with_exposed_provenance_mut(piece.start())),
            kind: Kind::Pooled(piece),
            fresh_bytes: bytes.into(),
        }
    }

    /// Takes out its piece, if it is pooled. It then owns nothing.
    pub(crate) fn take_piece(&mut self) -> Option<Piece> {
        match mem::replace(&mut self.kind, Kind::Foreign(Box::new(()))) {
            Kind::Pooled(piece) => Some(piece),
            other => {
                self.kind = other;
                None
            }
        }
    }

    pub(crate) fn foreign(
        device: Device,
        start: *mut c_void,
        bytes: usize,
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        Self {
            device,
            kind: Kind::Foreign(owner),
            base: RawHandle::new(start),
            fresh_bytes: bytes.max(1).into(),
        }
    }

    /// Its size the first time, and 0 from then on.
    #[inline]
    pub(crate) fn take_fresh_bytes(&self) -> usize {
        match self.fresh_bytes.load(Relaxed) {
            0 => 0,
            _ => self.fresh_bytes.swap(0, Relaxed),
        }
    }

    pub(crate) fn start(&self) -> usize {
        let base = self.base.raw().addr();
        match self.kind {
            Kind::Aligned => base.next_multiple_of(HUGE_PAGE),
            Kind::SharedHost => base.next_multiple_of(HOST_PAGE),
            _ => base,
        }
    }

    #[inline]
    pub(crate) fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned(_) | Kind::SharedHost)
    }
}

fn allocate(device: Device, kind: &Kind, bytes: usize) -> Result<RawHandle> {
    let api = device.api();
    let mut base = ptr::null_mut();
    // The vendor refuses 0 bytes, and some calls refuse a null pointer even with no elements.
    let bytes = bytes.max(1);
    // SAFETY: `base` is valid for a write. `bytes` is near `isize::MAX` at most, so the sum fits.
    unsafe {
        match kind {
            Kind::Pinned(_) => call!(api, aclrtMallocHost(&mut base, bytes)),
            Kind::SharedHost => call!(api, aclrtMallocHost(&mut base, bytes + HOST_PAGE)),
            Kind::Aligned => {
                let policy = Policy::ACL_MEM_MALLOC_HUGE_ONLY;
                call!(api, aclrtMalloc(&mut base, bytes + HUGE_PAGE, policy))
            }
            _ => {
                let policy = Policy::ACL_MEM_MALLOC_HUGE_FIRST;
                call!(api, aclrtMalloc(&mut base, bytes, policy))
            }
        }
    }?;
    Ok(RawHandle::new(base))
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if matches!(self.kind, Kind::Foreign(_) | Kind::Pooled(_)) {
            return;
        }
        let api = self.device.api();
        let base = self.base.raw();
        // SAFETY: `base` came from the matching call. Streams and graphs share the allocation for
        // as long as their work may use it, so none does now.
        let freed = self.device.with_default_context(|| unsafe {
            if self.is_host() {
                call!(api, aclrtFreeHost(base))
            } else {
                call!(api, aclrtFree(base))
            }
        });
        log_failure("freeing a buffer", freed);
    }
}
