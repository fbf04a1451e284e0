//! Events as futures.

use std::{
    fmt,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{Event, Result, Stream, group::Group, poller, stream::Release};

/// Something that counts on a [`Completion`] being waited for.
pub trait Cancel: Send + Sync {
    /// The completion that was given `token` has been dropped with no outcome taken.
    fn cancel(&self, token: u64);
}

/// Queued work as a future, for any executor. It can also be polled or waited for.
///
/// It fails as [`Event::synchronize`] does, and its deadline runs from when it was made. Dropping
/// it cancels only the wait: the work goes on, and keeps its memory.
#[must_use = "only a completion tells whether the work succeeded"]
pub struct Completion {
    event: Event,
    start: Instant,
    timeout: Duration,
    waiter: Option<Arc<Waiter>>,
    on_cancel: Option<(Arc<dyn Cancel>, u64)>,
    /// Whether the program has taken its outcome or its event.
    is_taken: AtomicBool,
}

/// What a pending future shares with the polling thread.
#[derive(Debug)]
pub(crate) struct Waiter {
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
        let is_complete = poll_until(&self.event, self.start, self.timeout, Release::Now)?;
        self.is_taken.fetch_or(is_complete, Relaxed);
        Ok(is_complete)
    }

    /// Blocks until the work has finished.
    pub fn wait(self) -> Result<()> {
        match self.timeout.checked_sub(self.start.elapsed()) {
            Some(remaining) => self.event().synchronize_timeout(remaining),
            None => self.event().expire(self.timeout, Release::Now),
        }
    }

    /// The event behind the work, for another stream to wait for.
    pub fn event(&self) -> &Event {
        self.is_taken.store(true, Relaxed);
        &self.event
    }

    /// Tells `owner` if this is dropped before its outcome or its event was taken.
    #[doc(hidden)]
    pub fn on_cancel(mut self, owner: Arc<dyn Cancel>, token: u64) -> Self {
        self.on_cancel = Some((owner, token));
        self
    }

    fn poll_outcome(&mut self, context: &Context<'_>) -> Poll<Result<()>> {
        if let Some(waiter) = &self.waiter {
            return match &mut *waiter.state.lock() {
                State::Ready(outcome) => Poll::Ready(outcome.clone()),
                State::Pending(waker) => {
                    waker.clone_from(context.waker());
                    Poll::Pending
                }
            };
        }
        if self.event.poll(Release::Background)? {
            return Poll::Ready(Ok(()));
        }
        let waiter = Arc::new(Waiter {
            event: self.event.clone(),
            start: self.start,
            timeout: self.timeout,
            group: Group::current(),
            state: Mutex::new(State::Pending(context.waker().clone())),
        });
        poller::watch_future(self.event.device(), Arc::downgrade(&waiter))?;
        self.waiter = Some(waiter);
        Poll::Pending
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Some((owner, token)) = &self.on_cancel
            && !*self.is_taken.get_mut()
        {
            owner.cancel(*token);
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("event", &self.event)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// Whether `event` is complete. It fails once `timeout` has passed since `start`.
fn poll_until(event: &Event, start: Instant, timeout: Duration, release: Release) -> Result<bool> {
    match event.poll(release)? {
        false if start.elapsed() >= timeout => event.expire(timeout, release).map(|()| true),
        is_complete => Ok(is_complete),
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
            on_cancel: None,
            is_taken: AtomicBool::new(false),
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
        let outcome = std::task::ready!(self.poll_outcome(context));
        self.is_taken.store(true, Relaxed);
        Poll::Ready(outcome.map_err(crate::Error::seen))
    }
}

impl Waiter {
    /// Wakes the future if its wait is over, and says whether it is.
    pub(crate) fn poll(&self) -> bool {
        let outcome = match poll_until(&self.event, self.start, self.timeout, Release::Background) {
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
