//! The transport over `libhccd.so`.
//!
//! The library has no element types, deadlines, heartbeats or wake-ups. So an envelope precedes
//! each message, heartbeats travel on a tag of their own, and everything is polled.

mod comm;
mod queues;
mod table;
mod transport;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ffi::c_int,
    sync::Arc,
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use comm::{Comm, Probed, Transfer};
use queues::{HEARTBEAT, TagQueues};

use super::{
    Config, Endpoint, Envelope,
    payload::{AnyBuffer, WireEnvelope},
    poller::Poller,
    transport::{Id, Notice, Route, Transport as _},
};
use crate::{Error, ErrorKind, Result, net::Heartbeat, ranktable::RankTable};
use acl::internal::{Deadline, prelude::*};

/// The version of the format of envelopes and heartbeats.
const VERSION: u32 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct HeartbeatMessage {
    version: u32,
    max_message: u32,
    stage: u32,
}

/// The stages of a heartbeat's sender.
const OPEN: u32 = 0;
const LEAVING: u32 = 1;
const CLOSED: u32 = 2;

/// What a transfer of the library carries.
enum Purpose {
    Request(Id),
    EnvelopeOut,
    /// The envelope of a message, by its C tag and its number there.
    EnvelopeIn(c_int, usize),
    HeartbeatOut,
    HeartbeatIn,
    Discard,
}

struct Peer {
    heartbeat: Heartbeat,
    /// Known from its first heartbeat.
    max_message: Option<usize>,
    heartbeats_sent: u64,
    heartbeats_delivered: u64,
    leaving_heartbeats: u64,
    by_tag: BTreeMap<c_int, TagQueues>,
    arrived: HashMap<Id, Probed>,
}

struct Hccd {
    /// `None` once it is closed.
    comm: Option<Comm<Purpose>>,
    /// This rank and lost ones are not here.
    peers: BTreeMap<usize, Peer>,
    beat: HeartbeatMessage,
    notices: VecDeque<Notice>,
    /// Peers that have failed. They are reported once their finished transfers have been.
    failed: BTreeMap<usize, Error>,
    last_activity: Instant,
}

impl Endpoint {
    /// Connects the ranks of `table` through `libhccd.so`, and blocks until all have come.
    ///
    /// Each listens on its `device_ip` and `device_port`, with no secret. It carries host memory
    /// only. CANN 8.5 and later lack the library on the host: that is [`ErrorKind::Unsupported`].
    /// The library holds one table per process, so endpoints that live together must share theirs.
    ///
    /// # Errors
    /// - `Unsupported` if this CANN has no libhccd.
    /// - `InvalidInput` if the table lacks `rank`, or an address for a server.
    /// - `Unavailable` while an endpoint of another table lives in this process.
    /// - `Timeout` if a rank does not come.
    #[doc(alias = "HcclInitComm")]
    pub fn over_hccd(table: &RankTable, rank: usize, config: &Config) -> Result<Self> {
        let _span = tracing::info_span!("messaging", rank, size = table.len()).entered();
        let start = || {
            let mut transport = Hccd::new(table, rank, config)?;
            transport.connect(config.timeout()?)?;
            let limit = |peer| transport.peers.get(&peer).and_then(|peer| peer.max_message);
            let limits = Vec::from_iter((0..table.len()).map(|peer| limit(peer).unwrap_or(0)));
            Self::start(transport, Arc::new(Poller::new()?), rank, &limits, config)
        };
        start().map_err(|error| config.name_timeout(error).on_rank(rank))
    }
}

impl Hccd {
    fn new(table: &RankTable, rank: usize, config: &Config) -> Result<Self> {
        config.check()?;
        let size = table.len();
        let no_rank = || Error::invalid(format!("there is no rank {rank} among {size} ranks"));
        let device = table.rank(rank).ok_or_else(no_rank)?.physical_id();
        let peer = || Peer {
            heartbeat: Heartbeat::new(config.peer_timeout),
            max_message: None,
            heartbeats_sent: 0,
            heartbeats_delivered: 0,
            leaving_heartbeats: 0,
            by_tag: BTreeMap::from([(HEARTBEAT, TagQueues::default())]),
            arrived: HashMap::new(),
        };
        let others = (0..size).filter(|&other| other != rank);
        Ok(Self {
            comm: Some(Comm::new(table::text(table)?, rank, device)?),
            peers: others.map(|other| (other, peer())).collect(),
            beat: HeartbeatMessage {
                version: VERSION,
                max_message: config.max_message as u32,
                stage: OPEN,
            },
            notices: VecDeque::new(),
            failed: BTreeMap::new(),
            last_activity: Instant::now(),
        })
    }

