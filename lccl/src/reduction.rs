//! The collectives that combine the ranks' elements.

use acl::internal::Span;
use hccl::{
    AsView, AsViewMut, ElementOrDyn, Operand, ReduceOp, Result, Stream,
    internal::{arguments::span_of, prelude::*},
};

use crate::{Lccl, issue::Pair, rules::reduced_as};

impl Lccl {
    /// Combines every rank's `send`, element by element, into every rank's `recv` of equal length.
    ///
    /// It takes the sum, maximum or minimum of `i8`, `i16`, `i32`, `f16`, `bf16` or `f32`. The
    /// order of a sum varies from run to run, unless `LCCL_DETERMINISTIC` is 1.
    #[doc(alias = "LcclAllReduce")]
    #[inline]
    pub fn all_reduce<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.all_reduce_of(stream, &Pair::new(send, recv), op)
    }

    pub(crate) fn all_reduce_of(&self, stream: &Stream, pair: &Pair, op: ReduceOp) -> Result<()> {
        self.state.method("all_reduce", pair.send.len(), || {
            pair.alike()?;
            self.issue_all_reduce(stream, &pair.operands, pair.send, pair.recv, op)
        })
    }

    /// [`all_reduce`](Self::all_reduce) within one buffer of less than 2 MiB, and without
    /// `LCCL_DETERMINISTIC`. LCCL's other kernels are not known to allow it.
    pub fn all_reduce_in_place<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        buffer: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        let operand = Operand::in_place(buffer);
        let buffer = span_of(&operand);
        self.state.method("all_reduce", buffer.len(), || {
            buffer.require_device("the buffer")?;
            self.rules.in_place(buffer.byte_len())?;
            self.issue_all_reduce(stream, &[operand], buffer, buffer, op)
        })
    }

    /// `send` and `recv` are of `operands`, and of one type and length.
    fn issue_all_reduce(
        &self,
        stream: &Stream,
        operands: &[Operand<'_>],
        send: Span<'_>,
        recv: Span<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        let t = reduced_as(send.data_type(), op)?;
        // SAFETY: both buffers hold `count` elements of type `t`.
        self.issue(stream, operands, send, |to| unsafe {
            let send = send.as_ptr();
            let recv = recv.as_ptr();
            let op = op.to_c();
            lcal!(
                to.library,
                LcclAllReduce(send, recv, to.count, t, op, to.comm, to.stream)
            )
        })
    }

    /// Combines every rank's `send`, and gives rank `i` the `i`th of [`size`](Self::size) equal
    /// parts in `recv`. Types and operators are those of [`all_reduce`](Self::all_reduce).
    ///
    /// It has no in-place form, since LCCL's would race.
    #[doc(alias = "LcclReduceScatter")]
    #[inline]
    pub fn reduce_scatter<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.reduce_scatter_of(stream, &Pair::new(send, recv), op)
    }

    pub(crate) fn reduce_scatter_of(
        &self,
        stream: &Stream,
        pair: &Pair,
        op: ReduceOp,
    ) -> Result<()> {
        self.state.method("reduce_scatter", pair.send.len(), || {
            let size = self.size();
            pair.of_one_type()?;
            pair.fit((size, 1), format_args!("send needs {size} ranks x recv"))?;
            self.rules.every_peer_is_mapped("reduce-scatter")?;
            let t = reduced_as(pair.send.data_type(), op)?;
            // SAFETY: `recv` holds `count` elements of type `t`, and `send` as many for each rank.
            self.issue(stream, &pair.operands, pair.recv, |to| unsafe {
                let send = pair.send.as_ptr();
                let recv = pair.recv.as_ptr();
                let op = op.to_c();
                lcal!(
                    to.library,
                    LcclReduceScatter(send, recv, to.count, t, op, to.comm, to.stream)
                )
            })
        })
    }
}
