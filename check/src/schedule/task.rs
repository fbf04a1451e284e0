//! The kinds of task.

use super::values::{Link, MAX_EXTENT, Notify, Reduction, Slice};
use crate::error::{Result, bail};

/// A signal between two ranks. A [`Task::Wait`] takes the oldest [`Task::Post`] that its peer has
/// sent it with the same link, notify and topic. Posts accumulate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signal {
    /// The other rank.
    pub peer: u32,
    /// What carries the signal.
    pub link: Link,
    /// Which of the link's signals it is.
    pub notify: Notify,
    /// Tells apart the signals of parallel links. Classic dumps leave it out, and it is then 0.
    pub topic: u64,
    /// A label, which plays no part in pairing.
    pub tag: String,
}

impl Signal {
    /// A signal with topic 0 and no tag.
    pub fn new(peer: u32, link: Link, notify: Notify) -> Self {
        Self {
            peer,
            link,
            notify,
            topic: 0,
            tag: String::new(),
        }
    }
}

/// The two ends of a one-sided transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// The other rank.
    pub peer: u32,
    /// What carries the bytes.
    pub link: Link,
    /// Memory of the rank whose queue holds the task.
    pub local: Slice,
    /// Memory of the peer.
    pub remote: Slice,
}

impl Transfer {
    /// A transfer between `local` and `remote`, which belongs to `peer`.
    pub const fn new(peer: u32, link: Link, local: Slice, remote: Slice) -> Self {
        Self {
            peer,
            link,
            local,
            remote,
        }
    }
}

/// An edge to or from a shadow queue in the [bilateral view](crate::Schedule::bilateral).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shadow {
    /// The rank that the shadow queue stands for.
    pub peer: u32,
    /// The queue that holds this task.
    pub queue: u32,
    /// The queue at the other end of the edge.
    pub other_queue: u32,
}

impl Shadow {
    /// The end in `queue` of an edge with `other_queue`.
    pub const fn new(peer: u32, queue: u32, other_queue: u32) -> Self {
        Self {
            peer,
            queue,
            other_queue,
        }
    }
}

/// One step of a queue. It prints as in HCCL's classic dump, and parses from either dump format.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// `dst = src`.
    LocalCopy {
        /// What is read.
        src: Slice,
        /// What is written.
        dst: Slice,
    },
    /// `dst op= src`.
    LocalReduce {
        /// What is read.
        src: Slice,
        /// What it is folded into.
        dst: Slice,
        /// The type and operation.
        reduction: Reduction,
    },
    /// `dst op= src` for each source.
    LocalBatchReduce {
        /// What is read.
        srcs: Vec<Slice>,
        /// What they are folded into.
        dst: Slice,
        /// The type and operation.
        reduction: Reduction,
    },
    /// Signals another queue of this rank.
    LocalPostTo {
        /// The signal's number.
        topic: u64,
    },
    /// Blocks until a queue of this rank has posted `topic`.
    LocalWaitFrom {
        /// The signal's number.
        topic: u64,
    },
    /// Signals another rank.
    Post(Signal),
    /// Blocks until the other rank has posted.
    Wait(Signal),
    /// `local = remote`.
    Read(Transfer),
    /// `local op= remote`.
    ReadReduce(Transfer, Reduction),
    /// `remote = local`.
    Write(Transfer),
    /// `remote op= local`.
    WriteReduce(Transfer, Reduction),
    /// Derived: lets the other queue go on.
    LocalPostToShadow(Shadow),
    /// Derived: waits for the other queue.
    LocalWaitFromShadow(Shadow),
    /// Derived: the peer's [`Read`](Self::Read), as its target sees it.
    BeingRead(Transfer),
    /// Derived: the peer's [`ReadReduce`](Self::ReadReduce), as its target sees it.
    BeingReadReduce(Transfer, Reduction),
    /// Derived: the peer's [`Write`](Self::Write), as its target sees it.
    BeingWritten(Transfer),
    /// Derived: the peer's [`WriteReduce`](Self::WriteReduce), as its target sees it.
    BeingWrittenReduce(Transfer, Reduction),
    /// Opens a loop's body. Loops of one group that follow each other run in parallel.
    LoopStart {
        /// The group.
        group: u32,
        /// The loop's number in its group.
        index: u32,
    },
    /// Closes a loop's body.
    LoopEnd {
        /// The group.
        group: u32,
        /// The loop's number in its group.
        index: u32,
    },
    /// An AIV or CCU subgraph that the dump omits, by the text that stands for it.
    Opaque(String),
}

