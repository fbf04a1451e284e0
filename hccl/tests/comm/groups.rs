//! Making, splitting and ending groups.

use std::{
    fs,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use hccl::{
    Comm, Config, Determinism, Device, Error, ErrorKind, Expansion, PhysicalId, ReduceOp, Result,
    RootInfo,
    ranktable::{Entry, Format, RankTable},
};
use test_support::{assert_fails, assert_mentions, process};

use crate::triangle;

fn sum(comm: &Comm) -> Result<usize> {
    triangle(comm, &comm.device().new_stream()?)
}

/// Runs `rank` on a thread for each of `size`.
pub fn threads<R: Send>(size: usize, rank: impl Fn(usize) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let rank = &rank;
        let threads: Vec<_> = (0..size).map(|i| scope.spawn(move || rank(i))).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

pub fn table_of(cards: &[u32]) -> RankTable {
    let entry = |(rank, &card)| Entry::new(rank, PhysicalId(card)).with_server_id("node");
    RankTable::build(Format::V1_0, cards.iter().enumerate().map(entry)).unwrap()
}

#[test]
fn sixteen_groups_run_at_once_on_the_same_devices() {
    let all_alive = Barrier::new(16);
    let sums = threads(16, |group| {
        hccl::spawn(4, |comm| {
            let stream = comm.device().new_stream()?;
            if comm.rank() == 0 {
                all_alive.wait();
            }
            let mut x = stream.upload(&[group as i32; 5000])?;
            for _ in 0..10 {
                comm.all_reduce_in_place(&stream, &mut x, ReduceOp::Sum)?;
            }
            Ok(stream.download(&x)?[4999])
        })
    });
    for (group, sums) in sums.into_iter().enumerate() {
        assert_eq!(sums.unwrap(), [group as i32 * 4i32.pow(10); 4]);
    }
}

#[test]
fn two_hundred_and_fifty_six_threads_form_a_group() {
    // Each thread must be scheduled many times, which takes long when the CPUs are busy.
    let variables = [
        ("HCCL_MOCK_DEVICES", "256"),
        ("HCCL_RS_TIMEOUT_MS", "600000"),
        ("HCCL_MOCK_TIMEOUT_MS", "600000"),
    ];
    process::alone(&variables, || {
        assert_eq!(hccl::spawn(256, |comm| sum(&comm))?, [256 * 257 / 2; 256]);
        Ok(())
    });
}

#[test]
fn ranks_need_not_equal_devices_and_every_option_is_taken() -> Result<()> {
    let devices = [Device::new(5)?, Device::new(2)?, Device::new(7)?];
    let config = Config::new()
        .with_name("模型 \"tp\"")
        .with_buffer_mb(8)
        .with_determinism(Determinism::On)
        .with_expansion(Expansion::Aiv)
        .with_rdma_traffic_class(96)
        .with_rdma_service_level(3)
        .with_timeout(Duration::MAX)
        .with_execution_timeout(Duration::MAX);
    let comms = Comm::from_devices(&devices, &config)?;
    for (rank, comm) in comms.iter().enumerate() {
        assert_eq!(
            (comm.rank(), comm.size(), comm.device()),
            (rank, 3, devices[rank])
        );
        assert_eq!(comm.name()?, "模型 \"tp\"");
    }
    assert_eq!(threads(3, |rank| sum(&comms[rank]).unwrap()), [6; 3]);
    comms.into_iter().try_for_each(Comm::close)
}

#[test]
fn one_thread_can_drive_every_rank_once_they_have_connected() -> Result<()> {
    let comms = crate::connected(3, |comm, stream| {
        comm.all_reduce_in_place(stream, &mut stream.zeros::<i64>(1)?, ReduceOp::Sum)
    })?;
    let mut queued = Vec::new();
    for comm in &comms {
        let stream = comm.device().new_stream()?;
        let mut x = stream.upload(&[1i64 << comm.rank()])?;
        comm.all_reduce_in_place(&stream, &mut x, ReduceOp::Sum)?;
        queued.push((stream, x));
    }
    for (stream, x) in &queued {
        assert_eq!(stream.download(x)?, [7]);
    }
    Ok(())
}

#[test]
fn a_communicator_that_moves_between_streams_keeps_its_order() -> Result<()> {
    let results = hccl::spawn(2, |comm| {
        let streams = [comm.device().new_stream()?, comm.device().new_stream()?];
        let mut x = streams[0].upload(&[1i64; 3000])?;
        for step in 0..40 {
            comm.all_reduce_in_place(&streams[step % 2], &mut x, ReduceOp::Sum)?;
        }
        streams[1].download(&x)
    })?;
    assert_eq!(results, [[1 << 40; 3000]; 2]);
    Ok(())
}

#[test]
fn sub_groups_have_their_own_ranks_and_outlive_their_parent() -> Result<()> {
    let results = hccl::spawn(4, |world| {
        let rank = world.rank();
        let config = Config::new().with_buffer_mb(1);
        let odd = world.sub_group(&[3, 1], &config.clone().with_name("odd ranks"))?;
        assert_eq!(
            odd.as_ref().map(Comm::rank),
            [None, Some(1), None, Some(0)][rank]
        );
        let row = [rank / 2 * 2, rank / 2 * 2 + 1];
        let first = world.sub_group(&row, &config)?.unwrap();
        let again = world.sub_group(&row, &config)?.unwrap();
        assert_ne!(first.name()?, again.name()?);
        assert_fails(
            first.sub_group(&[0], &config),
            ErrorKind::Unsupported,
            &["split a sub-group"],
        );
        let stream = world.device().new_stream()?;
        world.close()?;
        let mut seen = Vec::new();
        for group in [Some(first), Some(again), odd].into_iter().flatten() {
            let mut members = stream.zeros::<u8>(2)?;
            group.all_gather(&stream, &stream.upload(&[rank as u8])?, &mut members)?;
            seen.extend(stream.download(&members)?);
        }
        Ok(seen)
    })?;
    assert_eq!(results[0], [0, 1, 0, 1]);
    assert_eq!(results[3], [2, 3, 2, 3, 3, 1]);
    Ok(())
}

#[test]
fn a_table_that_is_still_initializing_is_waited_for() {
    let job = format!("initializing {}", std::process::id());
    process::alone(&[("HCCL_RS_JOB", &job)], || {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("hccl.json");
        fs::write(&path, r#"{"status": "initializing"}"#).unwrap();
        let hasty = Config::new().with_timeout(Duration::from_millis(20));
        assert_fails(
            Comm::from_rank_table_file(&path, 0, &hasty),
            ErrorKind::Timeout,
            &["initializing"],
        );
        let sums = threads(3, |rank| {
            if rank < 2 {
                return sum(&Comm::from_rank_table_file(&path, rank, &Config::new())?);
            }
            thread::sleep(Duration::from_millis(50));
            // As an editor saves it: with a BOM, CRLF, and a bare number.
            let text = table_of(&[2, 6])
                .to_json()
                .replace('\n', "\r\n")
                .replace("\"6\"", "6");
            let next = folder.path().join("next");
            fs::write(&next, format!("\u{feff}{text}")).unwrap();
            fs::rename(next, &path).unwrap();
            Ok(3)
        });
        assert_eq!(sums.into_iter().collect::<Result<Vec<_>>>()?, [3; 3]);
        Ok(())
    });
}

#[test]
fn a_rank_that_never_comes_ends_in_a_timeout() {
    process::alone(&[], || {
        let device = Device::new(0)?;
        let config = Config::new().with_timeout(Duration::from_millis(100));
        let alone = Comm::from_root_info(&RootInfo::new(device)?, 0, 2, device, &config);
        assert_fails(
            alone,
            ErrorKind::Timeout,
            &["rank 0 (device 0)", "every rank has started"],
        );
        Ok(())
    });
}

#[test]
fn spawn_returns_the_first_cause_and_ends_the_other_waits() {
    let run = |failure: fn() -> Error| {
        let start = Instant::now();
        let outcome = hccl::spawn(4, |comm| match comm.rank() {
            2 => Err(failure()),
            _ => sum(&comm),
        });
        let timeout = hccl::Runtime::get().unwrap().timeout();
        assert!(
            start.elapsed() < timeout,
            "the others waited for their deadline"
        );
        outcome.unwrap_err()
    };
    let error = run(|| Error::other(std::io::Error::other("no weights")));
    assert_eq!((error.kind(), error.rank()), (ErrorKind::Other, Some(2)));
    assert!(error.downcast_ref::<std::io::Error>().is_some());
    let error = run(|| panic!("bad shape"));
    assert_eq!(error.kind(), ErrorKind::Panic);
    assert_mentions(&error, &["rank 2", "bad shape"]);
}

#[test]
fn dropping_lets_queued_work_finish() -> Result<()> {
    let got = hccl::spawn(2, |comm| {
        let stream = comm.device().new_stream()?;
        let mut x = stream.upload(&[comm.rank() as i32 + 5; 100_000])?;
        if comm.rank() == 0 {
            comm.send(&stream, &x, 1)?;
            drop((comm, x, stream));
            return Ok(5);
        }
        thread::sleep(Duration::from_millis(50));
        comm.recv(&stream, &mut x, 0)?;
        Ok(stream.download(&x)?[99_999])
    })?;
    assert_eq!(got, [5, 5]);
    Ok(())
}

#[test]
fn a_name_too_long_for_the_ai_cpu_fails_the_first_call_and_says_so() -> Result<()> {
    let config = Config::new().with_name("y".repeat(120));
    let errors = hccl::spawn_with(&Device::all()?[..2], &config, |comm| {
        Ok(triangle(&comm, &comm.device().new_stream()?).unwrap_err())
    })?;
    let names_limit = |error: &hccl::Error| error.to_string().contains("fit in 95 bytes");
    assert!(errors.iter().any(names_limit), "{errors:?}");
    Ok(())
}

#[test]
fn a_sub_group_of_a_parent_with_the_longest_name_works() -> Result<()> {
    let config = Config::new().with_name(format!("{}x", "é".repeat(63)));
    let sums = hccl::spawn_with(&Device::all()?[..2], &config, |world| {
        let stream = world.device().new_stream()?;
        let first = world.sub_group(&[0, 1], &Config::new())?.unwrap();
        let second = world.sub_group(&[0, 1], &Config::new())?.unwrap();
        Ok([triangle(&first, &stream)?, triangle(&second, &stream)?])
    })?;
    assert_eq!(sums, [[3, 3]; 2]);
    Ok(())
}

#[test]
fn a_root_info_serves_one_group() -> Result<()> {
    let device = Device::new(0)?;
    let root = hccl::RootInfo::new(device)?;
    let join = || Comm::from_root_info(&root, 0, 1, device, &Config::new());
    join()?.close()?;
    test_support::assert_invalid(join(), "already formed a group");
    Ok(())
}

#[test]
fn a_process_that_only_starts_the_ranks_can_make_their_root_info() -> Result<()> {
    use test_support::process::{self, TestProcess};

    if let Some(rank) = process::role() {
        let root = process::next_line().unwrap();
        let comm = crate::root_info::join(&root, rank.parse().unwrap(), 2, &Config::new())?;
        process::report(triangle(&comm, &comm.device().new_stream()?)?);
        return Ok(());
    }
    let root = crate::root_info::encode(&hccl::RootInfo::new(Device::new(0)?)?);
    let mut ranks = ["0", "1"].map(|rank| TestProcess::start(rank, &[]));
    ranks.iter_mut().for_each(|rank| rank.send_line(&root));
    assert_eq!(ranks.each_mut().map(TestProcess::next_report), ["3", "3"]);
    Ok(())
}
