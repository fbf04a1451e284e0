//! What a stream's queued work keeps alive.
//!
//! A call borrows its buffers only while it enqueues, but the device uses them later. So the stream
//! holds an `Arc` of each allocation, graph and communicator, with the epoch of its last use. When
//! that epoch is confirmed, the entry is retired, and the last owner frees the thing. A timeout or
//! a failure retires nothing, since the device may still be using it.

use std::sync::Arc;

use super::{
    AsKeepAlive, KeepAlive, Stream,
    last_uses::{LastUses, Retired},
};
use crate::{SharedBuffer, memory::Allocation, pool::TimelineGuard, task_group::StreamGroups};

/// The backlog at which a stream that nobody waits for sets a checkpoint.
const BACKLOG_LIMIT: usize = 16 << 20;
/// What a new buffer adds to the backlog at least, and what anything else adds.
const BUFFER_COST: usize = BACKLOG_LIMIT / 256;
const ENTRY_COST: usize = BACKLOG_LIMIT / 4096;

/// The end of a stream's queue: its current epoch, and what each epoch's work keeps alive.
pub(crate) struct InFlight {
    epoch: u64,
    kept: LastUses,
    /// It is kept in place of the pieces that the stream has allocated itself.
    timeline: Arc<TimelineGuard>,
    /// Roughly the bytes that have been kept since the last wait or checkpoint. A buffer counts
    /// only at its first use, so a warm loop over the same buffers adds nothing.
    backlog: usize,
    /// For each other context whose events the stream has waited for.
    pub(super) relays: Vec<Arc<Stream>>,
    pub(crate) groups: StreamGroups,
    /// What the operators of the current epoch share.
    pub(super) workspace: Option<SharedBuffer<u8>>,
}

impl InFlight {
    pub(crate) fn new(timeline: TimelineGuard) -> Self {
        Self {
            epoch: 1,
            kept: LastUses::default(),
            timeline: Arc::new(timeline),
            backlog: 0,
            relays: Vec::new(),
            groups: StreamGroups::default(),
            workspace: None,
        }
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Ends the current epoch, and returns it.
    #[inline]
    pub(crate) fn close_epoch(&mut self) -> u64 {
        self.workspace = None;
        self.epoch += 1;
        self.epoch - 1
    }

    #[inline(always)]
    pub(crate) fn keep(&mut self, item: &(impl AsKeepAlive + ?Sized)) {
        if self.kept.note_use(item, self.epoch) {
            self.count_entry();
        }
    }

    #[inline(always)]
    pub(crate) fn keep_memory(&mut self, allocation: &Arc<Allocation>) {
        if self.kept.note_use(allocation, self.epoch)
            && let bytes @ 1.. = allocation.take_fresh_bytes()
        {
            self.backlog = self.backlog.saturating_add(bytes.max(BUFFER_COST));
        }
    }

    #[inline]
    pub(super) fn keep_timeline(&mut self) {
        self.kept.note_use(&self.timeline, self.epoch);
    }

    /// Counts something small that stays until the current epoch is confirmed.
    #[inline]
    pub(super) fn count_entry(&mut self) {
        self.backlog = self.backlog.saturating_add(ENTRY_COST);
    }

    #[inline]
    pub(super) fn needs_checkpoint(&self) -> bool {
        self.backlog >= BACKLOG_LIMIT
    }

    pub(super) fn forget_backlog(&mut self) {
        self.backlog = 0;
    }

    pub(crate) fn kept(&self) -> impl Iterator<Item = &KeepAlive> {
        self.kept.iter()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    /// Gives up what no work after `epoch` uses.
    #[inline]
    pub(crate) fn retire(&mut self, epoch: u64, retired: &mut Retired) {
        self.kept.retire(epoch, retired);
        self.timeline.release(epoch);
        if self.is_empty() {
            self.backlog = 0;
        }
    }
}
