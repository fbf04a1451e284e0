//! One connection of the side channel. It never blocks, since its peer may be frozen.

use std::{collections::VecDeque, io::IoSlice};

use rustix::event::{PollFd, PollFlags};

use super::messages::Message;
use crate::{Result, net::Channel};

/// The most bytes that wait for a peer that does not read. Further messages to it are dropped.
const MAX_UNSENT: usize = 32 << 20;

pub(super) struct Link {
    pub(super) peer: usize,
    /// Whether the peer has sent its hello, and so will say goodbye before it closes this.
    pub(super) is_greeted: bool,
    channel: Channel,
    unsent: VecDeque<u8>,
}

impl Link {
    pub(super) fn new(peer: usize, channel: Channel) -> Self {
        Self {
            peer,
            is_greeted: false,
            channel,
            unsent: VecDeque::new(),
        }
    }

    pub(super) fn poll_fd(&self) -> PollFd<'_> {
        let mut flags = PollFlags::IN;
        flags.set(PollFlags::OUT, !self.is_flushed());
        PollFd::new(self.channel.socket(), flags)
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Whether a message that may be left out would still leave room for a goodbye.
    pub(super) fn has_room(&self) -> bool {
        self.is_flushed() && self.channel.socket().has_room()
    }

    pub(super) fn send(&mut self, frame: &[u8]) {
        self.queue(frame);
        self.flush();
    }

    /// Keeps `frame` for the next [`flush`](Self::flush).
    pub(super) fn queue(&mut self, frame: &[u8]) {
        if self.unsent.len() < MAX_UNSENT {
            self.unsent.extend(frame);
        }
    }

    pub(super) fn flush(&mut self) {
        if self.is_flushed() {
            return;
        }
        let (front, back) = self.unsent.as_slices();
        let written = self
            .channel
            .socket()
            .write(&[front, back].map(IoSlice::new));
        // Only reading ends a link, since the peer's goodbye may still be unread.
        self.unsent.drain(..written.unwrap_or(self.unsent.len()));
    }

    /// The next message, if one has arrived. It fails once the connection has ended.
    pub(super) fn receive(&mut self) -> Result<Option<Message>> {
        let message = self.channel.try_recv()?;
        self.is_greeted |= message.is_some();
        Ok(message)
    }
}
