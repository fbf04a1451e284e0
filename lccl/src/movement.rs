//! The collectives that move elements, which may be of any type.

use hccl::{
    AnyViewMut, AsView, AsViewMut, Comm, CountMatrix, ElementOrDyn, Error, Operand, Result, Stream,
    internal::arguments::{even_share, require_member, span_of},
};
use hccl_records::Operation;

use crate::{
    Lccl,
    issue::{Buffers, record_of},
    rules::{AllToAllKernel, copy_type},
    workarounds::BROADCAST_UNIT,
};
use acl::internal::{Call, prelude::*};

impl Lccl {
    /// Copies `root`'s `buffer` over every other rank's. It takes at most 8 ranks.
    ///
    /// # Errors
    /// `InvalidInput` if `root` is no rank, and `Unsupported` on more than 8 ranks. It also fails
    /// as [every operation](Self#errors-of-every-operation) can.
    #[doc(alias = "LcclBroadcast")]
    pub fn broadcast(
        &self,
        stream: &Stream,
        buffer: &mut (impl AnyViewMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        let operand = Operand::in_place(buffer);
        let buffer = span_of(&operand);
        self.state.method("broadcast", || {
            buffer.require_device("the buffer")?;
            require_member("the root", root, self.size())?;
            self.rules.check_broadcast()?;
            let record = record_of(Operation::Broadcast, buffer).with_peer(root as u32);
            if self.size() > 1 && !buffer.byte_len().is_multiple_of(BROADCAST_UNIT) {
                return self.broadcast_odd(stream, operand, root, record);
            }
            let c_type = copy_type(buffer.data_type());
            // SAFETY: the buffer's elements are as wide as `c_type`, and its length and the root
            // were checked above.
            self.issue(stream, &[operand], buffer, record, |target| unsafe {
                target.broadcast(buffer.as_ptr(), buffer.len(), c_type, root)
            })
        })
    }

    /// Puts rank `i`'s `send` into the `i`th of [`size`](Self::size) equal parts of every `recv`.
    ///
    /// # Errors
    /// `InvalidInput` unless `recv` is `size` times as long as `send`. `Unsupported` if `recv` is
    /// above 100 MiB with `LCCL_PARALLEL`. It also fails as [every operation](Self#errors-of-every-
    /// operation) can.
    #[doc(alias = "LcclAllGather")]
    #[inline]
    pub fn all_gather<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        self.all_gather_untyped(stream, &Buffers::new(send, recv))
    }

    pub(crate) fn all_gather_untyped(&self, stream: &Stream, buffers: &Buffers) -> Result<()> {
        let record = record_of(Operation::AllGather, buffers.send);
        self.issue_all_gather(stream, buffers, record)
    }

    fn issue_all_gather(&self, stream: &Stream, buffers: &Buffers, record: Call) -> Result<()> {
        self.state.method(record.operation.name(), || {
            let size = self.size();
            buffers.require_same_type()?;
            buffers.require_len_ratio((1, size), format_args!("recv needs {size} ranks x send"))?;
            self.rules.check_all_gather(buffers.recv.byte_len())?;
            if !self.rules.has_all_gather_kernel(buffers.send.byte_len()) {
                return self.all_gather_by_sum(stream, buffers, record);
            }
            let c_type = copy_type(buffers.send.data_type());
            // SAFETY: `send` holds `count` elements as wide as `c_type`, and `recv` as many for
            // each rank.
            self.issue(
                stream,
                &buffers.operands,
                buffers.send,
                record,
                |target| unsafe {
                    let send = buffers.send.as_ptr();
                    let recv = buffers.recv.as_ptr();
                    lcal!(
                        target.library,
                        LcclAllGather(send, recv, target.count, c_type, target.comm, target.stream)
                    )
                },
            )
        })
    }

