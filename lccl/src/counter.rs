//! LCCL's count of its calls, which is kept in a range where it is safe.
//!
//! A kernel waits until a flag in a staging buffer holds the number of its call. That has two
//! faults:
//! - Each kernel has its flags where others put data, and none clears them. LCCL counts from 1, so
//!   token ids or lengths of an earlier call can equal the number. The kernel then does not wait,
//!   and gives a wrong result.
//! - A group with graphs counts in an `i32` on the device. When that overflows, the kernels use
//!   memory outside their buffers.
//!
//! So the upper bytes of the count are overwritten with ones that are unlike usual data. The lower 24
//! bits go on counting, so the halves of the staging buffer still alternate, and no number comes
//! back within 2²⁴ calls. That also holds if another library makes calls before or in between.
//! [`clearing`](crate::clearing) deals with the data that can still equal a number.

use std::{
    ptr,
    sync::atomic::{AtomicI64, AtomicU32, Ordering::Relaxed},
};

use acl::internal::{CommState, RawHandle};
use cann_sys::aclrtMemcpyKind;
use hccl::{Result, Stream, internal::RankInfo};

use crate::{issue::Target, layout::Layout, raw::RawComm};

/// The bits that count. The others stay those of the start.
const COUNTING_BITS: i64 = (1 << 24) - 1;
/// Some kernels compare only the lower 32 bits. Those are a NaN as f16, 1e37 as bf16 or f32, and
/// 2e9 as i32. Others shift all of it left by 20 bits, and need a positive result, whose upper half
/// the first kind must not take for its own number.
const HOST_START: i64 = 0x7c0_7d00_0000;
/// The top byte of the count on the device. It is low because calls by the raw handle do not rewind
/// the count, and so need the room up to `i32::MAX`. It is above the bytes of masks, and makes a
/// number of about 190 million.
const LOW_TOP_BYTE: u8 = 0x0b;
/// The top byte during a kernel for which [`LOW_TOP_BYTE`] is too like data, such as a small f16.
const HIGH_TOP_BYTE: u8 = 0x7d;
/// How many operations outside graphs share one rewind of the count on the device.
const REWIND_PERIOD: u32 = 1 << 16;

/// Where a communicator counts its calls.
pub(crate) enum CallCounter {
    /// One rank has no peer to wait for.
    Unused,
    /// The address of an `i64` in the `LcalComm`.
    Host(RawHandle),
    /// For a group with graphs.
    Device {
        /// The address of the `i32`.
        count: RawHandle,
        /// The address of [`LOW_TOP_BYTE`] and [`HIGH_TOP_BYTE`], which live as long as the count.
        top_bytes: RawHandle,
        /// The operations so far that were not captured. A foreign communicator has none, because
        /// its owner's calls are not seen. It is rewound before every operation.
        uncaptured: Option<AtomicU32>,
    },
}

/// What decides how an operation sets the count on the device.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    Uncaptured,
    /// It is the group's first operation in its graph.
    FirstInGraph,
    LaterInGraph,
    /// Wherever it is, it needs a high number.
    Raised,
}

impl CallCounter {
    /// Sets the count of a new communicator to its start.
    ///
    /// # Safety
    /// The communicator must be initialised, have made no call, and outlive the result.
    pub(crate) unsafe fn start(raw: RawComm, info: RankInfo, graphs: bool) -> Result<Self> {
        if info.size == 1 {
            return Ok(Self::Unused);
        }
        // SAFETY: the caller vouches for the communicator, so nobody else is using its count.
        unsafe {
            let layout = Layout::of_new(raw, info)?;
            if !graphs {
                layout.host_count().write(HOST_START);
                return Ok(Self::Host(RawHandle::new(layout.host_count().cast())));
            }
            let [count, spare] = layout.device_counts()?;
            write_on_device(raw, info, count, [0, 0, 0, LOW_TOP_BYTE])?;
            Self::on_device(raw, info, [count, spare], Some(AtomicU32::new(0)))
        }
    }

    /// Finds the count of another library's communicator. It stays as it is until the first
    /// operation, because only there are all ranks at the same call.
    ///
    /// # Safety
    /// The communicator must be initialised, be in no call, and outlive the result.
    pub(crate) unsafe fn find(raw: RawComm, info: RankInfo, graphs: bool) -> Result<Self> {
        if info.size == 1 {
            return Ok(Self::Unused);
        }
        // SAFETY: the caller vouches for the communicator.
        unsafe {
            let layout = Layout::of_foreign(raw, info)?;
            if graphs {
                Self::on_device(raw, info, layout.device_counts()?, None)
            } else {
                Ok(Self::Host(RawHandle::new(layout.host_count().cast())))
            }
        }
    }

    /// # Safety
    /// The addresses must be those of [`Layout::device_counts`].
    unsafe fn on_device(
        raw: RawComm,
        info: RankInfo,
        [count, spare]: [RawHandle; 2],
        uncaptured: Option<AtomicU32>,
    ) -> Result<Self> {
        // SAFETY: no kernel uses that entry. If a copy reads it, it has this value already.
        unsafe { write_on_device(raw, info, spare, [LOW_TOP_BYTE, HIGH_TOP_BYTE, 0, 0]) }?;
        Ok(Self::Device {
            count,
            top_bytes: spare,
            uncaptured,
        })
    }

