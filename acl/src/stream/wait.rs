//! Waiting for a stream's work on the host, and deciding whether it has succeeded.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cann_sys::{ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT};
use smallvec::SmallVec;

use super::{Core, release::Release};
use crate::{
    Chip, Error, Result,
    comm_health::{CommHealth, CommWork},
    internal::{CANCEL_POLL_INTERVAL, CancelToken, Deadline, prelude::*},
    member,
    unseen::probing,
};

/// How long a wait that something else may end blocks in the vendor's call, before it turns to
/// polling. CANN logs an error at every timeout, so the call is not repeated in short slices.
const FIRST_SLICE: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
/// The pause doubles up to this. In a long wait it grows further, to a 64th of the time so far, so
/// that many waiting ranks leave the CPU to those that work.
const USUAL_PAUSE: Duration = Duration::from_micros(200);
/// How long a stream that is only polled may make no progress before the device's reports are read.
/// The interval doubles, since each reading logs an error too.
const FIRST_REPORT_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_REPORT_INTERVAL: Duration = Duration::from_secs(8);

/// A stream or an event: the vendor's calls that tell whether it is complete. Both need its context
/// to be current.
pub(crate) trait Waitable {
    /// Whether `synchronize` looks for a failure once more when its wait is over.
    const CHECKS_AFTER_WAITING: bool;

    fn synchronize(&self, milliseconds: i32) -> Result<()>;
    fn query(&self) -> Result<bool>;

    /// A query looks for a failure first and at the work second, so work that fails in between
    /// reads as complete. A second query returns the failure.
    fn is_complete(&self) -> Result<bool> {
        Ok(self.query()? && self.query()?)
    }
}

/// A stream that has been found unfinished.
pub(super) struct Stall {
    confirmed: u64,
    next_read: Instant,
    interval: Duration,
}

/// Streams, each with the last of its epochs that counts.
type Upstream = SmallVec<[(Arc<Core>, u64); 4]>;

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

impl Core {
    /// The fast path of a wait: it blocks in the vendor's call until `target`, which follows
    /// `epoch`, is complete. Gives the deadline if [`wait_by_polling`] must take over. `elapsed` of
    /// the `timeout` has passed already.
    ///
    /// [`wait_by_polling`]: Self::wait_by_polling
    #[inline]
    pub(crate) fn wait_by_blocking<S: Waitable>(
        self: &Arc<Self>,
        epoch: u64,
        target: &S,
        timeout: Duration,
        elapsed: Duration,
    ) -> Result<Option<Deadline>> {
        let left = timeout.saturating_sub(elapsed);
        let Some(slice) = self.blocking_time(epoch, left) else {
            let is_complete = self.poll(epoch, target, Release::Now)?;
            return Ok((!is_complete).then(|| Deadline::resumed(timeout, elapsed)));
        };
        // A 310P that has had a fault may end any wait early, with success.
        let is_final = S::CHECKS_AFTER_WAITING && self.device.chip() != Some(Chip::Ascend310P);
        let answer = target.synchronize(milliseconds(slice));
        match answer.and_then(|()| Ok(is_final || target.query()?)) {
            Ok(true) => self.confirm(epoch, Release::Now).map(|()| None),
            Ok(false) => Ok(Some(Deadline::resumed(timeout, elapsed))),
            Err(error) if is_sync_timeout(&error) && slice < left => {
                Ok(Some(Deadline::resumed(timeout, elapsed + slice)))
            }
            Err(error) => self.end_wait(epoch, error, timeout).map(|()| None),
        }
    }

    /// How long a wait for `epoch` may block. `None` if something may already have failed that the
    /// vendor's wait would not notice.
    #[inline]
    fn blocking_time(&self, epoch: u64, timeout: Duration) -> Option<Duration> {
        let mut is_poisoned = false;
        let mut is_watched = false;
        let mut has_waits = false;
        self.progress.inspect(
            epoch,
            |user| {
                is_poisoned |= user.is_poisoned();
                is_watched |= user.watcher().is_some();
            },
            |_, _| has_waits = true,
        );
        let is_cancelled = CancelToken::is_current_cancelled();
        if is_poisoned || is_cancelled == Some(true) || (has_waits && self.needs_polling(epoch)) {
            return None;
        }
        if has_waits || is_watched || is_cancelled.is_some() {
            return Some(timeout.min(FIRST_SLICE));
        }
        Some(timeout)
    }

