//! LCCL's collectives, as a [`Workload`].

use hccl::{Comm, CountMatrix, Error, ErrorKind, Result};
use lccl::Lccl;

use super::{
    names::Named,
    op::Op,
    plan::Plan,
    shape::{Participant, Shape, UnevenSplit},
    workload::{Buffers, Call, PreparedCall, Workload},
};

const OPS: [Op; 7] = [
    Op::AllReduce,
    Op::Broadcast,
    Op::AllGather,
    Op::ReduceScatter,
    Op::AllToAll,
    Op::AllToAllVc,
    Op::Barrier,
];

pub fn require_op(op: Op) -> Result<()> {
    if OPS.contains(&op) {
        Ok(())
    } else {
        Err(unsupported(op))
    }
}

fn unsupported(op: Op) -> Error {
    let message = format!(
        "LCCL has no {}; use --lib hccl, or one of {}",
        op.name(),
        OPS.map(|op| op.name()).join(", ")
    );
    Error::new(ErrorKind::Unsupported, message)
}

pub struct LcclOps<'a> {
    pub plan: &'a Plan<'a>,
    pub comm: &'a Comm,
    pub lccl: &'a Lccl,
}

impl Workload for LcclOps<'_> {
    fn prepare(&mut self, count: usize) -> Result<PreparedCall<'_>> {
        let Self { plan, comm, lccl } = *self;
        let participant @ Participant { rank, ranks, root } = plan.participant(lccl.rank());
        let buffers = Buffers::new(
            plan,
            lccl.device(),
            Shape::new(plan.args.op, participant, count),
        )?;
        let mut x = buffers.input.clone();
        let mut y = buffers.output.clone();
        let op = plan.args.reduction.into();
        let call: Call<'_> = match plan.args.op {
            Op::AllReduce => Box::new(move |s| lccl.all_reduce(s, &x, &mut y, op)),
            Op::Broadcast if rank == root => Box::new(move |s| lccl.broadcast(s, &mut x, root)),
            Op::Broadcast => Box::new(move |s| lccl.broadcast(s, &mut y, root)),
            Op::AllGather => Box::new(move |s| lccl.all_gather(s, &x, &mut y)),
            Op::ReduceScatter => Box::new(move |s| lccl.reduce_scatter(s, &x, &mut y, op)),
            Op::AllToAll => Box::new(move |s| lccl.all_to_all(s, &x, &mut y)),
            Op::AllToAllVc => {
                let part = count / ranks;
                let split = UnevenSplit { part, ranks };
                let matrix = CountMatrix::new(ranks, (0..ranks).flat_map(|from| split.row(from)))?;
                Box::new(move |s| lccl.all_to_all_vc(s, &x, &mut y, &matrix, comm))
            }
            Op::Barrier => Box::new(move |s| lccl.barrier(s)),
            other => return Err(unsupported(other)),
        };
        Ok(PreparedCall { buffers, call })
    }
}
