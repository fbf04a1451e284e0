//! The sends of one route that wait for room.
//!
//! The endpoint holds them, not their callers, so that a cancelled `send_async` keeps its place.

use std::collections::BTreeMap;

use super::{payload::AnyBuffer, transport::Id};

struct Queued {
    buffer: AnyBuffer,
    byte_len: usize,
    is_cancelled: bool,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// Ids rise, so the first is the oldest.
    sends: BTreeMap<Id, Queued>,
    /// Sends that no caller waits for, and their bytes. They have a limit of their own, because a
    /// caller that does not wait could otherwise queue without bound.
    pub(super) cancelled: usize,
    pub(super) cancelled_bytes: usize,
}

impl Backlog {
    pub(super) fn oldest(&self) -> Option<Id> {
        self.sends.keys().next().copied()
    }

    pub(super) fn contains(&self, id: Id) -> bool {
        self.sends.contains_key(&id)
    }

    pub(super) fn push(&mut self, id: Id, buffer: AnyBuffer, byte_len: usize) {
        let queued = Queued {
            buffer,
            byte_len,
            is_cancelled: false,
        };
        self.sends.insert(id, queued);
    }

    /// Marks a send as cancelled, if it is in this backlog. It keeps its position.
    pub(super) fn cancel(&mut self, id: Id) {
        if let Some(queued) = self.sends.get_mut(&id).filter(|it| !it.is_cancelled) {
            queued.is_cancelled = true;
            self.cancelled += 1;
            self.cancelled_bytes += queued.byte_len;
        }
    }

    pub(super) fn remove(&mut self, id: Id) -> Option<AnyBuffer> {
        let queued = self.sends.remove(&id)?;
        if queued.is_cancelled {
            self.cancelled -= 1;
            self.cancelled_bytes -= queued.byte_len;
        }
        Some(queued.buffer)
    }
}
