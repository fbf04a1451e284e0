//! One communicator of libhccd: its connections, regions, probed messages and requests.

use std::collections::HashMap;

use cann_sys::HcclResult;

use super::{
    nic::{IncomingState, Nic, SendBuffer},
    outgoing::OutgoingConnection,
    refuse,
    wire::{Frame, MessageHeader},
};
use crate::error::Result;

/// A message that has been probed, or a request.
#[derive(Clone, Copy)]
pub(super) struct TaggedMessage {
    pub(super) peer: usize,
    pub(super) header: MessageHeader,
    pub(super) is_send: bool,
}

pub(super) enum Progress {
    Running,
    Finished,
    Failed,
}

pub(super) struct HccdComm {
    pub(super) rank: usize,
    nic: Nic,
    /// By rank.
    connections: Vec<OutgoingConnection>,
    /// Unfinished sends by peer and tag, and how many one such link holds.
    sends: HashMap<(usize, i32), usize>,
    depth: usize,
    /// How often each start address is registered.
    pub(super) regions: HashMap<usize, usize>,
}

impl HccdComm {
    pub(super) fn new(rank: usize, ports: Vec<String>, depth: usize) -> Result<Self> {
        let Some(port) = ports.get(rank) else {
            let why = format!("there is no rank {rank} in a table of {}", ports.len());
            return refuse(HcclResult::HCCL_E_PARA, why);
        };
        let nic = Nic::start(port).or_else(|error| {
            let why = format!("cannot listen at the address, card and port {port}: {error}");
            refuse(HcclResult::HCCL_E_UNAVAIL, why)
        })?;
        Ok(Self {
            rank,
            nic,
            connections: ports
                .into_iter()
                .map(|port| OutgoingConnection::new(rank, port))
                .collect(),
            sends: HashMap::new(),
            depth,
            regions: HashMap::new(),
        })
    }

    pub(super) fn peer(&self, rank: i32) -> Result<usize> {
        let size = self.connections.len();
        match usize::try_from(rank) {
            Ok(peer) if peer < size => Ok(peer),
            _ => {
                let why = format!("there is no rank {rank} among {size}, and no wildcard");
                refuse(HcclResult::HCCL_E_PARA, why)
            }
        }
    }

    fn advance_outgoing(&mut self, peer: usize) {
        self.connections[peer].advance(|| self.nic.queues().checksum_for(peer));
    }

    pub(super) fn advance(&mut self, peer: usize) -> Result {
        self.advance_outgoing(peer);
        if self.nic.queues().incoming.get(&peer) == Some(&IncomingState::OtherTable) {
            let why = format!(
                "rank {peer} has another checksum of the rank table. Give all ranks the same text; \
                 a process holds one checksum, which any HcclInitComm or HcclFinalizeComm changes"
            );
            return refuse(HcclResult::HCCL_E_INTERNAL, why);
        }
        Ok(())
    }

    /// # Safety
    /// `address` must be valid for reads of the header's bytes until the send has finished, or the
    /// communicator is dropped.
    pub(super) unsafe fn send(
        &mut self,
        peer: usize,
        header: MessageHeader,
        address: usize,
    ) -> Result<TaggedMessage> {
        let MessageHeader { id, tag, bytes, .. } = header;
        let sends = self.sends.entry((peer, tag)).or_default();
        if *sends >= self.depth {
            let why = format!("{sends} sends to rank {peer} on tag {tag} are unfinished");
            return refuse(HcclResult::HCCL_E_AGAIN, why);
        }
        *sends += 1;
        self.nic
            .queues()
            .send_buffers
            .insert(id, SendBuffer { address, bytes });
        self.connections[peer].queue(Frame::MessageHeader(header));
        self.advance_outgoing(peer);
        Ok(TaggedMessage {
            peer,
            header,
            is_send: true,
        })
    }

    pub(super) fn probe(&mut self, peer: usize, tag: i32) -> Result<Option<TaggedMessage>> {
        self.advance(peer)?;
        let mut queues = self.nic.queues();
        let oldest = queues
            .arrived
            .get_mut(&(peer, tag))
            .and_then(|queue| queue.pop_front());
        Ok(oldest.map(|header| TaggedMessage {
            peer,
            header,
            is_send: false,
        }))
    }

    /// # Safety
    /// As for [`send`](Self::send), for writes.
    pub(super) unsafe fn receive(&mut self, message: TaggedMessage, address: usize) {
        let connection = &mut self.connections[message.peer];
        // SAFETY: the caller vouches for the range, and the connection is dropped with the
        // communicator.
        unsafe { connection.read_into(address, message.header) };
        self.advance_outgoing(message.peer);
    }

    /// It returns `Finished` only once for a request.
    pub(super) fn test(
        &mut self,
        TaggedMessage {
            peer,
            header,
            is_send,
        }: TaggedMessage,
    ) -> Progress {
        let connection = &mut self.connections[peer];
        let queues = self.nic.queues();
        if is_send && !queues.send_buffers.contains_key(&header.id) {
            self.sends
                .entry((peer, header.tag))
                .and_modify(|sends| *sends -= 1);
            return Progress::Finished;
        }
        if !is_send && connection.received.remove(&header.id) {
            return Progress::Finished;
        }
        match queues.incoming.get(&peer) {
            Some(IncomingState::Gone) => Progress::Failed,
            // The peer's last acknowledgements may be unread.
            Some(IncomingState::Connected) if is_send => Progress::Running,
            _ if connection.is_broken => Progress::Failed,
            _ => Progress::Running,
        }
    }
}
