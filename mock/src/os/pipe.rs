//! A byte stream between two ranks that know the same name. It closes when either drops it or dies.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{SocketFlags, SocketType, accept_with, bind, connect, listen},
};

use super::file_server::{address, is_same_user, socket, wait};

const RETRY: Duration = Duration::from_millis(2);

pub(crate) struct Pipe(UnixStream);

impl Pipe {
    /// One of the two ends `listens`. `None` at the deadline.
    pub(crate) fn connect(
        name: &str,
        listens: bool,
        deadline: Instant,
    ) -> io::Result<Option<Self>> {
        let address = address(name)?;
        let attempt = || -> rustix::io::Result<OwnedFd> {
            let own = socket(SocketType::STREAM)?;
            if !listens {
                return connect(&own, &address).map(|()| own);
            }
            bind(&own, &address).and_then(|()| listen(&own, 1))?;
            wait(&own, Some(deadline));
            accept_with(&own, SocketFlags::CLOEXEC)
        };
        loop {
            match attempt() {
                Ok(other) if is_same_user(&other) => {
                    let stream = UnixStream::from(other);
                    return stream.set_nonblocking(false).map(|()| Some(Self(stream)));
                }
                Ok(_) | Err(Errno::ADDRINUSE | Errno::CONNREFUSED | Errno::AGAIN) => {}
                Err(errno) => return Err(errno.into()),
            }
            if Instant::now() >= deadline {
                return Ok(None);
            }
            thread::sleep(RETRY);
        }
    }

    /// Exchanges messages with the other end. Exactly one of the two must go `first`.
    pub(crate) fn exchange(
        &self,
        ours: &[u8],
        first: bool,
        deadline: Instant,
    ) -> io::Result<Vec<u8>> {
        let mut stream = &self.0;
        let left = deadline.saturating_duration_since(Instant::now());
        stream.set_read_timeout(Some(left.max(RETRY)))?;
        stream.set_write_timeout(Some(left.max(RETRY)))?;
        let send = move || { stream }.write_all(&[&ours.len().to_ne_bytes(), ours].concat());
        if first {
            send()?;
        }
        let mut len = [0; size_of::<usize>()];
        stream.read_exact(&mut len)?;
        let mut theirs = vec![0; usize::from_ne_bytes(len)];
        stream.read_exact(&mut theirs)?;
        if !first {
            send()?;
        }
        Ok(theirs)
    }

    pub(crate) fn is_open(&self) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())) != Ok(1)
    }

    pub(crate) fn close(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
