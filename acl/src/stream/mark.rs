//! A point in a stream's queue, and waiting for it.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use cann_sys::{ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT};
use parking_lot::MutexGuard;

use super::{Core, ledger::Watches};
use crate::{Error, Result, endpoint::Endpoint, group::Group};

/// How long a wait that its group can interrupt blocks in the vendor's call before it turns to
/// polling. Real CANN logs an error at every timeout, so the call is not repeated in short slices.
const FIRST_SLICE: Duration = Duration::from_secs(1);
const POLL_PAUSE: Duration = Duration::from_micros(200);
/// How long a blocking wait lingers for the stream's lock, to free memory.
const PATIENCE: Duration = Duration::from_millis(10);

/// The end of an epoch, and the communicators whose work lies before it.
#[derive(Clone, Default)]
pub(crate) struct Mark {
    pub(crate) epoch: u64,
    pub(super) watches: Watches,
}

/// The vendor's calls that tell whether a mark has been passed.
pub(crate) trait Signal {
    /// Whether `block` reports the failure of an earlier task. That of an event does not.
    const REPORTS_FAILURES: bool;

    fn block(&self, milliseconds: i32) -> Result<()>;
    fn is_set(&self) -> Result<bool>;
}

/// The vendor refuses a timeout of 0, and takes a negative one as none.
fn milliseconds(timeout: Duration) -> i32 {
    let whole = timeout.as_secs().saturating_mul(1000);
    let total = whole.saturating_add(timeout.subsec_nanos().div_ceil(1_000_000).into());
    total.try_into().unwrap_or(i32::MAX).max(1)
}

fn is_sync_timeout(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT | ACL_ERROR_RT_EVENT_SYNC_TIMEOUT)
    )
}

impl Mark {
    /// Blocks until the mark is passed, and retires the work before it. A `turn` is given up once
    /// a failure is on record, and before anything is dropped, since a destructor may wait too.
    #[inline]
    pub(crate) fn wait<S: Signal>(
        &self,
        core: &Core,
        signal: &S,
        timeout: Duration,
        turn: Option<MutexGuard<'_, ()>>,
    ) -> Result<()> {
        let blocked = match self.check_with_thread() {
            Ok(()) if timeout > FIRST_SLICE && Group::has_current() => {
                match signal.block(milliseconds(FIRST_SLICE)) {
                    Err(error) if is_sync_timeout(&error) => {
                        // It returns at once, or gives the vendor's account of the delay. The vendor
                        // counts whole milliseconds, so 1 can run out even on finished work.
                        match self.poll(signal, timeout - FIRST_SLICE)? {
                            true => signal.block(milliseconds(FIRST_SLICE)),
                            false => signal.block(1),
                        }
                    }
                    outcome => outcome,
                }
            }
            Ok(()) => signal.block(milliseconds(timeout)),
            Err(_) if signal.is_set()? => signal.block(milliseconds(FIRST_SLICE)),
            Err(poisoned) => return Err(poisoned),
        };
        match blocked {
            Ok(()) => {
                drop(turn);
                self.passed(core, S::REPORTS_FAILURES, PATIENCE)
            }
            Err(error) => Err(self.failed(core, error, timeout)),
        }
    }

    /// Returns whether the work ended, well or badly, before the timeout.
    fn poll(&self, signal: &impl Signal, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        while matches!(signal.is_set(), Ok(false)) {
            if start.elapsed() >= timeout {
                return Ok(false);
            }
            self.check_with_thread()?;
            thread::sleep(POLL_PAUSE);
        }
        Ok(true)
    }

    /// Like [`wait`](Self::wait), without blocking.
    pub(crate) fn query<S: Signal>(&self, core: &Core, signal: &S) -> Result<bool> {
        match signal.is_set() {
            Ok(true) => self.passed(core, false, Duration::ZERO).map(|()| true),
            Ok(false) => self.check(None).map(|()| false),
            Err(error) => Err(self.failed(core, error, Duration::ZERO)),
        }
    }

    /// Fails if the work before the mark is not worth waiting for.
    #[inline]
    pub(crate) fn check(&self, group: Option<&Group>) -> Result<()> {
        group.map_or(Ok(()), Group::check)?;
        self.endpoints().try_for_each(|endpoint| endpoint.check())
    }

    /// As [`check`](Self::check), with the calling thread's group.
    #[inline]
    fn check_with_thread(&self) -> Result<()> {
        Group::check_current().and_then(|()| self.check(None))
    }

    #[inline]
    fn passed(&self, core: &Core, reported: bool, patience: Duration) -> Result<()> {
        core.check()?;
        for watch in &self.watches {
            if (watch.upstream || !reported)
                && let Some(endpoint) = watch.endpoint.upgrade()
            {
                endpoint.async_error()?;
            }
        }
        core.reach(self.epoch, patience);
        Ok(())
    }

    /// A timeout leaves the stream as it is, since its work may yet finish. Either way the ranks no
    /// longer agree on what has happened, so the communicators are poisoned.
    #[cold]
    pub(crate) fn failed(&self, core: &Core, error: Error, timeout: Duration) -> Error {
        let mut error = core.device.blame(error);
        if let Some(endpoint) = self.endpoints().next() {
            error = error.on_rank(endpoint.rank());
        }
        let error = match is_sync_timeout(&error) {
            true => error.with_hint(format!("the deadline was {timeout:?}")),
            false => core.fail(error),
        };
        self.poison(&error);
        error
    }

    pub(super) fn poison(&self, cause: &Error) {
        self.endpoints().for_each(|endpoint| endpoint.poison(cause));
    }

    #[inline]
    pub(super) fn endpoints(&self) -> impl Iterator<Item = Arc<Endpoint>> {
        self.watches
            .iter()
            .filter_map(|watch| watch.endpoint.upgrade())
    }
}
