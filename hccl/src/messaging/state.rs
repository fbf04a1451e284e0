//! The state of one endpoint: it matches messages, and acts on what the transport reports. It never
//! waits.
//!
//! `sends.rs`, `fetch.rs`, `outcomes.rs`, `events.rs` and `closing.rs` add further methods to
//! [`State`].

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::{
    Config, Envelope,
    backlog::Backlog,
    events::{ChannelState, Events},
    fetch::Incoming,
    outcomes::{Outcome, Owner, RequestState},
    payload::AnyBuffer,
    transport::{Id, Notice, Registration, Route, Transport},
};
use crate::{Counters, Error, Result, internal::random};
use acl::internal::{FirstError, prelude::*, trace_hooks};

/// Unfinished sends to one peer, on all tags. It bounds what a receiver has to remember.
pub(super) const MAX_UNFINISHED: usize = 1 << 20;

/// What the log gives as the group of an endpoint, which has no name.
pub(super) const GROUP: &str = "messaging";

/// What a future can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    /// A request has finished, or one of a set.
    Finished(Id),
    /// A route has a new message, or the bytes of its oldest.
    Arrival(Route),
    Event,
    /// Nothing that a future waits for. The leader must wake, to poll sooner or to finish closing.
    Progress,
    Everything,
}

/// The messages and sends of one route. It is removed when the route is idle.
#[derive(Default)]
pub(super) struct RouteState {
    /// Messages that the peer has announced, oldest first.
    pub(super) waiting: VecDeque<Incoming>,
    /// The sends that the transport has, and their bytes.
    pub(super) sends: usize,
    pub(super) send_bytes: usize,
    pub(super) backlog: Backlog,
    pub(super) channel: Option<ChannelState>,
}

#[derive(Default)]
pub(super) struct Peer {
    /// The smaller of the two ends' limits.
    pub(super) max_message: usize,
    /// Unfinished sends, with those that wait for room.
    pub(super) sends: usize,
    /// Unfinished receives. A fetch counts only once a call takes it over, so that closing does not
    /// wait for a message that nobody wants.
    pub(super) receives: usize,
    pub(super) is_leaving: bool,
    failure: FirstError,
}

pub(super) struct State {
    pub(super) transport: Box<dyn Transport>,
    pub(super) rank: usize,
    pub(super) max_pending: usize,
    pub(super) max_pending_bytes: usize,
    pub(super) peers: Vec<Peer>,
    pub(super) routes: HashMap<Route, RouteState>,
    pub(super) requests: HashMap<Id, RequestState>,
    /// Routes with a backlog on which a send has just ended.
    unblocked: Vec<Route>,
    /// For each set, its finished requests.
    pub(super) sets: HashMap<Id, Vec<Id>>,
    pub(super) events: Events,
    /// What has changed since the engine last looked.
    pub(super) changed_topics: Vec<Topic>,
    last_id: Id,
    /// The first failure of a request whose outcome nobody collects.
    pub(super) unreported: FirstError,
    /// All but `queue_depth`, and of the failures only the lost peers.
    pub(super) totals: Counters,
    pub(super) is_closed: bool,
}

impl State {
    /// `limits` holds each rank's largest message.
    pub(super) fn new(
        transport: Box<dyn Transport>,
        rank: usize,
        limits: &[usize],
        config: &Config,
    ) -> Result<Self> {
        let peer = |&limit: &usize| Peer {
            max_message: limit.min(config.max_message),
            ..Peer::default()
        };
        Ok(Self {
            transport,
            rank,
            max_pending: config.max_pending,
            max_pending_bytes: config.max_pending_bytes,
            peers: limits.iter().map(peer).collect(),
            routes: HashMap::new(),
            requests: HashMap::new(),
            unblocked: Vec::new(),
            sets: HashMap::new(),
            events: Events::default(),
            changed_topics: Vec::new(),
            // Traces identify a message by its id, so two endpoints must not use the same ids.
            last_id: random::u64()? >> 1,
            unreported: FirstError::default(),
            totals: Counters::default(),
            is_closed: false,
        })
    }

    pub(super) fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn check_peer(&self, peer: usize) -> Result<()> {
        self.check_open()?;
        match self.peers.get(peer) {
            Some(_) if peer == self.rank => Err(Error::invalid(format!(
                "rank {peer} is this endpoint itself; messages go only to other ranks"
            ))),
            Some(peer) => peer.failure.check(),
            None => Err(Error::invalid(format!(
                "there is no rank {peer} among {} ranks",
                self.peers.len()
            ))),
        }
    }

    pub(super) fn counters(&self) -> Counters {
        let mut counters = self.totals;
        let unfinished = self.peers.iter().map(|peer| peer.sends + peer.receives);
        counters.queue_depth = unfinished.sum::<usize>() as u64;
        counters
    }

    /// The oldest message of a route, without removing it.
    pub(super) fn peek(&mut self, route: Route) -> Result<Option<Incoming>> {
        let route_state = self.routes.get(&route);
        let Some(&oldest) = route_state.and_then(|route_state| route_state.waiting.front()) else {
            self.check_peer(route.peer)?;
            self.transport.watch(route);
            return Ok(None);
        };
        self.check_receivable(route, oldest)?;
        trace_hooks::awaited(oldest.envelope.sent());
        Ok(Some(oldest))
    }

    fn check_receivable(&self, route: Route, incoming: Incoming) -> Result<()> {
        if self.is_fetched(incoming) {
            self.check_open()
        } else {
            self.check_peer(route.peer)
        }
    }

