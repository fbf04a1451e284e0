//! The process that runs the cases. It prints a line for each, and ends at the first failure, since
//! that may have left ranks stuck and devices unusable.

use std::{
    io::{self, Write},
    panic,
    sync::{Barrier, Mutex},
    thread,
};

use hccl::{Comm, Error, ErrorKind, Result, Stream};
use serde::{Deserialize, Serialize};

use super::{Args, case::Body};
use crate::{errors, exit, json};

/// Marks our lines, since the vendor's libraries also print to standard output.
pub const LINE_PREFIX: &str = "hccl-rs-selftest ";

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "status", content = "detail", rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    Unsupported(String),
    Failed(String),
    NotRun(String),
}

impl From<Result<()>> for Outcome {
    fn from(result: Result<()>) -> Self {
        match result {
            Ok(()) => Self::Passed,
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                Self::Unsupported(error.to_string())
            }
            Err(error) => Self::Failed(error.to_string()),
        }
    }
}

fn report(outcome: Outcome) {
    // The line starts afresh and is written at once, since other output shares its pipe.
    let line = format!("\n{LINE_PREFIX}{}\n", json::to_line(&outcome));
    let mut stdout = io::stdout().lock();
    if stdout.write_all(line.as_bytes()).is_err() || matches!(outcome, Outcome::Failed(_)) {
        exit::immediately(1);
    }
}

/// Ends this process when its standard input closes, so that it does not outlive its parent even if
/// it is stuck.
pub fn exit_with_parent() -> Result<()> {
    let watch = || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        exit::immediately(1)
    };
    let started = thread::Builder::new().spawn(watch);
    started
        .map(drop)
        .map_err(|error| errors::starting("a thread", error))
}

pub fn work(args: &Args, first: usize) -> Result<()> {
    panic::set_hook(Box::new(|panic| report(Outcome::Failed(panic.to_string()))));
    exit_with_parent()?;
    let ranks = args.npus.unwrap_or(1);
    let mut cases = args.cases()?.into_iter().skip(first).peekable();
    while let Some(case) = cases.next() {
        match case.body {
            Body::Once(body) => report(body(ranks).into()),
            Body::OnRanks(body) => {
                let mut bodies = vec![body];
                while let Some(Body::OnRanks(body)) = cases.peek().map(|case| &case.body) {
                    bodies.push(*body);
                    cases.next();
                }
                on_ranks(ranks, &bodies);
            }
        }
    }
    Ok(())
}

type RankBody = fn(&Comm, &Stream) -> Result<()>;

/// Forming the communicator counts towards the first case, and closing it towards the last.
fn on_ranks(ranks: usize, bodies: &[RankBody]) {
    let barrier = Barrier::new(ranks);
    let pending = Mutex::new(Outcome::Passed);
    let take = || std::mem::replace(&mut *pending.lock().unwrap(), Outcome::Passed);
    let ran = hccl::spawn(ranks, |comm| {
        for (index, body) in bodies.iter().enumerate() {
            if index > 0 {
                if barrier.wait().is_leader() {
                    report(take());
                }
                barrier.wait();
            }
            // The stream is dropped only after the report, as that may wait for a stuck peer.
            let stream = comm.device().new_stream();
            let run = |stream| body(&comm, stream).and_then(|()| stream.synchronize());
            let result = stream.as_ref().map_err(Clone::clone).and_then(run);
            let name_rank = |error: Error| match error.rank() {
                Some(_) => error,
                None => Error::new(error.kind(), format!("rank {}: {error}", comm.rank())),
            };
            match Outcome::from(result.map_err(name_rank)) {
                Outcome::Passed => {}
                failed @ Outcome::Failed(_) => report(failed),
                other => *pending.lock().unwrap() = other,
            }
        }
        Ok(())
    });
    report(ran.map_or_else(|error| Outcome::Failed(error.to_string()), |_| take()));
}
