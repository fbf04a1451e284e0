//! What every byte holds, in terms of the ranks' inputs, as the tasks are replayed.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use rangemap::RangeMap;

use crate::error::{Result, bail};
use crate::history::overlap;
use crate::schedule::{Buffer, Collective, Movement, Reduction, Slice};

/// Pieces of buffers that a replay may handle, besides 16 for each task. Copies can double the
/// number of pieces at every step, so a short schedule could otherwise fill the memory.
const BASE_BUDGET: usize = 1 << 24;

/// How a task corrupted a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Corruption {
    ReadsUnwritten,
    ReducesIntoUnwritten,
    /// This rank's input was added a second time.
    Twice(u32),
    /// It combined different positions of the inputs.
    Misplaced,
    /// It reduced part of an element, or elements at the wrong boundaries.
    SplitsElement,
    WrongReduction,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Value {
    /// Byte `x` holds byte `x + shift` of the inputs of `ranks` (ascending), reduced if several.
    Inputs { shift: i64, ranks: Rc<[u32]> },
    /// Corrupted by this step. That is a fault only if the value reaches the result.
    Corrupt(u32, Corruption),
}

impl Value {
    fn moved_by(self, distance: i64) -> Self {
        match self {
            Value::Inputs { shift, ranks } => Value::Inputs {
                shift: shift - distance,
                ranks,
            },
            corrupt => corrupt,
        }
    }
}

pub(super) struct Contents {
    buffers: HashMap<(u32, Buffer), RangeMap<u64, Value>>,
    reduction: Option<Reduction>,
    budget: usize,
}

impl Contents {
    pub fn new(collective: &Collective, ranks: u32, tasks: usize) -> Self {
        let input = |rank| {
            let own = Value::Inputs {
                shift: 0,
                ranks: Rc::new([rank]),
            };
            ((rank, Buffer::Input), RangeMap::from([(0..u64::MAX, own)]))
        };
        Self {
            buffers: (0..ranks).map(input).collect(),
            reduction: collective.reduction(),
            budget: BASE_BUDGET + 16 * tasks,
        }
    }

    pub fn spend(&mut self, pieces: usize) -> Result<()> {
        let Some(left) = self.budget.checked_sub(pieces) else {
            bail!(
                "following the data takes more than {BASE_BUDGET} pieces of buffers, which is the limit; check without the collective"
            );
        };
        self.budget = left;
        Ok(())
    }

    /// `range` cut into pieces that each hold one value, or `None` if they were never written.
    pub fn pieces(
        &mut self,
        rank: u32,
        buffer: Buffer,
        range: Range<u64>,
    ) -> Result<Vec<(Range<u64>, Option<Value>)>> {
        let mut pieces = Vec::new();
        let mut end = range.start;
        let map = self.buffers.get(&(rank, buffer));
        for (piece, value) in map.iter().flat_map(|map| map.overlapping(&range)) {
            let piece = overlap(piece, &range);
            if end < piece.start {
                pieces.push((end..piece.start, None));
            }
            end = piece.end;
            pieces.push((piece, Some(value.clone())));
        }
        if end < range.end {
            pieces.push((end..range.end, None));
        }
        self.spend(pieces.len())?;
        Ok(pieces)
    }

    pub fn apply(&mut self, step: u32, movement: &Movement) -> Result<()> {
        for (src, dst) in movement.pairs() {
            let distance = dst.offset as i64 - src.offset as i64;
            for (piece, value) in self.pieces(movement.src_rank, src.buffer, src.range())? {
                let target =
                    piece.start - src.offset + dst.offset..piece.end - src.offset + dst.offset;
                let value = value.map_or(Value::Corrupt(step, Corruption::ReadsUnwritten), |it| {
                    it.moved_by(distance)
                });
                let Some(reduction) = movement.reduction else {
                    self.write(movement.dst_rank, dst.buffer, target, value);
                    continue;
                };
                for (piece, old) in self.pieces(movement.dst_rank, dst.buffer, target)? {
                    let new = self.reduced(step, reduction, dst, old, &value);
                    if let Value::Inputs { ranks, .. } = &new {
                        self.spend(ranks.len() / 256)?;
                    }
                    self.write(movement.dst_rank, dst.buffer, piece, new);
                }
            }
        }
        Ok(())
    }

    fn write(&mut self, rank: u32, buffer: Buffer, range: Range<u64>, value: Value) {
        self.buffers
            .entry((rank, buffer))
            .or_default()
            .insert(range, value);
    }

    /// What a piece of `dst` holds once `added` has been folded into `old`.
    fn reduced(
        &self,
        step: u32,
        reduction: Reduction,
        dst: Slice,
        old: Option<Value>,
        added: &Value,
    ) -> Value {
        let corrupt = |corruption| Value::Corrupt(step, corruption);
        let (shift, ours, their_shift, theirs) = match (old, added) {
            (Some(earlier @ Value::Corrupt(..)), _) => return earlier,
            (_, Value::Corrupt(..)) => return added.clone(),
            (None, _) => return corrupt(Corruption::ReducesIntoUnwritten),
            (
                Some(Value::Inputs { shift, ranks }),
                Value::Inputs {
                    shift: other,
                    ranks: more,
                },
            ) => (shift, ranks, *other, more),
        };
        let width = reduction.dtype.size();
        if self.reduction != Some(reduction) {
            return corrupt(Corruption::WrongReduction);
        }
        if shift != their_shift {
            return corrupt(Corruption::Misplaced);
        }
        if !dst.size.is_multiple_of(width) || (dst.offset as i64 + shift) % width as i64 != 0 {
            return corrupt(Corruption::SplitsElement);
        }
        let mut ranks = [&ours[..], &theirs[..]].concat();
        // The stable sort merges two sorted runs in linear time.
        ranks.sort();
        match ranks.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => corrupt(Corruption::Twice(pair[0])),
            None => Value::Inputs {
                shift,
                ranks: ranks.into(),
            },
        }
    }
}
