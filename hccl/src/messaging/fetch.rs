//! Receives into a buffer of the endpoint's own, for `recv` and its other forms.
//!
//! Such a call may time out or be cancelled while the bytes are on their way. So it only starts a
//! *fetch*, and the message stays at the front of its route's queue until a call takes it whole.
//! That may be a probe, whose receive then takes over the fetch.

use std::{
    alloc::{self, Layout},
    mem,
};

use acl::Element;

use super::{
    Envelope,
    outcomes::{Outcome, Owner},
    payload::{AnyBuffer, downcast},
    state::{State, Topic},
    transport::{Id, Route},
};
use crate::{Error, ErrorKind, Result};

/// A message that has been announced, and that the program has yet to receive.
#[derive(Clone, Copy)]
pub(super) struct Incoming {
    pub(super) envelope: Envelope,
    /// The request that fetches its bytes, if a call has started one.
    pub(super) fetch: Option<Id>,
}

impl State {
    /// Takes a route's oldest message if all of it is here, and otherwise starts to fetch it.
    pub(super) fn take_whole<T: Element>(&mut self, route: Route) -> Result<Option<Vec<T>>> {
        let Some(Incoming { envelope, fetch }) = self.peek(route)? else {
            return Ok(None);
        };
        if envelope.data_type() != T::DATA_TYPE || envelope.is_on_device() {
            let wanted = T::DATA_TYPE;
            let found = format_args!("{wanted} in host memory was asked for");
            return Err(envelope.mismatch(route, found));
        }
        let fetch = match fetch {
            Some(fetch) => fetch,
            None => self.start_fetch(route, envelope, Box::new(zeroed::<T>(envelope.len())?)),
        };
        let Some((_, outcome)) = self.collect(fetch) else {
            // Starting the fetch may have shown that the peer is lost.
            return self.check_peer(route.peer).map(|()| None);
        };
        self.pop(route);
        match outcome {
            Ok(buffer) => Ok(Some(downcast(buffer))),
            Err((error, _)) => Err(error),
        }
    }

    /// Takes a route's oldest message for a probe, wherever its bytes are.
    pub(super) fn take_probed(&mut self, route: Route) -> Result<Option<Incoming>> {
        let Some(oldest) = self.peek(route)? else {
            return Ok(None);
        };
        self.pop(route);
        if oldest.fetch.is_some() {
            // Calls that waited for this message now want the next.
            self.changed_topics.push(Topic::Arrival(route));
        }
        Ok(Some(oldest))
    }

    fn start_fetch(&mut self, route: Route, envelope: Envelope, buffer: AnyBuffer) -> Id {
        let id = self.new_id();
        let route_state = self.routes.get_mut(&route);
        if let Some(oldest) = route_state.and_then(|route_state| route_state.waiting.front_mut()) {
            oldest.fetch = Some(id);
        }
        self.start_recv(id, route, envelope, buffer, Owner::Fetch);
        id
    }

    /// Whether all bytes of a message are here. Its sender has then been told that it arrived, so
    /// it must stay receivable even if that peer is lost.
    pub(super) fn is_fetched(&self, incoming: Incoming) -> bool {
        let request = incoming.fetch.and_then(|id| self.requests.get(&id));
        request.is_some_and(|request| matches!(request.outcome, Some(Ok(_))))
    }

    /// Forgets the messages of a lost peer whose bytes will never come.
    pub(super) fn drop_unfetched(&mut self, route: Route) {
        let waiting = mem::take(&mut self.routes.entry(route).or_default().waiting);
        for incoming in waiting {
            if self.is_fetched(incoming) {
                let route_state = self.routes.entry(route).or_default();
                route_state.waiting.push_back(incoming);
            } else if let Some(failed) = incoming.fetch {
                self.requests.remove(&failed);
            }
        }
    }

    /// Makes a fetch an ordinary request, whose bytes end up in `target` if there is one.
    pub(super) fn take_over(&mut self, fetch: Id, owner: Owner, target: Option<AnyBuffer>) {
        let Some(request) = self.requests.get_mut(&fetch) else {
            return;
        };
        match request.outcome.take() {
            Some(outcome) => request.outcome = Some(copy_to(target, outcome)),
            None => {
                request.target = target;
                self.peers[request.route.peer].receives += 1;
            }
        }
        self.set_owner(fetch, owner);
    }

    /// Fails if closing would lose a message whose sender has been told, or may yet be told, that
    /// it arrived.
    pub(super) fn check_all_taken(&self) -> Result<()> {
        let untaken = self.requests.iter().filter(|(_, request)| {
            request.owner == Owner::Fetch && !matches!(request.outcome, Some(Err(_)))
        });
        let Some((_, oldest)) = untaken.clone().min_by_key(|&(id, _)| id) else {
            return Ok(());
        };
        let Route { peer, tag } = oldest.route;
        let message = format!(
            "closed with {} message(s) that a `recv` began and no call took, the oldest from rank \
             {peer} on {tag}; receive again after a timeout or a cancellation",
            untaken.count()
        );
        Err(Error::new(ErrorKind::Disconnected, message))
    }
}

/// The outcome of a receive into `target`, given the outcome of the fetch that it took over.
pub(super) fn copy_to(target: Option<AnyBuffer>, fetched: Outcome) -> Outcome {
    let Some(mut target) = target else {
        return fetched;
    };
    match fetched {
        Ok(buffer) => {
            let bytes = buffer.bytes();
            target.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
            Ok(target)
        }
        Err((error, _)) => Err((error, Some(target))),
    }
}

/// `vec![T::zeroed(); len]` would write every element of some types, with the endpoint locked.
fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    let no_memory = || {
        let message = format!(
            "there is no host memory for a message of {len} x {}; it can still be received",
            T::DATA_TYPE
        );
        Error::new(ErrorKind::OutOfMemory, message)
    };
    let layout = Layout::array::<T>(len).map_err(|_| no_memory())?;
    if layout.size() == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the size was checked above not to be zero.
    let start = unsafe { alloc::alloc_zeroed(layout) };
    if start.is_null() {
        return Err(no_memory());
    }
    // SAFETY: the global allocator gave `start` for `len` elements, and zeros are valid for any
    // `Element`.
    Ok(unsafe { Vec::from_raw_parts(start.cast(), len, len) })
}
