//! When a send may start: the limits of its route, and the wait for room.

use super::{
    Envelope,
    events::ChannelState,
    outcomes::Owner,
    payload::AnyBuffer,
    state::{MAX_UNFINISHED, RouteState, State},
    transport::{Id, Route},
};
use crate::{Error, ErrorKind, Result};
use acl::internal::{prelude::*, trace_hooks};

/// What a send does while its route has no room.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WhenFull {
    Refuse,
    Wait,
    /// It waits too, unless cancelled sends have filled the backlog, which would then only grow.
    WaitCancellably,
}

impl State {
    pub(super) fn has_room(&self, route_state: &RouteState) -> bool {
        let credits = route_state.channel.as_ref().map(ChannelState::credits);
        route_state.sends < credits.unwrap_or(self.max_pending)
            && route_state.send_bytes < self.max_pending_bytes
    }

    pub(super) fn send(
        &mut self,
        route: Route,
        buffer: AnyBuffer,
        when_full: WhenFull,
    ) -> Result<Id, (Error, AnyBuffer)> {
        let envelope = Envelope::of(&*buffer, self.new_id());
        if let Err(error) = self.check_send(route, &buffer, envelope.byte_len(), when_full) {
            return Err((error, buffer));
        }
        self.peers[route.peer].sends += 1;
        self.add_request(envelope.id, route, envelope, true, Owner::Handle);
        trace_hooks::signal(envelope.sent());
        if self.full_route(route).is_some() {
            let backlog = &mut self.routes.entry(route).or_default().backlog;
            backlog.push(envelope.id, buffer, envelope.byte_len());
        } else {
            self.start_send(route, envelope, buffer);
            self.process_notices();
        }
        Ok(envelope.id)
    }

    /// A route with a backlog is always full, so no send overtakes one that waits.
    fn full_route(&self, route: Route) -> Option<&RouteState> {
        self.routes
            .get(&route)
            .filter(|route_state| !self.has_room(route_state))
    }

    fn check_send(
        &self,
        route: Route,
        buffer: &AnyBuffer,
        size: usize,
        when_full: WhenFull,
    ) -> Result<()> {
        let peer = route.peer;
        self.check_peer(peer)?;
        self.transport.check_buffer(peer, buffer)?;
        let limit = self.peers[peer].max_message;
        if size > limit {
            return Err(Error::invalid(format!(
                "a message of {size} bytes is above the limit of {limit} towards rank {peer}; \
                 split it, or raise `Config::with_max_message` at both ends"
            )));
        }
        self.check_room(route, when_full)?;
        if self.peers[peer].sends >= MAX_UNFINISHED {
            let message = format!(
                "rank {peer} has yet to receive {MAX_UNFINISHED} messages, the limit for all tags"
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(())
    }

    fn check_room(&self, route: Route, when_full: WhenFull) -> Result<()> {
        let Some(route_state) = self.full_route(route) else {
            return Ok(());
        };
        let backlog = &route_state.backlog;
        let is_backlog_full = backlog.cancelled >= self.max_pending
            || backlog.cancelled_bytes >= self.max_pending_bytes;
        let behind = match when_full {
            WhenFull::Refuse => String::new(),
            WhenFull::WaitCancellably if is_backlog_full => {
                format!(", and {} cancelled sends wait", backlog.cancelled)
            }
            WhenFull::Wait | WhenFull::WaitCancellably => return Ok(()),
        };
        let message = format!(
            "{}{behind}; send again when one has finished",
            route_state.describe_sends(route)
        );
        Err(Error::new(ErrorKind::NotReady, message))
    }

    fn start_send(&mut self, route: Route, envelope: Envelope, buffer: AnyBuffer) {
        let route_state = self.routes.entry(route).or_default();
        route_state.sends += 1;
        route_state.send_bytes += envelope.byte_len();
        self.transport.send(route, envelope, buffer);
    }

    /// Starts the oldest send of a route's backlog if there is room, and says whether it did.
    pub(super) fn start_queued(&mut self, route: Route) -> bool {
        if self.full_route(route).is_some() {
            return false;
        }
        let Some((id, buffer)) = self.pop_queued(route) else {
            return false;
        };
        self.start_send(route, Envelope::of(&*buffer, id), buffer);
        true
    }

    /// Fails the sends of a route's backlog.
    pub(super) fn fail_queued(&mut self, route: Route, error: &Error) {
        while let Some((id, buffer)) = self.pop_queued(route) {
            self.peers[route.peer].sends -= 1;
            self.set_outcome(id, Err((error.clone(), Some(buffer))));
        }
    }

    fn pop_queued(&mut self, route: Route) -> Option<(Id, AnyBuffer)> {
        let backlog = &mut self.routes.get_mut(&route)?.backlog;
        let id = backlog.oldest()?;
        Some((id, backlog.remove(id)?))
    }

    /// Takes back a send that still waits for room.
    pub(super) fn withdraw(&mut self, id: Id) -> Option<AnyBuffer> {
        let route = self.requests.get(&id)?.route;
        let buffer = self.routes.get_mut(&route)?.backlog.remove(id)?;
        self.requests.remove(&id);
        self.peers[route.peer].sends -= 1;
        Some(buffer)
    }
}

impl RouteState {
    pub(super) fn describe_sends(&self, Route { peer, tag }: Route) -> String {
        format!(
            "rank {peer} has yet to receive {} messages ({} bytes) on {tag}",
            self.sends, self.send_bytes
        )
    }
}
