//! Opaque C handles. They are numbers, so a stale or foreign one is an error, never a crash.

use std::{
    ffi::c_void,
    ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;

const INDEX_BITS: u32 = 20;
const CHUNK: usize = 256;
const SERIAL_BITS: u32 = 32;

/// On a cache line of its own, because each rank's thread locks its own slots on every call.
#[repr(align(64))]
struct Slot<T> {
    /// The handle, or 0. It changes only under the lock.
    owner: AtomicUsize,
    object: Mutex<Option<Arc<T>>>,
}

impl<T> Slot<T> {
    #[inline]
    fn is(&self, handle: *mut c_void) -> bool {
        !handle.is_null() && self.owner.load(Ordering::Relaxed) == handle.addr()
    }
}

/// The live objects of one kind.
pub(crate) struct Handles<T> {
    kind: u8,
    chunks: [OnceLock<Box<[Slot<T>]>>; (1 << INDEX_BITS) / CHUNK],
    free: Mutex<FreeSlots>,
}

struct FreeSlots {
    indices: Vec<usize>,
    used: usize,
    serial: u32,
}

impl<T> Handles<T> {
    /// `kind` tells this table's handles from those of the others.
    pub(crate) const fn new(kind: u8) -> Self {
        Self {
            kind,
            chunks: [const { OnceLock::new() }; _],
            free: Mutex::new(FreeSlots {
                indices: Vec::new(),
                used: 0,
                serial: 0,
            }),
        }
    }

    /// `None` if a million are live.
    pub(crate) fn insert(&self, object: Arc<T>) -> Option<*mut c_void> {
        let mut free = self.free.lock();
        let index = free.indices.pop().unwrap_or(free.used);
        let empty = || {
            (0..CHUNK)
                .map(|_| Slot {
                    owner: AtomicUsize::new(0),
                    object: Mutex::new(None),
                })
                .collect()
        };
        let chunk = self.chunks.get(index / CHUNK)?.get_or_init(empty);
        free.used = free.used.max(index + 1);
        free.serial = free.serial.wrapping_add(1);
        let tag = usize::from(self.kind) << SERIAL_BITS | free.serial as usize;
        let handle = tag << INDEX_BITS | index;
        let slot = &chunk[index % CHUNK];
        let mut held = slot.object.lock();
        *held = Some(object);
        slot.owner.store(handle, Ordering::Relaxed);
        Some(ptr::without_provenance_mut(handle))
    }

    #[inline(always)]
    fn slot(&self, handle: usize) -> Option<&Slot<T>> {
        let index = handle % (1 << INDEX_BITS);
        Some(&self.chunks[index / CHUNK].get()?[index % CHUNK])
    }

    #[inline]
    pub(crate) fn get(&self, handle: *mut c_void) -> Option<Arc<T>> {
        let slot = self.slot(handle.addr())?;
        slot.object
            .lock()
            .as_ref()
            .filter(|_| slot.is(handle))
            .cloned()
    }

    #[inline]
    pub(crate) fn contains(&self, handle: *mut c_void) -> bool {
        self.slot(handle.addr()).is_some_and(|slot| slot.is(handle))
    }

    pub(crate) fn remove(&self, handle: *mut c_void) -> Option<Arc<T>> {
        let slot = self.slot(handle.addr())?;
        let mut held = slot.object.lock();
        let object = held.take_if(|_| slot.is(handle))?;
        slot.owner.store(0, Ordering::Relaxed);
        drop(held);
        self.free
            .lock()
            .indices
            .push(handle.addr() % (1 << INDEX_BITS));
        Some(object)
    }

    /// The live objects that `wanted` picks, with their handles.
    pub(crate) fn filter(&self, wanted: impl Fn(&T) -> bool) -> Vec<(*mut c_void, Arc<T>)> {
        let slots = self.chunks.iter().map_while(OnceLock::get).flatten();
        slots
            .filter_map(|slot| {
                let held = slot.object.lock();
                Some((slot.owner.load(Ordering::Relaxed), held.clone()?))
            })
            .filter(|(_, object)| wanted(object))
            .map(|(handle, object)| (ptr::without_provenance_mut(handle), object))
            .collect()
    }
}
