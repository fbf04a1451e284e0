//! The command's flags, outputs and exit codes, on the stored files.

use std::{fs, path::PathBuf, process::Command};

use serde_json::Value;

use crate::{COMMAND, check, text};

fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "check/tests/fixtures", name]
        .iter()
        .collect()
}

fn outcome(name: &str, flags: &str) -> (i32, String) {
    let output = check(
        &fixture(name),
        &flags.split_whitespace().collect::<Vec<_>>(),
    );
    (
        output.status.code().unwrap(),
        text(&output.stdout) + &text(&output.stderr),
    )
}

#[test]
fn each_verdict_has_its_exit_code() {
    let op = "--op allreduce --count 8 --dtype fp32 --reduce sum --root -";
    for (name, flags, code, message) in [
        (
            "schedule-v1.json",
            "",
            0,
            "reduce and return: allreduce of 8 fp32, sum; 2 ranks, 3 queues, 17 tasks\nno findings",
        ),
        (
            "schedule-v1.json",
            "--reduce max",
            1,
            "does not reduce by fp32 max",
        ),
        (
            "schedule-v1.json",
            "--buffers SCRATCH=8",
            1,
            "out-of-bounds: SCRATCH[0..16] of rank 0",
        ),
        ("classic.log", "", 0, "the result was not checked"),
        ("classic.log", op, 0, "bounds were not checked"),
        (
            "newer.log",
            &format!("{op} --buffers 32,32,0,0,16"),
            0,
            "17 tasks\nno findings",
        ),
        (
            "newer.log",
            "--op allreduce --count 9 --dtype fp32",
            1,
            "OUTPUT[32..36] of rank 0 is never written",
        ),
        (
            "classic.log",
            "--print bilateral",
            0,
            "BeingWritten[remoteRank=0",
        ),
        (
            "classic.log",
            "--op allreduce",
            2,
            "--op needs --count and --dtype",
        ),
        (
            "classic.log",
            "--chrome unused.json",
            2,
            "--chrome needs a trace",
        ),
        (
            "trace-v2",
            "",
            1,
            "memory-conflict: HcclBatchPut reads bytes 0..32",
        ),
        ("trace-v1", op, 2, "this is a trace"),
        ("absent.log", "--json", 2, "\"error\":"),
        ("", "", 2, "the folder holds no trace"),
    ] {
        let (found, output) = outcome(name, flags);
        assert!(
            found == code && output.contains(message),
            "{name} {flags}: {found}, {output}"
        );
    }
}

/// Whether `now` holds all that `stored` does, but for the wording of messages.
fn is_superset(now: &Value, stored: &Value) -> bool {
    match (now, stored) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, it)| match name.as_str() {
            "message" | "subject" | "notes" => !now[name].is_null(),
            _ => is_superset(&now[name], it),
        }),
        (Value::Array(now), Value::Array(stored)) => {
            now.len() == stored.len() && now.iter().zip(stored).all(|(a, b)| is_superset(a, b))
        }
        _ => now == stored,
    }
}

#[test]
fn the_stored_trace_gets_the_stored_report() {
    let (code, output) = outcome("trace-v1", "--json");
    let stored = serde_json::from_slice(&fs::read(fixture("report-v1.json")).unwrap()).unwrap();
    assert!(
        code == 1 && is_superset(&serde_json::from_str(&output).unwrap(), &stored),
        "{output}"
    );
}

#[test]
fn html_and_chrome_files_are_written_but_never_over_the_input() {
    let folder = tempfile::tempdir().unwrap();
    let [page, export, input] =
        ["page.html", "export.json", "input.log"].map(|name| folder.path().join(name));
    let flags = [
        "--html".as_ref(),
        page.as_os_str(),
        "--chrome".as_ref(),
        export.as_os_str(),
    ];
    assert_eq!(check(&fixture("trace-v1"), &flags).status.code(), Some(1));
    assert!(
        fs::read_to_string(page)
            .unwrap()
            .contains("memory-conflict")
    );
    let export: Value = serde_json::from_slice(&fs::read(export).unwrap()).unwrap();
    let ran = |it: &&Value| it["cat"] == "stream" && it["name"] == "HcclAllReduce";
    assert_eq!(
        export["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(ran)
            .count(),
        2
    );

    fs::copy(fixture("classic.log"), &input).unwrap();
    assert_eq!(
        check(&input, &["--html".as_ref(), input.as_os_str()])
            .status
            .code(),
        Some(2)
    );
    assert_eq!(
        fs::read(input).unwrap(),
        fs::read(fixture("classic.log")).unwrap()
    );
}

#[test]
fn run_check_fails_without_a_fresh_trace() {
    let run = |folder: PathBuf| {
        let mut command = Command::new(COMMAND);
        command.args(["run", "--check", "-n", "1", "--", "true"]);
        let output = command.env("HCCL_MOCK_TRACE", folder).output().unwrap();
        assert!(!output.status.success());
        text(&output.stderr)
    };
    assert!(run(PathBuf::new()).contains("no rank used the mock"));
    assert!(run(fixture("trace-v1")).contains("an earlier run"));
}
