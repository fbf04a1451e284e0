//! Two ranks of a group on one card.

use std::{process::id, thread, time::Duration};

use hccl::{
    Comm, Config, Device, ErrorKind, Launch, PhysicalId, Result, RootInfo,
    ranktable::{Entry, Format, RankTable},
};
use test_support::{assert_invalid, process, process::TestProcess};

type Variables<'a> = &'a [(&'a str, &'a str)];

/// Runs `join` as each rank of a job, and requires every rank's error to have all of `words`.
fn assert_all_refused(
    ranks: &[Variables<'_>],
    join: impl FnOnce() -> Result<Comm>,
    words: &[&str],
) {
    if process::role().is_some() {
        return process::report(format!("{:?}", join().unwrap_err()));
    }
    let job = format!("{:?} {} {ranks:?}", thread::current().name(), id());
    let size = ranks.len().to_string();
    let start = |(rank, own): (usize, &Variables<'_>)| {
        let rank = rank.to_string();
        let common = [
            ("HCCL_RS_JOB", &*job),
            ("RANK", &rank),
            ("LOCAL_RANK", &rank),
            ("WORLD_SIZE", &size),
            ("LOCAL_WORLD_SIZE", &size),
        ];
        TestProcess::start("rank", &[&common[..], own].concat())
    };
    for mut rank in Vec::from_iter(ranks.iter().enumerate().map(start)) {
        let error = rank.next_report();
        let has_all = words.iter().all(|word| error.contains(word));
        assert!(error.starts_with("InvalidInput") && has_all, "{error}");
    }
}

#[test]
fn a_repeated_local_rank_is_named() {
    assert_all_refused(
        &[&[], &[], &[("LOCAL_RANK", "1")]],
        Comm::from_env,
        &["ranks 1 and 2 are both on card 1", "rank 2 by LOCAL_RANK=1"],
    );
}

#[test]
fn overlapping_visible_devices_are_named_on_every_release() {
    for release in ["9.0.0", "8.1.RC1"] {
        let seeing = |cards| {
            [
                ("ASCEND_RT_VISIBLE_DEVICES", cards),
                ("HCCL_MOCK_RELEASE", release),
                ("HCCL_RS_BACKEND", "mock"),
            ]
        };
        assert_all_refused(
            &[&seeing("5"), &seeing("2,5")],
            Comm::from_env,
            &[
                "ranks 0 and 1 are both on card 5",
                "rank 0 by seeing only one device with ASCEND_RT_VISIBLE_DEVICES=5",
                "rank 1 by LOCAL_RANK=1 with ASCEND_RT_VISIBLE_DEVICES=2,5",
            ],
        );
        if process::role().is_some() {
            return;
        }
    }
}

#[test]
fn a_device_that_the_program_chose_is_named() {
    assert_all_refused(
        &[&[], &[]],
        || Comm::from_launch(&Launch::from_env()?, Device::new(3)?, &Config::new()),
        &["ranks 0 and 1 are both on card 3", "choice of device 3"],
    );
}

#[test]
fn a_table_that_lists_a_card_with_two_ports_forms_no_group() -> Result<()> {
    let entry = |(rank, card): (usize, u32)| {
        let entry = Entry::new(rank, PhysicalId(card)).with_server_id("node");
        entry.with_device_port(20_000 + rank as u16)
    };
    let table = RankTable::build(Format::V1_0, [4, 2, 4].into_iter().enumerate().map(entry))?;
    let both = "ranks 0 and 2 are both on card 4";
    for rank in 0..3 {
        assert_invalid(Comm::from_rank_table(&table, rank, &Config::new()), &[both]);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    table.write(&file)?;
    let named = [("RANK_TABLE_FILE", file.path().to_str().unwrap())];
    assert_all_refused(
        &[&named, &named, &named],
        Comm::from_env,
        &[both, "RANK_TABLE_FILE="],
    );
    Ok(())
}

#[test]
fn threads_with_one_root_info_and_one_device_all_fail() {
    // The abandoned init keeps its device busy, so no other test may share the process.
    process::alone(&[], || {
        let root = RootInfo::new(Device::new(0)?)?;
        let join = |rank, device| {
            Comm::from_root_info(&root, rank, 3, Device::new(device)?, &Config::new())
        };
        let both = ["ranks 0 and 2 are both on device 0"];
        thread::scope(|scope| {
            scope.spawn(|| assert_invalid(join(0, 0), &both));
            thread::sleep(Duration::from_millis(50));
            assert_invalid(join(2, 0), &both);
        });
        assert_invalid(join(1, 1), &both);
        Ok(())
    });
}

#[test]
fn processes_with_one_root_info_get_hccls_refusal_and_the_likely_cause() -> Result<()> {
    if let Some(rank) = process::role() {
        let bytes: Vec<u8> = serde_json::from_str(&process::next_line().unwrap()).unwrap();
        let root = RootInfo::from_bytes(&bytes)?;
        let rank = rank.parse().unwrap();
        let error =
            Comm::from_root_info(&root, rank, 2, Device::new(0)?, &Config::new()).unwrap_err();
        assert_ne!(error.kind(), ErrorKind::Timeout);
        process::report(error);
        return Ok(());
    }
    for mode in ["default", "hardware"] {
        let root = crate::root_info::encode(&RootInfo::new(Device::new(0)?)?);
        let mut ranks =
            ["0", "1"].map(|rank| TestProcess::start(rank, &[("HCCL_MOCK_MODE", mode)]));
        ranks.iter_mut().for_each(|rank| rank.send_line(&root));
        for error in ranks.each_mut().map(TestProcess::next_report) {
            for words in [
                "EI0015",
                "ranks 0 and 1",
                "LOCAL_RANK",
                "ASCEND_RT_VISIBLE_DEVICES",
            ] {
                assert!(error.contains(words), "{error}");
            }
        }
    }
    Ok(())
}
