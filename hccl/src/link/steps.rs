//! From tiles to steps: batches of descriptors, with the copies that rearrange their data.
//!
//! A descriptor takes 1 to 23 µs on hardware, whatever its size. So a tile of many small pieces goes
//! through staging, where it is laid out as it is at the peer. It then travels in a few large
//! pieces, and an operator copies between the staging and the cache.

use smallvec::SmallVec;

use super::{Extent, layout::is_nested, queue::MAX_BATCH, tiles::Tile};

/// No path moves fewer bytes than this in the time of one descriptor. So a shorter piece is small,
/// and a shorter gap is faster to read than to skip.
const DESCRIPTOR_BYTES: usize = 32 << 10;
/// Staging must divide a tile's descriptors by this factor, and save this many, to be worth an
/// operator.
const MIN_FACTOR: usize = 4;
const MIN_SAVING: usize = 16;
/// About a millisecond of RoCE. A step that has been queued cannot be withheld.
pub(super) const STEP_BYTES: usize = 16 << 20;
/// The most pieces of one operator. A trace would count the gaps between more as used too, and
/// report a race between two links that fill different heads of one block.
const MAX_OPERATOR_PIECES: usize = 4096;
const STAGING_ALIGNMENT: usize = 64;

/// Up to one batch of descriptors.
#[derive(Debug, Default)]
pub(super) struct Step {
    /// Between the local memory and the peer's.
    pub(super) direct: Vec<Extent>,
    /// Between the staging and the peer. Their local ends are offsets into the staging.
    pub(super) staged: Vec<Extent>,
    /// Between the local memory and the staging. Their remote ends are offsets into the staging.
    pub(super) copies: Vec<Tile>,
    /// How much of the staging it uses.
    pub(super) staging_len: usize,
}

impl Step {
    /// Its staged extents by their addresses, if the staging begins at `start`.
    pub(super) fn staged_from(&self, start: usize) -> impl Iterator<Item = Extent> {
        let staged = self.staged.iter();
        staged.map(move |it| Extent::new(start + it.local, it.remote, it.len))
    }
}

/// A tile that goes through staging, as its two legs. Both start at offset 0 there.
struct Staged {
    /// Its local end is the staging.
    transfer: Tile,
    /// Its remote end is the staging.
    copy: Tile,
}

impl Staged {
    fn new(tile: &Tile) -> Self {
        let mut transfer = Tile::whole(Extent::new(0, tile.first.remote, tile.first.len));
        let mut copy = tile.clone();
        copy.first.remote = 0;
        let mut len = tile.first.len;
        for axis in &mut copy.axes {
            let can_join = axis.remote.checked_sub(len).is_some_and(|gap| {
                gap == 0 || (gap < DESCRIPTOR_BYTES && axis.remote < tile.readable_stride)
            });
            if can_join && transfer.axes.is_empty() {
                len += (axis.len - 1) * axis.remote;
                transfer.first.len = len;
            } else {
                let mut outer = *axis;
                outer.local = len;
                transfer.axes.push(outer);
                axis.remote = len;
                len *= axis.len;
            }
        }
        Self { transfer, copy }
    }

    /// `None` if the tile is better moved as it is.
    fn if_worthwhile(tile: &Tile) -> Option<Self> {
        let pieces = tile.piece_count();
        if tile.first.len >= DESCRIPTOR_BYTES || pieces <= MIN_SAVING {
            return None;
        }
        let staged = Self::new(tile);
        let fewer = staged.transfer.piece_count();
        let local = tile.axes.iter().map(|axis| (axis.len, axis.local));
        // An operator takes no other output.
        let is_nested = is_nested(tile.first.len, &mut SmallVec::<[_; 4]>::from_iter(local));
        (is_nested && fewer * MIN_FACTOR <= pieces && fewer + MIN_SAVING <= pieces)
            .then_some(staged)
    }
}

