//! Letting go of what only finished work still holds.
//!
//! A blocking wait drops it on its own thread. A future leaves that to a thread of its device,
//! since a destructor may be slow. A stream that nobody waits for gets an event now and then.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, Sender},
    },
    time::Duration,
};

use once_cell::sync::OnceCell;
use parking_lot::ReentrantMutex;
use smallvec::SmallVec;

use super::{Core, LockedQueue, core::report, last_uses::Retired, progress};
use crate::{
    Result,
    event::EventKind,
    internal::{log_failure, spawn_named, trace_hooks},
    unseen::quietly,
};

/// How long a release waits for the stream's lock. After that, it is left to the next.
const LOCK_TIMEOUT: Duration = Duration::from_millis(10);

/// Who drops what confirmed work has held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Release {
    /// The calling thread.
    Now,
    /// The device's release thread.
    Background,
    /// Whoever waits for the stream next, or closes it.
    Later,
}

/// A stream's releases on the device's thread.
#[derive(Default)]
pub(super) struct Releases {
    is_queued: AtomicBool,
    has_been_queued: AtomicBool,
    /// Held while one is under way. A destructor may wait for the same stream.
    running: ReentrantMutex<()>,
    /// Whether an event that was recorded only to release something is being watched.
    has_checkpoint: AtomicBool,
}

/// The way to a device's release thread, which starts on first use.
#[derive(Default)]
pub(crate) struct Releaser(OnceCell<Sender<Arc<Core>>>);

impl Core {
    /// Takes the vendor's word that the work up to `epoch` is complete, unless it is known to have
    /// failed, and releases what it held.
    #[inline]
    pub(super) fn confirm(self: &Arc<Self>, epoch: u64, release: Release) -> Result<()> {
        // Most waits have none, and an empty `SmallVec` is slower to make and drop.
        let mut producers = None::<SmallVec<[Arc<Self>; 4]>>;
        let mut note = |stream: &Arc<Self>| {
            let is_it = |other: &Arc<Self>| Arc::ptr_eq(other, stream);
            if !is_it(self) && !producers.iter().flatten().any(is_it) {
                producers.get_or_insert_default().push(stream.clone());
            }
        };
        progress::confirm(self, epoch, &mut note).map_err(report)?;
        self.release_by(release);
        if let Some(producers) = producers {
            producers.iter().for_each(|it| it.release_by(release));
        }
        Ok(())
    }

    #[inline(always)]
    fn release_by(self: &Arc<Self>, release: Release) {
        match release {
            Release::Now => self.release(),
            Release::Background => log_failure("releasing memory", self.queue_release()),
            Release::Later => {}
        }
    }

    #[inline]
    fn release(&self) {
        let mut retired = Retired::default();
        let _ = self.locked(LOCK_TIMEOUT, |in_flight| {
            if let Some(in_flight) = in_flight {
                in_flight.retire(self.progress.confirmed(), &mut retired);
            }
            Ok(())
        });
    }

    /// Waits for a release that another thread has begun, so that a synchronize or a drop leaves
    /// nothing of its finished work behind. Returns whether there may have been one.
    #[inline]
    pub(super) fn finish_releases(&self, timeout: Duration) -> bool {
        let has_been_queued = self.releases.has_been_queued.load(SeqCst);
        if has_been_queued {
            drop(self.releases.running.try_lock_for(timeout));
        }
        has_been_queued
    }

    fn queue_release(self: &Arc<Self>) -> Result<()> {
        let sender = self.device.0.releaser.0.get_or_try_init(|| {
            let (sender, streams) = mpsc::channel::<Arc<Self>>();
            let serve = move || quietly(|| streams.iter().for_each(Self::release_in_background));
            let name = format!("hccl-release-{}", self.device.logical_id());
            spawn_named(name, || trace_hooks::internal(serve))?;
            Ok::<_, crate::Error>(sender)
        })?;
        self.releases.has_been_queued.store(true, SeqCst);
        if !self.releases.is_queued.swap(true, SeqCst) {
            // The thread never ends, so the channel stays open.
            let _ = sender.send(self.clone());
        }
        Ok(())
    }

    fn release_in_background(self: Arc<Self>) {
        self.releases.is_queued.store(false, SeqCst);
        let running = self.releases.running.lock();
        self.release();
        drop(running);
        // This sets the next checkpoint, if enough was queued behind the last.
        let visit = || self.with_queue_here(LOCK_TIMEOUT, |_| Ok(()));
        let _ = self.context.enter(visit);
    }

    /// The event from [`LockedQueue::set_checkpoint`] has completed or failed.
    pub(crate) fn end_checkpoint(self: &Arc<Self>) {
        self.releases.has_checkpoint.store(false, SeqCst);
        log_failure("releasing memory", self.queue_release());
    }
}

impl LockedQueue<'_> {
    /// Records an event for the device's poller to watch, unless the last is still pending.
    #[cold]
    pub(super) fn set_checkpoint(&mut self) {
        let core = self.core().clone();
        if self.is_captured()
            || core.has_failed()
            || core.releases.has_checkpoint.swap(true, SeqCst)
        {
            return;
        }
        self.in_flight_mut().forget_backlog();
        let watch = || crate::poller::watch_checkpoint(self.record(EventKind::HostOnly)?);
        if let Err(error) = quietly(watch) {
            // A failed stream is reported by its next call.
            tracing::debug!(target: "hccl::acl", "setting a checkpoint: {error}");
            core.releases.has_checkpoint.store(false, SeqCst);
        }
    }
}
