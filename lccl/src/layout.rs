//! Where an `LcalComm` keeps its count of calls and its staging buffer. LCCL has no call that gives
//! them, so they are found by the layout of LCCL's structs, which is checked first.

use std::{ffi::c_void, ptr};

use acl::internal::RawHandle;
use hccl::{Error, ErrorKind, Result, internal::RankInfo};

use crate::{raw::RawComm, topology::MAX_RANKS};

/// `LcalComm` holds its `CommArgs` within this many bytes of its start.
const MAX_ARGUMENTS_OFFSET: usize = 4096;
/// The size of `CommArgs` from ATB 8.3 on. Before, it had no counts.
const ARGUMENTS_SIZE: usize = 133_048;
/// The offset in `CommArgs` of `peerMems`, the address of each rank's staging buffer.
const BUFFERS_OFFSET: usize = 24;
/// The offset in `CommArgs` of `magics`, an `i32` for each size of group.
const COUNTS_OFFSET: usize = 132_528;

/// The start of `LcalComm`, which is the same from ATB 8.1 on, in both C++ ABIs.
#[repr(C)]
struct CommHead {
    rank: i32,
    size: i32,
    _local_comm_size: i32,
    local_rank: i32,
    local_size: i32,
    _device: i32,
    count: i64,
    is_initialised: u8,
}

/// A communicator that starts with a [`CommHead`].
pub(crate) struct Layout {
    raw: RawComm,
    size: usize,
    /// Its `CommArgs` on the host.
    arguments: *mut c_void,
}

impl Layout {
    /// # Safety
    /// The communicator must be initialised, have made no call, and outlive the result.
    pub(crate) unsafe fn of_new(raw: RawComm, info: RankInfo) -> Result<Self> {
        // SAFETY: the caller vouches for the communicator.
        let (layout, head) = unsafe { Self::read(raw, info) }?;
        (head.count == 1).then_some(layout).ok_or_else(unknown)
    }

    /// The count may have any value here, so the fields on both sides of it are checked.
    ///
    /// # Safety
    /// The communicator must be initialised, be in no call, and outlive the result.
    pub(crate) unsafe fn of_foreign(raw: RawComm, info: RankInfo) -> Result<Self> {
        // SAFETY: the caller vouches for the communicator.
        let (layout, head) = unsafe { Self::read(raw, info) }?;
        // SAFETY: `CommArgs` starts with these fields.
        let [_, local_rank, _, local_size] = unsafe { layout.arguments.cast::<[i32; 4]>().read() };
        let is_known = [head.local_rank, head.local_size] == [local_rank, local_size]
            && head.count >= 1
            && head.is_initialised == 1;
        if !is_known {
            return Err(unknown());
        }
        // If the library can count on the device, only a known release tells whether it does.
        if raw.library.has_graphs() {
            layout.device_counts()?;
        }
        Ok(layout)
    }

    /// # Safety
    /// The communicator must be initialised, and be in no call.
    unsafe fn read(raw: RawComm, info: RankInfo) -> Result<(Self, CommHead)> {
        let comm = raw.as_ptr();
        let mut arguments = ptr::null_mut();
        // SAFETY: the caller vouches for the communicator.
        unsafe { lcal!(raw.library, LcalGetCommArgsHost(comm, &mut arguments)) }
            .map_err(|_| unknown())?;
        let offset = arguments.addr().wrapping_sub(comm.addr());
        if !(size_of::<CommHead>()..MAX_ARGUMENTS_OFFSET).contains(&offset) {
            return Err(unknown());
        }
        // SAFETY: a member lies that far behind the handle, so the handle is the address of an
        // object that is larger than the head.
        let head = unsafe { comm.cast::<CommHead>().read() };
        if [head.rank, head.size] != [info.rank as i32, info.size as i32] {
            return Err(unknown());
        }
        // SAFETY: the caller vouches for the communicator, and it has that rank.
        if unsafe { staging_buffer(raw, info.rank) }?.is_null() {
            return Err(unknown());
        }
        let size = info.size;
        let layout = Self {
            raw,
            size,
            arguments,
        };
        Ok((layout, head))
    }

    /// The number of the next call, in a group without graphs.
    pub(crate) fn host_count(&self) -> *mut i64 {
        // SAFETY: the object starts with a head.
        unsafe { &raw mut (*self.raw.as_ptr().cast::<CommHead>()).count }
    }

    /// The device addresses of two `i32`: the number of the last call in a group with graphs, and
    /// one that LCCL does not use.
    pub(crate) fn device_counts(&self) -> Result<[RawHandle; 2]> {
        let raw = self.raw;
        let mut copy = ptr::null_mut();
        // SAFETY: the communicator outlives `self`.
        unsafe { lcal!(raw.library, LcalGetCommArgsDev(raw.as_ptr(), &mut copy)) }?;
        // The address of the device's copy follows the struct in `LcalComm`, and so shows its size.
        // SAFETY: the search ends at that field, so it stays within the object.
        let holds_copy = |&offset: &usize| unsafe {
            self.arguments.byte_add(offset).cast::<usize>().read() == copy.addr()
        };
        let mut offsets = (0..=ARGUMENTS_SIZE).step_by(size_of::<usize>());
        if offsets.find(holds_copy) != Some(ARGUMENTS_SIZE) {
            return Err(unknown());
        }
        let entry = |index: usize| copy.wrapping_byte_add(COUNTS_OFFSET + 4 * (index % MAX_RANKS));
        // LCCL uses only the entry for the group's size, so the next is free.
        Ok([entry(self.size - 1), entry(self.size)].map(RawHandle::new))
    }
}

/// The device address of the staging buffer of `rank`.
///
/// # Safety
/// The communicator must be initialised, and `rank` must be its own.
pub(crate) unsafe fn staging_buffer(raw: RawComm, rank: usize) -> Result<*mut c_void> {
    let mut arguments = ptr::null_mut();
    // SAFETY: the caller vouches for the communicator. `CommArgs` has that array in every release.
    unsafe {
        lcal!(
            raw.library,
            LcalGetCommArgsHost(raw.as_ptr(), &mut arguments)
        )?;
        let buffers = arguments.byte_add(BUFFERS_OFFSET).cast::<*mut c_void>();
        Ok(buffers.add(rank).read())
    }
}

#[cold]
fn unknown() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "this liblcal.so has an unknown layout, so its count of calls cannot be set, and its \
         kernels could take data for a flag and give a wrong result; use ATB 8.3 to 9.1, or HCCL",
    )
}
