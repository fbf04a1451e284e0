//! This process's allocations.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::c_void,
    ops::Range,
    ptr,
    sync::atomic::{AtomicU64, Ordering},
};

use cann_sys::ACL_ERROR_RT_MEMORY_ALLOCATION;
use once_cell::sync::OnceCell;
use parking_lot::RwLock;

use super::{
    free_list::{FreeList, PINNED_UNIT},
    view::{FIRST_OFFSET, HeapView, OFFSET_BITS},
};
use crate::{
    error::{Fail, Result},
    os::{self, FileServer, HUGE_PAGE, ProcessId},
    settings::{MAX_DEVICES, settings},
};

/// Set in every device address. It lies above what Linux maps, and below aarch64's ignored byte.
const DEVICE_BIT: usize = 1 << 53;
/// As f16, bf16, f32 and f64, bytes of this value are a NaN or very large.
const FILL_BYTE: u8 = 0x7f;
/// Of a larger allocation only the ends are filled, so that one that is barely used stays sparse.
const FILL_WHOLE: usize = 256 << 20;
const END_OFFSET: u64 = 1 << OFFSET_BITS;
const MADV_COLLAPSE: i32 = 25;

/// Counts the frees. A cached look-up is valid while this is unchanged.
pub(super) static FREES: AtomicU64 = AtomicU64::new(0);

/// Where an allocation is, as its user sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryLocation {
    /// On the device with this logical id.
    Device(u32),
    /// Pinned host memory.
    Host,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocation {
    /// Never reused.
    pub(crate) id: u64,
    pub(crate) offset: u64,
    pub(crate) bytes: usize,
    pub(crate) location: MemoryLocation,
    reserved: usize,
}

pub(crate) struct Heap {
    pub(crate) process: ProcessId,
    pub(super) view: HeapView,
    /// The device address of offset 0. It differs between processes, as on hardware it may.
    base: usize,
    /// The offset at which the file ends. `ulimit -f` can lower it.
    file_end: u64,
    table: RwLock<AllocationTable>,
    file_server: OnceCell<Option<FileServer>>,
}

struct AllocationTable {
    free: FreeList,
    live: BTreeMap<u64, Allocation>,
    /// By offset, how many reuse guards an allocation has, and the allocation if it has been freed.
    guarded: BTreeMap<u64, (usize, Option<Allocation>)>,
    used: Vec<usize>,
    last_id: u64,
}

#[inline]
pub(crate) fn heap() -> Result<&'static Heap> {
    static HEAP: OnceCell<Heap> = OnceCell::new();
    os::refuse_if_forked()?;
    HEAP.get_or_try_init(|| {
        let process = ProcessId::own()?;
        let file = os::memory_file("hccl-mock-heap", END_OFFSET - FIRST_OFFSET)?;
        Ok(Heap {
            process,
            file_end: FIRST_OFFSET + os::file_bytes(&file)?,
            view: HeapView::new(file),
            base: DEVICE_BIT | ((process.0 >> 54) as usize) << OFFSET_BITS,
            table: RwLock::new(AllocationTable {
                free: FreeList::new(),
                live: BTreeMap::new(),
                guarded: BTreeMap::new(),
                used: vec![0; MAX_DEVICES as usize],
                last_id: 0,
            }),
            file_server: OnceCell::new(),
        })
    })
}

/// Whether `address` has the form of a device address, of any process.
#[inline]
pub(super) fn is_device_address(address: usize) -> bool {
    address / DEVICE_BIT == 1
}

impl Heap {
    /// Lets other processes of this user map the heap, from now on.
    pub(crate) fn share(&self) -> Result {
        let file_server = || FileServer::new(&self.process.name("heap"), self.view.file.clone());
        self.file_server.get_or_try_init(file_server).map(drop)
    }

    /// The bytes in use on a device.
    pub(crate) fn used(&self, device: u32) -> usize {
        self.table.read().used[device as usize]
    }

