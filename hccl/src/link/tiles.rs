//! From two caches and two block lists to tiles: strided copies that together move the blocks.

use std::{fmt, mem, ops::Range};

use acl::internal::prelude::*;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{
    Extent,
    layout::Strides,
    matching::{Pair, pair_up},
    paged::Layers,
    plan::Direction,
};
use crate::{Error, Result};

/// A length, and a stride in bytes at each end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub(super) len: usize,
    pub(super) local: usize,
    pub(super) remote: usize,
}

/// A piece that is contiguous at both ends, repeated along some axes.
#[derive(Clone, Debug)]
pub(super) struct Tile {
    /// The first piece, by its addresses.
    pub(super) first: Extent,
    /// In order of their remote strides.
    pub(super) axes: SmallVec<[Axis; 4]>,
    /// What lies between pieces that are less than this far apart at the peer is of the same
    /// blocks, and may be read with them. It is 0 if the peer is written.
    pub(super) readable_stride: usize,
}

impl Tile {
    pub(super) fn whole(first: Extent) -> Self {
        Self {
            first,
            axes: SmallVec::new(),
            readable_stride: 0,
        }
    }

    /// Joins the axes that are contiguous at both ends.
    fn simplified(mut self) -> Self {
        let mut axes = std::mem::take(&mut self.axes);
        axes.sort_unstable_by_key(|axis| axis.remote);
        for axis in axes.into_iter().filter(|axis| axis.len > 1) {
            let strides = (axis.local, axis.remote);
            match self.axes.last_mut() {
                None if strides == (self.first.len, self.first.len) => self.first.len *= axis.len,
                Some(inner) if strides == (inner.local * inner.len, inner.remote * inner.len) => {
                    inner.len *= axis.len
                }
                _ => self.axes.push(axis),
            }
        }
        self
    }

    pub(super) fn piece_count(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = Extent> {
        (0..self.piece_count()).map(|mut index| {
            let mut piece = self.first;
            for axis in &self.axes {
                piece.local += index % axis.len * axis.local;
                piece.remote += index % axis.len * axis.remote;
                index /= axis.len;
            }
            piece
        })
    }

    /// Cuts its outermost axis in two or, if it has none, its one piece.
    pub(super) fn halves(self) -> [Self; 2] {
        let mut halves = [self.clone(), self];
        let [low, high] = &mut halves;
        let (local, remote) = match low.axes.last_mut().zip(high.axes.last_mut()) {
            Some((low, high)) => {
                low.len /= 2;
                high.len -= low.len;
                (low.len * low.local, low.len * low.remote)
            }
            None => {
                low.first.len /= 2;
                high.first.len -= low.first.len;
                (low.first.len, low.first.len)
            }
        };
        high.first.local += local;
        high.first.remote += remote;
        halves.map(Self::simplified)
    }
}

/// The blocks of one sequence in two caches, and which of its tokens to move.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct BlockLists {
    pub(super) local: Vec<usize>,
    pub(super) remote: Vec<usize>,
    /// `None` stands for all that both lists hold.
    pub(super) tokens: Option<Range<usize>>,
}

impl BlockLists {
    /// Fails if a block is out of range.
    pub(super) fn new<B: Copy + TryInto<usize> + fmt::Display>(
        (local, local_blocks): (&Layers, &[B]),
        (remote, remote_blocks): (&Layers, &[B]),
        tokens: Option<Range<usize>>,
    ) -> Result<Self> {
        let list = |cache: &Layers, end, blocks: &[B]| {
            let numbered = blocks.iter().enumerate();
            Result::from_iter(numbered.map(|(index, &id)| cache.block(end, index, id)))
        };
        Ok(Self {
            local: list(local, "local", local_blocks)?,
            remote: list(remote, "remote", remote_blocks)?,
            tokens,
        })
    }

