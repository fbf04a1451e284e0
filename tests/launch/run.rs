//! `hccl-rs run`, with shell scripts for ranks.

use std::{
    io::{BufRead, BufReader, Read},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, ChildStdout, Command, Output, Stdio},
    time::{Duration, Instant},
};

use hccl::{
    PhysicalId,
    ranktable::{Entry, Format, RankTable},
};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

fn launcher(options: &str, script: &str) -> Command {
    // A test that runs in a shell's background would pass on an ignored SIGINT.
    let mut command = Command::new("env");
    command
        .args(["--default-signal", env!("CARGO_BIN_EXE_hccl-rs"), "run"])
        .args(options.split(' '))
        .args(["--", "sh", "-c", script]);
    command
        .env_remove("HCCL_MOCK_DEVICES")
        .env_remove("HCCL_RS_SECRET");
    command
}

fn sorted_lines(bytes: &[u8]) -> Vec<String> {
    let mut lines: Vec<_> = String::from_utf8_lossy(bytes)
        .lines()
        .map(str::to_owned)
        .collect();
    lines.sort();
    lines
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn output_is_prefixed_by_rank_and_stays_on_its_stream() {
    let script = "printf \"$HCCL_RS_RANK of $HCCL_RS_SIZE\"; echo oops >&2";
    let output = launcher("-n 2", script).output().unwrap();
    assert!(output.status.success());
    assert_eq!(
        sorted_lines(&output.stdout),
        ["[rank 0] 0 of 2", "[rank 1] 1 of 2"]
    );
    assert_eq!(
        sorted_lines(&output.stderr),
        ["[rank 0] oops", "[rank 1] oops"]
    );
}

#[test]
fn each_job_has_one_fresh_id_and_secret_and_enough_mock_devices() {
    let variables = || {
        let script = "echo $HCCL_RS_JOB $HCCL_RS_SECRET $HCCL_MOCK_DEVICES";
        let lines = sorted_lines(
            &launcher("-n 9 --no-prefix", script)
                .output()
                .unwrap()
                .stdout,
        );
        assert_eq!(lines, vec![lines[0].clone(); 9]);
        lines[0].split(' ').map(str::to_owned).collect::<Vec<_>>()
    };
    let first = variables();
    let second = variables();
    assert!(first[0] != second[0] && first[1] != second[1] && first[0] != first[1]);
    assert_eq!(first[2], "9");
}

#[test]
fn a_secret_of_the_user_is_kept_and_one_of_an_outer_launcher_is_not() {
    let passed_on = |secret| {
        let mut command = launcher("-n 1 --no-prefix", "printf %s \"$HCCL_RS_SECRET\"");
        let output = command.env("HCCL_RS_SECRET", secret).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    for secret in ["open sesame", "waived"] {
        assert_eq!(passed_on(secret), secret);
    }
    for unusable in [" ", "hccl-rs-run:1"] {
        let fresh = passed_on(unusable);
        assert!(
            fresh.starts_with("hccl-rs-run:") && fresh.len() > 40,
            "{fresh}"
        );
    }
}

#[test]
fn a_rank_table_and_the_node_rank_give_the_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let entries = (0..4).map(|rank| Entry::new(rank, PhysicalId(rank as u32)).with_server_id("a"));
    let table = RankTable::build(Format::V1_0, entries).unwrap();
    table.write(folder.path().join("t.json")).unwrap();
    let script = "cd /; test -f $HCCL_RS_RANK_TABLE && echo $HCCL_RS_LOCAL_RANK $HCCL_RS_SIZE";
    let run = |options| {
        launcher(options, script)
            .current_dir(&folder)
            .output()
            .unwrap()
    };
    let output = run("--rank-table t.json --nodes 2 --node-rank 1");
    assert_eq!(
        sorted_lines(&output.stdout),
        ["[rank 2] 0 4", "[rank 3] 1 4"]
    );
    assert!(stderr(&run("--rank-table t.json -n 3")).contains("the rank table has 4 ranks"));
    assert!(stderr(&run("-n 2 --nodes 2 --node-rank 0")).contains("HCCL_RS_SECRET"));
}

#[test]
fn a_missing_program_is_named() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hccl-rs"));
    let output = command
        .args(["run", "-n", "2", "--", "./no-such-program"])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(127));
    assert!(stderr(&output).contains("cannot start ./no-such-program"));
}

