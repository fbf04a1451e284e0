//! A block that has been given out as a buffer.

use std::sync::{
    Arc, Weak,
    atomic::{
        AtomicBool, AtomicU64, AtomicUsize,
        Ordering::{AcqRel, Relaxed},
    },
};

use super::{arena::Arena, blocks::Block};
use crate::{memory::Allocation, stream::LockedQueue};

/// Its own timeline only notes the epoch of each use, so that it can have the block again at once.
/// Any other stream or graph keeps the piece's [`Allocation`], and with it the block.
pub(crate) struct Piece {
    arena: Weak<Arena>,
    /// Its last use is that by earlier owners, and is on the piece's own timeline.
    pub(super) block: Block,
    /// The epoch of the last use on that timeline, by this owner or an earlier one.
    last_epoch: AtomicU64,
    /// The buffers of it that the program has.
    owners: AtomicUsize,
    /// If graphs that were captured earlier use the block too: whether one of them ran last.
    pub(super) is_overwritten: Option<Arc<AtomicBool>>,
}

impl Piece {
    pub(super) fn new(
        arena: &Arc<Arena>,
        block: Block,
        is_overwritten: Option<Arc<AtomicBool>>,
    ) -> Self {
        Self {
            arena: Arc::downgrade(arena),
            last_epoch: block.last_use.epoch.into(),
            block,
            owners: AtomicUsize::new(0),
            is_overwritten,
        }
    }

    pub(crate) fn start(&self) -> usize {
        self.block.start
    }

    pub(crate) fn add_owner(&self) {
        self.owners.fetch_add(1, Relaxed);
    }

    /// `allocation` is the one that holds this piece.
    pub(crate) fn remove_owner(&self, allocation: &Arc<Allocation>) {
        if self.owners.fetch_sub(1, AcqRel) == 1
            && let Some(arena) = self.arena.upgrade()
        {
            arena.give_back(allocation.clone(), self.block.bytes);
        }
    }

    /// Notes a use by the work that joins `queue`. Returns false if that is another timeline.
    #[inline]
    pub(crate) fn note_use(&self, queue: &LockedQueue<'_>) -> bool {
        let timeline = &self.block.last_use.timeline;
        // A later capture may have the id of one that has ended.
        let is_own = timeline.is_of(queue.core())
            && timeline.capture == queue.capture()
            && !timeline.has_released(u64::MAX);
        if is_own {
            self.last_epoch.store(queue.epoch(), Relaxed);
        }
        is_own
    }

    pub(super) fn into_block(mut self) -> Block {
        self.block.last_use.epoch = self.last_epoch.into_inner();
        self.block
    }
}