    /// `sizes` are the tokens of a block at each end.
    fn tokens(&self, sizes: [usize; 2]) -> Result<Range<usize>> {
        let lens = [self.local.len(), self.remote.len()];
        let held = [0, 1].map(|end| lens[end].saturating_mul(sizes[end]));
        let both = held[0].min(held[1]);
        let lists = format_args!(
            "{} local blocks of {} tokens, and {} remote ones of {}",
            lens[0], sizes[0], lens[1], sizes[1]
        );
        match &self.tokens {
            Some(tokens) if tokens.start <= tokens.end && tokens.end <= both => Ok(tokens.clone()),
            Some(tokens) => Err(Error::invalid(format!(
                "the tokens {tokens:?} do not lie within both lists: {lists}"
            ))),
            None if sizes.map(|size| both.div_ceil(size)) == lens => Ok(0..both),
            None => Err(Error::invalid(format!(
                "the lists cannot be paired, since one has blocks to spare: {lists}"
            ))),
        }
    }
}

/// A token's block, and its index there. Also the distance between two such places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Slot {
    block: usize,
    token: usize,
}

impl Slot {
    fn offset(self, strides: Strides) -> usize {
        self.block * strides.block + self.token * strides.token
    }
}

/// `count` stretches of `tokens` tokens, each of which lies in one block at either end. The arrays
/// have the local end first.
#[derive(Clone, Copy, Debug)]
struct Run {
    starts: [Slot; 2],
    tokens: usize,
    count: usize,
    /// From one stretch to the next: to the same tokens of the next block, or on within a block.
    steps: [Slot; 2],
}

impl Run {
    /// Takes in the single stretch `next`, if that continues it at both ends.
    fn append(&mut self, next: &Self) -> bool {
        let Self { tokens, count, .. } = *self;
        let step_at = |end: usize| {
            let steps = [(1, 0), (0, tokens)].map(|(block, token)| Slot { block, token });
            let (start, next) = (self.starts[end], next.starts[end]);
            steps.into_iter().find(|step| {
                (count == 1 || *step == self.steps[end])
                    && next.block == start.block + count * step.block
                    && next.token == start.token + count * step.token
            })
        };
        let Some(steps) = step_at(0).zip(step_at(1)).filter(|_| next.tokens == tokens) else {
            return false;
        };
        self.steps = steps.into();
        self.count += 1;
        true
    }
}

/// Cuts the tokens at the block boundaries of both ends, and joins what follows on at both.
fn runs_of(lists: &BlockLists, sizes: [usize; 2], direction: Direction) -> Result<Vec<Run>> {
    let tokens = lists.tokens(sizes)?;
    if tokens.is_empty() {
        return Ok(Vec::new());
    }
    let blocks = [&lists.local, &lists.remote];
    let to = usize::from(direction == Direction::Put);
    let mut written = blocks[to][tokens.start / sizes[to]..tokens.end.div_ceil(sizes[to])].to_vec();
    written.sort_unstable();
    if let Some(twice) = written.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(direction.block_written_twice(twice[0]));
    }
    let mut runs = Vec::new();
    let mut at = tokens.start;
    while at < tokens.end {
        let starts = [0, 1].map(|end| Slot {
            block: blocks[end][at / sizes[end]],
            token: at % sizes[end],
        });
        let room = (sizes[0] - starts[0].token).min(sizes[1] - starts[1].token);
        let len = room.min(tokens.end - at);
        runs.push(Run {
            starts,
            tokens: len,
            count: 1,
            steps: Default::default(),
        });
        at += len;
    }
    runs.sort_unstable_by_key(|run| run.starts[to]);
    runs.dedup_by(|next, run| run.append(next));
    Ok(runs)
}

/// Pairs of tensors that have one shape, and are evenly spaced at both ends.
#[derive(Clone, Debug)]
struct TensorGroup {
    /// The first common head of the first pair, in the first token of block 0.
    first: Extent,
    heads: usize,
    strides: [Strides; 2],
    tensors: Axis,
    /// All that the tensors reach over, at each end.
    bytes: [Range<usize>; 2],
}

impl TensorGroup {
    fn new(pair: &Pair<'_>, local: &Layers, remote: &Layers) -> Self {
        let head = pair.heads.start;
        let (ours, theirs) = (pair.local, pair.remote);
        Self {
            first: Extent::new(
                ours.address_of(head),
                theirs.address_of(head),
                ours.head_bytes,
            ),
            heads: pair.heads.len(),
            strides: [ours.strides, theirs.strides],
            tensors: Axis {
                len: 1,
                local: 0,
                remote: 0,
            },
            bytes: [local.layout.bytes(ours), remote.layout.bytes(theirs)],
        }
    }

    fn shape(&self) -> (usize, usize, [Strides; 2]) {
        (self.first.len, self.heads, self.strides)
    }

