//! Events: points in a stream that the host or another stream can wait for.

use std::{
    ffi::c_void,
    fmt, ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use cann_sys::{
    ACL_EVENT_CAPTURE_STREAM_PROGRESS, ACL_EVENT_SYNC, ACL_EVENT_TIME_LINE,
    aclrtEventRecordedStatus,
};
use parking_lot::Mutex;

use crate::{
    CaptureId, Device, Error, Result, Stream,
    context::Context,
    internal::{Deadline, RawHandle, log_failure, prelude::*, trace_hooks},
    stream::{Core, LockedQueue, Release, Waitable},
    unseen::quietly,
};

/// A point in a stream. It is complete once all work before it has run and succeeded, with all that
/// this work waited for.
///
/// It can be polled, waited for, or `.await`ed. Clones stand for the same point.
#[derive(Clone)]
pub struct Event(Arc<Inner>);

struct Inner {
    raw: Arc<RawEvent>,
    core: Arc<Core>,
    /// The epoch that it closed. `None` if it was recorded into a graph.
    epoch: Option<u64>,
    /// In that case, the capture and the epoch that it closed there.
    in_capture: Option<(CaptureId, u64)>,
}

/// What an event can be used for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EventKind {
    /// No stream can wait for it, so its recordings take none of the device's ids. The program is
    /// never given such an `Event`.
    HostOnly,
    /// Streams can wait for it too.
    Ordering,
    /// It also notes the time.
    Timed,
}

/// An `aclrtEvent`.
pub(crate) struct RawEvent {
    context: Arc<Context>,
    handle: RawHandle,
    kind: EventKind,
    /// Whether the trace leaves out the waits of streams for it.
    has_hidden_waits: AtomicBool,
    /// The address of the stream of its last recording, and the epoch there. It is held during a
    /// recording.
    position: Mutex<Option<(usize, u64)>>,
}

impl RawEvent {
    /// Unlike a plain event, one of this kind can be recorded again while waits for it are queued.
    /// `context` is current.
    pub(crate) fn new(context: &Arc<Context>, kind: EventKind) -> Result<Arc<Self>> {
        let flags = match kind {
            EventKind::HostOnly => ACL_EVENT_CAPTURE_STREAM_PROGRESS,
            EventKind::Ordering => ACL_EVENT_SYNC,
            EventKind::Timed => ACL_EVENT_SYNC | ACL_EVENT_TIME_LINE,
        };
        let mut raw = ptr::null_mut();
        // SAFETY: `raw` is valid for a write.
        unsafe {
            call!(
                context.device().api(),
                aclrtCreateEventExWithFlag(&mut raw, flags)
            )
        }?;
        Ok(Arc::new(Self {
            context: context.clone(),
            handle: RawHandle::new(raw),
            kind,
            has_hidden_waits: AtomicBool::new(false),
            position: Mutex::new(None),
        }))
    }

    /// A stream's wait for it has run. Memory is freed on the strength of that, so the trace must
    /// learn of a wait that it left out.
    pub(crate) fn trace_hidden_wait(&self) {
        if self.has_hidden_waits.load(Relaxed) {
            trace_hooks::waited_internally(self.context.device(), self.handle);
        }
    }

    /// The epoch that it now closes, if that is one of `stream`.
    pub(crate) fn epoch_on(&self, stream: &Core) -> Option<u64> {
        let (address, epoch) = (*self.position.try_lock()?)?;
        (address == ptr::from_ref(stream).addr()).then_some(epoch)
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        let api = self.context.device().api();
        let raw = self.handle.raw();
        // SAFETY: the event is ours. The vendor defers this until queued records and waits have
        // run.
        let destroy = || unsafe { call!(api, aclrtDestroyEvent(raw)) };
        log_failure("destroying an event", self.context.enter(destroy));
    }
}

impl Waitable for RawEvent {
    const CHECKS_AFTER_WAITING: bool = false;

