//! One of libhccd's connections: a peer and a C tag.

use std::{collections::VecDeque, ffi::c_int};

use super::{
    Purpose,
    comm::{Probed, Transfer},
};
use crate::messaging::{payload::Label, transport::Tag};

/// The vendor declares 2^30 as a wildcard, and implements none.
const FOLDED: c_int = (1 << 30) + 2;
pub(super) const HEARTBEAT: c_int = (1 << 30) + 1;

/// A small tag is itself. The others are folded, and labels tell apart any two that meet.
pub(super) fn c_tag(tag: Tag) -> c_int {
    match tag.0 {
        small @ ..0x4000_0000 => small as c_int,
        large => FOLDED + (large % 1_000_000_007) as c_int,
    }
}

/// Each message travels as two: its label, and its bytes.
#[derive(Default)]
pub(super) struct Line {
    /// What the library has had no room for.
    pub(super) backlog: VecDeque<Transfer<Purpose>>,
    /// Messages of which the label or the bytes have yet to come, oldest first.
    incoming: VecDeque<(Option<Label>, Option<Probed>)>,
    /// The number of messages before those.
    delivered: usize,
}

impl Line {
    /// Files the library's next message. If it is a label, returns it with its message's number.
    pub(super) fn sort(&mut self, probed: Probed) -> Option<(Probed, usize)> {
        if let Some((_, bytes @ None)) = self.incoming.back_mut() {
            *bytes = Some(probed);
            return None;
        }
        self.incoming.push_back((None, None));
        Some((probed, self.delivered + self.incoming.len() - 1))
    }

    pub(super) fn set_label(&mut self, number: usize, label: Label) {
        self.incoming[number - self.delivered].0 = Some(label);
    }

    pub(super) fn next_message(&mut self) -> Option<(Label, Probed)> {
        let is_whole =
            |(label, bytes): &mut (Option<_>, Option<_>)| label.is_some() && bytes.is_some();
        let (label, bytes) = self.incoming.pop_front_if(is_whole)?;
        self.delivered += 1;
        label.zip(bytes)
    }
}
