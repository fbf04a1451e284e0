//! Who drives the transport, and how everyone else waits.
//!
//! One thread at a time, the *leader*, sleeps on the sockets. A thread that has to wait leads if it
//! can, so a message wakes the very thread that wants it. The endpoint's own thread leads only for
//! futures, or when no other thread has for a moment; it keeps transfers and heartbeats going.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    ops::Deref,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    task::{Poll, Waker},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    poller::Poller,
    state::{State, Topic},
};
use crate::{
    Error, Result,
    net::{Heartbeat, lock},
};
use acl::internal::{Deadline, prelude::*, wake};

/// How often the endpoint's thread looks whether the others have stopped leading.
const TICK: Duration = Duration::from_millis(2);

pub(super) struct Engine {
    inner: Mutex<Inner>,
    poller: Arc<Poller>,
    /// Wakes threads that wait while another leads.
    changed: Condvar,
    /// Wakes the endpoint's thread.
    needed: Condvar,
}

struct Inner {
    state: State,
    has_leader: bool,
    followers: usize,
    /// Counts the times that a user's thread has had to wait.
    turns: u64,
    rest: Rest,
    /// Pending futures, by what they wait for and a serial number.
    sleepers: BTreeMap<(Topic, u64), (Waker, Deadline)>,
    /// No sleeper's deadline is earlier.
    alarm: Option<Deadline>,
    /// To be woken once the lock is released, since a waker can run any code.
    woken: Vec<Waker>,
}

/// What the endpoint's thread is doing.
#[derive(Clone, Copy, PartialEq)]
enum Rest {
    Awake,
    ForATick,
    UntilTheLeaderLeaves,
}

type Guard<'a> = MutexGuard<'a, Inner>;

