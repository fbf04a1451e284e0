//! A collective's steps: post the call, wait for every rank's, compare them, move the data.
//!
//! A small input is copied into the rank's slot in shared memory, and each rank then computes its
//! own result, so one exchange is enough. Larger inputs stay in the ranks' buffers (see `pieces`).

use std::sync::{
    Arc,
    atomic::Ordering::{Acquire, Relaxed},
};

use cann_sys::{ACL_ERROR_RT_AICPU_EXCEPTION, HcclDataType};

use super::{
    Call, Comm, Kind, Part, Route, Scaling,
    call::name_ranks,
    copy::{StoreMode::Cached, prefetch},
    pieces::{self, Pieces},
    region::{MAX_RANKS, SLOT_BYTES},
};
use crate::{
    error::{Fail, Result},
    memory::{Access, Span},
};

/// The most of a slot that is fetched ahead. More would crowd out the CPU's other misses.
const PREFETCHED_BYTES: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
enum CollectivePhase {
    Queued,
    /// The ranks below this one have posted.
    Gathering(u32),
    /// All ranks have posted. It holds the rank whose heap the last attempt could not map, if any.
    Working(Option<u32>),
    /// The pieces below this one are done.
    Finishing(u32),
}

/// A library's own step at the start of a collective, which also runs at each replay.
pub(crate) trait Prologue: Send + Sync {
    /// `send` is live. An error fails the collective.
    fn run(&self, send: &Span) -> Result;
}

#[derive(Clone)]
pub(crate) struct Collective {
    pub(crate) call: Call,
    send: Span,
    recv: Span,
    pub(crate) routes: Option<Arc<[Route]>>,
    scaling: Option<Arc<Scaling>>,
    pub(crate) prologue: Option<Arc<dyn Prologue>>,
    /// Its sequence number among the group's collectives, from 1, once it has started.
    pub(super) number: u64,
    phase: CollectivePhase,
}

impl Collective {
    /// # Safety
    /// The spans must have the lengths of [`Call::extents`], since peers access them unchecked.
    #[inline]
    pub(crate) unsafe fn even(call: Call, send: Span, recv: Span) -> Self {
        Self {
            call,
            send,
            recv,
            routes: None,
            scaling: None,
            prologue: None,
            number: 0,
            phase: CollectivePhase::Queued,
        }
    }

    /// # Safety
    /// There must be a route per rank, whose parts lie within the spans.
    pub(crate) unsafe fn uneven(call: Call, send: Span, recv: Span, routes: Arc<[Route]>) -> Self {
        Self {
            routes: Some(routes),
            // SAFETY: the routes replace the call's extents, and the caller vouches for them.
            ..unsafe { Self::even(call, send, recv) }
        }
    }

    pub(crate) fn barrier() -> Self {
        let call = Call::new(Kind::Barrier, HcclDataType::HCCL_DATA_TYPE_INT8, 0);
        // SAFETY: a barrier has no data.
        unsafe { Self::even(call, Span::EMPTY, Span::EMPTY) }
    }

    /// For a quantized all-reduce.
    pub(crate) fn scaled(self, scaling: Arc<Scaling>) -> Self {
        Self {
            scaling: Some(scaling),
            ..self
        }
    }

    pub(super) fn accesses(&self, mut visit: impl FnMut(Access)) {
        if let Some(scaling) = &self.scaling {
            visit(scaling.scale.read());
            visit(scaling.offset.read());
        }
        let whole = |span: &Span| Part {
            start: 0,
            bytes: span.bytes,
        };
        let even = [Route {
            send: whole(&self.send),
            recv: whole(&self.recv),
        }];
        for Route { send, recv } in self.routes.as_deref().unwrap_or(&even) {
            let both = [
                // SAFETY: by the contract of `uneven`, a route's parts lie within the spans.
                unsafe { self.send.part(send.start, send.bytes) }.read(),
                // SAFETY: as above.
                unsafe { self.recv.part(recv.start, recv.bytes) }.written(),
            ];
            both.into_iter()
                .filter(|access| access.span.bytes > 0)
                .for_each(&mut visit);
        }
    }

