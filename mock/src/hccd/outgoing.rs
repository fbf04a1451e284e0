//! A rank's connection to one peer. It makes progress only within the program's calls, and never
//! blocks.

use std::{
    collections::{HashSet, VecDeque},
    io::{self, ErrorKind, Read},
    os::unix::net::UnixStream,
    ptr, slice,
};

use super::wire::{self, Frame, MessageHeader};

/// A receive whose bytes have not all come.
struct PendingRead {
    id: u64,
    address: usize,
    left: usize,
}

pub(super) struct OutgoingConnection {
    port: String,
    rank: usize,
    stream: Option<UnixStream>,
    unwritten: VecDeque<u8>,
    pending_reads: VecDeque<PendingRead>,
    /// Receives whose acknowledgements are among the unwritten bytes.
    acknowledging: Vec<u64>,
    pub(super) received: HashSet<u64>,
    pub(super) is_broken: bool,
}

impl OutgoingConnection {
    /// Connects `rank` to the rank that listens at `port`.
    pub(super) fn new(rank: usize, port: String) -> Self {
        Self {
            port,
            rank,
            stream: None,
            unwritten: VecDeque::new(),
            pending_reads: VecDeque::new(),
            acknowledging: Vec::new(),
            received: HashSet::new(),
            is_broken: false,
        }
    }

    pub(super) fn queue(&mut self, frame: Frame) {
        self.unwritten.extend(frame.encode().as_flattened());
    }

    /// # Safety
    /// `address` must be valid for writes of the message's bytes until its id is in `received`, or
    /// the connection is dropped.
    pub(super) unsafe fn read_into(
        &mut self,
        address: usize,
        MessageHeader { id, bytes, .. }: MessageHeader,
    ) {
        match bytes {
            0 => self.acknowledge(id),
            left => {
                self.queue(Frame::Read(id));
                self.pending_reads
                    .push_back(PendingRead { id, address, left });
            }
        }
    }

    fn acknowledge(&mut self, id: u64) {
        self.queue(Frame::Acknowledge(id));
        self.acknowledging.push(id);
    }

    /// `checksum` is called if this call connects.
    pub(super) fn advance(&mut self, checksum: impl FnOnce() -> u64) {
        if self.is_broken {
            return;
        }
        let Some(stream) = self.stream.take().or_else(|| self.connect(checksum)) else {
            return;
        };
        let is_fine = |moved: io::Result<()>| {
            moved
                .err()
                .is_none_or(|error| error.kind() == ErrorKind::WouldBlock)
        };
        self.is_broken = !(is_fine(self.read(&stream)) && is_fine(self.write(&stream)));
        self.stream = Some(stream).filter(|_| !self.is_broken);
    }

    fn connect(&self, checksum: impl FnOnce() -> u64) -> Option<UnixStream> {
        let stream = wire::connect(&self.port)?;
        let rank = self.rank;
        let checksum = checksum();
        // A new socket has room for one frame.
        wire::write(
            &stream,
            Frame::Hello { rank, checksum }.encode().as_flattened(),
        )
        .ok()?;
        Some(stream)
    }

    /// Reads until an error, which is `WouldBlock` if the connection is healthy.
    fn read(&mut self, mut stream: &UnixStream) -> io::Result<()> {
        while let Some(reading) = self.pending_reads.front_mut() {
            let start = ptr::with_exposed_provenance_mut(reading.address);
            // SAFETY: the caller of `read_into` vouches for the range, and this is its rest.
            let count = stream.read(unsafe { slice::from_raw_parts_mut(start, reading.left) })?;
            if count == 0 {
                break;
            }
            reading.address += count;
            reading.left -= count;
            if let Some(reading) = self.pending_reads.pop_front_if(|reading| reading.left == 0) {
                self.acknowledge(reading.id);
            }
        }
        // No data is expected, so anything that arrives ends the connection.
        stream
            .read(&mut [0])
            .and(Err(ErrorKind::UnexpectedEof.into()))
    }

    fn write(&mut self, stream: &UnixStream) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            let count = wire::write(stream, self.unwritten.as_slices().0)?;
            self.unwritten.drain(..count);
        }
        self.received.extend(self.acknowledging.drain(..));
        Ok(())
    }
}
