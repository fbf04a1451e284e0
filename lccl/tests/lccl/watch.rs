//! Ranks that watch each other, with the mock in hardware mode, where it explains nothing.

use std::{ffi::c_int, sync::Barrier, thread, time::Instant};

use hccl::{
    Collectives, Comm,
    ErrorKind::{Disconnected, InvalidInput, Mismatch, Timeout},
    ReduceOp::Sum,
    Result, Stream,
};
use lccl::Lccl;
use test_support::{assert_fails, assert_mentions};

use crate::fixture::*;

const HARDWARE: &[(&str, &str)] = &[("HCCL_MOCK_MODE", "hardware")];

fn all_reduce(group: &dyn Collectives, stream: &Stream, count: usize) -> Result<()> {
    let send = stream.zeros::<f32>(count)?;
    group.all_reduce(stream, &send, &mut stream.zeros::<f32>(count)?, Sum)
}

/// Calls that differ may finish, so this asks the group and not the stream.
fn assert_mismatch_is_named(lccl: &Lccl) -> Result<()> {
    assert_works(lccl)?;
    let stream = stream_of(lccl);
    all_reduce(lccl, &stream, 8 << lccl.rank())?;
    let start = Instant::now();
    let error = loop {
        match lccl.check() {
            Ok(()) => assert!(start.elapsed() < DEADLINE),
            Err(error) => break error,
        }
        thread::sleep(SHORT / 20);
    };
    let words = "\"lccl\" differ at collective #2: rank 0 called all_reduce(8 x f32, sum), but \
                 rank 1 called all_reduce(16 x f32, sum)";
    assert_fails(Err::<(), _>(error), Mismatch, words);
    Ok(())
}

#[test]
fn counts_that_differ_are_named_in_processes() {
    processes(
        2,
        HARDWARE,
        |_| assert_mismatch_is_named(&Lccl::from_env()?),
    );
}

#[test]
fn counts_that_differ_are_named_in_threads() {
    processes(1, HARDWARE, |_| {
        let group = Lccl::from_devices(&[device(0), device(1)], &config())?;
        threads(2, |rank| assert_mismatch_is_named(&group[rank]))
            .into_iter()
            .collect()
    });
}

#[test]
fn a_killed_process_is_named() {
    unsafe extern "C" {
        safe fn raise(signal: c_int) -> c_int;
    }
    const SIGKILL: c_int = 9;
    let variables = |_| vec![("HCCL_MOCK_MODE", "hardware".into())];
    let outputs = start_processes(3, variables, |rank| {
        let lccl = Lccl::from_env()?;
        let outcome = assert_works(&lccl);
        if rank == 1 {
            raise(SIGKILL);
        }
        let outcome = outcome.and_then(|()| assert_works(&lccl));
        assert_fails(outcome, Disconnected, "rank 1 of \"lccl\" died");
        Ok(())
    });
    assert_finished(&outputs[0]);
    assert_finished(&outputs[2]);
}

#[test]
fn a_thread_that_has_left_is_named() {
    processes(1, HARDWARE, |_| {
        let mut group = Lccl::from_devices(&[device(0), device(1)], &config())?;
        drop(group.pop());
        let words = "rank 1 has left without doing its part of collective #1, all_reduce(3 x i32";
        assert_fails(assert_works(&group[0]), Disconnected, words);
        Ok(())
    });
}

/// Rank 0 calls HCCL first, and rank 1 LCCL. `meet` returns when both ranks have called it.
fn assert_cycle_is_named(comm: &Comm, meet: impl Fn()) -> Result<()> {
    let lccl = Lccl::from_comm(comm, &config())?;
    let stream = stream_of(&lccl);
    all_reduce(comm, &stream, 8)?;
    stream.synchronize()?;
    let groups: [&dyn Collectives; 2] = [comm, &lccl];
    all_reduce(groups[comm.rank()], &stream, 8)?;
    all_reduce(groups[1 - comm.rank()], &stream, 8)?;
    meet();
    let outcome = stream.synchronize_timeout(SHORT);
    meet();
    assert_fails(outcome.clone(), Timeout, "deadlock, in this cycle");
    assert_mentions(
        &outcome.unwrap_err(),
        &["of \"world\"", "of \"world/lccl\""],
    );
    Ok(())
}

#[test]
fn a_cycle_with_the_hccl_communicator_is_named_in_threads() {
    processes(1, HARDWARE, |_| {
        let comms = hccl::spawn(2, Ok)?;
        let barrier = Barrier::new(2);
        let rank = |rank: usize| assert_cycle_is_named(&comms[rank], || _ = barrier.wait());
        threads(2, rank).into_iter().collect()
    });
}

#[test]
fn a_cycle_with_the_hccl_communicator_is_named_in_processes() {
    processes(2, HARDWARE, |rank| {
        let other = config().with_domain(given_domain());
        let other = Lccl::from_rank(rank, 2, device(2 + rank), &other)?;
        assert_cycle_is_named(&Comm::from_env()?, || assert_works(&other).unwrap())
    });
}

#[test]
fn counters_follow_the_operations() {
    ranks(2, |lccl, stream| {
        let mut odd = stream.zeros::<u8>(5)?;
        all_reduce(lccl, stream, 8)?;
        lccl.broadcast(stream, &mut odd, 1)?;
        lccl.barrier(stream)?;
        assert_fails(
            lccl.broadcast(stream, &mut odd, 2),
            InvalidInput,
            "the root",
        );
        stream.synchronize()?;
        let counters = lccl.counters();
        assert_eq!((counters.operations, counters.bytes), (3, 8 * 4 + 5));
        assert_eq!((counters.failures, counters.queue_depth), (1, 0));
        Ok(())
    });
}