    /// Returns the address that the user sees.
    pub(crate) fn allocate(&self, location: MemoryLocation, bytes: usize) -> Result<*mut c_void> {
        let allocation = self.reserve(location, bytes, 0..self.file_end)?;
        let host = self
            .view
            .at(allocation.offset, allocation.reserved)
            .map_err(|fail| {
                self.release(allocation.offset);
                Fail::new(ACL_ERROR_RT_MEMORY_ALLOCATION, fail.message())
            })?;
        // SAFETY: the range is mapped, and nobody else has its address yet.
        unsafe { prepare(host, bytes) };
        Ok(match location {
            MemoryLocation::Device(_) => {
                ptr::without_provenance_mut(self.base + allocation.offset as usize)
            }
            MemoryLocation::Host => host.cast(),
        })
    }

    /// Takes device memory that the mock only accounts for, and so never fills.
    pub(crate) fn reserve_unfilled(&self, device: u32, bytes: usize) -> Result<*mut c_void> {
        // A small block may still be written. A large one goes past the end of a short file.
        let within = if bytes < HUGE_PAGE || self.file_end > END_OFFSET / 2 {
            0..self.file_end
        } else {
            self.file_end..END_OFFSET
        };
        let offset = self
            .reserve(MemoryLocation::Device(device), bytes, within)?
            .offset;
        Ok(ptr::without_provenance_mut(self.base + offset as usize))
    }

    /// Like [`reserve_unfilled`](Self::reserve_unfilled), for memory that this process may write,
    /// and that no other reads.
    pub(crate) fn reserve_private(&self, device: u32, bytes: usize) -> Result<*mut c_void> {
        let address = self.reserve_unfilled(device, bytes)?;
        let offset = (address.addr() - self.base) as u64;
        if offset >= self.file_end {
            // SAFETY: the block is new, and one past the end of the file starts on a huge page.
            let map = |host| unsafe { os::make_private(host, bytes) };
            let mapped = self.view.at(offset, bytes).and_then(map);
            mapped.inspect_err(|_| _ = self.release(offset))?;
        }
        Ok(address)
    }

    fn reserve(
        &self,
        location: MemoryLocation,
        bytes: usize,
        within: Range<u64>,
    ) -> Result<Allocation> {
        super::reuse_guard::drop_unneeded();
        let chip = settings().chip;
        let mut table = self.table.write();
        let free = match location {
            MemoryLocation::Device(device) => chip.memory() - table.used[device as usize],
            MemoryLocation::Host => chip.memory(),
        };
        let exhausted = || {
            let message =
                format!("out of memory: {bytes} bytes were asked for, and {free} are free");
            Fail::new(ACL_ERROR_RT_MEMORY_ALLOCATION, message)
        };
        let padded = chip
            .padded(bytes)
            .filter(|&padded| padded <= free)
            .ok_or_else(exhausted)?;
        let unit = match location {
            MemoryLocation::Device(_) => 64,
            MemoryLocation::Host => PINNED_UNIT,
        };
        let reserved = padded.next_multiple_of(unit);
        let align = if bytes >= HUGE_PAGE { HUGE_PAGE } else { unit };
        let offset = match location {
            MemoryLocation::Device(_) => table.free.take(reserved as u64, align as u64, &within),
            MemoryLocation::Host => table
                .free
                .take_pinned(reserved as u64, align as u64, &within),
        };
        let Some(offset) = offset else {
            if within.end == END_OFFSET {
                return Err(exhausted());
            }
            let what = format_args!("{bytes} bytes more");
            let message = os::file_too_short(what, self.file_end - FIRST_OFFSET);
            return Err(Fail::new(ACL_ERROR_RT_MEMORY_ALLOCATION, message));
        };
        table.last_id += 1;
        let allocation = Allocation {
            id: table.last_id,
            offset,
            bytes,
            location,
            reserved,
        };
        table.live.insert(offset, allocation);
        if let MemoryLocation::Device(device) = location {
            table.used[device as usize] += reserved;
        }
        Ok(allocation)
    }

