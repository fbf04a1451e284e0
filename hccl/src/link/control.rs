//! The control channel of a connected link: its heartbeat, its notifications and its closing.
//!
//! Unbinding a region does not stop the peer from writing it, and deregistering it breaks a
//! transfer that the peer has in flight. So each end sends `Goodbye` when its own transfers are
//! done, and the end that closes waits for the peer's. An end that fails closes its socket only
//! after its transfers have stopped, so a closed socket means the same as a `Goodbye`.
//!
//! Three kinds of thread meet here. The program's threads queue a [`Job`] or read notifications.
//! The connection's thread reads the socket and keeps the heartbeat. The [`Worker`] waits for
//! transfers and sends notifications and the goodbye, in the order of its jobs.
//!
//! The tokens, `signal` and `awaited` only tell the mock's trace what precedes what. They block
//! nothing, and the protocol does not depend on them.

use std::{
    mem,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    task::{Context, Poll},
    thread::JoinHandle,
    time::Duration,
};

use acl::internal::{
    Deadline, Group,
    prelude::*,
    quietly, spawn_named,
    trace_hooks::{self, awaited, signal},
};
use serde::{Deserialize, Serialize};

use super::{
    Link, LinkBuilder,
    queue::{Position, Queue},
    raw::RawComm,
    trace::MessageId,
};
use crate::{
    Error, ErrorKind, Result,
    net::{Address, Connection, Transport},
};

/// How much of one end's notifications the other may leave unread.
const MAX_UNREAD: u64 = 32 << 20;
/// What a notification counts for, beside its bytes.
const NOTIFICATION_OVERHEAD: u64 = 64;
/// How often the worker looks for the failure of a transfer that nobody waits for.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// What the two ends tell each other. A [`Transport`] of another protocol translates it.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Notification {
        token: MessageId,
        bytes: Vec<u8>,
    },
    /// The total size of the notifications that the sender's program has read.
    Read {
        total: u64,
    },
    /// The sender's transfers are done, and it starts no more.
    Goodbye {
        token: MessageId,
    },
}

/// Work for the link's worker thread. It involves waiting for transfers, which would delay the
/// heartbeat if the connection's thread did it.
enum Job {
    /// Send this notification when the queue has reached the position.
    Notify(Position, MessageId, Message),
    /// The peer has said goodbye.
    PeerGoodbye(MessageId),
    /// The program closes the link.
    Close,
    /// The queue has recorded a failure.
    Fail(Error),
}

/// Running totals of the sizes of notifications, which keep the unread ones below `MAX_UNREAD`.
#[derive(Default)]
struct FlowControl {
    sent: AtomicU64,
    read_by_peer: AtomicU64,
    arrived: AtomicU64,
    read: AtomicU64,
}

pub(super) struct Control {
    connection: Arc<Connection<Message>>,
    flow: Arc<FlowControl>,
    jobs: Sender<Job>,
    worker: JoinHandle<Result<()>>,
    /// The token of our goodbye.
    goodbye: MessageId,
    /// The token of the peer's goodbye, once it has come.
    peer_goodbye: Arc<OnceLock<MessageId>>,
}

/// Orders the program after the peer's transfers, if the peer has said that they are done.
fn trace_goodbye(token: &OnceLock<MessageId>) {
    if let Some(&token) = token.get() {
        awaited(token);
    }
}

pub(super) fn size_of_notification(bytes: &[u8]) -> Result<u64> {
    match bytes.len() {
        len @ ..=Link::MAX_NOTIFICATION => Ok(len as u64 + NOTIFICATION_OVERHEAD),
        len => Err(Error::invalid(format!(
            "a notification of {len} bytes is above the limit of {}; put large data in a region",
            Link::MAX_NOTIFICATION
        ))),
    }
}

impl FlowControl {
    /// Counts a notification that is about to be sent, if the peer has room for it.
    fn reserve(&self, size: u64) -> Result<()> {
        let limit = self.read_by_peer.load(SeqCst).saturating_add(MAX_UNREAD);
        let add = |sent| Some(sent + size).filter(|&sent| sent <= limit);
        self.sent
            .fetch_update(SeqCst, SeqCst, add)
            .map(drop)
            .map_err(|_| {
                let message = format!(
                    "the peer has yet to read {} MiB of notifications; call again once it has \
                     read some",
                    MAX_UNREAD >> 20
                );
                Error::new(ErrorKind::NotReady, message)
            })
    }

    /// Counts a notification that has arrived.
    fn admit(&self, size: u64) -> Result<()> {
        let arrived = self.arrived.fetch_add(size, SeqCst) + size;
        if arrived > self.read.load(SeqCst) + MAX_UNREAD {
            return Err(Error::invalid(
                "it sent more notifications than there is room for",
            ));
        }
        Ok(())
    }
}