    /// Whether the work waits for another context or a poisoned communicator, which the vendor's
    /// wait would not notice.
    #[inline(never)]
    fn needs_polling(&self, epoch: u64) -> bool {
        let is_unnoticed = |(producer, epoch): &(Arc<Self>, u64)| {
            let mut is_poisoned = false;
            let note = |user: &CommWork| is_poisoned |= user.is_poisoned();
            producer.progress.inspect(*epoch, note, |_, _| {});
            is_poisoned || !Arc::ptr_eq(&producer.context, &self.context)
        };
        self.upstream(epoch, true).iter().any(is_unnoticed)
    }

    /// The slow path of a wait. It also ends if the work turns out to wait for something that has
    /// failed.
    #[inline(never)]
    pub(crate) fn wait_by_polling(
        self: &Arc<Self>,
        epoch: u64,
        target: &impl Waitable,
        deadline: Deadline,
    ) -> Result<()> {
        let mut pause = SHORTEST_PAUSE;
        while !self.poll(epoch, target, Release::Now)? {
            if !deadline.pause(pause) {
                return self.expire(epoch, target, deadline.timeout(), Release::Now);
            }
            let waited = deadline.elapsed();
            let longest = (waited / 64).clamp(USUAL_PAUSE, CANCEL_POLL_INTERVAL);
            pause = longest.min(pause * 2);
        }
        Ok(())
    }

    /// Whether the work up to `epoch` has succeeded. It fails if the work has, or if one of its
    /// communicators is poisoned, since the work might then never finish.
    pub(crate) fn poll(
        self: &Arc<Self>,
        epoch: u64,
        target: &impl Waitable,
        release: Release,
    ) -> Result<bool> {
        self.check_epoch(epoch)?;
        match target.is_complete() {
            Ok(true) => return self.confirm(epoch, release).map(|()| true),
            Ok(false) => {}
            Err(error) => return self.end_wait(epoch, error, Duration::ZERO).map(|()| true),
        }
        probing(|| self.read_reports_if_stalled(target));
        self.probe_upstream(epoch);
        self.check_epoch(epoch)?;
        CancelToken::check_current()?;
        self.users(epoch).iter().try_for_each(|user| user.check())?;
        Ok(false)
    }

    /// Ends a wait that has been polled for `timeout`, with the vendor's account of the delay.
    pub(crate) fn expire(
        self: &Arc<Self>,
        epoch: u64,
        target: &impl Waitable,
        timeout: Duration,
        release: Release,
    ) -> Result<()> {
        let answer = target.synchronize(1);
        // The vendor counts whole milliseconds, so 1 can run out even on finished work.
        if self.poll(epoch, target, release)? {
            return Ok(());
        }
        let error = answer.err().unwrap_or_else(|| {
            Error::new(crate::ErrorKind::Timeout, "the work did not finish in time")
                .with_code(ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, None)
        });
        self.end_wait(epoch, error, timeout)
    }

    /// The outcome of a wait to which the vendor answered `error`.
    ///
    /// A timeout leaves the stream as it is, since its work may yet finish. But the ranks no longer
    /// agree on what has happened, so the communicators are poisoned.
    #[cold]
    fn end_wait(self: &Arc<Self>, epoch: u64, error: Error, timeout: Duration) -> Result<()> {
        if !is_sync_timeout(&error) {
            self.fail_by_vendor(epoch, error);
            return self.check_epoch(epoch);
        }
        self.probe_upstream(epoch);
        self.check_epoch(epoch)?;
        let error = self.locate(
            epoch,
            error
                .with_hint(format!("the deadline was {timeout:?}"))
                .with_timeout_setting(self.timeout_setting(timeout)),
        );
        let users = self.users(epoch);
        let error = member::explain(error, &users);
        for user in users {
            user.poison(&error);
        }
        Err(error)
    }

