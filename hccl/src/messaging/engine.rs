//! Which thread drives the transport, and how the others wait: the leader/followers pattern.
//!
//! One thread at a time, the *leader*, waits on the sockets. A thread that has to wait becomes the
//! leader if there is none, so that a message wakes the thread that wants it with no hand-over. The
//! others, the *followers*, wait on a condition variable.
//!
//! The endpoint also has a progress thread. It leads while futures are pending, or when no user's
//! thread has waited for [`TICK`]. So transfers and heartbeats go on while the program computes.
//!
//! One mutex guards everything. It is released while the leader waits, and before any waker runs.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    ops::Deref,
    sync::Arc,
    task::{Poll, Waker},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    poller::Poller,
    state::{State, Topic},
};
use crate::{Result, net::Heartbeat};
use acl::internal::{Deadline, log_failure, spawn_named, wake};
use parking_lot::{Condvar, Mutex, MutexGuard};

/// How often the progress thread checks whether the user's threads have stopped leading.
const TICK: Duration = Duration::from_millis(2);

pub(super) struct Engine {
    inner: Mutex<Inner>,
    poller: Arc<Poller>,
    /// Wakes threads that wait while another leads.
    changed: Condvar,
    /// Wakes the progress thread.
    needed: Condvar,
}

struct Inner {
    state: State,
    has_leader: bool,
    followers: usize,
    /// Counts the times that a user's thread has had to wait.
    blocking_waits: u64,
    parked: Parked,
    /// Pending futures, by what they wait for and a serial number.
    wakers: BTreeMap<(Topic, u64), (Waker, Deadline)>,
    /// No pending future has an earlier deadline.
    next_deadline: Option<Deadline>,
    /// To be woken once the lock is released, since a waker can run any code.
    woken: Vec<Waker>,
}

/// Whether the progress thread is parked, and until when.
#[derive(Clone, Copy, PartialEq)]
enum Parked {
    No,
    ForATick,
    UntilNoLeader,
}

type Guard<'a> = MutexGuard<'a, Inner>;

impl Engine {
    /// Runs `action` under the lock, and wakes whoever it concerns. `action` must not block.
    pub(super) fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        let mut inner = self.inner.lock();
        let outcome = action(&mut inner.state);
        self.release(inner);
        outcome
    }

    /// Repeats `attempt` until it returns `Some` or the time is up. Even with no time, it polls the
    /// transport once, or leaves that to the leader.
    pub(super) fn block<R>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut State) -> Option<R>,
    ) -> Option<R> {
        let mut inner = self.inner.lock();
        let mut deadline = None;
        let outcome = loop {
            let outcome = attempt(&mut inner.state);
            if outcome.is_some() || deadline.is_some_and(Deadline::passed) {
                break outcome;
            }
            let left = deadline.get_or_insert(Deadline::after(timeout)).remaining();
            inner.blocking_waits += 1;
            inner = if !inner.has_leader {
                self.lead(inner, left)
            } else {
                self.follow(inner, left)
            };
        };
        self.release(inner);
        outcome
    }

    /// Repeats `attempt` whenever `topic` changes. Dropping the future loses nothing.
    pub(super) async fn suspend<R>(
        &self,
        topic: Topic,
        timeout: Duration,
        mut attempt: impl FnMut(&mut State) -> Option<R>,
    ) -> Option<R> {
        let deadline = Deadline::after(timeout);
        let guard = WakerGuard {
            engine: self,
            key: (topic, self.with(State::new_id)),
        };
        poll_fn(|context| {
            let waker = context.waker().clone();
            let mut inner = self.inner.lock();
            let outcome = attempt(&mut inner.state);
            if outcome.is_some() || deadline.passed() {
                self.release(inner);
                return Poll::Ready(outcome);
            }
            // Dropping a waker can run any code, so this one outlives the lock.
            let _replaced = inner.wakers.insert(guard.key, (waker, deadline));
            let next_deadline = inner
                .next_deadline
                .map_or(deadline, |next_deadline| next_deadline.min(deadline));
            inner.next_deadline = Some(next_deadline);
            if !inner.has_leader {
                self.needed.notify_one();
            } else if next_deadline == deadline && timeout < Heartbeat::INTERVAL {
                // The leader may have planned to sleep past this deadline.
                self.poller.notify();
            }
            self.release(inner);
            Poll::Pending
        })
        .await
    }

    /// Waits on the sockets once, with the lock released, and handles what has arrived.
    fn lead<'a>(&'a self, mut inner: Guard<'a>, timeout: Duration) -> Guard<'a> {
        inner.state.flush();
        let mut poll_interval = timeout.min(inner.state.poll_interval());
        if self.notify_waiters(&mut inner) {
            poll_interval = Duration::ZERO;
        }
        if let Some(next_deadline) = inner.next_deadline {
            poll_interval = poll_interval.min(next_deadline.remaining());
        }
        inner.has_leader = true;
        unlock(inner);
        let since = Instant::now();
        let ready = self.poller.wait(poll_interval);
        if ready.is_empty() && poll_interval.is_zero() && !timeout.is_zero() {
            thread::yield_now();
        }
        let mut inner = self.inner.lock();
        inner.has_leader = false;
        inner.state.progress(&ready, since);
        inner.expire_wakers();
        self.notify_waiters(&mut inner);
        inner
    }

    /// Waits until the leader reports a change or stops leading.
    fn follow<'a>(&'a self, mut inner: Guard<'a>, timeout: Duration) -> Guard<'a> {
        if self.notify_waiters(&mut inner) || !inner.woken.is_empty() || timeout.is_zero() {
            unlock(inner);
            return self.inner.lock();
        }
        inner.followers += 1;
        self.changed.wait_for(&mut inner, timeout);
        inner.followers -= 1;
        inner
    }

    /// Wakes the threads and futures that wait for a changed topic. Returns whether any changed.
    fn notify_waiters(&self, inner: &mut Inner) -> bool {
        if inner.has_leader {
            // The leader is asleep, and so cannot send the delayed acknowledgements.
            inner.state.flush();
        }
        let Inner {
            state,
            wakers,
            woken,
            ..
        } = inner;
        let changed = !state.changed_topics.is_empty();
        for topic in state.changed_topics.drain(..) {
            let due = match topic {
                Topic::Everything => wakers.extract_if(.., |_, _| true).collect(),
                _ => Vec::from_iter(wakers.extract_if((topic, 0)..=(topic, u64::MAX), |_, _| true)),
            };
            woken.extend(due.into_iter().map(|(_, (waker, _))| waker));
        }
        if changed && inner.has_leader {
            self.poller.notify();
        }
        if changed && inner.followers > 0 {
            self.changed.notify_all();
        }
        changed
    }

    /// Unlocks. If no thread leads, it wakes one that can take over.
    fn release(&self, mut inner: Guard<'_>) {
        self.notify_waiters(&mut inner);
        if !inner.has_leader {
            if inner.followers > 0 {
                self.changed.notify_one();
            }
            if inner.parked == Parked::UntilNoLeader {
                inner.parked = Parked::No;
                self.needed.notify_one();
            }
        }
        unlock(inner);
    }

    /// The body of the progress thread.
    fn serve(&self) {
        let mut seen = 0;
        loop {
            let mut inner = self.inner.lock();
            if inner.state.is_closed() {
                return;
            }
            let others_lead = inner.blocking_waits != seen;
            seen = inner.blocking_waits;
            if !inner.has_leader && (!others_lead || !inner.wakers.is_empty()) {
                let inner = self.lead(inner, Duration::MAX);
                self.release(inner);
                continue;
            }
            if others_lead {
                inner.parked = Parked::ForATick;
                self.needed.wait_for(&mut inner, TICK);
            } else {
                inner.parked = Parked::UntilNoLeader;
                self.needed.wait(&mut inner);
            }
            inner.parked = Parked::No;
        }
    }

    /// Lets unfinished requests finish for up to `timeout`, and disconnects.
    fn close(&self, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        // A peer that is closing too gives up its sends once it hears that this end leaves.
        if self
            .block(timeout, |state| state.has_received().then_some(()))
            .is_some()
        {
            self.with(State::leave);
        }
        self.block(deadline.remaining(), |state| {
            state.is_drained().then_some(())
        });
        let (outcome, teardown) = self.with(State::close);
        self.needed.notify_one();
        teardown();
        outcome
    }
}

