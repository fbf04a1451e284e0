//! Starting and ending groups of threads.

use std::{
    sync::Barrier,
    time::{Duration, Instant},
};

use hccl::{
    Device, Error,
    ErrorKind::{self, *},
    ReduceOp::Sum,
    Result, testing,
};
use lccl::{Config, Lccl};
use test_support::assert_fails;

use crate::fixture::*;

fn config_with_fresh_domain() -> Config {
    config().with_domain(fresh_domain())
}

#[test]
fn all_local_devices_can_be_driven_and_closed_by_one_thread() {
    let group = Lccl::from_devices(&Device::all().unwrap(), &config()).unwrap();
    let queue = |lccl: &Lccl| {
        let stream = stream_of(lccl);
        let mut x = stream.upload(&[lccl.rank() as i32])?;
        lccl.all_reduce_in_place(&stream, &mut x, Sum)
            .map(|()| (stream, x))
    };
    for (stream, x) in group.iter().map(queue).collect::<Result<Vec<_>>>().unwrap() {
        assert_eq!(stream.download(&x).unwrap(), [28]);
    }
    group.into_iter().try_for_each(Lccl::close).unwrap();
}

#[test]
fn ranks_need_not_be_on_the_devices_of_their_numbers() {
    let devices = [5, 2, 6].map(device);
    let placed = lccl::spawn_with(&devices, &config(), |lccl| {
        assert_works(&lccl).map(|()| lccl.device())
    });
    assert_eq!(placed.unwrap(), devices);
}

#[test]
fn threads_of_the_user_meet_by_domain_again_and_again() {
    let configs = [config_with_fresh_domain(), config_with_fresh_domain()];
    threads(6, |thread| {
        for _ in 0..3 {
            let lccl =
                Lccl::from_rank(thread % 3, 3, device(thread), &configs[thread / 3]).unwrap();
            assert_works(&lccl).unwrap();
        }
    });
}

#[test]
fn sub_groups_of_an_hccl_job_get_a_group_each() {
    let sizes = hccl::spawn(5, |world| {
        let members: &[usize] = if world.rank() < 2 {
            &[1, 0]
        } else {
            &[2, 3, 4]
        };
        let part = world.sub_group(members, &hccl::Config::new())?.unwrap();
        let lccl = Lccl::from_comm(&part, &config())?;
        assert_works(&lccl).map(|()| (lccl.rank(), lccl.size()))
    });
    assert_eq!(sizes.unwrap(), [(1, 2), (0, 2), (0, 3), (1, 3), (2, 3)]);
}

#[test]
fn a_rank_that_never_comes_is_named_by_the_deadline() {
    for (present, missing) in [(0, 1), (1, 0)] {
        let config = config_with_fresh_domain().with_timeout(SHORT);
        let start = Instant::now();
        let outcome = Lccl::from_rank(present, 2, device(present), &config);
        assert_fails(
            outcome,
            Timeout,
            &format!("rank {missing} did not come within 200ms"),
        );
        assert!(start.elapsed() >= SHORT);
        // The attempt has left nothing behind that is in the way of the next.
        let config = config.with_timeout(DEADLINE);
        threads(2, |rank| {
            assert_works(&Lccl::from_rank(rank, 2, device(rank), &config).unwrap()).unwrap()
        });
    }
}

#[test]
fn an_init_that_does_not_return_is_left_behind() {
    let _slow = testing::inject_faults("delay call=LcalCommInitThread ms=3000 rank=1").unwrap();
    let outcome = lccl::spawn_with(&[device(0), device(1)], &config().with_timeout(SHORT), Ok);
    assert_eq!(outcome.unwrap_err().kind(), Timeout);
}

#[test]
fn bad_ranks_and_options() {
    let start = |rank, size, config: Config| {
        Lccl::from_rank(rank, size, device(0), &config.with_timeout(SHORT))
    };
    assert_fails(
        start(2, 2, config()),
        InvalidInput,
        "no rank 2 in a group of 2",
    );
    assert_fails(
        start(0, 0, config()),
        InvalidInput,
        "no rank 0 in a group of 0",
    );
    assert_fails(lccl::spawn(0, Ok), InvalidInput, "at least one rank");
    for megabytes in [0, 199, 2044, u32::MAX] {
        let outcome = start(0, 2, config().with_buffer_mb(megabytes));
        assert_fails(outcome, InvalidInput, "from 200 to 2043");
    }
    assert_fails(
        start(0, 3, config().with_graphs(true)),
        Unsupported,
        "an even number of ranks",
    );
    assert_fails(
        start(0, 2, config().with_domain(55469)),
        InvalidInput,
        "falls on port 0",
    );
    let spawn = |config: Config| lccl::spawn_with(&[device(0), device(1)], &config, Ok);
    assert_fails(
        spawn(config().with_graphs(true)),
        Unsupported,
        "graphs for ranks that are threads",
    );
    assert_fails(
        spawn(config().with_buffer_mb(400)),
        Unsupported,
        "a buffer size for ranks that",
    );
    assert_fails(
        Lccl::from_devices(&[device(1); 2], &config()),
        InvalidInput,
        "both on device 1",
    );
}

