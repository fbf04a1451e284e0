//! Waiting without a synchronize.

use std::{thread, time::Duration};

use hccl::{Comm, DeviceBuffer, ReduceOp, Result, Stream};

use super::{
    Case,
    case::{PART, data, total},
    expect,
};

pub const CASES: &[Case] = &[
    Case::on_ranks("async/future", future),
    Case::on_ranks("async/poll", poll),
];

fn future(comm: &Comm, stream: &Stream) -> Result<()> {
    let sum = queue_sum(comm, stream)?;
    pollster::block_on(stream.completion()?)?;
    check(comm, &sum)
}

fn poll(comm: &Comm, stream: &Stream) -> Result<()> {
    let sum = queue_sum(comm, stream)?;
    while !stream.query()? {
        thread::sleep(Duration::from_micros(100));
    }
    comm.check()?;
    check(comm, &sum)
}

/// Rank 0 comes late, so the others do have to wait.
fn queue_sum(comm: &Comm, stream: &Stream) -> Result<DeviceBuffer<f32>> {
    let x = stream.upload(&data(comm.rank(), PART))?;
    let mut y = stream.zeros(PART)?;
    if comm.rank() == 0 {
        thread::sleep(Duration::from_millis(20));
    }
    comm.all_reduce(stream, &x, &mut y, ReduceOp::Sum)?;
    Ok(y)
}

/// Reads through another stream, which waits for nothing.
fn check(comm: &Comm, sum: &DeviceBuffer<f32>) -> Result<()> {
    let got = comm.device().new_stream()?.download(sum)?;
    expect(
        "the sum",
        &got,
        (0..PART).map(|index| total(comm.size(), index)),
    )
}
