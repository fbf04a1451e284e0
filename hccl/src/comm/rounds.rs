//! Sends and receives, cut into the batches that HCCL takes.
//!
//! Its manual allows a batch one send to a peer, and one receive from it. So round `k` holds the
//! `k`th transfer of each peer and direction, and meets that peer's round `k`.

use acl::call;
use cann_sys::{HcclSendRecvItem, HcclSendRecvType};
use smallvec::SmallVec;

use super::issue::Target;
use crate::Result;

/// Up to this many transfers take no heap allocation.
pub(super) const INLINE: usize = 32;

/// The items by round, and within one by lane. So a round ends where the lanes stop rising.
pub(super) struct Rounds(SmallVec<[HcclSendRecvItem; INLINE]>);

// SAFETY: the items' pointers are device addresses, which the host never follows.
unsafe impl Send for Rounds {}

fn lane(item: &HcclSendRecvItem) -> (u32, bool) {
    let receives = item.sendRecvType == HcclSendRecvType::HCCL_RECV;
    (item.remoteRank, receives)
}

impl FromIterator<HcclSendRecvItem> for Rounds {
    fn from_iter<I: IntoIterator<Item = HcclSendRecvItem>>(items: I) -> Self {
        // The number is first an item's place in the list, and then its round.
        let mut numbered: SmallVec<[_; INLINE]> = items.into_iter().enumerate().collect();
        numbered.sort_unstable_by_key(|(place, item)| (lane(item), *place));
        for items in numbered.chunk_by_mut(|(_, a), (_, b)| lane(a) == lane(b)) {
            for (round, (number, _)) in items.iter_mut().enumerate() {
                *number = round;
            }
        }
        numbered.sort_unstable_by_key(|(round, item)| (*round, lane(item)));
        Self(numbered.iter().map(|&(_, item)| item).collect())
    }
}

impl Rounds {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// # Safety
    /// Each item must describe device memory that the stream keeps, and name a rank of the group.
    pub(super) unsafe fn enqueue(&mut self, to: Target) -> Result<()> {
        for round in self.0.chunk_by_mut(|a, b| lane(a) < lane(b)) {
            let items = round.as_mut_ptr();
            let count = round.len() as u32;
            // SAFETY: the caller vouches for the items, which HCCL reads before it returns.
            unsafe { call!(to.api, HcclBatchSendRecv(items, count, to.comm, to.stream)) }?;
        }
        Ok(())
    }
}
