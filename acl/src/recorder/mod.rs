//! The record of a communicator's recent operations, which is always on.
//!
//! Operations are written under their stream's lock. A communicator's work is serial, so there is
//! one writer at a time. The warm path takes no lock of its own, and allocates nothing.

mod call;
pub mod dump;
mod ring;

use std::{
    hash::{BuildHasher, RandomState},
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

pub use call::Call;
use hccl_records::{Entry, Library, Messages, Operation, Record, VERSION};
use parking_lot::Mutex;
use ring::Ring;
use rustix::time::{ClockId, clock_gettime};

/// The bits of an entry's `order` below the time. They count a stream's calls in one millisecond.
const ORDER_BITS: u32 = 20;
/// Set in the word of an entry's stream if a graph has replayed it.
const REPLAYED: u64 = 1 << 32;
/// An entry is its packed call, count, sequence number, digest, order, stream and mark.
const WORDS: usize = 7;
const MARK_WORD: usize = 6;

/// What all ranks of a group know it by.
#[derive(Clone, Debug)]
pub struct Group {
    /// The `id` of the group that it was split from, or else its own.
    pub job: u64,
    /// The same on all its ranks, and different for every group.
    pub id: u64,
    /// Its name in errors and logs.
    pub name: String,
    /// What runs its calls.
    pub library: Library,
    /// Its number of ranks.
    pub size: usize,
    /// For a sub-group, each rank's number in the parent.
    pub job_ranks: Vec<usize>,
}

impl Group {
    /// A group that was not split from another.
    pub fn new(library: Library, id: u64, name: impl Into<String>, size: usize) -> Self {
        Self {
            job: id,
            id,
            name: name.into(),
            library,
            size,
            job_ranks: Vec::new(),
        }
    }
}

/// Running totals of a communicator, link or endpoint, for a metrics library.
///
/// Reading them waits for no work, and calls no vendor function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The operations that were accepted. Each item of a batch, and each replay, counts. A link
    /// counts its transfers, and an endpoint its sends and receives.
    pub operations: u64,
    /// Their bytes. A collective counts one rank's part, or all parts if they are uneven.
    pub bytes: u64,
    /// The calls that returned an error, and one more for the failure that ended it. An endpoint
    /// counts one more for each peer that it has lost.
    pub failures: u64,
    /// The operations that are not known to have finished. Those on a stream count up to 2048, and
    /// are known to have finished once a wait or a query has said so.
    pub queue_depth: u64,
}

/// A stream, as the recorder sees it.
pub(crate) struct StreamClock {
    id: u32,
    last_order: AtomicU64,
}

impl StreamClock {
    pub(crate) fn new() -> Self {
        static STREAMS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: STREAMS.fetch_add(1, Relaxed) as u32,
            last_order: AtomicU64::new(0),
        }
    }

    /// The stream must be locked.
    #[inline]
    fn next_order(&self) -> u64 {
        let order = (now_ms() << ORDER_BITS).max(self.last_order.load(Relaxed) + 1);
        self.last_order.store(order, Relaxed);
        order
    }
}

