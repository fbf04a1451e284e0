//! Events: marks on a stream that the host or another stream can wait for.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{Stream, StreamPoint, Task, capture::Capture};
use crate::{
    context::Context,
    error::{Fail, Result},
    handle::Handles,
    health::ContextHealth,
    settings::{MAX_DEVICES, as_hardware, settings},
};

pub(crate) static EVENTS: Handles<Event> = Handles::new(3);
/// How many hardware ids each device has in use. A recording holds one until it is over.
static IDS_IN_USE: [AtomicU32; MAX_DEVICES as usize] = [const { AtomicU32::new(0) }; _];
/// How long a recording waits for an id when none is free.
const ID_TIMEOUT: Duration = Duration::from_secs(1);
const ID_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// How an event was made, which decides what a stream's wait does before any recording.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EventKind {
    /// By `aclrtCreateEventExWithFlag`: the wait passes. A capture takes only these.
    Ex,
    /// By an older call: the wait is refused.
    Plain,
    /// By an older call, with `ACL_EVENT_SYNC`: it waits for the next recording, also after a
    /// reset.
    WithSyncFlag,
}

pub(crate) struct Event {
    /// The context that made it, to which the runtime keeps a raw pointer.
    context: Context,
    health: Arc<ContextHealth>,
    timed: bool,
    /// Whether a recording holds one of the device's ids.
    needs_id: bool,
    kind: EventKind,
    /// Held while recording, so that the numbers of recordings follow their order.
    latest: Mutex<LatestRecording>,
    /// The highest recording that has run, and when. It has no time if it was discarded.
    last_run: Mutex<(u64, Option<Instant>)>,
}

#[derive(Clone, Default)]
struct LatestRecording {
    /// The number and stream position of the last recording outside a capture.
    queued: Option<(u64, StreamPoint)>,
    /// The capture and the number there of a later recording. It counts while the capture lasts.
    captured: Option<(Weak<Capture>, usize)>,
    /// For `WithSyncFlag`: the last recording that was awaited before it was enqueued, and the last
    /// that a reset has consumed.
    awaited: u64,
    reset_through: u64,
}

impl LatestRecording {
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
    pub(crate) fn create(context: Context, flags: u32, kind: EventKind) -> Result<aclrtEvent> {
        let event = Self {
            context,
            health: context.health()?,
            timed: flags & ACL_EVENT_TIME_LINE != 0,
            needs_id: kind != EventKind::Ex || flags & ACL_EVENT_SYNC != 0,
            kind,
            latest: Mutex::default(),
            last_run: Mutex::new((0, None)),
        };
        let handle = EVENTS.insert(Arc::new(event));
        handle.ok_or_else(|| Fail::new(ACL_ERROR_RT_NO_EVENT_RESOURCE, "too many events"))
    }

    pub(crate) fn get(handle: aclrtEvent) -> Result<Arc<Self>> {
        EVENTS.get(handle).ok_or_else(|| {
            if handle.is_null() {
                Fail::new(ACL_ERROR_INVALID_PARAM, "event is null")
            } else {
                Fail::invalid(format!("{handle:p} is not an event, or it was destroyed"))
            }
        })
    }

    pub(crate) fn record(self: &Arc<Self>, stream: &Arc<Stream>) -> Result {
        let mut latest = self.latest.lock();
        if let Some(capture) = self.capture_of(stream)? {
            latest.captured = Some((Arc::downgrade(&capture), capture.record(stream)?));
            return Ok(());
        }
        let recording = latest.recordings() + 1;
        self.take_id(stream)?;
        let position = stream.enqueue(Task::Record(self.clone(), recording))?;
        let point = StreamPoint {
            stream: stream.clone(),
            position,
        };
        latest.queued = Some((recording, point));
        latest.captured = None;
        Ok(())
    }

    fn ids_in_use(&self) -> &AtomicU32 {
        &IDS_IN_USE[self.context.device as usize]
    }

    pub(super) fn free_id(&self) {
        if self.needs_id {
            self.ids_in_use().fetch_sub(1, Relaxed);
        }
    }

    fn take_id(&self, stream: &Arc<Stream>) -> Result {
        let most = settings().chip.event_ids();
        let raise = |count| (count < most).then_some(count + 1);
        let take = || {
            self.ids_in_use()
                .fetch_update(Relaxed, Relaxed, raise)
                .is_ok()
        };
        if !self.needs_id || take() {
            return Ok(());
        }
        let start = Instant::now();
        while start.elapsed() < ID_TIMEOUT {
            // The recordings may be on any stream of the device.
            if stream.run_until(stream.issued(), Some(ID_POLL_INTERVAL)) {
                thread::sleep(ID_POLL_INTERVAL);
            }
            if take() {
                return Ok(());
            }
        }
        let message = format!("{most} recordings are queued on the device, which has no more ids");
        Err(Fail::new(ACL_ERROR_RT_NO_EVENT_RESOURCE, message))
    }

