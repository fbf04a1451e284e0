//! What the ranks of a job tell each other on the side channel. Ranks have their numbers in the
//! job.

use hccl_records::{Finding, Record};
use serde::{Deserialize, Serialize};

use crate::net::Protocol;

/// Each connection's request is the rank that has dialled.
pub(crate) const PROTOCOL: Protocol = Protocol {
    name: "watch",
    version: 1,
    max_message: 16 << 20,
};

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// The first message in each direction. From here on the sender says goodbye before it leaves.
    Hello(Option<Record>),
    /// Part of a record, which is passed on until it reaches rank `to`. That rank compares it with
    /// its own.
    Claim {
        to: usize,
        record: Record,
        /// Whether it is the whole record, since the sender has found a difference.
        is_whole: bool,
    },
    /// Passed on to every rank.
    Notice(Notice),
    /// Passed on to every rank, and asks for its records.
    Query(RoundId),
    /// Passed back along the way that the query came.
    Answer {
        round: RoundId,
        from: usize,
        records: Vec<Record>,
    },
    /// Passed on to every rank, and ends the round.
    Verdict(RoundId, Vec<Finding>),
}

/// Of two rounds that run at once, the lesser goes on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct RoundId {
    pub(super) asker: usize,
    /// It rises with each of the asker's rounds, from 1.
    pub(super) number: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Notice {
    /// A rank has left one group, with this last record.
    Closed(Record),
    /// A rank has left the job, and will close its connections. It has made these groups, unless
    /// they are too many to list.
    Goodbye(usize, Option<Vec<u64>>),
    /// A rank's process has ended with no goodbye. The records are the last that were heard from
    /// it.
    Died(usize, Vec<Record>),
    /// The calls of some ranks differ.
    Mismatch(Finding),
}

/// The same for notices that say the same.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum NoticeKey {
    Closed(u64, usize),
    Gone(usize),
    Mismatch(Vec<(u64, usize)>),
}

impl Notice {
    pub(super) fn key(&self) -> NoticeKey {
        match self {
            Self::Closed(record) => NoticeKey::Closed(record.group, record.rank),
            Self::Goodbye(rank, _) | Self::Died(rank, _) => NoticeKey::Gone(*rank),
            // All ranks of the group, or the two ends of a message.
            Self::Mismatch(it) => {
                NoticeKey::Mismatch(it.affected.iter().copied().take(3).collect())
            }
        }
    }
}

impl Message {
    /// Whether its ranks and records make sense in a job of `size`.
    pub(super) fn is_valid(&self, size: usize) -> bool {
        let (rank, records) = match self {
            Self::Hello(record) => (0, record.as_slice()),
            Self::Claim { to, record, .. } => (*to, std::slice::from_ref(record)),
            Self::Notice(Notice::Closed(record)) => (0, std::slice::from_ref(record)),
            Self::Notice(Notice::Goodbye(rank, _)) => (*rank, &[][..]),
            Self::Notice(Notice::Died(rank, records)) => (*rank, &records[..]),
            Self::Notice(Notice::Mismatch(_)) => (0, &[][..]),
            Self::Query(round) | Self::Verdict(round, _) => (round.asker, &[][..]),
            Self::Answer { from, records, .. } => (*from, &records[..]),
        };
        rank < size && records.iter().all(|record| record.validate().is_ok())
    }
}
