//! The transport over `libhccd.so`.
//!
//! The library has no element types, deadlines, heartbeats or wake-ups. So a label precedes each
//! message, heartbeats travel on a tag of their own, and everything is polled.

mod comm;
mod line;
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
use line::{HEARTBEAT, Line};

use super::{
    Config, Endpoint, Envelope,
    payload::{Held, Label},
    poller::Poller,
    transport::{Id, Notice, Route, Transport as _},
};
use crate::{Error, ErrorKind, Result, net::Heartbeat, ranktable::RankTable};
use acl::internal::{Deadline, prelude::*};

/// That of labels and heartbeats.
const VERSION: u32 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Beat {
    version: u32,
    max_message: u32,
    stage: u32,
}

/// The stages of a heartbeat's sender.
const OPEN: u32 = 0;
const LEAVING: u32 = 1;
const CLOSED: u32 = 2;

enum Purpose {
    Request(Id),
    LabelOut,
    /// The label of the message with this number on the line with this tag.
    LabelIn(c_int, usize),
    BeatOut,
    BeatIn,
    Discard,
}

struct Peer {
    heartbeat: Heartbeat,
    /// Known from its first heartbeat.
    max_message: Option<usize>,
    beats_sent: u64,
    beats_taken: u64,
    farewells: u64,
    lines: BTreeMap<c_int, Line>,
    arrived: HashMap<Id, Probed>,
}

struct Hccd {
    /// `None` once it is closed.
    comm: Option<Comm<Purpose>>,
    /// This rank and lost ones are not here.
    peers: BTreeMap<usize, Peer>,
    beat: Beat,
    notices: VecDeque<Notice>,
    /// Peers that have failed. They are reported once their finished transfers have been.
    doomed: BTreeMap<usize, Error>,
    last_activity: Instant,
}

