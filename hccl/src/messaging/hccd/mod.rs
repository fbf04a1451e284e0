//! The transport over `libhccd.so`.
//!
//! The library has no element types, deadlines, heartbeats or wake-ups. So a label precedes each
//! message, heartbeats travel on a tag of their own, and everything is polled.

mod comm;
mod line;
mod table;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ffi::c_int,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use comm::{Comm, Probed, Transfer};
use line::{HEARTBEAT, Line, c_tag};

use super::{
    Config, Endpoint, Envelope,
    payload::{Held, Label},
    poller::Poller,
    transport::{Id, Notice, Registration, Route, Transport},
};
use crate::{
    Error, ErrorKind, Result,
    net::{Deadline, Pulse},
    ranktable::RankTable,
};

/// That of labels and heartbeats.
const VERSION: u32 = 1;
/// Polling goes on without a pause for this long after anything has happened.
const SPIN: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Beat {
    version: u32,
    max_message: u32,
    is_leaving: u32,
}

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
    pulse: Pulse,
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
            pulse: Pulse::new(config.peer_timeout),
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
                is_leaving: 0,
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
                    "after {timeout:.1?}, the ranks {missing:?} have not answered; see whether they started, with the same rank table"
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
        if line.backlog.len() == 1
            && let Err(error) = send_backlog(comm, line, tag)
        {
            self.doom(peer, error);
        }
    }

    /// At most one is on its way, so they do not pile up before a peer that is frozen.
    fn send_beat(&mut self, rank: usize) {
        let peer = self.peers.get_mut(&rank);
        if let Some(peer) = peer.filter(|peer| peer.beats_sent == peer.beats_taken) {
            peer.beats_sent += 1;
            self.post(
                rank,
                HEARTBEAT,
                Box::new(bytes_of(&self.beat).to_vec()),
                Purpose::BeatOut,
            );
        }
    }

    fn fetch(&mut self, probed: Probed, buffer: Held, purpose: Purpose) {
        self.last_activity = Instant::now();
        let started = self
            .comm
            .as_mut()
            .map(|comm| comm.recv(probed, buffer, purpose));
        if let Some(Err((error, transfer))) = started {
            self.doom(transfer.peer, error.clone());
            if let Purpose::Request(id) = transfer.purpose {
                self.notices
                    .push_back(Notice::Failed(id, error, Some(transfer.buffer)));
            }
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
        peer.pulse.hear(self.last_activity);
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
                peer.farewells += u64::from(beat.is_leaving != 0);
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
                let started = comm.recv(probed, Box::new(vec![0u8; len]), purpose);
                started.map_err(|(error, _)| error)?;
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
        if peer.max_message.is_some() && peer.pulse.is_due(since).map_err(lost)? {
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
        (peer.and_then(|peer| peer.arrived.remove(&envelope.id)))
            .expect("a message of a live peer is received once")
    }
}

fn send_backlog(comm: &mut Comm<Purpose>, line: &mut Line, tag: c_int) -> Result<()> {
    while let Some(transfer) = line.backlog.pop_front() {
        if let Err((error, transfer)) = comm.send(transfer, tag) {
            line.backlog.push_front(transfer);
            return match error.kind() {
                ErrorKind::NotReady => Ok(()),
                _ => Err(error),
            };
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

impl Transport for Hccd {
    fn admit(&self, _: usize, buffer: &Held) -> Result<()> {
        let message = "libhccd carries host memory only; use the TCP transport with a device pool";
        match buffer.on_device() {
            Some(_) => Err(Error::new(ErrorKind::Unsupported, message)),
            None => Ok(()),
        }
    }

    fn send(&mut self, Route { peer, tag }: Route, envelope: Envelope, buffer: Held) {
        let label = bytes_of(&Label::new(tag, envelope)).to_vec();
        self.post(peer, c_tag(tag), Box::new(label), Purpose::LabelOut);
        self.post(peer, c_tag(tag), buffer, Purpose::Request(envelope.id));
    }

    fn watch(&mut self, route: Route) {
        if let Some(peer) = self.peers.get_mut(&route.peer) {
            peer.lines.entry(c_tag(route.tag)).or_default();
        }
    }

    fn recv(&mut self, id: Id, route: Route, envelope: Envelope, buffer: Held) {
        let probed = self.take_message(route, envelope);
        self.fetch(probed, buffer, Purpose::Request(id));
    }

    fn discard(&mut self, route: Route, envelope: Envelope) {
        // The library has no way to decline a message.
        let probed = self.take_message(route, envelope);
        self.fetch(
            probed,
            Box::new(vec![0u8; envelope.byte_len()]),
            Purpose::Discard,
        );
    }

    fn register(&mut self, address: usize, size: usize) -> Result<Registration> {
        let comm = self.comm.as_ref().expect("it is not called after `close`");
        comm.register(address, size)
    }

    fn flush(&mut self) {}

    fn nap(&self) -> Duration {
        (self.last_activity.elapsed().saturating_sub(SPIN) / 4).min(LONGEST_NAP)
    }

    fn progress(&mut self, _: &[usize], since: Instant) {
        self.poll(since);
        if !self.doomed.is_empty() {
            self.reap();
        }
        while let Some((rank, error)) = self.doomed.pop_first() {
            self.fail_requests(rank, &error);
            self.notices.push_back(Notice::Lost(rank, error));
        }
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn leave(&mut self) {
        self.beat.is_leaving = 1;
    }

    fn close(&mut self, error: &Error) {
        let deadline = Deadline::after(Pulse::INTERVAL);
        let is_discarding =
            |comm: &Comm<_>| comm.purposes().any(|it| matches!(it, Purpose::Discard));
        while self.comm.as_ref().is_some_and(is_discarding) && !deadline.passed() {
            self.reap();
            thread::yield_now();
        }
        for rank in Vec::from_iter(self.peers.keys().copied()) {
            self.fail_requests(rank, error);
        }
        self.comm = None;
    }
}
