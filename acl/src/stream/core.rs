//! The part of a stream that its events and communicators share.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use cann_sys::aclrtStreamStatus;
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::{
    Waitable, abandoned_call::AbandonedCall, failure::Recorded, in_flight::InFlight,
    progress::Progress, release::Releases, wait::Stall,
};
use crate::{
    Device, DeviceBuffer, Error, Result,
    context::Context,
    default_timeout::to_nanos,
    error::GIVEN_TIMEOUT,
    hccl_threads::held_too_long,
    internal::{RawHandle, ThreadState, prelude::*},
    pool::{Timeline, TimelineGuard},
    recorder::StreamClock,
    unseen::FailureLog,
};

const UNSET: u64 = u64::MAX;

/// Who made a stream, and what for.
pub(super) enum Origin {
    Ours,
    Foreign,
    /// It passes events on to another context, by writing its epochs to this word.
    Relay(DeviceBuffer<u64>),
}

pub(crate) struct Core {
    pub(crate) device: Device,
    pub(crate) context: Arc<Context>,
    /// Valid while the `Stream` lives, or `queue` is locked and not `None`.
    pub(super) handle: RawHandle,
    pub(super) origin: Origin,
    /// `None` once the stream is closed. The lock is held while work is queued, so that our record
    /// and the vendor's stream agree on its order.
    queue: ReentrantMutex<RefCell<Option<InFlight>>>,
    pub(super) progress: Progress<Self>,
    pub(crate) clock: StreamClock,
    pub(crate) timeline: Arc<Timeline>,
    /// Whether it was being captured at the last call, or has joined a capture since.
    was_captured: AtomicBool,
    /// Whether other code has had the handle, with which it could begin a capture.
    is_exposed: AtomicBool,
    /// Whether a thread has it locked for the update of a task group.
    pub(crate) is_updating: AtomicBool,
    pub(super) recorded: Recorded,
    pub(super) releases: Releases,
    pub(super) stall: Mutex<Option<Stall>>,
    /// When the last abort returned.
    pub(super) aborted: Mutex<Option<Instant>>,
    /// That of the rank that made it.
    pub(super) failure_log: Option<FailureLog>,
    pub(super) abandoned_call: AbandonedCall,
    /// [`UNSET`] stands for the default.
    timeout_nanos: AtomicU64,
    /// The setting that `timeout_nanos` comes from. `None` is the default.
    timeout_setting: Mutex<Option<&'static str>>,
}

impl Core {
    pub(super) fn new(context: Arc<Context>, handle: RawHandle, origin: Origin) -> Arc<Self> {
        let device = context.device();
        let core = Arc::new_cyclic(|core| {
            let guard = TimelineGuard::new(core.clone(), None);
            Self {
                device,
                context,
                handle,
                is_exposed: AtomicBool::new(matches!(origin, Origin::Foreign)),
                origin,
                timeline: guard.timeline().clone(),
                was_captured: AtomicBool::new(false),
                is_updating: AtomicBool::new(false),
                queue: ReentrantMutex::new(RefCell::new(Some(InFlight::new(guard)))),
                progress: Progress::new(),
                clock: StreamClock::new(),
                recorded: Recorded::default(),
                releases: Releases::default(),
                stall: Mutex::new(None),
                aborted: Mutex::new(None),
                failure_log: ThreadState::failure_log(),
                abandoned_call: AbandonedCall::default(),
                timeout_nanos: AtomicU64::new(UNSET),
                timeout_setting: Mutex::new(None),
            }
        });
        device.0.streams.add(&core);
        core
    }

    pub(super) fn is_foreign(&self) -> bool {
        matches!(self.origin, Origin::Foreign)
    }

