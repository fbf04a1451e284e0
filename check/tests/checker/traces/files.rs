//! Traces that are cut short, damaged or strange.

use hccl_check::FindingKind::{Incomplete, MemoryConflict};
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
    for end in (script.files[1].find('\n').unwrap()..whole.len()).step_by(3) {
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

/// A race on two streams, in version 2. The second write repeats the first.
const NUMBERED: &str = r#"{"format":"hccl-mock-trace","version":2,"lost":0,"pid":1,"program":"job","t":0}
{"n":1,"id":0,"t":10,"thread":1,"kind":"alloc","span":[4096,64],"memory":"device"}
{"n":2,"id":1,"t":20,"task":1,"thread":1,"kind":"work","stream":1,"writes":[[4096,64]]}
{"n":3,"id":2,"t":30,"since":25,"thread":1,"kind":"sync","stream":1}
[4,1,40,0,2]
{"n":5,"id":3,"t":50,"task":1,"thread":1,"kind":"work","stream":2,"reads":[[4096,64]]}
{"n":6,"id":4,"t":60,"thread":1,"kind":"exit"}
"#;

fn check_text(text: &str) -> hccl_check::Result<Report> {
    let mut trace = Trace::default();
    trace.add("1.jsonl", text.as_bytes())?;
    trace.check(&Default::default())
}

#[test]
fn a_trace_that_has_lost_records_never_passes() {
    let whole = check_text(NUMBERED).unwrap();
    assert_eq!(crate::kinds(&whole), [MemoryConflict]);
    assert_eq!(whole.findings[0].witness[0].line, Some(5));
    assert!(whole.notes.is_empty());

    let error = check_text(&NUMBERED.replace("[4,1,40,0,2]\n", "")).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("line 5: record 5 stands where record 4 was due")
    );

    let start = &NUMBERED[..NUMBERED.find("[4,1").unwrap()];
    let crashed = check_text(start).unwrap();
    assert!(crashed.is_sound() && crashed.notes[0].contains("ends before its process exits"));

    for text in [&start.replace("\"lost\":0", "\"lost\":1"), &start[..20], ""] {
        assert_eq!(crate::kinds(&check_text(text).unwrap()), [Incomplete]);
    }
}

#[test]
fn a_rank_whose_data_arrived_must_be_in_the_trace() {
    let reduce = |script: &mut Script, task: u64| {
        let peers = json!({"collective": {"terms": "sum"}});
        let call = json!({"stream": 1, "task": task, "member": [7, 0, 2], "peers": peers});
        script.add(0, "work", call);
        script.add(0, "ran", json!({"stream": 1, "task": task}));
    };
    let lose_file = |script: &mut Script| script.files.truncate(1);
    let mut script = Script::new(2);
    reduce(&mut script, 1);
    // Rank 1 may have crashed between queueing its call and recording it, but only once.
    assert_eq!(script.then(|_| {}), []);
    assert_eq!(script.then(|it| reduce(it, 2)), [Incomplete]);
    assert_eq!(script.then(lose_file), [Incomplete]);

    let mut script = Script::new(2);
    script.put_to(0, 1, json!([[Y, 8]]));
    assert_eq!(script.then(lose_file), [Incomplete]);
}

#[test]
fn a_line_may_stand_any_distance_from_its_place_in_time() {
    let mut script = Script::new(1);
    script.work(0, 1, "writes", X);
    let early = script.time + 1;
    for _ in 0..4000 {
        script.work(0, 2, "reads", X);
    }
    let wait = |fields: Value| move |it: &mut Script| _ = it.add(0, "sync", fields);
    assert_eq!(script.then(wait(json!({"stream": 1, "t": early}))), []);
    let long_wait = json!({"stream": 1, "since": early});
    assert_eq!(script.then(wait(long_wait)), [MemoryConflict]);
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
            file.replace("\"version\":1", "\"version\":3"),
            "has version 3",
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
