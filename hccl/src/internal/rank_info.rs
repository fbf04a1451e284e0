//! What a rank knows of itself before its communicator exists.

use std::time::Duration;

use acl::internal::prelude::*;

use crate::{Device, Error, Result};

/// A rank of a group that is being made.
#[derive(Clone, Copy, Debug)]
pub struct RankInfo {
    /// The device that it runs on.
    pub device: Device,
    /// Its number.
    pub rank: usize,
    /// The number of ranks: above `rank`, and within `u32`.
    pub size: usize,
    /// The deadline of each step of set-up and teardown.
    pub timeout: Duration,
}

impl RankInfo {
    /// Fails as [`require_rank`] does.
    pub fn new(device: Device, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        require_rank(rank, size)?;
        Ok(Self {
            device,
            rank,
            size,
            timeout,
        })
    }

    /// Adds the rank and the device to an error.
    pub fn tag_error(&self, error: Error) -> Error {
        error.on_rank(self.rank).on_device(self.device.logical_id())
    }
}

/// Fails unless a group of `size` has a rank `rank`.
pub fn require_rank(rank: usize, size: usize) -> Result<()> {
    if rank >= size || u32::try_from(size).is_err() {
        return Err(Error::invalid(format!(
            "there is no rank {rank} in a group of {size}; ranks are numbered from 0"
        )));
    }
    Ok(())
}
