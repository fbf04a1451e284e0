//! The moment at which a wait gives up.

use std::time::{Duration, Instant};

/// Stands in for longer timeouts, such as `Duration::MAX`, which would overflow an `Instant`.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The moment at which a wait gives up. Of two deadlines, the earlier is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline {
    end: Instant,
    timeout: Duration,
}

impl Deadline {
    /// That of a wait that begins now.
    pub fn after(timeout: Duration) -> Self {
        Self::resumed(timeout, Duration::ZERO)
    }

    /// That of a wait that has already lasted for `elapsed`.
    pub(crate) fn resumed(timeout: Duration, elapsed: Duration) -> Self {
        let end = Instant::now() + timeout.saturating_sub(elapsed).min(FOREVER);
        Self { end, timeout }
    }

    /// That of a wait with the same beginning, and another length.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        let end = self.end - self.timeout.min(FOREVER) + timeout.min(FOREVER);
        Self { end, timeout }
    }

    /// The whole length of the wait, for messages.
    pub fn timeout(self) -> Duration {
        self.timeout
    }

    /// The time that is left.
    pub fn remaining(self) -> Duration {
        self.end.saturating_duration_since(Instant::now())
    }

    /// How long the wait has lasted, up to its timeout.
    pub(crate) fn elapsed(self) -> Duration {
        self.timeout.min(FOREVER).saturating_sub(self.remaining())
    }

    /// Whether no time is left.
    pub fn passed(self) -> bool {
        self.remaining().is_zero()
    }

    /// Sleeps between two attempts. Returns false, at once, if there is no time for another.
    pub fn pause(self, pause: Duration) -> bool {
        let remaining = self.remaining();
        std::thread::sleep(pause.min(remaining));
        !remaining.is_zero()
    }
}
