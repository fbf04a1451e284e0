//! Opaque C handles. They are numbers, so a stale or foreign one is an error, never a crash.

use std::{
    ffi::c_void,
    ptr,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

const INDEX_BITS: u32 = 20;
const CHUNK: usize = 256;
const SERIAL_BITS: u32 = 32;

/// On a cache line of its own, because each rank's thread locks its own slots on every call.
#[repr(align(64))]
struct Slot<T>(Mutex<Option<(usize, Arc<T>)>>);

/// The live objects of one kind.
pub(crate) struct Handles<T> {
    kind: u8,
    chunks: [OnceLock<Box<[Slot<T>]>>; (1 << INDEX_BITS) / CHUNK],
    spare: Mutex<Spare>,
}

struct Spare {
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
            spare: Mutex::new(Spare {
                indices: Vec::new(),
                used: 0,
                serial: 0,
            }),
        }
    }

    /// `None` if a million are live.
    pub(crate) fn insert(&self, object: Arc<T>) -> Option<*mut c_void> {
        let mut spare = self.spare.lock();
        let index = spare.indices.pop().unwrap_or(spare.used);
        let empty = || (0..CHUNK).map(|_| Slot(Mutex::new(None))).collect();
        let chunk = self.chunks.get(index / CHUNK)?.get_or_init(empty);
        spare.used = spare.used.max(index + 1);
        spare.serial = spare.serial.wrapping_add(1);
        let tag = usize::from(self.kind) << SERIAL_BITS | spare.serial as usize;
        let handle = tag << INDEX_BITS | index;
        *chunk[index % CHUNK].0.lock() = Some((handle, object));
        Some(ptr::without_provenance_mut(handle))
    }

    #[inline]
    fn slot(&self, handle: usize) -> Option<&Slot<T>> {
        let index = handle % (1 << INDEX_BITS);
        Some(&self.chunks[index / CHUNK].get()?[index % CHUNK])
    }

    #[inline]
    pub(crate) fn get(&self, handle: *mut c_void) -> Option<Arc<T>> {
        let slot = self.slot(handle.addr())?.0.lock();
        let (owner, object) = slot.as_ref()?;
        (*owner == handle.addr()).then(|| object.clone())
    }

    pub(crate) fn remove(&self, handle: *mut c_void) -> Option<Arc<T>> {
        let slot = self.slot(handle.addr())?;
        let (_, object) = slot
            .0
            .lock()
            .take_if(|(owner, _)| *owner == handle.addr())?;
        self.spare
            .lock()
            .indices
            .push(handle.addr() % (1 << INDEX_BITS));
        Some(object)
    }

    /// The live objects that `wanted` picks, with their handles.
    pub(crate) fn filter(&self, wanted: impl Fn(&T) -> bool) -> Vec<(*mut c_void, Arc<T>)> {
        let slots = self.chunks.iter().map_while(OnceLock::get).flatten();
        slots
            .filter_map(|slot| slot.0.lock().clone())
            .filter(|(_, object)| wanted(object))
            .map(|(handle, object)| (ptr::without_provenance_mut(handle), object))
            .collect()
    }
}
