//! Giving HCCL's uneven all-to-all buffers that hold nothing but their parts.
//!
//! It takes any offsets, but most of its algorithms are right only without gaps. Across Atlas A2
//! servers it copies its whole staging buffer over the output. On the AI CPU, CANN 9.0 takes a
//! buffer to be as long as its counts together. With one rank, it ignores the offsets.

use acl::{call, internal::RawHandle};
use cann_sys::aclrtMemcpyKind;

use super::{
    Splits,
    issue::{Buffer, Target},
};
use crate::{DeviceBuffer, Dyn, Result, Stream};

/// One side of an uneven all-to-all, as HCCL gets it.
pub(super) struct Side {
    pub(super) address: RawHandle,
    pub(super) counts: RawHandle,
    pub(super) offsets: RawHandle,
    /// The caller's buffer and its parts, if `address` is that of a packed copy.
    original: Option<(RawHandle, Splits)>,
    element: usize,
}

impl Side {
    /// The side whose parts are at `address` in `buffer`. If it needs a packed copy, that is taken
    /// from the stream's pool and returned too, and must be an operand of the call.
    pub(super) fn new(
        stream: &Stream,
        buffer: &Buffer<'_>,
        address: RawHandle,
        splits: &Splits,
    ) -> Result<(Self, Option<DeviceBuffer<Dyn>>)> {
        let mut side = Self {
            address,
            counts: address_of(&splits.0.counts),
            offsets: address_of(&splits.0.offsets),
            original: None,
            element: buffer.data_type().size(),
        };
        let Some(offsets) = &splits.0.packed else {
            return Ok((side, None));
        };
        let copy = stream.alloc_dyn(buffer.data_type(), splits.0.total)?;
        side.address = Buffer::input(&copy).address(0);
        side.offsets = address_of(offsets);
        side.original = Some((address, splits.clone()));
        Ok((side, Some(copy)))
    }

    /// Queues copies of the caller's parts into the packed copy, if there is one.
    ///
    /// # Safety
    /// The stream must keep both buffers, and the caller's must hold every part.
    pub(super) unsafe fn pack(&self, to: Target) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        let pack = |(own, packed, bytes)| unsafe { copy(to, own, packed, bytes) };
        self.parts().try_for_each(pack)
    }

    /// The reverse of [`pack`](Self::pack).
    ///
    /// # Safety
    /// As for [`pack`](Self::pack).
    pub(super) unsafe fn unpack(&self, to: Target) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        let unpack = |(own, packed, bytes)| unsafe { copy(to, packed, own, bytes) };
        self.parts().try_for_each(unpack)
    }

    /// For each part that is not empty: its address in the caller's buffer, that in the packed copy,
    /// and its bytes.
    fn parts(&self) -> impl Iterator<Item = (RawHandle, RawHandle, usize)> {
        let at = move |start: RawHandle, offset: u64| {
            RawHandle::new(
                start
                    .raw()
                    .wrapping_byte_add(offset as usize * self.element),
            )
        };
        self.original.iter().flat_map(move |(own, splits)| {
            let parts = &*splits.0;
            let offsets = parts.offsets.iter().zip(parts.packed.iter().flatten());
            let filled = offsets.zip(&parts.counts).filter(|(_, count)| **count > 0);
            filled.map(move |((&offset, &packed), &count)| {
                let bytes = count as usize * self.element;
                (at(*own, offset), at(self.address, packed), bytes)
            })
        })
    }
}

/// A rank's part for itself, which is copied where HCCL would fail or crash on it.
#[derive(Clone, Copy)]
pub(super) struct OwnPart {
    from: RawHandle,
    into: RawHandle,
    bytes: usize,
}

impl OwnPart {
    /// `count` elements from each buffer's start index, which the caller has checked.
    pub(super) fn new(
        send: (&Buffer<'_>, usize),
        recv: (&Buffer<'_>, usize),
        count: usize,
    ) -> Self {
        Self {
            from: send.0.address(send.1),
            into: recv.0.address(recv.1),
            bytes: count * recv.0.data_type().size(),
        }
    }

    /// # Safety
    /// The stream must keep both buffers.
    pub(super) unsafe fn copy(self, to: Target) -> Result<()> {
        // SAFETY: the caller vouches for the buffers, which hold the part.
        unsafe { copy(to, self.from, self.into, self.bytes) }
    }
}

pub(super) fn address_of(array: &[u64]) -> RawHandle {
    RawHandle::new(array.as_ptr().cast_mut().cast())
}

/// # Safety
/// Both must be `bytes` of device memory that the stream keeps.
unsafe fn copy(to: Target, from: RawHandle, into: RawHandle, bytes: usize) -> Result<()> {
    let kind = aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_DEVICE;
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        call!(
            to.api,
            aclrtMemcpyAsync(into.raw(), bytes, from.raw(), bytes, kind, to.stream)
        )
    }
}
