//! LCCL's collectives, as a [`Subject`].

use hccl::{Comm, CountMatrix, Error, ErrorKind, Result};
use lccl::Lccl;

use super::{
    names::Named,
    op::Op,
    plan::Plan,
    shape::{Place, Shape, Split},
    subject::{Buffers, Call, Subject, Trial},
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
    match OPS.contains(&op) {
        true => Ok(()),
        false => Err(lacks(op)),
    }
}

fn lacks(op: Op) -> Error {
    let message = format!(
        "LCCL has no {}; use --lib hccl, or one of {}",
        op.name(),
        OPS.map(|op| op.name()).join(", ")
    );
    Error::new(ErrorKind::Unsupported, message)
}

pub struct LowLatency<'a> {
    pub plan: &'a Plan<'a>,
    pub comm: &'a Comm,
    pub lccl: &'a Lccl,
}

impl Subject for LowLatency<'_> {
    fn trial(&mut self, count: usize) -> Result<Trial<'_>> {
        let Self { plan, comm, lccl } = *self;
        let place @ Place { rank, ranks, root } = plan.place(lccl.rank());
        let buffers = Buffers::new(plan, lccl.device(), Shape::new(plan.args.op, place, count))?;
        let (mut x, mut y) = (buffers.input.clone(), buffers.output.clone());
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
                let split = Split { part, ranks };
                let matrix = CountMatrix::new(ranks, (0..ranks).flat_map(|from| split.row(from)))?;
                Box::new(move |s| lccl.all_to_all_vc(s, &x, &mut y, &matrix, comm))
            }
            Op::Barrier => Box::new(move |s| lccl.barrier(s)),
            other => return Err(lacks(other)),
        };
        Ok(Trial { buffers, call })
    }
}