impl Control {
    pub(super) fn start(
        options: &LinkBuilder,
        transport: Box<dyn Transport<Message>>,
        comm: RawComm,
        group: Group,
        rank: usize,
    ) -> Result<(Self, Arc<Queue>)> {
        let goodbye = MessageId::new()?;
        let peer_goodbye = Arc::new(OnceLock::new());
        let (jobs, inbox) = mpsc::channel();
        let failures = jobs.clone();
        let on_failure = move |cause: &Error| drop(failures.send(Job::Fail(cause.clone())));
        let queue = Queue::new(comm, group, rank, options.timeout, on_failure)?;
        let flow = Arc::new(FlowControl::default());
        // It runs on the connection's thread, and says whether to keep a message for `recv`.
        let filter = {
            let jobs = jobs.clone();
            let flow = flow.clone();
            let peer_goodbye = peer_goodbye.clone();
            move |message: &Message| {
                match message {
                    Message::Notification { bytes, .. } => {
                        flow.admit(size_of_notification(bytes)?)?
                    }
                    Message::Read { total } => _ = flow.read_by_peer.fetch_max(*total, SeqCst),
                    Message::Goodbye { token } => {
                        let _ = peer_goodbye.set(*token);
                        let _ = jobs.send(Job::PeerGoodbye(*token));
                    }
                }
                Ok(matches!(message, Message::Notification { .. }))
            }
        };
        let failing = queue.clone();
        let on_loss = move |cause: &Error| drop(quietly(|| failing.abort(cause.clone())));
        let connection = Connection::start(transport, filter, on_loss)?;
        if let Some(last_heard) = connection.last_heard() {
            queue
                .monitor
                .set_peer(connection.peer().clone(), last_heard);
        }
        let connection = Arc::new(connection);
        let worker = Worker {
            connection: connection.clone(),
            queue: queue.clone(),
            inbox,
            peer_timeout: options.peer_timeout,
            has_peer_goodbye: false,
            goodbye,
        };
        let run = move || trace_hooks::internal(|| quietly(|| worker.run()));
        let worker = spawn_named("hccl-link", run)?;
        let control = Self {
            connection,
            flow,
            jobs,
            worker,
            goodbye,
            peer_goodbye,
        };
        Ok((control, queue))
    }

    pub(super) fn peer(&self) -> &Address {
        self.connection.peer()
    }

    pub(super) fn notify(&self, queue: &Queue, bytes: &[u8]) -> Result<()> {
        let size = size_of_notification(bytes)?;
        let token = MessageId::new()?;
        let bytes = bytes.to_vec();
        let message = Message::Notification { token, bytes };
        self.connection.validate(&message)?;
        // The job is sent under the queue's lock. `send_goodbye` takes that lock to refuse further
        // work, and then reads the remaining jobs, so it cannot miss this one.
        queue.with_current_position(|position| {
            self.flow.reserve(size)?;
            signal(token);
            let _ = self.jobs.send(Job::Notify(position, token, message));
            Ok(())
        })
    }

    pub(super) fn recv(&self, deadline: Deadline) -> Result<Option<Vec<u8>>> {
        Ok(self
            .connection
            .recv(deadline)?
            .map(|message| self.deliver(message)))
    }

    pub(super) fn poll_recv(
        &self,
        context: &Context<'_>,
        deadline: Deadline,
    ) -> Poll<Result<Option<Vec<u8>>>> {
        let received = self.connection.poll_recv(context, deadline);
        received.map_ok(|message| message.map(|message| self.deliver(message)))
    }

    /// Counts a notification as read, and gives its bytes.
    fn deliver(&self, message: Message) -> Vec<u8> {
        let Message::Notification { token, bytes } = message else {
            unreachable!("the other messages are filtered out");
        };
        self.flow
            .read
            .fetch_add(bytes.len() as u64 + NOTIFICATION_OVERHEAD, SeqCst);
        self.connection.post(|| Message::Read {
            total: self.flow.read.load(SeqCst),
        });
        awaited(token);
        bytes
    }

    /// Call it when the program is told that the link has ended.
    pub(super) fn trace_end(&self) {
        trace_goodbye(&self.peer_goodbye);
    }

    /// Finishes the queued transfers and notifications, and exchanges goodbyes with the peer.
    pub(super) fn close(self) -> Result<()> {
        signal(self.goodbye);
        let _ = self.jobs.send(Job::Close);
        let outcome = self.worker.join();
        trace_goodbye(&self.peer_goodbye);
        outcome.unwrap_or_else(|payload| Err(Error::panicked(&*payload)))
    }
}