    /// It with the single pair `next` added, if that continues it at both ends.
    fn joined(&self, next: &Self) -> Option<Self> {
        let mut joined = self.clone();
        let local = next.first.local.checked_sub(self.first.local)?;
        let remote = next.first.remote.checked_sub(self.first.remote)?;
        let tensors = &mut joined.tensors;
        if tensors.len == 1 {
            (tensors.local, tensors.remote) = (local, remote);
        }
        let follows =
            (local, remote) == (tensors.len * tensors.local, tensors.len * tensors.remote);
        tensors.len += 1;
        for (all, more) in joined.bytes.iter_mut().zip(&next.bytes) {
            *all = all.start.min(more.start)..all.end.max(more.end);
        }
        (follows && self.shape() == next.shape()).then_some(joined)
    }
}

/// What a push or a pull moves. It has been checked, and takes memory only for the lists.
#[derive(Clone, Debug)]
pub(super) struct BlockPlan {
    direction: Direction,
    groups: Vec<TensorGroup>,
    runs: Vec<Run>,
}

impl BlockPlan {
    /// `lists` are within their caches. `is_one_buffer` says whether a local and a remote range each
    /// lie in one buffer or region, as all of a tile must.
    pub(super) fn new(
        direction: Direction,
        local: &Layers,
        remote: &Layers,
        lists: &BlockLists,
        is_one_buffer: impl Fn(&Range<usize>, &Range<usize>) -> bool,
    ) -> Result<Self> {
        let pairs = pair_up(local, remote)?;
        if local.layout.is_opaque && lists.tokens.is_some() {
            return Err(Error::invalid(
                "a cache from `PagedCache::new` does not tell its tokens; move whole blocks, or \
                 use `PagedCache::from_tensors`",
            ));
        }
        let sizes = [local, remote].map(|cache| cache.layout.block_tokens);
        let runs = runs_of(lists, sizes, direction)?;
        let mut groups = Vec::from_iter(pairs.iter().map(|it| TensorGroup::new(it, local, remote)));
        groups.sort_unstable_by_key(|group| (group.shape(), group.first.local));
        groups.dedup_by(|next, group| {
            let joined = group.joined(next);
            let joined = joined.filter(|it| is_one_buffer(&it.bytes[0], &it.bytes[1]));
            joined.map(|joined| *group = joined).is_some()
        });
        Ok(Self {
            direction,
            groups,
            runs,
        })
    }

    /// The local and the remote range within which each tile lies.
    pub(super) fn ranges(&self) -> impl Iterator<Item = &[Range<usize>; 2]> {
        self.groups.iter().map(|group| &group.bytes)
    }

    /// The same transfer, as a pull by the peer.
    pub(super) fn as_peers_pull(&self) -> Self {
        let mut plan = self.clone();
        plan.direction = Direction::Get;
        for group in &mut plan.groups {
            mem::swap(&mut group.first.local, &mut group.first.remote);
            mem::swap(&mut group.tensors.local, &mut group.tensors.remote);
            group.strides.reverse();
            group.bytes.reverse();
        }
        for run in &mut plan.runs {
            run.starts.reverse();
            run.steps.reverse();
        }
        plan
    }

    pub(super) fn into_tiles(self) -> impl Iterator<Item = Tile> + Send {
        let groups = self.groups.len();
        (0..self.runs.len() * groups)
            .map(move |index| self.tile(&self.runs[index / groups], &self.groups[index % groups]))
    }

    fn tile(&self, run: &Run, group: &TensorGroup) -> Tile {
        let [ours, theirs] = group.strides;
        let axis = |len, local, remote| Axis { len, local, remote };
        let tile = Tile {
            first: Extent::new(
                group.first.local + run.starts[0].offset(ours),
                group.first.remote + run.starts[1].offset(theirs),
                group.first.len,
            ),
            axes: SmallVec::from_buf([
                axis(group.heads, ours.head, theirs.head),
                axis(run.tokens, ours.token, theirs.token),
                axis(
                    run.count,
                    run.steps[0].offset(ours),
                    run.steps[1].offset(theirs),
                ),
                group.tensors,
            ]),
            readable_stride: match self.direction {
                Direction::Get => theirs.block,
                Direction::Put => 0,
            },
        };
        tile.simplified()
    }
}
