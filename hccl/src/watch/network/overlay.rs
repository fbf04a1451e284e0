//! A rank's connections to some of the others, over which it reaches all, and notices a death.
//!
//! A rank dials those at distances 1, 2, 3, 4, 8, 16 and so on after it, so a job of 256 has about
//! 18 connections on each rank. In place of a rank that has gone, it takes the next.
//!
//! A rank has died if a connection to it ends with no goodbye, and its address then refuses a new
//! one. A firewall that only drops or resets connections does not cause both.

use std::collections::BTreeSet;
use std::{
    cell::LazyCell,
    io,
    sync::mpsc::{self, Receiver, Sender},
    time::{Duration, Instant},
};

use acl::internal::{Deadline, spawn_named};
use rustix::event::PollFd;

use super::{
    Notifier,
    link::Link,
    messages::{Message, PROTOCOL},
};
use crate::{
    ErrorKind, Secret,
    bootstrap::Contacts,
    net::{self, Address, Channel, Listener},
};

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long after a connection has ended its goodbye may still arrive by way of other ranks. The
/// two neighbours in rank order know the most about a rank, so the others let them report it first.
const NEIGHBOUR_GRACE: Duration = Duration::from_millis(200);
const GRACE: Duration = Duration::from_millis(600);
/// The most messages that are taken from one link before the others have their turn.
const MAX_READS: usize = 256;

pub(super) enum Input {
    /// There is a new connection to this rank, which needs a hello.
    Linked(usize),
    Message(usize, Box<Message>),
    Died(usize),
}

enum Dialled {
    Connected(Channel),
    /// Nobody listens at its address, or another program does.
    Refused,
    NoAnswer,
}

struct Peer {
    addresses: Vec<Address>,
    /// It has left or died.
    is_gone: bool,
    /// A connection to it has ended with no goodbye, and there has been no new one.
    is_lost: bool,
    is_being_dialled: bool,
    was_dialled: bool,
    next_dial: Instant,
    pause: Duration,
}

pub(super) struct Overlay {
    rank: usize,
    peers: Vec<Peer>,
    links: Vec<Link>,
    listener: Option<Listener>,
    /// After a failure to accept, the listener rests until then.
    next_accept: Instant,
    secret: Secret,
    notifier: Notifier,
    /// The two ends of the channel by which the threads that dial report, each with its rank.
    report: Sender<(usize, Dialled)>,
    reports: Receiver<(usize, Dialled)>,
}

