//! The collectives whose parts differ in length.
//!
//! They are called even with nothing to move, since the peers may have something.

use acl::{
    call,
    internal::{Call, RawHandle},
};
use hccl_records::Operation;
use smallvec::SmallVec;

use super::{
    Comm, CountMatrix, ReduceOp, Splits,
    connections::Signature,
    issue::{Buffer, wrong_length},
    packing::{OwnPart, Side, address_of},
    rules::Kind,
};
use crate::{
    AsView, AsViewMut, DataType, ElementOrDyn, Error, Operand, Result, Stream, internal::prelude::*,
};

impl Comm {
    /// Puts rank `i`'s `send` into part `i` of every `recv`, and leaves the rest of `recv` alone.
    ///
    /// All ranks need the same `splits`: as they connect, HCCL compares the offsets too.
    ///
    /// # Errors
    /// `InvalidInput` if the counts do not fit the group or the buffers, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclAllGatherV")]
    #[inline]
    pub fn all_gather_v<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        splits: &Splits,
    ) -> Result<()> {
        self.all_gather_v_of(stream, Buffer::input(send), Buffer::output(recv), splits)
    }

    fn all_gather_v_of(
        &self,
        stream: &Stream,
        send: Buffer<'_>,
        recv: Buffer<'_>,
        splits: &Splits,
    ) -> Result<()> {
        self.state.method("all_gather_v", || {
            let t = self.check_buffers(Kind::AllGatherV, &send, &recv)?;
            let own = self.divides_output(splits, &recv)?;
            send.require_len("send", own, format_args!("this rank's part"))?;
            let operands = [send.operand, recv.operand, Operand::keep(&splits.0)];
            let (from, into) = self.addresses(&send, own, &recv, splits.extent());
            let [into, counts, offsets] = divided(&recv, into, splits);
            let record = uneven_call(Operation::AllGatherV, &recv, splits);
            let signature = uneven_signature(&record, splits);
            let own = own as u64;
            // SAFETY: `send` holds `own` of type `t`, and `recv` each part of the kept arrays.
            self.issue(stream, &operands, record, signature, move |to| unsafe {
                call!(
                    to.api,
                    HcclAllGatherV(
                        from.raw(),
                        own,
                        into.raw(),
                        counts.raw(),
                        offsets.raw(),
                        t,
                        to.comm,
                        to.stream
                    )
                )
            })
        })
    }

    /// Combines part `i` of every rank's `send` into rank `i`'s `recv`.
    ///
    /// All ranks need the same `splits`: as they connect, HCCL compares the offsets too.
    ///
    /// # Errors
    /// `InvalidInput` if the counts do not fit the group or the buffers, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclReduceScatterV")]
    #[inline]
    pub fn reduce_scatter_v<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        splits: &Splits,
        recv: &mut (impl AsViewMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.reduce_scatter_v_of(
            stream,
            Buffer::input(send),
            splits,
            Buffer::output(recv),
            op,
        )
    }

    fn reduce_scatter_v_of(
        &self,
        stream: &Stream,
        send: Buffer<'_>,
        splits: &Splits,
        recv: Buffer<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        self.state.method("reduce_scatter_v", || {
            let t = self.check_buffers(Kind::ReduceScatterV(op), &send, &recv)?;
            let own = self.divides(splits, "send", &send)?;
            recv.require_len("recv", own, format_args!("this rank's part"))?;
            let operands = [send.operand, recv.operand, Operand::keep(&splits.0)];
            let (from, into) = self.addresses(&send, splits.extent(), &recv, own);
            let [from, counts, offsets] = divided(&send, from, splits);
            let record = uneven_call(Operation::ReduceScatterV, &recv, splits)
                .with_reduction(op.to_record());
            let signature = uneven_signature(&record, splits);
            let own = own as u64;
            let op = op.to_c();
            // SAFETY: `recv` holds `own` of type `t`, and `send` each part of the kept arrays.
            self.issue(stream, &operands, record, signature, move |to| unsafe {
                call!(
                    to.api,
                    HcclReduceScatterV(
                        from.raw(),
                        counts.raw(),
                        offsets.raw(),
                        into.raw(),
                        own,
                        t,
                        op,
                        to.comm,
                        to.stream
                    )
                )
            })
        })
    }

    /// Puts part `j` of rank `i`'s `send` into part `i` of rank `j`'s `recv`, which must be as
    /// long.
    ///
    /// The rest of `recv` is left alone. A rank with nothing to send must still make the call.
    ///
    /// Parts that leave gaps or overlap are copied through a buffer from the stream's
    /// [pool](Stream::alloc). Those of [`Splits::new`] need no copy.
    ///
    /// # Errors
    /// `InvalidInput` if the counts do not fit the group or the buffers, and those of [any
    /// operation](Self#errors-of-operations).
    ///
    /// # Examples
    /// ```
    /// use hccl::Splits;
    ///
    /// // Rank 0 has two tokens for rank 1, and rank 1 has none.
    /// let got = hccl::spawn(2, |comm| {
    ///     let (tokens, to, from): (&[i32], _, _) = match comm.rank() {
    ///         0 => (&[7, 8], Splits::new([0, 2])?, Splits::new([0, 0])?),
    ///         _ => (&[], Splits::new([0, 0])?, Splits::new([2, 0])?),
    ///     };
    ///     let stream = comm.device().new_stream()?;
    ///     let (x, mut y) = (stream.upload(tokens)?, stream.zeros(from.extent())?);
    ///     comm.all_to_all_v(&stream, &x, &to, &mut y, &from)?;
    ///     stream.download(&y)
    /// })?;
    /// assert_eq!(got, [vec![], vec![7, 8]]);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "HcclAlltoAllV")]
    #[inline]
    pub fn all_to_all_v<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        send_splits: &Splits,
        recv: &mut (impl AsViewMut<T> + ?Sized),
        recv_splits: &Splits,
    ) -> Result<()> {
        let send = Buffer::input(send);
        let recv = Buffer::output(recv);
        self.all_to_all_v_of(stream, send, send_splits, recv, recv_splits)
    }

    fn all_to_all_v_of(
        &self,
        stream: &Stream,
        send: Buffer<'_>,
        sent: &Splits,
        recv: Buffer<'_>,
        received: &Splits,
    ) -> Result<()> {
        self.state.method("all_to_all_v", || {
            let t = self.check_buffers(Kind::Exchange, &send, &recv)?;
            let to_self = self.divides(sent, "send", &send)?;
            let from_self = self.divides_output(received, &recv)?;
            if to_self != from_self {
                return Err(Error::invalid(format!(
                    "this rank sends itself {to_self} elements, but receives {from_self} from \
                     itself; make its two splits agree"
                )));
            }
            // On the AI CPU, CANN 9.0 can fail a rank that exchanges nothing but its own part.
            let is_alone =
                self.size > 1 && to_self > 0 && sent.0.total + received.0.total == 2 * to_self;
            let start = |splits: &Splits| splits.0.offsets[self.rank()] as usize;
            let own = is_alone
                .then(|| OwnPart::new((&send, start(sent)), (&recv, start(received)), to_self));
            let nothing = own.map(|_| Splits::new(vec![0; self.size])).transpose()?;
            let sent = nothing.as_ref().unwrap_or(sent);
            let received = nothing.as_ref().unwrap_or(received);
            // Each rank has splits of its own, so the records have no size to compare.
            let record = uneven_call(Operation::AllToAllV, &send, sent).with_shape(0);
            // All ranks must choose the same algorithm, so it cannot depend on one rank's counts.
            let signature = Signature::of(&record).with_count(0);
            let (from, into) = self.addresses(&send, sent.extent(), &recv, received.extent());
            let (from, mut packed_send) = Side::new(stream, &send, from, sent)?;
            let (into, mut packed_recv) = Side::new(stream, &recv, into, received)?;
            let kept = [Operand::keep(&sent.0), Operand::keep(&received.0)];
            let mut operands = SmallVec::<[_; 6]>::new();
            operands.extend([send.operand, recv.operand, kept[0], kept[1]]);
            let copies = packed_send.iter_mut().chain(&mut packed_recv);
            operands.extend(copies.map(Operand::output));
            // SAFETY: each buffer holds the parts of its kept arrays, of type `t`.
            self.issue(stream, &operands, record, signature, move |to| unsafe {
                from.pack(to)?;
                call!(
                    to.api,
                    HcclAlltoAllV(
                        from.address.raw(),
                        from.counts.raw(),
                        from.offsets.raw(),
                        t,
                        into.address.raw(),
                        into.counts.raw(),
                        into.offsets.raw(),
                        t,
                        to.comm,
                        to.stream
                    )
                )?;
                own.map_or(Ok(()), |own| own.copy(to))?;
                into.unpack(to)
            })
        })
    }

    /// [`all_to_all_v`](Self::all_to_all_v) where every rank knows all counts. The parts lie one
    /// after the other in rank order, from the start of each buffer.
    ///
    /// # Errors
    /// `InvalidInput` if the counts do not fit the group or the buffers, and those of [any
    /// operation](Self#errors-of-operations).
    #[doc(alias = "HcclAlltoAllVC")]
    #[inline]
    pub fn all_to_all_vc<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        counts: &CountMatrix,
    ) -> Result<()> {
        self.all_to_all_vc_of(stream, Buffer::input(send), Buffer::output(recv), counts)
    }

    fn all_to_all_vc_of(
        &self,
        stream: &Stream,
        send: Buffer<'_>,
        recv: Buffer<'_>,
        matrix: &CountMatrix,
    ) -> Result<()> {
        self.state.method("all_to_all_vc", || {
            let t = self.check_buffers(Kind::Directed, &send, &recv)?;
            self.is_for_group("the matrix is", matrix.size())?;
            let sent = matrix.sent_by(self.rank());
            let received = matrix.received_by(self.rank());
            reaches("send", &send, sent)?;
            reaches("recv", &recv, received)?;
            let for_hccl = &matrix.for_hccl;
            let operands = [send.operand, recv.operand, Operand::keep(for_hccl)];
            let diagonal = self.rank() * (self.size + 1);
            let own = (for_hccl[diagonal] != matrix.counts[diagonal])
                .then(|| OwnPart::new((&send, 0), (&recv, 0), sent));
            let (from, into) = self.addresses(&send, sent, &recv, received);
            let counts = address_of(for_hccl);
            let record =
                Call::new(Operation::AllToAllVc, send.data_type(), sent).with_shape(matrix.digest);
            let signature = matrix_signature(&record, matrix, send.data_type());
            // SAFETY: the buffers hold this rank's row and column of the kept matrix, of type `t`.
            self.issue(stream, &operands, record, signature, move |to| unsafe {
                call!(
                    to.api,
                    HcclAlltoAllVC(
                        from.raw(),
                        counts.raw(),
                        t,
                        into.raw(),
                        t,
                        to.comm,
                        to.stream
                    )
                )?;
                own.map_or(Ok(()), |own| own.copy(to))
            })
        })
    }

    /// HCCL may refuse null and equal addresses, even for a side that moves nothing.
    fn addresses(
        &self,
        send: &Buffer<'_>,
        sent: usize,
        recv: &Buffer<'_>,
        received: usize,
    ) -> (RawHandle, RawHandle) {
        let [no_send, no_recv] = self.placeholders;
        let send = if sent == 0 { no_send } else { send.address(0) };
        (
            send,
            if received == 0 {
                no_recv
            } else {
                recv.address(0)
            },
        )
    }

    /// Requires `splits` to suit the group and the argument `name`, and gives this rank's count.
    fn divides(&self, splits: &Splits, name: &str, buffer: &Buffer<'_>) -> Result<usize> {
        self.is_for_group("the splits are", splits.size())?;
        reaches(name, buffer, splits.extent())?;
        Ok(splits.0.counts[self.rank()] as usize)
    }

    fn divides_output(&self, splits: &Splits, recv: &Buffer<'_>) -> Result<usize> {
        match splits.0.overlap {
            None => self.divides(splits, "recv", recv),
            Some((a, b)) => Err(Error::invalid(format!(
                "the parts of ranks {a} and {b} overlap in recv; give each its own elements"
            ))),
        }
    }

    fn is_for_group(&self, what: &str, size: usize) -> Result<()> {
        if size == self.size {
            Ok(())
        } else {
            Err(Error::invalid(format!(
                "{what} for {size} ranks, but the group has {}; give a count for each, even 0",
                self.size
            )))
        }
    }
}

