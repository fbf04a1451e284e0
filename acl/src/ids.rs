//! The two ways of numbering a device.

use std::fmt;

/// A device's index in this process: what `aclrtSetDevice` takes.
///
/// Indexes always run from 0. A container or `ASCEND_RT_VISIBLE_DEVICES` renumbers the cards, so
/// this is in general not the [`PhysicalId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogicalId(pub usize);

/// A card's number in its server: what `npu-smi` shows and rank tables hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PhysicalId(pub u32);

impl fmt::Display for LogicalId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for PhysicalId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
