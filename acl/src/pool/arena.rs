//! Giving out pieces and taking them back, for a device's streams or for some graphs.

use std::sync::{Arc, atomic::AtomicBool};

use parking_lot::Mutex;

use super::{
    Piece, PoolStats, Timeline,
    blocks::{self, Block, FreeBlocks, Segment},
};
use crate::{Device, ErrorKind, Result, internal::trace_hooks, memory::Allocation};

/// Its lock is never held during a vendor call.
#[derive(Default)]
pub(super) struct Arena(Mutex<State>);

#[derive(Default)]
struct State {
    free: FreeBlocks,
    /// Pieces that the program has dropped since the last allocation.
    dropped: Vec<Arc<Allocation>>,
    /// Dropped pieces that another stream or a graph still kept at the last look.
    held: Vec<Arc<Allocation>>,
    /// Emptied allocations, so that a new piece takes nothing from the heap.
    spare: Vec<Arc<Allocation>>,
    /// How many allocations have been made for pieces.
    allocation_count: usize,
    stats: PoolStats,
}

impl State {
    fn free_or_hold(&mut self, mut allocation: Arc<Allocation>) {
        match Arc::get_mut(&mut allocation).and_then(Allocation::take_piece) {
            Some(piece) => {
                self.stats.held -= piece.block.bytes;
                self.free.insert(piece.into_block());
                self.spare.push(allocation);
            }
            None => self.held.push(allocation),
        }
    }

    fn collect_dropped(&mut self) {
        while let Some(allocation) = self.dropped.pop() {
            self.free_or_hold(allocation);
        }
    }

    fn collect_held(&mut self) {
        for index in (0..self.held.len()).rev() {
            if Arc::strong_count(&self.held[index]) == 1 {
                let allocation = self.held.swap_remove(index);
                self.free_or_hold(allocation);
            }
        }
    }

    fn collect_all(&mut self) {
        self.collect_dropped();
        self.collect_held();
        self.free.merge();
    }

    fn take(&mut self, bytes: usize, timeline: &Arc<Timeline>) -> Option<Block> {
        self.collect_dropped();
        if self.spare.is_empty() {
            self.collect_held();
        }
        self.free.take(bytes, timeline).or_else(|| {
            self.collect_all();
            self.free.take(bytes, timeline)
        })
    }

    fn share(&mut self, allocation: Allocation) -> Arc<Allocation> {
        if let Some(mut spare) = self.spare.pop()
            && let Some(emptied) = Arc::get_mut(&mut spare)
        {
            *emptied = allocation;
            return spare;
        }
        // The lists grow now, so that no later drop or warm allocation has to grow them.
        self.allocation_count += 1;
        for list in [&mut self.dropped, &mut self.held, &mut self.spare] {
            list.reserve(self.allocation_count - list.len());
        }
        self.free.reserve(2 * self.allocation_count);
        Arc::new(allocation)
    }
}

impl Arena {
    /// A piece of `bytes` for later work of `timeline`. `is_overwritten` gives the piece's field
    /// of that name.
    pub(super) fn allocate(
        self: &Arc<Self>,
        device: Device,
        timeline: &Arc<Timeline>,
        bytes: usize,
        is_overwritten: impl FnOnce(&Segment) -> Option<Arc<AtomicBool>>,
    ) -> Result<Arc<Allocation>> {
        let size = blocks::block_size(bytes);
        let find = || {
            let cached = self.0.lock().take(size, timeline);
            cached.map_or_else(|| self.grow(device, timeline, size), Ok)
        };
        let mut block = device
            .with_reclaim(find)
            .map_err(|error| super::explain_shortage(device, bytes, error))?;
        if !Arc::ptr_eq(&block.last_use.timeline, timeline) {
            // The other timeline's use is over, or the block would not have been taken.
            block.last_use.timeline = timeline.clone();
            block.last_use.epoch = 0;
        }
        trace_hooks::allocated(device, block.start, bytes);
        let is_overwritten = is_overwritten(&block.segment);
        let piece = Piece::new(self, block, is_overwritten);
        let mut state = self.0.lock();
        state.stats.in_use += size;
        state.stats.peak_in_use = state.stats.peak_in_use.max(state.stats.in_use);
        Ok(state.share(Allocation::of_piece(device, piece, size)))
    }

    /// A block of `bytes` from a new segment, which is no larger if memory is short.
    #[cold]
    fn grow(&self, device: Device, timeline: &Arc<Timeline>, bytes: usize) -> Result<Block> {
        let usual = blocks::segment_size(bytes);
        let segment = match Block::allocate(device, timeline, usual, bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && usual > bytes => {
                Block::allocate(device, timeline, bytes, bytes)
            }
            outcome => outcome,
        }?;
        let mut state = self.0.lock();
        state.stats.vendor_allocations += 1;
        state.stats.reserved += segment.bytes;
        state.stats.peak_reserved = state.stats.peak_reserved.max(state.stats.reserved);
        Ok(state.free.cut(segment, bytes))
    }

    pub(super) fn give_back(&self, allocation: Arc<Allocation>, bytes: usize) {
        let mut state = self.0.lock();
        state.stats.in_use -= bytes;
        state.stats.held += bytes;
        state.dropped.push(allocation);
    }

    /// Frees the segments of which nothing is in use, and gives their size.
    pub(super) fn trim(&self) -> usize {
        let mut state = self.0.lock();
        state.collect_all();
        let idle = state.free.take_idle_segments();
        let bytes = idle.iter().map(|block| block.bytes).sum();
        state.stats.reserved -= bytes;
        drop(state);
        drop(idle);
        bytes
    }

    pub(super) fn stats(&self) -> PoolStats {
        let mut state = self.0.lock();
        state.collect_dropped();
        state.collect_held();
        state.stats
    }
}
