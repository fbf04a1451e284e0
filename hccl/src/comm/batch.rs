//! A batch of sends and receives that is checked once, and queued many times.

use std::ops::Range;

use cann_sys::HcclSendRecvItem;

use super::{Comm, SendRecv, issue::checked_count, point_to_point::send_batch};
use crate::{Dyn, Operand, Result, SharedBuffer, Stream};

/// Transfers with other ranks, out of one device buffer and into another.
pub(crate) struct Batch {
    send: SharedBuffer<Dyn>,
    recv: SharedBuffer<Dyn>,
    items: Items,
}

struct Items(Vec<HcclSendRecvItem>);

impl Items {
    fn as_mut_slice(&mut self) -> &mut [HcclSendRecvItem] {
        &mut self.0
    }
}

// SAFETY: the items' pointers are device addresses within the two buffers, which the host never
// follows.
unsafe impl Send for Items {}

impl Batch {
    pub(crate) fn new(send: &SharedBuffer<Dyn>, recv: &SharedBuffer<Dyn>) -> Self {
        Self {
            send: send.clone(),
            recv: recv.clone(),
            items: Items(Vec::new()),
        }
    }

    pub(crate) fn send(&mut self, part: Range<usize>, peer: usize) -> Result<()> {
        let item = SendRecv::send(&self.send.slice(part)?, peer).to_c();
        self.push(item)
    }

    pub(crate) fn recv(&mut self, part: Range<usize>, peer: usize) -> Result<()> {
        let item = SendRecv::recv(&mut self.recv.slice_mut(part)?, peer).to_c();
        self.push(item)
    }

    /// Both ends leave an empty transfer out.
    fn push(&mut self, item: HcclSendRecvItem) -> Result<()> {
        if checked_count(item.count as usize)? > 0 {
            self.items.0.push(item);
        }
        Ok(())
    }
}

impl Comm {
    /// [`send_recv`](Self::send_recv) with no allocation, however long the batch is.
    pub(crate) fn run_batch(&self, stream: &Stream, batch: &mut Batch) -> Result<()> {
        let Batch { send, recv, items } = batch;
        let operands = [Operand::input(send), Operand::output(recv)];
        self.method("send_recv", items.0.len(), || {
            // SAFETY: each item was made of a part of one of the operands.
            self.issue(stream, &operands, |to| unsafe {
                send_batch(to, items.as_mut_slice())
            })
        })
    }
}
