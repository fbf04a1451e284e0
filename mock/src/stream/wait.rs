//! The host's waits and queries, with the order in which the runtime looks at things.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use cann_sys::ACL_ERROR_RT_STREAM_SYNC_TIMEOUT;

use super::{STREAMS, Stream};
use crate::{
    error::{Fail, Result},
    settings::as_hardware,
};

/// How often a wait looks for an abort that is stuck behind a kernel.
const ABORT_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How often a wait reads the device's reports, in hardware mode.
const REPORT_POLL_INTERVAL: Duration = Duration::from_millis(2);

impl Stream {
    /// Waits for all that is queued, and reports the first task that failed.
    #[inline]
    pub(crate) fn synchronize(self: &Arc<Self>, timeout: Option<Duration>) -> Result {
        self.refuse_if_capturing("synchronized")?;
        self.wait(self.issued(), timeout, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT)?;
        if self.health.gives_up_waits() {
            self.wait_for_context()?;
        }
        self.take_failure()
    }

    /// After a fault, a 310P looks for its error on every stream of the context, with no timeout.
    #[cold]
    fn wait_for_context(&self) -> Result {
        for (_, stream) in STREAMS.filter(|stream| stream.context == self.context) {
            stream.wait(stream.issued(), None, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT)?;
        }
        Ok(())
    }

    /// Waits until the task at `target` looks finished, or fails with `timeout_code`. A failure
    /// that the host learns of during the wait is left for the caller to find.
    #[inline]
    pub(super) fn wait(
        self: &Arc<Self>,
        target: u64,
        timeout: Option<Duration>,
        timeout_code: i32,
    ) -> Result {
        self.health.device.read_logged_reports();
        self.health.check()?;
        let aborts = self.abort_count();
        let interval = if as_hardware() {
            REPORT_POLL_INTERVAL
        } else {
            ABORT_POLL_INTERVAL
        };
        let mut left = timeout.unwrap_or(Duration::MAX);
        // The clock is read only after a first slice, so that a quick wait never reads it.
        let mut slice_start = None;
        while !self.looks_finished(target) {
            self.health.check()?;
            if left.is_zero() {
                return Err(self.timed_out(timeout_code, timeout));
            }
            let slice = left.min(interval);
            let is_empty = self.run_until(target, Some(slice));
            self.health.device.read_reports();
            if self.abort_count() != aborts {
                return Err(self.aborted());
            }
            if self.looks_finished(target) || (self.health.gives_up_waits() && !self.is_default) {
                break;
            }
            if is_empty {
                thread::sleep(slice);
            }
            let now = Instant::now();
            let spent = slice_start.replace(now).map_or(slice, |start| now - start);
            left = left.saturating_sub(spent);
        }
        Ok(())
    }

    /// Whether all that is queued looks finished.
    pub(crate) fn is_idle(self: &Arc<Self>) -> Result<bool> {
        self.refuse_if_capturing("queried")?;
        self.query(self.issued(), u64::MAX)
    }

    /// Whether the task at `target` looks finished. It fails if the stream stopped before `needed`.
    ///
    /// The runtime looks at the context first and at the task second. So on hardware a report that
    /// is read in between gives "finished" with no error, and only the next query fails.
    pub(super) fn query(self: &Arc<Self>, target: u64, needed: u64) -> Result<bool> {
        self.health.check()?;
        self.run_small_tasks(target);
        self.health.device.read_logged_reports();
        let is_finished = self.looks_finished(target);
        self.explain_stop(needed).map(|()| is_finished)
    }

    /// Reports at once what hardware reports only to the next call.
    #[inline]
    pub(super) fn explain_stop(&self, position: u64) -> Result {
        if as_hardware() {
            return Ok(());
        }
        self.check_reached(position)
    }

    #[cold]
    fn timed_out(&self, code: i32, timeout: Option<Duration>) -> Fail {
        let busy = format!(
            "{self} is still busy after {:?}",
            timeout.unwrap_or_default()
        );
        if as_hardware() {
            return Fail::new(code, busy);
        }
        Fail::new(code, format!("{busy}: {}", self.explain()))
    }

    /// What the stream is doing, as a clause.
    pub(super) fn explain(&self) -> String {
        let slow = self.slow.lock().as_ref().map(|slow| slow.task.clone());
        let task = self.queue.next().or(slow);
        task.map_or_else(|| "it is running a task".into(), |task| task.explain())
    }
}