struct Worker {
    connection: Arc<Connection<Message>>,
    queue: Arc<Queue>,
    inbox: Receiver<Job>,
    peer_timeout: Duration,
    has_peer_goodbye: bool,
    goodbye: MessageId,
}

impl Worker {
    /// Runs until the link ends. It succeeds if our transfers have landed, and the peer's are over.
    fn run(mut self) -> Result<()> {
        let mut outcome = self.serve();
        if let Err(error) = &outcome {
            self.queue.wait_for_transfers_before_failure();
            if let Err(stop_error) = self.queue.stop(error.clone()) {
                // A closed socket would tell the peer that our transfers have stopped. Dropping the
                // connection closes it, so the connection is leaked.
                self.connection.fail(error.clone());
                mem::forget(self.connection);
                return Err(stop_error.with_hint("the link's transfers may still run"));
            }
        }
        if !self.has_peer_goodbye && !self.connection.is_closed_by_peer() {
            outcome = outcome.map_err(|error| {
                error.with_hint(
                    "the peer may still write into the link's regions, so call \
                     `Region::deregister` before you reuse their memory; that ends their other \
                     links too",
                )
            });
        }
        if let Err(cause) = self.queue.check() {
            self.connection.close(cause);
        }
        outcome
    }

    fn serve(&mut self) -> Result<()> {
        loop {
            match self.inbox.recv_timeout(PROBE_INTERVAL) {
                Ok(Job::Notify(position, token, message)) => {
                    self.send_notification(&position, token, &message)?
                }
                Ok(Job::PeerGoodbye(token)) => {
                    self.note_peer_goodbye(token);
                    let closed = format!("the peer at {} closed the link", self.connection.peer());
                    return self.send_goodbye(Error::new(ErrorKind::Disconnected, closed));
                }
                Ok(Job::Close) => {
                    self.send_goodbye(Error::intended("the link was closed"))?;
                    return self.wait_for_goodbye();
                }
                Ok(Job::Fail(cause)) => return Err(self.queue.check().err().unwrap_or(cause)),
                // A failure that this finds arrives as a job, so earlier notifications still go
                // out.
                Err(_) => _ = self.queue.probe(),
            }
        }
    }

    fn wait_for_position(&self, position: &Position) -> Result<()> {
        let landed = position.event.synchronize();
        landed.map_err(|error| self.queue.fail_wait(position, error))
    }

    fn send_notification(
        &self,
        position: &Position,
        token: MessageId,
        message: &Message,
    ) -> Result<()> {
        self.wait_for_position(position)?;
        signal(token);
        self.connection.send(message)
    }

    fn note_peer_goodbye(&mut self, goodbye: MessageId) {
        self.has_peer_goodbye = true;
        awaited(goodbye);
    }

    /// Refuses later work with `cause`, finishes what was accepted, and then tells the peer.
    fn send_goodbye(&mut self, cause: Error) -> Result<()> {
        let last = self.queue.stop_accepting(cause)?;
        // Notifications may have been accepted while the peer's goodbye was on its way.
        let later: Vec<_> = self.inbox.try_iter().collect();
        for job in later {
            match job {
                Job::Notify(position, token, message) => {
                    self.send_notification(&position, token, &message)?
                }
                Job::PeerGoodbye(token) => self.note_peer_goodbye(token),
                Job::Close | Job::Fail(_) => {}
            }
        }
        self.wait_for_position(&last)?;
        let token = self.goodbye;
        signal(token);
        // A peer that has gone already needs no answer.
        let _ = self.connection.send(&Message::Goodbye { token });
        Ok(())
    }

    fn wait_for_goodbye(&mut self) -> Result<()> {
        let deadline = Deadline::after(self.peer_timeout);
        while !self.has_peer_goodbye {
            // The connection queues a goodbye before it records its loss. So checking it first, and
            // the jobs second, misses no goodbye.
            let connected = self.connection.check();
            let wait = if connected.is_ok() {
                deadline.remaining()
            } else {
                Duration::ZERO
            };
            match (self.inbox.recv_timeout(wait), connected) {
                (Ok(Job::PeerGoodbye(token)), _) => self.note_peer_goodbye(token),
                (Ok(_), _) => {}
                (Err(_), Err(_)) if self.connection.is_closed_by_peer() => break,
                (Err(_), Err(lost)) => return Err(lost),
                (Err(_), Ok(())) => {
                    let message = format!(
                        "the peer's transfers did not finish within {:?} of closing the link",
                        self.peer_timeout
                    );
                    return Err(Error::new(ErrorKind::Timeout, message));
                }
            }
        }
        Ok(())
    }
}
