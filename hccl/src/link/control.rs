//! The control channel of a link in service: its heartbeat, notifications and goodbyes.
//!
//! Unbinding a region revokes nothing, and deregistering one under a peer's transfer spoils it. So
//! each end says goodbye once its own transfers are done, and the end that closes waits to hear it.
//! An end that fails hangs up only once its transfers have stopped, so a closed socket says as
//! much.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    task::{Context, Poll},
    thread::{self, JoinHandle},
    time::Duration,
};

use acl::internal::{
    Deadline,
    prelude::*,
    quietly,
    trace_hooks::{awaited, signal},
};
use serde::{Deserialize, Serialize};

use super::{
    Link, LinkBuilder,
    catalog::random,
    queue::{Queue, Ticket},
    raw::RawComm,
};
use crate::{
    Error, ErrorKind, Result,
    net::{Address, Channel, Connection},
};

/// How much of one end's notifications the other may leave unread.
const MAX_UNREAD: u64 = 32 << 20;
/// What a notification counts for, beside its bytes.
const OVERHEAD: u64 = 64;
/// How often the worker looks for the failure of a transfer that nobody waits for.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// A `token` names the message in a trace.
#[derive(Debug, Serialize, Deserialize)]
enum Message {
    Notification {
        token: u64,
        bytes: Vec<u8>,
    },
    /// The total size of the notifications that the sender's program has read.
    Read {
        total: u64,
    },
    /// The sender's transfers are done, and it starts no more.
    Goodbye {
        token: u64,
    },
}

/// Work for the worker, which may wait for transfers, as the heartbeat's thread may not.
enum Job {
    Notify(Ticket, u64, Vec<u8>),
    /// The peer has said goodbye.
    Answer(u64),
    Leave,
    Fail(Error),
}

/// Running totals of the size of notifications.
#[derive(Default)]
struct Totals {
    sent: AtomicU64,
    read_by_peer: AtomicU64,
    arrived: AtomicU64,
    read: AtomicU64,
}

pub(super) struct Control {
    connection: Arc<Connection<Message>>,
    totals: Arc<Totals>,
    jobs: Sender<Job>,
    worker: JoinHandle<Result<()>>,
}

fn name(token: u64) -> String {
    format!("hccl-rs-link-message-{token:016x}")
}

/// The trace's name for the landing of the transfers before a notification. The prefix tells the
/// checker that the worker waited only for those.
fn landing(token: u64) -> String {
    format!("own:{}-landed", name(token))
}

fn size_of_notification(bytes: &[u8]) -> Result<u64> {
    match bytes.len() {
        len @ ..=Link::MAX_NOTIFICATION => Ok(len as u64 + OVERHEAD),
        len => Err(Error::invalid(format!(
            "a notification of {len} bytes is above the limit of {}; put large data in a region",
            Link::MAX_NOTIFICATION
        ))),
    }
}

impl Totals {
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
        channel: Channel,
        comm: RawComm,
        rank: usize,
    ) -> Result<(Self, Arc<Queue>)> {
        let (jobs, inbox) = mpsc::channel();
        let failures = jobs.clone();
        let on_failure = move |cause: &Error| drop(failures.send(Job::Fail(cause.clone())));
        let queue = Queue::new(comm, rank, options.timeout, on_failure)?;
        let totals = Arc::new(Totals::default());
        let screen = {
            let jobs = jobs.clone();
            let totals = totals.clone();
            move |message: &Message| {
                match message {
                    Message::Notification { bytes, .. } => {
                        totals.admit(size_of_notification(bytes)?)?
                    }
                    Message::Read { total } => _ = totals.read_by_peer.fetch_max(*total, SeqCst),
                    Message::Goodbye { token } => _ = jobs.send(Job::Answer(*token)),
                }
                Ok(matches!(message, Message::Notification { .. }))
            }
        };
        let failing = queue.clone();
        let on_loss = move |cause: &Error| drop(quietly(|| failing.abort(cause.clone())));
        let connection = Connection::start(channel, options.peer_timeout, screen, on_loss)?;
        let connection = Arc::new(connection);
        let worker = Worker {
            connection: connection.clone(),
            queue: queue.clone(),
            inbox,
            peer_timeout: options.peer_timeout,
            has_heard_goodbye: false,
        };
        let worker = thread::Builder::new()
            .name("hccl-link".into())
            .spawn(move || quietly(|| worker.run()))
            .map_err(|error| Error::io("starting a link's thread", error))?;
        let control = Self {
            connection,
            totals,
            jobs,
            worker,
        };
        Ok((control, queue))
    }

    pub(super) fn peer(&self) -> &Address {
        self.connection.peer()
    }

    pub(super) fn notify(&self, queue: &Queue, bytes: &[u8]) -> Result<()> {
        let size = size_of_notification(bytes)?;
        let token = random()?;
        let ticket = queue.so_far()?;
        self.totals.reserve(size)?;
        signal(name(token));
        let _ = self.jobs.send(Job::Notify(ticket, token, bytes.to_vec()));
        // If the link has ended meanwhile, the worker may not get to it.
        queue.check()
    }

    pub(super) fn recv(&self, deadline: Deadline) -> Result<Option<Vec<u8>>> {
        Ok(self
            .connection
            .recv(deadline)?
            .map(|message| self.open(message)))
    }

    pub(super) fn poll_recv(
        &self,
        context: &Context<'_>,
        deadline: Deadline,
    ) -> Poll<Result<Option<Vec<u8>>>> {
        let received = self.connection.poll_recv(context, deadline);
        received.map_ok(|message| message.map(|message| self.open(message)))
    }

    fn open(&self, message: Message) -> Vec<u8> {
        let Message::Notification { token, bytes } = message else {
            unreachable!("the other messages are screened out");
        };
        self.totals
            .read
            .fetch_add(bytes.len() as u64 + OVERHEAD, SeqCst);
        self.connection.post(|| Message::Read {
            total: self.totals.read.load(SeqCst),
        });
        awaited(name(token));
        awaited(landing(token));
        bytes
    }

    /// Finishes the work and notifications so far, and takes leave of the peer.
    pub(super) fn close(self) -> Result<()> {
        let _ = self.jobs.send(Job::Leave);
        let outcome = self.worker.join();
        outcome.unwrap_or_else(|payload| Err(Error::panicked(&*payload)))
    }
}

