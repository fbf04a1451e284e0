//! The bookkeeping of one endpoint: matching, limits and outcomes. It never waits.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::{
    Config, Envelope,
    events::{Events, Watch},
    payload::Held,
    transport::{Id, Notice, Registration, Route, Transport},
};
use crate::{Error, ErrorKind, Result};

/// Unfinished sends to one peer, on all tags. It bounds what a receiver has to remember.
pub(super) const MAX_UNFINISHED: usize = 1 << 20;

/// What a future can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    /// A request has finished, or one of a set.
    Finished(Id),
    Arrival(Route),
    Room(Route),
    Event,
    /// Only the leader need look again.
    Nap,
    Everything,
}

/// Who collects a request's outcome.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    Handle,
    Set(Id),
    Nobody,
}

/// A request's buffer, or its failure and the buffer if that is safe to have.
pub(super) type Outcome = Result<Held, (Error, Option<Held>)>;

struct Slot {
    route: Route,
    envelope: Envelope,
    is_send: bool,
    owner: Owner,
    outcome: Option<Outcome>,
}

/// One route. It exists only while something is on it.
#[derive(Default)]
pub(super) struct Lane {
    pub(super) waiting: VecDeque<Envelope>,
    pub(super) sends: usize,
    send_bytes: usize,
    pub(super) channel: Option<Watch>,
}

#[derive(Default)]
struct Peer {
    /// The smaller of the two ends' limits.
    max_message: usize,
    sends: usize,
    receives: usize,
    is_leaving: bool,
    failure: Option<Error>,
}

pub(super) struct State {
    transport: Box<dyn Transport>,
    rank: usize,
    max_pending: usize,
    max_pending_bytes: usize,
    peers: Vec<Peer>,
    pub(super) lanes: HashMap<Route, Lane>,
    slots: HashMap<Id, Slot>,
    /// For each set, its finished requests.
    pub(super) sets: HashMap<Id, Vec<Id>>,
    pub(super) events: Events,
    /// What has changed since the engine last looked.
    pub(super) touched: Vec<Topic>,
    last_id: Id,
    /// The first failure of a request whose outcome nobody collects.
    unreported: Option<Error>,
    is_closed: bool,
}

impl State {
    /// `limits` holds each rank's largest message.
    pub(super) fn new(
        transport: Box<dyn Transport>,
        rank: usize,
        limits: &[usize],
        config: &Config,
    ) -> Self {
        let peer = |&limit: &usize| Peer {
            max_message: limit.min(config.max_message),
            ..Peer::default()
        };
        Self {
            transport,
            rank,
            max_pending: config.max_pending,
            max_pending_bytes: config.max_pending_bytes,
            peers: limits.iter().map(peer).collect(),
            lanes: HashMap::new(),
            slots: HashMap::new(),
            sets: HashMap::new(),
            events: Events::default(),
            touched: Vec::new(),
            // A message's id names it in traces, so those of two endpoints must not meet.
            last_id: getrandom::u64().unwrap_or_default() >> 1,
            unreported: None,
            is_closed: false,
        }
    }

    pub(super) fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn check_open(&self) -> Result<()> {
        match self.is_closed {
            true => Err(closed()),
            false => Ok(()),
        }
    }

    pub(super) fn check_peer(&self, peer: usize) -> Result<()> {
        self.check_open()?;
        match self.peers.get(peer) {
            Some(_) if peer == self.rank => Err(Error::invalid(format!(
                "rank {peer} is this endpoint itself; messages go only to other ranks"
            ))),
            Some(peer) => peer.failure.clone().map_or(Ok(()), Err),
            None => Err(Error::invalid(format!(
                "there is no rank {peer} among {} ranks",
                self.peers.len()
            ))),
        }
    }

    pub(super) fn has_room(&self, lane: &Lane) -> bool {
        let credits = lane.channel.as_ref().map(Watch::credits);
        lane.sends < credits.unwrap_or(self.max_pending) && lane.send_bytes < self.max_pending_bytes
    }

