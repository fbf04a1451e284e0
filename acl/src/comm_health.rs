//! Whether a communicator can still be used.

use std::{
    ops::Deref,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use hccl_records::Record;
use parking_lot::Mutex;

use crate::{
    Device, Error, Result,
    context::Context,
    internal::{CancelToken, FirstError, Watcher, prelude::*},
    recorder::{Call, Group, Recorder, StreamClock, dump},
};

/// The part of a communicator that streams poison. It does not keep the vendor's object alive.
pub(crate) struct CommHealth {
    pub(crate) device: Device,
    pub(crate) rank: usize,
    /// The context that the communicator is tied to, if it is.
    pub(crate) context: Option<Arc<Context>>,
    pub(crate) recorder: Recorder,
    /// When a wait for its work reached its deadline, and how far the work had finished by then.
    pub(crate) asked: Mutex<Option<(Instant, u64)>>,
    pub(crate) has_used_foreign_stream: AtomicBool,
    /// Whether the next call must wake the watcher.
    pub(crate) wakes_watcher: AtomicBool,
    is_one_sided: bool,
    cancel: Option<CancelToken>,
    cause: FirstError,
    /// A failure that has ended it without poisoning it.
    noted: FirstError,
    watcher: OnceLock<Box<dyn Watcher>>,
    /// The ranks whose processes are known to have died.
    dead: Mutex<Vec<usize>>,
    has_failed: AtomicBool,
    is_closed: AtomicBool,
}

/// A communicator's work in one epoch of a stream.
#[derive(Clone)]
pub(crate) struct CommWork {
    pub(crate) health: Arc<CommHealth>,
    /// See [`Recorder::next_mark`].
    pub(crate) mark: u64,
}

impl Deref for CommWork {
    type Target = CommHealth;

    #[inline]
    fn deref(&self) -> &CommHealth {
        &self.health
    }
}

impl CommHealth {
    pub(crate) fn new(
        device: Device,
        rank: usize,
        group: Group,
        context: Option<Arc<Context>>,
        is_one_sided: bool,
    ) -> Arc<Self> {
        let health = Arc::new(Self {
            device,
            rank,
            context,
            recorder: Recorder::new(group, rank),
            asked: Mutex::default(),
            has_used_foreign_stream: AtomicBool::new(false),
            wakes_watcher: AtomicBool::new(false),
            is_one_sided,
            cancel: CancelToken::current(),
            cause: FirstError::default(),
            noted: FirstError::default(),
            watcher: OnceLock::new(),
            dead: Mutex::default(),
            has_failed: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        });
        device.0.members.add(&health);
        health
    }

    /// The first cause counts.
    pub(crate) fn poison(&self, cause: &Error) {
        self.cause.set(cause);
        self.report_failure();
    }

    pub(crate) fn note_failure(&self, cause: &Error) {
        self.noted.set(cause);
        self.report_failure();
    }

    fn report_failure(&self) {
        if self.has_failed.swap(true, Relaxed) || self.is_closed() {
            return;
        }
        self.recorder.count_failure();
        dump::device(self.device);
        if let Some(watcher) = self.watcher() {
            watcher.on_failure();
        }
    }

    pub(crate) fn lose_peer(&self, rank: usize, cause: &Error) {
        self.dead.lock().push(rank);
        self.poison(cause);
    }

    /// Only the first watcher counts.
    pub(crate) fn set_watcher(&self, watcher: Box<dyn Watcher>) {
        let _ = self.watcher.set(watcher);
    }

    #[inline]
    pub(crate) fn watcher(&self) -> Option<&dyn Watcher> {
        self.watcher.get().map(Box::as_ref)
    }

    /// Records a call that has joined `stream`, which is locked.
    #[inline(always)]
    pub(crate) fn record_call(&self, call: &Call, stream: &StreamClock, is_replay: bool) {
        self.recorder.add(call, stream, is_replay);
        self.wake_watcher();
    }

    #[inline]
    pub(crate) fn wake_watcher(&self) {
        if self.wakes_watcher.load(Relaxed) {
            self.wakes_watcher.store(false, Relaxed);
            self.watcher().into_iter().for_each(Watcher::wake);
        }
    }

    /// Notes that it will make no more calls.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
        if let Some(watcher) = self.watcher() {
            watcher.on_close(self.record());
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    pub(crate) fn record(&self) -> Record {
        Record {
            is_closed: self.is_closed(),
            failure: self.cause().or(self.noted.get()).map(Error::to_string),
            dead: self.dead.lock().clone(),
            ..self.recorder.record(self.device.logical_id().0)
        }
    }

    /// Notes that work of its own will never run, so that its ranks no longer agree.
    pub(crate) fn lose_work(&self, cause: &Error) {
        if !self.is_one_sided {
            self.poison(cause);
        }
    }

    /// Its own failure, or its context's.
    #[inline]
    pub(crate) fn cause(&self) -> Option<&Error> {
        self.cause
            .get()
            .or_else(|| self.context.as_ref()?.failure())
    }

    #[inline]
    pub(crate) fn is_poisoned(&self) -> bool {
        self.cause().is_some() || self.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
    }

    /// Fails if it is poisoned, or the `spawn` that made it has failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match (self.cause(), &self.cancel) {
            (Some(cause), _) => Err(self.tag_error(cause.report("the communicator"))),
            (None, Some(token)) => token.check(),
            (None, None) => Ok(()),
        }
    }

    /// Like [`tag_error`](Self::tag_error), for an error that the program is not being given.
    pub(crate) fn tag_unseen(&self, error: Error) -> Error {
        error.on_rank(self.rank).on_device(self.device.logical_id())
    }

    #[cold]
    pub(crate) fn tag_error(&self, error: Error) -> Error {
        self.device.tag_error(error.on_rank(self.rank))
    }
}
