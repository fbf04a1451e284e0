//! The control channel of a link in service: its heartbeat, notifications and farewell.
//!
//! Unbinding a region revokes nothing, and deregistering one under a peer's transfer spoils it. So
//! each end says goodbye once its own transfers are done, and the end that closes waits to hear it.

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    task::{Context, Poll},
    thread::{self, JoinHandle},
    time::Duration,
};

use acl::testing::{awaited, signal};
use serde::{Deserialize, Serialize};

use super::{
    Link, LinkBuilder,
    catalog::random,
    queue::{Queue, Ticket},
    raw::RawComm,
};
use crate::{
    Error, ErrorKind, Result,
    net::{Address, Channel, Connection, Deadline},
};

/// A `token` names the message in a trace.
#[derive(Debug, Serialize, Deserialize)]
enum Message {
    Notification {
        token: u64,
        bytes: Vec<u8>,
    },
    /// The sender's transfers are done, and it starts no more.
    Goodbye {
        token: u64,
    },
}

/// Work for the courier, which may wait for transfers, as the heartbeat's thread may not.
enum Job {
    Notify(Ticket, u64, Vec<u8>),
    /// The peer has said goodbye.
    Answer(u64),
    Leave,
    HangUp(Error),
}

pub(super) struct Control {
    connection: Arc<Connection<Message>>,
    jobs: Sender<Job>,
    courier: JoinHandle<Result<()>>,
}

fn name(token: u64) -> String {
    format!("hccl-rs-link-message-{token:016x}")
}

/// The name of the courier's part in a notification, which vouches only for the transfers.
fn landing(token: u64) -> String {
    format!("own:{}-landed", name(token))
}

impl Control {
    pub(super) fn start(
        options: &LinkBuilder,
        channel: Channel,
        comm: RawComm,
        rank: usize,
    ) -> Result<(Self, Arc<Queue>)> {
        let (jobs, inbox) = mpsc::channel();
        let (hang_up, answer) = (jobs.clone(), jobs.clone());
        let hang_up = move |cause: &Error| drop(hang_up.send(Job::HangUp(cause.clone())));
        let queue = Queue::new(options.device, comm, rank, options.timeout, hang_up)?;
        let queue = Arc::new(queue);
        let screen = move |message: &Message| match message {
            &Message::Goodbye { token } => {
                let _ = answer.send(Job::Answer(token));
                Ok(false)
            }
            Message::Notification { bytes, .. } => check_len(bytes).map(|()| true),
        };
        let failing = queue.clone();
        let on_failure = move |cause: &Error| drop(failing.fail(cause.clone()));
        let patience = options.peer_timeout;
        let connection = Connection::start(channel, patience, screen, on_failure)?;
        let connection = Arc::new(connection);
        let courier = Courier {
            connection: connection.clone(),
            queue: queue.clone(),
            inbox,
            patience,
        };
        let courier = (thread::Builder::new().name("hccl-link".into()))
            .spawn(move || courier.run())
            .map_err(|error| Error::io("starting a link's thread", error))?;
        let control = Self {
            connection,
            jobs,
            courier,
        };
        Ok((control, queue))
    }

    pub(super) fn peer(&self) -> &Address {
        self.connection.peer()
    }

    pub(super) fn notify(&self, queue: &Queue, bytes: &[u8]) -> Result<()> {
        check_len(bytes)?;
        queue.check()?;
        let token = random()?;
        signal(name(token));
        let job = Job::Notify(queue.so_far()?, token, bytes.to_vec());
        self.jobs.send(job).or_else(|_| queue.check())
    }

    pub(super) fn recv(&self, deadline: Deadline) -> Result<Option<Vec<u8>>> {
        Ok(self.connection.recv(deadline)?.map(open))
    }

    pub(super) fn poll_recv(
        &self,
        context: &Context<'_>,
        deadline: Deadline,
    ) -> Poll<Result<Option<Vec<u8>>>> {
        (self.connection.poll_recv(context, deadline)).map_ok(|message| message.map(open))
    }

    /// Finishes the work and notifications so far, and takes leave of the peer.
    pub(super) fn close(self) -> Result<()> {
        let _ = self.jobs.send(Job::Leave);
        (self.courier.join()).unwrap_or_else(|payload| Err(Error::panicked(&*payload)))
    }
}

fn check_len(bytes: &[u8]) -> Result<()> {
    match bytes.len() {
        ..=Link::MAX_NOTIFICATION => Ok(()),
        len => Err(Error::invalid(format!(
            "a notification of {len} bytes is above the limit of {}; put large data in a region",
            Link::MAX_NOTIFICATION
        ))),
    }
}

fn open(message: Message) -> Vec<u8> {
    let Message::Notification { token, bytes } = message else {
        unreachable!("a goodbye is screened out");
    };
    awaited(name(token));
    awaited(landing(token));
    bytes
}

struct Courier {
    connection: Arc<Connection<Message>>,
    queue: Arc<Queue>,
    inbox: Receiver<Job>,
    patience: Duration,
}

impl Courier {
    /// Serves until the link ends, and says whether both ends finished their work.
    fn run(self) -> Result<()> {
        let outcome = self.serve().inspect_err(|error| {
            self.queue.fail(error.clone());
        });
        if let Err(cause) = self.queue.check() {
            self.connection.hang_up(cause);
        }
        outcome
    }

    fn serve(&self) -> Result<()> {
        for job in &self.inbox {
            match job {
                Job::Notify(ticket, token, bytes) => {
                    self.finish(&ticket)?;
                    self.declare(signal, landing(token))?;
                    (self.connection).send(&Message::Notification { token, bytes })?;
                }
                Job::Answer(token) => {
                    self.declare(awaited, name(token))?;
                    let closed = format!("the peer at {} closed the link", self.connection.peer());
                    return self.say_goodbye(Error::new(ErrorKind::Disconnected, closed));
                }
                Job::Leave => {
                    self.say_goodbye(Error::new(ErrorKind::Poisoned, "the link was closed"))?;
                    return self.hear_goodbye();
                }
                Job::HangUp(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Tells a trace of an order, which holds for all threads of the device.
    fn declare(&self, half: fn(String), token: String) -> Result<()> {
        self.queue.endpoint().device().with_context(|| {
            half(token);
            Ok(())
        })
    }

    fn finish(&self, ticket: &Ticket) -> Result<()> {
        let deadline = Deadline::after(self.queue.endpoint().timeout());
        self.queue.wait(ticket, deadline)
    }

    fn say_goodbye(&self, cause: Error) -> Result<()> {
        self.finish(&self.queue.end(cause)?)?;
        let token = random()?;
        self.declare(signal, name(token))?;
        // A peer that has gone already needs no answer.
        let _ = self.connection.send(&Message::Goodbye { token });
        Ok(())
    }

    fn hear_goodbye(&self) -> Result<()> {
        match self.inbox.recv_timeout(self.patience) {
            Ok(Job::Answer(token)) => self.declare(awaited, name(token)),
            // The peer is gone.
            Ok(_) => Ok(()),
            Err(_) => Err(Error::new(
                ErrorKind::Timeout,
                format!(
                    "the peer's transfers did not finish within {:?} of closing the link, and may \
                     still reach its regions",
                    self.patience
                ),
            )),
        }
    }
}
