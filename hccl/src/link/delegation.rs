//! Pushes that the peer's link carries out as pulls.
//!
//! A write cannot skip the other heads that lie between its own, so a push into some of the heads
//! of a cache would take a descriptor for each token. The receiver can read whole blocks instead,
//! and rearrange them through its staging.

use acl::internal::{prelude::*, trace_hooks::signal};
use serde::{Deserialize, Serialize};

use super::{
    layout::Layout,
    paged::Layers,
    plan::Direction,
    reach::LinkMemory,
    steps::descriptor_count,
    tiles::{BlockLists, BlockPlan},
    trace::MessageId,
};
use crate::{Error, Result, bootstrap::WireError};

/// The most pushes that one end may leave with the other.
pub(super) const MAX_DELEGATED: usize = 64;
/// The peer must need this many times fewer descriptors, and save as many as take the time of a
/// round trip between the hosts.
const MIN_FACTOR: usize = 4;
const MIN_SAVING: usize = 128;

/// The pushing end numbers its pushes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Delegation {
    Push(u64, Box<DelegatedPush>),
    Cancel(u64),
    /// The answer to every push, once that has drained.
    Done(u64, MessageId, Option<WireError>),
}

/// Its source is the local end of its lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct DelegatedPush {
    pub(super) token: MessageId,
    source: Layout,
    destination: Layout,
    lists: BlockLists,
}

impl DelegatedPush {
    /// Whether the peer would carry out the push `plan` much faster than this end.
    pub(super) fn is_better(memory: &LinkMemory, plan: &BlockPlan) -> bool {
        let is_on_host =
            |[ours, theirs]: &[_; 2]| memory.local.is_host(ours) || memory.remote.is_host(theirs);
        if plan.ranges().any(is_on_host) {
            return false;
        }
        let ours = descriptor_count(plan.clone().into_tiles(), memory.staging_len > 0);
        let theirs = || descriptor_count(plan.as_peers_pull().into_tiles(), true);
        ours > MIN_SAVING && theirs() <= (ours / MIN_FACTOR).min(ours - MIN_SAVING)
    }

    pub(super) fn new(local: &Layers, remote: &Layers, lists: BlockLists) -> Result<Self> {
        let token = MessageId::new()?;
        signal(token);
        Ok(Self {
            token,
            source: local.to_layout(),
            destination: remote.to_layout(),
            lists,
        })
    }

    /// The receiver's plan. It trusts nothing that the peer has sent.
    pub(super) fn into_pull(self, memory: &LinkMemory) -> Result<BlockPlan> {
        let checked = |layout: Layout, name, ranges| {
            let wrong = |why| Error::invalid(format!("in the {name} of a push, {why}"));
            layout.check_within(ranges).map_err(wrong)?;
            Ok::<_, Error>(Layers::new(name, layout))
        };
        let local = checked(self.destination, "destination", &memory.local)?;
        let remote = checked(self.source, "source", &memory.remote)?;
        let theirs = self.lists;
        let lists = BlockLists::new(
            (&local, &theirs.remote),
            (&remote, &theirs.local),
            theirs.tokens,
        )?;
        memory.plan(Direction::Get, &local, &remote, &lists)
    }
}
