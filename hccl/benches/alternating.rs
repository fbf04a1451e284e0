//! Times small collectives on the mock as they repeat, and as they alternate like a model's.

use std::time::Instant;

use hccl::{Backend, Comm, ReduceOp, Result, Runtime, RuntimeConfig};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const RANKS: usize = 2;
/// Of `f32`, so 1 KiB.
const LEN: usize = 256;
const OPERATIONS: usize = 4;
const CALLS: usize = 4096;
const ROUNDS: usize = 51;

/// For a call's index: its operation, the number of its buffers, and its elements.
type Order = fn(usize) -> (usize, usize, usize);

const ORDERS: [(&str, Order); 3] = [
    ("one call, repeated", |call| {
        (call * OPERATIONS / CALLS, 0, LEN)
    }),
    ("4 operations and 7 buffers in turn", |call| {
        (call % OPERATIONS, call % 7, LEN)
    }),
    ("no call twice in 4,096", |call| {
        (
            call % OPERATIONS,
            call / OPERATIONS % 64,
            LEN - call / 256 * RANKS,
        )
    }),
];

/// For each order, the microseconds of a refill, a call and a wait in each round.
fn measure(comm: Comm) -> Result<[Vec<f64>; ORDERS.len()]> {
    let stream = comm.device().new_stream()?;
    let original = stream.zeros::<f32>(LEN)?;
    let mut buffers = Vec::new();
    for _ in 0..64 {
        buffers.push((stream.zeros::<f32>(LEN)?, stream.zeros::<f32>(LEN)?));
    }
    comm.barrier(&stream)?;
    stream.synchronize()?;
    pin(comm.rank());
    let mut times = ORDERS.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((_, order), times) in ORDERS.iter().zip(&mut times) {
            let start = Instant::now();
            for (operation, pair, len) in (0..CALLS).map(order) {
                let (x, y) = &mut buffers[pair];
                stream.copy(&original, x)?;
                let (all, part) = (x.slice(..len)?, x.slice(..len / RANKS)?);
                let mut y = y.slice_mut(..if operation == 1 { len / RANKS } else { len })?;
                match operation {
                    0 => comm.all_reduce(&stream, &all, &mut y, ReduceOp::Sum),
                    1 => comm.reduce_scatter(&stream, &all, &mut y, ReduceOp::Sum),
                    2 => comm.all_gather(&stream, &part, &mut y),
                    _ => comm.all_to_all(&stream, &all, &mut y),
                }?;
                stream.synchronize()?;
            }
            times.push(start.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
        }
    }
    Ok(times)
}

fn pin(rank: usize) {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let mut only = CpuSet::new();
    only.set(cpus.nth(rank).expect("this needs a CPU for each rank"));
    sched_setaffinity(None, &only).unwrap();
}

fn main() -> Result<()> {
    Runtime::init(&RuntimeConfig::new().with_backend(Backend::Mock))?;
    let times = hccl::spawn(RANKS, measure)?.swap_remove(0);
    for ((name, _), mut times) in ORDERS.into_iter().zip(times) {
        times.sort_by(f64::total_cmp);
        println!("{name:<36}{:>6.2} µs", times[ROUNDS / 2]);
    }
    Ok(())
}
