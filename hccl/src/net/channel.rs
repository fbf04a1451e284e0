//! An authenticated connection with no thread, for the dialogue that sets things up.

use std::time::Duration;

use rustix::event::PollFlags;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Address, Protocol, Secret, Socket,
    frame::{self, Frame, Reader},
    handshake,
};
use crate::{Error, ErrorKind, Result};
use acl::internal::{Deadline, prelude::*};

/// How long one address may hold up the others.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Connects to the first of `addresses` that answers, proves `secret` and sends `greeting`.
///
/// It keeps trying while nobody listens, so the two sides may start in either order. A listener
/// with another secret or protocol is `Refused` at once.
pub(crate) fn connect(
    addresses: &[Address],
    protocol: Protocol,
    secret: &Secret,
    greeting: &impl Serialize,
    deadline: Deadline,
) -> Result<Channel> {
    let attempt = |address| {
        let socket = Socket::dial(address, deadline.min(Deadline::after(DIAL_TIMEOUT)))
            .map_err(|error| Error::io(address, error))?;
        handshake::call(&socket, protocol, secret, deadline)?;
        let channel = Channel::new(socket, protocol);
        channel.send(greeting, deadline)?;
        Ok::<_, Error>(channel)
    };
    let mut pause = FIRST_PAUSE;
    loop {
        let mut failures = Vec::new();
        for address in addresses {
            match attempt(address) {
                Err(error) if is_passing(&error) => failures.push(error.to_string()),
                outcome => return outcome,
            }
        }
        if !deadline.pause(pause) {
            let message = format!("could not connect in time ({})", failures.join("; "));
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
    }
}

fn is_passing(error: &Error) -> bool {
    use ErrorKind::{Disconnected, Io, Timeout};
    matches!(error.kind(), Io | Disconnected | Timeout)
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

    /// Sends a message. After a timeout, part of it may be gone, so drop the channel.
    pub(crate) fn send(&self, message: &impl Serialize, deadline: Deadline) -> Result<()> {
        self.socket
            .write_all(&frame::encode(message, self.limit)?, deadline)
    }

    /// Waits for the next message. A timeout loses nothing.
    pub(crate) fn recv<M: DeserializeOwned>(&mut self, deadline: Deadline) -> Result<M> {
        loop {
            match self.reader.read(&self.socket, self.limit)? {
                Some(Frame::Message(message)) => return Ok(message),
                Some(Frame::Heartbeat) | None => self.socket.wait(PollFlags::IN, deadline)?,
            }
        }
    }
}