fn reaches(name: &str, buffer: &Buffer<'_>, extent: usize) -> Result<()> {
    match buffer.len() {
        len if len >= extent => Ok(()),
        len => Err(wrong_length(
            name,
            len,
            extent,
            format_args!("to hold every part"),
        )),
    }
}

/// The address, counts and offsets of the buffer at `address` that has a part for each rank. With
/// one rank HCCL ignores the offset, so the address has it.
fn divided(buffer: &Buffer<'_>, address: RawHandle, splits: &Splits) -> [RawHandle; 3] {
    let counts = address_of(&splits.0.counts);
    match (&splits.0.offsets[..], &splits.0.packed) {
        (&[offset], Some(zero)) => [buffer.address(offset as usize), counts, address_of(zero)],
        (offsets, _) => [address, counts, address_of(offsets)],
    }
}

/// HCCL chooses the algorithm by the longest part.
fn uneven_signature(call: &Call, splits: &Splits) -> Signature {
    let longest = splits.0.counts.iter().max().copied().unwrap_or(0);
    Signature::of(call).with_count(longest)
}

/// HCCL compares both the least and the greatest total with its buffer size. A signature has room
/// for one count, which is enough while the least total is within the smallest buffer.
fn matrix_signature(call: &Call, matrix: &CountMatrix, data_type: DataType) -> Signature {
    const SMALLEST_BUFFER: usize = 1 << 20;
    if matrix.least_total < SMALLEST_BUFFER / data_type.size() {
        Signature::of(call).with_count(matrix.greatest_total as u64)
    } else {
        Signature::UNIQUE
    }
}

fn uneven_call(operation: Operation, buffer: &Buffer<'_>, splits: &Splits) -> Call {
    Call::new(operation, buffer.data_type(), splits.0.total).with_shape(splits.0.digest)
}

#[cfg(test)]
mod tests {
    use super::{super::connections::Connections, *};

    #[test]
    fn a_matrix_that_may_cross_the_buffer_size_is_not_covered() {
        let signature = |counts: [usize; 4]| {
            let call = Call::new(Operation::AllToAllVc, DataType::I8, 0);
            matrix_signature(&call, &CountMatrix::new(2, counts).unwrap(), DataType::I8)
        };
        let connections = Connections::new();
        let small = signature([0, 0, 8, 0]);
        let large = signature([3 << 20; 4]);
        connections.add(small);
        connections.add(large);
        assert!(connections.cover(small));
        assert!(!connections.cover(signature([0, 0, 3 << 20, 0])));
        assert!(!connections.cover(large));
    }
}
