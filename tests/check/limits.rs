//! A trace that cannot be written, and input that does not fit in memory.

use std::{
    env,
    fmt::Write,
    fs,
    path::Path,
    process::{Command, Output},
};

use hccl::{Device, Result};

use crate::{COMMAND, VARIANT, check, text, this_test};

const NO_FLAGS: &[&str] = &[];

/// The race comes last, where a trace that was cut off no longer shows it.
fn racy_program(variant: &str) -> Result<()> {
    let writer = Device::new(0)?.new_stream()?;
    let reader = Device::new(0)?.new_stream()?;
    let mut x = writer.zeros::<u8>(16)?;
    if variant == "full" {
        // Writes now fail past 4 KiB, as they do on a full disk.
        let limit = rustix::process::Rlimit {
            current: Some(4096),
            maximum: Some(4096),
        };
        let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default());
        rustix::process::setrlimit(rustix::process::Resource::Fsize, limit).unwrap();
    }
    for _ in 0..200 {
        writer.fill(&mut x, 1)?;
    }
    if variant == "crash" {
        std::process::abort();
    }
    reader.download(&x).map(drop)
}

#[test]
fn a_trace_that_could_not_be_written_fails_and_one_that_crashed_says_so() {
    if let Ok(variant) = env::var(VARIANT) {
        return racy_program(&variant).unwrap();
    }
    for (variant, code, line) in [
        ("whole", 1, "early-copy: "),
        (
            "full",
            1,
            "incomplete: the mock could not write all records",
        ),
        ("crash", 0, "ends before its process exits"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let [program, args @ ..] = this_test();
        let mut command = Command::new(program);
        command.args(args).env(VARIANT, variant);
        let ran = command
            .env("HCCL_MOCK_TRACE", folder.path())
            .output()
            .unwrap();
        assert_eq!(ran.status.success(), variant != "crash", "{ran:?}");
        let checked = check(folder.path(), NO_FLAGS);
        assert_eq!(checked.status.code(), Some(code), "{checked:?}");
        assert!(text(&checked.stdout).contains(line), "{checked:?}");
    }
}

fn check_within(mebibytes: u32, input: &Path) -> Output {
    let script = format!("ulimit -v {} && exec \"$0\" check \"$1\"", mebibytes * 1024);
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &script, COMMAND])
        .arg(input)
        .output()
        .unwrap()
}

#[test]
fn input_that_does_not_fit_in_memory_gets_an_error() {
    // A graph of 1,000 calls is replayed 5,000 times, behind a receive that never ends.
    let mut trace =
        r#"{"format":"hccl-mock-trace","version":1,"pid":1,"program":"","t":0}"#.to_owned();
    let receive = r#""work","member":[1,0,2],"peers":{"messages":{"sends":[],"recvs":[[1,""]]}}"#;
    for (kind, count) in [
        (receive, 1),
        (r#""capture""#, 1),
        (r#""work""#, 1000),
        (r#""graph","graph":1"#, 1),
        (r#""replay","graph":1"#, 5000),
    ] {
        trace += &format!("\n{{\"t\":1,\"thread\":1,\"stream\":1,\"kind\":{kind}}}").repeat(count);
    }
    let mut dump = "rank id is 0\nstream/queue id is 0\n".to_owned();
    for index in 0..1_000_000 {
        writeln!(
            dump,
            "[rankId:0, queueId:0, index:{index}] LocalPostTo[topicId=1]"
        )
        .unwrap();
    }
    let tasks = r#"{"kind":"LocalPostTo","topic":1},"#.repeat(1_500_000);
    let tasks = tasks.trim_end_matches(',');
    let schedule = format!(r#"{{"version":1,"ranks":[{{"queues":[[{tasks}]]}}]}}"#);

    let folder = tempfile::tempdir().unwrap();
    for (name, content) in [("1.jsonl", trace), ("dump.log", dump), ("s.json", schedule)] {
        let file = folder.path().join(name);
        fs::write(&file, content).unwrap();
        let output = check_within(100, &file);
        assert_eq!(output.status.code(), Some(2), "{name}: {output:?}");
        assert!(
            text(&output.stderr).contains("not enough memory"),
            "{name}: {output:?}"
        );
    }
    let small = Path::new(env!("CARGO_MANIFEST_DIR")).join("check/tests/fixtures/classic.log");
    assert_eq!(check_within(100, &small).status.code(), Some(0));
}
