//! The locked end of a stream's queue: the one way by which work joins a stream.

use std::sync::atomic::Ordering::Relaxed;
use std::{ffi::c_void, sync::Arc, time::Duration};

use super::{AsKeepAlive, Core, Operand, core::report, in_flight::InFlight, operand, progress};
use crate::{
    CaptureId, Error, ErrorKind, Result,
    comm_health::{CommHealth, CommWork},
    event::RawEvent,
    internal::prelude::*,
    memory::{Allocation, Kind},
    recorder::Call,
    task_group::StreamGroups,
};

/// An open stream, locked, with its context current.
pub(crate) struct LockedQueue<'a> {
    core: &'a Arc<Core>,
    in_flight: &'a mut InFlight,
    capture: Option<CaptureId>,
}

impl Core {
    /// Runs `f` at the end of the queue. Fails if the stream has.
    #[inline]
    pub(crate) fn with_queue<R>(
        self: &Arc<Self>,
        f: impl FnOnce(&mut LockedQueue<'_>) -> Result<R>,
    ) -> Result<R> {
        self.context.enter(|| self.with_working_queue(f))
    }

    /// Like [`with_queue`](Self::with_queue), for a caller that has entered the context.
    #[inline]
    pub(super) fn with_working_queue<R>(
        self: &Arc<Self>,
        f: impl FnOnce(&mut LockedQueue<'_>) -> Result<R>,
    ) -> Result<R> {
        self.check()?;
        // The check is repeated under the lock: behind a failure, no work may join the queue.
        let checked = |queue: &mut LockedQueue<'_>| self.check().and_then(|()| f(queue));
        self.with_queue_here(self.timeout(), checked)
            .map_err(|error| self.explain_refusal(error))
    }

    /// Like [`with_working_queue`](Self::with_working_queue), also after a failure.
    #[inline]
    pub(crate) fn with_queue_here<R>(
        self: &Arc<Self>,
        timeout: Duration,
        f: impl FnOnce(&mut LockedQueue<'_>) -> Result<R>,
    ) -> Result<R> {
        self.locked(timeout, |in_flight| {
            let Some(in_flight) = in_flight else {
                return Err(Error::new(ErrorKind::Poisoned, "the stream was dropped"));
            };
            // SAFETY: the stream is open, and closing it needs the lock that is held here.
            let ask = || unsafe { self.device.capture_of(self.handle) };
            let found = if self.may_be_captured() { ask()? } else { None };
            // A capture is ended through its first stream, which need not be this one.
            let (capture, _no_ending) = match found {
                None => (None, None),
                Some(_) => {
                    let no_ending = self.device.0.captures.block_ending();
                    (ask()?, Some(no_ending))
                }
            };
            self.set_captured(capture.is_some());
            let mut queue = LockedQueue {
                core: self,
                in_flight,
                capture,
            };
            let outcome = f(&mut queue);
            if queue.in_flight.needs_checkpoint() && !queue.in_flight.groups.is_open() {
                queue.set_checkpoint();
            }
            outcome
        })
    }
}

impl LockedQueue<'_> {
    #[inline]
    pub(crate) fn core(&self) -> &Arc<Core> {
        self.core
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut c_void {
        self.core.handle.raw()
    }

    #[inline]
    pub(crate) fn capture(&self) -> Option<CaptureId> {
        self.capture
    }

    #[inline]
    pub(crate) fn is_captured(&self) -> bool {
        self.capture.is_some()
    }

    /// Refuses `what` during a capture, which the vendor's own refusal would spoil.
    #[inline]
    pub(crate) fn require_uncaptured(&self, what: &str) -> Result<()> {
        self.require_no_group(what)?;
        match self.capture {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!(
                "cannot {what} a stream that is being captured; do it before or after the capture"
            ))),
        }
    }

    /// Refuses `what` in a task group or its update, which the vendor's own refusal would spoil.
    #[inline]
    pub(crate) fn require_no_group(&self, what: &str) -> Result<()> {
        if !self.in_flight.groups.is_open() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "cannot {what} a stream that is in a task group or an update, which hold only kernels; \
             do it before or after"
        )))
    }

    pub(crate) fn groups(&mut self) -> &mut StreamGroups {
        &mut self.in_flight.groups
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.in_flight.epoch()
    }

    pub(super) fn in_flight(&self) -> &InFlight {
        self.in_flight
    }

    pub(super) fn in_flight_mut(&mut self) -> &mut InFlight {
        self.in_flight
    }

    /// Keeps `item` until the work queued here has run or, in a capture, as long as the graph.
    #[inline(always)]
    pub(crate) fn keep(&mut self, item: &(impl AsKeepAlive + ?Sized)) {
        match self.capture {
            None => self.in_flight.keep(item),
            Some(capture) => self.keep_in_capture(capture, item),
        }
    }

    #[cold]
    fn keep_in_capture(&self, capture: CaptureId, item: &(impl AsKeepAlive + ?Sized)) {
        self.core.device.0.captures.keep(capture, item);
    }

    /// Like [`keep`](Self::keep), for memory.
    #[inline(always)]
    pub(crate) fn keep_memory(&mut self, allocation: &Arc<Allocation>) {
        if let Kind::Pooled(piece) = &allocation.kind
            && piece.note_use(self)
        {
            return self.keep_timeline();
        }
        match self.capture {
            None => self.in_flight.keep_memory(allocation),
            Some(capture) => self.keep_in_capture(capture, allocation),
        }
    }

    /// Notes that the work queued here uses pooled memory. A capture keeps its whole pool anyway.
    #[inline]
    pub(crate) fn keep_timeline(&mut self) {
        if !self.is_captured() {
            self.in_flight.keep_timeline();
        }
    }

    /// Has the stream itself keep `operands` and `comm`, even during a capture.
    pub(crate) fn keep_in_stream(&mut self, operands: &[Operand<'_>], comm: &impl AsKeepAlive) {
        let capture = self.capture.take();
        operands.iter().for_each(|operand| operand.keep_in(self));
        self.keep(comm);
        self.capture = capture;
    }

    /// Notes that a failure of the work queued here poisons `user`.
    #[inline]
    pub(crate) fn add_user(&mut self, user: &Arc<CommHealth>) -> Result<()> {
        self.in_flight.count_entry();
        if self.core.is_foreign() {
            user.has_used_foreign_stream.store(true, Relaxed);
        }
        let work = CommWork {
            health: user.clone(),
            mark: user.recorder.next_mark(),
        };
        let added = self.core.progress.add_user(self.epoch(), work);
        added.map_err(report)
    }

    /// Records the calls that `comm` has just queued here. Those of a capture wait for its replays.
    #[inline(always)]
    pub(crate) fn record_calls(
        &self,
        comm: &Arc<CommHealth>,
        calls: impl IntoIterator<Item = Call>,
    ) {
        for call in calls {
            match self.capture {
                None => comm.record_call(&call, &self.core.clock, false),
                Some(capture) => self.core.device.0.captures.add_call(capture, comm, call),
            }
        }
    }

    /// Notes that the work from here on runs after `epoch` of `producer`. Fails if that has failed.
    pub(crate) fn follow(
        &mut self,
        producer: &Arc<Core>,
        epoch: u64,
        event: Option<Arc<RawEvent>>,
    ) -> Result<()> {
        if self.is_captured() || Arc::ptr_eq(producer, self.core) || producer.has_confirmed(epoch) {
            return producer.check_epoch(epoch);
        }
        self.in_flight.count_entry();
        progress::follow(&**self.core, self.epoch(), producer, epoch, event).map_err(report)
    }

    /// Ends the epoch of all work so far, and returns it.
    #[inline]
    pub(crate) fn close_epoch(&mut self) -> u64 {
        self.in_flight.close_epoch()
    }

    /// Lists an event that has just been recorded here, for the first time if `is_new`.
    pub(crate) fn list_event(&self, event: &Arc<RawEvent>, is_new: bool) {
        if is_new {
            self.core.recorded.add(event);
        } else {
            self.core.recorded.add_unless_listed(event);
        }
    }

    /// Checks and keeps `operands`, and lets `launch` queue work on them. They are kept first,
    /// since a launch that fails or panics may have queued some.
    #[inline]
    pub(crate) fn launch<R>(
        &mut self,
        operands: &[Operand<'_>],
        launch: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        operand::check(operands, self.core.device)?;
        let is_pinned = |operand: &Operand<'_>| matches!(operand.kind(), Some(Kind::Pinned(_)));
        if self.in_flight.groups.is_open() && !self.is_captured() && operands.iter().any(is_pinned)
        {
            // An update takes no event, so nothing could tell when the buffer is free again.
            self.require_no_group("use pinned memory on")?;
        }
        self.in_flight.groups.keep(operands);
        let mut pinned = false;
        for operand in operands {
            operand.keep_in(self);
            if let Some(Kind::Pinned(uses)) = operand.kind() {
                uses.begin_use(self);
                pinned = true;
            }
        }
        let outcome = launch(self);
        if pinned {
            for operand in operands {
                if let Some(Kind::Pinned(uses)) = operand.kind() {
                    uses.end_use(self)?;
                }
            }
        }
        outcome
    }
}
