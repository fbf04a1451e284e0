//! How one rank connects to another: with one socket, or with two if it has device pools.

use serde::{Deserialize, Serialize};

use super::wire::PROTOCOL;
use crate::{
    Result, Secret,
    net::{self, Address, Channel},
};
use acl::internal::Deadline;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) max_message: usize,
    /// Set by an end that has device pools. This random key pairs a caller's two sockets.
    pub(super) link: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
enum Greeting {
    Messages(Hello),
    Link(u64),
}

/// Tells a client that is ready to connect again. It replaces the `()` that starts the endpoints.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum CallAgain {
    /// The `accept` that answered it has returned, and the present one has other limits or pools.
    OtherConfig,
}

/// The sockets to a peer that has sent its [`Hello`].
#[derive(Debug)]
pub(super) struct PeerConnection {
    pub(super) hello: Hello,
    pub(super) channel: Channel,
    /// The one-sided link's control channel, if the caller has device pools.
    pub(super) link: Option<Channel>,
}

pub(super) fn call(
    addresses: &[Address],
    secret: &Secret,
    ours: Hello,
    deadline: Deadline,
) -> Result<PeerConnection> {
    let connect = |greeting| net::connect(addresses, PROTOCOL, secret, &greeting, deadline);
    let link = ours
        .link
        .map(|key| connect(Greeting::Link(key)))
        .transpose()?;
    let mut channel = connect(Greeting::Messages(ours))?;
    let hello = channel.recv(deadline)?;
    Ok(PeerConnection {
        hello,
        channel,
        link,
    })
}

/// A listener, and the sockets that wait for their caller's second socket.
#[derive(Debug)]
pub(super) struct Acceptor {
    listener: net::Listener,
    unpaired: Vec<(Channel, Greeting)>,
}

impl Acceptor {
    pub(super) fn new(listener: net::Listener) -> Self {
        let unpaired = Vec::new();
        Self { listener, unpaired }
    }

    /// Waits for a caller, and sends it our [`Hello`]. A caller that disagrees with us gets it too,
    /// so that it can report the difference.
    pub(super) fn answer(&mut self, ours: Hello, deadline: Deadline) -> Result<PeerConnection> {
        loop {
            let (channel, greeting) = self.listener.accept(deadline)?;
            if let Some(connection) = self.complete(channel, greeting) {
                connection.channel.send(&ours, deadline)?;
                return Ok(connection);
            }
        }
    }

    fn complete(&mut self, channel: Channel, greeting: Greeting) -> Option<PeerConnection> {
        let key = |greeting: &Greeting| match *greeting {
            Greeting::Messages(hello) => hello.link,
            Greeting::Link(key) => Some(key),
        };
        self.unpaired
            .retain(|(channel, _)| !channel.socket().is_closed());
        let other = self
            .unpaired
            .iter()
            .position(|(_, other)| key(other) == key(&greeting));
        let (hello, channel, link) = match (
            (channel, greeting),
            other.map(|at| self.unpaired.swap_remove(at)),
        ) {
            ((channel, Greeting::Messages(hello)), None) if hello.link.is_none() => {
                (hello, channel, None)
            }
            ((channel, Greeting::Messages(hello)), Some((link, _)))
            | ((link, _), Some((channel, Greeting::Messages(hello)))) => {
                (hello, channel, Some(link))
            }
            (single, _) => {
                self.unpaired.push(single);
                return None;
            }
        };
        Some(PeerConnection {
            hello,
            channel,
            link,
        })
    }
}
