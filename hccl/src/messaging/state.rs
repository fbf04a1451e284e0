//! The bookkeeping of one endpoint: matching, limits and outcomes. It never waits.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::{
    Config, Envelope,
    backlog::Backlog,
    events::{Events, Watch},
    fetch::{Incoming, copy_to},
    payload::Held,
    transport::{Id, Notice, Registration, Route, Teardown, Transport},
};
use crate::{Error, ErrorKind, Result};
use acl::internal::prelude::*;

/// Unfinished sends to one peer, on all tags. It bounds what a receiver has to remember.
pub(super) const MAX_UNFINISHED: usize = 1 << 20;

/// What a future can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    /// A request has finished, or one of a set.
    Finished(Id),
    /// A route has a new message, or the bytes of its oldest.
    Arrival(Route),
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
    /// It is a fetch, which goes to the call that takes its message.
    Lane,
    Nobody,
}

/// A request's buffer, or its failure and the buffer if that is safe to have.
pub(super) type Outcome = Result<Held, (Error, Option<Held>)>;

pub(super) struct Slot {
    pub(super) route: Route,
    envelope: Envelope,
    is_send: bool,
    pub(super) owner: Owner,
    /// The buffer of a receive that has taken over this unfinished fetch.
    pub(super) target: Option<Held>,
    pub(super) outcome: Option<Outcome>,
}

/// One route. It exists only while something is on it.
#[derive(Default)]
pub(super) struct Lane {
    pub(super) waiting: VecDeque<Incoming>,
    /// The sends that the transport has, and their bytes.
    pub(super) sends: usize,
    pub(super) send_bytes: usize,
    pub(super) backlog: Backlog,
    pub(super) channel: Option<Watch>,
}

#[derive(Default)]
pub(super) struct Peer {
    /// The smaller of the two ends' limits.
    pub(super) max_message: usize,
    /// Unfinished sends, with those that wait for room.
    pub(super) sends: usize,
    /// Unfinished receives. A fetch is none until a call takes it over, so closing does not wait.
    pub(super) receives: usize,
    is_leaving: bool,
    failure: Option<Error>,
}

