//! The frames on a connection. The handshake carries their version.

use serde::{Serialize, de::DeserializeOwned};

use super::Socket;
use crate::{Error, Result};
use acl::internal::prelude::*;

/// What precedes each frame's body: its kind and its length, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: u8,
    pub(crate) len: u32,
}

impl Header {
    pub(crate) const SIZE: usize = 5;
    pub(crate) const HEARTBEAT: Self = Self { kind: 0, len: 0 };
    /// The kind of a frame that holds JSON. Higher kinds are the protocol's own.
    const MESSAGE: u8 = 1;

    pub(crate) fn to_bytes(self) -> [u8; Self::SIZE] {
        let [a, b, c, d] = self.len.to_le_bytes();
        [self.kind, a, b, c, d]
    }

    /// The header at the start of `bytes`, if all of it is there.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let &[kind, ref len @ ..] = bytes.first_chunk::<{ Self::SIZE }>()?;
        let len = u32::from_le_bytes(*len);
        Some(Self { kind, len })
    }
}

/// A whole frame that holds `message`.
pub(super) fn encode(message: &impl Serialize, limit: u32) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(message).map_err(Error::other)?;
    match u32::try_from(body.len()) {
        Ok(len) if len <= limit => {
            let kind = Header::MESSAGE;
            Ok([&Header { kind, len }.to_bytes()[..], &body].concat())
        }
        _ => Err(Error::invalid(format!(
            "a control message of {} bytes is above the limit of {limit}",
            body.len()
        ))),
    }
}

/// A frame that has arrived whole.
pub(super) enum Frame<M> {
    Heartbeat,
    Message(M),
}

/// Collects one frame at a time, and never reads past its end.
#[derive(Debug, Default)]
pub(super) struct Reader {
    partial: Vec<u8>,
}

impl Reader {
    pub(super) fn read<M: DeserializeOwned>(
        &mut self,
        socket: &Socket,
        limit: u32,
    ) -> Result<Option<Frame<M>>> {
        socket.fill(&mut self.partial, Header::SIZE)?;
        let Some(header) = Header::parse(&self.partial) else {
            return Ok(None);
        };
        if header == Header::HEARTBEAT {
            self.partial.clear();
            return Ok(Some(Frame::Heartbeat));
        }
        let Header { kind, len } = header;
        if kind != Header::MESSAGE {
            return Err(socket.refuse(format!("sent a frame of unknown kind {kind}")));
        }
        if len > limit {
            let why = format!("announced a message of {len} bytes, above the limit of {limit}");
            return Err(socket.refuse(why));
        }
        let len = Header::SIZE + len as usize;
        if !socket.fill(&mut self.partial, len)? {
            return Ok(None);
        }
        let frame = std::mem::take(&mut self.partial);
        match serde_json::from_slice(&frame[Header::SIZE..]) {
            Ok(message) => Ok(Some(Frame::Message(message))),
            Err(error) => Err(socket.refuse(format!("sent a malformed message: {error}"))),
        }
    }
}