impl Inner {
    /// Queues the wakers of the futures whose deadlines have passed.
    fn expire_wakers(&mut self) {
        if self.next_deadline.is_some_and(Deadline::passed) {
            let now = Deadline::after(Duration::ZERO);
            let due = self.wakers.extract_if(.., |_, (_, end)| *end <= now);
            self.woken.extend(due.map(|(_, (waker, _))| waker));
            self.next_deadline = self.wakers.values().map(|&(_, end)| end).min();
        }
    }
}

fn unlock(mut inner: Guard<'_>) {
    let woken = std::mem::take(&mut inner.woken);
    drop(inner);
    woken.into_iter().for_each(wake);
}

/// Removes a future's waker from the engine when the future is dropped.
struct WakerGuard<'a> {
    engine: &'a Engine,
    key: (Topic, u64),
}

impl Drop for WakerGuard<'_> {
    fn drop(&mut self) {
        // Dropping a waker can run any code, so it is kept until the lock is released.
        let _removed = self.engine.inner.lock().wakers.remove(&self.key);
    }
}

/// An engine and its thread. Dropping it closes the endpoint.
pub(super) struct RunningEngine {
    engine: Arc<Engine>,
    thread: Option<JoinHandle<()>>,
    linger: Duration,
}

impl RunningEngine {
    pub(super) fn start(state: State, poller: Arc<Poller>, linger: Duration) -> Result<Self> {
        let engine = Arc::new(Engine {
            inner: Mutex::new(Inner {
                state,
                has_leader: false,
                followers: 0,
                blocking_waits: 0,
                parked: Parked::No,
                wakers: BTreeMap::new(),
                next_deadline: None,
                woken: Vec::new(),
            }),
            poller,
            changed: Condvar::new(),
            needed: Condvar::new(),
        });
        let mut running = Self {
            engine: Arc::clone(&engine),
            thread: None,
            linger,
        };
        running.thread = Some(spawn_named("hccl-messaging", move || engine.serve())?);
        Ok(running)
    }

    pub(super) fn linger_and_close(&self) -> Result<()> {
        self.close(self.linger)
    }
}

impl Deref for RunningEngine {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Drop for RunningEngine {
    fn drop(&mut self) {
        // A waker may drop the last handle, on the progress thread and while that leads. The thread
        // cannot then wait for requests, or join itself.
        let is_other = |own: &mut JoinHandle<()>| own.thread().id() != thread::current().id();
        let thread = self.thread.take_if(is_other);
        let linger = if thread.is_some() && !thread::panicking() {
            self.linger
        } else {
            Duration::ZERO
        };
        log_failure("dropping an endpoint", self.close(linger));
        if thread.is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("an endpoint's thread panicked");
        }
    }
}