    #[inline]
    pub(crate) fn set_captured(&self, is_captured: bool) {
        self.was_captured.store(is_captured, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn expose(&self) {
        self.is_exposed.store(true, Ordering::Relaxed);
    }

    /// Whether only the vendor knows. A capture begins with the handle, or spreads by our own wait.
    #[inline]
    pub(super) fn may_be_captured(&self) -> bool {
        self.was_captured.load(Ordering::Relaxed) || self.is_exposed.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn timeout(&self) -> Duration {
        self.own_timeout()
            .unwrap_or_else(|| self.device.default_timeout())
    }

    /// That from `Stream::set_timeout`.
    #[inline]
    pub(crate) fn own_timeout(&self) -> Option<Duration> {
        let nanos = self.timeout_nanos.load(Ordering::Relaxed);
        (nanos != UNSET).then(|| Duration::from_nanos(nanos))
    }

    pub(super) fn set_timeout(&self, timeout: Duration, setting: Option<&'static str>) {
        *self.timeout_setting.lock() = setting;
        self.timeout_nanos
            .store(to_nanos(timeout), Ordering::Relaxed);
    }

    /// The setting from which a wait for this stream has `timeout`. `None` is the default.
    pub(crate) fn timeout_setting(&self, timeout: Duration) -> Option<&'static str> {
        if to_nanos(timeout) == to_nanos(self.timeout()) {
            *self.timeout_setting.lock()
        } else {
            Some(GIVEN_TIMEOUT)
        }
    }

    /// Fails if any of its work has, after which it takes no more.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.progress.check_all().map_err(report)
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.progress.check_all().is_err()
    }

    /// Fails if the work up to `epoch` has.
    #[inline]
    pub(crate) fn check_epoch(&self, epoch: u64) -> Result<()> {
        self.progress.check(epoch).map_err(report)
    }

    #[inline]
    pub(crate) fn has_confirmed(&self, epoch: u64) -> bool {
        self.progress.confirmed() >= epoch
    }

    /// Keeps other threads from queueing work. This thread still can.
    #[inline]
    pub(crate) fn lock(
        &self,
        timeout: Duration,
    ) -> Result<ReentrantMutexGuard<'_, RefCell<Option<InFlight>>>> {
        self.queue.try_lock_for(timeout).ok_or_else(|| {
            let error = held_too_long("this stream", timeout);
            error.with_timeout_setting(self.timeout_setting(timeout))
        })
    }

    #[inline(always)]
    pub(crate) fn locked<R>(
        &self,
        timeout: Duration,
        f: impl FnOnce(&mut Option<InFlight>) -> Result<R>,
    ) -> Result<R> {
        let guard = self.lock(timeout)?;
        match guard.try_borrow_mut() {
            Ok(mut in_flight) => f(&mut in_flight),
            Err(_) => Err(Error::invalid(
                "a stream was used within its own `enqueue`; use the raw handle that it passes",
            )),
        }
    }

    /// Whether the stream is known to have been dropped. It does not wait for the lock.
    pub(crate) fn is_closed(&self) -> bool {
        let queue = self.queue.try_lock();
        queue.is_some_and(|queue| queue.try_borrow().is_ok_and(|it| it.is_none()))
    }

    /// The stream, as something to wait for.
    ///
    /// # Safety
    /// The stream must stay open while the result is used.
    #[inline]
    pub(super) unsafe fn as_waitable(&self) -> OpenStream<'_> {
        OpenStream(self)
    }
}

#[cold]
pub(super) fn report(cause: Error) -> Error {
    cause.report("the stream")
}

/// A stream whose handle is valid.
pub(super) struct OpenStream<'a>(&'a Core);

impl Waitable for OpenStream<'_> {
    const CHECKS_AFTER_WAITING: bool = true;

    #[inline]
    fn synchronize(&self, milliseconds: i32) -> Result<()> {
        let api = self.0.device.api();
        let raw = self.0.handle.raw();
        // SAFETY: `as_waitable`'s caller keeps the stream open.
        unsafe { call!(api, aclrtSynchronizeStreamWithTimeout(raw, milliseconds)) }
    }

    fn query(&self) -> Result<bool> {
        let api = self.0.device.api();
        let raw = self.0.handle.raw();
        let mut status = aclrtStreamStatus::ACL_STREAM_STATUS_NOT_READY;
        // SAFETY: `as_waitable`'s caller keeps the stream open, and `status` is valid for a write.
        unsafe { call!(api, aclrtStreamQuery(raw, &mut status)) }?;
        Ok(status == aclrtStreamStatus::ACL_STREAM_STATUS_COMPLETE)
    }
}
