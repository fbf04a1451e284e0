//! Finding out that a stream's work has failed, and which part of it.

use std::{
    cmp::Reverse,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    Core, Waitable,
    core::Origin,
    progress::{self, Progress, Tracked},
    release::Release,
};
use crate::{
    Error, ErrorKind, Result,
    comm_health::{CommHealth, CommWork},
    context::Context,
    event::RawEvent,
    internal::{prelude::*, trace_hooks},
    member,
    unseen::{probing, quietly},
};

/// The events that have been recorded on a stream and still exist.
#[derive(Default)]
pub(super) struct Recorded(Mutex<Vec<Weak<RawEvent>>>);

impl Recorded {
    /// Adds an event that has never been on this stream.
    pub(super) fn add(&self, event: &Arc<RawEvent>) {
        let mut events = self.0.lock();
        if events.len() == events.capacity() {
            events.retain(|event| event.strong_count() > 0);
            let live = events.len();
            events.reserve(live);
        }
        events.push(Arc::downgrade(event));
    }

    pub(super) fn add_unless_listed(&self, event: &Arc<RawEvent>) {
        let is_it = |listed: &Weak<RawEvent>| listed.as_ptr() == Arc::as_ptr(event);
        if !self.0.lock().iter().any(is_it) {
            self.add(event);
        }
    }
}

impl Tracked for Core {
    type Cause = Error;
    /// It is kept for `confirm_finished`. A wait for a relay has none.
    type Event = Option<Arc<RawEvent>>;
    type User = CommWork;

    #[inline]
    fn progress(&self) -> &Progress<Self> {
        &self.progress
    }

    fn device_streams(&self) -> Vec<Arc<Self>> {
        self.device.0.streams.all()
    }

    fn confirm_finished(self: &Arc<Self>) {
        let finished = quietly(|| match &self.origin {
            // A failed context answers no query, but its memory can still be read.
            Origin::Relay(word) => super::relay::read(word).ok(),
            _ => {
                let ask = || Ok(trace_hooks::internal(|| self.last_complete_event()));
                self.context.enter(ask).ok()?
            }
        });
        if let Some(epoch) = finished {
            let _ = self.confirm(epoch, Release::Later);
        }
    }

    fn on_wait_over(event: &Self::Event) {
        if let Some(event) = event {
            event.trace_hidden_wait();
        }
    }

    #[inline]
    fn on_confirmed(work: &CommWork) {
        work.recorder.finish(work.mark);
    }

    fn on_failure(&self, cause: &Error, users: &[CommWork]) {
        for user in users {
            user.lose_work(cause);
        }
        if let Some(log) = &self.failure_log {
            log.add(cause);
        }
    }
}

impl Core {
    /// The epoch of the last unconfirmed event that is complete.
    fn last_complete_event(&self) -> Option<u64> {
        let listed = self.recorded.0.lock().clone();
        let events = listed.iter().filter_map(Weak::upgrade);
        let mut events: Vec<_> = events
            .filter_map(|event| Some((event.epoch_on(self)?, event)))
            .collect();
        // Another thread's abort makes failed events read complete, so those are not asked.
        events.retain(|&(epoch, _)| !self.has_confirmed(epoch) && self.check_epoch(epoch).is_ok());
        events.sort_by_key(|&(epoch, _)| Reverse(epoch));
        let is_complete = |(epoch, event): &(u64, Arc<RawEvent>)| {
            matches!(event.is_complete(), Ok(true)) && event.epoch_on(self) == Some(*epoch)
        };
        events.into_iter().find(is_complete).map(|(epoch, _)| epoch)
    }

    /// Whether it waits for work that is still unconfirmed.
    pub(super) fn has_pending_waits(&self) -> bool {
        !self.upstream(u64::MAX, true).is_empty()
    }

    /// The first unconfirmed epoch with work of `comm`.
    pub(crate) fn first_epoch_of(&self, comm: &Arc<CommHealth>) -> Option<u64> {
        self.progress
            .first_epoch_of(|work| Arc::ptr_eq(&work.health, comm))
    }

    /// Fails its unconfirmed work for good, and all that waits for that.
    pub(crate) fn fail(self: &Arc<Self>, cause: &Error) {
        progress::fail(self, 0, cause);
    }