    /// Waits until a heartbeat has gone each way with every peer.
    fn connect(&mut self, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        let mut missing = Vec::from_iter(self.peers.keys().copied());
        missing.iter().for_each(|&peer| self.send_heartbeat(peer));
        loop {
            self.poll(Instant::now());
            let is_connected =
                |peer: &Peer| peer.max_message.is_some() && peer.heartbeats_delivered > 0;
            missing.retain(|peer| !self.peers.get(peer).is_some_and(is_connected));
            if let Some((_, error)) = self.failed.iter().find(|(peer, _)| missing.contains(peer)) {
                return Err(error.clone());
            }
            if missing.is_empty() {
                return Ok(());
            }
            if !deadline.pause(self.poll_interval()) {
                let message = format!(
                    "after {timeout:.1?}, the ranks {missing:?} have not answered; see whether \
                     they started, with the same rank table"
                );
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
    }

    fn mark_failed(&mut self, peer: usize, error: Error) {
        let error = || error.with_hint(format!("that is rank {peer}"));
        self.failed.entry(peer).or_insert_with(error);
    }

    fn post(&mut self, peer: usize, tag: c_int, buffer: AnyBuffer, purpose: Purpose) {
        self.last_activity = Instant::now();
        let Some((comm, state)) = self.comm.as_mut().zip(self.peers.get_mut(&peer)) else {
            return;
        };
        let queues = state.by_tag.entry(tag).or_default();
        queues.backlog.push_back(Transfer {
            peer,
            buffer,
            purpose,
        });
        // After a failure, the peer would take the next transfer for the one that is missing.
        if queues.backlog.len() == 1
            && !self.failed.contains_key(&peer)
            && let Err(error) = send_backlog(comm, queues, tag)
        {
            self.mark_failed(peer, error);
        }
    }

    /// At most one heartbeat is in flight, so that they do not pile up for a frozen peer. The final
    /// one is always sent.
    fn send_heartbeat(&mut self, rank: usize) {
        let is_due = |peer: &&mut Peer| {
            peer.heartbeats_sent == peer.heartbeats_delivered || self.beat.stage == CLOSED
        };
        if let Some(peer) = self.peers.get_mut(&rank).filter(is_due) {
            peer.heartbeats_sent += 1;
            self.post(
                rank,
                HEARTBEAT,
                Box::new(bytes_of(&self.beat).to_vec()),
                Purpose::HeartbeatOut,
            );
        }
    }

    /// Whether a live peer has yet to take a heartbeat.
    fn has_undelivered_heartbeat(&self) -> bool {
        self.peers.iter().any(|(rank, peer)| {
            peer.heartbeats_delivered < peer.heartbeats_sent && !self.failed.contains_key(rank)
        })
    }

    fn fetch(&mut self, probed: Probed, buffer: AnyBuffer, purpose: Purpose) {
        self.last_activity = Instant::now();
        let peer = probed.peer;
        if let Some(comm) = &mut self.comm
            && let Err(error) = comm.recv(probed, buffer, purpose)
        {
            self.mark_failed(peer, error);
        }
    }

    fn poll(&mut self, since: Instant) {
        self.collect_finished();
        for rank in Vec::from_iter(self.peers.keys().copied()) {
            if !self.failed.contains_key(&rank)
                && let Err(error) = self.poll_peer(rank, since)
            {
                self.mark_failed(rank, error);
            }
        }
    }

    fn collect_finished(&mut self) {
        for ended in self.comm.as_mut().map(Comm::test).unwrap_or_default() {
            match ended {
                Ok(transfer) => self.finish(transfer),
                Err((peer, error)) => self.mark_failed(peer, error),
            }
        }
    }

    fn finish(&mut self, transfer: Transfer<Purpose>) {
        let Transfer {
            peer: rank,
            buffer,
            purpose,
        } = transfer;
        let Some(peer) = self.peers.get_mut(&rank) else {
            return;
        };
        self.last_activity = Instant::now();
        peer.heartbeat.record_activity(self.last_activity);
        match purpose {
            Purpose::Request(id) => self.notices.push_back(Notice::Finished(id, buffer)),
            Purpose::EnvelopeIn(tag, number) => {
                let queues = peer.by_tag.entry(tag).or_default();
                queues.set_envelope(number, pod_read_unaligned(buffer.bytes()));
            }
            Purpose::HeartbeatIn => {
                let beat: HeartbeatMessage = pod_read_unaligned(buffer.bytes());
                if beat.version != VERSION {
                    return self.mark_failed(rank, wrong_protocol());
                }
                peer.max_message = Some(beat.max_message as usize);
                if beat.stage == CLOSED {
                    // It may have closed before any heartbeat said that it leaves.
                    self.notices.push_back(Notice::Leaving(rank));
                    return self.mark_failed(rank, lost("it has closed its endpoint".into()));
                }
                peer.leaving_heartbeats += u64::from(beat.stage == LEAVING);
                // The first may have overtaken the completion of a send on another tag, so wait for
                // the second.
                if peer.leaving_heartbeats == 2 {
                    self.notices.push_back(Notice::Leaving(rank));
                }
            }
            Purpose::HeartbeatOut => peer.heartbeats_delivered += 1,
            Purpose::EnvelopeOut | Purpose::Discard => {}
        }
    }

    fn poll_peer(&mut self, rank: usize, since: Instant) -> Result<()> {
        let Some((comm, peer)) = self.comm.as_mut().zip(self.peers.get_mut(&rank)) else {
            return Ok(());
        };
        for (&tag, queues) in &mut peer.by_tag {
            send_backlog(comm, queues, tag)?;
            while let Some(probed) = comm.probe(rank, tag)? {
                self.last_activity = Instant::now();
                let (probed, len, purpose) = match tag {
                    HEARTBEAT => (probed, size_of::<HeartbeatMessage>(), Purpose::HeartbeatIn),
                    _ => match queues.record(probed) {
                        Some((wire_envelope, at)) => (
                            wire_envelope,
                            size_of::<WireEnvelope>(),
                            Purpose::EnvelopeIn(tag, at),
                        ),
                        None => continue,
                    },
                };
                if probed.len != len {
                    return Err(wrong_protocol());
                }
                comm.recv(probed, Box::new(vec![0u8; len]), purpose)?;
            }
            while let Some((wire_envelope, probed)) = queues.next_message() {
                let refuse = |why| Error::new(ErrorKind::Refused, format!("the peer {why}"));
                let (tag, envelope) = wire_envelope
                    .decode(self.beat.max_message as usize)
                    .map_err(refuse)?;
                if envelope.byte_len() != probed.len
                    || envelope.is_on_device()
                    || peer.arrived.insert(envelope.id, probed).is_some()
                {
                    return Err(wrong_protocol());
                }
                let route = Route { peer: rank, tag };
                self.notices.push_back(Notice::Arrived(route, envelope));
            }
        }
        // Until its first heartbeat, the connect timeout applies.
        if peer.max_message.is_some()
            && self.beat.stage != CLOSED
            && peer.heartbeat.is_due(since).map_err(lost)?
        {
            self.send_heartbeat(rank);
        }
        Ok(())
    }

    fn fail_requests(&mut self, rank: usize, error: &Error) {
        let Some((comm, peer)) = self.comm.as_mut().zip(self.peers.remove(&rank)) else {
            return;
        };
        let started = comm
            .abandon(rank)
            .into_iter()
            .map(|purpose| (purpose, None));
        let unsent = peer.by_tag.into_values().flat_map(|queues| queues.backlog);
        for (purpose, buffer) in started.chain(unsent.map(|it| (it.purpose, Some(it.buffer)))) {
            if let Purpose::Request(id) = purpose {
                self.notices
                    .push_back(Notice::Failed(id, error.clone(), buffer));
            }
        }
    }

    fn take_message(&mut self, route: Route, envelope: Envelope) -> Probed {
        let peer = self.peers.get_mut(&route.peer);
        peer.and_then(|peer| peer.arrived.remove(&envelope.id))
            .expect("a message of a live peer is received once")
    }
}

fn send_backlog(comm: &mut Comm<Purpose>, queues: &mut TagQueues, tag: c_int) -> Result<()> {
    while let Some(transfer) = queues.backlog.pop_front() {
        if let Some(unsent) = comm.send(transfer, tag)? {
            queues.backlog.push_front(unsent);
            break;
        }
    }
    Ok(())
}

fn wrong_protocol() -> Error {
    let message = "the peer does not speak this protocol; use one version of hccl-rs on all ranks";
    Error::new(ErrorKind::Refused, message)
}

fn lost(why: String) -> Error {
    Error::new(ErrorKind::Disconnected, format!("lost the peer: {why}"))
}
