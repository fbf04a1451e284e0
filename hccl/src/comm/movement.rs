//! The collectives that move equal parts between ranks.

use acl::call;
use cann_sys::{HcclSendRecvItem, HcclSendRecvType, aclrtMemcpyKind};

use super::{
    Comm,
    issue::{Buffer, Operands},
    rounds::Rounds,
    rules::Kind,
};
use crate::{AnyViewMut, AsView, AsViewMut, ElementOrDyn, Result, Stream};

impl Comm {
    /// Copies `root`'s `buffer` over every other rank's.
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
        self.state.method("broadcast", buffer.len(), || {
            let t = self.check_buffer(Kind::Directed, "the buffer", &buffer)?;
            let root = self.peer("the root", root)?;
            // SAFETY: the buffer holds `count` elements of type `t`.
            self.issue_counted(
                stream,
                &[buffer.operand],
                buffer.len(),
                |to, count| unsafe {
                    call!(
                        to.api,
                        HcclBroadcast(buffer.ptr(), count, t, root, to.comm, to.stream)
                    )
                },
            )
        })
    }

    /// Gives rank `i` the `i`th of [`size`](Self::size) equal parts of `root`'s `send`.
    ///
    /// Off the root, `send` is ignored and may be empty.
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
        self.state.method("scatter", recv.len(), || {
            let t = self.check_buffers(Kind::Directed, send.as_ref().unwrap_or(&recv), &recv)?;
            let root = self.peer("the root", root)?;
            if let Some(send) = &send {
                self.require_len_for_all("send", send, recv.len())?;
            }
            // SAFETY: `recv` holds `count` of type `t`, and the root's `send` as many for each
            // rank. Off the root, HCCL takes null.
            self.issue_counted(
                stream,
                &Operands::new(send, recv),
                recv.len(),
                |to, count| unsafe {
                    let send = send.map_or(std::ptr::null_mut(), |send| send.ptr());
                    call!(
                        to.api,
                        HcclScatter(send, recv.ptr(), count, t, root, to.comm, to.stream)
                    )
                },
            )
        })
    }

    /// Puts rank `i`'s `send` into the `i`th of [`size`](Self::size) equal parts of `root`'s
    /// `recv`.
    ///
    /// Off the root, `recv` is ignored and may be empty. HCCL has no gather, so this is a
    /// [`send_recv`](Self::send_recv) and, on the root, a copy.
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
        self.state.method("gather", send.len(), || {
            let t = self.check_buffers(Kind::Directed, &send, recv.as_ref().unwrap_or(&send))?;
            self.peer("the root", root)?;
            if let Some(recv) = &recv {
                self.require_len_for_all("recv", recv, send.len())?;
            }
            self.issue_counted(
                stream,
                &Operands::new(recv, send),
                send.len(),
                |to, count| {
                    let item = |kind, buf, peer: usize| HcclSendRecvItem {
                        sendRecvType: kind,
                        buf,
                        count,
                        dataType: t,
                        remoteRank: peer as u32,
                    };
                    let Some(recv) = recv else {
                        let own = item(HcclSendRecvType::HCCL_SEND, send.ptr(), root);
                        // SAFETY: `send` holds `count` elements of type `t`.
                        return unsafe { Rounds::from_iter([own]).enqueue(to) };
                    };
                    let part = |rank| recv.span.ptr_at(rank * send.len());
                    let mut items: Rounds = (0..self.size)
                        .filter(|&rank| rank != root)
                        .map(|rank| item(HcclSendRecvType::HCCL_RECV, part(rank), rank))
                        .collect();
                    let own = part(root);
                    let bytes = send.span.byte_len();
                    let direction = aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_DEVICE;
                    // SAFETY: `recv` holds a part as long as `send` for each rank.
                    unsafe {
                        items.enqueue(to)?;
                        call!(
                            to.api,
                            aclrtMemcpyAsync(own, bytes, send.ptr(), bytes, direction, to.stream)
                        )
                    }
                },
            )
        })
    }

    /// Puts rank `i`'s `send` into the `i`th of [`size`](Self::size) equal parts of every `recv`.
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
        self.state.method("all_gather", recv.len(), || {
            let (send, start, count) = self.own_part("recv", &recv, &send)?;
            let t = self.check_buffers(Kind::Exchange, send, &recv)?;
            // SAFETY: `recv` holds `count` of type `t` for each rank, and `send` `count` from
            // `start`.
            self.issue_counted(stream, &operands, count, |to, count| unsafe {
                let send = send.span.ptr_at(start);
                call!(
                    to.api,
                    HcclAllGather(send, recv.ptr(), count, t, to.comm, to.stream)
                )
            })
        })
    }

    /// Puts the `j`th part of rank `i`'s `send` into the `i`th part of rank `j`'s `recv`. Both hold
    /// [`size`](Self::size) equal parts.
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
        self.state.method("all_to_all", send.len(), || {
            let t = self.check_buffers(Kind::Exchange, &send, &recv)?;
            let count = self.part("send", &send)?;
            recv.require_len("recv", send.len(), format_args!("as many as send"))?;
            // SAFETY: both buffers hold `count` elements of type `t` for each rank.
            self.issue_counted(
                stream,
                &[send.operand, recv.operand],
                count,
                |to, count| unsafe {
                    let send = send.ptr();
                    let recv = recv.ptr();
                    call!(
                        to.api,
                        HcclAlltoAll(send, count, t, recv, count, t, to.comm, to.stream)
                    )
                },
            )
        })
    }

    /// Holds up the stream until every rank's stream has come this far. For the host to wait too,
    /// synchronize the stream.
    #[doc(alias = "HcclBarrier")]
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        self.state.method("barrier", 0, || {
            // SAFETY: the call takes only the two handles.
            self.issue(stream, &[], |to| unsafe {
                call!(to.api, HcclBarrier(to.comm, to.stream))
            })
        })
    }
}