    fn synchronize(&self, milliseconds: i32) -> Result<()> {
        let api = self.context.device().api();
        let raw = self.handle.raw();
        // SAFETY: the event lives as long as `self`.
        unsafe { call!(api, aclrtSynchronizeEventWithTimeout(raw, milliseconds)) }
    }

    fn query(&self) -> Result<bool> {
        let api = self.context.device().api();
        let raw = self.handle.raw();
        let mut status = aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_NOT_READY;
        // SAFETY: the event lives as long as `self`, and `status` is valid for a write.
        unsafe { call!(api, aclrtQueryEventStatus(raw, &mut status)) }?;
        Ok(status == aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }
}

impl LockedQueue<'_> {
    pub(crate) fn record(&mut self, kind: EventKind) -> Result<Event> {
        let raw = RawEvent::new(&self.core().context, kind)?;
        let epoch = self.record_raw(&raw)?;
        self.list_event(&raw, true);
        let core = self.core().clone();
        let in_capture = self.close_captured_epoch();
        Ok(Event(Arc::new(Inner {
            raw,
            core,
            epoch,
            in_capture,
        })))
    }

    fn close_captured_epoch(&mut self) -> Option<(CaptureId, u64)> {
        self.capture().map(|capture| (capture, self.close_epoch()))
    }

    pub(crate) fn record_into(&mut self, event: &mut Event) -> Result<()> {
        let context = &self.core().context;
        // A clone goes on meaning the old point, and so does a graph.
        let reusable = Arc::get_mut(&mut event.0)
            .filter(|inner| Arc::ptr_eq(&inner.raw.context, context) && inner.epoch.is_some());
        let Some(inner) = reusable else {
            *event = self.record(event.0.raw.kind)?;
            return Ok(());
        };
        inner.epoch = self.record_raw(&inner.raw)?;
        inner.in_capture = self.close_captured_epoch();
        if !Arc::ptr_eq(&inner.core, self.core()) {
            self.list_event(&inner.raw, false);
            inner.core = self.core().clone();
        }
        Ok(())
    }

    fn record_raw(&mut self, raw: &Arc<RawEvent>) -> Result<Option<u64>> {
        self.require_no_group("record an event on")?;
        let mut position = raw.position.lock();
        let api = raw.context.device().api();
        // SAFETY: both handles are alive, and belong to the current context.
        unsafe { call!(api, aclrtRecordEvent(raw.handle.raw(), self.raw())) }?;
        let epoch = if self.is_captured() {
            self.keep(raw);
            None
        } else {
            Some(self.close_epoch())
        };
        *position = epoch.map(|epoch| (Arc::as_ptr(self.core()).addr(), epoch));
        Ok(epoch)
    }

    pub(crate) fn wait_event(&mut self, event: &Event) -> Result<()> {
        self.require_no_group("queue a wait on")?;
        let Inner {
            raw,
            core,
            epoch,
            in_capture,
        } = &*event.0;
        if core.device != self.core().device {
            return Err(Error::invalid(format!(
                "the event is of device {}; order two devices on the host, or by a collective",
                core.device.logical_id()
            )));
        }
        if !Arc::ptr_eq(&core.context, &self.core().context) {
            // A relay cannot run in a failed context, but a complete event needs no wait.
            let can_skip = || event.is_known_complete() && core.context.failure().is_some();
            event.pending()?;
            if can_skip() {
                return Ok(());
            }
            return match quietly(|| self.wait_through_relay(event, &core.context)) {
                Err(_) if can_skip() => Ok(()),
                outcome => outcome,
            };
        }
        match *epoch {
            Some(epoch) => self.follow(core, epoch, Some(raw.clone()))?,
            None => core.check()?,
        }
        // SAFETY: both handles are alive, and belong to the current context.
        unsafe {
            call!(
                core.device.api(),
                aclrtStreamWaitEvent(self.raw(), raw.handle.raw())
            )
        }?;
        if let Some((capture, epoch)) = *in_capture {
            self.core().set_captured(true);
            if let Some(memory) = core.device.0.captures.memory(capture) {
                memory.note_wait(self.core(), core, epoch);
            }
        }
        Ok(())
    }
}

