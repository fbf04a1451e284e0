//! What HCCL's and LCCL's communicators have in common.

use std::fmt::Debug;

use super::{Comm, ReduceOp, issue::Buffer};
use crate::{AnyView, AnyViewMut, Device, Result, Stream};

/// Seals [`Collectives`]. Only the `lccl` crate may implement it too.
pub trait SealedCollectives {}

/// The collectives of both [`Comm`] and `lccl::Lccl`, so that a program can choose its library at
/// run time. It is sealed and object-safe.
///
/// Each method does what [`Comm`]'s of that name does. Element types are checked at run time.
///
/// ```
/// use hccl::{Collectives, ReduceOp};
///
/// fn count_ranks(group: &dyn Collectives) -> hccl::Result<Vec<i32>> {
///     let stream = group.device().new_stream()?;
///     let (one, mut sum) = (stream.upload(&[1])?, stream.zeros::<i32>(1)?);
///     group.all_reduce(&stream, &one, &mut sum, ReduceOp::Sum)?;
///     stream.download(&sum)
/// }
///
/// assert_eq!(hccl::spawn(2, |comm| count_ranks(&comm))?, [[2], [2]]);
/// # Ok::<(), hccl::Error>(())
/// ```
pub trait Collectives: SealedCollectives + Debug + Send + Sync {
    /// This end's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// The device that this end runs on.
    fn device(&self) -> Device;

    /// See [`Comm::all_reduce`].
    fn all_reduce(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
        op: ReduceOp,
    ) -> Result<()>;

    /// See [`Comm::reduce_scatter`].
    fn reduce_scatter(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
        op: ReduceOp,
    ) -> Result<()>;

    /// See [`Comm::all_gather`].
    fn all_gather(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
    ) -> Result<()>;

    /// See [`Comm::all_to_all`].
    fn all_to_all(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
    ) -> Result<()>;

    /// See [`Comm::broadcast`].
    fn broadcast(&self, stream: &Stream, buffer: &mut dyn AnyViewMut, root: usize) -> Result<()>;
}

impl SealedCollectives for Comm {}

impl Collectives for Comm {
    fn rank(&self) -> usize {
        self.rank()
    }

    fn size(&self) -> usize {
        self.size()
    }

    fn device(&self) -> Device {
        self.device()
    }

    fn all_reduce(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
        op: ReduceOp,
    ) -> Result<()> {
        self.all_reduce_of(stream, Some(Buffer::input(send)), Buffer::output(recv), op)
    }

    fn reduce_scatter(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
        op: ReduceOp,
    ) -> Result<()> {
        self.reduce_scatter_of(stream, Buffer::input(send), Some(Buffer::output(recv)), op)
    }

    fn all_gather(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
    ) -> Result<()> {
        self.all_gather_of(stream, Some(Buffer::input(send)), Buffer::output(recv))
    }

    fn all_to_all(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
    ) -> Result<()> {
        self.all_to_all_of(stream, Buffer::input(send), Buffer::output(recv))
    }

    fn broadcast(&self, stream: &Stream, buffer: &mut dyn AnyViewMut, root: usize) -> Result<()> {
        self.broadcast(stream, buffer, root)
    }
}
