//! Steps: an all-to-all that moves a few peers' blocks at a time.

use std::iter;

use super::{
    Handle, Pipeline,
    kind::{AllToAllV, TaskBuffers},
    op::Op,
    progress::Turns,
};
use crate::{ElementOrDyn, Error, Result, Stream, comm::Batch};
use acl::internal::prelude::*;

/// The order in which a turn visits the peers. A turn has one slice for each rank. In slice `k`, a
/// rank sends to the `k`th after it, and receives from the `k`th before it. A step is `step_size`
/// slices, and steps are counted through all turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StepOrder {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) step_size: usize,
}

impl StepOrder {
    pub(super) fn steps_per_turn(self) -> usize {
        self.size / self.step_size
    }

    pub(super) fn step_to(self, turn: usize, destination: usize) -> usize {
        (turn * self.size + (destination + self.size - self.rank) % self.size) / self.step_size
    }

    pub(super) fn step_from(self, turn: usize, source: usize) -> usize {
        (turn * self.size + (self.rank + self.size - source) % self.size) / self.step_size
    }

    fn step(self, index: usize, sends: bool) -> Step {
        Step {
            order: self,
            index,
            sends,
        }
    }

    pub(super) fn plan<T: ElementOrDyn>(
        self,
        buffers: &TaskBuffers<T>,
        index: usize,
    ) -> Result<Vec<Op>> {
        let to = self.step(index, true);
        let from = self.step(index, false);
        let TaskBuffers { send, recv, .. } = buffers;
        let turn = to.turn();
        let mut ops = Vec::new();
        let mut sends = Vec::new();
        let mut recvs = Vec::new();
        for (to, from) in to.ranks().zip(from.ranks()) {
            if to == self.rank {
                ops.push(Op::Copy(send.tile(turn, to)?, recv.tile(turn, from)?));
            } else {
                sends.push((send.range(turn, to), to));
                recvs.push((recv.range(turn, from), from));
            }
        }
        let batch = Batch::new(send.erased(), sends, recv.erased(), recvs)?;
        ops.push(Op::SendRecv(batch));
        Ok(ops)
    }
}

/// The peers of one step, from [`Pipeline::sources`] or [`Pipeline::destinations`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    order: StepOrder,
    index: usize,
    sends: bool,
}

impl Step {
    /// The turn that the step is part of.
    pub fn turn(self) -> usize {
        self.index / self.order.steps_per_turn()
    }

    /// The peers, as many as the step size. Each turn starts with this rank itself.
    pub fn ranks(self) -> impl ExactSizeIterator<Item = usize> {
        let StepOrder { rank, size, .. } = self.order;
        let first = self.index * self.order.step_size % size;
        (first..first + self.order.step_size).map(move |slice| {
            if self.sends {
                (rank + slice) % size
            } else {
                (rank + size - slice) % size
            }
        })
    }
}

impl<C> Pipeline<C> {
    /// The steps that are not yet committed, with the ranks that each sends to. It never waits.
    ///
    /// For each, produce those ranks' blocks and [`commit`](Self::commit). It needs a
    /// [step size](super::Builder::with_step_size).
    #[doc(alias = "Iterate")]
    pub fn destinations<T>(
        &self,
        handle: &Handle<AllToAllV<T>>,
    ) -> Result<impl ExactSizeIterator<Item = Step> + use<C, T>> {
        let steps = self.step_order("destinations", handle)?;
        let first = handle.task.state().committed;
        Ok((first..handle.turns()).map(move |index| steps.step(index, true)))
    }

    /// The steps that have not been waited for, with the ranks that each receives from.
    ///
    /// Taking a step makes `stream` [`wait`](Self::wait) for it, so the kernels that you then queue
    /// can read those ranks' blocks. It ends after an error, such as for a step that is not
    /// committed. It needs a [step size](super::Builder::with_step_size).
    #[doc(alias = "Iterate")]
    pub fn sources<T>(
        &self,
        stream: &Stream,
        handle: &Handle<AllToAllV<T>>,
    ) -> Result<impl Iterator<Item = Result<Step>>> {
        self.wait_for_each_step("sources", handle, || {
            self.core.wait_on(stream, &handle.task, Turns::Next)
        })
    }

    /// Like [`sources`](Self::sources), but the host blocks until each step has run.
    pub fn sources_blocking<T>(
        &self,
        handle: &Handle<AllToAllV<T>>,
    ) -> Result<impl Iterator<Item = Result<Step>>> {
        self.wait_for_each_step("sources_blocking", handle, || {
            self.core.block_on(&handle.task)
        })
    }

    fn wait_for_each_step<T>(
        &self,
        name: &'static str,
        handle: &Handle<AllToAllV<T>>,
        wait: impl Fn() -> Result<usize>,
    ) -> Result<impl Iterator<Item = Result<Step>>> {
        let steps = self.step_order(name, handle)?;
        let mut failed = false;
        Ok(iter::from_fn(move || {
            if failed || handle.task.state().waited == handle.turns() {
                return None;
            }
            let step = self.core.method(name, &wait);
            failed = step.is_err();
            Some(step.map(|index| steps.step(index, false)))
        }))
    }

    fn step_order<T>(
        &self,
        name: &'static str,
        handle: &Handle<AllToAllV<T>>,
    ) -> Result<StepOrder> {
        self.core.method(name, || {
            self.core.require_own(&handle.task)?;
            handle.kind.0.steps.ok_or_else(|| {
                Error::invalid("the pipeline has no step size; build it `with_step_size`")
            })
        })
    }
}
