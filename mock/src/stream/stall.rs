//! Deadlock detection: a search for cycles in a wait-for graph of streams, across processes.
//!
//! A stream that has been stuck on a task for a while publishes a node in its process's heap. The
//! node's edges lead to the stuck streams that must finish their task first. Each stall has a
//! unique stamp, which is cleared when the task ends, so a cycle whose stamps are all current is a
//! deadlock.

use std::{
    collections::VecDeque,
    ffi::c_void,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use crate::{
    error::Result,
    memory::{MemoryLocation, Peer, heap},
    os::{ProcessId, SharedText},
};

const MAX_EDGES: usize = 8;
/// A search gives up after this many streams.
const MAX_SEARCHED: usize = 1024;

/// Identifies one period in which one stream is stuck on one task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stall {
    process: ProcessId,
    node: u64,
    id: u64,
}

/// A [`Stall`] in shared memory. A torn read gives a stamp that matches no node, and is ignored.
#[repr(C)]
pub(crate) struct SharedStall([AtomicU64; 3]);

impl SharedStall {
    pub(crate) fn set(&self, stall: Option<Stall>) {
        let words = stall.map_or([0; 3], |stall| [stall.process.0, stall.node, stall.id]);
        self.0
            .iter()
            .zip(words)
            .for_each(|(to, word)| to.store(word, SeqCst));
    }

    pub(crate) fn get(&self) -> Option<Stall> {
        let [process, node, id] = self.0.each_ref().map(|word| word.load(SeqCst));
        let whole = process != 0 && node != 0 && id != 0;
        whole.then_some(Stall {
            process: ProcessId(process),
            node,
            id,
        })
    }
}

#[repr(C)]
struct SharedNode {
    id: AtomicU64,
    waits_for: [SharedStall; MAX_EDGES],
    text: SharedText<512>,
}

/// The node of a stuck stream in the wait-for graph, or that of a thread whose first call is stuck.
pub(crate) struct WaitNode {
    address: usize,
    pub(crate) stall: Stall,
    /// The processes that searches have visited, so that their heaps stay mapped for the next
    /// search.
    peers: Vec<Arc<Peer>>,
    /// The cycle that the last search found.
    suspected: Vec<Stall>,
}

impl WaitNode {
    pub(crate) fn new(text: &str) -> Result<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let heap = heap()?;
        let address = heap
            .allocate(MemoryLocation::Host, size_of::<SharedNode>())?
            .expose_provenance();
        let offset = heap.locate(address).map_or(0, |(offset, _)| offset);
        // Stamps look random, so that other data in reused memory is not mistaken for one.
        let id = heap
            .process
            .0
            .wrapping_mul(LAST_ID.fetch_add(1, SeqCst) + 1);
        let stall = Stall {
            process: heap.process,
            node: offset,
            id,
        };
        let node = Self {
            address,
            stall,
            peers: Vec::new(),
            suspected: Vec::new(),
        };
        node.shared().text.set(text);
        node.shared()
            .waits_for
            .iter()
            .for_each(|edge| edge.set(None));
        node.shared().id.store(id, SeqCst);
        Ok(node)
    }

    fn shared(&self) -> &SharedNode {
        // SAFETY: the allocation is ours, is aligned, and holds only atomics.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }

    /// Publishes what this stream waits for. Describes a deadlock once two searches in a row find
    /// it.
    pub(crate) fn search(&mut self, waits_for: &[Stall]) -> Option<String> {
        let mut live = waits_for
            .iter()
            .copied()
            .filter(|stall| stall.read(&mut self.peers).is_some());
        let live: [_; MAX_EDGES] = std::array::from_fn(|_| live.next());
        self.shared()
            .waits_for
            .iter()
            .zip(live)
            .for_each(|(edge, stall)| edge.set(stall));
        let (stalls, texts): (Vec<_>, Vec<_>) = self.cycle().into_iter().unzip();
        let confirmed = !stalls.is_empty() && stalls == self.suspected;
        self.suspected = stalls;
        confirmed.then(|| {
            let cycle = texts.join("\n  which waits for ");
            format!("deadlock, in this cycle:\n  {cycle}\n  which waits for the first")
        })
    }

    /// The shortest cycle through this stream, or nothing.
    fn cycle(&mut self) -> Vec<(Stall, String)> {
        let mut seen: Vec<(Stall, String, usize)> = Vec::new();
        let mut frontier = VecDeque::from([(self.stall, 0)]);
        while let Some((stall, mut parent)) =
            frontier.pop_front().filter(|_| seen.len() < MAX_SEARCHED)
        {
            if stall == self.stall && !seen.is_empty() {
                let mut path = Vec::new();
                while parent != 0 {
                    path.push((seen[parent].0, seen[parent].1.clone()));
                    parent = seen[parent].2;
                }
                path.push((stall, seen[0].1.clone()));
                path.reverse();
                return path;
            }
            if seen.iter().all(|(other, ..)| *other != stall)
                && let Some((text, next)) = stall.read(&mut self.peers)
            {
                frontier.extend(next.into_iter().map(|next| (next, seen.len())));
                seen.push((stall, text, parent));
            }
        }
        Vec::new()
    }
}

impl Drop for WaitNode {
    fn drop(&mut self) {
        self.shared().id.store(0, SeqCst);
        let address = std::ptr::with_exposed_provenance_mut::<c_void>(self.address);
        let _ = heap().and_then(|heap| heap.free(address, true));
    }
}

impl Stall {
    /// What the stream is stuck in, if it still is.
    pub(crate) fn text(self) -> Option<String> {
        self.read(&mut Vec::new()).map(|(text, _)| text)
    }

    fn read(self, peers: &mut Vec<Arc<Peer>>) -> Option<(String, Vec<Self>)> {
        if peers.iter().all(|peer| peer.process != self.process) {
            peers.push(Peer::of(self.process).ok()?);
        }
        let peer = peers.iter().find(|peer| peer.process == self.process)?;
        let shared = peer
            .at(self.node, size_of::<SharedNode>())
            .ok()??
            .cast::<SharedNode>();
        // SAFETY: the range is mapped while `peer` lives, and a node is aligned and all atomics.
        let shared = unsafe { &*shared };
        let is_live = || shared.id.load(SeqCst) == self.id;
        let edges = shared.waits_for.iter().filter_map(SharedStall::get);
        is_live()
            .then(|| (shared.text.get(), edges.collect()))
            .filter(|_| is_live())
    }
}
