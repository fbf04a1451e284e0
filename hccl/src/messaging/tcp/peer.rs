//! The connection to one peer: what its frames mean.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use acl::internal::trace_hooks;
use bytemuck::{pod_read_unaligned, try_pod_read_unaligned};

use super::{
    device::{Gets, PoolOffset},
    sender::Sender,
    wire::{self, Inbox, Offer},
};
use crate::{
    Error, Result,
    link::Link,
    messaging::{
        Config, Envelope,
        payload::{AnyBuffer, WireEnvelope},
        state::MAX_UNFINISHED,
        transport::{Id, Notice, Route},
    },
    net::{Header, Heartbeat, Socket},
};

/// The most reads from one peer at a time, so that a busy peer does not starve the others.
const READS_PER_BATCH: usize = 16;
/// The size of a read while chunks are expected. It is small so that most of a chunk is read
/// straight into its buffer, and not copied from the inbox.
const SHORT_READ: usize = 4 << 10;
/// A send this soon after an acknowledgement counts as a reply.
const REPLY_WINDOW: Duration = Duration::from_micros(200);

pub(super) type Notices = VecDeque<Notice>;

/// Where the bytes of a message that has arrived are.
pub(super) enum Body {
    Inline(Vec<u8>),
    /// Still with the sender. The offset is used only for device memory.
    Offered(PoolOffset),
}

/// A receive of a large host message, whose bytes come in chunks.
struct Pull {
    id: Id,
    envelope: Envelope,
    buffer: AnyBuffer,
    filled: usize,
}

pub(super) struct Peer {
    rank: usize,
    pub(super) socket: Socket,
    heartbeat: Heartbeat,
    /// Whether anything has arrived since the last heartbeat check.
    has_received: bool,
    pub(super) sender: Sender,
    /// Whether the poller reports room to write.
    pub(super) is_blocked: bool,
    pub(super) is_leaving: bool,
    max_message: usize,
    inbox: Inbox,
    arrived: HashMap<Id, Body>,
    inline_bytes: usize,
    pulls: VecDeque<Pull>,
    /// Present if both ends have device pools.
    pub(super) gets: Option<Gets>,
    /// Bytes of the current chunk that have yet to come.
    chunk_left: usize,
    /// When the last acknowledgement was queued, if nothing has been sent since.
    last_ack: Option<Instant>,
    /// Whether the program replied to its last message at once. If so, the next acknowledgement
    /// waits to share the reply's packet, which halves the system calls of a round trip.
    replies_promptly: bool,
}

impl Peer {
    pub(super) fn new(rank: usize, socket: Socket, link: Option<Link>, config: &Config) -> Self {
        Self {
            rank,
            socket,
            heartbeat: Heartbeat::new(config.peer_timeout),
            has_received: false,
            sender: Sender::default(),
            is_blocked: false,
            is_leaving: false,
            max_message: config.max_message,
            inbox: Inbox::new(),
            arrived: HashMap::new(),
            inline_bytes: 0,
            pulls: VecDeque::new(),
            gets: link.map(Gets::new),
            chunk_left: 0,
            last_ack: None,
            replies_promptly: false,
        }
    }

    /// Queues a heartbeat if one is due, and fails if the peer was silent for too long at `since`.
    pub(super) fn beat(&mut self, since: Instant) -> Result<()> {
        if std::mem::take(&mut self.has_received) {
            self.heartbeat.record_activity(Instant::now());
        }
        if self.heartbeat.is_due_on(&self.socket, since)? && self.sender.is_idle() {
            self.sender.frames.begin(Header::HEARTBEAT.kind, 0);
        }
        Ok(())
    }

    pub(super) fn note_send(&mut self) {
        if let Some(last_ack) = self.last_ack.take() {
            self.replies_promptly = last_ack.elapsed() < REPLY_WINDOW;
        }
    }

    /// Queues the acknowledgement of a message. Returns whether to delay it for an expected reply.
    pub(super) fn acknowledge(&mut self, message: Id) -> bool {
        self.sender.frames.push(wire::TAKEN, &message, &[]);
        self.replies_promptly &= self.last_ack.replace(Instant::now()).is_none();
        self.replies_promptly
    }

    pub(super) fn take_body(&mut self, message: Id) -> Option<Body> {
        let body = self.arrived.remove(&message)?;
        if let Body::Inline(bytes) = &body {
            self.inline_bytes -= bytes.len();
        }
        Some(body)
    }

    pub(super) fn pull(&mut self, id: Id, envelope: Envelope, buffer: AnyBuffer) {
        self.sender.frames.push(wire::PULL, &envelope.id, &[]);
        self.pulls.push_back(Pull {
            id,
            envelope,
            buffer,
            filled: 0,
        });
    }

    /// Ends the device receives whose transfers have finished.
    pub(super) fn collect_finished(&mut self, notices: &mut Notices) -> Result<()> {
        // The program learns of a receive only when it takes that request's outcome.
        trace_hooks::internal(|| self.finish_gets(notices))
    }

    fn finish_gets(&mut self, notices: &mut Notices) -> Result<()> {
        while let Some(get) = self.gets.as_mut().map_or(Ok(None), Gets::pop_finished)? {
            // A sender that has hung up may have used its buffer again before it was read.
            if self.socket.is_closed() {
                let error = self
                    .socket
                    .lost("it closed the connection during a device transfer");
                notices.push_back(Notice::Failed(get.id, error.clone(), Some(get.buffer)));
                return Err(error);
            }
            trace_hooks::signal(get.envelope.taken());
            self.sender.frames.push(wire::TAKEN, &get.envelope.id, &[]);
            notices.push_back(Notice::Finished(get.id, get.buffer));
        }
        Ok(())
    }

