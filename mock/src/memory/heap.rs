//! This process's allocations.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicU64, Ordering},
};

use cann_sys::ACL_ERROR_RT_MEMORY_ALLOCATION;
use once_cell::sync::OnceCell;
use parking_lot::RwLock;

use super::{
    free_list::FreeList,
    window::{OFFSET_BITS, Window},
};
use crate::{
    error::{Fail, Result},
    os::{self, HUGE_PAGE, Offer, ProcessId},
    settings::{MAX_DEVICES, settings},
};

/// Set in every device address. It lies above what Linux maps, and below aarch64's ignored byte.
const DEVICE_BIT: usize = 1 << 53;
/// As f16, bf16, f32 and f64, bytes of this value are a NaN or very large.
const FRESH: u8 = 0x7f;
/// Of a larger allocation only the ends are filled, so that one that is barely used stays sparse.
const FILL_WHOLE: usize = 256 << 20;
const MADV_COLLAPSE: i32 = 25;

/// Where an allocation is, as its user sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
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
    pub(crate) place: Place,
    reserved: usize,
}

pub(crate) struct Heap {
    pub(crate) process: ProcessId,
    pub(super) window: Window,
    /// The device address of offset 0. It differs between processes, as on hardware it may.
    base: usize,
    /// Rises with each free, so that a look-up stays good while this is unchanged.
    pub(super) frees: AtomicU64,
    book: RwLock<Book>,
    offer: OnceCell<Option<Offer>>,
}

struct Book {
    free: FreeList,
    live: BTreeMap<u64, Allocation>,
    /// By offset, how many pins an allocation has, and the allocation if it has been freed.
    pinned: BTreeMap<u64, (usize, Option<Allocation>)>,
    used: Vec<usize>,
    last_id: u64,
}

