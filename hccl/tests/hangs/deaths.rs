//! Ranks whose processes are killed or stopped.

use std::{
    env, fs,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use hccl::{Comm, Config, Device, ErrorKind, Result, RootInfo};
use rustix::process::Signal;
use test_support::{
    assert_fails, assert_mentions,
    process::{self, TestProcess},
};

use crate::fixture::{
    BRIEF, HARDWARE, all_reduce, choose, describe, finish, for_seeds, is_rank, launch, runs,
    warm_stream,
};

fn await_ready(ranks: &mut [TestProcess]) {
    ranks
        .iter_mut()
        .for_each(|rank| assert_eq!(rank.next_report(), "ready"));
}

/// Runs all-reduces until one fails, and then shows that the failure is final.
fn work_until_failure(comm: Comm) -> Result<()> {
    let stream = warm_stream(&comm)?;
    process::report("ready");
    let step = || all_reduce(&comm, &stream, 1024).and_then(|()| stream.synchronize());
    let error = loop {
        match step() {
            Ok(()) => std::thread::sleep(Duration::from_millis(20)),
            Err(error) => break error,
        }
    };
    assert_fails(step(), ErrorKind::Poisoned, "died");
    drop((stream, comm));
    finish(Err(error));
    Ok(())
}

/// Kills `victim`, and requires that every other rank names it and no other.
fn assert_death_is_named(mut ranks: Vec<TestProcess>, victim: usize, after: Duration) {
    await_ready(&mut ranks);
    std::thread::sleep(after);
    drop(ranks.remove(victim));
    for rank in &mut ranks {
        let died = format!(": rank {victim} of \"world\" died");
        assert_mentions(&rank.next_report(), &["Disconnected: ", &died]);
    }
}

#[test]
fn a_dead_rank_0_is_named_by_all_others() {
    if !is_rank(work_until_failure) {
        assert_death_is_named(launch(8, &[]), 0, Duration::ZERO);
    }
}

#[test]
fn seeded_kills_name_the_right_rank() {
    if !is_rank(work_until_failure) {
        for_seeds(runs(), 12, |seed| {
            let size = 2 + choose(seed, "size", 3);
            let after = Duration::from_millis(choose(seed, "time", 60) as u64);
            assert_death_is_named(launch(size, &[]), choose(seed, "victim", size), after);
        });
    }
}

#[test]
fn a_job_over_tcp_and_one_with_a_rank_table_are_watched_too() {
    if is_rank(work_until_failure) {
        return;
    }
    let free = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let port = free.port().to_string();
    let tcp = [
        ("HCCL_RS_HOST", "127.0.0.1"),
        ("HCCL_RS_PORT", &port),
        ("HCCL_RS_SECRET", "of this test"),
    ];
    assert_death_is_named(launch(3, &tcp), 2, Duration::ZERO);

    let table = tempfile::NamedTempFile::new().unwrap();
    let text = format!(
        r#"{{"status": "completed", "version": "1.0", "server_list": [{{"server_id": "hangs-{port}",
            "device": [{{"device_id": "0", "rank_id": "0"}}, {{"device_id": "1", "rank_id": "1"}}]}}]}}"#
    );
    fs::write(&table, text).unwrap();
    let ranks = launch(2, &[("HCCL_RS_RANK_TABLE", table.path().to_str().unwrap())]);
    assert_death_is_named(ranks, 1, Duration::ZERO);
}

#[test]
fn the_survivors_own_group_goes_on() {
    let rank = |comm: Comm| {
        let pair = comm.sub_group(&[0, 2], &Config::new())?;
        let stream = warm_stream(&comm)?;
        process::report("ready");
        let Some(pair) = pair else {
            finish(Ok(()));
            return Ok(());
        };
        let mut buffer = stream.zeros::<u8>(4)?;
        // A first call, which blocks on the host.
        assert_fails(
            comm.recv(&stream, &mut buffer, 1),
            ErrorKind::Disconnected,
            "rank 1 of \"world\" died",
        );
        finish(warm_stream(&pair).map(drop));
        Ok(())
    };
    if !is_rank(rank) {
        let mut ranks = launch(3, &[]);
        await_ready(&mut ranks);
        drop(ranks.remove(1));
        ranks
            .iter_mut()
            .for_each(|rank| assert_eq!(rank.next_report(), "ok"));
    }
}

/// Waits for a line, and then all-reduces with a deadline of that many milliseconds.
fn work_when_told(comm: Comm) -> Result<()> {
    let stream = warm_stream(&comm)?;
    process::report("ready");
    let timeout = Duration::from_millis(process::next_line().unwrap().parse().unwrap());
    all_reduce(&comm, &stream, 1024)?;
    finish(stream.synchronize_timeout(timeout));
    Ok(())
}

