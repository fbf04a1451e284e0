//! Events as futures.

use std::{
    fmt,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    Event, Result, Stream,
    internal::{CancelToken, Deadline, prelude::*, trace_hooks, wake},
    poller,
    stream::Release,
};

/// Something that must be told if a [`Completion`] is never waited for.
pub trait OnCancel: Send + Sync {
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
    deadline: Deadline,
    waiter: Option<Arc<Waiter>>,
    on_cancel: Option<(Arc<dyn OnCancel>, u64)>,
    /// Whether the program has taken its outcome or its event.
    is_taken: AtomicBool,
}

/// What a pending future shares with the polling thread.
#[derive(Debug)]
pub(crate) struct Waiter {
    event: Event,
    deadline: Deadline,
    cancel: Option<CancelToken>,
    state: Mutex<State>,
}

#[derive(Debug)]
enum State {
    Pending(Waker),
    Ready(Result<()>),
}

impl Stream {
    /// A future of all work so far.
    ///
    /// Other streams can wait for its [event](Completion::event), so it holds one of the device's
    /// event ids until the work has run.
    pub fn completion(&self) -> Result<Completion> {
        Ok(self.record()?.into_future())
    }

    /// A future of all work up to this call, by the stream's deadline. Unlike a
    /// [`completion`](Self::completion) it holds no event id, so any number can be pending. It is
    /// safe to cancel.
    ///
    /// # Errors
    /// As [`synchronize`](Self::synchronize).
    pub fn synchronize_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let completion = self.record_for_host().map(Event::into_future);
        async move { completion?.await }
    }
}

impl Completion {
    /// Sets the deadline, in place of the stream's.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.deadline = self.deadline.with_timeout(timeout);
        self.waiter = None;
        self
    }

    /// For one of several waits that share a deadline.
    pub(crate) fn with_deadline(mut self, deadline: Deadline) -> Self {
        self.deadline = deadline;
        self
    }

    /// Whether the work has finished. It fails once the deadline has passed, and does not block.
    pub fn query(&self) -> Result<bool> {
        let is_complete = poll_until(&self.event, self.deadline, Release::Now)?;
        self.is_taken.fetch_or(is_complete, Relaxed);
        if is_complete {
            trace_hooks::queried(&self.event);
        }
        Ok(is_complete)
    }

    /// Blocks until the work has finished.
    ///
    /// # Errors
    /// As for [`Event::synchronize`], with this future's deadline.
    pub fn wait(self) -> Result<()> {
        let timeout = self.deadline.timeout();
        match self.deadline.remaining() {
            Duration::ZERO => self.event().expire(timeout, Release::Now),
            remaining => self.event().wait(timeout, timeout - remaining),
        }
    }

    /// The event behind the work, for another stream to wait for.
    pub fn event(&self) -> &Event {
        self.is_taken.store(true, Relaxed);
        &self.event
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
            deadline: self.deadline,
            cancel: CancelToken::current(),
            state: Mutex::new(State::Pending(context.waker().clone())),
        });
        poller::watch_future(self.event.device(), Arc::downgrade(&waiter))?;
        self.waiter = Some(waiter);
        Poll::Pending
    }
}

/// What `hccl` needs of a completion.
pub trait CompletionExt {
    /// Tells `owner` if this is dropped before its outcome or its event was taken.
    fn on_cancel(self, owner: Arc<dyn OnCancel>, token: u64) -> Self;
}

impl CompletionExt for Completion {
    fn on_cancel(mut self, owner: Arc<dyn OnCancel>, token: u64) -> Self {
        self.on_cancel = Some((owner, token));
        self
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
            .field("timeout", &self.deadline.timeout())
            .finish_non_exhaustive()
    }
}

/// Whether `event` is complete. It fails once `deadline` has passed and the peers have said why.
fn poll_until(event: &Event, deadline: Deadline, release: Release) -> Result<bool> {
    let is_complete = event.poll(release)?;
    if !is_complete && deadline.passed() && event.can_expire() {
        return event.expire(deadline.timeout(), release).map(|()| true);
    }
    Ok(is_complete)
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        Completion {
            deadline: Deadline::after(self.timeout()),
            event: self,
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
        if outcome.is_ok() {
            trace_hooks::waited(&self.event);
        }
        Poll::Ready(outcome.map_err(crate::Error::seen))
    }
}

impl Waiter {
    /// Wakes the future if its wait is over, and says whether it is.
    pub(crate) fn poll(&self) -> bool {
        let outcome = match poll_until(&self.event, self.deadline, Release::Background) {
            Ok(false) => match self.cancel.as_ref().map(CancelToken::check) {
                Some(failed @ Err(_)) => failed,
                _ => return false,
            },
            outcome => outcome.map(drop),
        };
        let state = std::mem::replace(&mut *self.state.lock(), State::Ready(outcome));
        if let State::Pending(waker) = state {
            wake(waker);
        }
        true
    }
}
