//! The input and the expected output of each operation on a rank, whichever library runs it.

use super::op::Op;

/// One rank of the operation.
#[derive(Clone, Copy)]
pub struct Participant {
    pub rank: usize,
    pub ranks: usize,
    pub root: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// That rank's input.
    Rank(usize),
    /// The reduction of all inputs.
    Reduced,
}

/// `len` elements of a source, from `start`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub source: Source,
    pub start: usize,
    pub len: usize,
}

/// One rank's side of one call, in elements.
pub struct Shape {
    pub input: usize,
    /// The output, piece after piece.
    pub output: Vec<Piece>,
}

impl Shape {
    /// `count` is the larger buffer, and a multiple of [`Op::parts`].
    pub fn new(op: Op, participant: Participant, count: usize) -> Self {
        use Source::{Rank, Reduced};
        let Participant { rank, ranks, root } = participant;
        let part = count / ranks;
        let split = UnevenSplit { part, ranks };
        let piece = |source, start, len| Piece { source, start, len };
        let one = |source, start, len| vec![piece(source, start, len)];
        let each = |range: &dyn Fn(usize) -> (usize, usize)| {
            let pieces = (0..ranks).map(|from| piece(Rank(from), range(from).0, range(from).1));
            pieces.collect()
        };
        let (input, output) = match op {
            Op::AllReduce => (count, one(Reduced, 0, count)),
            Op::Reduce if rank == root => (count, one(Reduced, 0, count)),
            Op::Reduce => (count, vec![]),
            Op::Broadcast if rank == root => (count, vec![]),
            Op::Broadcast => (0, one(Rank(root), 0, count)),
            Op::Scatter => (
                if rank == root { count } else { 0 },
                one(Rank(root), rank * part, part),
            ),
            Op::Gather if rank != root => (part, vec![]),
            Op::Gather | Op::AllGather => (part, each(&|_| (0, part))),
            Op::AllGatherV => (split.len(0, rank), each(&|from| (0, split.len(0, from)))),
            Op::ReduceScatter => (count, one(Reduced, rank * part, part)),
            Op::ReduceScatterV => (
                count,
                one(Reduced, split.start(0, rank), split.len(0, rank)),
            ),
            Op::AllToAll => (count, each(&|_| (rank * part, part))),
            Op::AllToAllV | Op::AllToAllVc => (
                count,
                each(&|from| (split.start(from, rank), split.len(from, rank))),
            ),
            Op::BatchSendRecv => (count, one(Rank((rank + ranks - 1) % ranks), 0, count)),
            Op::PingPong if rank < 2 => (count, one(Rank(1 - rank), 0, count)),
            Op::PingPong | Op::Barrier => (0, vec![]),
            Op::Put | Op::Get => unreachable!("their shape depends on the block size"),
        };
        Self { input, output }
    }

    pub fn output_len(&self) -> usize {
        self.output.iter().map(|piece| piece.len).sum()
    }
}

/// The uneven parts of the V forms: within each pair of ranks, one gives half its part to the
/// other. Which one alternates with the row, which is the sender in an all-to-all.
#[derive(Clone, Copy)]
pub struct UnevenSplit {
    pub part: usize,
    pub ranks: usize,
}

impl UnevenSplit {
    pub fn len(self, row: usize, rank: usize) -> usize {
        if rank ^ 1 >= self.ranks {
            self.part
        } else if (row + rank).is_multiple_of(2) {
            self.part - self.part / 2
        } else {
            self.part + self.part / 2
        }
    }

    fn start(self, row: usize, rank: usize) -> usize {
        let pair = rank & !1;
        pair * self.part + (rank - pair) * self.len(row, pair)
    }

    pub fn row(self, row: usize) -> Vec<usize> {
        (0..self.ranks).map(|rank| self.len(row, rank)).collect()
    }
}
