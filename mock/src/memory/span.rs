//! Checked ranges of memory, as tasks hold them.

use std::{cell::Cell, ffi::c_void, ptr, sync::atomic::Ordering};

use cann_sys::ACL_ERROR_RT_DEVICE_MEM_ERROR;

use super::heap::{FREES, MemoryLocation, heap, is_device_address};
use crate::{
    error::{Fail, Result},
    os,
};

/// A range within one allocation of this process, or an empty one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    /// The address that the user gave.
    pub(crate) address: usize,
    /// Where the CPU reaches it. This stays mapped even if the allocation is freed.
    pub(crate) host: *mut u8,
    /// Where it is in the heap, for [`Peer::at`](super::Peer::at).
    pub(crate) offset: u64,
    pub(crate) bytes: usize,
    pub(crate) location: MemoryLocation,
    /// The id of the allocation, which is never reused.
    pub(crate) allocation: u64,
    /// How many frees the heap had seen when the allocation was last known to be live.
    frees: u64,
}

// SAFETY: the heap is mapped for the life of the process, and no reference to it is ever made.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

/// How a task uses a range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub(crate) span: Span,
    pub(crate) writes: bool,
}

/// Enough for the activations that a model's layer goes through.
const REMEMBERED: usize = 64;

thread_local! {
    /// Recent look-ups, each reaching to the end of its allocation.
    static RECENT: [Cell<Span>; REMEMBERED] = const { [const { Cell::new(Span::EMPTY) }; _] };
}

impl Span {
    pub(crate) const EMPTY: Self = Self {
        address: 0,
        host: ptr::dangling_mut::<u128>().cast(),
        offset: 0,
        bytes: 0,
        location: MemoryLocation::Host,
        allocation: 0,
        frees: 0,
    };

    /// The device or pinned memory at `address`. `None` if it is ordinary host memory.
    #[inline(always)]
    pub(crate) fn find(address: *const c_void, bytes: usize) -> Result<Option<Self>> {
        if bytes == 0 {
            return Ok(Some(Self::EMPTY));
        }
        os::refuse_if_forked()?;
        let frees = FREES.load(Ordering::Acquire);
        let index = address.addr().wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> (usize::BITS - REMEMBERED.ilog2());
        let known = RECENT.with(|recent| recent[index].get());
        if known.address == address.addr() && known.frees == frees && bytes <= known.bytes {
            return Ok(Some(Self { bytes, ..known }));
        }
        let Some(rest) = Self::look_up(address, bytes, frees)? else {
            return Ok(None);
        };
        RECENT.with(|recent| recent[index].set(rest));
        Ok(Some(Self { bytes, ..rest }))
    }

    #[cold]
    fn look_up(address: *const c_void, bytes: usize, frees: u64) -> Result<Option<Self>> {
        let heap = heap()?;
        let Some((offset, allocation)) = heap.locate(address.addr()) else {
            if is_device_address(address.addr()) {
                return Err(Fail::invalid(format!(
                    "{address:p} is in no allocation: it was freed, is out of bounds, or is \
                     another process's"
                )));
            }
            return Ok(None);
        };
        let into = (offset - allocation.offset) as usize;
        let whole = allocation.bytes;
        if bytes > whole - into {
            return Err(Fail::invalid(format!(
                "{bytes} bytes at {address:p} overrun their allocation: they start at byte \
                 {into} of {whole}"
            )));
        }
        Ok(Some(Self {
            address: address.addr(),
            host: heap.view.at(offset, bytes)?,
            offset,
            bytes: whole - into,
            location: allocation.location,
            allocation: allocation.id,
            frees,
        }))
    }

    /// The range at `address`, which must be memory of `device`.
    #[inline]
    pub(crate) fn on_device(address: *const c_void, bytes: usize, device: u32) -> Result<Self> {
        match Self::find(address, bytes)? {
            Some(span) if span.location == MemoryLocation::Device(device) || bytes == 0 => Ok(span),
            found => Err(not_on_device(address, found.map(|it| it.location), device)),
        }
    }

    /// Whether no memory at all has been freed since it was looked up.
    #[inline]
    pub(crate) fn is_surely_live(&self) -> bool {
        FREES.load(Ordering::Acquire) == self.frees || self.bytes == 0
    }

    /// Fails if the allocation was freed. A task asks before it touches the range.
    #[inline]
    pub(crate) fn check_live(&self) -> Result {
        if self.is_surely_live() {
            return Ok(());
        }
        self.look_up_again()
    }

    #[cold]
    fn look_up_again(&self) -> Result {
        match heap()?.allocation_at(self.offset) {
            Some(found) if found.id == self.allocation => Ok(()),
            _ => Err(self.freed()),
        }
    }

    pub(super) fn freed(&self) -> Fail {
        let message = format!(
            "the memory at {:#x} was freed while work on it was queued; synchronize before freeing",
            self.address
        );
        Fail::new(ACL_ERROR_RT_DEVICE_MEM_ERROR, message)
    }

    /// The `bytes` from `start`.
    ///
    /// # Safety
    /// The range must lie within this span, since the users of a span take it to be mapped.
    pub(crate) unsafe fn part(self, start: usize, bytes: usize) -> Self {
        Self {
            address: self.address + start,
            host: self.host.wrapping_add(start),
            offset: self.offset + start as u64,
            bytes,
            ..self
        }
    }

    pub(crate) fn read(self) -> Access {
        Access {
            span: self,
            writes: false,
        }
    }

    pub(crate) fn written(self) -> Access {
        Access {
            span: self,
            writes: true,
        }
    }
}

#[cold]
fn not_on_device(address: *const c_void, found: Option<MemoryLocation>, device: u32) -> Fail {
    Fail::invalid(match found {
        Some(MemoryLocation::Device(other)) => {
            format!("{address:p} is memory of device {other}, not of device {device}")
        }
        _ => format!("{address:p} is host memory, not device memory"),
    })
}
