//! Finding streams that wait for each other in a cycle, across processes and communicators.
//!
//! A stream that has been stuck on a task for a while says so on a board in its process's heap,
//! and lists the stuck streams that must finish their task first. Each stall has a stamp that is
//! withdrawn when the task ends, so a cycle of stamps that all still stand is a deadlock.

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
    memory::{Peer, Place, heap},
    os::{ProcessId, Text},
};

const EDGES: usize = 8;
/// A search gives up after this many streams.
const SEARCHED: usize = 1024;

/// One stream's being stuck on one task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stall {
    process: ProcessId,
    board: u64,
    stamp: u64,
}

/// A [`Stall`] in shared memory. A torn read gives a stamp that does not stand.
#[repr(C)]
pub(crate) struct SharedStall([AtomicU64; 3]);

impl SharedStall {
    pub(crate) fn set(&self, stall: Option<Stall>) {
        let words = stall.map_or([0; 3], |stall| [stall.process.0, stall.board, stall.stamp]);
        self.0
            .iter()
            .zip(words)
            .for_each(|(to, word)| to.store(word, SeqCst));
    }

    pub(crate) fn get(&self) -> Option<Stall> {
        let [process, board, stamp] = self.0.each_ref().map(|word| word.load(SeqCst));
        let whole = process != 0 && board != 0 && stamp != 0;
        whole.then_some(Stall {
            process: ProcessId(process),
            board,
            stamp,
        })
    }
}

#[repr(C)]
struct Page {
    stamp: AtomicU64,
    waits_for: [SharedStall; EDGES],
    text: Text<512>,
}

/// A stream's board, which exists while it is stuck.
pub(super) struct Board {
    address: usize,
    pub(super) stall: Stall,
    /// The processes that searches have met, so that they stay mapped for the next.
    met: Vec<Arc<Peer>>,
    /// The cycle that the last search found.
    suspected: Vec<Stall>,
}

impl Board {
    pub(super) fn new(text: &str) -> Result<Self> {
        static LAST_STAMP: AtomicU64 = AtomicU64::new(0);
        let heap = heap()?;
        let address = heap
            .allocate(Place::Host, size_of::<Page>())?
            .expose_provenance();
        let offset = heap.locate(address).map_or(0, |(offset, _)| offset);
        // Stamps look random, so that whatever reuses the memory does not pass for one.
        let stamp = heap
            .process
            .0
            .wrapping_mul(LAST_STAMP.fetch_add(1, SeqCst) + 1);
        let stall = Stall {
            process: heap.process,
            board: offset,
            stamp,
        };
        let board = Self {
            address,
            stall,
            met: Vec::new(),
            suspected: Vec::new(),
        };
        board.page().text.set(text);
        board
            .page()
            .waits_for
            .iter()
            .for_each(|edge| edge.set(None));
        board.page().stamp.store(stamp, SeqCst);
        Ok(board)
    }

    fn page(&self) -> &Page {
        // SAFETY: the allocation is ours, is aligned, and holds only atomics.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }

    /// Publishes what this stream waits for. Describes a deadlock once two searches in a row find it.
    pub(super) fn search(&mut self, waits_for: &[Stall]) -> Option<String> {
        let mut standing = waits_for
            .iter()
            .copied()
            .filter(|stall| stall.read(&mut self.met).is_some());
        let standing: [_; EDGES] = std::array::from_fn(|_| standing.next());
        self.page()
            .waits_for
            .iter()
            .zip(standing)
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
        while let Some((stall, mut parent)) = frontier.pop_front().filter(|_| seen.len() < SEARCHED)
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
                && let Some((text, next)) = stall.read(&mut self.met)
            {
                frontier.extend(next.into_iter().map(|next| (next, seen.len())));
                seen.push((stall, text, parent));
            }
        }
        Vec::new()
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.page().stamp.store(0, SeqCst);
        let address = std::ptr::with_exposed_provenance_mut::<c_void>(self.address);
        let _ = heap().and_then(|heap| heap.free(address, true));
    }
}

impl Stall {
    /// What the stream is stuck in, if it still is.
    pub(crate) fn text(self) -> Option<String> {
        self.read(&mut Vec::new()).map(|(text, _)| text)
    }

    fn read(self, met: &mut Vec<Arc<Peer>>) -> Option<(String, Vec<Self>)> {
        if met.iter().all(|peer| peer.process != self.process) {
            met.push(Peer::of(self.process).ok()?);
        }
        let peer = met.iter().find(|peer| peer.process == self.process)?;
        let page = peer.at(self.board, size_of::<Page>()).ok()??.cast::<Page>();
        // SAFETY: the range is mapped while `peer` lives, boards are aligned, and it is all atomics.
        let page = unsafe { &*page };
        let stands = || page.stamp.load(SeqCst) == self.stamp;
        let edges = page.waits_for.iter().filter_map(SharedStall::get);
        stands()
            .then(|| (page.text.get(), edges.collect()))
            .filter(|_| stands())
    }
}
