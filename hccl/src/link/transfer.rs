//! The completion of a put or a get.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use acl::{Completion, Event, internal::prelude::*};

use super::queue::{Queue, Ticket};
use crate::Result;

/// A transfer that is queued. Wait for it, poll it, or `.await` it on any executor.
///
/// Success means that its data, and that of every earlier transfer on its link, has landed, and
/// that the work which they waited for has succeeded.
///
/// After an error **all of its destination is undefined**, and its link has failed. A deadline that
/// passes is such an error: it runs from when the transfer was queued. Drop the link before you use
/// that memory again, since discarded work takes a moment to stop.
///
/// Dropping it cancels only the wait. The work goes on, and keeps its memory.
#[must_use = "only this tells whether the data arrived; after a failure the destination is garbage"]
pub struct Transfer {
    /// What a pending future waits for.
    pending: Option<Completion>,
    ticket: Ticket,
    queue: Arc<Queue>,
    start: Instant,
    timeout: Duration,
}

impl Transfer {
    pub(super) fn new(queue: &Arc<Queue>, ticket: Ticket) -> Self {
        Self {
            pending: None,
            ticket,
            queue: queue.clone(),
            start: Instant::now(),
            timeout: queue.state().timeout(),
        }
    }

    /// Sets the deadline, in place of the link's.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self.pending = None;
        self
    }

    /// Blocks until the data has landed.
    pub fn wait(self) -> Result<()> {
        self.judge(self.completion().wait())
    }

    /// Whether the data has landed. It does not block.
    pub fn query(&self) -> Result<bool> {
        self.judge(self.completion().query())
    }

    /// An event behind the transfer, for a stream that computes on its data to wait for.
    ///
    /// If the transfer fails, that stream's later work never runs, and the stream fails too.
    pub fn record(&self) -> Result<Event> {
        self.queue.bridge(&self.ticket).map_err(|error| {
            let failure = self.judge(self.ticket.event.query()).err();
            failure.unwrap_or(error).in_call("record")
        })
    }

    /// The link's own event behind it, for which only our streams can wait.
    pub(crate) fn event(&self) -> &Event {
        &self.ticket.event
    }

    fn completion(&self) -> Completion {
        let remaining = self.timeout.saturating_sub(self.start.elapsed());
        self.event().into_future().with_timeout(remaining)
    }

    /// Any failure of a wait is the link's.
    fn judge<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.queue.fail_transfer(error))
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut completion = self.pending.take().unwrap_or_else(|| self.completion());
        let polled = Pin::new(&mut completion).poll(context);
        self.pending = Some(completion);
        polled.map(|outcome| self.judge(outcome))
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("landed", &self.event().is_known_complete())
            .finish_non_exhaustive()
    }
}
