//! A collective that is a kernel of LCCL, which has steps of its own and a number for each call.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Call, Comm, region::Slots, steps::mismatch};
use crate::{error::Result, memory::Span};

/// The library's steps around a collective, which also run at each replay.
pub(crate) trait KernelHooks: Send + Sync {
    /// Gives the number that the kernel waits for. `send` is live. An error fails the collective.
    fn start(&self, call: &Call, cores: u32, number: i64, send: &Span) -> Result<i64>;

    /// `recv` is live, and holds the result.
    fn finish(&self, call: &Call, cores: u32, recv: &Span);
}

pub(crate) struct Kernel {
    pub(crate) hooks: Arc<dyn KernelHooks>,
    pub(crate) cores: u32,
    /// The number that the host gave it.
    pub(crate) number: i64,
}

impl Kernel {
    /// Call it before the rank posts `call` as its next collective.
    pub(super) fn start(&self, comm: &Comm, call: &Call, send: &Span) -> Result {
        let number = self.hooks.start(call, self.cores, self.number, send)?;
        let post = comm.region.slots(comm.next_collective()).post(comm.rank);
        post.kernel_number.store(number, Relaxed);
        Ok(())
    }

    pub(super) fn finish(&self, call: &Call, recv: &Span) -> Result {
        recv.check_live()?;
        self.hooks.finish(call, self.cores, recv);
        Ok(())
    }

    /// Fails if the ranks, which must all have posted, wait for different numbers.
    pub(super) fn compare(comm: &Comm, slots: Slots<'_>) -> Result {
        let number = |rank| slots.post(rank).kernel_number.load(Relaxed);
        let Some(rank) = (1..comm.size).find(|&rank| number(rank) != number(0)) else {
            return Ok(());
        };
        let how = format!(
            "LCCL counts it as call {} on rank 0, but {} on rank {rank}, so its kernels would wait \
             for ever",
            number(0),
            number(rank)
        );
        Err(mismatch(comm, slots.number, &how))
    }
}
