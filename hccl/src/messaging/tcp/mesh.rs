//! Connecting every rank to every other.
//!
//! Each rank calls all lower ranks, and then answers all higher ones.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Tcp, wire::PROTOCOL};
use crate::{
    Error, ErrorKind, Launch, Result, Secret,
    messaging::{Endpoint, Options, poller::Poller},
    net::{self, Address, Channel, Deadline},
};

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    size: usize,
    max_message: usize,
}

/// A bound TCP address, at which endpoints are formed.
///
/// Callers without the secret are dropped, and never hold up the others.
#[derive(Debug)]
pub struct Listener {
    listener: net::Listener,
    address: SocketAddr,
    secret: Secret,
}

impl Listener {
    /// Listens on exactly `address`. Port 0 takes a free one.
    pub fn bind(address: impl ToSocketAddrs, secret: &Secret) -> Result<Self> {
        let listener = net::Listener::bind(&resolve(address)?[0], PROTOCOL, secret)?;
        Ok(Self {
            address: listener.address().as_tcp().expect("it was bound to one"),
            listener,
            secret: secret.clone(),
        })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for one [`Endpoint::connect`], and gives rank 0 of those two ranks.
    ///
    /// It can be called again for each client, also after a timeout.
    pub fn accept(&mut self, options: &Options) -> Result<Endpoint> {
        let deadline = Deadline::after(options.connect_timeout);
        loop {
            let mesh = Mesh {
                deadline,
                ..Mesh::new(0, 2, options)?
            };
            match mesh.form(Some(&mut self.listener), &[], &self.secret) {
                Err(error) if error.kind() == ErrorKind::Disconnected => {
                    tracing::debug!(%error, "passed over a client that has given up");
                }
                formed => return formed,
            }
        }
    }

    /// Waits for a group to connect. `addresses` holds the listeners of all ranks, in rank order.
    pub fn join(
        mut self,
        addresses: &[SocketAddr],
        rank: usize,
        options: &Options,
    ) -> Result<Endpoint> {
        let mesh = Mesh::new(rank, addresses.len(), options)?;
        let lower = Vec::from_iter(addresses[..rank].iter().map(|&at| vec![at.into()]));
        mesh.form(Some(&mut self.listener), &lower, &self.secret)
    }
}

impl Endpoint {
    /// Connects the ranks of a job under any [launcher](Launch), and blocks until all have come.
    ///
    /// All ranks must make their `from_env` calls, this and [`Comm`](crate::Comm)'s, in the same
    /// order. A job on one host uses Unix sockets. Across hosts each rank listens on a free port
    /// until the group is complete, and admits anyone unless `HCCL_RS_SECRET` is set.
    pub fn from_env(options: &Options) -> Result<Self> {
        let launch = Launch::from_env()?;
        let mesh = Mesh::new(launch.rank(), launch.size(), options)?;
        let (mut listener, addresses) = launch.listen(PROTOCOL, options.connect_timeout)?;
        mesh.form(
            Some(&mut listener),
            &addresses[..launch.rank()],
            launch.secret(),
        )
    }

    /// Calls a [`Listener`], and gives rank 1 of those two ranks. Either may start first.
    pub fn connect(
        address: impl ToSocketAddrs,
        secret: &Secret,
        options: &Options,
    ) -> Result<Self> {
        Mesh::new(1, 2, options)?.form(None, &[resolve(address)?], secret)
    }
}

/// At least one address.
fn resolve(address: impl ToSocketAddrs) -> Result<Vec<Address>> {
    let found =
        (address.to_socket_addrs()).map_err(|error| Error::io("looking up the address", error));
    let addresses = Vec::from_iter(found?.map(Address::Tcp));
    match addresses.is_empty() {
        true => Err(Error::invalid("the name has no address")),
        false => Ok(addresses),
    }
}

struct Mesh<'a> {
    ours: Hello,
    options: &'a Options,
    deadline: Deadline,
    /// By rank.
    peers: Vec<Option<(Channel, Hello)>>,
}

