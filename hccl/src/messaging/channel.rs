//! Named channels, with credits and completions.

use std::{collections::VecDeque, fmt, marker::PhantomData, time::Duration};

use super::{
    ChannelId, Endpoint, Envelope, EventKind, Finished, Payload, PayloadMut, Rejected,
    events::ChannelState,
    payload::downcast,
    sends::WhenFull,
    state::State,
    transport::{Id, Route, Tag},
};
use crate::{Error, ErrorKind, Result};
use acl::internal::prelude::*;

/// A named, ordered, two-way stream of messages to one peer, from [`Endpoint::channel`].
///
/// `B` is its buffers' type, and `U` that of the value which each request carries to its
/// completion. No method blocks: wait with [`Endpoint::next_event`], for all channels at once.
///
/// Dropping it frees the name. Its requests go on, and messages that it has not received wait for
/// the next channel of that name.
#[doc(alias = "HcclFreeTag")]
pub struct Channel<B, U = ()> {
    endpoint: Endpoint,
    name: String,
    route: Route,
    id: ChannelId,
    /// The user's value for each request, in the order of the queues in its `ChannelState`.
    sends: VecDeque<U>,
    receives: VecDeque<U>,
    buffer: PhantomData<fn(B) -> B>,
}

impl<B: Payload, U> Channel<B, U> {
    pub(super) fn open(
        endpoint: &Endpoint,
        peer: usize,
        name: &str,
        credits: usize,
    ) -> Result<Self> {
        let tag = Tag::named(name);
        let route = Route { peer, tag };
        let id = endpoint
            .engine()
            .with(|state| state.open_channel(route, credits));
        let explain = |error: Error| error.with_hint(format!("that is the channel {name:?}"));
        Ok(Self {
            endpoint: endpoint.clone(),
            name: name.to_owned(),
            route,
            id: id.map_err(|error| endpoint.context("channel", explain(error)))?,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            buffer: PhantomData,
        })
    }

    /// What its events carry.
    pub fn id(&self) -> ChannelId {
        self.id
    }

    /// The name that it was opened with.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The rank at its other end.
    pub fn peer(&self) -> usize {
        self.route.peer
    }

    /// Starts a send, which holds a credit until the peer has received it.
    ///
    /// Without a credit it fails with [`ErrorKind::NotReady`], and
    /// [`EventKind::CongestionRelieved`] follows once there is one.
    ///
    /// # Errors
    /// Those of [`Endpoint::isend`]. The buffer and `user` come back with the error.
    #[doc(alias = "HcclIsendWithEvent")]
    pub fn send(&mut self, buffer: B, user: U) -> Result<(), Rejected<(B, U)>> {
        let started = self.endpoint.engine().with(|state| {
            let started = state.send(self.route, Box::new(buffer), WhenFull::Refuse);
            self.update(state, |channel_state| {
                channel_state.sends.extend(started.as_ref().ok());
                channel_state.is_congested = match &started {
                    Ok(_) => false,
                    Err((error, _)) => {
                        channel_state.is_congested || error.kind() == ErrorKind::NotReady
                    }
                };
            });
            started
        });
        if let Err((error, buffer)) = started {
            return Err(self
                .endpoint
                .rejected("send", error, (downcast(buffer), user)));
        }
        self.sends.push_back(user);
        Ok(())
    }

    /// The completion of the oldest send, if that is over.
    #[doc(alias = "HcclGetSendCompletion")]
    pub fn finished_send(&mut self) -> Option<Finished<B, U>> {
        complete(
            &self.endpoint,
            self.route,
            &mut self.sends,
            |channel_state| &mut channel_state.sends,
        )
    }

    /// Describes the next message, which stays where it is. Fails if the peer is lost.
    #[doc(alias = "HcclGetRecvRequest")]
    pub fn incoming(&self) -> Result<Option<Envelope>> {
        let attempt = |state: &mut State| state.peek(self.route).transpose();
        let next = self.endpoint.engine().block(Duration::ZERO, attempt);
        let next = next
            .transpose()
            .map_err(|error| self.endpoint.context("incoming", error))?;
        Ok(next.map(|incoming| incoming.envelope))
    }

    /// Starts to receive the next message into the start of `buffer`.
    ///
    /// # Errors
    /// [`ErrorKind::NotReady`] if there is none. A buffer that is too short, or of
    /// another element type or kind of memory, is handed back and leaves the message where it is.
    #[doc(alias = "HcclIrecvWithEvent")]
    pub fn recv(&mut self, buffer: B, user: U) -> Result<(), Rejected<(B, U)>>
    where
        B: PayloadMut,
    {
        let started = self.endpoint.engine().with(|state| {
            let none = || Error::new(ErrorKind::NotReady, "no message is waiting");
            let id = match state
                .peek(self.route)
                .and_then(|next| next.ok_or_else(none))
            {
                Ok(incoming) => state.recv(self.route, incoming, Box::new(buffer)),
                Err(error) => Err((error, Box::new(buffer) as _)),
            }?;
            state.pop(self.route);
            self.update(state, |channel_state| channel_state.receives.push_back(id));
            Ok(())
        });
        if let Err((error, buffer)) = started {
            return Err(self
                .endpoint
                .rejected("recv", error, (downcast(buffer), user)));
        }
        self.receives.push_back(user);
        Ok(())
    }

    /// Discards the next message, and says whether there was one.
    pub fn skip(&mut self) -> bool {
        self.endpoint.engine().with(|state| {
            let next = state.peek(self.route).ok().flatten();
            if let Some(incoming) = next {
                state.pop(self.route);
                state.discard(self.route, incoming);
            }
            next.is_some()
        })
    }

    /// The completion of the oldest receive, if that is over.
    #[doc(alias = "HcclGetRecvData")]
    pub fn finished_recv(&mut self) -> Option<Finished<B, U>> {
        complete(
            &self.endpoint,
            self.route,
            &mut self.receives,
            |channel_state| &mut channel_state.receives,
        )
    }

    /// Allows the next event of a kind, which comes at once if there is still something to do.
    ///
    /// It makes no difference whether this comes before or after handling the last event.
    #[doc(alias = "HcclEventContinue")]
    pub fn rearm(&self, kind: EventKind) {
        self.endpoint
            .engine()
            .with(|state| state.rearm(self.route, kind));
    }

    fn update(&self, state: &mut State, change: impl FnOnce(&mut ChannelState)) {
        state.channel(self.route).map(change);
        state.queue_events(self.route);
    }
}

fn complete<B: Payload, U>(
    endpoint: &Endpoint,
    route: Route,
    users: &mut VecDeque<U>,
    queue: fn(&mut ChannelState) -> &mut VecDeque<Id>,
) -> Option<Finished<B, U>> {
    users.front()?;
    let ended = endpoint.engine().block(Duration::ZERO, |state| {
        let oldest = *queue(state.channel(route)?).front()?;
        let ended = state.collect(oldest)?;
        queue(state.channel(route)?).pop_front();
        Some(ended)
    })?;
    Some(Finished::new(endpoint, ended, users.pop_front()?))
}

impl<B, U> Drop for Channel<B, U> {
    fn drop(&mut self) {
        self.endpoint
            .engine()
            .with(|state| state.close_channel(self.route));
    }
}

impl<B, U> fmt::Debug for Channel<B, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Channel({:?} to rank {})", self.name, self.route.peer)
    }
}
