//! What a first call does on the host: it connects to its peers, and blocks until they make theirs.
//!
//! HCCL keeps one set of connections for each operation and algorithm, one for each direction of
//! send and receive, and one for each peer of a batch. A captured call connects anew, except a
//! batch to the HCCS peers of the first captured one. Both ends compare some settings as they connect.

mod batches;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use cann_sys::HcclResult;

use super::{Action, Call, Comm, Kind, Op, Plan, call::name_ranks};
use crate::{
    error::{Fail, Result},
    health::hide_peer_failure,
    os::SharedText,
    platform::Chip,
    settings::settings,
    stream::{SharedStall, Stall},
};

/// A rank has a counter for each kind of collective, and then three for each peer.
pub(super) const COLLECTIVE_COUNTERS: usize = Kind::Barrier as usize;
pub(super) const PEER_COUNTERS: usize = 3;
const SEND: usize = 0;
const RECV: usize = 1;
const BATCH: usize = 2;

/// HCCL's limit, which it applies to the names that it makes up only when they connect.
const MAX_NAME_BYTES: usize = 127;
/// How long a waiting rank sleeps before it checks whether its peers are still there.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// What an HCCL communicator connects with.
#[derive(Clone, Copy)]
pub(crate) struct ConnectOptions {
    pub(crate) timeout: Duration,
    pub(crate) buffer_mb: u64,
    pub(crate) determinism: u64,
}

/// In shared memory: what a rank's peers compare with their own.
#[repr(C)]
pub(super) struct SharedOptions {
    buffer_mb: AtomicU64,
    determinism: AtomicU64,
    name: SharedText<256>,
}

/// In shared memory: one rank's connects of one kind. The nth meets the peers' nth.
#[repr(C)]
pub(super) struct ConnectCounter {
    begun: AtomicU64,
    /// The `captured` of the last two connects, by their parity. A peer is at most one behind.
    captured: [AtomicU64; 2],
    /// The blocked thread that will begin the next one.
    held_by: SharedStall,
}

/// Which of a rank's connections exist: for each counter, a bit for each algorithm.
/// The second field counts the captured calls that HCCL has numbered.
pub(super) struct Connected(Box<[AtomicU64]>, AtomicU64);

impl Connected {
    pub(super) fn new(size: u32) -> Self {
        let counters = COLLECTIVE_COUNTERS + PEER_COUNTERS * size as usize;
        let none = || AtomicU64::new(0);
        Self((0..counters).map(|_| none()).collect(), none())
    }

    #[inline]
    fn has(&self, connection: &Connection) -> bool {
        self.0[connection.counter].load(Relaxed) & connection.algorithm != 0
    }
}

impl Comm {
    /// Makes the next such collective block as a first one does.
    pub(crate) fn disconnect(&self, kind: Kind) {
        self.connected.0[kind as usize].store(0, Relaxed);
    }

    /// Whether an uncaptured run of `plan` has nothing to connect.
    #[inline]
    pub(super) fn has_connected_for(&self, plan: &Plan) -> bool {
        self.options.connect.is_none() || self.size == 1 || self.connected.has(&plan.connection)
    }
}

/// One connection that a call needs.
#[derive(Clone, Copy)]
pub(super) struct Connection {
    counter: usize,
    /// One bit.
    algorithm: u64,
    /// The other rank and its counter. A collective's peers are all ranks, with the same counter.
    peer: Option<(u32, usize)>,
}

impl Connection {
    pub(super) fn of_collective(call: &Call, size: u32) -> Self {
        // Of all the thresholds at which HCCL changes its algorithm, this models the one that every
        // server meets: that of an all-reduce within a host.
        let small_limit = match settings().chip {
            Chip::A3 => size as usize * (512 << 10),
            _ => 256 << 10,
        };
        let (kind, is_large) = match call.kind {
            Kind::Barrier => (Kind::AllReduce, false),
            Kind::AllReduce => (Kind::AllReduce, call.bytes() > small_limit),
            kind => (kind, false),
        };
        Self {
            counter: kind as usize,
            algorithm: 1 << u64::from(is_large),
            peer: None,
        }
    }

    #[inline]
    fn of_transfer(call: &Call, rank: u32) -> Self {
        let (own, theirs) = match call.kind {
            _ if call.is_batched => (BATCH, BATCH),
            Kind::Send => (SEND, RECV),
            _ => (RECV, SEND),
        };
        let counter = |peer: u32, role| COLLECTIVE_COUNTERS + PEER_COUNTERS * peer as usize + role;
        Self {
            counter: counter(call.root, own),
            algorithm: 1,
            peer: Some((call.root, counter(rank, theirs))),
        }
    }
}

/// What HCCL puts before the communicator's name in the tag of `op`.
fn tag_prefix(op: &Op) -> String {
    match &op.action {
        Action::Collective(it) if it.call.kind == Kind::Barrier => "AllReduce_".into(),
        Action::Collective(it) => format!("{:?}_", it.call.kind),
        Action::Transfer(it) => format!("worldCommSendRecv_{}_{}_", op.comm.rank, it.call.root),
        _ => "worldBatchSendRecv_".into(),
    }
}