impl<'a> Mesh<'a> {
    fn new(rank: usize, size: usize, options: &'a Options) -> Result<Self> {
        options.check()?;
        if rank >= size {
            return Err(Error::invalid(format!(
                "there is no rank {rank} among {size} ranks"
            )));
        }
        Ok(Self {
            ours: Hello {
                rank,
                size,
                max_message: options.max_message,
            },
            options,
            deadline: Deadline::after(options.connect_timeout),
            peers: (0..size).map(|_| None).collect(),
        })
    }

    fn form(
        mut self,
        listener: Option<&mut net::Listener>,
        lower: &[Vec<Address>],
        secret: &Secret,
    ) -> Result<Endpoint> {
        let Hello { rank, size, .. } = self.ours;
        let _span = tracing::info_span!("messaging", rank, size).entered();
        let form = || {
            for (peer, addresses) in lower.iter().enumerate() {
                (self.call(peer, addresses, secret)).map_err(|error| blame(error, peer))?;
            }
            if let Some(listener) = listener {
                (rank + 1..size).try_for_each(|_| self.answer(listener))?;
            }
            self.start()
        };
        form().map_err(|error| error.on_rank(rank))
    }

    fn call(&mut self, peer: usize, addresses: &[Address], secret: &Secret) -> Result<()> {
        let mut channel = net::connect(addresses, PROTOCOL, secret, &self.ours, self.deadline)?;
        let theirs = channel.recv(self.deadline)?;
        self.seat(channel, theirs, peer..peer + 1)
    }

    fn answer(&mut self, listener: &mut net::Listener) -> Result<()> {
        let higher = self.ours.rank + 1..self.ours.size;
        let (channel, theirs) = listener.accept(self.deadline).map_err(|error| {
            let missing = higher.clone().filter(|&peer| self.peers[peer].is_none());
            error.with_hint(format!(
                "still missing are the ranks {:?}",
                Vec::from_iter(missing)
            ))
        })?;
        // Sent even to a rank that disagrees, so that it can tell its user why.
        channel.send(&self.ours, self.deadline)?;
        self.seat(channel, theirs, higher)
    }

    fn seat(
        &mut self,
        channel: Channel,
        theirs: Hello,
        expected: std::ops::Range<usize>,
    ) -> Result<()> {
        let (ours, rank) = (&self.ours, theirs.rank);
        if theirs.size != ours.size || !expected.contains(&rank) || self.peers[rank].is_some() {
            return Err(Error::invalid(format!(
                "the peer at {} is rank {rank} of {}, which rank {} of {} does not expect there; \
                 give all ranks the same addresses, and each a rank of its own",
                channel.socket().peer(),
                theirs.size,
                ours.rank,
                ours.size
            )));
        }
        self.peers[rank] = Some((channel, theirs));
        Ok(())
    }

    fn each_peer(
        &mut self,
        mut action: impl FnMut(usize, &mut Channel) -> Result<()>,
    ) -> Result<()> {
        for (channel, theirs) in self.peers.iter_mut().flatten() {
            action(theirs.rank, channel).map_err(|error| blame(error, theirs.rank))?;
        }
        Ok(())
    }

    fn start(mut self) -> Result<Endpoint> {
        // No rank may listen for heartbeats while another is still connecting.
        // Those who came just in time are not turned away now.
        let deadline = self
            .deadline
            .max(Deadline::after(self.options.peer_timeout));
        self.each_peer(|_, channel| channel.send(&(), deadline))?;
        self.each_peer(|_, channel| channel.recv(deadline))?;
        let split = |peer: Option<(Channel, Hello)>| match peer {
            Some((channel, theirs)) => (Some(channel.into_socket()), theirs.max_message),
            None => (None, 0),
        };
        let (sockets, limits): (_, Vec<_>) = self.peers.into_iter().map(split).unzip();
        let poller = Arc::new(Poller::new()?);
        let transport = Tcp::new(sockets, Arc::clone(&poller), self.options)?;
        Endpoint::start(transport, poller, self.ours.rank, &limits, self.options)
    }
}

fn blame(error: Error, peer: usize) -> Error {
    match error.kind() {
        ErrorKind::InvalidInput => error,
        _ => error.with_hint(format!("that is rank {peer}")),
    }
}
