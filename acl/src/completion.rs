//! Events as futures.
//!
//! A host callback would block its stream and may not call the runtime, so one thread polls the
//! events of all pending futures. It sleeps while there are none.

use std::{
    pin::Pin,
    sync::{
        Arc, Weak,
        mpsc::{self, Receiver, Sender},
    },
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::{Event, Result, Stream, group::Group, threads::start_thread};

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// Queued work as a future, for any executor. It can also be polled or waited for.
///
/// It fails as [`Event::synchronize`] does, and its deadline runs from when it was made. Dropping
/// it cancels only the wait: the work goes on, and keeps its memory.
#[must_use = "only a completion tells whether the work succeeded"]
#[derive(Debug)]
pub struct Completion {
    event: Event,
    start: Instant,
    timeout: Duration,
    waiter: Option<Arc<Waiter>>,
}

/// What a pending future shares with the polling thread.
#[derive(Debug)]
struct Waiter {
    event: Event,
    start: Instant,
    timeout: Duration,
    group: Option<Group>,
    state: Mutex<State>,
}

#[derive(Debug)]
enum State {
    Pending(Waker),
    Ready(Result<()>),
}

impl Stream {
    /// A future of all work so far.
    pub fn completion(&self) -> Result<Completion> {
        Ok(self.record()?.into_future())
    }
}

impl Completion {
    /// Sets the deadline, in place of the stream's.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self.waiter = None;
        self
    }

    /// Whether the work has finished. It fails once the deadline has passed, and does not block.
    pub fn query(&self) -> Result<bool> {
        settle(&self.event, self.start, self.timeout)
    }

    /// Blocks until the work has finished.
    pub fn wait(self) -> Result<()> {
        match self.timeout.checked_sub(self.start.elapsed()) {
            Some(remaining) => self.event.synchronize_timeout(remaining),
            None => self.event.expire(self.timeout),
        }
    }

    /// The event behind the work, for another stream to wait for.
    pub fn event(&self) -> &Event {
        &self.event
    }
}

fn settle(event: &Event, start: Instant, timeout: Duration) -> Result<bool> {
    match event.query()? {
        false if start.elapsed() >= timeout => event.expire(timeout).map(|()| true),
        complete => Ok(complete),
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        Completion {
            timeout: self.timeout(),
            event: self,
            start: Instant::now(),
            waiter: None,
        }
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        self.clone().into_future()
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(waiter) = &self.waiter {
            return match &mut *waiter.state.lock() {
                State::Ready(outcome) => Poll::Ready(outcome.clone()),
                State::Pending(waker) => {
                    waker.clone_from(context.waker());
                    Poll::Pending
                }
            };
        }
        if self.event.query()? {
            return Poll::Ready(Ok(()));
        }
        let waiter = Arc::new(Waiter {
            event: self.event.clone(),
            start: self.start,
            timeout: self.timeout,
            group: Group::current(),
            state: Mutex::new(State::Pending(context.waker().clone())),
        });
        // The thread never ends, so the channel stays open.
        let _ = poller()?.send(Arc::downgrade(&waiter));
        self.waiter = Some(waiter);
        Poll::Pending
    }
}

impl Waiter {
    /// Wakes the future if its wait is over, and says whether it is.
    fn poll(&self) -> bool {
        let outcome = match settle(&self.event, self.start, self.timeout) {
            Ok(false) => match self.group.as_ref().map(Group::check) {
                Some(failed @ Err(_)) => failed,
                _ => return false,
            },
            outcome => outcome.map(drop),
        };
        let state = std::mem::replace(&mut *self.state.lock(), State::Ready(outcome));
        if let State::Pending(waker) = state {
            // Other futures depend on this thread, whatever one executor's waker does.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| waker.wake()));
        }
        true
    }
}

fn poller() -> Result<&'static Sender<Weak<Waiter>>> {
    static POLLER: OnceCell<Sender<Weak<Waiter>>> = OnceCell::new();
    POLLER.get_or_try_init(|| {
        let (sender, receiver) = mpsc::channel();
        start_thread("hccl-futures".into(), move || poll_for_ever(&receiver))?;
        Ok(sender)
    })
}

fn poll_for_ever(arrivals: &Receiver<Weak<Waiter>>) {
    let mut waiters = Vec::new();
    let mut pause = SHORTEST_PAUSE;
    loop {
        let arrival = match waiters.is_empty() {
            true => arrivals.recv().ok(),
            false => arrivals.recv_timeout(pause).ok(),
        };
        let before = waiters.len();
        let arrived = arrival.is_some();
        waiters.extend(arrival.into_iter().chain(arrivals.try_iter()));
        waiters.retain(|waiter| waiter.upgrade().is_some_and(|waiter| !waiter.poll()));
        pause = match arrived || waiters.len() < before {
            true => SHORTEST_PAUSE,
            false => LONGEST_PAUSE.min(pause * 2),
        };
    }
}
