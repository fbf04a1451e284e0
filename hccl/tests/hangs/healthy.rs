//! Jobs with nothing wrong, and large ones.

use std::{
    net::Ipv4Addr,
    sync::{
        Barrier,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use hccl::{Comm, Config, Device, ErrorKind, Result, RootInfo};
use rustix::process::{Resource, getrlimit, setrlimit};
use test_support::{
    assert_fails,
    process::{self, TestProcess},
};

use crate::fixture::{
    HARDWARE, all_reduce, choose, for_seeds, is_rank, launch, runs, setting, warm_stream,
};

/// Works in the whole group. Then the ranks leave one by one, in one of three ways, while the
/// others go on in ever smaller groups.
fn work_and_leave(comm: Comm) -> Result<()> {
    let seed = setting("SEED");
    let size = comm.size();
    let order = Vec::from_iter((0..size).map(|turn| (turn + seed) % size));
    for gone in 0..size {
        let group = comm
            .sub_group(&order[gone..], &Config::new().with_buffer_mb(1))?
            .unwrap();
        let stream = warm_stream(&group)?;
        all_reduce(&group, &stream, 1024)?;
        stream.synchronize()?;
        if order[gone] == comm.rank() {
            comm.check()?;
            group.check()?;
            match choose(seed, &format!("way {gone}"), 3) {
                0 => std::process::exit(0),
                1 => std::mem::forget((stream, group, comm)),
                _ => {}
            }
            return Ok(());
        }
        // Longer than it takes to report a death, for some.
        thread::sleep(Duration::from_millis(
            [0, 30, 1200][choose(seed, &format!("pause {gone}"), 3)],
        ));
        group.check()?;
    }
    unreachable!("every rank has a turn")
}

#[test]
fn ranks_that_are_short_of_cpu_and_leave_at_different_times_raise_no_alarm() {
    if is_rank(work_and_leave) {
        return;
    }
    let is_over = AtomicBool::new(false);
    let name = thread::current().name().unwrap().to_owned();
    thread::scope(|scope| {
        let jobs = || {
            for_seeds(runs(), 20, |seed| {
                let size = 2 + choose(seed, "size", 3);
                let ranks = launch(size, &[("SEED", &seed.to_string())]);
                ranks.into_iter().for_each(TestProcess::finish);
            });
        };
        let jobs = thread::Builder::new()
            .name(name)
            .spawn_scoped(scope, jobs)
            .unwrap();
        for _ in 0..thread::available_parallelism()
            .unwrap()
            .get()
            .min(runs() / 50)
        {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let outcome = jobs.join();
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
}

/// Each rank has the side channel that a process has, over TCP. Rank 100 skips a collective.
#[test]
#[ignore = "it takes half a minute; the CI step `watch` runs it"]
fn a_watch_of_256_ranks_explains_a_timeout_on_all() {
    const SIZE: usize = 256;
    let variables = [
        HARDWARE[0],
        ("HCCL_RS_TIMEOUT_MS", "120000"),
        ("HCCL_MOCK_DEVICES", "256"),
    ];
    process::alone(&variables, || {
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).unwrap();
        let root = RootInfo::new(Device::new(0)?)?;
        let all = Barrier::new(SIZE);
        let run = |rank| {
            let config = Config::new().with_buffer_mb(1);
            let comm = Comm::from_root_info(&root, rank, SIZE, Device::new(rank)?, &config)?;
            comm.watch_peers(Ipv4Addr::LOCALHOST.into())?;
            let stream = warm_stream(&comm)?;
            if rank != 100 {
                all_reduce(&comm, &stream, 1024)?;
            }
            all.wait();
            let outcome = stream.synchronize_timeout(Duration::from_secs(3));
            all.wait();
            if rank != 100 {
                assert_fails(outcome, ErrorKind::Timeout, &["waits for rank", "100"]);
            }
            Ok(())
        };
        thread::scope(|scope| {
            let ranks = Vec::from_iter((0..SIZE).map(|rank| scope.spawn(move || run(rank))));
            ranks.into_iter().try_for_each(|rank| rank.join().unwrap())
        })
    });
}
