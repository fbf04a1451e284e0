//! Detecting a peer that is frozen or cut off.

use std::time::{Duration, Instant};

use super::Socket;
use crate::Result;

/// Decides when to send a heartbeat, and when the peer has been silent for too long.
#[derive(Debug)]
pub(crate) struct Heartbeat {
    timeout: Duration,
    last_received: Instant,
    last_sent: Instant,
}

impl Heartbeat {
    /// Fixed, so that the two ends need not agree on their timeouts.
    pub(crate) const INTERVAL: Duration = Duration::from_millis(250);

    /// `timeout` is the silence after which the peer counts as dead: at least three intervals.
    pub(crate) fn new(timeout: Duration) -> Self {
        let now = Instant::now();
        Self {
            timeout: timeout.max(3 * Self::INTERVAL),
            last_received: now,
            last_sent: now,
        }
    }

    /// Records that something has arrived from the peer.
    pub(crate) fn record_activity(&mut self, now: Instant) {
        self.last_received = now;
    }

    /// Whether a heartbeat must be sent. Fails if the peer has been silent for too long.
    ///
    /// Take `now` before reading from the socket, and call this after. Otherwise a pause of this
    /// process would count as the peer's silence.
    pub(crate) fn is_due_on(&mut self, socket: &Socket, now: Instant) -> Result<bool> {
        self.is_due(now).map_err(|why| socket.lost(why))
    }

    /// [`is_due_on`](Self::is_due_on) for a peer that has no socket.
    pub(crate) fn is_due(&mut self, now: Instant) -> Result<bool, String> {
        if now.saturating_duration_since(self.last_received) > self.timeout {
            return Err(format!(
                "it has been silent for {:?}, so it is frozen or cut off",
                self.timeout
            ));
        }
        let due = now.saturating_duration_since(self.last_sent) >= Self::INTERVAL;
        if due {
            self.last_sent = now;
        }
        Ok(due)
    }
}