    /// The position of the next operation that `comm` queues on `stream`.
    #[inline]
    pub(crate) fn position(
        &self,
        comm: &CommState,
        stream: &Stream,
        needs_high_number: impl FnOnce() -> bool,
    ) -> Result<Position> {
        let Self::Device { uncaptured, .. } = self else {
            return Ok(Position::Uncaptured);
        };
        if needs_high_number() {
            return Ok(Position::Raised);
        }
        Ok(match stream.capture_id()? {
            None => Position::Uncaptured,
            Some(capture) if uncaptured.is_some() && comm.has_call_in(capture) => {
                Position::LaterInGraph
            }
            Some(_) => Position::FirstInGraph,
        })
    }

    #[inline]
    fn on_host(&self) -> Option<&AtomicI64> {
        let Self::Host(count) = self else {
            return None;
        };
        // SAFETY: it is an aligned `i64` of the communicator, which outlives `self`. Only an
        // operation comes here, during which LCCL is in no call.
        Some(unsafe { AtomicI64::from_ptr(count.raw().cast()) })
    }

    /// Whether the count on the host has used up its range. That on the device cannot be seen.
    #[inline]
    pub(crate) fn is_used_up(&self) -> bool {
        self.on_host()
            .is_some_and(|count| count.load(Relaxed) > HOST_START | COUNTING_BITS)
    }

    /// Moves the count on the host into its range.
    #[inline]
    pub(crate) fn rewind_on_host(&self) {
        if let Some(count) = self.on_host() {
            count.store(HOST_START | count.load(Relaxed) & COUNTING_BITS, Relaxed);
        }
    }

    /// Runs an operation's `calls` with the count in its range.
    ///
    /// On the device that takes a copy of one byte, so it is done once in each graph and seldom
    /// outside them. All ranks do it before the same operations.
    ///
    /// # Safety
    /// `target` must be of the communicator that this was made for, which is in no other call.
    #[inline]
    pub(crate) unsafe fn number(
        &self,
        target: Target,
        position: Position,
        calls: impl FnOnce(Target) -> Result<()>,
    ) -> Result<()> {
        let (count, top_bytes, uncaptured) = match self {
            Self::Unused => return calls(target),
            Self::Host(_) => {
                self.rewind_on_host();
                return calls(target);
            }
            Self::Device {
                count,
                top_bytes,
                uncaptured,
            } => (count.raw(), top_bytes.raw(), uncaptured),
        };
        // SAFETY: both are in the communicator's memory, which streams and graphs keep.
        let set_top_byte = |from| unsafe { target.copy(from, count.wrapping_byte_add(3), 1) };
        let is_due = match position {
            Position::Uncaptured => uncaptured
                .as_ref()
                .is_none_or(|so_far| so_far.fetch_add(1, Relaxed).is_multiple_of(REWIND_PERIOD)),
            Position::FirstInGraph => true,
            Position::LaterInGraph => false,
            Position::Raised => {
                set_top_byte(top_bytes.wrapping_byte_add(1))?;
                let outcome = calls(target);
                return outcome.and(set_top_byte(top_bytes));
            }
        };
        if is_due {
            set_top_byte(top_bytes)?;
        }
        calls(target)
    }
}

/// # Safety
/// `to` must be an `i32` on the rank's device that no kernel is using.
unsafe fn write_on_device(
    raw: RawComm,
    info: RankInfo,
    to: RawHandle,
    bytes: [u8; 4],
) -> Result<()> {
    let from = ptr::from_ref(&bytes).cast();
    let kind = aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_DEVICE;
    // SAFETY: both addresses hold four bytes.
    let write = || unsafe { acl::call!(raw.library.acl, aclrtMemcpy(to.raw(), 4, from, 4, kind)) };
    info.device.with_context(write)
}

#[cfg(test)]
mod tests {
    use super::{COUNTING_BITS, HIGH_TOP_BYTE, HOST_START, LOW_TOP_BYTE};

    /// Kernels leave their number shifted by 0, 10, 20 or 32 bits, in the same places.
    #[test]
    fn no_kernel_takes_the_flag_of_another_kind_for_its_own() {
        let on_device = [LOW_TOP_BYTE, HIGH_TOP_BYTE].map(|byte| i64::from(byte) << 24);
        for starts in [&[HOST_START][..], &on_device] {
            let mut ranges = Vec::new();
            for start in starts {
                // The count leaves its range for a while before it is rewound.
                let end = start + 2 * COUNTING_BITS;
                ranges.extend([0, 10, 20, 32].map(|shift| (start << shift, end << shift)));
            }
            ranges.sort_unstable();
            assert!(ranges[0].0 > 0);
            assert!(ranges.is_sorted_by(|a, b| a.1 < b.0), "{ranges:x?}");
        }
    }
}
