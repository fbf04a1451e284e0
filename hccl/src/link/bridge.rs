//! Events behind a link's transfers that any stream, and any library, can wait for.
//!
//! The link's own events are of its own context, and CANN does not support waiting for those. So a
//! bridge, a stream in the ordinary context, follows the transfer and records the event.

use acl::{
    Event, Stream,
    internal::{prelude::*, quietly},
};
use parking_lot::Mutex;

use super::queue::Ticket;
use crate::Result;

/// Beyond this many transfers that are recorded in reverse order, an event also waits for a later
/// one.
const MAX_BRIDGES: usize = 64;

struct Bridge {
    stream: Stream,
    /// The number of the last ticket that it follows, and its own event behind that.
    last: Option<(u64, Event)>,
}

impl Bridge {
    fn has_failed(&self) -> bool {
        quietly(|| self.stream.check().is_err())
    }

    /// Whether it would make an event for `ticket` wait for nothing later.
    fn suits(&self, ticket: &Ticket) -> bool {
        let is_in_order =
            |(number, event): &(u64, Event)| *number <= ticket.number || event.is_known_complete();
        !self.has_failed() && self.last.as_ref().is_none_or(is_in_order)
    }
}

#[derive(Default)]
pub(super) struct Bridges(Mutex<Vec<Bridge>>);

impl Bridges {
    /// An event behind `ticket`, which is of the link's stream `link`.
    pub(super) fn record(&self, link: &Stream, ticket: &Ticket) -> Result<Event> {
        let mut bridges = self.0.lock();
        if quietly(|| link.check().is_ok()) {
            // Their context has failed, and has been replaced.
            bridges.retain(|bridge| !bridge.has_failed());
        }
        let index = match bridges.iter().position(|bridge| bridge.suits(ticket)) {
            Some(index) => index,
            None if bridges.len() == MAX_BRIDGES => MAX_BRIDGES - 1,
            None => {
                let stream = link.device().new_stream()?;
                stream.set_timeout(link.timeout());
                bridges.push(Bridge { stream, last: None });
                bridges.len() - 1
            }
        };
        let bridge = &mut bridges[index];
        bridge.stream.wait_event(&ticket.event)?;
        let event = bridge.stream.record()?;
        bridge.last = Some((ticket.number, event.clone()));
        Ok(event)
    }
}
