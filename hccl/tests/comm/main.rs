//! Communicators, through the safe API.

mod endurance;
mod failures;
mod faults;
mod footprint;
mod foreign;
mod futures;
mod graphs;
mod groups;
mod halves;
mod names;
mod property;
mod rank_tables;
mod reference;
mod refusals;
mod retries;
mod root_info;
mod servers;
mod shared_card;
mod shuffle;
mod timeouts;

use hccl::{Comm, ReduceOp, Result, Stream};

/// The sum of every rank's number plus one, by an all-reduce.
fn triangle(comm: &Comm, stream: &Stream) -> Result<usize> {
    let x = stream.upload(&[comm.rank() as i32 + 1])?;
    let mut y = stream.zeros::<i32>(1)?;
    comm.all_reduce(stream, &x, &mut y, ReduceOp::Sum)?;
    Ok(stream.download(&y)?[0] as usize)
}

/// A group on the first `size` devices whose ranks have each made `call` once, so that one thread
/// can make it for all of them.
fn connected(size: usize, call: impl Fn(&Comm, &Stream) -> Result<()> + Sync) -> Result<Vec<Comm>> {
    hccl::spawn(size, |comm| {
        call(&comm, &comm.device().new_stream()?)?;
        Ok(comm)
    })
}
