//! Running one rank's program as threads and as processes.

use std::{
    env, process as std_process,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use hccl::{Comm, ReduceOp, Result, Stream};
use test_support::process::{self, TestProcess};

/// The deadline of a wait that is meant to time out.
pub const BRIEF: Duration = Duration::from_millis(1500);
/// Every other deadline is 60 s, so an error of another kind than `Timeout` has come before it.
pub const HARDWARE: [(&str, &str); 2] = [
    ("HCCL_MOCK_MODE", "hardware"),
    ("HCCL_RS_TIMEOUT_MS", "60000"),
];

/// Takes a rank's outcome, and waits until the test is over.
pub type Finish<'a> = &'a dyn Fn(Result<()>);

/// "ok", or the error's kind and text.
pub fn describe(outcome: Result<()>) -> String {
    outcome.map_or_else(
        |error| format!("{:?}: {error}", error.kind()),
        |()| "ok".into(),
    )
}

/// Queues an all-reduce of `count` elements.
pub fn all_reduce(comm: &Comm, stream: &Stream, count: usize) -> Result<()> {
    let mut buffer = comm.device().alloc::<f32>(count)?;
    comm.all_reduce_in_place(stream, &mut buffer, ReduceOp::Sum)
}

/// A stream on which all ranks have finished an all-reduce of 1024 elements: their collective #1.
pub fn warm_stream(comm: &Comm) -> Result<Stream> {
    let stream = comm.device().new_stream()?;
    all_reduce(comm, &stream, 1024)?;
    stream.synchronize()?;
    Ok(stream)
}

/// Starts the calling test again as each rank of a job, as a launcher does.
pub fn launch(size: usize, variables: &[(&str, &str)]) -> Vec<TestProcess> {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    let job = format!("hangs {} {}", std_process::id(), JOBS.fetch_add(1, Relaxed));
    let start = |rank: usize| {
        let rank = rank.to_string();
        let size = size.to_string();
        let own = [
            ("HCCL_RS_JOB", &*job),
            ("HCCL_RS_RANK", &rank),
            ("HCCL_RS_LOCAL_RANK", &rank),
            ("HCCL_RS_SIZE", &size),
            ("HCCL_RS_LOCAL_SIZE", &size),
        ];
        TestProcess::start("rank", &[&HARDWARE[..], &own, variables].concat())
    };
    (0..size).map(start).collect()
}

/// Runs `body` if this process is a rank from [`launch`], and says whether it is.
pub fn is_rank(body: impl FnOnce(Comm) -> Result<()>) -> bool {
    let is_rank = process::role().as_deref() == Some("rank");
    if is_rank {
        body(Comm::from_env().unwrap()).unwrap();
    }
    is_rank
}

/// Tells the parent of a rank's outcome, and waits to be killed.
pub fn finish(outcome: Result<()>) {
    process::report(describe(outcome));
    process::next_line();
}

/// Runs `body` on `size` threads and on `size` processes, and gives `check` each job's outcomes.
/// That of a rank that returns without giving one is "left".
pub fn as_threads_and_processes(
    size: usize,
    body: impl Fn(Comm, Finish<'_>) -> Result<()> + Sync,
    check: impl Fn(&[String]),
) {
    if is_rank(|comm| body(comm, &finish)) {
        return process::report("left");
    }
    if process::role().is_some() {
        return run_threads(size, body);
    }
    let mut threads = TestProcess::start("threads", &HARDWARE);
    let mut ranks = launch(size, &[]);
    let of_threads = Vec::from_iter((0..size).map(|_| threads.next_report()));
    println!("as threads: {of_threads:#?}");
    check(&of_threads);
    let of_processes = Vec::from_iter(ranks.iter_mut().map(TestProcess::next_report));
    println!("as processes: {of_processes:#?}");
    check(&of_processes);
}

fn run_threads(size: usize, body: impl Fn(Comm, Finish<'_>) -> Result<()> + Sync) {
    let outcomes = Mutex::new(vec![None; size]);
    let set = |rank: usize, outcome: String| {
        let mut outcomes = outcomes.lock().unwrap();
        outcomes[rank] = Some(outcome);
        if !outcomes.contains(&None) {
            outcomes.iter().flatten().for_each(process::report);
        }
    };
    let run = |comm: Comm| {
        let rank = comm.rank();
        let finish = |outcome| {
            set(rank, describe(outcome));
            process::next_line();
        };
        if let Err(error) = body(comm, &finish) {
            eprintln!("rank {rank} has failed early: {error}");
            process::skip_exit_handlers();
            std_process::exit(1);
        }
        set(rank, "left".into());
        Ok(())
    };
    hccl::spawn(size, run).unwrap();
}

/// A number that the test has given this process.
pub fn setting(name: &str) -> usize {
    env::var(name).unwrap().parse().unwrap()
}

/// A seeded choice from `0..bound`. `which` tells the choices of one seed apart.
pub fn choose(seed: usize, which: &str, bound: usize) -> usize {
    hccl::internal::digest(format!("{seed} {which}")) as usize % bound
}

/// Runs `run` for each seed below `count`, `at_once` at a time, on threads with this test's name.
pub fn for_seeds(count: usize, at_once: usize, run: impl Fn(usize) + Sync) {
    let name = std::thread::current().name().unwrap().to_owned();
    let next = AtomicUsize::new(0);
    let work = || {
        (0..)
            .map(|_| next.fetch_add(1, Relaxed))
            .take_while(|&it| it < count)
            .for_each(&run)
    };
    std::thread::scope(|scope| {
        for _ in 0..at_once {
            let builder = std::thread::Builder::new().name(name.clone());
            builder.spawn_scoped(scope, work).unwrap();
        }
    });
}

/// How many jobs a statistical test runs. The CI step `watch` raises it.
pub fn runs() -> usize {
    env::var("HCCL_TEST_RUNS").map_or(6, |runs| runs.parse().unwrap())
}