#[track_caller]
fn assert_all_fail(
    join: impl Fn(usize, &Config) -> Result<Lccl> + Sync,
    kind: ErrorKind,
    words: &str,
) {
    let config = config_with_fresh_domain();
    for outcome in threads(2, |rank| join(rank, &config)) {
        assert_fails(outcome, kind, words);
    }
}

#[test]
fn ranks_that_disagree_are_all_told_why() {
    let sizes = |rank, config: &_| Lccl::from_rank(rank, 2 + rank, device(rank), config);
    assert_all_fail(sizes, InvalidInput, "make them agree");
    let one_device = |rank, config: &_| Lccl::from_rank(rank, 2, device(3), config);
    assert_all_fail(
        one_device,
        InvalidInput,
        "ranks 0 and 1 are both on device 3",
    );
    let buffers = |rank, config: &Config| {
        Lccl::from_rank(
            rank,
            2,
            device(rank),
            &config.clone().with_buffer_mb(200 + rank as u32),
        )
    };
    assert_all_fail(
        buffers,
        InvalidInput,
        "200 MiB on rank 0, but 201 MiB on rank 1",
    );
}

#[test]
fn four_ranks_over_pcie_are_all_pointed_to_hccl() {
    let config = config_with_fresh_domain();
    let outcomes = threads(4, |rank| {
        let _pcie = testing::inject_faults("pcie").unwrap();
        Lccl::from_rank(rank, 4, device(rank), &config)
    });
    for outcome in outcomes {
        assert_fails(
            outcome,
            Unsupported,
            "linked by PCIe, as `npu-smi info -t topo` shows; use HCCL",
        );
    }
    let _pcie = testing::inject_faults("pcie").unwrap();
    assert_fails(lccl::spawn(4, Ok), Unsupported, "use HCCL");
}

/// With two islands of linked cards, LCCL refuses some ranks, and the others wait for those.
#[test]
fn ranks_that_wait_for_a_refused_one_are_pointed_to_hccl_too() {
    let config = config_with_fresh_domain();
    let outcomes = threads(3, |rank| {
        let stuck = "delay call=LcalCommInitThread ms=600000";
        let _fault = testing::inject_faults([stuck, stuck, "pcie"][rank]).unwrap();
        Lccl::from_rank(rank, 3, device(rank), &config)
    });
    for outcome in outcomes {
        assert_fails(outcome, Unsupported, "LcalCommInitThread on rank 2");
    }
}

#[test]
fn a_second_claim_to_a_rank_is_told_to_take_another_domain() {
    let config = config_with_fresh_domain();
    let join = |rank| Lccl::from_rank(rank, 2, device(rank), &config);
    // The one that is turned away then joins the other as its rank 1.
    threads(2, |_| {
        let lccl = join(0).or_else(|error| {
            assert_fails::<()>(Err(error), Unavailable, "their own `Config::with_domain`");
            join(1)
        });
        assert_works(&lccl.unwrap()).unwrap();
    });
}

#[test]
fn no_memory_for_the_staging_buffer() {
    let _full = testing::inject_faults("oom device=1").unwrap();
    assert_fails(lccl::spawn(2, Ok), OutOfMemory, "LCCL's buffer");
}

#[test]
fn before_9_0_a_full_device_is_named_although_the_init_would_not() {
    let release = [("HCCL_MOCK_RELEASE", "8.5.0"), ("HCCL_RS_BACKEND", "mock")];
    with_variables(&release, || {
        let _faults = testing::inject_faults(&format!("oom bytes={}", 204 * MIB + 4096)).unwrap();
        let alone = Lccl::from_devices(&[device(0)], &config());
        assert_fails(alone, OutOfMemory, "beside LCCL's buffer");

        let _faults = testing::inject_faults("").unwrap();
        let free = device(1).memory_info().unwrap().free;
        let _full = device(1).alloc::<u8>(free - 100 * MIB).unwrap();
        assert_fails(lccl::spawn(3, Ok), OutOfMemory, "needs 206 MiB");
        let config = config().with_domain(given_domain());
        for outcome in threads(3, |rank| Lccl::from_rank(rank, 3, device(rank), &config)) {
            assert_fails(outcome, OutOfMemory, "needs 206 MiB");
        }
    });
}

