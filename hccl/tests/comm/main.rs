//! Communicators, through the safe API.

mod endurance;
mod failures;
mod faults;
mod footprint;
mod foreign;
mod futures;
mod graphs;
mod groups;
mod names;
mod process;
mod property;
mod reference;
mod refusals;
#[path = "../../../cann-sys/tests/relaunch/mod.rs"]
mod relaunch;
mod retries;
mod shuffle;

use std::fmt::Debug;

use hccl::{Comm, ErrorKind, ReduceOp, Result, Stream};

/// The sum of every rank's number plus one, by an all-reduce.
fn triangle(comm: &Comm, stream: &Stream) -> Result<usize> {
    let x = stream.upload(&[comm.rank() as i32 + 1])?;
    let mut y = stream.zeros::<i32>(1)?;
    comm.all_reduce(stream, &x, &mut y, ReduceOp::Sum)?;
    Ok(stream.download(&y)?[0] as usize)
}

/// Requires a failure of `kind` whose text has all of `parts`.
#[track_caller]
fn fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    mentions(&error, parts);
}

#[track_caller]
fn mentions(text: &impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "no {part:?} in: {text}");
    }
}
