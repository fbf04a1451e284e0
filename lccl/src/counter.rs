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
//! So the count starts at a number that is unlike any data, and returns there every 2²⁴ calls. To
//! return, its upper bytes are overwritten. That keeps the lowest bit, which selects the half of
//! the staging buffer. LCCL has no call for any of this, so the count is found by the layout of its
//! structs.

use std::{
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicI64, AtomicU32, Ordering::Relaxed},
};

use acl::internal::{CommState, RawHandle};
use cann_sys::aclrtMemcpyKind;
use hccl::{Result, Stream, internal::RankInfo};

use crate::{issue::Target, raw::RawComm, topology::MAX_RANKS};

/// The bits that count. The others stay those of the start.
const COUNTING_BITS: i64 = (1 << 24) - 1;
/// Some kernels compare only the lower 32 bits. Those are a NaN as f16, 1e37 as bf16 or f32, and
/// 2e9 as i32. Others shift all of it left by 20 bits, and need a positive result.
const HOST_START: i64 = 0x7d0_7d00_0000;
/// As bf16 or f32 this is 3e-38, and as i32 19 million. It is low because calls by the raw handle
/// do not rewind the count, and so need the room up to `i32::MAX`.
const DEVICE_START: i32 = 0x0120_0000;
/// How many operations outside graphs share one rewind of the count on the device.
const REWIND_PERIOD: u32 = 1 << 16;

/// `LcalComm` holds its `CommArgs` within this many bytes of its start.
const MAX_ARGUMENTS_OFFSET: usize = 4096;
/// The size of `CommArgs` up to ATB 8.2, when it had no counts.
const FORMER_ARGUMENTS_SIZE: usize = 132_520;
const ARGUMENTS_SIZE: usize = 133_048;
/// The offset in `CommArgs` of `magics`, an `i32` for each size of group.
const COUNTS_OFFSET: usize = 132_528;

/// The start of `LcalComm`, which is the same from ATB 8.1 on, in both C++ ABIs.
#[repr(C)]
struct CommHead {
    rank: i32,
    size: i32,
    other_fields: [i32; 4],
    count: i64,
}

/// Where a communicator counts its calls.
pub(crate) enum CallCounter {
    /// Another library owns the communicator, or its layout is not known.
    Untouched,
    /// The address of an `i64` in the `LcalComm`.
    Host(RawHandle),
    /// For a group with graphs.
    Device {
        /// The address of the `i32`.
        count: RawHandle,
        /// The address of a copy of [`DEVICE_START`], which lives as long as the count.
        start: RawHandle,
        /// The operations so far that were not captured.
        uncaptured: AtomicU32,
    },
}

/// Whether an operation is being captured, as far as that matters to the count.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    Uncaptured,
    /// It is the group's first operation in its graph.
    FirstInGraph,
    LaterInGraph,
}

impl CallCounter {
    /// Sets the count to its start, if it can be found.
    ///
    /// # Safety
    /// The communicator must be initialised, have made no call, and outlive the result.
    pub(crate) unsafe fn start(raw: RawComm, info: RankInfo, graphs: bool) -> Result<Self> {
        // One rank has no peer to wait for.
        if info.size == 1 {
            return Ok(Self::Untouched);
        }
        // SAFETY: the caller vouches for the communicator.
        let counter = unsafe {
            match host_arguments(raw, info) {
                None => Self::Untouched,
                Some(arguments) if graphs => Self::start_on_device(raw, arguments, info)?,
                Some(_) => Self::start_on_host(raw),
            }
        };
        if counter.is_untouched() {
            tracing::warn!(
                target: "hccl::lccl",
                "this liblcal.so has an unknown layout, so its calls are numbered from 1, and \
                 integer data may be taken for a flag; use ATB 8.3 to 9.1, or HCCL"
            );
        }
        Ok(counter)
    }

    /// # Safety
    /// The communicator must start with a [`CommHead`].
    unsafe fn start_on_host(raw: RawComm) -> Self {
        let head = raw.as_ptr().cast::<CommHead>();
        // SAFETY: the caller vouches for the layout, and nobody else has the communicator yet.
        unsafe {
            (*head).count = HOST_START;
            Self::Host(RawHandle::new((&raw mut (*head).count).cast()))
        }
    }

