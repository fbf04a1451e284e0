//! A batch of sends and receives that is checked once, and queued many times.

use std::ops::Range;

use super::{Comm, SendRecv, issue::checked_count, rounds::Rounds};
use crate::{Dyn, Operand, Result, SharedBuffer, Stream};

/// Transfers with other ranks, out of one device buffer and into another.
pub(crate) struct Batch {
    send: SharedBuffer<Dyn>,
    recv: SharedBuffer<Dyn>,
    rounds: Box<Rounds>,
}

impl Batch {
    /// Each transfer is a part of its buffer, and a peer. Both ends leave an empty one out.
    pub(crate) fn new(
        send: SharedBuffer<Dyn>,
        sends: impl IntoIterator<Item = (Range<usize>, usize)>,
        recv: SharedBuffer<Dyn>,
        recvs: impl IntoIterator<Item = (Range<usize>, usize)>,
    ) -> Result<Self> {
        let mut items = Vec::new();
        for (part, peer) in sends {
            checked_count(part.len())?;
            items.push(SendRecv::send(&send.slice(part)?, peer).to_c());
        }
        for (part, peer) in recvs {
            checked_count(part.len())?;
            items.push(SendRecv::recv(&mut recv.slice_mut(part)?, peer).to_c());
        }
        let rounds = Box::new(items.into_iter().filter(|item| item.count > 0).collect());
        Ok(Self { send, recv, rounds })
    }
}

impl Comm {
    /// [`send_recv`](Self::send_recv) with no allocation, however long the batch is.
    pub(crate) fn run_batch(&self, stream: &Stream, batch: &mut Batch) -> Result<()> {
        let Batch { send, recv, rounds } = batch;
        let operands = [Operand::input(send), Operand::output(recv)];
        self.state.method("send_recv", || {
            // SAFETY: each item was made of a part of one of the operands.
            unsafe { self.issue_batch(stream, &operands, rounds, |_| Ok(())) }
        })
    }
}
