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

pub(crate) struct Event {
    timed: bool,
    /// Held while recording, so that the numbers of recordings follow their order.
    latest: Mutex<(u64, Latest)>,
    /// The highest recording that has run, and when; no time if it was given up.
    stamp: Mutex<(u64, Option<Instant>)>,
}

#[derive(Clone)]
enum Latest {
    Never,
    At(Mark),
    /// In a capture, after this many of its tasks.
    Captured(Weak<Capture>, usize),
}

impl Event {
    pub(crate) fn create(timed: bool) -> Result<aclrtEvent> {
        let event = Self {
            timed,
            latest: Mutex::new((0, Latest::Never)),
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
        let recording = latest.0 + 1;
        let place = match stream.capture() {
            Some(capture) => Latest::Captured(Arc::downgrade(&capture), capture.record(stream)?),
            None => {
                let position = stream.enqueue(Task::Record(self.clone(), recording))?;
                Latest::At(Mark {
                    stream: stream.clone(),
                    position,
                })
            }
        };
        *latest = (recording, place);
        Ok(())
    }

    pub(super) fn stamp(&self, recording: u64, time: Option<Instant>) {
        let mut stamp = self.stamp.lock();
        if recording > stamp.0 {
            *stamp = (recording, time);
        }
    }

    /// Makes later work on `stream` wait for the latest recording.
    pub(crate) fn hold(&self, stream: &Arc<Stream>) -> Result {
        let latest = self.latest.lock().1.clone();
        match (latest, stream.capture()) {
            (Latest::At(mark), None) => stream.submit(Task::Wait(mark)),
            (Latest::At(_), Some(capture)) => Err(capture.invalidate(
                ACL_ERROR_RT_CAPTURE_DEPENDENCY,
                format!("{stream} is capturing, and cannot wait for an event that was recorded outside the capture"),
            )),
            (Latest::Captured(capture, tasks), _) => match capture.upgrade() {
                Some(capture) => capture.join(stream, tasks),
                None => Err(captured()),
            },
            (Latest::Never, _) => Ok(()),
        }
    }

    /// The latest recording's number and place, for the host to wait for.
    pub(crate) fn mark(&self) -> Result<Option<(u64, Mark)>> {
        match self.latest.lock().clone() {
            (_, Latest::Never) => Ok(None),
            (recording, Latest::At(mark)) => Ok(Some((recording, mark))),
            (_, Latest::Captured(..)) => Err(captured()),
        }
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

fn captured() -> Fail {
    let message = "the event was last recorded in a capture, so it orders only that graph's work";
    Fail::new(ACL_ERROR_RT_EVENT_CAPTURED, message)
}
