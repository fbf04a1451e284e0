//! How far each stream's work is known to have succeeded, and how a failure spreads.
//!
//! Time on a stream is counted in epochs. Work belongs to the current one, and each event or wait
//! of the host closes it. The vendor says "complete" of discarded work too, so its word only counts
//! through [`confirm`], which [`fail`] excludes. `docs/streams.md` has the invariants.
//!
//! This file knows nothing of the vendor, so that the loom model can run it as it is.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Release},
    },
};

use super::sync::{AtomicU64, Mutex};

/// An epoch that no stream reaches.
const NEVER: u64 = u64::MAX;

/// A stream, as this protocol sees it.
pub(crate) trait Tracked: Sized {
    type Cause: Clone;
    /// What a wait keeps until it has run.
    type Event;
    /// A communicator that has work on the stream.
    type User: Clone;

    fn progress(&self) -> &Progress<Self>;

    /// The streams that can wait for this one.
    fn device_streams(&self) -> Vec<Arc<Self>>;

    /// Confirms what has finished, so that a failure that is about to be recorded spares it.
    fn confirm_finished(self: &Arc<Self>);

    /// Called when the work of `user` has succeeded. It must take no lock.
    fn on_confirmed(_user: &Self::User) {}

    /// Called when a wait is known to have run, before its producer is confirmed.
    fn on_wait_over(_event: &Self::Event) {}

    /// Called when work of this stream has failed, with the users of that work.
    fn on_failure(&self, cause: &Self::Cause, users: &[Self::User]);
}

/// In `epoch`, a stream waits for `producer` to finish `producer_epoch`.
struct Wait<S: Tracked> {
    epoch: u64,
    producer: Arc<S>,
    producer_epoch: u64,
    event: S::Event,
}

pub(crate) struct Progress<S: Tracked> {
    /// The last epoch that has succeeded, or 0, since epochs start at 1. It is written under
    /// `pending`, and stays below `failed_from`.
    confirmed: AtomicU64,
    /// The first epoch that never counts as a success. It is written under `pending`.
    failed_from: AtomicU64,
    /// Never held during a vendor call, or while another stream's is taken.
    pending: Mutex<Pending<S>>,
}

/// Both lists are in order of epoch.
struct Pending<S: Tracked> {
    waits: VecDeque<Wait<S>>,
    users: VecDeque<(u64, S::User)>,
    cause: Option<S::Cause>,
}

impl<S: Tracked> Progress<S> {
    pub(crate) fn new() -> Self {
        Self {
            confirmed: AtomicU64::new(0),
            failed_from: AtomicU64::new(NEVER),
            pending: Mutex::new(Pending {
                waits: VecDeque::new(),
                users: VecDeque::new(),
                cause: None,
            }),
        }
    }

    #[inline]
    pub(crate) fn confirmed(&self) -> u64 {
        self.confirmed.load(Acquire)
    }

    /// Fails if the work up to `epoch` is known never to succeed.
    #[inline]
    pub(crate) fn check(&self, epoch: u64) -> Result<(), S::Cause> {
        if self.failed_from.load(Acquire) > epoch {
            return Ok(());
        }
        self.failure()
    }

    #[cold]
    fn failure(&self) -> Result<(), S::Cause> {
        self.pending.lock().cause.clone().map_or(Ok(()), Err)
    }

    /// Fails if any of the work has.
    #[inline]
    pub(crate) fn check_all(&self) -> Result<(), S::Cause> {
        self.check(NEVER - 1)
    }

    /// Notes that `user` has work in `epoch`. Fails if it comes too late to hear of a failure.
    #[inline]
    pub(crate) fn add_user(&self, epoch: u64, user: S::User) -> Result<(), S::Cause> {
        let mut pending = self.pending.lock();
        if let Some(cause) = &pending.cause {
            return Err(cause.clone());
        }
        pending.users.push_back((epoch, user));
        Ok(())
    }

    /// Shows the unconfirmed users and waits up to `epoch`. The closures must take no lock.
    #[inline]
    pub(crate) fn inspect(
        &self,
        epoch: u64,
        mut user: impl FnMut(&S::User),
        mut wait: impl FnMut(&Arc<S>, u64),
    ) {
        let pending = self.pending.lock();
        for (_, found) in pending.users.iter().take_while(|(at, _)| *at <= epoch) {
            user(found);
        }
        for found in pending.waits.iter().take_while(|it| it.epoch <= epoch) {
            wait(&found.producer, found.producer_epoch);
        }
    }

    /// The first unconfirmed epoch with a user that `is_it` accepts. That must take no lock.
    pub(crate) fn first_epoch_of(&self, is_it: impl Fn(&S::User) -> bool) -> Option<u64> {
        let pending = self.pending.lock();
        let found = pending.users.iter().find(|(_, user)| is_it(user));
        found.map(|(epoch, _)| *epoch)
    }

    /// Forgets the users and waits of a stream that has been closed.
    pub(crate) fn clear(&self) {
        let mut pending = self.pending.lock();
        let users = std::mem::take(&mut pending.users);
        let waits = std::mem::take(&mut pending.waits);
        drop(pending);
        drop((users, waits));
    }

