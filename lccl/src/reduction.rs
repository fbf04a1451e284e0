//! The collectives that combine the ranks' elements.

use acl::internal::Span;
use hccl::{
    AsView, AsViewMut, ElementOrDyn, Operand, ReduceOp, Result, Stream,
    internal::{arguments::span_of, prelude::*},
};
use hccl_records::Operation;

use crate::{
    Lccl,
    issue::{Buffers, record_of},
    rules::reduction_type,
};

impl Lccl {
    /// Combines every rank's `send`, element by element, into every rank's `recv` of equal length.
    ///
    /// It takes the sum, maximum or minimum of `i8`, `i16`, `i32`, `f16`, `bf16` or `f32`. The
    /// order of a sum varies from run to run, unless `LCCL_DETERMINISTIC` is 1.
    ///
    /// # Errors
    /// `InvalidInput` if the buffers differ in length or type, and `Unsupported` for another type
    /// or operator. It also fails as [every operation](Self#errors-of-every-operation) can.
    #[doc(alias = "LcclAllReduce")]
    #[inline]
    pub fn all_reduce<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.all_reduce_untyped(stream, &Buffers::new(send, recv), op)
    }

    pub(crate) fn all_reduce_untyped(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        op: ReduceOp,
    ) -> Result<()> {
        self.state.method("all_reduce", || {
            buffers.require_same_type_and_len()?;
            self.issue_all_reduce(stream, &buffers.operands, buffers.send, buffers.recv, op)
        })
    }

    /// [`all_reduce`](Self::all_reduce) within one buffer of less than 2 MiB, and without
    /// `LCCL_DETERMINISTIC`. LCCL's other kernels are not known to allow it.
    ///
    /// # Errors
    /// `Unsupported` outside those limits, and otherwise as [`all_reduce`](Self::all_reduce).
    pub fn all_reduce_in_place<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        buffer: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        let operand = Operand::in_place(buffer);
        let buffer = span_of(&operand);
        self.state.method("all_reduce", || {
            buffer.require_device("the buffer")?;
            self.rules.check_in_place(buffer.byte_len())?;
            if self.rules.in_place_needs_copy() {
                let c_type = reduction_type(buffer.data_type(), op)?;
                return self.all_reduce_from_copy(stream, operand, c_type, op);
            }
            self.issue_all_reduce(stream, &[operand], buffer, buffer, op)
        })
    }

    /// `send` and `recv` must be the memory of `operands`, and have one type and length.
    fn issue_all_reduce(
        &self,
        stream: &Stream,
        operands: &[Operand<'_>],
        send: Span<'_>,
        recv: Span<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        let c_type = reduction_type(send.data_type(), op)?;
        let piece = self.rules.max_all_reduce_bytes() / send.data_type().size();
        let record = record_of(Operation::AllReduce, send).with_reduction(op.to_record());
        // SAFETY: both buffers hold `send.len()` elements of `c_type`, and each piece lies within.
        self.issue(stream, operands, send, record, |target| unsafe {
            let mut start = 0;
            while start < send.len() {
                let count = piece.min(send.len() - start);
                target.all_reduce(send.ptr_at(start), recv.ptr_at(start), count, c_type, op)?;
                start += count;
            }
            Ok(())
        })
    }

    /// Combines every rank's `send`, and gives rank `i` the `i`th of [`size`](Self::size) equal
    /// parts in `recv`. Types and operators are those of [`all_reduce`](Self::all_reduce).
    ///
    /// It has no in-place form, since LCCL's would race.
    ///
    /// # Errors
    /// `InvalidInput` unless `send` is `size` times as long as `recv`. `Unsupported` for another
    /// type or operator, on 16 Ascend 910B2C, or for a `recv` of more than 2044 Mi elements on more
    /// than 8 ranks. It also fails as [every operation](Self#errors-of-every-operation) can.
    #[doc(alias = "LcclReduceScatter")]
    #[inline]
    pub fn reduce_scatter<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.reduce_scatter_untyped(stream, &Buffers::new(send, recv), op)
    }

    pub(crate) fn reduce_scatter_untyped(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        op: ReduceOp,
    ) -> Result<()> {
        self.state.method("reduce_scatter", || {
            let size = self.size();
            buffers.require_same_type()?;
            buffers.require_len_ratio((size, 1), format_args!("send needs {size} ranks x recv"))?;
            self.rules.check_reduce_scatter(buffers.recv.len())?;
            let c_type = reduction_type(buffers.send.data_type(), op)?;
            let record =
                record_of(Operation::ReduceScatter, buffers.recv).with_reduction(op.to_record());
            // SAFETY: `recv` holds `count` elements of type `c_type`, and `send` as many for each
            // rank.
            self.issue(
                stream,
                &buffers.operands,
                buffers.recv,
                record,
                |target| unsafe {
                    let send = buffers.send.as_ptr();
                    let recv = buffers.recv.as_ptr();
                    let op = op.to_c();
                    lcal!(
                        target.library,
                        LcclReduceScatter(
                            send,
                            recv,
                            target.count,
                            c_type,
                            op,
                            target.comm,
                            target.stream
                        )
                    )
                },
            )
        })
    }
}
