//! Preparing the collectives: checking their arguments, and planning each turn.

use super::{
    Handle, Pipeline, Tiles,
    iterate::StepOrder,
    kind::{AllGather, AllReduce, AllToAll, AllToAllV, ReduceScatter, TaskBuffers},
    layout::{TiledBuffer, commits, require_no_overlap},
    op::Op,
    require_device,
    task::State,
};
use crate::{Dyn, ElementOrDyn, Error, ReduceOp, Result, SharedBuffer, Splits, comm::Kind};
use acl::internal::prelude::*;

/// Preparing queues nothing and contacts no peer. A buffer may be longer than the task needs, and
/// what lies outside the tiles is never touched. In the formulas, `c` is the count, `S` the stride,
/// `t` the turn, `r` this rank, and `i < c`.
///
/// # Errors
/// - `InvalidInput`: a buffer is too short, of another device or type, or overlaps the other, or
///   the tiles are empty or too many. The pipeline stays usable.
/// - `Unsupported`: the chip does not take this type or reduction.
/// - `Poisoned`: the pipeline or its communicator has failed.
impl<C> Pipeline<C> {
    /// Prepares `recv[t*c + i] = op of every rank's send[t*c + i]`.
    #[doc(alias = "AllReduce")]
    pub fn all_reduce<T: ElementOrDyn>(
        &self,
        send: &SharedBuffer<T>,
        recv: &SharedBuffer<T>,
        tiles: Tiles,
        op: ReduceOp,
    ) -> Result<Handle<AllReduce<T>>> {
        self.prepare("all_reduce", || {
            let kind = Kind::AllReduce(op);
            let first = unstrided(tiles)?;
            let buffers = self.buffers(kind, (send, first.clone()), (recv, first), tiles.repeat)?;
            let state = plan_turns(tiles.repeat, |t| {
                let send = buffers.send.tile(t, 0)?;
                let recv = buffers.recv.tile(t, 0)?;
                Ok(vec![Op::AllReduce(send, recv, op)])
            })?;
            Ok((AllReduce(buffers), state))
        })
    }

    /// [`all_reduce`](Self::all_reduce) within one buffer. That HCCL allows it is assumed.
    pub fn all_reduce_in_place<T: ElementOrDyn>(
        &self,
        buffer: &SharedBuffer<T>,
        tiles: Tiles,
        op: ReduceOp,
    ) -> Result<Handle<AllReduce<T>>> {
        self.prepare("all_reduce_in_place", || {
            let kind = Kind::AllReduce(op);
            let first = unstrided(tiles)?;
            let side = || self.side(kind, "the buffer", (buffer, first.clone()), tiles.repeat);
            let send = side()?;
            let recv = side()?;
            let steps = None;
            let state = plan_turns(tiles.repeat, |t| {
                Ok(vec![Op::AllReduceInPlace(recv.tile(t, 0)?, op)])
            })?;
            Ok((AllReduce(TaskBuffers { send, recv, steps }), state))
        })
    }

    /// Prepares `recv[s*S + t*c + i] = rank s's send[t*c + i]`.
    ///
    /// Unless `S = c`, it takes scratch memory of `c` elements for each rank, and as many copies.
    #[doc(alias = "AllGather")]
    pub fn all_gather<T: ElementOrDyn>(
        &self,
        send: &SharedBuffer<T>,
        recv: &SharedBuffer<T>,
        tiles: Tiles,
    ) -> Result<Handle<AllGather<T>>> {
        self.prepare("all_gather", || {
            let send = (send, tiles.whole()?);
            let recv = (recv, tiles.blocks(self.size())?);
            let buffers = self.buffers(Kind::Exchange, send, recv, tiles.repeat)?;
            let TaskBuffers { send, recv, .. } = &buffers;
            let skipped = self.skipped();
            let packed = self.packed(recv, tiles, skipped.is_none())?;
            let state = plan_turns(tiles.repeat, |t| {
                let mut ops = vec![Op::AllGather(send.tile(t, 0)?, packed.buffer.clone())];
                for (rank, part) in packed.parts.iter().enumerate() {
                    if Some(rank) != skipped {
                        ops.push(Op::Copy(part.clone(), recv.tile(t, rank)?));
                    }
                }
                Ok(ops)
            })?;
            Ok((AllGather(buffers), state))
        })
    }

