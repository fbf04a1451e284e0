//! The state of one endpoint: message matching, limits and the outcomes of requests. It never
//! waits.
//!
//! `sends.rs`, `fetch.rs` and `events.rs` add further methods to [`State`].

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::{
    Config, Envelope,
    backlog::Backlog,
    events::{ChannelState, Events},
    fetch::{Incoming, copy_to},
    payload::AnyBuffer,
    transport::{Id, Notice, Registration, Route, Teardown, Transport},
};
use crate::{Counters, Error, ErrorKind, Result, internal::random};
use acl::internal::{FirstError, prelude::*, trace_hooks};

/// Unfinished sends to one peer, on all tags. It bounds what a receiver has to remember.
pub(super) const MAX_UNFINISHED: usize = 1 << 20;

/// What the log gives as the group of an endpoint, which has no name.
const GROUP: &str = "messaging";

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

/// Who collects a request's outcome.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    /// The user's `Request` or `Channel`.
    Handle,
    Set(Id),
    /// It is a [fetch](super::fetch), whose outcome goes to the call that takes its message.
    Fetch,
    /// Its handle was dropped. `close` reports its failure.
    Nobody,
}

/// A request's buffer, or its failure and the buffer if that is safe to have.
pub(super) type Outcome = Result<AnyBuffer, (Error, Option<AnyBuffer>)>;

/// A request, from its start until its outcome is collected.
pub(super) struct RequestState {
    pub(super) route: Route,
    envelope: Envelope,
    is_send: bool,
    pub(super) owner: Owner,
    /// The buffer of a receive that has taken over this unfinished fetch.
    pub(super) target: Option<AnyBuffer>,
    pub(super) outcome: Option<Outcome>,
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
    is_leaving: bool,
    failure: FirstError,
}

pub(super) struct State {
    pub(super) transport: Box<dyn Transport>,
    rank: usize,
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
    unreported: FirstError,
    /// All but `queue_depth`, and of the failures only the lost peers.
    totals: Counters,
    is_closed: bool,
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
            Some(peer) => peer.failure.check(),
            None => Err(Error::invalid(format!(
                "there is no rank {peer} among {} ranks",
                self.peers.len()
            ))),
        }
    }

    pub(super) fn add_request(
        &mut self,
        id: Id,
        route: Route,
        envelope: Envelope,
        is_send: bool,
        owner: Owner,
    ) {
        let request = RequestState {
            route,
            envelope,
            is_send,
            owner,
            target: None,
            outcome: None,
        };
        self.requests.insert(id, request);
        let bytes = envelope.byte_len() as u64;
        self.totals.operations += 1;
        self.totals.bytes = self.totals.bytes.wrapping_add(bytes);
        tracing::trace!(
            target: "hccl::call",
            call = if is_send { "send" } else { "recv" },
            group = GROUP,
            rank = self.rank,
            count = envelope.len(),
            bytes,
            peer = route.peer,
            tag = %route.tag,
        );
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

    pub(super) fn is_finished(&self, id: Id) -> bool {
        self.requests
            .get(&id)
            .is_some_and(|request| request.outcome.is_some())
    }

    /// Removes a request that has finished, and returns its outcome.
    pub(super) fn collect(&mut self, id: Id) -> Option<(Envelope, Outcome)> {
        let outcome = self.requests.get_mut(&id)?.outcome.take()?;
        let envelope = self.requests.remove(&id)?.envelope;
        if outcome.is_ok() {
            trace_hooks::awaited(envelope.taken());
        }
        Some((envelope, outcome))
    }

    /// Gives a request a new owner, who is notified at once if it has already finished.
    pub(super) fn set_owner(&mut self, id: Id, owner: Owner) {
        let Some(request) = self.requests.get_mut(&id) else {
            return;
        };
        request.owner = owner;
        let route = request.route;
        if request.outcome.is_some() {
            self.notify_owner(id, route, owner);
        } else if owner == Owner::Nobody
            && let Some(route_state) = self.routes.get_mut(&route)
        {
            route_state.backlog.cancel(id);
        }
    }

    pub(super) fn set_outcome(&mut self, id: Id, outcome: Outcome) {
        if let Some(request) = self.requests.get_mut(&id) {
            request.outcome = Some(copy_to(request.target.take(), outcome));
            let route = request.route;
            let owner = request.owner;
            self.notify_owner(id, route, owner);
        }
    }

    fn notify_owner(&mut self, id: Id, route: Route, owner: Owner) {
        let mut topic = Topic::Finished(id);
        match owner {
            Owner::Handle => {}
            Owner::Set(set) => {
                self.sets.entry(set).or_default().push(id);
                topic = Topic::Finished(set);
            }
            Owner::Fetch => topic = Topic::Arrival(route),
            Owner::Nobody => {
                if let Some(Err((error, _))) = self
                    .requests
                    .remove(&id)
                    .and_then(|request| request.outcome)
                {
                    self.unreported.set(&error);
                }
            }
        }
        self.changed_topics.push(topic);
    }

    /// What an unfinished request waits for, in words for an error message.
    pub(super) fn describe(&self, id: Id) -> String {
        let Some(request) = self.requests.get(&id) else {
            return "the request has not finished".to_owned();
        };
        let route_state = self.routes.get(&request.route);
        if let Some(route_state) =
            route_state.filter(|route_state| route_state.backlog.contains(id))
        {
            let ahead = route_state.describe_sends(request.route);
            return format!("{ahead}, so there is no room for another");
        }
        let Route { peer, tag } = request.route;
        let size = request.envelope.byte_len();
        if request.is_send {
            format!("rank {peer} has not received the {size} bytes sent on {tag}")
        } else {
            format!("the {size} bytes from rank {peer} on {tag} are still on their way")
        }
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

    fn read_notices(&mut self) {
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

    fn drive(&mut self, action: impl FnOnce(&mut dyn Transport)) {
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

    pub(super) fn leave(&mut self) {
        self.drive(|transport| transport.leave());
    }

    pub(super) fn has_received(&self) -> bool {
        self.peers.iter().all(|peer| peer.receives == 0)
    }

    /// Whether no request is left that could still finish. A leaving peer receives no more sends.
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
        for route in Vec::from_iter(self.routes.keys().copied()) {
            self.fail_queued(route, &closed());
        }
        let teardown = self.transport.close(&closed());
        self.read_notices();
        self.is_closed = true;
        self.changed_topics.push(Topic::Everything);
        (outcome.map_err(|error| error.on_rank(self.rank)), teardown)
    }

    fn check_finished(&self) -> Result<()> {
        let unfinished = self
            .requests
            .iter()
            .filter(|(_, request)| request.outcome.is_none() && request.owner != Owner::Fetch)
            .map(|(&id, _)| id);
        let count = unfinished.clone().count();
        let oldest = unfinished.min();
        match (oldest, self.unreported.get().cloned()) {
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
