//! Segments from the vendor, and the list of their free blocks.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::timeline::{LastUse, Timeline};
use crate::{
    Device, Result,
    memory::{Allocation, Kind},
};

/// Small pieces have segments of their own, so that none of them holds on to a large one.
const LARGEST_SMALL: usize = 1 << 20;
const HUGE_PAGE: usize = 2 << 20;
/// Pieces below half of this share a segment.
const SHARED_SEGMENT: usize = 20 << 20;
/// An operator may touch its tensor's length rounded up to 32 bytes, and 32 more.
const SPARE_BYTES: usize = 32;
/// A multiple of the 64 bytes to which the vendor aligns a segment, and operators need a piece.
const GRANULE: usize = 512;

/// The size of the block for a buffer of `bytes`, which is at most `isize::MAX`.
pub(super) fn block_size(bytes: usize) -> usize {
    (bytes + SPARE_BYTES).next_multiple_of(GRANULE)
}

/// The size of the segment to get for a block of `bytes`.
pub(super) fn segment_size(bytes: usize) -> usize {
    if is_small(bytes) || bytes >= SHARED_SEGMENT / 2 {
        bytes.next_multiple_of(HUGE_PAGE)
    } else {
        SHARED_SEGMENT
    }
}

fn is_small(bytes: usize) -> bool {
    bytes <= LARGEST_SMALL
}

/// One allocation from the vendor.
pub(super) struct Segment {
    memory: Allocation,
    bytes: usize,
    has_small_pieces: bool,
    /// The timeline that it was first got for.
    pub(super) origin: Arc<Timeline>,
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.origin.capture.is_some() {
            let pool = &self.memory.device.0.pool;
            pool.in_graphs.fetch_sub(self.bytes, Relaxed);
        }
    }
}

/// A range of a segment.
pub(super) struct Block {
    pub(super) segment: Arc<Segment>,
    pub(super) start: usize,
    pub(super) bytes: usize,
    pub(super) last_use: LastUse,
}

/// Whether the block is for small pieces, its size, and its start.
type SizeKey = (bool, usize, usize);

impl Block {
    /// A new segment of `bytes`, for a first block of `wanted`.
    pub(super) fn allocate(
        device: Device,
        timeline: &Arc<Timeline>,
        bytes: usize,
        wanted: usize,
    ) -> Result<Self> {
        let memory = Allocation::without_reclaim(device, Kind::Device, bytes)?;
        if timeline.capture.is_some() {
            device.0.pool.in_graphs.fetch_add(bytes, Relaxed);
        }
        Ok(Self {
            start: memory.start(),
            bytes,
            segment: Arc::new(Segment {
                memory,
                bytes,
                has_small_pieces: is_small(wanted),
                origin: timeline.clone(),
            }),
            last_use: LastUse {
                timeline: timeline.clone(),
                epoch: 0,
            },
        })
    }

    fn size_key(&self) -> SizeKey {
        (self.segment.has_small_pieces, self.bytes, self.start)
    }

    /// Grows over `other`, if that is its neighbour and one last use can stand for both.
    fn absorb(&mut self, other: &Self) -> bool {
        let touches =
            self.start + self.bytes == other.start || other.start + other.bytes == self.start;
        if touches
            && Arc::ptr_eq(&self.segment, &other.segment)
            && let Some(last_use) = self.last_use.join(&other.last_use)
        {
            self.start = self.start.min(other.start);
            self.bytes += other.bytes;
            self.last_use = last_use;
            return true;
        }
        false
    }
}

/// Both lists are sorted vectors, since a tree would allocate as it changes.
#[derive(Default)]
pub(super) struct FreeBlocks {
    by_start: Vec<Block>,
    by_size: Vec<SizeKey>,
}

impl FreeBlocks {
    pub(super) fn reserve(&mut self, total: usize) {
        let more = total.saturating_sub(self.by_start.len());
        self.by_start.reserve(more);
        self.by_size.reserve(more);
    }

    fn position(&self, start: usize) -> usize {
        self.by_start.partition_point(|block| block.start < start)
    }

    fn size_position(&self, key: SizeKey) -> usize {
        self.by_size.partition_point(|&other| other < key)
    }

    fn remove(&mut self, index: usize) -> Block {
        let block = self.by_start.remove(index);
        self.by_size.remove(self.size_position(block.size_key()));
        block
    }

    /// Adds a block, merged with its neighbours.
    pub(super) fn insert(&mut self, mut block: Block) {
        let mut index = self.position(block.start);
        if index < self.by_start.len() && block.absorb(&self.by_start[index]) {
            self.remove(index);
        }
        if index > 0 && block.absorb(&self.by_start[index - 1]) {
            index -= 1;
            self.remove(index);
        }
        let key = block.size_key();
        self.by_size.insert(self.size_position(key), key);
        self.by_start.insert(index, block);
    }

    /// Cuts `bytes` from the smallest block that later work of `timeline` may use.
    pub(super) fn take(&mut self, bytes: usize, timeline: &Arc<Timeline>) -> Option<Block> {
        let first = self.size_position((is_small(bytes), bytes, 0));
        let index = self.by_size[first..]
            .iter()
            .take_while(|(has_small_pieces, ..)| *has_small_pieces == is_small(bytes))
            .map(|&(.., start)| self.position(start))
            .find(|&index| self.by_start[index].last_use.precedes(timeline))?;
        let block = self.remove(index);
        Some(self.cut(block, bytes))
    }

    /// Gives the first `bytes` of `block`, and keeps the rest.
    pub(super) fn cut(&mut self, mut block: Block, bytes: usize) -> Block {
        if block.bytes > bytes {
            self.insert(Block {
                segment: block.segment.clone(),
                start: block.start + bytes,
                bytes: block.bytes - bytes,
                last_use: block.last_use.clone(),
            });
            block.bytes = bytes;
        }
        block
    }

    /// Merges the neighbours that stayed apart because two streams were still using them.
    pub(super) fn merge(&mut self) {
        self.by_start.dedup_by(|next, block| block.absorb(next));
        self.index_sizes();
    }

    /// Takes out the segments of which nothing is in use.
    pub(super) fn take_idle_segments(&mut self) -> Vec<Block> {
        let is_idle =
            |block: &mut Block| block.bytes == block.segment.bytes && block.last_use.is_over();
        let idle = self.by_start.extract_if(.., is_idle).collect();
        self.index_sizes();
        idle
    }

    fn index_sizes(&mut self) {
        self.by_size.clear();
        self.by_size
            .extend(self.by_start.iter().map(Block::size_key));
        self.by_size.sort_unstable();
    }
}
