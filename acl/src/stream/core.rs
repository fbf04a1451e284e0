//! The part of a stream that its events and communicators share.

use std::{
    cell::RefCell,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use cann_sys::aclrtStreamStatus;
use parking_lot::{Mutex, MutexGuard, ReentrantMutex, RwLock};

use super::ledger::{Ledger, Retired};
use crate::{
    Device, Error, Result,
    device::Handle,
    group::{Group, LOOK_UP},
    threads::held_too_long,
};

pub(crate) struct Core {
    pub(crate) device: Device,
    /// Valid while the `Stream` lives, `ledger` is locked and holds one, or `open` is locked and true.
    pub(super) handle: Handle,
    pub(super) foreign: bool,
    /// `None` once the stream is closed. The lock is held while work is queued, so that the ledger
    /// and the stream agree on its order.
    ledger: ReentrantMutex<RefCell<Option<Ledger>>>,
    /// A lock of its own, since an abort must not wait for a call that is stuck.
    pub(super) open: RwLock<bool>,
    /// Held during a synchronize.
    waiting: Mutex<()>,
    /// The last epoch known to have finished well.
    reached: AtomicU64,
    failure: OnceLock<Error>,
    /// When the last abort returned.
    pub(super) aborted: Mutex<Option<Instant>>,
    timeout_nanos: AtomicU64,
}

impl Core {
    pub(super) fn new(device: Device, handle: Handle, foreign: bool) -> Arc<Self> {
        let core = Arc::new(Self {
            device,
            handle,
            foreign,
            ledger: ReentrantMutex::new(RefCell::new(Some(Ledger::new()))),
            open: RwLock::new(true),
            waiting: Mutex::new(()),
            reached: AtomicU64::new(0),
            failure: OnceLock::new(),
            aborted: Mutex::new(None),
            timeout_nanos: AtomicU64::new(0),
        });
        core.set_timeout(device.default_timeout());
        device.0.streams.add(&core);
        core
    }

    #[inline]
    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_nanos.load(Ordering::Relaxed))
    }

    pub(super) fn set_timeout(&self, timeout: Duration) {
        let nanos = timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        self.timeout_nanos.store(nanos, Ordering::Relaxed);
    }

    /// Marks the stream as failed for good, and returns the first cause.
    pub(crate) fn fail(&self, cause: Error) -> Error {
        self.failure.get_or_init(|| cause).clone()
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match self.failure.get() {
            None => Ok(()),
            Some(cause) => Err(cause.poisons("the stream")),
        }
    }

    #[inline]
    pub(crate) fn locked<R>(
        &self,
        timeout: Duration,
        f: impl FnOnce(&mut Option<Ledger>) -> Result<R>,
    ) -> Result<R> {
        let Some(guard) = self.ledger.try_lock_for(timeout) else {
            return Err(held_too_long("this stream", timeout));
        };
        match guard.try_borrow_mut() {
            Ok(mut ledger) => f(&mut ledger),
            Err(_) => Err(Error::invalid(
                "a stream was used within its own `enqueue`; use the raw handle that it passes",
            )),
        }
    }

    /// CANN reports a failed task to one synchronize only, so they take turns: a later one then finds
    /// the failure on record. Gives the turn unless `timeout` passes, and what is left of `timeout`.
    #[inline]
    pub(super) fn turn_to_wait(
        &self,
        timeout: Duration,
    ) -> Result<(Option<MutexGuard<'_, ()>>, Duration)> {
        if let Some(turn) = self.waiting.try_lock() {
            return Ok((Some(turn), timeout));
        }
        let start = Instant::now();
        loop {
            let turn = self.waiting.try_lock_for(LOOK_UP.min(timeout));
            let left = timeout.saturating_sub(start.elapsed());
            if turn.is_some() || left.is_zero() {
                return Ok((turn, left));
            }
            Group::check_current()?;
        }
    }

    #[inline]
    pub(crate) fn has_reached(&self, epoch: u64) -> bool {
        self.reached.load(Ordering::Acquire) >= epoch
    }

    /// Notes that `epoch` has finished well, and frees what it held. If the stream stays busy for
    /// longer than `patience`, the freeing is left to the next call.
    pub(crate) fn reach(&self, epoch: u64, patience: Duration) {
        let before = self.reached.fetch_max(epoch, Ordering::AcqRel);
        let mut retired = Retired::new();
        let _ = self.locked(patience, |ledger| {
            if let Some(ledger) = ledger {
                ledger.retire(before.max(epoch), &mut retired);
            }
            Ok(())
        });
        if retired.reached.is_empty() {
            return;
        }
        // The spare list goes back first, for the other streams to use.
        let reached = std::mem::take(&mut retired.reached);
        drop(retired);
        for (other, epoch) in &reached {
            // A stream that has failed or was aborted may set its events without doing the work.
            if other.failure.get().is_none() {
                other.reach(*epoch, patience);
            }
        }
    }

    /// Whether the queue is empty.
    ///
    /// # Safety
    /// The stream must be open, and its device selected.
    pub(super) unsafe fn is_idle(&self) -> Result<bool> {
        let mut status = aclrtStreamStatus::ACL_STREAM_STATUS_NOT_READY;
        // SAFETY: the caller vouches for the handle, and `status` is valid for a write.
        unsafe {
            call!(
                self.device.api(),
                aclrtStreamQuery(self.handle.raw(), &mut status)
            )
        }?;
        Ok(status == aclrtStreamStatus::ACL_STREAM_STATUS_COMPLETE)
    }
}
