//! The records of jobs that hang, with the mock in hardware mode.

use std::{
    fs, process,
    time::{Duration, Instant},
};

use hccl::{Collectives, Comm, ReduceOp::Sum, Result, Runtime, Stream};
use lccl::Lccl;
use tempfile::TempDir;
use test_support::process::{TestProcess, next_line, report, role};

use crate::assert_findings;

const SHORT: Duration = Duration::from_secs(1);

fn all_reduce(group: &dyn Collectives, stream: &Stream, count: usize) -> Result<()> {
    let send = stream.zeros::<f32>(count)?;
    group.all_reduce(stream, &send, &mut stream.zeros::<f32>(count)?, Sum)
}

/// Runs `body` in `size` processes, with a communicator that has made one all-reduce of 8 elements.
/// Only the ranks below `dumping` write records. Returns their folder, except in those processes.
fn run(
    size: usize,
    dumping: usize,
    body: impl FnOnce(&Comm, &Stream) -> Result<()>,
) -> Option<TempDir> {
    if role().is_some() {
        let comm = Comm::from_env().unwrap();
        let stream = comm.device().new_stream().unwrap();
        all_reduce(&comm, &stream, 8).unwrap();
        stream.synchronize().unwrap();
        report(format!("{:?}", body(&comm, &stream)));
        next_line();
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    let start = |rank: usize| {
        let variables = [
            ("HCCL_MOCK_MODE", "hardware"),
            ("HCCL_RS_TIMEOUT_MS", "60000"),
            ("HCCL_RS_JOB", &format!("{path} {}", process::id())),
            ("HCCL_RS_RANK", &rank.to_string()),
            ("HCCL_RS_LOCAL_RANK", &rank.to_string()),
            ("HCCL_RS_SIZE", &size.to_string()),
            ("HCCL_RS_LOCAL_SIZE", &size.to_string()),
            ("HCCL_RS_DUMP", if rank < dumping { path } else { "" }),
        ];
        TestProcess::start("rank", &variables)
    };
    let mut ranks = Vec::from_iter((0..size).map(start));
    for rank in &mut ranks {
        println!("{}", rank.next_report());
    }
    // The ranks that are killed last would write that the others have died.
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(&folder).unwrap() {
        let name = file.unwrap().file_name();
        if name.to_string_lossy().ends_with(".json") {
            fs::copy(folder.path().join(&name), copy.path().join(name)).unwrap();
        }
    }
    Some(copy)
}

#[test]
fn a_healthy_job_passes() {
    let body = |_: &Comm, _: &Stream| Runtime::get()?.dump_records().map(drop);
    if let Some(folder) = run(2, 2, body) {
        assert_findings(folder.path(), &[]);
    }
}

#[test]
fn a_mismatch_is_named() {
    let body = |comm: &Comm, stream: &Stream| {
        let lccl = Lccl::from_comm(comm, &lccl::Config::new())?;
        all_reduce(&lccl, stream, 8 << comm.rank())?;
        // The calls may finish, with wrong numbers.
        let start = Instant::now();
        while lccl.check().is_ok() {
            assert!(start.elapsed() < 60 * SHORT);
            std::thread::sleep(SHORT / 50);
        }
        Runtime::get()?.dump_records().map(drop)
    };
    if let Some(folder) = run(2, 2, body) {
        let words = "\"world/lccl\" differ at collective #1: rank 0 called all_reduce(8 x f32, \
                     sum), but rank 1 called all_reduce(16 x f32, sum)";
        assert_findings(folder.path(), &[("call-mismatch", words)]);
    }
}

#[test]
fn a_rank_that_made_no_call_and_left_no_file_is_named() {
    let body = |comm: &Comm, stream: &Stream| {
        if comm.rank() == 2 {
            return Ok(());
        }
        all_reduce(comm, stream, 8)?;
        stream.synchronize_timeout(SHORT)
    };
    if let Some(folder) = run(3, 2, body) {
        let words = "collective #2, all_reduce(8 x f32, sum), of \"world\" waits for rank 2";
        let expected = [
            ("missing-rank", words),
            ("incomplete", "rank 2 of \"world\" left no record"),
        ];
        assert_findings(folder.path(), &expected);
    }
}

#[test]
fn two_groups_in_opposite_orders_are_a_cycle() {
    let body = |comm: &Comm, stream: &Stream| {
        let config = hccl::Config::new().with_name("tp");
        let other = comm.sub_group(&[0, 1], &config)?.unwrap();
        all_reduce(&other, stream, 8)?;
        stream.synchronize()?;
        let groups = [comm, &other];
        all_reduce(groups[comm.rank()], stream, 8)?;
        all_reduce(groups[1 - comm.rank()], stream, 8)?;
        let outcome = stream.synchronize_timeout(SHORT);
        // A group that this rank leaves would be a finding of its own.
        std::mem::forget(other);
        outcome
    };
    if let Some(folder) = run(2, 2, body) {
        let words = "rank 1 in collective #2, all_reduce(8 x f32, sum), of \"tp\"";
        assert_findings(folder.path(), &[("deadlock", words)]);
    }
}
