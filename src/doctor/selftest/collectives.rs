//! Every collective, with the last rank as the root.

use hccl::{Comm, CountMatrix, Element, ReduceOp, Result, Splits, Stream, bf16, f16};

use super::{
    Case,
    case::{PART, data, input_at, total},
    expect,
};

pub const CASES: &[Case] = &[
    Case::on_ranks("collectives/all-reduce", all_reduce),
    Case::on_ranks("collectives/all-reduce-ops", reductions),
    Case::on_ranks("collectives/all-reduce-i8", |c, s| typed(c, s, i8::from)),
    Case::on_ranks("collectives/all-reduce-i16", |c, s| typed(c, s, i16::from)),
    Case::on_ranks("collectives/all-reduce-i32", |c, s| typed(c, s, i32::from)),
    Case::on_ranks("collectives/all-reduce-i64", |c, s| typed(c, s, i64::from)),
    Case::on_ranks("collectives/all-reduce-f16", |c, s| typed(c, s, f16::from)),
    Case::on_ranks("collectives/all-reduce-bf16", |c, s| {
        typed(c, s, bf16::from)
    }),
    Case::on_ranks("collectives/reduce", reduce),
    Case::on_ranks("collectives/broadcast", broadcast),
    Case::on_ranks("collectives/scatter", scatter),
    Case::on_ranks("collectives/gather", gather),
    Case::on_ranks("collectives/all-gather", all_gather),
    Case::on_ranks("collectives/all-gather-v", all_gather_v),
    Case::on_ranks("collectives/reduce-scatter", reduce_scatter),
    Case::on_ranks("collectives/reduce-scatter-v", reduce_scatter_v),
    Case::on_ranks("collectives/all-to-all", all_to_all),
    Case::on_ranks("collectives/all-to-all-v", |c, s| {
        uneven_all_to_all(c, s, false)
    }),
    Case::on_ranks("collectives/all-to-all-vc", |c, s| {
        uneven_all_to_all(c, s, true)
    }),
    Case::on_ranks("collectives/barrier", barrier),
];

/// On views that start one element into their buffers.
fn all_reduce(comm: &Comm, stream: &Stream) -> Result<()> {
    let x = stream.upload(&data(comm.rank(), PART))?;
    let mut y = stream.zeros::<f32>(PART + 1)?;
    comm.all_reduce(
        stream,
        &x.slice(1..)?,
        &mut y.slice_mut(1..PART)?,
        ReduceOp::Sum,
    )?;
    let sums = (1..PART).map(|index| total(comm.size(), index));
    expect(
        "the sum",
        &stream.download(&y)?,
        [0.0].into_iter().chain(sums).chain([0.0]),
    )
}

/// At each index, one rank has 2, the next -3 and the others 1.
fn operand(ranks: usize, rank: usize, index: usize) -> i8 {
    *[2, -3].get((rank + index) % ranks).unwrap_or(&1)
}

fn reductions(comm: &Comm, stream: &Stream) -> Result<()> {
    reduction(comm, stream, ReduceOp::Prod, |a, b| a * b, f32::from)?;
    reduction(comm, stream, ReduceOp::Max, i8::max, f32::from)?;
    reduction(comm, stream, ReduceOp::Min, i8::min, f32::from)
}

fn typed<T: Element + PartialEq>(comm: &Comm, stream: &Stream, from: fn(i8) -> T) -> Result<()> {
    reduction(comm, stream, ReduceOp::Sum, i8::wrapping_add, from)
}

fn reduction<T: Element + PartialEq>(
    comm: &Comm,
    stream: &Stream,
    op: ReduceOp,
    step: fn(i8, i8) -> i8,
    from: fn(i8) -> T,
) -> Result<()> {
    let ranks = comm.size();
    let input = Vec::from_iter((0..PART).map(|index| from(operand(ranks, comm.rank(), index))));
    let mut y = stream.zeros::<T>(PART)?;
    comm.all_reduce(stream, &stream.upload(&input)?, &mut y, op)?;
    let answer = |index| {
        (0..ranks)
            .map(|rank| operand(ranks, rank, index))
            .reduce(step)
    };
    expect(
        &format!("the {op}"),
        &stream.download(&y)?,
        (0..PART).filter_map(answer).map(from),
    )
}

fn reduce(comm: &Comm, stream: &Stream) -> Result<()> {
    let root = comm.size() - 1;
    let x = stream.upload(&data(comm.rank(), PART))?;
    let mut y = stream.zeros(PART)?;
    comm.reduce(stream, &x, &mut y, ReduceOp::Sum, root)?;
    if comm.rank() != root {
        return Ok(());
    }
    expect(
        "the sum",
        &stream.download(&y)?,
        (0..PART).map(|index| total(comm.size(), index)),
    )
}

fn broadcast(comm: &Comm, stream: &Stream) -> Result<()> {
    let root = comm.size() - 1;
    let mut x = stream.upload(&data(comm.rank(), PART))?;
    comm.broadcast(stream, &mut x, root)?;
    expect("the root's data", &stream.download(&x)?, data(root, PART))
}

