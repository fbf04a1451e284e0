//! The operations, and the conventions by which each is reported.

use clap::ValueEnum;

use super::names::Named;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Op {
    /// Every rank gets the reduction of all inputs
    AllReduce,
    /// The root gets the reduction of all inputs
    Reduce,
    /// Every rank gets the root's input
    #[value(alias = "bcast")]
    Broadcast,
    /// Every rank gets a part of the root's input
    Scatter,
    /// The root gets all inputs
    Gather,
    /// Every rank gets all inputs
    AllGather,
    /// The same, with uneven parts
    AllGatherV,
    /// Every rank gets a part of the reduction
    ReduceScatter,
    /// The same, with uneven parts
    ReduceScatterV,
    /// Every rank gets a part of every input
    #[value(alias = "all2all")]
    AllToAll,
    /// The same, with uneven parts
    AllToAllV,
    /// The same, with uneven parts given as a matrix
    #[value(name = "all-to-all-vc")]
    AllToAllVc,
    /// Every rank sends to the next and receives from the previous, in one batch
    #[value(alias = "send-recv")]
    BatchSendRecv,
    /// Ranks 0 and 1 send to each other in turn; the time is one way
    PingPong,
    /// Rank 0 writes scattered blocks into rank 1's memory, one-sidedly
    Put,
    /// Rank 0 reads scattered blocks from rank 1's memory, one-sidedly
    Get,
    /// No data: one line, whatever the sizes
    Barrier,
}

impl Named for Op {
    const WHAT: &str = "operation";
}

impl Op {
    pub fn reduces(self) -> bool {
        use Op::*;
        matches!(self, AllReduce | Reduce | ReduceScatter | ReduceScatterV)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Op::Reduce | Op::Broadcast | Op::Scatter | Op::Gather)
    }

    pub fn min_ranks(self) -> usize {
        if self == Op::PingPong || self.is_one_sided() {
            2
        } else {
            1
        }
    }

    pub fn is_one_sided(self) -> bool {
        matches!(self, Op::Put | Op::Get)
    }

    /// How many parts the buffer is cut into.
    pub fn parts(self, ranks: usize) -> usize {
        use Op::*;
        match self {
            Scatter | Gather | AllGather | AllGatherV | ReduceScatter | ReduceScatterV
            | AllToAll | AllToAllV | AllToAllVc => ranks,
            _ => 1,
        }
    }

    /// How many transfers, one after the other, a timed call makes.
    pub fn transfers_per_call(self) -> f64 {
        if self == Op::PingPong { 2.0 } else { 1.0 }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let remote = (ranks - 1) as f64 / ranks as f64;
        match self {
            Op::AllReduce => 2.0 * remote,
            _ if ranks == 1 || self.parts(ranks) > 1 => remote,
            _ => 1.0,
        }
    }
}
