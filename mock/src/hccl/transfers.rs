//! Send, receive, and batches of them.

use std::ffi::c_void;

use cann_sys::*;

use super::{Communicator, group, invalid, unsupported};
use crate::{
    engine::{Action, Call, Kind, Transfer},
    entry::{Bind, In},
    error::Result,
    platform::Chip,
    settings::settings,
};

pub(super) fn install(api: &mut Api) {
    api.HcclSend(|buffer, count, data_type, root, comm, stream| {
        single(
            Call {
                root,
                ..Call::new(Kind::Send, data_type, count)
            },
            buffer,
            comm,
            stream,
        )
    });
    api.HcclRecv(|buffer, count, data_type, root, comm, stream| {
        single(
            Call {
                root,
                ..Call::new(Kind::Recv, data_type, count)
            },
            buffer,
            comm,
            stream,
        )
    });
    api.HcclBatchSendRecv(batch);
}

#[inline]
fn checked(communicator: &Communicator, call: Call, buffer: *mut c_void) -> Result<Transfer> {
    communicator.check(&call)?;
    communicator.require_peer_access(call.root)?;
    let span = communicator.buffer("the buffer", buffer, call.bytes(), &call)?;
    // SAFETY: the span was just made with the call's bytes.
    Ok(unsafe { Transfer::new(call, span) })
}

#[inline]
fn single(call: Call, buffer: *mut c_void, comm: HcclComm, stream: aclrtStream) -> Result {
    if call.count == 0 {
        return Ok(());
    }
    let communicator = Communicator::get(comm)?;
    let stream = communicator.stream(stream)?;
    let transfer = checked(&communicator, call, buffer)?;
    // A group call makes a batch of them, but the 950 has refused by then.
    let joins_batch = group::is_open() && settings().chip != Chip::A950;
    if call.root == communicator.comm.rank && !joins_batch {
        return Err(unsupported(format!(
            "rank {} names itself; only a batch can do that",
            call.root
        )));
    }
    communicator.submit(&stream, Action::Transfer(Box::new(transfer)))
}

fn batch(items: In<HcclSendRecvItem>, count: u32, comm: HcclComm, stream: aclrtStream) -> Result {
    let communicator = Communicator::get(comm)?;
    let stream = communicator.stream(stream)?;
    let mut batch = Vec::with_capacity(count as usize);
    // SAFETY: the array holds `count` items.
    for (index, item) in unsafe { items.array(count as usize) }.iter().enumerate() {
        let kind = match item.sendRecvType {
            HcclSendRecvType::HCCL_SEND => Kind::Send,
            HcclSendRecvType::HCCL_RECV => Kind::Recv,
            _ => {
                return Err(invalid(format!(
                    "item {index} is neither a send nor a receive"
                )));
            }
        };
        let call = Call {
            root: item.remoteRank,
            ..Call::new(kind, item.dataType, item.count)
        };
        let transfer = checked(&communicator, call, item.buf)
            .map_err(|fail| fail.about(format_args!("item {index}")))?;
        batch.extend((item.count > 0).then_some(transfer));
    }
    require_own_pairs(&batch, communicator.comm.rank)?;
    if batch.is_empty() {
        if count > 0 && stream.is_capturing() {
            communicator.comm.note_empty_captured_batch();
        }
        return Ok(());
    }
    communicator.submit(&stream, Action::Batch(batch))
}

/// Each send of a batch to its own `rank` needs a receive in that batch.
pub(super) fn require_own_pairs(batch: &[Transfer], rank: u32) -> Result {
    let own = |kind| {
        batch
            .iter()
            .filter(|item| (item.call.kind, item.call.root) == (kind, rank))
            .count()
    };
    let sends = own(Kind::Send);
    let receives = own(Kind::Recv);
    if sends != receives {
        return Err(invalid(format!(
            "the batch has {sends} sends to its own rank, but {receives} receives from it"
        )));
    }
    Ok(())
}
