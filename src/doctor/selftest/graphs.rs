//! Capture and replay.

use hccl::{Comm, ReduceOp, Result, Stream};

use super::{
    Case,
    case::{PART, data, total},
    expect,
};

pub const CASES: &[Case] = &[
    Case::on_ranks("graphs/copy", copy),
    Case::on_ranks("graphs/all-reduce", all_reduce),
];

fn copy(_: &Comm, stream: &Stream) -> Result<()> {
    let mut x = stream.upload(&[1, 2])?;
    let mut y = stream.zeros::<i32>(2)?;
    let graph = stream.capture(|stream| stream.copy(&x, &mut y))?;
    expect(
        "the output before any replay",
        &stream.download(&y)?,
        [0, 0],
    )?;
    stream.upload_into(&[3, 4], &mut x)?;
    graph.replay(stream)?;
    expect("the copy", &stream.download(&y)?, [3, 4])
}

/// Each replay has new input.
fn all_reduce(comm: &Comm, stream: &Stream) -> Result<()> {
    let mut x = stream.zeros::<f32>(PART)?;
    let mut y = stream.zeros::<f32>(PART)?;
    // Links form at first use, which is best done outside a capture.
    comm.all_reduce(stream, &x, &mut y, ReduceOp::Sum)?;
    stream.synchronize()?;
    let graph = stream.capture(|stream| comm.all_reduce(stream, &x, &mut y, ReduceOp::Sum))?;
    for shift in 0..3 {
        stream.upload_into(&data(comm.rank(), shift + PART)[shift..], &mut x)?;
        graph.replay(stream)?;
        expect(
            "the sum",
            &stream.download(&y)?,
            (0..PART).map(|index| total(comm.size(), shift + index)),
        )?;
    }
    Ok(())
}
