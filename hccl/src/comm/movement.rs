//! The collectives that move equal parts between ranks.

use acl::{
    call,
    internal::{Call, RawHandle},
};
use cann_sys::{HcclSendRecvItem, HcclSendRecvType, aclrtMemcpyKind};
use hccl_records::Operation;
use std::ptr;

use super::{
    Comm,
    connections::Signature,
    issue::{Buffer, Operands, Target, checked_count},
    packing::OwnPart,
    rounds::Rounds,
    rules::Kind,
};
use crate::{AnyViewMut, AsView, AsViewMut, ElementOrDyn, Result, Stream};

impl Comm {
    /// Copies `root`'s `buffer` over every other rank's.
    ///
    /// # Errors
    /// `InvalidInput` if `root` is no rank, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclBroadcast")]
    #[inline]
    pub fn broadcast(
        &self,
        stream: &Stream,
        buffer: &mut (impl AnyViewMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.broadcast_of(stream, Buffer::in_place(buffer), root)
    }

    fn broadcast_of(&self, stream: &Stream, buffer: Buffer<'_>, root: usize) -> Result<()> {
        self.state.method("broadcast", || {
            let t = self.check_buffer(Kind::Directed, "the buffer", &buffer)?;
            let root = self.peer("the root", root)?;
            let address = buffer.address(0);
            let count = buffer.len();
            let record = Call::new(Operation::Broadcast, buffer.data_type(), count).with_peer(root);
            // SAFETY: the buffer holds `count` elements of type `t`.
            let call = move |to: Target, count| unsafe {
                call!(
                    to.api,
                    HcclBroadcast(address.raw(), count, t, root, to.comm, to.stream)
                )
            };
            self.issue_counted(stream, &[buffer.operand], record, call)
        })
    }

    /// Gives rank `i` the `i`th of [`size`](Self::size) equal parts of `root`'s `send`.
    ///
    /// Off the root, `send` is ignored and may be empty.
    ///
    /// # Errors
    /// `InvalidInput` unless the root's `send` is `size` times as long as `recv`, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclScatter")]
    #[inline]
    pub fn scatter<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let send = (root == self.rank()).then(|| Buffer::input(send));
        self.scatter_of(stream, send, Buffer::output(recv), root)
    }

    fn scatter_of(
        &self,
        stream: &Stream,
        send: Option<Buffer<'_>>,
        recv: Buffer<'_>,
        root: usize,
    ) -> Result<()> {
        self.state.method("scatter", || {
            let t = self.check_buffers(Kind::Directed, send.as_ref().unwrap_or(&recv), &recv)?;
            let root = self.peer("the root", root)?;
            if let Some(send) = &send {
                self.require_len_for_all("send", send, recv.len())?;
            }
            let from = send.map_or(RawHandle::new(ptr::null_mut()), |send| send.address(0));
            let into = recv.address(0);
            let count = recv.len();
            let record = Call::new(Operation::Scatter, recv.data_type(), count).with_peer(root);
            // With one rank, HCCL crashes in a captured scatter that is not the first.
            let own = send.filter(|_| self.size == 1);
            let own = own.map(|send| OwnPart::new((&send, 0), (&recv, 0), count));
            // SAFETY: `recv` holds `count` of type `t`, and the root's `send` as many for each
            // rank. Off the root, HCCL takes null.
            let call = move |to: Target, count| unsafe {
                if let Some(own) = own.filter(|_| to.is_captured) {
                    return own.copy(to);
                }
                call!(
                    to.api,
                    HcclScatter(from.raw(), into.raw(), count, t, root, to.comm, to.stream)
                )
            };
            self.issue_counted(stream, &Operands::new(send, recv), record, call)
        })
    }

