//! Memory files and their mappings. They have no name, so nothing outlives the processes.

use std::{
    fmt::Display,
    os::fd::{AsFd, OwnedFd},
    ptr,
};

use rustix::{
    fs::{self, FallocateFlags, MemfdFlags},
    mm::{self, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
};

use crate::error::{Fail, Result};

/// A multiple of every page size, and the size of a huge page where pages are 4 KiB.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A sparse file of zeroes. It is shorter than `bytes` if `ulimit -f` is, because the kernel kills
/// a process that makes a longer one. So check [`file_bytes`] before using a range of it.
pub(crate) fn memory_file(name: &str, bytes: u64) -> Result<OwnedFd> {
    let bytes = bytes.min(getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX));
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC)
        .and_then(|file| fs::ftruncate(&file, bytes).map(|()| file));
    file.map_err(|error| Fail::os("create shared memory", error))
}

pub(crate) fn file_bytes(file: impl AsFd) -> Result<u64> {
    let status = fs::fstat(file).map_err(|error| Fail::os("measure shared memory", error))?;
    Ok(status.st_size.cast_unsigned())
}

/// Says that `what` does not fit in a memory file of `bytes`.
pub(crate) fn file_too_short(what: impl Display, bytes: u64) -> String {
    format!(
        "the mock keeps its memory in files, which `ulimit -f` limits to {bytes} bytes, and has no \
         room for {what}; raise that limit"
    )
}

/// Gives a range's pages back to the system. It then reads as zeroes.
pub(crate) fn discard(file: impl AsFd, offset: u64, bytes: u64) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    // If it fails, the pages merely stay in use.
    let _ = fs::fallocate(file, flags, offset, bytes);
}

/// Replaces a range of a mapping with zeroes that are in no file.
///
/// # Safety
/// The range must start on a page, lie within a [`Mapping`], and be in nobody's use.
pub(crate) unsafe fn make_private(start: *mut u8, bytes: usize) -> Result {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: the caller vouches for the range.
    let mapped = unsafe { mm::mmap_anonymous(start.cast(), bytes, access, flags) };
    mapped
        .map(drop)
        .map_err(|error| Fail::os(&format!("map {bytes} bytes of memory"), error))
}

/// A shared mapping that starts on a huge page's boundary.
pub(crate) struct Mapping {
    start: *mut u8,
    reserved: (*mut u8, usize),
}

// SAFETY: a mapping belongs to the process, and this type never touches what is in it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(file: impl AsFd, offset: u64, bytes: usize) -> Result<Self> {
        let failed = |error| Fail::os(&format!("map {bytes} bytes of shared memory"), error);
        let room = bytes + HUGE_PAGE;
        let reserve = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        let reserved =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), reserve) };
        let reserved = reserved.map_err(failed)?.cast::<u8>();
        let mapping = Self {
            start: reserved.map_addr(|address| address.next_multiple_of(HUGE_PAGE)),
            reserved: (reserved, room),
        };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let share = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the range lies within the reservation just made.
        unsafe { mm::mmap(mapping.start.cast(), bytes, access, share, file, offset) }
            .map_err(failed)?;
        Ok(mapping)
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the reservation is ours, and pointers into it do not outlive `self`.
        let _ = unsafe { mm::munmap(self.reserved.0.cast(), self.reserved.1) };
    }
}
