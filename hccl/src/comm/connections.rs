//! Telling the calls that may have to connect from those that certainly need not.
//!
//! HCCL connects to the peers, and blocks until they make their call, whenever a call takes an
//! algorithm that the communicator has not used before. It chooses the algorithm by the operation,
//! the type, the reduction, the root or peer, and by thresholds on the size. Those thresholds vary
//! with the chip, the topology and the release, so we do not copy them. Instead, a size needs no new
//! algorithm if it lies between two sizes that have been used, and that are at most a quarter apart.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use cann_sys::HcclDataType;
use parking_lot::Mutex;

use super::ReduceOp;

/// HCCL's operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    AllReduce = 1,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    Broadcast,
    Scatter,
    AllGather,
    AllGatherV,
    AllToAll,
    AllToAllV,
    AllToAllVc,
    Barrier,
    Send,
    Recv,
    BatchSendRecv,
}

impl Operation {
    pub(super) fn c_name(self) -> &'static str {
        match self {
            Self::AllReduce => "HcclAllReduce",
            Self::Reduce => "HcclReduce",
            Self::ReduceScatter => "HcclReduceScatter",
            Self::ReduceScatterV => "HcclReduceScatterV",
            Self::Broadcast => "HcclBroadcast",
            Self::Scatter => "HcclScatter",
            Self::AllGather => "HcclAllGather",
            Self::AllGatherV => "HcclAllGatherV",
            Self::AllToAll => "HcclAlltoAll",
            Self::AllToAllV => "HcclAlltoAllV",
            Self::AllToAllVc => "HcclAlltoAllVC",
            Self::Barrier => "HcclBarrier",
            Self::Send => "HcclSend",
            Self::Recv => "HcclRecv",
            Self::BatchSendRecv => "HcclBatchSendRecv",
        }
    }
}

/// All that HCCL may choose a call's algorithm by.
#[derive(Clone, Copy, Debug)]
pub(super) struct Signature {
    pub(super) operation: Operation,
    /// The operation, the type, the reduction and the root or peer, in 29 bits. It is never 0.
    variant: u32,
    /// In elements. It is below 2^35, as HCCL requires of a count.
    count: u64,
}

impl Signature {
    /// For a call whose algorithm does not depend on a size or a type.
    #[inline]
    pub(super) fn of(operation: Operation) -> Self {
        Self::new(operation, HcclDataType(0), 0)
    }

    #[inline]
    pub(super) fn new(operation: Operation, data_type: HcclDataType, count: usize) -> Self {
        Self {
            operation,
            variant: operation as u32 | data_type.0 << 4,
            count: count.min(super::issue::MAX_COUNT) as u64,
        }
    }

    #[inline]
    pub(super) fn with_op(mut self, op: ReduceOp) -> Self {
        self.variant |= (op as u32) << 9;
        self
    }

    #[inline]
    pub(super) fn with_rank(mut self, rank: u32) -> Self {
        self.variant |= rank << 11;
        self
    }

    #[inline]
    fn exact(self) -> u64 {
        u64::from(self.variant) << 35 | self.count
    }

    /// The same for counts that have the same three leading bits.
    fn size_class(self) -> (u32, u64) {
        let ignored = self.count.checked_ilog2().unwrap_or(0).saturating_sub(2);
        (self.variant, self.count >> ignored << ignored)
    }
}

/// The entries of the cache of exact signatures.
const RECENT: usize = 64;

/// The calls that one communicator has made.
pub(super) struct Connections {
    /// Lets a repeated call skip `used`. A signature has one place here, which its hash chooses.
    recent: [AtomicU64; RECENT],
    /// For each size class, the least and the greatest count.
    used: Mutex<HashMap<(u32, u64), RangeInclusive<u64>>>,
}

impl Connections {
    pub(super) fn new() -> Self {
        Self {
            recent: [const { AtomicU64::new(0) }; RECENT],
            used: Mutex::default(),
        }
    }

    #[inline]
    fn recent_entry(&self, signature: Signature) -> &AtomicU64 {
        let hash = signature.exact().wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.recent[(hash >> (u64::BITS - RECENT.ilog2())) as usize]
    }

    /// Whether such a call needs no new connection.
    #[inline]
    pub(super) fn cover(&self, signature: Signature) -> bool {
        self.recent_entry(signature).load(Relaxed) == signature.exact() || self.look_up(signature)
    }

    #[inline(never)]
    fn look_up(&self, signature: Signature) -> bool {
        let used = self.used.lock();
        let counts = used.get(&signature.size_class());
        let is_covered = counts.is_some_and(|counts| counts.contains(&signature.count));
        if is_covered {
            let entry = self.recent_entry(signature);
            entry.store(signature.exact(), Relaxed);
        }
        is_covered
    }

    /// Notes that such a call has returned, outside a capture.
    pub(super) fn add(&self, signature: Signature) {
        let count = signature.count;
        let mut used = self.used.lock();
        let counts = used.entry(signature.size_class()).or_insert(count..=count);
        *counts = count.min(*counts.start())..=count.max(*counts.end());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_count_between_two_close_ones_is_covered() {
        let connections = Connections::new();
        let signature = |count| Signature::new(Operation::AllReduce, HcclDataType(3), count);
        for count in [1024, 1200, 4096, 8192] {
            connections.add(signature(count));
        }
        let is_covered = |&count: &usize| connections.cover(signature(count));
        let covered = Vec::from_iter((0..10_000).filter(is_covered));
        assert_eq!(covered, Vec::from_iter((1024..=1200).chain([4096, 8192])));
        assert!(!connections.cover(signature(1024).with_op(ReduceOp::Max)));
        assert!(!connections.cover(signature(1024).with_rank(1)));
    }
}