    /// Removes the message that `peek` returned.
    pub(super) fn pop(&mut self, route: Route) {
        if let Some(route_state) = self.routes.get_mut(&route) {
            route_state.waiting.pop_front();
        }
        self.remove_if_idle(route);
    }

    pub(super) fn remove_if_idle(&mut self, route: Route) {
        let is_idle = |route_state: &RouteState| {
            route_state.sends == 0
                && route_state.backlog.oldest().is_none()
                && route_state.waiting.is_empty()
                && route_state.channel.is_none()
        };
        if self.routes.get(&route).is_some_and(is_idle) {
            self.routes.remove(&route);
        }
    }

    pub(super) fn recv(
        &mut self,
        route: Route,
        incoming: Incoming,
        buffer: AnyBuffer,
    ) -> Result<Id, (Error, AnyBuffer)> {
        let Incoming { envelope, fetch } = incoming;
        let checked = self
            .check_receivable(route, incoming)
            .and_then(|()| self.transport.check_buffer(route.peer, &buffer))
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
        buffer: AnyBuffer,
        owner: Owner,
    ) {
        self.add_request(id, route, envelope, false, owner);
        if envelope.is_on_device() {
            trace_hooks::awaited(envelope.sent());
            self.changed_topics.push(Topic::Progress);
        } else {
            trace_hooks::signal(envelope.taken());
        }
        self.transport.recv(id, route, envelope, buffer);
        self.process_notices();
    }

    pub(super) fn discard(&mut self, route: Route, Incoming { envelope, fetch }: Incoming) {
        if let Some(fetch) = fetch {
            if self.collect(fetch).is_none() {
                self.take_over(fetch, Owner::Nobody, None);
            }
        } else if self.check_peer(route.peer).is_ok() {
            trace_hooks::signal(envelope.taken());
            self.transport.discard(route, envelope);
            self.process_notices();
        }
    }

    /// # Safety
    /// The range must stay allocated until the result is dropped.
    pub(super) unsafe fn register(&mut self, address: usize, size: usize) -> Result<Registration> {
        self.check_open()?;
        // SAFETY: the caller keeps the range allocated.
        unsafe { self.transport.register(address, size) }
    }

    /// Handles what the transport has to report, and starts the sends that now have room.
    pub(super) fn process_notices(&mut self) {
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

    pub(super) fn read_notices(&mut self) {
        while let Some(notice) = self.transport.next_notice() {
            match notice {
                Notice::Arrived(route, envelope) => {
                    let route_state = self.routes.entry(route).or_default();
                    route_state.waiting.push_back(Incoming {
                        envelope,
                        fetch: None,
                    });
                    self.changed_topics.push(Topic::Arrival(route));
                    self.queue_events(route);
                }
                Notice::Finished(id, buffer) => self.finish(id, Ok(buffer)),
                Notice::Failed(id, error, buffer) => self.finish(id, Err((error, buffer))),
                Notice::Leaving(peer) => {
                    self.peers[peer].is_leaving = true;
                    self.changed_topics.push(Topic::Progress);
                }
                Notice::Lost(peer, error) => self.fail_peer(peer, error),
            }
        }
    }

    fn finish(&mut self, id: Id, outcome: Outcome) {
        let Some(request) = self.requests.get(&id) else {
            return;
        };
        let route = request.route;
        let peer = &mut self.peers[route.peer];
        match self.routes.get_mut(&route).filter(|_| request.is_send) {
            Some(route_state) => {
                peer.sends -= 1;
                route_state.sends -= 1;
                route_state.send_bytes -= request.envelope.byte_len();
                self.unblocked
                    .extend(route_state.backlog.oldest().map(|_| route));
            }
            None if request.owner == Owner::Fetch => {}
            None => peer.receives -= 1,
        }
        self.set_outcome(id, outcome);
        self.queue_events(route);
        self.remove_if_idle(route);
    }

    fn fail_peer(&mut self, peer: usize, error: Error) {
        if self.peers[peer].is_leaving {
            tracing::debug!(
                group = GROUP,
                rank = self.rank,
                peer,
                "a peer has left: {error}"
            );
        } else if self.peers[peer].failure.get().is_none() {
            self.totals.failures += 1;
            tracing::warn!(
                group = GROUP,
                rank = self.rank,
                peer,
                "an endpoint has lost a peer: {error}"
            );
        }
        let error = self.peers[peer].failure.set(&error).clone();
        let routes = self.routes.keys().filter(|route| route.peer == peer);
        for route in Vec::from_iter(routes.copied()) {
            self.fail_queued(route, &error);
            self.drop_unfetched(route);
            self.queue_events(route);
            self.remove_if_idle(route);
        }
        self.changed_topics.push(Topic::Everything);
    }

    pub(super) fn drive(&mut self, action: impl FnOnce(&mut dyn Transport)) {
        if !self.is_closed {
            action(&mut *self.transport);
            self.process_notices();
        }
    }

    pub(super) fn flush(&mut self) {
        self.drive(|transport| transport.flush());
    }

    pub(super) fn progress(&mut self, ready: &[usize], since: Instant) {
        self.drive(|transport| transport.progress(ready, since));
    }

    pub(super) fn poll_interval(&self) -> Duration {
        if self.is_closed {
            Duration::from_millis(1)
        } else {
            self.transport.poll_interval()
        }
    }
}
