//! The queues of one peer and one C tag, for which libhccd makes a connection.

use std::{collections::VecDeque, ffi::c_int};

use super::{
    Purpose,
    comm::{Probed, Transfer},
};
use crate::messaging::{payload::WireEnvelope, transport::Tag};

/// The vendor declares 2^30 as a wildcard, and implements none.
const FIRST_HASHED: c_int = (1 << 30) + 2;
pub(super) const HEARTBEAT: c_int = (1 << 30) + 1;

/// A tag below 2^30 is used as it is. Larger ones are hashed into the range above. Two may collide,
/// which does no harm because each envelope carries the full tag.
pub(super) fn c_tag(tag: Tag) -> c_int {
    match tag.0 {
        small @ ..0x4000_0000 => small as c_int,
        large => FIRST_HASHED + (large % 1_000_000_007) as c_int,
    }
}

/// Each message travels as two: its envelope, and its bytes.
#[derive(Default)]
pub(super) struct TagQueues {
    /// What the library has had no room for.
    pub(super) backlog: VecDeque<Transfer<Purpose>>,
    /// Messages of which the envelope or the bytes have yet to come, oldest first.
    incoming: VecDeque<(Option<WireEnvelope>, Option<Probed>)>,
    /// The number of messages before those.
    delivered: usize,
}

impl TagQueues {
    /// Records the library's next message. If that is an envelope, returns it to be received, with
    /// the number of the message that it describes.
    pub(super) fn record(&mut self, probed: Probed) -> Option<(Probed, usize)> {
        if let Some((_, bytes @ None)) = self.incoming.back_mut() {
            *bytes = Some(probed);
            return None;
        }
        self.incoming.push_back((None, None));
        Some((probed, self.delivered + self.incoming.len() - 1))
    }

    pub(super) fn set_envelope(&mut self, number: usize, envelope: WireEnvelope) {
        self.incoming[number - self.delivered].0 = Some(envelope);
    }

    pub(super) fn next_message(&mut self) -> Option<(WireEnvelope, Probed)> {
        let is_whole =
            |(envelope, bytes): &mut (Option<_>, Option<_>)| envelope.is_some() && bytes.is_some();
        let (envelope, bytes) = self.incoming.pop_front_if(is_whole)?;
        self.delivered += 1;
        envelope.zip(bytes)
    }
}