/// About how many descriptors `tiles` take.
pub(super) fn descriptor_count(tiles: impl Iterator<Item = Tile>, has_staging: bool) -> usize {
    let count = |tile: Tile| {
        let staged = has_staging.then(|| Staged::if_worthwhile(&tile)).flatten();
        staged.map_or(tile, |it| it.transfer).piece_count()
    };
    tiles.map(count).sum()
}

/// The steps of one transfer, which are worked out as they are taken.
pub(super) struct Steps {
    tiles: Box<dyn Iterator<Item = Tile> + Send>,
    /// Parts of a tile, the next one last, each with whether the tile was worth staging.
    parts: Vec<(Tile, bool)>,
    /// 0 if there is no staging.
    staging_len: usize,
}

impl Steps {
    pub(super) fn new(
        tiles: impl Iterator<Item = Tile> + Send + 'static,
        staging_len: usize,
    ) -> Self {
        let mut steps = Self {
            tiles: Box::new(tiles),
            parts: Vec::new(),
            staging_len,
        };
        steps.refill();
        steps
    }

    pub(super) fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    fn refill(&mut self) {
        if self.parts.is_empty()
            && let Some(tile) = self.tiles.next()
        {
            let is_staged = self.staging_len > 0 && Staged::if_worthwhile(&tile).is_some();
            self.parts.push((tile, is_staged));
        }
    }
}

impl Iterator for Steps {
    type Item = Step;

