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

use crate::{
    Error, ErrorKind, Result,
    endpoint::Endpoint,
    group::{Ambient, Group},
    testing,
    unseen::FailureLog,
};

static RUNS: AtomicU64 = AtomicU64::new(0);

/// Runs `body` on a thread for each of `seeds`, and gives the results in order, or the first cause
/// of failure. Work that failed without `body` being told, as in a drop, counts too.
///
/// An endpoint that `body` leaves in its last argument is destroyed only once the rank's outcome is
/// on record, so that what the peers then see is never taken for the cause.
pub fn run_ranks<S: Send, R: Send>(
    seeds: Vec<S>,
    body: impl Fn(usize, S, &mut Option<Arc<Endpoint>>) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (group, failures) = (Group::default(), Mutex::new(Vec::new()));
    let ambient = Ambient::current().with_group(group.clone());
    let span = tracing::Span::current();
    // A trace cannot see threads start and end.
    let run_id = format!("ranks {} {}", process::id(), RUNS.fetch_add(1, Relaxed));
    let (begun, ended) = (format!("{run_id} begin"), format!("{run_id} end"));
    testing::signal(&begun);
    let record = |rank: usize, error: Error| {
        let error = error.on_rank(rank).seen();
        let mut failures = failures.lock();
        group.poison(&error);
        failures.push(error);
    };
    let run = |rank, seed| {
        let _span = tracing::info_span!(parent: &span, "rank", rank).entered();
        let mut kept = None;
        let log = FailureLog::default();
        testing::awaited(&begun);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            ambient.clone().with_failure_log(log.clone()).adopt()?;
            let result = body(rank, seed, &mut kept)?;
            log.first_unseen().map_or(Ok(result), Err)
        }));
        let outcome = outcome.unwrap_or_else(|payload| Err(Error::panicked(&*payload)));
        let result = outcome.map_err(|error| record(rank, error)).ok();
        if let Some(Err(error)) = kept.map(Endpoint::release) {
            record(rank, error);
        }
        testing::signal(&ended);
        result
    };
    let results: Vec<_> = thread::scope(|scope| {
        let start = |(rank, seed)| {
            let started = thread::Builder::new()
                .name(format!("rank-{rank}"))
                .spawn_scoped(scope, move || run(rank, seed));
            (started.map_err(|error| record(rank, Error::io("starting a thread", error)))).ok()
        };
        let threads: Vec<_> = seeds.into_iter().enumerate().map(start).collect();
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            (thread.join()).unwrap_or_else(|payload| panic::resume_unwind(payload))
        };
        threads.into_iter().flatten().filter_map(join).collect()
    });
    testing::awaited(&ended);
    // A rank may notice that a peer has gone before that peer has said why.
    let echo = |error: &Error| match error.kind() {
        ErrorKind::Poisoned => 2,
        ErrorKind::Disconnected => 1,
        _ => 0,
    };
    (failures.into_inner().into_iter().min_by_key(echo)).map_or(Ok(results), Err)
}