    /// Whether [`expire`](Self::expire) would not block. The first call asks the peers why the work
    /// up to `epoch` has not finished.
    pub(crate) fn can_expire(&self, epoch: u64) -> bool {
        let users = self.users(epoch);
        users.iter().filter(|user| !user.has_explanation()).count() == 0
    }

    /// Only a synchronize makes the runtime read the report of a failed task. Without one, a query
    /// could say "not ready" for ever.
    pub(super) fn read_reports_if_stalled(&self, target: &impl Waitable) {
        let now = Instant::now();
        let confirmed = self.progress.confirmed();
        let mut stall = self.stall.lock();
        let (interval, is_due) = match &*stall {
            Some(stall) if stall.confirmed != confirmed => (FIRST_REPORT_INTERVAL, false),
            Some(stall) if now < stall.next_read => return,
            Some(stall) => (LONGEST_REPORT_INTERVAL.min(stall.interval * 2), true),
            None => (FIRST_REPORT_INTERVAL, false),
        };
        *stall = Some(Stall {
            confirmed,
            next_read: now + interval,
            interval,
        });
        drop(stall);
        if is_due {
            // If this reads a failure, the next query returns it.
            let _ = target.synchronize(1);
        }
    }

    /// The other streams whose unconfirmed work comes before `epoch`, the nearest first.
    pub(super) fn upstream(&self, epoch: u64, across_contexts: bool) -> Upstream {
        let mut found = Upstream::new();
        let mut unvisited = Upstream::new();
        let mut visit = |stream: &Self, epoch, unvisited: &mut Upstream| {
            let note = |producer: &Arc<Self>, epoch| {
                let counts = !std::ptr::eq(&**producer, self)
                    && !producer.has_confirmed(epoch)
                    && (across_contexts || Arc::ptr_eq(&producer.context, &self.context));
                if counts && insert_or_extend(&mut found, producer, epoch) {
                    insert_or_extend(unvisited, producer, epoch);
                }
            };
            stream.progress.inspect(epoch, |_| {}, note);
        };
        visit(self, epoch, &mut unvisited);
        while let Some((stream, epoch)) = unvisited.pop() {
            visit(&stream, epoch, &mut unvisited);
        }
        found
    }

    /// Whether its later work runs after `epoch` of `producer`.
    pub(crate) fn is_ordered_after(&self, producer: &Arc<Self>, epoch: u64) -> bool {
        let covers =
            |(stream, last): &(Arc<Self>, u64)| Arc::ptr_eq(stream, producer) && *last >= epoch;
        self.upstream(u64::MAX, true).iter().any(covers) || producer.has_confirmed(epoch)
    }

    /// The communicators with unconfirmed work before `epoch`. Those of other contexts do not
    /// count, so that a link's timeout poisons no group, nor a group's a link.
    pub(super) fn users(&self, epoch: u64) -> SmallVec<[Arc<CommHealth>; 4]> {
        let mut users = SmallVec::<[Arc<CommHealth>; 4]>::new();
        let mut note = |user: &CommWork| {
            if !users.iter().any(|known| Arc::ptr_eq(known, &user.health)) {
                users.push(user.health.clone());
            }
        };
        self.progress.inspect(epoch, &mut note, |_, _| {});
        for (producer, epoch) in self.upstream(epoch, false) {
            producer.progress.inspect(epoch, &mut note, |_, _| {});
        }
        users
    }
}

/// Lists `stream` with at least `epoch`. Returns whether that changed anything.
fn insert_or_extend(list: &mut Upstream, stream: &Arc<Core>, epoch: u64) -> bool {
    match list
        .iter_mut()
        .find(|(known, _)| Arc::ptr_eq(known, stream))
    {
        Some((_, known)) if *known >= epoch => return false,
        Some((_, known)) => *known = epoch,
        None => list.push((stream.clone(), epoch)),
    }
    true
}
