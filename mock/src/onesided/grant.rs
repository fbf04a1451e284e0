//! Permission to access exposed memory, and its revocation.
//!
//! Each exposure has a word in its owner's heap, which holds a random key for as long as access is
//! granted. So a peer in any process learns of a revocation without a message. Beside the word,
//! peers note that they are writing, so that the owner knows when the last write has ended.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
};

use parking_lot::Mutex;

use crate::{
    error::Result,
    memory::{MemoryLocation, Span, heap, keep_while},
    os::{self, ProcessId},
};

/// Set in a key's word after a memory fault, until the memory is remapped.
const FAULTED: u64 = 1;

/// The grants of this process and their memory, by allocation and key.
static GRANTS: Mutex<BTreeMap<(u64, u64), (Grant, Span)>> = Mutex::new(BTreeMap::new());
/// A peer may still touch the words of a revoked grant, so they serve only later grants.
static SPARE_WORDS: Mutex<Vec<Span>> = Mutex::new(Vec::new());

#[repr(C)]
pub(super) struct GrantWords {
    key: AtomicU64,
    /// The `ProcessId` of each peer that is writing, or 0.
    writers: [AtomicU64; 31],
}

/// The right to reach some memory. Its holder keeps the words' heap mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Grant {
    pub(super) words: *const GrantWords,
    pub(super) key: u64,
}

// SAFETY: the words are reached only atomically.
unsafe impl Send for Grant {}
// SAFETY: as above.
unsafe impl Sync for Grant {}

/// Tells a grant's owner that this process may be writing, until it is dropped.
pub(super) struct WriteGuard<'a>(&'a AtomicU64);

impl Drop for WriteGuard<'_> {
    fn drop(&mut self) {
        self.0.store(0, SeqCst);
    }
}

impl Grant {
    fn words(&self) -> &GrantWords {
        // SAFETY: the words are aligned and mapped, and never become anything else.
        unsafe { &*self.words }
    }

    pub(super) fn is_live(self) -> bool {
        self.words().key.load(SeqCst) & !FAULTED == self.key
    }

    /// Whether it is live, and has no fault that awaits a remap.
    pub(super) fn is_usable(self) -> bool {
        self.words().key.load(SeqCst) == self.key
    }

    pub(super) fn set_faulted(self, faulted: bool) {
        let (from, to) = if faulted {
            (self.key, self.key | FAULTED)
        } else {
            (self.key | FAULTED, self.key)
        };
        let _ = self.words().key.compare_exchange(from, to, SeqCst, SeqCst);
    }

    /// Registers `process` as a writer. Check that the grant is live after this: the owner revokes
    /// first and then looks for writers, so one of the two always sees the other.
    pub(super) fn begin_write(&self, writer: ProcessId) -> WriteGuard<'_> {
        let claim = |slot: &&AtomicU64| slot.compare_exchange(0, writer.0, SeqCst, SeqCst).is_ok();
        loop {
            if let Some(slot) = self.words().writers.iter().find(claim) {
                return WriteGuard(slot);
            }
            self.has_writers();
            thread::yield_now();
        }
    }

    /// Whether a living process is writing. It frees the slots of dead ones.
    pub(super) fn has_writers(self) -> bool {
        let is_taken = |slot: &&AtomicU64| match slot.load(SeqCst) {
            0 => false,
            id => ProcessId(id).is_alive() || slot.compare_exchange(id, 0, SeqCst, SeqCst).is_err(),
        };
        self.words().writers.iter().filter(is_taken).count() > 0
    }

    /// Lets no new write begin. If one is under way, `memory` is not reused before it ends.
    fn revoke(self, memory: &Span) {
        self.words().key.store(0, SeqCst);
        if self.has_writers()
            && let Ok(reuse_guard) = memory.reuse_guard()
        {
            keep_while(vec![reuse_guard], move || self.has_writers());
        }
    }
}

/// A grant for this process's memory. Dropping it revokes it.
pub(super) struct OwnGrant {
    pub(super) grant: Grant,
    pub(super) words: Span,
    memory: Span,
}

impl OwnGrant {
    pub(super) fn new(memory: Span) -> Result<Self> {
        let key = os::random()? & !FAULTED | 2;
        let spare = SPARE_WORDS.lock().pop();
        let words = spare.map_or_else(allocate_words, Ok)?;
        let grant = Grant {
            words: words.host.cast(),
            key,
        };
        grant.words().key.store(key, SeqCst);
        GRANTS
            .lock()
            .insert((memory.allocation, key), (grant, memory));
        Ok(Self {
            grant,
            words,
            memory,
        })
    }

    pub(super) fn revoke(&self) {
        self.grant.revoke(&self.memory);
    }
}

impl Drop for OwnGrant {
    fn drop(&mut self) {
        GRANTS
            .lock()
            .remove(&(self.memory.allocation, self.grant.key));
        self.revoke();
        if !self.grant.has_writers() {
            SPARE_WORDS.lock().push(self.words);
        }
    }
}

fn allocate_words() -> Result<Span> {
    let bytes = size_of::<GrantWords>();
    let words =
        Span::find(heap()?.allocate(MemoryLocation::Host, bytes)?, bytes)?.expect("it is pinned");
    // SAFETY: the allocation holds `bytes`, and no peer knows of it yet.
    unsafe { words.host.write_bytes(0, bytes) };
    Ok(words)
}

/// Revokes access to the allocation at `address`, so that no peer writes there once it is reused.
pub(crate) fn revoke_on_free(address: *mut c_void) {
    let grants = GRANTS.lock();
    if !grants.is_empty()
        && let Ok(Some(Span { allocation, .. })) = Span::find(address, 1)
    {
        for (_, (grant, memory)) in grants.range((allocation, 0)..(allocation + 1, 0)) {
            grant.revoke(memory);
        }
    }
}
