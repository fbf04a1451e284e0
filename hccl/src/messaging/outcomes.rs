//! An endpoint's requests, from their start until their owners collect the outcomes.

use acl::internal::trace_hooks;

use super::{
    Envelope,
    fetch::copy_to,
    payload::AnyBuffer,
    state::{GROUP, State, Topic},
    transport::{Id, Route},
};
use crate::{Error, Result};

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
    pub(super) envelope: Envelope,
    pub(super) is_send: bool,
    pub(super) owner: Owner,
    /// The buffer of a receive that has taken over this unfinished fetch.
    pub(super) target: Option<AnyBuffer>,
    pub(super) outcome: Option<Outcome>,
}

impl State {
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
}
