//! The collectives that combine the ranks' elements.

use acl::{call, internal::Call};
use hccl_records::Operation;

use super::{
    Comm, ReduceOp,
    issue::{Buffer, Operands},
    rules::Kind,
};
use crate::{AsView, AsViewMut, ElementOrDyn, Result, Stream, internal::prelude::*};

impl Comm {
    /// Combines every rank's `send`, element by element, into every rank's `recv` of equal length.
    ///
    /// # Errors
    /// `InvalidInput` if the lengths differ, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclAllReduce")]
    #[inline]
    pub fn all_reduce<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.all_reduce_of(stream, Some(Buffer::input(send)), Buffer::output(recv), op)
    }

    /// [`all_reduce`](Self::all_reduce) within one buffer. That HCCL allows it is assumed: it does
    /// not check, and its manual makes no promise.
    #[inline]
    pub fn all_reduce_in_place<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        buffer: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.all_reduce_of(stream, None, Buffer::in_place(buffer), op)
    }

    /// Without `send`, it runs in place.
    #[inline]
    pub(super) fn all_reduce_of(
        &self,
        stream: &Stream,
        send: Option<Buffer<'_>>,
        recv: Buffer<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        let operands = Operands::new(send, recv);
        let send = send.unwrap_or(recv);
        self.state.method("all_reduce", || {
            let t = self.check_buffers(Kind::AllReduce(op), &send, &recv)?;
            recv.require_len("recv", send.len(), format_args!("as many as send"))?;
            let from = send.address(0);
            let into = recv.address(0);
            let record = Call::new(Operation::AllReduce, recv.data_type(), recv.len())
                .with_reduction(op.to_record());
            let op = op.to_c();
            // SAFETY: both buffers hold `count` elements of type `t`.
            self.issue_counted(stream, &operands, record, move |to, count| unsafe {
                call!(
                    to.api,
                    HcclAllReduce(from.raw(), into.raw(), count, t, op, to.comm, to.stream)
                )
            })
        })
    }

    /// Combines every rank's `send`, element by element, into `root`'s `recv`.
    ///
    /// HCCL needs a `recv` as long as `send` on every rank. Off the root, its contents are
    /// unspecified afterwards.
    ///
    /// # Errors
    /// `InvalidInput` if the lengths differ or `root` is no rank, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclReduce")]
    #[inline]
    pub fn reduce<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.reduce_of(
            stream,
            Some(Buffer::input(send)),
            Buffer::output(recv),
            op,
            root,
        )
    }

    /// [`reduce`](Self::reduce) within one buffer, whose contents are unspecified afterwards off
    /// the root. That HCCL allows it is assumed.
    #[inline]
    pub fn reduce_in_place<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        buffer: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.reduce_of(stream, None, Buffer::in_place(buffer), op, root)
    }

    fn reduce_of(
        &self,
        stream: &Stream,
        send: Option<Buffer<'_>>,
        recv: Buffer<'_>,
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        let operands = Operands::new(send, recv);
        let send = &send.unwrap_or(recv);
        self.state.method("reduce", || {
            let t = self.check_buffers(Kind::Reduce(op), send, &recv)?;
            let root = self.peer("the root", root)?;
            let why = format_args!("as many as send, on every rank");
            recv.require_len("recv", send.len(), why)?;
            let from = send.address(0);
            let into = recv.address(0);
            let record = Call::new(Operation::Reduce, recv.data_type(), recv.len())
                .with_reduction(op.to_record())
                .with_peer(root);
            let op = op.to_c();
            // SAFETY: both buffers hold `count` elements of type `t`.
            self.issue_counted(stream, &operands, record, move |to, count| unsafe {
                call!(
                    to.api,
                    HcclReduce(
                        from.raw(),
                        into.raw(),
                        count,
                        t,
                        op,
                        root,
                        to.comm,
                        to.stream
                    )
                )
            })
        })
    }

    /// Combines every rank's `send`, and gives rank `i` the `i`th of [`size`](Self::size) equal
    /// parts in `recv`.
    ///
    /// # Errors
    /// `InvalidInput` unless `send` is `size` times as long as `recv`, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclReduceScatter")]
    #[inline]
    pub fn reduce_scatter<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.reduce_scatter_of(stream, Buffer::input(send), Some(Buffer::output(recv)), op)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) within one buffer: the result replaces this rank's
    /// part, and the other parts are unspecified afterwards. That HCCL allows it is assumed.
    #[inline]
    pub fn reduce_scatter_in_place<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        buffer: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.reduce_scatter_of(stream, Buffer::in_place(buffer), None, op)
    }

    /// Without `recv`, it runs in place.
    pub(super) fn reduce_scatter_of(
        &self,
        stream: &Stream,
        send: Buffer<'_>,
        recv: Option<Buffer<'_>>,
        op: ReduceOp,
    ) -> Result<()> {
        let operands = Operands::new(recv, send);
        self.state.method("reduce_scatter", || {
            let (recv, start, count) = self.own_part("send", &send, &recv)?;
            let t = self.check_buffers(Kind::AllReduce(op), &send, recv)?;
            let from = send.address(0);
            let into = recv.address(start);
            let record = Call::new(Operation::ReduceScatter, recv.data_type(), count)
                .with_reduction(op.to_record());
            let op = op.to_c();
            // SAFETY: `send` holds `count` of type `t` for each rank, and `recv` `count` from
            // `start`.
            self.issue_counted(stream, &operands, record, move |to, count| unsafe {
                call!(
                    to.api,
                    HcclReduceScatter(from.raw(), into.raw(), count, t, op, to.comm, to.stream)
                )
            })
        })
    }
}
