//! A connected, non-blocking stream socket: TCP, or Unix within one host.

use std::{
    fmt,
    io::{self, IoSlice},
    net::{SocketAddr, TcpStream},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::RwLock;
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
    net::{
        self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketAddrUnix,
        SocketFlags, SocketType, sockopt,
    },
};

use crate::{Error, ErrorKind, Result, internal::random};
use acl::internal::{CANCEL_POLL_INTERVAL, CancelToken, Deadline, prelude::*};

/// Where a listener is.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    /// A name in Linux's abstract namespace. It leaves no file, and admits only the same user.
    Local(String),
}

impl Address {
    pub(crate) fn as_tcp(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(address) => Some(*address),
            Self::Local(_) => None,
        }
    }

    /// The same host with another port, unless the address is local.
    pub(crate) fn with_port(&self, port: u16) -> Option<Self> {
        let mut address = self.as_tcp()?;
        address.set_port(port);
        Some(address.into())
    }

    /// A local address that nobody else uses.
    pub(crate) fn unique_local() -> Result<Self> {
        Ok(Self::Local(format!("hccl-rs/{:016x}", random::u64()?)))
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Tcp(address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Local(name) => write!(f, "@{name}"),
        }
    }
}

/// A connected socket that never blocks and never raises `SIGPIPE`.
#[derive(Debug)]
pub(crate) struct Socket {
    fd: OwnedFd,
    peer: Address,
    /// Whether our own kernel has given the connection up. It tells only one call so, and each call
    /// therefore shares the lock until it has noted that.
    is_cut_off: Arc<RwLock<AtomicBool>>,
}

fn note_errno(is_cut_off: &AtomicBool, errno: Errno) {
    if !matches!(errno, Errno::CONNRESET | Errno::PIPE) {
        is_cut_off.store(true, Relaxed);
    }
}

impl Socket {
    pub(super) fn dial(address: &Address, deadline: Deadline) -> io::Result<Self> {
        match address {
            Address::Tcp(peer) => {
                let timeout = deadline.remaining().max(Duration::from_millis(1));
                let stream = TcpStream::connect_timeout(peer, timeout)?;
                // Dialling a free local port often enough ends with the kernel choosing that same
                // port as the source, which connects the socket to itself.
                if stream.local_addr()? == *peer {
                    return Err(io::ErrorKind::ConnectionRefused.into());
                }
                Self::new(stream.into(), address.clone())
            }
            Address::Local(name) => {
                // A blocking connect would wait for ever on a frozen listener with a full backlog.
                let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
                let fd = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
                net::connect(&fd, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
                Self::new(fd, address.clone())
            }
        }
    }

    pub(super) fn new(fd: OwnedFd, peer: Address) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        match peer {
            Address::Tcp(_) => sockopt::set_tcp_nodelay(&fd, true)?,
            Address::Local(_) => {
                if peer_uid(fd.as_fd())? != rustix::process::geteuid().as_raw() {
                    return Err(io::Error::other("the other end belongs to another user"));
                }
            }
        }
        Ok(Self {
            fd,
            peer,
            is_cut_off: Arc::default(),
        })
    }

