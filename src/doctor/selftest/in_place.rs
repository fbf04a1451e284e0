//! The in-place forms, which HCCL's manual does not promise.

use hccl::{Comm, ReduceOp, Result, Stream};

use super::{
    Case,
    case::{PART, data, input_at, total},
    expect,
};

pub const CASES: &[Case] = &[
    Case::on_ranks("in-place/all-reduce", |c, s| both_sizes(c, s, all_reduce)),
    Case::on_ranks("in-place/reduce", |c, s| both_sizes(c, s, reduce)),
    Case::on_ranks("in-place/all-gather", |c, s| both_sizes(c, s, all_gather)),
    Case::on_ranks("in-place/reduce-scatter", |c, s| {
        both_sizes(c, s, reduce_scatter)
    }),
];

/// HCCL chooses its algorithm by the size.
fn both_sizes(
    comm: &Comm,
    stream: &Stream,
    case: fn(&Comm, &Stream, usize) -> Result<()>,
) -> Result<()> {
    case(comm, stream, PART)?;
    case(comm, stream, 128 * PART)
}

fn all_reduce(comm: &Comm, stream: &Stream, len: usize) -> Result<()> {
    let mut x = stream.upload(&data(comm.rank(), len))?;
    comm.all_reduce_in_place(stream, &mut x, ReduceOp::Sum)?;
    expect(
        "the sum",
        &stream.download(&x)?,
        (0..len).map(|index| total(comm.size(), index)),
    )
}

fn reduce(comm: &Comm, stream: &Stream, len: usize) -> Result<()> {
    let mut x = stream.upload(&data(comm.rank(), len))?;
    comm.reduce_in_place(stream, &mut x, ReduceOp::Sum, 0)?;
    if comm.rank() != 0 {
        return Ok(());
    }
    expect(
        "the sum",
        &stream.download(&x)?,
        (0..len).map(|index| total(comm.size(), index)),
    )
}

fn all_gather(comm: &Comm, stream: &Stream, part: usize) -> Result<()> {
    let len = comm.size() * part;
    let mut x = stream.upload(&data(comm.rank(), len))?;
    comm.all_gather_in_place(stream, &mut x)?;
    expect(
        "all parts",
        &stream.download(&x)?,
        (0..len).map(|index| input_at(index / part, index)),
    )
}

fn reduce_scatter(comm: &Comm, stream: &Stream, part: usize) -> Result<()> {
    let mut x = stream.upload(&data(comm.rank(), comm.size() * part))?;
    comm.reduce_scatter_in_place(stream, &mut x, ReduceOp::Sum)?;
    let own = comm.rank() * part..(comm.rank() + 1) * part;
    let got = stream.download(&x.slice(own.clone())?)?;
    expect(
        "this rank's sums",
        &got,
        own.map(|index| total(comm.size(), index)),
    )
}