    /// Prepares `recv[t*c + i] = op of every rank's send[r*S + t*c + i]`.
    ///
    /// Unless `S = c`, it takes scratch memory of `c` elements for each rank, and as many copies.
    #[doc(alias = "ReduceScatter")]
    pub fn reduce_scatter<T: ElementOrDyn>(
        &self,
        send: &SharedBuffer<T>,
        recv: &SharedBuffer<T>,
        tiles: Tiles,
        op: ReduceOp,
    ) -> Result<Handle<ReduceScatter<T>>> {
        self.prepare("reduce_scatter", || {
            let send = (send, tiles.blocks(self.size())?);
            let recv = (recv, tiles.whole()?);
            let buffers = self.buffers(Kind::AllReduce(op), send, recv, tiles.repeat)?;
            let TaskBuffers { send, recv, .. } = &buffers;
            let packed = self.packed(send, tiles, true)?;
            let state = plan_turns(tiles.repeat, |t| {
                let mut ops = Vec::new();
                for (rank, part) in packed.parts.iter().enumerate() {
                    ops.push(Op::Copy(send.tile(t, rank)?, part.clone()));
                }
                let send = packed.buffer.clone();
                let recv = recv.tile(t, 0)?;
                ops.push(Op::ReduceScatter(send, recv, op));
                Ok(ops)
            })?;
            Ok((ReduceScatter(buffers), state))
        })
    }

    /// Prepares `recv[s*S + t*c + i] = rank s's send[r*S + t*c + i]`.
    #[doc(alias = "AlltoAll")]
    pub fn all_to_all<T: ElementOrDyn>(
        &self,
        send: &SharedBuffer<T>,
        recv: &SharedBuffer<T>,
        tiles: Tiles,
    ) -> Result<Handle<AllToAll<T>>> {
        self.prepare("all_to_all", || {
            let first = tiles.blocks(self.size())?;
            let send = (send, first.clone());
            let recv = (recv, first);
            let buffers = self.buffers(Kind::Exchange, send, recv, tiles.repeat)?;
            let state = plan_turns(tiles.repeat, |t| exchange(&buffers, t, self.skipped()))?;
            Ok((AllToAll(buffers), state))
        })
    }

    /// Prepares `repeat` turns of [`Comm::all_to_all_v`](crate::Comm::all_to_all_v).
    ///
    /// The splits are those of turn 0, and each turn moves every part on by its own length. So with
    /// several turns, leave room between the parts by [`Splits::from_ranges`].
    ///
    /// With a [step size](super::Builder::with_step_size), each commit and wait is for one step:
    /// see [`destinations`](Self::destinations) and [`sources`](Self::sources).
    #[doc(alias = "AlltoAllV")]
    pub fn all_to_all_v<T: ElementOrDyn>(
        &self,
        send: &SharedBuffer<T>,
        send_splits: &Splits,
        recv: &SharedBuffer<T>,
        recv_splits: &Splits,
        repeat: usize,
    ) -> Result<Handle<AllToAllV<T>>> {
        self.prepare("all_to_all_v", || {
            let rank = self.rank();
            let size = self.size();
            let steps = self.core.settings.step_size.map(|step_size| StepOrder {
                rank,
                size,
                step_size,
            });
            let commits = commits(repeat, steps.map_or(1, StepOrder::steps_per_turn))?;
            let sent = self.own_count(send_splits)?;
            let received = self.own_count(recv_splits)?;
            if sent != received {
                return Err(Error::invalid(format!(
                    "this rank sends itself {sent} elements, but receives {received} from itself; \
                     make its two splits agree"
                )));
            }
            let kind = steps.map_or(Kind::Exchange, |_| Kind::Directed);
            let send = (send, send_splits.clone());
            let recv = (recv, recv_splits.clone());
            let mut buffers = self.buffers(kind, send, recv, repeat)?;
            buffers.recv.require_disjoint()?;
            buffers.steps = steps;
            let state = plan_turns(commits, |t| match steps {
                Some(steps) => steps.plan(&buffers, t),
                None => exchange(&buffers, t, None),
            })?;
            Ok((AllToAllV(buffers), state))
        })
    }

