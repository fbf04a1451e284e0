//! Connecting every rank to every other.
//!
//! Each rank calls all lower ranks, and then answers all higher ones.

use std::{collections::HashMap, net::ToSocketAddrs, ops::Range, sync::Arc};

use super::{
    Peer, Tcp,
    acceptor::{self, Acceptor, CallAgain, Hello, PeerConnection},
    pending_link::PendingLink,
    wire::PROTOCOL,
};
use crate::{
    Error, ErrorKind, Launch, Result, Secret,
    messaging::{Config, Endpoint, poller::Poller},
    net::{Address, Channel},
};
use acl::internal::{Deadline, prelude::*};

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
        let deadline = Deadline::after(config.timeout()?);
        let mesh = Mesh::new(launch.rank(), launch.size(), config)?;
        let (listener, addresses) = launch.listen(PROTOCOL, config.timeout()?)?;
        mesh.form(
            Some(&mut Acceptor::new(listener)),
            &addresses[..launch.rank()],
            launch.secret(),
            deadline,
        )
    }

    /// Calls a [`Listener`](super::Listener), and gives rank 1 of those two ranks. Either may
    /// start first.
    pub fn connect(address: impl ToSocketAddrs, secret: &Secret, config: &Config) -> Result<Self> {
        let deadline = Deadline::after(config.timeout()?);
        Mesh::new(1, 2, config)?.form(None, &[resolve(address)?], secret, deadline)
    }
}

/// At least one address.
pub(super) fn resolve(address: impl ToSocketAddrs) -> Result<Vec<Address>> {
    let found = address
        .to_socket_addrs()
        .map_err(|error| Error::io("looking up the address", error));
    let addresses = Vec::from_iter(found?.map(Address::Tcp));
    if addresses.is_empty() {
        Err(Error::invalid("the name has no address"))
    } else {
        Ok(addresses)
    }
}

/// One rank's connections, until all ranks are ready.
#[derive(Debug)]
pub(super) struct Mesh {
    ours: Hello,
    config: Config,
    /// By rank.
    peers: Vec<Option<PeerConnection>>,
    links: HashMap<usize, PendingLink>,
}

