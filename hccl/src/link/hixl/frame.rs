//! The frames of HIXL and of Mooncake: a header, a type and JSON. Integers are little-endian.

use acl::internal::{Deadline, prelude::*};
use rustix::event::PollFlags;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, ErrorKind, Result, net::Socket};

const SETUP_MAGIC: [u8; 4] = 0xA4B3_C2D1_u32.to_le_bytes();
const ESTABLISHED_MAGIC: [u8; 4] = 0xA1B2_C3D4_u32.to_le_bytes();
/// Every header ends in the length of the type and the JSON, as a `u64`.
const LENGTH_SIZE: usize = 8;

/// HIXL's releases differ in the header of set-up, and in the name of the communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// From 9.0.0-beta.2 on.
    V9_0,
    /// 9.0.0-beta.1 has this header too, but names its communicator in a third way.
    V8_5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Framing {
    /// Connecting and disconnecting.
    Setup(Dialect),
    /// The same socket, once the link is up.
    Established,
    Mooncake,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub(super) kind: i32,
    pub(super) body: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Parsed {
    /// The frame has at least this many bytes.
    Needs(usize),
    Whole(Frame),
}

impl Dialect {
    /// That of a client whose first bytes are `start`. No valid length starts like the magic number.
    pub(super) fn of(start: &[u8]) -> Self {
        if start.starts_with(&SETUP_MAGIC) {
            Self::V9_0
        } else {
            Self::V8_5
        }
    }
}

impl Framing {
    /// The magic number, and the bytes of padding after it, which may hold anything.
    fn prefix(self) -> (&'static [u8], usize) {
        match self {
            Self::Setup(Dialect::V9_0) => (&SETUP_MAGIC, 0),
            Self::Established => (&ESTABLISHED_MAGIC, 4),
            Self::Setup(Dialect::V8_5) | Self::Mooncake => (&[], 0),
        }
    }

    fn kind_size(self) -> usize {
        match self {
            Self::Mooncake => 1,
            _ => 4,
        }
    }

    fn max_length(self) -> usize {
        match self {
            Self::Established => 4 << 20,
            _ => 1 << 20,
        }
    }

    pub(super) fn encode(self, kind: i32, message: &impl Serialize) -> Result<Vec<u8>> {
        let body = serde_json::to_vec(message).map_err(Error::other)?;
        let length = self.kind_size() + body.len();
        if length > self.max_length() {
            return Err(Error::invalid(format!(
                "a message of {length} bytes is above the protocol's limit of {}; register fewer \
                 and larger regions",
                self.max_length()
            )));
        }
        let (magic, padding) = self.prefix();
        let length = (length as u64).to_le_bytes();
        let kind = &kind.to_le_bytes()[..self.kind_size()];
        Ok([magic, &[0; 4][..padding], &length, kind, &body].concat())
    }

    pub(super) fn send(
        self,
        socket: &Socket,
        kind: i32,
        message: &impl Serialize,
        deadline: Deadline,
    ) -> Result<()> {
        socket.write_all(&self.encode(kind, message)?, deadline)
    }

    /// Parses the frame at the start of `bytes`. The error says what the peer did.
    pub(super) fn parse(self, bytes: &[u8]) -> Result<Parsed, String> {
        let (magic, padding) = self.prefix();
        if bytes
            .iter()
            .zip(magic)
            .any(|(found, expected)| found != expected)
        {
            return Err("sent bytes that are no frame of HIXL".into());
        }
        let length_start = magic.len() + padding;
        let header_size = length_start + LENGTH_SIZE;
        let Some(length) = bytes.get(length_start..).and_then(<[u8]>::first_chunk) else {
            return Ok(Parsed::Needs(header_size));
        };
        let length = u64::from_le_bytes(*length);
        let allowed = self.kind_size() as u64..=self.max_length() as u64;
        if !allowed.contains(&length) {
            return Err(format!(
                "announced a frame of {length} bytes, outside the protocol's range of {allowed:?}"
            ));
        }
        let end = header_size + length as usize;
        let Some(content) = bytes.get(header_size..end) else {
            return Ok(Parsed::Needs(end));
        };
        let (kind_bytes, body) = content.split_at(self.kind_size());
        let mut kind = [0; 4];
        kind[..kind_bytes.len()].copy_from_slice(kind_bytes);
        Ok(Parsed::Whole(Frame {
            kind: i32::from_le_bytes(kind),
            body: body.to_vec(),
        }))
    }
}

impl Frame {
    /// The error says what the peer did.
    pub(super) fn json<M: DeserializeOwned>(&self) -> Result<M, String> {
        // serde quotes a wrong value in full, so the text is cut.
        serde_json::from_slice(&self.body)
            .map_err(|error| format!("sent a malformed message: {:.200}", error.to_string()))
    }
}

/// Collects one frame at a time. It never reads past a frame's end, where the framing may change.
#[derive(Debug, Default)]
pub(super) struct Reader {
    partial: Vec<u8>,
}

impl Reader {
    /// The next frame, if all of it has arrived.
    pub(super) fn read(&mut self, socket: &Socket, framing: Framing) -> Result<Option<Frame>> {
        loop {
            match framing
                .parse(&self.partial)
                .map_err(|why| socket.refuse(why))?
            {
                Parsed::Needs(len) if socket.fill(&mut self.partial, len)? => {}
                Parsed::Needs(_) => return Ok(None),
                Parsed::Whole(frame) => {
                    self.partial = Vec::new();
                    return Ok(Some(frame));
                }
            }
        }
    }

    /// Like [`read`](Self::read), for a client's first frame, which shows its dialect.
    pub(super) fn read_request(&mut self, socket: &Socket) -> Result<Option<(Dialect, Frame)>> {
        if !socket.fill(&mut self.partial, SETUP_MAGIC.len())? {
            return Ok(None);
        }
        let dialect = Dialect::of(&self.partial);
        let frame = self.read(socket, Framing::Setup(dialect))?;
        Ok(frame.map(|frame| (dialect, frame)))
    }

    /// Waits for the next frame. It can be called again after a timeout.
    pub(super) fn recv(
        &mut self,
        socket: &Socket,
        framing: Framing,
        deadline: Deadline,
    ) -> Result<Frame> {
        loop {
            match self.read(socket, framing)? {
                Some(frame) => return Ok(frame),
                None => socket.wait(PollFlags::IN, deadline)?,
            }
        }
    }

    /// Like [`recv`](Self::recv), but a timeout gives `None`.
    pub(super) fn recv_established(
        &mut self,
        socket: &Socket,
        deadline: Deadline,
    ) -> Result<Option<Frame>> {
        match self.recv(socket, Framing::Established, deadline) {
            Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
            frame => frame.map(Some),
        }
    }
}
