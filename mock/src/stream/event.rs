//! Events: marks on a stream that the host or another stream can wait for.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{Mark, Stream, Task, capture::Capture};
use crate::{
    error::{Fail, Result},
    handle::Handles,
};

pub(crate) static EVENTS: Handles<Event> = Handles::new(3);

/// How an event was made, which decides what a stream's wait does before any recording.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    /// By `aclrtCreateEventExWithFlag`: the wait passes. A capture takes only these.
    Ex,
    /// By an older call: the wait is refused.
    Plain,
    /// By an older call, with `ACL_EVENT_SYNC`: it waits for the next one. A reset closes it again.
    Gate,
}

pub(crate) struct Event {
    timed: bool,
    style: Style,
    /// Held while recording, so that the numbers of recordings follow their order.
    latest: Mutex<Latest>,
    /// The highest recording that has run, and when; no time if it was given up.
    stamp: Mutex<(u64, Option<Instant>)>,
}

#[derive(Clone, Default)]
struct Latest {
    /// The number and place of the last recording outside a capture.
    queued: Option<(u64, Mark)>,
    /// The capture and the number there of a later recording. It counts while the capture lasts.
    captured: Option<(Weak<Capture>, usize)>,
    /// The last recording that a gate's wait came ahead of, and the last that a reset used up.
    awaited: u64,
    spent: u64,
}

impl Latest {
    fn recordings(&self) -> u64 {
        self.queued.as_ref().map_or(0, |(last, _)| *last)
    }

    fn captured(&self) -> Option<(Arc<Capture>, usize)> {
        let (capture, recording) = self.captured.as_ref()?;
        Some((
            capture.upgrade().filter(|capture| capture.is_open())?,
            *recording,
        ))
    }
}

impl Event {
    pub(crate) fn create(timed: bool, style: Style) -> Result<aclrtEvent> {
        let event = Self {
            timed,
            style,
            latest: Mutex::default(),
            stamp: Mutex::new((0, None)),
        };
        let handle = EVENTS.insert(Arc::new(event));
        handle.ok_or_else(|| Fail::new(ACL_ERROR_RT_NO_EVENT_RESOURCE, "too many events"))
    }

    pub(crate) fn get(handle: aclrtEvent) -> Result<Arc<Self>> {
        EVENTS.get(handle).ok_or_else(|| match handle.is_null() {
            true => Fail::new(ACL_ERROR_INVALID_PARAM, "event is null"),
            false => Fail::invalid(format!("{handle:p} is not an event, or it was destroyed")),
        })
    }

    pub(crate) fn record(self: &Arc<Self>, stream: &Arc<Stream>) -> Result {
        let mut latest = self.latest.lock();
        if let Some(capture) = self.capture_of(stream)? {
            latest.captured = Some((Arc::downgrade(&capture), capture.record(stream)?));
            return Ok(());
        }
        let recording = latest.recordings() + 1;
        let position = stream.enqueue(Task::Record(self.clone(), recording))?;
        let mark = Mark {
            stream: stream.clone(),
            position,
        };
        (latest.queued, latest.captured) = (Some((recording, mark)), None);
        Ok(())
    }

    /// The capture that `stream` is in, which must be able to take this event.
    fn capture_of(&self, stream: &Stream) -> Result<Option<Arc<Capture>>> {
        match stream.capture() {
            Some(_) if self.style != Style::Ex => Err(Fail::new(
                ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
                "a capture takes only events from aclrtCreateEventExWithFlag",
            )),
            capture => Ok(capture),
        }
    }

    pub(super) fn stamp(&self, recording: u64, time: Option<Instant>) {
        let mut stamp = self.stamp.lock();
        if recording > stamp.0 {
            *stamp = (recording, time);
        }
    }

    /// Makes later work on `stream` wait for the latest recording.
    pub(crate) fn hold(self: &Arc<Self>, stream: &Arc<Stream>) -> Result {
        let (latest, capturing) = (
            self.latest.lock().clone(),
            self.capture_of(stream)?.is_some(),
        );
        if self.style == Style::Gate && latest.recordings() <= latest.spent {
            self.latest.lock().awaited = latest.spent + 1;
            return stream.submit(Task::Await(self.clone(), latest.spent + 1));
        }
        match (latest.captured(), latest.queued) {
            (Some((capture, recording)), _) => capture.join(stream, recording),
            (None, Some(_)) if capturing => Err(Fail::new(
                ACL_ERROR_RT_CAPTURE_DEPENDENCY,
                format!(
                    "{stream} is capturing, and cannot wait for an event from outside the capture"
                ),
            )),
            (None, Some((_, mark))) => stream.submit(Task::Wait(mark)),
            (None, None) if self.style == Style::Ex => Ok(()),
            (None, None) => Err(Fail::invalid(
                "the event has not been recorded; record it first, or make it with ACL_EVENT_SYNC",
            )),
        }
    }

    pub(crate) fn reset(&self) -> Result {
        if self.style == Style::Ex {
            let message = "an event from aclrtCreateEventExWithFlag needs no reset, and has none";
            return Err(Fail::new(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message));
        }
        let mut latest = self.latest.lock();
        latest.spent = latest.recordings().max(latest.awaited);
        Ok(())
    }

    pub(super) fn has_run(&self, recording: u64) -> bool {
        self.stamp.lock().0 >= recording
    }

    /// The latest recording's number and place, for the host to wait for.
    pub(crate) fn mark(&self) -> Result<Option<(u64, Mark)>> {
        let latest = self.latest.lock().clone();
        if latest.captured().is_some() {
            let message = "the event is part of a capture, so the host cannot ask about it";
            return Err(Fail::new(ACL_ERROR_RT_EVENT_CAPTURED, message));
        }
        Ok(latest.queued)
    }

    fn check_ran(&self, recording: u64, mark: &Mark) -> Result {
        let given_up = *self.stamp.lock() == (recording, None);
        if given_up {
            Err(mark.stream.cancellation())
        } else {
            Ok(())
        }
    }

    pub(crate) fn synchronize(&self, timeout: Option<Duration>) -> Result {
        let Some((recording, mark)) = self.mark()? else {
            return Ok(());
        };
        if !mark.stream.wait(mark.position, timeout) {
            return Err(mark
                .stream
                .timed_out(ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, timeout));
        }
        self.check_ran(recording, &mark)
    }

    pub(crate) fn is_complete(&self) -> Result<bool> {
        match self.mark()? {
            Some((_, mark)) if !mark.stream.query(mark.position) => Ok(false),
            Some((recording, mark)) => self.check_ran(recording, &mark).map(|()| true),
            None => Ok(true),
        }
    }

    /// When the latest recording ran.
    pub(crate) fn time(&self) -> Result<Instant> {
        let recording = self.mark()?.map(|(recording, _)| recording);
        let problem = match *self.stamp.lock() {
            _ if !self.timed => "was created without ACL_EVENT_TIME_LINE",
            (stamped, Some(time)) if Some(stamped) == recording => return Ok(time),
            _ => "has not been recorded, or its stream has not reached it",
        };
        Err(Fail::new(
            ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID,
            format!("an event {problem}"),
        ))
    }
}
