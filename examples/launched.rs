//! One process per rank, under any launcher: an all-reduce, and a message to the next rank.
//!
//! ```sh
//! cargo build --bin hccl-rs --example launched
//! target/debug/hccl-rs run -n 4 -- target/debug/examples/launched
//! mpirun -n 4 target/debug/examples/launched
//! torchrun --nproc-per-node 4 --no-python target/debug/examples/launched
//! ```
//!
//! With `--no-device` it only sends the messages, which tests the hosts' network and needs no NPU.

use std::{env, time::Duration};

use hccl::{Comm, Launch, ReduceOp, Result, messaging::Endpoint};

const WAIT: Duration = Duration::from_secs(60);

fn main() {
    if let Err(error) = run() {
        eprintln!("Error: {error}");
        // After a failed start, a normal exit would wait for HCCL for minutes.
        signal_hook::low_level::exit(1);
    }
}

fn run() -> Result<()> {
    let launch = Launch::from_env()?;
    let rank = launch.rank();
    let size = launch.size();
    let outcome = if env::args().any(|argument| argument == "--no-device") {
        "the message arrived".to_owned()
    } else {
        format!("the sum is {}", all_reduce()?)
    };

    if size > 1 {
        let endpoint = Endpoint::from_env()?;
        let next = (rank + 1) % size;
        let previous = (rank + size - 1) % size;
        let mut send = endpoint.isend(vec![rank as u64], next, 0)?;
        assert_eq!(endpoint.recv::<u64>(previous, 0, WAIT)?, [previous as u64]);
        send.wait(WAIT)?;
    }

    println!(
        "rank {rank} of {size} under {}: {outcome}",
        launch.launcher()
    );
    Ok(())
}

/// Sums every rank's number plus one.
fn all_reduce() -> Result<i32> {
    let comm = Comm::from_env()?;
    let stream = comm.device().new_stream()?;
    let x = stream.upload(&[comm.rank() as i32 + 1; 1024])?;
    let mut y = stream.zeros::<i32>(1024)?;
    comm.all_reduce(&stream, &x, &mut y, ReduceOp::Sum)?;
    let sums = stream.download(&y)?;
    assert_eq!(sums, [(1..=comm.size() as i32).sum::<i32>(); 1024]);
    Ok(sums[0])
}
