//! A one-sided link that is being made.
//!
//! That blocks for as long as its builder's timeout, and CANN cannot interrupt it. So it runs on a
//! thread, and the call that connects keeps its own deadline.

use std::sync::{
    Arc,
    mpsc::{self, Receiver, RecvTimeoutError},
};

use acl::internal::{Deadline, ThreadState, spawn_named};
use parking_lot::Mutex;

use crate::{
    Error, Result,
    link::{Link, LinkBuilder},
    net::{Channel, Socket},
};

/// Dropping it ends the link without waiting for the peer.
#[derive(Debug)]
pub(super) struct PendingLink {
    /// A second handle to the link's control channel, until the link is taken.
    socket: Option<Arc<Socket>>,
    /// The mutex keeps a `Listener` `Sync`.
    outcome: Mutex<Receiver<Result<Link>>>,
    link: Option<Link>,
}

impl PendingLink {
    /// `leads` must be true at exactly one of the two ends.
    pub(super) fn start(pools: LinkBuilder, channel: Channel, leads: bool) -> Result<Self> {
        let socket = Arc::new(channel.socket().try_clone()?);
        // With no capacity, a link that nobody takes is dropped by the thread.
        let (sender, outcome) = mpsc::sync_channel(0);
        let thread_state = ThreadState::current();
        let span = tracing::Span::current();
        let control = Arc::clone(&socket);
        let run = move || {
            let _span = span.entered();
            let link = thread_state
                .adopt()
                .and_then(|()| pools.over(channel, leads));
            if link.is_err() {
                // The second handle would hide the failure from the peer.
                control.shut_down();
            }
            drop(control);
            let _ = sender.send(link);
        };
        spawn_named("hccl-connect", run)?;
        Ok(Self {
            socket: Some(socket),
            outcome: Mutex::new(outcome),
            link: None,
        })
    }

    /// Waits for the link, and says whether it is made. A timeout loses nothing.
    pub(super) fn wait(&mut self, deadline: Deadline) -> Result<bool> {
        if self.link.is_none() {
            match self.outcome.lock().recv_timeout(deadline.remaining()) {
                Ok(link) => self.link = Some(link?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::other("the thread that makes a link panicked"));
                }
            }
        }
        Ok(self.link.is_some())
    }

    /// The link, if [`wait`](Self::wait) has said that it is made.
    pub(super) fn into_link(mut self) -> Option<Link> {
        let link = self.link.take()?;
        self.socket = None;
        Some(link)
    }
}

impl Drop for PendingLink {
    fn drop(&mut self) {
        if let Some(socket) = &self.socket {
            socket.shut_down();
        }
    }
}