#[inline]
pub(crate) fn heap() -> Result<&'static Heap> {
    static HEAP: OnceCell<Heap> = OnceCell::new();
    os::refuse_if_forked()?;
    HEAP.get_or_try_init(|| {
        let process = ProcessId::own()?;
        Ok(Heap {
            process,
            window: Window::new(os::memory_file("hccl-mock-heap", 1 << OFFSET_BITS)?),
            base: DEVICE_BIT | ((process.0 >> 54) as usize) << OFFSET_BITS,
            frees: AtomicU64::new(0),
            book: RwLock::new(Book {
                free: FreeList::new(),
                live: BTreeMap::new(),
                pinned: BTreeMap::new(),
                used: vec![0; MAX_DEVICES as usize],
                last_id: 0,
            }),
            offer: OnceCell::new(),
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
        let offer = || Offer::new(&self.process.name("heap"), self.window.file.clone());
        self.offer.get_or_try_init(offer).map(drop)
    }

    /// The bytes in use on a device.
    pub(crate) fn used(&self, device: u32) -> usize {
        self.book.read().used[device as usize]
    }

    /// Returns the address that the user sees.
    pub(crate) fn allocate(&self, place: Place, bytes: usize) -> Result<*mut c_void> {
        let allocation = self.reserve(place, bytes)?;
        let host = self
            .window
            .at(allocation.offset, allocation.reserved)
            .map_err(|fail| {
                self.release(allocation.offset);
                Fail::new(ACL_ERROR_RT_MEMORY_ALLOCATION, fail.message())
            })?;
        // SAFETY: the range is mapped, and nobody else has its address yet.
        unsafe { prepare(host, bytes) };
        Ok(match place {
            Place::Device(_) => ptr::without_provenance_mut(self.base + allocation.offset as usize),
            Place::Host => host.cast(),
        })
    }

    /// Takes device memory that the mock only accounts for, and so never fills.
    pub(crate) fn set_aside(&self, device: u32, bytes: usize) -> Result<*mut c_void> {
        let offset = self.reserve(Place::Device(device), bytes)?.offset;
        Ok(ptr::without_provenance_mut(self.base + offset as usize))
    }

    fn reserve(&self, place: Place, bytes: usize) -> Result<Allocation> {
        super::pin::drop_unneeded();
        let (chip, mut book) = (settings().chip, self.book.write());
        let free = match place {
            Place::Device(device) => chip.memory() - book.used[device as usize],
            Place::Host => chip.memory(),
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
        let reserved = padded.next_multiple_of(64);
        let align = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 64 };
        let offset = book
            .free
            .take(reserved as u64, align as u64)
            .ok_or_else(exhausted)?;
        book.last_id += 1;
        let allocation = Allocation {
            id: book.last_id,
            offset,
            bytes,
            place,
            reserved,
        };
        book.live.insert(offset, allocation);
        if let Place::Device(device) = place {
            book.used[device as usize] += reserved;
        }
        Ok(allocation)
    }

    /// Frees the allocation that starts at `address`, which must be pinned memory or not as told.
    pub(crate) fn free(&self, address: *mut c_void, pinned: bool) -> Result {
        let freed = self.locate(address.addr()).filter(|(offset, allocation)| {
            *offset == allocation.offset
                && (allocation.place == Place::Host) == pinned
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
        let mut book = self.book.write();
        let Some(allocation) = book.live.remove(&offset) else {
            return false;
        };
        self.frees.fetch_add(1, Ordering::Release);
        if let Place::Device(device) = allocation.place {
            book.used[device as usize] -= allocation.reserved;
        }
        match book.pinned.get_mut(&offset) {
            Some((_, freed)) => *freed = Some(allocation),
            None => self.recycle(&mut book, allocation),
        }
        true
    }

    /// Pins the allocation `id`, which holds `offset`, and gives its start. `None` if it was freed.
    pub(super) fn pin(&self, offset: u64, id: u64) -> Option<u64> {
        let mut book = self.book.write();
        let (&start, allocation) = book.live.range(..=offset).next_back()?;
        if allocation.id != id {
            return None;
        }
        book.pinned.entry(start).or_default().0 += 1;
        Some(start)
    }

    pub(super) fn unpin(&self, start: u64) {
        let mut book = self.book.write();
        let Entry::Occupied(mut pins) = book.pinned.entry(start) else {
            return;
        };
        pins.get_mut().0 -= 1;
        if pins.get().0 == 0
            && let (_, Some(freed)) = pins.remove()
        {
            self.recycle(&mut book, freed);
        }
    }

    /// Makes a freed allocation's memory available again.
    fn recycle(&self, book: &mut Book, allocation: Allocation) {
        let offset = allocation.offset;
        let (end, page) = (offset + allocation.reserved as u64, HUGE_PAGE as u64);
        let free = book.free.give(offset..end);
        // Only the huge pages that this has emptied go back. Small buffers come and go too often.
        let first = free.start.next_multiple_of(page).max(offset / page * page);
        let last = (free.end / page * page).min(end.next_multiple_of(page));
        if first < last && allocation.bytes >= HUGE_PAGE / 8 {
            os::discard(&self.window.file, first, last - first);
        }
    }

    /// The offset of a device address or of a pinned host address, and the allocation around it.
    pub(crate) fn locate(&self, address: usize) -> Option<(u64, Allocation)> {
        let on_device = is_device_address(address);
        let offset = match on_device {
            true => address.checked_sub(self.base)? as u64,
            false => self.window.offset_of(address)?,
        };
        let allocation = self.around(offset)?;
        (on_device == (allocation.place != Place::Host)).then_some((offset, allocation))
    }

    pub(super) fn around(&self, offset: u64) -> Option<Allocation> {
        let allocation = *self.book.read().live.range(..=offset).next_back()?.1;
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
            start.write_bytes(FRESH, HUGE_PAGE);
            start.add(bytes - HUGE_PAGE).write_bytes(FRESH, HUGE_PAGE);
            return;
        }
        let huge = bytes / HUGE_PAGE * HUGE_PAGE;
        if huge > 0 {
            (0..huge)
                .step_by(HUGE_PAGE)
                .for_each(|page| start.add(page).write_volatile(FRESH));
            libc::madvise(start.cast(), huge, MADV_COLLAPSE);
        }
        start.write_bytes(FRESH, bytes);
    }
}
