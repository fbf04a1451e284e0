//! The program's handles on a request.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use acl::internal::{Deadline, prelude::*};

use super::{
    progress::{Progress, State},
    scheduler::Commands,
};
use crate::{Error, ErrorKind, Result};

/// A transfer that succeeds, fails or is cancelled alone, from [`Link::request`](super::Link::request).
/// Wait for it, poll it, or `.await` it or a reference to it, on any executor.
///
/// Success means that its data has landed, and that its memory is free for other uses. After an
/// error its destination is undefined, and **its memory stays in use until it has
/// [`drained`](Self::drained)**.
///
/// Dropping it cancels it.
#[must_use = "dropping a request cancels it"]
pub struct Request {
    progress: Arc<Progress>,
    commands: Commands,
}

fn outcome(state: &State) -> Option<Result<()>> {
    state.outcome.clone()
}

fn drained(state: &State) -> Option<()> {
    state.is_drained.then_some(())
}

impl Request {
    pub(super) fn new(progress: Arc<Progress>, commands: Commands) -> Self {
        Self { progress, commands }
    }

    /// Blocks until the data has landed.
    ///
    /// # Errors
    /// - `Cancelled`, or `Timeout` at its deadline. The link and its other requests go on.
    /// - The error of work that it waited for, or `NotReady` if the peer had no room for its
    ///   notification. The link goes on too, except with a HIXL server, which cannot say that it
    ///   has no room: a notification that it does not acknowledge fails the link.
    /// - The link's failure, which [`Link::check`](super::Link::check) then gives as well.
    pub fn wait(&self) -> Result<()> {
        let mut deadline = self.progress.deadline;
        loop {
            if let Some(outcome) = self.progress.wait(deadline, outcome) {
                return self.deliver(outcome);
            }
            self.progress.expire_if_due();
            // If its data has landed meanwhile, only its notification is still to be sent.
            deadline = Deadline::after(Duration::from_secs(1));
        }
    }

    /// Whether the data has landed. It does not block, and fails as [`wait`](Self::wait) does.
    pub fn query(&self) -> Result<bool> {
        self.progress.expire_if_due();
        let outcome = self.progress.read(outcome);
        outcome.map_or(Ok(false), |it| self.deliver(it).map(|()| true))
    }

    /// Withholds the batches that have not been sent, and its notification, and ends the waits for
    /// it. It does not block. It returns false if the request had landed or failed already.
    pub fn cancel(&self) -> bool {
        let is_cancelled = self.progress.cancel("it was cancelled");
        if is_cancelled {
            self.commands.wake();
        }
        is_cancelled
    }

    /// Tells when its memory is safe to reuse, whatever its outcome. It outlives the request.
    pub fn drained(&self) -> Drained {
        Drained(self.progress.clone())
    }

    fn deliver(&self, outcome: Result<()>) -> Result<()> {
        outcome
            .inspect(|()| self.progress.trace_drained())
            .map_err(Error::seen)
    }
}

impl Future for &Request {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let polled = self.progress.poll(context, outcome);
        polled.map(|outcome| self.deliver(outcome))
    }
}

impl Future for Request {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut &*self).poll(context)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("outcome", &self.progress.read(outcome))
            .finish_non_exhaustive()
    }
}

/// The moment from which a [`Request`] reads and writes no more memory.
///
/// On a healthy link that is when its batches in flight have landed. If the link fails with some in
/// flight, it is when both ends are known to have stopped. **Against a peer that is frozen or cut
/// off, it comes only with the fence:** [`Region::deregister`](super::Region::deregister) of the
/// regions that the request used. So as a future it has no deadline.
///
/// The fence frees only this end's memory. A peer that was carrying out a push may still be copying
/// from its staging into its own blocks, so it must drop its link before it reuses them.
#[derive(Clone)]
#[must_use = "only this tells when the memory can be reused"]
pub struct Drained(Arc<Progress>);

impl Drained {
    /// Whether the memory is safe to reuse. It does not block.
    pub fn query(&self) -> bool {
        self.wait_until(Deadline::after(Duration::ZERO))
    }

    /// Whether it now waits for nothing but the fence.
    pub fn needs_fence(&self) -> bool {
        self.0.read(|state| state.needs_fence)
    }

    /// Blocks until the memory is safe to reuse.
    ///
    /// # Errors
    /// `Timeout`, which says whether the fence is needed. It can be waited for again.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        if self.wait_until(Deadline::after(timeout)) {
            return Ok(());
        }
        let why = if self.needs_fence() {
            "its link has failed, and the peer has not confirmed that it has stopped; call \
             `Region::deregister` on its regions, which ends their other links too"
        } else {
            "wait again"
        };
        let message = format!("a request's memory was still in use after {timeout:?}; {why}");
        Err(Error::new(ErrorKind::Timeout, message))
    }

    fn wait_until(&self, deadline: Deadline) -> bool {
        let waited = self.0.wait(deadline, drained);
        waited.inspect(|()| self.0.trace_drained()).is_some()
    }
}

impl Future for Drained {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let polled = self.0.poll(context, drained);
        polled.map(|()| self.0.trace_drained())
    }
}

impl fmt::Debug for Drained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drained")
            .field("is_drained", &self.0.read(|state| state.is_drained))
            .field("needs_fence", &self.needs_fence())
            .finish()
    }
}
