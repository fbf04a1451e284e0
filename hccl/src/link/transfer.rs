//! The completion of a put or a get.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use acl::{
    Completion, Event,
    internal::{Deadline, prelude::*},
};

use super::queue::{Position, Queue};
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
    position: Position,
    queue: Arc<Queue>,
    deadline: Deadline,
}

impl Transfer {
    pub(super) fn new(queue: &Arc<Queue>, position: Position) -> Self {
        Self {
            pending: None,
            position,
            queue: queue.clone(),
            deadline: Deadline::after(queue.state().timeout()),
        }
    }

    /// Sets the deadline, in place of the link's.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.deadline = self.deadline.with_timeout(timeout);
        self.pending = None;
        self
    }

    /// Blocks until the data has landed.
    ///
    /// # Errors
    /// `Timeout` at the deadline, `Disconnected` if the peer is lost, or the error of the transfer
    /// or of the work that it waited for. The link has then failed.
    pub fn wait(self) -> Result<()> {
        self.fail_link_on_error(self.completion().wait())
    }

    /// Whether the data has landed. It does not block.
    pub fn query(&self) -> Result<bool> {
        self.fail_link_on_error(self.completion().query())
    }

    /// An event behind the transfer, for a stream that computes on its data to wait for.
    ///
    /// If the transfer fails, that stream's later work never runs, and the stream fails too.
    pub fn record(&self) -> Result<Event> {
        self.queue.bridge(&self.position).map_err(|error| {
            let failure = self.fail_link_on_error(self.position.event.query()).err();
            failure.unwrap_or(error).in_call("record")
        })
    }

    /// The event after it on the link's stream. It is of the link's context, so only our own
    /// streams can wait for it.
    pub(crate) fn event(&self) -> &Event {
        &self.position.event
    }

    fn completion(&self) -> Completion {
        let remaining = self.deadline.remaining();
        self.event().into_future().with_timeout(remaining)
    }

    /// A wait that fails, even by a timeout, leaves the transfer in an unknown state, so it ends
    /// the link.
    fn fail_link_on_error<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            self.queue.monitor.count_failed_call();
            self.queue.fail_wait(&self.position, error)
        })
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut completion = self.pending.take().unwrap_or_else(|| self.completion());
        let polled = Pin::new(&mut completion).poll(context);
        self.pending = Some(completion);
        polled.map(|outcome| self.fail_link_on_error(outcome))
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("landed", &self.event().is_known_complete())
            .finish_non_exhaustive()
    }
}
