//! HCCL's collectives, sends and receives, as a [`Workload`].

use hccl::{Comm, CountMatrix, Result, SendRecv, Splits};

use super::{
    op::Op,
    plan::Plan,
    shape::{Participant, Shape, UnevenSplit},
    workload::{Buffers, Call, PreparedCall, Workload},
};

pub struct HcclOps<'a> {
    pub plan: &'a Plan<'a>,
    pub comm: &'a Comm,
}

impl Workload for HcclOps<'_> {
    fn prepare(&mut self, count: usize) -> Result<PreparedCall<'_>> {
        let Self { plan, comm } = *self;
        let participant @ Participant { rank, ranks, root } = plan.participant(comm.rank());
        let buffers = Buffers::new(
            plan,
            comm.device(),
            Shape::new(plan.args.op, participant, count),
        )?;
        let mut x = buffers.input.clone();
        let mut y = buffers.output.clone();
        let op = plan.args.reduction.into();
        let split = UnevenSplit {
            part: count / ranks,
            ranks,
        };
        let call: Call<'_> = match plan.args.op {
            Op::AllReduce => Box::new(move |s| comm.all_reduce(s, &x, &mut y, op)),
            Op::Reduce => {
                if rank != root {
                    y = comm.device().alloc_dyn(plan.element(), count)?.into();
                }
                Box::new(move |s| comm.reduce(s, &x, &mut y, op, root))
            }
            Op::Broadcast if rank == root => Box::new(move |s| comm.broadcast(s, &mut x, root)),
            Op::Broadcast => Box::new(move |s| comm.broadcast(s, &mut y, root)),
            Op::Scatter => Box::new(move |s| comm.scatter(s, &x, &mut y, root)),
            Op::Gather => Box::new(move |s| comm.gather(s, &x, &mut y, root)),
            Op::AllGather => Box::new(move |s| comm.all_gather(s, &x, &mut y)),
            Op::AllGatherV => {
                let splits = Splits::new(split.row(0))?;
                Box::new(move |s| comm.all_gather_v(s, &x, &mut y, &splits))
            }
            Op::ReduceScatter => Box::new(move |s| comm.reduce_scatter(s, &x, &mut y, op)),
            Op::ReduceScatterV => {
                let splits = Splits::new(split.row(0))?;
                Box::new(move |s| comm.reduce_scatter_v(s, &x, &splits, &mut y, op))
            }
            Op::AllToAll => Box::new(move |s| comm.all_to_all(s, &x, &mut y)),
            Op::AllToAllV => {
                let sent = Splits::new(split.row(rank))?;
                let received = Splits::new((0..ranks).map(|from| split.len(from, rank)))?;
                Box::new(move |s| comm.all_to_all_v(s, &x, &sent, &mut y, &received))
            }
            Op::AllToAllVc => {
                let matrix = CountMatrix::new(ranks, (0..ranks).flat_map(|from| split.row(from)))?;
                Box::new(move |s| comm.all_to_all_vc(s, &x, &mut y, &matrix))
            }
            Op::BatchSendRecv => {
                let next = (rank + 1) % ranks;
                let previous = (rank + ranks - 1) % ranks;
                Box::new(move |s| {
                    comm.send_recv(
                        s,
                        &[SendRecv::send(&x, next), SendRecv::recv(&mut y, previous)],
                    )
                })
            }
            Op::PingPong => Box::new(move |s| match rank {
                0 => comm.send(s, &x, 1).and_then(|()| comm.recv(s, &mut y, 1)),
                1 => comm.recv(s, &mut y, 0).and_then(|()| comm.send(s, &x, 0)),
                _ => Ok(()),
            }),
            Op::Barrier => Box::new(move |s| comm.barrier(s)),
            Op::Put | Op::Get => unreachable!("they are a workload of their own"),
        };
        Ok(PreparedCall { buffers, call })
    }
}
