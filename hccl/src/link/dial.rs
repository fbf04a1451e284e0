//! Links by address.
//!
//! ```text
//! caller   -> Hello       where it is, and its regions
//! listener -> Welcome     the same, the link's id, and the caller's server as it sees it
//! both     -> outcome     of building the table and the communicator
//! both     -> outcome     of HcclCommPrepare
//! ```

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use acl::internal::{
    Deadline,
    prelude::*,
    trace_hooks::{awaited, signal},
};
use serde::{Deserialize, Serialize};

use super::{
    Link, LinkBuilder, Path,
    builder::Offer,
    catalog::{Catalog, LinkId},
    handle::Parts,
    place::Place,
    raw::RawComm,
};
use crate::{
    ErrorKind, Result, Secret,
    bootstrap::{self, resolve},
    net::{self, Address, Channel, Protocol},
};

/// The largest message is a catalog, and this holds one of 100,000 tensors.
pub(crate) const PROTOCOL: Protocol = Protocol {
    name: "link",
    version: 3,
    max_message: 4 << 20,
};

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    place: Place,
    catalog: Catalog,
}

#[derive(Serialize, Deserialize)]
struct Welcome {
    id: LinkId,
    hello: Hello,
    caller_server: Option<String>,
}

/// A builder that has passed its checks, and knows where it is.
#[derive(Debug)]
pub(super) struct End {
    options: LinkBuilder,
    offer: Offer,
    place: Place,
}

impl LinkBuilder {
    /// Makes a link to the peer that listens at `address`.
    ///
    /// It blocks until the peer accepts, up to the builder's timeout, so either may start first.
    #[doc(alias = "HcclCommInitClusterInfoMemConfig", alias = "HcclCommPrepare")]
    pub fn connect(&self, address: impl ToSocketAddrs, secret: &Secret) -> Result<Link> {
        let connect = || {
            let end = End::new(self)?;
            let deadline = Deadline::after(self.timeout);
            let addresses: Vec<_> = resolve(address)?.into_iter().map(Address::Tcp).collect();
            let channel = net::connect(&addresses, PROTOCOL, secret, &end.hello(), deadline)?;
            end.follow(channel, deadline)
        };
        connect().map_err(|error| error.in_call("connect"))
    }

    /// Makes a link over a channel of [`PROTOCOL`] whose greeting has passed. One end `leads`.
    pub(crate) fn over(&self, mut channel: Channel, leads: bool) -> Result<Link> {
        let end = End::new(self)?;
        let deadline = Deadline::after(self.timeout);
        if leads {
            let hello = channel.recv(deadline)?;
            return end.lead(channel, hello, deadline);
        }
        channel.send(&end.hello(), deadline)?;
        end.follow(channel, deadline)
    }
}

/// The server of an end that has `address`.
fn server_at(address: Option<SocketAddr>) -> String {
    let ip = address.map(|address| address.ip().to_canonical());
    let here = IpAddr::V4(Ipv4Addr::LOCALHOST);
    ip.filter(|ip| !ip.is_loopback())
        .unwrap_or(here)
        .to_string()
}

impl End {
    pub(super) fn new(options: &LinkBuilder) -> Result<Self> {
        Ok(Self {
            offer: options.offer()?,
            place: Place::find(options)?,
            options: options.clone(),
        })
    }

    fn hello(&self) -> Hello {
        Hello {
            place: self.place.clone(),
            catalog: self.offer.catalog.clone(),
        }
    }

    /// Makes the link to a caller that has sent `hello`, within the builder's timeout.
    pub(super) fn answer(&self, channel: Channel, hello: Hello) -> Result<Link> {
        self.lead(channel, hello, Deadline::after(self.options.timeout))
    }

    fn lead(&self, channel: Channel, mut peer: Hello, deadline: Deadline) -> Result<Link> {
        let socket = channel.socket();
        let mut hello = self.hello();
        hello
            .place
            .server
            .get_or_insert_with(|| server_at(socket.local_addr()));
        peer.place
            .server
            .get_or_insert_with(|| server_at(socket.peer().as_tcp()));
        let welcome = Welcome {
            id: LinkId::new()?,
            hello,
            caller_server: peer.place.server.clone(),
        };
        channel.send(&welcome, deadline)?;
        self.establish(
            channel,
            welcome.id,
            &welcome.hello.place,
            peer,
            true,
            deadline,
        )
    }

    fn follow(&self, mut channel: Channel, deadline: Deadline) -> Result<Link> {
        let welcome: Welcome = channel.recv(deadline)?;
        let mut place = self.place.clone();
        place.server = welcome.caller_server;
        self.establish(channel, welcome.id, &place, welcome.hello, false, deadline)
    }

    fn establish(
        &self,
        mut channel: Channel,
        id: LinkId,
        place: &Place,
        peer: Hello,
        leads: bool,
        deadline: Deadline,
    ) -> Result<Link> {
        let Self { options, offer, .. } = self;
        let build = || {
            peer.catalog.check()?;
            let (table, rank) = place.table(&peer.place)?;
            let comm = RawComm::new(options, &table, rank, &id.to_string(), &offer.regions)?;
            signal(format!("{id}-{rank}"));
            Ok((comm, rank, Path::of(options.device, &table)))
        };
        let (comm, rank, path) = agree(&mut channel, build(), leads, deadline)?;
        awaited(format!("{id}-{}", 1 - rank));
        let socket = channel.socket();
        let watch = || {
            if socket.is_closed() {
                Err(socket.lost("it left, or failed, while the devices were connecting"))
            } else {
                Ok(())
            }
        };
        let prepared = comm.prepare(deadline, watch);
        let parts = Parts {
            comm: agree(&mut channel, prepared, leads, deadline)?,
            channel,
            id,
            rank,
            path,
            peer_rank: None,
            peer: peer.catalog,
        };
        Link::new(options, offer, parts)
    }
}

/// Tells the peer how a step went, and fails unless it went well at both ends.
///
/// The end that `leads` reports the peer's failure as `Refused`, so that a listener goes on to its
/// next client.
pub(super) fn agree<T>(
    channel: &mut Channel,
    outcome: Result<T>,
    leads: bool,
    deadline: Deadline,
) -> Result<T> {
    let context = format!("the peer at {} could not link", channel.socket().peer());
    bootstrap::agree(channel, outcome, deadline, |failure| {
        let kind = if leads {
            ErrorKind::Refused
        } else {
            failure.kind()
        };
        failure.to_error(context).with_kind(kind)
    })
}
