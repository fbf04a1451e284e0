//! A row-parallel matmul whose tiles are summed across ranks while the next are computed.

use std::{
    thread,
    time::{Duration, Instant},
};

use hccl::{
    Comm, DeviceBuffer, Operand,
    ReduceOp::Sum,
    Result, Stream, ViewMut,
    pipeline::{Pipeline, Tiles},
    testing,
};

use crate::{multiply, numbers, verify};

const RANKS: usize = 4;
const TILES: usize = 8;
/// A tile's rows, a rank's share of the inner dimension, and the columns.
const ROWS: usize = 4;
const INNER: usize = 8;
const COLUMNS: usize = 16;
const TILE: usize = ROWS * COLUMNS;
/// How long a tile's kernel takes, and its all-reduce too.
const MILLISECONDS: u64 = 20;
const ROUNDS: usize = 3;

pub fn run() -> Result<()> {
    let _link = testing::inject_faults(&format!("link-delay ms={MILLISECONDS}"))?;
    let times = hccl::spawn(RANKS, rank)?;
    let [serial, pipelined] = [0, 1].map(|form| {
        let slowest = |round: usize| times.iter().map(|rank| rank[round][form]).max();
        let mut rounds = Vec::from_iter((0..ROUNDS).filter_map(slowest));
        rounds.sort();
        rounds[ROUNDS / 2].as_secs_f64() * 1e3
    });
    println!(
        "matmul and all-reduce on {RANKS} ranks: {TILES} tiles, each with a kernel of \
         {MILLISECONDS} ms and a link delay of {MILLISECONDS} ms"
    );
    println!("  serial     {serial:.0} ms");
    println!("  pipelined  {pipelined:.0} ms");
    println!(
        "  ratio      {:.2} (at best {:.2})",
        pipelined / serial,
        (TILES + 1) as f64 / (2 * TILES) as f64
    );
    Ok(())
}

/// A rank's columns of the activations, and its rows of the weights.
fn shard(rank: usize) -> (Vec<f32>, Vec<f32>) {
    (
        numbers(rank, TILES * ROWS * INNER),
        numbers(RANKS + rank, INNER * COLUMNS),
    )
}

fn expected() -> Vec<f32> {
    let mut sum = vec![0.0; TILES * TILE];
    for (x, w) in (0..RANKS).map(shard) {
        for (sum, part) in sum.iter_mut().zip(multiply(&x, &w, COLUMNS)) {
            *sum += part;
        }
    }
    sum
}

/// The serial and the pipelined time of each round.
fn rank(comm: Comm) -> Result<Vec<[Duration; 2]>> {
    let compute = comm.device().new_stream()?;
    let (x, w) = shard(comm.rank());
    let x = compute.upload(&x)?;
    let w = compute.upload(&w)?;
    let partial = compute.zeros::<f32>(TILES * TILE)?.into_shared();
    let y = compute.zeros::<f32>(TILES * TILE)?.into_shared();

    let mut pipeline = Pipeline::new(comm)?;
    let tiles = Tiles::new(TILE).with_repeat(TILES);

    // All ranks start together, and with no result left from the round before.
    let reset_and_barrier = |comm: &Comm| {
        compute.fill(&mut y.view_mut(), 0.0)?;
        comm.barrier(&compute)?;
        compute.synchronize()
    };
    let timed = |work: &dyn Fn() -> Result<()>| {
        let start = Instant::now();
        work()?;
        compute.synchronize()?;
        let time = start.elapsed();
        verify("the product", &compute.download(&y)?, &expected()).map(|()| time)
    };
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let comm = pipeline.comm()?;
        reset_and_barrier(comm)?;
        let serial = timed(&|| {
            for tile in 0..TILES {
                let part = || tile * TILE..(tile + 1) * TILE;
                matmul(&compute, &x, &w, tile, partial.slice_mut(part())?)?;
                comm.all_reduce(
                    &compute,
                    &partial.slice(part())?,
                    &mut y.slice_mut(part())?,
                    Sum,
                )?;
            }
            Ok(())
        })?;
        reset_and_barrier(comm)?;
        let sum = pipeline.all_reduce(&partial, &y, tiles, Sum)?;
        let pipelined = timed(&|| {
            for tile in 0..TILES {
                matmul(&compute, &x, &w, tile, sum.input(tile)?)?;
                pipeline.commit(&compute, &sum)?;
            }
            pipeline.wait_all(&compute, &sum)
        })?;
        times.push([serial, pipelined]);
    }
    pipeline.finalize()?;
    Ok(times)
}

/// Queues one tile of the product. On an NPU this would be an aclnn call in `Stream::enqueue`.
fn matmul(
    stream: &Stream,
    x: &DeviceBuffer<f32>,
    w: &DeviceBuffer<f32>,
    tile: usize,
    mut out: ViewMut<'_, f32>,
) -> Result<()> {
    let rows = x.slice(tile * ROWS * INNER..(tile + 1) * ROWS * INNER)?;
    let operands = [
        Operand::input(&rows),
        Operand::input(w),
        Operand::output(&mut out),
    ];
    testing::kernel(stream, "matmul", &operands, |memory| {
        thread::sleep(Duration::from_millis(MILLISECONDS));
        memory.write(2, &multiply(&memory.read(0)?, &memory.read(1)?, COLUMNS))
    })
}
