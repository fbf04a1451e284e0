//! Dumps, JSON schedules and reports, as they are read and written.

use std::io::Write;

use hccl_check::{DumpFormat, FindingKind, Link, Options, Report, Schedule, Task};

use crate::algorithms::{assemble, mesh, ring};
use crate::check;

const A: &str = "DataSlice[BufferType::INPUT, offset=0, size=4096]";
const B: &str = "DataSlice[BufferType::OUTPUT_CCL, offset=171, size=4096]";
const SDMA: &str = "link=link prototyp=LinkProtoStub::SDMA";

/// A task of each kind, in the vendor's words.
fn every_kind() -> Vec<String> {
    let mut texts = vec![
        format!("LocalCopy[srcSlice={A}, dstSlice={B}]"),
        format!("LocalReduce[dataType=11, reduceOp=3, srcSlice={A}, dstSlice={B}]"),
        format!("LocalBatchReduce[dataType=4, reduceOp=0, srcSlice=[{A},{B}], dstSlice={B}]"),
        "LocalPostTo[topicId=0]".into(),
        "LocalWaitFrom[topicId=7]".into(),
        format!(
            "Post[remoteRank=1, {SDMA}, notifyType=NotifyTypeStub::READY, originated tag=TXACK]"
        ),
        format!(
            "Wait[remoteRank=1, {SDMA}, notifyType=NotifyTypeStub::FIN_ACK, originated tag=a, \"b\"]]"
        ),
        "Post[remoteRank=1, link=link prototyp=LinkProtoStub::CCU, topicId=5, originated tag=]"
            .into(),
        "LocalPostToShadow[neighborRank=1, postQid=0, topicId=3]".into(),
        "LocalWaitFromShadow[neighborRank=1, waitQid=3, topicId=0]".into(),
        "LoopStart[loopGroupIdx=1, loopIdx=2]".into(),
        "LoopEnd[loopGroupIdx=1, loopIdx=2]".into(),
        "AivTaskStub".into(),
        "[CCU GRAPH]:".into(),
    ];
    for kind in ["Read", "Write", "BeingRead", "BeingWritten"] {
        let ends = format!("localSlice={A}, remoteSlice={B}");
        texts.push(format!("{kind}[remoteRank=1, {SDMA}, {ends}]"));
        texts.push(format!(
            "{kind}Reduce[remoteRank=1, {SDMA}, dataType=3, reduceOp=1, {ends}]"
        ));
    }
    texts
}

fn read(text: impl AsRef<[u8]>) -> Vec<Schedule> {
    Schedule::read(text.as_ref()).unwrap()
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    Schedule::read(text.as_ref()).unwrap_err().to_string()
}

#[test]
fn every_kind_prints_and_parses_in_every_form() {
    let mut schedule = Schedule::new(2).unwrap();
    for text in every_kind() {
        let task: Task = text.parse().unwrap();
        assert_eq!(task.to_string(), text);
        schedule.push(0, 2, task).unwrap();
    }
    for form in [
        schedule.to_dump(DumpFormat::Classic),
        schedule.to_dump(DumpFormat::Newer),
        schedule.to_json(),
    ] {
        assert_eq!(read(form)[0], schedule);
    }
}

#[test]
fn the_newer_format_has_hexadecimal_slices_and_notify_ids() {
    let heavy = "=".repeat(55);
    let light = "-".repeat(55);
    let dump = format!(
        "{heavy}\nrankId is : 0 \nthreadIdx : 0, taskNum : 2 \n{light}\n\
         rankIdx:0, threadIdx:0, [LocalCopy]:[srcSlice=DataSlice[BufferType::INPUT, offset=0x0, size=0x1000], dstSlice=DataSlice[BufferType::OUTPUT_CCL, offset=0xAB, size=0x1000]]\n\
         rankIdx:0, threadIdx:0, [Post]:[remoteRank=0, notifyId=3, {SDMA}, notifyType=NotifyTypeStub::READY, originated tag=POST]\n"
    );
    let schedule = &read(&dump)[0];
    assert_eq!(schedule.tasks(0, 0)[0].to_string(), every_kind()[0]);
    assert!(matches!(&schedule.tasks(0, 0)[1], Task::Post(signal) if signal.topic == 3));
    assert_eq!(schedule.to_dump(DumpFormat::Newer), dump);
    let short = &read(dump.replace("taskNum : 2", "taskNum : 3"))[0];
    assert_eq!(short.gaps(), ["line 3 announces 3 tasks, but 2 follow"]);
}

