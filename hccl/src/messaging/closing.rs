//! Closing an endpoint: what it waits for, and what it reports as unfinished.

use acl::internal::prelude::*;

use super::{
    outcomes::Owner,
    state::{Peer, State, Topic},
    transport::Teardown,
};
use crate::{Error, ErrorKind, Result};

impl State {
    pub(super) fn check_open(&self) -> Result<()> {
        if self.is_closed {
            Err(closed())
        } else {
            Ok(())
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
