//! The calls that make up a turn. They are worked out once, so that queueing them allocates
//! nothing.

use std::sync::Arc;

use super::{task::record, window::WindowLink};
use crate::{
    Comm, Dyn, Error, Event, ReduceOp, Result, SharedBuffer, Splits, Stream, comm::Batch,
    link::Extent,
};
use acl::internal::prelude::*;

type DynBuffer = SharedBuffer<Dyn>;

/// One call. Its input comes before its output.
pub(super) enum Op {
    Copy(DynBuffer, DynBuffer),
    AllReduce(DynBuffer, DynBuffer, ReduceOp),
    AllReduceInPlace(DynBuffer, ReduceOp),
    AllGather(DynBuffer, DynBuffer),
    ReduceScatter(DynBuffer, DynBuffer, ReduceOp),
    AllToAllV(DynBuffer, Splits, DynBuffer, Splits),
    SendRecv(Batch),
    Puts(Puts),
    Barrier,
}

impl Op {
    pub(super) fn queue(&mut self, comm: &Comm, stream: &Stream) -> Result<()> {
        match self {
            Self::Copy(from, to) => stream.copy(from, to),
            Self::AllReduce(send, recv, op) => comm.all_reduce(stream, send, recv, *op),
            Self::AllReduceInPlace(buffer, op) => comm.all_reduce_in_place(stream, buffer, *op),
            Self::AllGather(send, recv) => comm.all_gather(stream, send, recv),
            Self::ReduceScatter(send, recv, op) => comm.reduce_scatter(stream, send, recv, *op),
            Self::AllToAllV(send, sent, recv, received) => {
                comm.all_to_all_v(stream, send, sent, recv, received)
            }
            Self::SendRecv(batch) => comm.run_batch(stream, batch),
            Self::Puts(puts) => puts.queue(stream),
            Self::Barrier => comm.barrier(stream),
        }
    }
}

/// Puts to several peers at once. Links have streams of their own, which fork from the pipeline's
/// and join it again.
#[derive(Default)]
pub(super) struct Puts {
    start: Option<Event>,
    peers: Vec<(Arc<WindowLink>, Vec<Extent>)>,
}

impl Puts {
    pub(super) fn add(&mut self, link: Arc<WindowLink>, extents: Vec<Extent>) {
        self.peers.push((link, extents));
    }

    fn queue(&mut self, stream: &Stream) -> Result<()> {
        if stream.capture_id()?.is_some() {
            return Err(capture_error());
        }
        let start = record(stream, &mut self.start)?;
        for (link, extents) in &self.peers {
            link.put(extents, start, stream)?;
        }
        Ok(())
    }
}

pub(super) fn capture_error() -> Error {
    Error::invalid("a link's work cannot be captured in a graph; use a pipeline without links")
}
