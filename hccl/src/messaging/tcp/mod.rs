//! The default transport: one socket to each peer.

mod acceptor;
mod device;
mod listener;
mod mesh;
mod peer;
mod pending_link;
mod sender;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    mem,
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use device::{Gets, Pools};
pub use listener::Listener;
use peer::{Body, Notices, Peer};

use super::{
    Config, Envelope,
    payload::AnyBuffer,
    poller::Poller,
    transport::{Id, Notice, Registration, Route, Teardown, Transport},
};
use crate::{Error, Result, link::Link, net::Heartbeat};
use acl::internal::{Deadline, prelude::*, spawn_named};

/// How long closing waits for peers to close their ends too.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

struct Tcp {
    /// By rank. It is `None` for this rank and for lost peers.
    peers: Vec<Option<Peer>>,
    poller: Arc<Poller>,
    notices: Notices,
    /// Peers whose acknowledgement is delayed, so that it can share a packet with the next message.
    delayed_acks: Vec<usize>,
    /// When the peers' heartbeats are next checked.
    next_heartbeat_check: Instant,
    pools: Pools,
    /// Peers with device receives, which must be polled.
    polled: Vec<usize>,
    /// Threads that close the links of lost peers, which can take as long as a heartbeat timeout.
    closing_links: Vec<JoinHandle<()>>,
}

impl Tcp {
    fn new(peers: Vec<Option<Peer>>, poller: Arc<Poller>, config: &Config) -> Result<Self> {
        for (rank, peer) in peers.iter().enumerate() {
            peer.iter()
                .try_for_each(|peer| poller.add(&peer.socket, rank))?;
        }
        Ok(Self {
            peers,
            poller,
            notices: Notices::new(),
            delayed_acks: Vec::new(),
            next_heartbeat_check: Instant::now(),
            pools: Pools::new(config.pools.as_ref()),
            polled: Vec::new(),
            closing_links: Vec::new(),
        })
    }

    fn gets(&self, rank: usize) -> Option<&Gets> {
        self.peers[rank].as_ref()?.gets.as_ref()
    }

    /// Runs `action` on a peer that is not lost, and then writes its queued frames. An error marks
    /// the peer as lost.
    fn with_peer(
        &mut self,
        rank: usize,
        action: impl FnOnce(&mut Peer, &mut Notices) -> Result<()>,
    ) {
        let Some(peer) = &mut self.peers[rank] else {
            return;
        };
        let outcome = action(peer, &mut self.notices).and_then(|()| {
            peer.sender.write(&peer.socket).inspect_err(|_| {
                // The peer may have sent acknowledgements before it closed, so read those first.
                while let Ok(true) = peer.read(&mut self.notices) {}
            })?;
            let is_blocked = !peer.sender.is_idle();
            if mem::replace(&mut peer.is_blocked, is_blocked) == is_blocked {
                Ok(())
            } else {
                self.poller
                    .set_write_interest(&peer.socket, rank, is_blocked)
            }
        });
        if let Err(error) = outcome {
            self.fail_peer(rank, error);
        }
    }

    fn fail_peer(&mut self, rank: usize, error: Error) {
        let Some(peer) = self.peers[rank].take() else {
            return;
        };
        let error = if peer.is_leaving {
            error.with_hint(format!(
                "that is rank {rank}, which has closed its endpoint"
            ))
        } else {
            error.with_hint(format!("that is rank {rank}"))
        };
        self.poller.remove(&peer.socket);
        peer.socket.shut_down();
        let (_, link) = peer.fail(&error, &mut self.notices);
        self.closing_links
            .extend(link.and_then(close_in_background));
        self.notices.push_back(Notice::Lost(rank, error));
    }

    fn with_each_peer(&mut self, mut action: impl FnMut(&mut Peer) -> Result<()>) {
        (0..self.peers.len()).for_each(|rank| self.with_peer(rank, |peer, _| action(peer)));
    }

    fn acknowledge(&mut self, rank: usize, message: Id) {
        match self.peers[rank]
            .as_mut()
            .map(|peer| peer.acknowledge(message))
        {
            Some(true) if self.delayed_acks.contains(&rank) => {}
            Some(true) => self.delayed_acks.push(rank),
            _ => self.with_peer(rank, |_, _| Ok(())),
        }
    }

    fn take_body(&mut self, route: Route, envelope: Envelope) -> Body {
        let body = self.peers[route.peer]
            .as_mut()
            .and_then(|peer| peer.take_body(envelope.id));
        body.expect("a message of a live peer is received once")
    }
}

