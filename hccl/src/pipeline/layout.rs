//! Where each turn's tiles lie in a task's buffers.

use std::ops::Range;

use crate::{Dyn, ElementOrDyn, Error, Result, SharedBuffer, Splits};
use acl::internal::prelude::*;

/// Each commit of a task has two events of its own, and an A2 or A3 device has 65,536.
const MAX_COMMITS: usize = 16_384;

/// How a collective is cut into turns. All numbers count elements.
///
/// Turn `t` moves the `count` elements from `t * count` on. In a buffer with a block for each rank,
/// it does so within each block, and block `r` starts at `r * stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Tiles {
    pub(super) count: usize,
    pub(super) repeat: usize,
    pub(super) stride: Option<usize>,
}

impl Tiles {
    /// One turn, of `count` elements for each rank.
    pub fn new(count: usize) -> Self {
        Self {
            count,
            repeat: 1,
            stride: None,
        }
    }

    /// Sets the number of turns, from 1 to 16,384.
    pub fn with_repeat(mut self, turns: usize) -> Self {
        self.repeat = turns;
        self
    }

    /// Sets the distance between two ranks' blocks. It must be at least `repeat * count`, which is
    /// the default. As in a kernel, 0 stands for `count`, and so suits only one turn.
    #[doc(alias = "strideCount")]
    pub fn with_stride(mut self, stride: usize) -> Self {
        self.stride = Some(stride);
        self
    }

    /// The first turn's tile in a buffer of one block.
    pub(super) fn whole(self) -> Result<Splits> {
        if self.count == 0 {
            return Err(Error::invalid("a tile needs at least one element"));
        }
        Splits::new([self.count])
    }

    /// The first turn's tiles in a buffer with a block for each of `size` ranks.
    pub(super) fn blocks(self, size: usize) -> Result<Splits> {
        self.whole()?;
        let count = self.count;
        let block = self.count.saturating_mul(self.repeat);
        let stride = match self.stride {
            None => block,
            Some(0) => count,
            Some(stride) => stride,
        };
        if stride < block {
            return Err(Error::invalid(format!(
                "blocks that start {stride} elements apart overlap, as each holds {} turns x \
                 {count}; use a stride of at least {block}",
                self.repeat
            )));
        }
        let start = |rank: usize| rank.saturating_mul(stride);
        Splits::from_ranges((0..size).map(|rank| start(rank)..start(rank).saturating_add(count)))
    }
}

/// The number of commits of `repeat` turns, of `steps` each.
pub(super) fn commits(repeat: usize, steps: usize) -> Result<usize> {
    match repeat.saturating_mul(steps) {
        0 => Err(Error::invalid("a task needs a repeat of at least 1")),
        commits @ ..=MAX_COMMITS => Ok(commits),
        _ => Err(Error::invalid(format!(
            "{repeat} turns of {steps} step(s) are above a task's limit of {MAX_COMMITS} commits; \
             use larger tiles, or several tasks"
        ))),
    }
}

/// A task's send or receive buffer, which holds all of its tiles.
pub(super) struct TiledBuffer<T> {
    /// It ends with the last tile.
    pub(super) buffer: SharedBuffer<T>,
    /// The first turn's tile in each block.
    first: Splits,
    repeat: usize,
}

impl<T: ElementOrDyn> TiledBuffer<T> {
    pub(super) fn new(
        name: &str,
        buffer: &SharedBuffer<T>,
        first: Splits,
        repeat: usize,
    ) -> Result<Self> {
        commits(repeat, 1)?;
        let ends = (0..first.size()).filter_map(|block| first.part(block));
        // Empty parts need no room. But one at `usize::MAX` is empty only because its offset
        // saturated, and must fail the check.
        let ends = ends.filter(|part| !part.is_empty() || part.start == usize::MAX);
        let ends = ends.map(|part| part.start.saturating_add(part.len() * repeat));
        let len = buffer.len();
        let needed = ends.max().unwrap_or(0);
        if len < needed {
            return Err(Error::invalid(format!(
                "{name} holds {len} elements, but needs {needed} (to hold {repeat} turn(s) of {} \
                 block(s))",
                first.size()
            )));
        }
        Ok(Self {
            buffer: buffer.share(..needed)?,
            first,
            repeat,
        })
    }

    pub(super) fn blocks(&self) -> usize {
        self.first.size()
    }

    pub(super) fn repeat(&self) -> usize {
        self.repeat
    }

    /// The element range of a tile, whose turn and block the caller has checked.
    pub(super) fn range(&self, turn: usize, block: usize) -> Range<usize> {
        match self.first.part(block) {
            Some(part) if !part.is_empty() => {
                part.start + turn * part.len()..part.end + turn * part.len()
            }
            _ => 0..0,
        }
    }

    pub(super) fn tile(&self, turn: usize, block: usize) -> Result<SharedBuffer<Dyn>> {
        Ok(self.buffer.share(self.range(turn, block))?.into_dyn())
    }

    pub(super) fn erased(&self) -> SharedBuffer<Dyn> {
        self.buffer.clone().into_dyn()
    }

    /// A turn's tiles, with none in the block `skipped`.
    pub(super) fn splits(&self, turn: usize, skipped: Option<usize>) -> Result<Splits> {
        Splits::from_ranges((0..self.blocks()).map(|block| {
            if Some(block) == skipped {
                0..0
            } else {
                self.range(turn, block)
            }
        }))
    }

    /// Refuses blocks that overlap in any of their turns.
    pub(super) fn require_disjoint(&self) -> Result<()> {
        let block = |block| self.range(0, block).start..self.range(self.repeat - 1, block).end;
        match Splits::from_ranges((0..self.blocks()).map(block))?.overlap() {
            None => Ok(()),
            Some((a, b)) => Err(Error::invalid(format!(
                "the blocks of ranks {a} and {b} overlap in recv, at {:?} and {:?}; leave each \
                 room for all {} turn(s)",
                block(a),
                block(b),
                self.repeat
            ))),
        }
    }
}

/// Refuses buffers that share memory.
pub(super) fn require_no_overlap<T: ElementOrDyn>(
    names: &str,
    a: &SharedBuffer<T>,
    b: &SharedBuffer<T>,
) -> Result<()> {
    let bytes = |x: &SharedBuffer<T>| (x.as_raw().addr(), x.as_raw().addr() + x.byte_len());
    let a = bytes(a);
    let b = bytes(b);
    if a.0.max(b.0) >= a.1.min(b.1) {
        Ok(())
    } else {
        Err(Error::invalid(format!(
            "{names} overlap; use separate memory"
        )))
    }
}