    /// Puts rank `i`'s `send` into the `i`th of [`size`](Self::size) equal parts of `root`'s
    /// `recv`.
    ///
    /// Off the root, `recv` is ignored and may be empty. HCCL has no gather, so this is a
    /// [`send_recv`](Self::send_recv) and, on the root, a copy.
    ///
    /// # Errors
    /// `InvalidInput` unless the root's `recv` is `size` times as long as `send`, and those of [any
    /// operation](Self#errors-of-operations).
    #[inline]
    pub fn gather<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let recv = (root == self.rank()).then(|| Buffer::output(recv));
        self.gather_of(stream, Buffer::input(send), recv, root)
    }

    fn gather_of(
        &self,
        stream: &Stream,
        send: Buffer<'_>,
        recv: Option<Buffer<'_>>,
        root: usize,
    ) -> Result<()> {
        self.state.method("gather", || {
            let t = self.check_buffers(Kind::Directed, &send, recv.as_ref().unwrap_or(&send))?;
            self.peer("the root", root)?;
            if let Some(recv) = &recv {
                self.require_len_for_all("recv", recv, send.len())?;
            }
            let operands = Operands::new(recv, send);
            let count = checked_count(send.len())?;
            if count == 0 {
                return self.issue_nothing(stream, &operands);
            }
            let item = |kind, buf, peer: usize| HcclSendRecvItem {
                sendRecvType: kind,
                buf,
                count,
                dataType: t,
                remoteRank: peer as u32,
            };
            let Some(recv) = recv else {
                let own = item(HcclSendRecvType::HCCL_SEND, send.ptr(), root);
                let rounds = Rounds::from_iter([own]);
                // SAFETY: `send` holds `count` elements of type `t`.
                return unsafe { self.issue_batch(stream, &operands, &rounds, |_| Ok(())) };
            };
            let part = |rank| recv.address(rank * send.len());
            let rounds: Rounds = (0..self.size)
                .filter(|&rank| rank != root)
                .map(|rank| item(HcclSendRecvType::HCCL_RECV, part(rank).raw(), rank))
                .collect();
            let from = send.address(0);
            let into = part(root);
            let bytes = send.span.byte_len();
            let kind = aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_DEVICE;
            // SAFETY: the root's part of `recv` is as long as `send`.
            let copy_own = move |to: Target| unsafe {
                call!(
                    to.api,
                    aclrtMemcpyAsync(into.raw(), bytes, from.raw(), bytes, kind, to.stream)
                )
            };
            // SAFETY: `recv` holds a part as long as `send` for each rank.
            unsafe { self.issue_batch(stream, &operands, &rounds, copy_own) }
        })
    }

    /// Puts rank `i`'s `send` into the `i`th of [`size`](Self::size) equal parts of every `recv`.
    ///
    /// # Errors
    /// `InvalidInput` unless `recv` is `size` times as long as `send`, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclAllGather")]
    #[inline]
    pub fn all_gather<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        self.all_gather_of(stream, Some(Buffer::input(send)), Buffer::output(recv))
    }

    /// [`all_gather`](Self::all_gather) within one buffer, whose part for this rank is what it
    /// sends. That HCCL allows it is assumed.
    #[inline]
    pub fn all_gather_in_place(
        &self,
        stream: &Stream,
        buffer: &mut (impl AnyViewMut + ?Sized),
    ) -> Result<()> {
        self.all_gather_of(stream, None, Buffer::in_place(buffer))
    }

    /// Without `send`, it runs in place.
    pub(super) fn all_gather_of(
        &self,
        stream: &Stream,
        send: Option<Buffer<'_>>,
        recv: Buffer<'_>,
    ) -> Result<()> {
        let operands = Operands::new(send, recv);
        self.state.method("all_gather", || {
            let (send, start, count) = self.own_part("recv", &recv, &send)?;
            let t = self.check_buffers(Kind::Exchange, send, &recv)?;
            let from = send.address(start);
            let into = recv.address(0);
            let record = Call::new(Operation::AllGather, recv.data_type(), count);
            // SAFETY: `recv` holds `count` of type `t` for each rank, and `send` `count` from
            // `start`.
            let call = move |to: Target, count| unsafe {
                call!(
                    to.api,
                    HcclAllGather(from.raw(), into.raw(), count, t, to.comm, to.stream)
                )
            };
            self.issue_counted(stream, &operands, record, call)
        })
    }

    /// Puts the `j`th part of rank `i`'s `send` into the `i`th part of rank `j`'s `recv`. Both hold
    /// [`size`](Self::size) equal parts.
    ///
    /// # Errors
    /// `InvalidInput` unless the lengths are equal and a multiple of `size`, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclAlltoAll")]
    #[inline]
    pub fn all_to_all<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        self.all_to_all_of(stream, Buffer::input(send), Buffer::output(recv))
    }

    pub(super) fn all_to_all_of(
        &self,
        stream: &Stream,
        send: Buffer<'_>,
        recv: Buffer<'_>,
    ) -> Result<()> {
        self.state.method("all_to_all", || {
            let t = self.check_buffers(Kind::Exchange, &send, &recv)?;
            let count = self.part("send", &send)?;
            recv.require_len("recv", send.len(), format_args!("as many as send"))?;
            let from = send.address(0);
            let into = recv.address(0);
            let record = Call::new(Operation::AllToAll, recv.data_type(), count);
            // SAFETY: both buffers hold `count` elements of type `t` for each rank.
            let call = move |to: Target, count| unsafe {
                call!(
                    to.api,
                    HcclAlltoAll(
                        from.raw(),
                        count,
                        t,
                        into.raw(),
                        count,
                        t,
                        to.comm,
                        to.stream
                    )
                )
            };
            let operands = [send.operand, recv.operand];
            self.issue_counted(stream, &operands, record, call)
        })
    }

    /// Holds up the stream until every rank's stream has come this far. For the host to wait too,
    /// synchronize the stream.
    ///
    /// # Errors
    /// Those of [any operation](Self#errors-of-operations).
    #[doc(alias = "HcclBarrier")]
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        self.state.method("barrier", || {
            let record = Call::of(Operation::Barrier);
            // SAFETY: the call takes only the two handles.
            self.issue(stream, &[], record, Signature::of(&record), |to| unsafe {
                call!(to.api, HcclBarrier(to.comm, to.stream))
            })
        })
    }
}
