//! What a link tells of itself: its counters, its log, and the words for a transfer that timed out.

use std::{
    fmt,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use acl::internal::{Call, CommState};
use hccl_records::Operation;

use super::plan::Direction;
use crate::{
    Counters, DataType, Error, ErrorKind,
    net::{Address, LastHeard},
};

/// One put or get of a link.
#[derive(Clone, Copy, Debug)]
pub(super) struct TransferLabel {
    /// From 1, as in the link's record.
    pub(super) number: u64,
    pub(super) direction: Direction,
    pub(super) byte_len: usize,
}

impl TransferLabel {
    fn operation(self) -> Operation {
        match self.direction {
            Direction::Put => Operation::Put,
            Direction::Get => Operation::Get,
        }
    }

    pub(super) fn to_call(self, peer: u32) -> Call {
        Call::new(self.operation(), DataType::U8, self.byte_len).with_peer(peer)
    }
}

impl fmt::Display for TransferLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.operation().name();
        write!(
            f,
            "transfer #{}, a {name} of {} bytes",
            self.number, self.byte_len
        )
    }
}

/// A link's failures, and the state of its peer.
#[derive(Default)]
pub(super) struct Monitor {
    peer: OnceLock<(Address, LastHeard)>,
    failed_calls: AtomicU64,
    has_failed: AtomicBool,
}

impl Monitor {
    pub(super) fn set_peer(&self, address: Address, last_heard: LastHeard) {
        let _ = self.peer.set((address, last_heard));
    }

    pub(super) fn count_failed_call(&self) {
        self.failed_calls.fetch_add(1, Relaxed);
    }

    /// Counts, logs and dumps the failure that ends the link. Only the first counts.
    pub(super) fn report_failure(&self, state: &CommState, cause: &Error) {
        if self.has_failed.swap(true, Relaxed) {
            return;
        }
        if cause.kind() == ErrorKind::Disconnected {
            let rank = state.rank();
            let group = &state.group().name;
            tracing::warn!(
                group,
                rank,
                peer = 1 - rank,
                "a link has lost its peer: {cause}"
            );
        }
        // Poisoning it would end the waits for the earlier transfers, which must still land.
        state.note_failure(cause);
    }

    pub(super) fn counters(&self, state: &CommState) -> Counters {
        let mut counters = state.counters();
        counters.failures += self.failed_calls.load(Relaxed);
        counters
    }

    /// Whether the peer's heartbeat still comes, for an error's hint.
    pub(super) fn describe_peer(&self) -> Option<String> {
        let (address, last_heard) = self.peer.get()?;
        Some(match last_heard.silence() {
            None => format!(
                "the peer at {address} still answers, so the delay is on a device or the network, \
                 or in work that the link waits for"
            ),
            Some(silence) => format!(
                "the peer at {address} has not answered for {silence:.1?}, so it is frozen or \
                 cut off"
            ),
        })
    }
}
