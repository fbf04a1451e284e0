//! A collective's steps: post the call, wait for every rank's, compare them, move the data.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed},
    },
};

use cann_sys::ACL_ERROR_RT_AICPU_EXCEPTION;

use super::{
    Call, Comm, Kernel, Plan,
    call::name_ranks,
    pieces::{self, Pieces},
    region::{MAX_RANKS, Slots},
};
use crate::error::{Fail, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum CollectivePhase {
    Queued,
    /// The ranks below this one have posted.
    Gathering(u32),
    /// All ranks have posted.
    Working,
    /// The last attempt could not map this rank's heap.
    Mapping(u32),
    /// The pieces below this one are done.
    Finishing(u32),
}

/// One run of a plan.
#[derive(Clone)]
pub(crate) struct Steps {
    plan: Arc<Plan>,
    /// Its sequence number among the group's collectives, from 1, once it has started.
    pub(super) number: u64,
    phase: CollectivePhase,
}

impl Deref for Steps {
    type Target = Plan;

    #[inline]
    fn deref(&self) -> &Plan {
        &self.plan
    }
}

impl Steps {
    #[inline]
    pub(super) fn of(plan: Arc<Plan>) -> Self {
        Self {
            plan,
            number: 0,
            phase: CollectivePhase::Queued,
        }
    }

    #[inline]
    pub(super) fn poll(&mut self, comm: &Comm) -> Result<bool> {
        let from = match self.phase {
            CollectivePhase::Queued => self.post(comm).map(|()| 0)?,
            CollectivePhase::Gathering(from) => from,
            _ => return self.poll_pieces(comm),
        };
        let slots = comm.region.slots(self.number);
        if let Some(absent) = slots.first_absent(from) {
            self.phase = CollectivePhase::Gathering(absent);
            return Ok(false);
        }
        if (0..comm.size).any(|rank| slots.post(rank).packed() != self.packed) {
            return Err(self.disagreement(comm));
        }
        if self.kernel.is_some() {
            Kernel::compare(comm, slots)?;
        }
        // The wait may have been long.
        self.check_live()?;
        if self.fits_slot {
            // SAFETY: every rank has posted this very call.
            unsafe { self.read_slots(comm, slots) }?;
            return self.finish();
        }
        self.phase = CollectivePhase::Working;
        self.poll_pieces(comm)
    }

    #[inline(never)]
    fn poll_pieces(&mut self, comm: &Comm) -> Result<bool> {
        let slots = comm.region.slots(self.number);
        let from = match self.phase {
            CollectivePhase::Finishing(from) => from,
            _ => match comm.working(|| Pieces::work(comm, &self.plan, slots))? {
                Some(unreachable) => {
                    self.phase = CollectivePhase::Mapping(unreachable);
                    return Ok(false);
                }
                None => 0,
            },
        };
        let unfinished = (from..comm.size).find(|&piece| !pieces::is_done(slots, piece));
        self.phase = CollectivePhase::Finishing(unfinished.unwrap_or(comm.size));
        unfinished.map_or_else(|| self.finish(), |_| Ok(false))
    }

    /// The last step, once this rank has its result.
    #[inline]
    fn finish(&self) -> Result<bool> {
        if let Some(kernel) = &self.kernel {
            kernel.finish(&self.call, &self.recv)?;
        }
        Ok(true)
    }

    #[inline]
    fn post(&mut self, comm: &Comm) -> Result {
        let plan = &*self.plan;
        plan.check_live()?;
        if let Some(kernel) = &plan.kernel {
            kernel.start(comm, &plan.call, &plan.send)?;
        }
        self.number = comm.next_collective();
        comm.collectives.store(self.number, Relaxed);
        self.phase = CollectivePhase::Gathering(0);
        let slots = comm.region.slots(self.number);
        // SAFETY: every rank has posted the call before this, so none still reads the one before
        // that.
        unsafe { plan.write_payload(slots.payload(comm.rank)) };
        let post = slots.post(comm.rank);
        if comm.ranks_per_cpu > 1 {
            post.cpu
                .store(rustix::thread::sched_getcpu() as u32, Relaxed);
        }
        post.publish(self.number, plan.packed, plan.send.offset, plan.recv.offset);
        plan.copy_own_part();
        // Read the peers' posts before the fence in `notify_if`, so that loading them overlaps with
        // storing this rank's post.
        let from = slots.first_absent(0).unwrap_or(comm.size);
        let notifier = &comm.region.header().notifier;
        notifier.notify_if(|| slots.first_absent(from).is_none());
        Ok(())
    }

    /// Fails if a rank has posted another call under this number.
    pub(super) fn compare(&self, comm: &Comm) -> Result {
        if posted(comm.region.slots(self.number)).all(|(_, call)| call.pack() == self.packed) {
            Ok(())
        } else {
            Err(self.disagreement(comm))
        }
    }

    #[cold]
    fn disagreement(&self, comm: &Comm) -> Fail {
        let mut by_call: Vec<(Call, Vec<u32>)> = Vec::new();
        for (rank, call) in posted(comm.region.slots(self.number)) {
            match by_call.iter_mut().find(|(known, _)| *known == call) {
                Some((_, ranks)) => ranks.push(rank),
                None => by_call.push((call, vec![rank])),
            }
        }
        let by_call: Vec<_> = by_call
            .iter()
            .map(|(call, ranks)| format!("{} called {call}", name_ranks(ranks)))
            .collect();
        mismatch(comm, self.number, &by_call.join(", but "))
    }

    /// The ranks that it waits for, and whether for their call rather than for their copying.
    pub(super) fn awaited(&self, comm: &Comm) -> Vec<(u32, bool)> {
        let ranks = 0..comm.size;
        let number = self.number;
        let slots = comm.region.slots(number);
        let worker = |piece: u32| match comm.region.rank_state(piece).claimed.0.load(Acquire) {
            claim if claim / u64::from(MAX_RANKS) == number => {
                (claim % u64::from(MAX_RANKS)) as u32
            }
            _ => piece,
        };
        match self.phase {
            CollectivePhase::Queued | CollectivePhase::Working => Vec::new(),
            CollectivePhase::Gathering(_) => ranks
                .filter(|&rank| slots.post(rank).number() < number)
                .map(|rank| (rank, true))
                .collect(),
            CollectivePhase::Mapping(rank) => vec![(rank, false)],
            CollectivePhase::Finishing(_) => ranks
                .filter(|&piece| !pieces::is_done(slots, piece))
                .map(|piece| (worker(piece), false))
                .collect(),
        }
    }
}

/// The ranks that have posted, with their calls.
fn posted(slots: Slots<'_>) -> impl Iterator<Item = (u32, Call)> {
    let posts = (0..slots.size).map(move |rank| (rank, slots.post(rank)));
    posts
        .filter(move |(_, post)| post.number() == slots.number)
        .map(|(rank, post)| (rank, post.call()))
}

pub(super) fn mismatch(comm: &Comm, number: u64, how: &str) -> Fail {
    Fail::new(
        ACL_ERROR_RT_AICPU_EXCEPTION,
        format!("ranks disagree on collective #{number} of {comm}: {how}"),
    )
}
