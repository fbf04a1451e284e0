//! The interface between an endpoint's [state](super::state) and its transport: TCP or libhccd.

use std::{
    any::Any,
    fmt,
    time::{Duration, Instant},
};

use super::{Envelope, payload::AnyBuffer};
use crate::{Error, Result, internal::digest};

/// Identifies a request within its endpoint. A send's id also identifies its message to the peer.
pub(super) type Id = u64;

/// A user's tag, or a channel's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Tag(pub(super) u64);

impl Tag {
    const NAMED: u64 = 1 << 63;

    /// Both ends derive it, so opening a channel needs no answer from the peer.
    pub(super) fn named(name: &str) -> Self {
        Self(Self::NAMED | digest(name))
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            number @ ..Self::NAMED => write!(f, "tag {number}"),
            _ => f.write_str("a named channel"),
        }
    }
}

/// A peer and a tag. Messages keep their order within one route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Route {
    pub(super) peer: usize,
    pub(super) tag: Tag,
}

impl Route {
    pub(super) fn new(peer: usize, tag: u32) -> Self {
        let tag = Tag(tag.into());
        Self { peer, tag }
    }
}

/// Something that a transport has to report.
pub(super) enum Notice {
    /// The next message of a route can be received.
    Arrived(Route, Envelope),
    /// A request is over, and here is its buffer.
    Finished(Id, AnyBuffer),
    /// A request has failed. Its buffer is missing if something may still touch it.
    Failed(Id, Error, Option<AnyBuffer>),
    /// The peer has begun to close, and will start no more receives.
    Leaving(usize),
    /// The peer is gone. All its requests have failed before this.
    Lost(usize, Error),
}

/// Undoes a registration when it is dropped.
pub(super) type Registration = Box<dyn Any + Send + Sync>;

/// The part of closing that waits for peers. It runs with the endpoint unlocked, so that other
/// threads' calls keep their deadlines.
pub(super) type Teardown = Box<dyn FnOnce() + Send>;

/// Moves messages. No method but `close` blocks, and outcomes come back as notices.
///
/// It owns the buffer of every unfinished request. It is not called for a peer that it has reported
/// lost, nor after `close`.
#[cfg_attr(test, mockall::automock)]
pub(super) trait Transport: Send {
    /// Fails if this transport cannot move the buffer's kind of memory to or from `peer`.
    fn check_buffer(&self, peer: usize, buffer: &AnyBuffer) -> Result<()>;

    /// Starts a send, which finishes once the peer has received or discarded the message.
    fn send(&mut self, route: Route, envelope: Envelope, buffer: AnyBuffer);

    /// Asks for arrivals on a route. A transport may report them unasked.
    fn watch(&mut self, route: Route);

    /// Starts to receive a message that has arrived, into a buffer that fits it.
    fn recv(&mut self, id: Id, route: Route, envelope: Envelope, buffer: AnyBuffer);

    /// Lets the send of a message that has arrived finish, without receiving it.
    fn discard(&mut self, route: Route, envelope: Envelope);

    /// Prepares host memory that will hold many messages.
    ///
    /// # Safety
    /// The range must stay allocated until the result is dropped.
    unsafe fn register(&mut self, address: usize, size: usize) -> Result<Registration>;

    /// Sends the frames that were delayed so that they could share a packet with the next message.
    fn flush(&mut self);

    /// How soon `progress` must be called again, even if no socket becomes ready.
    fn poll_interval(&self) -> Duration;

    /// Advances all transfers without blocking. `ready` lists the peers whose sockets were ready in
    /// a poll that began at `since`.
    fn progress(&mut self, ready: &[usize], since: Instant);

    fn next_notice(&mut self) -> Option<Notice>;

    /// Tells all peers that this end has begun to close.
    fn leave(&mut self);

    /// Fails all unfinished requests with `error`, and begins to disconnect.
    fn close(&mut self, error: &Error) -> Teardown;
}
