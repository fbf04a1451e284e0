//! What a failed task or an abort does to its stream.
//!
//! In both cases the queue goes on emptying, and its tasks are discarded. This file keeps what
//! distinguishes that from success: which tasks were discarded, and whether the host knows yet.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{Stream, Task};
use crate::{
    error::{Fail, Result},
    health::FirstFailure,
    platform::Chip,
    settings::{as_hardware, settings},
};

/// How long an abort or a forced destroy waits for the task that is running.
pub(super) const ABORT_TIMEOUT: Duration = Duration::from_secs(1);
/// The runtime gives other threads this long to finish enqueueing before it aborts.
const SHORTEST_ABORT: Duration = Duration::from_millis(10);
/// A position that no task has.
const NEVER: u64 = u64::MAX;

pub(super) struct Failures {
    /// The first failure that the host knows of. In continue mode, one synchronize takes it.
    known: FirstFailure,
    /// Whether stop mode was set on this very stream. Only the 310P cares.
    asked_to_stop: AtomicBool,
    /// The position of the task that stopped the stream.
    stopped_at: AtomicU64,
    /// The position of a failed task whose report the host has not read.
    unreported: AtomicU64,
    /// Tasks up to this position are discarded.
    cancel_through: AtomicU64,
    /// Tasks up to this position read as finished, even behind a kernel that cannot be interrupted.
    aborted_through: AtomicU64,
    /// The positions that aborts have discarded, in order.
    aborted: Mutex<Vec<RangeInclusive<u64>>>,
    /// How many aborts have begun, and the code that the last gives to waits.
    aborts: AtomicU64,
    abort_code: AtomicI32,
}

impl Failures {
    pub(super) fn new() -> Self {
        Self {
            known: FirstFailure::new(),
            asked_to_stop: AtomicBool::new(false),
            stopped_at: AtomicU64::new(NEVER),
            unreported: AtomicU64::new(NEVER),
            cancel_through: AtomicU64::new(0),
            aborted_through: AtomicU64::new(0),
            aborted: Mutex::default(),
            aborts: AtomicU64::new(0),
            abort_code: AtomicI32::new(ACL_ERROR_RT_STREAM_ABORT),
        }
    }
}

impl Stream {
    pub(crate) fn set_stop_mode(&self) {
        self.failures.asked_to_stop.store(true, SeqCst);
        self.health.stops.store(true, SeqCst);
    }

    pub(crate) fn was_asked_to_stop(&self) -> bool {
        self.failures.asked_to_stop.load(SeqCst)
    }

    fn stops_on_failure(&self) -> bool {
        match settings().chip {
            Chip::P310 => self.was_asked_to_stop(),
            _ => self.health.stops.load(SeqCst),
        }
    }

    /// Records that the task at `position` has failed.
    #[cold]
    pub(super) fn fail(self: &Arc<Self>, cause: Fail, task: &Task, position: u64) {
        // An abort would have killed the task before it could fail.
        if self.is_cancelled(position) {
            return;
        }
        let failures = &self.failures;
        if !as_hardware() {
            failures.known.set(cause.clone());
        }
        let never_ends = matches!(task, Task::Comm(op) if op.comm.options.stops_stream);
        if never_ends || self.stops_on_failure() {
            failures.stopped_at.store(position, SeqCst);
        }
        if as_hardware() {
            let cause = Fail::new(cause.code(), format!("a task of {self} failed"));
            self.health.device.report(self.clone(), position, cause);
        }
    }

    /// Until the host has read its report, nothing from `position` on looks finished.
    pub(crate) fn await_report(&self, position: u64) {
        self.failures.unreported.fetch_min(position, SeqCst);
    }

    /// The host has read the report of a failed task.
    pub(crate) fn receive_report(&self, cause: Fail) {
        if self.health.stops.load(SeqCst) {
            self.health.failure.set(cause.clone());
        }
        self.failures.known.set(cause);
        self.failures.unreported.store(NEVER, SeqCst);
    }

    /// Fails if the host knows that the stream takes no more work.
    #[inline]
    pub(super) fn check(&self) -> Result {
        self.health.check()?;
        self.check_reached(NEVER)
    }

    /// Fails if the host knows that the stream stopped before `position`.
    #[inline]
    pub(super) fn check_reached(&self, position: u64) -> Result {
        if self.stopped_before(position) {
            return self.failures.known.check();
        }
        Ok(())
    }

    /// What a synchronize returns once it has waited.
    #[inline]
    pub(super) fn take_failure(&self) -> Result {
        self.check()?;
        self.failures.known.take()
    }

    #[inline]
    pub(super) fn stopped_before(&self, position: u64) -> bool {
        self.failures.stopped_at.load(SeqCst) < position
    }

    #[inline]
    pub(super) fn is_cancelled(&self, position: u64) -> bool {
        self.stopped_before(position) || position <= self.failures.cancel_through.load(SeqCst)
    }

    /// Whether the task at `position` never runs.
    pub(super) fn is_discarded(&self, position: u64) -> bool {
        if !self.is_cancelled(position) {
            return false;
        }
        let aborted = self.failures.aborted.lock();
        self.stopped_before(position) || aborted.iter().any(|range| range.contains(&position))
    }

    /// Whether the host takes the task at `position` for finished. A discarded one counts.
    #[inline]
    pub(super) fn looks_finished(&self, position: u64) -> bool {
        let failures = &self.failures;
        (self.queue.completed() >= position && position < failures.unreported.load(SeqCst))
            || position <= failures.aborted_through.load(SeqCst)
    }

    /// Why tasks are being discarded.
    #[cold]
    pub(super) fn cancellation(&self) -> Fail {
        self.check().err().unwrap_or_else(|| self.aborted())
    }

    #[inline]
    pub(super) fn abort_count(&self) -> u64 {
        self.failures.aborts.load(SeqCst)
    }

    /// What a wait gets if the stream is aborted meanwhile.
    pub(super) fn aborted(&self) -> Fail {
        let code = self.failures.abort_code.load(SeqCst);
        Fail::new(code, format!("{self} was aborted"))
    }

    /// Discards the queued work. Waits that are under way get `code`; afterwards the stream looks
    /// as if the work had run. It does not undo a failure in stop mode.
    pub(crate) fn abort(self: &Arc<Self>, code: i32) {
        let failures = &self.failures;
        failures.abort_code.store(code, SeqCst);
        failures.aborts.fetch_add(1, SeqCst);
        let issued = self.queue.issued();
        let next = self.queue.completed() + 1;
        if next <= issued {
            failures.aborted.lock().push(next..=issued);
            failures.cancel_through.fetch_max(issued, SeqCst);
            self.queue.request_run();
            if !self.runs_user_code() {
                self.run_until(issued, Some(ABORT_TIMEOUT));
            }
        }
        if as_hardware() {
            thread::sleep(SHORTEST_ABORT);
        }
        self.health.device.read_reports();
        failures.aborted_through.fetch_max(issued, SeqCst);
        let _ = self.take_failure();
    }

    /// Empties the stream and clears its failure, as a device abort does.
    pub(crate) fn restart(self: &Arc<Self>) {
        self.abort(ACL_ERROR_RT_DEVICE_TASK_ABORT);
        let failures = &self.failures;
        let issued = self.queue.issued();
        if self.stopped_before(NEVER) {
            let first = failures.stopped_at.load(SeqCst) + 1;
            failures.aborted.lock().push(first..=issued);
            failures.cancel_through.fetch_max(issued, SeqCst);
            failures.stopped_at.store(NEVER, SeqCst);
        }
        let _ = failures.known.take();
    }
}
