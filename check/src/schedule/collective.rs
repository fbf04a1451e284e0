//! What a schedule is meant to compute.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use super::values::{Buffer, DataType, MAX_EXTENT, ReduceOp, Reduction};
use crate::error::{Result, bail};

named! {
    /// A collective operation.
    pub enum CollectiveOp as "collective" {
        AllReduce = "allreduce",
        Reduce = "reduce",
        ReduceScatter = "reduce_scatter",
        ReduceScatterV = "reduce_scatter_v",
        AllGather = "allgather",
        AllGatherV = "allgather_v",
        /// In place: the result is in each rank's input.
        Broadcast = "broadcast",
        Scatter = "scatter",
        Gather = "gather",
        AllToAll = "alltoall",
        AllToAllV = "alltoallv",
        AllToAllVC = "alltoallvc",
        /// An exchange laid out as `alltoallv` is.
        BatchSendRecv = "batch_send_recv",
        /// From the root to the peer.
        Send = "send" | "send_recv",
    }
}

/// A collective and its arguments. Counts and displacements are in elements.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Collective {
    /// The operation.
    pub op: CollectiveOp,
    /// Elements in a block. One number serves every block. `allgather_v` and `reduce_scatter_v`
    /// also take one per rank, and the uneven exchanges a matrix with a row per sender.
    #[serde(deserialize_with = "one_or_many")]
    pub count: Vec<u64>,
    /// The element type.
    pub dtype: DataType,
    /// How elements are combined, where they are. The default is the sum.
    #[serde(default = "sum")]
    pub reduce: ReduceOp,
    /// The root, or the sender of `send`. The default is 0.
    #[serde(default)]
    pub root: u32,
    /// The receiver of `send`. The default is 1.
    #[serde(default = "one")]
    pub peer: u32,
    /// Where blocks start in the input: one per rank for `reduce_scatter_v`, a row per sender for
    /// the uneven exchanges. If it is empty, they are packed in rank order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub send_displs: Vec<u64>,
    /// Where blocks start in the output: one per rank for `allgather_v`, a row per receiver for
    /// the uneven exchanges. If it is empty, they are packed in rank order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recv_displs: Vec<u64>,
}

fn sum() -> ReduceOp {
    ReduceOp::Sum
}

fn one() -> u32 {
    1
}

fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u64>, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "`count` must be a whole number or a list of them"
    )]
    enum Count {
        One(u64),
        Many(Vec<u64>),
    }
    Ok(match Count::deserialize(from)? {
        Count::One(count) => vec![count],
        Count::Many(counts) => counts,
    })
}

/// A run of bytes that a rank must hold at the end.
pub(crate) struct Block {
    pub buffer: Buffer,
    pub offset: u64,
    pub size: u64,
    /// The rank whose input it is, or `None` for the reduction of all ranks' inputs.
    pub source: Option<u32>,
    pub source_offset: u64,
}

/// A collective whose arguments fit a number of ranks.
pub(crate) struct Layout<'a> {
    collective: &'a Collective,
    ranks: usize,
    /// Where each sender's blocks start, given or packed. Empty if all blocks have one size.
    send_displs: Vec<u64>,
}

impl Collective {
    /// `op` on blocks of `count` elements of `dtype`.
    pub fn new(op: CollectiveOp, count: u64, dtype: DataType) -> Self {
        Self {
            op,
            count: vec![count],
            dtype,
            reduce: sum(),
            root: 0,
            peer: one(),
            send_displs: Vec::new(),
            recv_displs: Vec::new(),
        }
    }

    pub(crate) fn reduction(&self) -> Option<Reduction> {
        use CollectiveOp::*;
        matches!(self.op, AllReduce | Reduce | ReduceScatter | ReduceScatterV)
            .then_some(Reduction::new(self.dtype, self.reduce))
    }

    fn has_root(&self) -> bool {
        use CollectiveOp::*;
        matches!(self.op, Reduce | Broadcast | Scatter | Gather | Send)
    }

