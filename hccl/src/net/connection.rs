//! A connection in service: a thread keeps its heartbeat and queues what arrives.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, PoisonError},
    task::{Context, Poll, Waker},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Address, Channel, Header, Pulse, Socket,
    frame::{self, Frame, Reader},
    lock,
    socket::poll,
};
use crate::{Error, ErrorKind, Result};
use acl::internal::{Deadline, prelude::*, wake};

/// A connection that carries messages of type `M` both ways, and notices a dead or frozen peer.
///
/// Every method takes `&self`. The first failure is final; messages that arrived before it can
/// still be received. The socket stays open until [`hang_up`](Self::hang_up). Dropping closes the
/// connection and never waits for the peer.
#[derive(Debug)]
pub(crate) struct Connection<M> {
    shared: Arc<Shared<M>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared<M> {
    socket: Socket,
    limit: u32,
    patience: Duration,
    /// Held while a frame is written.
    writing: Mutex<()>,
    /// A message for the connection's thread to send.
    posted: Mutex<Option<M>>,
    inbox: Mutex<Inbox<M>>,
    changed: Condvar,
}

#[derive(Debug)]
struct Inbox<M> {
    messages: VecDeque<M>,
    failure: Option<Error>,
    wakers: Vec<Waker>,
    /// The earliest deadline among the wakers.
    alarm: Option<Deadline>,
}

impl<M> Inbox<M> {
    fn take(&mut self) -> Option<Result<M>> {
        let message = self.messages.pop_front().map(Ok);
        message.or_else(|| self.failure.clone().map(Err))
    }
}

impl<M: Serialize + DeserializeOwned + Send + 'static> Connection<M> {
    /// Starts the heartbeat. A peer that is silent for `patience` counts as dead.
    ///
    /// Both closures run on the connection's thread. `screen` says whether to queue a message, or
    /// refuses it, which is the only bound on the queue. `on_failure` runs once, when the peer is
    /// lost or misbehaves, but not for a connection that is dropped first.
    pub(crate) fn start(
        channel: Channel,
        patience: Duration,
        screen: impl Fn(&M) -> Result<bool> + Send + 'static,
        on_failure: impl FnOnce(&Error) + Send + 'static,
    ) -> Result<Self> {
        let Channel {
            socket,
            reader,
            limit,
        } = channel;
        let shared = Arc::new(Shared {
            socket,
            limit,
            patience,
            writing: Mutex::new(()),
            posted: Mutex::new(None),
            inbox: Mutex::new(Inbox {
                messages: VecDeque::new(),
                failure: None,
                wakers: Vec::new(),
                alarm: None,
            }),
            changed: Condvar::new(),
        });
        let served = Arc::clone(&shared);
        let serve = move || {
            let Err(error) = served.serve(reader, screen);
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
        self.shared.socket.peer()
    }

    /// The failure that ended the connection, if one has.
    pub(crate) fn check(&self) -> Result<()> {
        lock(&self.shared.inbox).failure.clone().map_or(Ok(()), Err)
    }

    /// Ends the connection with `cause`, unless it has ended, and closes the socket.
    pub(crate) fn hang_up(&self, cause: Error) {
        self.fall_silent(cause);
        self.shared.socket.shut_down();
    }

    /// Like [`hang_up`](Self::hang_up), with the socket left open.
    pub(crate) fn fall_silent(&self, cause: Error) {
        self.shared.fail(cause);
    }

    /// Whether the peer has closed its end, or died. Ask before hanging up.
    pub(crate) fn is_closed_by_peer(&self) -> bool {
        self.shared.socket.is_closed()
    }

    /// Has the connection's thread send a message soon, in place of any that is still waiting.
    pub(crate) fn post(&self, message: impl FnOnce() -> M) {
        let mut posted = lock(&self.shared.posted);
        *posted = Some(message());
    }

    /// Sends a message. It blocks only while the peer's buffers are full, and at most `patience`.
    pub(crate) fn send(&self, message: &M) -> Result<()> {
        self.check()?;
        let frame = frame::encode(message, self.shared.limit)?;
        let _writing = lock(&self.shared.writing);
        self.shared
            .write(&frame)
            .map_err(|error| self.shared.fail(error))
    }

    /// The next message, or `None` if none has come by the deadline.
    pub(crate) fn recv(&self, deadline: Deadline) -> Result<Option<M>> {
        let idle = |inbox: &mut Inbox<M>| inbox.messages.is_empty() && inbox.failure.is_none();
        let (mut inbox, _) = self
            .shared
            .changed
            .wait_timeout_while(lock(&self.shared.inbox), deadline.remaining(), idle)
            .unwrap_or_else(PoisonError::into_inner);
        inbox.take().transpose()
    }

    /// Like [`recv`](Self::recv), for a future on any executor. The connection's thread keeps the
    /// deadline, to within half a heartbeat.
    pub(crate) fn poll_recv(
        &self,
        context: &Context<'_>,
        deadline: Deadline,
    ) -> Poll<Result<Option<M>>> {
        let mut inbox = lock(&self.shared.inbox);
        let outcome = inbox.take();
        if outcome.is_some() || deadline.passed() {
            return Poll::Ready(outcome.transpose());
        }
        inbox.alarm = Some(inbox.alarm.map_or(deadline, |alarm| alarm.min(deadline)));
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
    fn serve(
        &self,
        mut reader: Reader,
        screen: impl Fn(&M) -> Result<bool>,
    ) -> Result<std::convert::Infallible>
    where
        M: Serialize + DeserializeOwned,
    {
        let mut pulse = Pulse::new(self.patience);
        loop {
            lock(&self.inbox).failure.clone().map_or(Ok(()), Err)?;
            let now = Instant::now();
            let mut fds = [PollFd::new(&self.socket, PollFlags::IN)];
            poll(&mut fds, Pulse::INTERVAL / 2);
            if !fds[0].revents().is_empty() {
                pulse.hear(Instant::now());
                if let Some(Frame::Message(message)) = reader.read(&self.socket, self.limit)?
                    && screen(&message)
                        .map_err(|why| self.socket.refuse(format!("was refused: {why}")))?
                {
                    self.update(|inbox| inbox.messages.push_back(message));
                }
            }
            if lock(&self.inbox).alarm.is_some_and(Deadline::passed) {
                self.update(|_| ());
            }
            // A frame that is being written tells the peer as much as a heartbeat would.
            let is_due = pulse.beat(&self.socket, now)?;
            // This thread must go on reading, so it writes only when there is room.
            if (is_due || lock(&self.posted).is_some())
                && let Ok(_writing) = self.writing.try_lock()
                && self.has_room()
            {
                let posted = lock(&self.posted).take();
                match posted {
                    Some(message) => self.write(&frame::encode(&message, self.limit)?)?,
                    None => self.write(&Header::HEARTBEAT.to_bytes())?,
                }
            }
        }
    }

    fn has_room(&self) -> bool {
        let mut fds = [PollFd::new(&self.socket, PollFlags::OUT)];
        poll(&mut fds, Duration::ZERO);
        !fds[0].revents().is_empty()
    }

    fn write(&self, frame: &[u8]) -> Result<()> {
        let written = self.socket.write_all(frame, Deadline::after(self.patience));
        written.map_err(|error| error.with_kind(ErrorKind::Disconnected))
    }

    /// Ends the connection, and returns the first failure.
    fn fail(&self, error: Error) -> Error {
        self.update(|inbox| inbox.failure.get_or_insert(error).clone())
    }

    fn update<T>(&self, change: impl FnOnce(&mut Inbox<M>) -> T) -> T {
        let mut inbox = lock(&self.inbox);
        let outcome = change(&mut inbox);
        let wakers = std::mem::take(&mut inbox.wakers);
        inbox.alarm = None;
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
        self.shared.socket.shut_down();
        // `on_failure` may drop the last owner, on the connection's own thread.
        let is_other = |thread: &mut JoinHandle<()>| thread.thread().id() != thread::current().id();
        if let Some(thread) = self.thread.take_if(is_other)
            && thread.join().is_err()
        {
            tracing::error!("a connection's thread panicked");
        }
    }
}
