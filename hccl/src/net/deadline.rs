//! The moment at which a wait gives up.

use std::time::{Duration, Instant};

/// Stands in for longer timeouts, such as `Duration::MAX`, which would overflow an `Instant`.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The moment at which a wait gives up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Deadline(Instant);

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self(Instant::now() + timeout.min(FOREVER))
    }

    pub(crate) fn remaining(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    pub(crate) fn passed(self) -> bool {
        self.remaining().is_zero()
    }

    /// Sleeps between two attempts. Returns false, at once, if there is no time for another.
    pub(crate) fn pause(self, pause: Duration) -> bool {
        let remaining = self.remaining();
        std::thread::sleep(pause.min(remaining));
        !remaining.is_zero()
    }
}