impl Mesh {
    pub(super) fn new(rank: usize, size: usize, config: &Config) -> Result<Self> {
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
                link: config
                    .pools
                    .as_ref()
                    .map(|_| getrandom::u64())
                    .transpose()
                    .map_err(|error| Error::other(error.to_string()))?,
            },
            config: config.clone(),
            peers: (0..size).map(|_| None).collect(),
            links: HashMap::new(),
        })
    }

    pub(super) fn config(&self) -> &Config {
        &self.config
    }

    pub(super) fn form(
        mut self,
        mut door: Option<&mut Acceptor>,
        lower: &[Vec<Address>],
        secret: &Secret,
        deadline: Deadline,
    ) -> Result<Endpoint> {
        let Hello { rank, size, .. } = self.ours;
        let _span = tracing::info_span!("messaging", rank, size).entered();
        let config = self.config.clone();
        let form = || loop {
            for (peer, addresses) in lower.iter().enumerate() {
                self.call(peer, addresses, secret, deadline)
                    .map_err(|error| tag_error(error, peer))?;
            }
            if let Some(door) = &mut door {
                (rank + 1..size).try_for_each(|_| self.answer(door, deadline))?;
            }
            // All go through their peers in rank order, so no two wait for each other.
            self.each_peer(|mesh, peer| mesh.link(peer, deadline))?;
            match self.agree_to_start(deadline)? {
                None => return self.into_endpoint(&config),
                Some(CallAgain::OtherConfig) => self = Self::new(rank, size, &config)?,
            }
        };
        form().map_err(|error: Error| error.on_rank(rank))
    }

    fn call(
        &mut self,
        peer: usize,
        addresses: &[Address],
        secret: &Secret,
        deadline: Deadline,
    ) -> Result<()> {
        let contact = acceptor::call(addresses, secret, self.ours, deadline)?;
        self.seat(contact, peer..peer + 1)
    }

    pub(super) fn answer(&mut self, door: &mut Acceptor, deadline: Deadline) -> Result<()> {
        let higher = self.ours.rank + 1..self.ours.size;
        let contact = door.answer(self.ours, deadline).map_err(|error| {
            let missing = Vec::from_iter(higher.clone().filter(|&peer| self.peers[peer].is_none()));
            error.with_hint(format!("still missing are the ranks {missing:?}"))
        })?;
        self.seat(contact, higher)
    }

    fn seat(&mut self, contact: PeerConnection, expected: Range<usize>) -> Result<()> {
        let ours = self.ours;
        let Hello { rank, size, .. } = contact.hello;
        if size != ours.size || !expected.contains(&rank) || self.peers[rank].is_some() {
            return Err(Error::invalid(format!(
                "the peer at {} is rank {rank} of {size}, which rank {} of {} does not expect \
                 there; give all ranks the same addresses, and each a rank of its own",
                contact.channel.socket().peer(),
                ours.rank,
                ours.size
            )));
        }
        self.peers[rank] = Some(contact);
        Ok(())
    }

    fn contact(&mut self, peer: usize) -> &mut PeerConnection {
        self.peers[peer].as_mut().expect("the peer has been seated")
    }

    pub(super) fn channel(&mut self, peer: usize) -> &mut Channel {
        &mut self.contact(peer).channel
    }

    fn each_peer(&mut self, mut action: impl FnMut(&mut Self, usize) -> Result<()>) -> Result<()> {
        let Hello { rank, size, .. } = self.ours;
        for peer in (0..size).filter(|&peer| peer != rank) {
            action(self, peer).map_err(|error| tag_error(error, peer))?;
        }
        Ok(())
    }

    /// Begins the link to a peer, if both ends have device pools.
    pub(super) fn start_link(&mut self, peer: usize) -> Result<()> {
        let contact = self.contact(peer);
        let channel = contact.link.take().filter(|_| contact.hello.link.is_some());
        if let Some((pools, channel)) = self.config.pools.clone().zip(channel) {
            let pools = pools.with_peer_timeout(self.config.peer_timeout);
            let link = PendingLink::start(pools, channel, self.ours.rank < peer)?;
            self.links.insert(peer, link);
        }
        Ok(())
    }

    /// Waits for the link to a peer, and says whether it is made or there is none to make.
    pub(super) fn wait_link(&mut self, peer: usize, deadline: Deadline) -> Result<bool> {
        let link = self.links.get_mut(&peer);
        link.map_or(Ok(true), |link| link.wait(deadline))
    }

    fn link(&mut self, peer: usize, deadline: Deadline) -> Result<()> {
        self.start_link(peer)?;
        if self.wait_link(peer, deadline)? {
            return Ok(());
        }
        let message = "the link between the device pools was not made in time";
        Err(Error::new(ErrorKind::Timeout, message))
    }

    /// No rank may listen for heartbeats while another is still connecting.
    fn agree_to_start(&mut self, deadline: Deadline) -> Result<Option<CallAgain>> {
        self.each_peer(|mesh, peer| mesh.channel(peer).send(&(), deadline))?;
        let mut again = None;
        self.each_peer(|mesh, peer| {
            again = again.or(mesh.channel(peer).recv(deadline)?);
            Ok(())
        })?;
        Ok(again)
    }

    /// `config` must [connect like](Config::connects_like) the mesh's own.
    pub(super) fn into_endpoint(mut self, config: &Config) -> Result<Endpoint> {
        let split = |contact: Option<PeerConnection>| match contact {
            Some(PeerConnection { hello, channel, .. }) => {
                let peer = Peer::new(
                    hello.rank,
                    channel.into_socket(),
                    self.links
                        .remove(&hello.rank)
                        .and_then(PendingLink::into_link),
                    config,
                );
                (Some(peer), hello.max_message)
            }
            None => (None, 0),
        };
        let (peers, limits): (_, Vec<_>) = self.peers.into_iter().map(split).unzip();
        let poller = Arc::new(Poller::new()?);
        let transport = Tcp::new(peers, Arc::clone(&poller), config)?;
        Endpoint::start(transport, poller, self.ours.rank, &limits, config)
    }
}

fn tag_error(error: Error, peer: usize) -> Error {
    match error.kind() {
        ErrorKind::InvalidInput => error,
        _ => error.with_hint(format!("that is rank {peer}")),
    }
}