/// A job of two ranks, each with a grandchild in a session of its own.
struct Running {
    launcher: Child,
    stdout: BufReader<ChildStdout>,
    /// For each rank: the supervisor, the rank and the grandchild.
    pids: Vec<Pid>,
}

impl Running {
    fn start(options: &str, traps: &str) -> Self {
        let script = format!(
            "{traps}; echo $PPID $$ $(setsid sleep 120 >/dev/null & echo $!); \
             for i in $(seq 1200); do sleep 0.1; done"
        );
        let mut command = launcher(&format!("-n 2 {options}"), &script);
        command
            .process_group(0)
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut launcher = command.spawn().unwrap();
        let mut stdout = BufReader::new(launcher.stdout.take().unwrap());
        let lines: Vec<_> = stdout
            .by_ref()
            .lines()
            .take(2)
            .map(Result::unwrap)
            .collect();
        let words = lines.iter().flat_map(|line| line.split(' ').skip(2));
        let pids: Vec<_> = words
            .filter_map(|word| Pid::from_raw(word.parse().unwrap()))
            .collect();
        assert_eq!(pids.len(), 6);
        Self {
            launcher,
            stdout,
            pids,
        }
    }

    fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.launcher), signal).unwrap();
    }

    /// Requires that nothing is left, and returns the exit code and the rest of the output.
    fn finish(mut self) -> (Option<i32>, Vec<String>) {
        let start = Instant::now();
        let code = self.launcher.wait().unwrap().code();
        // An orphaned supervisor may stay a zombie, which has no program, until init reaps it.
        let is_alive =
            |pid: &Pid| Path::new(&format!("/proc/{}/exe", pid.as_raw_nonzero())).exists();
        while self.pids.iter().any(is_alive) {
            assert!(
                start.elapsed() < Duration::from_secs(30),
                "a process was left behind"
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "the ranks ran to their end"
        );
        let mut rest = Vec::new();
        self.stdout.read_to_end(&mut rest).unwrap();
        (code, sorted_lines(&rest))
    }
}

#[test]
fn the_first_failure_ends_even_ranks_that_ignore_sigterm() {
    let job = Running::start("--grace 1", "trap '' TERM; trap 'exit 7' USR1");
    kill_process(job.pids[1], Signal::USR1).unwrap();
    assert_eq!(job.finish().0, Some(7));
}

#[test]
fn a_killed_rank_gives_the_code_of_its_signal() {
    let job = Running::start("--grace 60", "true");
    kill_process(job.pids[4], Signal::KILL).unwrap();
    assert_eq!(job.finish().0, Some(137));
}

#[test]
fn a_signal_to_the_launchers_group_reaches_each_rank_once() {
    let job = Running::start("--grace 60", "trap 'echo bye; exit 0' TERM");
    job.signal_group(Signal::TERM);
    assert_eq!(
        job.finish(),
        (
            Some(143),
            vec!["[rank 0] bye".into(), "[rank 1] bye".into()]
        )
    );
}

#[test]
fn ctrl_c_ends_the_job() {
    let job = Running::start("--grace 60", "true");
    job.signal_group(Signal::INT);
    assert_eq!(job.finish().0, Some(130));
}

#[test]
fn killing_the_launcher_leaves_nothing_behind() {
    let job = Running::start("--grace 60", "trap '' TERM HUP");
    job.signal_group(Signal::KILL);
    assert_eq!(job.finish().0, None);
}

#[test]
fn killing_the_supervisor_leaves_nothing_behind() {
    let job = Running::start("--grace 60", "trap '' TERM HUP PIPE");
    kill_process(job.pids[0], Signal::KILL).unwrap();
    assert_eq!(job.finish().0, Some(137));
}
