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
    location::{Location, explain_prepare_error},
    raw::RawComm,
    trace::Bound,
};
use crate::{
    ErrorKind, Result, Secret,
    bootstrap::{self, resolve},
    net::{self, Address, Channel, Framed, Protocol},
};

/// The largest message is a catalog. This holds one of 200,000 tensors from `PagedCache::new`, or of
/// 20,000 described ones.
pub(crate) const PROTOCOL: Protocol = Protocol {
    name: "link",
    version: 4,
    max_message: 4 << 20,
};

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    location: Location,
    catalog: Catalog,
}

#[derive(Serialize, Deserialize)]
struct Welcome {
    id: LinkId,
    hello: Hello,
    caller_server: Option<String>,
}

/// One end of a link that is not yet connected: its checked options, and its device's location.
#[derive(Debug)]
pub(super) struct End {
    options: LinkBuilder,
    offer: Offer,
    location: Location,
}

impl LinkBuilder {
    /// Makes a link to the peer that listens at `address`.
    ///
    /// It blocks until the peer accepts, up to the builder's timeout, so either may start first.
    ///
    /// # Errors
    /// - `InvalidInput`: an option, a region or the address is wrong, or both ends are on one card.
    /// - `Timeout`: nobody accepted, or the two devices could not reach each other.
    /// - `Refused`: the secrets differ.
    /// - `Disconnected`: the peer left meanwhile.
    /// - `Unsupported`: this release, chip or pair of cards has no one-sided transfer.
    /// - The kind of the peer's error, if it could not set up its end.
    #[doc(alias = "HcclCommInitClusterInfoMemConfig", alias = "HcclCommPrepare")]
    pub fn connect(&self, address: impl ToSocketAddrs, secret: &Secret) -> Result<Link> {
        let connect = || {
            let end = End::new(self)?;
            let deadline = Deadline::after(self.timeout);
            let addresses: Vec<_> = resolve(address)?.into_iter().map(Address::Tcp).collect();
            let channel = net::connect(&addresses, PROTOCOL, secret, &end.hello(), deadline)?;
            end.follow(channel, deadline)
        };
        connect().map_err(|error| self.name_timeout(error).in_call("connect"))
    }

    /// Makes a link over a connected channel of [`PROTOCOL`]. The end that `leads` takes the
    /// listener's part.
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

/// The server id of an end that has `address`. All loopback addresses give the same.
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
            location: Location::find(options)?,
            options: options.clone(),
        })
    }

    fn hello(&self) -> Hello {
        Hello {
            location: self.location.clone(),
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
            .location
            .server
            .get_or_insert_with(|| server_at(socket.local_addr()));
        peer.location
            .server
            .get_or_insert_with(|| server_at(socket.peer().as_tcp()));
        let welcome = Welcome {
            id: LinkId::new()?,
            hello,
            caller_server: peer.location.server.clone(),
        };
        channel.send(&welcome, deadline)?;
        self.establish(
            channel,
            welcome.id,
            &welcome.hello.location,
            peer,
            true,
            deadline,
        )
    }

    fn follow(&self, mut channel: Channel, deadline: Deadline) -> Result<Link> {
        let welcome: Welcome = channel.recv(deadline)?;
        let mut location = self.location.clone();
        location.server = welcome.caller_server;
        self.establish(
            channel,
            welcome.id,
            &location,
            welcome.hello,
            false,
            deadline,
        )
    }

    fn establish(
        &self,
        mut channel: Channel,
        id: LinkId,
        location: &Location,
        peer: Hello,
        leads: bool,
        deadline: Deadline,
    ) -> Result<Link> {
        let Self { options, offer, .. } = self;
        let build = || {
            peer.catalog.check()?;
            let (table, rank) = location.table(&peer.location)?;
            let comm = RawComm::new(options, &table, rank, &id.to_string(), &offer.regions)?;
            signal(Bound(id, rank));
            Ok((comm, rank, table))
        };
        let (comm, rank, table) = agree(&mut channel, build(), leads, deadline)?;
        awaited(Bound(id, 1 - rank));
        let socket = channel.socket();
        let watch = || {
            if socket.is_closed() {
                Err(socket.lost("it left, or failed, while the devices were connecting"))
            } else {
                Ok(())
            }
        };
        let mut sources = [peer.location.ip_source; 2];
        sources[rank] = location.ip_source;
        let explain = |error| explain_prepare_error(error, options.device, &table, sources);
        let prepared = comm.prepare(deadline, watch).map_err(explain);
        let parts = Parts {
            comm: agree(&mut channel, prepared, leads, deadline)?,
            transport: Framed::new(channel, options.peer_timeout),
            id,
            rank,
            path: Path::of(options.device, &table),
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
