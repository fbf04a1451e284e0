//! The completion of a put or a get.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use acl::{Completion, Event};

use super::queue::{Queue, Ticket, spoiled};
use crate::{Result, net::Deadline};

/// A transfer that is queued. Wait for it, poll it, or `.await` it on any executor.
///
/// Success means that its data, and that of every earlier transfer on its link, has landed.
///
/// After an error **all of its destination is undefined**, and its link has failed. A deadline that
/// passes is such an error: it runs from when the transfer was queued. Drop the link before you use
/// that memory again, since discarded work takes a moment to stop.
///
/// Dropping it cancels only the wait. The work goes on, and keeps its memory.
#[must_use = "only this tells whether the data arrived; after a failure the destination is garbage"]
pub struct Transfer {
    /// What a pending future waits for.
    alarm: Option<Completion>,
    ticket: Ticket,
    queue: Arc<Queue>,
    start: Instant,
    timeout: Duration,
}

impl Transfer {
    pub(super) fn new(queue: &Arc<Queue>, ticket: Ticket) -> Self {
        Self {
            alarm: None,
            ticket,
            queue: queue.clone(),
            start: Instant::now(),
            timeout: queue.endpoint().timeout(),
        }
    }

    /// Sets the deadline, in place of the link's.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self.alarm = None;
        self
    }

    /// Blocks until the data has landed.
    pub fn wait(self) -> Result<()> {
        self.block()
    }

    /// Whether the data has landed. It does not block.
    pub fn query(&self) -> Result<bool> {
        match self.remaining().is_zero() {
            true => self.block().map(|()| true),
            false => self.queue.poll(&self.ticket).map_err(spoiled),
        }
    }

    /// An event behind the transfer, for a stream that computes on its data to wait for.
    ///
    /// An event does not tell success from failure. Keep no result until the transfer has said so.
    /// If it fails, a stream that waits for it may have to be aborted.
    pub fn record(&self) -> Result<Event> {
        self.ticket.lane.stream.record()
    }

    /// The stream that it runs on.
    pub(crate) fn stream(&self) -> &acl::Stream {
        &self.ticket.lane.stream
    }

    fn block(&self) -> Result<()> {
        let deadline = Deadline::after(self.remaining());
        self.queue.wait(&self.ticket, deadline).map_err(spoiled)
    }

    fn remaining(&self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed())
    }

    fn poll_alarm(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let remaining = self.remaining();
        let alarm = match &mut self.alarm {
            Some(alarm) => alarm,
            none => none.insert(
                self.ticket
                    .lane
                    .stream
                    .completion()?
                    .with_timeout(remaining),
            ),
        };
        Pin::new(alarm).poll(context)
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        // An alarm that has missed the deadline knows the cause.
        if self.alarm.is_none() && self.query()? {
            return Poll::Ready(Ok(()));
        }
        let rung = ready!(self.poll_alarm(context));
        self.alarm = None;
        match rung {
            Err(error) if !self.queue.is_confirmed(&self.ticket) => {
                Poll::Ready(Err(spoiled(self.queue.fail(error))))
            }
            _ => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Transfer"))
            .field("landed", &self.queue.is_confirmed(&self.ticket))
            .finish_non_exhaustive()
    }
}