impl Endpoint {
    /// Connects the ranks of `table` through `libhccd.so`, and blocks until all have come.
    ///
    /// Each listens on its `device_ip` and `device_port`, with no secret. It carries host memory
    /// only. CANN 8.5 and later lack the library on the host: that is [`ErrorKind::Unsupported`].
    /// The library holds one table per process, so endpoints that live together must share theirs.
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
        start().map_err(|error| error.on_rank(rank))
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
            beats_sent: 0,
            beats_taken: 0,
            farewells: 0,
            lines: BTreeMap::from([(HEARTBEAT, Line::default())]),
            arrived: HashMap::new(),
        };
        let others = (0..size).filter(|&other| other != rank);
        Ok(Self {
            comm: Some(Comm::new(table::text(table)?, rank, device)?),
            peers: others.map(|other| (other, peer())).collect(),
            beat: Beat {
                version: VERSION,
                max_message: config.max_message as u32,
                stage: OPEN,
            },
            notices: VecDeque::new(),
            doomed: BTreeMap::new(),
            last_activity: Instant::now(),
        })
    }

    /// Waits until a heartbeat has gone each way with every peer.
    fn connect(&mut self, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        let mut missing = Vec::from_iter(self.peers.keys().copied());
        missing.iter().for_each(|&peer| self.send_beat(peer));
        loop {
            self.poll(Instant::now());
            let is_met = |peer: &Peer| peer.max_message.is_some() && peer.beats_taken > 0;
            missing.retain(|peer| !self.peers.get(peer).is_some_and(is_met));
            if let Some((_, error)) = self.doomed.iter().find(|(peer, _)| missing.contains(peer)) {
                return Err(error.clone());
            }
            if missing.is_empty() {
                return Ok(());
            }
            if !deadline.pause(self.nap()) {
                let message = format!(
                    "after {timeout:.1?}, the ranks {missing:?} have not answered; see whether \
                     they started, with the same rank table"
                );
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
    }

    fn doom(&mut self, peer: usize, error: Error) {
        let error = || error.with_hint(format!("that is rank {peer}"));
        self.doomed.entry(peer).or_insert_with(error);
    }

    fn post(&mut self, peer: usize, tag: c_int, buffer: Held, purpose: Purpose) {
        self.last_activity = Instant::now();
        let Some((comm, state)) = self.comm.as_mut().zip(self.peers.get_mut(&peer)) else {
            return;
        };
        let line = state.lines.entry(tag).or_default();
        line.backlog.push_back(Transfer {
            peer,
            buffer,
            purpose,
        });
        // After a failure, the peer would take the next transfer for the one that is missing.
        if line.backlog.len() == 1
            && !self.doomed.contains_key(&peer)
            && let Err(error) = send_backlog(comm, line, tag)
        {
            self.doom(peer, error);
        }
    }

    /// But for the last, at most one is on its way, so they do not pile up before a peer that is
    /// frozen.
    fn send_beat(&mut self, rank: usize) {
        let is_due =
            |peer: &&mut Peer| peer.beats_sent == peer.beats_taken || self.beat.stage == CLOSED;
        if let Some(peer) = self.peers.get_mut(&rank).filter(is_due) {
            peer.beats_sent += 1;
            self.post(
                rank,
                HEARTBEAT,
                Box::new(bytes_of(&self.beat).to_vec()),
                Purpose::BeatOut,
            );
        }
    }

    /// Whether a live peer has yet to take a heartbeat.
    fn is_unheard(&self) -> bool {
        self.peers.iter().any(|(rank, peer)| {
            peer.beats_taken < peer.beats_sent && !self.doomed.contains_key(rank)
        })
    }

    fn fetch(&mut self, probed: Probed, buffer: Held, purpose: Purpose) {
        self.last_activity = Instant::now();
        let peer = probed.peer;
        if let Some(comm) = &mut self.comm
            && let Err(error) = comm.recv(probed, buffer, purpose)
        {
            self.doom(peer, error);
        }
    }

    fn poll(&mut self, since: Instant) {
        self.reap();
        for rank in Vec::from_iter(self.peers.keys().copied()) {
            if !self.doomed.contains_key(&rank)
                && let Err(error) = self.poll_peer(rank, since)
            {
                self.doom(rank, error);
            }
        }
    }

    fn reap(&mut self) {
        for ended in self.comm.as_mut().map(Comm::test).unwrap_or_default() {
            match ended {
                Ok(transfer) => self.finish(transfer),
                Err((peer, error)) => self.doom(peer, error),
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
            Purpose::LabelIn(tag, number) => {
                let line = peer.lines.entry(tag).or_default();
                line.set_label(number, pod_read_unaligned(buffer.bytes()));
            }
            Purpose::BeatIn => {
                let beat: Beat = pod_read_unaligned(buffer.bytes());
                if beat.version != VERSION {
                    return self.doom(rank, foreign());
                }
                peer.max_message = Some(beat.max_message as usize);
                if beat.stage == CLOSED {
                    return self.doom(rank, lost("it has closed its endpoint".into()));
                }
                peer.farewells += u64::from(beat.stage == LEAVING);
                // The first may have overtaken the end of a send on another line.
                if peer.farewells == 2 {
                    self.notices.push_back(Notice::Leaving(rank));
                }
            }
            Purpose::BeatOut => peer.beats_taken += 1,
            Purpose::LabelOut | Purpose::Discard => {}
        }
    }

    fn poll_peer(&mut self, rank: usize, since: Instant) -> Result<()> {
        let Some((comm, peer)) = self.comm.as_mut().zip(self.peers.get_mut(&rank)) else {
            return Ok(());
        };
        for (&tag, line) in &mut peer.lines {
            send_backlog(comm, line, tag)?;
            while let Some(probed) = comm.probe(rank, tag)? {
                self.last_activity = Instant::now();
                let (probed, len, purpose) = match tag {
                    HEARTBEAT => (probed, size_of::<Beat>(), Purpose::BeatIn),
                    _ => match line.sort(probed) {
                        Some((label, at)) => (label, size_of::<Label>(), Purpose::LabelIn(tag, at)),
                        None => continue,
                    },
                };
                if probed.len != len {
                    return Err(foreign());
                }
                comm.recv(probed, Box::new(vec![0u8; len]), purpose)?;
            }
            while let Some((label, probed)) = line.next_message() {
                let refuse = |why| Error::new(ErrorKind::Refused, format!("the peer {why}"));
                let (tag, envelope) = label.open(self.beat.max_message as usize).map_err(refuse)?;
                if envelope.byte_len() != probed.len
                    || envelope.is_on_device()
                    || peer.arrived.insert(envelope.id, probed).is_some()
                {
                    return Err(foreign());
                }
                let route = Route { peer: rank, tag };
                self.notices.push_back(Notice::Arrived(route, envelope));
            }
        }
        // Until it has first spoken, the connect timeout applies.
        if peer.max_message.is_some()
            && self.beat.stage != CLOSED
            && peer.heartbeat.is_due(since).map_err(lost)?
        {
            self.send_beat(rank);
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
        let unsent = peer.lines.into_values().flat_map(|line| line.backlog);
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

fn send_backlog(comm: &mut Comm<Purpose>, line: &mut Line, tag: c_int) -> Result<()> {
    while let Some(transfer) = line.backlog.pop_front() {
        if let Some(unsent) = comm.send(transfer, tag)? {
            line.backlog.push_front(unsent);
            break;
        }
    }
    Ok(())
}

fn foreign() -> Error {
    let message = "the peer does not speak this protocol; use one version of hccl-rs on all ranks";
    Error::new(ErrorKind::Refused, message)
}

fn lost(why: String) -> Error {
    Error::new(ErrorKind::Disconnected, format!("lost the peer: {why}"))
}