#[test]
fn a_rank_that_exits_with_queued_work_ends_the_wait() {
    let rank = |comm: Comm| {
        let stream = warm_stream(&comm)?;
        if comm.rank() == 0 {
            hccl::testing::kernel(&stream, "endless", &[], |_| {
                loop {
                    std::thread::park()
                }
            })?;
            all_reduce(&comm, &stream, 1024)?;
            std::process::exit(1);
        }
        finish(all_reduce(&comm, &stream, 1024).and_then(|()| stream.synchronize()));
        Ok(())
    };
    if !is_rank(rank) {
        let left = "rank 0 has left without doing its part of collective #2";
        assert_mentions(&launch(2, &[])[1].next_report(), &["Disconnected: ", left]);
    }
}

#[test]
fn a_frozen_rank_is_named_at_the_deadline() {
    if is_rank(work_when_told) {
        return;
    }
    let mut ranks = launch(4, &[]);
    await_ready(&mut ranks);
    let frozen = ranks.remove(0);
    frozen.signal(Signal::STOP);
    ranks
        .iter_mut()
        .for_each(|rank| rank.send_line(&BRIEF.as_millis().to_string()));
    for rank in &mut ranks {
        let phrases = [
            "Timeout: ",
            "of \"world\" waits for rank 0: ",
            "does not answer",
        ];
        assert_mentions(&rank.next_report(), &phrases);
    }
}

#[test]
fn a_rank_that_is_stopped_for_a_while_fails_nobody() {
    if is_rank(work_when_told) {
        return;
    }
    let mut ranks = launch(3, &[]);
    await_ready(&mut ranks);
    ranks[1].signal(Signal::STOP);
    ranks.iter_mut().for_each(|rank| rank.send_line("60000"));
    // Longer than it takes to report a death.
    std::thread::sleep(Duration::from_secs(4));
    ranks[1].signal(Signal::CONT);
    ranks
        .iter_mut()
        .for_each(|rank| assert_eq!(rank.next_report(), "ok"));
}

/// Joins a group of 2 by the root info in a file, and opts in with `HOST_IP`.
fn join_by_root_info(rank: usize) -> Result<Comm> {
    let device = Device::new(rank)?;
    let path = env::var("ROOT").unwrap();
    if rank == 0 {
        fs::write(&path, RootInfo::new(device)?.as_bytes()).unwrap();
        process::report("written");
    }
    let root = RootInfo::from_bytes(&fs::read(path).unwrap())?;
    Comm::from_root_info(&root, rank, 2, device, &Config::new())
}

fn start_by_root_info() -> Vec<TestProcess> {
    let root = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let variables = [&HARDWARE[..], &[("ROOT", root.to_str().unwrap())]].concat();
    let mut first = TestProcess::start("0", &variables);
    assert_eq!(first.next_report(), "written");
    let mut ranks = vec![first, TestProcess::start("1", &variables)];
    ranks
        .iter_mut()
        .for_each(|rank| assert_eq!(rank.next_report(), "joined"));
    ranks
}

#[test]
fn a_group_from_root_info_can_opt_in() {
    let Some(rank) = process::role() else {
        return assert_death_is_named(start_by_root_info(), 1, Duration::ZERO);
    };
    let comm = join_by_root_info(rank.parse().unwrap()).unwrap();
    comm.watch_peers(Ipv4Addr::LOCALHOST.into()).unwrap();
    process::report("joined");
    work_until_failure(comm).unwrap();
}

#[test]
fn a_side_channel_that_cannot_connect_fails_no_work() {
    let Some(rank) = process::role() else {
        let mut ranks = start_by_root_info();
        assert_eq!(ranks[0].next_report(), "ok");
        assert_mentions(
            &ranks[1].next_report(),
            &["InvalidInput", "give an address of this host"],
        );
        assert_eq!(ranks[1].next_report(), "ok");
        let unreached = ["Timeout: ", "no other rank of \"world\" can be reached"];
        return assert_mentions(&ranks[0].next_report(), &unreached);
    };
    let comm = join_by_root_info(rank.parse().unwrap()).unwrap();
    process::report("joined");
    let ip = IpAddr::from([Ipv4Addr::LOCALHOST, Ipv4Addr::UNSPECIFIED][comm.rank()]);
    process::report(describe(comm.watch_peers(ip)));
    let stream = warm_stream(&comm).unwrap();
    if comm.rank() == 0 {
        all_reduce(&comm, &stream, 1024).unwrap();
    }
    finish(stream.synchronize_timeout(BRIEF));
}