struct Worker {
    connection: Arc<Connection<Message>>,
    queue: Arc<Queue>,
    inbox: Receiver<Job>,
    peer_timeout: Duration,
    has_heard_goodbye: bool,
}

impl Worker {
    /// Serves until the link ends. It succeeds if both ends' transfers are over, and ours landed.
    fn run(mut self) -> Result<()> {
        let mut outcome = self.serve();
        if let Err(error) = &outcome {
            self.queue.finish_sound_work();
            if let Err(unstopped) = self.queue.stop(error.clone()) {
                // Hanging up would tell the peer that our transfers have stopped.
                self.connection.fail(error.clone());
                mem::forget(self.connection);
                return Err(unstopped.with_hint("the link's transfers may still run"));
            }
        }
        if !self.has_heard_goodbye && !self.connection.is_closed_by_peer() {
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
                Ok(Job::Notify(ticket, token, bytes)) => self.announce(&ticket, token, bytes)?,
                Ok(Job::Answer(token)) => {
                    self.hear(token)?;
                    let closed = format!("the peer at {} closed the link", self.connection.peer());
                    return self.say_goodbye(Error::new(ErrorKind::Disconnected, closed));
                }
                Ok(Job::Leave) => {
                    self.say_goodbye(Error::intended("the link was closed"))?;
                    return self.wait_for_goodbye();
                }
                Ok(Job::Fail(cause)) => return Err(self.queue.check().err().unwrap_or(cause)),
                // A failure comes back as a job, behind the notifications that are due.
                Err(_) => _ = self.queue.probe(),
            }
        }
    }

    /// Tells a trace of an order, which holds for all threads of the device.
    fn declare(&self, half: fn(String), token: String) -> Result<()> {
        self.queue.comm_context().enter(|| {
            half(token);
            Ok(())
        })
    }

    fn finish(&self, ticket: &Ticket) -> Result<()> {
        let landed = ticket.event.synchronize();
        landed.map_err(|error| self.queue.fail_transfer(error))
    }

    fn announce(&self, ticket: &Ticket, token: u64, bytes: Vec<u8>) -> Result<()> {
        self.finish(ticket)?;
        self.declare(signal, landing(token))?;
        self.connection
            .send(&Message::Notification { token, bytes })
    }

    fn hear(&mut self, goodbye: u64) -> Result<()> {
        self.has_heard_goodbye = true;
        self.declare(awaited, name(goodbye))
    }

    fn say_goodbye(&mut self, cause: Error) -> Result<()> {
        let last = self.queue.end(cause)?;
        // Notifications may have been accepted while the peer's goodbye was on its way.
        let later: Vec<_> = self.inbox.try_iter().collect();
        for job in later {
            match job {
                Job::Notify(ticket, token, bytes) => self.announce(&ticket, token, bytes)?,
                Job::Answer(token) => self.hear(token)?,
                Job::Leave | Job::Fail(_) => {}
            }
        }
        self.finish(&last)?;
        let token = random()?;
        self.declare(signal, name(token))?;
        // A peer that has gone already needs no answer.
        let _ = self.connection.send(&Message::Goodbye { token });
        Ok(())
    }

    fn wait_for_goodbye(&mut self) -> Result<()> {
        let deadline = Deadline::after(self.peer_timeout);
        while !self.has_heard_goodbye {
            // A goodbye is among the jobs before the loss of the connection is on record.
            let connected = self.connection.check();
            let wait = if connected.is_ok() {
                deadline.remaining()
            } else {
                Duration::ZERO
            };
            match (self.inbox.recv_timeout(wait), connected) {
                (Ok(Job::Answer(token)), _) => self.hear(token)?,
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
