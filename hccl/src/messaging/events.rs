//! The events of named channels: when each holds, and whether it is armed.

use std::collections::VecDeque;

use super::{
    state::{Owner, State, Topic},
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

/// Tells the channels of an endpoint apart. It is never used again.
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
    Spent,
}

/// The endpoint's side of an open channel.
pub(super) struct Watch {
    id: ChannelId,
    credits: usize,
    /// Requests whose completions have not been collected, oldest first.
    pub(super) sends: VecDeque<Id>,
    pub(super) receives: VecDeque<Id>,
    pub(super) is_congested: bool,
    triggers: [Trigger; KINDS.len()],
}

impl Watch {
    pub(super) fn credits(&self) -> usize {
        self.credits
    }
}

/// Events that held when they were queued.
pub(super) type Events = VecDeque<(Route, EventKind)>;

impl State {
    pub(super) fn open_channel(&mut self, route: Route, credits: usize) -> Result<ChannelId> {
        if credits == 0 {
            return Err(Error::invalid("a channel needs at least one credit"));
        }
        self.peek(route)?;
        if self.watch(route).is_some() {
            let message = format!("it is open towards rank {} already", route.peer);
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let id = ChannelId(self.new_id());
        self.lanes.entry(route).or_default().channel = Some(Watch {
            id,
            credits,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            is_congested: false,
            triggers: [Trigger::Armed; KINDS.len()],
        });
        self.raise(route);
        Ok(id)
    }

    pub(super) fn close_channel(&mut self, route: Route) {
        let lane = self.lanes.get_mut(&route);
        if let Some(watch) = lane.and_then(|lane| lane.channel.take()) {
            for id in watch.sends.into_iter().chain(watch.receives) {
                self.hand_over(id, Owner::Nobody);
            }
            if watch.triggers.contains(&Trigger::Queued) {
                self.events.retain(|&(queued, _)| queued != route);
            }
        }
        self.tidy(route);
    }

    pub(super) fn watch(&mut self, route: Route) -> Option<&mut Watch> {
        self.lanes.get_mut(&route)?.channel.as_mut()
    }

    fn holds(&self, route: Route, kind: EventKind) -> Option<bool> {
        let lane = self.lanes.get(&route)?;
        let watch = lane.channel.as_ref()?;
        Some(match kind {
            EventKind::SendDone => self.is_finished(*watch.sends.front()?),
            EventKind::RecvDone => self.is_finished(*watch.receives.front()?),
            EventKind::CongestionRelieved => watch.is_congested && self.has_room(lane),
            EventKind::MessageWaiting => {
                !lane.waiting.is_empty() || self.check_peer(route.peer).is_err()
            }
        })
    }

    /// Queues those events of a route's channel that are armed and hold.
    pub(super) fn raise(&mut self, route: Route) {
        let Some(triggers) = self.watch(route).map(|watch| watch.triggers) else {
            return;
        };
        for kind in KINDS {
            if triggers[kind as usize] == Trigger::Armed
                && self.holds(route, kind) == Some(true)
                && let Some(watch) = self.watch(route)
            {
                watch.triggers[kind as usize] = Trigger::Queued;
                self.events.push_back((route, kind));
                self.touched.push(Topic::Event);
            }
        }
    }

    pub(super) fn rearm(&mut self, route: Route, kind: EventKind) {
        if let Some(watch) = self.watch(route)
            && watch.triggers[kind as usize] == Trigger::Spent
        {
            watch.triggers[kind as usize] = Trigger::Armed;
            self.raise(route);
        }
    }

    /// The oldest event that still holds. Those that no longer do are armed again.
    pub(super) fn next_event(&mut self) -> Result<Option<ChannelEvent>> {
        self.check_open()?;
        while let Some((route, kind)) = self.events.pop_front() {
            let holds = self.holds(route, kind) == Some(true);
            let Some(watch) = self.watch(route) else {
                continue;
            };
            if !holds {
                watch.triggers[kind as usize] = Trigger::Armed;
                continue;
            }
            watch.triggers[kind as usize] = Trigger::Spent;
            watch.is_congested &= kind != EventKind::CongestionRelieved;
            let channel = watch.id;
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
