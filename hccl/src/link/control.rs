//! The control channel of a connected link: its heartbeat, its notifications and its closing.
//!
//! Unbinding a region does not stop the peer from writing it, and deregistering it breaks a
//! transfer that the peer has in flight. So each end sends `Goodbye` when its own transfers are
//! done, and the end that closes waits for the peer's. An end that fails closes its socket only
//! after its transfers have stopped, so a closed socket means the same as a `Goodbye`.
//!
//! Four kinds of thread meet here. The program's threads queue a [`Job`] or read notifications.
//! The connection's thread reads the socket and keeps the heartbeat. The [`Worker`] waits for
//! transfers and sends notifications and the goodbye, in the order of its jobs. The
//! [`Scheduler`] runs the requests, and ends before the goodbye of a link that the program closes.
//!
//! The tokens, `signal` and `awaited` only tell the mock's trace what precedes what. They block
//! nothing, and the protocol does not depend on them.

use std::{
    mem,
    sync::{
        Arc, OnceLock,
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
    LinkBuilder,
    announcer::Announcer,
    delegation::Delegation,
    outbox::{FlowControl, Notification, Outbox},
    queue::{Position, Queue},
    raw::RawComm,
    reach::LinkMemory,
    scheduler::{Commands, Scheduler},
    trace::MessageId,
};
use crate::{
    Error, ErrorKind, Result,
    net::{Address, Connection, Transport},
};

/// How often the worker looks for the failure of a transfer that nobody waits for.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// How often it looks whether the peer has closed its socket, while it waits for that.
const CLOSE_INTERVAL: Duration = Duration::from_millis(2);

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
    Delegation(Delegation),
}

/// Work for the link's worker thread. It involves waiting for transfers, which would delay the
/// heartbeat if the connection's thread did it.
enum Job {
    /// Send this notification when the queue has reached the position.
    Notify(Position, Notification),
    /// The peer has said goodbye.
    PeerGoodbye(MessageId),
    /// The program closes the link.
    Close,
    /// The queue has recorded a failure.
    Fail(Error),
}

pub(super) struct Control {
    outbox: Outbox,
    jobs: Sender<Job>,
    worker: JoinHandle<Result<()>>,
    commands: Commands,
    scheduler: JoinHandle<()>,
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

impl Control {
    pub(super) fn start(
        options: &LinkBuilder,
        transport: Box<dyn Transport<Message>>,
        comm: RawComm,
        group: Group,
        rank: usize,
        memory: Arc<LinkMemory>,
    ) -> Result<(Self, Arc<Queue>)> {
        let goodbye = MessageId::new()?;
        let peer_goodbye = Arc::new(OnceLock::new());
        let (jobs, inbox) = mpsc::channel();
        let failures = jobs.clone();
        let on_failure = move |cause: &Error| drop(failures.send(Job::Fail(cause.clone())));
        let queue = Queue::new(comm, group, rank, options.timeout, on_failure)?;
        let flow = Arc::new(FlowControl::default());
        let (commands, orders) = Commands::new();
        // It runs on the connection's thread, and says whether to keep a message for `recv`.
        let filter = {
            let jobs = jobs.clone();
            let flow = flow.clone();
            let peer_goodbye = peer_goodbye.clone();
            let commands = commands.clone();
            move |message: &Message| {
                match message {
                    Message::Notification { bytes, .. } => flow.admit(bytes)?,
                    Message::Read { total } => flow.set_read_by_peer(*total),
                    Message::Goodbye { token } => {
                        let _ = peer_goodbye.set(*token);
                        let _ = jobs.send(Job::PeerGoodbye(*token));
                    }
                    Message::Delegation(message) => commands.pass_on(message.clone())?,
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
        let outbox = Outbox { connection, flow };
        let scheduler = Scheduler::new(queue.clone(), memory, outbox.clone(), &commands);
        let run = move || quietly(|| scheduler.run(&orders));
        let scheduler = spawn_named("hccl-requests", run)?;
        let worker = Worker {
            outbox: outbox.clone(),
            queue: queue.clone(),
            inbox,
            peer_timeout: options.peer_timeout,
            has_peer_goodbye: false,
            goodbye,
        };
        let run = move || trace_hooks::internal(|| quietly(|| worker.run()));
        let worker = spawn_named("hccl-link", run).inspect_err(|_| commands.close())?;
        let control = Self {
            outbox,
            jobs,
            worker,
            commands,
            scheduler,
            goodbye,
            peer_goodbye,
        };
        Ok((control, queue))
    }

    pub(super) fn peer(&self) -> &Address {
        self.outbox.connection.peer()
    }

    pub(super) fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    /// Whether this is a thread that [`close`](Self::close) waits for. Those run wakers.
    pub(super) fn is_own_thread(&self) -> bool {
        let current = std::thread::current().id();
        self.scheduler.thread().id() == current
            || self.worker.thread().id() == current
            || self.outbox.connection.is_own_thread()
            || Announcer::is_current_thread()
    }

    pub(super) fn commands(&self) -> &Commands {
        &self.commands
    }

    pub(super) fn notify(&self, queue: &Queue, bytes: &[u8]) -> Result<()> {
        let notification = self.outbox.prepare(bytes)?;
        // The job is sent under the queue's lock. `send_goodbye` takes that lock to refuse further
        // work, and then reads the remaining jobs, so it cannot miss this one.
        queue.with_current_position(|position| {
            self.outbox.reserve(&notification)?;
            let _ = self.jobs.send(Job::Notify(position, notification));
            Ok(())
        })
    }

    pub(super) fn recv(&self, deadline: Deadline) -> Result<Option<Vec<u8>>> {
        Ok(self
            .outbox
            .connection
            .recv(deadline)?
            .map(|message| self.deliver(message)))
    }

    pub(super) fn poll_recv(
        &self,
        context: &Context<'_>,
        deadline: Deadline,
    ) -> Poll<Result<Option<Vec<u8>>>> {
        let received = self.outbox.connection.poll_recv(context, deadline);
        received.map_ok(|message| message.map(|message| self.deliver(message)))
    }

    /// Counts a notification as read, and gives its bytes.
    fn deliver(&self, message: Message) -> Vec<u8> {
        let Message::Notification { token, bytes } = message else {
            unreachable!("the other messages are filtered out");
        };
        let Outbox { connection, flow } = &self.outbox;
        flow.count_read(&bytes);
        connection.post(|| Message::Read {
            total: flow.total_read(),
        });
        awaited(token);
        bytes
    }

    /// Call it when the program is told that the link has ended.
    pub(super) fn trace_end(&self) {
        trace_goodbye(&self.peer_goodbye);
    }

    /// Finishes the requests, the queued transfers and the notifications, and exchanges goodbyes
    /// with the peer.
    pub(super) fn close(self) -> Result<()> {
        self.commands.close();
        let scheduled = self.scheduler.join();
        signal(self.goodbye);
        let _ = self.jobs.send(Job::Close);
        let outcome = scheduled.and(self.worker.join());
        trace_goodbye(&self.peer_goodbye);
        outcome.unwrap_or_else(|payload| Err(Error::panicked(&*payload)))
    }
}

struct Worker {
    outbox: Outbox,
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
                self.outbox.connection.fail(error.clone());
                mem::forget(self.outbox.connection);
                self.queue.ending.settle(false);
                return Err(stop_error.with_hint("the link's transfers may still run"));
            }
            if !self.has_peer_goodbye && self.queue.ending.has_interest() {
                self.wait_for_peer_to_stop(self.queue.check().err().unwrap_or(error.clone()));
            }
        }
        let has_stopped = self.has_peer_goodbye || self.outbox.connection.is_closed_by_peer();
        self.queue.ending.settle(has_stopped);
        if !has_stopped {
            outcome = outcome.map_err(|error| {
                error.with_hint(
                    "the peer may still write into the link's regions, so call \
                     `Region::deregister` before you reuse their memory; that ends their other \
                     links too",
                )
            });
        }
        if let Err(cause) = self.queue.check() {
            self.outbox.connection.close(cause);
        }
        outcome
    }

