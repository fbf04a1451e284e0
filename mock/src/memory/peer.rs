//! The heaps of other ranks.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{heap, view::HeapView};
use crate::{
    error::Result,
    os::{self, ProcessId, Reply},
};

/// How long one attempt waits for a process to hand over its heap.
const FETCH_TIMEOUT: Duration = Duration::from_millis(100);
/// The pause after an attempt with no answer. A task polls many times before it looks for an abort,
/// and if each poll waited for a frozen process, the abort would return with the task unfinished.
const FETCH_PAUSE: Duration = Duration::from_millis(20);

/// A process, which may be this one. Its heap is mapped on first use, until this is dropped.
pub(crate) struct Peer {
    pub(crate) process: ProcessId,
    own: Option<&'static HeapView>,
    fetched: OnceLock<HeapView>,
    /// When the last attempt to fetch the heap ended with no answer.
    unanswered: Mutex<Option<Instant>>,
}

static PEERS: Mutex<Vec<(ProcessId, Weak<Peer>)>> = Mutex::new(Vec::new());

impl Peer {
    /// Another process must have called `Heap::share`, as joining a group does.
    pub(crate) fn of(process: ProcessId) -> Result<Arc<Self>> {
        let heap = heap()?;
        let mut peers = PEERS.lock();
        peers.retain(|(_, peer)| peer.strong_count() > 0);
        let known = peers
            .iter()
            .filter(|(id, _)| *id == process)
            .find_map(|(_, peer)| peer.upgrade());
        Ok(known.unwrap_or_else(|| {
            let own = (process == heap.process).then_some(&heap.view);
            let peer = Arc::new(Self {
                process,
                own,
                fetched: OnceLock::new(),
                unanswered: Mutex::default(),
            });
            peers.push((process, Arc::downgrade(&peer)));
            peer
        }))
    }

    /// The local address of a [`Span::offset`](super::Span::offset) of the peer, valid while `self`
    /// lives. `None` if the peer is dead or does not answer yet.
    #[inline]
    pub(crate) fn at(&self, offset: u64, bytes: usize) -> Result<Option<*mut u8>> {
        let view = match self.own.or_else(|| self.fetched.get()) {
            None => self.fetch()?,
            view => view,
        };
        view.map(|view| view.at(offset, bytes)).transpose()
    }

    #[cold]
    fn fetch(&self) -> Result<Option<&HeapView>> {
        let unanswered = *self.unanswered.lock();
        if unanswered.is_some_and(|at| at.elapsed() < FETCH_PAUSE) {
            return Ok(None);
        }
        match os::fetch(&self.process.name("heap"), FETCH_TIMEOUT)? {
            Reply::File(file) => return Ok(Some(self.fetched.get_or_init(|| HeapView::new(file)))),
            Reply::NoAnswer => *self.unanswered.lock() = Some(Instant::now()),
            Reply::Absent => {}
        }
        Ok(None)
    }
}
