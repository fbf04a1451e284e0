//! Send and receive, alone and in batches.

use std::fmt;

use acl::{
    call,
    internal::{Call, prelude::*},
};
use cann_sys::{HcclSendRecvItem, HcclSendRecvType};
use hccl_records::Operation;
use smallvec::SmallVec;

use super::{
    Comm,
    issue::{Buffer, Target, checked_count},
    rounds::{INLINE, Rounds},
    rules::Kind,
};
use crate::{AnyView, AnyViewMut, Error, Result, Stream};

/// One send or receive of a [`Comm::send_recv`].
#[doc(alias = "HcclSendRecvItem")]
pub struct SendRecv<'a> {
    buffer: Buffer<'a>,
    peer: usize,
    sends: bool,
}

impl<'a> SendRecv<'a> {
    /// Sends `buffer` to `peer`.
    pub fn send(buffer: &'a (impl AnyView + ?Sized), peer: usize) -> Self {
        Self {
            buffer: Buffer::input(buffer),
            peer,
            sends: true,
        }
    }

    /// Fills `buffer` from `peer`.
    pub fn recv(buffer: &'a mut (impl AnyViewMut + ?Sized), peer: usize) -> Self {
        Self {
            buffer: Buffer::output(buffer),
            peer,
            sends: false,
        }
    }

    pub(super) fn to_c(&self) -> HcclSendRecvItem {
        HcclSendRecvItem {
            sendRecvType: if self.sends {
                HcclSendRecvType::HCCL_SEND
            } else {
                HcclSendRecvType::HCCL_RECV
            },
            buf: self.buffer.ptr(),
            count: self.buffer.len() as u64,
            dataType: self.buffer.span.data_type().to_c(),
            remoteRank: self.peer as u32,
        }
    }
}

impl fmt::Debug for SendRecv<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(if self.sends { "Send" } else { "Recv" })
            .field("buffer", &self.buffer.span)
            .field("peer", &self.peer)
            .finish()
    }
}

impl Comm {
    /// Sends `buffer` to `peer`, which must [`recv`](Self::recv) as many elements of the same type.
    ///
    /// The stream waits for that receive, so two ranks that both send first deadlock: swap data
    /// with [`send_recv`](Self::send_recv). A captured send pairs only with a captured receive.
    /// On Atlas A3 both ends must also have captured equally many calls, which the stages of a
    /// pipeline have not: there, capture `send_recv`.
    ///
    /// # Errors
    /// `InvalidInput` if `peer` is this rank or no rank, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclSend")]
    #[inline]
    pub fn send(
        &self,
        stream: &Stream,
        buffer: &(impl AnyView + ?Sized),
        peer: usize,
    ) -> Result<()> {
        self.transfer("send", stream, SendRecv::send(buffer, peer))
    }

    /// Fills `buffer` with what `peer` [sends](Self::send).
    ///
    /// # Errors
    /// `InvalidInput` if `peer` is this rank or no rank, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclRecv")]
    #[inline]
    pub fn recv(
        &self,
        stream: &Stream,
        buffer: &mut (impl AnyViewMut + ?Sized),
        peer: usize,
    ) -> Result<()> {
        self.transfer("recv", stream, SendRecv::recv(buffer, peer))
    }

    fn transfer(&self, name: &'static str, stream: &Stream, transfer: SendRecv<'_>) -> Result<()> {
        let buffer = &transfer.buffer;
        self.state.method(name, || {
            let t = self.check_buffer(Kind::Directed, "the buffer", buffer)?;
            let peer = self.peer("the peer", transfer.peer)?;
            if transfer.peer == self.rank() {
                return Err(Error::invalid(
                    "the peer is this rank itself; use `Stream::copy`, or `send_recv`",
                ));
            }
            let address = buffer.address(0);
            let sends = transfer.sends;
            let operation = if sends {
                Operation::Send
            } else {
                Operation::Recv
            };
            let record = Call::new(operation, buffer.data_type(), buffer.len()).with_peer(peer);
            // SAFETY: the buffer holds `count` elements of type `t`.
            let call = move |to: Target, count| unsafe {
                let buffer = address.raw();
                if sends {
                    call!(to.api, HcclSend(buffer, count, t, peer, to.comm, to.stream))
                } else {
                    call!(to.api, HcclRecv(buffer, count, t, peer, to.comm, to.stream))
                }
            };
            self.issue_counted(stream, &[buffer.operand], record, call)
        })
    }

    /// Sends and receives at once: the sends do not wait for the receives.
    ///
    /// Each peer must have all the counterparts in one `send_recv` of its own: HCCL never pairs
    /// this call with a plain [`send`](Self::send) or [`recv`](Self::recv). Transfers with one peer
    /// pair up in order, and a rank may pair them with itself. Empty ones are left out.
    ///
    /// # Errors
    /// `InvalidInput` if this rank's transfers with itself do not pair up, or if HCCL cannot connect
    /// to a peer because all batches with it so far were captured, and those of [any
    /// operation](Self#errors-of-operations).
    ///
    /// # Examples
    /// ```
    /// use hccl::SendRecv;
    ///
    /// let got = hccl::spawn(3, |comm| {
    ///     let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
    ///     let stream = comm.device().new_stream()?;
    ///     let (x, mut y) = (stream.upload(&[comm.rank() as u32])?, stream.zeros::<u32>(1)?);
    ///     comm.send_recv(&stream, &[SendRecv::send(&x, next), SendRecv::recv(&mut y, previous)])?;
    ///     stream.download(&y)
    /// })?;
    /// assert_eq!(got, [[2], [0], [1]]);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "HcclBatchSendRecv")]
    pub fn send_recv(&self, stream: &Stream, transfers: &[SendRecv<'_>]) -> Result<()> {
        self.state.method("send_recv", || {
            for transfer in transfers {
                self.check_buffer(Kind::Directed, "a buffer", &transfer.buffer)?;
                self.peer("a peer", transfer.peer)?;
                checked_count(transfer.buffer.len())?;
            }
            let moving = || transfers.iter().filter(|t| !t.buffer.span.is_empty());
            let own = |sends| {
                let own = moving().filter(move |t| t.peer == self.rank() && t.sends == sends);
                own.map(|t| (t.buffer.len(), t.buffer.span.data_type()))
            };
            if !own(true).eq(own(false)) {
                return Err(Error::invalid(
                    "this rank's sends to itself do not match its receives from itself; pair them \
                     in order, with equal lengths and types",
                ));
            }
            let operands: SmallVec<[_; INLINE]> = moving().map(|t| t.buffer.operand).collect();
            let rounds = Rounds::from_iter(moving().map(SendRecv::to_c));
            // SAFETY: each item describes all of a buffer, and names a rank of the group.
            unsafe { self.issue_batch(stream, &operands, &rounds, |_| Ok(())) }
        })
    }
}
