//! Sends and receives, cut into the batches that HCCL takes.
//!
//! Its manual allows a batch one send to a peer, and one receive from it. So round `k` holds the
//! `k`th transfer of each peer and direction, and meets that peer's round `k`.

use std::iter;

use acl::{
    call,
    internal::{Call, RawHandle, prelude::*},
};
use cann_sys::{HcclSendRecvItem, HcclSendRecvType};
use hccl_records::Operation;
use smallvec::SmallVec;

use super::{Comm, connections::Signature, first_call::BATCH, issue::Target};
use crate::{DataType, Operand, Result, Stream};

/// Up to this many transfers take no heap allocation.
pub(super) const INLINE: usize = 32;

/// The items, sorted by round and then by channel. So a round ends where the channels stop rising.
#[derive(Clone)]
pub(super) struct Rounds(SmallVec<[HcclSendRecvItem; INLINE]>);

// SAFETY: the items' pointers are device addresses, which the host never follows.
unsafe impl Send for Rounds {}
// SAFETY: as above, and nothing is written through a shared reference.
unsafe impl Sync for Rounds {}

/// The peer and the direction.
fn channel(item: &HcclSendRecvItem) -> (u32, bool) {
    let receives = item.sendRecvType == HcclSendRecvType::HCCL_RECV;
    (item.remoteRank, receives)
}

impl FromIterator<HcclSendRecvItem> for Rounds {
    fn from_iter<I: IntoIterator<Item = HcclSendRecvItem>>(items: I) -> Self {
        // The number is first an item's index in the list, and then its round.
        let mut numbered: SmallVec<[_; INLINE]> = items.into_iter().enumerate().collect();
        numbered.sort_unstable_by_key(|(index, item)| (channel(item), *index));
        for items in numbered.chunk_by_mut(|(_, a), (_, b)| channel(a) == channel(b)) {
            for (round, (number, _)) in items.iter_mut().enumerate() {
                *number = round;
            }
        }
        numbered.sort_unstable_by_key(|(round, item)| (*round, channel(item)));
        Self(numbered.iter().map(|&(_, item)| item).collect())
    }
}

impl Rounds {
    /// # Safety
    /// Each item must describe device memory that the stream keeps, and name a rank of the group.
    unsafe fn enqueue(&self, to: Target) -> Result<()> {
        for round in self.0.chunk_by(|a, b| channel(a) < channel(b)) {
            let items = round.as_ptr().cast_mut();
            let count = round.len() as u32;
            // SAFETY: the caller vouches for the items, which HCCL only reads, before it returns.
            unsafe { call!(to.api, HcclBatchSendRecv(items, count, to.comm, to.stream)) }?;
        }
        Ok(())
    }
}

impl Comm {
    /// Queues `rounds`, and after them whatever `then` queues.
    ///
    /// # Safety
    /// Each item must describe device memory of `operands`, and name a rank of the group.
    pub(super) unsafe fn issue_batch(
        &self,
        stream: &Stream,
        operands: &[Operand<'_>],
        rounds: &Rounds,
        then: impl FnOnce(Target) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let target = self.target();
        let rank = self.rank() as u32;
        self.state.enqueue_with(stream, operands, |launcher| {
            let items = rounds.0.iter().filter(|item| item.remoteRank != rank);
            let signatures = items
                .clone()
                .map(|item| Signature::of_batch(item.remoteRank));
            let calls = items
                .enumerate()
                .map(|(index, item)| record_of(item).in_batch(index));
            let is_captured = launcher.is_captured();
            let call = move |rounds: &Rounds, stream| {
                let to = target(stream, is_captured);
                // SAFETY: the caller vouches for the items, and the stream keeps the operands.
                unsafe { rounds.enqueue(to) }?;
                then(to)
            };
            let known = &self.connections.batch_peers;
            if !self.may_connect(&launcher, signatures.clone()) {
                if !is_captured && rounds.0.iter().any(|item| item.remoteRank == rank) {
                    known.lock().add(false, iter::once(rank));
                }
                return launcher.call(calls, |stream| call(rounds, stream));
            }
            let peers = rounds.0.iter().map(|item| item.remoteRank);
            let is_tracked = self.rules.tracks_batch_peers();
            if is_tracked && !is_captured {
                known.lock().check(rank, peers.clone())?;
            }
            let is_first_capture = is_tracked && is_captured && !known.lock().has_captured();
            let empty = is_first_capture.then(|| self.empty_batch());
            let owned = rounds.clone();
            let call = move |stream| {
                if let Some(empty) = empty {
                    // SAFETY: its items have no elements, and name this rank.
                    unsafe { empty.enqueue(target(stream, is_captured)) }?;
                }
                call(&owned, stream)
            };
            let calls = Vec::from_iter(calls);
            let signatures = Vec::from_iter(signatures);
            self.make_first_call(launcher, BATCH, &calls, &signatures, call)?;
            known.lock().add(is_captured, peers);
            Ok(())
        })
    }

    /// A batch that moves nothing and has no peer. `batch_peers.rs` says why.
    fn empty_batch(&self) -> Rounds {
        let directions = [HcclSendRecvType::HCCL_SEND, HcclSendRecvType::HCCL_RECV];
        let item = |(direction, address): (_, RawHandle)| HcclSendRecvItem {
            sendRecvType: direction,
            buf: address.raw(),
            count: 0,
            dataType: DataType::I8.to_c(),
            remoteRank: self.rank() as u32,
        };
        directions
            .into_iter()
            .zip(self.placeholders)
            .map(item)
            .collect()
    }
}

fn record_of(item: &HcclSendRecvItem) -> Call {
    let (peer, receives) = channel(item);
    let operation = if receives {
        Operation::Recv
    } else {
        Operation::Send
    };
    let mut types = DataType::ALL.iter().copied();
    let data_type = types.find(|it| it.to_c() == item.dataType);
    let data_type = data_type.expect("each item is made from a buffer");
    Call::new(operation, data_type, item.count as usize).with_peer(peer)
}
