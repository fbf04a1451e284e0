//! The memory that a link reaches at its two ends, against which each transfer is checked.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use acl::{Chip, Device, internal::prelude::*};

use super::{
    Path,
    catalog::{MemoryRange, MemoryRanges},
    paged::Layers,
    plan::Direction,
    registry::Registration,
    steps::Steps,
    tiles::{BlockLists, BlockPlan},
};
use crate::{Error, ErrorKind, Result};

pub(super) struct LinkMemory {
    pub(super) device: Device,
    pub(super) path: Path,
    pub(super) local: MemoryRanges,
    pub(super) remote: MemoryRanges,
    /// Those of `local`, in order of address.
    pub(super) registrations: Vec<Arc<Registration>>,
    /// 0 if the link has no staging.
    pub(super) staging_len: usize,
}

impl LinkMemory {
    pub(super) fn local_range(&self, bytes: &Range<usize>) -> Result<&MemoryRange> {
        self.local.containing(bytes).ok_or_else(|| {
            Error::invalid(format!(
                "the local memory {:#x}..{:#x} lies in no region of this link; register its \
                 buffer, and give the region to the builder before connecting",
                bytes.start, bytes.end
            ))
        })
    }

    /// Refuses local memory that is not bound, and host memory that the path does not reach.
    pub(super) fn require_reachable(
        &self,
        ours: &Range<usize>,
        theirs: &Range<usize>,
        name: &str,
    ) -> Result<()> {
        let local_host = self.local_range(ours)?.host;
        let remote_host = self.remote.is_host(theirs);
        let what = match self.path {
            Path::Hccs if remote_host => format!("the peer's host memory {name:?}"),
            Path::Hccs if local_host && self.device.chip() != Some(Chip::A3) => {
                "local host memory on this chip".into()
            }
            _ => return Ok(()),
        };
        let message = format!(
            "this link runs over HCCS, which does not reach {what}; use device memory, or set \
             HCCL_INTRA_ROCE_ENABLE=1 at both ends"
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// A plan of which each tile lies in one region at each end.
    pub(super) fn plan(
        &self,
        direction: Direction,
        local: &Layers,
        remote: &Layers,
        lists: &BlockLists,
    ) -> Result<BlockPlan> {
        let is_one_region = |ours: &_, theirs: &_| {
            self.local.containing(ours).is_some() && self.remote.containing(theirs).is_some()
        };
        let plan = BlockPlan::new(direction, local, remote, lists, is_one_region)?;
        for [ours, theirs] in plan.ranges() {
            self.require_reachable(ours, theirs, &remote.name)?;
        }
        Ok(plan)
    }

    pub(super) fn steps(&self, plan: BlockPlan) -> Steps {
        // An operator reaches no host memory.
        let is_on_host = plan.ranges().any(|[ours, _]| self.local.is_host(ours));
        let staging_len = if is_on_host { 0 } else { self.staging_len };
        Steps::new(plan.into_tiles(), staging_len)
    }

    /// The distinct local regions in which `ranges` lie.
    pub(super) fn registrations<'a>(
        &self,
        ranges: impl Iterator<Item = &'a Range<usize>>,
    ) -> Vec<Arc<Registration>> {
        let all = &self.registrations;
        let index =
            |bytes: &Range<usize>| all.partition_point(|it| it.memory.bytes.end <= bytes.start);
        let indices = BTreeSet::from_iter(ranges.map(index));
        Vec::from_iter(
            indices
                .into_iter()
                .filter_map(|index| all.get(index).cloned()),
        )
    }
}
