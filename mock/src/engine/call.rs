//! The description of a call, on which all ranks must agree.

use std::fmt;

use cann_sys::{HcclDataType, HcclReduceOp};

use crate::reduce::{op_name, size_of_type, type_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    Broadcast,
    Scatter,
    AllGather,
    AllGatherV,
    AlltoAll,
    AlltoAllV,
    AlltoAllVC,
    Barrier,
    Send,
    Recv,
    /// LCCL's quantized all-reduce, from `i8` to `f16`.
    AllReduceQuantized,
    /// LCCL's strided all-to-all, which exchanges column blocks of a matrix.
    AlltoAllStrided,
}

impl Kind {
    const ALL: [Self; 16] = {
        use Kind::*;
        [
            AllReduce,
            Reduce,
            ReduceScatter,
            ReduceScatterV,
            Broadcast,
            Scatter,
            AllGather,
            AllGatherV,
            AlltoAll,
            AlltoAllV,
            AlltoAllVC,
            Barrier,
            Send,
            Recv,
            AllReduceQuantized,
            AlltoAllStrided,
        ]
    };

    #[inline]
    pub(crate) fn reduces(self) -> bool {
        matches!(
            self,
            Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::ReduceScatterV
        )
    }

    #[inline]
    pub(crate) fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Scatter)
    }

    /// Whether the counts are per peer, in [`Route`]s.
    #[inline]
    pub(crate) fn is_uneven(self) -> bool {
        matches!(
            self,
            Self::ReduceScatterV | Self::AllGatherV | Self::AlltoAllV | Self::AlltoAllVC
        )
    }
}

/// A call without its buffers. Fields that its kind lacks are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub(crate) kind: Kind,
    pub(crate) data_type: HcclDataType,
    pub(crate) op: HcclReduceOp,
    /// The root, the peer of a send or receive, or the elements in a strided row.
    pub(crate) root: u32,
    /// In elements, as the C call counts them: one rank's part where buffers hold one per rank.
    pub(crate) count: u64,
    /// Whether a send or receive is an item of a batch, which has connections of its own.
    pub(crate) is_batched: bool,
}

impl Call {
    #[inline]
    pub(crate) fn new(kind: Kind, data_type: HcclDataType, count: u64) -> Self {
        Self {
            kind,
            data_type,
            op: HcclReduceOp(0),
            root: 0,
            count,
            is_batched: false,
        }
    }

    #[inline]
    pub(crate) fn element(&self) -> usize {
        size_of_type(self.data_type).unwrap_or(1)
    }

    /// The bytes of `count` elements.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.count as usize * self.element()
    }

    /// The bytes that `rank` of `size` sends from and receives into, in an even collective.
    #[inline]
    pub(crate) fn extents(&self, rank: u32, size: u32) -> (usize, usize) {
        let one = self.bytes();
        let is_root = usize::from(rank == self.root);
        let all = one * size as usize;
        match self.kind {
            Kind::Reduce => (one, one * is_root),
            Kind::ReduceScatter => (all, one),
            Kind::Broadcast => (one * is_root, one * (1 - is_root)),
            Kind::Scatter => (all * is_root, one),
            Kind::AllGather => (one, all),
            Kind::AlltoAll | Kind::AlltoAllStrided => (all, all),
            Kind::AllReduceQuantized => (one, 2 * one),
            _ => (one, one),
        }
    }

    #[inline]
    pub(super) fn pack(&self) -> [u64; 2] {
        let small = self.kind as u32
            | self.data_type.0 << 8
            | self.op.0 << 16
            | u32::from(self.is_batched) << 24;
        [u64::from(small) << 32 | u64::from(self.root), self.count]
    }

    pub(super) fn unpack([word, count]: [u64; 2]) -> Self {
        let [kind, data_type, op, is_batched] = ((word >> 32) as u32).to_le_bytes();
        Self {
            kind: Kind::ALL[usize::from(kind) % Kind::ALL.len()],
            data_type: HcclDataType(data_type.into()),
            op: HcclReduceOp(op.into()),
            root: word as u32,
            is_batched: is_batched != 0,
            count,
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}(", self.kind)?;
        match self.kind {
            Kind::Barrier => {}
            kind if kind.is_uneven() => write!(f, "{}", type_name(self.data_type))?,
            _ => write!(f, "{} x {}", self.count, type_name(self.data_type))?,
        }
        if self.kind.reduces() {
            write!(f, ", {}", op_name(self.op))?;
        }
        match self.kind {
            Kind::Send => write!(f, ", to rank {})", self.root),
            Kind::Recv => write!(f, ", from rank {})", self.root),
            Kind::AlltoAllStrided => write!(f, ", stride {})", self.root),
            kind if kind.has_root() => write!(f, ", root {})", self.root),
            _ => write!(f, ")"),
        }
    }
}

/// A range of bytes within a buffer.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Part {
    pub(crate) start: usize,
    pub(crate) bytes: usize,
}

/// In an uneven collective, what a rank sends to one peer and receives from it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Route {
    pub(crate) send: Part,
    pub(crate) recv: Part,
}

/// Formats ascending `ranks` as "rank 3" or "ranks 0-2, 5".
pub(super) fn name_ranks(ranks: &[u32]) -> String {
    let run = |run: &[u32]| match run {
        [first, .., last] if run.len() > 2 => format!("{first}-{last}"),
        _ => run
            .iter()
            .map(u32::to_string)
            .collect::<Vec<_>>()
            .join(", "),
    };
    let runs: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    format!(
        "rank{} {}",
        if ranks.len() == 1 { "" } else { "s" },
        runs.join(", ")
    )
}