/// Whether HCCL puts a count of such calls in the tag of a captured `op`, which the peers compare.
fn is_numbered(op: &Op) -> bool {
    let is_listed = match &op.action {
        Action::Collective(it) => matches!(
            it.call.kind,
            Kind::Broadcast | Kind::AllGather | Kind::AlltoAll | Kind::AlltoAllV
        ),
        Action::Transfer(_) => true,
        _ => false,
    };
    is_listed && op.comm.options.on_ai_cpu && settings().chip == Chip::A3
}

/// The connections that one call has yet to make.
pub(super) struct Connect {
    pub(super) comm: Arc<Comm>,
    options: ConnectOptions,
    /// The call, for messages.
    call: String,
    connections: Vec<Connection>,
    /// For each connection, its number on its counter. Empty until the connect has begun.
    numbers: Vec<u64>,
    /// Its place among the communicator's numbered calls, from 1, or 0 if it has none.
    captured: u64,
    deadline: Instant,
}

impl Connect {
    /// `None` if `op` has all its connections.
    pub(super) fn needed_by(op: &Op, is_captured: bool) -> Result<Option<Self>> {
        let comm = &op.comm;
        let Some(options) = comm.options.connect.filter(|_| comm.size > 1) else {
            return Ok(None);
        };
        let collective = match &op.action {
            Action::Collective(it) => Some(it.connection),
            _ => None,
        };
        let remote = op.transfers().iter().filter(|it| it.call.root != comm.rank);
        let mut connections: Vec<_> = collective
            .into_iter()
            .chain(remote.map(|it| Connection::of_transfer(&it.call, comm.rank)))
            .filter(|connection| is_captured || !comm.connected.has(connection))
            .collect();
        if matches!(op.action, Action::Batch(_)) && matches!(settings().chip, Chip::A2 | Chip::A3) {
            batches::note(op, is_captured, &mut connections)?;
        }
        if connections.is_empty() {
            return Ok(None);
        }
        if comm.options.name.len() > MAX_NAME_BYTES {
            let message = format!("the name of {comm} is longer than {MAX_NAME_BYTES} bytes");
            return Err(Fail::hccl(HcclResult::HCCL_E_PARA, message));
        }
        if comm.options.on_ai_cpu && tag_prefix(op).len() + comm.options.name.len() > MAX_NAME_BYTES
        {
            let message = format!(
                "on the AI CPU, the operation's name and that of {comm} must together fit in \
                 {MAX_NAME_BYTES} bytes"
            );
            return Err(Fail::hccl(HcclResult::HCCL_E_INTERNAL, message));
        }
        connections.sort_by_key(|connection| connection.counter);
        connections.dedup_by_key(|connection| connection.counter);
        for connection in connections.iter().filter(|_| !is_captured) {
            comm.connected.0[connection.counter].fetch_or(connection.algorithm, Relaxed);
        }
        let captured = if is_captured && is_numbered(op) {
            comm.connected.1.fetch_add(1, Relaxed) + 1
        } else {
            0
        };
        let how = if is_captured { "captured" } else { "first" };
        Ok(Some(Self {
            comm: comm.clone(),
            options,
            call: format!("rank {} in {op} (a {how} call)", comm.rank),
            connections,
            numbers: Vec::new(),
            captured,
            deadline: Instant::now(),
        }))
    }

    fn own_counters(&self) -> impl Iterator<Item = &ConnectCounter> {
        let counter =
            |it: &Connection| self.comm.region.connect_counter(self.comm.rank, it.counter);
        self.connections.iter().map(counter)
    }

    /// Lets the peers see it. A second call does nothing.
    pub(super) fn begin(&mut self) {
        if !self.numbers.is_empty() {
            return;
        }
        let comm = &self.comm;
        let shared = &comm.region.rank_state(comm.rank).options;
        if shared.buffer_mb.load(Relaxed) == 0 {
            shared.name.set(&comm.options.name);
            shared.determinism.store(self.options.determinism, Relaxed);
            shared.buffer_mb.store(self.options.buffer_mb, Relaxed);
        }
        let begin = |counter: &ConnectCounter| {
            counter.held_by.set(None);
            let number = counter.begun.load(Relaxed) + 1;
            counter.captured[number as usize % 2].store(self.captured, Relaxed);
            counter.begun.fetch_add(1, SeqCst) + 1
        };
        self.numbers = self.own_counters().map(begin).collect();
        self.deadline = Instant::now() + self.options.timeout;
        // Only the last rank of a collective wakes the others, or they would wake n times each.
        let is_collective = self.connections[0].peer.is_none();
        let notifier = &self.comm.region.header().notifier;
        notifier.notify_if(|| !is_collective || self.missing().next().is_none());
    }

    /// Tells the peers which blocked thread keeps it from beginning.
    pub(super) fn set_held_by(&self, stall: Stall) {
        for counter in self.own_counters() {
            counter.held_by.set(Some(stall));
        }
    }

