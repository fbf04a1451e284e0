//! Running the ranks of a group as threads that fail together.

use std::{
    panic::{self, AssertUnwindSafe},
    process,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use parking_lot::Mutex;

use super::{CancelToken, CommState, ThreadState, trace_hooks};
use crate::{Error, ErrorKind, Result, internal::prelude::*, unseen::FailureLog};

static RUNS: AtomicU64 = AtomicU64::new(0);

/// Runs `body` on a thread for each of `inputs`, and gives the results in order, or the first cause
/// of failure. Work that failed without `body` being told, as in a drop, counts too.
///
/// A communicator that `body` leaves in its last argument is destroyed only after the rank's
/// outcome has been recorded. Otherwise a peer's "rank gone" could be taken for the cause.
pub fn run_ranks<S: Send, R: Send>(
    inputs: Vec<S>,
    body: impl Fn(usize, S, &mut Option<Arc<CommState>>) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let token = CancelToken::default();
    let failures = Mutex::new(Vec::new());
    let state = ThreadState::current().with_cancel_token(token.clone());
    let span = tracing::Span::current();
    // A trace cannot see threads start and end.
    let run_id = RUNS.fetch_add(1, Relaxed);
    let begun = format!("ranks {} {run_id} begin", process::id());
    let ended = format!("ranks {} {run_id} end", process::id());
    trace_hooks::signal(&begun);
    let record = |rank: usize, error: Error| {
        let error = error.on_rank(rank).seen();
        let mut failures = failures.lock();
        token.cancel(&error);
        failures.push(error);
    };
    let run = |rank, input| {
        let _span = tracing::info_span!(target: "hccl::acl", parent: &span, "rank", rank).entered();
        let mut comm = None;
        let log = FailureLog::default();
        trace_hooks::awaited(&begun);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            let mut state = state.clone();
            state.failure_log = Some(log.clone());
            state.adopt()?;
            let result = body(rank, input, &mut comm)?;
            log.first_unseen().map_or(Ok(result), Err)
        }));
        let outcome = outcome.unwrap_or_else(|payload| Err(Error::panicked(&*payload)));
        let result = outcome.map_err(|error| record(rank, error)).ok();
        if let Some(Err(error)) = comm.map(CommState::release) {
            record(rank, error);
        }
        trace_hooks::signal(&ended);
        result
    };
    let results: Vec<_> = thread::scope(|scope| {
        let start = |(rank, input)| {
            thread::Builder::new()
                .name(format!("rank-{rank}"))
                .spawn_scoped(scope, move || run(rank, input))
                .map_err(|error| record(rank, Error::io("starting a thread", error)))
                .ok()
        };
        let threads: Vec<_> = inputs.into_iter().enumerate().map(start).collect();
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            let joined = thread.join();
            joined.unwrap_or_else(|payload| panic::resume_unwind(payload))
        };
        threads.into_iter().flatten().filter_map(join).collect()
    });
    trace_hooks::awaited(&ended);
    // A rank may notice that a peer has gone before that peer has said why. So errors that are
    // usually effects of another come last.
    let order = |error: &Error| match error.kind() {
        ErrorKind::Poisoned => 2,
        ErrorKind::Disconnected => 1,
        _ => 0,
    };
    let cause = failures.into_inner().into_iter().min_by_key(order);
    cause.map_or(Ok(results), Err)
}
