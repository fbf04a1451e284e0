//! Stored records, as they were written and as they reach the checker.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_findings, check, text};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/check/tests/fixtures");
const NO_FLAGS: &[&str] = &[];
const STORED: [(&str, &str); 2] = [
    (
        "call-mismatch",
        "collective #2: rank 0 (rank 4 of the job) called all_reduce(8 x f32, sum), but rank 1 \
         (rank 5 of the job) called all_reduce(16 x f32, sum)",
    ),
    (
        "incomplete",
        "rank 2 (rank 6 of the job) of \"tp\" left no record",
    ),
];

fn copy_into(folder: &Path, fixture: &str) {
    for file in fs::read_dir(Path::new(FIXTURES).join(fixture)).unwrap() {
        let file = file.unwrap();
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
}

fn stored() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy_into(folder.path(), "records-v1");
    folder
}

fn file(folder: &TempDir, name: &str) -> PathBuf {
    folder.path().join(format!("{name}.hccl-record.json"))
}

/// Saves the record `from` as `to`, with the fields of `changes`.
fn change(folder: &TempDir, from: &str, to: &str, changes: Value) {
    let mut record: Value = serde_json::from_slice(&fs::read(file(folder, from)).unwrap()).unwrap();
    let fields = record.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fs::write(file(folder, to), record.to_string()).unwrap();
}

/// Three ranks that have finished the same barrier.
fn healthy() -> TempDir {
    let folder = stored();
    let barrier = json!({
        "sequence": 1, "operation": "barrier", "count": 0, "digest": 1, "stream": 0, "order": 1,
        "time_ms": 1, "is_finished": true,
    });
    for rank in 0..3 {
        let changes = json!({
            "rank": rank, "failure": null, "collectives": 1, "messages": [], "entries": [barrier],
        });
        change(&folder, "tp-rank0", &format!("tp-rank{rank}"), changes);
    }
    folder
}

#[track_caller]
fn assert_refused(folder: &TempDir, flags: &[&str], words: &str) {
    let checked = check(folder.path(), flags);
    let error = text(&checked.stderr);
    assert!(
        checked.status.code() == Some(2) && error.contains(words),
        "{error}"
    );
}

#[test]
fn version_1_opens_and_is_drawn() {
    let folder = stored();
    assert_findings(folder.path(), &STORED);
    let page = folder.path().join("report.html");
    let printed = text(&check(folder.path(), &["--html", page.to_str().unwrap()]).stdout);
    assert!(
        printed.starts_with("3 records of 2 groups, 7 calls\n"),
        "{printed}"
    );
    assert!(
        printed.contains("rank 1 of \"tp\" #2: all_reduce(16 x f32, sum)"),
        "{printed}"
    );
    let page = fs::read_to_string(page).unwrap();
    let data = page
        .lines()
        .find_map(|line| line.find("[{\"version\"").map(|at| &line[at..]));
    let mut values = serde_json::Deserializer::from_str(data.unwrap()).into_iter::<Value>();
    let timeline = &values.next().unwrap().unwrap()[1][0];
    assert_eq!(timeline["lanes"][1]["name"], "rank 1 of \"tp\"");
    assert_eq!(timeline["lanes"][1]["marks"].as_array().unwrap().len(), 3);
    assert_eq!(timeline["arrows"], json!([[[0, 1], [1, 1]]]));
}

#[test]
fn only_whole_records_of_a_job_that_has_not_failed_pass() {
    assert_findings(healthy().path(), &[]);
    let cases = [
        (json!({"is_incomplete": true}), "incomplete", "raw handle"),
        (json!({"is_stale": true}), "incomplete", "last heard"),
        (json!({"entries": []}), "incomplete", "than a record holds"),
        (
            json!({"failure": "ECC error"}),
            "failure",
            "failed with [ECC error]",
        ),
        (
            json!({"dead": [2]}),
            "dead-rank",
            "rank 2 (rank 6 of the job) of \"tp\" died",
        ),
    ];
    for (changes, kind, words) in cases {
        let folder = healthy();
        change(&folder, "tp-rank1", "tp-rank1", changes);
        assert_findings(folder.path(), &[(kind, words)]);
    }
    for len in [0, 100] {
        let folder = healthy();
        let cut = File::options().write(true).open(file(&folder, "tp-rank1"));
        cut.unwrap().set_len(len).unwrap();
        let expected = [
            (
                "incomplete",
                "tp-rank1.hccl-record.json is empty or cut short",
            ),
            ("incomplete", "left no record"),
        ];
        assert_findings(folder.path(), &expected);
    }
}

#[test]
fn a_file_that_an_editor_has_saved_gives_the_same_findings() {
    let folder = stored();
    let path = file(&folder, "tp-rank1");
    let saved = format!(
        "\u{feff}{}",
        fs::read_to_string(&path).unwrap().replace('\n', "\r\n")
    );
    let utf16 = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [saved.into_bytes(), utf16] {
        fs::write(&path, bytes).unwrap();
        assert_findings(folder.path(), &STORED);
    }
}

#[test]
fn the_newest_record_of_a_rank_counts() {
    for name in ["a copy", "z copy"] {
        let folder = healthy();
        change(
            &folder,
            "tp-rank1",
            name,
            json!({"time_ms": 1, "failure": "old"}),
        );
        assert_findings(folder.path(), &[]);
        let newer = json!({"time_ms": 1_790_000_009_001_u64, "failure": "new"});
        change(&folder, "tp-rank1", name, newer);
        assert_findings(folder.path(), &[("failure", "[new]")]);
    }
}

#[test]
fn a_trace_in_the_same_folder_is_checked_too() {
    let folder = stored();
    copy_into(folder.path(), "trace-v2");
    let printed = text(&check(folder.path(), NO_FLAGS).stdout);
    assert!(
        printed.contains(STORED[0].1) && printed.contains("trace of 1 process"),
        "{printed}"
    );
}

#[test]
fn what_cannot_be_checked_is_refused_with_its_cause() {
    let cases = [
        (
            json!({"version": 2, "entries": 0}),
            "is a record of version 2",
        ),
        (json!({"rank": 3}), "names rank 3 of a group of 3"),
        (json!({"size": 4, "job_ranks": []}), "differ in its size"),
        (json!({"size": u64::MAX}), "but must be 1 to"),
        (
            json!({"entries": 0}),
            "tp-rank1.hccl-record.json: line 1: invalid type",
        ),
    ];
    for (changes, words) in cases {
        let folder = stored();
        change(&folder, "tp-rank1", "tp-rank1", changes);
        assert_refused(&folder, NO_FLAGS, words);
    }
    let folder = stored();
    let chrome = folder.path().join("chrome.json");
    assert_refused(
        &folder,
        &["--chrome", chrome.to_str().unwrap()],
        "try --html",
    );
    let record = file(&folder, "tp-rank0");
    assert_refused(
        &folder,
        &["--html", record.to_str().unwrap()],
        "name another file",
    );
    File::create(record).unwrap().set_len(1 << 32).unwrap();
    assert_refused(&folder, NO_FLAGS, "more than 64 MiB");
}
