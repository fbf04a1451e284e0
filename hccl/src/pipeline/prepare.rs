//! Preparing the collectives: checking their arguments, and planning each turn.

use super::{
    Handle, Pipeline, Tiles,
    iterate::Ring,
    kind::{AllGather, AllReduce, AllToAll, AllToAllV, ReduceScatter, Sides},
    layout::{Side, commits, require_apart},
    op::Op,
    require_device,
    task::State,
};
use crate::{Dyn, ElementOrDyn, Error, ReduceOp, Result, SharedBuffer, Splits, comm::Kind};
use acl::internal::prelude::*;

/// Preparing queues nothing and contacts no peer. A buffer may be longer than the task needs, and
/// what lies outside the tiles is never touched. In the formulas, `c` is the count, `S` the stride,
/// `t` the turn, `r` this rank, and `i < c`.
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
            let sides = self.sides(kind, (send, first.clone()), (recv, first), tiles.repeat)?;
            let state = each_turn(tiles.repeat, |t| {
                let send = sides.send.tile(t, 0)?;
                let recv = sides.recv.tile(t, 0)?;
                Ok(vec![Op::AllReduce(send, recv, op)])
            })?;
            Ok((AllReduce(sides), state))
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
            let ring = None;
            let state = each_turn(tiles.repeat, |t| {
                Ok(vec![Op::AllReduceInPlace(recv.tile(t, 0)?, op)])
            })?;
            Ok((AllReduce(Sides { send, recv, ring }), state))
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
            let sides = self.sides(Kind::Exchange, send, recv, tiles.repeat)?;
            let Sides { send, recv, .. } = &sides;
            let skipped = self.skipped();
            let packed = self.packed(recv, tiles, skipped.is_none())?;
            let state = each_turn(tiles.repeat, |t| {
                let mut ops = vec![Op::AllGather(send.tile(t, 0)?, packed.buffer.clone())];
                for (rank, part) in packed.parts.iter().enumerate() {
                    if Some(rank) != skipped {
                        ops.push(Op::Copy(part.clone(), recv.tile(t, rank)?));
                    }
                }
                Ok(ops)
            })?;
            Ok((AllGather(sides), state))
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
            let sides = self.sides(Kind::AllReduce(op), send, recv, tiles.repeat)?;
            let Sides { send, recv, .. } = &sides;
            let packed = self.packed(send, tiles, true)?;
            let state = each_turn(tiles.repeat, |t| {
                let mut ops = Vec::new();
                for (rank, part) in packed.parts.iter().enumerate() {
                    ops.push(Op::Copy(send.tile(t, rank)?, part.clone()));
                }
                let send = packed.buffer.clone();
                let recv = recv.tile(t, 0)?;
                ops.push(Op::ReduceScatter(send, recv, op));
                Ok(ops)
            })?;
            Ok((ReduceScatter(sides), state))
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
            let sides = self.sides(Kind::Exchange, send, recv, tiles.repeat)?;
            let state = each_turn(tiles.repeat, |t| exchange(&sides, t, self.skipped()))?;
            Ok((AllToAll(sides), state))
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
            let ring = self.core.settings.step_size.map(|step_size| Ring {
                rank,
                size,
                step_size,
            });
            let commits = commits(repeat, ring.map_or(1, Ring::steps_per_turn))?;
            let sent = self.own_count(send_splits)?;
            let received = self.own_count(recv_splits)?;
            if sent != received {
                return Err(Error::invalid(format!(
                    "this rank sends itself {sent} elements, but receives {received} from itself; \
                     make its two splits agree"
                )));
            }
            let kind = ring.map_or(Kind::Exchange, |_| Kind::Directed);
            let send = (send, send_splits.clone());
            let recv = (recv, recv_splits.clone());
            let mut sides = self.sides(kind, send, recv, repeat)?;
            sides.recv.require_disjoint()?;
            sides.ring = ring;
            let state = each_turn(commits, |t| match ring {
                Some(ring) => ring.plan(&sides, t),
                None => exchange(&sides, t, None),
            })?;
            Ok((AllToAllV(sides), state))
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
    ) -> Result<Side<T>> {
        require_device(name, buffer.device(), self.device())?;
        self.core.comm.check_type(kind, buffer.data_type())?;
        Side::new(name, buffer, first, repeat)
    }

    fn sides<T: ElementOrDyn>(
        &self,
        kind: Kind,
        send: (&SharedBuffer<T>, Splits),
        recv: (&SharedBuffer<T>, Splits),
        repeat: usize,
    ) -> Result<Sides<T>> {
        let sent = send.0.data_type();
        let received = recv.0.data_type();
        if sent != received {
            return Err(Error::invalid(format!(
                "send holds {sent}, but recv holds {received}; they must be of one type"
            )));
        }
        let send = self.side(kind, "send", send, repeat)?;
        let recv = self.side(kind, "recv", recv, repeat)?;
        require_apart("send and recv", &send.buffer, &recv.buffer)?;
        let ring = None;
        Ok(Sides { send, recv, ring })
    }

    /// The block of `recv` that is left alone.
    fn skipped(&self) -> Option<usize> {
        self.core.settings.skips_own_block.then(|| self.rank())
    }

    /// Memory for a turn's tiles of `side` with no gaps: `side` itself, if it is that and `usable`.
    fn packed<T: ElementOrDyn>(
        &self,
        side: &Side<T>,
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

/// What HCCL's all-gather and reduce-scatter take, since they have no stride.
struct Packed {
    buffer: SharedBuffer<Dyn>,
    /// Each rank's part, if `buffer` is scratch memory.
    parts: Vec<SharedBuffer<Dyn>>,
}

fn each_turn(turns: usize, plan: impl FnMut(usize) -> Result<Vec<Op>>) -> Result<State> {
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
    Sides { send, recv, .. }: &Sides<T>,
    turn: usize,
    skipped: Option<usize>,
) -> Result<Vec<Op>> {
    let sent = send.splits(turn, skipped)?;
    let received = recv.splits(turn, skipped)?;
    let send = send.erased();
    let recv = recv.erased();
    Ok(vec![Op::AllToAllV(send, sent, recv, received)])
}
