//! Handing a memory file to other processes of the same user, over an abstract socket.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::{
    cmsg_space,
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{self, *},
    process::geteuid,
};

use super::FORMAT;
use crate::error::{Fail, Result};

const RETRY: Duration = Duration::from_millis(1);

pub(super) fn address(name: &str) -> rustix::io::Result<SocketAddrUnix> {
    let name = format!("hccl-mock/{FORMAT}/{}/{name}", geteuid().as_raw());
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

pub(super) fn socket(kind: SocketType) -> rustix::io::Result<OwnedFd> {
    socket_with(
        AddressFamily::UNIX,
        kind,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
}

pub(crate) fn is_same_user(socket: impl AsFd) -> bool {
    peer_uid(socket.as_fd()).is_ok_and(|uid| uid == geteuid().as_raw())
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

/// Polls `socket` until `deadline`, and returns its events.
pub(super) fn wait(socket: &OwnedFd, deadline: Option<Instant>) -> PollFlags {
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        let mut watched = [PollFd::new(socket, PollFlags::IN)];
        if poll(&mut watched, left.as_ref()) != Err(Errno::INTR) {
            return watched[0].revents();
        }
    }
}

/// A thread that gives a file to whoever asks for it by name, until this is dropped.
pub(crate) struct FileServer {
    listener: Arc<OwnedFd>,
    server: Option<JoinHandle<()>>,
}

impl FileServer {
    /// `None` if the name is taken.
    pub(crate) fn new(
        name: &str,
        file: Arc<impl AsFd + Send + Sync + 'static>,
    ) -> Result<Option<Self>> {
        let listener = socket(SocketType::STREAM).and_then(|listener| {
            bind(&listener, &address(name)?)?;
            listen(&listener, 1024)?;
            Ok(Arc::new(listener))
        });
        let listener = match listener {
            Err(Errno::ADDRINUSE) => return Ok(None),
            listener => listener.map_err(|error| Fail::os("listen for other ranks", error))?,
        };
        let served = listener.clone();
        let server = thread::Builder::new().name("mock-offer".into());
        let server = server.spawn(move || serve(&served, &*file));
        let server = Some(server.map_err(|error| Fail::os("start a thread", error))?);
        Ok(Some(Self { listener, server }))
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        let _ = shutdown(&*self.listener, Shutdown::Both);
        self.server.take().map(JoinHandle::join);
    }
}

fn serve(listener: &OwnedFd, file: &impl AsFd) {
    while !wait(listener, None).contains(PollFlags::HUP) {
        match accept_with(listener, SocketFlags::CLOEXEC) {
            Ok(client) if is_same_user(&client) => {
                let files = [file.as_fd()];
                let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
                let mut control = SendAncillaryBuffer::new(&mut space);
                control.push(SendAncillaryMessage::ScmRights(&files));
                // A client that gets nothing asks again.
                let _ = sendmsg(
                    &client,
                    &[IoSlice::new(&[0])],
                    &mut control,
                    SendFlags::NOSIGNAL,
                );
            }
            Ok(_) => {}
            Err(_) => thread::sleep(RETRY),
        }
    }
}

/// The answer to [`fetch`].
pub(crate) enum Reply {
    File(OwnedFd),
    /// No server has that name.
    Absent,
    /// A server has that name, but sent no file in time.
    NoAnswer,
}

/// Asks the server called `name` for its file.
pub(crate) fn fetch(name: &str, timeout: Duration) -> Result<Reply> {
    let failed = |error| Fail::os("reach another rank", error);
    let server = socket(SocketType::STREAM).map_err(failed)?;
    match net::connect(&server, &address(name).map_err(failed)?) {
        Err(Errno::CONNREFUSED) => return Ok(Reply::Absent),
        Err(Errno::AGAIN) => return Ok(Reply::NoAnswer),
        connected => connected.map_err(failed)?,
    }
    if !is_same_user(&server) {
        return Err(Fail::os(
            "join a group that another user holds",
            Errno::ACCESS,
        ));
    }
    wait(&server, Some(Instant::now() + timeout));
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = recvmsg(
        &server,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    );
    if received.is_ok_and(|message| message.flags.contains(ReturnFlags::CTRUNC)) {
        return Err(failed(Errno::MFILE));
    }
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok(file.map_or(Reply::NoAnswer, Reply::File))
}