    /// Blocks the stream until every rank's stream has reached its barrier. It is an all-gather of
    /// one element. For the host to wait too, synchronize the stream.
    ///
    /// # Errors
    /// Those of [every operation](Self#errors-of-every-operation).
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        let (send, mut recv) = self.scratch.barrier.split_at_mut(1)?;
        let buffers = Buffers::new(&send, &mut recv);
        self.issue_all_gather(stream, &buffers, Call::of(Operation::Barrier))
    }

    /// Puts the `j`th part of rank `i`'s `send` into the `i`th part of rank `j`'s `recv`. Both hold
    /// [`size`](Self::size) equal parts.
    ///
    /// It takes one rank or an even number. Atlas A2 has no kernel for it, so there it is
    /// [`all_to_all_strided`](Self::all_to_all_strided) of a single row, with that one's limits.
    ///
    /// # Errors
    /// `InvalidInput` if the buffers differ in length or type, or the ranks cannot share them
    /// evenly. `Unsupported` outside those limits. It also fails as [every operation](Self#errors-
    /// of-every-operation) can.
    #[doc(alias = "All2All")]
    #[inline]
    pub fn all_to_all<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        self.all_to_all_untyped(stream, &Buffers::new(send, recv))
    }

    pub(crate) fn all_to_all_untyped(&self, stream: &Stream, buffers: &Buffers) -> Result<()> {
        let count = buffers.send.len();
        let data_type = buffers.send.data_type();
        let raw = self.raw;
        self.state.method("all_to_all", || {
            buffers.require_same_type_and_len()?;
            self.require_even_share("send", count)?;
            let record = Call::new(Operation::AllToAll, data_type, count / self.size());
            let remainder = match self.rules.all_to_all_kernel(count, data_type.size())? {
                AllToAllKernel::Plain => 0,
                AllToAllKernel::PlainWithRemainder => 1,
                AllToAllKernel::Strided => {
                    return self.issue_strided(stream, buffers, count, record);
                }
            };
            // SAFETY: both buffers hold `count` elements as wide as `c_type`, which the ranks share
            // evenly. LCCL rounds each rank's part down, and does not touch the remainder.
            self.issue(
                stream,
                &buffers.operands,
                buffers.send,
                record,
                |target| unsafe {
                    let send = buffers.send.as_ptr();
                    let recv = buffers.recv.as_ptr();
                    let c_type = copy_type(data_type);
                    let count = target.count + remainder;
                    raw.with_object(|this| {
                        lcal!(
                            target.library,
                            LcclAll2All(this, send, recv, count, c_type, target.stream)
                        )
                    })
                },
            )
        })
    }

    /// An all-to-all of columns. `send` is a row-major matrix with rows of `stride` elements, cut
    /// into [`size`](Self::size) equal bands of columns. Rank `j`'s `recv` gets the `j`th band of
    /// every rank, one below the other.
    ///
    /// It takes 1, 2, 4, 6 or 8 ranks, up to 100 MiB, and bands of fewer than 23040 elements, or
    /// 11520 of 8 bytes. Above 1 MiB, Atlas A3 takes only some shapes, among them any multiple of
    /// 16 rows on 2, 4 or 8 ranks.
    ///
    /// # Errors
    /// `InvalidInput` if the buffers differ in length or type, hold no whole rows, or the ranks
    /// cannot share a row evenly. `Unsupported` outside those limits. It also fails as [every
    /// operation](Self#errors-of-every-operation) can.
    ///
    /// # Examples
    /// ```
    /// let bands = lccl::spawn(2, |lccl| {
    ///     let stream = lccl.device().new_stream()?;
    ///     let first = 10 * lccl.rank() as i32;
    ///     let two_rows = stream.upload(&Vec::from_iter(first..first + 8))?;
    ///     let mut band = stream.zeros::<i32>(8)?;
    ///     lccl.all_to_all_strided(&stream, &two_rows, &mut band, 4)?;
    ///     stream.download(&band)
    /// })?;
    /// assert_eq!(bands[0], [0, 1, 4, 5, 10, 11, 14, 15]);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "All2All", alias = "burstLen")]
    pub fn all_to_all_strided<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        stride: usize,
    ) -> Result<()> {
        let buffers = Buffers::new(send, recv);
        let count = buffers.send.len();
        let width = buffers.send.data_type().size();
        self.state.method("all_to_all_strided", || {
            buffers.require_same_type_and_len()?;
            if stride == 0 || !count.is_multiple_of(stride) {
                return Err(Error::invalid(format!(
                    "send holds {count} elements, which make no whole rows of {stride}; give the \
                     length of a row as the stride"
                )));
            }
            self.require_even_share("a row", stride)?;
            self.rules.check_strided(count, stride, width)?;
            let part = count / self.size();
            let record = Call::new(Operation::AllToAllStrided, buffers.send.data_type(), part)
                .with_shape((stride as u64).rotate_left(32) ^ count as u64);
            self.issue_strided(stream, &buffers, stride, record)
        })
    }

    /// The caller must have checked the shape with `Rules::check_strided`.
    fn issue_strided(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        stride: usize,
        record: Call,
    ) -> Result<()> {
        // A row can exceed `i32` only with one rank, and LCCL then ignores both numbers.
        let burst = i32::try_from(stride / self.size()).unwrap_or(i32::MAX);
        let stride = i32::try_from(stride).unwrap_or(i32::MAX);
        let c_type = copy_type(buffers.send.data_type());
        let raw = self.raw;
        // SAFETY: both buffers hold `count` elements as wide as `c_type`, in rows that the kernel
        // can take.
        self.issue(
            stream,
            &buffers.operands,
            buffers.send,
            record,
            |target| unsafe {
                let send = buffers.send.as_ptr();
                let recv = buffers.recv.as_ptr();
                raw.with_object(|this| {
                    lcal!(
                        target.library,
                        LcclAll2AllStrided(
                            this,
                            send,
                            recv,
                            target.count,
                            burst,
                            stride,
                            c_type,
                            target.stream
                        )
                    )
                })
            },
        )
    }

    /// LCCL would leave out the remainder without an error.
    #[inline]
    fn require_even_share(&self, name: &str, len: usize) -> Result<()> {
        even_share(name, len, self.size(), "`all_to_all_vc`").map(drop)
    }

    /// An all-to-all of uneven parts. LCCL declares it, but has no code for it, so this is
    /// [`Comm::all_to_all_vc`] on `via`, an HCCL communicator of the same ranks.
    ///
    /// [`from_comm`](Self::from_comm) makes such a pair.
    ///
    /// # Errors
    /// `InvalidInput` if `via` has another rank, size or device, and otherwise as
    /// [`Comm::all_to_all_vc`].
    #[doc(alias = "All2AllVC")]
    pub fn all_to_all_vc<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        counts: &CountMatrix,
        via: &Comm,
    ) -> Result<()> {
        self.state.method("all_to_all_vc", || {
            self.state.check()?;
            let is_same_rank = via.rank() == self.rank()
                && via.size() == self.size()
                && via.device() == self.device();
            if !is_same_rank {
                return Err(Error::invalid(format!(
                    "{via:?} has another rank, size or device than {self:?}; pass a communicator \
                     of the same ranks"
                )));
            }
            via.all_to_all_vc(stream, send, recv, counts)
        })
    }
}