    fn next(&mut self) -> Option<Step> {
        let max_bytes = STEP_BYTES.max(self.staging_len);
        let mut step = Step::default();
        let mut step_bytes = 0;
        while let Some((tile, is_staged)) = self.parts.pop() {
            let staged = is_staged.then(|| Staged::new(&tile));
            let staged = staged.filter(|it| it.transfer.piece_count() < tile.piece_count());
            let transfer = staged.as_ref().map_or(&tile, |it| &it.transfer);
            let count = transfer.piece_count();
            let bytes = count * transfer.first.len;
            let fits = |step: &Step, step_bytes| {
                let offset = step.staging_len.next_multiple_of(STAGING_ALIGNMENT);
                let can_stage = || {
                    offset + bytes <= self.staging_len && tile.piece_count() <= MAX_OPERATOR_PIECES
                };
                step.direct.len() + step.staged.len() + count <= MAX_BATCH
                    && step_bytes + bytes <= max_bytes
                    && (staged.is_none() || can_stage())
            };
            if !fits(&Step::default(), 0) {
                let halves = tile.halves().map(|half| (half, is_staged));
                self.parts.extend(halves.into_iter().rev());
                continue;
            }
            if !fits(&step, step_bytes) {
                self.parts.push((tile, is_staged));
                break;
            }
            step_bytes += bytes;
            match staged {
                Some(Staged {
                    mut transfer,
                    mut copy,
                }) => {
                    let offset = step.staging_len.next_multiple_of(STAGING_ALIGNMENT);
                    transfer.first.local = offset;
                    copy.first.remote = offset;
                    step.staged.extend(transfer.pieces());
                    step.copies.push(copy);
                    step.staging_len = offset + bytes;
                }
                None => step.direct.extend(tile.pieces()),
            }
            self.refill();
        }
        (step_bytes > 0).then_some(step)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use acl::DataType;

    use super::*;
    use crate::link::{
        BlockLayout,
        layout::Layout,
        paged::Layers,
        plan::Direction,
        tiles::{BlockLists, BlockPlan},
    };

    const LAYERS: usize = 64;
    const TOKENS: usize = 8192;
    const BLOCK_TOKENS: usize = 128;
    const HEAD_LEN: usize = 128;
    const BLOCKS: usize = 200;

    fn cache(layout: BlockLayout, is_block_major: bool) -> Layers {
        let block = layout.block_stride();
        let (layout, apart) = if is_block_major {
            (layout.with_block_stride(2 * LAYERS * block), block)
        } else {
            (layout, BLOCKS * block)
        };
        let tensor = |n: usize| {
            let role = ["keys", "values"][n % 2];
            layout.place(n / 2, role, DataType::Bf16, (1 << 40) + 2 * n * apart)
        };
        let tensors = (0..2 * LAYERS).map(tensor).collect();
        Layers::new("kv", Layout::new(BLOCKS, BLOCK_TOKENS, tensors))
    }

    fn tokens_first(heads: Range<usize>) -> Layers {
        cache(
            BlockLayout::tokens_first(BLOCK_TOKENS, heads, HEAD_LEN),
            false,
        )
    }

    /// For blocks of which no two are neighbours.
    fn plan(direction: Direction, local: &Layers, remote: &Layers) -> BlockPlan {
        let list = |stride| Vec::from_iter((0..TOKENS / BLOCK_TOKENS).map(|n| n * stride % BLOCKS));
        let lists = BlockLists {
            local: list(3),
            remote: list(77),
            tokens: None,
        };
        BlockPlan::new(direction, local, remote, &lists, |_, _| true).unwrap()
    }

    /// The descriptors and the operators, for caches that have two heads in common.
    fn cost(direction: Direction, local: &Layers, remote: &Layers, staging: usize) -> [usize; 2] {
        let plan = plan(direction, local, remote);
        let mut cost = [0; 2];
        let mut bytes = 0;
        for step in Steps::new(plan.into_tiles(), staging) {
            let descriptors = step.direct.len() + step.staged.len();
            assert!(descriptors <= MAX_BATCH);
            assert!(step.staged.iter().all(|it| it.local + it.len <= staging));
            cost[0] += descriptors;
            cost[1] += step.copies.len();
            let copied = step.copies.iter().map(|it| it.piece_count() * it.first.len);
            bytes += copied
                .chain(step.direct.iter().map(|it| it.len))
                .sum::<usize>();
        }
        assert_eq!(bytes, LAYERS * 2 * TOKENS * 2 * HEAD_LEN * 2);
        cost
    }

    /// Of 8 heads, a rank of 4 holds two, and a rank of 2 holds four.
    #[test]
    fn unequal_parallelism_takes_a_descriptor_for_each_block_and_not_for_each_token() {
        let (of_four, of_two) = (tokens_first(2..4), tokens_first(0..4));
        assert_eq!(cost(Direction::Get, &of_two, &of_four, 0), [1 << 20, 0]);
        for (direction, local, remote) in [
            (Direction::Get, &of_two, &of_four),
            (Direction::Get, &of_four, &of_two),
            (Direction::Put, &of_two, &of_four),
        ] {
            let [descriptors, operators] = cost(direction, local, remote, STEP_BYTES);
            assert!(descriptors <= 20_000, "{descriptors}");
            assert_eq!([descriptors, operators], [8192, 256]);
            let tiles = plan(direction, local, remote).into_tiles();
            assert_eq!(descriptor_count(tiles, false), 1 << 20);
        }
    }

    #[test]
    fn a_push_into_some_heads_is_as_cheap_once_the_peer_pulls_it() {
        let push = plan(Direction::Put, &tokens_first(2..4), &tokens_first(0..4));
        assert_eq!(
            descriptor_count(push.as_peers_pull().into_tiles(), true),
            8192
        );
        assert_eq!(descriptor_count(push.into_tiles(), true), 1 << 20);
    }

    #[test]
    fn heads_that_are_contiguous_at_both_ends_need_no_staging() {
        let layout = |heads| BlockLayout::heads_first(BLOCK_TOKENS, heads, HEAD_LEN);
        let (of_four, of_two) = (cache(layout(2..4), false), cache(layout(0..4), false));
        assert_eq!(
            cost(Direction::Put, &of_four, &of_two, STEP_BYTES),
            [8192, 0]
        );
        let block_major = cache(layout(2..4), true);
        assert_eq!(
            cost(Direction::Put, &block_major, &block_major, STEP_BYTES),
            [64, 0]
        );
    }
}
