//! `hccl-rs bench`, as a user runs it.

mod lccl;
mod refusals;
mod sweeps;

use std::process::{Command, Output};

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_hccl-rs");
/// One timed call per size.
const QUICK: &str = "--pipelined -n 1 -w 0";

fn command(line: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(line.split_whitespace());
    command
        .env_remove("HCCL_MOCK_DEVICES")
        .env("HCCL_RS_TIMEOUT_MS", "60000");
    command
}

fn bench(flags: &str) -> Command {
    command(&format!("bench {flags}"))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.into()).unwrap()
}

fn json_lines(output: &Output) -> Vec<Value> {
    let lines = text(&output.stdout);
    lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// The rows of a run that must succeed.
fn rows(command: &mut Command) -> Vec<Value> {
    let output = command.arg("--json").output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}",
        text(&output.stderr)
    );
    json_lines(&output)
}

/// Asserts that a run gives right results at these sizes, on this many ranks.
fn assert_sweeps(command: &mut Command, ranks: usize, sizes: &[usize]) {
    let rows = rows(command);
    assert_eq!(rows.len(), sizes.len(), "{command:?}: {rows:?}");
    for (row, &size) in rows.iter().zip(sizes) {
        assert!(
            row["check"] == "success" && row["ranks"] == ranks && row["bytes"] == size,
            "{command:?}: {row}"
        );
    }
}

/// What a run that must fail, having printed no result, says.
fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = text(&output.stderr);
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{command:?}: {message}"
    );
    assert_eq!(text(&output.stdout), "", "{command:?}");
    message
}