impl Stream {
    /// Records an event behind the work so far.
    #[doc(alias = "aclrtRecordEvent")]
    pub fn record(&self) -> Result<Event> {
        self.core
            .with_queue(|queue| queue.record(EventKind::Ordering))
    }

    /// Like [`record`](Self::record), with the time that [`Event::elapsed_since`] needs.
    pub fn record_timed(&self) -> Result<Event> {
        self.core.with_queue(|queue| queue.record(EventKind::Timed))
    }

    /// Like [`record`](Self::record), for an event that only the host waits for.
    pub(crate) fn record_for_host(&self) -> Result<Event> {
        self.core.with_queue(|queue| {
            queue.require_uncaptured("wait for")?;
            queue.record(EventKind::HostOnly)
        })
    }

    /// Moves `event` behind the work so far. It allocates nothing unless `event` has clones, which
    /// keep their old meaning, as do waits that are already queued.
    pub fn record_into(&self, event: &mut Event) -> Result<()> {
        self.core.with_queue(|queue| queue.record_into(event))
    }

    /// Makes later work on this stream wait for `event`, of the same device. It does not block.
    ///
    /// If the work before the event fails, this stream's later work never runs, and fails too.
    ///
    /// # Errors
    /// - `InvalidInput`: the event is of another device.
    /// - Any other kind: this stream, or the work before the event, is known to have failed.
    #[doc(alias = "aclrtStreamWaitEvent")]
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.core.with_queue(|queue| queue.wait_event(event))
    }
}

impl Event {
    /// Whether the event is complete. It does not wait for the work.
    #[doc(alias = "aclrtQueryEventStatus")]
    pub fn query(&self) -> Result<bool> {
        let is_complete = self.poll(Release::Now)?;
        if is_complete {
            trace_hooks::queried(self);
        }
        Ok(is_complete)
    }