    /// Closes only our half of the socket, and waits for the peer to close the other, as it does
    /// once its transfers have stopped. A peer that has fallen silent has had its time already.
    fn wait_for_peer_to_stop(&self, cause: Error) {
        let connection = &self.outbox.connection;
        if connection.check().is_err() {
            return;
        }
        connection.close_sending(cause);
        let deadline = Deadline::after(self.peer_timeout);
        while !connection.is_closed_by_peer() && deadline.pause(CLOSE_INTERVAL) {}
    }

    fn serve(&mut self) -> Result<()> {
        loop {
            match self.inbox.recv_timeout(PROBE_INTERVAL) {
                Ok(Job::Notify(position, notification)) => {
                    self.send_notification(&position, &notification)?
                }
                Ok(Job::PeerGoodbye(token)) => {
                    self.note_peer_goodbye(token);
                    let closed = format!(
                        "the peer at {} closed the link",
                        self.outbox.connection.peer()
                    );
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

    fn send_notification(&self, position: &Position, notification: &Notification) -> Result<()> {
        self.wait_for_position(position)?;
        self.outbox.send_reserved(notification)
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
                Job::Notify(position, notification) => {
                    self.send_notification(&position, &notification)?
                }
                Job::PeerGoodbye(token) => self.note_peer_goodbye(token),
                Job::Close | Job::Fail(_) => {}
            }
        }
        self.wait_for_position(&last)?;
        let token = self.goodbye;
        signal(token);
        // A peer that has gone already needs no answer.
        let _ = self.outbox.connection.send(&Message::Goodbye { token });
        Ok(())
    }

    fn wait_for_goodbye(&mut self) -> Result<()> {
        let deadline = Deadline::after(self.peer_timeout);
        while !self.has_peer_goodbye {
            // The connection queues a goodbye before it records its loss. So checking it first, and
            // the jobs second, misses no goodbye.
            let connected = self.outbox.connection.check();
            let wait = if connected.is_ok() {
                deadline.remaining()
            } else {
                Duration::ZERO
            };
            match (self.inbox.recv_timeout(wait), connected) {
                (Ok(Job::PeerGoodbye(token)), _) => self.note_peer_goodbye(token),
                (Ok(_), _) => {}
                (Err(_), Err(_)) if self.outbox.connection.is_closed_by_peer() => break,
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
