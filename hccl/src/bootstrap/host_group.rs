//! Ranks of one user on one host, each with a local socket to every other. `lccl` starts and ends
//! its groups through it.

use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};

use super::{FullMesh, MeshPeer};
use crate::{
    Error, ErrorKind, Result, Secret,
    net::{self, Address, Channel, Listener, Protocol},
};
use acl::internal::{Deadline, prelude::*};

const PROTOCOL: Protocol = Protocol {
    name: "host group",
    version: 3,
    max_message: 1 << 16,
};

/// How long to wait for an address that the previous group used. A forked child holds a copy of the
/// listening socket until it calls `exec`.
const REBIND_TIMEOUT: Duration = Duration::from_secs(1);
const REBIND_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug)]
struct Peer {
    rank: usize,
    size: usize,
    channel: Channel,
}

impl MeshPeer for Peer {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn channel(&self) -> &Channel {
        &self.channel
    }
}

/// One rank's connections.
#[derive(Debug)]
pub struct HostGroup {
    /// The ranks that have not left, in order.
    peers: Vec<Peer>,
    /// The first rank whose connection closed before it called [`leave`](Self::leave).
    dead: Option<usize>,
}

impl HostGroup {
    /// Waits for the `size` ranks that give the same `name`.
    pub fn connect(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        // Local sockets admit only this user.
        let secret = Secret::waived();
        let address = |rank| Address::Local(format!("hccl-rs/{name}/{rank}"));
        let rebind_deadline = deadline.min(Deadline::after(REBIND_TIMEOUT));
        let mut listener = loop {
            match Listener::bind(&address(rank), PROTOCOL, &secret) {
                Ok(listener) => break listener,
                Err(_) if rebind_deadline.pause(REBIND_INTERVAL) => {}
                Err(error) => {
                    return Err(error.with_hint(format!("another rank {rank} is already waiting")));
                }
            }
        };
        let ours = (rank, size);
        let connect = |peer| {
            let explain = |error| name_ranks(error, &[peer], "come", timeout);
            let mut channel = net::connect(&[address(peer)], PROTOCOL, &secret, &ours, deadline)
                .map_err(explain)?;
            let (rank, size) = channel.recv(deadline).map_err(explain)?;
            Ok(Peer {
                rank,
                size,
                channel,
            })
        };
        let accept = |missing: &[usize]| {
            let (channel, (rank, size)) = listener
                .accept(deadline)
                .map_err(|error| name_ranks(error, missing, "come", timeout))?;
            // If the peer has given up, it connects again or the first receive reports it.
            let _ = channel.send(&ours, deadline);
            Ok(Peer {
                rank,
                size,
                channel,
            })
        };
        let mut mesh = FullMesh::new(rank, size);
        mesh.connect_all(connect, accept)?;
        let peers = mesh.into_peers().into_iter().flatten().collect();
        Ok(Self { peers, dead: None })
    }

    /// Sends `message` to every other rank.
    pub fn send_to_all(&self, message: &impl Serialize, timeout: Duration) {
        let deadline = Deadline::after(timeout);
        for peer in &self.peers {
            // A peer that has gone is reported by the next receive.
            let _ = peer.channel.send(message, deadline);
        }
    }

    /// Receives one message from every other rank whose entry of `received` is still `None`. After
    /// a failure, `received` has all the messages that arrived.
    pub fn recv_from_all<T: DeserializeOwned>(
        &mut self,
        received: &mut [Option<T>],
        timeout: Duration,
    ) -> Result<()> {
        let mut deadline = Deadline::after(timeout);
        let mut silent = Vec::new();
        let mut lost = None;
        for Peer { rank, channel, .. } in &mut self.peers {
            if received[*rank].is_some() {
                continue;
            }
            match channel.recv(deadline) {
                Ok(message) => received[*rank] = Some(message),
                Err(error) if error.kind() == ErrorKind::Timeout => silent.push(*rank),
                Err(error) => {
                    lost.get_or_insert(name_ranks(error, &[*rank], "answer", timeout));
                    deadline = Deadline::after(Duration::ZERO);
                }
            }
        }
        match lost {
            Some(error) => Err(error),
            None if silent.is_empty() => Ok(()),
            None => Err(timed_out(&silent, "answer", timeout)),
        }
    }

    /// Tells the others that this rank has finished.
    pub fn leave(&self, timeout: Duration) {
        self.send_to_all(&(), timeout);
    }

    /// Waits until every other rank has [left](Self::leave) or died. It can be called again after a
    /// timeout.
    pub fn wait_for_all(&mut self, timeout: Duration) -> Result<()> {
        self.remove_finished(Deadline::after(timeout));
        let remaining: Vec<_> = self.peers.iter().map(|peer| peer.rank).collect();
        if remaining.is_empty() {
            Ok(())
        } else {
            Err(timed_out(&remaining, "finish", timeout))
        }
    }

    /// Fails if a rank has died. It does not block. Call it only when no other message than that of
    /// [`leave`](Self::leave) can arrive.
    pub fn check(&mut self) -> Result<()> {
        self.remove_finished(Deadline::after(Duration::ZERO));
        let died = |rank| Error::new(ErrorKind::Disconnected, format!("rank {rank} died"));
        self.dead.map_or(Ok(()), |rank| Err(died(rank)))
    }

    /// Removes the ranks that leave or die before `deadline`.
    fn remove_finished(&mut self, deadline: Deadline) {
        self.peers
            .retain_mut(|peer| match peer.channel.recv::<()>(deadline) {
                Ok(()) => false,
                Err(error) if error.kind() == ErrorKind::Timeout => true,
                Err(_) => {
                    self.dead.get_or_insert(peer.rank);
                    false
                }
            });
    }
}

/// Restates a socket's error in terms of the `ranks` that were waited for.
fn name_ranks(error: Error, ranks: &[usize], verb: &str, timeout: Duration) -> Error {
    match (error.kind(), ranks) {
        (ErrorKind::Timeout, _) => timed_out(ranks, verb, timeout),
        (kind @ ErrorKind::Disconnected, [rank]) => Error::new(
            kind,
            format!("rank {rank} has given up or died; see its own error"),
        ),
        _ => error,
    }
}

fn timed_out(ranks: &[usize], verb: &str, timeout: Duration) -> Error {
    let who = match ranks {
        [rank] => format!("rank {rank}"),
        _ => format!("ranks {ranks:?}"),
    };
    let message = format!("{who} did not {verb} within {timeout:?}");
    Error::new(ErrorKind::Timeout, message)
}
