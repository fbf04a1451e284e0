//! An authenticated connection with no thread, for the messages of set-up.

use std::time::Duration;

use rustix::event::PollFlags;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Address, Protocol, Secret, Socket,
    frame::{self, Frame, Reader},
    handshake,
};
use crate::{Error, ErrorKind, Result};
use acl::internal::{CancelToken, Deadline, prelude::*};

/// How long an address that does not answer may delay the next one.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Connects to the first of `addresses` that answers, proves `secret` and sends `request`.
///
/// It keeps trying while nobody listens, so the two sides may start in either order. A listener
/// with another secret or protocol is `Refused` at once.
pub(crate) fn connect(
    addresses: &[Address],
    protocol: Protocol,
    secret: &Secret,
    request: &impl Serialize,
    deadline: Deadline,
) -> Result<Channel> {
    let mut backoff = Backoff::default();
    loop {
        match try_connect(addresses, protocol, secret, || request, deadline)? {
            Ok(channel) => return Ok(channel),
            Err(_) if backoff.pause(deadline) => CancelToken::check_current()?,
            Err(why) => {
                let message = format!("could not connect in time ({why})");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
    }
}

/// Like [`connect`], but tries each address once. The inner error says why none answered, and means
/// that a later attempt may succeed.
pub(crate) fn try_connect<R: Serialize>(
    addresses: &[Address],
    protocol: Protocol,
    secret: &Secret,
    request: impl Fn() -> R,
    deadline: Deadline,
) -> Result<Result<Channel, String>> {
    let mut failures = Vec::new();
    for address in addresses {
        match connect_once(address, protocol, secret, &request, deadline) {
            Err(error) if is_transient(&error) => failures.push(error.to_string()),
            outcome => return outcome.map(Ok),
        }
    }
    Ok(Err(failures.join("; ")))
}

/// Makes one attempt at one address. If nobody listens there, the error holds the `io::Error`.
pub(crate) fn connect_once<R: Serialize>(
    address: &Address,
    protocol: Protocol,
    secret: &Secret,
    request: impl Fn() -> R,
    deadline: Deadline,
) -> Result<Channel> {
    let socket = dial(address, deadline)?;
    handshake::as_client(&socket, protocol, secret, deadline)?;
    let channel = Channel::new(socket, protocol);
    channel.send(&request(), deadline)?;
    Ok(channel)
}

/// Opens a connection, with no handshake. If nobody listens, the error holds the `io::Error`.
pub(crate) fn dial(address: &Address, deadline: Deadline) -> Result<Socket> {
    Socket::dial(address, deadline.min(Deadline::after(DIAL_TIMEOUT)))
        .map_err(|error| Error::io(address, error))
}

fn is_transient(error: &Error) -> bool {
    use ErrorKind::{Disconnected, Io, Timeout};
    matches!(error.kind(), Io | Disconnected | Timeout)
}

/// The growing pause between attempts to connect.
#[derive(Default)]
pub(crate) struct Backoff(Duration);

impl Backoff {
    /// Sleeps. Returns false, at once, if there is no time for another attempt.
    pub(crate) fn pause(&mut self, deadline: Deadline) -> bool {
        self.0 = (self.0 * 3 / 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        deadline.pause(self.0)
    }
}

/// An authenticated connection that sends and receives serde types, and blocks to do so.
#[derive(Debug)]
pub(crate) struct Channel {
    pub(super) socket: Socket,
    pub(super) reader: Reader,
    pub(super) limit: u32,
}

impl Channel {
    pub(super) fn new(socket: Socket, protocol: Protocol) -> Self {
        Self {
            socket,
            reader: Reader::default(),
            limit: protocol.max_message,
        }
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Gives up the socket, just after the last message received.
    pub(crate) fn into_socket(self) -> Socket {
        self.socket
    }

    /// Sends a message. After a timeout, part of it may have been sent, so drop the channel.
    pub(crate) fn send(&self, message: &impl Serialize, deadline: Deadline) -> Result<()> {
        self.socket
            .write_all(&frame::encode(message, self.limit)?, deadline)
    }

    /// The next message, if all of it has arrived.
    pub(crate) fn try_recv<M: DeserializeOwned>(&mut self) -> Result<Option<M>> {
        match self.reader.read(&self.socket, self.limit)? {
            Some(Frame::Message(message)) => Ok(Some(message)),
            Some(Frame::Heartbeat) | None => Ok(None),
        }
    }

    /// Waits for the next message. It can be called again after a timeout.
    pub(crate) fn recv<M: DeserializeOwned>(&mut self, deadline: Deadline) -> Result<M> {
        loop {
            match self.try_recv()? {
                Some(message) => return Ok(message),
                None => self.socket.wait(PollFlags::IN, deadline)?,
            }
        }
    }
}