    /// Handles what has arrived, and says whether more may be waiting.
    pub(super) fn read(&mut self, notices: &mut Notices) -> Result<bool> {
        for _ in 0..READS_PER_BATCH {
            let has_more = match self.pulls.front_mut() {
                Some(pull) if self.chunk_left > 0 => {
                    let room = &mut pull.buffer.bytes_mut()[pull.filled..][..self.chunk_left];
                    let count = self.socket.read(room)?;
                    self.filled(count, notices);
                    count > 0
                }
                Some(_) => self.inbox.read(&self.socket, SHORT_READ)?,
                None => self.inbox.read(&self.socket, usize::MAX)?,
            };
            while self.parse(notices)? {
                self.has_received = true;
            }
            if !has_more {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn filled(&mut self, count: usize, notices: &mut Notices) {
        self.chunk_left -= count;
        self.has_received |= count > 0;
        let is_whole = |pull: &mut Pull| {
            pull.filled += count;
            pull.filled == pull.envelope.byte_len()
        };
        if let Some(pull) = self.pulls.pop_front_if(is_whole) {
            self.sender.frames.push(wire::TAKEN, &pull.envelope.id, &[]);
            notices.push_back(Notice::Finished(pull.id, pull.buffer));
        }
    }

    /// Handles the inbox's next frame, if enough of it is there.
    fn parse(&mut self, notices: &mut Notices) -> Result<bool> {
        let Some(Header { kind, len }) = Header::parse(self.inbox.unread()) else {
            return Ok(false);
        };
        let len = len as usize;
        let wanted = self
            .pulls
            .front()
            .map_or(0, |pull| pull.envelope.byte_len() - pull.filled);
        let is_valid = match kind {
            wire::INLINE => {
                (0..=wire::MAX_INLINE).contains(&len.wrapping_sub(size_of::<WireEnvelope>()))
            }
            wire::OFFER => len == size_of::<Offer>(),
            wire::PULL | wire::TAKEN => len == size_of::<Id>(),
            wire::CHUNK => (1..=wanted).contains(&len),
            _ => len == 0 && [wire::LEAVING, Header::HEARTBEAT.kind].contains(&kind),
        };
        if !is_valid {
            let why = format!("sent an unexpected frame of kind {kind} and {len} bytes");
            return Err(self.socket.refuse(why));
        }
        let present = len.min(self.inbox.unread().len() - Header::SIZE);
        if present < len && kind != wire::CHUNK {
            return Ok(false);
        }
        let body = &self.inbox.consume(Header::SIZE + present)[Header::SIZE..];
        let id = try_pod_read_unaligned::<Id>(body).unwrap_or_default();
        let unknown = || self.socket.refuse("named a message that it cannot have");
        match kind {
            wire::INLINE => {
                let (wire_envelope, bytes) = body.split_at(size_of::<WireEnvelope>());
                let wire_envelope = pod_read_unaligned(wire_envelope);
                let body = Body::Inline(bytes.to_vec());
                notices.push_back(self.arrive(wire_envelope, body)?);
            }
            wire::OFFER => {
                let Offer {
                    wire_envelope,
                    location,
                } = pod_read_unaligned(body);
                notices.push_back(self.arrive(wire_envelope, Body::Offered(location))?);
            }
            wire::CHUNK => {
                let pull = &mut self.pulls[0];
                pull.buffer.bytes_mut()[pull.filled..][..present].copy_from_slice(body);
                self.chunk_left = len;
                self.filled(present, notices);
            }
            wire::PULL => self.sender.pull(id).ok_or_else(unknown)?,
            wire::TAKEN => {
                let buffer = self.sender.finish(id).ok_or_else(unknown)?;
                notices.push_back(Notice::Finished(id, buffer));
            }
            wire::LEAVING => {
                self.is_leaving = true;
                notices.push_back(Notice::Leaving(self.rank));
            }
            _ => {}
        }
        Ok(true)
    }

    fn arrive(&mut self, wire_envelope: WireEnvelope, body: Body) -> Result<Notice> {
        let (tag, envelope) = wire_envelope
            .decode(self.max_message)
            .map_err(|why| self.socket.refuse(why))?;
        let is_consistent = match &body {
            Body::Inline(bytes) => {
                self.inline_bytes += bytes.len();
                bytes.len() == envelope.byte_len() && !envelope.is_on_device()
            }
            Body::Offered(_) => envelope.is_on_device() || !envelope.is_empty(),
        };
        if !is_consistent || self.arrived.insert(envelope.id, body).is_some() {
            return Err(self
                .socket
                .refuse("sent a message that contradicts its envelope"));
        }
        if self.inline_bytes > wire::INLINE_WINDOW || self.arrived.len() > MAX_UNFINISHED {
            return Err(self.socket.refuse("sent more than may be waiting"));
        }
        let peer = self.rank;
        Ok(Notice::Arrived(Route { peer, tag }, envelope))
    }

    /// Fails all requests, and gives up the socket and the link. Device buffers are not handed
    /// back, since a device may still touch them.
    pub(super) fn fail(self, error: &Error, notices: &mut Notices) -> (Socket, Option<Link>) {
        let pulls = self.pulls.into_iter().map(|pull| (pull.id, pull.buffer));
        let mut buffers: Vec<_> = self.sender.into_buffers().chain(pulls).collect();
        let (link, gets) = self.gets.map(Gets::into_parts).unzip();
        buffers.extend(gets.into_iter().flatten());
        buffers.sort_by_key(|&(id, _)| id);
        notices.extend(buffers.into_iter().map(|(id, buffer)| {
            let buffer = buffer.on_device().is_none().then_some(buffer);
            Notice::Failed(id, error.clone(), buffer)
        }));
        (self.socket, link)
    }
}