    /// Records that the vendor answered a question about the work up to `epoch` with `error`.
    #[cold]
    pub(super) fn fail_by_vendor(self: &Arc<Self>, epoch: u64, error: Error) {
        let mut error = self.locate(epoch, error);
        if error.kind() == ErrorKind::Timeout {
            error = member::explain(error, &self.users(epoch));
        }
        if self.context.probe_after(Some(&error)).is_ok() {
            // The cause may lie in work that this stream waited for. Two streams can each have
            // waited for the other, so this search starts no further one.
            for (producer, _) in self.upstream(epoch, true).iter().rev() {
                if let Some((epoch, error)) = producer.ask_vendor(false) {
                    let error = producer.locate(epoch, error);
                    let _ = producer.context.probe_after(Some(&error));
                    producer.fail_unless_known(epoch, &error);
                }
            }
        }
        self.fail_unless_known(epoch, &error);
    }

    fn fail_unless_known(self: &Arc<Self>, epoch: u64, error: &Error) {
        if self.progress.check(epoch).is_ok() {
            self.fail(self.context.failure().unwrap_or(error));
        }
    }

    /// Adds the device and, if a communicator has work up to `epoch`, the rank.
    pub(super) fn locate(&self, epoch: u64, error: Error) -> Error {
        let rank = self.users(epoch).first().map(|user| user.rank);
        let error = error.on_device(self.device.logical_id());
        rank.into_iter().fold(error, Error::on_rank)
    }

    /// Asks the vendor whether the stream has failed, and records it if so. It confirms nothing.
    pub(crate) fn probe(self: &Arc<Self>) {
        self.probe_upstream(u64::MAX);
        self.probe_alone(true);
    }

    /// Probes the streams that the work up to `epoch` waits for, the furthest first. Behind their
    /// failure it would hang, and in another context nothing would say why.
    pub(super) fn probe_upstream(&self, epoch: u64) {
        for (producer, _) in self.upstream(epoch, true).iter().rev() {
            producer.probe_alone(false);
        }
    }

    fn probe_alone(self: &Arc<Self>, reads_reports: bool) {
        if let Some((epoch, error)) = self.ask_vendor(reads_reports) {
            quietly(|| self.fail_by_vendor(epoch, error));
        }
    }

    /// The vendor's error for a stream that is not known to have failed, and its current epoch.
    fn ask_vendor(self: &Arc<Self>, reads_reports: bool) -> Option<(u64, Error)> {
        if self.has_failed() {
            return None;
        }
        let ask = || {
            self.with_queue_here(Duration::ZERO, |queue| {
                if queue.is_captured() {
                    return Ok(None);
                }
                // SAFETY: the locked queue holds the stream open.
                let stream = unsafe { self.as_waitable() };
                let answer = stream.query();
                match answer {
                    Ok(false) if reads_reports => self.read_reports_if_stalled(&stream),
                    Ok(true) => *self.stall.lock() = None,
                    _ => {}
                }
                Ok(answer.err().map(|error| (queue.epoch(), error)))
            })
        };
        // A stream that is busy, captured or closed gives no answer this time.
        probing(|| self.context.enter(ask)).ok()?
    }

    /// The error for a call that could not queue its work. A failed stream or context refuses all
    /// work, with codes that differ from library to library, so the failure itself is looked up.
    #[cold]
    pub(super) fn explain_refusal(self: &Arc<Self>, error: Error) -> Error {
        if error.is_refusal() || self.has_failed() {
            return error;
        }
        let _: Result<()> = self.context.probe_after(Some(&error));
        self.probe_alone(false);
        self.check().err().unwrap_or(error)
    }
}

impl CommHealth {
    /// Poisons it, and fails all its unconfirmed work. Calls that differ between ranks may
    /// complete, with wrong numbers.
    pub(crate) fn reject_work(self: &Arc<Self>, cause: &Error) {
        self.poison(cause);
        for stream in self.device.0.streams.all() {
            if let Some(epoch) = stream.first_epoch_of(self) {
                progress::reject(&stream, epoch, cause);
            }
        }
    }
}

impl Context {
    /// Fails all its streams.
    pub(crate) fn fail_streams(self: &Arc<Self>, cause: &Error) {
        let mut streams = self.device().0.streams.all();
        streams.retain(|stream| Arc::ptr_eq(&stream.context, self));
        // Only relays can still tell what has finished, so they are asked before anything is
        // marked.
        let is_relay = |stream: &&Arc<Core>| matches!(stream.origin, Origin::Relay(_));
        streams
            .iter()
            .filter(is_relay)
            .for_each(Core::confirm_finished);
        for stream in &streams {
            stream.fail(cause);
        }
    }
}
