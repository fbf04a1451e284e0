//! How one rank calls another: by one connection, or by two if it has device pools.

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
    /// Set by an end that has device pools. A caller's second connection is known by it.
    pub(super) link: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
enum Greeting {
    Messages(Hello),
    Link(u64),
}

/// A server's last word to a client that is ready, in place of the `()` that starts the endpoints.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum CallAgain {
    /// The `accept` that answered it has returned, and the present one has other limits or pools.
    OtherConfig,
}

/// A peer that has said who it is.
#[derive(Debug)]
pub(super) struct Contact {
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
) -> Result<Contact> {
    let connect = |greeting| net::connect(addresses, PROTOCOL, secret, &greeting, deadline);
    let link = ours
        .link
        .map(|key| connect(Greeting::Link(key)))
        .transpose()?;
    let mut channel = connect(Greeting::Messages(ours))?;
    let hello = channel.recv(deadline)?;
    Ok(Contact {
        hello,
        channel,
        link,
    })
}

/// A listener, and the connections whose callers have another on its way.
#[derive(Debug)]
pub(super) struct Door {
    listener: net::Listener,
    halves: Vec<(Channel, Greeting)>,
}

impl Door {
    pub(super) fn new(listener: net::Listener) -> Self {
        let halves = Vec::new();
        Self { listener, halves }
    }

    /// Waits for a caller, and tells it who we are: even one that disagrees, which can then say
    /// why.
    pub(super) fn answer(&mut self, ours: Hello, deadline: Deadline) -> Result<Contact> {
        loop {
            let (channel, greeting) = self.listener.accept(deadline)?;
            if let Some(contact) = self.complete(channel, greeting) {
                contact.channel.send(&ours, deadline)?;
                return Ok(contact);
            }
        }
    }

    fn complete(&mut self, channel: Channel, greeting: Greeting) -> Option<Contact> {
        let key = |greeting: &Greeting| match *greeting {
            Greeting::Messages(hello) => hello.link,
            Greeting::Link(key) => Some(key),
        };
        self.halves
            .retain(|(channel, _)| !channel.socket().is_closed());
        let other = self
            .halves
            .iter()
            .position(|(_, other)| key(other) == key(&greeting));
        let (hello, channel, link) = match (
            (channel, greeting),
            other.map(|at| self.halves.swap_remove(at)),
        ) {
            ((channel, Greeting::Messages(hello)), None) if hello.link.is_none() => {
                (hello, channel, None)
            }
            ((channel, Greeting::Messages(hello)), Some((link, _)))
            | ((link, _), Some((channel, Greeting::Messages(hello)))) => {
                (hello, channel, Some(link))
            }
            (half, _) => {
                self.halves.push(half);
                return None;
            }
        };
        Some(Contact {
            hello,
            channel,
            link,
        })
    }
}