    /// The first unconfirmed epoch that waits for failed work of `producer`.
    fn first_wait_for(&self, pending: &Pending<S>, producer: &Arc<S>) -> Option<u64> {
        let failed_from = producer.progress().failed_from.load(Acquire);
        let is_hit = |wait: &&Wait<S>| {
            Arc::ptr_eq(&wait.producer, producer)
                && wait.producer_epoch >= failed_from
                && wait.epoch > self.confirmed()
        };
        pending.waits.iter().find(is_hit).map(|wait| wait.epoch)
    }
}

/// Notes that from `epoch` on, `consumer` runs after `producer_epoch` of `producer`.
///
/// Call it before the vendor's wait, which is skipped for a discarded event. The last check of the
/// producer comes after the wait is listed, while [`fail`] marks first and reads the lists second.
/// So either this call fails, or the failure finds the wait.
pub(crate) fn follow<S: Tracked>(
    consumer: &S,
    epoch: u64,
    producer: &Arc<S>,
    producer_epoch: u64,
    event: S::Event,
) -> Result<(), S::Cause> {
    producer.progress().check(producer_epoch)?;
    consumer.progress().pending.lock().waits.push_back(Wait {
        epoch,
        producer: producer.clone(),
        producer_epoch,
        event,
    });
    producer.progress().check(producer_epoch).inspect_err(|_| {
        // The caller holds the consumer's `Core::queue` lock, so the last wait is this one.
        let refused = consumer.progress().pending.lock().waits.pop_back();
        drop(refused);
    })
}

/// Takes the vendor's word that the work up to `epoch` is complete, unless it has been marked as
/// failed. That also confirms what it waited for. `advanced` is told of each stream that moved on.
#[inline]
pub(crate) fn confirm<S: Tracked>(
    stream: &Arc<S>,
    epoch: u64,
    advanced: &mut impl FnMut(&Arc<S>),
) -> Result<(), S::Cause> {
    let progress = stream.progress();
    let mut pending = progress.pending.lock();
    if progress.confirmed() >= epoch {
        return Ok(());
    }
    if let Some(cause) = &pending.cause
        && progress.failed_from.load(Acquire) <= epoch
    {
        return Err(cause.clone());
    }
    progress.confirmed.store(epoch, Release);
    // Users are dropped outside the lock, since the last share of one may call the vendor.
    let mut last_user = None;
    while let Some((_, user)) = pending.users.pop_front_if(|(at, _)| *at <= epoch) {
        S::on_confirmed(&user);
        if let Some(earlier) = last_user.replace(user) {
            drop(pending);
            drop(earlier);
            pending = progress.pending.lock();
        }
    }
    while let Some(wait) = pending.waits.pop_front_if(|wait| wait.epoch <= epoch) {
        drop(pending);
        S::on_wait_over(&wait.event);
        // A producer that was marked as failed after it had signalled keeps that verdict.
        let _ = confirm(&wait.producer, wait.producer_epoch, advanced);
        drop(wait);
        pending = progress.pending.lock();
    }
    drop(pending);
    drop(last_user);
    advanced(stream);
    Ok(())
}

/// Marks the unconfirmed work of `stream` from `epoch` on as failed, and all that waits for it.
/// Call it before anything that makes the vendor discard work.
pub(crate) fn fail<S: Tracked>(stream: &Arc<S>, epoch: u64, cause: &S::Cause) {
    spread(stream, epoch, cause, S::confirm_finished);
}

/// Like [`fail`], for work that may have completed with wrong numbers. So nothing is spared for
/// being complete.
pub(crate) fn reject<S: Tracked>(stream: &Arc<S>, epoch: u64, cause: &S::Cause) {
    spread(stream, epoch, cause, |_| {});
}

/// `spare` is called on each stream before it is marked.
fn spread<S: Tracked>(stream: &Arc<S>, epoch: u64, cause: &S::Cause, spare: fn(&Arc<S>)) {
    spare(stream);
    mark(&**stream, cause, |_| Some(epoch));
    let device_streams = stream.device_streams();
    let mut failed = vec![stream.clone()];
    while let Some(producer) = failed.pop() {
        for consumer in &device_streams {
            let progress = consumer.progress();
            let first_wait = |pending: &Pending<S>| progress.first_wait_for(pending, &producer);
            if first_wait(&progress.pending.lock()).is_none() {
                continue;
            }
            spare(consumer);
            if mark(&**consumer, cause, first_wait) {
                failed.push(consumer.clone());
            }
        }
    }
}

/// Lowers `failed_from` to the epoch that `from` finds. Returns whether it moved.
fn mark<S: Tracked>(
    stream: &S,
    cause: &S::Cause,
    from: impl FnOnce(&Pending<S>) -> Option<u64>,
) -> bool {
    let progress = stream.progress();
    let mut pending = progress.pending.lock();
    let Some(from) = from(&pending).map(|from| from.max(progress.confirmed() + 1)) else {
        return false;
    };
    if from >= progress.failed_from.load(Acquire) {
        return false;
    }
    let cause = pending.cause.get_or_insert_with(|| cause.clone()).clone();
    progress.failed_from.store(from, Release);
    let hit = pending.users.iter().filter(|(at, _)| *at >= from);
    let users: Vec<_> = hit.map(|(_, user)| user.clone()).collect();
    drop(pending);
    stream.on_failure(&cause, &users);
    true
}
