//! How captured batches change what later batches connect to, on Atlas A2 and A3.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cann_sys::HcclResult;

use super::{BATCH, COLLECTIVE_COUNTERS, Comm, Connection, Op, PEER_COUNTERS};
use crate::error::{Fail, Result};

/// The bits of a peer's batches in `Connected`. A rank's own entry has them for any batch.
const UNCAPTURED: u64 = 1;
const CAPTURED: u64 = 2;
const IN_FIRST_CAPTURED: u64 = 4;
/// In a rank's own entry: a batch has had the rank itself as a peer.
const WITH_ITSELF: u64 = 8;
/// Each captured batch connects to such a peer anew.
const OVER_ROCE: u64 = 16;

impl Comm {
    fn batches_with(&self, rank: usize) -> &AtomicU64 {
        &self.connected.0[COLLECTIVE_COUNTERS + PEER_COUNTERS * rank + BATCH]
    }

    fn own_batches(&self) -> &AtomicU64 {
        self.batches_with(self.rank as usize)
    }

    pub(crate) fn set_roce_peers(&self, peers: impl Iterator<Item = usize>) {
        for peer in peers {
            self.batches_with(peer).fetch_or(OVER_ROCE, Relaxed);
        }
    }

    /// A captured batch that moves nothing still counts as the first.
    pub(crate) fn note_empty_captured_batch(&self) {
        self.own_batches().fetch_or(CAPTURED, Relaxed);
    }
}

/// Notes the peers of a batch, and drops from `missing` those that a captured one does not connect
/// to. Fails if an uncaptured one would use a connection that HCCL only believes it has.
pub(super) fn note(op: &Op, is_captured: bool, missing: &mut Vec<Connection>) -> Result {
    let comm = &op.comm;
    let entry_of = |it: &Connection| &comm.connected.0[it.counter];
    let kind = if is_captured { CAPTURED } else { UNCAPTURED };
    let has_itself = op.transfers().iter().any(|it| it.call.root == comm.rank);
    let bits = kind | if has_itself { WITH_ITSELF } else { 0 };
    let before = comm.own_batches().fetch_or(bits, Relaxed);
    let is_first = before & kind == 0;
    if is_captured {
        let is_reused = |bits| bits & (IN_FIRST_CAPTURED | OVER_ROCE) == IN_FIRST_CAPTURED;
        missing.retain(|it| !is_reused(entry_of(it).load(Relaxed)));
        let bits = CAPTURED | if is_first { IN_FIRST_CAPTURED } else { 0 };
        for connection in missing {
            entry_of(connection).fetch_or(bits, Relaxed);
        }
        return Ok(());
    }
    let has_new_peer = (has_itself && before & WITH_ITSELF == 0)
        || missing
            .iter()
            .any(|it| entry_of(it).load(Relaxed) & !OVER_ROCE == 0);
    match missing.first().and_then(|it| it.peer) {
        Some((peer, _)) if !is_first && !has_new_peer => {
            let message = format!(
                "all batches of {comm} with rank {peer} so far were captured, so HCCL would not \
                 connect this one, and fail on the device; make one before the capture"
            );
            Err(Fail::hccl(HcclResult::HCCL_E_INTERNAL, message))
        }
        _ => Ok(()),
    }
}
