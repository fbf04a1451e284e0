//! `hccl-rs ranktable`.

use std::process::Command;

use serde_json::{Value, json};

const TABLE: &str = r#"{"status": "completed", "version": "1.0", "server_list": [{"server_id": "a",
    "device": [{"device_id": 4, "rank_id": 0}, {"device_id": 7, "rank_id": 1}]}]}"#;

/// The exit code, the output as JSON, and the messages.
fn ranktable(args: &[&str], table: &str) -> (Option<i32>, Value, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, table).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_hccl-rs"));
    command.arg("ranktable").args(args).arg(file.path());
    let output = command.output().unwrap();
    (
        output.status.code(),
        serde_json::from_slice(&output.stdout).unwrap_or_default(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn a_valid_table_is_counted() {
    let (code, report, _) = ranktable(&["check", "--json"], TABLE);
    let expected =
        json!({"status": "valid", "format": "1.0", "servers": 1, "ranks": 2, "error": null});
    assert_eq!((code, report), (Some(0), expected));
}

#[test]
fn a_bad_table_fails_and_names_the_field() {
    let (code, _, messages) = ranktable(&["check"], &TABLE.replace(": 1}", ": \"one\"}"));
    assert_eq!(code, Some(1));
    assert!(messages.contains("rank_id"), "{messages}");
}

#[test]
fn an_initializing_table_is_not_ready() {
    let (code, report, _) = ranktable(&["check", "--json"], r#"{"status": "initializing"}"#);
    assert_eq!((code, &report["status"]), (Some(1), &json!("not ready")));
}

#[test]
fn normalising_quotes_bare_numbers() {
    let (_, table, _) = ranktable(&["normalise"], TABLE);
    assert_eq!(table["server_list"][0]["device"][1]["device_id"], "7");
}

#[test]
fn keys_are_printed_in_the_documented_order() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, TABLE).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_hccl-rs"));
    command
        .args(["ranktable", "check", "--json"])
        .arg(file.path());
    assert_eq!(
        String::from_utf8(command.output().unwrap().stdout)
            .unwrap()
            .trim_end(),
        r#"{"status":"valid","format":"1.0","servers":1,"ranks":2,"error":null}"#
    );
}
