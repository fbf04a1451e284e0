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

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hccl-rs-link-message-{:016x}", self.0)
    }
}

/// The token which says that the end with this rank has bound its regions.
#[derive(Clone, Copy)]
pub(super) struct Bound(pub(super) LinkId, pub(super) usize);

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}