#[test]
fn a_log_holds_several_dumps_amid_noise() {
    let first = assemble(&ring(2, 1, Link::Rdma).0);
    let second = assemble(&mesh(3, 1).0);
    let noise = "[2026-01-02 03:04:05.6][pid:7][ERROR][a.cc:8] [7]stuck at [rankId:0, queueId:0, index:2]\n\n    \
                 [rankId:1, queueId:0, index:0] LocalPostTo[topicId=9]\n    rankId is 1, bufType is X\n\
                 [rankId:1]Missing buffer\nCost time: checkSem= 1e-05\n";
    let classic =
        first
            .to_dump(DumpFormat::Classic)
            .replacen("[rankId:1,", &format!("{noise}[rankId:1,"), 3);
    let classic = classic.replacen(
        "    [rankId:1, queueId:0, index:0]",
        "    [rankId:0, queueId:0, index:0]",
        1,
    );
    let log = format!(
        "[ RUN      ] Ring.two\n{classic}{noise}[       OK ]\n{}",
        second.to_dump(DumpFormat::Newer)
    );
    let schedules = read(log);
    assert_eq!(schedules, [first, second]);
    assert_eq!(
        (schedules[0].name.as_deref(), &schedules[1].name),
        (Some("Ring.two"), &None)
    );
}