    /// Roughly how many bytes it moves.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.send.bytes.max(self.recv.bytes)
    }

    #[inline]
    fn fits_slot(&self, comm: &Comm) -> bool {
        self.routes.is_none()
            && !matches!(
                self.call.kind,
                Kind::AllReduceQuantized | Kind::AlltoAllStrided
            )
            && self.call.extents(self.call.root, comm.size).0 <= SLOT_BYTES
    }

    /// The bytes of a slot that are worth fetching ahead. Only two ranks with a CPU each gain.
    #[inline]
    fn prefetched_bytes(&self, comm: &Comm) -> usize {
        let gains = comm.size == 2 && comm.ranks_per_cpu == 1 && self.routes.is_none();
        match self.send.bytes {
            bytes @ ..=PREFETCHED_BYTES if gains => bytes,
            _ => 0,
        }
    }

    /// Takes its next slot out of the peer's cache while the call is still being queued.
    #[inline]
    pub(super) fn prefetch_own_slot(&self, comm: &Comm) {
        let region = &comm.region;
        let slot = region.slot(comm.rank, comm.collectives.load(Relaxed) + 1);
        prefetch::<true>(region.payload(slot), self.prefetched_bytes(comm));
    }

    /// Fetches the peer's input together with its post, rather than after it.
    #[inline]
    fn prefetch_peer_slot(&self, comm: &Comm) {
        if let bytes @ 1.. = self.prefetched_bytes(comm) {
            let slot = comm.region.slot(comm.rank ^ 1, self.number);
            prefetch::<false>(comm.region.payload(slot), bytes);
        }
    }

    #[inline]
    pub(super) fn poll(&mut self, comm: &Comm) -> Result<bool> {
        let region = &comm.region;
        let is_new = self.phase == CollectivePhase::Queued;
        if is_new {
            self.post(comm)?;
        }
        let number = self.number;
        if let CollectivePhase::Gathering(from) = self.phase {
            let absent =
                || (from..comm.size).find(|&rank| region.slot(rank, number).number() < number);
            // Read the peers' posts before the fence in `notify_if`, so that loading them overlaps
            // with storing this rank's post.
            let first_absent = absent();
            if is_new {
                region.header().notifier.notify_if(|| absent().is_none());
            }
            self.prefetch_peer_slot(comm);
            if let Some(absent) = first_absent {
                self.phase = CollectivePhase::Gathering(absent);
                return Ok(false);
            }
            self.compare(comm)?;
            if self.fits_slot(comm) {
                self.read_slots(comm)?;
                return Ok(true);
            }
            self.phase = CollectivePhase::Working(None);
        }
        if let CollectivePhase::Working(_) = self.phase {
            self.phase = match comm
                .working(|| Pieces::work(comm, &self.call, self.scaling.as_deref(), number))?
            {
                Some(unreachable) => CollectivePhase::Working(Some(unreachable)),
                None => CollectivePhase::Finishing(0),
            };
        }
        let CollectivePhase::Finishing(from) = self.phase else {
            return Ok(false);
        };
        let unfinished = (from..comm.size).find(|&piece| !pieces::is_done(comm, piece, number));
        self.phase = CollectivePhase::Finishing(unfinished.unwrap_or(comm.size));
        Ok(unfinished.is_none())
    }

    #[inline]
    fn post(&mut self, comm: &Comm) -> Result {
        self.send.check_live().and(self.recv.check_live())?;
        if let Some(scaling) = &self.scaling {
            scaling
                .scale
                .check_live()
                .and(scaling.offset.check_live())?;
        }
        if let Some(prologue) = &self.prologue {
            prologue.run(&self.send)?;
        }
        let region = &comm.region;
        let number = comm.collectives.load(Relaxed) + 1;
        comm.collectives.store(number, Relaxed);
        self.number = number;
        self.phase = CollectivePhase::Gathering(0);
        let slot = region.slot(comm.rank, number);
        let fits_slot = self.fits_slot(comm);
        // SAFETY: a slot's payload holds SLOT_BYTES, and a route per rank.
        unsafe {
            match &self.routes {
                Some(routes) => region
                    .payload(slot)
                    .cast::<Route>()
                    .copy_from(routes.as_ptr(), routes.len()),
                None if fits_slot => {
                    Cached.copy(self.send.host, region.payload(slot), self.send.bytes)
                }
                None if self.call.kind == Kind::AllReduceQuantized => {
                    let digest = self.scaling.as_deref().map_or(0, Scaling::digest);
                    region.payload(slot).cast::<u64>().write_unaligned(digest)
                }
                None => {}
            }
        }
        slot.publish(number, &self.call, self.send.offset, self.recv.offset);
        Ok(())
    }

    /// Fails if a rank has posted another call under this number.
    #[inline]
    pub(super) fn compare(&self, comm: &Comm) -> Result {
        let own = self.call.pack();
        let number = self.number;
        let slots = (0..comm.size).map(|rank| comm.region.slot(rank, number));
        if slots
            .filter(|slot| slot.number() == number)
            .all(|slot| slot.packed() == own)
        {
            Ok(())
        } else {
            Err(self.disagreement(comm))
        }
    }

    #[cold]
    fn disagreement(&self, comm: &Comm) -> Fail {
        let mut by_call: Vec<(Call, Vec<u32>)> = Vec::new();
        for rank in 0..comm.size {
            let slot = comm.region.slot(rank, self.number);
            if slot.number() == self.number {
                match by_call.iter_mut().find(|(call, _)| *call == slot.call()) {
                    Some((_, ranks)) => ranks.push(rank),
                    None => by_call.push((slot.call(), vec![rank])),
                }
            }
        }
        let by_call: Vec<_> = by_call
            .iter()
            .map(|(call, ranks)| format!("{} called {call}", name_ranks(ranks)))
            .collect();
        mismatch(comm, self.number, &by_call.join(", but "))
    }

    #[inline]
    fn read_slots(&self, comm: &Comm) -> Result {
        let call = &self.call;
        let bytes = self.call.bytes();
        let start = match call.kind {
            _ if self.recv.bytes == 0 => return Ok(()),
            Kind::ReduceScatter | Kind::Scatter | Kind::AlltoAll => comm.rank as usize * bytes,
            _ => 0,
        };
        let input = |rank| {
            comm.region
                .payload(comm.region.slot(rank, self.number))
                .wrapping_add(start)
        };
        // SAFETY: every rank has posted this call, so the slots hold its inputs and `recv` its
        // output.
        unsafe {
            if call.kind.reduces() && comm.size > 1 {
                // The inputs are copies, so the output can hold the partial results.
                let combine = pieces::kernel(call)?;
                let mut so_far = input(0);
                for rank in 1..comm.size {
                    combine(self.recv.host, so_far, input(rank), call.count as usize);
                    so_far = self.recv.host;
                }
            } else if call.kind.has_root() {
                Cached.copy(input(call.root), self.recv.host, bytes);
            } else {
                (0..comm.size).for_each(|rank| {
                    Cached.copy(
                        input(rank),
                        self.recv.host.add(rank as usize * bytes),
                        bytes,
                    )
                });
            }
        }
        Ok(())
    }

    /// The ranks that it waits for, and whether for their call rather than for their copying.
    pub(super) fn awaited(&self, comm: &Comm) -> Vec<(u32, bool)> {
        let ranks = 0..comm.size;
        let number = self.number;
        let worker = |piece: u32| match comm.region.rank_state(piece).claimed.0.load(Acquire) {
            claim if claim / u64::from(MAX_RANKS) == number => {
                (claim % u64::from(MAX_RANKS)) as u32
            }
            _ => piece,
        };
        match self.phase {
            CollectivePhase::Queued => Vec::new(),
            CollectivePhase::Gathering(_) => ranks
                .filter(|&rank| comm.region.slot(rank, number).number() < number)
                .map(|rank| (rank, true))
                .collect(),
            CollectivePhase::Working(unreachable) => {
                unreachable.map(|rank| (rank, false)).into_iter().collect()
            }
            CollectivePhase::Finishing(_) => ranks
                .filter(|&piece| !pieces::is_done(comm, piece, number))
                .map(|piece| (worker(piece), false))
                .collect(),
        }
    }
}

pub(super) fn mismatch(comm: &Comm, number: u64, how: &str) -> Fail {
    Fail::new(
        ACL_ERROR_RT_AICPU_EXCEPTION,
        format!("ranks disagree on collective #{number} of {comm}: {how}"),
    )
}
