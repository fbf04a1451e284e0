//! Events that complete with a link's transfers, and that any stream of any library can wait for.
//!
//! A link's own events belong to its own context, and CANN does not support a wait for an event of
//! another context. So a bridge, which is a stream in the device's ordinary context, waits for the
//! transfer and then records an event there.

use acl::{
    Event, Stream,
    internal::{prelude::*, quietly},
};
use parking_lot::Mutex;

use super::{builder::TIMEOUT_SETTING, queue::Position};
use crate::Result;

/// A bridge runs in order, so a transfer that is recorded after a later one needs a bridge of its
/// own. Above this limit it shares one, and its event then also waits for that later transfer.
const MAX_BRIDGES: usize = 64;

struct Bridge {
    stream: Stream,
    /// The number of the last position that it waits for, and the event recorded after that wait.
    last: Option<(u64, Event)>,
}

impl Bridge {
    fn has_failed(&self) -> bool {
        quietly(|| self.stream.check().is_err())
    }

    /// Whether an event for `position` on this bridge would wait for no later transfer.
    fn can_serve(&self, position: &Position) -> bool {
        let is_in_order = |(number, event): &(u64, Event)| {
            *number <= position.number || event.is_known_complete()
        };
        !self.has_failed() && self.last.as_ref().is_none_or(is_in_order)
    }
}

#[derive(Default)]
pub(super) struct Bridges(Mutex<Vec<Bridge>>);

impl Bridges {
    /// Records an event that completes when the link's stream `link` has reached `position`.
    pub(super) fn record(&self, link: &Stream, position: &Position) -> Result<Event> {
        let mut bridges = self.0.lock();
        if quietly(|| link.check().is_ok()) {
            // The link is healthy, so these failed with their context, which has since been
            // replaced.
            bridges.retain(|bridge| !bridge.has_failed());
        }
        let index = match bridges.iter().position(|bridge| bridge.can_serve(position)) {
            Some(index) => index,
            None if bridges.len() == MAX_BRIDGES => MAX_BRIDGES - 1,
            None => {
                let stream = link.device().new_stream()?;
                stream.set_timeout_from(link.timeout(), TIMEOUT_SETTING);
                bridges.push(Bridge { stream, last: None });
                bridges.len() - 1
            }
        };
        let bridge = &mut bridges[index];
        bridge.stream.wait_event(&position.event)?;
        let event = bridge.stream.record()?;
        bridge.last = Some((position.number, event.clone()));
        Ok(event)
    }
}
