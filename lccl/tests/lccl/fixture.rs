//! Running a test's body as the ranks of a group, in threads or in processes.

use std::{
    env,
    process::{self, Output, Stdio},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
    time::Duration,
};

use hccl::{Device, Result, Stream, f16};
use lccl::{Config, Lccl};

pub const DEADLINE: Duration = Duration::from_secs(60);
pub const SHORT: Duration = Duration::from_millis(200);
pub const MIB: usize = 1 << 20;

pub fn config() -> Config {
    Config::new().with_timeout(DEADLINE)
}

pub fn device(index: usize) -> Device {
    Device::new(index).unwrap()
}

pub fn stream_of(lccl: &Lccl) -> Stream {
    let stream = lccl.device().new_stream().unwrap();
    stream.set_timeout(DEADLINE);
    stream
}

pub fn try_ranks<R: Send>(
    size: usize,
    body: impl Fn(&Lccl, &Stream) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let devices = Vec::from_iter((0..size).map(device));
    lccl::spawn_with(&devices, &config(), |lccl| body(&lccl, &stream_of(&lccl)))
}

#[track_caller]
pub fn ranks<R: Send>(size: usize, body: impl Fn(&Lccl, &Stream) -> Result<R> + Sync) -> Vec<R> {
    try_ranks(size, body).unwrap()
}

/// Runs `body` on plain threads. Unlike in `spawn`, one rank's failure does not end the others.
pub fn threads<R: Send>(size: usize, body: impl Fn(usize) -> R + Sync) -> Vec<R> {
    let body = &body;
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..size).map(|rank| scope.spawn(move || body(rank))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    })
}

/// Asserts that the group sums its ranks' numbers.
pub fn assert_works(lccl: &Lccl) -> Result<()> {
    let stream = stream_of(lccl);
    let x = stream.upload(&[lccl.rank() as i32 + 1; 3])?;
    let mut y = stream.zeros(3)?;
    lccl.all_reduce(&stream, &x, &mut y, hccl::ReduceOp::Sum)?;
    let size = lccl.size() as i32;
    assert_eq!(stream.download(&y)?, [size * (size + 1) / 2; 3]);
    Ok(())
}

pub fn f16s(values: impl IntoIterator<Item = f32>) -> Vec<f16> {
    values.into_iter().map(f16::from_f32).collect()
}

/// A domain that no other test of this run has. The pid makes a clash with another run unlikely,
/// and its port is below those that the system assigns.
pub fn fresh_domain() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    (2000 + process::id() % 240 * 32 + NEXT.fetch_add(1, Relaxed)) as u16
}

/// Runs `body` in `size` new processes, as `hccl-rs run` would, and gives how they ended. They are
/// this program, running only the calling test, in which this function never returns.
pub fn start_processes(
    size: usize,
    variables: impl Fn(usize) -> Vec<(&'static str, String)>,
    body: impl FnOnce(usize) -> Result<()>,
) -> Vec<Output> {
    if let Ok(rank) = env::var("HCCL_RS_RANK") {
        body(rank.parse().unwrap()).unwrap();
        println!("the rank has finished");
        process::exit(0);
    }
    let test = thread::current().name().unwrap().to_owned();
    let domain = fresh_domain();
    let start = |rank: usize| {
        let mut command = test_support::this_program();
        command.args(["--exact", &test, "--nocapture", "--test-threads=2"]);
        command.envs(
            [("HCCL_RS_RANK", rank), ("HCCL_RS_SIZE", size)].map(|(k, v)| (k, v.to_string())),
        );
        command.env("HCCL_RS_LOCAL_RANK", rank.to_string());
        command.env("HCCL_RS_LOCAL_SIZE", size.to_string());
        command.env("HCCL_RS_JOB", format!("{test} {}", process::id()));
        command.env("HCCL_RS_TIMEOUT_MS", DEADLINE.as_millis().to_string());
        command.env("TEST_DOMAIN", domain.to_string());
        command.envs(variables(rank));
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    };
    let children = Vec::from_iter((0..size).map(start));
    Vec::from_iter(
        children
            .into_iter()
            .map(|child| child.wait_with_output().unwrap()),
    )
}

#[track_caller]
pub fn assert_finished(output: &Output) {
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && out.contains("the rank has finished"),
        "{out}{err}"
    );
}

/// [`start_processes`], all with the same variables, and all of which must succeed.
pub fn processes(
    size: usize,
    variables: &[(&'static str, &str)],
    body: impl FnOnce(usize) -> Result<()>,
) {
    let same = |_| Vec::from_iter(variables.iter().map(|&(name, value)| (name, value.into())));
    start_processes(size, same, body)
        .iter()
        .for_each(assert_finished);
}

/// Runs the calling test's `body` with these variables.
pub fn with_variables(variables: &[(&'static str, &str)], body: impl FnOnce()) {
    processes(1, variables, |_| {
        body();
        Ok(())
    });
}

/// The domain that [`start_processes`] chose for its ranks.
pub fn given_domain() -> u16 {
    env::var("TEST_DOMAIN").unwrap().parse().unwrap()
}
