//! Freeing memory that only finished work still holds, when an allocation runs short.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Core, Keep};
use crate::{Device, Event, Result, graph::GraphCore, memory::Allocation};

/// The work may be waiting for the very thread that allocates, so the wait is short.
const PATIENCE: Duration = Duration::from_secs(5);
const LOCK_PATIENCE: Duration = Duration::from_millis(10);

/// The streams of one device.
#[derive(Default)]
pub(crate) struct Streams(Mutex<Vec<Weak<Core>>>);

impl Streams {
    pub(super) fn add(&self, core: &Arc<Core>) {
        let mut streams = self.0.lock();
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(core));
    }
}

impl Device {
    /// Yields each time that a stream has let go of memory: first those that need no wait.
    pub(crate) fn reclaim(self) -> impl Iterator<Item = ()> {
        let streams = self.0.streams.0.lock().clone();
        let events = streams
            .iter()
            .filter_map(|core| self.end_of(&core.upgrade()?).ok()?);
        let (finished, running): (Vec<_>, Vec<_>) =
            events.partition(|event| matches!(event.query(), Ok(true)));
        let start = Instant::now();
        let waited = running
            .into_iter()
            .filter(move |event| event.completes_within(PATIENCE.saturating_sub(start.elapsed())));
        finished.into_iter().take(1).chain(waited).map(drop)
    }

    /// An event behind a stream's work, if that work holds memory.
    fn end_of(self, core: &Arc<Core>) -> Result<Option<Event>> {
        let is_memory = |keep: &Keep| keep.is::<Allocation>() || keep.is::<GraphCore>();
        core.check()?;
        self.with_context(|| {
            core.slot_here(LOCK_PATIENCE, |slot| {
                let holds_memory = !slot.is_captured() && slot.ledger().kept().any(is_memory);
                holds_memory.then(|| slot.record(false)).transpose()
            })
        })
    }
}
