//! The frames between two endpoints, and the buffers through which they pass.
//!
//! ```text
//! small message:   INLINE ->                          <- TAKEN
//! large message:   OFFER  ->   <- PULL   CHUNK... ->  <- TAKEN
//! device message:  OFFER  ->   (one-sided get)        <- TAKEN
//! ```
//!
//! Every frame can be read whatever the receiving program does, so no tag holds up another.

use std::io::IoSlice;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::device::PoolOffset;
use crate::{
    Result,
    messaging::payload::WireEnvelope,
    net::{Header, Protocol, Socket},
};

pub(in crate::messaging) const PROTOCOL: Protocol = Protocol {
    name: "messaging",
    version: 3,
    // The channel of a one-sided link is opened under this protocol too.
    max_message: crate::link::PROTOCOL.max_message,
};

/// A [`WireEnvelope`], and the whole message.
pub(super) const INLINE: u8 = 2;
/// An [`Offer`].
pub(super) const OFFER: u8 = 3;
/// The id of an offer that is now wanted.
pub(super) const PULL: u8 = 4;
/// The next bytes of the oldest unfinished pull.
pub(super) const CHUNK: u8 = 5;
/// The acknowledgement: the id of a message that has been received or discarded.
pub(super) const TAKEN: u8 = 6;
/// Empty: the sender has begun to close.
pub(super) const LEAVING: u8 = 7;

pub(super) const MAX_INLINE: usize = 64 << 10;
/// Bytes of inline messages that may be on their way or waiting. Beyond it, even small ones are
/// only offered.
pub(super) const INLINE_WINDOW: usize = 1 << 20;
/// Other frames can pass between two chunks.
pub(super) const MAX_CHUNK: usize = 1 << 20;
const MAX_FRAME: usize = Header::SIZE + size_of::<WireEnvelope>() + MAX_INLINE;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Offer {
    pub(super) wire_envelope: WireEnvelope,
    /// Where a device message lies.
    pub(super) location: PoolOffset,
}

/// Frames that have yet to be written.
#[derive(Default)]
pub(super) struct Outbox {
    bytes: Vec<u8>,
    written: usize,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Adds the header of a frame, whose body of `len` bytes must be written next.
    pub(super) fn begin(&mut self, kind: u8, len: usize) {
        let len = len as u32;
        self.bytes.extend(Header { kind, len }.to_bytes());
    }

    pub(super) fn push(&mut self, kind: u8, fixed: &impl Pod, rest: &[u8]) {
        self.begin(kind, size_of_val(fixed) + rest.len());
        self.bytes.extend_from_slice(bytes_of(fixed));
        self.bytes.extend_from_slice(rest);
    }

    /// Writes as much as fits, first of the frames and then of `tail`. Returns how much of `tail`.
    pub(super) fn write(&mut self, socket: &Socket, tail: &[u8]) -> Result<usize> {
        let frames = &self.bytes[self.written..];
        let count = socket.write(&[IoSlice::new(frames), IoSlice::new(tail)])?;
        let of_tail = count.saturating_sub(frames.len());
        self.written += count - of_tail;
        if self.written >= self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.written));
        }
        Ok(of_tail)
    }

    pub(super) fn append(&mut self, other: &mut Self) {
        self.bytes.append(&mut other.bytes);
    }
}

/// Bytes that have been read and not yet handled.
pub(super) struct Inbox {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    pub(super) fn new() -> Self {
        Self {
            bytes: vec![0; 2 * MAX_FRAME],
            start: 0,
            end: 0,
        }
    }

    pub(super) fn unread(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub(super) fn consume(&mut self, count: usize) -> &[u8] {
        self.start += count;
        &self.bytes[self.start - count..self.start]
    }

    /// Reads up to `limit` more bytes, and says whether more may be waiting.
    pub(super) fn read(&mut self, socket: &Socket, limit: usize) -> Result<bool> {
        self.bytes.copy_within(self.start..self.end, 0);
        self.end -= self.start;
        self.start = 0;
        let room = limit.min(self.bytes.len() - self.end);
        let count = socket.read(&mut self.bytes[self.end..][..room])?;
        self.end += count;
        Ok(count == room)
    }
}
