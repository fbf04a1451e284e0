//! The calls that `Lccl` shares with `Comm`.

use hccl::{
    AnyView, AnyViewMut, Collectives, Device, ReduceOp, Result, Stream, internal::SealedCollectives,
};

use crate::{Lccl, issue::Buffers};

impl SealedCollectives for Lccl {}

impl Collectives for Lccl {
    fn rank(&self) -> usize {
        Lccl::rank(self)
    }

    fn size(&self) -> usize {
        Lccl::size(self)
    }

    fn device(&self) -> Device {
        Lccl::device(self)
    }

    fn all_reduce(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
        op: ReduceOp,
    ) -> Result<()> {
        self.all_reduce_untyped(stream, &Buffers::new(send, recv), op)
    }

    fn reduce_scatter(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
        op: ReduceOp,
    ) -> Result<()> {
        self.reduce_scatter_untyped(stream, &Buffers::new(send, recv), op)
    }

    fn all_gather(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
    ) -> Result<()> {
        self.all_gather_untyped(stream, &Buffers::new(send, recv))
    }

    fn all_to_all(
        &self,
        stream: &Stream,
        send: &dyn AnyView,
        recv: &mut dyn AnyViewMut,
    ) -> Result<()> {
        self.all_to_all_untyped(stream, &Buffers::new(send, recv))
    }

    fn broadcast(&self, stream: &Stream, buffer: &mut dyn AnyViewMut, root: usize) -> Result<()> {
        Lccl::broadcast(self, stream, buffer, root)
    }
}
