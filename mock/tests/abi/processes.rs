//! Ranks as processes. A test starts copies of this program that run only that test, as ranks.

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    process::{Child, ChildStdout, Stdio},
    thread,
    time::Instant,
};

use cann_sys::*;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::{
    collectives::{check_even, check_ring},
    failures::{LOST, all_send_first, opposite_orders},
    harness::*,
};

const ROLE: &str = "ABI_TEST_ROLE";

/// Runs `body` once per case, with the case's number, in a process that has its variables.
pub fn under(cases: &[&[(&str, &str)]], body: impl Fn(usize)) {
    match env::var(ROLE) {
        Ok(case) => {
            body(case.parse().unwrap());
            test_support::process::skip_exit_handlers();
        }
        Err(_) => {
            for (case, variables) in cases.iter().enumerate() {
                ChildProcess::start(&case.to_string(), variables).succeeds();
            }
        }
    }
}

/// Runs ranks 0 and 1 of a group in a process each. The first gets the second's process.
pub fn pair(variables: &[(&str, &str)], first: impl Fn(Rank, ChildProcess), second: impl Fn(Rank)) {
    match env::var(ROLE).as_deref() {
        Err(_) => ChildProcess::start("first", variables).succeeds(),
        Ok("first") => {
            let root = root_info();
            let peer = ChildProcess::start(&root_text(&root), &[]);
            first(Rank::join(&root, 0, 2).unwrap(), peer);
        }
        Ok(text) => second(Rank::join(&root_from(text), 1, 2).unwrap()),
    }
}

fn root_text(root: &HcclRootInfo) -> String {
    let text = unsafe { std::ffi::CStr::from_ptr(root.internal.as_ptr()) };
    text.to_str().unwrap().into()
}

fn root_from(text: &str) -> HcclRootInfo {
    let mut root = HcclRootInfo::default();
    for (to, byte) in root.internal.iter_mut().zip(text.bytes()) {
        *to = byte as _;
    }
    root
}

/// A copy of this program. It is killed when dropped.
pub struct ChildProcess(Child, BufReader<ChildStdout>);

impl ChildProcess {
    fn start(role: &str, variables: &[(&str, &str)]) -> Self {
        let mut command = test_support::this_program();
        command.args([
            "--exact",
            thread::current().name().unwrap(),
            "--nocapture",
            "--include-ignored",
        ]);
        let mut child = command
            .env(ROLE, role)
            .envs(variables.iter().copied())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(child, output)
    }

    fn wait_until_ready(&mut self) {
        assert!(
            self.1
                .by_ref()
                .lines()
                .any(|line| line.unwrap().ends_with("ready"))
        );
    }

    pub fn succeeds(mut self) {
        let mut output = String::new();
        self.1.read_to_string(&mut output).unwrap();
        assert!(
            self.0.wait().unwrap().success() && output.contains("1 passed"),
            "{output}"
        );
    }

