//! The writing half of a connection.

use std::collections::{HashMap, VecDeque};

use super::{
    device::PoolOffset,
    wire::{self, Offer, Outbox},
};
use crate::{
    Result,
    messaging::{
        Envelope,
        payload::{AnyBuffer, WireEnvelope},
        transport::{Id, Tag},
    },
    net::Socket,
};

/// The most chunks written to one peer at a time, so that it does not starve the others.
const CHUNKS_PER_BATCH: usize = 4;

struct Outgoing {
    buffer: AnyBuffer,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Inline,
    Offered,
    Streaming,
    /// Nothing more will be written for it.
    Written,
}

#[derive(Default)]
pub(super) struct Sender {
    /// Frames that go out at the next boundary between chunks.
    pub(super) frames: Outbox,
    /// Frames that precede the current chunk's bytes.
    writing: Outbox,
    unfinished: HashMap<Id, Outgoing>,
    inline_bytes: usize,
    /// Messages that the peer has pulled, oldest first.
    pulled: VecDeque<Id>,
    /// How much of the oldest has been written, and where its current chunk ends.
    offset: usize,
    chunk_end: usize,
}

impl Sender {
    pub(super) fn start(
        &mut self,
        tag: Tag,
        envelope: Envelope,
        buffer: AnyBuffer,
        location: PoolOffset,
    ) {
        let wire_envelope = WireEnvelope::new(tag, envelope);
        let size = envelope.byte_len();
        let fits = size <= wire::MAX_INLINE && self.inline_bytes + size <= wire::INLINE_WINDOW;
        let stage = if fits && !envelope.is_on_device() {
            self.inline_bytes += size;
            self.frames
                .push(wire::INLINE, &wire_envelope, buffer.bytes());
            Stage::Inline
        } else {
            self.frames.push(
                wire::OFFER,
                &Offer {
                    wire_envelope,
                    location,
                },
                &[],
            );
            if envelope.is_on_device() {
                Stage::Written
            } else {
                Stage::Offered
            }
        };
        self.unfinished
            .insert(envelope.id, Outgoing { buffer, stage });
    }

    /// `None` if there is no such offer.
    pub(super) fn pull(&mut self, id: Id) -> Option<()> {
        let outgoing = self.unfinished.get_mut(&id)?;
        (outgoing.stage == Stage::Offered).then(|| {
            outgoing.stage = Stage::Streaming;
            self.pulled.push_back(id);
        })
    }

    /// `None` if the peer cannot have taken such a message.
    pub(super) fn finish(&mut self, id: Id) -> Option<AnyBuffer> {
        (self.unfinished.get(&id)?.stage != Stage::Streaming).then_some(())?;
        let Outgoing { buffer, stage } = self.unfinished.remove(&id)?;
        if stage == Stage::Inline {
            self.inline_bytes -= buffer.bytes().len();
        }
        Some(buffer)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.frames.is_empty() && self.writing.is_empty() && self.pulled.is_empty()
    }

    /// Writes until nothing is left, the socket is full, or the batch is complete.
    pub(super) fn write(&mut self, socket: &Socket) -> Result<()> {
        for _ in 0..CHUNKS_PER_BATCH {
            if self.is_idle() {
                break;
            }
            let oldest = self
                .pulled
                .front()
                .and_then(|id| self.unfinished.get_mut(id));
            let bytes = oldest
                .as_ref()
                .map_or(&[][..], |oldest| oldest.buffer.bytes());
            if self.offset == self.chunk_end {
                self.writing.append(&mut self.frames);
                self.chunk_end = bytes.len().min(self.offset + wire::MAX_CHUNK);
                if self.chunk_end > self.offset {
                    self.writing
                        .begin(wire::CHUNK, self.chunk_end - self.offset);
                }
            }
            self.offset += self
                .writing
                .write(socket, &bytes[self.offset..self.chunk_end])?;
            if self.offset < self.chunk_end || !self.writing.is_empty() {
                break;
            }
            if self.offset == bytes.len()
                && let Some(oldest) = oldest
            {
                oldest.stage = Stage::Written;
                self.pulled.pop_front();
                self.offset = 0;
                self.chunk_end = 0;
            }
        }
        Ok(())
    }

    pub(super) fn into_buffers(self) -> impl Iterator<Item = (Id, AnyBuffer)> {
        self.unfinished
            .into_iter()
            .map(|(id, outgoing)| (id, outgoing.buffer))
    }
}