/// What a task does to memory, with the owner of each slice spelled out.
pub(crate) struct Movement<'a> {
    pub src_rank: u32,
    pub srcs: &'a [Slice],
    pub dst_rank: u32,
    pub dst: Slice,
    pub reduction: Option<Reduction>,
}

impl Movement<'_> {
    /// Each source that is not empty, with the part of the destination that it is written to.
    pub fn pairs(&self) -> impl Iterator<Item = (Slice, Slice)> {
        let filled = self.srcs.iter().filter(|src| src.size > 0);
        filled.map(|&src| (src, Slice::new(self.dst.buffer, self.dst.offset, src.size)))
    }
}

impl Task {
    pub(crate) fn transfer(&self) -> Option<&Transfer> {
        match self {
            Self::Read(transfer)
            | Self::Write(transfer)
            | Self::BeingRead(transfer)
            | Self::BeingWritten(transfer)
            | Self::ReadReduce(transfer, _)
            | Self::WriteReduce(transfer, _)
            | Self::BeingReadReduce(transfer, _)
            | Self::BeingWrittenReduce(transfer, _) => Some(transfer),
            _ => None,
        }
    }

    pub(crate) fn reduction(&self) -> Option<Reduction> {
        match *self {
            Self::LocalReduce { reduction, .. }
            | Self::LocalBatchReduce { reduction, .. }
            | Self::ReadReduce(_, reduction)
            | Self::WriteReduce(_, reduction)
            | Self::BeingReadReduce(_, reduction)
            | Self::BeingWrittenReduce(_, reduction) => Some(reduction),
            _ => None,
        }
    }

    pub(crate) fn peer(&self) -> Option<u32> {
        match self {
            Self::Post(signal) | Self::Wait(signal) => Some(signal.peer),
            Self::LocalPostToShadow(edge) | Self::LocalWaitFromShadow(edge) => Some(edge.peer),
            _ => self.transfer().map(|transfer| transfer.peer),
        }
    }

    /// The peer, if this task is handed to the network adapter and finishes later.
    pub(crate) fn rdma_peer(&self) -> Option<u32> {
        let (peer, link) = match self {
            Self::Post(signal) => (signal.peer, signal.link),
            _ => self.transfer().map(|ends| (ends.peer, ends.link))?,
        };
        (link == Link::Rdma).then_some(peer)
    }

    /// What the task moves when `rank` runs it.
    pub(crate) fn movement(&self, rank: u32) -> Option<Movement<'_>> {
        use std::slice::from_ref;
        let (src_rank, srcs, dst_rank, dst) = match self {
            Self::LocalCopy { src, dst } | Self::LocalReduce { src, dst, .. } => {
                (rank, from_ref(src), rank, *dst)
            }
            Self::LocalBatchReduce { srcs, dst, .. } => (rank, &srcs[..], rank, *dst),
            Self::Read(ends)
            | Self::ReadReduce(ends, _)
            | Self::BeingWritten(ends)
            | Self::BeingWrittenReduce(ends, _) => {
                (ends.peer, from_ref(&ends.remote), rank, ends.local)
            }
            _ => {
                let ends = self.transfer()?;
                (rank, from_ref(&ends.local), ends.peer, ends.remote)
            }
        };
        Some(Movement {
            src_rank,
            srcs,
            dst_rank,
            dst,
            reduction: self.reduction(),
        })
    }

    pub(crate) fn is_derived(&self) -> bool {
        matches!(
            self,
            Self::LocalPostToShadow(_)
                | Self::LocalWaitFromShadow(_)
                | Self::BeingRead(_)
                | Self::BeingReadReduce(..)
                | Self::BeingWritten(_)
                | Self::BeingWrittenReduce(..)
        )
    }

    /// Refuses what could overflow a sum, or could not be printed on a line and read back.
    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(movement) = self.movement(0) {
            for slice in movement.srcs.iter().chain([&movement.dst]) {
                for (name, value) in [("offset", slice.offset), ("size", slice.size)] {
                    if value > MAX_EXTENT {
                        bail!(
                            "{name} {value} is past the limit of 2^48 bytes; did a subtraction wrap around?"
                        );
                    }
                }
            }
        }
        match self {
            Self::Post(Signal { tag: text, .. })
            | Self::Wait(Signal { tag: text, .. })
            | Self::Opaque(text)
                if text.contains(char::is_control) =>
            {
                bail!("a tag may hold no line break or other control character")
            }
            Self::Opaque(text) if !is_opaque(text) => {
                bail!("an opaque task starts with `AivTaskStub` or `[CCU GRAPH]`")
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn is_opaque(text: &str) -> bool {
    text.starts_with("AivTaskStub") || text.starts_with("[CCU GRAPH]")
}