    /// # Safety
    /// `arguments` must be the `CommArgs` in the communicator, which must be initialised.
    unsafe fn start_on_device(
        raw: RawComm,
        arguments: *mut c_void,
        info: RankInfo,
    ) -> Result<Self> {
        let mut copy = ptr::null_mut();
        // SAFETY: the caller vouches for the communicator.
        unsafe { lcal!(raw.library, LcalGetCommArgsDev(raw.as_ptr(), &mut copy)) }?;
        // The address of the device's copy follows the struct in `LcalComm`, and so shows its size.
        // SAFETY: the object has that field. The former size, which is less, is tried first.
        let has_size = |size| unsafe { *arguments.byte_add(size).cast::<*mut c_void>() == copy };
        if has_size(FORMER_ARGUMENTS_SIZE) || !has_size(ARGUMENTS_SIZE) {
            return Ok(Self::Untouched);
        }
        let entry = |index: usize| copy.wrapping_byte_add(COUNTS_OFFSET + 4 * (index % MAX_RANKS));
        // LCCL uses only the entry for the group's size, so the next is free.
        let entries = [entry(info.size - 1), entry(info.size)];
        let value = ptr::from_ref(&DEVICE_START).cast();
        let kind = aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_DEVICE;
        for to in entries {
            // SAFETY: both addresses hold an `i32`, and no kernel has been launched.
            let write =
                || unsafe { acl::call!(raw.library.acl, aclrtMemcpy(to, 4, value, 4, kind)) };
            info.device.with_context(write)?;
        }
        let [count, start] = entries.map(RawHandle::new);
        Ok(Self::Device {
            count,
            start,
            uncaptured: AtomicU32::new(0),
        })
    }

    pub(crate) fn is_untouched(&self) -> bool {
        matches!(self, Self::Untouched)
    }

    /// The position of the next operation that `comm` queues on `stream`.
    #[inline]
    pub(crate) fn position(&self, comm: &CommState, stream: &Stream) -> Result<Position> {
        let Self::Device { .. } = self else {
            return Ok(Position::Uncaptured);
        };
        Ok(match stream.capture_id()? {
            None => Position::Uncaptured,
            Some(capture) if comm.has_call_in(capture) => Position::LaterInGraph,
            Some(_) => Position::FirstInGraph,
        })
    }

    /// Returns the count to its range, if it has left that. Call it before each operation.
    ///
    /// On the device that takes a copy of one byte, so it is done once in each graph and seldom
    /// outside them. All ranks do it before the same operations.
    ///
    /// # Safety
    /// `target` must be of the communicator that this was started for, which is in no other call.
    #[inline]
    pub(crate) unsafe fn rewind(&self, target: Target, position: Position) -> Result<()> {
        match self {
            Self::Untouched => Ok(()),
            Self::Host(count) => {
                // SAFETY: it is an aligned `i64` of the communicator, which nobody else is using.
                let count = unsafe { AtomicI64::from_ptr(count.raw().cast()) };
                count.store(HOST_START | count.load(Relaxed) & COUNTING_BITS, Relaxed);
                Ok(())
            }
            Self::Device {
                count,
                start,
                uncaptured,
            } => {
                let is_due = match position {
                    Position::Uncaptured => uncaptured
                        .fetch_add(1, Relaxed)
                        .is_multiple_of(REWIND_PERIOD),
                    Position::FirstInGraph => true,
                    Position::LaterInGraph => false,
                };
                if !is_due {
                    return Ok(());
                }
                let top_byte = |value: &RawHandle| value.raw().wrapping_byte_add(3);
                // SAFETY: both are in the communicator's memory, which streams and graphs keep.
                unsafe { target.copy(top_byte(start), top_byte(count), 1) }
            }
        }
    }
}

/// The communicator's `CommArgs` on the host, if the communicator starts with a [`CommHead`].
///
/// # Safety
/// The communicator must be initialised, and have made no call.
unsafe fn host_arguments(raw: RawComm, info: RankInfo) -> Option<*mut c_void> {
    let comm = raw.as_ptr();
    let mut arguments = ptr::null_mut();
    // SAFETY: the caller vouches for the communicator.
    unsafe { lcal!(raw.library, LcalGetCommArgsHost(comm, &mut arguments)) }.ok()?;
    let offset = arguments.addr().wrapping_sub(comm.addr());
    if !(size_of::<CommHead>()..MAX_ARGUMENTS_OFFSET).contains(&offset) {
        return None;
    }
    // SAFETY: a member lies that far behind the handle, so the handle is the address of an object
    // that is larger than the head.
    let head = unsafe { comm.cast::<CommHead>().read() };
    let is_head = [head.rank, head.size] == [info.rank as i32, info.size as i32] && head.count == 1;
    is_head.then_some(arguments)
}
