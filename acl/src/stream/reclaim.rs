//! Freeing memory that is cached or that only finished work holds, when an allocation runs short.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::{Core, KeepAlive, LockedQueue};
use crate::{
    Device, ErrorKind, Event, Result, event::EventKind, graph::GraphCore, internal::Deadline,
    memory::Allocation, pool::TimelineGuard, unseen::quietly,
};

/// The work may be waiting for the very thread that allocates, so the wait is short.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_TIMEOUT: Duration = Duration::from_millis(10);

/// The streams of one device.
#[derive(Default)]
pub(crate) struct Streams(Mutex<Vec<Weak<Core>>>);

impl Streams {
    pub(super) fn add(&self, core: &Arc<Core>) {
        let mut streams = self.0.lock();
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(core));
    }

    pub(super) fn all(&self) -> Vec<Arc<Core>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Device {
    /// Repeats `attempt` while it runs out of memory and more can be freed.
    #[inline]
    pub(crate) fn with_reclaim<R>(self, mut attempt: impl FnMut() -> Result<R>) -> Result<R> {
        let is_short = |outcome: &Result<R>| {
            outcome
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        };
        let mut outcome = attempt();
        if is_short(&outcome) && self.trim_pool() > 0 {
            outcome = attempt();
        }
        let mut reclaim = None;
        while is_short(&outcome) {
            let has_released = reclaim
                .get_or_insert_with(|| self.reclaim())
                .next()
                .is_some();
            if self.trim_pool() == 0 && !has_released {
                break;
            }
            outcome = attempt();
        }
        outcome
    }

    /// Yields each time that a stream has released memory: first those that need no wait.
    fn reclaim(self) -> impl Iterator<Item = ()> {
        // A peer's stream holds this device's memory while it copies from or to it.
        let devices = std::iter::once(self).chain(self.0.peers.connected());
        let streams: Vec<_> = devices.flat_map(|it| it.0.streams.all()).collect();
        let events = streams
            .iter()
            .filter_map(|core| quietly(|| end_of(core)).ok()?);
        let (finished, running): (Vec<_>, Vec<_>) =
            events.partition(|event| event.completes_by(Deadline::after(Duration::ZERO)));
        let deadline = Deadline::after(RECLAIM_TIMEOUT);
        let mut has_released = !finished.is_empty();
        for core in &streams {
            has_released |= core.finish_releases(deadline.remaining());
        }
        let waited = running
            .into_iter()
            .filter(move |event| event.completes_by(deadline));
        has_released
            .then_some(())
            .into_iter()
            .chain(waited.map(drop))
    }
}

/// An event behind a stream's work, if that work holds memory.
fn end_of(core: &Arc<Core>) -> Result<Option<Event>> {
    core.check()?;
    core.context.enter(|| {
        core.with_queue_here(LOCK_TIMEOUT, |queue| match queue.capture() {
            None => queue.record_if_holding_memory(),
            Some(capture) => {
                let memory = core.device.0.captures.memory(capture);
                Ok(memory.and_then(|memory| memory.earlier_work()))
            }
        })
    })
}

impl LockedQueue<'_> {
    pub(crate) fn record_if_holding_memory(&mut self) -> Result<Option<Event>> {
        let is_memory = |keep: &KeepAlive| {
            keep.is::<Allocation>() || keep.is::<GraphCore>() || keep.is::<TimelineGuard>()
        };
        let holds_memory = self.in_flight().kept().any(is_memory);
        holds_memory
            .then(|| self.record(EventKind::HostOnly))
            .transpose()
    }
}