#[test]
fn variables_that_lccl_would_ignore_or_fail_on() {
    let bad = [
        ("LCCL_DETERMINISTIC", "1"),
        ("LCAL_COMM_ID", "192.0.2.1:10067"),
    ];
    with_variables(&bad, || {
        assert_fails(
            lccl::spawn(2, Ok),
            Unsupported,
            "LCCL_DETERMINISTIC for ranks that are threads",
        );
        let outcome = Lccl::from_rank(1, 2, device(1), &config().with_timeout(SHORT));
        assert_fails(outcome, InvalidInput, "takes only 127.0.0.1:PORT");
    });
}

#[test]
fn the_first_failure_ends_the_other_ranks_waits() {
    let outcome = try_ranks(3, |lccl, _| match lccl.rank() {
        1 => Err(Error::other("out of tokens")),
        _ => assert_works(lccl),
    });
    assert_fails(outcome, Other, "rank 1: out of tokens");
}

#[test]
fn ranks_that_make_different_calls_are_named() {
    let outcome = try_ranks(2, |lccl, stream| {
        let mut x = stream.zeros::<f32>([1024, 1000][lccl.rank()])?;
        lccl.all_reduce_in_place(stream, &mut x, Sum)?;
        stream.synchronize()
    });
    assert_fails(
        outcome,
        Vendor,
        "rank 0 called AllReduce(1024 x fp32, sum), but rank 1 called AllReduce(1000",
    );
}

#[test]
fn an_event_behind_a_failed_call_is_no_success() {
    let _lost = testing::inject_faults("lose rank=1").unwrap();
    let group = Lccl::from_devices(&[0, 1].map(device), &config()).unwrap();
    let streams = Vec::from_iter(group.iter().map(stream_of));
    group[0].barrier(&streams[0]).unwrap();
    let event = streams[0].record().unwrap();
    group[1].barrier(&streams[1]).unwrap();
    assert_fails(event.synchronize(), Disconnected, "rank 1 was lost");
    assert_fails(group[0].check(), Poisoned, "rank 1 was lost");
}

#[test]
fn a_timeout_an_abort_or_a_failed_launch_poisons_the_rank() {
    let _fault = testing::inject_faults("fail call=LcclAllGather code=-3").unwrap();
    let group = Lccl::from_devices(&[0, 1, 2].map(device), &config()).unwrap();
    let stream = stream_of(&group[0]);
    group[0]
        .broadcast(&stream, &mut stream.zeros::<u8>(1).unwrap(), 0)
        .unwrap();
    assert_fails(
        stream.synchronize_timeout(Duration::from_millis(20)),
        Timeout,
        "deadline",
    );
    group[1].abort().unwrap();
    assert_fails(group[2].barrier(&stream_of(&group[2])), Vendor, "(code -3)");
    for lccl in &group {
        assert_fails(assert_works(lccl), Poisoned, "make a new one");
    }
    stream.abort().unwrap();
}

/// It has a process to itself, since it watches a device's memory.
#[test]
fn no_rank_is_destroyed_before_all_have_drained() {
    with_variables(&[], || {
        let used = || {
            device(0)
                .memory_info()
                .map(|memory| (memory.total - memory.free) / MIB)
        };
        let closed = Barrier::new(2);
        let outcome = lccl::spawn_with(&[device(0), device(1)], &config(), |lccl| {
            assert_works(&lccl)?;
            let kept = match lccl.rank() {
                0 => lccl.close().map(|()| None)?,
                _ => Some(lccl),
            };
            closed.wait();
            Ok(kept)
        });
        let kept = outcome.unwrap();
        assert_eq!(used().unwrap(), 204);
        drop(kept);
        assert_eq!(used().unwrap(), 0);
    });
}

#[test]
fn a_foreign_communicator_is_used_and_left_alone() {
    ranks(2, |owner, _| {
        // SAFETY: `owner` outlives it, and makes no call meanwhile.
        let borrowed = unsafe { Lccl::from_raw(owner.device(), owner.as_raw(), ()) }?;
        assert_eq!(
            (borrowed.rank(), borrowed.topology()),
            (owner.rank(), owner.topology())
        );
        assert_works(&borrowed)?;
        borrowed.close()?;
        assert_works(owner)
    });
}
