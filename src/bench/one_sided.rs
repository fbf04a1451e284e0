//! One-sided put and get, as a [`Workload`]. Rank 0 moves scattered blocks to or from rank 1.

use std::net::Ipv4Addr;

use hccl::{
    Backend, Comm, Result, Runtime, SharedBuffer,
    link::{Extent, Link, LinkBuilder, Region},
    ranktable::RankTable,
};

use super::{
    op::Op,
    plan::Plan,
    shape::{Piece, Shape, Source},
    workload::{Buffers, Call, PreparedCall, Workload},
};
use crate::{errors, pair_link};

/// Each block costs about 50 bytes of host memory.
const MAX_BLOCKS: usize = 1 << 24;

pub struct OneSided<'a> {
    plan: &'a Plan<'a>,
    rank: usize,
    /// In elements.
    block: usize,
    /// The source or the destination, at the largest size.
    memory: SharedBuffer<u8>,
    link: Option<Link>,
}

impl<'a> OneSided<'a> {
    pub fn open(plan: &'a Plan<'a>, comm: &Comm) -> Result<Self> {
        let device = comm.device();
        let rank = comm.rank();
        let element = plan.element().size();
        let block = (plan.args.block / element).max(1);
        if plan.largest() / (block * element) > MAX_BLOCKS {
            let message = format!("that is over {MAX_BLOCKS} blocks; raise --block, or lower -e");
            return Err(errors::invalid(message));
        }
        let memory = device.alloc_aligned(if rank < 2 { plan.largest().max(1) } else { 1 })?;
        let builder = Link::builder(device).with_region(&Region::register("bench", &memory)?);
        Ok(Self {
            plan,
            rank,
            block,
            memory,
            link: (rank < 2).then(|| link(plan, comm, builder)).transpose()?,
        })
    }
}

fn link(plan: &Plan<'_>, comm: &Comm, mut builder: LinkBuilder) -> Result<Link> {
    let Some(table) = &plan.args.ranks.rank_table else {
        let hint = if plan.args.ranks.threads {
            "without --threads, each rank is a process"
        } else {
            "between hosts, give --rank-table"
        };
        return pair_link::link(comm, &builder).map_err(|error| errors::with_hint(&error, hint));
    };
    if Runtime::get()?.backend() == Backend::Mock {
        // The mock runs all of the table's servers on this host.
        builder = builder.with_host_ip(Ipv4Addr::LOCALHOST.into());
    }
    let builder = builder.with_name(pair_link::shared_random_hex(comm)?);
    builder.pair(&RankTable::read(table)?, comm.rank(), 1 - comm.rank())
}

/// The blocks arrive in reverse order, so that no two can be merged.
fn shape(op: Op, rank: usize, count: usize, block: usize) -> Shape {
    let from = usize::from(op == Op::Get);
    let piece = |start: usize| Piece {
        source: Source::Rank(from),
        start,
        len: block.min(count - start),
    };
    Shape {
        input: if rank == from { count } else { 0 },
        output: if rank == 1 - from {
            (0..count).step_by(block).rev().map(piece).collect()
        } else {
            Vec::new()
        },
    }
}

impl Workload for OneSided<'_> {
    fn prepare(&mut self, count: usize) -> Result<PreparedCall<'_>> {
        let op = self.plan.args.op;
        let element = self.plan.element();
        let ours = shape(op, self.rank, count, self.block);
        let part = |len| self.memory.share(..len * element.size())?.cast_dyn(element);
        let buffers = Buffers {
            input: part(ours.input)?,
            output: part(ours.output_len())?,
            expected: ours.output,
        };
        let Some(link) = self.link.as_ref().filter(|_| self.rank == 0) else {
            let call: Call<'_> = Box::new(|_| Ok(()));
            return Ok(PreparedCall { buffers, call });
        };
        let extent = |piece: &Piece| {
            let from = piece.start * element.size();
            let len = piece.len * element.size();
            let to = count * element.size() - from - len;
            match op {
                Op::Put => Extent::new(from, to, len),
                _ => Extent::new(to, from, len),
            }
        };
        let pieces = shape(op, usize::from(op == Op::Put), count, self.block).output;
        let extents: Vec<_> = pieces.iter().rev().map(extent).collect();
        let mut memory = self.memory.clone();
        let remote = link.remote_region("bench")?;
        let call: Call<'_> = Box::new(move |stream| {
            // The link has streams of its own, and this one may hold a refill.
            stream.synchronize()?;
            match op {
                Op::Put => link.put(&memory, &remote, extents.iter().copied())?.wait(),
                _ => link
                    .get(&mut memory, &remote, extents.iter().copied())?
                    .wait(),
            }
        });
        Ok(PreparedCall { buffers, call })
    }
}
