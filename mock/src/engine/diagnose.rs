//! Why an operation is stuck, and when to give up on it.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use cann_sys::ACL_ERROR_RT_TASK_TIMEOUT;

use super::{Action, Op, call::name_ranks};
use crate::{
    error::{Fail, Result},
    stream::Stall,
};

/// The most processes that one check probes for liveness.
const MAX_PROBES: usize = 64;
/// The most ranks whose state an error message describes.
const MAX_DESCRIBED: usize = 3;

impl Op {
    /// The ranks that it waits for, in order, and whether for their call rather than their copying.
    fn awaited(&self) -> Vec<(u32, bool)> {
        let mut awaited = match &self.action {
            Action::Collective(collective) => collective.awaited(&self.comm),
            _ => self
                .transfers()
                .iter()
                .filter_map(|item| item.awaited(&self.comm))
                .collect(),
        };
        awaited.sort_by_key(|&(rank, for_call)| (rank, !for_call));
        awaited.dedup_by_key(|(rank, _)| *rank);
        awaited
    }

    /// Tells the peers that the stream with this id, on which this operation is, is stuck.
    pub(crate) fn publish_stall(&self, stall: Stall, stream: u32) {
        let rank_state = self.comm.region.rank_state(self.comm.rank);
        if self.is_next() {
            rank_state.blocked_by.set(Some(stall));
        }
        if self.comm.last_stream.load(Relaxed) == stream {
            rank_state.last_stream_stall.set(Some(stall));
        }
    }

    /// Fails if the operation can never end or is out of time. Otherwise returns the stalls that
    /// must end before it can.
    pub(crate) fn check_progress(&mut self) -> Result<Vec<Stall>> {
        let stuck = self.stuck_since.get_or_insert_with(Instant::now).elapsed();
        self.check_peers(stuck).map_err(|cause| self.fail(cause))
    }

    fn check_peers(&self, stuck: std::time::Duration) -> Result<Vec<Stall>> {
        let comm = &self.comm;
        let awaited = self.awaited();
        let blocked_by = |rank| comm.region.rank_state(rank).blocked_by.get();
        self.check_not_destroyed()?;
        if !self.is_next() {
            return Ok(blocked_by(comm.rank).into_iter().collect());
        }
        if let Action::Collective(collective) = &self.action {
            collective.compare(comm)?;
        }
        // Each waiting rank probes only some peers, and starts at a different one each time, so
        // that together they cover all.
        let waiting = (comm.size as usize).saturating_sub(awaited.len()).max(1);
        let probes = (awaited.len().div_ceil(waiting) + 3)
            .min(MAX_PROBES)
            .min(awaited.len());
        let first = (comm.rank as usize + stuck.subsec_micros() as usize) % awaited.len().max(1);
        let asked = awaited.iter().cycle().skip(first).take(probes);
        let lost = asked
            .filter_map(|&(rank, _)| Some((rank, comm.check_present(rank).err()?)))
            .next();
        let stalls: Vec<_> = awaited
            .iter()
            .filter_map(|&(rank, _)| Some((rank, blocked_by(rank)?)))
            .collect();
        // A rank may have done its part just before it left or got stuck, so check again.
        let awaited = self.awaited();
        if let Some((rank, loss)) = lost
            && awaited.iter().any(|&(other, _)| other == rank)
        {
            let message = format!(
                "{} while rank {} waited for it in {self}",
                loss.message(),
                comm.rank
            );
            return Err(Fail::new(loss.code(), message));
        }
        if let Some(timeout) = comm
            .options
            .timeout
            .filter(|&timeout| stuck >= timeout && !awaited.is_empty())
        {
            let message = format!("timed out after {timeout:?}: {}", self.explain());
            return Err(Fail::new(ACL_ERROR_RT_TASK_TIMEOUT, message));
        }
        let still_needed = |(rank, stall)| {
            awaited
                .binary_search(&(rank, true))
                .is_ok()
                .then_some(stall)
        };
        Ok(stalls.into_iter().filter_map(still_needed).collect())
    }

    /// What the operation waits for, as a clause.
    pub(crate) fn explain(&self) -> String {
        let rank = self.comm.rank;
        let awaited = self.awaited();
        let ranks: Vec<_> = awaited.iter().map(|&(rank, _)| rank).collect();
        if ranks.is_empty() {
            let state = if self.is_next() {
                "is running"
            } else {
                "waits for earlier calls on another stream, before"
            };
            return format!("rank {rank} {state} {self}");
        }
        let descriptions = awaited
            .iter()
            .take(MAX_DESCRIBED)
            .map(|&(rank, for_call)| self.describe(rank, for_call));
        format!(
            "rank {rank} waits for {} in {self}; {}",
            name_ranks(&ranks),
            descriptions.collect::<Vec<_>>().join("; ")
        )
    }

    fn describe(&self, rank: u32, for_call: bool) -> String {
        let region = &self.comm.region;
        let rank_state = self.comm.region.rank_state(rank);
        let who = match rank_state.pid.load(Relaxed) {
            0 => return format!("rank {rank} has not created the communicator"),
            pid => format!("rank {rank} (process {pid})"),
        };
        if !for_call {
            return format!("{who} made the call, but has not finished copying");
        }
        let stuck = [&rank_state.blocked_by, &rank_state.last_stream_stall]
            .into_iter()
            .find_map(|stall| stall.get()?.text());
        let [even, odd] = [0, 1].map(|parity| region.slots(parity).post(rank));
        let last = if even.number() > odd.number() {
            even
        } else {
            odd
        };
        match (stuck, last.number()) {
            (Some(stuck), _) => format!("{who} is itself stuck: {stuck}"),
            (None, 0) => format!("{who} has not made the call"),
            (None, number) => format!(
                "{who} has not made the call, and its last collective was #{number}, {}",
                last.call()
            ),
        }
    }
}
