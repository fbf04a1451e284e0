//! `hccl-rs check`, on files and on the traces and records of real programs.

mod command;
mod copies;
mod kernels;
mod library_waits;
mod limits;
mod links;
mod pool;
mod programs;
mod record_files;
mod record_jobs;

use std::{
    env,
    ffi::OsStr,
    path::Path,
    process::{Command, Output},
    thread,
};

use serde_json::Value;

const COMMAND: &str = env!("CARGO_BIN_EXE_hccl-rs");
/// Set in the copy of this test binary that acts as the traced program. It names the variant.
const VARIANT: &str = "CHECK_TEST_VARIANT";

fn check(path: &Path, flags: &[impl AsRef<OsStr>]) -> Output {
    let mut command = Command::new(COMMAND);
    command.arg("check").arg(path).args(flags).output().unwrap()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The arguments with which this binary runs only the current test.
fn this_test() -> [String; 4] {
    let program = env::current_exe().unwrap().to_str().unwrap().to_owned();
    let name = thread::current().name().unwrap().to_owned();
    [program, name, "--exact".into(), "--nocapture".into()]
}

/// Runs `program` in a traced process once for each variant, and compares the kinds of findings.
/// Returns the reports, except in those processes.
fn expect(
    cases: &[(&str, &[&str])],
    program: impl Fn(&str) -> hccl::Result<()>,
) -> Option<Vec<Value>> {
    if let Ok(variant) = env::var(VARIANT) {
        program(&variant).unwrap();
        return None;
    }
    let run_variant = |&(variant, expected): &(&str, &[&str])| {
        let folder = tempfile::tempdir().unwrap();
        let [program, args @ ..] = this_test();
        let mut command = Command::new(program);
        command
            .args(args)
            .env(VARIANT, variant)
            .env("HCCL_MOCK_TRACE", folder.path());
        let ran = command
            .env("HCCL_MOCK_TIMEOUT_MS", "30000")
            .output()
            .unwrap();
        let aborted = variant == "crash" && ran.status.code().is_none();
        assert!(
            ran.status.success() || aborted,
            "{variant}: {}",
            text(&ran.stderr)
        );
        let checked = check(folder.path(), &["--json"]);
        let report: Value = serde_json::from_slice(&checked.stdout).unwrap();
        let findings = report["findings"]
            .as_array()
            .unwrap_or_else(|| panic!("{report}"));
        let mut kinds: Vec<_> = findings
            .iter()
            .map(|it| it["kind"].as_str().unwrap())
            .collect();
        kinds.dedup();
        assert_eq!(kinds, expected, "{variant}: {report:#}");
        assert_eq!(checked.status.code(), Some(i32::from(!expected.is_empty())));
        report
    };
    Some(cases.iter().map(run_variant).collect())
}

/// The kind and message of each finding in `folder`. The exit code must agree with them.
fn findings(folder: &Path) -> Vec<(String, String)> {
    let checked = check(folder, &["--json"]);
    let report: Value = serde_json::from_slice(&checked.stdout).unwrap();
    let findings = report["findings"]
        .as_array()
        .unwrap_or_else(|| panic!("{report}"));
    assert_eq!(checked.status.code(), Some(i32::from(!findings.is_empty())));
    let field = |finding: &Value, key| finding[key].as_str().unwrap().to_owned();
    Vec::from_iter(
        findings
            .iter()
            .map(|it| (field(it, "kind"), field(it, "message"))),
    )
}

/// Requires the findings in `folder` to have these kinds, and their messages these words.
#[track_caller]
fn assert_findings(folder: &Path, expected: &[(&str, &str)]) {
    let found = findings(folder);
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for ((kind, message), (expected, words)) in found.iter().zip(expected) {
        assert!(kind == expected && message.contains(words), "{found:#?}");
    }
}

/// The rank and function of each call in the first finding, in order of rank and then of name.
fn witness(report: &Value) -> Vec<(Option<u64>, &str)> {
    let sites = report["findings"][0]["witness"].as_array().unwrap().iter();
    let mut calls: Vec<_> = sites
        .map(|site| {
            (
                site["rank"].as_u64(),
                site["task"].as_str().unwrap().split('(').next().unwrap(),
            )
        })
        .collect();
    calls.sort();
    calls
}
