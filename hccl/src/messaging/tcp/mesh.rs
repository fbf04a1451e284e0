//! Connecting every rank to every other.
//!
//! Each rank calls all lower ranks, and then answers all higher ones.

use std::{
    collections::HashMap,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use super::{
    Peer, Tcp,
    door::{self, Contact, Door, Hello},
    wire::PROTOCOL,
};
use crate::{
    Error, ErrorKind, Launch, Result, Secret,
    messaging::{Config, Endpoint, poller::Poller},
    net::{self, Address, Deadline},
};

/// A bound TCP address, at which endpoints are formed.
///
/// Callers without the secret are dropped, and never hold up the others.
#[derive(Debug)]
pub struct Listener {
    door: Door,
    address: SocketAddr,
    secret: Secret,
}

impl Listener {
    /// Listens on exactly `address`. Port 0 takes a free one.
    pub fn bind(address: impl ToSocketAddrs, secret: &Secret) -> Result<Self> {
        let listener = net::Listener::bind(&resolve(address)?[0], PROTOCOL, secret)?;
        Ok(Self {
            address: listener.address().as_tcp().expect("it was bound to one"),
            door: Door::new(listener),
            secret: secret.clone(),
        })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits up to `timeout` for one [`Endpoint::connect`], and gives rank 0 of those two ranks.
    ///
    /// It can be called again for each client, also after a timeout.
    pub fn accept(&mut self, config: &Config, timeout: Duration) -> Result<Endpoint> {
        let deadline = Deadline::after(timeout);
        loop {
            let mesh = Mesh {
                deadline,
                ..Mesh::new(0, 2, config)?
            };
            match mesh.form(Some(&mut self.door), &[], &self.secret) {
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
        config: &Config,
    ) -> Result<Endpoint> {
        let mesh = Mesh::new(rank, addresses.len(), config)?;
        let lower = Vec::from_iter(addresses[..rank].iter().map(|&at| vec![at.into()]));
        mesh.form(Some(&mut self.door), &lower, &self.secret)
    }
}

impl Endpoint {
    /// Connects the ranks of a job under any [launcher](Launch), and blocks until all have come.
    ///
    /// All ranks must make their `from_env` calls, this and [`Comm`](crate::Comm)'s, in the same
    /// order. A job on one host uses Unix sockets. Across hosts each rank listens on a free port
    /// until the group is complete, and admits anyone unless `HCCL_RS_SECRET` is set.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Config::new())
    }

    /// Like [`from_env`](Self::from_env), with other limits or with device pools.
    pub fn from_env_with(config: &Config) -> Result<Self> {
        let launch = Launch::from_env()?;
        let mesh = Mesh::new(launch.rank(), launch.size(), config)?;
        let (listener, addresses) = launch.listen(PROTOCOL, config.timeout()?)?;
        mesh.form(
            Some(&mut Door::new(listener)),
            &addresses[..launch.rank()],
            launch.secret(),
        )
    }

    /// Calls a [`Listener`], and gives rank 1 of those two ranks. Either may start first.
    pub fn connect(address: impl ToSocketAddrs, secret: &Secret, config: &Config) -> Result<Self> {
        Mesh::new(1, 2, config)?.form(None, &[resolve(address)?], secret)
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
    config: &'a Config,
    deadline: Deadline,
    /// By rank.
    peers: Vec<Option<Contact>>,
}

impl<'a> Mesh<'a> {
    fn new(rank: usize, size: usize, config: &'a Config) -> Result<Self> {
        config.check()?;
        if rank >= size {
            return Err(Error::invalid(format!(
                "there is no rank {rank} among {size} ranks"
            )));
        }
        Ok(Self {
            ours: Hello {
                rank,
                size,
                max_message: config.max_message,
                link: (config.pools.as_ref().map(|_| getrandom::u64()).transpose())
                    .map_err(|error| Error::other(error.to_string()))?,
            },
            config,
            deadline: Deadline::after(config.timeout()?),
            peers: (0..size).map(|_| None).collect(),
        })
    }

    fn form(
        mut self,
        door: Option<&mut Door>,
        lower: &[Vec<Address>],
        secret: &Secret,
    ) -> Result<Endpoint> {
        let Hello { rank, size, .. } = self.ours;
        let _span = tracing::info_span!("messaging", rank, size).entered();
        let form = || {
            for (peer, addresses) in lower.iter().enumerate() {
                (self.call(peer, addresses, secret)).map_err(|error| blame(error, peer))?;
            }
            if let Some(door) = door {
                (rank + 1..size).try_for_each(|_| self.answer(door))?;
            }
            self.start()
        };
        form().map_err(|error| error.on_rank(rank))
    }

    fn call(&mut self, peer: usize, addresses: &[Address], secret: &Secret) -> Result<()> {
        let contact = door::call(addresses, secret, self.ours, self.deadline)?;
        self.seat(contact, peer..peer + 1)
    }

    fn answer(&mut self, door: &mut Door) -> Result<()> {
        let higher = self.ours.rank + 1..self.ours.size;
        let contact = door.answer(self.ours, self.deadline).map_err(|error| {
            let missing = Vec::from_iter(higher.clone().filter(|&peer| self.peers[peer].is_none()));
            error.with_hint(format!("still missing are the ranks {missing:?}"))
        })?;
        self.seat(contact, higher)
    }

    fn seat(&mut self, contact: Contact, expected: std::ops::Range<usize>) -> Result<()> {
        let (ours, Hello { rank, size, .. }) = (self.ours, contact.hello);
        if size != ours.size || !expected.contains(&rank) || self.peers[rank].is_some() {
            return Err(Error::invalid(format!(
                "the peer at {} is rank {rank} of {size}, which rank {} of {} does not expect there; \
                 give all ranks the same addresses, and each a rank of its own",
                contact.channel.socket().peer(),
                ours.rank,
                ours.size
            )));
        }
        self.peers[rank] = Some(contact);
        Ok(())
    }

    fn each_peer(
        &mut self,
        mut action: impl FnMut(usize, &mut Contact) -> Result<()>,
    ) -> Result<()> {
        for contact in self.peers.iter_mut().flatten() {
            let peer = contact.hello.rank;
            action(peer, contact).map_err(|error| blame(error, peer))?;
        }
        Ok(())
    }

    fn start(mut self) -> Result<Endpoint> {
        let (rank, config) = (self.ours.rank, self.config);
        let pools =
            (config.pools.clone()).map(|pools| pools.with_peer_timeout(config.peer_timeout));
        let mut links = HashMap::new();
        // All go through their peers in rank order, so no two wait for each other.
        self.each_peer(|peer, contact| {
            let channel = contact.link.take().filter(|_| contact.hello.link.is_some());
            if let Some((pools, channel)) = pools.as_ref().zip(channel) {
                links.insert(peer, pools.over(channel, rank < peer)?);
            }
            Ok(())
        })?;
        // No rank may listen for heartbeats while another is still connecting. Those who came just
        // in time are not turned away now.
        let deadline = self.deadline.max(Deadline::after(config.peer_timeout));
        self.each_peer(|_, contact| contact.channel.send(&(), deadline))?;
        self.each_peer(|_, contact| contact.channel.recv(deadline))?;
        let split = |contact: Option<Contact>| match contact {
            Some(Contact { hello, channel, .. }) => {
                let peer = Peer::new(
                    hello.rank,
                    channel.into_socket(),
                    links.remove(&hello.rank),
                    config,
                );
                (Some(peer), hello.max_message)
            }
            None => (None, 0),
        };
        let (peers, limits): (_, Vec<_>) = self.peers.into_iter().map(split).unzip();
        let poller = Arc::new(Poller::new()?);
        let transport = Tcp::new(peers, Arc::clone(&poller), config)?;
        Endpoint::start(transport, poller, rank, &limits, config)
    }
}

fn blame(error: Error, peer: usize) -> Error {
    match error.kind() {
        ErrorKind::InvalidInput => error,
        _ => error.with_hint(format!("that is rank {peer}")),
    }
}
