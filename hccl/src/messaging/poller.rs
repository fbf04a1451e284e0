//! Waits until a socket is ready or another thread sends a notification: epoll and an eventfd.
//!
//! The `polling` crate does the same, but makes four more system calls in each wait, to set its
//! timer and to clear and rearm its notifier. That lengthens a small message's round trip in
//! `benches/messaging.rs` by about a fifth.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use rustix::event::{
    EventfdFlags, PollFd, PollFlags, Timespec,
    epoll::{self, CreateFlags, EventData, EventFlags},
};
use smallvec::SmallVec;

use crate::{Error, Result, net};
use acl::internal::prelude::*;

const NOTIFICATION: u64 = u64::MAX;
const BATCH: usize = 32;

pub(super) struct Poller {
    epoll: OwnedFd,
    eventfd: OwnedFd,
}

fn failed(errno: rustix::io::Errno) -> Error {
    Error::io("watching an endpoint's sockets", errno.into())
}

impl Poller {
    pub(super) fn new() -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(failed)?;
        let eventfd = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(failed)?;
        epoll::add(
            &epoll,
            &eventfd,
            EventData::new_u64(NOTIFICATION),
            EventFlags::IN,
        )
        .map_err(failed)?;
        Ok(Self { epoll, eventfd })
    }

    pub(super) fn add(&self, socket: impl AsFd, peer: usize) -> Result<()> {
        let data = EventData::new_u64(peer as u64);
        epoll::add(&self.epoll, socket, data, EventFlags::IN).map_err(failed)
    }

    /// Whether room to write also makes the socket ready.
    pub(super) fn set_write_interest(
        &self,
        socket: impl AsFd,
        peer: usize,
        wanted: bool,
    ) -> Result<()> {
        let mut flags = EventFlags::IN;
        flags.set(EventFlags::OUT, wanted);
        epoll::modify(&self.epoll, socket, EventData::new_u64(peer as u64), flags).map_err(failed)
    }

    pub(super) fn remove(&self, socket: impl AsFd) {
        // It fails only for a socket that was never added.
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Ends the current or the next `wait`.
    pub(super) fn notify(&self) {
        // It fails only if the counter is full, and then a notification is already pending.
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }

    /// Returns the peers whose sockets are ready. It may return early, with none.
    pub(super) fn wait(&self, mut timeout: Duration) -> SmallVec<[usize; BATCH]> {
        // epoll rounds up to milliseconds, so a shorter wait uses `ppoll` on its descriptor.
        if !timeout.is_zero() && timeout < Duration::from_millis(1) {
            net::poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], timeout);
            timeout = Duration::ZERO;
        }
        let mut events = [MaybeUninit::uninit(); BATCH];
        let timeout = Timespec::try_from(timeout).ok();
        let mut ready = SmallVec::new();
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            for event in events {
                match { event.data }.u64() {
                    NOTIFICATION => drop(rustix::io::read(&self.eventfd, &mut [0; 8])),
                    peer => ready.push(peer as usize),
                }
            }
        }
        ready
    }
}
