//! Making an endpoint: the full mesh of connections, the links between device pools, and the start.

use std::{collections::HashMap, net::ToSocketAddrs, sync::Arc};

use super::{
    Peer, Tcp,
    acceptor::{self, Acceptor, CallAgain, Hello, PeerConnection},
    pending_link::PendingLink,
    wire::PROTOCOL,
};
use crate::{
    Error, ErrorKind, Launch, Result, Secret,
    bootstrap::{FullMesh, MeshPeer, resolve},
    internal::random,
    messaging::{Config, Endpoint, poller::Poller},
    net::{Address, Channel},
};
use acl::internal::{Deadline, prelude::*};

impl Endpoint {
    /// Connects the ranks of a job under any [launcher](Launch), and blocks until all have come.
    ///
    /// All ranks must make their `from_env` calls, this and [`Comm`](crate::Comm)'s, in the same
    /// order. A job on one host uses Unix sockets. Across hosts each rank listens on a free port
    /// until the group is complete, so the job needs `HCCL_RS_SECRET`, or its waiver.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Config::new())
    }

    /// Like [`from_env`](Self::from_env), with other limits or with device pools.
    pub fn from_env_with(config: &Config) -> Result<Self> {
        let launch = Launch::from_env()?;
        let deadline = Deadline::after(config.timeout()?);
        let mesh = Mesh::new(launch.rank(), launch.size(), config)?;
        let (listener, addresses) = launch
            .listen(PROTOCOL, config.timeout()?)
            .map_err(|error| config.name_timeout(error))?;
        mesh.form(
            Some(&mut Acceptor::new(listener)),
            &addresses[..launch.rank()],
            &launch.secret(),
            deadline,
        )
    }

    /// Calls a [`Listener`](super::Listener), and gives rank 1 of those two ranks. Either may
    /// start first.
    pub fn connect(address: impl ToSocketAddrs, secret: &Secret, config: &Config) -> Result<Self> {
        let deadline = Deadline::after(config.timeout()?);
        let server = resolve(address)?.into_iter().map(Address::Tcp).collect();
        Mesh::new(1, 2, config)?.form(None, &[server], secret, deadline)
    }
}

impl MeshPeer for PeerConnection {
    fn rank(&self) -> usize {
        self.hello.rank
    }

    fn size(&self) -> usize {
        self.hello.size
    }

    fn channel(&self) -> &Channel {
        &self.channel
    }
}

/// One rank's connections, until all ranks are ready.
#[derive(Debug)]
pub(super) struct Mesh {
    ours: Hello,
    config: Config,
    peers: FullMesh<PeerConnection>,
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
                link: config.pools.is_some().then(random::u64).transpose()?,
            },
            config: config.clone(),
            peers: FullMesh::new(rank, size),
            links: HashMap::new(),
        })
    }

    pub(super) fn config(&self) -> &Config {
        &self.config
    }

    pub(super) fn form(
        mut self,
        mut acceptor: Option<&mut Acceptor>,
        lower: &[Vec<Address>],
        secret: &Secret,
        deadline: Deadline,
    ) -> Result<Endpoint> {
        let Hello { rank, size, .. } = self.ours;
        let _span = tracing::info_span!("messaging", rank, size).entered();
        let config = self.config.clone();
        let form = || loop {
            self.connect(acceptor.as_deref_mut(), lower, secret, deadline)?;
            // All go through their peers in rank order, so no two wait for each other.
            self.each_peer(|mesh, peer| mesh.link(peer, deadline))?;
            match self.agree_to_start(deadline)? {
                None => return self.into_endpoint(&config),
                Some(CallAgain::OtherConfig) => self = Self::new(rank, size, &config)?,
            }
        };
        form().map_err(|error: Error| config.name_timeout(error).on_rank(rank))
    }

    /// Connects to the `lower` ranks, and accepts the higher ones. Only the highest rank may lack a
    /// listener.
    pub(super) fn connect(
        &mut self,
        mut acceptor: Option<&mut Acceptor>,
        lower: &[Vec<Address>],
        secret: &Secret,
        deadline: Deadline,
    ) -> Result<()> {
        let ours = self.ours;
        let connect = |peer: usize| {
            acceptor::call(&lower[peer], secret, ours, deadline)
                .map_err(|error| tag_error(error, peer))
        };
        let accept = |missing: &[usize]| {
            let acceptor = acceptor.as_mut().expect("a rank below the highest listens");
            acceptor.answer(ours, deadline).map_err(|error| {
                error.with_hint(format!("still missing are the ranks {missing:?}"))
            })
        };
        self.peers.connect_all(connect, accept)
    }

    pub(super) fn channel(&mut self, peer: usize) -> &mut Channel {
        &mut self.peers.peer(peer).channel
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
        let connection = self.peers.peer(peer);
        let channel = connection
            .link
            .take()
            .filter(|_| connection.hello.link.is_some());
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

    /// A barrier. A rank that is still connecting sends no heartbeats, so it would look dead to one
    /// that had started.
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
        let split = |connection: Option<PeerConnection>| match connection {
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
        let (peers, limits): (_, Vec<_>) = self.peers.into_peers().into_iter().map(split).unzip();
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
