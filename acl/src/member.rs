//! What the code that compares ranks sees of a communicator, and what it gives back.

use std::sync::atomic::Ordering::Relaxed;
use std::{
    sync::{Arc, Weak},
    task::Poll,
    thread,
    time::{Duration, Instant},
};

use hccl_records::Record;
use parking_lot::Mutex;

use crate::{Device, Error, comm_health::CommHealth, internal::prelude::*};

/// A watcher has its own, shorter deadline. This one holds if its thread does not run.
const EXPLANATION_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Compares a communicator's record with those of its peers.
pub trait Watcher: Send + Sync {
    /// Says why the communicator's work had not finished at `since`. It does not block: the first
    /// call asks the peers.
    fn poll_explanation(&self, since: Instant) -> Poll<Option<String>>;

    /// Called at the first call after [`Member::wake_on_call`]. It must not block or allocate.
    fn wake(&self);

    /// Called once, when the communicator has failed.
    fn on_failure(&self);

    /// Called once, with its last record, when the communicator can make no more calls.
    fn on_close(&self, record: Record);
}

/// One rank's end of a group. It keeps nothing alive.
#[derive(Clone, Debug)]
pub struct Member(pub(crate) Weak<CommHealth>);

/// The communicators of a device.
#[derive(Default)]
pub(crate) struct Members(Mutex<Vec<Member>>);

impl Members {
    pub(crate) fn add(&self, health: &Arc<CommHealth>) {
        let mut members = self.0.lock();
        members.retain(|member| member.0.strong_count() > 0);
        members.push(Member(Arc::downgrade(health)));
    }
}

impl Member {
    /// Those of `device`, some of which may have been closed.
    pub fn all_on(device: Device) -> Vec<Self> {
        device.0.members.0.lock().clone()
    }

    fn open(&self) -> Option<Arc<CommHealth>> {
        self.0.upgrade().filter(|health| !health.is_closed())
    }

    /// Its record, unless it has been closed.
    pub fn record(&self) -> Option<Record> {
        Some(self.open()?.record())
    }

    /// A number that rises with each call, unless it has been closed.
    pub fn version(&self) -> Option<u64> {
        Some(self.open()?.recorder.version())
    }

    /// Whether it has had work on another library's stream.
    pub fn has_used_foreign_stream(&self) -> bool {
        self.open()
            .is_some_and(|health| health.has_used_foreign_stream.load(Relaxed))
    }

    /// Has the next call wake the watcher, which can then sleep while there are none.
    ///
    /// Calls pay for no fence, so one that runs just now may miss this. Look at the
    /// [version](Self::version) once more a moment later, before sleeping.
    pub fn wake_on_call(&self) {
        if let Some(health) = self.open() {
            health.wakes_watcher.store(true, Relaxed);
        }
    }

    /// Poisons it, since the process of its peer `rank` has died.
    pub fn lose_peer(&self, rank: usize, cause: Error) {
        if let Some(health) = self.open() {
            health.lose_peer(rank, &health.tag_unseen(cause));
        }
    }

    /// Poisons it, since its unfinished work will never finish.
    pub fn poison(&self, cause: Error) {
        if let Some(health) = self.open() {
            health.poison(&health.tag_unseen(cause));
        }
    }

    /// Poisons it, and fails its unconfirmed work, which may finish with wrong numbers.
    pub fn fail_work(&self, cause: Error) {
        if let Some(health) = self.open() {
            health.reject_work(&health.tag_unseen(cause));
        }
    }
}

impl CommHealth {
    /// Whether [`explain`] would return at once. The first call asks the peers.
    pub(crate) fn has_explanation(&self) -> bool {
        self.poll_explanation().is_ready()
    }

    fn poll_explanation(&self) -> Poll<Option<String>> {
        let Some(watcher) = self.watcher() else {
            return Poll::Ready(None);
        };
        // Work that finishes while the peers are asked poisons nothing, so they may be asked again.
        let finished = self.recorder.finished();
        let mut asked = self.asked.lock();
        asked.take_if(|(_, then)| *then != finished);
        let (since, _) = *asked.get_or_insert_with(|| (Instant::now(), finished));
        drop(asked);
        match watcher.poll_explanation(since) {
            Poll::Pending if since.elapsed() > EXPLANATION_TIMEOUT => Poll::Ready(None),
            outcome => outcome,
        }
    }
}

/// Adds to a timeout what the peers of `comms` say about it. It blocks until they have
/// answered, and a silent one is given about a second.
#[cold]
pub(crate) fn explain(error: Error, comms: &[Arc<CommHealth>]) -> Error {
    let is_pending = |comm: &&Arc<CommHealth>| !comm.has_explanation();
    while comms.iter().filter(is_pending).count() > 0 {
        thread::sleep(POLL_INTERVAL);
    }
    let mut texts = Vec::new();
    for comm in comms {
        if let Poll::Ready(Some(text)) = comm.poll_explanation()
            && !texts.contains(&text)
        {
            texts.push(text);
        }
    }
    texts.into_iter().fold(error, Error::with_hint)
}