    /// Each peer, with its counter and whether it has begun.
    fn peers(&self) -> impl Iterator<Item = (u32, &ConnectCounter, bool)> {
        let numbered = self.connections.iter().zip(&self.numbers);
        numbered.flat_map(move |(connection, &number)| {
            let (ranks, index) = match connection.peer {
                Some((rank, index)) => (rank..rank + 1, index),
                None => (0..self.comm.size, connection.counter),
            };
            ranks.map(move |rank| {
                let counter = self.comm.region.connect_counter(rank, index);
                (rank, counter, counter.begun.load(SeqCst) >= number)
            })
        })
    }

    fn missing(&self) -> impl Iterator<Item = (u32, &ConnectCounter)> {
        let missing = self.peers().filter(|(.., has_begun)| !has_begun);
        missing.map(|(rank, counter, _)| (rank, counter))
    }

    /// The blocked threads that keep its peers from beginning.
    pub(super) fn stalls(&self) -> Vec<Stall> {
        let held_by = |(_, counter): (_, &ConnectCounter)| counter.held_by.get();
        self.missing().filter_map(held_by).collect()
    }

    pub(super) fn is_overdue(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// Whether all peers have begun. Fails if they have, with other settings.
    pub(super) fn is_complete(&self) -> Result<bool> {
        if self.missing().next().is_some() {
            return Ok(false);
        }
        for (rank, counter, _) in self.peers() {
            self.compare_with(rank)?;
            // A numbered call has one connection.
            if self.captured == 0 {
                continue;
            }
            let theirs = counter.captured[self.numbers[0] as usize % 2].load(Relaxed);
            if theirs != self.captured {
                let message = format!(
                    "EI0005: this is captured call {} of {} here, and {theirs} on rank {rank}; on \
                     the AI CPU they must be equal, so capture sends and receives as batches",
                    self.captured, self.comm
                );
                return Err(Fail::hccl(HcclResult::HCCL_E_INTERNAL, message));
            }
        }
        Ok(true)
    }

    fn compare_with(&self, rank: u32) -> Result {
        let comm = &self.comm;
        let theirs = &comm.region.rank_state(rank).options;
        let name = theirs.name.get();
        if name != comm.options.name {
            let message = format!(
                "{} can never connect, since rank {rank} has named the communicator {name:?}; give \
                 all ranks the same name",
                self.call
            );
            return Err(Fail::hccl(HcclResult::HCCL_E_TIMEOUT, message));
        }
        let compare = |parameter: &str, ours: u64, theirs: &AtomicU64| match theirs.load(Relaxed) {
            theirs if theirs == ours => Ok(()),
            theirs => Err(Fail::hccl(
                HcclResult::HCCL_E_INTERNAL,
                format!(
                    "EI0005: the ranks of {comm} differ in {parameter}: {ours} here, and {theirs} on \
                     rank {rank}"
                ),
            )),
        };
        compare(
            "the buffer size in MB",
            self.options.buffer_mb,
            &theirs.buffer_mb,
        )?;
        // The all-to-all forms, sends and receives leave it out.
        if self.connections[0].counter < Kind::AlltoAll as usize {
            compare("determinism", self.options.determinism, &theirs.determinism)?;
        }
        Ok(())
    }

    /// Whether the group has failed, or a rank that it waits for has gone. The operation reports
    /// it.
    pub(super) fn is_hopeless(&self) -> bool {
        let comm = &self.comm;
        let is_gone = |rank| comm.check_present(rank).is_err();
        comm.check().is_err()
            || is_gone(comm.rank)
            || self.missing().next().is_some_and(|(rank, _)| is_gone(rank))
    }

    /// Begins it, and blocks until it is complete, for `limit` at most, or until it `gives_up`.
    /// Returns whether it is complete.
    pub(super) fn wait(&mut self, limit: Duration, gives_up: fn(&Self) -> bool) -> Result<bool> {
        self.begin();
        let end = self.deadline.min(Instant::now() + limit);
        let notifier = &self.comm.region.header().notifier;
        loop {
            let epoch = notifier.prepare_wait();
            if self.is_complete()? {
                return Ok(true);
            }
            let left = end.saturating_duration_since(Instant::now());
            if left.is_zero() || gives_up(self) {
                return Ok(false);
            }
            notifier.sleep(epoch, left.min(CHECK_INTERVAL));
        }
    }

    /// Blocks as HCCL does, and explains no more than it.
    pub(super) fn block_as_hardware(mut self) -> Result {
        let cause = match self.wait(self.options.timeout, |_| false) {
            Ok(true) => return Ok(()),
            Ok(false) => Fail::hccl(HcclResult::HCCL_E_TIMEOUT, ""),
            Err(fail) if fail.code() == HcclResult::HCCL_E_TIMEOUT.0 as i32 => fail,
            Err(fail) => return Err(fail),
        };
        Err(hide_peer_failure(self.deadline, cause))
    }

    /// The call, for messages.
    pub(super) fn call(&self) -> &str {
        &self.call
    }
}

impl fmt::Display for Connect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ranks: Vec<_> = self.missing().map(|(rank, _)| rank).collect();
        ranks.dedup();
        write!(
            f,
            "{}, whose thread blocks until it has connected to {}",
            self.call,
            name_ranks(&ranks)
        )
    }
}
