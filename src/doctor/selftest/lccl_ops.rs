//! LCCL. Its kernels report success for calls that they do not support, so results must be checked.

use hccl::{Comm, Error, ErrorKind, Feature, ReduceOp, Result, Runtime, Stream, f16};
use lccl::{Config, Lccl};

use super::{
    Case,
    case::{PART, data, input_at, total},
    expect,
};

pub const CASES: &[Case] = &[
    Case::on_ranks("lccl/collectives", collectives),
    Case::on_ranks("lccl/in-place", in_place),
    Case::on_ranks("lccl/all-to-all", all_to_all),
    Case::on_ranks("lccl/quantized", quantized),
];

fn open(comm: &Comm) -> Result<Lccl> {
    if !Runtime::get()?.supports(Feature::Lccl) {
        let message = "it needs ATB's liblcal.so; source ATB's set_env.sh";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Lccl::from_comm(comm, &Config::new())
}

fn collectives(comm: &Comm, stream: &Stream) -> Result<()> {
    let lccl = open(comm)?;
    let rank = comm.rank();
    let size = comm.size();
    let mut x = stream.upload(&data(rank, size * PART))?;
    let mut whole = stream.zeros(size * PART)?;
    let mut part = stream.zeros(PART)?;
    let sums = |range: std::ops::Range<usize>| range.map(|index| total(size, index));
    lccl.all_reduce(stream, &x, &mut whole, ReduceOp::Sum)?;
    expect("all-reduce", &stream.download(&whole)?, sums(0..x.len()))?;
    lccl.reduce_scatter(stream, &x, &mut part, ReduceOp::Sum)?;
    let own = rank * PART..(rank + 1) * PART;
    expect("reduce-scatter", &stream.download(&part)?, sums(own))?;
    lccl.all_gather(stream, &x.slice(..PART)?, &mut whole)?;
    let all = (0..size).flat_map(|from| data(from, PART));
    expect("all-gather", &stream.download(&whole)?, all)?;
    lccl.broadcast(stream, &mut x, size - 1)?;
    expect("broadcast", &stream.download(&x)?, data(size - 1, x.len()))?;
    lccl.close()
}

fn in_place(comm: &Comm, stream: &Stream) -> Result<()> {
    let lccl = open(comm)?;
    let mut x = stream.upload(&data(comm.rank(), PART))?;
    lccl.all_reduce_in_place(stream, &mut x, ReduceOp::Sum)?;
    let sums = (0..PART).map(|index| total(comm.size(), index));
    expect("the sum", &stream.download(&x)?, sums)
}

/// The plain form, then the same buffer as three rows.
fn all_to_all(comm: &Comm, stream: &Stream) -> Result<()> {
    let lccl = open(comm)?;
    let rank = comm.rank();
    let size = comm.size();
    let x = stream.upload(&data(rank, 3 * size * PART))?;
    let mut y = stream.zeros(x.len())?;
    let bands = |rows: usize| {
        let width = 3 * PART / rows;
        let index = move |at: usize| (at / width * size + rank) * width + at % width;
        (0..size).flat_map(move |from| (0..3 * PART).map(move |at| input_at(from, index(at))))
    };
    lccl.all_to_all(stream, &x, &mut y)?;
    expect("the plain form", &stream.download(&y)?, bands(1))?;
    lccl.all_to_all_strided(stream, &x, &mut y, size * PART)?;
    expect("the strided form", &stream.download(&y)?, bands(3))
}

/// Small whole numbers, whose sum is exact in f16 in any order.
fn quantized(comm: &Comm, stream: &Stream) -> Result<()> {
    let lccl = open(comm)?;
    let element = |rank: usize, index: usize| ((rank + index) % 7) as i8 - 3;
    let scale = |index: usize| (index % 16) as f32;
    let scales = Vec::from_iter((0..16).map(|index| f16::from_f32(scale(index))));
    let quantization = lccl.quantization(stream, &scales, f16::ONE)?;
    let x = Vec::from_iter((0..16 * PART).map(|index| element(comm.rank(), index)));
    let mut y = stream.zeros(x.len())?;
    lccl.all_reduce_quantized(stream, &stream.upload(&x)?, &mut y, &quantization)?;
    let term = |rank, index| f32::from(element(rank, index) + 1) * scale(index);
    let sum = |index| f16::from_f32((0..comm.size()).map(|rank| term(rank, index)).sum());
    expect("the sum", &stream.download(&y)?, (0..x.len()).map(sum))
}
