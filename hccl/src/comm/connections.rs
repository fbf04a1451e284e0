//! Telling the calls that may have to connect from those that certainly need not.
//!
//! HCCL connects to the peers, and blocks until they make their call, whenever a call takes an
//! algorithm that the communicator has not used before. It chooses the algorithm by the operation,
//! the type, the reduction, the root or peer, and by thresholds on the size. Those thresholds vary
//! with the chip, the topology and the release, so we do not copy them. Instead, a size needs no
//! new algorithm if it lies between two sizes that have been used, and that are at most a quarter
//! apart.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use acl::internal::Call;
use hccl_records::Operation;
use parking_lot::Mutex;

use super::batch_peers::BatchPeers;

/// All that HCCL may choose a call's algorithm by.
#[derive(Clone, Copy, Debug)]
pub(super) struct Signature {
    /// The operation, the type, the reduction and the root or peer, in 29 bits. It is never 0.
    variant: u32,
    /// In elements. It is below 2^35, as HCCL requires of a count.
    count: u64,
}

impl Signature {
    /// That of a call which no earlier one covers.
    pub(super) const UNIQUE: Self = Self {
        variant: 30,
        count: 0,
    };

    #[inline]
    pub(super) fn of(call: &Call) -> Self {
        let operation = call.operation as u32 + 1;
        let peer = call.peer.unwrap_or(0) << 12;
        if matches!(call.operation, Operation::Send | Operation::Recv) {
            let variant = operation | peer;
            return Self { variant, count: 0 };
        }
        let data_type = call.data_type.map_or(0, |it| it as u32) << 5;
        let reduction = call.reduction.map_or(0, |it| it as u32) << 10;
        let variant = operation | data_type | reduction | peer;
        Self { variant, count: 0 }.with_count(call.count)
    }

    /// That of a batch's transfers with `peer`, in either direction.
    #[inline]
    pub(super) fn of_batch(peer: u32) -> Self {
        /// Above the number of any operation.
        const BATCH: u32 = 31;
        let variant = BATCH | peer << 12;
        Self { variant, count: 0 }
    }

    /// For a call whose algorithm depends on another size than the one that is recorded.
    #[inline]
    pub(super) fn with_count(mut self, count: u64) -> Self {
        self.count = count.min(super::issue::MAX_COUNT as u64);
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
    pub(super) batch_peers: Mutex<BatchPeers>,
}

impl Connections {
    pub(super) fn new() -> Self {
        Self {
            recent: [const { AtomicU64::new(0) }; RECENT],
            used: Mutex::default(),
            batch_peers: Mutex::default(),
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
        if signature.variant == Signature::UNIQUE.variant {
            return;
        }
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
        let call = |count| Call::new(Operation::AllReduce, crate::DataType::F32, count);
        let signature = |count| Signature::of(&call(count));
        for count in [1024, 1200, 4096, 8192] {
            connections.add(signature(count));
        }
        let is_covered = |&count: &usize| connections.cover(signature(count));
        let covered = Vec::from_iter((0..10_000).filter(is_covered));
        assert_eq!(covered, Vec::from_iter((1024..=1200).chain([4096, 8192])));
        assert!(!connections.cover(Signature::of(
            &call(1024).with_reduction(hccl_records::Reduction::Max)
        )));
        assert!(!connections.cover(Signature::of(&call(1024).with_peer(1))));
    }
}