fn scatter(comm: &Comm, stream: &Stream) -> Result<()> {
    let rank = comm.rank();
    let root = comm.size() - 1;
    let x = stream.upload(&data(rank, comm.size() * PART))?;
    let mut y = stream.zeros(PART)?;
    comm.scatter(stream, &x, &mut y, root)?;
    expect(
        "this rank's part",
        &stream.download(&y)?,
        (0..PART).map(|index| input_at(root, rank * PART + index)),
    )
}

fn gather(comm: &Comm, stream: &Stream) -> Result<()> {
    let root = comm.size() - 1;
    let senders = if comm.rank() == root { comm.size() } else { 0 };
    let x = stream.upload(&data(comm.rank(), PART))?;
    let mut y = stream.zeros(senders * PART)?;
    comm.gather(stream, &x, &mut y, root)?;
    expect(
        "all parts",
        &stream.download(&y)?,
        (0..senders).flat_map(|from| data(from, PART)),
    )
}

fn all_gather(comm: &Comm, stream: &Stream) -> Result<()> {
    let x = stream.upload(&data(comm.rank(), PART))?;
    let mut y = stream.zeros(comm.size() * PART)?;
    comm.all_gather(stream, &x, &mut y)?;
    expect(
        "all parts",
        &stream.download(&y)?,
        (0..comm.size()).flat_map(|from| data(from, PART)),
    )
}

/// How much `from` has for `to`. From three ranks up, some parts are empty.
fn uneven(from: usize, to: usize) -> usize {
    (2 * from + to + 1) % 3 * (100 + from)
}

/// Where that part starts.
fn start(from: usize, to: usize) -> usize {
    (0..to).map(|earlier| uneven(from, earlier)).sum()
}

fn all_gather_v(comm: &Comm, stream: &Stream) -> Result<()> {
    let splits = Splits::new((0..comm.size()).map(|rank| uneven(0, rank)))?;
    let part = |rank| data(rank, uneven(0, rank));
    let x = stream.upload(&part(comm.rank()))?;
    let mut y = stream.zeros(splits.extent())?;
    comm.all_gather_v(stream, &x, &mut y, &splits)?;
    expect(
        "all parts",
        &stream.download(&y)?,
        (0..comm.size()).flat_map(part),
    )
}

fn reduce_scatter(comm: &Comm, stream: &Stream) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.size();
    let x = stream.upload(&data(rank, ranks * PART))?;
    let mut y = stream.zeros(PART)?;
    comm.reduce_scatter(stream, &x, &mut y, ReduceOp::Sum)?;
    expect(
        "this rank's sums",
        &stream.download(&y)?,
        (0..PART).map(|index| total(ranks, rank * PART + index)),
    )
}

fn reduce_scatter_v(comm: &Comm, stream: &Stream) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.size();
    let splits = Splits::new((0..ranks).map(|rank| uneven(0, rank)))?;
    let x = stream.upload(&data(rank, splits.extent()))?;
    let mut y = stream.zeros(uneven(0, rank))?;
    comm.reduce_scatter_v(stream, &x, &splits, &mut y, ReduceOp::Sum)?;
    let own = start(0, rank)..start(0, rank + 1);
    expect(
        "this rank's sums",
        &stream.download(&y)?,
        own.map(|index| total(ranks, index)),
    )
}

fn all_to_all(comm: &Comm, stream: &Stream) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.size();
    let x = stream.upload(&data(rank, ranks * PART))?;
    let mut y = stream.zeros(ranks * PART)?;
    comm.all_to_all(stream, &x, &mut y)?;
    let part = |from| (0..PART).map(move |index| input_at(from, rank * PART + index));
    expect(
        "the parts",
        &stream.download(&y)?,
        (0..ranks).flat_map(part),
    )
}

fn uneven_all_to_all(comm: &Comm, stream: &Stream, by_matrix: bool) -> Result<()> {
    let rank = comm.rank();
    let ranks = comm.size();
    let row = |from| (0..ranks).map(move |to| uneven(from, to));
    let sent = Splits::new(row(rank))?;
    let received = Splits::new((0..ranks).map(|from| uneven(from, rank)))?;
    let x = stream.upload(&data(rank, sent.extent()))?;
    let mut y = stream.zeros(received.extent())?;
    if by_matrix {
        comm.all_to_all_vc(
            stream,
            &x,
            &mut y,
            &CountMatrix::new(ranks, (0..ranks).flat_map(row))?,
        )?;
    } else {
        comm.all_to_all_v(stream, &x, &sent, &mut y, &received)?;
    }
    let part =
        |from| (start(from, rank)..start(from, rank + 1)).map(move |index| input_at(from, index));
    expect(
        "the parts",
        &stream.download(&y)?,
        (0..ranks).flat_map(part),
    )
}

/// Rank 0 comes late. The ranks are threads, so they can see whether it has come.
fn barrier(comm: &Comm, stream: &Stream) -> Result<()> {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    static ARRIVED: AtomicUsize = AtomicUsize::new(0);
    if comm.rank() == 0 {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    ARRIVED.fetch_add(1, SeqCst);
    comm.barrier(stream)?;
    stream.synchronize()?;
    expect(
        "the ranks that had arrived",
        &[ARRIVED.load(SeqCst)],
        [comm.size()],
    )
}
