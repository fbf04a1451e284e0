//! One send or receive. As on hardware it is a rendezvous: a send ends only once it is received.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use cann_sys::ACL_ERROR_RT_AICPU_EXCEPTION;

use smallvec::SmallVec;

use super::{Call, Comm, Kind, copy::StoreMode, region::Post};
use crate::{
    error::{Fail, Result},
    memory::{Access, Span},
};

/// From this size the sender copies half, while the receiver copies the other.
const SHARED_BYTES: usize = 32 << 10;

/// The indices of the items of a batch that are under way.
pub(super) type ChainHeads = SmallVec<[u32; 4]>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum TransferPhase {
    Queued,
    Posted,
    Copied,
    Done,
}

#[derive(Clone)]
pub(crate) struct Transfer {
    /// A send or a receive, whose root is the peer.
    pub(crate) call: Call,
    pub(super) span: Span,
    /// Its sequence number among the messages between the two ranks, from 1, once it has started.
    pub(super) number: u64,
    /// In a batch, the next item with the same peer and direction.
    next: Option<u32>,
    phase: TransferPhase,
}

impl Transfer {
    /// # Safety
    /// `span` must hold `call.bytes()`, since that many bytes are copied without another check.
    #[inline]
    pub(crate) unsafe fn new(call: Call, span: Span) -> Self {
        Self {
            call,
            span,
            number: 0,
            next: None,
            phase: TransferPhase::Queued,
        }
    }

    #[inline]
    fn sends(&self) -> bool {
        self.call.kind == Kind::Send
    }

    pub(super) fn access(&self) -> Access {
        if self.sends() {
            self.span.read()
        } else {
            self.span.written()
        }
    }

    /// Chains the items of a batch that share a channel, and returns the first of each chain.
    pub(super) fn chain(batch: &mut [Self], size: u32) -> ChainHeads {
        let mut first = SmallVec::<[[Option<u32>; 2]; 16]>::from_elem([None; 2], size as usize);
        for (index, item) in batch.iter_mut().enumerate().rev() {
            item.call.is_batched = true;
            item.next =
                first[item.call.root as usize][usize::from(item.sends())].replace(index as u32);
        }
        first.into_iter().flatten().flatten().collect()
    }

    /// Returns whether the batch is over. Chains do not block each other.
    #[inline(never)]
    pub(super) fn poll_batch(
        batch: &mut [Self],
        heads: &mut ChainHeads,
        comm: &Comm,
    ) -> Result<bool> {
        // All are posted before any is copied, so that peers can start at once.
        heads
            .iter()
            .try_for_each(|&head| batch[head as usize].post(comm))?;
        let mut index = 0;
        while let Some(&head) = heads.get(index) {
            match (batch[head as usize].poll(comm)?, batch[head as usize].next) {
                (false, _) => index += 1,
                (true, Some(next)) => heads[index] = next,
                (true, None) => _ = heads.swap_remove(index),
            }
        }
        Ok(heads.is_empty())
    }