    /// Frees the allocation that starts at `address`. It must be host memory if `pinned`, and else
    /// device memory.
    pub(crate) fn free(&self, address: *mut c_void, pinned: bool) -> Result {
        let freed = self.locate(address.addr()).filter(|(offset, allocation)| {
            *offset == allocation.offset
                && (allocation.location == MemoryLocation::Host) == pinned
                && self.release(*offset)
        });
        freed.map(drop).ok_or_else(|| {
            let maker = if pinned {
                "aclrtMallocHost"
            } else {
                "aclrtMalloc"
            };
            Fail::invalid(format!(
                "{address:p} did not come from {maker}, or was already freed"
            ))
        })
    }

    fn release(&self, offset: u64) -> bool {
        let mut table = self.table.write();
        let Some(allocation) = table.live.remove(&offset) else {
            return false;
        };
        FREES.fetch_add(1, Ordering::Release);
        if let MemoryLocation::Device(device) = allocation.location {
            table.used[device as usize] -= allocation.reserved;
        }
        match table.guarded.get_mut(&offset) {
            Some((_, freed)) => *freed = Some(allocation),
            None => self.recycle(&mut table, allocation),
        }
        true
    }

    /// Adds a reuse guard to the allocation `id`, which holds `offset`, and returns its start.
    /// `None` if it was freed.
    pub(super) fn reuse_guard(&self, offset: u64, id: u64) -> Option<u64> {
        let mut table = self.table.write();
        let (&start, allocation) = table.live.range(..=offset).next_back()?;
        if allocation.id != id {
            return None;
        }
        table.guarded.entry(start).or_default().0 += 1;
        Some(start)
    }

    pub(super) fn remove_guard(&self, start: u64) {
        let mut table = self.table.write();
        let Entry::Occupied(mut guards) = table.guarded.entry(start) else {
            return;
        };
        guards.get_mut().0 -= 1;
        if guards.get().0 == 0
            && let (_, Some(freed)) = guards.remove()
        {
            self.recycle(&mut table, freed);
        }
    }

    /// Makes a freed allocation's memory available again.
    fn recycle(&self, table: &mut AllocationTable, allocation: Allocation) {
        let offset = allocation.offset;
        let end = offset + allocation.reserved as u64;
        let page = HUGE_PAGE as u64;
        let free = table.free.release(offset..end);
        // Only whole huge pages go back to the OS, and not after a small buffer: those are freed
        // too often.
        let first = free.start.next_multiple_of(page).max(offset / page * page);
        let last = (free.end / page * page).min(end.next_multiple_of(page));
        if first < last && allocation.bytes >= HUGE_PAGE / 8 {
            os::discard(&self.view.file, first - FIRST_OFFSET, last - first);
        }
    }

    /// The offset of a device address or of a pinned host address, and the allocation around it.
    pub(crate) fn locate(&self, address: usize) -> Option<(u64, Allocation)> {
        let on_device = is_device_address(address);
        let offset = if on_device {
            address.checked_sub(self.base)? as u64
        } else {
            self.view.offset_of(address)?
        };
        let allocation = self.allocation_at(offset)?;
        (on_device == (allocation.location != MemoryLocation::Host)).then_some((offset, allocation))
    }

    pub(super) fn allocation_at(&self, offset: u64) -> Option<Allocation> {
        let allocation = *self.table.read().live.range(..=offset).next_back()?.1;
        (offset - allocation.offset < allocation.bytes as u64).then_some(allocation)
    }
}

/// Backs fresh memory with huge pages where the kernel allows, and makes it not zero.
///
/// # Safety
/// The range must be mapped and unused.
unsafe fn prepare(start: *mut u8, bytes: usize) {
    // SAFETY: every write is within the range, and collapsing keeps the contents.
    unsafe {
        if bytes > FILL_WHOLE {
            start.write_bytes(FILL_BYTE, HUGE_PAGE);
            start
                .add(bytes - HUGE_PAGE)
                .write_bytes(FILL_BYTE, HUGE_PAGE);
            return;
        }
        let skipped = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
        let huge = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if huge > 0 {
            let first = start.add(skipped);
            (0..huge)
                .step_by(HUGE_PAGE)
                .for_each(|page| first.add(page).write_volatile(FILL_BYTE));
            libc::madvise(first.cast(), huge, MADV_COLLAPSE);
        }
        start.write_bytes(FILL_BYTE, bytes);
    }
}
