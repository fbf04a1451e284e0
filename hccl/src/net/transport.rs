//! How a [`Connection`](super::Connection) moves its messages, and this project's way to do so.

use std::{
    fmt,
    time::{Duration, Instant},
};

use acl::internal::{Deadline, prelude::*};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Channel, Header, Heartbeat, LastHeard, Socket,
    frame::{self, Frame, Reader},
    socket::poll,
};
use crate::{ErrorKind, Result};

/// A protocol that carries messages of type `M` over a socket, and keeps its heartbeat.
pub(crate) trait Transport<M>: fmt::Debug + Send + Sync {
    fn socket(&self) -> &Socket;

    /// When the peer was last heard, if it sends a heartbeat every [`Heartbeat::INTERVAL`].
    fn last_heard(&self) -> Option<LastHeard> {
        None
    }

    /// Fails if the protocol cannot carry `message`. The program's thread calls it.
    fn validate(&self, _message: &M) -> Result<()> {
        Ok(())
    }

    /// Sends a message, within the protocol's timeout. Any error but `InvalidInput` is final.
    fn send(&self, message: &M) -> Result<()>;

    /// Has a later [`receive`](Self::receive) send a message, in place of any that still waits.
    fn post(&self, message: &mut dyn FnMut() -> M);

    /// Tells the peer that nothing follows, so that it closes its end. It does not block.
    fn stop_sending(&self) {
        self.socket().stop_writing();
    }

    /// Waits for a message for at most half of [`Heartbeat::INTERVAL`]. Only the connection's
    /// thread calls it, and does so until it fails.
    fn receive(&self) -> Result<Option<M>>;
}

/// The frames of [`frame`], with a heartbeat both ways.
pub(crate) struct Framed<M> {
    socket: Socket,
    limit: u32,
    timeout: Duration,
    last_heard: LastHeard,
    reading: Mutex<(Reader, Heartbeat)>,
    /// Held while a frame is written.
    writing: Mutex<()>,
    posted: Mutex<Option<M>>,
}

impl<M> Framed<M> {
    /// A peer that is silent for `timeout` counts as dead.
    pub(crate) fn new(channel: Channel, timeout: Duration) -> Box<Self> {
        Box::new(Self {
            socket: channel.socket,
            limit: channel.limit,
            timeout,
            last_heard: LastHeard::now(),
            reading: Mutex::new((channel.reader, Heartbeat::new(timeout))),
            writing: Mutex::new(()),
            posted: Mutex::new(None),
        })
    }

    fn write(&self, frame: &[u8]) -> Result<()> {
        let written = self.socket.write_all(frame, Deadline::after(self.timeout));
        written.map_err(|error| error.with_kind(ErrorKind::Disconnected))
    }
}

impl<M: Serialize + DeserializeOwned + Send> Transport<M> for Framed<M> {
    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn last_heard(&self) -> Option<LastHeard> {
        Some(self.last_heard.clone())
    }

    fn send(&self, message: &M) -> Result<()> {
        let frame = frame::encode(message, self.limit)?;
        let _writing = self.writing.lock();
        self.write(&frame)
    }

    fn post(&self, message: &mut dyn FnMut() -> M) {
        let mut posted = self.posted.lock();
        *posted = Some(message());
    }

    fn receive(&self) -> Result<Option<M>> {
        let (reader, heartbeat) = &mut *self.reading.lock();
        let now = Instant::now();
        let mut fds = [PollFd::new(&self.socket, PollFlags::IN)];
        poll(&mut fds, Heartbeat::INTERVAL / 2);
        let mut received = None;
        if !fds[0].revents().is_empty() {
            let heard = Instant::now();
            heartbeat.record_activity(heard);
            self.last_heard.set(heard);
            if let Some(Frame::Message(message)) = reader.read(&self.socket, self.limit)? {
                received = Some(message);
            }
        }
        let is_due = heartbeat.is_due_on(&self.socket, now)?;
        // This thread must go on reading, so it writes only when there is room. If another thread
        // is writing, its frame serves as the heartbeat.
        if (is_due || self.posted.lock().is_some())
            && let Some(_writing) = self.writing.try_lock()
            && self.socket.has_room()
        {
            let posted = self.posted.lock().take();
            let written = match posted {
                Some(message) => self.write(&frame::encode(&message, self.limit)?),
                None => self.write(&Header::HEARTBEAT.to_bytes()),
            };
            // The message must not be lost. A later read finds that the peer has gone.
            if received.is_none() {
                written?;
            }
        }
        Ok(received)
    }
}

impl<M> fmt::Debug for Framed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Framed").field(&self.socket).finish()
    }
}