    /// This rank's post, and the peer's.
    #[inline]
    fn posts<'a>(&self, comm: &'a Comm) -> (&'a Post, &'a Post) {
        let (from, to) = if self.sends() {
            (comm.rank, self.call.root)
        } else {
            (self.call.root, comm.rank)
        };
        let [sender, receiver] = comm.region.channel(from, to, self.number);
        if self.sends() {
            (sender, receiver)
        } else {
            (receiver, sender)
        }
    }

    #[inline]
    fn post(&mut self, comm: &Comm) -> Result {
        if self.phase != TransferPhase::Queued {
            return Ok(());
        }
        self.span.check_live()?;
        let started = &comm.messages[self.call.root as usize][usize::from(self.sends())];
        self.number = started.load(Relaxed) + 1;
        self.phase = TransferPhase::Posted;
        started.store(self.number, Relaxed);
        let (own, _) = self.posts(comm);
        if self.sends() && self.span.bytes <= comm.region.channel_bytes() {
            // SAFETY: the span is mapped, and fits the payload.
            unsafe {
                StoreMode::Cached.copy(self.span.host, comm.region.payload(own), self.span.bytes)
            };
        }
        let offset = self.span.offset;
        own.publish(self.number, self.call.pack(), offset, offset);
        comm.region.rank_state(self.call.root).notifier.notify();
        Ok(())
    }

    #[inline(never)]
    pub(super) fn poll(&mut self, comm: &Comm) -> Result<bool> {
        self.post(comm)?;
        let (own, peer) = self.posts(comm);
        let bytes = self.span.bytes;
        // The receiver copies the bytes before this point, and the sender the rest.
        let split = if bytes < SHARED_BYTES {
            bytes
        } else {
            (bytes / 2).next_multiple_of(64)
        };
        let (mine, theirs) = if self.sends() {
            (split..bytes, 0..split)
        } else {
            (0..split, split..bytes)
        };
        if self.phase == TransferPhase::Posted && peer.number() == self.number {
            let other = peer.call();
            let shape = |call: &Call| (call.count, call.data_type, call.is_batched);
            if shape(&other) != shape(&self.call) {
                return Err(self.disagreement(comm, other));
            }
            if bytes <= comm.region.channel_bytes() {
                if !self.sends() {
                    // SAFETY: the sender has posted as many bytes as the span holds.
                    unsafe {
                        StoreMode::Cached.copy(comm.region.payload(peer), self.span.host, bytes)
                    };
                }
                self.phase = TransferPhase::Done;
            } else if mine.is_empty() {
                self.phase = TransferPhase::Copied;
            } else if let Some(remote) = comm
                .peer(self.call.root)?
                .at(peer.send.load(Relaxed), bytes)?
            {
                let (from, to) = if self.sends() {
                    (self.span.host, remote)
                } else {
                    (remote, self.span.host)
                };
                comm.working(|| {
                    // SAFETY: both buffers are mapped, and hold `bytes`.
                    unsafe {
                        StoreMode::for_total(2 * bytes).copy(
                            from.add(mine.start),
                            to.add(mine.start),
                            mine.len(),
                        )
                    };
                    Ok(())
                })?;
                own.done.store(self.number, Release);
                comm.region.rank_state(self.call.root).notifier.notify();
                self.phase = TransferPhase::Copied;
            }
        }
        if self.phase == TransferPhase::Copied
            && (theirs.is_empty() || peer.done.load(Acquire) == self.number)
        {
            self.phase = TransferPhase::Done;
        }
        Ok(self.phase == TransferPhase::Done)
    }

    #[cold]
    fn disagreement(&self, comm: &Comm, other: Call) -> Fail {
        let mut sides = [(comm.rank, self.call), (self.call.root, other)];
        sides.sort_by_key(|(_, call)| call.kind != Kind::Send);
        let [(from, send), (to, recv)] = sides;
        let number = self.number;
        let detail = match (send.is_batched, recv.is_batched) {
            (true, false) => "; only the send is in a batch, and a batch meets only a batch",
            (false, true) => "; only the receive is in a batch, and a batch meets only a batch",
            _ => "",
        };
        let message = format!(
            "ranks disagree on message #{number} from rank {from} to rank {to} of {comm}: \
             rank {from} called {send}, but rank {to} called {recv}{detail}"
        );
        Fail::new(ACL_ERROR_RT_AICPU_EXCEPTION, message)
    }

    /// The peer if this waits for it, and whether for its call rather than for its copying.
    pub(super) fn awaited(&self, comm: &Comm) -> Option<(u32, bool)> {
        if !matches!(self.phase, TransferPhase::Posted | TransferPhase::Copied) {
            return None;
        }
        let peer = self.posts(comm).1;
        let bytes = self.span.bytes;
        let posted = peer.number() == self.number;
        // The peer may have done all that this needs, and left, since the last poll.
        let copied = peer.done.load(Acquire) == self.number
            && (self.phase == TransferPhase::Copied || bytes < SHARED_BYTES);
        let satisfied = copied || (posted && bytes <= comm.region.channel_bytes());
        (!satisfied).then_some((self.call.root, !posted))
    }
}