    fn check_send(&self, route: Route, buffer: &Held, size: usize) -> Result<()> {
        let Route { peer, tag } = route;
        self.check_peer(peer)?;
        self.transport.admit(peer, buffer)?;
        let limit = self.peers[peer].max_message;
        if size > limit {
            return Err(Error::invalid(format!(
                "a message of {size} bytes is above the limit of {limit} towards rank {peer}; \
                 split it, or raise `Config::with_max_message` at both ends"
            )));
        }
        if let Some(lane) = self.lanes.get(&route).filter(|lane| !self.has_room(lane)) {
            let message = format!(
                "rank {peer} has yet to receive {} messages ({} bytes) on {tag}; \
                 send again when one has finished",
                lane.sends, lane.send_bytes
            );
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        if self.peers[peer].sends >= MAX_UNFINISHED {
            let message = format!(
                "rank {peer} has yet to receive {MAX_UNFINISHED} messages, the limit for all tags"
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(())
    }

    pub(super) fn send(&mut self, route: Route, buffer: Held) -> Result<Id, (Error, Held)> {
        let envelope = Envelope::of(&*buffer, self.new_id());
        if let Err(error) = self.check_send(route, &buffer, envelope.byte_len()) {
            return Err((error, buffer));
        }
        let lane = self.lanes.entry(route).or_default();
        lane.sends += 1;
        lane.send_bytes += envelope.byte_len();
        self.peers[route.peer].sends += 1;
        self.open_slot(envelope.id, route, envelope, true);
        acl::testing::signal(envelope.sent());
        self.transport.send(route, envelope, buffer);
        self.absorb();
        Ok(envelope.id)
    }

    fn open_slot(&mut self, id: Id, route: Route, envelope: Envelope, is_send: bool) {
        let slot = Slot {
            route,
            envelope,
            is_send,
            owner: Owner::Handle,
            outcome: None,
        };
        self.slots.insert(id, slot);
    }

    /// The oldest message of a route, which stays there.
    pub(super) fn peek(&mut self, route: Route) -> Result<Option<Envelope>> {
        self.check_peer(route.peer)?;
        let oldest = self.lanes.get(&route).and_then(|lane| lane.waiting.front());
        match oldest {
            Some(envelope) => acl::testing::awaited(envelope.sent()),
            None => self.transport.watch(route),
        }
        Ok(oldest.copied())
    }

    /// Takes away the message that `peek` has shown.
    pub(super) fn pop(&mut self, route: Route) {
        if let Some(lane) = self.lanes.get_mut(&route) {
            lane.waiting.pop_front();
        }
        self.tidy(route);
    }

    pub(super) fn tidy(&mut self, route: Route) {
        let is_idle =
            |lane: &Lane| lane.sends == 0 && lane.waiting.is_empty() && lane.channel.is_none();
        if self.lanes.get(&route).is_some_and(is_idle) {
            self.lanes.remove(&route);
        }
    }

    pub(super) fn recv(
        &mut self,
        route: Route,
        envelope: Envelope,
        buffer: Held,
    ) -> Result<Id, (Error, Held)> {
        let checked = (self.check_peer(route.peer))
            .and_then(|()| self.transport.admit(route.peer, &buffer))
            .and_then(|()| envelope.check_fits(&Envelope::of(&*buffer, 0), route));
        if let Err(error) = checked {
            return Err((error, buffer));
        }
        let id = self.new_id();
        self.peers[route.peer].receives += 1;
        self.open_slot(id, route, envelope, false);
        match envelope.is_on_device() {
            true => {
                acl::testing::awaited(envelope.sent());
                self.touched.push(Topic::Nap);
            }
            false => acl::testing::signal(envelope.taken()),
        }
        self.transport.recv(id, route, envelope, buffer);
        self.absorb();
        Ok(id)
    }

    pub(super) fn discard(&mut self, route: Route, envelope: Envelope) {
        if self.check_peer(route.peer).is_ok() {
            acl::testing::signal(envelope.taken());
            self.transport.discard(route, envelope);
            self.absorb();
        }
    }

    pub(super) fn register(&mut self, address: usize, size: usize) -> Result<Registration> {
        self.check_open()?;
        self.transport.register(address, size)
    }

    pub(super) fn is_finished(&self, id: Id) -> bool {
        (self.slots.get(&id)).is_some_and(|slot| slot.outcome.is_some())
    }

    /// Ends a request that has finished.
    pub(super) fn collect(&mut self, id: Id) -> Option<(Envelope, Outcome)> {
        let outcome = self.slots.get_mut(&id)?.outcome.take()?;
        let envelope = self.slots.remove(&id)?.envelope;
        if outcome.is_ok() {
            acl::testing::awaited(envelope.taken());
        }
        Some((envelope, outcome))
    }

    /// Gives a request a new owner, who learns of it at once if it has finished.
    pub(super) fn hand_over(&mut self, id: Id, owner: Owner) {
        if let Some(slot) = self.slots.get_mut(&id) {
            slot.owner = owner;
            if slot.outcome.is_some() {
                self.tell(id, owner);
            }
        }
    }

    fn tell(&mut self, id: Id, owner: Owner) {
        let mut topic = id;
        match owner {
            Owner::Handle => {}
            Owner::Set(set) => {
                self.sets.entry(set).or_default().push(id);
                topic = set;
            }
            Owner::Nobody => {
                if let Some(Err((error, _))) = self.slots.remove(&id).and_then(|slot| slot.outcome)
                {
                    self.unreported.get_or_insert(error);
                }
            }
        }
        self.touched.push(Topic::Finished(topic));
    }

    /// What an unfinished request waits for.
    pub(super) fn describe(&self, id: Id) -> String {
        let Some(slot) = self.slots.get(&id) else {
            return "the request has not finished".to_owned();
        };
        let (Route { peer, tag }, size) = (slot.route, slot.envelope.byte_len());
        match slot.is_send {
            true => format!("rank {peer} has not received the {size} bytes sent on {tag}"),
            false => format!("the {size} bytes from rank {peer} on {tag} are still on their way"),
        }
    }

    fn absorb(&mut self) {
        while let Some(notice) = self.transport.next_notice() {
            match notice {
                Notice::Arrived(route, envelope) => {
                    let lane = self.lanes.entry(route).or_default();
                    lane.waiting.push_back(envelope);
                    self.touched.push(Topic::Arrival(route));
                    self.raise(route);
                }
                Notice::Finished(id, buffer) => self.finish(id, Ok(buffer)),
                Notice::Failed(id, error, buffer) => self.finish(id, Err((error, buffer))),
                Notice::Leaving(peer) => {
                    self.peers[peer].is_leaving = true;
                    self.touched.push(Topic::Nap);
                }
                Notice::Lost(peer, error) => self.lose(peer, error),
            }
        }
    }

    fn finish(&mut self, id: Id, outcome: Outcome) {
        let Some(slot) = self.slots.get_mut(&id) else {
            return;
        };
        slot.outcome = Some(outcome);
        let (route, owner) = (slot.route, slot.owner);
        let peer = &mut self.peers[route.peer];
        match self.lanes.get_mut(&route).filter(|_| slot.is_send) {
            Some(lane) => {
                peer.sends -= 1;
                lane.sends -= 1;
                lane.send_bytes -= slot.envelope.byte_len();
                self.touched.push(Topic::Room(route));
            }
            None => peer.receives -= 1,
        }
        self.tell(id, owner);
        self.raise(route);
        self.tidy(route);
    }

    fn lose(&mut self, peer: usize, error: Error) {
        tracing::debug!(rank = self.rank, peer, %error, "lost a peer");
        self.peers[peer].failure.get_or_insert(error);
        let routes = self.lanes.keys().filter(|route| route.peer == peer);
        for route in Vec::from_iter(routes.copied()) {
            self.lanes.entry(route).or_default().waiting.clear();
            self.raise(route);
            self.tidy(route);
        }
        self.touched.push(Topic::Everything);
    }

    fn drive(&mut self, action: impl FnOnce(&mut dyn Transport)) {
        if !self.is_closed {
            action(&mut *self.transport);
            self.absorb();
        }
    }

    pub(super) fn flush(&mut self) {
        self.drive(|transport| transport.flush());
    }

    pub(super) fn progress(&mut self, ready: &[usize], since: Instant) {
        self.drive(|transport| transport.progress(ready, since));
    }

    pub(super) fn nap(&self) -> Duration {
        match self.is_closed {
            true => Duration::from_millis(1),
            false => self.transport.nap(),
        }
    }

    pub(super) fn leave(&mut self) {
        self.drive(|transport| transport.leave());
    }

    pub(super) fn has_received(&self) -> bool {
        self.peers.iter().all(|peer| peer.receives == 0)
    }

    /// Whether nothing is left that waiting could finish.
    pub(super) fn is_drained(&self) -> bool {
        let is_done = |peer: &Peer| peer.receives == 0 && (peer.sends == 0 || peer.is_leaving);
        self.is_closed || self.peers.iter().all(is_done)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Disconnects, and reports what never finished.
    pub(super) fn close(&mut self) -> Result<()> {
        let unfinished = (self.slots.keys().copied()).filter(|&id| !self.is_finished(id));
        let (count, oldest) = (unfinished.clone().count(), unfinished.min());
        let outcome = match (oldest, self.unreported.take()) {
            (Some(id), _) => Err(Error::new(
                match self.is_drained() {
                    true => ErrorKind::Disconnected,
                    false => ErrorKind::Timeout,
                },
                format!(
                    "closed with {count} unfinished request(s): {}",
                    self.describe(id)
                ),
            )),
            (None, Some(error)) => Err(error.with_hint("its request had been dropped")),
            (None, None) => Ok(()),
        };
        self.drive(|transport| transport.close(&closed()));
        (self.is_closed, self.unreported) = (true, None);
        self.touched.push(Topic::Everything);
        outcome.map_err(|error| error.on_rank(self.rank))
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Poisoned, "the endpoint has been closed")
}
