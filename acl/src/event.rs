//! Events: points in a stream that the host or another stream can wait for.

use std::{
    ffi::c_void,
    fmt, ptr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use cann_sys::{ACL_EVENT_SYNC, ACL_EVENT_TIME_LINE, aclrtEventRecordedStatus};

use crate::{
    Device, Error, Result, Stream,
    device::{Handle, log_failure},
    stream::{Core, Mark, Signal, Slot},
};

/// A point in a stream. It is complete once all work before it has run.
///
/// It can be polled, waited for, or `.await`ed. Clones stand for the same point.
///
/// CANN's events do not report the failure of an earlier task, so a wait also asks the
/// communicators involved for theirs. Only [`Stream::synchronize`] reports every failure.
#[derive(Clone)]
pub struct Event(Arc<Inner>);

struct Inner {
    raw: Arc<Raw>,
    core: Arc<Core>,
    /// `None` if it was recorded into a graph.
    mark: Option<Mark>,
}

struct Raw {
    device: Device,
    handle: Handle,
    timed: bool,
}

impl Raw {
    /// Unlike a plain event, one of this kind can be recorded again while waits for it are queued.
    fn new(device: Device, timed: bool) -> Result<Arc<Self>> {
        let flags = ACL_EVENT_SYNC | if timed { ACL_EVENT_TIME_LINE } else { 0 };
        let mut raw = ptr::null_mut();
        // SAFETY: `raw` is valid for a write.
        unsafe { call!(device.api(), aclrtCreateEventExWithFlag(&mut raw, flags)) }?;
        Ok(Arc::new(Self {
            device,
            handle: Handle::new(raw),
            timed,
        }))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let (api, raw) = (self.device.api(), self.handle.raw());
        // SAFETY: the event is ours. The vendor defers this until queued records and waits have run.
        let destroyed =
            (self.device).with_context(|| unsafe { call!(api, aclrtDestroyEvent(raw)) });
        log_failure("destroying an event", destroyed);
    }
}

impl Signal for Raw {
    const REPORTS_FAILURES: bool = false;

    fn block(&self, milliseconds: i32) -> Result<()> {
        let (api, raw) = (self.device.api(), self.handle.raw());
        // SAFETY: the event lives as long as `self`.
        unsafe { call!(api, aclrtSynchronizeEventWithTimeout(raw, milliseconds)) }
    }

    fn is_set(&self) -> Result<bool> {
        let (api, raw) = (self.device.api(), self.handle.raw());
        let mut status = aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_NOT_READY;
        // SAFETY: the event lives as long as `self`, and `status` is valid for a write.
        unsafe { call!(api, aclrtQueryEventStatus(raw, &mut status)) }?;
        Ok(status == aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }
}

impl Slot<'_> {
    pub(crate) fn record(&mut self, timed: bool) -> Result<Event> {
        let raw = Raw::new(self.core().device, timed)?;
        let mark = self.record_raw(&raw)?;
        let core = self.core().clone();
        Ok(Event(Arc::new(Inner { raw, core, mark })))
    }

    pub(crate) fn record_into(&mut self, event: &mut Event) -> Result<()> {
        let device = self.core().device;
        match Arc::get_mut(&mut event.0) {
            // A clone goes on meaning the old point, and so does a graph.
            Some(inner) if inner.raw.device == device && inner.mark.is_some() => {
                inner.mark = self.record_raw(&inner.raw)?;
                if !Arc::ptr_eq(&inner.core, self.core()) {
                    inner.core = self.core().clone();
                }
            }
            _ => *event = self.record(event.0.raw.timed)?,
        }
        Ok(())
    }

    fn record_raw(&mut self, raw: &Arc<Raw>) -> Result<Option<Mark>> {
        // SAFETY: both handles are alive, and belong to the selected device.
        unsafe {
            call!(
                raw.device.api(),
                aclrtRecordEvent(raw.handle.raw(), self.raw())
            )
        }?;
        if self.is_captured() {
            self.keep(raw);
            return Ok(None);
        }
        Ok(Some(self.mark()))
    }

    pub(crate) fn wait_event(&mut self, event: &Event) -> Result<()> {
        let Inner { raw, core, mark } = &*event.0;
        if raw.device != self.core().device {
            return Err(Error::invalid(format!(
                "the event is of device {}; order two devices on the host, or by a collective",
                raw.device.logical_id()
            )));
        }
        if !event.is_known_complete() {
            core.check()?;
        }
        // SAFETY: both handles are alive, and belong to the selected device.
        unsafe {
            call!(
                raw.device.api(),
                aclrtStreamWaitEvent(self.raw(), raw.handle.raw())
            )
        }?;
        if let Some(mark) = mark {
            self.follow(core, mark);
        }
        Ok(())
    }
}

impl Stream {
    /// Records an event behind the work so far.
    #[doc(alias = "aclrtRecordEvent")]
    pub fn record(&self) -> Result<Event> {
        self.core.slot(|slot| slot.record(false))
    }

    /// Like [`record`](Self::record), with the time that [`Event::elapsed_since`] needs.
    pub fn record_timed(&self) -> Result<Event> {
        self.core.slot(|slot| slot.record(true))
    }

    /// Moves `event` behind the work so far. It allocates nothing unless `event` has clones, which
    /// keep their old meaning, as do waits that are already queued.
    pub fn record_into(&self, event: &mut Event) -> Result<()> {
        self.core.slot(|slot| slot.record_into(event))
    }

    /// Makes later work on this stream wait for `event`, of the same device. It does not block.
    #[doc(alias = "aclrtStreamWaitEvent")]
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.core.slot(|slot| slot.wait_event(event))
    }
}

