//! `doctor` and `bench` on a library that is wrong, which the mock never is.

use std::{
    env::consts::ARCH,
    os::unix::fs::symlink,
    time::{Duration, Instant},
};

use hccl::Backend;
use tempfile::TempDir;

use super::*;

/// As a mock, it spares the test the pause that follows each failure on CANN.
fn install(backend: Backend) -> TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = folder.path().join("libacl_rt.so");
    let target = format!("{ARCH}-unknown-linux-gnu");
    let mut build = cc::Build::new();
    build
        .target(&target)
        .host(&target)
        .opt_level(0)
        .debug(false);
    build.warnings(false).cargo_metadata(false);
    if backend == Backend::Mock {
        build.define("AS_MOCK", None);
    }
    let mut command = build.get_compiler().to_command();
    command.args([
        "-shared",
        "-Icann-sys/include",
        "tests/doctor/faulty.c",
        "-o",
    ]);
    let compiled = command.arg(&library).output().unwrap();
    assert!(compiled.status.success(), "{compiled:?}");
    symlink(library, folder.path().join("libhccl.so")).unwrap();
    folder
}

fn variables(install: &TempDir) -> [(&str, &str); 2] {
    [
        ("HCCL_RS_BACKEND", "real"),
        ("ASCEND_HOME_PATH", install.path().to_str().unwrap()),
    ]
}

#[test]
fn a_crash_a_hang_a_wrong_answer_and_an_error_each_fail_one_case() {
    let only = "collectives/broadcast,collectives/scatter,collectives/all-gather,\
                collectives/all-to-all,in-place/all-reduce";
    let report = report(
        &format!("--selftest -p 1 --time-limit 9 --only {only}"),
        &variables(&install(Backend::Mock)),
    );
    assert_eq!(report["ok"], false, "{report}");
    for (name, words) in [
        ("collectives/broadcast", "SIGKILL"),
        ("collectives/broadcast", "\n| lost <ip>"),
        ("collectives/scatter", "no result within 3.0s"),
        ("collectives/all-gather", "element 1 is 0.0, not 1.0"),
        ("collectives/all-to-all", "no link to <ip>:16666"),
    ] {
        let mut cases = report["selftest"]["cases"].as_array().unwrap().iter();
        let case = cases.find(|case| case["name"] == name).unwrap();
        assert!(
            case["status"] == "failed" && case["detail"].as_str().unwrap().contains(words),
            "{case}"
        );
    }
    assert_eq!(cases(&report, "passed"), ["in-place/all-reduce"]);
}

#[test]
fn on_cann_a_case_outlasts_hccls_timeouts_and_a_failure_is_followed_by_a_pause() {
    let install = install(Backend::Real);
    let variables = [&variables(&install)[..], &[("HCCL_CONNECT_TIMEOUT", "300")]].concat();
    let start = Instant::now();
    let only = "collectives/broadcast,in-place/all-reduce";
    let report = report(&format!("--selftest -p 1 --only {only}"), &variables);
    assert!(start.elapsed() >= Duration::from_secs(10));
    assert_eq!(cases(&report, "passed"), ["in-place/all-reduce"]);
    let detail = report["selftest"]["cases"][0]["detail"].as_str().unwrap();
    assert!(
        detail.contains("deadline 360000 ms, execution 330 s"),
        "{detail}"
    );
}

#[test]
fn an_installed_mock_says_once_that_it_is_one() {
    for (backend, notices) in [(Backend::Mock, 1), (Backend::Real, 0)] {
        let install = install(backend);
        let mut command = Command::new(env!("CARGO_BIN_EXE_hccl-rs"));
        command
            .args(["--log=off", "doctor"])
            .envs(variables(&install));
        let stderr = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert_eq!(
            stderr.matches("running on the CPU mock").count(),
            notices,
            "{stderr}"
        );
    }
}

#[test]
fn bench_fails_on_a_wrong_result() {
    let install = install(Backend::Real);
    for (op, code, check) in [("all-reduce", 0, "success"), ("all-gather", 1, "failed")] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hccl-rs"));
        command.args(["bench", op, "-p", "1", "-e", "1K", "--json"]);
        let output = command.envs(variables(&install)).output().unwrap();
        let row: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(
            output.status.code() == Some(code) && row["check"] == check,
            "{output:?}"
        );
        assert_eq!(row["backend"], "real");
        let named = String::from_utf8_lossy(&output.stderr)
            .contains("rank 0 at 1024 bytes: element 0 is 0xffffffff");
        assert_eq!(named, code == 1, "{output:?}");
    }
}
