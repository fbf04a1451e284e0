//! An endpoint's limits and deadlines.

use std::time::Duration;

use crate::{Error, Result, link::LinkBuilder};
use acl::internal::prelude::*;

/// libhccd counts bytes in an `int`.
const LARGEST_MESSAGE: usize = i32::MAX as usize;

/// An [`Endpoint`](super::Endpoint)'s limits, deadlines and pools. The ranks need not agree on
/// them.
#[derive(Clone, Debug)]
pub struct Config {
    timeout: Option<Duration>,
    pub(super) peer_timeout: Duration,
    pub(super) max_message: usize,
    pub(super) max_pending: usize,
    pub(super) max_pending_bytes: usize,
    pub(super) pools: Option<LinkBuilder>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: None,
            peer_timeout: Duration::from_secs(10),
            max_message: 256 << 20,
            max_pending: 1 << 14,
            max_pending_bytes: 256 << 20,
            pools: None,
        }
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long to wait for all ranks to connect, and their device pools with them. By default it
    /// is the runtime's deadline, which `HCCL_RS_TIMEOUT_MS` sets.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The silence after which a peer counts as dead: 10 s, and at least 0.75 s.
    ///
    /// Heartbeats come from a thread, so a peer that is merely busy is not silent. Closing or
    /// dropping an endpoint waits this long for unfinished requests.
    #[must_use]
    pub fn with_peer_timeout(mut self, timeout: Duration) -> Self {
        self.peer_timeout = timeout;
        self
    }

    /// The largest message, in bytes: 256 MiB, and below 2 GiB.
    ///
    /// Between two ranks the smaller of their limits holds, and the sender gets the error.
    #[must_use]
    pub fn with_max_message(mut self, bytes: usize) -> Self {
        self.max_message = bytes;
        self
    }

    /// The unfinished sends to one peer on one tag at which more are refused: 16,384.
    ///
    /// A channel has its credits instead.
    #[must_use]
    pub fn with_max_pending(mut self, sends: usize) -> Self {
        self.max_pending = sends;
        self
    }

    /// The bytes of unfinished sends to one peer on one tag or channel at which more are refused:
    /// 256 MiB. The last send to be accepted may go past it.
    #[must_use]
    pub fn with_max_pending_bytes(mut self, bytes: usize) -> Self {
        self.max_pending_bytes = bytes;
        self
    }

    /// Lets device memory be sent from and received into the regions of `pools`, over TCP.
    ///
    /// Connecting then makes a one-sided link to each peer that has pools too, which must be on
    /// another card. Such a peer can read and write all of them. The links take their peer
    /// timeout from [`with_peer_timeout`](Self::with_peer_timeout).
    #[must_use]
    pub fn with_device_pools(mut self, pools: LinkBuilder) -> Self {
        self.pools = Some(pools);
        self
    }

    /// If `error` is a timeout of set-up, names the setting that has ended it.
    pub(super) fn name_timeout(&self, error: Error) -> Error {
        error.with_timeout_setting(self.timeout.map(|_| "`Config::with_timeout`"))
    }

    pub(super) fn timeout(&self) -> Result<Duration> {
        self.timeout.map_or_else(acl::Runtime::expected_timeout, Ok)
    }

    /// Whether a connection that was begun with this config can be finished with `other`.
    pub(super) fn connects_like(&self, other: &Self) -> bool {
        let pools = |config: &Self| config.pools.as_ref().map(LinkBuilder::addresses);
        self.max_message == other.max_message
            && self.peer_timeout == other.peer_timeout
            && pools(self) == pools(other)
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.max_message > LARGEST_MESSAGE {
            return Err(Error::invalid(format!(
                "max_message is {}, and can be at most {LARGEST_MESSAGE}",
                self.max_message
            )));
        }
        if self.max_pending == 0 || self.max_pending_bytes == 0 {
            let message = "max_pending and max_pending_bytes must be at least 1";
            return Err(Error::invalid(message));
        }
        Ok(())
    }
}
