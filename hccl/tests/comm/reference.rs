//! What each collective should leave in a rank's output, in plain arithmetic on small integers.

use std::ops::Range;

use hccl::{DataType, ReduceOp, bf16, f16};

/// What an output holds before the call, and wherever the call must not write.
pub const UNTOUCHED: i64 = 77;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    AllReduce,
    AllReduceInPlace,
    Reduce,
    ReduceInPlace,
    ReduceScatter,
    ReduceScatterInPlace,
    ReduceScatterV,
    Broadcast,
    Scatter,
    Gather,
    AllGather,
    AllGatherInPlace,
    AllGatherV,
    AllToAll,
    AllToAllV,
    AllToAllVc,
    /// The root sends to every other rank.
    SendAndRecv,
    /// Rank `i` sends to rank `(i + root) % size`, which is itself if `root` is 0.
    Batch,
}
use Call::*;

pub const REDUCING: [Call; 7] = [
    AllReduce,
    AllReduceInPlace,
    Reduce,
    ReduceInPlace,
    ReduceScatter,
    ReduceScatterInPlace,
    ReduceScatterV,
];
pub const MOVING: [Call; 11] = [
    Broadcast,
    Scatter,
    Gather,
    AllGather,
    AllGatherInPlace,
    AllGatherV,
    AllToAll,
    AllToAllV,
    AllToAllVc,
    SendAndRecv,
    Batch,
];

#[derive(Clone, Debug)]
pub struct Shape {
    pub ranks: usize,
    pub root: usize,
    pub count: usize,
    /// The elements before each view, and between the parts of a V form.
    pub gap: usize,
    /// `[sender][receiver]`. The V forms with one list of counts use the first row.
    pub matrix: Vec<Vec<usize>>,
    pub salt: u64,
}

impl Shape {
    /// Parts in descending order of address, with gaps.
    fn spread(&self, counts: impl DoubleEndedIterator<Item = usize>) -> Vec<Range<usize>> {
        let mut parts = packed(counts.rev(), self.gap);
        parts.reverse();
        parts
    }

    pub fn parts(&self) -> Vec<Range<usize>> {
        self.spread(self.matrix[0].iter().copied())
    }

    pub fn sent(&self, call: Call, rank: usize) -> Vec<Range<usize>> {
        let row = self.matrix[rank].iter().copied();
        if call == AllToAllV {
            self.spread(row)
        } else {
            packed(row, 0)
        }
    }

    pub fn received(&self, call: Call, rank: usize) -> Vec<Range<usize>> {
        let column = self.matrix.iter().map(|row| row[rank]);
        if call == AllToAllV {
            self.spread(column)
        } else {
            packed(column, 0)
        }
    }
}

fn packed(counts: impl Iterator<Item = usize>, gap: usize) -> Vec<Range<usize>> {
    let place = |end: &mut usize, count| {
        *end += gap + count;
        Some(*end - count..*end)
    };
    counts.scan(0, place).collect()
}

fn extent(parts: &[Range<usize>]) -> usize {
    parts.iter().map(|part| part.end).max().unwrap_or(0)
}

#[derive(Clone, Copy, Debug)]
pub struct Case<'a> {
    pub shape: &'a Shape,
    pub call: Call,
    pub data_type: DataType,
    pub op: ReduceOp,
}

impl Case<'_> {
    pub fn is_in_place(&self) -> bool {
        matches!(
            self.call,
            AllReduceInPlace | ReduceInPlace | ReduceScatterInPlace | AllGatherInPlace | Broadcast
        )
    }

    /// Values whose sum or product over six ranks is exact in every type.
    pub fn input(&self, rank: usize) -> Vec<i64> {
        let Shape { ranks, count, .. } = *self.shape;
        let len = match self.call {
            ReduceScatter | ReduceScatterInPlace | Scatter | AllGatherInPlace | AllToAll => {
                ranks * count
            }
            ReduceScatterV => extent(&self.shape.parts()),
            AllGatherV => self.shape.matrix[0][rank],
            AllToAllV | AllToAllVc => extent(&self.shape.sent(self.call, rank)),
            _ => count,
        };
        let value = |index: usize| {
            let key = self.shape.salt ^ ((rank as u64) << 32) ^ index as u64;
            let hash = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as i64;
            let value = match self.op {
                ReduceOp::Prod => [1, 2, -1, -2][hash as usize % 4],
                _ => hash % 41 - 20,
            };
            if self.data_type == DataType::U64 {
                value.abs()
            } else {
                value
            }
        };
        (0..len).map(value).collect()
    }

    /// The length of `rank`'s output, and what it holds. `None` stands for an unspecified element.
    pub fn output(&self, rank: usize) -> Vec<Option<i64>> {
        let Shape {
            ranks, root, count, ..
        } = *self.shape;
        let inputs: Vec<_> = (0..ranks).map(|rank| self.input(rank)).collect();
        let part = |rank: usize| rank * count..(rank + 1) * count;
        let reduced = |range: Range<usize>| -> Vec<i64> {
            let combine = |a: i64, b: i64| match self.op {
                ReduceOp::Sum => a + b,
                ReduceOp::Prod => a * b,
                ReduceOp::Max => a.max(b),
                _ => a.min(b),
            };
            range
                .flat_map(|i| inputs.iter().map(|input| input[i]).reduce(combine))
                .collect()
        };
        let joined = |of: &dyn Fn(usize) -> Range<usize>| {
            (0..ranks)
                .flat_map(|from| inputs[from][of(from)].to_vec())
                .collect()
        };
        let placed = |parts: Vec<Range<usize>>, of: &dyn Fn(usize) -> Range<usize>| {
            let mut output = vec![UNTOUCHED; extent(&parts)];
            for (from, part) in parts.into_iter().enumerate() {
                output[part].copy_from_slice(&inputs[from][of(from)]);
            }
            output
        };
        let known: Vec<i64> = match self.call {
            Reduce | ReduceInPlace if rank != root => return vec![None; count],
            AllReduce | AllReduceInPlace | Reduce | ReduceInPlace => reduced(0..count),
            ReduceScatter => reduced(part(rank)),
            ReduceScatterInPlace => {
                let mut output = vec![None; ranks * count];
                output.splice(part(rank), reduced(part(rank)).into_iter().map(Some));
                return output;
            }
            ReduceScatterV => reduced(self.shape.parts()[rank].clone()),
            SendAndRecv if rank == root => Vec::new(),
            Broadcast | SendAndRecv => inputs[root].clone(),
            Scatter => inputs[root][part(rank)].to_vec(),
            Gather if rank != root => Vec::new(),
            Gather | AllGather => inputs.concat(),
            AllGatherInPlace => joined(&part),
            AllGatherV => placed(self.shape.parts(), &|from| 0..inputs[from].len()),
            AllToAll => joined(&|_| part(rank)),
            AllToAllV | AllToAllVc => placed(self.shape.received(self.call, rank), &|from| {
                self.shape.sent(self.call, from)[rank].clone()
            }),
            Batch => inputs[(rank + ranks - root) % ranks].clone(),
        };
        known.into_iter().map(Some).collect()
    }
}

pub fn encode(data_type: DataType, value: i64) -> Vec<u8> {
    match data_type {
        DataType::F16 => f16::from_f32(value as f32).to_le_bytes().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_le_bytes().into(),
        DataType::F32 => (value as f32).to_le_bytes().into(),
        DataType::F64 => (value as f64).to_le_bytes().into(),
        other => value.to_le_bytes()[..other.size()].into(),
    }
}
