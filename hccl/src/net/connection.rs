//! A connection in service: a thread keeps its heartbeat and queues what arrives.

use std::{
    sync::Arc,
    task::{Context, Poll},
    thread::{self, JoinHandle},
};

use super::{Address, Inbox, LastHeard, Transport};
use crate::{Error, ErrorKind, Result};
use acl::internal::{Deadline, prelude::*};

/// A connection that carries messages of type `M` both ways, and notices a dead or frozen peer.
///
/// Every method takes `&self`. The first failure is final; messages that arrived before it can
/// still be received. The socket stays open until [`close`](Self::close). Dropping closes the
/// connection and never waits for the peer.
#[derive(Debug)]
pub(crate) struct Connection<M> {
    shared: Arc<Shared<M>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared<M> {
    transport: Box<dyn Transport<M>>,
    inbox: Inbox<M>,
}

impl<M: Send + 'static> Connection<M> {
    /// Starts the connection's thread.
    ///
    /// Both closures run on the connection's thread. `filter` says whether to queue a message, or
    /// refuses it, which is the only bound on the queue. `on_failure` runs once, when the peer is
    /// lost or misbehaves, but not for a connection that is dropped first.
    pub(crate) fn start(
        transport: Box<dyn Transport<M>>,
        filter: impl Fn(&M) -> Result<bool> + Send + 'static,
        on_failure: impl FnOnce(&Error) + Send + 'static,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            transport,
            inbox: Inbox::new(),
        });
        let served = Arc::clone(&shared);
        let serve = move || {
            let Err(error) = served.serve(filter);
            let error = served.inbox.fail(error);
            if error.kind() != ErrorKind::Poisoned {
                on_failure(&error);
            }
        };
        let thread = thread::Builder::new()
            .name("hccl-heartbeat".into())
            .spawn(serve)
            .map_err(|error| Error::io("starting a connection's thread", error))?;
        let thread = Some(thread);
        Ok(Self { shared, thread })
    }

    pub(crate) fn peer(&self) -> &Address {
        self.shared.transport.socket().peer()
    }

    pub(crate) fn last_heard(&self) -> Option<LastHeard> {
        self.shared.transport.last_heard()
    }

    /// Fails if the protocol cannot carry `message`.
    pub(crate) fn validate(&self, message: &M) -> Result<()> {
        self.shared.transport.validate(message)
    }

    /// The failure that ended the connection, if one has.
    pub(crate) fn check(&self) -> Result<()> {
        self.shared.inbox.check()
    }

    /// Ends the connection with `cause`, unless it has ended, and closes the socket.
    pub(crate) fn close(&self, cause: Error) {
        self.fail(cause);
        self.shared.transport.socket().shut_down();
    }

    /// Like [`close`](Self::close), but the peer's own closing can still be seen.
    pub(crate) fn close_sending(&self, cause: Error) {
        self.fail(cause);
        self.shared.transport.stop_sending();
    }

    /// Like [`close`](Self::close), with the socket left open.
    pub(crate) fn fail(&self, cause: Error) {
        self.shared.inbox.fail(cause);
    }

    /// Whether the peer has closed its end, or died. Call it before [`close`](Self::close).
    pub(crate) fn is_closed_by_peer(&self) -> bool {
        self.shared.transport.socket().is_closed_by_peer()
    }

    /// Has the connection's thread send a message soon, in place of any that is still waiting.
    pub(crate) fn post(&self, mut message: impl FnMut() -> M) {
        self.shared.transport.post(&mut message);
    }

    /// Sends a message. It blocks only while the peer's buffers are full, and at most `timeout`.
    pub(crate) fn send(&self, message: &M) -> Result<()> {
        self.check()?;
        let sent = self.shared.transport.send(message);
        sent.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => error,
            _ => self.shared.inbox.fail(error),
        })
    }

    /// Whether this is the connection's thread, as it is in a waker.
    pub(crate) fn is_own_thread(&self) -> bool {
        let current = thread::current().id();
        (self.thread.iter()).any(|it| it.thread().id() == current)
    }

    /// The next message, or `None` if none has come by the deadline.
    pub(crate) fn recv(&self, deadline: Deadline) -> Result<Option<M>> {
        self.shared.inbox.recv(deadline)
    }

    /// Like [`recv`](Self::recv), for a future on any executor. The connection's thread wakes it at
    /// the deadline, at most half a heartbeat interval late.
    pub(crate) fn poll_recv(
        &self,
        context: &Context<'_>,
        deadline: Deadline,
    ) -> Poll<Result<Option<M>>> {
        self.shared.inbox.poll_recv(context, deadline)
    }
}

impl<M> Shared<M> {
    fn serve(&self, filter: impl Fn(&M) -> Result<bool>) -> Result<std::convert::Infallible> {
        let socket = self.transport.socket();
        loop {
            self.inbox.check()?;
            if let Some(message) = self.transport.receive()?
                && filter(&message).map_err(|why| socket.refuse(format!("was refused: {why}")))?
            {
                self.inbox.push(message);
            }
            self.inbox.wake_overdue();
        }
    }
}

impl<M> Drop for Connection<M> {
    fn drop(&mut self) {
        self.shared.inbox.fail(Error::new(
            ErrorKind::Poisoned,
            "the connection was dropped",
        ));
        self.shared.transport.socket().shut_down();
        // `on_failure` may drop the last owner, on the connection's own thread.
        let is_other = |thread: &mut JoinHandle<()>| thread.thread().id() != thread::current().id();
        if let Some(thread) = self.thread.take_if(is_other)
            && thread.join().is_err()
        {
            tracing::error!("a connection's thread panicked");
        }
    }
}
