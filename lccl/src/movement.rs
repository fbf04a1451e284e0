//! The collectives that move elements, which may be of any type.

use hccl::{
    AnyViewMut, AsView, AsViewMut, Comm, CountMatrix, ElementOrDyn, Error, Operand, Result, Stream,
    internal::arguments::{even_share, require_member, span_of},
};

use crate::{
    Lccl,
    issue::Pair,
    rules::{Exchange, moved_as},
};
use acl::internal::prelude::*;

impl Lccl {
    /// Copies `root`'s `buffer` over every other rank's. It takes at most 8 ranks.
    #[doc(alias = "LcclBroadcast")]
    pub fn broadcast(
        &self,
        stream: &Stream,
        buffer: &mut (impl AnyViewMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        let operand = Operand::in_place(buffer);
        let buffer = span_of(&operand);
        self.state.method("broadcast", buffer.len(), || {
            buffer.require_device("the buffer")?;
            require_member("the root", root, self.size())?;
            self.rules.broadcast()?;
            let t = moved_as(buffer.data_type());
            let root = root as i32;
            // SAFETY: the buffer holds `count` elements as wide as `t`.
            self.issue(stream, &[operand], buffer, |to| unsafe {
                lcal!(
                    to.library,
                    LcclBroadcast(buffer.as_ptr(), to.count, t, root, to.comm, to.stream)
                )
            })
        })
    }

    /// Puts rank `i`'s `send` into the `i`th of [`size`](Self::size) equal parts of every `recv`.
    #[doc(alias = "LcclAllGather")]
    #[inline]
    pub fn all_gather<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        self.all_gather_of(stream, &Pair::new(send, recv))
    }

    pub(crate) fn all_gather_of(&self, stream: &Stream, pair: &Pair) -> Result<()> {
        self.state.method("all_gather", pair.send.len(), || {
            let size = self.size();
            pair.of_one_type()?;
            pair.fit((1, size), format_args!("recv needs {size} ranks x send"))?;
            self.rules.all_gather(pair.recv.byte_len())?;
            let t = moved_as(pair.send.data_type());
            // SAFETY: `send` holds `count` elements as wide as `t`, and `recv` as many for each
            // rank.
            self.issue(stream, &pair.operands, pair.send, |to| unsafe {
                let send = pair.send.as_ptr();
                let recv = pair.recv.as_ptr();
                lcal!(
                    to.library,
                    LcclAllGather(send, recv, to.count, t, to.comm, to.stream)
                )
            })
        })
    }

    /// Holds up the stream until every rank's stream has come this far. It is an all-gather of one
    /// element. For the host to wait too, synchronize the stream.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        let (send, mut recv) = self.scratch.split_at_mut(1)?;
        self.all_gather(stream, &send, &mut recv)
    }

    /// Puts the `j`th part of rank `i`'s `send` into the `i`th part of rank `j`'s `recv`. Both hold
    /// [`size`](Self::size) equal parts.
    ///
    /// It takes one rank or an even number. Atlas A2 has no kernel for it, so there it is
    /// [`all_to_all_strided`](Self::all_to_all_strided) of a single row, with that one's limits.
    #[doc(alias = "All2All")]
    #[inline]
    pub fn all_to_all<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        self.all_to_all_of(stream, &Pair::new(send, recv))
    }

    pub(crate) fn all_to_all_of(&self, stream: &Stream, pair: &Pair) -> Result<()> {
        let count = pair.send.len();
        let data_type = pair.send.data_type();
        let raw = self.raw;
        self.state.method("all_to_all", count, || {
            pair.alike()?;
            self.shares_evenly("send", count)?;
            if let Exchange::OneRow = self.rules.all_to_all(count, data_type.size())? {
                return self.issue_strided(stream, pair, count);
            }
            // SAFETY: both buffers hold `count` elements as wide as `t`, which the ranks share
            // evenly.
            self.issue(stream, &pair.operands, pair.send, |to| unsafe {
                let send = pair.send.as_ptr();
                let recv = pair.recv.as_ptr();
                let t = moved_as(data_type);
                raw.with_object(|this| {
                    lcal!(
                        to.library,
                        LcclAll2All(this, send, recv, to.count, t, to.stream)
                    )
                })
            })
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
        let pair = Pair::new(send, recv);
        let count = pair.send.len();
        let width = pair.send.data_type().size();
        self.state.method("all_to_all_strided", count, || {
            pair.alike()?;
            if stride == 0 || !count.is_multiple_of(stride) {
                return Err(Error::invalid(format!(
                    "send holds {count} elements, which make no whole rows of {stride}; give the \
                     length of a row as the stride"
                )));
            }
            self.shares_evenly("a row", stride)?;
            self.rules.strided(count, stride, width)?;
            self.issue_strided(stream, &pair, stride)
        })
    }

    /// The shape has passed the rules.
    fn issue_strided(&self, stream: &Stream, pair: &Pair, stride: usize) -> Result<()> {
        // Only with one rank can a row be longer than this, and LCCL then copies without looking.
        let [burst, stride] =
            [stride / self.size(), stride].map(|n| n.try_into().unwrap_or(i32::MAX));
        let t = moved_as(pair.send.data_type());
        let raw = self.raw;
        // SAFETY: both buffers hold `count` elements as wide as `t`, in rows that the kernel can
        // take.
        self.issue(stream, &pair.operands, pair.send, |to| unsafe {
            let send = pair.send.as_ptr();
            let recv = pair.recv.as_ptr();
            raw.with_object(|this| {
                lcal!(
                    to.library,
                    LcclAll2AllStrided(this, send, recv, to.count, burst, stride, t, to.stream)
                )
            })
        })
    }

    /// LCCL would drop the remainder.
    #[inline]
    fn shares_evenly(&self, name: &str, len: usize) -> Result<()> {
        even_share(name, len, self.size(), "`all_to_all_vc`").map(drop)
    }

    /// An all-to-all of uneven parts. LCCL declares it, but has no code for it, so this is
    /// [`Comm::all_to_all_vc`] on `via`, an HCCL communicator of the same ranks.
    ///
    /// [`from_comm`](Self::from_comm) makes such a pair.
    #[doc(alias = "All2AllVC")]
    pub fn all_to_all_vc<T: ElementOrDyn>(
        &self,
        stream: &Stream,
        send: &(impl AsView<T> + ?Sized),
        recv: &mut (impl AsViewMut<T> + ?Sized),
        counts: &CountMatrix,
        via: &Comm,
    ) -> Result<()> {
        self.state.method("all_to_all_vc", counts.sent_by(self.rank()), || {
            self.state.check()?;
            if (via.rank(), via.size(), via.device()) != (self.rank(), self.size(), self.device()) {
                return Err(Error::invalid(format!(
                    "{via:?} does not stand where {self:?} does; pass a communicator of the same \
                     ranks"
                )));
            }
            via.all_to_all_vc(stream, send, recv, counts)
        })
    }
}
