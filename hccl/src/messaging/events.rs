//! The events of named channels: when the condition of each is true, and whether it is armed.

use std::collections::VecDeque;

use super::{
    outcomes::Owner,
    state::{State, Topic},
    transport::{Id, Route},
};
use crate::{Error, ErrorKind, Result};
use acl::internal::prelude::*;

/// What a [`Channel`](super::Channel) has to report.
#[doc(alias = "HcclEventType")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// [`Channel::finished_send`](super::Channel::finished_send) has a completion.
    SendDone,
    /// [`Channel::incoming`](super::Channel::incoming) has a message, or the loss of the peer.
    MessageWaiting,
    /// [`Channel::finished_recv`](super::Channel::finished_recv) has a completion.
    RecvDone,
    /// A send was refused for lack of credit, and there is some again.
    CongestionRelieved,
}

const KINDS: [EventKind; 4] = [
    EventKind::SendDone,
    EventKind::MessageWaiting,
    EventKind::RecvDone,
    EventKind::CongestionRelieved,
];

/// Identifies a channel within its endpoint. No later channel gets the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(Id);

/// An event of one channel. The next of its kind comes only after
/// [`Channel::rearm`](super::Channel::rearm).
#[doc(alias = "HcclEventMsg")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChannelEvent {
    /// The channel, as [`Channel::id`](super::Channel::id) gives it.
    pub channel: ChannelId,
    /// The channel's other end.
    pub peer: usize,
    /// What has happened.
    pub kind: EventKind,
}

#[derive(Clone, Copy, PartialEq)]
enum Trigger {
    Armed,
    Queued,
    Delivered,
}

/// The endpoint's side of an open channel.
pub(super) struct ChannelState {
    id: ChannelId,
    credits: usize,
    /// Requests whose completions have not been collected, oldest first.
    pub(super) sends: VecDeque<Id>,
    pub(super) receives: VecDeque<Id>,
    pub(super) is_congested: bool,
    triggers: [Trigger; KINDS.len()],
}

impl ChannelState {
    pub(super) fn credits(&self) -> usize {
        self.credits
    }
}

/// Events whose conditions were true when they were queued.
pub(super) type Events = VecDeque<(Route, EventKind)>;

impl State {
    pub(super) fn open_channel(&mut self, route: Route, credits: usize) -> Result<ChannelId> {
        if credits == 0 {
            return Err(Error::invalid("a channel needs at least one credit"));
        }
        self.peek(route)?;
        if self.channel(route).is_some() {
            let message = format!("it is open towards rank {} already", route.peer);
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let id = ChannelId(self.new_id());
        self.routes.entry(route).or_default().channel = Some(ChannelState {
            id,
            credits,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            is_congested: false,
            triggers: [Trigger::Armed; KINDS.len()],
        });
        self.queue_events(route);
        Ok(id)
    }

    pub(super) fn close_channel(&mut self, route: Route) {
        let route_state = self.routes.get_mut(&route);
        if let Some(channel_state) = route_state.and_then(|route_state| route_state.channel.take())
        {
            for id in channel_state
                .sends
                .into_iter()
                .chain(channel_state.receives)
            {
                self.set_owner(id, Owner::Nobody);
            }
            if channel_state.triggers.contains(&Trigger::Queued) {
                self.events.retain(|&(queued, _)| queued != route);
            }
        }
        self.remove_if_idle(route);
    }

    pub(super) fn channel(&mut self, route: Route) -> Option<&mut ChannelState> {
        self.routes.get_mut(&route)?.channel.as_mut()
    }

    fn holds(&self, route: Route, kind: EventKind) -> Option<bool> {
        let route_state = self.routes.get(&route)?;
        let channel_state = route_state.channel.as_ref()?;
        Some(match kind {
            EventKind::SendDone => self.is_finished(*channel_state.sends.front()?),
            EventKind::RecvDone => self.is_finished(*channel_state.receives.front()?),
            EventKind::CongestionRelieved => {
                channel_state.is_congested && self.has_room(route_state)
            }
            EventKind::MessageWaiting => {
                !route_state.waiting.is_empty() || self.check_peer(route.peer).is_err()
            }
        })
    }

    /// Queues those events of a route's channel that are armed and whose conditions are true.
    pub(super) fn queue_events(&mut self, route: Route) {
        let Some(triggers) = self
            .channel(route)
            .map(|channel_state| channel_state.triggers)
        else {
            return;
        };
        for kind in KINDS {
            if triggers[kind as usize] == Trigger::Armed
                && self.holds(route, kind) == Some(true)
                && let Some(channel_state) = self.channel(route)
            {
                channel_state.triggers[kind as usize] = Trigger::Queued;
                self.events.push_back((route, kind));
                self.changed_topics.push(Topic::Event);
            }
        }
    }

    pub(super) fn rearm(&mut self, route: Route, kind: EventKind) {
        if let Some(channel_state) = self.channel(route)
            && channel_state.triggers[kind as usize] == Trigger::Delivered
        {
            channel_state.triggers[kind as usize] = Trigger::Armed;
            self.queue_events(route);
        }
    }

    /// The oldest event whose condition is still true. Older ones are dropped and armed again.
    pub(super) fn next_event(&mut self) -> Result<Option<ChannelEvent>> {
        self.check_open()?;
        while let Some((route, kind)) = self.events.pop_front() {
            let holds = self.holds(route, kind) == Some(true);
            let Some(channel_state) = self.channel(route) else {
                continue;
            };
            if !holds {
                channel_state.triggers[kind as usize] = Trigger::Armed;
                continue;
            }
            channel_state.triggers[kind as usize] = Trigger::Delivered;
            channel_state.is_congested &= kind != EventKind::CongestionRelieved;
            let channel = channel_state.id;
            let peer = route.peer;
            return Ok(Some(ChannelEvent {
                channel,
                peer,
                kind,
            }));
        }
        Ok(None)
    }
}
