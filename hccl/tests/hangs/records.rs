//! The counters, and the files that a rank leaves.

use std::{fs, path::Path};

use hccl::{ErrorKind, ReduceOp, Result, Runtime};
use serde_json::{Value, json};
use test_support::{assert_fails, assert_invalid, process::alone};

use crate::fixture::{BRIEF, HARDWARE, all_reduce, warm_stream};

/// The records in `directory`, in rank order.
fn records_in(directory: &Path) -> Vec<Value> {
    let read = |entry: fs::DirEntry| serde_json::from_slice(&fs::read(entry.path()).unwrap());
    let files = fs::read_dir(directory).unwrap();
    let mut records = Vec::<Value>::from_iter(files.map(|entry| read(entry.unwrap()).unwrap()));
    records.sort_by_key(|record| record["rank"].as_u64());
    records
}

#[test]
fn counters_follow_calls_replays_refusals_and_waits() -> Result<()> {
    hccl::spawn(2, |comm| {
        let counters = || {
            let now = comm.counters();
            [now.operations, now.bytes, now.failures, now.queue_depth]
        };
        assert_eq!(counters(), [0; 4]);
        let stream = warm_stream(&comm)?;
        assert_eq!(counters(), [1, 4096, 0, 0]);

        let mut buffer = stream.zeros::<i16>(10)?;
        let graph =
            stream.capture(|it| comm.all_reduce_in_place(it, &mut buffer, ReduceOp::Max))?;
        assert_eq!(counters(), [1, 4096, 0, 0]);
        graph.replay(&stream)?;
        let first = stream.record()?;
        graph.replay(&stream)?;
        graph.replay(&stream)?;
        assert_invalid(comm.broadcast(&stream, &mut buffer, 2), "root");
        assert_eq!(counters(), [4, 4156, 1, 3]);
        first.synchronize()?;
        assert_eq!(counters(), [4, 4156, 1, 2]);
        stream.synchronize()?;
        assert_eq!(counters(), [4, 4156, 1, 0]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_rank_writes_its_record_when_asked() {
    alone(&HARDWARE, || {
        let directory = tempfile::tempdir().unwrap();
        assert_invalid(Runtime::get()?.dump_records(), "HCCL_RS_DUMP is not set");
        let config = hccl::Config::new().with_name("../tp \"0\"");
        let comms = hccl::Comm::from_devices(&hccl::Device::all()?[..1], &config)?;
        let stream = warm_stream(&comms[0])?;
        comms[0].broadcast(&stream, &mut stream.zeros::<u8>(7)?, 0)?;
        let files = Runtime::get()?.dump_records_to(directory.path())?;
        assert_eq!(files[0].parent(), Some(directory.path()));

        let [record] = &records_in(directory.path())[..] else {
            panic!("there is one rank");
        };
        assert_eq!(
            (&record["version"], &record["name"]),
            (&json!(1), &json!("../tp \"0\""))
        );
        let keys = [
            "sequence",
            "operation",
            "count",
            "data_type",
            "reduction",
            "peer",
            "is_finished",
        ];
        let entry =
            |index: usize| Value::from_iter(keys.map(|key| record["entries"][index][key].clone()));
        assert_eq!(
            entry(0),
            json!([1, "all_reduce", 1024, "f32", "sum", null, true])
        );
        assert_eq!(entry(1), json!([2, "broadcast", 7, "u8", null, 0, false]));
        assert_fails(
            Runtime::get()?.dump_records_to(&files[0]),
            ErrorKind::Io,
            "name a directory",
        );
        Ok(())
    });
}

#[test]
fn a_timeout_on_one_rank_leaves_the_records_of_all() {
    let directory = tempfile::tempdir().unwrap();
    let dump = directory.path().join("not made yet");
    let variables = [
        HARDWARE[0],
        HARDWARE[1],
        ("HCCL_RS_DUMP", dump.to_str().unwrap()),
    ];
    alone(&variables, || {
        let timed_out = std::sync::Barrier::new(2);
        let spawned = hccl::spawn(2, |comm| {
            let stream = warm_stream(&comm)?;
            if comm.rank() == 0 {
                all_reduce(&comm, &stream, 1024)?;
            }
            let outcome = stream.synchronize_timeout(BRIEF / 10);
            timed_out.wait();
            outcome
        });
        assert_fails(spawned, ErrorKind::Timeout, "waits for rank 1");
        let records = records_in(std::env::var("HCCL_RS_DUMP").unwrap().as_ref());
        let summary =
            |record: &Value| json!([record["collectives"], record["failure"].is_string()]);
        assert_eq!(
            Vec::from_iter(records.iter().map(summary)),
            [json!([2, true]), json!([1, false])]
        );
        Ok(())
    });
}