    /// Blocks until the event is complete, up to its stream's deadline.
    ///
    /// A failure or a timeout poisons the communicators that the work before it involves.
    ///
    /// # Errors
    /// As for [`Stream::synchronize`], for the work before the event. `InvalidInput` if the event
    /// was recorded into a graph.
    #[doc(alias = "aclrtSynchronizeEvent")]
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_timeout(self.timeout())
    }

    /// Like [`synchronize`](Self::synchronize), with a deadline of its own.
    #[doc(alias = "aclrtSynchronizeEventWithTimeout")]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait(timeout, Duration::ZERO)
    }

    /// Waits for what is left of `timeout` after `elapsed`.
    pub(crate) fn wait(&self, timeout: Duration, elapsed: Duration) -> Result<()> {
        let unfinished = self.ask(None, |core, epoch, raw| {
            core.wait_by_blocking(epoch, raw, timeout, elapsed)
        })?;
        match unfinished {
            Some(deadline) => return self.wait_by_polling(deadline),
            None => trace_hooks::waited(self),
        }
        Ok(())
    }

    /// Waits for both events, and gives the device's time from `start` to this one.
    ///
    /// Both must come from [`Stream::record_timed`].
    #[doc(alias = "aclrtEventElapsedTime")]
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let is_timed = |event: &Event| event.0.raw.kind == EventKind::Timed;
        if !(is_timed(self) && is_timed(start) && self.device() == start.device()) {
            let message = "both events must come from `Stream::record_timed`, on one device";
            return Err(Error::invalid(message).in_call("elapsed_since"));
        }
        start.synchronize()?;
        self.synchronize()?;
        let api = self.device().api();
        let mut elapsed = 0.0;
        // SAFETY: both events are alive, and `elapsed` is valid for a write.
        self.0.core.context.enter(|| unsafe {
            call!(
                api,
                aclrtEventElapsedTime(&mut elapsed, start.as_raw(), self.as_raw())
            )
        })?;
        Duration::try_from_secs_f64(f64::from(elapsed) / 1e3).map_err(|_| {
            Error::invalid("`start` is the later of the two events").in_call("elapsed_since")
        })
    }

    /// The device of its stream.
    pub fn device(&self) -> Device {
        self.0.core.device
    }

    /// The `aclrtEvent`, for a wait by another library. It is valid while `self` lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw.handle.raw()
    }

    /// Its epoch, unless that is known to have succeeded.
    fn pending(&self) -> Result<Option<u64>> {
        match self.0.epoch {
            None => Err(Error::invalid(
                "this event was recorded into a graph, so only that graph's streams can wait for \
                 it; record another after the replay",
            )),
            Some(_) if self.is_known_complete() => Ok(None),
            Some(epoch) => self.0.core.check_epoch(epoch).map(|()| Some(epoch)),
        }
    }

    /// Runs `f` in the event's context. If the event is known to be complete, gives `complete`.
    fn ask<R>(
        &self,
        complete: R,
        f: impl FnOnce(&Arc<Core>, u64, &RawEvent) -> Result<R>,
    ) -> Result<R> {
        let Inner { raw, core, .. } = &*self.0;
        match self
            .pending()
            .map_err(|error| core.device.tag_error(error))?
        {
            None => Ok(complete),
            Some(epoch) => core.context.enter(|| f(core, epoch, raw)),
        }
    }

    pub(crate) fn poll(&self, release: Release) -> Result<bool> {
        self.ask(true, |core, epoch, raw| core.poll(epoch, raw, release))
    }

    pub(crate) fn wait_by_polling(&self, deadline: Deadline) -> Result<()> {
        self.ask((), |core, epoch, raw| {
            core.wait_by_polling(epoch, raw, deadline)
        })?;
        trace_hooks::waited(self);
        Ok(())
    }

    /// Whether [`expire`](Self::expire) would not block.
    pub(crate) fn can_expire(&self) -> bool {
        self.ask(true, |core, epoch, _| Ok(core.can_expire(epoch)))
            .unwrap_or(true)
    }

    /// Ends a wait that has been polled for `timeout`.
    pub(crate) fn expire(&self, timeout: Duration, release: Release) -> Result<()> {
        self.ask((), |core, epoch, raw| {
            core.expire(epoch, raw, timeout, release)
        })?;
        trace_hooks::waited(self);
        Ok(())
    }

    /// Says that streams wait for it only within [`trace_hooks::muted`].
    pub(crate) fn hide_waits(&self) {
        self.0.raw.has_hidden_waits.store(true, Relaxed);
    }

    pub(crate) fn stream(&self) -> &Arc<Core> {
        &self.0.core
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.0.core.timeout()
    }

    pub(crate) fn is_on(&self, core: &Arc<Core>) -> bool {
        Arc::ptr_eq(&self.0.core, core)
    }

    /// Waits until `deadline`. Unlike other waits, it poisons nothing if the event stays
    /// incomplete.
    pub(crate) fn completes_by(&self, deadline: Deadline) -> bool {
        loop {
            match trace_hooks::internal(|| quietly(|| self.query())) {
                Ok(false) if deadline.pause(Duration::from_millis(1)) => {}
                outcome => return matches!(outcome, Ok(true)),
            }
        }
    }
}

/// What `hccl` needs of an event.
pub trait EventExt {
    /// Whether the work before it is known to have succeeded. It asks the vendor nothing.
    fn is_known_complete(&self) -> bool;

    /// Whether a clone of it exists.
    fn is_shared(&self) -> bool;
}

impl EventExt for Event {
    fn is_known_complete(&self) -> bool {
        let Inner { core, epoch, .. } = &*self.0;
        epoch.is_some_and(|epoch| core.has_confirmed(epoch))
    }

    fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("device", &self.device())
            .field("raw", &self.as_raw())
            .finish_non_exhaustive()
    }
}