impl Engine {
    /// Runs something that does not wait.
    pub(super) fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        let mut inner = lock(&self.inner);
        let outcome = action(&mut inner.state);
        self.release(inner);
        outcome
    }

    /// Repeats `attempt` until it gives something. It looks at the transport at least once.
    pub(super) fn block<R>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut State) -> Option<R>,
    ) -> Option<R> {
        let mut inner = lock(&self.inner);
        let mut deadline = None;
        let outcome = loop {
            let outcome = attempt(&mut inner.state);
            if outcome.is_some() || deadline.is_some_and(Deadline::passed) {
                break outcome;
            }
            let left = deadline.get_or_insert(Deadline::after(timeout)).remaining();
            inner.turns += 1;
            inner = if !inner.has_leader {
                self.lead(inner, left)
            } else {
                self.follow(inner, left)
            };
        };
        self.release(inner);
        outcome
    }

    /// Repeats `attempt` whenever `topic` is touched. Dropping the future loses nothing.
    pub(super) async fn suspend<R>(
        &self,
        topic: Topic,
        timeout: Duration,
        mut attempt: impl FnMut(&mut State) -> Option<R>,
    ) -> Option<R> {
        let deadline = Deadline::after(timeout);
        let seat = Seat(self, (topic, self.with(State::new_id)));
        poll_fn(|context| {
            let waker = context.waker().clone();
            let mut inner = lock(&self.inner);
            let outcome = attempt(&mut inner.state);
            if outcome.is_some() || deadline.passed() {
                self.release(inner);
                return Poll::Ready(outcome);
            }
            let _replaced = inner.sleepers.insert(seat.1, (waker, deadline));
            let alarm = inner.alarm.map_or(deadline, |alarm| alarm.min(deadline));
            inner.alarm = Some(alarm);
            if !inner.has_leader {
                self.needed.notify_one();
            } else if alarm == deadline && timeout < Heartbeat::INTERVAL {
                self.poller.ring();
            }
            self.release(inner);
            Poll::Pending
        })
        .await
    }

    fn lead<'a>(&'a self, mut inner: Guard<'a>, timeout: Duration) -> Guard<'a> {
        inner.state.flush();
        let mut nap = timeout.min(inner.state.nap());
        if self.spread(&mut inner) {
            nap = Duration::ZERO;
        }
        if let Some(alarm) = inner.alarm {
            nap = nap.min(alarm.remaining());
        }
        inner.has_leader = true;
        unlock(inner);
        let since = Instant::now();
        let ready = self.poller.wait(nap);
        if ready.is_empty() && nap.is_zero() && !timeout.is_zero() {
            thread::yield_now();
        }
        let mut inner = lock(&self.inner);
        inner.has_leader = false;
        inner.state.progress(&ready, since);
        inner.sound_alarm();
        self.spread(&mut inner);
        inner
    }

    fn follow<'a>(&'a self, mut inner: Guard<'a>, timeout: Duration) -> Guard<'a> {
        if self.spread(&mut inner) || !inner.woken.is_empty() || timeout.is_zero() {
            unlock(inner);
            return lock(&self.inner);
        }
        inner.followers += 1;
        let mut inner = wait(&self.changed, inner, timeout);
        inner.followers -= 1;
        inner
    }

    /// Tells everyone who waits what has changed, and says whether anything has.
    fn spread(&self, inner: &mut Inner) -> bool {
        if inner.has_leader {
            // The leader will not flush before it wakes.
            inner.state.flush();
        }
        let Inner {
            state,
            sleepers,
            woken,
            ..
        } = inner;
        let changed = !state.touched.is_empty();
        for topic in state.touched.drain(..) {
            let seats = match topic {
                Topic::Everything => sleepers.extract_if(.., |_, _| true).collect(),
                _ => {
                    Vec::from_iter(sleepers.extract_if((topic, 0)..=(topic, u64::MAX), |_, _| true))
                }
            };
            woken.extend(seats.into_iter().map(|(_, (waker, _))| waker));
        }
        if changed && inner.has_leader {
            self.poller.ring();
        }
        if changed && inner.followers > 0 {
            self.changed.notify_all();
        }
        changed
    }

    fn release(&self, mut inner: Guard<'_>) {
        self.spread(&mut inner);
        if !inner.has_leader {
            if inner.followers > 0 {
                self.changed.notify_one();
            }
            if inner.rest == Rest::UntilTheLeaderLeaves {
                inner.rest = Rest::Awake;
                self.needed.notify_one();
            }
        }
        unlock(inner);
    }

    /// The endpoint's own thread.
    fn serve(&self) {
        let mut seen = 0;
        loop {
            let mut inner = lock(&self.inner);
            if inner.state.is_closed() {
                return;
            }
            let others_lead = inner.turns != seen;
            seen = inner.turns;
            if !inner.has_leader && (!others_lead || !inner.sleepers.is_empty()) {
                let inner = self.lead(inner, Duration::MAX);
                self.release(inner);
                continue;
            }
            let timeout;
            (inner.rest, timeout) = if others_lead {
                (Rest::ForATick, TICK)
            } else {
                (Rest::UntilTheLeaderLeaves, Duration::MAX)
            };
            wait(&self.needed, inner, timeout).rest = Rest::Awake;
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
    fn sound_alarm(&mut self) {
        if self.alarm.is_some_and(Deadline::passed) {
            let now = Deadline::after(Duration::ZERO);
            let due = self.sleepers.extract_if(.., |_, (_, end)| *end <= now);
            self.woken.extend(due.map(|(_, (waker, _))| waker));
            self.alarm = self.sleepers.values().map(|&(_, end)| end).min();
        }
    }
}

fn unlock(mut inner: Guard<'_>) {
    let woken = std::mem::take(&mut inner.woken);
    drop(inner);
    woken.into_iter().for_each(wake);
}

fn wait<'a>(condvar: &Condvar, inner: Guard<'a>, timeout: Duration) -> Guard<'a> {
    let waited = condvar.wait_timeout(inner, timeout);
    waited.unwrap_or_else(PoisonError::into_inner).0
}

/// A future's place among the sleepers.
struct Seat<'a>(&'a Engine, (Topic, u64));

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let _dropped_unlocked = lock(&self.0.inner).sleepers.remove(&self.1);
    }
}

/// An engine and its thread. Dropping it closes the endpoint.
pub(super) struct Running {
    engine: Arc<Engine>,
    thread: Option<JoinHandle<()>>,
    linger: Duration,
}

impl Running {
    pub(super) fn start(state: State, poller: Arc<Poller>, linger: Duration) -> Result<Self> {
        let engine = Arc::new(Engine {
            inner: Mutex::new(Inner {
                state,
                has_leader: false,
                followers: 0,
                turns: 0,
                rest: Rest::Awake,
                sleepers: BTreeMap::new(),
                alarm: None,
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
        let thread = thread::Builder::new().name("hccl-messaging".into());
        let thread = thread.spawn(move || engine.serve());
        running.thread = Some(thread.map_err(|error| Error::io("starting a thread", error))?);
        Ok(running)
    }

    pub(super) fn linger_and_close(&self) -> Result<()> {
        self.close(self.linger)
    }
}

impl Deref for Running {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A waker may drop the last handle, on the endpoint's own thread and while that leads.
        let is_other = |own: &mut JoinHandle<()>| own.thread().id() != thread::current().id();
        let thread = self.thread.take_if(is_other);
        let linger = if thread.is_some() && !thread::panicking() {
            self.linger
        } else {
            Duration::ZERO
        };
        if let Err(error) = self.close(linger) {
            tracing::warn!("{error}");
        }
        if thread.is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("an endpoint's thread panicked");
        }
    }
}