    /// Runs the body of the method `name`, and puts the task that it plans last in the order.
    pub(super) fn prepare<K>(
        &self,
        name: &'static str,
        plan: impl FnOnce() -> Result<(K, State)>,
    ) -> Result<Handle<K>> {
        self.core.method(name, || {
            let (kind, state) = plan()?;
            let task = self.core.prepare(name, state)?;
            Ok(Handle { task, kind })
        })
    }

    /// Requires `splits` to suit the group, and gives this rank's count.
    pub(super) fn own_count(&self, splits: &Splits) -> Result<usize> {
        match splits.part(self.rank()) {
            Some(part) if splits.size() == self.size() => Ok(part.len()),
            _ => Err(Error::invalid(format!(
                "the splits are for {} ranks, but the group has {}; give a count for each, even 0",
                splits.size(),
                self.size()
            ))),
        }
    }

    pub(super) fn side<T: ElementOrDyn>(
        &self,
        kind: Kind,
        name: &str,
        (buffer, first): (&SharedBuffer<T>, Splits),
        repeat: usize,
    ) -> Result<TiledBuffer<T>> {
        require_device(name, buffer.device(), self.device())?;
        self.core.comm.check_type(kind, buffer.data_type())?;
        TiledBuffer::new(name, buffer, first, repeat)
    }

    fn buffers<T: ElementOrDyn>(
        &self,
        kind: Kind,
        send: (&SharedBuffer<T>, Splits),
        recv: (&SharedBuffer<T>, Splits),
        repeat: usize,
    ) -> Result<TaskBuffers<T>> {
        let sent = send.0.data_type();
        let received = recv.0.data_type();
        if sent != received {
            return Err(Error::invalid(format!(
                "send holds {sent}, but recv holds {received}; they must be of one type"
            )));
        }
        let send = self.side(kind, "send", send, repeat)?;
        let recv = self.side(kind, "recv", recv, repeat)?;
        require_no_overlap("send and recv", &send.buffer, &recv.buffer)?;
        let steps = None;
        Ok(TaskBuffers { send, recv, steps })
    }

    /// The block of `recv` that is left alone.
    fn skipped(&self) -> Option<usize> {
        self.core.settings.skips_own_block.then(|| self.rank())
    }

    /// Contiguous memory for one turn's tiles of `side`. It is `side` itself if that has no gaps
    /// and is `usable`, and scratch memory otherwise.
    fn packed<T: ElementOrDyn>(
        &self,
        side: &TiledBuffer<T>,
        tiles: Tiles,
        usable: bool,
    ) -> Result<Packed> {
        let count = tiles.count;
        let len = tiles.count * self.size();
        if usable && side.buffer.len() == len {
            let buffer = side.erased();
            let parts = Vec::new();
            return Ok(Packed { buffer, parts });
        }
        let buffer = self
            .device()
            .alloc_dyn(side.buffer.data_type(), len)?
            .into_shared();
        let part = |rank| buffer.share(rank * count..(rank + 1) * count);
        let parts = (0..self.size()).map(part).collect::<Result<_>>()?;
        Ok(Packed { buffer, parts })
    }
}

/// Tiles with no gaps between them, since HCCL's all-gather and reduce-scatter take no stride.
struct Packed {
    buffer: SharedBuffer<Dyn>,
    /// Each rank's part, if `buffer` is scratch memory.
    parts: Vec<SharedBuffer<Dyn>>,
}

fn plan_turns(turns: usize, plan: impl FnMut(usize) -> Result<Vec<Op>>) -> Result<State> {
    State::new((0..turns).map(plan))
}

fn unstrided(tiles: Tiles) -> Result<Splits> {
    match tiles.stride {
        None | Some(0) => tiles.whole(),
        Some(_) => Err(Error::invalid(
            "an all-reduce has one block, and so no stride; leave it out",
        )),
    }
}

fn exchange<T: ElementOrDyn>(
    TaskBuffers { send, recv, .. }: &TaskBuffers<T>,
    turn: usize,
    skipped: Option<usize>,
) -> Result<Vec<Op>> {
    let sent = send.splits(turn, skipped)?;
    let received = recv.splits(turn, skipped)?;
    let send = send.erased();
    let recv = recv.erased();
    Ok(vec![Op::AllToAllV(send, sent, recv, received)])
}