    /// A second handle to the same connection, which stays open until both are dropped.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        let fd = self.fd.try_clone();
        Ok(Self {
            fd: fd.map_err(|error| Error::io("duplicating a socket", error))?,
            peer: self.peer.clone(),
            is_cut_off: self.is_cut_off.clone(),
        })
    }

    pub(crate) fn peer(&self) -> &Address {
        &self.peer
    }

    /// This end's TCP address: the one of the host's addresses by which the peer reaches it.
    pub(crate) fn local_addr(&self) -> Option<SocketAddr> {
        net::getsockname(&self.fd).ok()?.try_into().ok()
    }

    /// Reads what has arrived into a buffer that is not empty. Returns 0 if nothing has.
    pub(crate) fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        let is_cut_off = self.is_cut_off.read();
        match net::recv(&self.fd, buffer, RecvFlags::empty()) {
            Ok((0, _)) => Err(self.lost("it closed the connection")),
            Ok((count, _)) => Ok(count),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(errno) => {
                note_errno(&is_cut_off, errno);
                Err(self.lost(errno))
            }
        }
    }

    /// Writes as much as fits, which may be nothing.
    pub(crate) fn write(&self, parts: &[IoSlice<'_>]) -> Result<usize> {
        let mut no_control = SendAncillaryBuffer::default();
        let is_cut_off = self.is_cut_off.read();
        match net::sendmsg(&self.fd, parts, &mut no_control, SendFlags::NOSIGNAL) {
            Ok(count) => Ok(count),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(errno) => {
                note_errno(&is_cut_off, errno);
                Err(self.lost(errno))
            }
        }
    }

    pub(crate) fn write_all(&self, mut bytes: &[u8], deadline: Deadline) -> Result<()> {
        loop {
            bytes = &bytes[self.write(&[IoSlice::new(bytes)])?..];
            if bytes.is_empty() {
                return Ok(());
            }
            self.wait(PollFlags::OUT, deadline)?;
        }
    }

    /// Reads what has arrived until `buffer` holds `len` bytes, and says whether it does.
    ///
    /// The buffer grows with what arrives, not with what a peer announces.
    pub(crate) fn fill(&self, buffer: &mut Vec<u8>, len: usize) -> Result<bool> {
        let mut chunk = [0; 16 << 10];
        while buffer.len() < len {
            let wanted = chunk.len().min(len - buffer.len());
            match self.read(&mut chunk[..wanted])? {
                0 => return Ok(false),
                count => buffer.extend_from_slice(&chunk[..count]),
            }
        }
        Ok(true)
    }

    /// Sleeps until the socket may be ready. Fails only once the deadline has passed, or the
    /// thread's token is cancelled.
    pub(crate) fn wait(&self, events: PollFlags, deadline: Deadline) -> Result<()> {
        if deadline.passed() {
            let message = format!("{} did not answer in time", self.peer);
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        CancelToken::check_current()?;
        let longest = CancelToken::current().map_or(Duration::MAX, |_| CANCEL_POLL_INTERVAL);
        poll(
            &mut [PollFd::new(self, events)],
            longest.min(deadline.remaining()),
        );
        Ok(())
    }

    /// Whether a good part of the buffer for writing is free.
    pub(crate) fn has_room(&self) -> bool {
        let mut fds = [PollFd::new(self, PollFlags::OUT)];
        poll(&mut fds, Duration::ZERO);
        !fds[0].revents().is_empty()
    }

    /// Whether the peer has closed its end, or died. One that our kernel has given up on, as after
    /// unacknowledged writes, may still run.
    pub(crate) fn is_closed_by_peer(&self) -> bool {
        let is_cut_off = self.is_cut_off.write();
        if !self.is_closed() {
            return false;
        }
        if let Ok(Err(errno)) = sockopt::socket_error(&self.fd) {
            note_errno(&is_cut_off, errno);
        }
        !is_cut_off.load(Relaxed)
    }

    /// Whether the connection has ended, for any reason.
    pub(crate) fn is_closed(&self) -> bool {
        let mut fds = [PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut fds, Duration::ZERO);
        !fds[0].revents().is_empty()
    }

    /// Tells the peer that nothing follows what has been written.
    pub(crate) fn stop_writing(&self) {
        // It fails only if the connection has ended already.
        let _ = net::shutdown(&self.fd, Shutdown::Write);
    }

    /// Discards what arrives until the peer closes its end, or the deadline passes.
    pub(crate) fn skip_to_end(&self, deadline: Deadline) {
        let mut unwanted = [0; 16 << 10];
        while self.read(&mut unwanted).is_ok() && self.wait(PollFlags::IN, deadline).is_ok() {}
    }

    /// Ends the connection, which also wakes every thread that waits on it.
    pub(crate) fn shut_down(&self) {
        // It fails only if the connection has ended already.
        let _ = net::shutdown(&self.fd, Shutdown::Both);
    }

    pub(crate) fn lost(&self, why: impl fmt::Display) -> Error {
        let message = format!("lost the peer at {}: {why}", self.peer);
        Error::new(ErrorKind::Disconnected, message)
    }

    pub(crate) fn refuse(&self, why: impl fmt::Display) -> Error {
        Error::new(
            ErrorKind::Refused,
            format!("the peer at {} {why}", self.peer),
        )
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The user of the process at the other end of a Unix socket.
///
/// rustix's form of this call cannot be used: the pid of a peer in another PID namespace is 0,
/// which its `Pid` cannot hold.
fn peer_uid(socket: BorrowedFd<'_>) -> io::Result<libc::uid_t> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: `peer` is valid for a write of `len` bytes, and any bytes are a valid `ucred`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    match status {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Sleeps until one of `fds` is ready, the time is up, or a signal arrives.
pub(crate) fn poll(fds: &mut [PollFd<'_>], timeout: Duration) {
    // Every caller checks its condition again in a loop with a deadline, so an error only makes
    // this return early.
    let _ = rustix::event::poll(fds, Timespec::try_from(timeout).ok().as_ref());
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    fn pair() -> (Socket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        sockopt::set_socket_recv_buffer_size(&listener, 4096).unwrap();
        let address = listener.local_addr().unwrap().into();
        let socket = Socket::dial(&address, Deadline::after(Duration::from_secs(60))).unwrap();
        (socket, listener.accept().unwrap().0)
    }

    fn wait_until_closed(socket: &Socket) {
        let deadline = Deadline::after(Duration::from_secs(20));
        while !socket.is_closed() {
            assert!(deadline.pause(Duration::from_millis(5)));
        }
    }

    #[test]
    fn a_connection_that_our_kernel_gives_up_was_not_closed_by_the_peer() {
        let first_calls: [fn(&Socket); 3] = [
            |_| {},
            |socket| drop(socket.read(&mut [0])),
            |socket| drop(socket.write(&[IoSlice::new(&[0])])),
        ];
        let pairs = first_calls.map(|first_call| {
            let (socket, peer) = pair();
            sockopt::set_tcp_user_timeout(&socket, 100).unwrap();
            // The peer reads nothing, so the end of this is never acknowledged.
            while socket
                .write(&[IoSlice::new(&[0; 1 << 16])])
                .is_ok_and(|len| len > 0)
            {}
            (socket, peer, first_call)
        });
        for (socket, _peer, first_call) in pairs {
            wait_until_closed(&socket);
            first_call(&socket);
            assert!(!socket.is_closed_by_peer() && !socket.is_closed_by_peer());
        }
    }

    #[test]
    fn an_end_and_a_reset_are_the_peers() {
        for unread in [&[][..], &[0]] {
            let (socket, peer) = pair();
            socket.write(&[IoSlice::new(unread)]).unwrap();
            assert!(!socket.is_closed_by_peer());
            drop(peer);
            wait_until_closed(&socket);
            assert!(socket.read(&mut [0]).is_err() && socket.is_closed_by_peer());
        }
    }
}