impl Event {
    /// Whether the event is complete. It does not block.
    #[doc(alias = "aclrtQueryEventStatus")]
    pub fn query(&self) -> Result<bool> {
        match self.pending()? {
            None => Ok(true),
            Some(mark) => (self.device()).with_context(|| mark.query(&self.0.core, &*self.0.raw)),
        }
    }

    /// Blocks until the event is complete, up to its stream's deadline.
    ///
    /// A failure or a timeout poisons the communicators that the work before it involves.
    #[doc(alias = "aclrtSynchronizeEvent")]
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_timeout(self.timeout())
    }

    /// Like [`synchronize`](Self::synchronize), with a deadline of its own.
    #[doc(alias = "aclrtSynchronizeEventWithTimeout")]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        let Some(mark) = self.pending()? else {
            return Ok(());
        };
        (self.device()).with_context(|| mark.wait(&self.0.core, &*self.0.raw, timeout, None))
    }

    /// Waits for both events, and gives the device's time from `start` to this one.
    ///
    /// Both must come from [`Stream::record_timed`].
    #[doc(alias = "aclrtEventElapsedTime")]
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        if !(self.0.raw.timed && start.0.raw.timed && self.device() == start.device()) {
            let message = "both events must come from `Stream::record_timed`, on one device";
            return Err(Error::invalid(message).in_call("elapsed_since"));
        }
        start.synchronize()?;
        self.synchronize()?;
        let (api, mut elapsed) = (self.device().api(), 0.0);
        // SAFETY: both events are alive, and `elapsed` is valid for a write.
        self.device().with_context(|| unsafe {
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
        self.0.raw.device
    }

    /// The `aclrtEvent`, for a wait by another library. It is valid while `self` lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw.handle.raw()
    }

    /// The mark, unless it is known to have been passed.
    fn pending(&self) -> Result<Option<&Mark>> {
        match &self.0.mark {
            None => Err(Error::invalid(
                "this event was recorded into a graph, so the host cannot wait for it; record \
                 another after the replay",
            )),
            Some(_) if self.is_known_complete() => Ok(None),
            Some(mark) => self.0.core.check().map(|()| Some(mark)),
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.0.core.timeout()
    }

    pub(crate) fn is_on(&self, core: &Arc<Core>) -> bool {
        Arc::ptr_eq(&self.0.core, core)
    }

    pub(crate) fn is_known_complete(&self) -> bool {
        (self.0.mark.as_ref()).is_some_and(|mark| self.0.core.has_reached(mark.epoch))
    }

    /// Waits for a while, and takes no offence if the event stays incomplete.
    pub(crate) fn completes_within(&self, patience: Duration) -> bool {
        let start = Instant::now();
        loop {
            match self.query() {
                Ok(false) if start.elapsed() < patience => thread::sleep(Duration::from_millis(1)),
                outcome => return matches!(outcome, Ok(true)),
            }
        }
    }

    /// Ends a wait that has been polled for `timeout`, with the vendor's account of the delay.
    pub(crate) fn expire(&self, timeout: Duration) -> Result<()> {
        let Some(mark) = self.pending()? else {
            return Ok(());
        };
        match self.device().with_context(|| self.0.raw.block(1)) {
            Ok(()) => self.synchronize(),
            Err(error) => Err(mark.failed(&self.0.core, error, timeout)),
        }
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