impl Overlay {
    pub(super) fn new(rank: usize, contacts: Contacts, notifier: Notifier) -> Self {
        let Contacts {
            mut listener,
            addresses,
            secret,
        } = contacts;
        listener.iter_mut().for_each(|it| it.set_secret(&secret));
        let peer = |addresses| Peer {
            addresses,
            is_gone: false,
            is_lost: false,
            is_being_dialled: false,
            was_dialled: false,
            next_dial: Instant::now(),
            pause: FIRST_PAUSE,
        };
        let (report, reports) = mpsc::channel();
        Self {
            rank,
            peers: addresses.into_iter().map(peer).collect(),
            links: Vec::new(),
            listener,
            next_accept: Instant::now(),
            secret,
            notifier,
            report,
            reports,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.peers.len()
    }

    /// Whether some other rank would notice if this one died.
    pub(super) fn is_connected(&self) -> bool {
        self.links.iter().any(|link| link.is_greeted)
    }

    pub(super) fn is_gone(&self, rank: usize) -> bool {
        self.peers[rank].is_gone
    }

    pub(super) fn set_gone(&mut self, rank: usize) {
        self.peers[rank].is_gone = true;
        // At the end of a job, the rank that takes its place is about to leave too.
        let pause = Instant::now() + GRACE;
        for rank in self.successors() {
            let peer = &mut self.peers[rank];
            if !peer.is_lost && !peer.was_dialled {
                peer.next_dial = pause;
            }
        }
    }

    /// Sends on each connection whose peer `is_for` accepts.
    pub(super) fn send_where(&mut self, is_for: impl Fn(usize) -> bool, message: &Message) {
        self.queue_where(is_for, message);
        self.send_queued();
    }

    /// Like [`send_where`](Self::send_where), but many messages then take one write.
    pub(super) fn queue_where(&mut self, is_for: impl Fn(usize) -> bool, message: &Message) {
        let is_open = |link: &&mut Link| is_for(link.peer) && !self.peers[link.peer].is_gone;
        let frame = LazyCell::new(|| encode(message));
        for link in self.links.iter_mut().filter(is_open) {
            frame.iter().for_each(|frame| link.queue(frame));
        }
    }

    pub(super) fn send_queued(&mut self) {
        self.links.iter_mut().for_each(Link::flush);
    }

    pub(super) fn send(&mut self, peer: usize, message: &Message) {
        let link = self.links.iter_mut().find(|link| link.peer == peer);
        if let Some((link, frame)) = link.zip(encode(message)) {
            link.send(&frame);
        }
    }

    /// Sends to `to`, or to the peer that comes closest before it. The message may be lost.
    pub(super) fn route(&mut self, to: usize, message: &Message) {
        let size = self.size();
        let distance = |from: usize| (to + size - from) % size;
        let is_closer = |link: &&mut Link| {
            distance(link.peer) < distance(self.rank)
                && !self.peers[link.peer].is_gone
                && link.has_room()
        };
        let links = self.links.iter_mut().filter(is_closer);
        let closest = links.min_by_key(|link| distance(link.peer));
        if let Some((link, frame)) = closest.zip(encode(message)) {
            link.send(&frame);
        }
    }

    /// Sleeps until something arrives, another thread notifies, or `timeout` has passed.
    pub(super) fn wait(&mut self, timeout: Duration) -> Vec<Input> {
        self.dial_where_due();
        let now = Instant::now();
        let dials = self
            .to_dial()
            .into_iter()
            .map(|rank| self.peers[rank].next_dial);
        let timers = dials.chain(Some(self.next_accept).filter(|&at| at > now));
        let timeout = timers
            .map(|at| at.saturating_duration_since(now))
            .fold(timeout, Duration::min);
        let mut fds = Vec::from_iter(self.links.iter().map(Link::poll_fd));
        let listener = self.listener.as_ref().filter(|_| self.next_accept <= now);
        fds.extend(
            listener
                .into_iter()
                .flat_map(|listener| listener.poll_fds()),
        );
        fds.push(self.notifier.poll_fd());
        net::poll(&mut fds, timeout);
        let mut ready = Vec::from_iter(fds.iter().map(|fd: &PollFd<'_>| !fd.revents().is_empty()));
        if ready.pop() == Some(true) {
            self.notifier.clear();
        }

        let mut inputs = Vec::new();
        let has_caller = ready.split_off(self.links.len()).contains(&true);
        for index in (0..ready.len()).rev().filter(|&index| ready[index]) {
            self.serve(index, &mut inputs);
        }
        if has_caller {
            self.accept(&mut inputs);
        }
        // After the messages, among which may be the goodbye of a rank that has refused.
        while let Ok((rank, outcome)) = self.reports.try_recv() {
            let peer = &mut self.peers[rank];
            peer.is_being_dialled = false;
            peer.next_dial = Instant::now() + peer.pause;
            peer.pause = LONGEST_PAUSE.min(peer.pause * 2);
            match outcome {
                Dialled::Connected(channel) => self.add_link(rank, channel, &mut inputs),
                Dialled::Refused if peer.is_lost => inputs.push(Input::Died(rank)),
                Dialled::Refused | Dialled::NoAnswer => {}
            }
        }
        inputs
    }

    /// Sends what is left, up to `deadline`.
    pub(super) fn flush(&mut self, deadline: Deadline) {
        while !self.links.iter().all(Link::is_flushed) && deadline.pause(Duration::from_millis(5)) {
            self.send_queued();
        }
    }

    fn serve(&mut self, index: usize, inputs: &mut Vec<Input>) {
        let size = self.size();
        let link = &mut self.links[index];
        let rank = link.peer;
        let peer = &mut self.peers[rank];
        link.flush();
        for _ in 0..MAX_READS {
            match link.receive() {
                Ok(None) => return,
                Ok(Some(message)) => {
                    if matches!(message, Message::Hello(_)) {
                        peer.is_lost = false;
                        peer.pause = FIRST_PAUSE;
                    }
                    inputs.extend(
                        message
                            .is_valid(size)
                            .then_some(Input::Message(rank, message.into())),
                    );
                }
                Err(error) => {
                    tracing::debug!(%error, peer = rank, "a connection of the watch has ended");
                    let is_neighbour = [1, size - 1].contains(&rank.abs_diff(self.rank));
                    let grace = if is_neighbour { NEIGHBOUR_GRACE } else { GRACE };
                    // A message that we have refused shows no death.
                    peer.is_lost |= link.is_greeted && error.kind() == ErrorKind::Disconnected;
                    peer.next_dial = peer.next_dial.max(Instant::now() + grace);
                    self.links.remove(index);
                    return;
                }
            }
        }
    }

    fn accept(&mut self, inputs: &mut Vec<Input>) {
        let Some(listener) = &mut self.listener else {
            return;
        };
        match listener.accept::<usize>(Deadline::after(Duration::ZERO)) {
            Ok((channel, rank)) if rank < self.size() => self.add_link(rank, channel, inputs),
            // It stays bound, since a refusal would be taken for this rank's death.
            Err(error) if error.kind() != ErrorKind::Timeout => {
                tracing::debug!(%error, "the watch could not accept a peer");
                self.next_accept = Instant::now() + GRACE;
            }
            _ => {}
        }
    }

    fn add_link(&mut self, rank: usize, channel: Channel, inputs: &mut Vec<Input>) {
        self.links.push(Link::new(rank, channel));
        inputs.push(Input::Linked(rank));
    }

    /// The ranks that this one should have dialled.
    fn successors(&self) -> Vec<usize> {
        let size = self.size();
        let distances = (0..usize::BITS).map(|power| 1 << power).chain([3]);
        let first_from = |distance| {
            let mut ranks = (distance..size).map(|distance| (self.rank + distance) % size);
            ranks.find(|&rank| !self.is_gone(rank) && !self.peers[rank].addresses.is_empty())
        };
        distances.filter_map(first_from).collect()
    }

    /// The ranks that need a connection, and are not being dialled.
    fn to_dial(&self) -> BTreeSet<usize> {
        let lost = (0..self.size()).filter(|&rank| self.peers[rank].is_lost);
        let needs_dial = |&rank: &usize| {
            let peer = &self.peers[rank];
            !peer.is_gone && !peer.is_being_dialled && !self.links.iter().any(|it| it.peer == rank)
        };
        lost.chain(self.successors()).filter(needs_dial).collect()
    }

    fn dial_where_due(&mut self) {
        for rank in self.to_dial() {
            let peer = &mut self.peers[rank];
            if peer.next_dial > Instant::now() {
                continue;
            }
            let addresses = peer.addresses.clone();
            let secret = self.secret.clone();
            let own = self.rank;
            let is_lost = peer.is_lost;
            let outcomes = self.report.clone();
            let notifier = self.notifier.clone();
            let run = move || {
                let _ = outcomes.send((rank, dial(&addresses, &secret, own, is_lost)));
                notifier.notify();
            };
            peer.is_being_dialled = spawn_named("hccl-watch-dial", run).is_ok();
            peer.was_dialled = true;
            peer.next_dial = Instant::now() + FIRST_PAUSE;
        }
    }
}

fn encode(message: &Message) -> Option<Vec<u8>> {
    let log = |error: &_| tracing::debug!(%error, "the watch has left a message out");
    net::encode(message, PROTOCOL.max_message)
        .inspect_err(log)
        .ok()
}

/// For a peer that `is_lost`, the first refusal decides. Its other addresses may drop packets, and
/// take seconds to fail.
fn dial(addresses: &[Address], secret: &Secret, own: usize, is_lost: bool) -> Dialled {
    let mut outcome = Dialled::NoAnswer;
    for address in addresses {
        let deadline = Deadline::after(DIAL_TIMEOUT);
        let error = match net::connect_once(address, PROTOCOL, secret, || own, deadline) {
            Ok(channel) => return Dialled::Connected(channel),
            Err(error) => error,
        };
        tracing::debug!(%error, "the watch could not connect to a peer");
        let cause = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if cause == Some(io::ErrorKind::ConnectionRefused) || error.kind() == ErrorKind::Refused {
            outcome = Dialled::Refused;
            if is_lost {
                break;
            }
        }
    }
    outcome
}
