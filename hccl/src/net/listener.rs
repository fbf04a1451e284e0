//! A listener that takes many clients through the handshake at once, and returns the good ones.

use std::ops::{Deref, DerefMut};

use acl::internal::Deadline;
use serde::de::DeserializeOwned;

use super::{
    Acceptor, Address, Channel, Protocol, Secret, Socket,
    frame::{Frame, Reader},
    handshake::ServerHandshake,
};
use crate::Result;

/// A bound address. It has no thread: handshakes advance while someone is in `accept`.
#[derive(Debug)]
pub(crate) struct Listener {
    acceptor: Acceptor<Progress>,
    protocol: Protocol,
    secret: Secret,
}

/// How far a client has come.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    handshake: ServerHandshake,
    reader: Reader,
}

impl Listener {
    /// Binds exactly `address`. Port 0 takes a free port, which [`Acceptor::address`] tells.
    pub(crate) fn bind(address: &Address, protocol: Protocol, secret: &Secret) -> Result<Self> {
        Ok(Self {
            acceptor: Acceptor::bind(address)?,
            protocol,
            secret: secret.clone(),
        })
    }

    /// Replaces the secret, before the first [`accept`](Self::accept).
    pub(crate) fn set_secret(&mut self, secret: &Secret) {
        self.secret = secret.clone();
    }

    /// Waits for a client that proves the secret and sends a request of type `R`.
    ///
    /// Other clients are dropped and logged. It can be called again after a timeout.
    pub(crate) fn accept<R: DeserializeOwned>(
        &mut self,
        deadline: Deadline,
    ) -> Result<(Channel, R)> {
        let protocol = self.protocol;
        let advance = |socket: &Socket, progress: &mut Progress| {
            if !progress.handshake.advance(socket, protocol, &self.secret)? {
                return Ok(None);
            }
            match progress.reader.read(socket, protocol.max_message)? {
                Some(Frame::Message(message)) => Ok(Some(message)),
                Some(Frame::Heartbeat) => Err(socket.refuse("sent no request")),
                None => Ok(None),
            }
        };
        let (socket, request) = self.acceptor.next_request(deadline, advance)?;
        Ok((Channel::new(socket, protocol), request))
    }
}

impl Deref for Listener {
    type Target = Acceptor<Progress>;

    fn deref(&self) -> &Self::Target {
        &self.acceptor
    }
}

impl DerefMut for Listener {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.acceptor
    }
}
