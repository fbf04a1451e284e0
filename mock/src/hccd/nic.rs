//! A rank's network card: threads that take headers and serve reads without the program's help.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, Read},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
};

use parking_lot::{Mutex, MutexGuard};

use super::wire::{self, Encoded, Frame, MessageHeader};

/// The library's one checksum of the rank table, for the whole process.
pub(super) static CHECKSUM: AtomicU64 = AtomicU64::new(0);

/// The buffer of an unfinished send.
#[derive(Clone, Copy)]
pub(super) struct SendBuffer {
    pub(super) address: usize,
    pub(super) bytes: usize,
}

/// The state of a peer's connection to this rank.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IncomingState {
    Connected,
    Gone,
    OtherTable,
}

#[derive(Default)]
pub(super) struct Queues {
    /// By peer and tag.
    pub(super) arrived: HashMap<(usize, i32), VecDeque<MessageHeader>>,
    /// The unfinished sends. One is removed when its receiver acknowledges it.
    pub(super) send_buffers: HashMap<u64, SendBuffer>,
    pub(super) incoming: HashMap<usize, IncomingState>,
    checksums: HashMap<usize, u64>,
}

impl Queues {
    /// This rank's checksum at its first contact with `peer`, in either direction.
    ///
    /// The library compares checksums as it connects, before any message moves. Here each direction
    /// connects by itself, and a later change must not fail the second.
    pub(super) fn checksum_for(&mut self, peer: usize) -> u64 {
        let current = || CHECKSUM.load(Ordering::Relaxed);
        *self.checksums.entry(peer).or_insert_with(current)
    }
}

pub(super) struct Nic {
    queues: Arc<Mutex<Queues>>,
    listener: Arc<UnixListener>,
    thread: Option<JoinHandle<()>>,
}

fn builder() -> thread::Builder {
    thread::Builder::new().name("mock-hccd".into())
}

impl Nic {
    pub(super) fn start(port: &str) -> io::Result<Self> {
        let listener = Arc::new(wire::listen(port)?);
        let queues = Arc::<Mutex<Queues>>::default();
        let shared = (Arc::clone(&listener), Arc::clone(&queues));
        let thread = Some(builder().spawn(move || accept(&shared.0, &shared.1))?);
        Ok(Self {
            queues,
            listener,
            thread,
        })
    }

    pub(super) fn queues(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock()
    }
}

impl Drop for Nic {
    /// Once it returns, no thread reads a buffer.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&*self.listener, rustix::net::Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn accept(listener: &UnixListener, queues: &Mutex<Queues>) {
    thread::scope(|scope| {
        let mut streams = Vec::new();
        for stream in listener
            .incoming()
            .map_while(Result::ok)
            .filter(wire::is_ours)
        {
            let stream = Arc::new(stream);
            streams.push(Arc::downgrade(&stream));
            // If no thread can be started, the connection closes, and the connecting rank reports
            // that.
            let _ = builder().spawn_scoped(scope, move || serve(&stream, queues));
        }
        for stream in streams.iter().filter_map(|stream| stream.upgrade()) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    });
}

fn next(mut stream: &UnixStream) -> Option<Frame> {
    let mut encoded = Encoded::default();
    stream.read_exact(encoded.as_flattened_mut()).ok()?;
    Frame::decode(encoded)
}

fn serve(stream: &UnixStream, queues: &Mutex<Queues>) {
    let Some(Frame::Hello { rank, checksum }) = next(stream) else {
        return;
    };
    if checksum != queues.lock().checksum_for(rank) {
        queues
            .lock()
            .incoming
            .insert(rank, IncomingState::OtherTable);
        // Keep the connection open, so that the connecting rank reports this cause and not a
        // disconnect.
        while next(stream).is_some() {}
        return;
    }
    queues
        .lock()
        .incoming
        .insert(rank, IncomingState::Connected);
    while next(stream)
        .and_then(|frame| handle(frame, rank, stream, queues))
        .is_some()
    {}
    queues.lock().incoming.insert(rank, IncomingState::Gone);
}

fn handle(frame: Frame, peer: usize, stream: &UnixStream, queues: &Mutex<Queues>) -> Option<()> {
    match frame {
        Frame::Hello { .. } => return None,
        Frame::MessageHeader(header) => {
            let arrived = &mut queues.lock().arrived;
            arrived
                .entry((peer, header.tag))
                .or_default()
                .push_back(header);
        }
        Frame::Acknowledge(id) => drop(queues.lock().send_buffers.remove(&id)?),
        Frame::Read(id) => {
            let SendBuffer { address, bytes } = *queues.lock().send_buffers.get(&id)?;
            // SAFETY: a send's buffer is the library's until this thread has seen it acknowledged,
            // or until `HcclFinalizeComm`, which joins this thread. Empty ones are never read.
            let mut rest =
                unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), bytes) };
            while !rest.is_empty() {
                rest = &rest[wire::write(stream, rest).ok()?..];
            }
        }
    }
    Some(())
}
