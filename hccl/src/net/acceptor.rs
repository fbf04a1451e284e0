//! Reading the requests of many clients at once, so that a slow one delays no other.

use std::{
    collections::VecDeque,
    io,
    net::TcpListener,
    os::{fd::OwnedFd, linux::net::SocketAddrExt, unix::net as unix},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags},
    io::Errno,
    net::SocketFlags,
};

use super::{Address, Socket, socket::poll};
use crate::{Error, ErrorKind, Result};
use acl::internal::{Deadline, prelude::*};

/// Unfinished handshakes that are kept. One more evicts the oldest, whose client tries again.
const MAX_PENDING: usize = 128;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Every rank of a large job may connect at once. The kernel lowers this to its own limit.
const BACKLOG: i32 = 4096;

/// A bound address, and the clients whose requests are incomplete. `S` is what has been read of one.
#[derive(Debug)]
pub(crate) struct Acceptor<S> {
    /// The first is bound to `address`.
    fds: Vec<OwnedFd>,
    address: Address,
    pending: VecDeque<Pending<S>>,
    last_refusal: Option<Error>,
}

#[derive(Debug)]
struct Pending<S> {
    socket: Socket,
    progress: S,
    expiry: Deadline,
}

impl<S: Default> Acceptor<S> {
    /// Binds exactly `address`. Port 0 takes a free port, which [`address`](Self::address) tells.
    pub(crate) fn bind(address: &Address) -> Result<Self> {
        let (fd, address) = bind(address).map_err(|error| {
            Error::io(format!("listening on {address}"), error).with_kind(ErrorKind::Unavailable)
        })?;
        Ok(Self {
            fds: vec![fd],
            address,
            pending: VecDeque::new(),
            last_refusal: None,
        })
    }

    /// Also accepts connections to `address`.
    pub(crate) fn also_bind(&mut self, address: &Address) -> io::Result<()> {
        self.fds.push(bind(address)?.0);
        Ok(())
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    /// What [`next_request`](Self::next_request) waits for: the pending clients, and then the
    /// listening sockets.
    pub(crate) fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let sockets = self.pending.iter().map(|client| &client.socket);
        let mut fds: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        fds.extend(self.fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
        fds
    }

    /// Why a client was last refused: often the reason why an expected peer is missing.
    pub(crate) fn last_refusal(&self) -> Option<&Error> {
        self.last_refusal.as_ref()
    }

    /// Waits for a client's whole request. `advance` reads what a client has sent, and does not
    /// block. If it fails, that client is dropped and logged.
    ///
    /// It can be called again after a timeout.
    pub(crate) fn next_request<R>(
        &mut self,
        deadline: Deadline,
        mut advance: impl FnMut(&Socket, &mut S) -> Result<Option<R>>,
    ) -> Result<(Socket, R)> {
        loop {
            let (acceptable, readable) = self.wait(deadline);
            for index in readable.into_iter().rev() {
                let client = &mut self.pending[index];
                match advance(&client.socket, &mut client.progress) {
                    Ok(None) => {}
                    Ok(Some(request)) => {
                        let client = self.pending.remove(index).expect("it was just advanced");
                        return Ok((client.socket, request));
                    }
                    Err(error) => {
                        tracing::debug!(address = %self.address, %error, "dropped a client");
                        self.pending.remove(index);
                        if error.kind() == ErrorKind::Refused {
                            self.last_refusal = Some(error);
                        }
                    }
                }
            }
            self.pending.retain(|client| !client.expiry.passed());
            for index in acceptable {
                self.accept_socket(index)?;
            }
            if deadline.passed() {
                let message = format!("nobody connected to {} in time", self.address);
                let error = Error::new(ErrorKind::Timeout, message);
                return Err(match &self.last_refusal {
                    Some(refusal) => error.with_hint(refusal),
                    None => error,
                });
            }
        }
    }

    /// Sleeps. Returns the indices of the listening sockets that have a new client, and those of
    /// the pending clients that have sent data.
    fn wait(&self, deadline: Deadline) -> (Vec<usize>, Vec<usize>) {
        let mut fds = self.poll_fds();
        let oldest = self
            .pending
            .front()
            .map_or(deadline, |client| client.expiry);
        poll(&mut fds, deadline.min(oldest).remaining());
        let ready = |fds: &[PollFd<'_>]| {
            Vec::from_iter((0..fds.len()).filter(|&index| !fds[index].revents().is_empty()))
        };
        let (pending, listening) = fds.split_at(self.pending.len());
        (ready(listening), ready(pending))
    }

    /// Accepts only one connection, so that a flood of them cannot evict a client that answers
    /// promptly.
    fn accept_socket(&mut self, index: usize) -> Result<()> {
        let accepted = rustix::net::acceptfrom_with(&self.fds[index], SocketFlags::CLOEXEC);
        let (fd, from) = match accepted {
            Ok(accepted) => accepted,
            Err(errno @ (Errno::MFILE | Errno::NFILE)) if self.pending.pop_front().is_none() => {
                let error = Error::io(format!("accepting on {}", self.address), errno.into());
                return Err(error.with_hint("raise `ulimit -n`"));
            }
            // The client has gone already, or room has just been made for it.
            Err(_) => return Ok(()),
        };
        let from = from.and_then(|from| from.try_into().ok());
        match Socket::new(fd, from.map_or_else(|| self.address.clone(), Address::Tcp)) {
            Ok(socket) => self.pending.push_back(Pending {
                socket,
                progress: S::default(),
                expiry: Deadline::after(HANDSHAKE_TIMEOUT),
            }),
            Err(error) => tracing::debug!(address = %self.address, %error, "dropped a client"),
        }
        if self.pending.len() > MAX_PENDING {
            self.pending.pop_front();
        }
        Ok(())
    }
}

fn bind(address: &Address) -> io::Result<(OwnedFd, Address)> {
    let (fd, bound): (OwnedFd, _) = match address {
        Address::Tcp(address) => {
            let listener = TcpListener::bind(address)?;
            let bound = listener.local_addr()?.into();
            (listener.into(), bound)
        }
        Address::Local(name) => {
            let name = unix::SocketAddr::from_abstract_name(name)?;
            (
                unix::UnixListener::bind_addr(&name)?.into(),
                address.clone(),
            )
        }
    };
    rustix::net::listen(&fd, BACKLOG)?;
    rustix::io::ioctl_fionbio(&fd, true)?;
    Ok((fd, bound))
}
