//! Sending notifications, within the room that the peer has for them.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use acl::internal::{
    prelude::*,
    trace_hooks::{internal, signal},
};

use super::{Link, control::Message, delegation::Delegation, queue::Queue, trace::MessageId};
use crate::{Error, ErrorKind, Result, net::Connection};

/// How much of one end's notifications the other may leave unread.
const MAX_UNREAD: u64 = 32 << 20;
/// What a notification counts for, beside its bytes.
const NOTIFICATION_OVERHEAD: u64 = 64;

/// Running totals of the sizes of notifications, which keep the unread ones below `MAX_UNREAD`.
#[derive(Default)]
pub(super) struct FlowControl {
    sent: AtomicU64,
    read_by_peer: AtomicU64,
    arrived: AtomicU64,
    read: AtomicU64,
}

pub(super) fn size_of_notification(bytes: &[u8]) -> Result<u64> {
    match bytes.len() {
        len @ ..=Link::MAX_NOTIFICATION => Ok(len as u64 + NOTIFICATION_OVERHEAD),
        len => Err(Error::invalid(format!(
            "a notification of {len} bytes is above the limit of {}; put large data in a region",
            Link::MAX_NOTIFICATION
        ))),
    }
}

impl FlowControl {
    /// Counts a notification that is about to be sent, if the peer has room for it.
    fn reserve(&self, size: u64) -> Result<()> {
        let limit = self.read_by_peer.load(SeqCst).saturating_add(MAX_UNREAD);
        let add = |sent| Some(sent + size).filter(|&sent| sent <= limit);
        self.sent
            .fetch_update(SeqCst, SeqCst, add)
            .map(drop)
            .map_err(|_| {
                let message = format!(
                    "the peer has yet to read {} MiB of notifications; call again once it has \
                     read some",
                    MAX_UNREAD >> 20
                );
                Error::new(ErrorKind::NotReady, message)
            })
    }

    /// Counts a notification that has arrived.
    pub(super) fn admit(&self, bytes: &[u8]) -> Result<()> {
        let size = size_of_notification(bytes)?;
        let arrived = self.arrived.fetch_add(size, SeqCst) + size;
        if arrived > self.read.load(SeqCst) + MAX_UNREAD {
            return Err(Error::invalid(
                "it sent more notifications than there is room for",
            ));
        }
        Ok(())
    }

    /// Counts a notification that the program has read.
    pub(super) fn count_read(&self, bytes: &[u8]) {
        let size = bytes.len() as u64 + NOTIFICATION_OVERHEAD;
        self.read.fetch_add(size, SeqCst);
    }

    pub(super) fn total_read(&self) -> u64 {
        self.read.load(SeqCst)
    }

    pub(super) fn set_read_by_peer(&self, total: u64) {
        self.read_by_peer.fetch_max(total, SeqCst);
    }
}

/// One that the link's protocol can carry.
pub(super) struct Notification {
    message: Message,
    pub(super) token: MessageId,
    size: u64,
}

/// The sending side of a link's control channel, for any thread.
#[derive(Clone)]
pub(super) struct Outbox {
    pub(super) connection: Arc<Connection<Message>>,
    pub(super) flow: Arc<FlowControl>,
}

impl Outbox {
    /// Call it on the program's thread, all of whose earlier waits then precede the receipt.
    pub(super) fn prepare(&self, bytes: &[u8]) -> Result<Notification> {
        let size = size_of_notification(bytes)?;
        let token = MessageId::new()?;
        let bytes = bytes.to_vec();
        let message = Message::Notification { token, bytes };
        self.connection.validate(&message)?;
        signal(token);
        Ok(Notification {
            message,
            token,
            size,
        })
    }

    /// Fails with `NotReady` if the peer has no room for it.
    pub(super) fn reserve(&self, notification: &Notification) -> Result<()> {
        self.flow.reserve(notification.size)
    }

    pub(super) fn send_reserved(&self, notification: &Notification) -> Result<()> {
        internal(|| signal(notification.token));
        self.connection.send(&notification.message)
    }

    /// Sends it now, unless the link has ended.
    pub(super) fn send(&self, queue: &Queue, notification: &Notification) -> Result<()> {
        queue.check()?;
        self.reserve(notification)?;
        self.send_reserved(notification)
    }

    /// Fails with `InvalidInput` if the protocol cannot carry it.
    pub(super) fn delegate(&self, delegation: Delegation) -> Result<()> {
        let message = Message::Delegation(delegation);
        self.connection.validate(&message)?;
        self.connection.send(&message)
    }
}
