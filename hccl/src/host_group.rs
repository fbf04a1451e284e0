//! Ranks of one user on one host, each with a local socket to every other. `lccl` starts and ends
//! its groups through it.

use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Error, ErrorKind, Result, Secret,
    net::{Address, Channel, Listener, Protocol, connect},
};
use acl::internal::{Deadline, prelude::*};

const PROTOCOL: Protocol = Protocol {
    name: "host group",
    version: 2,
    max_message: 1 << 16,
};

/// How long an address may outlive its last meeting, in a child that has yet to `exec`.
const RELEASE: Duration = Duration::from_secs(1);

/// One rank's connections.
#[derive(Debug)]
pub struct HostGroup {
    /// The ranks that have not left, in order.
    peers: Vec<(usize, Channel)>,
    /// The first that went without leaving.
    dead: Option<usize>,
}

impl HostGroup {
    /// Waits for the `size` ranks that give the same `name`.
    pub fn meet(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        let secret = Secret::waived();
        let address = |rank| Address::Local(format!("hccl-rs/{name}/{rank}"));
        let same_size = |peer: usize, theirs: usize| {
            if theirs == size {
                Ok(())
            } else {
                Err(Error::invalid(format!(
                    "rank {peer} expects {theirs} ranks, and rank {rank} expects {size}; make \
                     them agree"
                )))
            }
        };
        let released = deadline.min(Deadline::after(RELEASE));
        let mut listener = loop {
            match Listener::bind(&address(rank), PROTOCOL, &secret) {
                Ok(listener) => break listener,
                Err(_) if released.pause(RELEASE / 100) => {}
                Err(error) => {
                    return Err(error.with_hint(format!("another rank {rank} is already waiting")));
                }
            }
        };
        let mut peers = Vec::new();
        for peer in 0..rank {
            let late = |error| absent(error, &[peer], "come", timeout);
            let mut channel = connect(&[address(peer)], PROTOCOL, &secret, &(rank, size), deadline)
                .map_err(late)?;
            same_size(peer, channel.recv(deadline).map_err(late)?)?;
            peers.push((peer, channel));
        }
        let mut awaited: Vec<_> = (rank + 1..size).collect();
        while !awaited.is_empty() {
            let (channel, (peer, theirs)) = listener
                .accept(deadline)
                .map_err(|error| absent(error, &awaited, "come", timeout))?;
            // A caller that has given up is missed by the first exchange, or comes again.
            let _ = channel.send(&size, deadline);
            same_size(peer, theirs)?;
            awaited.retain(|&other| other != peer);
            peers.retain(|&(other, _)| other != peer);
            peers.push((peer, channel));
        }
        peers.sort_by_key(|&(peer, _)| peer);
        Ok(Self { peers, dead: None })
    }

    /// Sends `message` to every other rank.
    pub fn tell(&self, message: &impl Serialize, timeout: Duration) {
        let deadline = Deadline::after(timeout);
        for (_, channel) in &self.peers {
            // A peer that has gone is noticed when its answer is due.
            let _ = channel.send(message, deadline);
        }
    }

    /// Puts the next message of every other rank at its index of `heard`, unless one is there.
    /// After a failure, `heard` has all that came.
    pub fn hear<T: DeserializeOwned>(
        &mut self,
        heard: &mut [Option<T>],
        timeout: Duration,
    ) -> Result<()> {
        let mut deadline = Deadline::after(timeout);
        let mut silent = Vec::new();
        let mut lost = None;
        for (peer, channel) in &mut self.peers {
            if heard[*peer].is_some() {
                continue;
            }
            match channel.recv(deadline) {
                Ok(message) => heard[*peer] = Some(message),
                Err(error) if error.kind() == ErrorKind::Timeout => silent.push(*peer),
                Err(error) => {
                    lost.get_or_insert(absent(error, &[*peer], "answer", timeout));
                    deadline = Deadline::after(Duration::ZERO);
                }
            }
        }
        match lost {
            Some(error) => Err(error),
            None if silent.is_empty() => Ok(()),
            None => Err(late(&silent, "answer", timeout)),
        }
    }

    /// Tells the others that this rank has finished.
    pub fn leave(&self, timeout: Duration) {
        self.tell(&(), timeout);
    }

    /// Waits until every other rank has [left](Self::leave) or died. A timeout loses nothing.
    pub fn wait_for_all(&mut self, timeout: Duration) -> Result<()> {
        self.see_off(Deadline::after(timeout));
        let staying: Vec<_> = self.peers.iter().map(|&(peer, _)| peer).collect();
        if staying.is_empty() {
            Ok(())
        } else {
            Err(late(&staying, "finish", timeout))
        }
    }

    /// Fails if a rank has died. It does not block, and no exchange may be due.
    pub fn check(&mut self) -> Result<()> {
        self.see_off(Deadline::after(Duration::ZERO));
        let died = |rank| Error::new(ErrorKind::Disconnected, format!("rank {rank} died"));
        self.dead.map_or(Ok(()), |rank| Err(died(rank)))
    }

    fn see_off(&mut self, deadline: Deadline) {
        self.peers
            .retain_mut(|(peer, channel)| match channel.recv::<()>(deadline) {
                Ok(()) => false,
                Err(error) if error.kind() == ErrorKind::Timeout => true,
                Err(_) => {
                    self.dead.get_or_insert(*peer);
                    false
                }
            });
    }
}

/// Says what a failure of the socket to `ranks` means.
fn absent(error: Error, ranks: &[usize], verb: &str, timeout: Duration) -> Error {
    match (error.kind(), ranks) {
        (ErrorKind::Timeout, _) => late(ranks, verb, timeout),
        (kind @ ErrorKind::Disconnected, [rank]) => Error::new(
            kind,
            format!("rank {rank} has given up or died; see its own error"),
        ),
        _ => error,
    }
}

fn late(ranks: &[usize], verb: &str, timeout: Duration) -> Error {
    let who = match ranks {
        [rank] => format!("rank {rank}"),
        _ => format!("ranks {ranks:?}"),
    };
    let message = format!("{who} did not {verb} within {timeout:?}");
    Error::new(ErrorKind::Timeout, message)
}