pub(super) struct State {
    pub(super) transport: Box<dyn Transport>,
    rank: usize,
    pub(super) max_pending: usize,
    pub(super) max_pending_bytes: usize,
    pub(super) peers: Vec<Peer>,
    pub(super) lanes: HashMap<Route, Lane>,
    pub(super) slots: HashMap<Id, Slot>,
    /// Routes with a backlog on which a send has just ended.
    unblocked: Vec<Route>,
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
            unblocked: Vec::new(),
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
        if self.is_closed {
            Err(closed())
        } else {
            Ok(())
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

    pub(super) fn open_slot(
        &mut self,
        id: Id,
        route: Route,
        envelope: Envelope,
        is_send: bool,
        owner: Owner,
    ) {
        let slot = Slot {
            route,
            envelope,
            is_send,
            owner,
            target: None,
            outcome: None,
        };
        self.slots.insert(id, slot);
    }

    /// The oldest message of a route, which stays there.
    pub(super) fn peek(&mut self, route: Route) -> Result<Option<Incoming>> {
        let lane = self.lanes.get(&route);
        let Some(&oldest) = lane.and_then(|lane| lane.waiting.front()) else {
            self.check_peer(route.peer)?;
            self.transport.watch(route);
            return Ok(None);
        };
        self.check_receivable(route, oldest)?;
        acl::internal::trace_hooks::awaited(oldest.envelope.sent());
        Ok(Some(oldest))
    }

    fn check_receivable(&self, route: Route, incoming: Incoming) -> Result<()> {
        if self.is_fetched(incoming) {
            self.check_open()
        } else {
            self.check_peer(route.peer)
        }
    }

    /// Takes away the message that `peek` has shown.
    pub(super) fn pop(&mut self, route: Route) {
        if let Some(lane) = self.lanes.get_mut(&route) {
            lane.waiting.pop_front();
        }
        self.tidy(route);
    }

    pub(super) fn tidy(&mut self, route: Route) {
        let is_idle = |lane: &Lane| {
            lane.sends == 0
                && lane.backlog.oldest().is_none()
                && lane.waiting.is_empty()
                && lane.channel.is_none()
        };
        if self.lanes.get(&route).is_some_and(is_idle) {
            self.lanes.remove(&route);
        }
    }

    pub(super) fn recv(
        &mut self,
        route: Route,
        incoming: Incoming,
        buffer: Held,
    ) -> Result<Id, (Error, Held)> {
        let Incoming { envelope, fetch } = incoming;
        let checked = self
            .check_receivable(route, incoming)
            .and_then(|()| self.transport.admit(route.peer, &buffer))
            .and_then(|()| envelope.check_fits(&Envelope::of(&*buffer, 0), route));
        if let Err(error) = checked {
            return Err((error, buffer));
        }
        if let Some(fetch) = fetch {
            self.take_over(fetch, Owner::Handle, Some(buffer));
            return Ok(fetch);
        }
        let id = self.new_id();
        self.peers[route.peer].receives += 1;
        self.start_recv(id, route, envelope, buffer, Owner::Handle);
        Ok(id)
    }

    pub(super) fn start_recv(
        &mut self,
        id: Id,
        route: Route,
        envelope: Envelope,
        buffer: Held,
        owner: Owner,
    ) {
        self.open_slot(id, route, envelope, false, owner);
        if envelope.is_on_device() {
            acl::internal::trace_hooks::awaited(envelope.sent());
            self.touched.push(Topic::Nap);
        } else {
            acl::internal::trace_hooks::signal(envelope.taken());
        }
        self.transport.recv(id, route, envelope, buffer);
        self.absorb();
    }

    pub(super) fn discard(&mut self, route: Route, Incoming { envelope, fetch }: Incoming) {
        if let Some(fetch) = fetch {
            if self.collect(fetch).is_none() {
                self.take_over(fetch, Owner::Nobody, None);
            }
        } else if self.check_peer(route.peer).is_ok() {
            acl::internal::trace_hooks::signal(envelope.taken());
            self.transport.discard(route, envelope);
            self.absorb();
        }
    }

    pub(super) fn register(&mut self, address: usize, size: usize) -> Result<Registration> {
        self.check_open()?;
        self.transport.register(address, size)
    }

    pub(super) fn is_finished(&self, id: Id) -> bool {
        self.slots
            .get(&id)
            .is_some_and(|slot| slot.outcome.is_some())
    }

    /// Ends a request that has finished.
    pub(super) fn collect(&mut self, id: Id) -> Option<(Envelope, Outcome)> {
        let outcome = self.slots.get_mut(&id)?.outcome.take()?;
        let envelope = self.slots.remove(&id)?.envelope;
        if outcome.is_ok() {
            acl::internal::trace_hooks::awaited(envelope.taken());
        }
        Some((envelope, outcome))
    }

    /// Gives a request a new owner, who learns of it at once if it has finished.
    pub(super) fn hand_over(&mut self, id: Id, owner: Owner) {
        let Some(slot) = self.slots.get_mut(&id) else {
            return;
        };
        slot.owner = owner;
        let route = slot.route;
        if slot.outcome.is_some() {
            self.tell(id, route, owner);
        } else if owner == Owner::Nobody
            && let Some(lane) = self.lanes.get_mut(&route)
        {
            lane.backlog.cancel(id);
        }
    }

    pub(super) fn set_outcome(&mut self, id: Id, outcome: Outcome) {
        if let Some(slot) = self.slots.get_mut(&id) {
            slot.outcome = Some(copy_to(slot.target.take(), outcome));
            let route = slot.route;
            let owner = slot.owner;
            self.tell(id, route, owner);
        }
    }

    fn tell(&mut self, id: Id, route: Route, owner: Owner) {
        let mut topic = Topic::Finished(id);
        match owner {
            Owner::Handle => {}
            Owner::Set(set) => {
                self.sets.entry(set).or_default().push(id);
                topic = Topic::Finished(set);
            }
            Owner::Lane => topic = Topic::Arrival(route),
            Owner::Nobody => {
                if let Some(Err((error, _))) = self.slots.remove(&id).and_then(|slot| slot.outcome)
                {
                    self.unreported.get_or_insert(error);
                }
            }
        }
        self.touched.push(topic);
    }

    /// What an unfinished request waits for.
    pub(super) fn describe(&self, id: Id) -> String {
        let Some(slot) = self.slots.get(&id) else {
            return "the request has not finished".to_owned();
        };
        let lane = self.lanes.get(&slot.route);
        if let Some(lane) = lane.filter(|lane| lane.backlog.contains(id)) {
            let ahead = lane.describe_sends(slot.route);
            return format!("{ahead}, so there is no room for another");
        }
        let Route { peer, tag } = slot.route;
        let size = slot.envelope.byte_len();
        if slot.is_send {
            format!("rank {peer} has not received the {size} bytes sent on {tag}")
        } else {
            format!("the {size} bytes from rank {peer} on {tag} are still on their way")
        }
    }

    /// Handles what the transport has to report, and starts the sends that now have room.
    pub(super) fn absorb(&mut self) {
        self.read_notices();
        // A send starts only when no notice is unread, since one may say that its peer is lost.
        while let Some(&route) = self.unblocked.last() {
            if self.start_queued(route) {
                self.read_notices();
            } else {
                self.unblocked.pop();
            }
        }
    }

    fn read_notices(&mut self) {
        while let Some(notice) = self.transport.next_notice() {
            match notice {
                Notice::Arrived(route, envelope) => {
                    let lane = self.lanes.entry(route).or_default();
                    lane.waiting.push_back(Incoming {
                        envelope,
                        fetch: None,
                    });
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
        let Some(slot) = self.slots.get(&id) else {
            return;
        };
        let route = slot.route;
        let peer = &mut self.peers[route.peer];
        match self.lanes.get_mut(&route).filter(|_| slot.is_send) {
            Some(lane) => {
                peer.sends -= 1;
                lane.sends -= 1;
                lane.send_bytes -= slot.envelope.byte_len();
                self.unblocked.extend(lane.backlog.oldest().map(|_| route));
            }
            None if slot.owner == Owner::Lane => {}
            None => peer.receives -= 1,
        }
        self.set_outcome(id, outcome);
        self.raise(route);
        self.tidy(route);
    }

    fn lose(&mut self, peer: usize, error: Error) {
        tracing::debug!(rank = self.rank, peer, %error, "lost a peer");
        let error = self.peers[peer].failure.get_or_insert(error).clone();
        let routes = self.lanes.keys().filter(|route| route.peer == peer);
        for route in Vec::from_iter(routes.copied()) {
            self.fail_queued(route, &error);
            self.drop_unfetched(route);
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
        if self.is_closed {
            Duration::from_millis(1)
        } else {
            self.transport.nap()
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

    /// Fails what is unfinished, and reports it. The teardown disconnects.
    pub(super) fn close(&mut self) -> (Result<()>, Teardown) {
        if self.is_closed {
            return (Ok(()), Box::new(|| ()));
        }
        let outcome = self.check_finished().and(self.check_all_taken());
        for route in Vec::from_iter(self.lanes.keys().copied()) {
            self.fail_queued(route, &closed());
        }
        let teardown = self.transport.close(&closed());
        self.read_notices();
        self.is_closed = true;
        self.touched.push(Topic::Everything);
        (outcome.map_err(|error| error.on_rank(self.rank)), teardown)
    }

    fn check_finished(&self) -> Result<()> {
        let unfinished = self
            .slots
            .iter()
            .filter(|(_, slot)| slot.outcome.is_none() && slot.owner != Owner::Lane)
            .map(|(&id, _)| id);
        let count = unfinished.clone().count();
        let oldest = unfinished.min();
        match (oldest, self.unreported.clone()) {
            (Some(id), _) => Err(Error::new(
                if self.is_drained() {
                    ErrorKind::Disconnected
                } else {
                    ErrorKind::Timeout
                },
                format!(
                    "closed with {count} unfinished request(s): {}",
                    self.describe(id)
                ),
            )),
            (None, Some(error)) => Err(error.with_hint("its request had been dropped")),
            (None, None) => Ok(()),
        }
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Poisoned, "the endpoint has been closed")
}
