//! Connecting every rank to every other.
//!
//! Each rank connects to all lower ranks, and then accepts all higher ones. Rank 0 only accepts, so
//! no cycle of ranks can wait for each other.

use std::ops::Range;

use acl::internal::prelude::*;

use crate::{Error, Result, net::Channel};

/// A connection whose other end has said who it is.
pub(crate) trait MeshPeer {
    fn rank(&self) -> usize;
    /// The number of ranks that the peer expects.
    fn size(&self) -> usize;
    fn channel(&self) -> &Channel;
}

/// One rank's connections to the others.
#[derive(Debug)]
pub(crate) struct FullMesh<P> {
    rank: usize,
    /// Indexed by rank.
    peers: Vec<Option<P>>,
}

impl<P: MeshPeer> FullMesh<P> {
    /// A mesh with no connections yet. `rank` must be below `size`.
    pub(crate) fn new(rank: usize, size: usize) -> Self {
        let peers = (0..size).map(|_| None).collect();
        Self { rank, peers }
    }

    /// Makes all connections. `connect` is given a lower rank, and `accept` the higher ranks that
    /// are still missing.
    pub(crate) fn connect_all(
        &mut self,
        mut connect: impl FnMut(usize) -> Result<P>,
        mut accept: impl FnMut(&[usize]) -> Result<P>,
    ) -> Result<()> {
        for lower in 0..self.rank {
            self.insert(connect(lower)?, lower..lower + 1)?;
        }
        let higher = self.rank + 1..self.peers.len();
        let mut missing = Vec::from_iter(higher.clone());
        while !missing.is_empty() {
            let peer = accept(&missing)?;
            missing.retain(|&rank| rank != peer.rank());
            self.insert(peer, higher.clone())?;
        }
        Ok(())
    }

    fn insert(&mut self, peer: P, expected: Range<usize>) -> Result<()> {
        let rank = peer.rank();
        let size = self.peers.len();
        // A rank that gave up and connects again replaces its closed connection.
        let is_open = |earlier: &P| !earlier.channel().socket().is_closed();
        if peer.size() != size
            || !expected.contains(&rank)
            || self.peers[rank].as_ref().is_some_and(is_open)
        {
            return Err(Error::invalid(format!(
                "the peer at {} is rank {rank} of {}, which rank {} of {size} does not expect \
                 there; make them agree on the size and addresses, and give each its own rank",
                peer.channel().socket().peer(),
                peer.size(),
                self.rank,
            )));
        }
        self.peers[rank] = Some(peer);
        Ok(())
    }

    /// The connection to another rank. [`connect_all`](Self::connect_all) must have succeeded.
    pub(crate) fn peer(&mut self, rank: usize) -> &mut P {
        self.peers[rank].as_mut().expect("the mesh is connected")
    }

    /// The connections by rank, with `None` for this rank.
    pub(crate) fn into_peers(self) -> Vec<Option<P>> {
        self.peers
    }
}
