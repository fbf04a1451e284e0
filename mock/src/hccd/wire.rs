//! What stands in for the network: Unix sockets in the abstract namespace, and their frames.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::{
    net::{self, SendFlags},
    process::geteuid,
};

const VERSION: u32 = 1;
/// How long a listener that has been shut down may keep its name.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// What a rank sends on a connection that it opened. Only `Read` gets an answer: the bytes.
#[derive(Clone, Copy)]
pub(super) enum Frame {
    Hello { rank: usize, checksum: u64 },
    MessageHeader(MessageHeader),
    Read(u64),
    Acknowledge(u64),
}

/// All that `HcclIsend` sends.
#[derive(Clone, Copy)]
pub(super) struct MessageHeader {
    pub(super) id: u64,
    pub(super) tag: i32,
    pub(super) count: i32,
    pub(super) bytes: usize,
}

pub(super) type Encoded = [[u8; 8]; 5];

impl Frame {
    pub(super) fn encode(self) -> Encoded {
        let words = match self {
            Self::Hello { rank, checksum } => [0, rank as u64, checksum, 0, 0],
            Self::MessageHeader(it) => [1, it.id, it.tag as u64, it.count as u64, it.bytes as u64],
            Self::Read(id) => [2, id, 0, 0, 0],
            Self::Acknowledge(id) => [3, id, 0, 0, 0],
        };
        words.map(u64::to_le_bytes)
    }

    pub(super) fn decode(encoded: Encoded) -> Option<Self> {
        Some(match encoded.map(u64::from_le_bytes) {
            [0, rank, checksum, ..] => Self::Hello {
                rank: rank as usize,
                checksum,
            },
            [1, id, tag, count, bytes] => Self::MessageHeader(MessageHeader {
                id,
                tag: tag as i32,
                count: count as i32,
                bytes: bytes as usize,
            }),
            [2, id, ..] => Self::Read(id),
            [3, id, ..] => Self::Acknowledge(id),
            _ => return None,
        })
    }
}

fn name(port: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!(
        "hccl-mock/hccd{VERSION}/{}/{port}",
        geteuid().as_raw()
    ))
}

/// A child that another thread is starting holds a copy of every socket until its `exec`. So the
/// name of a listener that has been shut down, and refuses connections, is waited for.
pub(super) fn listen(port: &str) -> io::Result<UnixListener> {
    let name = name(port)?;
    let start = Instant::now();
    let is_closing = |error: &io::Error| {
        error.kind() == io::ErrorKind::AddrInUse && UnixStream::connect_addr(&name).is_err()
    };
    loop {
        match UnixListener::bind_addr(&name) {
            Err(error) if start.elapsed() < RELEASE_TIMEOUT && is_closing(&error) => {
                thread::sleep(Duration::from_millis(1));
            }
            outcome => return outcome,
        }
    }
}

/// `None` while nobody listens. The stream does not block.
pub(super) fn connect(port: &str) -> Option<UnixStream> {
    let stream = UnixStream::connect_addr(&name(port).ok()?).ok()?;
    stream.set_nonblocking(true).ok()?;
    is_ours(&stream).then_some(stream)
}

pub(super) fn is_ours(stream: &UnixStream) -> bool {
    crate::os::is_same_user(stream)
}

/// Writes without `SIGPIPE`, which a C program does not ignore.
pub(super) fn write(stream: &UnixStream, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::io::retry_on_intr(|| {
        net::send(stream, bytes, SendFlags::NOSIGNAL)
    })?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_of_a_listener_that_was_shut_down_is_waited_for() {
        let port = format!("closing/{}", std::process::id());
        let first = listen(&port).unwrap();
        assert_eq!(listen(&port).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        net::shutdown(&first, net::Shutdown::Both).unwrap();
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(20));
            drop(first);
        });
        listen(&port).unwrap();
    }
}
