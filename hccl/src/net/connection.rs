//! A connection in service: a thread keeps its heartbeat and queues what arrives.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker},
    thread::{self, JoinHandle},
};

use parking_lot::{Condvar, Mutex};

use super::{Address, LastHeard, Transport};
use crate::{Error, ErrorKind, Result};
use acl::internal::{Deadline, FirstError, prelude::*, wake};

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
    inbox: Mutex<Inbox<M>>,
    /// Set only while `inbox` is locked, so that a receiver cannot miss the wake-up.
    failure: FirstError,
    changed: Condvar,
}

#[derive(Debug)]
struct Inbox<M> {
    messages: VecDeque<M>,
    wakers: Vec<Waker>,
    /// The earliest deadline among the wakers.
    wake_at: Option<Deadline>,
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
            inbox: Mutex::new(Inbox {
                messages: VecDeque::new(),
                wakers: Vec::new(),
                wake_at: None,
            }),
            failure: FirstError::default(),
            changed: Condvar::new(),
        });
        let served = Arc::clone(&shared);
        let serve = move || {
            let Err(error) = served.serve(filter);
            let error = served.fail(error);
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
        self.shared.failure.check()
    }

    /// Ends the connection with `cause`, unless it has ended, and closes the socket.
    pub(crate) fn close(&self, cause: Error) {
        self.fail(cause);
        self.shared.transport.socket().shut_down();
    }

    /// Like [`close`](Self::close), with the socket left open.
    pub(crate) fn fail(&self, cause: Error) {
        self.shared.fail(cause);
    }

    /// Whether the peer has closed its end, or died. Call it before [`close`](Self::close).
    pub(crate) fn is_closed_by_peer(&self) -> bool {
        self.shared.transport.socket().is_closed()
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
            _ => self.shared.fail(error),
        })
    }

    /// The next message, or `None` if none has come by the deadline.
    pub(crate) fn recv(&self, deadline: Deadline) -> Result<Option<M>> {
        let shared = &*self.shared;
        let idle =
            |inbox: &mut Inbox<M>| inbox.messages.is_empty() && shared.failure.get().is_none();
        let mut inbox = shared.inbox.lock();
        shared
            .changed
            .wait_while_for(&mut inbox, idle, deadline.remaining());
        shared.take(&mut inbox)
    }

    /// Like [`recv`](Self::recv), for a future on any executor. The connection's thread wakes it at
    /// the deadline, at most half a heartbeat interval late.
    pub(crate) fn poll_recv(
        &self,
        context: &Context<'_>,
        deadline: Deadline,
    ) -> Poll<Result<Option<M>>> {
        let mut inbox = self.shared.inbox.lock();
        let outcome = self.shared.take(&mut inbox);
        if !matches!(outcome, Ok(None)) || deadline.passed() {
            return Poll::Ready(outcome);
        }
        inbox.wake_at = Some(
            inbox
                .wake_at
                .map_or(deadline, |wake_at| wake_at.min(deadline)),
        );
        if !inbox
            .wakers
            .iter()
            .any(|waker| waker.will_wake(context.waker()))
        {
            inbox.wakers.push(context.waker().clone());
        }
        Poll::Pending
    }
}

impl<M> Shared<M> {
    /// The next message. The failure is reported only after the messages that arrived before it.
    fn take(&self, inbox: &mut Inbox<M>) -> Result<Option<M>> {
        match inbox.messages.pop_front() {
            Some(message) => Ok(Some(message)),
            None => self.failure.check().map(|()| None),
        }
    }

    fn serve(&self, filter: impl Fn(&M) -> Result<bool>) -> Result<std::convert::Infallible> {
        let socket = self.transport.socket();
        loop {
            self.failure.check()?;
            if let Some(message) = self.transport.receive()?
                && filter(&message).map_err(|why| socket.refuse(format!("was refused: {why}")))?
            {
                self.update(|inbox| inbox.messages.push_back(message));
            }
            if self.inbox.lock().wake_at.is_some_and(Deadline::passed) {
                self.update(|_| ());
            }
        }
    }

    /// Ends the connection, and returns the first failure.
    fn fail(&self, error: Error) -> Error {
        self.update(|_| self.failure.set(&error).clone())
    }

    fn update<T>(&self, change: impl FnOnce(&mut Inbox<M>) -> T) -> T {
        let mut inbox = self.inbox.lock();
        let outcome = change(&mut inbox);
        let wakers = std::mem::take(&mut inbox.wakers);
        inbox.wake_at = None;
        drop(inbox);
        self.changed.notify_all();
        wakers.into_iter().for_each(wake);
        outcome
    }
}

impl<M> Drop for Connection<M> {
    fn drop(&mut self) {
        self.shared.fail(Error::new(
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