#[test]
fn encoding_line_ends_indentation_and_gzip_do_not_matter() {
    let schedule = assemble(&mesh(2, 1).0);
    for text in [schedule.to_dump(DumpFormat::Classic), schedule.to_json()] {
        let windows = format!("\u{feff}{}", text.replace('\n', " \r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let indented: String = text.lines().map(|line| format!("    {line}\n")).collect();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(text.as_bytes()).unwrap();
        let gzip = gzip.finish().unwrap();
        assert!(refusal(&gzip[..gzip.len() / 2]).contains("cannot unpack"));
        for bytes in [windows.into(), utf16, indented.into(), gzip] {
            assert_eq!(read(bytes)[0], schedule);
        }
    }
    let coloured = schedule
        .to_dump(DumpFormat::Classic)
        .replace('\n', "\x1b[0m\n\x1b[0;32m");
    assert_eq!(read(coloured)[0], schedule);
}

#[test]
fn a_malformed_line_is_named() {
    let dump = assemble(&mesh(2, 1).0).to_dump(DumpFormat::Classic);
    for (from, to, message) in [
        (
            "LocalCopy",
            "LocalCope",
            "line 5: unknown task kind `LocalCope`",
        ),
        ("size=2]", "size=two]", "line 5: `two` is not a number"),
        (
            "size=2]",
            "size=18446744073709551615]",
            "line 5: size 18446744073709551615 is past the limit",
        ),
        ("::INPUT", "::INPUTS", "line 5: unknown buffer `INPUTS`"),
        (
            ", dstSlice",
            "\n, dstSlice",
            "line 5: the line ends where `]` should be",
        ),
        (
            "topicId=2]",
            "topicId=2, topicId=3]",
            "line 6: `topicId` is given twice",
        ),
        (
            "topicId=2]",
            "topicId=2] x",
            "line 6: expected the end of the line",
        ),
        (
            "queueId:0, index:1",
            "queueId:4, index:1",
            "line 6: a task of rank 0 queue 4 stands under another header",
        ),
        (
            "remoteRank=1",
            "remoteRank=4000000000",
            "line 12: rank 0 queue 1 task 1: there is no rank 4000000000",
        ),
        (
            "rank id is 1",
            "rank id is 4000000000",
            "line 19: rank 4000000000 is past the limit",
        ),
        (
            "queue id is 1",
            "queue id is 4000000000",
            "line 10: queue 4000000000 of rank 0 is past the limit",
        ),
        ("rank id is 0\n", "", "line 3: no `rank id is 0` line"),
    ] {
        let refusal = refusal(dump.replacen(from, to, 1));
        assert!(refusal.starts_with(message), "{refusal}");
    }
    assert!(
        refusal(dump.replace('\n', "\n12:00:01 "))
            .starts_with("line 4: a dump's lines must stand alone")
    );
    assert!(refusal("").starts_with("found neither"));
}

#[test]
fn a_line_deleted_by_hand_is_a_fault_of_the_schedule() {
    let dump = assemble(&mesh(2, 1).0).to_dump(DumpFormat::Classic);
    let kept = dump.lines().enumerate().filter(|(index, _)| *index != 11);
    let report = check(
        &read(
            kept.map(|(_, line)| format!("{line}\n"))
                .collect::<String>(),
        )[0],
    );
    let gap = report.findings.last().unwrap();
    assert_eq!(gap.kind, FindingKind::Incomplete);
    assert!(
        gap.message
            .starts_with("line 12 has index 2 where 1 was due")
    );
    assert_eq!(report.findings[0].witness[0].line, Some(29));
}

/// Two ranks whose tasks need no other task, so that only the reader can miss one.
fn independent_tasks() -> Schedule {
    let mut schedule = Schedule::new(2).unwrap();
    for rank in [0, 0, 0, 1, 1, 1] {
        let copy = every_kind()[0].parse().unwrap();
        schedule.push(rank, 0, copy).unwrap();
    }
    assert!(check(&schedule).is_sound());
    schedule
}

fn passes(text: &str) -> bool {
    Schedule::read(text.as_bytes()).is_ok_and(|all| all.iter().all(|it| check(it).is_sound()))
}

#[test]
fn a_dump_with_a_damaged_line_never_passes() {
    for format in [DumpFormat::Classic, DumpFormat::Newer] {
        let dump = independent_tasks().to_dump(format).repeat(2);
        assert!(passes(&dump));
        let lines: Vec<_> = dump.lines().collect();
        for at in (0..lines.len()).filter(|&at| !lines[at].starts_with(['=', '-'])) {
            let line = lines[at];
            for damaged in [
                format!("[2026-01-02 03:04:05][INFO] {line}"),
                format!("12:00:01 {line}"),
                format!("\0\0{line}"),
                format!("    {}", &line[..line.len() - 3]),
                line[3..].to_owned(),
            ] {
                let mut edited = lines.clone();
                edited[at] = &damaged;
                assert!(!passes(&edited.join("\n")), "{damaged}");
            }
            let (clean, rest) = lines.split_at(at);
            let prefixed = format!("{}\nlog: {}", clean.join("\n"), rest.join("\nlog: "));
            assert!(!passes(&prefixed), "from line {at} on");
        }
    }
}

#[test]
fn a_dump_that_skips_a_task_a_queue_or_a_rank_never_passes() {
    let dump = independent_tasks().to_dump(DumpFormat::Classic);
    let renamed = |pairs: [(&str, &str); 2]| {
        let replace = |text: String, (from, to)| text.replace(from, to);
        pairs.into_iter().fold(dump.clone(), replace)
    };
    for text in [
        dump.replace("index:2", "index:3"),
        renamed([
            ("queue id is 0", "queue id is 1"),
            ("queueId:0", "queueId:1"),
        ]),
        renamed([("rank id is 1", "rank id is 2"), ("rankId:1", "rankId:2")]),
    ] {
        assert!(crate::kinds(&check(&read(text)[0])).contains(&FindingKind::Incomplete));
    }
    assert!(refusal(dump + "[rank").contains("cut short"));
}

#[test]
fn json_keeps_the_collective_and_the_buffers_and_names_its_faults() {
    let (queues, collective) = mesh(2, 1);
    let mut schedule = assemble(&queues);
    schedule.collective = Some(collective);
    schedule.set_buffers(&"2,4".parse().unwrap());
    schedule
        .set_rank_buffers(1, &"output=8".parse().unwrap())
        .unwrap();
    let json = schedule.to_json();
    let again = &read(&json)[0];
    assert_eq!(again.collective, schedule.collective);
    assert_eq!(
        [0, 1].map(|rank| again.buffer_size(rank, hccl_check::Buffer::Output)),
        [Some(4), Some(8)]
    );
    for (from, to, message) in [
        (
            "\"version\": 1",
            "\"version\": 2, \"new\": 1",
            "the schedule has version 2",
        ),
        ("\"version\": 1,", "", "this JSON is not a schedule"),
        ("\"dst\"", "\"dest\"", "line 8: unknown field `dest`"),
        (
            "\"LocalCopy\"",
            "\"LocalCopy\", \"reduce\": \"sum\"",
            "LocalCopy takes no `reduce`",
        ),
        (
            "\"LocalCopy\"",
            "\"LocalReduce\"",
            "LocalReduce lacks its `dtype`",
        ),
        (
            "\"peer\":1,\"link\"",
            "\"peer\":2,\"link\"",
            "rank 0 queue 1 task 1: there is no rank 2",
        ),
    ] {
        let refusal = refusal(json.replacen(from, to, 1));
        assert!(refusal.contains(message), "{refusal}");
    }
}

#[test]
fn user_text_is_escaped_in_every_report() {
    let hostile = "</script><img src=x onerror=alert(1)><!--\"&";
    let mut schedule = Schedule::new(1).unwrap();
    let post = format!("Post[remoteRank=0, {SDMA}, originated tag={hostile}]");
    schedule.push(0, 0, post.parse().unwrap()).unwrap();
    schedule.name = Some(format!("\x1b[2J{hostile}"));
    let mut options = Options::default();
    options.timeline = true;
    let reports = [schedule.check(&options).unwrap()];

    assert!(!reports[0].to_string().contains('\x1b'));
    let json: serde_json::Value = Report::to_json(&reports).parse().unwrap();
    assert!(
        json["findings"][0]["witness"][0]["task"]
            .as_str()
            .unwrap()
            .contains(hostile)
    );
    let page = Report::to_html(&reports);
    let data = page.split("type=\"application/json\">").nth(1).unwrap();
    let data: serde_json::Value = data.split('<').next().unwrap().parse().unwrap();
    assert_eq!(data[0], json);
    assert_eq!(data[1][0]["lanes"][0]["name"], "rank 0 queue 0");
}
