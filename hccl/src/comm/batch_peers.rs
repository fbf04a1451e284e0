//! Two faults in how HCCL connects the batches of a communicator that captures some.
//!
//! A captured batch reuses the connections of the rank's first captured batch, and makes the others
//! anew. So if only one of two ranks had the other in its first, they never connect. Each rank
//! therefore first captures an empty batch with itself, and all that follow connect on both ends.
//!
//! Captured and other batches have separate connections, but one list of the peers that are
//! connected. An uncaptured batch connects only if it is the first, or has a peer that is not on
//! that list. Otherwise it uses a connection that does not exist, so we refuse it.

use std::collections::HashSet;

use crate::{Error, Result, internal::prelude::*};

/// The peers of one communicator's batches so far, which may include its own rank.
#[derive(Default)]
pub(super) struct BatchPeers {
    captured: HashSet<u32>,
    uncaptured: HashSet<u32>,
}

impl BatchPeers {
    pub(super) fn has_captured(&self) -> bool {
        !self.captured.is_empty()
    }

    /// Fails if HCCL would not connect an uncaptured batch of `rank` to all of `peers`.
    pub(super) fn check(&self, rank: u32, peers: impl Iterator<Item = u32> + Clone) -> Result<()> {
        let mut missing = peers.filter(|peer| !self.uncaptured.contains(peer));
        let is_new = |peer| !self.captured.contains(&peer);
        let connects = self.uncaptured.is_empty() || missing.clone().any(is_new);
        match missing.find(|&peer| peer != rank) {
            Some(peer) if !connects => Err(Error::invalid(format!(
                "HCCL cannot connect to rank {peer}, since all batches with it so far were \
                 captured; make one `send_recv` or `gather` with it before you capture any"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn add(&mut self, is_captured: bool, peers: impl Iterator<Item = u32>) {
        if is_captured {
            self.captured.extend(peers);
        } else {
            self.uncaptured.extend(peers);
        }
    }
}
