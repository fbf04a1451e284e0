//! Traces that are cut short, damaged or strange.

use hccl_check::{Report, Trace};
use serde_json::{Value, json};

use super::{Script, X, Y};

fn sound_job() -> Script {
    let mut script = Script::new(2);
    for rank in [0, 1, 1, 0] {
        script.add(
            rank,
            "work",
            json!({"stream": 1, "detail": "größe", "writes": [[Y, 64]]}),
        );
        script.barrier(rank, 1);
        script.order(rank, 1, 2);
        script.work(rank, 2, "reads", Y);
        script.sync(rank, 2);
    }
    script.add(0, "leave", json!({"member": [7, 0, 2]}));
    script
}

#[test]
fn a_sound_trace_cut_anywhere_stays_sound() {
    let script = sound_job();
    let whole = script.files[1].as_bytes();
    for end in (0..whole.len()).step_by(3) {
        let mut trace = Trace::default();
        trace.add("0.jsonl", script.files[0].as_bytes()).unwrap();
        trace
            .add("1.jsonl", &whole[..end])
            .unwrap_or_else(|error| panic!("{end}: {error}"));
        let report = trace.check(&Default::default()).unwrap();
        let between_lines = end > 0 && whole[end - 1..=end].contains(&b'\n');
        assert!(report.is_sound(), "{report}");
        assert_eq!(
            report.notes.iter().any(|it| it.starts_with("1.jsonl")),
            !between_lines,
            "{end}: {report}"
        );
    }
}

#[test]
fn a_malformed_line_is_named_with_its_file() {
    for (kind, fields, cause) in [
        ("teleport", json!({}), "unknown variant `teleport`"),
        ("free", json!({}), "missing field `address`"),
        (
            "join",
            json!({"member": [1, 0, 4_000_000_000u32]}),
            "past the limit of 65536",
        ),
        ("join", json!({"member": [1, 2, 2]}), "no rank 2"),
        (
            "copy",
            json!({"reads": [[u64::MAX, 2]]}),
            "past the end of the address space",
        ),
        ("sync", json!({"since": u64::MAX}), "later than"),
        (
            "work",
            json!({"stream": 1, "member": [7, 0, 2], "peers": {"remote": {"peer": 9}}}),
            "no rank 9",
        ),
    ] {
        let mut script = Script::new(2);
        let line = script.add(1, kind, fields);
        let error = script.trace().unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("1.jsonl: line {line}: ")) && error.contains(cause),
            "{error}"
        );
    }
}

#[test]
fn other_files_versions_and_copies_are_refused() {
    let file = Script::new(1).files.remove(0);
    let mut trace = Trace::default();
    trace.add("a.jsonl", file.as_bytes()).unwrap();
    for (text, cause) in [
        (
            file.replace("\"version\":1", "\"version\":2"),
            "has version 2",
        ),
        ("{\"op\":\"all-reduce\"}\n".to_owned(), "not a trace"),
        (file, "a copy of a.jsonl"),
    ] {
        let error = trace.add("b.jsonl", text.as_bytes()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn the_chrome_export_has_each_call_where_and_when_it_ran() {
    let name = "</script>\"\u{1b}[2J";
    let mut script = Script::new(1);
    script.add(
        0,
        "work",
        json!({"t": 1070, "stream": 2, "task": 5, "call": name, "writes": [[X, 8]]}),
    );
    script.add(
        0,
        "ran",
        json!({"since": 2070, "t": 4570, "stream": 2, "task": 5}),
    );
    script.add(
        0,
        "work",
        json!({"t": 5070, "stream": 1, "reads": [[X, 8]]}),
    );
    let export: Value =
        serde_json::from_str(&script.trace().unwrap().to_chrome().unwrap()).unwrap();
    let events = export["traceEvents"].as_array().unwrap();
    let track = |tid| {
        events
            .iter()
            .find(|it| it["name"] == "thread_name" && &it["tid"] == tid)
            .unwrap()
    };
    let slices = events.iter().filter(|it| it["name"] == name);
    let slices: Value = slices
        .map(|it| json!([track(&it["tid"])["args"]["name"], it["ts"], it["dur"]]))
        .collect();
    assert_eq!(
        slices,
        json!([
            ["rank 0 thread 1", 1.06, 0.0],
            ["rank 0 stream 2", 2.06, 2.5]
        ])
    );

    let report = script.check();
    assert!(!report.is_sound() && !report.to_string().contains('\u{1b}'));
    assert_eq!(Report::to_html(&[report]).matches("</script>").count(), 2);
}