    /// Whether it has stopped since this was last true.
    pub fn has_frozen(&self) -> bool {
        let options = WaitOptions::UNTRACED | WaitOptions::NOHANG;
        let changed = waitpid(Some(Pid::from_child(&self.0)), options).unwrap();
        changed
            .inspect(|(_, status)| assert!(status.stopped(), "{status:?}"))
            .is_some()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// In the test, starts ranks `0..count` of `size`. In those, runs `body` and returns `None`.
fn ranks(
    count: u32,
    size: u32,
    variables: &[(&str, &str)],
    body: impl Fn(&HcclRootInfo, u32),
) -> Option<Vec<ChildProcess>> {
    if let Ok(role) = env::var(ROLE) {
        let (rank, text) = role.split_once(' ').unwrap();
        body(&root_from(text), rank.parse().unwrap());
        return None;
    }
    assert!(count <= size);
    let text = root_text(&root_info());
    Some(
        (0..count)
            .map(|rank| ChildProcess::start(&format!("{rank} {text}"), variables))
            .collect(),
    )
}

fn all_succeed(size: u32, variables: &[(&str, &str)], body: impl Fn(Rank)) {
    let started = ranks(size, size, variables, |root, rank| {
        body(Rank::join(root, rank, size).unwrap())
    });
    started
        .into_iter()
        .flatten()
        .for_each(ChildProcess::succeeds);
}

#[test]
fn collectives_cross_processes() {
    all_succeed(3, &[], |me| {
        for count in [7, 9001, 600_000 / 3] {
            check_even(&me, count);
            check_ring(&me, count);
        }
        check_even(&me.split(1, &[2, 1, 0]), 2000);
    });
}

#[test]
fn cycles_cross_processes() {
    all_succeed(2, &[], |me| {
        opposite_orders(&me);
        all_send_first(&me);
    });
}

/// Sums until that fails.
fn sum_for_ever(root: &HcclRootInfo, rank: u32) -> Outcome {
    let me = Rank::join(root, rank, 3)?;
    let buffers = [Buffer::filled(0, 4), Buffer::filled(0, 50_000)];
    println!("ready");
    buffers
        .iter()
        .cycle()
        .try_for_each(|x| me.sum(x).and_then(|()| me.stream.sync()))
}

#[test]
fn a_killed_rank_is_named() {
    let Some(mut children) = ranks(3, 3, &[], |root, rank| {
        fails(
            sum_for_ever(root, rank),
            LOST,
            &["rank 1 died", "AllReduce"],
        )
    }) else {
        return;
    };
    children.iter_mut().for_each(ChildProcess::wait_until_ready);
    let start = Instant::now();
    drop(children.remove(1));
    children.into_iter().for_each(ChildProcess::succeeds);
    println!("the survivors had ended after {:?}", start.elapsed());
}

#[test]
fn a_frozen_rank_is_named_at_the_timeout() {
    let body = |root: &_, rank| {
        fails(
            sum_for_ever(root, rank),
            ACL_ERROR_RT_TASK_TIMEOUT,
            &["waits for rank 2", "AllReduce"],
        )
    };
    let Some(mut children) = ranks(3, 3, &[("HCCL_MOCK_TIMEOUT_MS", "2000")], body) else {
        return;
    };
    children.iter_mut().for_each(ChildProcess::wait_until_ready);
    let frozen = children.remove(2);
    frozen.signal(Signal::STOP);
    children.into_iter().for_each(ChildProcess::succeeds);
}

#[test]
fn ranks_that_never_come_are_named() {
    let body = |root: &_, rank| {
        fails(
            Rank::join(root, rank, 5).map(drop),
            HcclResult::HCCL_E_TIMEOUT,
            &["ranks 1-4 of 5"],
        )
    };
    ranks(1, 5, &[("HCCL_MOCK_TIMEOUT_MS", "200")], body)
        .into_iter()
        .flatten()
        .for_each(ChildProcess::succeeds);
}

#[test]
fn visible_devices_are_renumbered() {
    all_succeed(1, &[("ASCEND_RT_VISIBLE_DEVICES", "4,7")], |_| {
        let mut count = 0;
        let mut physical = 0;
        let mut logical = 9;
        ok!(aclrtGetDeviceCount(&mut count));
        ok!(aclrtGetPhyDevIdByLogicDevId(1, &mut physical));
        ok!(aclrtGetLogicDevIdByPhyDevId(4, &mut logical));
        assert_eq!((count, physical, logical), (2, 7, 0));
    });
}

#[test]
fn a_bad_setting_is_named() {
    if env::var(ROLE).is_err() {
        return ChildProcess::start("alone", &[("HCCL_MOCK_DEVICES", "many")]).succeeds();
    }
    assert_eq!(
        hccl_mock::api().unwrap_err(),
        "HCCL_MOCK_DEVICES=many: set it to a whole number from 1 to 1024"
    );
}

#[test]
fn a_bad_mode_is_named() {
    under(&[&[("HCCL_MOCK_MODE", "npu")]], |_| {
        assert_eq!(
            hccl_mock::api().unwrap_err(),
            "HCCL_MOCK_MODE=npu: set it to hardware or default"
        );
    });
}

/// Threads, descriptors, mappings of the mock's files, and the KiB that those files hold.
fn resources() -> [usize; 4] {
    use std::os::unix::fs::MetadataExt;
    let list = |folder| {
        fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect::<Vec<_>>()
    };
    let is_ours = |path: &&std::path::PathBuf| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("hccl-mock"))
    };
    let files = list("/proc/self/fd");
    let held = files
        .iter()
        .filter(is_ours)
        .filter_map(|path| fs::metadata(path).ok())
        .map(|file| file.blocks() as usize / 2);
    let mappings = fs::read_to_string("/proc/self/maps")
        .unwrap()
        .matches("hccl-mock")
        .count();
    [
        list("/proc/self/task").len(),
        files.len(),
        mappings,
        held.sum(),
    ]
}

#[test]
fn a_thousand_groups_leave_nothing_behind() {
    if env::var(ROLE).is_err() {
        return ChildProcess::start("alone", &[]).succeeds();
    }
    let round = || {
        group(2, |me| {
            let half = me.split(1, &[1, 0]);
            let x = Buffer::filled(1, 2000);
            half.sum(&x).and_then(|()| half.stream.sync()).unwrap();
        })
    };
    round();
    let before = resources();
    (0..1000).for_each(|_| drop(round()));
    let slack = [0, 0, 0, 256];
    eventually(|| {
        resources()
            .iter()
            .zip(before)
            .zip(slack)
            .all(|((&now, before), slack)| now <= before + slack)
    });
}