/// Milliseconds since 1970, by the kernel's last tick, which is several times faster to read.
#[inline]
fn now_ms() -> u64 {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// The calls so far on one channel.
#[derive(Default)]
struct Tally {
    calls: AtomicU64,
    digest: AtomicU64,
}

impl Tally {
    /// The sequence number and the digest that `call` would get.
    #[inline]
    fn with(&self, call: &Call) -> (u64, u64) {
        let digest = call.extend_digest(self.digest.load(Relaxed));
        (self.calls.load(Relaxed) + 1, digest)
    }
}

pub(crate) struct Recorder {
    pub(crate) group: Group,
    rank: usize,
    ring: Ring<WORDS>,
    collectives: Tally,
    /// For each rank, the sends to it and the receives from it.
    messages: Box<[[Tally; 2]]>,
    /// The entries of a call that is still connecting, or that failed to.
    connecting: Mutex<Vec<Entry>>,
    /// It rises whenever work joins a new epoch of a stream, and each entry takes its value.
    mark: AtomicU64,
    /// The entries with a mark up to this have finished.
    finished: AtomicU64,
    /// The captured calls that no graph of ours has taken over.
    captured: AtomicU64,
    is_incomplete: AtomicBool,
    bytes: AtomicU64,
    failures: AtomicU64,
    /// Counts the changes that add nothing to the ring.
    changes: AtomicU64,
}

impl Recorder {
    pub(crate) fn new(group: Group, rank: usize) -> Self {
        Self {
            messages: (0..group.size).map(|_| Default::default()).collect(),
            group,
            rank,
            ring: Ring::new(),
            collectives: Tally::default(),
            connecting: Mutex::default(),
            mark: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            captured: AtomicU64::new(0),
            is_incomplete: AtomicBool::new(false),
            bytes: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            changes: AtomicU64::new(0),
        }
    }

    #[inline]
    fn tally(&self, call: &Call) -> &Tally {
        match call.peer {
            Some(peer) if call.is_message() => {
                &self.messages[peer as usize][usize::from(call.operation == Operation::Recv)]
            }
            _ => &self.collectives,
        }
    }

    /// Begins the work of a new epoch, and gives the mark of its entries.
    #[inline]
    pub(crate) fn next_mark(&self) -> u64 {
        let mark = self.mark.load(Relaxed) + 1;
        self.mark.store(mark, Relaxed);
        mark
    }

    /// Notes that the work with `mark` has finished, and so has all before it.
    #[inline]
    pub(crate) fn finish(&self, mark: u64) {
        self.finished.fetch_max(mark, Relaxed);
    }

    /// The last mark that has finished.
    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    /// Records a call that has joined `stream`, which is locked.
    #[inline(always)]
    pub(crate) fn add(&self, call: &Call, stream: &StreamClock, is_replay: bool) {
        let tally = self.tally(call);
        let (sequence, digest) = tally.with(call);
        self.ring.push([
            call.pack(),
            call.count,
            sequence,
            digest,
            stream.next_order(),
            u64::from(stream.id) | if is_replay { REPLAYED } else { 0 },
            self.mark.load(Relaxed),
        ]);
        tally.calls.store(sequence, Relaxed);
        tally.digest.store(digest, Relaxed);
        let bytes = call.bytes();
        let total = self.bytes.load(Relaxed).wrapping_add(bytes);
        self.bytes.store(total, Relaxed);
        tracing::trace!(
            target: "hccl::call",
            call = call.operation.name(),
            group = self.group.name,
            rank = self.rank,
            sequence,
            count = call.count,
            bytes,
            peer = call.peer,
            replay = is_replay,
        );
    }

    /// Shows `calls`, which are about to block in HCCL, in place of those shown so far. Of several
    /// on one channel, only the first is shown.
    #[cold]
    pub(crate) fn set_connecting(&self, calls: &[Call], stream: &StreamClock) {
        let mut channels = std::collections::HashSet::new();
        let is_first = |call: &&Call| channels.insert(std::ptr::from_ref(self.tally(call)));
        let entries = calls.iter().filter(is_first).map(|call| {
            let (sequence, digest) = self.tally(call).with(call);
            let order = stream.next_order();
            let words = [
                call.pack(),
                call.count,
                sequence,
                digest,
                order,
                stream.id.into(),
                u64::MAX,
            ];
            Entry {
                is_connecting: true,
                ..entry(words, 0)
            }
        });
        *self.connecting.lock() = entries.collect();
        self.note_change();
    }

    /// Notes a captured call, which another library's graph could replay unrecorded.
    pub(crate) fn begin_captured(&self) {
        self.captured.fetch_add(1, Relaxed);
    }

    /// Notes that a captured call is now in a graph of ours, or in none.
    pub(crate) fn end_captured(&self) {
        self.captured.fetch_sub(1, Relaxed);
    }

    /// Notes that the program may make calls that are not recorded.
    pub(crate) fn set_incomplete(&self) {
        self.is_incomplete.store(true, Relaxed);
    }

    pub(crate) fn count_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    fn note_change(&self) {
        self.changes.fetch_add(1, Relaxed);
    }

    /// A number that rises with each call.
    pub(crate) fn version(&self) -> u64 {
        self.ring.len() + self.changes.load(Relaxed)
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters {
            operations: self.ring.len(),
            bytes: self.bytes.load(Relaxed),
            failures: self.failures.load(Relaxed),
            queue_depth: self
                .ring
                .count_above(MARK_WORD, self.finished.load(Relaxed)),
        }
    }

    /// All that the recorder knows.
    pub(crate) fn record(&self, device: usize) -> Record {
        static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
        // In this order, a call that ends its connecting meanwhile is in at least one of the two.
        let mut connecting = self.connecting.lock().clone();
        let words = self.ring.read();
        let finished = self.finished.load(Relaxed);
        let mut entries = Vec::from_iter(words.into_iter().map(|words| entry(words, finished)));
        if let Some(Entry { stream, order, .. }) = connecting.last()
            && entries
                .iter()
                .any(|it| it.stream == *stream && it.order > *order)
        {
            connecting.clear();
        }
        entries.append(&mut connecting);
        let messages = self.messages.iter().enumerate().map(|(peer, tallies)| {
            let [sent, received] = tallies.each_ref().map(|tally| tally.calls.load(Relaxed));
            Messages {
                peer,
                sent,
                received,
            }
        });
        Record {
            version: VERSION,
            job: self.group.job,
            group: self.group.id,
            name: self.group.name.clone(),
            library: self.group.library,
            rank: self.rank,
            size: self.group.size,
            job_ranks: self.group.job_ranks.clone(),
            process: *PROCESS,
            pid: std::process::id(),
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            device,
            time_ms: now_ms(),
            is_incomplete: self.is_incomplete.load(Relaxed) || self.captured.load(Relaxed) > 0,
            collectives: self.collectives.calls.load(Relaxed),
            messages: messages.filter(|it| it.sent + it.received > 0).collect(),
            entries,
            ..Record::default()
        }
    }
}

fn entry(words: [u64; WORDS], finished: u64) -> Entry {
    let [packed, count, sequence, digest, order, stream, mark] = words;
    let call = Call::unpack(packed, count);
    Entry {
        sequence,
        operation: call.operation,
        count,
        data_type: call.data_type.map(|it| it.name().into()),
        reduction: call.reduction,
        peer: call.peer.map(|peer| peer as usize),
        batch: call.batch,
        digest,
        stream: stream as u32,
        order,
        time_ms: order >> ORDER_BITS,
        is_replay: stream & REPLAYED != 0,
        is_connecting: false,
        is_finished: mark <= finished,
    }
}
