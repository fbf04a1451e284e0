//! The names under which a link tells the mock's trace of order that passes through the host.

use std::fmt;

use acl::internal::trace_hooks;
use serde::{Deserialize, Serialize};

use super::catalog::LinkId;
use crate::{Result, internal::random};

/// Lets a trace match the sending of a control message with its receipt.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct MessageId(u64);

impl MessageId {
    /// It is random on the mock. Hardware has no trace, so there it is always 0.
    pub(super) fn new() -> Result<Self> {
        if trace_hooks::is_enabled() {
            random::u64().map(Self)
        } else {
            Ok(Self(0))
        }
    }
}

/// What one end of a link signals, and the other waits for. Only the mock formats it.
#[derive(Clone, Copy)]
pub(super) enum TraceToken {
    /// The end with this rank has bound its regions.
    Bound(LinkId, usize),
    /// The message has been sent.
    Sent(MessageId),
    /// The transfers before the notification have landed.
    Landed(MessageId),
}

impl fmt::Display for TraceToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bound(link, rank) => write!(f, "{link}-{rank}"),
            Self::Sent(MessageId(id)) => write!(f, "hccl-rs-link-message-{id:016x}"),
            // The prefix tells the checker that the sender waited for the link's transfers only.
            Self::Landed(id) => write!(f, "own:{}-landed", Self::Sent(*id)),
        }
    }
}
