//! Send and receive.

use hccl::{Comm, Result, SendRecv, Stream};

use super::{
    Case,
    case::{PART, data, need_peer},
    expect,
};

pub const CASES: &[Case] = &[
    Case::on_ranks("send-recv/chain", chain),
    Case::on_ranks("send-recv/batch", batch),
];

/// Rank 0's data is handed on from rank to rank.
fn chain(comm: &Comm, stream: &Stream) -> Result<()> {
    need_peer(comm.size())?;
    let rank = comm.rank();
    let mut x = stream.upload(&data(rank, PART))?;
    if rank > 0 {
        comm.recv(stream, &mut x, rank - 1)?;
    }
    if rank + 1 < comm.size() {
        comm.send(stream, &x, rank + 1)?;
    }
    expect("rank 0's data", &stream.download(&x)?, data(0, PART))
}

/// A ring in which every rank sends first.
fn batch(comm: &Comm, stream: &Stream) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.size();
    let next = (rank + 1) % ranks;
    let previous = (rank + ranks - 1) % ranks;
    let x = stream.upload(&data(rank, PART))?;
    let mut y = stream.zeros::<f32>(PART)?;
    comm.send_recv(
        stream,
        &[SendRecv::send(&x, next), SendRecv::recv(&mut y, previous)],
    )?;
    expect(
        "the neighbour's data",
        &stream.download(&y)?,
        data(previous, PART),
    )
}