impl Transport for Tcp {
    fn check_buffer(&self, peer: usize, buffer: &AnyBuffer) -> Result<()> {
        let Some(bytes) = buffer.on_device() else {
            return Ok(());
        };
        self.pools.find(&bytes)?;
        self.gets(peer).map(drop).ok_or_else(|| {
            Error::invalid(format!(
                "rank {peer} has no device pools, so it takes only host memory; \
                 give it some with `Config::with_device_pools`"
            ))
        })
    }

    fn send(&mut self, route: Route, envelope: Envelope, buffer: AnyBuffer) {
        let location = buffer
            .on_device()
            .map(|bytes| self.pools.find(&bytes).expect("it was admitted"));
        self.with_peer(route.peer, |peer, _| {
            peer.note_send();
            peer.sender
                .start(route.tag, envelope, buffer, location.unwrap_or_default());
            Ok(())
        });
    }

    fn watch(&mut self, _: Route) {}

    fn recv(&mut self, id: Id, route: Route, envelope: Envelope, mut buffer: AnyBuffer) {
        match self.take_body(route, envelope) {
            Body::Inline(bytes) => {
                buffer.bytes_mut()[..bytes.len()].copy_from_slice(&bytes);
                self.notices.push_back(Notice::Finished(id, buffer));
                self.acknowledge(route.peer, envelope.id);
            }
            Body::Offered(location) if envelope.is_on_device() => {
                if !self.polled.contains(&route.peer) {
                    self.polled.push(route.peer);
                }
                self.with_peer(route.peer, |peer, _| {
                    let gets = peer.gets.as_mut().expect("the buffer was admitted");
                    gets.start(id, envelope, buffer, location)
                });
            }
            Body::Offered(_) => self.with_peer(route.peer, |peer, _| {
                peer.pull(id, envelope, buffer);
                Ok(())
            }),
        }
    }

    fn discard(&mut self, route: Route, envelope: Envelope) {
        self.take_body(route, envelope);
        self.acknowledge(route.peer, envelope.id);
    }

    unsafe fn register(&mut self, _: usize, _: usize) -> Result<Registration> {
        Ok(Box::new(()))
    }

    fn flush(&mut self) {
        while let Some(rank) = self.delayed_acks.pop() {
            self.with_peer(rank, |_, _| Ok(()));
        }
    }

    fn poll_interval(&self) -> Duration {
        let intervals = self
            .polled
            .iter()
            .filter_map(|&rank| self.gets(rank)?.poll_interval());
        intervals.min().unwrap_or(Heartbeat::INTERVAL / 2)
    }

    fn progress(&mut self, ready: &[usize], since: Instant) {
        let now = Instant::now();
        for &rank in ready {
            self.with_peer(rank, |peer, notices| peer.read(notices).map(drop));
        }
        for rank in mem::take(&mut self.polled) {
            self.with_peer(rank, Peer::collect_finished);
            self.polled
                .extend(self.gets(rank).and_then(Gets::poll_interval).map(|_| rank));
        }
        if now >= self.next_heartbeat_check {
            self.next_heartbeat_check = now + Heartbeat::INTERVAL / 4;
            self.with_each_peer(|peer| peer.beat(since));
        }
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn leave(&mut self) {
        self.with_each_peer(|peer| {
            peer.sender.frames.begin(wire::LEAVING, 0);
            Ok(())
        });
    }

    fn close(&mut self, error: &Error) -> Teardown {
        self.flush();
        let mut sockets = Vec::new();
        let mut links = Vec::new();
        for peer in self.peers.iter_mut().filter_map(Option::take) {
            peer.socket.stop_writing();
            self.poller.remove(&peer.socket);
            let (socket, link) = peer.fail(error, &mut self.notices);
            sockets.push(socket);
            links.extend(link);
        }
        self.pools = Pools::new(None);
        let mut closing = mem::take(&mut self.closing_links);
        Box::new(move || {
            let deadline = Deadline::after(CLOSE_TIMEOUT);
            // Closing with unread bytes would reset the connection, and lose our last
            // acknowledgements.
            for socket in sockets {
                socket.skip_to_end(deadline);
            }
            closing.extend(links.into_iter().filter_map(close_in_background));
            for thread in closing {
                if thread.join().is_err() {
                    tracing::error!("closing a link panicked");
                }
            }
        })
    }
}

/// If no thread can be started, the link is dropped on this one.
fn close_in_background(link: Link) -> Option<JoinHandle<()>> {
    let close = move || {
        // The peer is usually gone already, so a failure is expected and needs no warning.
        if let Err(error) = link.close() {
            tracing::debug!(%error, "closed a peer's link");
        }
    };
    spawn_named("hccl-unlink", close).ok()
}
