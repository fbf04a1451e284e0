//! What `hccl::spawn` and `lccl::spawn` have in common.

use std::{sync::Arc, time::Duration};

use acl::internal::{CommState, InitGuard, run_ranks};

use super::RankInfo;
use crate::{Device, Result};

/// Devices 0 to `size - 1`.
pub fn first_devices(size: usize) -> Result<Vec<Device>> {
    (0..size).map(Device::new).collect()
}

/// The ranks of a group of threads that is about to start, each with its device's init lock.
#[derive(Debug)]
pub struct ThreadRanks(Vec<(RankInfo, InitGuard)>);

impl ThreadRanks {
    /// Rank `i` will run on `devices[i]`.
    pub fn lock(devices: &[Device], timeout: Duration) -> Result<Self> {
        let guards = InitGuard::acquire_all(devices, timeout)?;
        let rank = |(rank, guard)| {
            let info = RankInfo::new(devices[rank], rank, devices.len(), timeout)?;
            Ok((info, guard))
        };
        let ranks = guards.into_iter().enumerate().map(rank);
        ranks.collect::<Result<_>>().map(Self)
    }

    /// Runs `init` and then `body` on a thread for each rank, as [`run_ranks`] does. `init` gives
    /// the rank's communicator, and that one's state.
    pub fn run<C, R: Send>(
        self,
        init: impl Fn(RankInfo, InitGuard) -> Result<(C, Arc<CommState>)> + Sync,
        body: impl Fn(C) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        run_ranks(self.0, |_, (info, guard), destroyed_last| {
            let (comm, state) = init(info, guard)?;
            *destroyed_last = Some(state);
            body(comm)
        })
    }
}
