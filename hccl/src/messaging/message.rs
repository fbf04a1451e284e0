//! A message that has been probed and not yet received.

use std::{fmt, ops::Deref};

use super::{
    Endpoint, Envelope, PayloadMut, Rejected, Request, fetch::Incoming, payload::downcast,
    transport::Route,
};

/// A message that a probe has taken from its queue, so that no other thread can get it.
///
/// It dereferences to its [`Envelope`]. Dropping it discards the message, and lets its send finish.
#[doc(alias = "HcclMessage")]
#[must_use = "dropping a message discards it"]
pub struct Message {
    endpoint: Endpoint,
    route: Route,
    incoming: Incoming,
    is_received: bool,
}

impl Message {
    pub(super) fn new(endpoint: &Endpoint, route: Route, incoming: Incoming) -> Self {
        Self {
            endpoint: endpoint.clone(),
            route,
            incoming,
            is_received: false,
        }
    }

    /// The rank that sent it.
    pub fn peer(&self) -> usize {
        self.route.peer
    }

    /// The tag that it was sent with.
    pub fn tag(&self) -> u32 {
        self.route.tag.0 as u32
    }

    /// Starts to receive it into the start of `buffer`, whose length stays as it is.
    ///
    /// # Errors
    /// `InvalidInput` if the buffer is too short, or of another element type or kind of memory, and
    /// `Disconnected` if the peer is lost. The message and the buffer come back with the error.
    #[doc(alias = "HcclImrecv")]
    pub fn recv<B: PayloadMut>(mut self, buffer: B) -> Result<Request<B>, Rejected<(Self, B)>> {
        let endpoint = self.endpoint.clone();
        match endpoint
            .engine()
            .with(|state| state.recv(self.route, self.incoming, Box::new(buffer)))
        {
            Ok(id) => {
                self.is_received = true;
                Ok(Request::new(&endpoint, id))
            }
            Err((error, buffer)) => Err(endpoint.rejected("recv", error, (self, downcast(buffer)))),
        }
    }
}

impl Deref for Message {
    type Target = Envelope;

    fn deref(&self) -> &Envelope {
        &self.incoming.envelope
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if !self.is_received {
            self.endpoint
                .engine()
                .with(|state| state.discard(self.route, self.incoming));
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Route { peer, tag } = self.route;
        write!(f, "Message({:?} from rank {peer} on {tag})", **self)
    }
}
