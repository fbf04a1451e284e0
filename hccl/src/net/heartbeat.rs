//! Detecting a peer that is frozen or cut off.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::Socket;
use crate::Result;

/// When something last came from a peer, for threads other than the connection's.
#[derive(Clone, Debug)]
pub(crate) struct LastHeard(Arc<Mutex<Instant>>);

impl LastHeard {
    pub(super) fn now() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }

    pub(super) fn set(&self, time: Instant) {
        *self.0.lock() = time;
    }

    /// How long the peer has been silent, if it has missed heartbeats.
    pub(crate) fn silence(&self) -> Option<Duration> {
        Some(self.0.lock().elapsed()).filter(|&silence| silence > Heartbeat::MIN_TIMEOUT)
    }
}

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
    /// A shorter silence means nothing.
    pub(crate) const MIN_TIMEOUT: Duration = Self::INTERVAL.saturating_mul(3);

    /// `timeout` is the silence after which the peer counts as dead: at least three intervals.
    pub(crate) fn new(timeout: Duration) -> Self {
        let now = Instant::now();
        Self {
            timeout: timeout.max(Self::MIN_TIMEOUT),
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