    /// The capture that `stream` is in, which must be able to take this event.
    fn capture_of(&self, stream: &Stream) -> Result<Option<Arc<Capture>>> {
        match stream.capture() {
            Some(_) if self.kind != EventKind::Ex => Err(Fail::new(
                ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
                "a capture takes only events from aclrtCreateEventExWithFlag",
            )),
            capture => Ok(capture),
        }
    }

    /// Ends a recording, and frees its id.
    pub(super) fn finish_recording(&self, recording: u64, time: Option<Instant>) {
        self.free_id();
        let mut last_run = self.last_run.lock();
        if recording > last_run.0 {
            *last_run = (recording, time);
        }
    }

    /// Makes later work on `stream` wait for the latest recording.
    pub(crate) fn enqueue_wait(self: &Arc<Self>, stream: &Arc<Stream>) -> Result {
        if !self.needs_id {
            return Err(Fail::new(
                ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
                "only the host can wait for this event; make it with ACL_EVENT_SYNC",
            ));
        }
        let latest = self.latest.lock().clone();
        let capturing = self.capture_of(stream)?.is_some();
        if self.kind == EventKind::WithSyncFlag && latest.recordings() <= latest.reset_through {
            self.latest.lock().awaited = latest.reset_through + 1;
            return stream.submit(Task::Await(self.clone(), latest.reset_through + 1));
        }
        match (latest.captured(), latest.queued) {
            (Some((capture, recording)), _) => capture.join(stream, recording),
            (None, Some(_)) if capturing => Err(Fail::new(
                ACL_ERROR_RT_CAPTURE_DEPENDENCY,
                format!(
                    "{stream} is capturing, and cannot wait for an event from outside the capture"
                ),
            )),
            (None, Some((_, point))) => stream.wait_for(point),
            (None, None) if self.kind == EventKind::Ex => Ok(()),
            (None, None) => Err(Fail::invalid(
                "the event has not been recorded; record it first, or make it with ACL_EVENT_SYNC",
            )),
        }
    }

    pub(crate) fn reset(&self) -> Result {
        if self.kind == EventKind::Ex {
            let message = "an event from aclrtCreateEventExWithFlag needs no reset, and has none";
            return Err(Fail::new(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message));
        }
        let mut latest = self.latest.lock();
        latest.reset_through = latest.recordings().max(latest.awaited);
        Ok(())
    }

    pub(super) fn has_run(&self, recording: u64) -> bool {
        self.last_run.lock().0 >= recording
    }

    /// The latest recording's number and stream position, for the host to wait for.
    pub(crate) fn point(&self) -> Result<Option<(u64, StreamPoint)>> {
        let latest = self.latest.lock().clone();
        if latest.captured().is_some() {
            let message = "the event is part of a capture, so the host cannot ask about it";
            return Err(Fail::new(ACL_ERROR_RT_EVENT_CAPTURED, message));
        }
        Ok(latest.queued)
    }

    /// The runtime looks at the event's own context before anything else.
    fn check_context(&self) -> Result {
        if self.context.health().is_err() {
            let message = "the event's context was destroyed; destroy a context's events first";
            return Err(Fail::new(ACL_ERROR_RT_CONTEXT_NULL, message));
        }
        self.health.check()
    }

    pub(crate) fn synchronize(&self, timeout: Option<Duration>) -> Result {
        self.check_context()?;
        let Some((_, StreamPoint { stream, position })) = self.point()? else {
            return Ok(());
        };
        stream.wait(position, timeout, ACL_ERROR_RT_EVENT_SYNC_TIMEOUT)?;
        stream.explain_stop(position)
    }

    pub(crate) fn is_complete(&self) -> Result<bool> {
        self.check_context()?;
        match self.point()? {
            Some((_, StreamPoint { stream, position })) => stream.query(position, position),
            None => Ok(true),
        }
    }

    /// When the latest recording ran.
    pub(crate) fn time(&self) -> Result<Instant> {
        let recording = self.point()?.map(|(recording, _)| recording);
        let problem = match *self.last_run.lock() {
            _ if !self.timed => "was created without ACL_EVENT_TIME_LINE",
            (finished, Some(time)) if Some(finished) == recording => return Ok(time),
            _ => "has not been recorded, or its stream has not reached it",
        };
        Err(Fail::new(
            ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID,
            format!("an event {problem}"),
        ))
    }
}

impl Stream {
    /// Queues a wait for the recording at `point`. As the runtime does, it leaves out the wait for
    /// one that the host takes for finished, even if that was discarded.
    fn wait_for(self: &Arc<Self>, point: StreamPoint) -> Result {
        let StreamPoint { stream, position } = &point;
        if !as_hardware() && stream.context != self.context {
            return Err(Fail::new(
                ACL_ERROR_RT_STREAM_CONTEXT,
                format!(
                    "the event is of {stream}, in another context than {self}; such a wait is \
                     unsupported, and hardware skips it after a failure; use aclrtValueWait"
                ),
            ));
        }
        stream.health.device.read_logged_reports();
        let is_skipped = if stream.stopped_before(*position) {
            as_hardware() && stream.check_reached(*position).is_err()
        } else {
            stream.is_discarded(*position) && stream.looks_finished(*position)
        };
        if is_skipped {
            return Ok(());
        }
        self.submit(Task::Wait(point))
    }
}