    pub(crate) fn layout(&self, ranks: u32) -> Result<Layout<'_>> {
        use CollectiveOp::*;
        let op = self.op;
        let n = ranks as usize;
        let (counts, sends, recvs) = match op {
            AllGatherV => (n, 0, n),
            ReduceScatterV => (n, n, 0),
            AllToAllV | AllToAllVC | BatchSendRecv => (n * n, n * n, n * n),
            _ => (1, 0, 0),
        };
        let given = self.count.len();
        if given != 1 && given != counts {
            let or = if counts > 1 {
                format!(" or {counts}")
            } else {
                String::new()
            };
            bail!(
                "{op} on {n} ranks takes 1 count{or}, not {given}; commas separate counts, so write a thousand as 1000"
            );
        }
        for (name, displs, expected) in [
            ("send", &self.send_displs, sends),
            ("receive", &self.recv_displs, recvs),
        ] {
            if !displs.is_empty() && displs.len() != expected {
                bail!(
                    "{op} on {n} ranks takes {expected} {name} displacements, not {}",
                    displs.len()
                );
            }
        }
        let limit = MAX_EXTENT / self.dtype.size();
        if self.count.iter().any(|&count| count > limit / n as u64)
            || self
                .send_displs
                .iter()
                .chain(&self.recv_displs)
                .any(|&start| start > limit)
        {
            bail!("a count or displacement puts the buffers past the limit of 2^48 bytes");
        }
        for (name, rank, used) in [
            ("root", self.root, self.has_root()),
            ("peer", self.peer, op == Send),
        ] {
            if used && rank >= ranks {
                bail!(
                    "the {name} is {rank}, but the schedule's last rank is {}",
                    ranks - 1
                );
            }
        }
        let mut send_displs = self.send_displs.clone();
        if send_displs.is_empty() && given > 1 {
            for row in self.count.chunks(n) {
                let starts = row
                    .iter()
                    .scan(0, |end, count| Some(std::mem::replace(end, *end + count)));
                send_displs.extend(starts);
            }
        }
        Ok(Layout {
            collective: self,
            ranks: n,
            send_displs,
        })
    }
}

impl Layout<'_> {
    /// What `rank` must hold.
    pub fn blocks(&self, rank: u32) -> Vec<Block> {
        use CollectiveOp::*;
        let Collective { op, root, .. } = *self.collective;
        let n = self.ranks;
        let r = rank as usize;
        let counts = &self.collective.count;
        let count = |at: usize| *counts.get(at).unwrap_or(&counts[0]);
        let sent_from = |at: usize| {
            self.send_displs
                .get(at)
                .copied()
                .unwrap_or(r as u64 * counts[0])
        };
        let width = self.collective.dtype.size();
        let block = |start: u64, count: u64, source, source_start: u64| Block {
            buffer: if op == Broadcast {
                Buffer::Input
            } else {
                Buffer::Output
            },
            offset: start * width,
            size: count * width,
            source,
            source_offset: source_start * width,
        };
        match op {
            Reduce | Gather if rank != root => Vec::new(),
            Send if rank != self.collective.peer => Vec::new(),
            AllReduce | Reduce => vec![block(0, count(0), None, 0)],
            ReduceScatter | ReduceScatterV => vec![block(0, count(r), None, sent_from(r))],
            Broadcast | Send => vec![block(0, count(0), Some(root), 0)],
            Scatter => vec![block(0, count(0), Some(root), sent_from(r))],
            AllGather | AllGatherV | Gather | AllToAll | AllToAllV | AllToAllVC | BatchSendRecv => {
                let gathers = matches!(op, AllGather | AllGatherV | Gather);
                let mut end = 0;
                let from = |s: usize| {
                    let (count, source_start, slot) = if gathers {
                        (count(s), 0, s)
                    } else {
                        (count(s * n + r), sent_from(s * n + r), r * n + s)
                    };
                    let start = self
                        .collective
                        .recv_displs
                        .get(slot)
                        .copied()
                        .unwrap_or(end);
                    end += count;
                    block(start, count, Some(s as u32), source_start)
                };
                (0..n).map(from).collect()
            }
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count[..] {
            [count] => write!(f, "{} of {count} {}", self.op, self.dtype)?,
            _ => write!(f, "{} of uneven blocks of {}", self.op, self.dtype)?,
        }
        if self.reduction().is_some() {
            write!(f, ", {}", self.reduce)?;
        }
        match self.op {
            CollectiveOp::Send => write!(f, ", from rank {} to rank {}", self.root, self.peer),
            _ if self.has_root() => write!(f, ", root {}", self.root),
            _ => Ok(()),
        }
    }
}
